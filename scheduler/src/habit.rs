//! Learns what bounds a job from the last run of the same user's job of that name.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::JobId;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::placement::{Kind, Placement};
use serde::{Deserialize, Serialize};

use crate::Scheduler;

/// Past so many, the older half are forgotten.
const MAX_HABITS: usize = 20_000;
const SHORTEST_SECONDS: f64 = 1.0;
/// Of its threads' time, spent waiting for storage or in MPI.
const TELLING_SHARE: f64 = 0.3;
/// On one node. Buffered writes make nobody wait but the neighbours.
const HEAVY_BYTES_PER_SECOND: f64 = 50e6;
const LEAST_MEMORY_BYTES: f64 = (1 << 30) as f64;

/// By user and then by name, with the run that showed it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Habits {
    known: BTreeMap<String, BTreeMap<String, (Kind, JobId)>>,
    count: usize,
    /// The runs in `known` whose time in MPI was measured correctly.
    #[serde(default)]
    correctly_measured: BTreeSet<JobId>,
}

impl Habits {
    fn learn(&mut self, job: &JobRecord, kind: Kind) {
        let own = self.known.entry(job.user.name.clone()).or_default();
        match own.insert(job.name.clone(), (kind, job.id)) {
            Some((_, earlier)) => _ = self.correctly_measured.remove(&earlier),
            None => self.count += 1,
        }
        let mut outcomes = job.shares.iter().filter_map(|share| share.outcome.as_ref());
        if outcomes.all(|outcome| outcome.has_correct_weights) {
            self.correctly_measured.insert(job.id);
        }
        if self.count > MAX_HABITS {
            let all = self.known.values().flat_map(BTreeMap::values);
            let mut runs: Vec<JobId> = all.map(|(_, run)| *run).collect();
            let (.., &mut middle, newer) = runs.select_nth_unstable(MAX_HABITS / 2);
            self.count = newer.len();
            self.known.values_mut().for_each(|own| own.retain(|_, (_, run)| *run > middle));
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

    /// The first release counted too little time in MPI, so what it took for CPU-bound or
    /// memory-bound may be communication-bound. It was right about the other two kinds.
    fn is_doubtful(&self, kind: Kind, run: JobId) -> bool {
        matches!(kind, Kind::Cpu | Kind::Memory) && !self.correctly_measured.contains(&run)
    }
}

impl Scheduler {
    /// With no grounds yet.
    pub(crate) fn placement_of(&self, job: &JobRecord) -> Placement {
        match self.unchecked_placement_of(job) {
            Placement { kind: Some(kind), learned_from: Some(run), .. }
                if self.habits.is_doubtful(kind, run) =>
            {
                Placement::default()
            }
            placement => placement,
        }
    }

    /// The same, even if the kind was learned from a wrong measurement.
    pub(crate) fn unchecked_placement_of(&self, job: &JobRecord) -> Placement {
        let learned = || {
            let own = self.habits.known.get(&job.user.name);
            own.filter(|_| self.ledger.is_latest_holder(&job.user))?.get(&job.name)
        };
        let (kind, learned_from) = match job.resources.kind {
            None => learned().copied().unzip(),
            declared => (declared, None),
        };
        Placement { kind, learned_from, ..Placement::default() }
    }

    pub(crate) fn learn_from(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id).map(|job| &job.record) else { return };
        if let Some(kind) = self.kind_of(job)
            && self.ledger.is_latest_holder(&job.user)
        {
            self.habits.learn(job, kind);
        }
    }

    fn kind_of(&self, job: &JobRecord) -> Option<Kind> {
        let seconds = job.elapsed_seconds(job.ended_at?).filter(|&n| n >= SHORTEST_SECONDS)?;
        matches!(job.state, JobState::Completed | JobState::Timeout).then_some(())?;
        let (mut io, mut mpi, mut is_large) = (0.0, 0.0, false);
        for share in &job.shares {
            let (outcome, node) = (share.outcome.as_ref()?, self.nodes.get(&share.node)?.offered());
            io += f64::from(outcome.delays.io_seconds);
            mpi += f64::from(outcome.delays.mpi_seconds);
            let its_part = node.memory_bytes as f64 * f64::from(share.cpus) / node.cpus as f64;
            let peak = outcome.usage.memory_peak_bytes.unwrap_or(0) as f64;
            is_large |= peak >= LEAST_MEMORY_BYTES.max(its_part / 2.0);
        }
        let moved = [job.usage.read_bytes, job.usage.written_bytes].into_iter().flatten();
        let rate = moved.map(|bytes| bytes as f64).sum::<f64>() / seconds / job.shares.len() as f64;
        let busy = io + job.usage.cpu_seconds?;
        if rate >= HEAVY_BYTES_PER_SECOND || io >= TELLING_SHARE * busy.max(seconds) {
            Some(Kind::Io)
        } else if busy < TELLING_SHARE * seconds {
            None
        } else if mpi >= TELLING_SHARE * busy {
            Some(Kind::Communication)
        } else {
            Some(if is_large { Kind::Memory } else { Kind::Cpu })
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
        let mut habits = Habits::default();
        let mut learn = |id, name: u64| {
            let user = User::named("u1".into());
            let job = JobRecord::new(JobId::new(id), user, Default::default(), Timestamp::MIN);
            habits.learn(&JobRecord { name: name.to_string(), ..job }, Kind::Cpu);
            let known = &habits.known["u1"];
            assert_eq!([habits.count, habits.correctly_measured.len()], [known.len(); 2]);
            (known.len(), known.contains_key("1"), known.contains_key("2"))
        };
        (1..=20_000).for_each(|id| _ = learn(id, id));
        assert_eq!(learn(20_001, 1), (20_000, true, true));
        assert_eq!(learn(20_002, 0), (10_000, true, false));
    }
}
