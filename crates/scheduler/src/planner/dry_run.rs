//! Estimates when and where a job would start, by submitting it to a copy of the queue.

use std::collections::{BTreeMap, HashMap, HashSet};

use anthill_protocol::api::dry_run::DryRunView;
use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, Name, Revision};
use jiff::Timestamp;

use super::forecast::{Forecast, MAX_WAITING_JOBS};
use super::owners::ActiveOwners;
use super::queue_order::QueueOrder;
use crate::state::Scheduler;
use crate::state::event::{Event, EventStamp, Submission};
use crate::state::node::LiveNode;

/// The running jobs and the head of the queue. Choosing the head costs as much as sorting the whole
/// queue, so one copy serves many dry runs.
#[derive(Clone)]
pub struct QueueCopy {
    scheduler: Scheduler,
    waiting: HashSet<JobId>,
    partial_arrays: HashMap<JobId, usize>,
}

/// A submission that the queue would accept, and that has no estimate yet.
pub struct DryRun {
    submission: Submission,
    view: DryRunView,
}

impl Scheduler {
    pub fn copy_for_dry_runs(&self, now: Timestamp) -> QueueCopy {
        let (waiting, partial_arrays) = self.jobs_to_forecast(now);
        QueueCopy { scheduler: self.copy_with(&waiting), waiting, partial_arrays }
    }

    /// Checks a submission without changing the queue. A held job is treated as if it had been
    /// released.
    pub fn dry_run(&self, mut submission: Submission) -> Result<DryRun, ApiError> {
        let admitted = self.admit(&submission)?;
        let spec = &mut submission.spec;
        spec.is_held = false;
        spec.after.retain(|dependency| {
            self.jobs.get(&dependency.job).is_some_and(|job| !job.record.state.is_finished())
        });
        if let Some(array) = &mut spec.array {
            array.indexes = array.indexes.first().copied().into_iter().collect();
        }
        let view = DryRunView {
            next_id: JobId::new(self.last_job + 1),
            cpus: u64::from(admitted.counted_tasks()) * u64::from(admitted.counted_cpus()),
            time_seconds: admitted.time_seconds,
            partition: admitted.partition,
            account: admitted.account,
            expected_start_at: None,
            nodes: Vec::new(),
        };
        Ok(DryRun { submission, view })
    }
}

impl DryRun {
    pub fn estimate(
        self,
        copy: &QueueCopy,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
    ) -> DryRunView {
        let Self { submission, mut view } = self;
        if let Some((at, job)) = copy.clone().first_start(submission, view.next_id, live, now) {
            view.expected_start_at = Some(at);
            view.nodes = job.nodes();
            view.cpus = job.shares.iter().map(|share| u64::from(share.cpus)).sum();
            view.partition = job.resources.partition.clone();
            view.time_seconds = job.resources.time_seconds;
        }
        view
    }
}

impl QueueCopy {
    /// Submits the job as `id`, and returns its start and its record at that time.
    fn first_start(
        self,
        submission: Submission,
        id: JobId,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
    ) -> Option<(Timestamp, JobRecord)> {
        let Self { mut scheduler, mut waiting, partial_arrays } = self;
        // Give no estimate if the job depends on one that was not copied, such as a held job. The
        // copy would assume that the missing job had ended.
        if submission.spec.after.iter().any(|one| !scheduler.jobs.contains_key(&one.job)) {
            return None;
        }
        scheduler.last_job = id.number() - 1;
        let stamp = EventStamp { revision: Revision::default(), at: now };
        scheduler.apply(stamp, Event::Submit(submission.into())).0.ok()?;
        let id = *scheduler.job_or_tasks(id).first()?;
        // Jobs that were not copied may be ahead of a job that comes last in the copy. They cannot
        // start now, or they would have, but they could take any resources that are freed later.
        let now_ms = now.as_millisecond();
        let owners = ActiveOwners::new(&scheduler, now_ms);
        let last = QueueOrder::new(&scheduler, &owners, now_ms).entries().last();
        let may_be_overtaken =
            waiting.len() >= MAX_WAITING_JOBS && last.is_some_and(|entry| entry.id == id);
        waiting.insert(id);
        let start = Forecast::new(scheduler, waiting, partial_arrays, live, now).start_of(id);
        start.filter(|(at, _)| *at == now || !may_be_overtaken)
    }
}
