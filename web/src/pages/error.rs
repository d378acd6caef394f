//! Renders an error's body: as JSON for the API, and as a page for browsers.

use std::sync::Arc;

use askama::Template;
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use serde_json::json;

use super::{Frame, format};
use crate::server::error::HttpError;
use crate::server::state::AppState;

#[derive(Template)]
#[template(path = "failure.html")]
struct ErrorPage {
    frame: Frame,
    failure: HttpError,
}

/// Middleware that gives an error its body: JSON under `/api/`, and a page elsewhere.
pub(crate) async fn render_error(
    state: State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Response {
    let is_api = request.uri().path().starts_with("/api/");
    let mut response = next.run(request).await;
    let Some(failure) = response.extensions_mut().remove::<HttpError>() else { return response };
    let status = failure.status;
    let challenge =
        (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    if is_api {
        let mut body = json!({"error": failure.message});
        if let Some(conflict) = &failure.conflict {
            body["clash"] = json!(conflict);
        }
        return (status, challenge, Json(body)).into_response();
    }
    let title =
        if challenge.is_some() { "Sign in" } else { status.canonical_reason().unwrap_or("Error") };
    let page =
        ErrorPage { frame: Frame { base: state.base.clone(), ..Frame::new(title) }, failure };
    (status, challenge, Html(page.render().unwrap_or_default())).into_response()
}
