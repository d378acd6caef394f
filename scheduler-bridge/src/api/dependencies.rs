//! Checks what a job depends on, and looks up in history what has already left the queue.

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::job::JobState;
use anthill_protocol::job::resources::{Dependency, DependencyCondition};
use anthill_protocol::rpc::request::ApiError;

use super::Api;
use crate::auth::caller::Caller;

/// How many jobs are looked up at once, which bounds the memory that their records take.
const LOOKUP_BATCH_JOBS: usize = 500;

/// What the queue cannot know about the jobs that a new or changed job depends on.
#[derive(Default)]
pub(super) struct DependencyFacts {
    /// The jobs and tasks that have ended without completing.
    pub(super) failed: BTreeSet<JobId>,
    /// The corresponding tasks that never existed.
    pub(super) unmatched: BTreeSet<JobId>,
}

impl Api {
    /// Checks that each dependency of a job can still be met, and fills in when its delay is over.
    /// `indexes` are those of the job's tasks, and are empty unless it is an array.
    pub(super) async fn check_dependencies(
        &self,
        caller: &Caller,
        after: &mut [Dependency],
        indexes: &BTreeSet<u32>,
    ) -> Result<DependencyFacts, ApiError> {
        let mut facts = DependencyFacts::default();
        for batch in after.chunks_mut(LOOKUP_BATCH_JOBS) {
            self.check_dependency_batch(caller, batch, indexes, &mut facts).await?;
        }
        Ok(facts)
    }

    async fn check_dependency_batch(
        &self,
        caller: &Caller,
        after: &mut [Dependency],
        indexes: &BTreeSet<u32>,
        facts: &mut DependencyFacts,
    ) -> Result<(), ApiError> {
        let ids = after.iter().map(|dependency| dependency.job).collect();
        let records = self.views.records(caller, ids).await?;
        for (dependency, record) in after.iter_mut().zip(records) {
            let id = record.id;
            let state = record.state;
            if id.is_reservation() {
                return Err(ApiError::Invalid(format!("to run in {id}, use --reservation")));
            }
            if state.is_finished() && state != JobState::Completed {
                facts.failed.insert(id);
            }
            dependency.due_at = None;
            match dependency.condition {
                DependencyCondition::Ok
                | DependencyCondition::Failed
                | DependencyCondition::Any => {}
                DependencyCondition::Started => {
                    self.auth.require_upgraded_collectors("waiting for a job's start")?;
                    if let Some(start) = record.started_at.or(record.ended_at) {
                        dependency.count_delay_from(start);
                    }
                }
                DependencyCondition::Corresponding if record.array.is_none() => {
                    dependency.condition = DependencyCondition::Ok;
                }
                DependencyCondition::Corresponding => {
                    self.auth.require_upgraded_collectors("waiting for corresponding tasks")?;
                    if !indexes.is_empty() {
                        self.find_archived_tasks(caller, id, indexes, facts).await?;
                        continue;
                    }
                }
            }
            if state.is_finished() && !dependency.condition.is_met(state == JobState::Completed) {
                return Err(ApiError::Invalid(format!(
                    "the job depends on {dependency}, but that job has already ended as {state}"
                )));
            }
        }
        Ok(())
    }

    /// Finds out, for each index whose task of `array` is not in the queue, whether that task failed
    /// or never existed.
    async fn find_archived_tasks(
        &self,
        caller: &Caller,
        array: JobId,
        indexes: &BTreeSet<u32>,
        facts: &mut DependencyFacts,
    ) -> Result<(), ApiError> {
        let mut absent: BTreeSet<JobId> = {
            let scheduler = self.consensus.scheduler();
            let tasks = indexes.iter().map(|&index| array.task(index));
            tasks.filter(|task| !scheduler.jobs().contains_key(task)).collect()
        };
        let mut filter = JobFilter { all: true, array: Some(array), ..JobFilter::default() };
        while !absent.is_empty() {
            let page = self.jobs(caller, filter.clone()).await?;
            filter.before = page.get(filter.page_size() - 1).map(|task| task.id);
            for task in page {
                if absent.remove(&task.id) && task.state != JobState::Completed {
                    facts.failed.insert(task.id);
                }
            }
            if filter.before.is_none() {
                break;
            }
        }
        facts.unmatched.append(&mut absent);
        Ok(())
    }
}
