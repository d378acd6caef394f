//! Reads an imported job's recording as its samples would be read.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::import::{Recorded, RecordedSeries, Recording};
use anthill_protocol::job::JobRecord;
use anthill_protocol::profile::Series;
use anthill_protocol::request::{Query, Refusal};
use jiff::Timestamp;

use crate::query::{self, Grid, rounded};
use crate::rates::{Reading, Tally};
use crate::sketcher::Sketcher;
use crate::summary::Summary;

fn start_of(job: &JobRecord) -> i64 {
    job.started_at.map_or(0, Timestamp::as_second)
}

/// The seconds in which it has values, and the longest interval between them.
pub(crate) fn run_of(recording: &Recording, job: &JobRecord) -> Grid {
    let lasts = |metric: &Recorded| {
        metric.interval_seconds
            * metric.series.iter().map(|one| one.values.len()).max().unwrap_or(0) as u64
    };
    let seconds = recording.0.values().map(lasts).max().unwrap_or(0);
    let interval = recording.0.values().map(|metric| metric.interval_seconds).fold(1, u64::max);
    Grid { seconds: start_of(job)..start_of(job).saturating_add_unsigned(seconds), interval }
}

fn cells(start: i64, step: u64, series: &RecordedSeries, grid: &Grid) -> Vec<Tally> {
    let mut cells = vec![Tally::EMPTY; grid.len()];
    for (second, value) in (start..).step_by(step.max(1) as usize).zip(&series.values) {
        if let Some(value) = value.filter(|_| grid.seconds.contains(&second)) {
            let reading = Reading::single(second, (value, step as f64), 0.0);
            cells[grid.place(second)].add(&reading);
        }
    }
    cells
}

pub(crate) fn summary(recording: &Recording, job: &JobRecord, grid: Grid) -> Summary {
    let mut sketcher = Sketcher::new(job, grid.clone());
    for (name, metric) in &recording.0 {
        for series in &metric.series {
            let (gpu, cells) = (
                series.gpu.as_ref().map(|id| format!("gpu {id}")),
                cells(start_of(job), metric.interval_seconds, series, &grid),
            );
            sketcher.add(name, &series.node, gpu, &cells, None);
        }
    }
    let mut summary = sketcher.finish(false);
    for (name, track) in &mut summary.sketch.tracks {
        track.unit = recording.0.get(name).map(|metric| metric.unit.clone());
    }
    summary
}

pub(crate) fn series(
    recording: &Recording,
    job: &JobRecord,
    query: &Query,
    nodes: &[Name],
) -> Result<Vec<Series>, Refusal> {
    if let Some(unknown) = query.metrics.iter().find(|name| !recording.0.contains_key(*name)) {
        let known = recording.0.keys().cloned().collect::<Vec<_>>().join(", ");
        return Err(Refusal::Invalid(format!(
            "job {} was imported without {unknown:?}; it has {known}",
            job.id
        )));
    }
    let (run, mut all) = (run_of(recording, job).seconds, Vec::new());
    let [from, to] = [run.start, run.end].map(|second| Timestamp::from_second(second).ok());
    let wanted = recording
        .0
        .iter()
        .filter(|(name, _)| query.metrics.is_empty() || query.metrics.contains(name));
    for (name, metric) in wanted {
        // Finer points would only be gaps.
        let interval_seconds = query.interval_seconds.max(Some(metric.interval_seconds));
        let query = Query {
            from: query.from.max(from),
            to: query.to.min(to).or(to),
            interval_seconds,
            ..Query::default()
        };
        let grid = query::grid(&query, None)?;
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
