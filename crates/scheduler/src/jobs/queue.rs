//! A job's life outside its nodes: submission, user actions, dependencies and completion.

use std::collections::BTreeSet;
use std::sync::Arc;

use anthill_protocol::job::resources::Dependency;
use anthill_protocol::job::{ArrayCounts, JobRecord, JobSpec, JobState, Outcome, Program, Usage};
use anthill_protocol::rpc::request::JobAction;
use anthill_protocol::{JobId, RandomId, User};
use jiff::{SignedDuration, Timestamp};

use crate::state::event::{Effect, EventResult, Submission};
use crate::state::external::SlurmRequest;
use crate::state::reservation::released_by;
use crate::state::transition::Transition;
use crate::state::{ActiveAttempt, Job, RequestKey, StopReason};

/// How long a request id is remembered, so that a retry is not applied twice.
const REQUEST_ID_RETENTION: SignedDuration = SignedDuration::from_hours(24);
/// This many of the latest request ids are always remembered, even if the leader's clock jumps.
const MIN_RETAINED_REQUESTS: usize = 10_000;
/// The most failed jobs that are remembered after they have been archived. A submission may depend
/// on a job that fails and is archived before the submission is committed. The limit is more jobs
/// than can be archived in that time.
const MAX_RECENT_FAILURES: usize = 50_000;
const MAX_SHOWN_COMMAND_CHARS: usize = 1000;

impl Transition<'_> {
    pub(crate) fn remember_request(&mut self, key: RequestKey, job: Option<JobId>) {
        let Self { state, stamp, .. } = self;
        let is_old =
            |(at, _): &mut (Timestamp, _)| stamp.at.duration_since(*at) > REQUEST_ID_RETENTION;
        while state.requests_by_age.len() > MIN_RETAINED_REQUESTS
            && let Some((_, key)) = state.requests_by_age.pop_front_if(is_old)
        {
            state.requests.remove(&key);
        }
        state.requests.insert(key, job);
        state.requests_by_age.push_back((stamp.at, key));
    }

    pub(crate) fn on_allocate_ids(&mut self, request: RandomId, count: u32) -> Option<JobId> {
        // Requests are deduplicated by uid and request id. No real user has this uid, so the key
        // cannot collide with a user's request.
        let key = (u32::MAX, request);
        if !self.state.requests.contains_key(&key) {
            let first = self.state.allocate_ids(count.into());
            self.remember_request(key, Some(JobId::new(first)));
        }
        self.state.requests[&key]
    }

    pub(crate) fn on_submit(&mut self, submission: Submission) -> EventResult {
        if let Some(&job) = self.state.requests.get(&(submission.user.uid, submission.request)) {
            return Ok(job);
        }
        let resources = Arc::new(self.state.admit(&submission)?);
        let Submission { request, user, spec, failed, unmatched, footprint, origin, .. } =
            submission;
        if origin.is_some() {
            self.state.note_uid(&user);
        }
        self.state.last_job += 1;
        let id = JobId::new(self.state.last_job);
        self.remember_request((user.uid, request), Some(id));

        let JobSpec { name, program, after, array, is_held, .. } = spec;
        let association = self.state.accounting.association(&user, &resources.account);
        let near = resources.near;
        let record = JobRecord {
            revision: self.stamp.revision,
            name,
            command: display_command(&program).into(),
            dir: program.dir.to_string_lossy().into(),
            reason: is_held.then(|| format!("held by {}", user.name)),
            ..JobRecord::new(id, user, resources, self.stamp.at)
        };
        let mut job =
            Job { is_held, origin: origin.unwrap_or_default(), ..Job::new(record, association) };
        if let Some(array) = array {
            // A task's record is published to history only once something happens to the task.
            for task in array.indexes.iter().map(|&index| id.task(index)) {
                let mut record = JobRecord { id: task, ..job.record.clone() };
                record.set_log_paths(&program);
                self.state.jobs.insert(task, Job { record, ..job.clone() });
            }
            let tasks = array.indexes.len() as u32;
            let throttle = array.throttle;
            job.record.array = Some(ArrayCounts { tasks, throttle, ..ArrayCounts::default() });
            job.record.reason = None;
        } else {
            job.record.set_log_paths(&program);
        }
        let count = job.record.array.map_or(1, |array| array.tasks);
        self.state.accounting.count_queued(association, count as i32);
        self.state.accounting.count_queued_in_qos(&job.record, count as i32);
        self.state.jobs.insert(id, Job { program: Some(program), ..job });
        self.effects.push(Effect::Publish(id));
        if let Some(near) = near {
            self.state.track_footprint(id, near, footprint);
        }
        self.await_jobs_and_tasks(id, after, &failed, &unmatched);
        Ok(Some(id))
    }

    pub(super) fn await_dependencies(
        &mut self,
        id: JobId,
        after: Vec<Dependency>,
        failed: &BTreeSet<JobId>,
    ) {
        let mut failed = failed.clone();
        if after.iter().any(|one| !self.state.jobs.contains_key(&one.job)) {
            failed.extend(&self.state.recent_failures);
        }
        let (awaits, unmet) = self.sort_dependencies(id, after, &failed);
        self.set_dependencies(id, awaits);
        self.apply_dependency_result(id, unmet);
    }

    /// Updates the dependents of jobs that have ended. This is a loop rather than a recursion
    /// because a chain of dependencies may be as long as the queue.
    pub(crate) fn resolve_dependencies(&mut self) {
        while let Some((ended, has_completed)) = self.ended.pop() {
            let all = (ended, JobId::new(0))..=(ended, JobId::LAST);
            for (_, id) in self.state.dependents.extract_if(all, |_| true).collect::<Vec<_>>() {
                let Some(job) = self.state.jobs.get_mut(&id) else { continue };
                let settled: Vec<_> = job
                    .awaits
                    .extract_if(.., |one| one.job == ended && one.due_at.is_none())
                    .collect();
                self.apply_dependency_result(
                    id,
                    settled.into_iter().find(|one| !one.condition.is_met(has_completed)),
                );
            }
        }
    }

    /// Cancels the job, or an array's tasks, if a dependency is unmet; otherwise tries to enqueue
    /// them.
    pub(super) fn apply_dependency_result(&mut self, id: JobId, unmet: Option<Dependency>) {
        // Return early while other dependencies remain, or each dependency of an array would cost a
        // visit to all of its tasks.
        if unmet.is_none() && self.state.jobs.get(&id).is_some_and(|job| !job.awaits.is_empty()) {
            return;
        }
        for member in self.state.job_or_tasks(id) {
            match unmet {
                Some(unmet) if self.state.jobs[&member].is_waiting() => {
                    let reason =
                        format!("its dependency can never be met: it was waiting for {unmet}");
                    self.finish(
                        member,
                        Outcome::unmeasured(JobState::Cancelled, reason, self.stamp.at),
                    );
                }
                _ => self.enqueue(member),
            }
        }
    }

    /// Makes a waiting job eligible to start, unless it is held or has unmet dependencies.
    pub(crate) fn enqueue(&mut self, id: JobId) {
        let awaits = self.state.dependencies_of(id).next().is_some();
        if let Some(job) = self.state.jobs.get_mut(&id)
            && job.is_waiting()
            && !(job.is_held || awaits)
        {
            job.queued_at_ms.get_or_insert(self.stamp.at.as_millisecond());
        }
    }

    pub(crate) fn on_action(
        &mut self,
        request: RandomId,
        jobs: &[JobId],
        action: JobAction,
        by: &User,
    ) {
        if action == JobAction::Top && self.state.slurm_mirror.is_none() {
            return self.move_to_top(jobs);
        }
        // Only these actions need deduplication; the others are idempotent.
        if matches!(action, JobAction::Requeue | JobAction::Signal(_))
            || self.state.slurm_mirror.is_some()
        {
            if self.state.requests.contains_key(&(by.uid, request)) {
                return;
            }
            self.remember_request((by.uid, request), None);
        }
        let members: BTreeSet<JobId> =
            jobs.iter().flat_map(|&id| self.state.job_or_tasks(id)).collect();
        for id in members {
            if let Some(Job { record: JobRecord { slurm_id: Some(name), .. }, run, .. }) =
                self.state.jobs.get_mut(&id)
            {
                let is_kept = |run: &mut Box<ActiveAttempt>| {
                    !std::mem::take(&mut run.suspended_by).is_empty()
                };
                let slurm_request =
                    match action == JobAction::Release && run.as_mut().is_some_and(is_kept) {
                        true => SlurmRequest::Resume(name.clone()),
                        false => SlurmRequest::Act(name.clone(), action),
                    };
                self.queue_slurm_request(slurm_request);
                continue;
            }
            if id.is_reservation() {
                if action == JobAction::Cancel {
                    self.end_reservation(id, Some(released_by(by)));
                }
                continue;
            }
            let is_waiting = self.state.jobs[&id].is_waiting();
            match action {
                JobAction::Cancel if is_waiting => {
                    let reason = format!("cancelled by {}", by.name);
                    self.finish(
                        id,
                        Outcome::unmeasured(JobState::Cancelled, reason, self.stamp.at),
                    );
                }
                JobAction::Cancel => self.stop(id, StopReason::Cancel { by: by.name.clone() }),
                JobAction::Hold => {
                    let is_admin_hold = *by != self.state.jobs[&id].record.user;
                    self.hold(id, &format!("held by {}", by.name), is_admin_hold);
                }
                JobAction::Release if is_waiting && self.state.jobs[&id].is_held => {
                    self.update_job(id, |job| {
                        job.is_held = false;
                        job.in_doubt = false;
                        job.failed_launches = 0;
                        job.record.reason = None;
                        job.is_held_by_admin = false;
                    });
                    self.enqueue(id);
                }
                JobAction::Release => {
                    if let Some(run) = self.active_attempt(id) {
                        run.suspended_by.clear();
                    }
                }
                JobAction::Requeue if self.may_rerun(id) => self.stop(id, StopReason::Requeue),
                JobAction::Requeue | JobAction::Top => {}
                JobAction::Suspend => self.suspend_for_admin(id, by),
                JobAction::Resume => self.resume_for_admin(id),
                JobAction::Signal(signal) => self.signal(id, signal),
            }
        }
    }

    /// Marks waiting jobs to go before their users' others, with the first of `jobs` in front.
    fn move_to_top(&mut self, jobs: &[JobId]) {
        for &id in jobs.iter().rev() {
            let top = self.state.last_top.saturating_add(1);
            self.state.last_top = top;
            for member in self.state.job_or_tasks(id) {
                if let Some(job) = self.state.jobs.get_mut(&member).filter(|job| job.is_waiting()) {
                    job.top = top;
                }
            }
        }
    }

    pub(crate) fn may_rerun(&self, id: JobId) -> bool {
        self.state.jobs[&id].record.resources.requeue != Some(false)
    }

    pub(crate) fn hold(&mut self, id: JobId, reason: &str, is_admin_hold: bool) {
        let changes_hold = |job: &Job| !job.is_held || is_admin_hold && !job.is_held_by_admin;
        if self.state.jobs.get(&id).is_some_and(|job| job.is_waiting() && changes_hold(job)) {
            self.update_job(id, |job| {
                job.is_held_by_admin = is_admin_hold;
                job.is_held = true;
                job.queued_at_ms = None;
                job.record.reason = Some(reason.into());
            });
        }
    }

    /// Marks a job as finished. No node may still hold it.
    pub(crate) fn finish(&mut self, id: JobId, outcome: Outcome) {
        let Outcome { state, exit_code, reason, started_at, ended_at, usage, .. } = outcome;
        let Some(job) = self.state.jobs.get(&id) else { return };
        if job.record.array.is_none() {
            self.state.accounting.count_queued(job.association, -1);
            self.state.accounting.count_queued_in_qos(&job.record, -1);
        }
        let was_waiting = job.is_waiting();
        self.forget_dependencies(id);
        self.update_job(id, |job| {
            job.program = None;
            job.queued_at_ms = None;
            let record = &mut job.record;
            record.state = state;
            record.exit_code = exit_code;
            record.reason = reason;
            record.started_at = started_at.or(record.started_at);
            record.ended_at = Some(ended_at);
            record.usage = usage;
            job.in_doubt = false;
        });
        self.state.learn_from(id);
        self.state.learn_run_time(id);
        self.state.propagate_footprint(id);
        self.ended.push((id, state == JobState::Completed));
        self.end_task(id);
        if id.index().is_some() {
            self.count_in_array(id.submission(), state, usage);
        }
        if was_waiting {
            self.resolve_start_dependencies(id);
        }
    }

    /// Counts a finished task in its array. The array completes only if all its tasks do.
    fn count_in_array(&mut self, id: JobId, state: JobState, usage: Usage) {
        let mut end = None;
        let at = self.stamp.at;
        self.update_job(id, |Job { record, .. }| {
            let Some(counts) = &mut record.array else { return };
            *if state == JobState::Completed {
                &mut counts.completed
            } else {
                &mut counts.failed
            } += 1;
            record.usage = record.usage.plus(usage);
            if counts.completed + counts.failed == counts.tasks {
                let reason =
                    format!("{} of its {} tasks did not complete", counts.failed, counts.tasks);
                let (state, reason) = match (counts.failed, state) {
                    (0, _) => (JobState::Completed, None),
                    (_, JobState::Cancelled) => (state, Some(reason)),
                    _ => (JobState::Failed, Some(reason)),
                };
                end = Some(Outcome {
                    reason,
                    usage: record.usage,
                    ..Outcome::unmeasured(state, "", at)
                });
            }
        });
        if let Some(end) = end {
            self.finish(id, end);
        }
    }

    pub(crate) fn on_archived(&mut self, id: JobId) {
        let Some(state) = self.state.jobs.get(&id).map(|job| job.record.state) else { return };
        if state.is_finished() {
            self.state.jobs.remove(&id);
            let failures = &mut self.state.recent_failures;
            failures.extend((state != JobState::Completed).then_some(id));
            failures.drain(..failures.len().saturating_sub(MAX_RECENT_FAILURES));
        }
    }
}

/// Formats the command as a user would type it, truncated so that records stay small.
fn display_command(program: &Program) -> String {
    let words = program.arguments.iter().map(|word| {
        let word = word.to_string_lossy();
        let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,+@%".contains(c);
        if !word.is_empty() && word.chars().all(is_plain) {
            word.into_owned()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    });
    let command = words.collect::<Vec<_>>().join(" ");
    match command.char_indices().nth(MAX_SHOWN_COMMAND_CHARS) {
        Some((end, _)) => format!("{}…", &command[..end]),
        None => command,
    }
}
