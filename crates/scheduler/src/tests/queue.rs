//! Submission, dependencies, arrays and actions on queued jobs.

use anthill_protocol::job::resources::{Dependency, Signal};

use super::*;

fn after(text: &str) -> JobSpec {
    JobSpec { after: Dependency::parse_list(text).unwrap(), ..spec(cpus(1)) }
}

#[test]
fn a_repeated_request_takes_effect_once_even_after_its_job_is_archived() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(1));
    let submission = cluster.log.last().unwrap().1.clone();
    cluster.schedule();
    cluster.act(JobAction::Signal(Signal { number: 10, to_script: false }), job);
    cluster.apply(cluster.log.last().unwrap().1.clone()).unwrap();
    assert_eq!(cluster.scheduler.jobs()[&job].desired_state().unwrap().signals.len(), 1);
    cluster.end(job);
    cluster.apply(Event::Archived(vec![job])).unwrap();
    assert_eq!(cluster.apply(submission), Ok(Some(job)));
    assert!(cluster.scheduler.jobs().is_empty());
}

#[test]
fn an_array_keeps_to_its_throttle_and_ends_with_its_tasks() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let array = cluster
        .try_submit("u1", JobSpec { array: Some("0,5,9%2".parse().unwrap()), ..spec(cpus(1)) })
        .unwrap();
    let [on_all, on_one] =
        ["any:1", "1_5"].map(|text| cluster.try_submit("u1", after(text)).unwrap());
    assert_eq!(cluster.schedule(), [array.task(0), array.task(5)]);
    assert!(cluster.reason(array.task(9)).ends_with("run only 2 at a time"));
    cluster.end(array.task(5));
    assert_eq!(cluster.schedule(), [array.task(9), on_one]);
    cluster.end_as(array.task(0), JobState::Timeout);
    assert_eq!(cluster.reason(on_all), "waiting for job 1 to end");
    cluster.end(array.task(9));
    assert_eq!(cluster.record(array).reason.unwrap(), "1 of its 3 tasks did not complete");
    assert_eq!(cluster.schedule(), [on_all]);
}

#[test]
fn a_dependency_that_cannot_be_met_cancels_the_whole_chain() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let first = cluster.submit(cpus(1));
    let chain: Vec<JobId> =
        (1..20_000).map(|id| cluster.try_submit("u1", after(&id.to_string())).unwrap()).collect();
    let rescue = cluster.try_submit("u1", after("failed:20000")).unwrap();
    assert_eq!(cluster.schedule(), [first]);
    cluster.end_as(first, JobState::Failed);
    assert!(chain.iter().all(|&job| cluster.state(job) == JobState::Cancelled));
    assert_eq!(
        cluster.record(chain[0]).reason.unwrap(),
        "its dependency can never be met: it was waiting for job 1 to complete"
    );
    assert_eq!(cluster.schedule(), [rescue]);

    cluster.apply(Event::Archived(vec![first])).unwrap();
    let late = cluster.try_submit("u1", after("ok:1")).unwrap();
    assert_eq!(cluster.state(late), JobState::Cancelled, "it failed while this was on its way");
}

#[test]
fn a_held_job_waits_for_its_release_and_its_dependencies_both() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let first = cluster.submit(cpus(1));
    let [released, held] = [(); 2]
        .map(|()| cluster.try_submit("u1", JobSpec { is_held: true, ..after("1") }).unwrap());
    cluster.act(JobAction::Release, released);
    assert_eq!(cluster.schedule(), [first]);
    cluster.end(first);
    assert_eq!(cluster.schedule(), [released]);
    cluster.act(JobAction::Release, held);
    assert_eq!(cluster.schedule(), [held]);
}

#[test]
fn an_arrays_tasks_share_their_request_and_command_also_after_a_snapshot() {
    use anthill_protocol::encoding::codec;
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let array = JobSpec { array: Some("1-2".parse().unwrap()), ..spec(cpus(1)) };
    let id = cluster.try_submit("u1", array).unwrap();
    let restored: Scheduler = codec::decode(&codec::encode(&cluster.scheduler)).unwrap();
    for scheduler in [&cluster.scheduler, &restored] {
        let [first, second] = [1, 2].map(|index| &scheduler.jobs()[&id.task(index)].record);
        assert!(Arc::ptr_eq(&first.resources, &second.resources));
        assert!(Arc::ptr_eq(&first.command, &second.command));
    }
}
