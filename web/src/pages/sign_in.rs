//! The pages that need no session: those that sign a browser in, and the one after signing out.

use std::sync::Arc;

use askama::Template;
use axum::Router;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use axum::routing::get;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Frame, PageResult, render};
use crate::server::cookies::{self, Cookie};
use crate::server::error::HttpError;
use crate::server::openid::OpenId;
use crate::server::openid::attempt::{ATTEMPT_SECONDS, Attempt};
use crate::server::state::AppState;
use crate::server::{auth, parameters, user_agent};

const CALLBACK: &str = "/sign-in/callback";
/// The longest address to return to after signing in. It must fit in a cookie.
const MAX_NEXT_BYTES: usize = 2000;

pub(crate) fn routes(state: Arc<AppState>) -> Router {
    Router::new()
        .route("/sign-in", get(sign_in))
        .route("/sign-in/start", get(start))
        .route(CALLBACK, get(callback))
        .route("/signed-out", get(signed_out))
        .with_state(state)
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct NextParameters {
    /// The page to show after signing in, with the public URL's path prefix.
    next: String,
}

/// Returns the link that signs in through the provider and then shows `page`, which has no prefix.
pub(super) fn link(state: &AppState, page: &str) -> String {
    let base = &state.base;
    let next = NextParameters { next: format!("{base}{}", own_page("", page)) };
    format!("{base}/sign-in?{}", parameters::written(&next))
}

/// Returns `next` without the prefix, or the front page if `next` is not one of Anthill's pages.
fn own_page<'a>(base: &str, next: &'a str) -> &'a str {
    // A browser resolves `..`, even if it is escaped, and would take the page key out of the prefix.
    let has_dot_segment = |page: &str| {
        let path = page.split('?').next().unwrap_or_default().to_ascii_lowercase();
        path.replace("%2e", ".").split('/').any(|segment| matches!(segment, "." | ".."))
    };
    let is_page = |page: &&str| {
        page.starts_with('/')
            && !page.starts_with("/sign")
            && !has_dot_segment(page)
            && page.len() <= MAX_NEXT_BYTES
            && page.bytes().all(|byte| byte.is_ascii_graphic() && !b"#\"\\".contains(&byte))
    };
    next.strip_prefix(base).filter(is_page).unwrap_or("/")
}

fn openid(state: &AppState) -> Result<&OpenId, HttpError> {
    let how = "run `anthill open` on the cluster, and follow the link that it prints";
    state.openid.as_ref().ok_or_else(|| HttpError::new(StatusCode::UNAUTHORIZED, how))
}

/// Each attempt has a cookie of its own, so that several tabs can sign in at once.
fn attempt_cookie(attempt_state: &str) -> Cookie {
    Cookie { name: format!("anthill-sign-in-{attempt_state}"), path: CALLBACK }
}

/// Moves to the public URL before an attempt begins. The provider sends the browser back there, and
/// a cookie that was set under another name of this host would be missing.
async fn sign_in(
    state: State<Arc<AppState>>,
    RawQuery(query): RawQuery,
) -> Result<Redirect, HttpError> {
    openid(&state)?;
    let query = parameters::written(&parameters::read::<NextParameters>(query.as_deref())?);
    Ok(Redirect::to(&format!("{}/sign-in/start?{query}", state.bridge.url())))
}

async fn start(
    state: State<Arc<AppState>>,
    RawQuery(query): RawQuery,
) -> Result<Response, HttpError> {
    let NextParameters { next } = parameters::read(query.as_deref())?;
    let callback = format!("{}{CALLBACK}", state.bridge.url());
    let page = own_page(&state.base, &next).into();
    let attempt = Attempt::begin(&state.bridge.sign_in_secret(), callback, page, Timestamp::now());
    let cookie = attempt_cookie(&attempt.state).set(&state, &attempt.to_cookie(), ATTEMPT_SECONDS);
    let provider = openid(&state)?.authorization_url(attempt).await.map_err(failed)?;
    Ok(([cookie], Redirect::to(&provider)).into_response())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CallbackParameters {
    state: String,
    code: Option<String>,
    error: Option<String>,
    error_description: Option<String>,
}

async fn callback(
    state: State<Arc<AppState>>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Result<Response, HttpError> {
    let openid = openid(&state)?;
    let answer: CallbackParameters = parameters::read(query.as_deref())?;
    let cookie = attempt_cookie(&answer.state);
    let secret = state.bridge.sign_in_secret();
    let attempt = cookies::values(&headers, &cookie.name)
        .find_map(|value| Attempt::resume(&secret, &answer.state, value, Timestamp::now()));
    // Nothing else in the query is trusted, or even shown, unless this browser began the attempt.
    let Some(attempt) = attempt else {
        let why = format!(
            "this sign-in is already over, took more than {} minutes, or began in another browser",
            ATTEMPT_SECONDS / 60
        );
        return Err(HttpError::bad_request(why).needing_sign_in());
    };
    let Some(code) = answer.code else {
        let why = answer.error_description.or(answer.error).unwrap_or("it gave no reason".into());
        let why = format!("the OpenID provider did not sign you in: {why:.300}");
        return Err(HttpError::new(StatusCode::FORBIDDEN, why).needing_sign_in());
    };
    // The address is absolute, so that no `next` can lead to another host.
    let page = format!("{}{}", state.bridge.url(), attempt.next);
    let user = openid.user(attempt, code).await.map_err(failed)?;
    tracing::info!(user = user.name, "signed in through the OpenID provider");
    let description = format!("{}, through the OpenID provider", user_agent::browser(&headers));
    let session = state.bridge.sign_in(user, openid.session_seconds, description).await;
    let used = AppendHeaders([cookie.remove(&state)]);
    Ok((used, auth::enter(&state, &session, &page)).into_response())
}

/// Logs why a sign-in failed, since the user who sees the error can rarely fix its cause.
fn failed(error: HttpError) -> HttpError {
    tracing::warn!(why = error.message, "a sign-in through the OpenID provider failed");
    error.needing_sign_in()
}

/// The links to the OpenID provider that a page offers to a browser that is not signed in.
pub(super) struct ProviderLinks {
    pub(super) sign_in: String,
    pub(super) sign_out: Option<String>,
}

#[derive(Template)]
#[template(path = "signed_out.html")]
struct SignedOutPage {
    frame: Frame,
    provider: Option<ProviderLinks>,
}

async fn signed_out(state: State<Arc<AppState>>) -> PageResult {
    let mut provider = None;
    if let Some(openid) = &state.openid {
        let sign_out = openid.sign_out_url().await;
        provider = Some(ProviderLinks { sign_in: link(&state, "/"), sign_out });
    }
    let frame = Frame { base: state.base.clone(), ..Frame::new("Signed out") };
    render(SignedOutPage { frame, provider })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sign_in_returns_only_to_one_of_our_pages() {
        let of_length = |bytes: usize| format!("/{}", "x".repeat(bytes - 1));
        for page in ["/jobs?name=a%20b", "/users/a.b?x=/../", &of_length(2000)] {
            assert_eq!(own_page("/hpc", &format!("/hpc{page}")), page);
        }
        for next in
            ["", "https://a.org/", "/hpc.a.org", "/hpc/a\nb", "/hpc/#key=1", "/hpc/signed-out"]
        {
            assert_eq!(own_page("/hpc", next), "/");
        }
        for next in ["/hpc/../other", "/hpc/jobs/%2E./%2e%2e/other", "/hpc/./sign-in"] {
            assert_eq!(own_page("/hpc", next), "/");
        }
        assert_eq!(own_page("", &of_length(2001)), "/");
    }
}
