//! A node's page.

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::profile::{self, Series};
use anthill_protocol::request::{self, Refusal, Request};
use anthill_protocol::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::view::{JobView, NodeView};
use anthill_protocol::{Name, units};
use askama::Template;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use jiff::Timestamp;
use serde::Deserialize;

use super::{Frame, Page, shown};
use crate::charts::{self, Chart};
use crate::{Visitor, parameters, words};

const NODE_CHART_POINTS: u64 = 600;
const SHOWN_ALERTS: usize = 10;
/// The spans that a node's page offers. Only the first is cheap enough to keep live.
const SPANS: [&str; 3] = ["10m", "1h", "1d"];

#[derive(Template)]
#[template(path = "node.html")]
struct NodePage {
    frame: Frame,
    node: NodeView,
    jobs: Vec<JobView>,
    span: &'static str,
    caveat: Option<String>,
    charts: Vec<Chart>,
    alerts: Vec<AlertView>,
    /// Of the metrics that it is sending.
    names: Vec<String>,
    chosen: Option<String>,
}

#[derive(Deserialize)]
struct Span {
    last: Option<String>,
    metric: Option<String>,
}

pub(super) async fn page(
    visitor: Extension<Visitor>,
    name: Path<String>,
    RawQuery(query): RawQuery,
) -> Page {
    let (name, Span { last: asked, metric: chosen }): (Name, _) =
        (name.parse()?, parameters::read(query.as_deref())?);
    let nodes: Vec<NodeView> = visitor.ask(Request::Nodes).await?;
    let node = nodes
        .into_iter()
        .find(|node| node.name == name)
        .ok_or(Refusal::NoSuchNode(name.clone()))?;
    let filter = JobFilter { node: Some(name.clone()), is_live: true, ..JobFilter::default() };
    let jobs = visitor.ask(Request::Jobs(filter)).await?;

    let span = SPANS.into_iter().find(|&span| asked.as_deref() == Some(span)).unwrap_or(SPANS[0]);
    let seconds = units::parse_duration(span).unwrap_or(NODE_CHART_POINTS);
    let names: Vec<String> = visitor.ask(Request::MetricNames(name.clone())).await?;
    let added = charts::node::added(&names, chosen.as_deref());
    let query = request::Query {
        metrics: [charts::node::metrics(&names), added.clone()].concat(),
        node: Some(name.clone()),
        from: Timestamp::from_second(Timestamp::now().as_second() - seconds as i64).ok(),
        interval_seconds: Some(seconds / NODE_CHART_POINTS),
        ..request::Query::default()
    };
    let mut series: Vec<Series> = visitor.ask(Request::Query(query)).await?;
    // A node that is younger than the span would be drawn as a sliver at the right.
    let gaps =
        series.iter().filter_map(|one| one.points.values().position(|value| value.is_some()));
    let unborn = gaps.min().unwrap_or(0);
    series.iter_mut().for_each(|one| one.points.drop_first(unborn));

    let firing = AlertFilter { node: Some(name.clone()), ..AlertFilter::every_firing() };
    let alerts = visitor.ask(Request::Alerts(firing)).await?;
    let charts = charts::node::of(&node, &series, &added, chosen.is_some());
    let frame = visitor.frame(name, span == SPANS[0]);
    let caveat = profile::caveat(&series).map(Into::into);
    shown(NodePage { frame, node, jobs, span, caveat, charts, alerts, names, chosen })
}
