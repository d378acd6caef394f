//! How a job's attempts start, end and are retried.

use anthill_protocol::job::Usage;
use anthill_protocol::rpc::request::DrainState;

use super::*;

#[test]
fn only_the_node_that_held_an_attempt_can_end_it() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let job = cluster.submit(cpus(1));
    cluster.schedule();
    cluster.report_end(&name("b"), job, cluster.outcome(JobState::Completed));
    assert_eq!(cluster.state(job), JobState::Running);
}

#[test]
fn a_node_that_lost_its_disk_is_not_sent_old_launches() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(1));
    cluster.schedule();
    cluster.join("a", inventory(1));
    assert_eq!(cluster.state(job), JobState::Running);
    cluster.join("a", inventory(2));
    assert_eq!((cluster.state(job), cluster.allocated_jobs()), (JobState::NodeFail, vec![]));
}

#[test]
fn only_a_job_that_asked_is_run_again_when_its_node_is_silent_or_down() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let [once, again] =
        [None, Some(true)].map(|requeue| cluster.submit(Resources { requeue, ..cpus(1) }));
    cluster.schedule();
    let first = cluster.attempt(again);
    let silent = Event::Silent([once, again].map(|job| (name("a"), cluster.attempt(job))).into());
    cluster.apply(silent.clone()).unwrap();
    assert_eq!([once, again].map(|job| cluster.state(job)), [JobState::Running, JobState::Pending]);

    cluster.schedule();
    cluster.apply(silent).unwrap();
    cluster
        .apply(Event::Ended(vec![(name("a"), first, cluster.outcome(JobState::Completed))]))
        .unwrap();
    assert_eq!(
        cluster.state(again),
        JobState::Running,
        "news of attempt 1 is not news of attempt 2"
    );

    let down = DrainState { is_down: true, reason: String::new() };
    cluster.apply(Event::SetDrainState(name("a"), Some(down))).unwrap();
    assert_eq!(
        [once, again].map(|job| cluster.state(job)),
        [JobState::NodeFail, JobState::Pending]
    );
    assert_eq!(cluster.schedule(), []);
}

#[test]
fn a_multi_node_job_ends_with_the_root_cause_whichever_node_reports_first() {
    for order in [["a", "b"], ["b", "a"]] {
        let mut cluster = TestCluster::with_nodes(&["a", "b"]);
        let job = cluster.submit(tasks(2, Some(2)));
        cluster.schedule();
        for node in order {
            assert_eq!(cluster.state(job), JobState::Running);
            let usage =
                Usage { cpu_seconds: Some(2.0), memory_peak_bytes: Some(5), ..Usage::default() };
            let state = if node == "b" { JobState::OutOfMemory } else { JobState::Failed };
            cluster.report_end(&name(node), job, Outcome { usage, ..cluster.outcome(state) });
        }
        let JobRecord { state, usage, .. } = cluster.record(job);
        assert_eq!(
            (state, usage.cpu_seconds, usage.memory_peak_bytes),
            (JobState::OutOfMemory, Some(4.0), Some(5))
        );
    }
}

#[test]
fn a_job_that_breaks_every_node_is_held_before_it_has_drained_them_all() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c", "d"]);
    let job = cluster.submit(cpus(1));
    while cluster.schedule() == [job] {
        cluster.report_end(
            &cluster.record(job).nodes()[0],
            job,
            Outcome::not_started("the prolog failed".into(), cluster.now()),
        );
    }
    assert_eq!(
        cluster.record(job).reason.unwrap(),
        "held after 3 failed launches; on c, the prolog failed"
    );
    assert_eq!(
        cluster.scheduler.nodes().values().filter(|node| node.drain_state.is_some()).count(),
        3
    );
}

#[test]
fn a_process_that_cannot_be_killed_drains_its_node_and_its_job_is_not_run_again() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(1));
    cluster.schedule();
    let fault = Some("stuck".into());
    let started_at = Some(cluster.now());
    cluster.report_end(
        &name("a"),
        job,
        Outcome { fault, started_at, ..cluster.outcome(JobState::Timeout) },
    );
    assert_eq!(cluster.state(job), JobState::Timeout);
    assert_eq!(cluster.scheduler.nodes()[&name("a")].drain_state.as_ref().unwrap().reason, "stuck");
}

#[test]
fn after_a_recovery_nothing_starts_that_may_have_run() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let [runs, vanished, ended] = [(); 3].map(|()| cluster.submit(cpus(1)));
    cluster.schedule();
    let [began, waits] = [(); 2].map(|()| cluster.submit(cpus(1)));
    let finished = vec![(ended, JobState::Completed)];
    cluster.apply(Event::Recovered { highest_job: JobId::new(9), finished }).unwrap();
    assert_eq!(cluster.schedule(), []);

    let held = [runs, began].map(|job| AttemptId { job, number: 1 }).into();
    cluster.apply(Event::Found { node: name("a"), held }).unwrap();
    assert_eq!(cluster.allocated_jobs(), [runs, began]);
    assert_eq!(cluster.state(vanished), JobState::NodeFail);
    cluster.act(JobAction::Release, waits);
    assert_eq!(cluster.schedule(), [waits]);
    assert_eq!(cluster.submit(cpus(1)), JobId::new(1_000_001));
    let lost =
        [JobId::new(7), JobId::new(5_000_001), waits].map(|id| cluster.scheduler.is_lost_job(id));
    assert_eq!(lost, [true, true, false]);
}
