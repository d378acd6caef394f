//! Boundary tests of the scheduler's limits and retention periods.

use anthill_protocol::config::rules::{Enforcement, Limits};
use anthill_protocol::config::settings::SchedulerMode;
use anthill_protocol::job::Usage;
use anthill_protocol::job::resources::{Dependency, DependencyCondition, Signal};
use anthill_protocol::reservation::active::{Presence, Violation};

use super::*;

const DAY: u64 = 24 * HOUR;

fn numbered_nodes(count: usize) -> TestCluster {
    let mut cluster = TestCluster::default();
    for number in 0..count {
        cluster.join(&format!("n{number}"), inventory(1));
    }
    cluster
}

/// Creates a one-node cluster with a running job that urgent jobs may suspend.
fn preemptible_job() -> (TestCluster, JobId) {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.add_urgent_partition(Preemption::Suspend);
    let job = cluster.submit(cpus(4));
    cluster.schedule();
    (cluster, job)
}

impl TestCluster {
    fn suspend(&mut self, job: JobId) {
        let preemptions = vec![(self.attempt(job), JobId::new(0))];
        self.apply(Event::Plan(Plan { preemptions, ..Plan::default() })).unwrap();
        assert_eq!(self.state(job), JobState::Suspended);
    }

    fn signal(&mut self, job: JobId, number: i32) {
        self.act(JobAction::Signal(Signal { number, to_script: false }), job);
    }
}

#[test]
fn a_job_remembers_32_events_and_16_signals_and_none_displaces_its_suspension() {
    for (sent, oldest_event, oldest_signal) in [(16, 1, 1), (17, 1, 2), (32, 1, 17), (33, 2, 18)] {
        let (mut cluster, job) = preemptible_job();
        cluster.second = 10;
        cluster.suspend(job);
        for number in 1..=sent {
            cluster.signal(job, number);
        }
        cluster.second = 100;
        let record = cluster.record(job);
        assert_eq!(record.elapsed_seconds(cluster.now()), Some(10.0), "after {sent} signals");
        assert_eq!(record.events[1].label, format!("sent signal {oldest_event}"));
        let signals = &cluster.scheduler.jobs()[&job].desired_state().unwrap().signals;
        assert_eq!(signals[0].1.number, oldest_signal);
    }
}

#[test]
fn a_job_remembers_its_200_longest_suspensions() {
    let (mut cluster, job) = preemptible_job();
    let mut suspend_for = |seconds| {
        cluster.suspend(job);
        cluster.second += seconds;
        cluster.schedule();
        cluster.second += 1;
        let suspensions = cluster.record(job).suspensions().into_iter();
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
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let job = cluster.submit(cpus(1));
        let submission = cluster.log.last().unwrap().1.clone();
        cluster.second = age;
        for request in 0..later {
            cluster.apply(Event::AllocateIds(RandomId(request), 1)).unwrap();
        }
        assert_eq!(cluster.apply(submission) == Ok(Some(job)), is_remembered, "{later}, {age} s");
    }
}

#[test]
fn a_failure_is_known_to_a_late_dependent_until_50_000_more_have_been_archived() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let mut archive_failures = |count: u64| {
        let job = cluster.submit(cpus(1));
        cluster.act(JobAction::Cancel, job);
        cluster.apply(Event::Archived(vec![job])).unwrap();
        // Add the remaining failures directly, since submitting them all would be slow.
        cluster.scheduler.recent_failures.extend((1..count).map(|n| JobId::new(1000 + n)));
        let after = vec![Dependency::new(DependencyCondition::Ok, JobId::new(1))];
        let dependent = cluster.try_submit("u1", JobSpec { after, ..spec(cpus(1)) }).unwrap();
        cluster.state(dependent)
    };
    let states = [49_999, 1, 1].map(&mut archive_failures);
    assert_eq!(states, [JobState::Cancelled, JobState::Cancelled, JobState::Pending]);
}

#[test]
fn a_job_is_requeued_after_20_evictions_and_ends_at_the_next() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(1));
    for attempt in 1..=21 {
        assert_eq!(cluster.schedule(), [job], "attempt {attempt}");
        let started_at = Some(cluster.now());
        cluster.report_end(
            &name("a"),
            job,
            Outcome { started_at, ..cluster.outcome(JobState::Preempted) },
        );
    }
    assert_eq!(
        (cluster.state(job), cluster.record(job).past_attempts.len()),
        (JobState::Preempted, 20)
    );
}

#[test]
fn no_kind_is_learned_from_a_run_of_under_a_second() {
    for (run_ms, is_learned) in [(999, false), (1000, true)] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let first = cluster.submit(cpus(1));
        cluster.schedule();
        let outcome = Outcome {
            usage: Usage { cpu_seconds: Some(1.0), ..Usage::default() },
            ended_at: Timestamp::from_millisecond(run_ms).unwrap(),
            has_correct_weights: true,
            ..cluster.outcome(JobState::Completed)
        };
        cluster.report_end(&name("a"), first, outcome);
        let second = cluster.submit(cpus(1));
        cluster.schedule();
        assert_eq!(cluster.record(second).placement.unwrap().kind.is_some(), is_learned);
    }
}

#[test]
fn a_pass_starts_1000_jobs_and_the_next_starts_the_rest() {
    let mut cluster = numbered_nodes(251);
    let array = Some("1-1001".parse().unwrap());
    let array = cluster.try_submit("u1", JobSpec { array, ..spec(cpus(1)) }).unwrap();
    assert_eq!(cluster.schedule().len(), 1000);
    assert_eq!(cluster.schedule(), [array.task(1001)]);
}

#[test]
fn only_the_first_eight_waiting_jobs_keep_later_ones_off_a_node() {
    for (nodes, is_passed) in [(8, false), (9, true)] {
        let mut cluster = numbered_nodes(nodes);
        for _ in 0..nodes {
            cluster.submit(timed(3, 1));
        }
        cluster.schedule();
        for _ in 0..nodes {
            cluster.submit(timed(4, 1));
        }
        let long = cluster.submit(timed(1, 100));
        assert_eq!(cluster.schedule() == [long], is_passed);
    }
}

#[test]
fn a_job_beyond_the_budget_of_a_pass_starts_once_the_queue_ahead_is_shorter() {
    let mut cluster = numbered_nodes(1000);
    let absent = BTreeSet::from_iter(std::mem::take(&mut cluster.live).into_keys());
    cluster.join("idle", inventory(1));
    let blocked = Vec::from_iter(absent.iter().take(130).map(|left_out| {
        let on = absent.iter().filter(|node| *node != left_out).cloned().collect();
        cluster.submit(Resources { on, ..cpus(1) })
    }));
    let last = cluster.submit(cpus(1));
    assert_eq!(cluster.schedule(), []);
    for &job in blocked[..30].iter() {
        cluster.act(JobAction::Cancel, job);
    }
    assert_eq!(cluster.schedule(), [last]);
}

#[test]
fn after_two_days_or_half_a_day_if_it_is_wide_a_job_goes_first_whatever_its_priority() {
    for (count, overdue_seconds) in [(3, 2 * DAY), (4, DAY / 2)] {
        for (waited, is_overdue) in [(overdue_seconds - 1, false), (overdue_seconds, true)] {
            let mut cluster = TestCluster::with_nodes(&["a"]);
            let large = cluster.submit(timed(count, 100));
            cluster.second = waited;
            let small = cluster.submit(timed(count, 1));
            assert_eq!(cluster.schedule(), [if is_overdue { large } else { small }]);
        }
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
        (4096, |n| with_program(Program { dir: text(n).into(), ..plain() })),
        (4096, |n| with_program(Program { output: Some(text(n)), ..plain() })),
        (1_000_000, |n| spec(tasks(n as u32, None))),
        (10_000, |n| {
            let after = vec![Dependency::new(DependencyCondition::Any, JobId::new(1)); n];
            JobSpec { after, ..spec(cpus(1)) }
        }),
    ];
    let mut cluster = TestCluster::default();
    cluster.join("a", Inventory { offered_cpus: 2_000_000, ..inventory(1) });
    for (limit, job_of_size) in limits {
        cluster.try_submit("u1", job_of_size(limit)).unwrap();
        assert!(cluster.try_submit("u1", job_of_size(limit + 1)).is_err(), "{limit}");
    }
    let with_memory = |bytes| spec(Resources { memory_bytes: Some(bytes), ..cpus(1) });
    cluster.try_submit("u1", with_memory(4 << 20)).unwrap();
    cluster.try_submit("u1", with_memory((4 << 20) - 1)).unwrap_err();
}

#[test]
fn a_record_shows_1000_characters_of_its_command_and_marks_a_cut() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let shown = "é".repeat(1000);
    for (more, mark) in [("", ""), ("x", "…")] {
        let arguments = vec![format!("{shown}{more}").into()];
        let program = Program { arguments, ..Program::default() }.into();
        let job = cluster.try_submit("u1", JobSpec { program, ..spec(cpus(1)) }).unwrap();
        assert_eq!(cluster.record(job).command.strip_prefix(&shown), Some(mark));
    }
}

#[test]
fn full_rules_take_a_change_to_an_entry_but_no_new_one() {
    type Entry = fn(String) -> RuleChange;
    // One partition and one account exist from the start.
    let limits: [(usize, Entry); 5] = [
        (255, |name| RuleChange::Partition(name, Some(Partition::default()))),
        (9999, |name| RuleChange::Account(name, Some(Default::default()))),
        (10_000, |name| RuleChange::User(name, Some(Limits::default()))),
        (1000, |name| RuleChange::Qos(name, Some(Default::default()))),
        (1000, |name| RuleChange::License(name, Some(Default::default()))),
    ];
    for (room, entry) in limits {
        let mut cluster = TestCluster::default();
        for number in (0..room).chain([0]) {
            cluster.change_rules(entry(format!("e{number}")));
        }
        cluster.apply(Event::Rule(entry("more".into()))).unwrap_err();
    }
}

#[test]
fn a_booking_may_begin_a_minute_ago_and_end_in_ten_years() {
    let horizon = 10 * 366 * 24;
    for (second, request, is_taken) in [
        (60, reservation_request(0, 1, None), true),
        (61, reservation_request(0, 1, None), false),
        (HOUR, reservation_request(horizon, horizon + 1, None), true),
        (HOUR - 1, reservation_request(horizon, horizon + 1, None), false),
    ] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        cluster.second = second;
        assert_eq!(cluster.try_reserve("root", request).is_ok(), is_taken, "at {second} s");
    }
}

#[test]
fn a_reservation_leaves_the_calendar_30_days_after_its_end() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let id = cluster.try_reserve("u1", reservation_request(1, 2, None)).unwrap();
    for (since_end, is_listed) in [(0, true), (30 * DAY, true), (30 * DAY + 1, false)] {
        cluster.second = 2 * HOUR + since_end;
        cluster.schedule();
        assert_eq!(cluster.scheduler.reservations().contains_key(&id), is_listed);
    }
}

#[test]
fn a_reservation_records_32_violations_once_a_minute_until_an_hour_after_its_end() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let reservation = cluster.try_reserve("u1", reservation_request(0, 1, None)).unwrap();
    cluster.second = HOUR;
    cluster.schedule();
    let mut is_noted = |second, user: u32| {
        let seen = Presence {
            reservation,
            user: format!("u{user}"),
            violation: Some(Violation::Overstay),
            cpu_cores: 1.0,
            memory_bytes: 0,
            sanction: Enforcement::Tell,
        };
        cluster.second = second;
        let reports =
            cluster.scheduler.presence_reports(cluster.now(), |_| Some(vec![seen.clone()]));
        cluster.apply(Event::Presence(reports.clone())).unwrap();
        !reports.is_empty()
    };
    assert!((1..=32).all(|user| is_noted(HOUR, user)));
    assert!(!is_noted(HOUR, 33));
    assert_eq!([is_noted(HOUR + 59, 1), is_noted(HOUR + 60, 1)], [false, true]);
    assert_eq!([is_noted(2 * HOUR, 2), is_noted(2 * HOUR + 1, 3)], [true, false]);
}

#[test]
fn up_to_10_000_requests_wait_for_slurm_and_the_latest_100_failures_are_kept() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.apply(Event::Scheduling(SchedulerMode::Slurm)).unwrap();
    for _ in 0..10_000 {
        cluster.apply(Event::SetDrainState(name("a"), None)).unwrap();
    }
    cluster.apply(Event::SetDrainState(name("a"), None)).unwrap_err();

    let done = cluster.scheduler.slurm_mirror().unwrap().requests[0].0;
    for (failures, oldest) in [(1..=100, "1"), (101..=101, "2")] {
        let failures = failures.map(|number| (done, number.to_string())).collect();
        let listing = SlurmUpdate { done, failures, ..SlurmUpdate::default() };
        cluster.apply(Event::SlurmUpdate(listing.into())).unwrap();
        assert_eq!(cluster.scheduler.slurm_mirror().unwrap().failures[0].1, oldest);
    }
    cluster.apply(Event::SetDrainState(name("a"), None)).unwrap();
}
