//! Authenticates a request by its bearer token, its cookie, a sign-in code in its URL, or the
//! site's proxy.
//!
//! Requests from loopback need authentication too, since a login node has many users.

use std::sync::Arc;

use anthill_scheduler_bridge::{Bridge, Caller, TokenPurpose};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use ring::digest::{Digest, SHA256, digest};
use serde::Deserialize;

use super::error::HttpError;
use super::parameters;
use super::state::{AppState, Session};

#[derive(Deserialize)]
struct SignInParameters {
    code: String,
}

const SECRET_HEADER: &str = "x-anthill-proxy-secret";
/// The header for the booking key. `Authorization` is not used, since a proxy may need that for
/// itself.
const KEY_HEADER: &str = "x-anthill-key";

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

/// Returns the session cookie's name. Cookies ignore ports, so each cluster on a host needs its
/// own.
fn cookie_name(bridge: &Bridge) -> String {
    format!("anthill-{}", bridge.cluster())
}

fn identify(bridge: &Bridge, headers: &HeaderMap) -> Option<Caller> {
    if let Some(authorization) = headers.get(header::AUTHORIZATION) {
        let (scheme, token) = authorization.to_str().ok()?.split_once(' ')?;
        let token = scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())?;
        return bridge.authenticate(TokenPurpose::Api, token);
    }
    let ours = format!("{}=", cookie_name(bridge));
    let lines = headers.get_all(header::COOKIE).into_iter();
    let mut cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.find_map(|cookie| {
        let token = cookie.trim_ascii().strip_prefix(ours.as_bytes())?;
        bridge.authenticate(TokenPurpose::Cookie, str::from_utf8(token).ok()?)
    })
}

/// Middleware that authenticates and rate-limits a request, or exchanges a sign-in code for a
/// cookie.
pub(crate) async fn require_session(
    State(state): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Response {
    let bridge = &state.bridge;
    let headers = request.headers();
    let caller = match state.proxy.as_ref().and_then(|proxy| proxy.user_name(headers)) {
        Some(name) => match Caller::behind_proxy(name).with_local_uid().await {
            Ok(caller) => Some(caller),
            Err(refusal) => return HttpError::from(refusal).into_response(),
        },
        None => None,
    };
    let is_proxied = caller.is_some() && !headers.contains_key(header::AUTHORIZATION);
    // A token takes precedence over the proxy, and the proxy over a possibly stale cookie.
    let caller = match headers.contains_key(header::AUTHORIZATION) {
        true => identify(bridge, headers).or(caller),
        false => caller.or_else(|| identify(bridge, headers)),
    };
    let Ok(SignInParameters { code }) = parameters::read(request.uri().query()) else {
        let Some(caller) = caller else {
            let message =
                "this needs a valid token from `anthill token`, or a link from `anthill open`";
            return HttpError::new(StatusCode::UNAUTHORIZED, message).into_response();
        };
        if let Err(refusal) = state.rate_limiter.admit(caller.name(), std::time::Instant::now()) {
            return refusal.into_response();
        }
        let key = headers.get(KEY_HEADER).and_then(|key| key.to_str().ok());
        let caller = key.and_then(|key| bridge.with_page_key(&caller, key)).unwrap_or(caller);
        request.extensions_mut().insert(Session { state, caller, is_proxied });
        return next.run(request).await;
    };

    // Redirect to remove the code from the address bar. A single leading slash keeps the redirect
    // on this host.
    let page = format!("{}/{}", state.base, request.uri().path().trim_start_matches(['/', '\\']));
    match (bridge.redeem_sign_in_code(&code, String::new()).await, caller) {
        (
            Some(anthill_scheduler_bridge::BrowserSession {
                cookie: token,
                page_key: key,
                lifetime_seconds: seconds,
            }),
            _,
        ) => {
            let name = cookie_name(bridge);
            let path = if state.base.is_empty() { "/" } else { &state.base };
            let secure = if bridge.url().starts_with("https:") { "; Secure" } else { "" };
            let cookie = format!(
                "{name}={token}; Path={path}; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"
            );
            // The key goes in the fragment, which reaches the page's script but is never sent to a
            // server.
            let page = Redirect::to(&format!("{page}#key={key}"));
            ([(header::SET_COOKIE, cookie)], page).into_response()
        }
        (None, Some(_)) => Redirect::to(&page).into_response(),
        (None, None) => {
            let message = "this link has been used or has expired; `anthill open` makes a new one";
            HttpError::new(StatusCode::UNAUTHORIZED, message).into_response()
        }
    }
}
