//! Divides what a job held and used among a report's periods and the job's nodes.

use anthill_protocol::JobId;

use super::UsagePass;
use super::splitting::SampledCurves;
use super::sum::UsageSum;
use crate::storage::curves::UsageCurves;
use crate::storage::job_index::{AttemptPart, IndexedJob, OPEN, Symbol};

/// What one attempt held and used on one node in one period.
pub(super) struct Piece {
    pub(super) period: usize,
    pub(super) node: Symbol,
    pub(super) sum: UsageSum,
}

/// Adds up pieces of one job. `wait` is set if the job started in their period.
pub(super) fn as_one_job(pieces: &[Piece], wait: Option<f64>) -> UsageSum {
    let mut sum = pieces.first().map_or(UsageSum::NONE, |first| first.sum);
    for piece in pieces.iter().skip(1) {
        sum.add(&piece.sum);
    }
    sum.as_one_job(wait)
}

impl UsagePass<'_> {
    /// Replaces `pieces` with those of this job, in order of period.
    pub(super) fn split(
        &self,
        id: JobId,
        entry: &IndexedJob,
        sampled: &SampledCurves,
        pieces: &mut Vec<Piece>,
    ) {
        pieces.clear();
        let even = UsageCurves::default();
        for part in entry.parts.iter().filter_map(|part| self.as_of_now(id, part)) {
            let seconds = (part.end_ms - part.start_ms - part.suspended_ms).max(0) as f64 / 1e3;
            let is_here = !entry.is_imported && self.nodes.contains(&part.node);
            let assessment = entry.assessment.as_ref().filter(|it| it.start_ms == part.start_ms);
            let deadlocked = assessment.map_or(f64::NAN, |it| f64::from(it.deadlocked_fraction));
            for (period, time) in self.calendar.shares(part.start_ms, part.end_ms) {
                // Most parts lie within one period, and need no curves.
                let curves = if time == (0.0..1.0) {
                    None
                } else if let Some(stored) =
                    entry.usage_curves.get().filter(|_| entry.is_last_attempt(&part))
                {
                    stored.as_deref()
                } else {
                    sampled.get(&(id, part.start_ms, part.node))
                };
                let curves = curves.unwrap_or(&even);
                let share = curves.held.fraction_in(&time);
                let allocated = f64::from(part.cpus) * seconds * share;
                // A deadlock lasts until the job ends, so it takes the last of the CPU time.
                let before_deadlock =
                    |time: f64| curves.cpu.fraction_in(&(0.0..time)).min(1.0 - deadlocked);
                let spent = part.cpu_seconds * curves.cpu.fraction_in(&time);
                let used = if deadlocked > 0.0 {
                    part.cpu_seconds * (before_deadlock(time.end) - before_deadlock(time.start))
                } else {
                    spent
                };
                let sum = UsageSum {
                    allocated,
                    allocated_here: if is_here { allocated } else { 0.0 },
                    used,
                    deadlocked: if deadlocked.is_nan() {
                        f64::NAN
                    } else {
                        (spent - used).max(0.0)
                    },
                    measured: if part.cpu_seconds.is_nan() { f64::NAN } else { allocated },
                    memory: part.memory_bytes * seconds * share,
                    memory_peak: part.memory_peak_bytes,
                    energy: part.energy_joules * curves.energy.fraction_in(&time),
                    gpus: f64::from(entry.gpus) * seconds * share,
                    ..UsageSum::NONE
                };
                pieces.push(Piece { period, node: part.node, sum });
            }
        }
        pieces.sort_by_key(|piece| piece.period);
    }

    /// Brings a running part up to the present. Returns `None` if the queue does not have the job
    /// running.
    pub(super) fn as_of_now(&self, id: JobId, part: &AttemptPart) -> Option<AttemptPart> {
        if part.end_ms != OPEN {
            return Some(*part);
        }
        if !self.live.running.contains_key(&id) {
            return None;
        }
        let usage = self.usage_so_far.get(&(id, part.node)).copied().unwrap_or_default();
        let until_ms = self.lifetime_ms.1.min(self.index.jobs.get(&id)?.suspended_at_ms);
        Some(AttemptPart {
            end_ms: until_ms.max(part.start_ms),
            cpu_seconds: usage.cpu_seconds.unwrap_or(part.cpu_seconds),
            energy_joules: usage.energy_joules.unwrap_or(part.energy_joules),
            memory_peak_bytes: usage
                .memory_peak_bytes
                .map_or(part.memory_peak_bytes, |bytes| bytes as f64),
            ..*part
        })
    }
}
