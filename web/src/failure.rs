//! A refused request, as JSON for the API and as a page for people.

use std::sync::Arc;

use anthill_protocol::BadId;
use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::Clash;
use askama::Template;
use axum::Json;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Response};
use serde_json::json;

use crate::Site;
use crate::pages::Frame;

#[derive(Clone)]
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    clash: Option<Box<Clash>>,
}

impl Failure {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), clash: None }
    }

    pub(crate) fn bad(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::NoSuchJob(_) | Refusal::NoSuchNode(_) => StatusCode::NOT_FOUND,
            Refusal::Invalid(_) => StatusCode::BAD_REQUEST,
            Refusal::Forbidden(_) => StatusCode::FORBIDDEN,
            Refusal::Clash(_) => StatusCode::CONFLICT,
            Refusal::NotNow(_) | Refusal::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        let failure = Self::new(status, &refusal);
        let Refusal::Clash(clash) = refusal else { return failure };
        Self { clash: Some(clash), ..failure }
    }
}

impl From<BadId> for Failure {
    fn from(error: BadId) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl From<askama::Error> for Failure {
    fn from(error: askama::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

/// The body is left to [`dress`], which knows what kind of route was asked for.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

#[derive(Template)]
#[template(path = "failure.html")]
struct FailurePage {
    frame: Frame,
    failure: Failure,
}

pub(crate) async fn dress(site: State<Arc<Site>>, request: Request, next: Next) -> Response {
    let is_api = request.uri().path().starts_with("/api/");
    let mut response = next.run(request).await;
    let Some(failure) = response.extensions_mut().remove::<Failure>() else { return response };
    let status = failure.status;
    let challenge =
        (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    if is_api {
        let mut body = json!({"error": failure.message});
        failure.clash.iter().for_each(|clash| body["clash"] = json!(clash));
        return (status, challenge, Json(body)).into_response();
    }
    let title =
        if challenge.is_some() { "Sign in" } else { status.canonical_reason().unwrap_or("Error") };
    let page =
        FailurePage { frame: Frame { base: site.base.clone(), ..Frame::new(title) }, failure };
    (status, challenge, Html(page.render().unwrap_or_default())).into_response()
}

pub(crate) async fn not_found() -> Failure {
    Failure::new(StatusCode::NOT_FOUND, "there is nothing at this address")
}

pub(crate) async fn wrong_method(method: Method) -> Failure {
    Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("this address does not take {method}"))
}
