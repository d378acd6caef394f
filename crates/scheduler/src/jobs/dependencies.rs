//! The two kinds of dependency that do not simply wait for a job's end: those on a job's start, and
//! those between the corresponding tasks of two arrays.

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::job::resources::{Dependency, DependencyCondition};
use anthill_protocol::job::{ArrayCounts, JobState};
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;

use crate::state::Scheduler;
use crate::state::event::ensure;
use crate::state::transition::Transition;

/// The most dependencies that an array's tasks may have on corresponding tasks, in all.
const MAX_TASK_DEPENDENCIES: usize = 200_000;

pub(crate) fn check_task_dependencies(after: &[Dependency], tasks: usize) -> Result<(), ApiError> {
    let by_task = after.iter().filter(|one| one.condition == DependencyCondition::Corresponding);
    ensure(by_task.count() * tasks <= MAX_TASK_DEPENDENCIES, || {
        "an array's tasks may depend on at most 200,000 corresponding tasks in all".into()
    })
}

/// What a dependency waits for at present, by which it is indexed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Awaited {
    Job(JobId),
    EndOfDelay(Timestamp),
}

impl Awaited {
    fn by(dependency: &Dependency) -> Self {
        dependency.due_at.map_or(Self::Job(dependency.job), Self::EndOfDelay)
    }
}

impl Scheduler {
    /// Lists the dependencies that a job or a task still waits for.
    pub fn dependencies_of(&self, id: JobId) -> impl Iterator<Item = &Dependency> {
        let array = id.index().map(|_| id.submission());
        let holders = [id].into_iter().chain(array).filter_map(|id| self.jobs.get(&id));
        holders.flat_map(|job| &job.awaits)
    }

    /// Returns when the delay of a dependency is next over.
    pub(crate) fn next_delay_end(&self) -> Option<Timestamp> {
        self.delays.first().map(|(at, _)| *at)
    }

    /// Whether the job, or every task of the array, has started or ended.
    fn has_started(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_none_or(|job| match job.record.array {
            Some(ArrayCounts { tasks, running, completed, failed, .. }) => {
                running + completed + failed >= tasks
            }
            None => job.record.state != JobState::Pending,
        })
    }

    /// Returns when a job that is still in the queue started or was cancelled. For an array, this
    /// is the latest such time of its tasks.
    fn start_of(&self, id: JobId) -> Option<Timestamp> {
        let members = self.job_or_tasks(id).into_iter().chain([id]);
        let records = members.filter_map(|id| Some(&self.jobs.get(&id)?.record));
        records.filter_map(|record| record.started_at.or(record.ended_at)).max()
    }

    /// Brings a dependency on a job's start up to date, and returns whether it must still be waited
    /// for. Only history knows when an archived job started, so its `due_at` is left as it came.
    fn still_awaits_start(&self, dependency: &mut Dependency, now: Timestamp) -> bool {
        if !self.has_started(dependency.job) {
            dependency.due_at = None;
            return true;
        }
        if dependency.delay_seconds.is_none() {
            return false;
        }
        match self.start_of(dependency.job) {
            None if dependency.due_at.is_some() => {}
            start => dependency.count_delay_from(start.unwrap_or(now)),
        }
        dependency.due_at > Some(now)
    }

    fn index_dependency(&mut self, id: JobId, awaited: Awaited) {
        match awaited {
            Awaited::Job(job) => self.dependents.insert((job, id)),
            Awaited::EndOfDelay(at) => self.delays.insert((at, id)),
        };
    }

    fn unindex_dependency(&mut self, id: JobId, awaited: Awaited) {
        match awaited {
            Awaited::Job(job) => self.dependents.remove(&(job, id)),
            Awaited::EndOfDelay(at) => self.delays.remove(&(at, id)),
        };
    }
}

impl Transition<'_> {
    /// Drops the dependencies that a job, an array or one task holds.
    pub(crate) fn forget_dependencies(&mut self, id: JobId) -> Vec<Dependency> {
        if self.state.jobs.get(&id).is_none_or(|job| job.awaits.is_empty()) {
            return Vec::new();
        }
        let job = self.state.jobs.get_mut(&id);
        let awaits = job.map(|job| std::mem::take(&mut job.awaits)).unwrap_or_default();
        for dependency in &awaits {
            self.state.unindex_dependency(id, Awaited::by(dependency));
        }
        awaits
    }

    pub(super) fn set_dependencies(&mut self, id: JobId, awaits: Vec<Dependency>) {
        for dependency in &awaits {
            self.state.index_dependency(id, Awaited::by(dependency));
        }
        if let Some(job) = self.state.jobs.get_mut(&id) {
            job.awaits = awaits;
        }
    }

    /// Keeps those of the job's dependencies for which `keep` returns true, and lets the job start
    /// if none is left.
    fn retain_dependencies(&mut self, id: JobId, mut keep: impl FnMut(&mut Dependency) -> bool) {
        let job = self.state.jobs.get_mut(&id);
        let mut awaits = job.map(|job| std::mem::take(&mut job.awaits)).unwrap_or_default();
        // Only the dependencies that change are indexed again, since a job may have thousands.
        let mut stale = BTreeSet::new();
        let mut changed = BTreeSet::new();
        awaits.retain_mut(|dependency| {
            let before = Awaited::by(dependency);
            let is_kept = keep(dependency);
            if !is_kept || Awaited::by(dependency) != before {
                stale.insert(before);
                changed.extend(is_kept.then(|| Awaited::by(dependency)));
            }
            is_kept
        });
        // Several of a job's dependencies may share one entry of the index.
        for awaited in awaits.iter().map(Awaited::by) {
            stale.remove(&awaited);
        }
        for awaited in stale {
            self.state.unindex_dependency(id, awaited);
        }
        for awaited in changed {
            self.state.index_dependency(id, awaited);
        }
        let is_free = awaits.is_empty();
        if let Some(job) = self.state.jobs.get_mut(&id) {
            job.awaits = awaits;
        }
        if is_free {
            self.apply_dependency_result(id, None);
        }
    }

    /// Updates the jobs that wait for the start of a job that has just started, or has ended
    /// without starting.
    pub(super) fn resolve_start_dependencies(&mut self, id: JobId) {
        let now = self.stamp.at;
        for started in [id].into_iter().chain(id.index().map(|_| id.submission())) {
            if self.state.dependents.is_empty() || !self.state.has_started(started) {
                continue;
            }
            let is_met = |one: &Dependency| {
                (one.job, one.condition, one.due_at)
                    == (started, DependencyCondition::Started, None)
            };
            let all = (started, JobId::new(0))..=(started, JobId::LAST);
            let dependents = self.state.dependents.range(all).map(|&(_, dependent)| dependent);
            let jobs = &self.state.jobs;
            let waiting = dependents
                .filter(|id| jobs.get(id).is_some_and(|job| job.awaits.iter().any(is_met)));
            for dependent in waiting.collect::<Vec<_>>() {
                self.retain_dependencies(dependent, |one| {
                    if !is_met(one) {
                        return true;
                    }
                    one.count_delay_from(now);
                    one.due_at > Some(now)
                });
            }
        }
    }

    pub(crate) fn end_due_delays(&mut self) {
        let now = self.stamp.at;
        while let Some(&(at, id)) = self.state.delays.first().filter(|(at, _)| *at <= now) {
            self.state.delays.remove(&(at, id));
            self.retain_dependencies(id, |one| one.due_at.is_none_or(|at| at > now));
        }
    }

    /// Makes a job or an array wait for `after`. Each task of an array holds its own dependencies
    /// on corresponding tasks. `unmatched` lists the corresponding tasks that never existed, and
    /// `failed` the jobs that are known to have ended without completing.
    pub(crate) fn await_jobs_and_tasks(
        &mut self,
        id: JobId,
        mut after: Vec<Dependency>,
        failed: &BTreeSet<JobId>,
        unmatched: &BTreeSet<JobId>,
    ) {
        let jobs = &self.state.jobs;
        let may_be_array = |id: JobId| {
            id.index().is_none() && jobs.get(&id).is_none_or(|job| job.record.array.is_some())
        };
        let is_by_task = |one: &mut Dependency| {
            one.condition == DependencyCondition::Corresponding
                && one.job != id
                && may_be_array(id)
                && may_be_array(one.job)
        };
        let by_task: Vec<Dependency> = after.extract_if(.., is_by_task).collect();
        let mut doomed = Vec::new();
        if !by_task.is_empty() {
            let failed: BTreeSet<JobId> =
                self.state.recent_failures.iter().chain(failed).copied().collect();
            for task in self.state.job_or_tasks(id) {
                let Some(index) = task.index().filter(|_| self.state.jobs[&task].is_waiting())
                else {
                    continue;
                };
                let own = by_task.iter().map(|one| match one.job.task(index) {
                    job if unmatched.contains(&job) => *one,
                    job => Dependency { job, ..*one },
                });
                let (awaits, unmet) = self.sort_dependencies(task, own.collect(), &failed);
                self.set_dependencies(task, awaits);
                doomed.extend(unmet.map(|unmet| (task, unmet)));
            }
        }
        self.await_dependencies(id, after, failed);
        // This comes last, because cancelling every task also ends the array.
        for (task, unmet) in doomed {
            self.apply_dependency_result(task, Some(unmet));
        }
    }

    /// Returns those of a job's dependencies that it must still wait for, and one that can never be
    /// met, if there is any. An archived job counts as completed unless it is in `failed`.
    pub(super) fn sort_dependencies(
        &self,
        id: JobId,
        mut after: Vec<Dependency>,
        failed: &BTreeSet<JobId>,
    ) -> (Vec<Dependency>, Option<Dependency>) {
        let mut unmet = None;
        after.retain_mut(|dependency| {
            // A job cannot wait for itself, or an array for its own tasks.
            let is_own = dependency.job.submission() == id.submission();
            if dependency.condition == DependencyCondition::Started {
                return !is_own && self.state.still_awaits_start(dependency, self.stamp.at);
            }
            *dependency = Dependency::new(dependency.condition, dependency.job);
            let has_completed = match self.state.jobs.get(&dependency.job) {
                Some(job) if !job.record.state.is_finished() => return !is_own,
                Some(job) => job.record.state == JobState::Completed,
                None => !failed.contains(&dependency.job),
            };
            unmet = unmet.or((!dependency.condition.is_met(has_completed)).then_some(*dependency));
            false
        });
        (after, unmet)
    }
}
