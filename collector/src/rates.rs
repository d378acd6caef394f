//! Turns stored samples into readings: gauges as they are, and counters as rates.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::metric::{self, Kind, SeriesKey};
use anthill_protocol::profile::Statistics;
use anthill_protocol::sample::ChunkId;
use anthill_protocol::{JobId, Name, RandomId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::columns::Columns;
use crate::gather::Wanted;
use crate::query::rounded_for;
use crate::rollup::Rollups;
use crate::segment::{Block, Grain};
use crate::{block, misweighted};

/// CPU time comes in ticks of 10 ms, so over less than this, a job's last moments could show a
/// false spike. They are then added to its last sample, instead of making a point of their own.
const SHORTEST_TAIL_MS: i64 = 250;
/// A job's clock starts up to this long before the second of its first sample.
const FIRST_SAMPLE_SECONDS: i64 = 2;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Reading {
    pub(crate) second: i64,
    /// A gauge's value, or a counter's rate over the time since the sample before.
    pub(crate) value: f64,
    /// The seconds that it stands for.
    pub(crate) weight: f64,
    /// The extremes of a rollup's samples. One sample's are its value.
    pub(crate) range: (f64, f64),
    /// A counter's total so far, in the metric's unit. Rollups have none.
    pub(crate) total: Option<f64>,
}

impl Reading {
    pub(crate) fn single(second: i64, (value, weight): (f64, f64), total: f64) -> Self {
        Self { second, value, weight, range: (value, value), total: Some(total) }
    }
}

/// The mean, extremes and weight of some readings.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) sum: f64,
    pub(crate) weight: f64,
    pub(crate) min: f64,
    pub(crate) max: f64,
}

impl Tally {
    pub(crate) const EMPTY: Self = Self { sum: 0.0, weight: 0.0, min: f64::MAX, max: f64::MIN };

    #[inline]
    pub(crate) fn add(&mut self, reading: &Reading) {
        self.sum += reading.value * reading.weight;
        self.weight += reading.weight;
        (self.min, self.max) = (self.min.min(reading.range.0), self.max.max(reading.range.1));
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        (self.sum, self.weight) = (self.sum + other.sum, self.weight + other.weight);
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
    }

    pub(crate) fn statistics(&self) -> Option<Statistics> {
        self.statistics_of("")
    }

    pub(crate) fn statistics_of(&self, metric: &str) -> Option<Statistics> {
        let [min, avg, max] =
            [self.min, self.mean()?, self.max].map(|value| rounded_for(metric, value));
        Some(Statistics { min, avg, max })
    }

    #[inline]
    pub(crate) fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| (self.sum / self.weight).max(self.min).min(self.max))
    }
}

#[derive(Clone, Copy)]
struct Previous {
    incarnation: RandomId,
    second: i64,
    clock_ms: i64,
    value: i64,
}

/// A job as one node saw it.
#[derive(Clone, Copy)]
pub(crate) struct Stay {
    id: JobId,
    started_at: Option<Timestamp>,
    ended_at: Option<Timestamp>,
    usage: Usage,
    /// Whether the job ended before the first release's profiler would have gone wrong.
    is_short: bool,
}

impl Stay {
    pub(crate) fn of(job: &JobRecord, node: &Name) -> Self {
        let JobRecord { id, started_at, ended_at, usage, .. } = *job;
        let is_short = !misweighted::is_long_enough(job);
        let share = job.shares.iter().find(|share| share.node == *node);
        match share.and_then(|share| share.outcome.as_ref()) {
            Some(end) => Self {
                id,
                started_at: end.started_at,
                ended_at: Some(end.ended_at),
                // Totals that came from the samples say nothing of the time after the last one.
                usage: if end.is_unwitnessed() { Usage::default() } else { end.usage },
                is_short,
            },
            None => Self { id, started_at, ended_at, usage, is_short },
        }
    }
}

/// Some of one node's series.
pub(crate) struct Selection<'a> {
    /// `None` means all.
    pub(crate) wanted: Option<&'a Wanted>,
    /// The job that is wanted, if any.
    pub(crate) job: Option<Stay>,
    pub(crate) seconds: Range<i64>,
}

/// The series of each job in `columns`, and with `None`, the node's, have a clock of their own.
/// A job's rates are over its own time, so that its first second is not diluted.
fn clocks(columns: &Columns) -> BTreeMap<Option<JobId>, Vec<Option<i64>>> {
    let of_jobs = columns.series.iter().filter(|(key, _)| key.metric == metric::ELAPSED.name);
    let of_node = (None, columns.clocks_ms.iter().copied().map(Some).collect());
    of_jobs.map(|(key, values)| (key.job, values.clone())).chain([of_node]).collect()
}

impl Selection<'_> {
    /// Gives `take` every reading, a series and a block at a time. `blocks` has one copy of each.
    pub(crate) fn read(&self, blocks: &[Block], mut take: impl FnMut(&SeriesKey, &[Reading])) {
        let is_correct =
            |key: &SeriesKey| !key.is_misweighted() || self.job.is_some_and(|job| job.is_short);
        let is_wanted = |key: &SeriesKey| {
            self.wanted.is_none_or(|it| it.has(&key.metric, key.job) && is_correct(key))
        };
        let mut take = |key: &SeriesKey, readings: &[Reading]| {
            let [start, end] = [self.seconds.start, self.seconds.end]
                .map(|second| readings.partition_point(|reading| reading.second < second));
            let readings = readings.get(start..end).unwrap_or_default();
            if is_wanted(key) && !readings.is_empty() {
                take(key, readings);
            }
        };
        let rollups = Rollups::where_fuller(blocks);
        rollups.read(&self.seconds, &mut take);

        let mut chunks: Vec<&Block> =
            blocks.iter().filter(|(e, _)| e.grain == Grain::Raw).collect();
        // Sample numbers order an incarnation. Only the clock can order two incarnations.
        chunks.sort_by_key(|(extent, _)| extent.chunk);
        let mut starts = HashMap::new();
        for (extent, _) in &chunks {
            starts.entry(extent.chunk.incarnation).or_insert(extent.seconds.start);
        }
        chunks.sort_by_key(|(extent, _)| starts[&extent.chunk.incarnation]);

        let (mut counters, mut readings) =
            (HashMap::<SeriesKey, Option<Previous>>::new(), Vec::new());
        for (extent, bytes) in chunks {
            let Ok(mut columns) = block::decode(bytes, |_| true) else { continue };
            let clocks = clocks(&columns);
            for (&job, clock) in &clocks {
                let key = SeriesKey { job, ..metric::SAMPLES.of_node() };
                let ones = || clock.iter().map(|clock| clock.and(Some(1))).collect();
                columns.series.extend(is_wanted(&key).then(|| (key, ones())));
            }
            // Sample zero is only a baseline.
            let baseline = usize::from(extent.chunk.first == 0);
            for (key, values) in columns.series.iter().filter(|(key, _)| is_wanted(key)) {
                let Some(clock) = clocks.get(&key.job) else { continue };
                let rows = (columns.seconds.iter().zip(clock).zip(values))
                    .map(|((&second, clock_ms), value)| (second, clock_ms.zip(*value)));
                readings.clear();
                if key.kind == Kind::Gauge {
                    add_levels(key, rows.skip(baseline), &mut readings);
                } else {
                    let mut rows = Vec::from_iter(rows);
                    self.job.iter().for_each(|job| add_short_tail(job, key, &mut rows));
                    let previous = counters.entry(key.clone()).or_default();
                    add_rates(extent.chunk, key, rows, self.seconds.start, previous, &mut readings);
                }
                if !rollups.is_empty() {
                    readings.retain(|reading| !rollups.cover(reading.second));
                }
                take(key, &readings);
            }
        }
        if let Some(job) = &self.job {
            for (key, reading) in last_moments(job, &counters) {
                take(&key, &[reading]);
            }
        }
    }
}

/// A sample's second, and if the series was in it, the clock and the value.
type Row = (i64, Option<(i64, i64)>);

fn add_levels(key: &SeriesKey, rows: impl Iterator<Item = Row>, all: &mut Vec<Reading>) {
    for (second, known) in rows {
        let raw = known.map_or(f64::NAN, |(_, value)| key.value(value));
        if !raw.is_nan() {
            all.push(Reading::single(second, (raw, 1.0), raw));
        }
    }
}

/// `first_second` is where the wanted range begins.
fn add_rates(
    chunk: ChunkId,
    key: &SeriesKey,
    rows: Vec<Row>,
    first_second: i64,
    previous: &mut Option<Previous>,
    all: &mut Vec<Reading>,
) {
    // Dividing by a power of ten is exact where multiplying by its inverse is not.
    let per_unit = 10_f64.powi(-i32::from(key.exponent));
    all.extend((chunk.first..).zip(rows).filter_map(|(number, (second, known))| {
        let (clock_ms, value) = known?;
        let now = Previous { incarnation: chunk.incarnation, second, clock_ms, value };
        let before = previous.replace(now);
        let raw = Some(key.value(now.value)).filter(|raw| !raw.is_nan())?;
        let before = match key.job {
            // A job's counters start from zero, and run on through a restart of the agent.
            // If it began before the range, its earlier samples have expired or were not read, and
            // a rate from zero would count its whole past a second time.
            Some(_) => {
                let began_in_range =
                    second - clock_ms / 1000 >= first_second - FIRST_SAMPLE_SECONDS;
                before.or(began_in_range.then_some(Previous { clock_ms: 0, value: 0, ..now }))?
            }
            None => before.filter(|before| before.incarnation == now.incarnation)?,
        };
        (number > 0).then_some(Reading::single(second, rate(before, now, per_unit)?, raw))
    }));
}

/// A counter or a clock that went backwards gives no rate.
fn rate(before: Previous, now: Previous, per_unit: f64) -> Option<(f64, f64)> {
    let step = now.value.checked_sub(before.value).filter(|&step| step >= 0)?;
    let interval_ms = now.clock_ms.checked_sub(before.clock_ms).filter(|&ms| ms >= 0)?;
    let seconds = interval_ms.max(1) as f64 / 1000.0;
    Some((step as f64 / per_unit / seconds, seconds))
}

/// A finished job's exact totals, each with the stored counts that make one of its units.
fn totals(job: &Stay) -> impl Iterator<Item = (SeriesKey, f64, f64)> {
    let totals = [
        (metric::CPU_USED, job.usage.cpu_seconds),
        (metric::ESTIMATED_POWER, job.usage.energy_joules),
        (metric::IO_READ, job.usage.read_bytes.map(|bytes| bytes as f64)),
        (metric::IO_WRITTEN, job.usage.written_bytes.map(|bytes| bytes as f64)),
    ];
    totals.into_iter().filter_map(|(metric, total)| {
        Some((metric.of_job(job.id), total?, 10_f64.powi(-i32::from(metric.exponent))))
    })
}

fn add_short_tail(job: &Stay, key: &SeriesKey, rows: &mut [Row]) {
    let Some(end) = job.ended_at else { return };
    let tail_ms = i64::from(end.subsec_millisecond());
    if tail_ms < SHORTEST_TAIL_MS
        && let Some((_, total, per_unit)) = totals(job).find(|(counter, ..)| counter == key)
        && let Some((_, Some((clock_ms, value)))) =
            rows.iter_mut().find(|row| row.0 == end.as_second())
    {
        *clock_ms += tail_ms;
        *value = ((total * per_unit).round() as i64).max(*value);
    }
}

/// What the totals say about the time after the last sample, which for a short job is all of it.
fn last_moments(
    job: &Stay,
    counters: &HashMap<SeriesKey, Option<Previous>>,
) -> Vec<(SeriesKey, Reading)> {
    let (Some(start), Some(end)) = (job.started_at, job.ended_at) else { return Vec::new() };
    let readings = totals(job).filter_map(|(key, raw, per_unit)| {
        let (second, since_ms, counted, shortest_ms) = match counters.get(&key).copied().flatten() {
            Some(last) => {
                (last.second, last.second * 1000, last.value as f64 / per_unit, SHORTEST_TAIL_MS)
            }
            None => (start.as_second(), start.as_millisecond(), 0.0, 1),
        };
        // Any longer, and samples are missing: that must stay a gap.
        let interval_ms = Some(end.as_millisecond() - since_ms)
            .filter(|ms| (shortest_ms..1000 + SHORTEST_TAIL_MS).contains(ms))?;
        let weight = interval_ms as f64 / 1000.0;
        let value = (raw - counted).max(0.0) / weight;
        Some((key, Reading::single(second + 1, (value, weight), raw)))
    });
    readings.collect()
}
