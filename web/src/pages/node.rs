//! A node's page.

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::api::profile::{self, Series};
use anthill_protocol::api::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::api::view::{JobView, MachineState, NodeView};
use anthill_protocol::rpc::request::{self, ApiError, Request};
use anthill_protocol::{Name, units};
use askama::Template;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use jiff::Timestamp;
use serde::Deserialize;

use super::{Frame, PageResult, format, render};
use crate::charts::Chart;
use crate::server::parameters;
use crate::server::state::Session;

const NODE_CHART_POINTS: u64 = 600;
const SHOWN_PAST_JOBS: usize = 20;
const SHOWN_ALERTS: usize = 10;
/// The time spans that a node's page offers. Only the first is cheap enough to refresh live.
const SPANS: [&str; 3] = ["10m", "1h", "1d"];

#[derive(Template)]
#[template(path = "node.html")]
struct NodePage {
    frame: Frame,
    node: NodeView,
    jobs: Vec<JobView>,
    /// The latest of the finished jobs that ran on the node.
    past_jobs: Vec<JobView>,
    span: &'static str,
    caveat: Option<String>,
    charts: Vec<Chart>,
    alerts: Vec<AlertView>,
    /// The names of the metrics that the node is sending.
    names: Vec<String>,
    chosen: Option<String>,
}

impl NodePage {
    /// A node that was drained by release 0.1 has no `drained_at`.
    fn is_out_of_service(&self) -> bool {
        self.node.drained_at.is_some()
            || matches!(self.node.state, MachineState::Draining | MachineState::Drained)
    }
}

#[derive(Deserialize)]
struct NodeParameters {
    last: Option<String>,
    metric: Option<String>,
}

pub(super) async fn page(
    session: Extension<Session>,
    name: Path<String>,
    RawQuery(query): RawQuery,
) -> PageResult {
    let name: Name = name.parse()?;
    let NodeParameters { last: asked, metric: chosen } = parameters::read(query.as_deref())?;
    let nodes: Vec<NodeView> = session.request(Request::Nodes).await?;
    let node = nodes
        .into_iter()
        .find(|node| node.name == name)
        .ok_or(ApiError::NoSuchNode(name.clone()))?;
    let filter = JobFilter {
        node: Some(name.clone()),
        is_live: true,
        includes_others: true,
        ..JobFilter::default()
    };
    let jobs: Vec<JobView> = session.request(Request::Jobs(filter)).await?;
    // A search cannot select only finished jobs, so its limit allows for the unfinished ones too.
    let limit = Some(jobs.len() + SHOWN_PAST_JOBS);
    let all = JobFilter {
        node: Some(name.clone()),
        all: true,
        limit,
        includes_findings: true,
        ..JobFilter::default()
    };
    let all: Vec<JobView> = session.request(Request::Jobs(all)).await?;
    let past_jobs =
        all.into_iter().filter(|job| job.state.is_finished()).take(SHOWN_PAST_JOBS).collect();

    let span = SPANS.into_iter().find(|&span| asked.as_deref() == Some(span)).unwrap_or(SPANS[0]);
    let seconds = units::parse_duration(span).unwrap_or(NODE_CHART_POINTS);
    let names: Vec<String> = session.request(Request::MetricNames(name.clone())).await?;
    let added = crate::charts::node::added(&names, chosen.as_deref());
    let query = request::Query {
        metrics: [crate::charts::node::metrics(&names), added.clone()].concat(),
        node: Some(name.clone()),
        from: Timestamp::from_second(Timestamp::now().as_second() - seconds as i64).ok(),
        interval_seconds: Some(seconds / NODE_CHART_POINTS),
        ..request::Query::default()
    };
    let mut series: Vec<Series> = session.request(Request::Query(query)).await?;
    // Drop the time before the node's first sample, or a new node would be drawn as a narrow strip
    // at the right.
    let gaps =
        series.iter().filter_map(|one| one.points.values().position(|value| value.is_some()));
    let leading_gap = gaps.min().unwrap_or(0);
    for one in series.iter_mut() {
        one.points.drop_first(leading_gap);
    }

    let firing = AlertFilter { node: Some(name.clone()), ..AlertFilter::all_firing() };
    let alerts = session.request(Request::Alerts(firing)).await?;
    let charts = crate::charts::node::for_node(&node, &series, &added, chosen.is_some());
    let frame = session.frame(name, span == SPANS[0]);
    let caveat = profile::incomplete_warning(&series).map(Into::into);
    render(NodePage { frame, node, jobs, past_jobs, span, caveat, charts, alerts, names, chosen })
}
