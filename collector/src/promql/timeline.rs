//! The whole cluster's load over a period: allocations and the queue from the job index, and use
//! from the nodes' samples.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::api::timeline::{ClusterTimeline, Levels, ResourceLevels};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::telemetry::rounding::rounded;
use anthill_protocol::telemetry::tally::{Reading, Tally};
use jiff::Timestamp;

use super::queue::{Phase, for_each_phase, held, is_visible, queued_jobs, suspensions};
use super::totals::{FIGURES, Point};
use super::{ClusterFacts, PromqlEngine};
use crate::storage::catalog::HOUR;
use crate::storage::job_index::{AttemptPart, IndexedJob, IndexedJobs, OPEN};
use crate::storage::rollup_columns::BUCKET_SECONDS;

const MAX_POINTS: i64 = 400;
/// The intervals to choose from. Longer ones are whole days.
const INTERVALS_SECONDS: [i64; 12] =
    [5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21_600, 43_200];
/// Use is read from the samples, at intervals under five minutes, if that takes at most this many
/// chunks. Otherwise it comes from the saved sums.
const MAX_CHUNKS: i64 = 500;
/// How long a request waits for the saved sums to be brought up to date.
const PATIENCE: Duration = Duration::from_millis(300);
pub(super) const STILL_COMPUTING: &str =
    "the figures for use and power are still being computed for some of this period";

/// Equal intervals, of which the last is cut short by the end of the period.
#[derive(Clone, Copy)]
struct Intervals {
    from_ms: i64,
    to_ms: i64,
    length_ms: i64,
}

impl Intervals {
    fn new(seconds: &Range<i64>, shortest: i64) -> Self {
        let needed = ((seconds.end - seconds.start) / MAX_POINTS).max(shortest);
        let listed = INTERVALS_SECONDS.into_iter().find(|&interval| interval >= needed);
        let length = listed.unwrap_or((needed + 86_399) / 86_400 * 86_400);
        let from = seconds.start - seconds.start.rem_euclid(length);
        Self { from_ms: from * 1000, to_ms: seconds.end * 1000, length_ms: length * 1000 }
    }

    fn count(self) -> usize {
        ((self.to_ms - self.from_ms).max(0) as u64).div_ceil(self.length_ms as u64) as usize
    }

    fn index(self, time_ms: i64) -> Option<usize> {
        let is_inside = (self.from_ms..self.to_ms).contains(&time_ms);
        is_inside.then(|| ((time_ms - self.from_ms) / self.length_ms) as usize)
    }

    /// The time from `time_ms` to the end of the interval with this index.
    fn rest_ms(self, index: usize, time_ms: i64) -> f64 {
        ((self.from_ms + (index as i64 + 1) * self.length_ms).min(self.to_ms) - time_ms) as f64
    }
}

/// Totals, for each interval, amounts that are each held for some period. Adding an amount takes
/// constant time, however many intervals its period spans.
struct Occupancy {
    intervals: Intervals,
    /// For each interval, the sum of its changes, and of each change times the rest of the interval.
    changes: Vec<(f64, f64)>,
}

impl Occupancy {
    fn new(intervals: Intervals) -> Self {
        Self { intervals, changes: vec![(0.0, 0.0); intervals.count()] }
    }

    fn add(&mut self, period: &Range<i64>, amount: f64) {
        let start_ms = period.start.max(self.intervals.from_ms);
        if amount == 0.0 || start_ms >= period.end {
            return;
        }
        for (time_ms, change) in [(start_ms, amount), (period.end, -amount)] {
            if let Some(index) = self.intervals.index(time_ms) {
                self.changes[index].0 += change;
                self.changes[index].1 += change * self.intervals.rest_ms(index, time_ms);
            }
        }
    }

    fn means(&self) -> Levels {
        let mut level = 0.0;
        let means = self.changes.iter().enumerate().map(|(index, &(change, weighted))| {
            let start_ms = self.intervals.from_ms + index as i64 * self.intervals.length_ms;
            let mean = level + weighted / self.intervals.rest_ms(index, start_ms);
            level += change;
            // Adding and subtracting fractions can leave a rounding error where the total should be
            // zero.
            Some(if mean < 1e-6 { 0.0 } else { rounded(mean) })
        });
        means.collect()
    }
}

fn add_to(tally: &mut Tally, value: f64) {
    if !value.is_nan() {
        tally.add(&Reading::single(0, (value, 1.0), value));
    }
}

/// The share of its CPUs that a part held between its recorded suspensions. The rest of its
/// suspended time, such as other jobs' turns on shared CPUs, has no dates and is spread over the run.
fn held_share(job: &IndexedJob, part: &AttemptPart, until_ms: i64) -> f64 {
    let run = part.start_ms..part.end_ms;
    let ended = suspensions(job, run.clone()).filter(|one| one.end != OPEN);
    let undated_ms = part.suspended_ms - ended.map(|one| one.end - one.start).sum::<i64>();
    let length_ms = |one: Range<i64>| {
        if one.end == OPEN { (until_ms - one.start).max(0) } else { one.end - one.start }
    };
    let held_ms: i64 = held(job, run).map(length_ms).sum();
    (1.0 - undated_ms as f64 / held_ms.max(1) as f64).clamp(0.0, 1.0)
}

/// The figures that come from the job index and from the nodes' capacities.
fn from_jobs(index: &IndexedJobs, cluster: &ClusterFacts, intervals: Intervals) -> ClusterTimeline {
    let new = |_| Occupancy::new(intervals);
    let mut allocated: [Occupancy; 3] = std::array::from_fn(new);
    let mut installed: [Occupancy; 3] = std::array::from_fn(new);
    let mut offered: [Occupancy; 3] = std::array::from_fn(new);
    let mut jobs: [Occupancy; 3] = std::array::from_fn(new);
    let mut waits = vec![Tally::EMPTY; intervals.count()];
    for job in queued_jobs(index).filter(|job| job.ended_ms > intervals.from_ms) {
        for part in job.parts.iter() {
            let share = held_share(job, part, intervals.to_ms);
            for period in held(job, part.start_ms..part.end_ms) {
                allocated[0].add(&period, f64::from(part.cpus) * share);
            }
            allocated[1].add(&(part.start_ms..part.end_ms), job.gpus.into());
            allocated[2].add(&(part.start_ms..part.end_ms), part.memory_bytes);
        }
        if !is_visible(cluster.viewer.as_ref(), index, job) {
            continue;
        }
        for_each_phase(job, |phase, period| jobs[phase as usize].add(&period, 1.0));
        if let Some(first) = job.parts.first()
            && let Some(interval) = intervals.index(first.start_ms)
            && let Some(wait) = job.wait_seconds()
        {
            add_to(&mut waits[interval], wait);
        }
    }
    let today = cluster.nodes.iter().map(|(name, offer)| (name, offer.joined_ms, offer.status()));
    let spans = index.node_spans(today, &(intervals.from_ms..intervals.to_ms));
    for span in spans.values().flatten() {
        for (resource, available) in span.available().into_iter().enumerate() {
            installed[resource].add(&span.period_ms, span.offered[resource]);
            offered[resource].add(&span.period_ms, available);
        }
    }
    // The amount offered is unknown while no node had the resource, and zero while all the nodes
    // that had it were down.
    let if_installed = |(offered, installed): (Option<f64>, Option<f64>)| {
        offered.filter(|_| installed > Some(0.0))
    };
    let [cpus, gpus, memory_bytes] = std::array::from_fn(|resource| ResourceLevels {
        offered: std::iter::zip(offered[resource].means(), installed[resource].means())
            .map(if_installed)
            .collect(),
        allocated: allocated[resource].means(),
        used: Vec::new(),
    });
    ClusterTimeline {
        from: intervals.from_ms / 1000,
        interval_seconds: (intervals.length_ms / 1000) as u64,
        cpus,
        gpus,
        memory_bytes,
        pending_jobs: jobs[Phase::Pending as usize].means(),
        running_jobs: jobs[Phase::Running as usize].means(),
        mean_wait_seconds: waits.iter().map(|tally| tally.mean().map(rounded)).collect(),
        max_wait_seconds: waits.iter().map(|tally| tally.mean().map(|_| tally.max)).collect(),
        is_restricted: cluster.viewer.is_some(),
        ..ClusterTimeline::default()
    }
}

impl PromqlEngine {
    /// The timeline of the part of `period` that lies between the cluster's first record and now.
    pub async fn timeline(
        self: &Arc<Self>,
        period: Range<Timestamp>,
        cluster: ClusterFacts,
    ) -> Result<ClusterTimeline, ApiError> {
        let now = Timestamp::now().as_second();
        let first_stored = self.first_stored_second().await?.unwrap_or(now);
        // The store knows only the hour of its first sample. Start from the first node's joining if
        // that is in the same hour, or a new cluster's chart would be mostly empty.
        let first_join = cluster.nodes.values().map(|node| node.joined_ms / 1000).min();
        let in_that_hour = first_join.filter(|at| (first_stored..first_stored + HOUR).contains(at));
        let first_sample = in_that_hour.unwrap_or(first_stored);
        let nodes = cluster.nodes.len() as i64;
        let (mut timeline, intervals) = self
            .store
            .blocking(move |store| {
                let index = store.journal.job_index.read()?;
                let first_job = index.jobs.values().map(|job| job.submitted_ms / 1000).min();
                let first = first_job.unwrap_or(now).min(first_sample).min(now - 1);
                let end = period.end.as_second().min(now);
                let seconds = period.start.as_second().max(first).min(end)..end;
                let chunks = nodes * (1 + (seconds.end - seconds.start) / BUCKET_SECONDS);
                let shortest = if chunks <= MAX_CHUNKS { 1 } else { BUCKET_SECONDS };
                let intervals = Intervals::new(&seconds, shortest);
                Ok::<_, ApiError>((from_jobs(&index, &cluster, intervals), intervals))
            })
            .await?;
        let mut tallies = vec![[Tally::EMPTY; FIGURES]; intervals.count()];
        let add = |second: i64, point: &Point| {
            if let Some(index) = intervals.index(second * 1000) {
                for (tally, &value) in tallies[index].iter_mut().zip(point) {
                    add_to(tally, value.into());
                }
            }
        };
        timeline.warnings = self.for_each_sum(intervals, first_sample, add).await?;
        [
            timeline.cpus.used,
            timeline.gpus.used,
            timeline.memory_bytes.used,
            timeline.cpu_power_watts,
            timeline.gpu_power_watts,
        ] = std::array::from_fn(|figure| {
            tallies.iter().map(|all| all[figure].mean().map(rounded)).collect()
        });
        Ok(timeline)
    }

    /// Calls `visit` with the sums over nodes and the starts of their intervals. Returns warnings.
    async fn for_each_sum(
        self: &Arc<Self>,
        Intervals { from_ms, to_ms, length_ms }: Intervals,
        first_sample: i64,
        mut visit: impl FnMut(i64, &Point),
    ) -> Result<Vec<String>, ApiError> {
        let seconds = from_ms / 1000..to_ms / 1000;
        let interval = length_ms / 1000;
        if interval < BUCKET_SECONDS {
            let count = ((seconds.end - seconds.start) / interval) as usize;
            let (points, warnings) = self.sums(seconds.start, interval, count).await?;
            for (second, point) in seconds.step_by(interval as usize).zip(&points) {
                visit(second, point);
            }
            return Ok(warnings);
        }
        let is_current = self.refresh_totals(PATIENCE).await;
        self.totals.for_each_point(&seconds, visit);
        let mut warnings = self.totals.warnings.lock().clone();
        if !is_current && self.lacks_totals(&(seconds.start.max(first_sample)..seconds.end)) {
            warnings.retain(|warning| warning != STILL_COMPUTING);
            warnings.push(STILL_COMPUTING.into());
        }
        Ok(warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_amount_counts_in_each_interval_for_the_time_that_it_overlaps() {
        let intervals = Intervals { from_ms: 100, to_ms: 450, length_ms: 100 };
        let mut occupancy = Occupancy::new(intervals);
        for (period, amount) in [(0..150, 2.0), (220..230, 10.0), (375..OPEN, 4.0), (0..50, 9.0)] {
            occupancy.add(&period, amount);
        }
        assert_eq!(occupancy.means(), [1.0, 1.0, 1.0, 4.0].map(Some));
    }

    #[test]
    fn any_period_gets_a_round_interval_and_a_bounded_number_of_points() {
        for (seconds, interval) in
            [(60, 5), (86_400, 300), (30 * 86_400, 7200), (365 * 86_400, 86_400)]
        {
            let intervals = Intervals::new(&(7..7 + seconds), 1);
            assert_eq!(intervals.length_ms, interval * 1000);
            assert!(intervals.count() as i64 <= MAX_POINTS + 1);
        }
    }
}
