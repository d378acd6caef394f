//! The source from which the PromQL engine reads one query's series.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anthill_formats::prometheus::figures::{self, Family, Figures};
use anthill_formats::prometheus::write;
use anthill_promql::{Error, Labels, METRIC_NAME, Samples, Selection, Selector, Sink, Source};
use anthill_protocol::Name;
use anthill_protocol::api::promql::MetricMetadata;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::steps::StepTimes;
use super::{ClusterFacts, PromqlEngine, queue};
use crate::error::HistoryError;

/// How far back a plain selector looks for a series' last sample.
pub(super) const LOOKBACK_MS: i64 = 300_000;
/// For a series of which only the current value is known, how far into the past that value is
/// reported. A client's "now" is slightly in the past, and Grafana rounds it down to a step.
const PRESENT_MS: i64 = 60_000;

impl From<HistoryError> for Error {
    fn from(error: HistoryError) -> Self {
        match error {
            HistoryError::OutOfTime => Self::Timeout,
            HistoryError::TooManySamples => Self::Execution(error.to_string()),
            _ => Self::Source(error.to_string()),
        }
    }
}

pub(super) struct ClusterSource {
    pub(super) engine: Arc<PromqlEngine>,
    pub(super) cluster: Arc<ClusterFacts>,
    pub(super) runtime: Handle,
    pub(super) now_ms: i64,
    pub(super) deadline: Instant,
    /// Whether the caller has stopped waiting for the answer.
    pub(super) is_abandoned: Arc<AtomicBool>,
    /// Whether decoded blocks are kept for later queries.
    pub(super) is_cached: bool,
    /// Fetches the figures that have no history. Few queries need them, and on a large cluster
    /// they take a while to compute.
    pub(super) fetch_figures: Box<dyn Fn() -> Figures + Send + Sync>,
    pub(super) figures: OnceLock<Figures>,
    pub(super) warnings: Mutex<BTreeSet<String>>,
    /// The collectors that did not answer this query in time. They are not asked again.
    pub(super) stalled_peers: Mutex<BTreeSet<Name>>,
}

/// Takes a series that a search has found, with a way to describe its metric.
pub(super) type Found<'a> =
    dyn Fn(Labels, &dyn Fn() -> MetricMetadata) -> Result<(), Error> + Sync + 'a;

fn is_from_queue(name: &str) -> bool {
    queue::FAMILIES.iter().any(|family| family.0 == name)
}

fn is_sampled(name: &str) -> bool {
    let is_derived = is_from_queue(name) || [figures::UP.0, figures::NODE_STATE.0].contains(&name);
    !is_derived && !write::stored_names(name).is_empty()
}

fn is_current_only(name: &str) -> bool {
    !is_sampled(name) && !is_from_queue(name) && name != figures::UP.0
}

/// Whether the selector could match a metric of the given kind.
fn may_match(selector: &Selector, is_of_kind: fn(&str) -> bool) -> bool {
    selector.required_value(METRIC_NAME).is_none_or(is_of_kind)
}

fn describe((name, help): Family) -> MetricMetadata {
    MetricMetadata { r#type: write::metric_type(name, None).into(), help: help.into() }
}

impl ClusterSource {
    pub(super) fn warn(&self, warning: impl Into<String>) {
        self.warnings.lock().insert(warning.into());
    }

    pub(super) fn time_left(&self) -> Result<Duration, Error> {
        match self.is_cancelled() {
            true => Err(Error::Timeout),
            false => Ok(self.deadline.saturating_duration_since(Instant::now())),
        }
    }

    /// The figures that have no history and that the selector matches.
    fn current<'a>(
        &'a self,
        selector: &'a Selector,
    ) -> impl Iterator<Item = (Family, Labels, f64)> {
        let all = may_match(selector, is_current_only)
            .then(|| self.figures.get_or_init(&self.fetch_figures));
        all.into_iter().flat_map(|all| &all.0).filter_map(|figure| {
            let mut labels =
                Labels::from_iter(figure.labels.iter().map(|(name, it)| (*name, &**it)));
            labels.set(METRIC_NAME, figure.family.0);
            selector.matches(&labels).then_some((figure.family, labels, figure.value))
        })
    }

    /// Calls `found` for each series that matches and existed in the period.
    pub(super) fn search(
        &self,
        selector: &Selector,
        times_ms: &Range<i64>,
        found: &Found,
    ) -> Result<(), Error> {
        if may_match(selector, is_sampled) {
            self.search_sampled(selector, times_ms, &|labels, key| {
                let kind = write::metric_type(labels.get(METRIC_NAME), Some(key));
                let kind = if kind == "untyped" { "unknown" } else { kind };
                found(labels, &|| MetricMetadata { r#type: kind.into(), help: write::help(key) })
            })?;
        }
        let times = StepTimes::for_search(times_ms, self.now_ms);
        let sink = |labels: Labels, _: Samples| {
            let mut all = queue::FAMILIES.into_iter();
            let family = all.find(|(name, _)| *name == labels.get(METRIC_NAME));
            found(labels, &|| describe(family.unwrap_or(figures::UP)))
        };
        self.select_from_queue(selector, &times, &sink)?;
        for (node, offer) in &self.cluster.nodes {
            times.emit(selector, up_labels(node), offer.joined_ms..i64::MAX, Vec::new(), &sink)?;
        }
        if times_ms.end > self.now_ms - PRESENT_MS && times_ms.start <= self.now_ms {
            for (family, labels, _) in self.current(selector) {
                found(labels, &|| describe(family))?;
            }
        }
        Ok(())
    }
}

pub(super) fn up_labels(node: &Name) -> Labels {
    write::target_labels(node).into_iter().chain([(METRIC_NAME, figures::UP.0)]).collect()
}

impl Source for ClusterSource {
    fn select(&self, selection: &Selection<'_>, sink: &Sink<'_>) -> Result<(), Error> {
        let selector = selection.selector;
        if may_match(selector, is_sampled) {
            self.select_sampled(selection, sink)?;
        }
        let times = StepTimes::new(selection, self.now_ms);
        if selector.accepts(METRIC_NAME, figures::UP.0) {
            self.select_up(selection, &times, sink)?;
        }
        if may_match(selector, is_from_queue) {
            self.select_from_queue(selector, &times, sink)?;
        }
        let present = self.now_ms - PRESENT_MS..i64::MAX;
        for (family, labels, value) in self.current(selector) {
            if selection.times_ms.start() + LOOKBACK_MS < present.start {
                self.warn(format!(
                    "{} has no history, so only its current value is known",
                    family.0
                ));
            }
            times.emit(selector, labels, present.clone(), vec![(i64::MIN, value)], sink)?;
        }
        Ok(())
    }

    fn is_cancelled(&self) -> bool {
        self.is_abandoned.load(Ordering::Relaxed) || Instant::now() >= self.deadline
    }
}
