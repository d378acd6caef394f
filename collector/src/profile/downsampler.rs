//! Downsamples a job's readings into a summary, one node at a time.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use anthill_protocol::Name;
use anthill_protocol::job::JobRecord;
use anthill_protocol::telemetry::downsampled::{DownsampledSeries, Line, Track, TrackRow};
use anthill_protocol::telemetry::metric::{
    self, Metric, MetricKind, NODE_PREFIX, OTHERS_PREFIX, SeriesKey,
};
use anthill_protocol::telemetry::rounding::rounded_for;
use anthill_protocol::telemetry::tally::Tally;
use jiff::Timestamp;

use super::others_writes::{OthersWrites, Writes};
use super::summary::{MemberTally, Summary};
use crate::query::grid::Grid;
use crate::query::rates::{JobOnNode, Selection};
use crate::query::scatter_gather::NodeBlocks;
use crate::storage::read_request::SeriesFilter;

/// The metrics for which other processes' use is computed, as the whole node's use minus the job's.
const SHARED_METRICS: [Metric; 4] =
    [metric::CPU_USED, metric::MEMORY_USED, metric::IO_READ, metric::IO_WRITTEN];
/// Metrics that are read only to separate others' writes from the job's.
const WRITE_METRICS: [Metric; 3] =
    [metric::DISK_WRITES, metric::PAGE_CACHE_DIRTIED, metric::PAGE_CACHE_FLUSHED];
/// Metrics that cannot be attributed to a job.
const NODE_WIDE_METRICS: [Metric; 10] = [
    metric::NETWORK_RECEIVED,
    metric::NETWORK_SENT,
    metric::INFINIBAND_RECEIVED,
    metric::INFINIBAND_SENT,
    metric::NFS_READ,
    metric::NFS_WRITTEN,
    metric::LUSTRE_READ,
    metric::LUSTRE_WRITTEN,
    metric::CYCLES,
    metric::INSTRUCTIONS,
];
/// These metrics get a row for each node, as do labelled and imported ones.
const METRICS_WITH_ROWS: [Metric; 7] = [
    metric::CPU_USED,
    metric::MEMORY_USED,
    metric::IO_READ,
    metric::IO_WRITTEN,
    metric::CPU_WAIT,
    metric::GPU_UTILIZATION,
    metric::ESTIMATED_POWER,
];
const MAX_ROWS: usize = 256;
/// The most tracks in a summary. This bounds the summary's size, whatever series a node sends.
const MAX_TRACKS: usize = 96;

pub(crate) fn node_metrics() -> Vec<&'static str> {
    SHARED_METRICS
        .iter()
        .chain(&WRITE_METRICS)
        .chain(&NODE_WIDE_METRICS)
        .map(|metric| metric.name)
        .collect()
}

#[derive(Default)]
struct TrackBuilder {
    min: Line,
    max: Line,
    members: Vec<(MemberTally, Line)>,
}

pub(crate) struct Downsampler {
    nodes: Vec<Name>,
    /// The job's rates in these seconds are left out, so that a suspended job does not seem idle.
    suspensions: Vec<RangeInclusive<i64>>,
    grid: Grid,
    tracks: BTreeMap<String, TrackBuilder>,
    /// Each node's means of [`WRITE_METRICS`].
    write_means: HashMap<Name, [Line; 3]>,
    samples: u64,
}

/// Rounds to three significant digits, which is all that a heat map can show and compresses well.
fn coarse(value: f32) -> f32 {
    let scale = 10_f64.powi(2 - value.abs().max(1e-20).log10().floor() as i32);
    ((f64::from(value) * scale).round() / scale) as f32
}

type Cells = (Vec<Tally>, Option<f64>);

/// Sums a node's series over its ports and mounts. Built-in metrics are returned first, so that a
/// job's custom metrics cannot crowd them out.
fn summed(series: HashMap<SeriesKey, Cells>) -> Vec<(SeriesKey, Cells)> {
    let mut sums = HashMap::<SeriesKey, Cells>::new();
    for (mut key, (cells, total)) in series {
        key.labels.retain(|_| key.job.is_some());
        let (sum, _) = sums.entry(key).or_insert_with(|| (vec![Tally::EMPTY; cells.len()], total));
        for (sum, more) in sum.iter_mut().zip(cells) {
            *sum = match sum.mean().zip(more.mean()) {
                Some((a, b)) => Tally {
                    sum: (a + b) * sum.weight,
                    weight: sum.weight,
                    min: sum.min + more.min,
                    max: sum.max + more.max,
                },
                None if sum.weight > 0.0 => *sum,
                None => more,
            };
        }
    }
    let mut all: Vec<_> = sums.into_iter().collect();
    all.sort_by_key(|(key, _)| key.is_external());
    all
}

fn at(lines: &[&Line], point: usize) -> impl Iterator<Item = f32> {
    lines.iter().filter_map(move |line| line[point])
}

/// The lines' values at one point. They are kept finite, because an infinite neighbour would make
/// the median NaN.
fn group_at(lines: &[&Line], point: usize) -> Vec<f64> {
    at(lines, point).map(|value| f64::from(value).clamp(f64::MIN, f64::MAX)).collect()
}

impl Downsampler {
    pub(crate) fn new(job: &JobRecord, grid: Grid) -> Self {
        let seconds = |(from, to): (Timestamp, Option<Timestamp>)| {
            from.as_second() + 1..=to.map_or(i64::MAX, |to| to.as_second() + 1)
        };
        let suspensions = job.suspensions().into_iter().map(seconds).collect();
        Self {
            nodes: job.nodes(),
            suspensions,
            grid,
            tracks: BTreeMap::new(),
            write_means: HashMap::new(),
            samples: 0,
        }
    }

    pub(crate) fn read(&mut self, gathered: &NodeBlocks, wanted: &SeriesFilter, job: JobOnNode) {
        let grid = &self.grid;
        let mut series = HashMap::<SeriesKey, (Vec<Tally>, Option<f64>)>::new();
        let selection =
            Selection { wanted: Some(wanted), job: Some(job), seconds: grid.seconds.clone() };
        selection.read_aligned(gathered, |key, readings| {
            let (cells, total) =
                series.entry(key.clone()).or_insert_with(|| (vec![Tally::EMPTY; grid.len()], None));
            let is_own_rate = key.job.is_some() && key.kind == MetricKind::Counter;
            let is_suspended = |second| {
                let next = self.suspensions.partition_point(|one| *one.end() < second);
                self.suspensions.get(next).is_some_and(|one| one.contains(&second))
            };
            for reading in readings.iter().filter(|one| !(is_own_rate && is_suspended(one.second)))
            {
                cells[grid.index(reading.second)].add(reading);
            }
            *total =
                readings.iter().filter_map(|reading| reading.total).chain(*total).reduce(f64::max);
        });
        for (key, (cells, total)) in summed(series) {
            if key.metric == metric::SAMPLES.name {
                self.samples += cells.iter().map(|cell| cell.weight).sum::<f64>() as u64;
            } else if let Some(place) = WRITE_METRICS.iter().position(|one| one.name == key.metric)
            {
                let means = cells.iter().map(|cell| cell.mean().map(|mean| mean as f32));
                self.write_means.entry(gathered.node.clone()).or_default()[place] = means.collect();
            } else if key.metric != metric::ELAPSED.name {
                let name =
                    format!("{}{}", if key.job.is_none() { NODE_PREFIX } else { "" }, key.metric);
                let label = key
                    .labels
                    .iter()
                    .map(|(label, value)| format!("{label} {value}"))
                    .reduce(|a, b| format!("{a}, {b}"));
                self.add(&name, &gathered.node, label, &cells, total);
            }
        }
    }

    pub(crate) fn add(
        &mut self,
        metric: &str,
        node: &Name,
        label: Option<String>,
        cells: &[Tally],
        total: Option<f64>,
    ) {
        if self.tracks.len() == MAX_TRACKS && !self.tracks.contains_key(metric) {
            return;
        }
        let builder = self.tracks.entry(metric.into()).or_default();
        let mut tally = Tally::EMPTY;
        builder.min.resize(cells.len(), None);
        builder.max.resize(cells.len(), None);
        for ((cell, min), max) in cells.iter().zip(&mut builder.min).zip(&mut builder.max) {
            if cell.weight > 0.0 {
                let [low, high] =
                    [cell.min, cell.max].map(|value| rounded_for(metric, value) as f32);
                *min = Some(min.unwrap_or(low).min(low));
                *max = Some(max.unwrap_or(high).max(high));
                tally.merge(cell);
            }
        }
        let means =
            cells.iter().map(|cell| cell.mean().map(|mean| rounded_for(metric, mean) as f32));
        builder
            .members
            .push((MemberTally { node: node.clone(), label, tally, total }, means.collect()));
    }

    fn writes(&self, node: &Name, point: usize, by_job: f32, to_disks: f32) -> Writes {
        let [requests, dirtied, flushed] = [0, 1, 2]
            .map(|place| Some(f64::from((*self.write_means.get(node)?[place].get(point)?)?)));
        Writes {
            by_job: by_job.into(),
            to_disks: to_disks.into(),
            disk_requests: requests.unwrap_or(0.0),
            dirtied_and_flushed: dirtied.zip(flushed),
        }
    }

    /// Replaces a node-wide metric with others' use, by subtracting the job's. If all nodes are one
    /// machine, the job's use on all of them is subtracted.
    fn subtract(&mut self, metric: Metric, is_one_machine: bool) {
        let Some(whole) = self.tracks.remove(&format!("{NODE_PREFIX}{}", metric.name)) else {
            return;
        };
        let Some(own) = self.tracks.remove(metric.name) else { return };
        let by_node: HashMap<&Name, &Line> =
            own.members.iter().map(|(member, line)| (&member.node, line)).collect();
        let all: Vec<&Line> = own.members.iter().map(|(_, line)| line).collect();
        for (MemberTally { node, .. }, line) in &whole.members {
            let ours = if is_one_machine {
                all.clone()
            } else {
                Vec::from_iter(by_node.get(node).copied())
            };
            let mut others_writes = OthersWrites::default();
            let cells = line.iter().enumerate().map(|(point, used)| {
                let Some((used, ours)) = used.zip(at(&ours, point).reduce(|a, b| a + b)) else {
                    return Tally::EMPTY;
                };
                let rest = if metric.name == metric::IO_WRITTEN.name {
                    others_writes.next(self.writes(node, point, ours, used))
                } else {
                    f64::from(used - ours).max(0.0)
                };
                let weight = self.grid.interval as f64;
                Tally { sum: rest * weight, weight, min: rest, max: rest }
            });
            self.add(
                &format!("{OTHERS_PREFIX}{}", metric.name),
                node,
                None,
                &cells.collect::<Vec<_>>(),
                None,
            );
        }
        self.tracks.insert(metric.name.into(), own);
    }

    /// Builds a track's rows. A node with no samples gets a row of gaps.
    fn rows(&self, members: &[(MemberTally, Line)]) -> Vec<TrackRow> {
        let gaps = vec![None; self.grid.len()];
        let mut named: Vec<(String, &Line)> = Vec::new();
        if members.iter().any(|(member, _)| member.label.is_some()) {
            named.extend(members.iter().map(|(member, line)| (member.name(), line)));
            named.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        } else {
            let by_node: HashMap<&Name, &Line> =
                members.iter().map(|(member, line)| (&member.node, line)).collect();
            named.extend(
                self.nodes
                    .iter()
                    .map(|node| (node.to_string(), *by_node.get(node).unwrap_or(&&gaps))),
            );
        }
        let groups =
            named.chunks(named.len().div_ceil(MAX_ROWS).max(1)).filter(|_| named.len() > 1);
        let rows = groups.map(|group| {
            let lines: Vec<&Line> = group.iter().map(|(_, line)| *line).collect();
            let mean = |point| Some(coarse(anthill_promql::mean(&group_at(&lines, point))? as f32));
            let name = match group {
                [(first, _), .., (last, _)] => format!("{first} to {last}"),
                _ => group[0].0.clone(),
            };
            TrackRow { name, values: (0..self.grid.len()).map(mean).collect() }
        });
        rows.collect()
    }

    pub(crate) fn finish(mut self, is_one_machine: bool) -> Summary {
        for metric in SHARED_METRICS {
            self.subtract(metric, is_one_machine);
        }
        let from = self.grid.seconds.start;
        let interval_seconds = self.grid.interval;
        let points = self.grid.len();
        let downsampled =
            DownsampledSeries { from, interval_seconds, points, ..DownsampledSeries::default() };
        let mut summary = Summary { downsampled, samples: self.samples, ..Summary::default() };
        for (name, TrackBuilder { min, max, members }) in std::mem::take(&mut self.tracks) {
            let lines: Vec<&Line> = members.iter().map(|(_, line)| line).collect();
            let median = (0..points)
                .map(|point| Some(anthill_promql::median(&mut group_at(&lines, point))? as f32));
            let is_ours = !name.starts_with(metric::CUSTOM_PREFIX)
                && metric::ALL.iter().any(|metric| name.ends_with(metric.name));
            let has_rows = !is_ours
                || name == metric::RANK_WORK.name
                || METRICS_WITH_ROWS.iter().any(|metric| metric.name == name);
            let rows = if has_rows { self.rows(&members) } else { Vec::new() };
            let track = Track {
                unit: None,
                members: members.len(),
                median: median.collect(),
                min,
                max,
                rows,
            };
            summary.downsampled.tracks.insert(name.clone(), track);
            let tally = summary.tallies.entry(name.clone()).or_insert(Tally::EMPTY);
            for (member, _) in members.iter() {
                tally.merge(&member.tally);
            }
            if has_rows && name != metric::RANK_WORK.name || name.starts_with(OTHERS_PREFIX) {
                summary
                    .members
                    .insert(name, members.into_iter().map(|(member, _)| member).collect());
            }
        }
        summary
    }
}
