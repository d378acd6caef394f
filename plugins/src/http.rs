//! The HTTP client, for exporters, webhooks and remote write. Every call blocks.

use std::io::Read;
use std::sync::LazyLock;
use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::program::{MAX_OUTPUT_BYTES, past_deadline, too_much};

const POST_DEADLINE: Duration = Duration::from_secs(10);
const SHOWN_BODY_BYTES: u64 = 1024;

/// Why something was not delivered.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Undelivered {
    #[error("{0}")]
    ForNow(String),
    #[error("{0}")]
    ForGood(String),
}

/// The machine's own, so that a site's authority counts.
static ROOTS: LazyLock<RootCerts> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs().certs;
    RootCerts::from(found.iter().map(|one| Certificate::from_der(one).to_owned()))
});

pub(crate) fn check_url(url: &str) -> Result<Uri, &'static str> {
    let is_sound = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
    };
    url.parse().ok().filter(is_sound).ok_or("write a URL that begins with http:// or https://")
}

/// Follows no redirect, which could take a secret elsewhere.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, and needs only a C compiler")]
fn client(url: &str, deadline: Duration) -> Agent {
    let uri = check_url(url).unwrap_or_default();
    let mut tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    if uri.scheme_str() == Some("https") {
        tls = tls.root_certs(ROOTS.clone());
    }
    let is_here = matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(ureq::Proxy::try_from_env().filter(|_| !is_here))
        .timeout_global(Some(deadline))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("anthill/", env!("CARGO_PKG_VERSION")));
    config.build().into()
}

fn explain(error: ureq::Error, deadline: Duration) -> String {
    match error {
        ureq::Error::Timeout(_) => past_deadline(deadline),
        ureq::Error::BodyExceedsLimit(_) => too_much(),
        ureq::Error::Io(error) => error.to_string(),
        error => error.to_string(),
    }
}

fn accepted(response: Response<Body>) -> Result<Body, Undelivered> {
    let why = format!("it answered {}", response.status());
    match response.status().as_u16() {
        200..300 => Ok(response.into_body()),
        408 | 429 | 500.. => Err(Undelivered::ForNow(why)),
        _ => Err(Undelivered::ForGood(why)),
    }
}

pub(crate) fn get(url: &str, deadline: Duration) -> Result<Vec<u8>, String> {
    let response = client(url, deadline).get(url).header("Accept", "text/plain").call();
    let response = response.map_err(|error| explain(error, deadline))?;
    let body = accepted(response).map_err(|error| error.to_string())?.into_with_config();
    body.limit(MAX_OUTPUT_BYTES as u64).read_to_vec().map_err(|error| explain(error, deadline))
}

fn send<'a>(
    url: &str,
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Result<Response<Body>, Undelivered> {
    let request = client(url, POST_DEADLINE).post(url);
    let request =
        headers.into_iter().fold(request, |so_far, (name, value)| so_far.header(name, value));
    request.send(body).map_err(|error| Undelivered::ForNow(explain(error, POST_DEADLINE)))
}

pub(crate) fn post<'a>(
    url: &str,
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Result<(), Undelivered> {
    accepted(send(url, headers, body)?).map(drop)
}

/// Returns any status, with the start of the answer's body.
pub fn post_for_answer<'a>(
    url: &str,
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Result<(u16, String), Undelivered> {
    let response = send(url, headers, body)?;
    let status = response.status().as_u16();
    let mut start = Vec::new();
    // The status stands even if the body breaks off.
    let _ = response.into_body().into_reader().take(SHOWN_BODY_BYTES).read_to_end(&mut start);
    Ok((status, String::from_utf8_lossy(&start).into_owned()))
}
