//! A job's samples, boiled down, and how they are kept so that no page has to read them all.
//!
//! A finished job's summary is a paper. A long or wide one that is still running has the part that
//! is settled in memory, so only its latest samples are read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::metric::{self, Metric};
use anthill_protocol::sketch::Sketch;
use anthill_protocol::status::TOLERATED_SKEW_SECONDS;
use anthill_protocol::units::format_duration;
use anthill_protocol::{AttemptId, Name};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::gather::{Wanted, nodes_at_once};
use crate::papers::{Paper, Topic};
use crate::query::{Grid, HISTORY_IS_OFF, run_of};
use crate::rates::{Stay, Tally};
use crate::sketcher::{self, Sketcher};
use crate::{History, Result, misweighted};

/// A job with no more samples than one node has in a day is read afresh for its page.
const CHEAP_SAMPLES: u64 = 24 * 3600;
/// Which is why its summary needs only enough points for the findings.
pub(crate) const FEW_POINTS: u64 = 64;
pub(crate) const POINTS: u64 = 360;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
const SUMMARIES_PER_PASS: usize = 1000;
const PATIENCE_SECONDS: i64 = 7 * 24 * 3600;

/// One node's or one GPU's readings of a metric.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) node: Name,
    pub(crate) label: Option<String>,
    pub(crate) tally: Tally,
    /// The highest that a counter has been.
    pub(crate) total: Option<f64>,
}

impl Member {
    pub(crate) fn name(&self) -> String {
        match &self.label {
            Some(rank) if rank.starts_with("rank ") => rank.clone(),
            Some(label) => format!("{} {label}", self.node),
            None => self.node.to_string(),
        }
    }
}

/// Its maps are by metric.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) sketch: Sketch,
    pub(crate) tallies: BTreeMap<String, Tally>,
    pub(crate) members: BTreeMap<String, Vec<Member>>,
    pub(crate) samples: u64,
    /// False in one that the first release stored; see [`misweighted`].
    #[serde(default)]
    pub(crate) has_correct_weights: bool,
    /// Says which of the job's nodes stamped their samples by another clock than its first node's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) clock_warning: Option<String>,
    /// Whether some collector did not answer.
    #[serde(skip)]
    pub(crate) is_partial: bool,
}

impl Summary {
    fn append(&mut self, later: Self) {
        self.sketch.append(later.sketch);
        self.clock_warning = later.clock_warning.or(self.clock_warning.take());
        (self.samples, self.is_partial) = (self.samples + later.samples, later.is_partial);
        for (metric, tally) in later.tallies {
            self.tallies.entry(metric).or_insert(Tally::EMPTY).merge(&tally);
        }
        for (metric, members) in later.members {
            let known = self.members.entry(metric).or_default();
            let mut more: BTreeMap<String, Member> =
                members.into_iter().map(|one| (one.name(), one)).collect();
            for (one, more) in
                known.iter_mut().filter_map(|one| more.remove(&one.name()).map(|more| (one, more)))
            {
                one.tally.merge(&more.tally);
                one.total = more.total.or(one.total);
            }
            known.extend(more.into_values());
        }
    }

    /// What to tell the reader of `sketch`, which covers this summary's job or a part of its run.
    pub(crate) fn caveat_for(&self, sketch: &Sketch) -> Option<String> {
        let caveats = sketch.incomplete.iter().chain(&self.clock_warning).cloned();
        caveats.reduce(|one, other| format!("{one}; and {other}"))
    }

    /// As of the last sample. A finished job's record has the exact figures.
    pub(crate) fn usage(&self) -> Usage {
        let total = |metric: Metric| {
            let members = self.members.get(metric.name)?.iter();
            Some(members.map(|one| one.total.unwrap_or(one.tally.sum)).sum::<f64>())
        };
        Usage {
            cpu_seconds: total(metric::CPU_USED),
            memory_peak_bytes: self
                .tallies
                .get(metric::MEMORY_USED.name)
                .map(|tally| tally.max as u64),
            read_bytes: total(metric::IO_READ).map(|bytes| bytes as u64),
            written_bytes: total(metric::IO_WRITTEN).map(|bytes| bytes as u64),
            energy_joules: total(metric::ESTIMATED_POWER),
        }
    }
}

/// The settled part of each running attempt's summary, with when it was last wanted.
#[derive(Default)]
pub(crate) struct Settled(Mutex<BTreeMap<AttemptId, (Instant, Slot)>>);
type Slot = Arc<tokio::sync::Mutex<Option<Summary>>>;

impl Settled {
    /// Also forgets the summaries that nobody has wanted for long.
    fn slot(&self, attempt: AttemptId) -> Slot {
        let mut all = self.0.lock();
        all.retain(|_, (wanted_at, _)| wanted_at.elapsed() < FORGOTTEN_AFTER);
        let (wanted_at, slot) =
            all.entry(attempt).or_insert_with(|| (Instant::now(), Slot::default()));
        *wanted_at = Instant::now();
        slot.clone()
    }
}

pub(crate) fn samples_in(job: &JobRecord, seconds: &Range<i64>) -> u64 {
    (seconds.end - seconds.start).max(0) as u64 * job.shares.len() as u64
}

pub(crate) fn is_cheap(job: &JobRecord) -> bool {
    samples_in(job, &run_of(job)) <= CHEAP_SAMPLES
}

/// Whether its summary is kept up to date while it runs. A narrower job's is quick to bring up to
/// date, and there can be too many to keep.
pub fn is_wide(job: &JobRecord) -> bool {
    job.shares.len() >= 8
}

impl History {
    pub(crate) fn grid(&self, seconds: Range<i64>, points: u64) -> Grid {
        Grid::doubling(seconds, points, 1).over_rollups(self.highest_floor())
    }

    /// From the samples.
    pub(crate) async fn read_summary(&self, job: &JobRecord, grid: Grid) -> Result<Summary> {
        let (nodes, wanted) = (job.nodes(), Wanted::new(Some(job), &[], &sketcher::node_metrics()));
        let (mut sketcher, mut incomplete, mut is_partial) =
            (Sketcher::new(job, grid.clone()), None, false);
        for nodes in nodes.chunks(nodes_at_once(&grid.seconds)).filter(|_| !grid.seconds.is_empty())
        {
            let gathered = self.gather(nodes, &wanted, &grid.seconds).await?;
            incomplete = incomplete.or(gathered.iter().find_map(|node| node.caveat.clone()));
            is_partial |= gathered.iter().any(|node| !node.is_from_everyone);
            let (wanted, stays): (_, Vec<Stay>) =
                (wanted.clone(), nodes.iter().map(|node| Stay::of(job, node)).collect());
            sketcher = off_thread(move || {
                gathered
                    .iter()
                    .zip(stays)
                    .for_each(|(node, stay)| sketcher.read(node, &wanted, stay));
                sketcher
            })
            .await;
        }
        let is_one_machine = self.config.is_one_machine;
        let mut summary = off_thread(move || sketcher.finish(is_one_machine)).await;
        let is_off = !self.mesh.settings().policy.history;
        (summary.sketch.incomplete, summary.is_partial) =
            (incomplete.or(is_off.then(|| HISTORY_IS_OFF.into())), is_partial);
        summary.clock_warning = self.clock_warning(job);
        Ok(summary)
    }

    fn clock_warning(&self, job: &JobRecord) -> Option<String> {
        let mut skews = job.shares.iter().filter_map(|share| {
            Some((&share.node, self.live().sighting(&share.node)?.clock_skew_seconds()))
        });
        let (first, first_skew) = skews.next()?;
        let mut shifted = skews
            .map(|(node, skew)| (node, skew.saturating_sub(first_skew)))
            .filter(|(_, shift)| shift.abs() > TOLERATED_SKEW_SECONDS);
        let (node, shift) = shifted.next()?;
        let by = format_duration(shift.abs() as f64);
        let way = if shift > 0 { "ahead of" } else { "behind" };
        let more = match shifted.count() {
            0 => String::new(),
            count => format!(", and so are those of {count} more of the job's nodes"),
        };
        Some(format!(
            "the clock of {node} was {by} {way} that of {first}, so its series are shifted or have \
             gaps{more}"
        ))
    }

    /// Before this second, all of the job's samples are with the collectors.
    fn safe_before(&self, job: &JobRecord) -> i64 {
        let of_node =
            |node| self.live().sighting(node).map_or(i64::MIN, |seen| seen.digest.safe_before);
        job.shares.iter().map(|share| of_node(&share.node)).min().unwrap_or(i64::MIN)
    }

    /// Brings the settled part of a running job's summary up to date, and returns it.
    async fn settle(&self, job: &JobRecord) -> Result<Summary> {
        let slot = self.settled.slot(job.attempt_id());
        let (mut slot, whole) = (slot.lock().await, self.grid(self.sampled_run(job), POINTS));
        slot.take_if(|known| 8 * known.sketch.interval_seconds < whole.interval);
        let sketch = Sketch {
            from: whole.seconds.start,
            interval_seconds: whole.interval,
            ..Sketch::default()
        };
        let known = slot.get_or_insert(Summary { sketch, ..Summary::default() });
        // The job's end changes its last points. Whole pairs of points are what can be halved.
        let (from, interval) =
            (known.sketch.second(known.sketch.points), known.sketch.interval_seconds);
        let ready =
            self.safe_before(job).min(whole.seconds.end - 3).saturating_sub(from).max(0) as u64;
        let points = ready / interval
            - (known.sketch.points as u64 + ready / interval) % 2 * (ready / interval).min(1);
        let more = self
            .read_summary(job, Grid { seconds: from..from + (points * interval) as i64, interval })
            .await?;
        if more.sketch.incomplete.is_none() {
            known.append(more);
        }
        while known.sketch.points as u64 > POINTS && known.sketch.points.is_multiple_of(2) {
            known.sketch.halve();
        }
        Ok(known.clone())
    }

    /// Has the page of a running job ready, if that would otherwise take long.
    pub async fn prepare(&self, job: &JobRecord) -> Result<()> {
        if is_cheap(job) { Ok(()) } else { self.settle(job).await.map(drop) }
    }

    async fn fresh_summary(&self, job: &JobRecord) -> Result<Summary> {
        if is_cheap(job) {
            return self.read_summary(job, self.grid(self.sampled_run(job), FEW_POINTS)).await;
        }
        let mut summary = self.settle(job).await?;
        let (from, interval) =
            (summary.sketch.second(summary.sketch.points), summary.sketch.interval_seconds);
        let seconds = from..self.sampled_run(job).end.max(from);
        // A wide job's last two points would cost more to read than all the rest of its page.
        let is_nearly_whole = seconds.end - seconds.start <= 2 * interval as i64 + 5;
        if !(is_nearly_whole && is_wide(job) && !job.state.is_finished()) {
            summary.append(self.read_summary(job, Grid { seconds, interval }).await?);
        }
        while summary.sketch.points as u64 > POINTS {
            summary.sketch.halve();
        }
        Ok(summary)
    }

    pub(crate) async fn stored_summary(&self, job: &JobRecord) -> Result<Option<Summary>> {
        let mut found = self.papers(job.id, vec![Topic::Summary], false).await?;
        // Slurm can run a finished job again.
        let is_current =
            |summary: &Summary| summary.sketch.second(summary.sketch.points) >= run_of(job).start;
        let mut found: Option<Summary> = found.pop().map(|(_, summary)| summary);
        if let Some(summary) = &mut found {
            misweighted::withhold_series(job, summary);
        }
        Ok(found.filter(|summary| !job.is_followed() || is_current(summary)))
    }

    pub(crate) async fn summary(&self, job: &JobRecord) -> Result<Summary> {
        match self.stored_summary(job).await? {
            Some(summary) => Ok(summary),
            None => self.fresh_summary(job).await,
        }
    }

    /// Stores the summaries of the finished jobs that fall to us, once all their samples are in.
    pub async fn summarise_finished(&self) -> Result<()> {
        let (settings, now, mut entries) = (self.mesh.settings(), self.trusted_now(), Vec::new());
        for id in self.with_store(|store| store.catalog.awaiting_summary()).await? {
            let Some(job) = self.job(id).await? else { continue };
            let end = run_of(&job).end;
            // The node may never return, or some collector.
            let is_overdue =
                now - end > PATIENCE_SECONDS.min(settings.policy.retention_seconds as i64);
            let ranked =
                job.shares.first().map(|share| settings.homes(&share.node)).unwrap_or_default();
            let falls_to_us =
                ranked.into_iter().find(|home| self.mesh.is_alive(home)) == Some(self.mesh.us());
            let all_answer = self.mesh.reachable().len() + 1 >= settings.collectors.len();
            if falls_to_us && (is_overdue || all_answer && self.safe_before(&job) >= end) {
                let summary =
                    Summary { has_correct_weights: true, ..self.fresh_summary(&job).await? };
                if !summary.is_partial || is_overdue && summary.sketch.incomplete.is_none() {
                    entries.push(Paper::entry(id, Topic::Summary, summary.samples, &summary));
                    self.settled.0.lock().remove(&job.attempt_id());
                }
            }
            if entries.len() == SUMMARIES_PER_PASS {
                break;
            }
        }
        self.with_store(|store| store.journal.merge(entries)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_growing_summary_is_forgotten_10_minutes_after_it_was_last_wanted() {
        let settled = Settled::default();
        let attempt = "1.1".parse().unwrap();
        let first = settled.slot(attempt);
        for (seconds, is_kept) in [(599, true), (599, true), (600, false)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(Arc::ptr_eq(&settled.slot(attempt), &first), is_kept);
        }
    }
}
