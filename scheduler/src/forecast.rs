//! Start estimates.
//!
//! A forecast runs the scheduler itself on a copy of the queue, in virtual time, with every job
//! completing at its time limit. A separate model of the policy would drift from the real one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::{JobId, Name, Revision};
use jiff::Timestamp;

use crate::calendar::{LEAD_MS, MARGIN_MS};
use crate::plan::Pass;
use crate::priority::Owners;
use crate::state::{NEVER, after};
use crate::{Event, Job, LiveNode, Plan, Scheduler, Stamp, WaitReason};

/// Of a longer queue, only so many waiting jobs are copied, in the order of their turns.
pub(crate) const MAX_WAITING_JOBS: usize = 2000;
/// In such a queue, one array may take only so many of those places.
pub(crate) const MAX_TASKS_OF_AN_ARRAY: usize = 500;
/// How many jobs, nodes and bookings all of a forecast's passes may visit together. The jobs that
/// have not started by then get no estimate.
const MAX_VISITS: usize = 500_000;
/// What a pass costs besides, in visits.
const PASS_OVERHEAD: usize = 50;
/// Trying a node for a job is so many times cheaper than a visit.
const LOOKS_PER_VISIT: usize = 20;
/// The leader makes a pass at least this often.
const PASS_EVERY_MS: i64 = 1000;

/// A copy of the queue, which can be played forward without holding a lock on the original.
pub struct Forecast {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    /// What other programs use of the memory that the books call free. It is assumed to stay.
    withheld_memory_bytes: BTreeMap<Name, i64>,
    now: Timestamp,
    /// The waiting jobs that have no estimate yet.
    unstarted: HashSet<JobId>,
    /// For each array that was copied in part, how many of the copied tasks have yet to start.
    partial_arrays: HashMap<JobId, usize>,
    /// Besides the ends of jobs, the instants at which a pass may decide otherwise.
    wakeups_ms: BTreeSet<i64>,
    reservation_starts_ms: BTreeSet<i64>,
    visits: usize,
    starts: HashMap<JobId, Timestamp>,
}

impl Scheduler {
    pub fn forecast(&self, live: &BTreeMap<Name, LiveNode>, now: Timestamp) -> Forecast {
        let (waiting, partial_arrays) = self.jobs_to_forecast(now);
        let scheduler = if waiting.is_empty() { Self::default() } else { self.copy_with(&waiting) };
        let withheld = scheduler.nodes.iter().filter_map(|(name, node)| {
            let bytes = (node.free() - node.usable(live.get(name)?)).memory_bytes;
            (bytes > 0).then(|| (name.clone(), bytes))
        });
        let edges = scheduler.reservations.values().flat_map(|one| [one.from, one.until]);
        let edges_ms = edges.map(Timestamp::as_millisecond);
        Forecast {
            withheld_memory_bytes: withheld.collect(),
            wakeups_ms: edges_ms.flat_map(|at_ms| [at_ms - LEAD_MS, at_ms]).collect(),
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

    /// The waiting jobs to copy, and how many those include of each array that has more.
    fn jobs_to_forecast(&self, now: Timestamp) -> (HashSet<JobId>, HashMap<JobId, usize>) {
        let may_start = |job: &&Job| job.is_waiting() && !job.is_held && !job.record.is_watched();
        let waiting = self.jobs.values().filter(may_start);
        if waiting.clone().nth(MAX_WAITING_JOBS).is_none() {
            return (waiting.map(|job| job.record.id).collect(), HashMap::new());
        }
        let now_ms = now.as_millisecond();
        let turns = self.turns(&Owners::new(self, now_ms), now_ms);
        let queued = turns.filter(|turn| !turn.is_suspended).map(|turn| turn.id);
        let dependent = waiting.filter(|job| job.queued_at_ms.is_none()).map(|job| job.record.id);
        let mut chosen = HashSet::new();
        let mut counts = HashMap::<JobId, usize>::new();
        let mut partial_arrays = HashMap::new();
        for id in queued.chain(dependent) {
            let count = counts.entry(id.submission()).or_default();
            if chosen.len() < MAX_WAITING_JOBS && *count < MAX_TASKS_OF_AN_ARRAY {
                *count += 1;
                chosen.insert(id);
            } else if *count > 0 {
                partial_arrays.insert(id.submission(), *count);
            }
        }
        (chosen, partial_arrays)
    }

    /// All that planning reads, with only these of the waiting jobs.
    fn copy_with(&self, waiting: &HashSet<JobId>) -> Self {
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
            jobs,
            nodes: self.nodes.clone(),
            ledger: self.ledger.clone(),
            requests_by_age: self.requests_by_age.back().copied().into_iter().collect(),
            reservations: reservations.map(|(&id, one)| (id, one.clone())).collect(),
            deadlines: self.deadlines.clone(),
            habits: self.habits.clone(),
            ..Self::default()
        }
    }
}

impl Forecast {
    /// When each waiting job will first start, if all jobs run to their limits and none arrives.
    pub fn starts(mut self) -> HashMap<JobId, Timestamp> {
        while !self.unstarted.is_empty() && self.visits < MAX_VISITS {
            self.visits += self.visits_of_a_pass();
            self.end_due_jobs();
            if self.scheduler.is_due(self.now) {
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
        self.starts
    }

    fn visits_of_a_pass(&self) -> usize {
        let Scheduler { jobs, nodes, ledger, .. } = &self.scheduler;
        let bookings: usize = nodes.values().map(|node| node.bookings.len()).sum();
        PASS_OVERHEAD + jobs.len() + nodes.len() + bookings + ledger.payers.len()
    }

    fn apply(&mut self, event: Event) {
        let stamp = Stamp { revision: Revision::default(), at: self.now };
        // None of a forecast's events can be refused, and nobody carries out their effects.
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
        let overdue_seconds = self.scheduler.rules.policy.overdue_seconds;
        let mut first_ms = NEVER;
        let now_ms = self.now.as_millisecond();
        let mut ends_ms = Vec::new();
        let pass = Pass::over(&self.scheduler, &self.live, self.now, |turn, reason| {
            ends_ms.push(turn.stay.certain_until_ms);
            let changes_at_ms = match reason {
                Some(WaitReason::Begin(at) | WaitReason::Preference(at)) => at.as_millisecond(),
                _ => NEVER,
            };
            for at_ms in [changes_at_ms, after(turn.since_ms, Some(overdue_seconds))] {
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
        // Once a job could no longer end before a reservation, it stops keeping room from others.
        for end_ms in ends_ms.into_iter().flat_map(|at_ms| [at_ms, at_ms.saturating_add(MARGIN_MS)])
        {
            if let Some(begins_ms) = self.reservation_starts_ms.range(end_ms..).next() {
                first_ms = first_ms.min(now_ms + (begins_ms - end_ms) + PASS_EVERY_MS);
            }
        }
        self.wakeups_ms.insert(first_ms);
        self.visits += pass.rooms.looks() / LOOKS_PER_VISIT;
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
            // From here on, other jobs would take the room of the tasks that were not copied.
            if *left == 0 {
                self.unstarted.clear();
            }
        }
    }

    fn next_instant(&self) -> Option<Timestamp> {
        let wakeup_ms = self.wakeups_ms.range(self.now.as_millisecond() + 1..).next().copied();
        let ends_ms = self.scheduler.jobs.values().map(completes_at_ms);
        Timestamp::from_millisecond(ends_ms.chain(wakeup_ms).min()?).ok()
    }
}

/// When a job that is running will have used up its time limit.
fn completes_at_ms(job: &Job) -> i64 {
    let is_running = job.run.is_some() && job.record.state == JobState::Running;
    if is_running && !job.record.is_watched() { job.limit_ends_at_ms() } else { NEVER }
}
