//! The times and sizes at which the scheduler forgets, gives up or refuses.

use anthill_protocol::job::Usage;
use anthill_protocol::resources::{Condition, Dependency, Signal};
use anthill_protocol::rules::{Allowance, Enforcement};
use anthill_protocol::settings::Scheduling;
use anthill_protocol::tenancy::{Presence, Trespass};

use super::*;

const DAY: u64 = 24 * HOUR;

fn numbered_nodes(count: usize) -> Story {
    let mut story = Story::default();
    (0..count).for_each(|number| story.join(&format!("n{number}"), inventory(1)));
    story
}

/// A job that runs on one node, and is suspended for urgent ones.
fn preemptible_job() -> (Story, JobId) {
    let mut story = Story::with_nodes(&["a"]);
    story.let_urgent_jobs(Preemption::Suspend);
    let job = story.submit(cpus(4));
    story.schedule();
    (story, job)
}

impl Story {
    fn suspend(&mut self, job: JobId) {
        let preemptions = vec![(self.attempt(job), JobId::new(0))];
        self.apply(Event::Plan(Plan { preemptions, ..Plan::default() })).unwrap();
        assert_eq!(self.state(job), JobState::Suspended);
    }

    fn signal(&mut self, job: JobId, number: i32) {
        self.act(Action::Signal(Signal { number, to_script: false }), job);
    }
}

#[test]
fn a_job_remembers_32_events_and_16_signals_and_none_displaces_its_suspension() {
    for (sent, oldest_event, oldest_signal) in [(16, 1, 1), (17, 1, 2), (32, 1, 17), (33, 2, 18)] {
        let (mut story, job) = preemptible_job();
        story.second = 10;
        story.suspend(job);
        (1..=sent).for_each(|number| story.signal(job, number));
        story.second = 100;
        let record = story.record(job);
        assert_eq!(record.elapsed_seconds(story.now()), Some(10.0), "after {sent} signals");
        assert_eq!(record.events[1].label, format!("sent signal {oldest_event}"));
        let signals = &story.scheduler.jobs()[&job].steering().unwrap().signals;
        assert_eq!(signals[0].1.number, oldest_signal);
    }
}

#[test]
fn a_job_remembers_its_200_longest_suspensions() {
    let (mut story, job) = preemptible_job();
    let mut suspend_for = |seconds| {
        story.suspend(job);
        story.second += seconds;
        story.schedule();
        story.second += 1;
        let suspensions = story.record(job).suspensions().into_iter();
        Vec::from_iter(suspensions.map(|(from, to)| to.unwrap().duration_since(from).as_secs()))
    };
    let mut lengths = Vec::new();
    for seconds in [HOUR, 1].into_iter().chain([60; 198]) {
        lengths = suspend_for(seconds);
    }
    assert_eq!((lengths.len(), &lengths[..3]), (200, &[3600, 1, 60][..]));
    let lengths = suspend_for(30);
    assert_eq!((lengths.len(), &lengths[..2], lengths[199]), (200, &[3600, 60][..], 30));
}

#[test]
fn a_request_is_remembered_for_a_day_or_while_it_is_among_the_latest_10_000() {
    for (later, age, is_remembered) in
        [(10_000, 9 * DAY, true), (10_001, DAY, true), (10_001, DAY + 1, false)]
    {
        let mut story = Story::with_nodes(&["a"]);
        let job = story.submit(cpus(1));
        let submission = story.log.last().unwrap().1.clone();
        story.second = age;
        for request in 0..later {
            story.apply(Event::Numbers(RandomId(request), 1)).unwrap();
        }
        assert_eq!(story.apply(submission) == Ok(Some(job)), is_remembered, "{later}, {age} s");
    }
}

#[test]
fn a_failure_is_known_to_a_late_dependent_until_50_000_more_have_been_archived() {
    let mut story = Story::with_nodes(&["a"]);
    let mut archive_failures = |count: u64| {
        let job = story.submit(cpus(1));
        story.act(Action::Cancel, job);
        story.apply(Event::Archived(vec![job])).unwrap();
        // Submitting all of them would be slow.
        story.scheduler.recent_failures.extend((1..count).map(|n| JobId::new(1000 + n)));
        let after = vec![Dependency { condition: Condition::Ok, job: JobId::new(1) }];
        let dependent = story.try_submit("u1", JobSpec { after, ..spec(cpus(1)) }).unwrap();
        story.state(dependent)
    };
    let states = [49_999, 1, 1].map(&mut archive_failures);
    assert_eq!(states, [JobState::Cancelled, JobState::Cancelled, JobState::Pending]);
}

#[test]
fn a_job_is_requeued_after_20_evictions_and_ends_at_the_next() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(cpus(1));
    for attempt in 1..=21 {
        assert_eq!(story.schedule(), [job], "attempt {attempt}");
        let started_at = Some(story.now());
        story.tell(&name("a"), job, Outcome { started_at, ..story.outcome(JobState::Preempted) });
    }
    assert_eq!((story.state(job), story.record(job).earlier.len()), (JobState::Preempted, 20));
}

#[test]
fn a_run_of_under_a_second_teaches_no_kind() {
    for (run_ms, is_learned) in [(999, false), (1000, true)] {
        let mut story = Story::with_nodes(&["a"]);
        let first = story.submit(cpus(1));
        story.schedule();
        let outcome = Outcome {
            usage: Usage { cpu_seconds: Some(1.0), ..Usage::default() },
            ended_at: Timestamp::from_millisecond(run_ms).unwrap(),
            has_correct_weights: true,
            ..story.outcome(JobState::Completed)
        };
        story.tell(&name("a"), first, outcome);
        let second = story.submit(cpus(1));
        story.schedule();
        assert_eq!(story.record(second).placement.unwrap().kind.is_some(), is_learned);
    }
}

#[test]
fn a_pass_starts_1000_jobs_and_the_next_starts_the_rest() {
    let mut story = numbered_nodes(251);
    let array = Some("1-1001".parse().unwrap());
    let array = story.try_submit("u1", JobSpec { array, ..spec(cpus(1)) }).unwrap();
    assert_eq!(story.schedule().len(), 1000);
    assert_eq!(story.schedule(), [array.task(1001)]);
}

#[test]
fn only_the_first_eight_waiting_jobs_keep_later_ones_off_a_node() {
    for (nodes, is_passed) in [(8, false), (9, true)] {
        let mut story = numbered_nodes(nodes);
        (0..nodes).for_each(|_| _ = story.submit(timed(3, 1)));
        story.schedule();
        (0..nodes).for_each(|_| _ = story.submit(timed(4, 1)));
        let long = story.submit(timed(1, 100));
        assert_eq!(story.schedule() == [long], is_passed);
    }
}

#[test]
fn a_job_beyond_the_effort_of_a_pass_starts_once_the_queue_ahead_is_shorter() {
    let mut story = numbered_nodes(1000);
    let absent = BTreeSet::from_iter(std::mem::take(&mut story.live).into_keys());
    story.join("idle", inventory(1));
    let blocked = Vec::from_iter(absent.iter().take(130).map(|left_out| {
        let on = absent.iter().filter(|node| *node != left_out).cloned().collect();
        story.submit(Resources { on, ..cpus(1) })
    }));
    let last = story.submit(cpus(1));
    assert_eq!(story.schedule(), []);
    blocked[..30].iter().for_each(|&job| story.act(Action::Cancel, job));
    assert_eq!(story.schedule(), [last]);
}

#[test]
fn after_two_days_a_job_goes_first_whatever_its_priority() {
    for (waited, is_overdue) in [(2 * DAY - 1, false), (2 * DAY, true)] {
        let mut story = Story::with_nodes(&["a"]);
        let large = story.submit(timed(4, 100));
        story.second = waited;
        let small = story.submit(timed(4, 1));
        assert_eq!(story.schedule(), [if is_overdue { large } else { small }]);
    }
}

#[test]
fn a_job_is_admitted_at_each_limit_and_refused_past_it() {
    fn with_program(program: Program) -> JobSpec {
        JobSpec { program: program.into(), ..spec(cpus(1)) }
    }
    fn plain() -> Program {
        Program { arguments: vec!["true".into()], ..Program::default() }
    }
    fn text(bytes: usize) -> String {
        "a".repeat(bytes)
    }
    type JobOfSize = fn(usize) -> JobSpec;
    let limits: [(usize, JobOfSize); 7] = [
        (256, |n| JobSpec { name: text(n), ..spec(cpus(1)) }),
        (4 << 20, |n| with_program(Program { script: Some(text(n).into()), ..plain() })),
        (2 << 20, |n| with_program(Program { arguments: vec![text(n - 1).into()], ..plain() })),
        (4096, |n| with_program(Program { folder: text(n).into(), ..plain() })),
        (4096, |n| with_program(Program { output: Some(text(n)), ..plain() })),
        (1_000_000, |n| spec(tasks(n as u32, None))),
        (10_000, |n| {
            let after = vec![Dependency { condition: Condition::Any, job: JobId::new(1) }; n];
            JobSpec { after, ..spec(cpus(1)) }
        }),
    ];
    let mut story = Story::default();
    story.join("a", Inventory { offered_cpus: 2_000_000, ..inventory(1) });
    for (limit, job_of_size) in limits {
        story.try_submit("u1", job_of_size(limit)).unwrap();
        assert!(story.try_submit("u1", job_of_size(limit + 1)).is_err(), "{limit}");
    }
    let with_memory = |bytes| spec(Resources { memory_bytes: Some(bytes), ..cpus(1) });
    story.try_submit("u1", with_memory(4 << 20)).unwrap();
    story.try_submit("u1", with_memory((4 << 20) - 1)).unwrap_err();
}

#[test]
fn a_record_shows_1000_characters_of_its_command_and_marks_a_cut() {
    let mut story = Story::with_nodes(&["a"]);
    let shown = "é".repeat(1000);
    for (more, mark) in [("", ""), ("x", "…")] {
        let arguments = vec![format!("{shown}{more}").into()];
        let program = Program { arguments, ..Program::default() }.into();
        let job = story.try_submit("u1", JobSpec { program, ..spec(cpus(1)) }).unwrap();
        assert_eq!(story.record(job).command.strip_prefix(&shown), Some(mark));
    }
}

#[test]
fn full_rules_take_a_change_to_an_entry_but_no_new_one() {
    type Entry = fn(String) -> Ruling;
    // One partition and one account exist from the start.
    let limits: [(usize, Entry); 3] = [
        (255, |name| Ruling::Partition(name, Some(Partition::default()))),
        (9999, |name| Ruling::Account(name, Some(Default::default()))),
        (10_000, |name| Ruling::User(name, Some(Allowance::default()))),
    ];
    for (room, entry) in limits {
        let mut story = Story::default();
        (0..room).chain([0]).for_each(|number| story.rule(entry(format!("e{number}"))));
        story.apply(Event::Rule(entry("more".into()))).unwrap_err();
    }
}

#[test]
fn a_booking_may_begin_a_minute_ago_and_end_in_ten_years() {
    let horizon = 10 * 366 * 24;
    for (second, wish, is_taken) in [
        (60, wish(0, 1, None), true),
        (61, wish(0, 1, None), false),
        (HOUR, wish(horizon, horizon + 1, None), true),
        (HOUR - 1, wish(horizon, horizon + 1, None), false),
    ] {
        let mut story = Story::with_nodes(&["a"]);
        story.second = second;
        assert_eq!(story.try_reserve("root", wish).is_ok(), is_taken, "at {second} s");
    }
}

#[test]
fn a_reservation_leaves_the_calendar_30_days_after_its_end() {
    let mut story = Story::with_nodes(&["a"]);
    let id = story.try_reserve("u1", wish(1, 2, None)).unwrap();
    for (since_end, is_listed) in [(0, true), (30 * DAY, true), (30 * DAY + 1, false)] {
        story.second = 2 * HOUR + since_end;
        story.schedule();
        assert_eq!(story.scheduler.reservations().contains_key(&id), is_listed);
    }
}

#[test]
fn a_reservation_notes_32_trespassers_once_a_minute_until_an_hour_after_its_end() {
    let mut story = Story::with_nodes(&["a"]);
    let reservation = story.try_reserve("u1", wish(0, 1, None)).unwrap();
    story.second = HOUR;
    story.schedule();
    let mut is_noted = |second, user: u32| {
        let seen = Presence {
            reservation,
            user: format!("u{user}"),
            trespass: Some(Trespass::Overstay),
            cpu_cores: 1.0,
            memory_bytes: 0,
            measure: Enforcement::Tell,
        };
        story.second = second;
        let words = story.scheduler.hear(story.now(), |_| Some(vec![seen.clone()]));
        story.apply(Event::Witnessed(words.clone())).unwrap();
        !words.is_empty()
    };
    assert!((1..=32).all(|user| is_noted(HOUR, user)));
    assert!(!is_noted(HOUR, 33));
    assert_eq!([is_noted(HOUR + 59, 1), is_noted(HOUR + 60, 1)], [false, true]);
    assert_eq!([is_noted(2 * HOUR, 2), is_noted(2 * HOUR + 1, 3)], [true, false]);
}

#[test]
fn up_to_10_000_requests_wait_for_slurm_and_the_latest_100_failures_are_kept() {
    let mut story = Story::with_nodes(&["a"]);
    story.apply(Event::Scheduling(Scheduling::Slurm)).unwrap();
    for _ in 0..10_000 {
        story.apply(Event::Close(name("a"), None)).unwrap();
    }
    story.apply(Event::Close(name("a"), None)).unwrap_err();

    let done = story.scheduler.following().unwrap().errands[0].0;
    for (failures, oldest) in [(1..=100, "1"), (101..=101, "2")] {
        let failures = failures.map(|number| (done, number.to_string())).collect();
        let listing = Listing { done, failures, ..Listing::default() };
        story.apply(Event::Listing(listing.into())).unwrap();
        assert_eq!(story.scheduler.following().unwrap().failures[0].1, oldest);
    }
    story.apply(Event::Close(name("a"), None)).unwrap();
}
