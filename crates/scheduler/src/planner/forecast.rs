//! Estimates when waiting jobs will start.
//!
//! A forecast runs the real scheduler on a copy of the queue, in virtual time, with every job
//! completing at its time limit. A separate model of the policy would drift from the real one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anthill_protocol::job::{JobRecord, JobState, Outcome};
use anthill_protocol::{JobId, Name, Revision};
use jiff::Timestamp;

use super::owners::ActiveOwners;
use super::pass::SchedulingPass;
use super::queue_order::QueueOrder;
use crate::state::calendar::{EXIT_MARGIN_MS, PREEMPTION_LEAD_MS};
use crate::state::event::{Event, EventStamp, Plan};
use crate::state::node::LiveNode;
use crate::state::wait_reason::WaitReason;
use crate::state::{Job, NEVER, Scheduler};

/// The most waiting jobs that a forecast copies, taken in priority order.
pub(crate) const MAX_WAITING_JOBS: usize = 2000;
/// When the queue is too long to copy whole, the most tasks copied from any one array.
pub(crate) const MAX_TASKS_PER_ARRAY: usize = 500;
/// The budget of a forecast: how many jobs, nodes and calendar entries all its passes may visit
/// together. Jobs that have not started by then get no estimate.
const MAX_VISITS: usize = 500_000;
/// The fixed cost that each pass adds to the count that [`MAX_VISITS`] limits.
const PASS_OVERHEAD: usize = 50;
/// How many node checks count as one visit toward [`MAX_VISITS`].
const NODE_CHECKS_PER_VISIT: usize = 20;
/// The longest interval between the leader's scheduling passes.
const PASS_INTERVAL_MS: i64 = 1000;

/// A copy of the queue that can be simulated without holding a lock on the original.
pub struct Forecast {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    /// Unallocated memory that other programs use on each node. The forecast assumes that they keep
    /// it.
    withheld_memory_bytes: BTreeMap<Name, i64>,
    now: Timestamp,
    /// The waiting jobs that have no estimate yet.
    unstarted: HashSet<JobId>,
    /// For each partly copied array, the number of copied tasks that have not started yet.
    partial_arrays: HashMap<JobId, usize>,
    /// The instants, other than job ends, at which a pass might decide differently.
    wakeups_ms: BTreeSet<i64>,
    reservation_starts_ms: BTreeSet<i64>,
    visits: usize,
    starts: HashMap<JobId, Timestamp>,
}

impl Scheduler {
    pub fn forecast(&self, live: &BTreeMap<Name, LiveNode>, now: Timestamp) -> Forecast {
        let (waiting, partial_arrays) = self.jobs_to_forecast(now);
        let scheduler = if waiting.is_empty() { Self::default() } else { self.copy_with(&waiting) };
        Forecast::new(scheduler, waiting, partial_arrays, live, now)
    }

    /// Returns the waiting jobs to copy, and the number of copied tasks of each array that is
    /// copied only in part.
    pub(super) fn jobs_to_forecast(
        &self,
        now: Timestamp,
    ) -> (HashSet<JobId>, HashMap<JobId, usize>) {
        let may_start = |job: &&Job| job.is_waiting() && !job.is_held && !job.record.is_external();
        let waiting = self.jobs.values().filter(may_start);
        if waiting.clone().nth(MAX_WAITING_JOBS).is_none() {
            return (waiting.map(|job| job.record.id).collect(), HashMap::new());
        }
        let now_ms = now.as_millisecond();
        let order = QueueOrder::new(self, &ActiveOwners::new(self, now_ms), now_ms);
        let queued = order.entries().filter(|entry| !entry.is_suspended).map(|entry| entry.id);
        let dependent = waiting.filter(|job| job.queued_at_ms.is_none()).map(|job| job.record.id);
        let mut chosen = HashSet::new();
        let mut counts = HashMap::<JobId, usize>::new();
        let mut partial_arrays = HashMap::new();
        for id in queued.chain(dependent) {
            // A job that waits in several partitions is listed once for each.
            if chosen.contains(&id) {
                continue;
            }
            let count = counts.entry(id.submission()).or_default();
            if chosen.len() < MAX_WAITING_JOBS && *count < MAX_TASKS_PER_ARRAY {
                *count += 1;
                chosen.insert(id);
            } else if *count > 0 {
                partial_arrays.insert(id.submission(), *count);
            }
        }
        (chosen, partial_arrays)
    }

    /// Copies the state that planning reads, keeping only the given waiting jobs.
    pub(super) fn copy_with(&self, waiting: &HashSet<JobId>) -> Self {
        let jobs = self.jobs.subset(|job| {
            if job.is_waiting() {
                waiting.contains(&job.record.id)
            } else {
                !job.record.state.is_finished()
            }
        });
        let among_copied = |pairs: &BTreeSet<(JobId, JobId)>| {
            pairs.iter().filter(|(_, later)| jobs.contains_key(later)).copied().collect()
        };
        let reservations = self.reservations.iter().filter(|(_, one)| !one.state.is_over());
        Self {
            rules: self.rules.clone(),
            dependents: among_copied(&self.dependents),
            followers: among_copied(&self.followers),
            delays: self.delays.iter().filter(|(_, id)| jobs.contains_key(id)).copied().collect(),
            jobs,
            nodes: self.nodes.clone(),
            accounting: self.accounting.clone(),
            requests_by_age: self.requests_by_age.back().copied().into_iter().collect(),
            reservations: reservations.map(|(&id, one)| (id, one.clone())).collect(),
            deadlines: self.deadlines.clone(),
            workload_classes: self.workload_classes.clone(),
            ..Self::default()
        }
    }
}

impl Forecast {
    pub(super) fn new(
        scheduler: Scheduler,
        waiting: HashSet<JobId>,
        partial_arrays: HashMap<JobId, usize>,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
    ) -> Self {
        let withheld = scheduler.nodes.iter().filter_map(|(name, node)| {
            let bytes = (node.free() - node.usable(live.get(name)?)).memory_bytes;
            (bytes > 0).then(|| (name.clone(), bytes))
        });
        let edges = scheduler.reservations.values().flat_map(|one| [one.from, one.until]);
        let edges_ms = edges.map(Timestamp::as_millisecond);
        Self {
            withheld_memory_bytes: withheld.collect(),
            wakeups_ms: edges_ms.flat_map(|at_ms| [at_ms - PREEMPTION_LEAD_MS, at_ms]).collect(),
            reservation_starts_ms: scheduler
                .reservations
                .values()
                .map(|one| one.from.as_millisecond())
                .collect(),
            scheduler,
            live: live.clone(),
            now,
            unstarted: waiting,
            partial_arrays,
            visits: 0,
            starts: HashMap::new(),
        }
    }

    /// Returns when each waiting job will first start, assuming that all jobs run to their time
    /// limits and no new job arrives.
    pub fn starts(mut self) -> HashMap<JobId, Timestamp> {
        self.run_until(|_| false);
        self.starts
    }

    /// Returns when one job will first start, with its record as of then.
    pub(super) fn start_of(mut self, id: JobId) -> Option<(Timestamp, JobRecord)> {
        self.run_until(|forecast| forecast.starts.contains_key(&id));
        Some((*self.starts.get(&id)?, self.scheduler.jobs.get(&id)?.record.clone()))
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !self.unstarted.is_empty() && self.visits < MAX_VISITS && !is_done(self) {
            self.visits += self.pass_cost();
            self.end_due_jobs();
            if self.scheduler.is_tick_due(self.now) {
                self.apply(Event::Tick);
                continue;
            }
            let plan = self.plan();
            if !plan.is_empty() {
                self.record_starts(&plan);
                self.apply(Event::Plan(plan));
            } else if let Some(next) = self.next_instant() {
                self.now = next;
            } else {
                break;
            }
        }
    }

    fn pass_cost(&self) -> usize {
        let Scheduler { jobs, nodes, accounting, .. } = &self.scheduler;
        let bookings: usize = nodes.values().map(|node| node.bookings.len()).sum();
        let owners = accounting.associations.len() + accounting.ledgers.len();
        PASS_OVERHEAD + jobs.len() + nodes.len() + bookings + owners
    }

    fn apply(&mut self, event: Event) {
        let stamp = EventStamp { revision: Revision::default(), at: self.now };
        // A forecast's events are never rejected, and their effects are not needed.
        let _ = self.scheduler.apply(stamp, event);
    }

    fn end_due_jobs(&mut self) {
        let mut ends = Vec::new();
        let mut ended = Vec::new();
        for job in self.scheduler.jobs.values() {
            let state = if job.is_stopping() {
                JobState::Cancelled
            } else if completes_at_ms(job) <= self.now.as_millisecond() {
                JobState::Completed
            } else {
                continue;
            };
            let outcome = Outcome {
                started_at: job.record.started_at,
                ..Outcome::unmeasured(state, "", self.now)
            };
            let nodes = job.record.nodes().into_iter();
            ends.extend(nodes.map(|node| (node, job.record.attempt_id(), outcome.clone())));
            ended.push(job.record.id);
        }
        if !ended.is_empty() {
            self.apply(Event::Ended(ends));
            self.apply(Event::Archived(ended));
        }
    }

    fn plan(&mut self) -> Plan {
        for (name, live) in &mut self.live {
            let free = self.scheduler.nodes.get(name).map(|node| node.free().memory_bytes);
            let withheld = self.withheld_memory_bytes.get(name);
            live.memory_available_bytes =
                free.zip(withheld).map(|(free, withheld)| (free - withheld).max(0) as u64);
        }
        let mut first_ms = NEVER;
        let now_ms = self.now.as_millisecond();
        let mut ends_ms = Vec::new();
        let pass = SchedulingPass::run(&self.scheduler, &self.live, self.now, |entry, reason| {
            ends_ms.push(entry.occupancy.certain_until_ms);
            let changes_at_ms = match reason {
                Some(WaitReason::Begin(at) | WaitReason::Preference(at)) => at.as_millisecond(),
                Some(WaitReason::Budget { retry_at_ms }) => retry_at_ms,
                _ => NEVER,
            };
            for at_ms in [changes_at_ms, entry.overdue_at_ms] {
                if at_ms > now_ms {
                    first_ms = first_ms.min(at_ms);
                }
            }
        });
        for job in
            self.scheduler.jobs.values().filter(|job| job.record.state == JobState::Suspended)
        {
            ends_ms.push(job.resumed_ends_at_ms(now_ms));
        }
        // A waiting job holds its place only while it could still end before the next reservation.
        // When it no longer could, other jobs may be able to start, so simulate a pass at that
        // moment.
        for end_ms in
            ends_ms.into_iter().flat_map(|at_ms| [at_ms, at_ms.saturating_add(EXIT_MARGIN_MS)])
        {
            if let Some(begins_ms) = self.reservation_starts_ms.range(end_ms..).next() {
                first_ms = first_ms.min(now_ms + (begins_ms - end_ms) + PASS_INTERVAL_MS);
            }
        }
        self.wakeups_ms.insert(first_ms);
        self.visits += pass.capacity.checks_made() / NODE_CHECKS_PER_VISIT;
        pass.plan
    }

    fn record_starts(&mut self, plan: &Plan) {
        for start in &plan.starts {
            if !self.unstarted.remove(&start.job) {
                continue;
            }
            self.starts.insert(start.job, self.now);
            let Some(left) = self.partial_arrays.get_mut(&start.job.submission()) else { continue };
            *left -= 1;
            // Stop here: later estimates would be wrong, since other jobs would take the place of
            // the tasks that were not copied.
            if *left == 0 {
                self.unstarted.clear();
            }
        }
    }

    fn next_instant(&self) -> Option<Timestamp> {
        let wakeup_ms = self.wakeups_ms.range(self.now.as_millisecond() + 1..).next().copied();
        let ends_ms = self.scheduler.jobs.values().map(completes_at_ms);
        let exhaustion_ms = self.scheduler.next_exhaustion_ms(self.now.as_millisecond());
        let next_ms = ends_ms.chain(wakeup_ms).chain(exhaustion_ms).min();
        let next = next_ms.and_then(|at_ms| Timestamp::from_millisecond(at_ms).ok());
        next.into_iter().chain(self.scheduler.next_delay_end()).min()
    }
}

/// Returns when a running job reaches its time limit.
fn completes_at_ms(job: &Job) -> i64 {
    let is_running = job.run.is_some() && job.record.state == JobState::Running;
    if is_running && !job.record.is_external() { job.limit_ends_at_ms() } else { NEVER }
}
