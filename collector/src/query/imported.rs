//! Builds series from an imported job's metrics, as if they were samples.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::api::import::{ImportedMetric, ImportedMetrics, ImportedSeries};
use anthill_protocol::api::profile::Series;
use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::request::{ApiError, Query};
use anthill_protocol::telemetry::rounding::rounded;
use anthill_protocol::telemetry::tally::{Reading, Tally};
use jiff::Timestamp;

use super::grid::{Grid, query_grid};

pub(crate) fn start_of(job: &JobRecord) -> i64 {
    job.started_at.map_or(0, Timestamp::as_second)
}

/// The span in which the metrics have values, with the longest interval between values.
pub(crate) fn recorded_span(recording: &ImportedMetrics, job: &JobRecord) -> Grid {
    let lasts = |metric: &ImportedMetric| {
        metric.interval_seconds
            * metric.series.iter().map(|one| one.values.len()).max().unwrap_or(0) as u64
    };
    let seconds = recording.0.values().map(lasts).max().unwrap_or(0);
    let interval = recording.0.values().map(|metric| metric.interval_seconds).fold(1, u64::max);
    Grid { seconds: start_of(job)..start_of(job).saturating_add_unsigned(seconds), interval }
}

pub(crate) fn cells(start: i64, step: u64, series: &ImportedSeries, grid: &Grid) -> Vec<Tally> {
    let mut cells = vec![Tally::EMPTY; grid.len()];
    for (second, value) in (start..).step_by(step.max(1) as usize).zip(&series.values) {
        if let Some(value) = value.filter(|_| grid.seconds.contains(&second)) {
            let reading = Reading::single(second, (value, step as f64), 0.0);
            cells[grid.index(second)].add(&reading);
        }
    }
    cells
}

pub(crate) fn series(
    recording: &ImportedMetrics,
    job: &JobRecord,
    query: &Query,
    nodes: &[Name],
) -> Result<Vec<Series>, ApiError> {
    if let Some(unknown) = query.metrics.iter().find(|name| !recording.0.contains_key(*name)) {
        let known = recording.0.keys().cloned().collect::<Vec<_>>().join(", ");
        return Err(ApiError::Invalid(format!(
            "job {} was imported without {unknown:?}; it has {known}",
            job.id
        )));
    }
    let run = recorded_span(recording, job).seconds;
    let mut all = Vec::new();
    let [from, to] = [run.start, run.end].map(|second| Timestamp::from_second(second).ok());
    let wanted = recording
        .0
        .iter()
        .filter(|(name, _)| query.metrics.is_empty() || query.metrics.contains(name));
    for (name, metric) in wanted {
        // Points finer than the recorded interval would only be gaps.
        let interval_seconds = query.interval_seconds.max(Some(metric.interval_seconds));
        let query = Query {
            from: query.from.max(from),
            to: query.to.min(to).or(to),
            interval_seconds,
            ..Query::default()
        };
        let grid = query_grid(&query, None)?;
        all.extend(metric.series.iter().filter(|one| nodes.contains(&one.node)).map(|one| {
            let cells = cells(run.start, metric.interval_seconds, one, &grid);
            Series {
                metric: name.clone(),
                node: one.node.clone(),
                labels: BTreeMap::from_iter(one.gpu.clone().map(|id| ("gpu".into(), id))),
                points: grid.points(cells.iter().map(|cell| cell.mean().map(rounded))),
                unit: Some(metric.unit.clone()),
                incomplete: None,
            }
        }));
    }
    Ok(all)
}
