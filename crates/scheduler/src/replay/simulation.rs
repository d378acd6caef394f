//! Replays a workload trace through the scheduler, with a pass after every submission and every job
//! end.
//!
//! A trace counts only processors, so the cluster is modelled as one node that has them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::sync::Arc;

use anthill_protocol::config::rules::{QueuePolicy, RuleChange};
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobSpec, JobState, Outcome, Program};
use anthill_protocol::node::Inventory;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{AttemptId, JobId, Name, RandomId, Revision, User};
use jiff::Timestamp;
use serde::Serialize;

use super::trace::{Trace, TracedJob};
use crate::state::Scheduler;
use crate::state::event::{Event, EventResult, EventStamp, Submission};
use crate::state::node::LiveNode;

/// The shortest run time used for bounded slowdown, so that a very short job that waited a minute
/// does not dominate the mean.
const SLOWDOWN_BOUND_SECONDS: f64 = 10.0;

#[derive(Debug, Serialize)]
pub struct ReplayScores {
    pub jobs: usize,
    pub skipped: usize,
    pub mean_wait_seconds: Option<f64>,
    pub max_wait_seconds: Option<u64>,
    pub mean_bounded_slowdown: Option<f64>,
    pub utilization: Option<f64>,
}

pub struct TraceReplay {
    /// Each job that ran and its wait in seconds, in order of submission.
    pub waits: Vec<(TracedJob, u64)>,
    pub skipped: BTreeMap<&'static str, usize>,
    processors: u32,
}

struct SimulatedCluster {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    now: Timestamp,
}

impl SimulatedCluster {
    fn apply(&mut self, event: Event) -> EventResult {
        self.scheduler.apply(EventStamp { revision: Revision::default(), at: self.now }, event).0
    }

    fn submit(&mut self, index: usize, job: &TracedJob, program: &Arc<Program>) -> EventResult {
        let tasks = Some(job.processors);
        let time_seconds = Some(job.limit_seconds);
        let resources = Resources { tasks, time_seconds, ..Resources::default() };
        let user = User { name: job.user.to_string(), uid: 1 };
        let spec = JobSpec { resources, program: program.clone(), ..JobSpec::default() };
        self.apply(Event::Submit(Submission::new(RandomId(index as u64), user, spec).into()))
    }
}

pub fn replay(
    mut trace: Trace,
    processors: u32,
    policy: QueuePolicy,
) -> Result<TraceReplay, ApiError> {
    let node: Name = "machine".parse().map_err(|error| ApiError::Invalid(format!("{error}")))?;
    let live = [(node.clone(), LiveNode::default())].into();
    let mut cluster =
        SimulatedCluster { scheduler: Scheduler::default(), live, now: Timestamp::UNIX_EPOCH };
    let inventory = Inventory { offered_cpus: processors, ..Inventory::default() }.into();
    cluster.apply(Event::Joined { node: node.clone(), inventory, is_workstation: false })?;
    cluster.apply(Event::Rule(RuleChange::Policy(policy)))?;

    let mut jobs = std::mem::take(&mut trace.jobs);
    jobs.sort_by_key(|job| (job.submit_second, job.number));
    let program = Arc::new(Program { arguments: vec!["trace".into()], ..Program::default() });
    let mut waits = vec![None; jobs.len()];
    let mut indexes = HashMap::<JobId, usize>::new();
    let mut arrivals = jobs.iter().enumerate().peekable();
    let mut ends = BinaryHeap::new();
    loop {
        let next_end = ends.peek().map(|&Reverse((second, _))| second);
        let arrival =
            arrivals.next_if(|(_, job)| next_end.is_none_or(|end| job.submit_second <= end));
        let Some(second) = arrival.map(|(_, job)| job.submit_second).or(next_end) else { break };
        cluster.now = Timestamp::from_second(second)
            .map_err(|_| ApiError::Invalid("the trace runs past the year 9999".into()))?;
        if let Some((index, job)) = arrival {
            match cluster.submit(index, job, &program) {
                Ok(id) => indexes.extend(id.map(|id| (id, index))),
                Err(_) if job.processors > processors => trace.skip("larger than the machine"),
                Err(_) => trace.skip("that the queue refused"),
            }
        } else if let Some(Reverse((_, job))) = ends.pop() {
            let outcome = Outcome::unmeasured(JobState::Completed, "", cluster.now);
            cluster.apply(Event::Ended(vec![(
                node.clone(),
                AttemptId { job, number: 1 },
                outcome,
            )]))?;
            cluster.apply(Event::Archived(vec![job]))?;
        }
        loop {
            let plan = cluster.scheduler.plan(&cluster.live, cluster.now);
            for index in plan.starts.iter().filter_map(|start| indexes.remove_entry(&start.job)) {
                let id = index.0;
                let job = &jobs[index.1];
                waits[index.1] = Some(second.abs_diff(job.submit_second));
                ends.push(Reverse((second + job.run_seconds as i64, id)));
            }
            let is_cut_short = plan.starts.len() == crate::planner::pass::MAX_STARTS;
            cluster.apply(Event::Plan(plan))?;
            if !is_cut_short {
                break;
            }
        }
    }
    let waits = jobs.iter().zip(waits).filter_map(|(job, wait)| Some((*job, wait?))).collect();
    Ok(TraceReplay { waits, skipped: trace.skipped, processors })
}

impl TraceReplay {
    pub fn scores(&self) -> ReplayScores {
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
        ReplayScores {
            jobs: self.waits.len(),
            skipped: self.skipped.values().sum(),
            mean_wait_seconds: mean(all.clone().map(|(_, wait, _)| wait).sum()),
            max_wait_seconds: self.waits.iter().map(|(_, wait)| *wait).max(),
            mean_bounded_slowdown: mean(all.map(slowdown).sum()),
            utilization: rounded(used / span / f64::from(self.processors), 10_000.0),
        }
    }
}
