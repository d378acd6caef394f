//! The web pages and the HTTP API. This crate is internal to Anthill.
//!
//! Both only send requests to the bridge, once the caller is authenticated. Start reading at
//! [`serve`], which puts the routes and the middleware together.
//!
//! - `server` accepts connections, authenticates callers, and limits the resources that each can
//!   take.
//! - `charts` prepares chart data, which `assets/charts.js` draws.
//! - `pages` renders the HTML. `assets/live.js` keeps a live page fresh by fetching it again.
//! - `api` serves `/api/v1`, including the endpoint for Mesos frameworks, and Prometheus's API.

mod api;
mod charts;
mod pages;
mod server;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anthill_scheduler_bridge::Bridge;
use axum::Router;
use axum::extract::{self, State};
use axum::http::{HeaderValue, header};
use axum::middleware::{Next, from_fn, from_fn_with_state, map_request_with_state, map_response};
use axum::response::Response;
use axum::routing::{get, post};
use tokio::net::TcpListener;
use tracing::Instrument;

use api::mesos;
use server::state::AppState;
use server::{assets, auth, connections, error, plain_http, response_limits};

pub use pages::job::report;
pub use pages::monthly_report::MonthlyReport;
pub use server::auth::Proxy;
pub use server::https::{Https, HttpsError};
pub use server::openid::{OpenId, OpenIdConfig, OpenIdConfigError};

/// The Content-Security-Policy. It allows inline styles, which size bars and charts, and no traffic to or
/// from another host.
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; \
                      base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

/// Serves the pages and the API on `listener`, forever.
pub async fn serve(
    listener: TcpListener,
    bridge: Arc<Bridge>,
    https: Https,
    proxy_addresses: Vec<IpAddr>,
    proxy: Option<Proxy>,
    openid: Option<OpenId>,
) -> std::convert::Infallible {
    let base =
        bridge.url().splitn(4, '/').nth(3).map(|path| format!("/{path}")).unwrap_or_default();
    let state = Arc::new(AppState {
        bridge,
        base,
        proxy,
        openid,
        rate_limiter: Default::default(),
        response_budget: Default::default(),
    });
    let routes = pages::routes()
        .merge(api::routes(&state.base))
        .merge(api::prometheus::routes())
        .fallback(error::not_found)
        .method_not_allowed_fallback(error::wrong_method)
        .layer(from_fn(response_limits::limit))
        .layer(from_fn_with_state(state.clone(), auth::require_session))
        .merge(pages::sign_in::routes(state.clone()))
        .route("/reservations.ics", get(pages::calendar::feed).with_state(state.clone()))
        .route("/api/v1/scheduler", post(mesos::call).with_state(state.clone()))
        .route("/version", get(mesos::version))
        .route("/healthz", get("ok\n"))
        .route("/assets/{*path}", get(assets::serve))
        .layer(from_fn_with_state(state.clone(), plain_http::require_encryption))
        .layer(from_fn_with_state(state.clone(), pages::error::render_error))
        .layer(map_response(add_security_headers));
    // The prefix is stripped in an outer router, because a router's own layers run after routing,
    // which is too late to change the path.
    let router = Router::new()
        .fallback_service(routes)
        .layer(map_request_with_state(state, strip_base))
        .layer(from_fn(log_request));
    connections::serve(listener, https, &proxy_addresses, router).await
}

/// Runs a request in a span, and logs its status. The query string and the headers are left out,
/// because they may hold a sign-in code or a token.
async fn log_request(request: extract::Request, next: Next) -> Response {
    let span = tracing::debug_span!(
        "http",
        method = %format!("{:.20}", request.method().as_str()),
        path = %format!("{:.200}", request.uri().path()),
    );
    let since = Instant::now();
    let response = next.run(request).instrument(span.clone()).await;
    let status = response.status().as_u16();
    span.in_scope(|| tracing::debug!(status, elapsed = ?since.elapsed(), "responded"));
    response
}

/// Removes the public URL's path prefix from a request, unless a proxy has already done so.
async fn strip_base(
    state: State<Arc<AppState>>,
    mut request: extract::Request,
) -> extract::Request {
    let rest =
        request.uri().path_and_query().and_then(|whole| whole.as_str().strip_prefix(&state.base));
    let rest = rest.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
    if let Some(Ok(uri)) =
        rest.map(|rest| format!("/{}", rest.strip_prefix('/').unwrap_or(rest)).parse())
    {
        *request.uri_mut() = uri;
    }
    request
}

async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
