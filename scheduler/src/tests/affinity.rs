use anthill_protocol::job::{Delays, Usage};
use anthill_protocol::placement::{Grounds, Kind};

use super::*;

fn of_kind(kind: Kind) -> Resources {
    Resources { kind: Some(kind), ..cpus(1) }
}

impl Story {
    fn place(&mut self, resources: Resources) -> (String, Grounds) {
        let job = self.submit(resources);
        assert_eq!(self.schedule(), [job]);
        (self.layout(job), self.record(job).placement.unwrap().grounds)
    }

    /// After ten seconds.
    fn end_with(&mut self, job: JobId, usage: Usage, delays: Delays) {
        self.second += 10;
        let outcome = Outcome {
            usage,
            delays,
            has_correct_weights: true,
            ..self.outcome(JobState::Completed)
        };
        self.tell(&self.record(job).nodes()[0], job, outcome);
    }
}

#[test]
fn rivals_are_kept_apart_and_complements_paired_unless_that_is_switched_off() {
    let mut story = Story::with_nodes(&["a", "b", "c"]);
    story.place(Resources { on: [name("c")].into(), ..cpus(3) });
    story.place(Resources { on: [name("a")].into(), ..of_kind(Kind::Io) });
    assert_eq!(story.place(of_kind(Kind::Cpu)), ("a:1".into(), Grounds::Beside(Kind::Io)));
    story.place(cpus(1));
    assert_eq!(story.place(of_kind(Kind::Io)), ("b:1".into(), Grounds::Apart));
    assert_eq!(story.place(of_kind(Kind::Io)), ("a:1".into(), Grounds::Crowded));
    let mut policy = story.scheduler.rules().policy;
    policy.places_by_kind = false;
    story.rule(Ruling::Policy(policy));
    assert_eq!(story.place(of_kind(Kind::Io)), ("a:1".into(), Grounds::Fullest));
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
        (used(9.0, 0, 0), waiting(0.5, 1.0), Some(Kind::Cpu)),
        (used(9.0, 2 * GIB, 0), waiting(0.0, 0.0), Some(Kind::Memory)),
        (used(3.0, 0, 0), waiting(6.0, 0.0), Some(Kind::Io)),
        (used(9.0, 0, GIB), waiting(0.0, 0.0), Some(Kind::Io)),
        (used(9.0, 0, 0), waiting(0.0, 5.0), Some(Kind::Communication)),
        (used(0.1, 0, 0), waiting(0.1, 0.0), None),
    ] {
        let mut story = Story::with_nodes(&["a"]);
        let first = story.submit(cpus(1));
        story.schedule();
        story.end_with(first, usage, delays);
        let again = ["u1", "u2"].map(|who| story.try_submit(who, spec(cpus(1))).unwrap());
        story.schedule();
        assert_eq!(again.map(|job| story.record(job).placement.unwrap().kind), [kind, None]);
    }
}

#[test]
fn a_kind_that_too_little_mpi_time_could_explain_is_not_trusted_until_it_is_learned_again() {
    for (mpi_seconds, kind) in [(1.0, None), (5.0, Some(Kind::Communication))] {
        let mut story = Story::with_nodes(&["a"]);
        let usage = Usage { cpu_seconds: Some(9.0), ..Usage::default() };
        let first = story.submit(cpus(1));
        story.schedule();
        story.second += 10;
        let delays = Delays { mpi_seconds, ..Delays::default() };
        let by_first_release = Outcome { usage, delays, ..story.outcome(JobState::Completed) };
        story.tell(&name("a"), first, by_first_release);

        let replayed = story.submit(cpus(1));
        let start = Start::new(replayed, 1, vec![(name("a"), 1)], Grounds::Fullest);
        story.apply(Event::Plan(Plan { starts: vec![start], ..Plan::default() })).unwrap();
        let second = story.submit(cpus(1));
        story.schedule();
        story.end_with(second, usage, Delays::default());
        let third = story.submit(cpus(1));
        story.schedule();
        let kind_of = |job| story.record(job).placement.unwrap().kind;
        assert_eq!(kind_of(replayed), kind.or(Some(Kind::Cpu)));
        assert_eq!([kind_of(second), kind_of(third)], [kind, Some(Kind::Cpu)]);
    }
}

#[test]
fn a_job_goes_where_most_was_written_even_after_that_job_is_archived() {
    let mut story = Story::with_nodes(&["a", "b", "c"]);
    let array = Some("1-3".parse().unwrap());
    let maps = story.try_submit("u1", JobSpec { array, ..spec(cpus(4)) }).unwrap();
    let reduce = story.submit(Resources { near: Some(maps), priority: -9, ..cpus(1) });
    story.schedule();
    for (index, bytes) in [(1, 10), (2, 20), (3, 500)] {
        story.end_with(
            maps.task(index),
            Usage { written_bytes: Some(bytes), ..Usage::default() },
            Delays::default(),
        );
        story.apply(Event::Archived(vec![maps.task(index), maps])).unwrap();
    }
    assert_eq!((story.schedule(), story.layout(reduce)), (vec![reduce], "c:1".into()));
    story.end(reduce);
    assert!(story.scheduler.followers.is_empty());
}

#[test]
fn the_wait_for_preferred_nodes_is_bounded_and_holds_up_nobody() {
    let mut story = Story::with_nodes(&["a", "b", "down"]);
    story.live.remove(&name("down"));
    let preferring = |node| Resources { prefer: [name(node)].into(), ..cpus(1) };
    story.place(Resources { on: [name("b")].into(), ..cpus(4) });
    let waits = story.submit(preferring("b"));
    assert_eq!(story.place(preferring("down")), ("a:1".into(), Grounds::NotPreferred(0)));
    story.second = 299;
    assert_eq!(story.schedule(), []);
    story.second = 300;
    assert_eq!((story.schedule(), story.layout(waits)), (vec![waits], "a:1".into()));
}
