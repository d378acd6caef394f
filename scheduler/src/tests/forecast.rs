//! Start estimates, against what then happens with a pass every second.

use super::*;
use crate::forecast::{MAX_TASKS_OF_AN_ARRAY, MAX_WAITING_JOBS};

fn lasting(count: u32, seconds: u64) -> Resources {
    Resources { time_seconds: Some(seconds), ..cpus(count) }
}

fn array(indexes: &str, resources: Resources) -> JobSpec {
    JobSpec { array: Some(indexes.parse().unwrap()), ..spec(resources) }
}

fn second(count: u64) -> Timestamp {
    Timestamp::from_second(count as i64).unwrap()
}

#[test]
fn a_job_behind_a_throttled_array_is_told_when_the_whole_array_is_through() {
    let mut story = Story::with_nodes(&["a"]);
    let tasks = story.try_submit("u1", array("1-4%2", lasting(2, 20))).unwrap();
    story.schedule();
    let behind = story.submit(lasting(4, 20));
    let starts = story.estimates();
    assert_eq!([tasks.task(4), behind].map(|job| starts[&job]), [second(20), second(40)]);
}

#[test]
fn a_job_that_waits_for_one_node_does_not_put_off_the_estimates_on_another() {
    let mut story = Story::with_nodes(&["a", "b"]);
    let on = |node, seconds| Resources { on: [name(node)].into(), ..lasting(4, seconds) };
    story.submit(on("a", 8 * HOUR));
    story.submit(on("b", 120));
    story.schedule();
    let pinned = story.submit(on("a", 60));
    let anywhere = story.submit(lasting(4, 600));
    let starts = story.estimates();
    assert_eq!([pinned, anywhere].map(|job| starts[&job]), [hour(8), second(120)]);
}

#[test]
fn memory_that_running_jobs_use_comes_back_and_that_of_other_programs_does_not() {
    let mut story = Story::with_nodes(&["a"]);
    let needing = |gib| Resources { memory_bytes: Some(gib * GIB), ..lasting(1, 60) };
    story.submit(needing(4));
    story.schedule();
    story.live.get_mut(&name("a")).unwrap().memory_available_bytes = Some(GIB);
    let jobs = [5, 6].map(|gib| story.submit(needing(gib)));
    let starts = story.estimates();
    assert_eq!(jobs.map(|job| starts.get(&job).copied()), [Some(second(60)), None]);
}

#[test]
fn an_array_too_long_to_copy_gives_the_jobs_behind_it_no_early_estimate() {
    let mut story = Story::default();
    story.join("a", Inventory { offered_cpus: 100, numa_cpus: Vec::new(), ..inventory(1) });
    let long = array(&format!("1-{}", MAX_WAITING_JOBS - 1), lasting(1, 10));
    let long = story.try_submit("u1", long).unwrap();
    let behind = story.submit(lasting(100, 10));
    assert_eq!(story.estimates()[&behind], second(200));

    story.submit(lasting(100, 10));
    let starts = story.estimates();
    assert_eq!(starts.len(), MAX_TASKS_OF_AN_ARRAY);
    assert_eq!(starts[&long.task(MAX_TASKS_OF_AN_ARRAY as u32)], second(40));
}

#[test]
fn a_forecast_that_runs_out_of_effort_is_right_as_far_as_it_goes() {
    let mut story = Story::with_nodes(&["a"]);
    let tasks = story.try_submit("u1", array("0-1999", lasting(4, 10))).unwrap();
    let starts = story.estimates();
    assert!((50..500).contains(&starts.len()), "{}", starts.len());
    for index in 0..starts.len() as u32 {
        assert_eq!(starts[&tasks.task(index)], second(10 * u64::from(index)));
    }
}
