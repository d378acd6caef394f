//! Turns stored samples into readings: gauges as they are, and counters as rates.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use anthill_promql::CounterStep;
use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};
use anthill_protocol::telemetry::sample::ChunkId;
use anthill_protocol::telemetry::tally::Reading;
use anthill_protocol::{JobId, Name, RandomId};
use jiff::Timestamp;

use super::grid::shifted;
use super::rollup::Rollups;
use super::scatter_gather::NodeBlocks;
use crate::encoding::block;
use crate::encoding::columns::Columns;
use crate::storage::read_request::SeriesFilter;
use crate::storage::segment::{Block, Extent, Resolution};

/// A job's tail, the time after its last sample, gets its own point only if it is at least this
/// long. CPU time comes in 10 ms ticks, so a shorter tail could show a false spike and is merged
/// into the last sample instead.
const MIN_TAIL_MS: i64 = 250;
/// The longest expected delay between a job's start and its first sample.
const FIRST_SAMPLE_SECONDS: i64 = 2;
const MAX_CORRECT_DURATION: Duration = Duration::from_secs(20);

/// Whether the job ran long enough, including suspensions, for the first release's profiler to
/// give its samples the wrong weights.
pub(crate) fn may_be_misweighted(job: &JobRecord) -> bool {
    let end = job.ended_at.unwrap_or_else(Timestamp::now);
    job.started_at
        .is_some_and(|start| end.duration_since(start).unsigned_abs() > MAX_CORRECT_DURATION)
}

#[derive(Clone, Copy)]
struct Previous {
    incarnation: RandomId,
    second: i64,
    clock_ms: i64,
    value: i64,
}

/// A job's times and usage on one node.
#[derive(Clone, Copy)]
pub(crate) struct JobOnNode {
    id: JobId,
    started_at: Option<Timestamp>,
    ended_at: Option<Timestamp>,
    usage: Usage,
    /// Whether the job was short enough for even the first release's profiler to weight its samples
    /// correctly; see [`may_be_misweighted`].
    is_short: bool,
}

impl JobOnNode {
    pub(crate) fn of(job: &JobRecord, node: &Name) -> Self {
        let JobRecord { id, started_at, ended_at, usage, .. } = *job;
        let is_short = !may_be_misweighted(job);
        let share = job.shares.iter().find(|share| share.node == *node);
        match share.and_then(|share| share.outcome.as_ref()) {
            Some(end) => Self {
                id,
                started_at: end.started_at,
                ended_at: Some(end.ended_at),
                // A lost attempt's totals came from its samples, so they add nothing about the time
                // after the last one.
                usage: if end.is_lost() { Usage::default() } else { end.usage },
                is_short,
            },
            None => Self { id, started_at, ended_at, usage, is_short },
        }
    }
}

/// Selects series and a time range from one node's blocks.
pub(crate) struct Selection<'a> {
    /// The series to select, or `None` for all of them.
    pub(crate) wanted: Option<&'a SeriesFilter>,
    /// The job whose series are selected, if any.
    pub(crate) job: Option<JobOnNode>,
    pub(crate) seconds: Range<i64>,
}

/// The clock of each job in `columns`, and under `None`, that of the node. A job's rates use its
/// own clock, so that its partial first second is not diluted.
fn clocks(columns: &Columns) -> BTreeMap<Option<JobId>, Vec<Option<i64>>> {
    let of_jobs = columns.series.iter().filter(|(key, _)| key.metric == metric::ELAPSED.name);
    let of_node = (None, columns.clocks_ms.iter().copied().map(Some).collect());
    of_jobs.map(|(key, values)| (key.job, values.clone())).chain([of_node]).collect()
}

/// A chunk's first second, by the node's clock as it was after the clock steps in `steps`.
fn start_of(extent: &Extent, block: &[u8], steps: &[ClockStep]) -> i64 {
    let columns = (!steps.is_empty()).then(|| block::decode(block, |_| false).unwrap_or_default());
    let boot_ms = columns.and_then(|columns| columns.clocks_ms.first().copied());
    ClockStep::on_latest_clock(steps, extent.seconds.start, boot_ms)
}

impl Selection<'_> {
    /// Like [`Self::read`], but corrects the readings' times for the node's clock.
    pub(crate) fn read_aligned(
        &self,
        NodeBlocks { blocks, clock_shift, clock_steps, .. }: &NodeBlocks,
        mut take: impl FnMut(&SeriesKey, &[Reading]),
    ) {
        if *clock_shift == 0 {
            return self.read_across(blocks, clock_steps, take);
        }
        let on_node = Selection { seconds: shifted(&self.seconds, *clock_shift), ..*self };
        on_node.read_across(blocks, clock_steps, |key, readings| {
            let align = |one: &Reading| Reading { second: one.second - clock_shift, ..*one };
            take(key, &Vec::from_iter(readings.iter().map(align)));
        });
    }

    /// Calls `take` with every reading, one series and one block at a time. `blocks` must hold only
    /// one copy of each chunk.
    pub(crate) fn read(&self, blocks: &[Block], take: impl FnMut(&SeriesKey, &[Reading])) {
        self.read_across(blocks, &[], take);
    }

    /// Like [`Self::read`], by the node's clock as it was after the clock steps in `steps`.
    fn read_across(
        &self,
        blocks: &[Block],
        steps: &[ClockStep],
        mut take: impl FnMut(&SeriesKey, &[Reading]),
    ) {
        let is_correct =
            |key: &SeriesKey| !key.is_misweighted() || self.job.is_some_and(|job| job.is_short);
        let is_wanted = |key: &SeriesKey| {
            self.wanted.is_none_or(|it| it.matches(&key.metric, key.job) && is_correct(key))
        };
        let mut take = |key: &SeriesKey, readings: &[Reading]| {
            let [start, end] = [self.seconds.start, self.seconds.end]
                .map(|second| readings.partition_point(|reading| reading.second < second));
            let readings = readings.get(start..end).unwrap_or_default();
            if is_wanted(key) && !readings.is_empty() {
                take(key, readings);
            }
        };
        let rollups = Rollups::more_complete_than_chunks(blocks);
        if steps.is_empty() {
            rollups.read(&self.seconds, &mut take);
        } else {
            rollups.read(&(0..i64::MAX), &mut |key: &SeriesKey, readings: &[Reading]| {
                for one in readings {
                    let second = ClockStep::on_latest_clock(steps, one.second, None);
                    take(key, &[Reading { second, ..*one }]);
                }
            });
        }

        let mut chunks: Vec<&Block> =
            blocks.iter().filter(|(e, _)| e.resolution == Resolution::Raw).collect();
        // Sample numbers order the chunks within an incarnation, but only the wall clock can order
        // two incarnations.
        chunks.sort_by_key(|(extent, _)| extent.chunk);
        let mut starts = HashMap::new();
        for (extent, bytes) in &chunks {
            starts
                .entry(extent.chunk.incarnation)
                .or_insert_with(|| start_of(extent, bytes, steps));
        }
        chunks.sort_by_key(|(extent, _)| starts[&extent.chunk.incarnation]);

        let mut counters = HashMap::<SeriesKey, Option<Previous>>::new();
        let mut readings = Vec::new();
        for (extent, bytes) in chunks {
            let Ok(mut columns) = block::decode(bytes, |_| true) else { continue };
            for (second, &boot_ms) in columns.seconds.iter_mut().zip(&columns.clocks_ms) {
                *second = ClockStep::on_latest_clock(steps, *second, Some(boot_ms));
            }
            let clocks = clocks(&columns);
            for (&job, clock) in &clocks {
                let key = SeriesKey { job, ..metric::SAMPLES.of_node() };
                let ones = || clock.iter().map(|clock| clock.and(Some(1))).collect();
                if is_wanted(&key) {
                    columns.series.push((key, ones()));
                }
            }
            // Sample zero is only a baseline.
            let baseline = usize::from(extent.chunk.first == 0);
            for (key, values) in columns.series.iter().filter(|(key, _)| is_wanted(key)) {
                let Some(clock) = clocks.get(&key.job) else { continue };
                let rows = (columns.seconds.iter().zip(clock).zip(values))
                    .map(|((&second, clock_ms), value)| (second, clock_ms.zip(*value)));
                readings.clear();
                if key.kind == MetricKind::Gauge {
                    add_gauges(key, rows.skip(baseline), &mut readings);
                } else {
                    let mut rows = Vec::from_iter(rows);
                    if let Some(job) = &self.job {
                        merge_short_tail(job, key, &mut rows);
                    }
                    let previous = counters.entry(key.clone()).or_default();
                    add_rates(extent.chunk, key, rows, self.seconds.start, previous, &mut readings);
                }
                if !rollups.is_empty() {
                    readings.retain(|reading| !rollups.covers(reading.second));
                }
                take(key, &readings);
            }
        }
        if let Some(job) = &self.job {
            for (key, reading) in tail_readings(job, &counters) {
                take(&key, &[reading]);
            }
        }
    }
}

/// A sample's second, with the clock and value if the series was present.
type Row = (i64, Option<(i64, i64)>);

fn add_gauges(key: &SeriesKey, rows: impl Iterator<Item = Row>, all: &mut Vec<Reading>) {
    for (second, known) in rows {
        let raw = known.map_or(f64::NAN, |(_, value)| key.value(value));
        if !raw.is_nan() {
            all.push(Reading::single(second, (raw, 1.0), raw));
        }
    }
}

/// Appends a counter's rates to `all`. `first_second` is the start of the requested range.
fn add_rates(
    chunk: ChunkId,
    key: &SeriesKey,
    rows: Vec<Row>,
    first_second: i64,
    previous: &mut Option<Previous>,
    all: &mut Vec<Reading>,
) {
    // Dividing by a power of ten is exact in cases where multiplying by its inverse is not.
    let per_unit = 10_f64.powi(-i32::from(key.exponent));
    all.extend((chunk.first..).zip(rows).filter_map(|(number, (second, known))| {
        let (clock_ms, value) = known?;
        let now = Previous { incarnation: chunk.incarnation, second, clock_ms, value };
        let before = previous.replace(now);
        let raw = Some(key.value(now.value)).filter(|raw| !raw.is_nan())?;
        let before = match key.job {
            // A job's counters start from zero, and continue across a restart of the agent. If the
            // job began before the range, its earlier samples have expired or were not read, and a
            // rate from zero would count all of its earlier usage again.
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

/// The rate between two samples, and the seconds between them. Returns `None` if the counter or the
/// clock went backwards.
fn rate(before: Previous, now: Previous, per_unit: f64) -> Option<(f64, f64)> {
    // The stored integers are subtracted first, because a float would round a large total.
    let change = now.value.checked_sub(before.value)? as f64 / per_unit;
    let step = CounterStep { change, interval_ms: now.clock_ms.checked_sub(before.clock_ms)? };
    Some((step.rate()?, step.seconds()))
}

/// A finished job's exact totals, each with the number of stored counts per unit.
fn totals(job: &JobOnNode) -> impl Iterator<Item = (SeriesKey, f64, f64)> {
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

fn merge_short_tail(job: &JobOnNode, key: &SeriesKey, rows: &mut [Row]) {
    let Some(end) = job.ended_at else { return };
    let tail_ms = i64::from(end.subsec_millisecond());
    if tail_ms < MIN_TAIL_MS
        && let Some((_, total, per_unit)) = totals(job).find(|(counter, ..)| counter == key)
        && let Some((_, Some((clock_ms, value)))) =
            rows.iter_mut().find(|row| row.0 == end.as_second())
    {
        *clock_ms += tail_ms;
        *value = ((total * per_unit).round() as i64).max(*value);
    }
}

/// Derives readings for the time after the last sample from the job's totals. For a very short job,
/// that is its whole run.
fn tail_readings(
    job: &JobOnNode,
    counters: &HashMap<SeriesKey, Option<Previous>>,
) -> Vec<(SeriesKey, Reading)> {
    let (Some(start), Some(end)) = (job.started_at, job.ended_at) else { return Vec::new() };
    let readings = totals(job).filter_map(|(key, raw, per_unit)| {
        let (second, since_ms, counted, shortest_ms) = match counters.get(&key).copied().flatten() {
            Some(last) => {
                (last.second, last.second * 1000, last.value as f64 / per_unit, MIN_TAIL_MS)
            }
            None => (start.as_second(), start.as_millisecond(), 0.0, 1),
        };
        // A longer interval means that samples are missing, which must remain a gap.
        let interval_ms = Some(end.as_millisecond() - since_ms)
            .filter(|ms| (shortest_ms..1000 + MIN_TAIL_MS).contains(ms))?;
        let step = CounterStep { change: (raw - counted).max(0.0), interval_ms };
        Some((key, Reading::single(second + 1, (step.rate()?, step.seconds()), raw)))
    });
    readings.collect()
}
