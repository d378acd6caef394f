//! Dependencies on a job's start, and between the corresponding tasks of arrays.

use anthill_protocol::job::change::JobChange;
use anthill_protocol::job::resources::Dependency;

use super::*;

fn after(list: &str) -> JobSpec {
    JobSpec { after: Dependency::parse_list(list).unwrap(), ..spec(timed(1, 1)) }
}

fn array(indexes: &str, spec: JobSpec) -> JobSpec {
    JobSpec { array: Some(indexes.parse().unwrap()), ..spec }
}

#[test]
fn a_delay_counts_from_the_other_jobs_start_even_if_that_job_has_ended_since() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let first = cluster.submit(timed(1, 1));
    let [prompt, late] =
        ["started:1", "started:1+5"].map(|it| cluster.try_submit("u1", after(it)).unwrap());
    assert_eq!(cluster.reason(late), "waiting for job 1 to start, and then for 5m");
    cluster.second = 100;
    assert_eq!(cluster.estimates()[&late].as_second(), 400);
    assert_eq!([cluster.schedule(), cluster.schedule()], [[first], [prompt]]);
    cluster.second = 399;
    let later = cluster.try_submit("u1", after("started:1+5")).unwrap();
    let cancelled = cluster.try_submit("u1", after("started:1+9")).unwrap();
    cluster.act(JobAction::Cancel, cancelled);
    cluster.end_as(first, JobState::Failed);
    assert!(cluster.schedule().is_empty());
    assert_eq!(cluster.reason(late), "waiting for 5m to pass since job 1 started");
    cluster.second = 400;
    assert_eq!(cluster.schedule(), [late, later]);
    assert!(cluster.scheduler.delays.is_empty() && cluster.scheduler.dependents.is_empty());
}

#[test]
fn an_array_has_started_once_none_of_its_tasks_waits() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let tasks = cluster.try_submit("u1", array("1-2%1", spec(cpus(1)))).unwrap();
    let job = cluster.try_submit("u1", after("started:1")).unwrap();
    assert_eq!(cluster.schedule(), [tasks.task(1)]);
    assert!(cluster.schedule().is_empty());
    cluster.act(JobAction::Cancel, tasks.task(2));
    assert_eq!(cluster.schedule(), [job]);
}

#[test]
fn each_task_follows_its_corresponding_task_or_else_the_whole_array() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let first = cluster.try_submit("u1", array("1-4", spec(cpus(1)))).unwrap();
    cluster.schedule();
    cluster.end_as(first.task(4), JobState::Failed);
    cluster.apply(Event::Archived(vec![first.task(4)])).unwrap();
    let submission = Submission {
        unmatched: [first.task(5)].into(),
        ..Submission::new(RandomId(99), user("u1"), array("1-5", after("corresponding:1")))
    };
    let second = cluster.apply(Event::Submit(submission.into())).unwrap().unwrap();
    let reasons = [2, 5].map(|index| cluster.reason(second.task(index)));
    assert_eq!(reasons, ["waiting for job 1_2 to complete", "waiting for job 1 to complete"]);
    cluster.end(first.task(2));
    cluster.end_as(first.task(3), JobState::Failed);
    assert_eq!(cluster.schedule(), [second.task(2)]);
    cluster.end(first.task(1));
    assert_eq!(cluster.schedule(), [second.task(1)]);
    assert_eq!([3, 4, 5].map(|index| cluster.state(second.task(index))), [JobState::Cancelled; 3]);
    assert!(cluster.scheduler.dependents.is_empty());
}

#[test]
fn an_update_replaces_the_dependencies_of_tasks_and_sees_cycles_through_them() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let first = cluster.try_submit("u1", array("1-2", spec(cpus(1)))).unwrap();
    let second = cluster.try_submit("u1", array("1-2", after("corresponding:1"))).unwrap();
    let to = |list: &str| JobChange {
        after: Some(Dependency::parse_list(list).unwrap_or_default()),
        ..JobChange::default()
    };
    assert!(cluster.update("u1", first, to("2")).unwrap_err().contains("wait for itself"));
    cluster.update("u1", second, to("")).unwrap();
    cluster.update("u1", first, to("corresponding:2")).unwrap();
    assert_eq!(cluster.schedule(), [second.task(1), second.task(2)]);
    cluster.end(second.task(2));
    assert_eq!(cluster.schedule(), [first.task(2)]);
}

#[test]
fn an_arrays_tasks_may_depend_on_200_000_corresponding_tasks() {
    let cluster = TestCluster::with_nodes(&["a"]);
    let is_accepted = |indexes| {
        let spec = array(indexes, after(&format!("corresponding{}", ":1".repeat(200))));
        cluster.scheduler.check_submission(&Submission::new(RandomId(9), user("u1"), spec)).is_ok()
    };
    assert_eq!(["1-1000", "0-1000"].map(is_accepted), [true, false]);
}

#[test]
fn a_job_that_waits_for_anothers_start_still_waits_for_its_end() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let first = cluster.submit(timed(1, 1));
    let second = cluster.try_submit("u1", after("started:1,any:1,started:1+1")).unwrap();
    assert_eq!(cluster.schedule(), [first]);
    cluster.second = 60;
    assert_eq!(cluster.schedule(), []);
    cluster.end(first);
    assert_eq!(cluster.schedule(), [second]);
    assert!(cluster.scheduler.delays.is_empty() && cluster.scheduler.dependents.is_empty());
}
