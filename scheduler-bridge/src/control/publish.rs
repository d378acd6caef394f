//! Writes job records and admin actions to history, and removes finished jobs from the replicated
//! state once their records are safe there.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{HistoryError, Records};
use anthill_consensus::raft::Consensus;
use anthill_protocol::RandomId;
use anthill_protocol::job::{JobRecord, JobSpec};
use anthill_protocol::rpc::request::ApiError;
use anthill_scheduler::{Event, Scheduler};
use tokio::time::{sleep, timeout};

use crate::auth::caller::Caller;

/// The interval between batches, which saves fsyncs. The delay is harmless, because readers check
/// the replicated state first.
const BATCH_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The most records written at once. History copies its input several times, so a large array must
/// be split.
const PUBLISH_BATCH: usize = 1000;
const ARCHIVE_BATCH: usize = 2000;
/// The limit on a new array's tasks plus the finished jobs that are still in the queue. The limit
/// is the size of the largest array, with some room for the jobs that a busy cluster has not
/// archived yet.
const MAX_TASKS_AND_FINISHED_JOBS: usize = 101_000;
/// How long a new array waits for finished jobs to be archived. This is half of its submitter's
/// timeout.
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(30);

fn finished_jobs(scheduler: &Scheduler) -> usize {
    scheduler.jobs().values().filter(|job| job.record.state.is_finished()).count()
}

fn has_room_for_array(tasks: usize, finished_jobs: usize) -> bool {
    tasks + finished_jobs <= MAX_TASKS_AND_FINISHED_JOBS
}

/// Moves records from the replicated state to history.
pub(crate) struct Publisher {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) history: Arc<Records>,
}

impl Publisher {
    /// Keeps writing this collector's unpublished records to its own history. A collector that
    /// skips entries by installing a snapshot gets those records through repair.
    pub(crate) async fn publish_records(&self) -> Infallible {
        let mut changes = self.consensus.changes();
        loop {
            if let Err(error) = self.publish().await {
                tracing::warn!(%error, "cannot publish job records");
                changes.mark_changed();
                sleep(RETRY_INTERVAL).await;
            }
            sleep(BATCH_INTERVAL).await;
            let _ = changes.changed().await;
        }
    }

    pub(crate) async fn publish(&self) -> Result<(), HistoryError> {
        let mut actions = self.consensus.unpublished_actions();
        let mut last = None;
        loop {
            let batch = self.consensus.unpublished_batch(last, PUBLISH_BATCH);
            let records = batch.iter().map(|job| job.record.clone()).collect();
            self.history.record(records, actions.clone()).await?;
            self.consensus.mark_published(&batch, &std::mem::take(&mut actions));
            if batch.len() < PUBLISH_BATCH {
                return Ok(());
            }
            last = batch.last().map(|job| job.record.id);
        }
    }

    /// Delays a new array while many finished jobs are still in the queue.
    ///
    /// Two commands can submit and cancel 100,000 jobs, and history takes seconds to store them.
    /// The limit on unfinished jobs does not count cancelled jobs, so without this delay they would
    /// pile up without bound.
    pub(crate) async fn wait_for_archiving(
        &self,
        caller: &Caller,
        request: RandomId,
        spec: &JobSpec,
    ) -> Result<(), ApiError> {
        let Some(array) = &spec.array else { return Ok(()) };
        let may_proceed = || {
            let scheduler = self.consensus.scheduler();
            let tasks = array.indexes.len();
            // Check the queue's total length first, which usually avoids counting the finished
            // jobs.
            has_room_for_array(tasks, scheduler.jobs().len())
                || scheduler.is_duplicate_request(request, &caller.user)
                || has_room_for_array(tasks, finished_jobs(&scheduler))
        };
        let wait = async {
            while !may_proceed() {
                sleep(BATCH_INTERVAL).await;
            }
        };
        timeout(ARCHIVE_TIMEOUT, wait).await.map_err(|_| {
            let count = finished_jobs(&self.consensus.scheduler());
            ApiError::NotNow(format!(
                "the queue has no room for this array until {count} finished jobs have been \
                 written to history; try again shortly"
            ))
        })
    }

    pub(crate) async fn archive_jobs(&self) -> Infallible {
        let mut changes = self.consensus.changes();
        let mut has_backlog = false;
        loop {
            if !std::mem::take(&mut has_backlog) {
                let _ = timeout(RETRY_INTERVAL, changes.changed()).await;
                sleep(BATCH_INTERVAL).await;
            }
            if self.consensus.leading_since().is_none() {
                continue;
            }
            let finished: Vec<JobRecord> = {
                let scheduler = self.consensus.scheduler();
                let records = scheduler.jobs().values().map(|job| &job.record);
                records.filter(|job| job.state.is_finished()).take(ARCHIVE_BATCH).cloned().collect()
            };
            let is_full_batch = finished.len() == ARCHIVE_BATCH;
            let jobs = finished.iter().map(|job| job.id).collect();
            if !finished.is_empty() && self.history.make_safe(finished).await {
                // If this fails, the next leader archives the jobs.
                let archived = self.consensus.commit(Event::Archived(jobs)).await;
                tracing::debug!(is_committed = archived.is_ok(), "archiving finished jobs");
                has_backlog = is_full_batch && archived.is_ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_consensus::state::{Command, StaticMembership};
    use anthill_protocol::User;
    use anthill_protocol::job::Program;
    use anthill_protocol::node::Inventory;
    use anthill_protocol::rpc::request::JobAction;
    use anthill_scheduler::Submission;
    use anthill_test_support::futures::timed;

    use super::*;
    use crate::tests::LoneLeader;

    #[test]
    fn an_array_waits_while_it_and_the_finished_jobs_in_the_queue_are_over_101_000() {
        let largest = |finished| has_room_for_array(100_000, finished);
        assert_eq!([1000, 1001].map(largest), [true, false]);
        let after_the_largest = |tasks| has_room_for_array(tasks, 100_000);
        assert_eq!([1000, 1001].map(after_the_largest), [true, false]);
    }

    #[tokio::test]
    async fn an_array_is_refused_after_waiting_30_s_for_history() {
        // This collector archives nothing, so its finished jobs stay in the queue.
        let lone = LoneLeader::start().await;
        let collectors = lone.bridge.api.mesh.settings().collectors.clone();
        let machines =
            StaticMembership { collectors, nodes: ["n1".parse().unwrap()].into(), stop_count: 0 };
        lone.leading(lone.bridge.consensus.propose(Command::SetStaticMembership(machines), None))
            .await
            .unwrap();
        let commit = async |event| lone.leading(lone.bridge.consensus.commit(event)).await.unwrap();
        let inventory =
            Inventory { offered_cpus: 1, offered_memory_bytes: 1 << 30, ..Inventory::default() };
        commit(Event::Joined {
            node: "n1".parse().unwrap(),
            inventory: inventory.into(),
            is_workstation: false,
        })
        .await;
        let array = |tasks: &str| JobSpec {
            array: tasks.parse().ok(),
            program: Program { arguments: vec!["true".into()], ..Program::default() }.into(),
            ..JobSpec::default()
        };
        let user = User { name: "u1".into(), uid: 1000 };
        commit(Event::Submit(Submission::new(RandomId(1), user.clone(), array("1-1100")).into()))
            .await;
        let jobs = Vec::from_iter(lone.bridge.consensus.scheduler().jobs().keys().copied().take(1));
        commit(Event::Act {
            request: RandomId(2),
            jobs,
            action: JobAction::Cancel,
            by: user.clone(),
        })
        .await;
        let caller = Caller {
            user,
            machine: None,
            is_collectors_root: false,
            may_administer: false,
            read_only: false,
            has_page_key: false,
            voucher: Default::default(),
            token: None,
            presented: None,
        };
        let wait = async |tasks| {
            timed(lone.bridge.publisher.wait_for_archiving(&caller, RandomId(3), &array(tasks)))
                .await
        };
        tokio::time::pause();
        assert!(matches!(wait("1-99000").await, (Ok(()), 0)));
        assert!(matches!(wait("1-100000").await, (Err(ApiError::NotNow(_)), 300)));
    }
}
