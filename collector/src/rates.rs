//! Turns stored samples into readings: gauges as they are, and counters as rates.

use std::collections::HashMap;
use std::ops::Range;

use anthill_protocol::job::JobRecord;
use anthill_protocol::metric::{self, Kind, SeriesKey};
use anthill_protocol::sample::{ChunkId, MAX_STEP_SECONDS};
use anthill_protocol::{Name, RandomId};

use crate::Result;
use crate::columns::Columns;
use crate::samples::Samples;

/// CPU time comes in ticks of 10 ms, so a job's rate over less than this could show a false spike.
const SHORTEST_JOB_INTERVAL_MS: i64 = 250;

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
                take(key, readings(chunk, &columns, &clocks, key, values, previous));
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

fn readings(
    chunk: ChunkId,
    columns: &Columns,
    clocks: &[Option<i64>],
    key: &SeriesKey,
    values: &[Option<i64>],
    previous: &mut Option<Previous>,
) -> Vec<Reading> {
    // Dividing by a power of ten is exact where multiplying by its inverse is not.
    let per_unit = 10_f64.powi(-i32::from(key.exponent));
    let rows = (chunk.first..).zip(&columns.seconds).zip(clocks.iter().zip(values));
    let readings = rows.filter_map(|((number, &second), (&clock_ms, &value))| {
        let now =
            Previous { incarnation: chunk.incarnation, second, clock_ms: clock_ms?, value: value? };
        let before = previous.replace(now);
        let raw = now.value as f64 / per_unit;
        let (value, weight) = match (key.kind, key.job) {
            (Kind::Gauge, _) => (raw, 1.0),
            // A job's counters start from zero, and run on through a restart of the agent.
            (Kind::Counter, Some(_)) => {
                let before = before.unwrap_or(Previous { clock_ms: 0, value: 0, ..now });
                rate(before, now, per_unit, SHORTEST_JOB_INTERVAL_MS)?
            }
            (Kind::Counter, None) => rate(
                before.filter(|before| before.incarnation == now.incarnation)?,
                now,
                per_unit,
                1,
            )?,
        };
        (number > 0).then_some(Reading { second, value, weight, raw })
    });
    readings.collect()
}

/// A counter or a clock that went backwards gives no rate.
fn rate(before: Previous, now: Previous, per_unit: f64, shortest_ms: i64) -> Option<(f64, f64)> {
    let step = now.value.checked_sub(before.value).filter(|&step| step >= 0)?;
    let interval_ms = now.clock_ms.checked_sub(before.clock_ms).filter(|&ms| ms >= 0)?;
    let seconds = interval_ms.max(shortest_ms) as f64 / 1000.0;
    Some((step as f64 / per_unit / seconds, seconds))
}

/// What a finished job's exact totals say about the time after its last sample, which for a short
/// job is all of it.
fn last_moments(
    job: &JobRecord,
    counters: &HashMap<SeriesKey, Option<Previous>>,
) -> Vec<(SeriesKey, Reading)> {
    let (Some(start), Some(end)) = (job.started_at, job.ended_at) else { return Vec::new() };
    let totals = [
        (metric::CPU_USED, job.usage.cpu_seconds),
        (metric::IO_READ, job.usage.read_bytes.map(|bytes| bytes as f64)),
        (metric::IO_WRITTEN, job.usage.written_bytes.map(|bytes| bytes as f64)),
    ];
    let readings = totals.into_iter().filter_map(|(metric, total)| {
        let (key, raw) = (metric.of_job(job.id), total?);
        let (since_ms, counted, shortest_ms) = match counters.get(&key).copied().flatten() {
            Some(last) => {
                let counted = last.value as f64 * 10_f64.powi(metric.exponent.into());
                (last.second * 1000, counted, SHORTEST_JOB_INTERVAL_MS)
            }
            None => (start.as_millisecond(), 0.0, 1),
        };
        // Any longer, and samples are missing: that must stay a gap.
        let interval_ms =
            Some(end.as_millisecond() - since_ms).filter(|ms| (shortest_ms..1250).contains(ms))?;
        let weight = interval_ms as f64 / 1000.0;
        let value = (raw - counted).max(0.0) / weight;
        Some((key, Reading { second: end.as_second() + 1, value, weight, raw }))
    });
    readings.collect()
}
