//! Builds JSON responses.

use std::io;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

pub(super) fn response(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

/// Serialises a value into a response. axum's `Json` writes through a layer that is slow for many
/// small numbers.
pub(super) fn to_response(value: &impl Serialize) -> io::Result<Response> {
    Ok(response(serde_json::to_vec(value)?.into()))
}
