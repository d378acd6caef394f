//! Compares start estimates with what really happens when a pass runs every second.

use anthill_protocol::config::rules::{Algorithm, EVERYONE, Limits, QueuePolicy};
use anthill_protocol::job::resources::{Dependency, DependencyCondition};
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::planner::forecast::{MAX_TASKS_PER_ARRAY, MAX_WAITING_JOBS};

const NODES: [&str; 3] = ["a", "b", "c"];

fn array(indexes: &str, resources: Resources) -> JobSpec {
    JobSpec { array: Some(indexes.parse().unwrap()), ..spec(resources) }
}

fn second(count: u64) -> Timestamp {
    Timestamp::from_second(count as i64).unwrap()
}

impl TestCluster {
    /// Applies everything that happens in the current second, and returns the jobs that start in
    /// it.
    fn settle_this_second(&mut self) -> Vec<JobId> {
        let mut started = Vec::new();
        for _ in 0..100 {
            for id in self.allocated_jobs() {
                let job = &self.scheduler.jobs()[&id];
                let limit = job.record.resources.time_seconds.filter(|_| !id.is_reservation());
                let elapsed = job.record.elapsed_seconds(self.now()).unwrap();
                if job.is_stopping() {
                    self.end_as(id, JobState::Cancelled);
                } else if limit.is_some_and(|limit| elapsed >= limit as f64) {
                    self.end(id);
                }
            }
            if self.scheduler.is_tick_due(self.now()) {
                self.apply(Event::Tick).unwrap();
            } else if self.scheduler.plan(&self.live, self.now()).is_empty() {
                return started;
            } else {
                started.extend(self.schedule());
            }
        }
        panic!("the queue does not settle: {:?}", &self.log[self.log.len() - 4..]);
    }
}

#[test]
fn a_job_behind_a_throttled_array_is_estimated_to_start_after_the_whole_array() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let tasks = cluster.try_submit("u1", array("1-4%2", lasting(2, 20))).unwrap();
    cluster.schedule();
    let behind = cluster.submit(lasting(4, 20));
    let starts = cluster.estimates();
    assert_eq!([tasks.task(4), behind].map(|job| starts[&job]), [second(20), second(40)]);
}

#[test]
fn a_job_that_waits_for_one_node_does_not_put_off_the_estimates_on_another() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let on = |node, seconds| Resources { on: [name(node)].into(), ..lasting(4, seconds) };
    cluster.submit(on("a", 8 * HOUR));
    cluster.submit(on("b", 120));
    cluster.schedule();
    let pinned = cluster.submit(on("a", 60));
    let anywhere = cluster.submit(lasting(4, 600));
    let starts = cluster.estimates();
    assert_eq!([pinned, anywhere].map(|job| starts[&job]), [hour(8), second(120)]);
}

#[test]
fn memory_that_running_jobs_use_comes_back_and_that_of_other_programs_does_not() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let needing = |gib| Resources { memory_bytes: Some(gib * GIB), ..lasting(1, 60) };
    cluster.submit(needing(4));
    cluster.schedule();
    cluster.live.get_mut(&name("a")).unwrap().memory_available_bytes = Some(GIB);
    let jobs = [5, 6].map(|gib| cluster.submit(needing(gib)));
    let starts = cluster.estimates();
    assert_eq!(jobs.map(|job| starts.get(&job).copied()), [Some(second(60)), None]);
}

#[test]
fn an_array_too_long_to_copy_gives_the_jobs_behind_it_no_early_estimate() {
    let mut cluster = TestCluster::default();
    cluster.join("a", Inventory { offered_cpus: 100, numa_cpus: Vec::new(), ..inventory(1) });
    let long = array(&format!("1-{}", MAX_WAITING_JOBS - 1), lasting(1, 10));
    let long = cluster.try_submit("u1", long).unwrap();
    let behind = cluster.submit(lasting(100, 10));
    assert_eq!(cluster.estimates()[&behind], second(200));

    cluster.submit(lasting(100, 10));
    let starts = cluster.estimates();
    assert_eq!(starts.len(), MAX_TASKS_PER_ARRAY);
    assert_eq!(starts[&long.task(MAX_TASKS_PER_ARRAY as u32)], second(40));
}

#[test]
fn a_forecast_that_exhausts_its_budget_gives_only_correct_estimates() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let tasks = cluster.try_submit("u1", array("0-1999", lasting(4, 10))).unwrap();
    let starts = cluster.estimates();
    assert!((50..500).contains(&starts.len()), "{}", starts.len());
    for index in 0..starts.len() as u32 {
        assert_eq!(starts[&tasks.task(index)], second(10 * u64::from(index)));
    }
}

#[derive(Debug, Clone)]
enum Step {
    Submit(usize, Box<JobSpec>),
    Reserve(usize, u64, u64, Option<u32>),
    Wait(u64),
}

fn any_spec() -> impl Strategy<Value = JobSpec> {
    let size = (weighted(0.25, 1..=3_u32), 1..=4_u32, weighted(0.2, 1..=6_u64), 1..40_u64);
    let hosts = || weighted(0.15, prop::sample::subsequence(&NODES[..], 1..=2));
    let place = (hosts(), hosts(), weighted(0.15, 1..3_u64), prop::bool::weighted(0.15));
    let conditions = prop::sample::select(
        &[DependencyCondition::Ok, DependencyCondition::Any, DependencyCondition::Failed][..],
    );
    let order = (
        weighted(0.25, (2..6_u32, 1..4_u32)),
        weighted(0.2, (conditions, 1..8_u64)),
        weighted(0.1, 0..90_u64),
    );
    (size, place, order).prop_map(|(size, place, order)| {
        let (nodes, count, gib, seconds) = size;
        let (on, prefer, reservation, is_urgent) = place;
        let (tasks, after, not_before) = order;
        let names = |hosts: Option<Vec<&str>>| hosts.into_iter().flatten().map(name).collect();
        let resources = Resources {
            nodes,
            memory_bytes: gib.map(|gib| gib * GIB),
            on: names(on),
            prefer: names(prefer),
            prefer_seconds: Some(25),
            reservation: reservation.map(JobId::reservation),
            partition: if is_urgent { "urgent" } else { "default" }.into(),
            not_before: not_before.map(second),
            ..lasting(count, seconds)
        };
        let after = after.map(|(condition, id)| Dependency::new(condition, JobId::new(id)));
        JobSpec {
            array: tasks.map(|(tasks, throttle)| format!("1-{tasks}%{throttle}").parse().unwrap()),
            after: after.into_iter().collect(),
            ..spec(resources)
        }
    })
}

fn any_step() -> impl Strategy<Value = Step> {
    let booking = (0..3_usize, 0..120_u64, 10..60_u64, weighted(0.6, 1..=4_u32));
    prop_oneof![
        8 => (0..3_usize, properties::with_any_extras(any_spec())).prop_map(|(who, spec)| Step::Submit(who, spec.into())),
        2 => booking.prop_map(|(who, after, lasts, cpus)| Step::Reserve(who, after, lasts, cpus)),
        2 => (1..15_u64).prop_map(Step::Wait),
    ]
}

fn apply_step(cluster: &mut TestCluster, step: Step) {
    match step {
        Step::Submit(who, spec) => drop(cluster.try_submit(&format!("u{who}"), *spec)),
        Step::Reserve(who, after, lasts, cpus) => {
            let from = cluster.second + after;
            let periods = vec![(second(from), second(from + lasts))];
            drop(cluster.try_reserve(
                &format!("u{who}"),
                ReservationRequest { periods, ..reservation_request(0, 0, cpus) },
            ));
        }
        Step::Wait(seconds) => {
            for _ in 0..seconds {
                cluster.settle_this_second();
                cluster.second += 1;
            }
        }
    }
}

/// A time that is longer than anything in these tests can keep an idle cluster from starting a job.
const QUIET_SECONDS: u64 = 200;

fn actual_starts(cluster: &mut TestCluster) -> BTreeMap<JobId, Timestamp> {
    let waiting = cluster.scheduler.jobs().values().filter(|job| job.is_waiting());
    let mut waiting: BTreeSet<JobId> = waiting.map(|job| job.record.id).collect();
    let mut starts = BTreeMap::new();
    let mut last_busy = cluster.second;
    while !waiting.is_empty() && cluster.second < last_busy + QUIET_SECONDS {
        let started = cluster.settle_this_second().into_iter().filter(|job| waiting.remove(job));
        starts.extend(started.map(|job| (job, cluster.now())));
        waiting.retain(|job| !cluster.state(*job).is_finished());
        if !cluster.allocated_jobs().is_empty() {
            last_busy = cluster.second;
        }
        cluster.second += 1;
    }
    starts
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_time: 10_000, ..ProptestConfig::default() })]

    #[test]
    fn when_every_job_runs_to_its_limit_and_nothing_arrives_every_estimate_is_exact(
        algorithm in prop::sample::select(&[Algorithm::Fcfs, Algorithm::Easy, Algorithm::Default, Algorithm::Default][..]),
        preemption in prop::sample::select(&[Preemption::Off, Preemption::Suspend, Preemption::Requeue][..]),
        (max_jobs, max_cpus) in (weighted(0.3, 1..4_u32), weighted(0.3, 4..9_u32)),
        overdue_seconds in 20..200_u64,
        earlier_jobs in prop::sample::select(&[0, 0, 0, 19, 20][..]),
        moves in prop::collection::vec(any_step(), 1..25),
    ) {
        let mut cluster = TestCluster::with_nodes(&NODES);
        cluster.make_history("u1", earlier_jobs, 0);
        cluster.add_urgent_partition(preemption);
        cluster.add_extras();
        cluster.change_rules(RuleChange::Policy(QueuePolicy { algorithm, overdue_seconds, ..QueuePolicy::default() }));
        cluster.change_rules(RuleChange::User(EVERYONE.into(), Some(Limits { max_jobs, max_cpus, ..Limits::default() })));
        for step in moves {
            apply_step(&mut cluster, step);
        }
        let estimates = BTreeMap::from_iter(cluster.estimates());
        prop_assert_eq!(estimates, actual_starts(&mut cluster));
    }
}

#[test]
fn a_job_preempts_nobody_while_it_waits_for_the_nodes_that_it_prefers() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.add_urgent_partition(Preemption::Requeue);
    let urgent = |wanted| Resources { partition: "urgent".into(), ..wanted };
    cluster.submit(urgent(Resources { on: [name("a")].into(), ..cpus(4) }));
    let victim = cluster.submit(cpus(4));
    cluster.schedule();
    let job = cluster.submit(urgent(Resources { prefer: [name("a")].into(), ..cpus(4) }));
    cluster.settle_this_second();
    assert_eq!(cluster.record(victim).attempt, 1);
    assert_eq!(cluster.estimates()[&job], second(300));
}

#[test]
fn a_suspended_job_stays_so_while_an_urgent_one_clears_its_other_nodes() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.add_urgent_partition(Preemption::Suspend);
    let urgent = |wanted| Resources { partition: "urgent".into(), ..wanted };
    cluster.submit(cpus(4));
    cluster.submit(cpus(4));
    cluster.schedule();
    let first = cluster.submit(urgent(cpus(4)));
    assert_eq!(cluster.settle_this_second(), [first]);
    cluster.end(first);
    let wide = cluster.submit(urgent(tasks(8, Some(2))));
    assert_eq!(cluster.settle_this_second(), [wide]);
}
