//! Series on an even grid of time.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anthill_protocol::Name;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::JobRecord;
use anthill_protocol::metric::{self, Kind, SeriesKey};
use anthill_protocol::points::Points;
use anthill_protocol::profile::Series;
use anthill_protocol::request::{Query, Refusal};
use anthill_protocol::status::TOLERATED_SKEW_SECONDS;
use jiff::Timestamp;

use crate::gather::{Gathered, Wanted, nodes_at_once};
use crate::rates::{Selection, Stay, Tally};
use crate::rollup::{self, BUCKET_SECONDS};
use crate::{History, imported, spread};

pub(crate) const HISTORY_IS_OFF: &str = "sample history is switched off";
const DEFAULT_SPAN_SECONDS: i64 = 600;
pub(crate) const MAX_POINTS_PER_SERIES: u64 = 100_000;
pub(crate) const MAX_POINTS: usize = 5_000_000;
/// About as many as a job has, besides its ranks'.
const SERIES_PER_NODE: usize = 24;

#[derive(Clone)]
pub(crate) struct Grid {
    pub(crate) seconds: Range<i64>,
    pub(crate) interval: u64,
}

impl Grid {
    /// The finest interval that gives at most `points`.
    pub(crate) fn fitting(seconds: Range<i64>, points: u64) -> Self {
        let interval = seconds.end.abs_diff(seconds.start).div_ceil(points).max(1);
        Self { seconds, interval }
    }

    /// The same, with an interval of `step` times a power of two, so that it can be halved.
    pub(crate) fn doubling(seconds: Range<i64>, points: u64, step: u64) -> Self {
        let Self { seconds, interval } = Self::fitting(seconds, points);
        Self { seconds, interval: interval.div_ceil(step).next_power_of_two() * step }
    }

    /// Widened to whole rollups, if it begins before `floor`, where there is nothing finer.
    pub(crate) fn over_rollups(self, floor: i64) -> Self {
        if self.seconds.start >= floor || self.seconds.is_empty() {
            return self;
        }
        let interval = self.interval.next_multiple_of(BUCKET_SECONDS as u64);
        Self { seconds: rollup::bucket_of(self.seconds.start)..self.seconds.end, interval }
    }

    /// Of the point that one of its seconds belongs to.
    #[inline]
    pub(crate) fn place(&self, second: i64) -> usize {
        let since = second.abs_diff(self.seconds.start);
        (if self.interval.is_power_of_two() {
            since >> self.interval.ilog2()
        } else {
            since / self.interval
        }) as usize
    }

    pub(crate) fn points(&self, values: impl Iterator<Item = Option<f64>>) -> Points {
        Points::new(self.seconds.start, self.interval, values)
    }

    pub(crate) fn len(&self) -> usize {
        ((self.seconds.end - self.seconds.start).max(0) as u64).div_ceil(self.interval) as usize
    }
}

/// Further digits would be noise, and would triple the size of an answer.
#[inline]
pub(crate) fn rounded(value: f64) -> f64 {
    // `round` is a call to the C library, and many values are whole already.
    if value as i64 as f64 == value {
        return value;
    }
    if value.abs() < 1e6 { (value * 1e4).round() / 1e4 } else { value.round() }
}

/// The same, unless the metric is one that a job has published, which may be of any size.
pub(crate) fn rounded_for(metric: &str, value: f64) -> f64 {
    if metric.starts_with(metric::PUBLISHED) { value } else { rounded(value) }
}

/// The seconds in which a job may have points. The last is the one after its end.
pub(crate) fn run_of(job: &JobRecord) -> Range<i64> {
    let Some(start) = job.started_at else { return 0..0 };
    let end = job.ended_at.map_or(Timestamp::now().as_second() + 1, |end| end.as_second() + 2);
    start.as_second() + 1..end
}

impl History {
    /// [`run_of`] by the clock of the job's first node, which stamps its samples. A finished job's
    /// times come from that node, but a running job's come from the collectors.
    pub(crate) fn sampled_run(&self, job: &JobRecord) -> Range<i64> {
        let run = run_of(job);
        let first = job.shares.first().filter(|_| job.ended_at.is_none());
        let sighting = first.and_then(|share| self.live().sighting(&share.node));
        let skew = sighting.map_or(0, |seen| seen.clock_skew_seconds());
        if skew.abs() <= TOLERATED_SKEW_SECONDS { run } else { run.start + skew..run.end + skew }
    }

    /// Answers a query over `nodes`. For a job, metrics that only whole nodes have are labelled
    /// `scope=node`.
    pub async fn query(
        &self,
        query: &Query,
        nodes: &[Name],
        job: Option<&JobRecord>,
    ) -> Result<Vec<Series>, Refusal> {
        let mut grid = grid(query, job.map(|job| self.sampled_run(job)))?;
        if let Some(job) = job.filter(|job| job.origin.is_some()) {
            return imported::series(&self.recording(job.id).await?, job, query, nodes);
        }
        let wants_all = job.filter(|_| query.metrics.is_empty());
        if query.interval_seconds.is_none() {
            if let Some(job) = wants_all {
                let series = SERIES_PER_NODE * nodes.len() + job.resources.counted_tasks() as usize;
                let points =
                    ((MAX_POINTS / 2 / series.max(1)) as u64).clamp(1, MAX_POINTS_PER_SERIES);
                grid = Grid::fitting(grid.seconds, points);
            }
            grid = grid.over_rollups(self.highest_floor());
        }
        let (mut own, mut node_wide) = (Vec::new(), Vec::new());
        for name in &query.metrics {
            let name =
                metric::built_in(&name.to_ascii_lowercase()).map_or(&**name, |known| known.name);
            if job.is_some() && metric::is_of_jobs(name) {
                own.push(name);
            } else if metric::is_of_nodes(name) {
                node_wide.push(name);
            } else {
                return Err(Refusal::Invalid(format!("only jobs have {name}, so name a job")));
            }
        }
        let mut series = Vec::new();
        if wants_all.is_some() || !own.is_empty() {
            series = self.series(nodes, job, &own, &grid).await?;
        }
        if wants_all.is_some() {
            node_wide = [metric::NETWORK_RECEIVED.name, metric::NETWORK_SENT.name].into();
        }
        if !node_wide.is_empty() {
            for mut one in self.series(nodes, None, &node_wide, &grid).await? {
                one.labels.extend(job.map(|_| ("scope".into(), "node".into())));
                series.push(one);
            }
        }
        // Only its samples can show that an added metric exists.
        if let [name] = &query.metrics[..]
            && series.is_empty()
            && metric::built_in(&name.to_ascii_lowercase()).is_none()
        {
            return Err(unknown_metric(name));
        }
        if query.to.is_none() {
            // It is still on its way, or fell after a job's end.
            series.iter_mut().for_each(|one| one.points.drop_last_if_a_gap());
        }
        Ok(series)
    }

    /// A metric with no samples still gets a series, of gaps.
    async fn series(
        &self,
        nodes: &[Name],
        job: Option<&JobRecord>,
        metrics: &[&str],
        grid: &Grid,
    ) -> Result<Vec<Series>, Refusal> {
        let mut answer = Vec::new();
        let wanted = Wanted::new(job, metrics, &[]);
        for nodes in nodes.chunks(nodes_at_once(&grid.seconds)) {
            let (all, room) = (
                self.gather(nodes, &wanted, &grid.seconds).await?,
                MAX_POINTS / grid.len().max(1) - answer.len(),
            );
            let (wanted, grid) = (wanted.clone(), grid.clone());
            let stay = |one: Gathered| (job.map(|job| Stay::of(job, &one.node)), one);
            let (all, room) = (Vec::from_iter(all.into_iter().map(stay)), AtomicUsize::new(room));
            let on_grids = move || {
                spread::flat_map(&all, |(stay, gathered)| {
                    let some = on_grid(gathered, &wanted, *stay, &grid, room.load(Relaxed))?;
                    let fits =
                        room.try_update(Relaxed, Relaxed, |room| room.checked_sub(some.len()));
                    fits.map(|_| some).map_err(|_| too_many_points(MAX_POINTS as u64))
                })
            };
            answer.extend(off_thread(on_grids).await?);
        }
        if !self.mesh.settings().policy.history {
            answer.iter_mut().for_each(|one| one.incomplete = Some(HISTORY_IS_OFF.into()));
        }
        Ok(answer)
    }
}

/// A tally for each point of a grid, allocated a page at a time. A tally is four times the size of
/// its point, so a long range with few samples would otherwise take far more than its answer.
struct SparseTallies {
    /// A page without readings is empty.
    pages: Vec<Vec<Tally>>,
    length: usize,
}

impl SparseTallies {
    const PAGE: usize = 1024;

    fn new(length: usize) -> Self {
        Self { pages: vec![Vec::new(); length.div_ceil(Self::PAGE)], length }
    }

    #[inline]
    fn at(&mut self, place: usize) -> &mut Tally {
        let page = &mut self.pages[place / Self::PAGE];
        if page.is_empty() {
            *page = vec![Tally::EMPTY; self.length.min(Self::PAGE)];
        }
        &mut page[place % Self::PAGE]
    }

    fn iter(&self) -> impl Iterator<Item = &Tally> {
        let tally = |place: usize| self.pages[place / Self::PAGE].get(place % Self::PAGE);
        (0..self.length).map(move |place| tally(place).unwrap_or(&Tally::EMPTY))
    }
}

/// One node's series, of which there is `room` for so many.
fn on_grid(
    gathered: &Gathered,
    wanted: &Wanted,
    job: Option<Stay>,
    grid: &Grid,
    room: usize,
) -> Result<Vec<Series>, Refusal> {
    let mut tallies = HashMap::<SeriesKey, SparseTallies>::new();
    let selection = Selection { wanted: Some(wanted), job, seconds: grid.seconds.clone() };
    selection.read(&gathered.blocks, |key, readings| {
        if tallies.len() > room {
            return;
        }
        let tallies = tallies.entry(key.clone()).or_insert_with(|| SparseTallies::new(grid.len()));
        for reading in readings {
            tallies.at(grid.place(reading.second)).add(reading);
        }
    });
    for metric in metric::ALL.iter().filter(|metric| wanted.names(metric.name)) {
        if !tallies.keys().any(|key| key.metric == metric.name) {
            tallies.insert(metric.of_node(), SparseTallies::new(grid.len()));
        }
    }
    if tallies.len() > room {
        return Err(too_many_points(MAX_POINTS as u64));
    }
    let mut found: Vec<_> = tallies.into_iter().collect();
    // By length first, so that cpu 2 comes before cpu 10.
    found.sort_by_cached_key(|(key, _)| {
        let labels = key.labels.iter().map(|(_, value)| (value.len(), value.clone()));
        (key.metric.clone(), labels.collect::<Vec<_>>())
    });
    Ok(found.into_iter().map(|(key, tallies)| series(gathered, key, &tallies, grid)).collect())
}

fn series(gathered: &Gathered, key: SeriesKey, tallies: &SparseTallies, grid: &Grid) -> Series {
    let is_count = key.kind == Kind::Gauge && key.metric == metric::SAMPLES.name;
    let is_external = key.is_external();
    let points = grid.points(tallies.iter().map(|tally| {
        let mean = tally.mean()?;
        Some(if is_external { mean } else { rounded(if is_count { tally.sum } else { mean }) })
    }));
    let labels = key.labels.into_iter().map(|(name, value)| (name.into_owned(), value)).collect();
    let (node, incomplete) = (gathered.node.clone(), gathered.caveat.clone());
    Series { metric: key.metric.into_owned(), node, labels, points, unit: None, incomplete }
}

pub(crate) fn grid(query: &Query, run: Option<Range<i64>>) -> Result<Grid, Refusal> {
    // A point belongs to the range if its whole second does.
    let ceiling = |at: Timestamp| at.as_second() + i64::from(at.subsec_nanosecond() > 0);
    let to = query.to.map(ceiling).or(run.as_ref().map(|run| run.end));
    let to = to.unwrap_or(Timestamp::now().as_second() + 1);
    let from =
        query.from.map(ceiling).or(run.map(|run| run.start)).unwrap_or(to - DEFAULT_SPAN_SECONDS);
    if query.from.zip(query.to).is_some_and(|(from, to)| from > to) {
        return Err(Refusal::Invalid("the range ends before it starts".into()));
    }
    let finest = Grid::fitting(from..to.max(from), MAX_POINTS_PER_SERIES);
    match query.interval_seconds {
        Some(interval) if interval < finest.interval => Err(too_many_points(MAX_POINTS_PER_SERIES)),
        Some(interval) => Ok(Grid { interval, ..finest }),
        None => Ok(finest),
    }
}

fn too_many_points(limit: u64) -> Refusal {
    Refusal::Invalid(format!(
        "that is over {limit} points, so ask for a longer interval or a shorter range"
    ))
}

fn unknown_metric(name: &str) -> Refusal {
    let topic = name.split(['_', '.', '-']).next().unwrap_or(name).to_ascii_lowercase();
    let names = metric::ALL.iter().map(|metric| metric.name);
    let mut similar: Vec<&str> = names.filter(|known| known.starts_with(&topic)).collect();
    if similar.is_empty() {
        similar = vec![metric::CPU_USED.name, metric::MEMORY_USED.name, metric::IO_WRITTEN.name];
    }
    Refusal::Invalid(format!(
        "there is no metric {name:.100?} in that range; try {}",
        similar.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_keep_their_places_across_pages_and_take_no_memory_for_gaps() {
        let page = SparseTallies::PAGE;
        let filled = [page - 1, page, 3 * page];
        let mut tallies = SparseTallies::new(3 * page + 1);
        filled.iter().for_each(|&place| tallies.at(place).weight = 1.0);
        let found = tallies.iter().enumerate().filter(|(_, tally)| tally.weight > 0.0);
        assert_eq!(Vec::from_iter(found.map(|(place, _)| place)), filled);
        assert_eq!(tallies.iter().count(), 3 * page + 1);
        assert_eq!(tallies.pages[2].capacity(), 0);
    }
}
