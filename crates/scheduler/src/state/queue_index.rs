//! A compact list of the jobs that are waiting to start or to resume.
//!
//! A scheduling pass looks at every such job. Reading the jobs themselves would cost several cache
//! misses for each, which is most of a pass's time in a long queue. The list is derived from the
//! jobs alone, so it is never stored, and a change of the rules does not affect it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use anthill_protocol::JobId;
use anthill_protocol::job::JobState;
use anthill_protocol::job::resources::Resources;
use jiff::Timestamp;

use super::Job;
use super::accounting::AssociationId;
use super::demand::Demand;

/// The time limit assumed when computing the size of a job that has none.
const ASSUMED_TIME_LIMIT_SECONDS: u64 = 7 * 24 * 3600;

/// The names of a job's partition and its class of service. The partition's is empty if the job
/// waits in several.
pub(crate) type Route = (String, String);

/// What a pass needs to know about a job in order to rank it, and to skip it if it cannot start.
#[derive(Clone, Copy)]
pub(crate) struct JobSummary {
    pub(crate) id: JobId,
    pub(crate) association: AssociationId,
    /// The number that [`QueueIndex::routes`] gives to the job's route.
    pub(crate) route: u32,
    /// The time from which the job's wait is counted.
    pub(crate) since_ms: i64,
    pub(crate) demand: Demand,
    pub(crate) time_seconds: Option<u64>,
    /// The base-2 logarithm of the job's CPUs times its time limit.
    pub(crate) size_log2: f64,
    /// Whether the job has a time limit in each of its partitions.
    pub(crate) has_time_limit: bool,
    pub(crate) priority: i32,
    pub(crate) top: u32,
    pub(crate) is_suspended: bool,
    pub(crate) is_framework_task: bool,
    /// Whether the job's request rules out none of the nodes that an ordinary job may use, and
    /// opens no others to it.
    pub(crate) is_unconstrained: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct QueuedJob<'a> {
    pub(crate) job: &'a Job,
    /// The job's request, if it has a reservation, a begin time, licenses, a range of nodes or
    /// several partitions. Few jobs do, so the summary leaves these out. A flag would not do: the
    /// compiler then reads the request's address from every job, whatever the flag says.
    pub(crate) rare_options: Option<&'a Resources>,
    summary: JobSummary,
}

impl Deref for QueuedJob<'_> {
    type Target = JobSummary;

    fn deref(&self) -> &JobSummary {
        &self.summary
    }
}

#[derive(Clone)]
struct IndexEntry {
    job: Arc<Job>,
    rare_options: Option<Arc<Resources>>,
    summary: JobSummary,
}

#[derive(Clone, Default)]
pub(crate) struct QueueIndex {
    /// The jobs, in an order that differs between collectors.
    jobs: Vec<IndexEntry>,
    positions: HashMap<JobId, usize>,
    routes: BTreeMap<Route, u32>,
}

impl QueueIndex {
    pub(crate) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(crate) fn at(&self, position: usize) -> QueuedJob<'_> {
        let IndexEntry { job, rare_options, summary } = &self.jobs[position];
        QueuedJob { job, rare_options: rare_options.as_deref(), summary: *summary }
    }

    pub(crate) fn get(&self, id: &JobId) -> Option<QueuedJob<'_>> {
        self.positions.get(id).map(|&position| self.at(position))
    }

    /// Returns the routes that the jobs have had since the list was last empty, numbered from zero.
    pub(crate) fn routes(&self) -> &BTreeMap<Route, u32> {
        &self.routes
    }

    /// Adds a job if it is waiting to start or to resume, and is not listed yet.
    pub(super) fn add(&mut self, id: JobId, job: &Arc<Job>) {
        let is_suspended = job.record.state == JobState::Suspended && !job.is_stopping();
        let Some(queued_at_ms) = job.queued_at_ms.or(is_suspended.then_some(0)) else { return };
        if self.positions.contains_key(&id) {
            return;
        }
        let requested = &job.record.resources;
        let has_choices = !requested.partitions.is_empty() && !is_suspended;
        let partition = if has_choices { String::new() } else { requested.partition.clone() };
        let next_route = self.routes.len() as u32;
        let demand = Demand::of(requested);
        let seconds = requested.longest_time_seconds().unwrap_or(ASSUMED_TIME_LIMIT_SECONDS);
        self.positions.insert(id, self.jobs.len());
        let summary = JobSummary {
            id,
            association: job.association,
            route: *self.routes.entry((partition, requested.qos.clone())).or_insert(next_route),
            since_ms: queued_at_ms.max(requested.not_before.map_or(0, Timestamp::as_millisecond)),
            demand,
            time_seconds: requested.time_seconds,
            size_log2: (demand.min_cpus().max(1) as f64 * seconds.max(1) as f64).log2(),
            has_time_limit: requested.longest_time_seconds().is_some(),
            priority: requested.priority,
            top: job.top,
            is_suspended,
            is_framework_task: job.task.is_some(),
            is_unconstrained: requested.not_on.is_empty()
                && requested.on.is_empty()
                && requested.features.is_empty()
                && !requested.workstations
                && requested.tmp_bytes.is_none()
                && job.record.user.uid != 0,
        };
        let has_rare_options = has_choices
            || requested.reservation.is_some()
            || requested.not_before.is_some()
            || !requested.licenses.is_empty()
            || requested.node_range.is_some();
        let rare_options = has_rare_options.then(|| requested.clone());
        self.jobs.push(IndexEntry { job: job.clone(), rare_options, summary });
    }

    pub(super) fn remove(&mut self, id: &JobId) {
        let Some(position) = self.positions.remove(id) else { return };
        self.jobs.swap_remove(position);
        if let Some(moved) = self.jobs.get(position) {
            self.positions.insert(moved.summary.id, position);
        }
        // Give back the memory of a long queue that has gone.
        if self.jobs.is_empty() {
            *self = Self::default();
        } else if self.jobs.len() < self.jobs.capacity() / 8 {
            self.jobs.shrink_to_fit();
            self.positions.shrink_to_fit();
        }
    }
}
