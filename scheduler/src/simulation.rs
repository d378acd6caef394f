//! Replays a trace through the scheduler, with a pass after every submission and every end.
//!
//! A trace counts only processors, so the machine is one node that has them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::sync::Arc;

use anthill_protocol::job::{JobSpec, JobState, Outcome, Program};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::Refusal;
use anthill_protocol::resources::Resources;
use anthill_protocol::rules::{QueuePolicy, Ruling};
use anthill_protocol::{AttemptId, JobId, Name, RandomId, Revision, User};
use jiff::Timestamp;
use serde::Serialize;

use crate::{Event, LiveNode, Reply, Scheduler, Stamp, Submission, Trace, TracedJob};

/// So that a job of a second or two, which waited a minute, does not swamp the mean.
const SLOWDOWN_BOUND_SECONDS: f64 = 10.0;

#[derive(Debug, Serialize)]
pub struct Scores {
    pub jobs: usize,
    pub skipped: usize,
    pub mean_wait_seconds: Option<f64>,
    pub max_wait_seconds: Option<u64>,
    pub mean_bounded_slowdown: Option<f64>,
    pub utilization: Option<f64>,
}

pub struct Replay {
    /// Each job that ran, with how long it waited, in order of submission.
    pub waits: Vec<(TracedJob, u64)>,
    pub skipped: BTreeMap<&'static str, usize>,
    processors: u32,
}

struct Machine {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    now: Timestamp,
}

impl Machine {
    fn apply(&mut self, event: Event) -> Reply {
        self.scheduler.apply(Stamp { revision: Revision::default(), at: self.now }, event).0
    }

    fn submit(&mut self, place: usize, job: &TracedJob, program: &Arc<Program>) -> Reply {
        let (tasks, time_seconds) = (Some(job.processors), Some(job.limit_seconds));
        let resources = Resources { tasks, time_seconds, ..Resources::default() };
        let user = User { name: job.user.to_string(), uid: 1 };
        let spec = JobSpec { resources, program: program.clone(), ..JobSpec::default() };
        self.apply(Event::Submit(Submission::new(RandomId(place as u64), user, spec).into()))
    }
}

pub fn replay(mut trace: Trace, processors: u32, policy: QueuePolicy) -> Result<Replay, Refusal> {
    let node: Name = "machine".parse().map_err(|error| Refusal::Invalid(format!("{error}")))?;
    let live = [(node.clone(), LiveNode::default())].into();
    let mut machine = Machine { scheduler: Scheduler::default(), live, now: Timestamp::UNIX_EPOCH };
    let inventory = Inventory { offered_cpus: processors, ..Inventory::default() }.into();
    machine.apply(Event::Joined { node: node.clone(), inventory, is_workstation: false })?;
    machine.apply(Event::Rule(Ruling::Policy(policy)))?;

    let mut jobs = std::mem::take(&mut trace.jobs);
    jobs.sort_by_key(|job| (job.submit_second, job.number));
    let program = Arc::new(Program { arguments: vec!["trace".into()], ..Program::default() });
    let (mut waits, mut places) = (vec![None; jobs.len()], HashMap::<JobId, usize>::new());
    let (mut arrivals, mut ends) = (jobs.iter().enumerate().peekable(), BinaryHeap::new());
    loop {
        let next_end = ends.peek().map(|&Reverse((second, _))| second);
        let arrival =
            arrivals.next_if(|(_, job)| next_end.is_none_or(|end| job.submit_second <= end));
        let Some(second) = arrival.map(|(_, job)| job.submit_second).or(next_end) else { break };
        machine.now = Timestamp::from_second(second)
            .map_err(|_| Refusal::Invalid("the trace runs past the year 9999".into()))?;
        if let Some((place, job)) = arrival {
            match machine.submit(place, job, &program) {
                Ok(id) => places.extend(id.map(|id| (id, place))),
                Err(_) if job.processors > processors => trace.skip("wider than the machine"),
                Err(_) => trace.skip("that the queue refused"),
            }
        } else if let Some(Reverse((_, job))) = ends.pop() {
            let outcome = Outcome::unmeasured(JobState::Completed, "", machine.now);
            machine.apply(Event::Ended(vec![(
                node.clone(),
                AttemptId { job, number: 1 },
                outcome,
            )]))?;
            machine.apply(Event::Archived(vec![job]))?;
        }
        loop {
            let plan = machine.scheduler.plan(&machine.live, machine.now);
            for place in plan.starts.iter().filter_map(|start| places.remove_entry(&start.job)) {
                let (id, job) = (place.0, &jobs[place.1]);
                waits[place.1] = Some(second.abs_diff(job.submit_second));
                ends.push(Reverse((second + job.run_seconds as i64, id)));
            }
            let is_cut_short = plan.starts.len() == crate::plan::MAX_STARTS;
            machine.apply(Event::Plan(plan))?;
            if !is_cut_short {
                break;
            }
        }
    }
    let waits = jobs.iter().zip(waits).filter_map(|(job, wait)| Some((*job, wait?))).collect();
    Ok(Replay { waits, skipped: trace.skipped, processors })
}

impl Replay {
    pub fn scores(&self) -> Scores {
        let all = self.waits.iter().map(|(job, wait)| (job, *wait as f64, job.run_seconds as f64));
        let rounded = |value: f64, scale: f64| {
            Some((value * scale).round() / scale).filter(|n| n.is_finite())
        };
        let mean = |sum: f64| rounded(sum / self.waits.len() as f64, 100.0);
        let slowdown = |(_, wait, run): (_, f64, f64)| {
            ((wait + run) / run.max(SLOWDOWN_BOUND_SECONDS)).max(1.0)
        };
        let used: f64 = all.clone().map(|(job, _, run)| f64::from(job.processors) * run).sum();
        let end = all
            .clone()
            .map(|(job, wait, run)| job.submit_second as f64 + wait + run)
            .fold(0.0, f64::max);
        let span = end - self.waits.first().map_or(0.0, |(job, _)| job.submit_second as f64);
        Scores {
            jobs: self.waits.len(),
            skipped: self.skipped.values().sum(),
            mean_wait_seconds: mean(all.clone().map(|(_, wait, _)| wait).sum()),
            max_wait_seconds: self.waits.iter().map(|(_, wait)| *wait).max(),
            mean_bounded_slowdown: mean(all.map(slowdown).sum()),
            utilization: rounded(used / span / f64::from(self.processors), 10_000.0),
        }
    }
}
