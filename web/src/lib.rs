//! Pages and the HTTP API. Internal to Anthill.
//!
//! Both only put requests to the bridge, after `sign_in` has said who is asking. Text is rendered
//! here; `assets/site.js` draws the `charts`, and keeps a live page fresh by fetching it again.

mod api;
mod assets;
mod charts;
mod failure;
mod job_page;
mod pages;
mod sign_in;
mod words;

use std::sync::Arc;

use anthill_protocol::request::{FromResponse, Refusal, Request};
use anthill_scheduler_bridge::{Bridge, Caller};
use axum::Router;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use axum::routing::{get, post};

pub use job_page::report;

/// plotly.js sets inline styles. Nothing may come from, or go to, another host.
const POLICY: &str = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; \
                      base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

/// A signed-in caller's way to the bridge.
#[derive(Clone)]
struct Visitor {
    bridge: Arc<Bridge>,
    caller: Caller,
}

impl Visitor {
    async fn ask<T: FromResponse>(&self, request: Request) -> Result<T, Refusal> {
        T::from_response(self.bridge.handle(&self.caller, request).await?)
    }
}

pub async fn serve(listener: tokio::net::TcpListener, bridge: Arc<Bridge>) -> std::io::Result<()> {
    let router = Router::new()
        .route("/", get(pages::overview))
        .route("/jobs", get(pages::jobs))
        .route("/jobs/{id}", get(job_page::page))
        .route("/nodes/{name}", get(pages::node))
        .route("/api/v1/status", get(api::status))
        .route("/api/v1/nodes", get(api::nodes))
        .route("/api/v1/jobs", get(api::jobs))
        .route("/api/v1/jobs/{id}", get(api::job))
        .route("/api/v1/jobs/{id}/profile", get(api::profile))
        .route("/api/v1/jobs/{id}/cancel", post(api::cancel))
        .route("/api/v1/query", get(api::query))
        .fallback(failure::not_found)
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(axum::middleware::from_fn_with_state(bridge, sign_in::require))
        .route("/healthz", get("ok\n"))
        .route("/assets/{name}", get(assets::serve))
        .layer(axum::middleware::from_fn(failure::dress))
        .layer(axum::middleware::map_response(add_safety_headers));
    axum::serve(listener, router).await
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
