//! Stories told to the scheduler, in virtual time.

mod affinity;
mod attempts;
mod booking_limits;
mod forecast;
mod interventions;
mod namesakes;
mod offers;
mod placement;
mod policy;
mod properties;
mod punctuality;
mod queue;
mod reservations;
mod sharing;
mod thresholds;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anthill_protocol::job::{JobRecord, JobSpec, JobState, Outcome, Program};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::Action;
use anthill_protocol::reservation::{Extent, Rebooking, Wish};
use anthill_protocol::resources::Resources;
use anthill_protocol::rules::{Partition, Preemption, Ruling};
use anthill_protocol::{AttemptId, JobId, Name, RandomId, Revision, User};
use jiff::Timestamp;

use super::*;

const GIB: u64 = 1 << 30;
const HOUR: u64 = 3600;

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn user(name: &str) -> User {
    User { name: name.into(), uid: u32::from(name != "root") }
}

fn role_of(name: &str) -> BookerRole {
    if name == "root" { BookerRole::Admin } else { BookerRole::User }
}

fn cpus(count: u32) -> Resources {
    Resources { cpus: Some(count), ..Resources::default() }
}

fn timed(count: u32, hours: u64) -> Resources {
    Resources { time_seconds: Some(hours * HOUR), ..cpus(count) }
}

fn tasks(count: u32, nodes: Option<u32>) -> Resources {
    Resources { tasks: Some(count), nodes, ..cpus(1) }
}

fn spec(resources: Resources) -> JobSpec {
    let program = Arc::new(Program { arguments: vec!["true".into()], ..Program::default() });
    JobSpec { resources, program, ..JobSpec::default() }
}

fn hour(count: u64) -> Timestamp {
    Timestamp::from_second((count * HOUR) as i64).unwrap()
}

/// For so many CPUs of one node, or else all of it.
fn wish(from_hour: u64, until_hour: u64, cpus: Option<u32>) -> Wish {
    let periods = vec![(hour(from_hour), hour(until_hour))];
    Wish { periods, extent: Extent { cpus, ..Extent::default() }, ..Wish::default() }
}

fn within(reservation: JobId, resources: Resources) -> Resources {
    Resources { reservation: Some(reservation), ..resources }
}

/// 4 CPUs in two NUMA domains, 8 GiB and 2 GPUs.
fn inventory(disk: u64) -> Inventory {
    Inventory {
        disk: RandomId(disk),
        offered_cpus: 4,
        numa_cpus: vec![2, 2],
        offered_memory_bytes: 8 * GIB,
        gpus: 2,
        allows_root_jobs: true,
        ..Inventory::default()
    }
}

#[derive(Default)]
struct Story {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    log: Vec<(u64, Event)>,
    second: u64,
}

impl Story {
    fn with_nodes(names: &[&str]) -> Self {
        let mut story = Self::default();
        names.iter().for_each(|node| story.join(node, inventory(1)));
        story
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_second(self.second as i64).unwrap()
    }

    fn apply(&mut self, event: Event) -> Reply {
        self.log.push((self.second, event.clone()));
        let revision = Revision { epoch: 0, index: self.log.len() as u64 };
        self.scheduler.apply(Stamp { revision, at: self.now() }, event).0
    }

    fn join(&mut self, node: &str, inventory: Inventory) {
        let (inventory, is_workstation) = (inventory.into(), node == "desk");
        self.apply(Event::Joined { node: name(node), inventory, is_workstation }).unwrap();
        self.live.insert(name(node), LiveNode::default());
    }

    fn rule(&mut self, ruling: Ruling) {
        self.apply(Event::Rule(ruling)).unwrap();
    }

    /// Adds the partition `urgent`, which treats the default one's jobs so.
    fn let_urgent_jobs(&mut self, preemption: Preemption) {
        self.rule(Ruling::Partition(
            "default".into(),
            Some(Partition { preemption, ..Partition::default() }),
        ));
        self.rule(Ruling::Partition(
            "urgent".into(),
            Some(Partition { tier: 1, ..Partition::default() }),
        ));
    }

    fn try_submit(&mut self, who: &str, spec: JobSpec) -> Result<JobId, String> {
        let request = RandomId(self.log.len() as u64);
        let reply = self.apply(Event::Submit(Submission::new(request, user(who), spec).into()));
        reply.map(Option::unwrap).map_err(|refusal| refusal.to_string())
    }

    fn submit(&mut self, resources: Resources) -> JobId {
        self.try_submit("u1", spec(resources)).unwrap()
    }

    fn try_reserve(&mut self, who: &str, wish: Wish) -> Result<JobId, String> {
        let (request, user) = (RandomId(self.log.len() as u64), user(who));
        let reply = self.apply(Event::Reserve {
            request,
            user,
            wish: wish.into(),
            guest_uids: BTreeMap::new(),
            role: Some(role_of(who)),
        });
        reply.map(Option::unwrap).map_err(|refusal| refusal.to_string())
    }

    fn rebook(&mut self, reservation: JobId, change: Rebooking) -> Result<(), String> {
        self.rebook_as("u1", reservation, change)
    }

    fn rebook_as(
        &mut self,
        who: &str,
        reservation: JobId,
        change: Rebooking,
    ) -> Result<(), String> {
        let request = RandomId(self.log.len() as u64);
        let role = Some(role_of(who));
        let reply = self.apply(Event::Rebook { request, by: user(who), reservation, change, role });
        reply.map(drop).map_err(|refusal| refusal.to_string())
    }

    fn act(&mut self, action: Action, job: JobId) {
        let request = RandomId(self.log.len() as u64);
        self.apply(Event::Act { request, jobs: vec![job], action, by: user("u1") }).unwrap();
    }

    /// Returns the jobs that start, and has their nodes say that they are ready.
    fn schedule(&mut self) -> Vec<JobId> {
        if self.scheduler.is_due(self.now()) {
            self.apply(Event::Tick).unwrap();
            assert!(!self.scheduler.is_due(self.now()), "a tick does all that is due");
        }
        let plan = self.scheduler.plan(&self.live, self.now());
        let started: Vec<JobId> = plan.starts.iter().map(|start| start.job).collect();
        self.apply(Event::Plan(plan)).unwrap();
        for &job in &started {
            assert_eq!(self.state(job), JobState::Running, "a fresh plan is carried out whole");
            self.record(job).nodes().iter().for_each(|node| self.ready(node, job));
        }
        started
    }

    fn ready(&mut self, node: &Name, job: JobId) {
        let (attempt, address) = (self.attempt(job), "host:1".parse().unwrap());
        self.apply(Event::Ready { node: node.clone(), attempt, address }).unwrap();
    }

    fn tell(&mut self, node: &Name, job: JobId, outcome: Outcome) {
        self.apply(Event::Ended(vec![(node.clone(), self.attempt(job), outcome)])).unwrap();
    }

    fn outcome(&self, state: JobState) -> Outcome {
        Outcome { reason: None, ..Outcome::unmeasured(state, "", self.now()) }
    }

    fn end_as(&mut self, job: JobId, state: JobState) {
        self.record(job).nodes().iter().for_each(|node| self.tell(node, job, self.outcome(state)));
    }

    fn end(&mut self, job: JobId) {
        self.end_as(job, JobState::Completed);
    }

    fn record(&self, job: JobId) -> JobRecord {
        self.scheduler.jobs()[&job].record.clone()
    }

    fn attempt(&self, job: JobId) -> AttemptId {
        self.record(job).attempt_id()
    }

    fn state(&self, job: JobId) -> JobState {
        self.record(job).state
    }

    /// Such as `a:4 b:2`.
    fn layout(&self, job: JobId) -> String {
        let shares = self
            .record(job)
            .shares
            .into_iter()
            .map(|share| format!("{}:{}", share.node, share.tasks));
        shares.collect::<Vec<_>>().join(" ")
    }

    fn slots(&self, node: &str, job: JobId) -> Vec<u32> {
        self.scheduler.nodes()[&name(node)].holdings[&job]
            .cpu_slots
            .iter()
            .cloned()
            .flatten()
            .collect()
    }

    fn reason(&self, job: JobId) -> String {
        self.scheduler.outlook(&self.live, self.now()).reasons[&job].to_string()
    }

    fn estimates(&self) -> HashMap<JobId, Timestamp> {
        self.scheduler.forecast(&self.live, self.now()).starts()
    }

    fn holders(&self) -> Vec<JobId> {
        self.scheduler
            .jobs()
            .iter()
            .filter(|(_, job)| job.run.is_some())
            .map(|(&id, _)| id)
            .collect()
    }
}
