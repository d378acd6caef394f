//! Pages and the HTTP API. Internal to Anthill.
//!
//! Both only put requests to the bridge, after `sign_in` has said who is asking. The `pages` are
//! rendered here; `assets/charts.js` draws their `charts`, and `assets/site.js` keeps a live one
//! fresh by fetching it again. The [`files`] are what people download, and the command line writes.
//! Frameworks come in by `mesos`. `connections`, `uploads`, `answers` and `pace` bound what a caller can take.

mod answers;
mod api;
mod assets;
mod charts;
mod connections;
mod failure;
pub mod files;
mod https;
mod mesos;
mod pace;
mod pages;
mod parameters;
mod plain_http;
mod sign_in;
mod uploads;
mod words;

use std::net::IpAddr;
use std::sync::Arc;

use anthill_protocol::answer_budget::AnswerBudget;
use anthill_protocol::request::{FromResponse, Refusal, Request};
use anthill_scheduler_bridge::{Bridge, Caller};
use axum::extract::{self, State};
use axum::http::{HeaderValue, header};
use axum::middleware::{from_fn, from_fn_with_state, map_request_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use tokio::net::TcpListener;

pub use https::{Https, HttpsError};
pub use pages::job::report;
pub use sign_in::Proxy;

/// plotly.js sets inline styles. Nothing may come from, or go to, another host.
const POLICY: &str = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; \
                      base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

struct Site {
    bridge: Arc<Bridge>,
    /// The path of the public URL, without a trailing slash. Every link begins with it.
    base: String,
    proxy: Option<Proxy>,
    pace: pace::Pace,
    answers: AnswerBudget,
}

/// A signed-in caller's way to the bridge.
#[derive(Clone)]
struct Visitor {
    site: Arc<Site>,
    caller: Caller,
    /// Whether the proxy has vouched for this very request.
    is_proxied: bool,
}

impl Visitor {
    async fn ask<T: FromResponse>(&self, request: Request) -> Result<T, Refusal> {
        T::from_response(self.site.bridge.handle(&self.caller, request).await?)
    }
}

pub async fn serve(
    listener: TcpListener,
    bridge: Arc<Bridge>,
    https: Https,
    proxy_addresses: Vec<IpAddr>,
    proxy: Option<Proxy>,
) -> std::convert::Infallible {
    let base =
        bridge.url().splitn(4, '/').nth(3).map(|path| format!("/{path}")).unwrap_or_default();
    let site = Arc::new(Site {
        bridge,
        base,
        proxy,
        pace: Default::default(),
        answers: Default::default(),
    });
    let routes = pages::routes()
        .merge(api::routes(&site.base))
        .route("/metrics", get(metrics))
        .fallback(failure::not_found)
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(from_fn(answers::limit))
        .layer(from_fn_with_state(site.clone(), sign_in::require))
        .route("/reservations.ics", get(pages::calendar::feed).with_state(site.clone()))
        .route("/api/v1/scheduler", post(mesos::call).with_state(site.clone()))
        .route("/version", get(mesos::version))
        .route("/healthz", get("ok\n"))
        .route("/assets/{name}", get(assets::serve))
        .layer(from_fn_with_state(site.clone(), plain_http::refuse))
        .layer(from_fn_with_state(site.clone(), failure::dress))
        .layer(map_response(add_safety_headers));
    // A router's own layers come after routing, which is too late to change the path.
    let router =
        Router::new().fallback_service(routes).layer(map_request_with_state(site, strip_base));
    connections::serve(listener, https, &proxy_addresses, router).await
}

async fn metrics(visitor: Extension<Visitor>) -> Result<impl IntoResponse, failure::Failure> {
    let text: String = visitor.ask(Request::Exposition).await?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// A proxy may or may not have done so already.
async fn strip_base(site: State<Arc<Site>>, mut request: extract::Request) -> extract::Request {
    let rest =
        request.uri().path_and_query().and_then(|whole| whole.as_str().strip_prefix(&site.base));
    let rest = rest.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
    if let Some(Ok(uri)) =
        rest.map(|rest| format!("/{}", rest.strip_prefix('/').unwrap_or(rest)).parse())
    {
        *request.uri_mut() = uri;
    }
    request
}

async fn add_safety_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
