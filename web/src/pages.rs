//! The front page, the job list and a node's page.

use anthill_protocol::profile::{self, Series};
use anthill_protocol::request::{self, JobFilter, Refusal, Request};
use anthill_protocol::status::{NodeStatus, Status};
use anthill_protocol::view::{JobView, MachineState, NodeView};
use anthill_protocol::{JobId, Name, units};
use askama::Template;
use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query};
use axum::response::Html;
use jiff::Timestamp;
use serde::Deserialize;

use crate::charts::{self, Chart};
use crate::failure::Failure;
use crate::{Visitor, assets, words};

const JOBS_ON_FRONT_PAGE: usize = 10;
const JOBS_PER_PAGE: usize = 100;
const NODE_CHART_POINTS: u64 = 600;
/// The spans that a node's page offers. Only the first is cheap enough to keep live.
const SPANS: [&str; 3] = ["10m", "1h", "1d"];

pub(crate) type Page = Result<Html<String>, Failure>;

/// What every page has around its content.
pub(crate) struct Frame {
    pub(crate) title: String,
    /// Whether the browser should keep fetching the page again.
    pub(crate) live: bool,
    /// Whether the page is a file that carries its own assets and links to nothing.
    pub(crate) offline: bool,
}

impl Frame {
    pub(crate) fn new(title: impl ToString, live: bool) -> Self {
        Self { title: title.to_string(), live, offline: false }
    }

    pub(crate) fn asset(&self, name: &str) -> String {
        format!("/assets/{name}?v={:x}", *assets::VERSION)
    }
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    frame: Frame,
    status: Status,
    nodes: Vec<NodeView>,
    jobs: Vec<JobView>,
}

impl Overview {
    /// Each enrolled node, with what it offers once it has joined.
    fn rows(&self) -> impl Iterator<Item = (&NodeStatus, Option<&NodeView>)> {
        self.status.nodes.iter().map(|agent| {
            let place = self.nodes.binary_search_by_key(&&agent.name, |node| &node.name);
            (agent, place.ok().map(|place| &self.nodes[place]))
        })
    }

    fn tone(&self) -> &'static str {
        match &self.status {
            Status { survives_failure: true, .. } => "fine",
            Status { quorum: false, .. } => "critical",
            Status { collectors, .. } if collectors.len() == 1 => "hint",
            _ => "warning",
        }
    }
}

pub(crate) async fn overview(visitor: Extension<Visitor>) -> Page {
    let filter = JobFilter { all: true, limit: Some(JOBS_ON_FRONT_PAGE), ..JobFilter::default() };
    let page = Overview {
        frame: Frame::new("Cluster", true),
        status: visitor.ask(Request::Status).await?,
        nodes: visitor.ask(Request::Nodes).await?,
        jobs: visitor.ask(Request::Jobs(filter)).await?,
    };
    Ok(Html(page.render()?))
}

#[derive(Template)]
#[template(path = "jobs.html")]
struct Jobs {
    frame: Frame,
    jobs: Vec<JobView>,
    older: Option<JobId>,
    array: Option<JobId>,
}

#[derive(Deserialize)]
pub(crate) struct Paging {
    before: Option<JobId>,
    array: Option<JobId>,
}

pub(crate) async fn jobs(
    visitor: Extension<Visitor>,
    paging: Result<Query<Paging>, QueryRejection>,
) -> Page {
    let Paging { before, array } = paging?.0;
    let filter = JobFilter { all: true, user: None, array, before, limit: Some(JOBS_PER_PAGE + 1) };
    let mut jobs: Vec<JobView> = visitor.ask(Request::Jobs(filter)).await?;
    let has_more = jobs.len() > JOBS_PER_PAGE;
    jobs.truncate(JOBS_PER_PAGE);
    let older = jobs.last().filter(|_| has_more).map(|job| job.id);
    Ok(Html(Jobs { frame: Frame::new("Jobs", true), jobs, older, array }.render()?))
}

#[derive(Template)]
#[template(path = "node.html")]
struct NodePage {
    frame: Frame,
    node: NodeView,
    jobs: Vec<JobView>,
    span: &'static str,
    caveat: Option<String>,
    charts: Vec<Chart>,
}

#[derive(Deserialize)]
pub(crate) struct Span {
    last: Option<String>,
}

pub(crate) async fn node(
    visitor: Extension<Visitor>,
    name: Path<String>,
    span: Result<Query<Span>, QueryRejection>,
) -> Page {
    let (name, asked): (Name, _) = (name.parse()?, span?.0.last);
    let nodes: Vec<NodeView> = visitor.ask(Request::Nodes).await?;
    let node = nodes
        .into_iter()
        .find(|node| node.name == name)
        .ok_or(Refusal::NoSuchNode(name.clone()))?;
    let mut jobs: Vec<JobView> = visitor.ask(Request::Jobs(JobFilter::default())).await?;
    jobs.retain(|job| job.nodes.contains(&name));

    let span = SPANS.into_iter().find(|&span| asked.as_deref() == Some(span)).unwrap_or(SPANS[0]);
    let seconds = units::parse_duration(span).unwrap_or(NODE_CHART_POINTS);
    let query = request::Query {
        metrics: charts::node_metrics(),
        node: Some(name.clone()),
        from: Timestamp::from_second(Timestamp::now().as_second() - seconds as i64).ok(),
        interval_seconds: Some(seconds / NODE_CHART_POINTS),
        ..request::Query::default()
    };
    let mut series: Vec<Series> = visitor.ask(Request::Query(query)).await?;
    // A node that is younger than the span would be drawn as a sliver at the right.
    let gaps =
        series.iter().filter_map(|one| one.points.iter().position(|(_, value)| value.is_some()));
    let unborn = gaps.min().unwrap_or(0);
    series.iter_mut().for_each(|one| drop(one.points.drain(..unborn.min(one.points.len()))));

    let (frame, charts) = (Frame::new(name, span == SPANS[0]), charts::of_node(&node, &series));
    let caveat = profile::caveat(&series).map(Into::into);
    Ok(Html(NodePage { frame, node, jobs, span, caveat, charts }.render()?))
}
