//! The page that shows where a job's ranks are now.

use anthill_formats::export::stacks::labels;
use anthill_protocol::JobId;
use anthill_protocol::api::stacks::Snapshot;
use anthill_protocol::job::stacks::SnapshotTrigger;
use anthill_protocol::rpc::request::Request;
use askama::Template;
use axum::Extension;
use axum::extract::Path;

use crate::pages::{Frame, PageResult, render};
use crate::server::state::Session;

/// A snapshot's groups of threads, each with its stack.
#[derive(Template)]
#[template(path = "stacks/groups.html")]
pub(in crate::pages) struct Groups<'a> {
    snapshot: &'a Snapshot,
}

impl<'a> Groups<'a> {
    pub(in crate::pages) fn new(snapshot: &'a Snapshot) -> Self {
        Self { snapshot }
    }
}

#[derive(Template)]
#[template(path = "stacks/snapshot.html")]
struct SnapshotPage<'a> {
    frame: Frame,
    id: JobId,
    snapshot: &'a Snapshot,
}

pub(in crate::pages) async fn page(session: Extension<Session>, id: Path<String>) -> PageResult {
    let id: JobId = id.parse()?;
    let snapshot: Box<Snapshot> = session.request(Request::Stacks(id)).await?;
    let frame = session.frame(format!("Stacks of job {id}"), false);
    render(SnapshotPage { frame, id, snapshot: &snapshot })
}
