//! Handles plain HTTP requests that have crossed a network, and so may have been read or altered.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use super::error::HttpError;
use super::state::AppState;

/// Marks the requests of a connection without TLS that comes from neither loopback nor a listed
/// proxy.
#[derive(Clone)]
pub(crate) struct Unencrypted;

/// Middleware that redirects a user who typed an address without `https://`. A request that may
/// hold a credential is rejected instead, because a client that followed the redirect would leak it
/// on every call.
pub(crate) async fn require_encryption(
    state: State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let is_from_proxy = || state.proxy.as_ref().is_some_and(|proxy| proxy.has_secret(headers));
    if request.extensions().get::<Unencrypted>().is_none() || is_from_proxy() {
        return next.run(request).await;
    }
    let url = state.bridge.url();
    let may_hold_credential = request.method() != Method::GET
        || request.uri().query().is_some()
        || headers.contains_key(header::AUTHORIZATION);
    if url.starts_with("https://") && !may_hold_credential {
        return Redirect::temporary(&format!("{url}{}", request.uri().path())).into_response();
    }
    let why = "plain HTTP is served only on loopback and to the `proxy_addresses` in anthill.toml; \
               use https://, with the certificate that `anthill ca` prints";
    HttpError::new(StatusCode::FORBIDDEN, why).into_response()
}
