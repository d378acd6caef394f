//! Mirrors Slurm's jobs and nodes in the scheduler's state while Slurm schedules the cluster.
//! Actions by users and reactions are queued as requests to Slurm.
//!
//! A mirrored job holds its nodes like a built-in job, so that their agents learn who owns it.
//! After Slurm ends it, it stays until its nodes have reported its usage or have fallen silent.

use anthill_protocol::JobId;
use anthill_protocol::config::settings::SchedulerMode;
use anthill_protocol::job::{JobRecord, JobState, NodeShare, Outcome, RESUMED, SUSPENDED, Usage};
use anthill_protocol::rpc::request::ApiError;

use crate::state::demand::{Amount, signed_bytes};
use crate::state::event::ensure;
use crate::state::external::{SlurmMirror, SlurmRequest, SlurmUpdate};
use crate::state::node::Holding;
use crate::state::transition::Transition;
use crate::state::{ActiveAttempt, Job, NEVER, Scheduler, StopReason};

/// The first id that Slurm cannot assign, since its job ids have 32 bits.
const FIRST_NON_SLURM_ID: u64 = 1 << 32;
const MAX_PENDING_REQUESTS: usize = 10_000;
const MAX_RECENT_FAILURES: usize = 100;

impl Scheduler {
    pub fn slurm_mirror(&self) -> Option<&SlurmMirror> {
        self.slurm_mirror.as_ref()
    }

    /// Allocates `count` consecutive job ids that Slurm will not assign, and returns the first.
    pub(crate) fn allocate_ids(&mut self, count: u64) -> u64 {
        let numbers = self.slurm_mirror.as_ref().and_then(|slurm_mirror| slurm_mirror.numbers);
        if numbers.is_some_and(|(lowest, _)| self.last_job + count >= lowest) {
            self.last_job = self.last_job.max(FIRST_NON_SLURM_ID);
        }
        self.last_job += count;
        self.last_job - count + 1
    }

    pub(crate) fn check_slurm_backlog(&self) -> Result<(), ApiError> {
        match self
            .slurm_mirror
            .as_ref()
            .is_some_and(|all| all.requests.len() >= MAX_PENDING_REQUESTS)
        {
            true => {
                Err(ApiError::NotNow("too many requests are waiting to be sent to Slurm".into()))
            }
            false => Ok(()),
        }
    }
}

impl Transition<'_> {
    pub(crate) fn on_scheduling(&mut self, mode: SchedulerMode) -> Result<(), ApiError> {
        if mode == self.state.scheduling {
            return Ok(());
        }
        let unfinished = self.state.unfinished_jobs();
        ensure(self.state.scheduling != SchedulerMode::Builtin || unfinished == 0, || {
            format!(
                "the built-in queue is not empty; wait for its jobs ({unfinished}) or cancel them"
            )
        })?;
        ensure(self.state.reservations.values().all(|one| one.state.is_over()), || {
            "there are reservations; release them first".into()
        })?;
        let left = self.state.jobs.values().filter(|job| !job.record.state.is_finished());
        for mut record in left.map(|job| job.record.clone()).collect::<Vec<_>>() {
            let id = record.id;
            let nodes = record.nodes();
            record.state = JobState::NodeFail;
            record.ended_at = Some(self.stamp.at);
            record.reason = Some("Anthill stopped following Slurm before it ended".into());
            self.mirror_job(record);
            let unknown = Outcome::unmeasured(JobState::NodeFail, "", self.stamp.at);
            for node in nodes.iter() {
                self.end_share(id, node, unknown.clone());
            }
        }
        if let Some((_, highest)) = self.state.slurm_mirror.take().and_then(|all| all.numbers) {
            self.state.last_job = self.state.last_job.max(highest);
        }
        self.state.scheduling = mode;
        let slurm_mirror =
            SlurmMirror { complete_at: Some(self.stamp.at), ..SlurmMirror::default() };
        self.state.slurm_mirror = (mode == SchedulerMode::Slurm).then_some(slurm_mirror);
        Ok(())
    }

    /// Handles a recovery while mirroring Slurm. Only the finished jobs are removed, since Slurm
    /// still knows the state of the rest.
    pub(crate) fn recover_slurm_mirror(&mut self, highest: JobId, finished: &[(JobId, JobState)]) {
        // A lost log entry may have allocated ids to imported jobs, so continue after the highest
        // id that history has.
        self.state.last_job = self.state.last_job.max(highest.number()).max(FIRST_NON_SLURM_ID);
        for slurm_mirror in self.state.slurm_mirror.iter_mut() {
            slurm_mirror.requests.clear();
        }
        for (id, _) in finished {
            let Some(Job { record, association, .. }) = self.state.jobs.remove(id) else {
                continue;
            };
            self.state
                .accounting
                .count_queued(association, -i32::from(!record.state.is_finished()));
            for node in self.state.nodes.values_mut() {
                drop(node.holdings.remove(id));
            }
        }
        let ids: Vec<JobId> = self.state.jobs.keys().copied().collect();
        for id in ids {
            self.update_job(id, |_| {});
        }
    }

    /// Queues a request to Slurm. Does nothing unless Slurm schedules the cluster.
    pub(crate) fn queue_slurm_request(&mut self, request: SlurmRequest) {
        if let Some(slurm_mirror) = &mut self.state.slurm_mirror {
            slurm_mirror.requests.push_back((self.stamp.revision, request));
        }
    }

    pub(crate) fn on_slurm_update(&mut self, update: SlurmUpdate) {
        let Some(slurm_mirror) = &mut self.state.slurm_mirror else { return };
        slurm_mirror.requests.retain(|(asked, _)| *asked > update.done);
        slurm_mirror.failures.extend(update.failures);
        slurm_mirror
            .failures
            .drain(..slurm_mirror.failures.len().saturating_sub(MAX_RECENT_FAILURES));
        slurm_mirror.complete_at = slurm_mirror.complete_at.max(update.complete_at);
        slurm_mirror.problem = update.problem;
        for (name, drain_state) in update.drain_states {
            let is_about_it = |(_, request): &(_, SlurmRequest)| matches!(request, SlurmRequest::Node(node, _) if *node == name);
            if let Some(node) = self.state.nodes.get_mut(&name)
                && !slurm_mirror.requests.iter().any(is_about_it)
            {
                // If a Slurm admin has replaced the reason for a drain, the drain is now theirs,
                // and no alert may undo it.
                let has_reason =
                    |own: &String| drain_state.as_ref().is_some_and(|c| c.reason == *own);
                if !node.drained_by.values().any(has_reason) {
                    node.drained_by.clear();
                }
                // Who changed the state in Slurm, and when, is not known.
                node.drain_stamp.take_if(|_| node.drain_state != drain_state);
                node.drain_state = drain_state;
            }
        }
        for job in update.jobs {
            let number = job.id.number();
            if let Some(SlurmMirror { numbers, .. }) = &mut self.state.slurm_mirror {
                let (lowest, highest) = numbers.get_or_insert((number, number));
                *lowest = number.min(*lowest);
                *highest = number.max(*highest);
            }
            self.mirror_job(job);
        }
    }

    /// Merges Slurm's record of a job into the state. Attempts are told apart by their start times.
    pub(crate) fn mirror_job(&mut self, listed: JobRecord) {
        let id = listed.id;
        let known = self.state.jobs.get(&id);
        let is_same_attempt = known.is_some_and(|job| job.record.started_at == listed.started_at);
        match known.map(|job| (&job.record, job.run.is_some(), job.is_stopping())) {
            Some((known, ..))
                if known.state.is_finished() && listed.state.is_finished() && is_same_attempt => {}
            Some((known, true, false)) if is_same_attempt && !listed.state.is_finished() => {
                if known.state != listed.state {
                    self.mirror_suspension(id, listed.state == JobState::Suspended);
                }
                self.update_job(id, |Job { record, .. }| {
                    record.name = listed.name;
                    record.resources = listed.resources;
                });
            }
            Some((_, true, _)) => {
                if let Some(run) = self.active_attempt(id) {
                    run.stop = Some(StopReason::Listed(listed.clone().into()));
                }
                self.update_holdings(id, |_| {});
                self.try_end_mirrored_attempt(id);
            }
            _ => self.replace_mirrored_job(listed),
        }
    }

    fn mirror_suspension(&mut self, id: JobId, is_suspended: bool) {
        let at = self.stamp.at;
        self.update_job(id, |Job { record, run, .. }| {
            let since = record.suspended_at().unwrap_or(at);
            record.suspended_ms += (at.as_millisecond() - since.as_millisecond()).max(0);
            record.state = if is_suspended { JobState::Suspended } else { JobState::Running };
            for run in run.iter_mut().filter(|_| !is_suspended) {
                run.suspended_by.clear();
            }
        });
        self.add_timeline_event(id, if is_suspended { SUSPENDED } else { RESUMED }.into());
        self.update_holdings(id, |holding| holding.is_suspended = is_suspended);
    }

    /// Replaces a job that no node holds with the given record, and allocates its nodes if it has
    /// started.
    fn replace_mirrored_job(&mut self, listed: JobRecord) {
        let id = listed.id;
        let mut record = listed.clone();
        if let Some(Job { record: known, association, .. }) = self.state.jobs.remove(&id) {
            record.attempt = known.attempt;
            record.past_attempts = known.all_attempts();
            self.state.accounting.count_queued(association, -i32::from(!known.state.is_finished()));
        }
        let association = self.association_of(&record);
        self.state.accounting.count_queued(association, i32::from(!listed.state.is_finished()));
        let mut run = None;
        if record.started_at.is_some() {
            let mut nodes_left = 0;
            for (share, NodeShare { node, cpus, memory_bytes, .. }) in
                record.shares.iter().enumerate()
            {
                let Some(node) = self.state.nodes.get_mut(node) else { continue };
                let amount = Amount {
                    cpus: (*cpus).into(),
                    memory_bytes: signed_bytes(memory_bytes.unwrap_or(0)),
                    gpus: record.resources.gpus.into(),
                };
                // A reservation's resources are already counted in the node's calendar.
                let amount = if id.is_reservation() { Amount::default() } else { amount };
                let holding = Holding { share, amount, until_ms: NEVER, ..Holding::default() };
                nodes_left += usize::from(node.holdings.insert(id, holding).is_none());
            }
            self.state.accounting.count_queued(association, i32::from(listed.state.is_finished()));
            record.state = JobState::Running;
            record.attempt += 1;
            record.ended_at = None;
            record.exit_code = None;
            record.reason = None;
            for share in record.shares.iter_mut() {
                share.outcome = None;
            }
            run = Some(ActiveAttempt { nodes_left, ..ActiveAttempt::default() }.into());
        }
        let has_started = run.is_some();
        self.state.jobs.insert(id, Job { run, ..Job::new(record, association) });
        self.update_job(id, |_| {});
        if has_started {
            self.update_holdings(id, |_| {});
            self.mirror_job(listed);
        }
    }

    /// Records the usage that a node reported for its share, or that it will not report any.
    pub(crate) fn on_measured(&mut self, id: JobId, share: usize, outcome: Outcome) {
        if let Some(Job { record, run: Some(run), .. }) = self.state.jobs.get_mut(&id) {
            record.shares[share].outcome = Some(outcome.into());
            run.nodes_left -= 1;
            self.try_end_mirrored_attempt(id);
        }
    }

    /// Ends a mirrored attempt once Slurm has ended it and all its nodes have reported.
    fn try_end_mirrored_attempt(&mut self, id: JobId) {
        let Some(job) = self.state.jobs.get(&id) else { return };
        let Some(ActiveAttempt { nodes_left: 0, stop: Some(StopReason::Listed(listed)), .. }) =
            job.run.as_deref()
        else {
            return;
        };
        let listed = JobRecord::clone(listed);
        let at = self.stamp.at;
        if job.record.state == JobState::Suspended {
            self.mirror_suspension(id, false);
        }
        let mut is_last = false;
        self.update_job(id, |Job { record, run, .. }| {
            is_last = record.started_at == listed.started_at && listed.state.is_finished();
            let seen = record.shares.iter().filter_map(|share| share.outcome.as_ref());
            let last_seen =
                seen.filter(|end| end.started_at.is_some()).map(|end| end.ended_at).max();
            let ended_at = listed.ended_at.filter(|_| is_last).or(last_seen).unwrap_or(at);
            let was_signalled = listed.was_signalled() && is_last;
            // Slurm determines how the job ended, and the nodes determine what it used.
            for NodeShare { outcome, .. } in &mut record.shares {
                let unseen = Outcome::unmeasured(listed.state, "", ended_at);
                let end = outcome.take().filter(|reported| reported.started_at.is_some());
                let end =
                    end.map_or(Outcome { started_at: record.started_at, ..unseen }, |end| *end);
                let state = listed.state;
                let reason = None;
                let fault = None;
                *outcome = Some(Outcome { state, was_signalled, reason, fault, ..end }.into());
            }
            *run = None;
            record.ended_at = Some(ended_at);
        });
        if !is_last {
            return self.replace_mirrored_job(listed);
        }
        let shares = self.state.jobs[&id].record.shares.iter();
        let usage = shares.map(NodeShare::usage).fold(Usage::default(), Usage::plus);
        let JobRecord { state, exit_code, reason, ended_at, .. } = listed;
        let end = Outcome::unmeasured(state, "", ended_at.unwrap_or(at));
        self.finish(id, Outcome { exit_code, reason, usage, ..end });
    }
}
