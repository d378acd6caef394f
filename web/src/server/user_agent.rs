//! Names a request's browser, so that users can tell their sessions apart.

use axum::http::{HeaderMap, header};

/// A word in `User-Agent`, and what it stands for. Browsers also name those that they derive from,
/// so the order matters.
type Names = &'static [(&'static str, &'static str)];

const BROWSERS: Names = &[
    ("Edg", "Edge"),
    ("Firefox/", "Firefox"),
    ("FxiOS/", "Firefox"),
    ("Chrome/", "Chrome"),
    ("CriOS/", "Chrome"),
    ("Safari/", "Safari"),
    ("curl/", "curl"),
];
const SYSTEMS: Names = &[
    ("Android", "Android"),
    ("iPhone", "iOS"),
    ("iPad", "iOS"),
    ("Mac OS", "macOS"),
    ("Windows", "Windows"),
    ("CrOS", "ChromeOS"),
    ("Linux", "Linux"),
];

/// Returns a text such as "Firefox on Linux". None of the client's own text is kept.
pub(crate) fn browser(headers: &HeaderMap) -> String {
    let agent = headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok());
    let agent = agent.unwrap_or_default();
    let find = |names: Names| names.iter().find(|(word, _)| agent.contains(word)).map(|one| one.1);
    let browser = find(BROWSERS).unwrap_or("An unknown browser");
    find(SYSTEMS).map_or(browser.into(), |system| format!("{browser} on {system}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_browser_is_not_taken_for_those_that_it_imitates() {
        for (agent, name) in [
            ("(Windows NT 10.0) Chrome/130.0 Safari/537.36 Edg/130.0", "Edge on Windows"),
            ("(Linux; Android 14) Chrome/130.0 Mobile Safari/537.36", "Chrome on Android"),
            ("(iPhone; CPU iPhone OS 18_0 like Mac OS X) Safari/604.1", "Safari on iOS"),
            ("<script>", "An unknown browser"),
        ] {
            let headers = HeaderMap::from_iter([(header::USER_AGENT, agent.parse().unwrap())]);
            assert_eq!(browser(&headers), name);
        }
    }
}
