//! Lists the queue, an array's tasks and the Mesos frameworks. Counts and groups are computed over
//! all jobs before the result is paginated.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

use anthill_protocol::JobId;
use anthill_protocol::api::listing::{QueueQuery, QueueView, TaskSummary, WaitingRow};
use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::api::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::api::view::FrameworkView;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::{ApiError, Request};
use anthill_scheduler::PendingReasons;
use jiff::Timestamp;

use super::Api;
use crate::auth::caller::Caller;
use crate::jobs::visibility::is_in_public_queue;

/// Whether a collector that has only part of the queue must refuse the request, because its answer
/// would wrongly look complete. A request for one job is not refused, since the collector catches
/// up before it reports that a job does not exist.
pub(crate) fn needs_complete_copy(request: &Request) -> bool {
    matches!(
        request,
        Request::Jobs(_)
            | Request::Queue(_)
            | Request::Priorities(_)
            | Request::DryRun(_)
            | Request::ArrayTasks(_)
            | Request::Nodes
            | Request::Usage(_)
            | Request::Hotspots(_)
            | Request::Utilization(_)
            | Request::JobSizes(_)
            | Request::WeeklyDigest
            | Request::Timeline(_)
            | Request::Rules
            | Request::Budgets
            | Request::Frameworks
            | Request::Reservations(_)
            | Request::Reservation(_)
            | Request::Rebook { .. }
            // A collector that has lost its queue has usually lost its history too.
            | Request::Alerts(_)
            | Request::AdminLog(_)
    )
}

/// The waiting jobs that are shown as one row of the queue.
struct WaitingGroup<'a> {
    first: &'a JobRecord,
    last: JobId,
    count: usize,
}

/// Groups each array's tasks by pending reason. `waiting` must be sorted by id, and the result is
/// sorted by expected start.
fn group_waiting<'a>(
    waiting: &[&'a JobRecord],
    pending_reasons: &PendingReasons,
    starts: &HashMap<JobId, Timestamp>,
) -> Vec<WaitingGroup<'a>> {
    let mut groups = Vec::new();
    for tasks in waiting.chunk_by(|a, b| a.id.number() == b.id.number()) {
        let mut by_reason = HashMap::new();
        for &task in tasks {
            let forecast = || pending_reasons.reasons.get(&task.id).map(ToString::to_string);
            let reason = task.reason.clone().or_else(forecast);
            let group = by_reason.entry(reason).or_insert(WaitingGroup {
                first: task,
                last: task.id,
                count: 0,
            });
            group.last = task.id;
            group.count += 1;
        }
        groups.extend(by_reason.into_values());
    }
    groups.sort_by_cached_key(|WaitingGroup { first, .. }| {
        (starts.get(&first.id).copied().unwrap_or(Timestamp::MAX), first.id)
    });
    groups
}

fn summarise(task: &JobRecord, now: Timestamp) -> TaskSummary {
    TaskSummary {
        id: task.id,
        state: task.state,
        elapsed_seconds: task.elapsed_seconds(now),
        cpu_seconds: task.usage.cpu_seconds,
        memory_peak_bytes: task.usage.memory_peak_bytes,
    }
}

impl Api {
    pub(crate) async fn queue_view(&self, caller: &Caller, query: QueueQuery) -> QueueView {
        let limit = query.limit.min(MAX_JOBS_PER_PAGE);
        let viewer = self.views.viewer(caller);
        let pending_reasons = self.estimates.pending_reasons();
        let starts = self.estimates.expected_starts();
        let mut view = QueueView::default();
        // Building a view takes the scheduler's lock again, so only copy the records while holding
        // it.
        let ((firsts, extents), running): ((Vec<_>, Vec<_>), Vec<_>) = {
            let scheduler = self.consensus.scheduler();
            let unfinished = JobFilter::default();
            let is_public = scheduler.rules().policy.public_queue;
            let may_see = |job: &JobRecord| {
                is_public && is_in_public_queue(job)
                    || viewer.as_ref().is_none_or(|viewer| viewer.sees_record(job))
            };
            let (waiting, running): (Vec<&JobRecord>, Vec<&JobRecord>) = scheduler
                .jobs()
                .range(unfinished.ids())
                .map(|(_, job)| &job.record)
                .filter(|job| unfinished.matches_record(job) && may_see(job))
                .partition(|job| job.state == JobState::Pending);
            let groups = group_waiting(&waiting, &pending_reasons, &starts);
            view.total_waiting_jobs = waiting.len();
            view.total_waiting_rows = groups.len();
            view.total_running_jobs = running.len();
            let groups = groups.into_iter().skip(query.waiting_offset).take(limit);
            (
                groups.map(|group| (group.first.clone(), (group.last, group.count))).collect(),
                running.into_iter().skip(query.running_offset).take(limit).cloned().collect(),
            )
        };
        let firsts = self.views.listed_views(caller, viewer.as_ref(), firsts, false).await;
        for (first, (last, count)) in firsts.into_iter().zip(extents) {
            view.waiting.push(WaitingRow { first, last, count });
        }
        view.running = self.views.listed_views(caller, viewer.as_ref(), running, true).await;
        view
    }

    pub(crate) fn priorities(&self, caller: &Caller, query: &PriorityQuery) -> Vec<JobPriority> {
        let viewer = self.views.viewer(caller);
        let is_visible = |job: &JobRecord| viewer.as_ref().is_none_or(|it| it.sees_record(job));
        self.consensus.scheduler().priorities(query, is_visible, Timestamp::now())
    }

    /// Lists the tasks of an array whose details the caller may see, by index.
    pub(crate) async fn array_tasks(
        &self,
        caller: &Caller,
        array: JobId,
    ) -> Result<Vec<TaskSummary>, ApiError> {
        let record = self.views.record(caller, array).await?;
        if record.array.is_none() {
            return Err(ApiError::Invalid(format!("job {array} is not an array")));
        }
        let filter = JobFilter { all: true, array: Some(array), ..JobFilter::default() };
        let now = Timestamp::now();
        // An update can move a task to an account that the array's managers do not manage.
        let viewer = self.views.viewer(caller).filter(|_| !caller.user.owns(&record.user));
        let if_visible = |task: &JobRecord| {
            viewer.as_ref().is_none_or(|it| it.sees_record(task)).then(|| summarise(task, now))
        };
        // A record moves from the queue to the unpublished list and then to history. Reading them
        // in that order misses no task that moves meanwhile.
        let mut tasks = BTreeMap::new();
        for (&id, job) in self.consensus.scheduler().jobs().range(filter.ids()) {
            if id != array {
                tasks.insert(id, if_visible(&job.record));
            }
        }
        for job in self.consensus.unpublished_jobs() {
            let task = &job.record;
            if task.id != array && filter.ids().contains(&task.id) {
                tasks.entry(task.id).or_insert_with(|| if_visible(task));
            }
        }
        for task in self.history.array_tasks(array, viewer.clone()).await? {
            let Entry::Vacant(place) = tasks.entry(task.id) else { continue };
            // An unfinished task that is not in the queue has ended elsewhere or was lost in a
            // recovery.
            let newer = if task.state.is_finished() {
                None
            } else {
                self.lookup.find_record(task.id).await?
            };
            place.insert(newer.as_ref().map_or(Some(task), if_visible));
        }
        Ok(tasks.into_values().flatten().collect())
    }

    pub(crate) fn framework_views(&self, caller: &Caller) -> Vec<FrameworkView> {
        let sees_all = self.auth.sees_all_jobs(caller);
        let scheduler = self.consensus.scheduler();
        let shown = scheduler
            .frameworks()
            .iter()
            .filter(|(_, one)| sees_all || caller.user.owns(&one.user));
        let views = shown.map(|(id, one)| {
            let running = one.tasks.iter().filter(|(_, task)| task.end.is_none());
            FrameworkView {
                id: id.to_string(),
                name: one.name.clone(),
                user: one.user.name.clone(),
                account: one.account.clone(),
                registered_at: one.registered_at,
                tasks: running.filter_map(|(name, task)| Some((name.clone(), task.job?))).collect(),
            }
        });
        views.collect()
    }
}
