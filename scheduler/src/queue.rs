//! A job's life off the nodes: its submission, what people do to it, its dependencies and its end.

use std::collections::BTreeSet;
use std::sync::Arc;

use anthill_protocol::job::{ArrayCounts, JobRecord, JobSpec, JobState, Outcome, Program, Usage};
use anthill_protocol::request::Action;
use anthill_protocol::resources::Dependency;
use anthill_protocol::{JobId, RandomId, User};
use jiff::{SignedDuration, Timestamp};

use crate::change::Change;
use crate::reservation::released_by;
use crate::state::{RequestKey, Run, Stop};
use crate::{Effect, Errand, Job, Reply, Submission};

/// How long a repeated request is still known.
const REQUEST_MEMORY: SignedDuration = SignedDuration::from_hours(24);
/// And so many of the latest always are, even after the leader's clock has jumped.
const LATEST_REQUESTS: usize = 10_000;
/// More than can be archived while one submission is on its way.
const RECENT_FAILURES: usize = 50_000;
const MAX_SHOWN_COMMAND_CHARS: usize = 1000;

impl Change<'_> {
    pub(crate) fn remember(&mut self, key: RequestKey, job: Option<JobId>) {
        let Self { state, stamp, .. } = self;
        let is_old = |(at, _): &mut (Timestamp, _)| stamp.at.duration_since(*at) > REQUEST_MEMORY;
        while state.requests_by_age.len() > LATEST_REQUESTS
            && let Some((_, key)) = state.requests_by_age.pop_front_if(is_old)
        {
            state.requests.remove(&key);
        }
        state.requests.insert(key, job);
        state.requests_by_age.push_back((stamp.at, key));
    }

    pub(crate) fn on_number(&mut self, request: RandomId, count: u32) -> Option<JobId> {
        // No user has this uid, so nobody's own request can be taken for it.
        let key = (u32::MAX, request);
        if !self.state.requests.contains_key(&key) {
            let first = self.state.take_numbers(count.into());
            self.remember(key, Some(JobId::new(first)));
        }
        self.state.requests[&key]
    }

    pub(crate) fn on_submit(&mut self, submission: Submission) -> Reply {
        if let Some(&job) = self.state.requests.get(&(submission.user.uid, submission.request)) {
            return Ok(job);
        }
        let resources = Arc::new(self.state.admit(&submission)?);
        let Submission { request, user, spec, failed, footprint, origin, .. } = submission;
        if origin.is_some() {
            self.state.note_uid(&user);
        }
        self.state.last_job += 1;
        let id = JobId::new(self.state.last_job);
        self.remember((user.uid, request), Some(id));

        let JobSpec { name, program, after, array, is_held, .. } = spec;
        let (payer, near) = (self.state.ledger.payer(&user, &resources.account), resources.near);
        let record = JobRecord {
            revision: self.stamp.revision,
            name,
            command: shown_command(&program).into(),
            folder: program.folder.to_string_lossy().into(),
            reason: is_held.then(|| format!("held by {}", user.name)),
            ..JobRecord::new(id, user, resources, self.stamp.at)
        };
        let mut job =
            Job { is_held, origin: origin.unwrap_or_default(), ..Job::new(record, payer) };
        if let Some(array) = array {
            // History hears of a task when something happens to it.
            for task in array.indexes.iter().map(|&index| id.task(index)) {
                let mut record = JobRecord { id: task, ..job.record.clone() };
                record.name_files(&program);
                self.state.jobs.insert(task, Job { record, ..job.clone() });
            }
            let (tasks, throttle) = (array.indexes.len() as u32, array.throttle);
            job.record.array = Some(ArrayCounts { tasks, throttle, ..ArrayCounts::default() });
            job.record.reason = None;
        } else {
            job.record.name_files(&program);
        }
        let count = job.record.array.map_or(1, |array| array.tasks);
        self.state.ledger.count_queued(payer, count as i32);
        self.state.jobs.insert(id, Job { program: Some(program), ..job });
        self.effects.push(Effect::Publish(id));
        if let Some(near) = near {
            self.state.follow_footprint(id, near, footprint);
        }
        self.await_dependencies(id, after, &failed);
        Ok(Some(id))
    }

    fn await_dependencies(
        &mut self,
        id: JobId,
        mut after: Vec<Dependency>,
        failed: &BTreeSet<JobId>,
    ) {
        let (mut unmet, jobs) = (None, &self.state.jobs);
        let is_archived = |one: &Dependency| !jobs.contains_key(&one.job);
        let recent: BTreeSet<&JobId> = match after.iter().any(is_archived) {
            true => self.state.recent_failures.iter().collect(),
            false => BTreeSet::new(),
        };
        after.retain(|dependency| {
            let has_completed = match jobs.get(&dependency.job).map(|job| job.record.state) {
                Some(state) if !state.is_finished() => return dependency.job.submission() != id,
                Some(state) => state == JobState::Completed,
                None => !failed.contains(&dependency.job) && !recent.contains(&dependency.job),
            };
            unmet = unmet.or((!dependency.condition.is_met(has_completed)).then_some(*dependency));
            false
        });
        self.state.dependents.extend(after.iter().map(|dependency| (dependency.job, id)));
        if let Some(job) = self.state.jobs.get_mut(&id) {
            job.awaits = after;
        }
        self.pass_verdict(id, unmet);
    }

    /// A loop and not a recursion, since a chain of dependencies may be as long as the queue.
    pub(crate) fn settle_dependencies(&mut self) {
        while let Some((ended, has_completed)) = self.ended.pop() {
            let all = (ended, JobId::new(0))..=(ended, JobId::LAST);
            for (_, id) in self.state.dependents.extract_if(all, |_| true).collect::<Vec<_>>() {
                let Some(job) = self.state.jobs.get_mut(&id) else { continue };
                let settled: Vec<_> = job.awaits.extract_if(.., |one| one.job == ended).collect();
                self.pass_verdict(
                    id,
                    settled.into_iter().find(|one| !one.condition.is_met(has_completed)),
                );
            }
        }
    }

    fn pass_verdict(&mut self, id: JobId, unmet: Option<Dependency>) {
        for member in self.state.members(id) {
            match unmet {
                Some(unmet) if self.state.jobs[&member].is_waiting() => {
                    let reason = format!("it waited for {unmet}, which it did not");
                    self.finish(
                        member,
                        Outcome::unmeasured(JobState::Cancelled, reason, self.stamp.at),
                    );
                }
                _ => self.enqueue(member),
            }
        }
    }

    /// Lets a waiting job take its turn, unless it is held or awaits others.
    pub(crate) fn enqueue(&mut self, id: JobId) {
        let awaits =
            self.state.jobs.get(&id.submission()).is_some_and(|job| !job.awaits.is_empty());
        if let Some(job) = self.state.jobs.get_mut(&id)
            && job.is_waiting()
            && !(job.is_held || awaits)
        {
            job.queued_at_ms.get_or_insert(self.stamp.at.as_millisecond());
        }
    }

    pub(crate) fn on_act(&mut self, request: RandomId, jobs: &[JobId], action: Action, by: &User) {
        // Done twice, the others change nothing.
        if matches!(action, Action::Requeue | Action::Signal(_)) || self.state.following.is_some() {
            if self.state.requests.contains_key(&(by.uid, request)) {
                return;
            }
            self.remember((by.uid, request), None);
        }
        let members: BTreeSet<JobId> = jobs.iter().flat_map(|&id| self.state.members(id)).collect();
        for id in members {
            if let Some(Job { record: JobRecord { slurm_id: Some(name), .. }, run, .. }) =
                self.state.jobs.get_mut(&id)
            {
                let is_kept =
                    |run: &mut Box<Run>| !std::mem::take(&mut run.suspended_by).is_empty();
                let errand = match action == Action::Release && run.as_mut().is_some_and(is_kept) {
                    true => Errand::Resume(name.clone()),
                    false => Errand::Act(name.clone(), action),
                };
                self.ask_slurm(errand);
                continue;
            }
            if id.is_reservation() {
                (action == Action::Cancel).then(|| self.close(id, Some(released_by(by))));
                continue;
            }
            let is_waiting = self.state.jobs[&id].is_waiting();
            match action {
                Action::Cancel if is_waiting => {
                    let reason = format!("cancelled by {}", by.name);
                    self.finish(
                        id,
                        Outcome::unmeasured(JobState::Cancelled, reason, self.stamp.at),
                    );
                }
                Action::Cancel => self.stop(id, Stop::Cancel { by: by.name.clone() }),
                Action::Hold => {
                    let is_firm = *by != self.state.jobs[&id].record.user;
                    self.hold(id, &format!("held by {}", by.name), is_firm);
                }
                Action::Release if is_waiting && self.state.jobs[&id].is_held => {
                    self.revise(id, |job| {
                        (job.is_held, job.in_doubt, job.failed_launches) = (false, false, 0);
                        (job.record.reason, job.is_held_firmly) = (None, false);
                    });
                    self.enqueue(id);
                }
                Action::Release => {
                    self.run(id).into_iter().for_each(|run| run.suspended_by.clear())
                }
                Action::Requeue if self.may_rerun(id) => self.stop(id, Stop::Requeue),
                Action::Requeue => {}
                Action::Signal(signal) => self.signal(id, signal),
            }
        }
    }

    pub(crate) fn may_rerun(&self, id: JobId) -> bool {
        self.state.jobs[&id].record.resources.requeue != Some(false)
    }

    pub(crate) fn hold(&mut self, id: JobId, reason: &str, is_firm: bool) {
        let is_news = |job: &Job| !job.is_held || is_firm && !job.is_held_firmly;
        if self.state.jobs.get(&id).is_some_and(|job| job.is_waiting() && is_news(job)) {
            self.revise(id, |job| {
                job.is_held_firmly = is_firm;
                (job.is_held, job.queued_at_ms, job.record.reason) =
                    (true, None, Some(reason.into()))
            });
        }
    }

    /// For a job that no node holds.
    pub(crate) fn finish(&mut self, id: JobId, outcome: Outcome) {
        let Outcome { state, exit_code, reason, started_at, ended_at, usage, .. } = outcome;
        let Some(job) = self.state.jobs.get(&id) else { return };
        if job.record.array.is_none() {
            self.state.ledger.count_queued(job.payer, -1);
        }
        for dependency in &job.awaits {
            self.state.dependents.remove(&(dependency.job, id));
        }
        self.revise(id, |job| {
            (job.program, job.awaits, job.queued_at_ms) = (None, Vec::new(), None);
            let record = &mut job.record;
            (record.state, record.exit_code, record.reason) = (state, exit_code, reason);
            (record.started_at, record.ended_at) =
                (started_at.or(record.started_at), Some(ended_at));
            (record.usage, job.in_doubt) = (usage, false);
        });
        self.state.learn_from(id);
        self.state.leave_footprint(id);
        self.ended.push((id, state == JobState::Completed));
        self.end_task(id);
        if id.index().is_some() {
            self.count_in_array(id.submission(), state, usage);
        }
    }

    /// An array completes if all its tasks do.
    fn count_in_array(&mut self, id: JobId, state: JobState, usage: Usage) {
        let (mut end, at) = (None, self.stamp.at);
        self.revise(id, |Job { record, .. }| {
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
        end.into_iter().for_each(|end| self.finish(id, end));
    }

    pub(crate) fn on_archived(&mut self, id: JobId) {
        let Some(state) = self.state.jobs.get(&id).map(|job| job.record.state) else { return };
        if state.is_finished() {
            self.state.jobs.remove(&id);
            let failures = &mut self.state.recent_failures;
            failures.extend((state != JobState::Completed).then_some(id));
            failures.drain(..failures.len().saturating_sub(RECENT_FAILURES));
        }
    }
}

/// The command as one would type it, cut short so that records stay small.
fn shown_command(program: &Program) -> String {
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
