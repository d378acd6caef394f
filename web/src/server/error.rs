//! HTTP errors, and the status that each kind of failure gets.

use anthill_protocol::ParseIdError;
use anthill_protocol::reservation::Conflict;
use anthill_protocol::rpc::request::ApiError;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

/// The start of the paths of Prometheus's API.
pub(crate) const PROMETHEUS_ROOT: &str = "/prometheus/";

#[derive(Clone)]
pub(crate) struct HttpError {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    pub(crate) conflict: Option<Box<Conflict>>,
    /// Whether signing in again may help, although the status is not 401.
    pub(crate) needs_sign_in: bool,
    /// Whether a query ran out of time, which Prometheus's API distinguishes from other causes of
    /// status 503.
    pub(crate) is_timeout: bool,
}

impl HttpError {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
            conflict: None,
            needs_sign_in: false,
            is_timeout: false,
        }
    }

    pub(crate) fn needing_sign_in(self) -> Self {
        Self { needs_sign_in: true, ..self }
    }

    /// The `errorType` that Prometheus's API gives such an error.
    pub(crate) fn prometheus_type(&self) -> &'static str {
        match self.status {
            _ if self.is_timeout => "timeout",
            StatusCode::UNPROCESSABLE_ENTITY => "execution",
            StatusCode::NOT_FOUND => "not_found",
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => "unavailable",
            StatusCode::INTERNAL_SERVER_ERROR => "internal",
            _ => "bad_data",
        }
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

/// The body is left to `pages::error::render_error`, which knows which kind of route was requested.
impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

pub(crate) async fn not_found() -> HttpError {
    HttpError::new(StatusCode::NOT_FOUND, "there is nothing at this address")
}

pub(crate) async fn wrong_method(method: Method) -> HttpError {
    HttpError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this address does not accept {method}"))
}
