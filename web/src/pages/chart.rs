//! The page that charts any metric over any nodes, or any PromQL query.
//!
//! Everything that it shows is chosen by its address, so that a link to it can be passed on.

use std::collections::{BTreeMap, BTreeSet};

use anthill_formats::prometheus::write;
use anthill_protocol::Name;
use anthill_protocol::api::promql::{PromqlData, PromqlOutcome, PromqlQuestion};
use anthill_protocol::api::view::NodeView;
use anthill_protocol::ids::hosts;
use anthill_protocol::rpc::request::{ApiError, Request};
use anthill_protocol::telemetry::metric;
use anthill_protocol::units;
use askama::Template;
use axum::Extension;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::form::{FilterForm, FormPageResult};
use super::{Frame, format, render};
use crate::charts::query::Steps;
use crate::charts::{self, Chart, Unit};
use crate::server::parameters;
use crate::server::state::Session;

const MAX_POINTS: i64 = 360;
/// A step of at least this length reads overviews, which is far quicker on a large cluster.
const OVERVIEW_STEP_SECONDS: i64 = 300;
const DEFAULT_SECONDS: i64 = 3600;
/// The shortest window for a rate, which holds two samples of the slowest series.
const MIN_WINDOW_SECONDS: i64 = 10;
/// The PromQL operators that can combine a metric's series, and what the form calls them.
const COMBINATIONS: [(&str, &str); 4] =
    [("sum", "their sum"), ("avg", "their mean"), ("max", "the highest"), ("min", "the lowest")];

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ChartParameters {
    metric: Option<String>,
    nodes: Option<String>,
    combine: Option<String>,
    /// A PromQL query. If it is given, the other three fields are not used.
    query: Option<String>,
}

/// A chart, and how it was made.
struct Drawn {
    query: String,
    steps: Steps,
    notes: Vec<String>,
}

#[derive(Template)]
#[template(path = "chart.html")]
struct ChartPage {
    frame: Frame,
    form: FilterForm,
    asked: ChartParameters,
    /// The metrics to suggest.
    names: BTreeSet<String>,
    drawn: Option<Drawn>,
    charts: Vec<Chart>,
}

impl ChartPage {
    /// The query string of this chart over the same instants, whenever and wherever it is opened.
    fn fixed_link(&self, steps: &Steps) -> String {
        let instant = |second| Timestamp::from_second(second).unwrap_or_default().to_string();
        let period = [("from", instant(steps.from)), ("to", instant(steps.last() + 1))];
        format!("{}&{}", parameters::written(&self.asked), parameters::written(&period))
    }

    fn promql_link(&self) -> String {
        let query = self.drawn.as_ref().map_or("anthill_node_load1", |drawn| &drawn.query);
        let query = self.asked.query.clone().or(Some(query.into()));
        self.form.link(&ChartParameters { query, ..ChartParameters::default() })
    }

    fn metric_link(&self) -> String {
        self.form.link(&ChartParameters { query: None, ..self.asked.clone() })
    }
}

/// Steps that cover the seconds from `from` to `to`. They are multiples of their interval, so that
/// a refresh moves no point.
fn steps(from: i64, to: i64) -> Steps {
    let interval = match (to - from + MAX_POINTS - 1) / MAX_POINTS {
        short @ ..120 => short.max(1),
        long => (long + OVERVIEW_STEP_SECONDS - 1) / OVERVIEW_STEP_SECONDS * OVERVIEW_STEP_SECONDS,
    };
    let from = from + (-from).rem_euclid(interval);
    Steps { from, interval, count: ((to - 1 - from).max(0) / interval + 1) as usize }
}

/// A regular expression for exactly these nodes, in which names that differ only in a final number
/// share their start.
fn nodes_pattern(nodes: &BTreeSet<Name>) -> String {
    let mut numbers = BTreeMap::<&str, Vec<&str>>::new();
    for name in nodes.iter().map(Name::as_str) {
        let (start, number) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        numbers.entry(start).or_default().push(number);
    }
    let groups = numbers.into_iter().map(|(start, numbers)| match &numbers[..] {
        [only] => format!("{}{only}", start.replace('.', "[.]")),
        _ => format!("{}({})", start.replace('.', "[.]"), numbers.join("|")),
    });
    Vec::from_iter(groups).join("|")
}

/// The PromQL for a metric, given by Anthill's name or by Prometheus's. A counter is shown as a rate.
fn metric_query(
    metric: &str,
    nodes: Option<&BTreeSet<Name>>,
    combine: Option<&str>,
    step_seconds: i64,
) -> String {
    let key = metric::built_in(metric).map(|known| known.of_node());
    let name = key.as_ref().and_then(write::name).unwrap_or(metric.into());
    let matcher = nodes.map(|nodes| format!("{{node=~\"{}\"}}", nodes_pattern(nodes)));
    let mut query = format!("{name}{}", matcher.unwrap_or_default());
    if name.ends_with("_total") {
        query = format!("rate({query}[{}s])", step_seconds.max(MIN_WINDOW_SECONDS));
    }
    match combine {
        Some(operator) => format!("{operator}({query})"),
        None => query,
    }
}

/// Reads a metric's name, which for a built-in metric may be in any case.
fn parse_metric(text: &str) -> Result<String, &'static str> {
    let name = metric::built_in(&text.to_ascii_lowercase()).map_or(text, |known| known.name);
    match name {
        _ if !metric::is_valid_name(name) => Err("that is not a name; for a query, choose PromQL"),
        _ if !metric::is_node_metric(name) => {
            Err("only jobs have that metric; see a job's page, or choose PromQL")
        }
        _ => Ok(name.into()),
    }
}

fn unit_of(metric: &str) -> Unit<'_> {
    match metric {
        _ if metric.ends_with("_bytes_total") => Unit::Bytes("/s"),
        _ if metric.ends_with("_cores") => Unit::Named("CPUs"),
        _ if metric.ends_with("_watts") => Unit::Named("W"),
        _ => Unit::of(metric),
    }
}

/// The built-in metrics of nodes, and the others that one of the chosen nodes is sending.
async fn suggestions(
    session: &Session,
    chosen: Option<&BTreeSet<Name>>,
) -> Result<BTreeSet<String>, ApiError> {
    let all = metric::ALL.iter().map(|known| known.name);
    let is_shown = |name: &&str| metric::is_node_metric(name) && *name != metric::SAMPLES.name;
    let mut names = BTreeSet::from_iter(all.filter(is_shown).map(String::from));
    let nodes: Vec<NodeView> = session.request(Request::Nodes).await?;
    let candidates =
        nodes.into_iter().filter(|node| chosen.is_none_or(|it| it.contains(&node.name)));
    if let Some(node) = candidates.max_by_key(|node| node.seen_at) {
        names.extend(session.request::<Vec<String>>(Request::MetricNames(node.name)).await?);
    }
    Ok(names)
}

pub(super) async fn page(session: Extension<Session>, mut form: FilterForm) -> FormPageResult {
    let asked: ChartParameters = form.read();
    let [from, to] = form.period(Some("-1h"));
    let nodes =
        form.parse("nodes", |text| hosts::parse(&text.replace(", ", ",").replace(' ', ",")));
    let metric = form.parse("metric", parse_metric);
    let combine = form.parse("combine", |name| {
        let known = COMBINATIONS.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        known.map(|(operator, _)| operator).ok_or("use sum, avg, max or min")
    });
    let end = to.unwrap_or_else(Timestamp::now).as_second();
    let start = from.map_or(end - DEFAULT_SECONDS, Timestamp::as_second);
    if to.is_none() && start >= end {
        form.refuse("the period starts in the future");
    }
    let steps = steps(start, end);
    let of_metric = |metric: &String| metric_query(metric, nodes.as_ref(), combine, steps.interval);
    let mut drawn = None;
    let mut charts = Vec::new();
    if let Some(query) = asked.query.clone().or(metric.as_ref().map(of_metric)) {
        let times_ms = steps.from * 1000..=steps.last() * 1000;
        let step_ms = steps.interval * 1000;
        let question = PromqlQuestion::Range { query: query.clone(), times_ms, step_ms };
        match form.request::<PromqlOutcome>(&session, Request::Promql(question.into())).await? {
            Some(Ok(answer)) => {
                if let PromqlData::Matrix(all) = &answer.data
                    && !all.is_empty()
                {
                    let metric = metric.filter(|_| asked.query.is_none());
                    let title = metric.as_deref().unwrap_or("Result");
                    charts.push(charts::query::chart(title, unit_of(title), all, steps));
                }
                drawn =
                    Some(Drawn { query, steps, notes: [answer.warnings, answer.infos].concat() });
            }
            Some(Err(error)) => form.refuse(error),
            None => {}
        }
    }
    let names = match asked.query {
        Some(_) => BTreeSet::new(),
        None => suggestions(&session, nodes.as_ref()).await?,
    };
    let is_live = drawn.is_some() && to.is_none() && steps.interval < OVERVIEW_STEP_SECONDS;
    let frame = session.frame("Chart", is_live);
    Ok((form.status(), render(ChartPage { frame, form, asked, names, drawn, charts })?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_becomes_a_query_for_exactly_the_chosen_nodes() {
        let nodes = hosts::parse("n[08-10],login").unwrap();
        assert_eq!(
            metric_query("cpu_used_cores", Some(&nodes), Some("sum"), 1),
            r#"sum(rate(anthill_node_cpu_used_seconds_total{node=~"login|n(08|09|10)"}[10s]))"#
        );
        assert_eq!(metric_query("load1", None, None, 1), "anthill_node_load1");
        assert_eq!(metric_query("node_intr_total", None, None, 60), "rate(node_intr_total[60s])");
    }

    #[test]
    fn steps_stay_inside_the_period_and_are_the_same_for_its_fixed_link() {
        for seconds in [1, 600, 3600, 86_400, 365 * 86_400] {
            let found = steps(1_000_003, 1_000_003 + seconds);
            assert!(found.from >= 1_000_003 && found.last() < 1_000_003 + seconds);
            assert!(found.count as i64 <= MAX_POINTS);
            let again = steps(found.from, found.last() + 1);
            assert_eq!((again.from, again.count), (found.from, found.count));
        }
    }
}
