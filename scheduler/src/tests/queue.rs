use anthill_protocol::resources::{Dependency, Signal};

use super::*;

fn after(text: &str) -> JobSpec {
    JobSpec { after: Dependency::parse_list(text).unwrap(), ..spec(cpus(1)) }
}

#[test]
fn a_repeated_request_takes_effect_once_even_after_its_job_is_archived() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(cpus(1));
    let submission = story.log.last().unwrap().1.clone();
    story.schedule();
    story.act(Action::Signal(Signal { number: 10, to_script: false }), job);
    story.apply(story.log.last().unwrap().1.clone()).unwrap();
    assert_eq!(story.scheduler.jobs()[&job].steering().unwrap().signals.len(), 1);
    story.end(job);
    story.apply(Event::Archived(vec![job])).unwrap();
    assert_eq!(story.apply(submission), Ok(Some(job)));
    assert!(story.scheduler.jobs().is_empty());
}

#[test]
fn an_array_keeps_to_its_throttle_and_ends_with_its_tasks() {
    let mut story = Story::with_nodes(&["a"]);
    let array = story
        .try_submit("u1", JobSpec { array: Some("0,5,9%2".parse().unwrap()), ..spec(cpus(1)) })
        .unwrap();
    let [on_all, on_one] =
        ["any:1", "1_5"].map(|text| story.try_submit("u1", after(text)).unwrap());
    assert_eq!(story.schedule(), [array.task(0), array.task(5)]);
    assert!(story.reason(array.task(9)).ends_with("runs 2 at a time"));
    story.end(array.task(5));
    assert_eq!(story.schedule(), [array.task(9), on_one]);
    story.end_as(array.task(0), JobState::Timeout);
    assert_eq!(story.reason(on_all), "waiting for job 1 to end");
    story.end(array.task(9));
    assert_eq!(story.record(array).reason.unwrap(), "1 of its 3 tasks did not complete");
    assert_eq!(story.schedule(), [on_all]);
}

#[test]
fn a_dependency_that_cannot_be_met_cancels_the_whole_chain() {
    let mut story = Story::with_nodes(&["a"]);
    let first = story.submit(cpus(1));
    let chain: Vec<JobId> =
        (1..20_000).map(|id| story.try_submit("u1", after(&id.to_string())).unwrap()).collect();
    let rescue = story.try_submit("u1", after("failed:20000")).unwrap();
    assert_eq!(story.schedule(), [first]);
    story.end_as(first, JobState::Failed);
    assert!(chain.iter().all(|&job| story.state(job) == JobState::Cancelled));
    assert_eq!(
        story.record(chain[0]).reason.unwrap(),
        "it waited for job 1 to complete, which it did not"
    );
    assert_eq!(story.schedule(), [rescue]);

    story.apply(Event::Archived(vec![first])).unwrap();
    let late = story.try_submit("u1", after("ok:1")).unwrap();
    assert_eq!(story.state(late), JobState::Cancelled, "it failed while this was on its way");
}

#[test]
fn a_held_job_waits_for_its_release_and_its_dependencies_both() {
    let mut story = Story::with_nodes(&["a"]);
    let first = story.submit(cpus(1));
    let [released, held] =
        [(); 2].map(|()| story.try_submit("u1", JobSpec { is_held: true, ..after("1") }).unwrap());
    story.act(Action::Release, released);
    assert_eq!(story.schedule(), [first]);
    story.end(first);
    assert_eq!(story.schedule(), [released]);
    story.act(Action::Release, held);
    assert_eq!(story.schedule(), [held]);
}

#[test]
fn an_arrays_tasks_share_their_request_and_command_also_after_a_snapshot() {
    use anthill_protocol::codec;
    let mut story = Story::with_nodes(&["a"]);
    let array = JobSpec { array: Some("1-2".parse().unwrap()), ..spec(cpus(1)) };
    let id = story.try_submit("u1", array).unwrap();
    let restored: Scheduler = codec::decode(&codec::encode(&story.scheduler)).unwrap();
    for scheduler in [&story.scheduler, &restored] {
        let [first, second] = [1, 2].map(|index| &scheduler.jobs()[&id.task(index)].record);
        assert!(Arc::ptr_eq(&first.resources, &second.resources));
        assert!(Arc::ptr_eq(&first.command, &second.command));
    }
}
