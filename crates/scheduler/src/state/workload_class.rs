//! Learns a job's workload class (CPU-, memory-, I/O- or communication-bound) from the last run of
//! a job with the same user and name.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::JobId;
use anthill_protocol::job::placement::{Placement, WorkloadClass};
use anthill_protocol::job::{JobRecord, JobState};
use serde::{Deserialize, Serialize};

use super::Scheduler;

/// The most job names remembered. When this is exceeded, the older half are forgotten.
const MAX_LEARNED_NAMES: usize = 20_000;
const MIN_RUN_SECONDS: f64 = 1.0;
/// The fraction of its threads' time that a job must spend waiting for storage to be classed as
/// I/O-bound, or in MPI to be classed as communication-bound. A job that is busy for less than
/// this fraction of its time can only be classed as I/O-bound.
const SIGNIFICANT_FRACTION: f64 = 0.3;
/// The I/O rate per node at which a job is classed as I/O-bound even if it never waits. Buffered
/// writes do not stall the writer, but they do stall the other jobs on the node.
const HEAVY_IO_BYTES_PER_SECOND: f64 = 50e6;
const MIN_MEMORY_BOUND_BYTES: f64 = (1 << 30) as f64;

/// The learned classes, by user and then by job name, each with the job from which it was learned.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkloadClasses {
    known: BTreeMap<String, BTreeMap<String, (WorkloadClass, JobId)>>,
    count: usize,
    /// The jobs in `known` whose time in MPI was measured correctly.
    #[serde(default)]
    correctly_measured: BTreeSet<JobId>,
}

impl WorkloadClasses {
    fn learn(&mut self, job: &JobRecord, kind: WorkloadClass) {
        let own = self.known.entry(job.user.name.clone()).or_default();
        match own.insert(job.name.clone(), (kind, job.id)) {
            Some((_, earlier)) => _ = self.correctly_measured.remove(&earlier),
            None => self.count += 1,
        }
        let mut outcomes = job.shares.iter().filter_map(|share| share.outcome.as_ref());
        if outcomes.all(|outcome| outcome.has_correct_weights) {
            self.correctly_measured.insert(job.id);
        }
        if self.count > MAX_LEARNED_NAMES {
            let all = self.known.values().flat_map(BTreeMap::values);
            let mut runs: Vec<JobId> = all.map(|(_, run)| *run).collect();
            let (.., &mut middle, newer) = runs.select_nth_unstable(MAX_LEARNED_NAMES / 2);
            self.count = newer.len();
            for own in self.known.values_mut() {
                own.retain(|_, (_, run)| *run > middle);
            }
            self.known.retain(|_, own| !own.is_empty());
            self.correctly_measured.retain(|run| *run > middle);
        }
    }

    pub(crate) fn forget(&mut self, user: &str) {
        for (_, run) in self.known.remove(user).unwrap_or_default().into_values() {
            self.count -= 1;
            self.correctly_measured.remove(&run);
        }
    }

    /// Whether a learned class may be wrong. The first release undercounted time in MPI, so a job
    /// that it classed as CPU- or memory-bound may be communication-bound. Its other two classes
    /// are reliable.
    fn is_unreliable(&self, kind: WorkloadClass, run: JobId) -> bool {
        matches!(kind, WorkloadClass::Cpu | WorkloadClass::Memory)
            && !self.correctly_measured.contains(&run)
    }
}

impl Scheduler {
    /// Returns a placement with only the job's declared or learned class filled in. An unreliable
    /// learned class is ignored.
    pub(crate) fn placement_of(&self, job: &JobRecord) -> Placement {
        match self.unchecked_placement_of(job) {
            Placement { kind: Some(kind), learned_from: Some(run), .. }
                if self.workload_classes.is_unreliable(kind, run) =>
            {
                Placement::default()
            }
            placement => placement,
        }
    }

    /// Like [`Self::placement_of`], but keeps a class that was learned from an unreliable
    /// measurement.
    pub(crate) fn unchecked_placement_of(&self, job: &JobRecord) -> Placement {
        let learned = || {
            let own = self.workload_classes.known.get(&job.user.name);
            own.filter(|_| self.accounting.is_latest_holder(&job.user))?.get(&job.name)
        };
        let (kind, learned_from) = match job.resources.kind {
            None => learned().copied().unzip(),
            declared => (declared, None),
        };
        Placement { kind, learned_from, ..Placement::default() }
    }

    pub(crate) fn learn_from(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id).map(|job| &job.record) else { return };
        if let Some(kind) = self.classify(job)
            && self.accounting.is_latest_holder(&job.user)
        {
            self.workload_classes.learn(job, kind);
        }
    }

    fn classify(&self, job: &JobRecord) -> Option<WorkloadClass> {
        let seconds = job.elapsed_seconds(job.ended_at?).filter(|&n| n >= MIN_RUN_SECONDS)?;
        if !matches!(job.state, JobState::Completed | JobState::Timeout) {
            return None;
        }
        let mut io = 0.0;
        let mut mpi = 0.0;
        let mut is_large = false;
        for share in &job.shares {
            let outcome = share.outcome.as_ref()?;
            let node = self.nodes.get(&share.node)?.offered();
            io += f64::from(outcome.delays.io_seconds);
            mpi += f64::from(outcome.delays.mpi_seconds);
            let proportional_memory =
                node.memory_bytes as f64 * f64::from(share.cpus) / node.cpus as f64;
            let peak = outcome.usage.memory_peak_bytes.unwrap_or(0) as f64;
            is_large |= peak >= MIN_MEMORY_BOUND_BYTES.max(proportional_memory / 2.0);
        }
        let moved = [job.usage.read_bytes, job.usage.written_bytes].into_iter().flatten();
        let rate = moved.map(|bytes| bytes as f64).sum::<f64>() / seconds / job.shares.len() as f64;
        let busy = io + job.usage.cpu_seconds?;
        if rate >= HEAVY_IO_BYTES_PER_SECOND || io >= SIGNIFICANT_FRACTION * busy.max(seconds) {
            Some(WorkloadClass::Io)
        } else if busy < SIGNIFICANT_FRACTION * seconds {
            None
        } else if mpi >= SIGNIFICANT_FRACTION * busy {
            Some(WorkloadClass::Communication)
        } else {
            Some(if is_large { WorkloadClass::Memory } else { WorkloadClass::Cpu })
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::User;
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn past_20_000_names_the_half_that_ran_longest_ago_is_forgotten() {
        let mut classes = WorkloadClasses::default();
        let mut learn = |id, name: u64| {
            let user = User::named("u1".into());
            let job = JobRecord::new(JobId::new(id), user, Default::default(), Timestamp::MIN);
            classes.learn(&JobRecord { name: name.to_string(), ..job }, WorkloadClass::Cpu);
            let known = &classes.known["u1"];
            assert_eq!([classes.count, classes.correctly_measured.len()], [known.len(); 2]);
            (known.len(), known.contains_key("1"), known.contains_key("2"))
        };
        for id in 1..=20_000 {
            learn(id, id);
        }
        assert_eq!(learn(20_001, 1), (20_000, true, true));
        assert_eq!(learn(20_002, 0), (10_000, true, false));
    }
}
