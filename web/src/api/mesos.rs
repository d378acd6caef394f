//! The HTTP layer of Mesos's scheduler API, at `/api/v1/scheduler`. The bridge interprets the
//! calls.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use anthill_scheduler_bridge::{MESOS_VERSION, MesosCall, MesosReply, TokenPurpose};
use anthill_transport::memory_budget::MemoryBudget;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::server::error::HttpError;
use crate::server::state::AppState;
use crate::server::uploads;

const STREAM_ID: HeaderName = HeaderName::from_static("mesos-stream-id");
/// The memory budget for reading calls. A token may be in the body, so a call is read before it is
/// authenticated. All calls therefore share this budget, as if they had one sender.
static CALL_BUDGET: MemoryBudget = MemoryBudget::new(8 << 20);
const JSON: &str = "application/json";

/// Extracts a bearer token, or the password of basic authentication.
fn token(authorization: &str) -> Option<String> {
    let (scheme, value) = authorization.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return scheme.eq_ignore_ascii_case("bearer").then(|| value.trim().into());
    }
    let pair = String::from_utf8(BASE64.decode(value.trim()).ok()?).ok()?;
    Some(pair.split_once(':')?.1.trim().into())
}

/// Serves `/version`. pymesos requests it without a token, and asks for GPUs only if it gets a
/// response.
pub(crate) async fn version() -> impl IntoResponse {
    axum::Json(serde_json::json!({"version": MESOS_VERSION}))
}

pub(crate) async fn call(
    state: State<Arc<AppState>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, HttpError> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let is_protobuf =
        |name| text(name).is_some_and(|it| it.contains("protobuf") && !it.contains(JSON));
    if is_protobuf(header::CONTENT_TYPE) || is_protobuf(header::ACCEPT) {
        return Err(HttpError::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "calls and events are in JSON only",
        ));
    }
    let token = text(header::AUTHORIZATION).and_then(token);
    let sender =
        token.as_ref().and_then(|token| state.bridge.authenticate(TokenPurpose::Api, token));
    let sender = sender.as_ref().map_or("", |caller| caller.name());
    state.rate_limiter.admit(sender, Instant::now())?;
    let (body, _budget) = uploads::read(&CALL_BUDGET, sender, body).await?;
    let call: MesosCall = serde_json::from_slice(&body)
        .map_err(|error| HttpError::bad_request(format!("bad JSON: {error}")))?;
    let token = token.or(call.secret().map(Into::into));
    let bridge = state.bridge.clone();
    let stream = text(STREAM_ID).map(str::to_owned);
    // Run the call in its own task, so that it completes even if its sender disconnects.
    let reply = tokio::spawn(async move {
        bridge.handle_mesos(call, token.as_deref(), stream.as_deref()).await
    });
    Ok(match reply.await.map_err(std::io::Error::other)?? {
        MesosReply::Subscribed(id, mut records) => {
            let records = futures_util::stream::poll_fn(move |context| {
                records.poll_recv(context).map(|next| next.map(Ok::<_, Infallible>))
            });
            let headers = [(STREAM_ID, id.as_str()), (header::CONTENT_TYPE, JSON)];
            (headers, Body::from_stream(records)).into_response()
        }
        MesosReply::Accepted => StatusCode::ACCEPTED.into_response(),
        MesosReply::Redirect(url) => {
            Redirect::temporary(&format!("{url}/api/v1/scheduler")).into_response()
        }
        MesosReply::Unauthorized => {
            let why = "this needs a token from `anthill token`, as a bearer token or a password";
            return Err(HttpError::new(StatusCode::UNAUTHORIZED, why));
        }
    })
}
