//! Reads and sets the cookies that sign a browser in.

use axum::http::{HeaderMap, HeaderName, header};

use super::state::AppState;

/// Returns every value that the request has for the cookie `name`.
pub(crate) fn values<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a str> {
    // Another program on the host may have set a cookie that is not UTF-8.
    let lines = headers.get_all(header::COOKIE).into_iter();
    let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.filter_map(move |cookie| {
        str::from_utf8(cookie.trim_ascii()).ok()?.strip_prefix(name)?.strip_prefix('=')
    })
}

/// A cookie that scripts cannot read.
pub(crate) struct Cookie {
    pub(crate) name: String,
    /// The path beneath the public URL to which the browser sends the cookie, or "" for all.
    pub(crate) path: &'static str,
}

impl Cookie {
    /// The session's cookie. Cookies ignore ports, so each cluster on a host needs its own name.
    pub(crate) fn session(state: &AppState) -> Self {
        Self { name: format!("anthill-{}", state.bridge.cluster()), path: "" }
    }

    pub(crate) fn set(&self, state: &AppState, value: &str, seconds: u64) -> (HeaderName, String) {
        let name = &self.name;
        let path = format!("{}{}", state.base, self.path);
        let path = if path.is_empty() { "/" } else { &path };
        let secure = if state.bridge.url().starts_with("https:") { "; Secure" } else { "" };
        let line = format!(
            "{name}={value}; Path={path}; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"
        );
        (header::SET_COOKIE, line)
    }

    pub(crate) fn remove(&self, state: &AppState) -> (HeaderName, String) {
        self.set(state, "", 0)
    }
}
