//! The books while Slurm runs the jobs. They mirror what it lists, and what people and reactions
//! ask for becomes an errand to it.
//!
//! A followed job holds its nodes as ours do, so that their agents are told whose it is. After
//! Slurm has ended it, it stays until they have said what it used, or have fallen silent.

use std::collections::VecDeque;

use anthill_protocol::job::{JobRecord, JobState, Outcome, RESUMED, SUSPENDED, Share, Usage};
use anthill_protocol::request::{Action, Closure, Refusal};
use anthill_protocol::settings::Scheduling;
use anthill_protocol::{JobId, Name, Revision};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::admission::ensure;
use crate::change::Change;
use crate::need::{Amount, signed};
use crate::state::{NEVER, Run, Stop};
use crate::{Holding, Job, Scheduler};

/// Slurm's ids have 32 bits.
const PAST_SLURMS_IDS: u64 = 1 << 32;
const MAX_ERRANDS: usize = 10_000;
const REMEMBERED_FAILURES: usize = 100;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    /// Without a closure, the node is resumed.
    Node(Name, Option<Closure>),
    /// Each with the job's id as Slurm shows it.
    Act(String, Action),
    Suspend(String),
    Resume(String),
}

/// What has changed since Slurm was last asked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub jobs: Vec<JobRecord>,
    pub closures: Vec<(Name, Option<Closure>)>,
    /// The errands up to this decision were run first, and these failed.
    pub done: Revision,
    pub failures: Vec<(Revision, String)>,
    pub problem: Option<String>,
    /// Every job that had ended by then has been listed.
    pub complete_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Following {
    pub errands: VecDeque<(Revision, Errand)>,
    pub failures: VecDeque<(Revision, String)>,
    pub problem: Option<String>,
    pub complete_at: Option<Timestamp>,
    /// The lowest and the highest of Slurm's ids so far.
    numbers: Option<(u64, u64)>,
}

impl Scheduler {
    pub fn following(&self) -> Option<&Following> {
        self.following.as_ref()
    }

    /// The first of so many ids, which Slurm will not give out.
    pub(crate) fn take_numbers(&mut self, count: u64) -> u64 {
        let numbers = self.following.as_ref().and_then(|following| following.numbers);
        if numbers.is_some_and(|(lowest, _)| self.last_job + count >= lowest) {
            self.last_job = self.last_job.max(PAST_SLURMS_IDS);
        }
        self.last_job += count;
        self.last_job - count + 1
    }

    pub(crate) fn ensure_room_for_errands(&self) -> Result<(), Refusal> {
        match self.following.as_ref().is_some_and(|all| all.errands.len() >= MAX_ERRANDS) {
            true => Err(Refusal::NotNow("too much is waiting to be passed on to Slurm".into())),
            false => Ok(()),
        }
    }
}

impl Change<'_> {
    pub(crate) fn on_scheduling(&mut self, now: Scheduling) -> Result<(), Refusal> {
        if now == self.state.scheduling {
            return Ok(());
        }
        let unfinished = self.state.unfinished_jobs();
        ensure(self.state.scheduling != Scheduling::Builtin || unfinished == 0, || {
            format!(
                "the built-in queue is not empty; wait for its jobs ({unfinished}) or cancel them"
            )
        })?;
        ensure(self.state.reservations.values().all(|one| one.state.is_over()), || {
            "there are reservations; release them first".into()
        })?;
        let left = self.state.jobs.values().filter(|job| !job.record.state.is_finished());
        for mut record in left.map(|job| job.record.clone()).collect::<Vec<_>>() {
            let (id, nodes) = (record.id, record.nodes());
            (record.state, record.ended_at) = (JobState::NodeFail, Some(self.stamp.at));
            record.reason = Some("Anthill stopped following Slurm before it ended".into());
            self.on_listed(record);
            let unknown = Outcome::unmeasured(JobState::NodeFail, "", self.stamp.at);
            nodes.iter().for_each(|node| self.end_share(id, node, unknown.clone()));
        }
        if let Some((_, highest)) = self.state.following.take().and_then(|all| all.numbers) {
            self.state.last_job = self.state.last_job.max(highest);
        }
        self.state.scheduling = now;
        let following = Following { complete_at: Some(self.stamp.at), ..Following::default() };
        self.state.following = (now == Scheduling::Slurm).then_some(following);
        Ok(())
    }

    /// Slurm still knows what has become of the rest.
    pub(crate) fn recover_following(&mut self, highest: JobId, finished: &[(JobId, JobState)]) {
        // Imports may have taken numbers that we no longer know of.
        self.state.last_job = self.state.last_job.max(highest.number()).max(PAST_SLURMS_IDS);
        self.state.following.iter_mut().for_each(|following| following.errands.clear());
        for (id, _) in finished {
            let Some(Job { record, payer, .. }) = self.state.jobs.remove(id) else { continue };
            self.state.ledger.count_queued(payer, -i32::from(!record.state.is_finished()));
            self.state.nodes.values_mut().for_each(|node| drop(node.holdings.remove(id)));
        }
        let ids: Vec<JobId> = self.state.jobs.keys().copied().collect();
        ids.into_iter().for_each(|id| self.revise(id, |_| {}));
    }

    /// Does nothing unless Slurm is being followed.
    pub(crate) fn ask_slurm(&mut self, errand: Errand) {
        if let Some(following) = &mut self.state.following {
            following.errands.push_back((self.stamp.revision, errand));
        }
    }

    pub(crate) fn on_listing(&mut self, listing: Listing) {
        let Some(following) = &mut self.state.following else { return };
        following.errands.retain(|(asked, _)| *asked > listing.done);
        following.failures.extend(listing.failures);
        following.failures.drain(..following.failures.len().saturating_sub(REMEMBERED_FAILURES));
        following.complete_at = following.complete_at.max(listing.complete_at);
        following.problem = listing.problem;
        for (name, closure) in listing.closures {
            let is_about_it = |(_, errand): &(_, Errand)| matches!(errand, Errand::Node(node, _) if *node == name);
            if let Some(node) = self.state.nodes.get_mut(&name)
                && !following.errands.iter().any(is_about_it)
            {
                // Whoever has given it another reason there has taken it over.
                let has_reason = |own: &String| closure.as_ref().is_some_and(|c| c.reason == *own);
                if !node.drained_by.values().any(has_reason) {
                    node.drained_by.clear();
                }
                node.closure = closure;
            }
        }
        for job in listing.jobs {
            let number = job.id.number();
            if let Some(Following { numbers, .. }) = &mut self.state.following {
                let (lowest, highest) = numbers.get_or_insert((number, number));
                (*lowest, *highest) = (number.min(*lowest), number.max(*highest));
            }
            self.on_listed(job);
        }
    }

    /// An attempt is told from the next by its start.
    pub(crate) fn on_listed(&mut self, listed: JobRecord) {
        let id = listed.id;
        let known = self.state.jobs.get(&id);
        let is_same_attempt = known.is_some_and(|job| job.record.started_at == listed.started_at);
        match known.map(|job| (&job.record, job.run.is_some(), job.is_stopping())) {
            Some((known, ..))
                if known.state.is_finished() && listed.state.is_finished() && is_same_attempt => {}
            Some((known, true, false)) if is_same_attempt && !listed.state.is_finished() => {
                if known.state != listed.state {
                    self.note_suspension(id, listed.state == JobState::Suspended);
                }
                self.revise(id, |Job { record, .. }| {
                    (record.name, record.resources) = (listed.name, listed.resources);
                });
            }
            Some((_, true, _)) => {
                self.run(id).into_iter().for_each(|run| {
                    run.stop = Some(Stop::Listed(listed.clone().into()));
                });
                self.on_nodes(id, |_| {});
                self.settle(id);
            }
            _ => self.adopt(listed),
        }
    }

    fn note_suspension(&mut self, id: JobId, is_suspended: bool) {
        let at = self.stamp.at;
        self.revise(id, |Job { record, run, .. }| {
            let since = record.suspended_at().unwrap_or(at);
            record.suspended_ms += (at.as_millisecond() - since.as_millisecond()).max(0);
            record.state = if is_suspended { JobState::Suspended } else { JobState::Running };
            run.iter_mut().filter(|_| !is_suspended).for_each(|run| run.suspended_by.clear());
        });
        self.note(id, if is_suspended { SUSPENDED } else { RESUMED }.into());
        self.on_nodes(id, |holding| holding.is_suspended = is_suspended);
    }

    /// For a job that no node holds.
    fn adopt(&mut self, listed: JobRecord) {
        let (id, mut record) = (listed.id, listed.clone());
        if let Some(Job { record: known, payer, .. }) = self.state.jobs.remove(&id) {
            (record.attempt, record.earlier) = (known.attempt, known.stints());
            self.state.ledger.count_queued(payer, -i32::from(!known.state.is_finished()));
        }
        let payer = self.payer_of(&record);
        self.state.ledger.count_queued(payer, i32::from(!listed.state.is_finished()));
        let mut run = None;
        if record.started_at.is_some() {
            let mut nodes_left = 0;
            for (share, Share { node, cpus, memory_bytes, .. }) in record.shares.iter().enumerate()
            {
                let Some(node) = self.state.nodes.get_mut(node) else { continue };
                let amount = Amount {
                    cpus: (*cpus).into(),
                    memory_bytes: signed(memory_bytes.unwrap_or(0)),
                    gpus: record.resources.gpus.into(),
                };
                // A reservation's are in the node's bookings.
                let amount = if id.is_reservation() { Amount::default() } else { amount };
                let holding = Holding { share, amount, until_ms: NEVER, ..Holding::default() };
                nodes_left += usize::from(node.holdings.insert(id, holding).is_none());
            }
            self.state.ledger.count_queued(payer, i32::from(listed.state.is_finished()));
            (record.state, record.attempt) = (JobState::Running, record.attempt + 1);
            (record.ended_at, record.exit_code, record.reason) = (None, None, None);
            record.shares.iter_mut().for_each(|share| share.outcome = None);
            run = Some(Run { nodes_left, ..Run::default() }.into());
        }
        let has_started = run.is_some();
        self.state.jobs.insert(id, Job { run, ..Job::new(record, payer) });
        self.revise(id, |_| {});
        if has_started {
            self.on_nodes(id, |_| {});
            self.on_listed(listed);
        }
    }

    /// A node has said what its share used, or will not.
    pub(crate) fn on_measured(&mut self, id: JobId, share: usize, outcome: Outcome) {
        if let Some(Job { record, run: Some(run), .. }) = self.state.jobs.get_mut(&id) {
            record.shares[share].outcome = Some(outcome.into());
            run.nodes_left -= 1;
            self.settle(id);
        }
    }

    fn settle(&mut self, id: JobId) {
        let Some(job) = self.state.jobs.get(&id) else { return };
        let Some(Run { nodes_left: 0, stop: Some(Stop::Listed(listed)), .. }) = job.run.as_deref()
        else {
            return;
        };
        let (listed, at) = (JobRecord::clone(listed), self.stamp.at);
        if job.record.state == JobState::Suspended {
            self.note_suspension(id, false);
        }
        let mut is_last = false;
        self.revise(id, |Job { record, run, .. }| {
            is_last = record.started_at == listed.started_at && listed.state.is_finished();
            let seen = record.shares.iter().filter_map(|share| share.outcome.as_ref());
            let last_seen =
                seen.filter(|end| end.started_at.is_some()).map(|end| end.ended_at).max();
            let ended_at = listed.ended_at.filter(|_| is_last).or(last_seen).unwrap_or(at);
            let was_signalled = listed.was_signalled() && is_last;
            // Slurm's word on how it ended counts, and the nodes' on what it used.
            for Share { outcome, .. } in &mut record.shares {
                let unseen = Outcome::unmeasured(listed.state, "", ended_at);
                let end = outcome.take().filter(|told| told.started_at.is_some());
                let end =
                    end.map_or(Outcome { started_at: record.started_at, ..unseen }, |end| *end);
                let (state, reason, fault) = (listed.state, None, None);
                *outcome = Some(Outcome { state, was_signalled, reason, fault, ..end }.into());
            }
            (*run, record.ended_at) = (None, Some(ended_at));
        });
        if !is_last {
            return self.adopt(listed);
        }
        let shares = self.state.jobs[&id].record.shares.iter();
        let usage = shares.map(Share::usage).fold(Usage::default(), Usage::plus);
        let JobRecord { state, exit_code, reason, ended_at, .. } = listed;
        let end = Outcome::unmeasured(state, "", ended_at.unwrap_or(at));
        self.finish(id, Outcome { exit_code, reason, usage, ..end });
    }
}
