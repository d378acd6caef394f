//! Turns stored samples into readings: gauges as they are, and counters as rates.

use std::collections::HashMap;
use std::ops::Range;

use anthill_protocol::job::JobRecord;
use anthill_protocol::metric::{self, Kind, SeriesKey};
use anthill_protocol::sample::{ChunkId, MAX_STEP_SECONDS};
use anthill_protocol::{Name, RandomId};

use crate::Result;
use crate::samples::Samples;

/// CPU time comes in ticks of 10 ms, so over less than this, a job's last moments could show a
/// false spike. They are then added to its last sample, instead of making a point of their own.
const SHORTEST_TAIL_MS: i64 = 250;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Reading {
    pub(crate) second: i64,
    /// A gauge's value, or a counter's rate over the time since the sample before.
    pub(crate) value: f64,
    /// The seconds that it stands for.
    pub(crate) weight: f64,
    /// The value as stored, in the metric's unit.
    pub(crate) raw: f64,
}

#[derive(Clone, Copy)]
struct Previous {
    incarnation: RandomId,
    second: i64,
    clock_ms: i64,
    value: i64,
}

/// The series of one node, or of one job on it.
pub(crate) struct Selection<'a> {
    pub(crate) node: &'a Name,
    pub(crate) job: Option<&'a JobRecord>,
    pub(crate) metrics: &'a [&'a str],
    pub(crate) seconds: Range<i64>,
}

impl Selection<'_> {
    fn has(&self, key: &SeriesKey) -> bool {
        key.job == self.job.map(|job| job.id) && self.metrics.contains(&&*key.metric)
    }

    /// Gives `take` every reading, a series and a chunk at a time.
    pub(crate) fn read(
        &self,
        samples: &Samples,
        mut take: impl FnMut(&SeriesKey, &[Reading]),
    ) -> Result<()> {
        let mut take = |key: &SeriesKey, mut readings: Vec<Reading>| {
            readings.retain(|reading| self.seconds.contains(&reading.second));
            if self.has(key) && !readings.is_empty() {
                take(key, &readings);
            }
        };
        let job_clock = self.job.map(|job| metric::ELAPSED.of_job(job.id));
        let wanted = |key: &SeriesKey| self.has(key) || Some(key) == job_clock.as_ref();
        let with_lead_in = self.seconds.start - MAX_STEP_SECONDS..self.seconds.end;
        let mut counters = HashMap::<SeriesKey, Option<Previous>>::new();
        samples.read(self.node, &with_lead_in, wanted, |chunk, mut columns| {
            // A job's rates are over its own time, so that its first second is not diluted.
            let clocks: Vec<Option<i64>> = match &job_clock {
                None => columns.clocks_ms.iter().copied().map(Some).collect(),
                Some(clock) => match columns.series.iter().find(|(key, _)| key == clock) {
                    Some((_, values)) => values.clone(),
                    None => return,
                },
            };
            let count = SeriesKey { job: self.job.map(|job| job.id), ..metric::SAMPLES.of_node() };
            columns.series.push((count, clocks.iter().map(|clock| clock.and(Some(1))).collect()));
            for (key, values) in &columns.series {
                let previous = counters.entry(key.clone()).or_default();
                let mut rows: Vec<Row> = (columns.seconds.iter().zip(&clocks).zip(values))
                    .map(|((&second, clock_ms), value)| (second, clock_ms.zip(*value)))
                    .collect();
                if let Some(job) = self.job {
                    add_short_tail(job, key, &mut rows);
                }
                take(key, readings(chunk, key, rows, previous));
            }
        })?;
        if let Some(job) = self.job {
            for (key, reading) in last_moments(job, &counters) {
                take(&key, vec![reading]);
            }
        }
        Ok(())
    }
}

/// A sample's second, and if the series was in it, the clock and the value.
type Row = (i64, Option<(i64, i64)>);

fn readings(
    chunk: ChunkId,
    key: &SeriesKey,
    rows: Vec<Row>,
    previous: &mut Option<Previous>,
) -> Vec<Reading> {
    // Dividing by a power of ten is exact where multiplying by its inverse is not.
    let per_unit = 10_f64.powi(-i32::from(key.exponent));
    let readings = (chunk.first..).zip(rows).filter_map(|(number, (second, known))| {
        let (clock_ms, value) = known?;
        let now = Previous { incarnation: chunk.incarnation, second, clock_ms, value };
        let before = previous.replace(now);
        let raw = now.value as f64 / per_unit;
        let (value, weight) = match (key.kind, key.job) {
            (Kind::Gauge, _) => (raw, 1.0),
            // A job's counters start from zero, and run on through a restart of the agent.
            (Kind::Counter, Some(_)) => {
                let before = before.unwrap_or(Previous { clock_ms: 0, value: 0, ..now });
                rate(before, now, per_unit)?
            }
            (Kind::Counter, None) => {
                rate(before.filter(|before| before.incarnation == now.incarnation)?, now, per_unit)?
            }
        };
        (number > 0).then_some(Reading { second, value, weight, raw })
    });
    readings.collect()
}

/// A counter or a clock that went backwards gives no rate.
fn rate(before: Previous, now: Previous, per_unit: f64) -> Option<(f64, f64)> {
    let step = now.value.checked_sub(before.value).filter(|&step| step >= 0)?;
    let interval_ms = now.clock_ms.checked_sub(before.clock_ms).filter(|&ms| ms >= 0)?;
    let seconds = interval_ms.max(1) as f64 / 1000.0;
    Some((step as f64 / per_unit / seconds, seconds))
}

/// A finished job's exact totals, each with the stored counts that make one of its units.
fn totals(job: &JobRecord) -> impl Iterator<Item = (SeriesKey, f64, f64)> {
    let totals = [
        (metric::CPU_USED, job.usage.cpu_seconds),
        (metric::IO_READ, job.usage.read_bytes.map(|bytes| bytes as f64)),
        (metric::IO_WRITTEN, job.usage.written_bytes.map(|bytes| bytes as f64)),
    ];
    totals.into_iter().filter_map(|(metric, total)| {
        Some((metric.of_job(job.id), total?, 10_f64.powi(-i32::from(metric.exponent))))
    })
}

fn add_short_tail(job: &JobRecord, key: &SeriesKey, rows: &mut [Row]) {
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
    job: &JobRecord,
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
        Some((key, Reading { second: second + 1, value, weight, raw }))
    });
    readings.collect()
}
