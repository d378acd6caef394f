//! Authenticates a request by its bearer token, its cookie, a sign-in code in its URL, or the
//! site's proxy.
//!
//! Requests from loopback need authentication too, since a login node has many users.
//!
//! A browser sends a cookie or passes through the proxy even when another site makes the request,
//! so those only allow reading. A change also needs the page key, a second secret that only
//! Anthill's own pages can read.

use std::sync::Arc;

use anthill_scheduler_bridge::{BrowserSession, Caller, TokenPurpose};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{Digest, SHA256, digest};
use serde::Deserialize;

use super::cookies::{self, Cookie};
use super::error::{HttpError, PROMETHEUS_ROOT};
use super::state::{AppState, Session};
use super::{parameters, user_agent};

#[derive(Deserialize)]
struct SignInParameters {
    code: String,
}

const SECRET_HEADER: &str = "x-anthill-proxy-secret";
/// The header for the page key. `Authorization` is not used, since a proxy may need that for
/// itself.
pub(crate) const KEY_HEADER: &str = "x-anthill-key";

/// A reverse proxy that authenticates users and passes on their names.
pub struct Proxy {
    user_header: String,
    secret: Digest,
}

impl Proxy {
    pub fn new(user_header: &str, secret: &str) -> Self {
        Self { user_header: user_header.into(), secret: digest(&SHA256, secret.as_bytes()) }
    }

    /// Returns whether the request carries the proxy's secret.
    pub(crate) fn has_secret(&self, headers: &HeaderMap) -> bool {
        // Compare digests, so that the time which the comparison takes reveals nothing about the
        // secret.
        let offered = headers.get(SECRET_HEADER).map(|secret| digest(&SHA256, secret.as_bytes()));
        offered.is_some_and(|offered| offered.as_ref() == self.secret.as_ref())
    }

    fn user_name(&self, headers: &HeaderMap) -> Option<String> {
        // Require exactly one user name. A second one would have come from the client, and would
        // mean that the proxy failed to remove it.
        let [name] = headers.get_all(&self.user_header).iter().collect::<Vec<_>>()[..] else {
            return None;
        };
        let name = str::from_utf8(name.as_bytes()).ok().filter(|name| !name.is_empty())?;
        self.has_secret(headers).then(|| name.into())
    }
}

fn identify(state: &AppState, headers: &HeaderMap) -> Option<Caller> {
    if let Some(authorization) = headers.get(header::AUTHORIZATION) {
        let (scheme, token) = authorization.to_str().ok()?.split_once(' ')?;
        let token = scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())?;
        return state.bridge.authenticate(TokenPurpose::Api, token);
    }
    let name = Cookie::session(state).name;
    let mut cookies = cookies::values(headers, &name);
    cookies.find_map(|cookie| state.bridge.authenticate(TokenPurpose::Cookie, cookie))
}

/// The password of basic authentication, as a bearer token. Some of Prometheus's clients can send a
/// credential in no other way. A browser repeats a password unasked, even for another site's page,
/// so only routes that change nothing may accept this.
fn password_as_token(headers: &HeaderMap) -> Option<HeaderValue> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    let (_, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    format!("Bearer {}", password.trim())
        .parse()
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))
}

/// Returns the request's session, if it has a valid credential. A token takes precedence over the
/// proxy, and the proxy over a possibly stale cookie.
async fn session(state: &Arc<AppState>, headers: &HeaderMap) -> Result<Option<Session>, HttpError> {
    let session = |caller, is_proxied| Session { state: state.clone(), caller, is_proxied };
    let has_token = headers.contains_key(header::AUTHORIZATION);
    let proxied = state.proxy.as_ref().and_then(|proxy| proxy.user_name(headers));
    Ok(match (identify(state, headers), proxied) {
        (Some(caller), proxied) if has_token || proxied.is_none() => Some(session(caller, false)),
        (_, Some(name)) => {
            Some(session(Caller::behind_proxy(name).with_local_uid().await?, !has_token))
        }
        (_, None) => None,
    })
}

/// Gives a browser its session, and sends it to `page`.
pub(crate) fn enter(state: &AppState, session: &BrowserSession, page: &str) -> Response {
    let cookie = Cookie::session(state).set(state, &session.cookie, session.lifetime_seconds);
    // The key goes in the fragment, which reaches the page's script but is never sent to a server.
    ([cookie], Redirect::to(&format!("{page}#key={}", session.page_key))).into_response()
}

/// Middleware that authenticates and rate-limits a request, or exchanges a sign-in code for a
/// cookie.
pub(crate) async fn require_session(
    State(state): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    if request.uri().path().starts_with(PROMETHEUS_ROOT)
        && let Some(token) = password_as_token(request.headers())
    {
        request.headers_mut().insert(header::AUTHORIZATION, token);
    }
    let session = session(&state, request.headers()).await?;
    let Ok(SignInParameters { code }) = parameters::read(request.uri().query()) else {
        let session = session.ok_or_else(|| not_signed_in(&state, request.uri().path()))?;
        return run_as(session, request, next).await;
    };

    // Redirect to remove the code from the address bar. A single leading slash keeps the redirect
    // on this host.
    let page = format!("{}/{}", state.base, request.uri().path().trim_start_matches(['/', '\\']));
    let description = format!("{}, from a sign-in link", user_agent::browser(request.headers()));
    match (state.bridge.redeem_sign_in_code(&code, description).await, session) {
        (Some(new), _) => Ok(enter(&state, &new, &page)),
        (None, Some(_)) => Ok(Redirect::to(&page).into_response()),
        (None, None) => {
            let message = "this link has been used or has expired; `anthill open` makes a new one";
            Err(HttpError::new(StatusCode::UNAUTHORIZED, message))
        }
    }
}

fn not_signed_in(state: &AppState, path: &str) -> HttpError {
    let message = if state.openid.is_some() && !path.contains("/api/") {
        "you are not signed in, or your session has ended"
    } else {
        "this needs a valid token from `anthill token`, or a link from `anthill open`"
    };
    HttpError::new(StatusCode::UNAUTHORIZED, message)
}

/// Handles a request in `session`, with the rights of the request's page key if it has one.
async fn run_as(
    mut session: Session,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let state = session.state.clone();
    state.rate_limiter.admit(session.caller.name(), std::time::Instant::now())?;
    let headers = request.headers().clone();
    let uri = request.uri().clone();
    let is_proxied = session.is_proxied;
    let mut has_stale_key = false;
    if let Some(key) =
        headers.get(KEY_HEADER).filter(|_| !headers.contains_key(header::AUTHORIZATION))
    {
        match state.bridge.with_page_key(&session.caller, key.to_str().unwrap_or_default()) {
            Some(caller) => session.caller = caller,
            None => has_stale_key = true,
        }
    }
    request.extensions_mut().insert(session.clone());
    let mut response = next.run(request).await;
    // An outer middleware renders error pages, and needs the session to show who is signed in.
    response.extensions_mut().insert(session);
    if response.status() != StatusCode::FORBIDDEN {
        return Ok(response);
    }
    // This collector may have learned of a revocation only while it handled the request.
    if !is_proxied && identify(&state, &headers).is_none() {
        return Err(not_signed_in(&state, uri.path()));
    }
    if has_stale_key {
        let message =
            "a cookie is read-only, and this browser has no valid page key; sign in again";
        return Err(HttpError::new(StatusCode::FORBIDDEN, message).needing_sign_in());
    }
    Ok(response)
}
