//! HTTP errors, rendered as JSON for the API and as a page for browsers.

use std::sync::Arc;

use anthill_protocol::ParseIdError;
use anthill_protocol::reservation::Conflict;
use anthill_protocol::rpc::request::ApiError;
use askama::Template;
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use serde_json::json;

use super::state::AppState;
use crate::pages::Frame;

#[derive(Clone)]
pub(crate) struct HttpError {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    conflict: Option<Box<Conflict>>,
}

impl HttpError {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), conflict: None }
    }

    pub(crate) fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<ApiError> for HttpError {
    fn from(refusal: ApiError) -> Self {
        let status = match refusal {
            ApiError::NoSuchJob(_) | ApiError::NoSuchNode(_) => StatusCode::NOT_FOUND,
            ApiError::Invalid(_) => StatusCode::BAD_REQUEST,
            ApiError::Forbidden(_) => StatusCode::FORBIDDEN,
            ApiError::Conflict(_) => StatusCode::CONFLICT,
            ApiError::NotNow(_) | ApiError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        let failure = Self::new(status, &refusal);
        let ApiError::Conflict(conflict) = refusal else { return failure };
        Self { conflict: Some(conflict), ..failure }
    }
}

impl From<ParseIdError> for HttpError {
    fn from(error: ParseIdError) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }
}

impl From<std::io::Error> for HttpError {
    fn from(error: std::io::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl From<askama::Error> for HttpError {
    fn from(error: askama::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

/// The body is left to [`render_error`], which knows which kind of route was requested.
impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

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
        for conflict in failure.conflict.iter() {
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

pub(crate) async fn not_found() -> HttpError {
    HttpError::new(StatusCode::NOT_FOUND, "there is nothing at this address")
}

pub(crate) async fn wrong_method(method: Method) -> HttpError {
    HttpError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this address does not accept {method}"))
}
