//! Finds out who is asking: from a bearer token, a cookie, or a sign-in code in the link.
//!
//! Listening on loopback is no login, since a login node has many users.

use std::sync::Arc;

use anthill_scheduler_bridge::{Bridge, Caller, Purpose};
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use serde::Deserialize;

use crate::Visitor;
use crate::failure::Failure;

#[derive(Deserialize)]
struct Link {
    code: String,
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
    State(bridge): State<Arc<Bridge>>,
    mut request: Request,
    next: Next,
) -> Response {
    let caller = identify(&bridge, request.headers());
    let Ok(Query(Link { code })) = Query::try_from_uri(request.uri()) else {
        let Some(caller) = caller else {
            let message =
                "this needs a valid token from `anthill token`, or a link from `anthill open`";
            return Failure::new(StatusCode::UNAUTHORIZED, message).into_response();
        };
        request.extensions_mut().insert(Visitor { bridge, caller });
        return next.run(request).await;
    };

    // The code leaves the address bar. One leading slash keeps the redirect on this host.
    let page = Redirect::to(&format!("/{}", request.uri().path().trim_start_matches(['/', '\\'])));
    match (bridge.redeem(&code), caller) {
        (Some((token, seconds)), _) => {
            let name = cookie_name(&bridge);
            let cookie =
                format!("{name}={token}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax");
            ([(header::SET_COOKIE, cookie)], page).into_response()
        }
        (None, Some(_)) => page.into_response(),
        (None, None) => {
            let message = "this link has been used or has expired; `anthill open` makes a new one";
            Failure::new(StatusCode::UNAUTHORIZED, message).into_response()
        }
    }
}
