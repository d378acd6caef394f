use anthill_protocol::job::Usage;
use anthill_protocol::request::Closure;

use super::*;

#[test]
fn only_the_node_that_held_an_attempt_can_end_it() {
    let mut story = Story::with_nodes(&["a", "b"]);
    let job = story.submit(cpus(1));
    story.schedule();
    story.tell(&name("b"), job, story.outcome(JobState::Completed));
    assert_eq!(story.state(job), JobState::Running);
}

#[test]
fn a_node_that_lost_its_disk_is_not_sent_old_launches() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(cpus(1));
    story.schedule();
    story.join("a", inventory(1));
    assert_eq!(story.state(job), JobState::Running);
    story.join("a", inventory(2));
    assert_eq!((story.state(job), story.holders()), (JobState::NodeFail, vec![]));
}

#[test]
fn only_a_job_that_asked_is_run_again_when_its_node_is_silent_or_down() {
    let mut story = Story::with_nodes(&["a"]);
    let [once, again] =
        [None, Some(true)].map(|requeue| story.submit(Resources { requeue, ..cpus(1) }));
    story.schedule();
    let first = story.attempt(again);
    let silent = Event::Silent([once, again].map(|job| (name("a"), story.attempt(job))).into());
    story.apply(silent.clone()).unwrap();
    assert_eq!([once, again].map(|job| story.state(job)), [JobState::Running, JobState::Pending]);

    story.schedule();
    story.apply(silent).unwrap();
    story
        .apply(Event::Ended(vec![(name("a"), first, story.outcome(JobState::Completed))]))
        .unwrap();
    assert_eq!(story.state(again), JobState::Running, "news of attempt 1 is not news of attempt 2");

    let down = Closure { is_down: true, reason: String::new() };
    story.apply(Event::Close(name("a"), Some(down))).unwrap();
    assert_eq!([once, again].map(|job| story.state(job)), [JobState::NodeFail, JobState::Pending]);
    assert_eq!(story.schedule(), []);
}

#[test]
fn a_wide_job_ends_for_the_real_cause_whichever_node_tells_first() {
    for order in [["a", "b"], ["b", "a"]] {
        let mut story = Story::with_nodes(&["a", "b"]);
        let job = story.submit(tasks(2, Some(2)));
        story.schedule();
        for node in order {
            assert_eq!(story.state(job), JobState::Running);
            let usage =
                Usage { cpu_seconds: Some(2.0), memory_peak_bytes: Some(5), ..Usage::default() };
            let state = if node == "b" { JobState::OutOfMemory } else { JobState::Failed };
            story.tell(&name(node), job, Outcome { usage, ..story.outcome(state) });
        }
        let JobRecord { state, usage, .. } = story.record(job);
        assert_eq!(
            (state, usage.cpu_seconds, usage.memory_peak_bytes),
            (JobState::OutOfMemory, Some(4.0), Some(5))
        );
    }
}

#[test]
fn a_job_that_breaks_every_node_is_held_before_it_has_drained_them_all() {
    let mut story = Story::with_nodes(&["a", "b", "c", "d"]);
    let job = story.submit(cpus(1));
    while story.schedule() == [job] {
        story.tell(
            &story.record(job).nodes()[0],
            job,
            Outcome::not_started("the prolog failed".into(), story.now()),
        );
    }
    assert_eq!(
        story.record(job).reason.unwrap(),
        "held after 3 failed launches; on c, the prolog failed"
    );
    assert_eq!(story.scheduler.nodes().values().filter(|node| node.closure.is_some()).count(), 3);
}

#[test]
fn a_process_that_cannot_be_killed_drains_its_node_and_its_job_is_not_run_again() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(cpus(1));
    story.schedule();
    let (fault, started_at) = (Some("stuck".into()), Some(story.now()));
    story.tell(&name("a"), job, Outcome { fault, started_at, ..story.outcome(JobState::Timeout) });
    assert_eq!(story.state(job), JobState::Timeout);
    assert_eq!(story.scheduler.nodes()[&name("a")].closure.as_ref().unwrap().reason, "stuck");
}

#[test]
fn after_a_recovery_nothing_starts_that_may_have_run() {
    let mut story = Story::with_nodes(&["a"]);
    let [runs, vanished, ended] = [(); 3].map(|()| story.submit(cpus(1)));
    story.schedule();
    let [began, waits] = [(); 2].map(|()| story.submit(cpus(1)));
    let finished = vec![(ended, JobState::Completed)];
    story.apply(Event::Recovered { highest_job: JobId::new(9), finished }).unwrap();
    assert_eq!(story.schedule(), []);

    let held = [runs, began].map(|job| AttemptId { job, number: 1 }).into();
    story.apply(Event::Found { node: name("a"), held }).unwrap();
    assert_eq!(story.holders(), [runs, began]);
    assert_eq!(story.state(vanished), JobState::NodeFail);
    story.act(Action::Release, waits);
    assert_eq!(story.schedule(), [waits]);
    assert_eq!(story.submit(cpus(1)), JobId::new(1_000_001));
    let lost = [JobId::new(7), JobId::new(5_000_001), waits].map(|id| story.scheduler.has_lost(id));
    assert_eq!(lost, [true, true, false]);
}
