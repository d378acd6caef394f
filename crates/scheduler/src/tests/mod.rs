//! Scenario tests that drive the scheduler in virtual time.

mod affinity;
mod attempts;
mod budgets;
mod choices;
mod dependencies;
mod dry_run;
mod forecast;
mod free_starts;
mod offers;
mod placement;
mod policy;
mod predictions;
mod properties;
mod qos;
mod queue;
mod remediation;
mod reservation_limits;
mod reservation_properties;
mod reservations;
mod reused_names;
mod settlement;
mod sharing;
mod thresholds;
mod updates;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anthill_protocol::config::rules::{Partition, Preemption, RuleChange};
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobRecord, JobSpec, JobState, Outcome, Program};
use anthill_protocol::node::Inventory;
use anthill_protocol::reservation::{ReservationRequest, ReservationResources, ReservationUpdate};
use anthill_protocol::rpc::request::JobAction;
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

fn lasting(count: u32, seconds: u64) -> Resources {
    Resources { time_seconds: Some(seconds), ..cpus(count) }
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

/// Builds a request for `cpus` CPUs of one node, or for the whole node if that is `None`.
fn reservation_request(from_hour: u64, until_hour: u64, cpus: Option<u32>) -> ReservationRequest {
    let periods = vec![(hour(from_hour), hour(until_hour))];
    ReservationRequest {
        periods,
        extent: ReservationResources { cpus, ..ReservationResources::default() },
        ..ReservationRequest::default()
    }
}

fn within(reservation: JobId, resources: Resources) -> Resources {
    Resources { reservation: Some(reservation), ..resources }
}

/// A node with 4 CPUs in two NUMA domains, 8 GiB of memory and 2 GPUs.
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

/// A scheduler with simulated nodes, a virtual clock and a log of the applied events.
#[derive(Default)]
struct TestCluster {
    scheduler: Scheduler,
    live: BTreeMap<Name, LiveNode>,
    log: Vec<(u64, Event)>,
    second: u64,
}

impl TestCluster {
    fn with_nodes(names: &[&str]) -> Self {
        let mut cluster = Self::default();
        for node in names.iter() {
            cluster.join(node, inventory(1));
        }
        cluster
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_second(self.second as i64).unwrap()
    }

    fn apply(&mut self, event: Event) -> EventResult {
        self.log.push((self.second, event.clone()));
        let revision = Revision { epoch: 0, index: self.log.len() as u64 };
        self.scheduler.apply(EventStamp { revision, at: self.now() }, event).0
    }

    fn join(&mut self, node: &str, inventory: Inventory) {
        let inventory = inventory.into();
        let is_workstation = node == "desk";
        self.apply(Event::Joined { node: name(node), inventory, is_workstation }).unwrap();
        self.live.insert(name(node), LiveNode::default());
    }

    fn change_rules(&mut self, rule_change: RuleChange) {
        self.apply(Event::Rule(rule_change)).unwrap();
    }

    /// Adds a higher-tier partition, `urgent`, whose jobs preempt those of the default partition in
    /// the given way.
    fn add_urgent_partition(&mut self, preemption: Preemption) {
        self.change_rules(RuleChange::Partition(
            "default".into(),
            Some(Partition { preemption, ..Partition::default() }),
        ));
        self.change_rules(RuleChange::Partition(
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

    fn try_reserve(
        &mut self,
        who: &str,
        reservation_request: ReservationRequest,
    ) -> Result<JobId, String> {
        let request = RandomId(self.log.len() as u64);
        let user = user(who);
        let reply = self.apply(Event::Reserve {
            request,
            user,
            reservation_request: reservation_request.into(),
            guest_uids: BTreeMap::new(),
            role: Some(role_of(who)),
        });
        reply.map(Option::unwrap).map_err(|refusal| refusal.to_string())
    }

    fn update_reservation(
        &mut self,
        reservation: JobId,
        change: ReservationUpdate,
    ) -> Result<(), String> {
        self.update_reservation_as("u1", reservation, change)
    }

    fn update_reservation_as(
        &mut self,
        who: &str,
        reservation: JobId,
        change: ReservationUpdate,
    ) -> Result<(), String> {
        let request = RandomId(self.log.len() as u64);
        let role = Some(role_of(who));
        let reply = self.apply(Event::UpdateReservation {
            request,
            by: user(who),
            reservation,
            change,
            role,
            if_sequence: None,
        });
        reply.map(drop).map_err(|refusal| refusal.to_string())
    }

    fn act(&mut self, action: JobAction, job: JobId) {
        let request = RandomId(self.log.len() as u64);
        self.apply(Event::Act { request, jobs: vec![job], action, by: user("u1") }).unwrap();
    }

    /// Runs a scheduling pass, reports each started job's nodes as ready, and returns the started
    /// jobs.
    fn schedule(&mut self) -> Vec<JobId> {
        if self.scheduler.is_tick_due(self.now()) {
            self.apply(Event::Tick).unwrap();
            assert!(!self.scheduler.is_tick_due(self.now()), "a tick does all that is due");
        }
        let plan = self.scheduler.plan(&self.live, self.now());
        let started: Vec<JobId> = plan.starts.iter().map(|start| start.job).collect();
        self.apply(Event::Plan(plan)).unwrap();
        for &job in &started {
            assert_eq!(self.state(job), JobState::Running, "a fresh plan is carried out whole");
            for node in self.record(job).nodes().iter() {
                self.ready(node, job);
            }
        }
        started
    }

    fn ready(&mut self, node: &Name, job: JobId) {
        let attempt = self.attempt(job);
        let address = "host:1".parse().unwrap();
        self.apply(Event::Ready { node: node.clone(), attempt, address }).unwrap();
    }

    fn report_end(&mut self, node: &Name, job: JobId, outcome: Outcome) {
        self.apply(Event::Ended(vec![(node.clone(), self.attempt(job), outcome)])).unwrap();
    }

    fn outcome(&self, state: JobState) -> Outcome {
        Outcome { reason: None, ..Outcome::unmeasured(state, "", self.now()) }
    }

    fn end_as(&mut self, job: JobId, state: JobState) {
        for node in self.record(job).nodes().iter() {
            self.report_end(node, job, self.outcome(state));
        }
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

    /// Formats the job's nodes and task counts, such as `a:4 b:2`.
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
        self.scheduler.pending_reasons(&self.live, self.now()).reasons[&job].to_string()
    }

    fn estimates(&self) -> HashMap<JobId, Timestamp> {
        self.scheduler.forecast(&self.live, self.now()).starts()
    }

    fn allocated_jobs(&self) -> Vec<JobId> {
        self.scheduler
            .jobs()
            .iter()
            .filter(|(_, job)| job.run.is_some())
            .map(|(&id, _)| id)
            .collect()
    }
}
