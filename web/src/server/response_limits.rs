//! Charges large responses to their user's memory budget, and sends them in chunks within a
//! deadline.

use std::io;
use std::time::Duration;

use anthill_transport::answer_budget::{AnswerBudget, Charge, FREE_BYTES, OverBudget};
use axum::Extension;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::error::{HttpError, PROMETHEUS_ROOT};
use super::state::Session;

/// The time limit for a whole response, however steadily it is read. `connections` closes a stalled
/// connection sooner.
const SEND_TIMEOUT: Duration = Duration::from_secs(600);
const CHUNK_BYTES: usize = 64 << 10;
/// The last path segments of the routes whose responses can hold millions of values.
const BULK_ROUTES: [&str; 11] = [
    "chart",
    "timeline",
    "query",
    "data",
    "profile",
    "functions",
    "stacks",
    "report",
    "clustercockpit",
    "usage",
    "metrics",
];

/// A response extension that gives the memory which a streamed response holds while it is sent.
#[derive(Clone, Copy)]
pub(crate) struct HeldBytes(pub(crate) usize);

/// Middleware that applies the budget to the routes of signed-in users.
pub(crate) async fn limit(session: Extension<Session>, request: Request, next: Next) -> Response {
    // Never reject the response to a change, since an error would wrongly tell the caller that
    // nothing was done. Prometheus's API takes queries by POST, but changes nothing.
    let is_promql = request.uri().path().starts_with(PROMETHEUS_ROOT);
    if !request.method().is_safe() && !is_promql {
        return next.run(request).await;
    }
    let route = request.uri().path().rsplit('/').next().unwrap_or_default();
    let is_bulk = is_promql || BULK_ROUTES.contains(&route);
    within_budget(&session.state.response_budget, session.caller.name(), is_bulk, next.run(request))
        .await
}

/// Computes a response once the budget admits it, and charges its size to `user` until it has been
/// sent.
pub(crate) async fn within_budget(
    budget: &AnswerBudget,
    user: &str,
    is_bulk: bool,
    respond: impl Future<Output = Response>,
) -> Response {
    let admission = budget.admit(user, is_bulk).await;
    let (mut head, body) = respond.await.into_parts();
    let length = body.size_hint().exact();
    let streamed = head.extensions.get().map(|&HeldBytes(bytes)| bytes);
    let held_bytes = streamed.or(length.map(|length| length as usize)).unwrap_or(0);
    if held_bytes <= FREE_BYTES {
        return Response::from_parts(head, body);
    }
    match admission.charge(held_bytes).await {
        Ok(charge) => {
            head.headers.extend(length.map(|length| (header::CONTENT_LENGTH, length.into())));
            Response::from_parts(head, chunked(body, charge))
        }
        Err(over @ OverBudget::User) => {
            HttpError::new(StatusCode::TOO_MANY_REQUESTS, over).into_response()
        }
        Err(over @ OverBudget::Total) => {
            HttpError::new(StatusCode::SERVICE_UNAVAILABLE, over).into_response()
        }
    }
}

/// Streams the body in chunks, holding the charge until the end. Given the whole buffer, hyper
/// would take it at once and drop the body, which would release the charge too early. The chunks
/// are copies, because a slice that is waiting to be sent would keep the whole buffer alive.
fn chunked(body: Body, charge: Charge) -> Body {
    let deadline = Instant::now() + SEND_TIMEOUT;
    let split = |bytes: Bytes| {
        stream::iter((0..bytes.len()).step_by(CHUNK_BYTES)).map(move |start| {
            let end = (start + CHUNK_BYTES).min(bytes.len());
            Ok(Bytes::copy_from_slice(&bytes[start..end]))
        })
    };
    let chunks = body.into_data_stream().map_err(io::Error::other).map_ok(split).try_flatten();
    Body::from_stream(chunks.map(move |chunk: io::Result<Bytes>| {
        let _held_until_the_body_is_dropped = &charge;
        if Instant::now() > deadline { Err(io::ErrorKind::TimedOut.into()) } else { chunk }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_response_is_charged_until_it_is_dropped_and_fails_past_the_deadline() {
        let budget = AnswerBudget::default();
        let ask =
            || within_budget(&budget, "a", false, async { vec![7; 50 << 20].into_response() });
        let first = ask().await;
        assert_eq!(first.headers()[header::CONTENT_LENGTH], (50 << 20).to_string());
        let mut chunks = first.into_body().into_data_stream();
        tokio::time::sleep(SEND_TIMEOUT).await;
        assert_eq!(chunks.next().await.unwrap().unwrap(), [7; CHUNK_BYTES][..]);
        assert_eq!(ask().await.status(), StatusCode::TOO_MANY_REQUESTS);

        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(chunks.next().await.unwrap().is_err());
        drop(chunks);
        assert_eq!(ask().await.status(), StatusCode::OK);
    }
}
