//! A blocking HTTP client, for scraping exporters, calling webhooks, remote write and signing in.

use std::io::Read;
use std::sync::LazyLock;
use std::time::Duration;

use ureq::http::{Request, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::limits::{LimitError, MAX_OUTPUT_BYTES};

const POST_TIMEOUT: Duration = Duration::from_secs(10);
const SHOWN_BODY_BYTES: u64 = 1024;

/// Why a delivery failed, and whether a retry could succeed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DeliveryError {
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Permanent(String),
}

/// The machine's own root certificates, so that a site's certificate authority is trusted.
static ROOTS: LazyLock<RootCerts> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs().certs;
    RootCerts::from(found.iter().map(|one| Certificate::from_der(one).to_owned()))
});

pub(crate) fn check_url(url: &str) -> Result<Uri, &'static str> {
    let is_valid = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
    };
    url.parse().ok().filter(is_valid).ok_or("write a URL that begins with http:// or https://")
}

pub fn is_loopback(uri: &Uri) -> bool {
    matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

/// Builds a client for `url`. It follows no redirects, which could send a secret to another host.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, and needs only a C compiler")]
fn client(url: &str, timeout: Duration) -> Agent {
    let uri = check_url(url).unwrap_or_default();
    let mut tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    if uri.scheme_str() == Some("https") {
        tls = tls.root_certs(ROOTS.clone());
    }
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(ureq::Proxy::try_from_env().filter(|_| !is_loopback(&uri)))
        .timeout_global(Some(timeout))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("anthill/", env!("CARGO_PKG_VERSION")));
    config.build().into()
}

fn explain(error: ureq::Error, timeout: Duration) -> DeliveryError {
    DeliveryError::Transient(match error {
        ureq::Error::Timeout(_) => LimitError::Timeout(timeout).to_string(),
        ureq::Error::BodyExceedsLimit(_) => LimitError::OutputTooLarge.to_string(),
        ureq::Error::Io(error) => error.to_string(),
        error => error.to_string(),
    })
}

fn check_status(response: Response<Body>) -> Result<Body, DeliveryError> {
    let why = format!("it answered {}", response.status());
    match response.status().as_u16() {
        200..300 => Ok(response.into_body()),
        408 | 429 | 500.. => Err(DeliveryError::Transient(why)),
        _ => Err(DeliveryError::Permanent(why)),
    }
}

pub(crate) fn get(url: &str, timeout: Duration) -> Result<Vec<u8>, DeliveryError> {
    let response = client(url, timeout).get(url).header("Accept", "text/plain").call();
    let response = response.map_err(|error| explain(error, timeout))?;
    let body = check_status(response)?.into_with_config();
    body.limit(MAX_OUTPUT_BYTES as u64).read_to_vec().map_err(|error| explain(error, timeout))
}

fn send<'a>(
    url: &str,
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Result<Response<Body>, DeliveryError> {
    let request = client(url, POST_TIMEOUT).post(url);
    let request =
        headers.into_iter().fold(request, |so_far, (name, value)| so_far.header(name, value));
    request.send(body).map_err(|error| explain(error, POST_TIMEOUT))
}

pub(crate) fn post<'a>(
    url: &str,
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Result<(), DeliveryError> {
    check_status(send(url, headers, body)?).map(drop)
}

/// Posts `body`, and returns the status, even if it is an error, with the start of the response
/// body.
pub fn post_for_response<'a>(
    url: &str,
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    body: &[u8],
) -> Result<(u16, String), DeliveryError> {
    let response = send(url, headers, body)?;
    let status = response.status().as_u16();
    let mut start = Vec::new();
    // Return the status even if reading the body fails.
    let _ = response.into_body().into_reader().take(SHOWN_BODY_BYTES).read_to_end(&mut start);
    Ok((status, String::from_utf8_lossy(&start).into_owned()))
}

/// Sends a request, and returns the whole response, whatever its status.
pub fn exchange(request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, DeliveryError> {
    let agent = client(&request.uri().to_string(), POST_TIMEOUT);
    let response =
        if request.body().is_empty() { agent.run(request.map(drop)) } else { agent.run(request) };
    let (head, body) = response.map_err(|error| explain(error, POST_TIMEOUT))?.into_parts();
    let body = body.into_with_config().limit(MAX_OUTPUT_BYTES as u64).read_to_vec();
    Ok(Response::from_parts(head, body.map_err(|error| explain(error, POST_TIMEOUT))?))
}
