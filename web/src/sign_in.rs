//! Finds out who is asking: from a bearer token, a cookie, a sign-in code in the link, or the
//! site's proxy.
//!
//! Listening on loopback is no login, since a login node has many users.

use std::sync::Arc;

use anthill_scheduler_bridge::{Bridge, Caller, Purpose};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use ring::digest::{Digest, SHA256, digest};
use serde::Deserialize;

use crate::failure::Failure;
use crate::{Site, Visitor, parameters};

#[derive(Deserialize)]
struct Link {
    code: String,
}

const SECRET_HEADER: &str = "x-anthill-proxy-secret";
/// Not `Authorization`, which a proxy may need for itself.
const KEY_HEADER: &str = "x-anthill-key";

/// A server in front of ours, which has signed its users in.
pub struct Proxy {
    user_header: String,
    secret: Digest,
}

impl Proxy {
    pub fn new(user_header: &str, secret: &str) -> Self {
        Self { user_header: user_header.into(), secret: digest(&SHA256, secret.as_bytes()) }
    }

    /// Whether the request carries the proxy's secret.
    pub(crate) fn has_signed(&self, headers: &HeaderMap) -> bool {
        // How long it takes to compare two digests tells nothing of the secret.
        let offered = headers.get(SECRET_HEADER).map(|secret| digest(&SHA256, secret.as_bytes()));
        offered.is_some_and(|offered| offered.as_ref() == self.secret.as_ref())
    }

    fn user_name(&self, headers: &HeaderMap) -> Option<String> {
        // A second name would be the visitor's own, which the proxy failed to take out.
        let [name] = headers.get_all(&self.user_header).iter().collect::<Vec<_>>()[..] else {
            return None;
        };
        let name = str::from_utf8(name.as_bytes()).ok().filter(|name| !name.is_empty())?;
        self.has_signed(headers).then(|| name.into())
    }
}

/// Cookies ignore ports, so each cluster on a host needs a name of its own.
fn cookie_name(bridge: &Bridge) -> String {
    format!("anthill-{}", bridge.cluster())
}

fn identify(bridge: &Bridge, headers: &HeaderMap) -> Option<Caller> {
    if let Some(authorization) = headers.get(header::AUTHORIZATION) {
        let (scheme, token) = authorization.to_str().ok()?.split_once(' ')?;
        let token = scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())?;
        return bridge.authenticate(Purpose::Api, token);
    }
    let ours = format!("{}=", cookie_name(bridge));
    let lines = headers.get_all(header::COOKIE).into_iter();
    let mut cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.find_map(|cookie| {
        let token = cookie.trim_ascii().strip_prefix(ours.as_bytes())?;
        bridge.authenticate(Purpose::Cookie, str::from_utf8(token).ok()?)
    })
}

pub(crate) async fn require(
    State(site): State<Arc<Site>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (bridge, headers) = (&site.bridge, request.headers());
    let caller = match site.proxy.as_ref().and_then(|proxy| proxy.user_name(headers)) {
        Some(name) => match Caller::behind_proxy(name).with_local_uid().await {
            Ok(caller) => Some(caller),
            Err(refusal) => return Failure::from(refusal).into_response(),
        },
        None => None,
    };
    let is_proxied = caller.is_some() && !headers.contains_key(header::AUTHORIZATION);
    // A token says more than a proxy does, and a proxy more than an old cookie.
    let caller = match headers.contains_key(header::AUTHORIZATION) {
        true => identify(bridge, headers).or(caller),
        false => caller.or_else(|| identify(bridge, headers)),
    };
    let Ok(Link { code }) = parameters::read(request.uri().query()) else {
        let Some(caller) = caller else {
            let message =
                "this needs a valid token from `anthill token`, or a link from `anthill open`";
            return Failure::new(StatusCode::UNAUTHORIZED, message).into_response();
        };
        if let Err(refusal) = site.pace.admit(caller.name(), std::time::Instant::now()) {
            return refusal.into_response();
        }
        let key = headers.get(KEY_HEADER).and_then(|key| key.to_str().ok());
        let booker = key.and_then(|key| bridge.authenticate(Purpose::Booking, key));
        let caller = booker.filter(|booker| booker.is_same_user(&caller)).unwrap_or(caller);
        request.extensions_mut().insert(Visitor { site, caller, is_proxied });
        return next.run(request).await;
    };

    // The code leaves the address bar. One leading slash keeps the redirect on this host.
    let page = format!("{}/{}", site.base, request.uri().path().trim_start_matches(['/', '\\']));
    match (bridge.redeem(&code), caller) {
        (Some((token, key, seconds)), _) => {
            let (name, path) =
                (cookie_name(bridge), if site.base.is_empty() { "/" } else { &site.base });
            let secure = if bridge.url().starts_with("https:") { "; Secure" } else { "" };
            let cookie = format!(
                "{name}={token}; Path={path}; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"
            );
            // A fragment reaches the page's script, and no server.
            let page = Redirect::to(&format!("{page}#key={key}"));
            ([(header::SET_COOKIE, cookie)], page).into_response()
        }
        (None, Some(_)) => Redirect::to(&page).into_response(),
        (None, None) => {
            let message = "this link has been used or has expired; `anthill open` makes a new one";
            Failure::new(StatusCode::UNAUTHORIZED, message).into_response()
        }
    }
}
