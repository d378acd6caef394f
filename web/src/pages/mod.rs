//! The HTML pages, their routes, and the frame that they all share.

mod alerts;
mod array;
mod budgets;
pub(crate) mod calendar;
mod chart;
mod cluster;
mod comparison;
pub(crate) mod error;
mod form;
mod format;
mod hotspots;
pub(crate) mod job;
mod job_actions;
mod lists;
pub(crate) mod monthly_report;
mod node;
mod node_map;
mod pager;
mod selection;
mod sessions;
pub(crate) mod sign_in;
mod stacks;
mod tiles;
mod timeline;
mod usage;

use askama::Template;
use axum::Router;
use axum::response::Html;
use axum::routing::get;

use crate::server::assets;
use crate::server::error::HttpError;
use crate::server::state::Session;

type PageResult = Result<Html<String>, HttpError>;

pub(crate) fn routes() -> Router {
    Router::new()
        .route("/", get(cluster::overview))
        .route("/nodes", get(cluster::nodes))
        .route("/nodes/{name}", get(node::page))
        .route("/timeline", get(timeline::page))
        .route("/chart", get(chart::page))
        .route("/queue", get(lists::queue))
        .route("/reservations", get(calendar::page))
        .route("/jobs", get(lists::search))
        .route("/jobs/{id}", get(job::page))
        .route("/jobs/{id}/compare", get(comparison::page))
        .route("/jobs/{id}/stacks", get(stacks::snapshot::page))
        .route("/users/{name}", get(lists::user))
        .route("/sessions", get(sessions::page))
        .route("/alerts", get(alerts::page))
        .route("/budgets", get(budgets::page))
        .route("/usage", get(usage::page))
        .route("/usage/hotspots", get(hotspots::page))
}

fn render(page: impl Template) -> PageResult {
    Ok(Html(page.render()?))
}

/// A headline figure, usually what was used against what was requested.
struct Tile {
    name: &'static str,
    used: String,
    against: String,
    /// The amount used, as a fraction of the amount requested.
    share: Option<f64>,
    detail: String,
}

/// The data for the layout around every page's content.
#[derive(Default)]
pub(crate) struct Frame {
    pub(crate) title: String,
    /// The path prefix of every link.
    pub(crate) base: String,
    /// The signed-in user.
    pub(crate) user: Option<String>,
    /// The page key of a user whom the proxy signed in. Other users get theirs when they sign in.
    pub(crate) key: Option<String>,
    pub(crate) is_admin: bool,
    /// Says whose jobs the user may see, if not everyone's, so that a short list is not mistaken
    /// for an empty cluster.
    pub(crate) restriction: Option<&'static str>,
    /// Why nothing can be changed, while the cluster has no quorum.
    pub(crate) no_quorum: Option<String>,
    /// Whether the browser should keep refreshing the page.
    pub(crate) live: bool,
    /// Whether the page is a file that carries its own assets and links to nothing.
    pub(crate) offline: bool,
}

impl Frame {
    pub(crate) fn new(title: impl ToString) -> Self {
        Self { title: title.to_string(), ..Self::default() }
    }

    pub(crate) fn asset(&self, name: &str) -> String {
        format!("{}/assets/{:x}/{name}", self.base, *assets::VERSION)
    }
}

impl Session {
    fn frame(&self, title: impl ToString, live: bool) -> Frame {
        let no_quorum = self.state.bridge.quorum_error().map(|why| why.to_string());
        Frame {
            base: self.state.base.clone(),
            user: Some(self.caller.name().into()),
            key: self.is_proxied.then(|| self.state.bridge.page_key(&self.caller)),
            is_admin: self.state.bridge.is_admin(&self.caller),
            restriction: self.state.bridge.viewer(&self.caller).map(|viewer| {
                if viewer.managed_accounts.is_empty() {
                    "Other users' jobs are hidden from you"
                } else {
                    "Other users' jobs are hidden from you, except in the accounts that you manage"
                }
            }),
            // Any page is refreshed while it warns of a lost quorum, so that the warning goes when
            // the quorum returns.
            live: live || no_quorum.is_some(),
            no_quorum,
            ..Frame::new(title)
        }
    }
}
