//! Placement by workload class and by data locality.

use anthill_protocol::job::placement::{PlacementReason, WorkloadClass};
use anthill_protocol::job::{Delays, Usage};

use super::*;

fn of_kind(kind: WorkloadClass) -> Resources {
    Resources { kind: Some(kind), ..cpus(1) }
}

impl TestCluster {
    fn place(&mut self, resources: Resources) -> (String, PlacementReason) {
        let job = self.submit(resources);
        assert_eq!(self.schedule(), [job]);
        (self.layout(job), self.record(job).placement.unwrap().reason)
    }

    /// Advances ten seconds, then completes the job with this usage.
    fn end_with(&mut self, job: JobId, usage: Usage, delays: Delays) {
        self.second += 10;
        let outcome = Outcome {
            usage,
            delays,
            has_correct_weights: true,
            ..self.outcome(JobState::Completed)
        };
        self.report_end(&self.record(job).nodes()[0], job, outcome);
    }
}

#[test]
fn contending_jobs_are_spread_and_complementary_jobs_paired_unless_disabled() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c"]);
    cluster.place(Resources { on: [name("c")].into(), ..cpus(3) });
    cluster.place(Resources { on: [name("a")].into(), ..of_kind(WorkloadClass::Io) });
    assert_eq!(
        cluster.place(of_kind(WorkloadClass::Cpu)),
        ("a:1".into(), PlacementReason::Beside(WorkloadClass::Io))
    );
    cluster.place(cpus(1));
    assert_eq!(cluster.place(of_kind(WorkloadClass::Io)), ("b:1".into(), PlacementReason::Apart));
    assert_eq!(cluster.place(of_kind(WorkloadClass::Io)), ("a:1".into(), PlacementReason::Crowded));
    let mut policy = cluster.scheduler.rules().policy;
    policy.places_by_kind = false;
    cluster.change_rules(RuleChange::Policy(policy));
    assert_eq!(cluster.place(of_kind(WorkloadClass::Io)), ("a:1".into(), PlacementReason::Fullest));
}

#[test]
fn a_kind_is_learned_for_that_users_job_alone() {
    let used = |cpu_seconds, memory, written| Usage {
        cpu_seconds: Some(cpu_seconds),
        memory_peak_bytes: Some(memory),
        written_bytes: Some(written),
        ..Usage::default()
    };
    let waiting = |io_seconds, mpi_seconds| Delays { io_seconds, mpi_seconds, suspended_ms: 0 };
    for (usage, delays, kind) in [
        (used(9.0, 0, 0), waiting(0.5, 1.0), Some(WorkloadClass::Cpu)),
        (used(9.0, 2 * GIB, 0), waiting(0.0, 0.0), Some(WorkloadClass::Memory)),
        (used(3.0, 0, 0), waiting(6.0, 0.0), Some(WorkloadClass::Io)),
        (used(9.0, 0, GIB), waiting(0.0, 0.0), Some(WorkloadClass::Io)),
        (used(9.0, 0, 0), waiting(0.0, 5.0), Some(WorkloadClass::Communication)),
        (used(0.1, 0, 0), waiting(0.1, 0.0), None),
    ] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let first = cluster.submit(cpus(1));
        cluster.schedule();
        cluster.end_with(first, usage, delays);
        let again = ["u1", "u2"].map(|who| cluster.try_submit(who, spec(cpus(1))).unwrap());
        cluster.schedule();
        assert_eq!(again.map(|job| cluster.record(job).placement.unwrap().kind), [kind, None]);
    }
}

#[test]
fn a_kind_learned_from_undercounted_mpi_time_is_ignored_until_relearned() {
    for (mpi_seconds, kind) in [(1.0, None), (5.0, Some(WorkloadClass::Communication))] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let usage = Usage { cpu_seconds: Some(9.0), ..Usage::default() };
        let first = cluster.submit(cpus(1));
        cluster.schedule();
        cluster.second += 10;
        let delays = Delays { mpi_seconds, ..Delays::default() };
        let by_first_release = Outcome { usage, delays, ..cluster.outcome(JobState::Completed) };
        cluster.report_end(&name("a"), first, by_first_release);

        let replayed = cluster.submit(cpus(1));
        let start = Start::new(replayed, 1, vec![(name("a"), 1)], PlacementReason::Fullest);
        cluster.apply(Event::Plan(Plan { starts: vec![start], ..Plan::default() })).unwrap();
        let second = cluster.submit(cpus(1));
        cluster.schedule();
        cluster.end_with(second, usage, Delays::default());
        let third = cluster.submit(cpus(1));
        cluster.schedule();
        let kind_of = |job| cluster.record(job).placement.unwrap().kind;
        assert_eq!(kind_of(replayed), kind.or(Some(WorkloadClass::Cpu)));
        assert_eq!([kind_of(second), kind_of(third)], [kind, Some(WorkloadClass::Cpu)]);
    }
}

#[test]
fn a_job_goes_where_most_was_written_even_after_that_job_is_archived() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c"]);
    let array = Some("1-3".parse().unwrap());
    let maps = cluster.try_submit("u1", JobSpec { array, ..spec(cpus(4)) }).unwrap();
    let reduce = cluster.submit(Resources { near: Some(maps), priority: -9, ..cpus(1) });
    cluster.schedule();
    for (index, bytes) in [(1, 10), (2, 20), (3, 500)] {
        cluster.end_with(
            maps.task(index),
            Usage { written_bytes: Some(bytes), ..Usage::default() },
            Delays::default(),
        );
        cluster.apply(Event::Archived(vec![maps.task(index), maps])).unwrap();
    }
    assert_eq!((cluster.schedule(), cluster.layout(reduce)), (vec![reduce], "c:1".into()));
    cluster.end(reduce);
    assert!(cluster.scheduler.followers.is_empty());
}

#[test]
fn the_wait_for_preferred_nodes_is_bounded_and_holds_up_nobody() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "down"]);
    cluster.live.remove(&name("down"));
    let preferring = |node| Resources { prefer: [name(node)].into(), ..cpus(1) };
    cluster.place(Resources { on: [name("b")].into(), ..cpus(4) });
    let waits = cluster.submit(preferring("b"));
    assert_eq!(cluster.place(preferring("down")), ("a:1".into(), PlacementReason::NotPreferred(0)));
    cluster.second = 299;
    assert_eq!(cluster.schedule(), []);
    cluster.second = 300;
    assert_eq!((cluster.schedule(), cluster.layout(waits)), (vec![waits], "a:1".into()));
}
