//! The pages, and what they all have around their content.

mod alerts;
mod array;
pub(crate) mod calendar;
mod cluster;
mod comparison;
pub(crate) mod job;
mod lists;
mod node;
mod pager;
mod tiles;
mod usage;

use askama::Template;
use axum::Router;
use axum::response::Html;
use axum::routing::get;

use crate::failure::Failure;
use crate::{Visitor, assets};

type Page = Result<Html<String>, Failure>;

pub(crate) fn routes() -> Router {
    Router::new()
        .route("/", get(cluster::overview))
        .route("/nodes", get(cluster::nodes))
        .route("/nodes/{name}", get(node::page))
        .route("/queue", get(lists::queue))
        .route("/reservations", get(calendar::page))
        .route("/jobs", get(lists::search))
        .route("/jobs/{id}", get(job::page))
        .route("/jobs/{id}/compare", get(comparison::page))
        .route("/users/{name}", get(lists::user))
        .route("/alerts", get(alerts::page))
        .route("/usage", get(usage::page))
}

fn shown(page: impl Template) -> Page {
    Ok(Html(page.render()?))
}

/// A bold figure, as a rule what was used, against what was asked for.
struct Tile {
    name: &'static str,
    used: String,
    against: String,
    /// Used over requested.
    share: Option<f64>,
    detail: String,
}

#[derive(Default)]
pub(crate) struct Frame {
    pub(crate) title: String,
    /// What every link begins with.
    pub(crate) base: String,
    /// Who is signed in.
    pub(crate) user: Option<String>,
    /// Whether the browser should keep fetching the page again.
    pub(crate) live: bool,
    /// Whether the page is a file that carries its own assets and links to nothing.
    pub(crate) offline: bool,
}

impl Frame {
    pub(crate) fn new(title: impl ToString) -> Self {
        Self { title: title.to_string(), ..Self::default() }
    }

    pub(crate) fn asset(&self, name: &str) -> String {
        format!("{}/assets/{name}?v={:x}", self.base, *assets::VERSION)
    }
}

impl Visitor {
    fn frame(&self, title: impl ToString, live: bool) -> Frame {
        Frame {
            base: self.site.base.clone(),
            user: Some(self.caller.name().into()),
            live,
            ..Frame::new(title)
        }
    }
}
