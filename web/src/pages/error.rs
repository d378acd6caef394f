//! Renders an error's body: as JSON for the API, and as a page for browsers.

use std::sync::Arc;

use askama::Template;
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use serde_json::json;

use super::sign_in::{self, ProviderLinks};
use super::{Frame, format};
use crate::server::error::{HttpError, PROMETHEUS_ROOT};
use crate::server::state::{AppState, Session};

#[derive(Template)]
#[template(path = "failure.html")]
struct ErrorPage {
    frame: Frame,
    failure: HttpError,
    provider: Option<ProviderLinks>,
}

/// Middleware that gives an error its body: JSON for the APIs, and a page elsewhere.
pub(crate) async fn render_error(
    state: State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Response {
    let is_api = request.uri().path().starts_with("/api/");
    let address = request.uri().clone();
    let mut response = next.run(request).await;
    let Some(failure) = response.extensions_mut().remove::<HttpError>() else { return response };
    let status = failure.status;
    let challenge =
        (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    let cookie = response.headers_mut().remove(header::SET_COOKIE);
    let cookie = cookie.map(|cookie| [(header::SET_COOKIE, cookie)]);
    if address.path().starts_with(PROMETHEUS_ROOT) {
        let kind = failure.prometheus_type();
        let body = json!({"status": "error", "errorType": kind, "error": failure.message});
        return (status, challenge, cookie, Json(body)).into_response();
    }
    if is_api {
        let mut body = json!({"error": failure.message});
        if let Some(conflict) = &failure.conflict {
            body["clash"] = json!(conflict);
        }
        if failure.needs_sign_in {
            body["needs_sign_in"] = true.into();
        }
        return (status, challenge, cookie, Json(body)).into_response();
    }
    let title = match (challenge.is_some(), failure.needs_sign_in) {
        (true, _) => "Sign in",
        (false, true) => "Not signed in",
        (false, false) => status.canonical_reason().unwrap_or("Error"),
    };
    let mut provider = None;
    if let Some(openid) = &state.openid
        && (challenge.is_some() || failure.needs_sign_in)
    {
        // A user whose account was refused would be refused again until they change accounts.
        let sign_out =
            if status == StatusCode::FORBIDDEN { openid.sign_out_url().await } else { None };
        let page = address.path_and_query().map_or("/", |page| page.as_str());
        provider = Some(ProviderLinks { sign_in: sign_in::link(&state, page), sign_out });
    }
    let frame = match response.extensions().get::<Session>() {
        // Refreshing would only repeat the error, so the page is not live even without a quorum.
        Some(session) => Frame { live: false, ..session.frame(title, false) },
        None => Frame { base: state.base.clone(), ..Frame::new(title) },
    };
    let page = ErrorPage { frame, failure, provider };
    (status, challenge, Html(page.render().unwrap_or_default())).into_response()
}
