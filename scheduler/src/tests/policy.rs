use anthill_protocol::rules::{Account, Algorithm, Allowance, EVERYONE, QueuePolicy};

use super::*;

fn under(algorithm: Algorithm, nodes: &[&str]) -> Story {
    let mut story = Story::with_nodes(nodes);
    story.rule(Ruling::Policy(QueuePolicy { algorithm, ..QueuePolicy::default() }));
    story
}

#[test]
fn without_backfill_a_small_job_does_not_pass_an_earlier_large_one() {
    let mut story = under(Algorithm::Fcfs, &["a"]);
    let [first, large, small] =
        [timed(2, 9), timed(4, 1), timed(1, 1)].map(|job| story.submit(job));
    assert_eq!(story.schedule(), [first]);
    assert_eq!(
        [large, small].map(|job| story.reason(job)),
        ["waiting for free CPUs", "waiting behind job 2"]
    );
}

#[test]
fn backfill_takes_what_ends_in_time_or_is_left_over_and_says_when_the_rest_start() {
    let mut story = under(Algorithm::Easy, &["a", "b"]);
    let running = story.submit(timed(3, 2));
    story.schedule();
    let wide = story.submit(Resources { time_seconds: Some(HOUR), ..tasks(6, Some(2)) });
    let [delaying, short, beside] =
        [timed(2, 3), timed(3, 2), timed(1, 9)].map(|job| story.submit(job));
    assert_eq!(story.schedule(), [short, beside]);
    let starts = story.estimates();
    assert_eq!([wide, delaying].map(|job| starts[&job].as_second() as u64), [2 * HOUR, 3 * HOUR]);
    story.second = 2 * HOUR;
    [running, short].into_iter().for_each(|job| story.end(job));
    assert_eq!(story.schedule(), [wide]);
}

/// Small jobs keep coming, from two users, and each runs for three hours.
fn hours_until_a_wide_job_starts(limit: Option<u64>) -> u64 {
    let (mut story, small) =
        (Story::with_nodes(&["a", "b"]), Resources { time_seconds: limit, ..cpus(1) });
    story.submit(small.clone());
    story.schedule();
    let wide = story
        .try_submit(
            "u3",
            spec(Resources { time_seconds: limit.map(|limit| 100 * limit), ..tasks(8, None) }),
        )
        .unwrap();
    while story.state(wide) == JobState::Pending && story.second < 1000 * HOUR {
        story.second += HOUR;
        for job in story.holders() {
            if story.record(job).elapsed_seconds(story.now()) >= Some(3.0 * HOUR as f64) {
                story.end(job);
            }
        }
        ["u1", "u2"].into_iter().for_each(|who| drop(story.try_submit(who, spec(small.clone()))));
        story.schedule();
    }
    story.second / HOUR
}

#[test]
fn a_wide_job_is_not_starved_with_time_limits_or_without() {
    assert!((48..=51).contains(&hours_until_a_wide_job_starts(Some(3 * HOUR))));
    assert!(hours_until_a_wide_job_starts(None) <= 51);
}

#[test]
fn backlogged_accounts_and_their_users_get_their_shares() {
    let mut story = Story::with_nodes(&["a", "b", "c", "d"]);
    for (account, shares, users) in [("big", 3, ["u1", "u2"]), ("small", 1, ["u3", "u3"])] {
        let allowance = Allowance { shares: Some(shares), ..Allowance::default() };
        story.rule(Ruling::Account(
            account.into(),
            Some(Account { users: users.map(Into::into).into(), allowance }),
        ));
    }
    story.rule(Ruling::User(
        "u1".into(),
        Some(Allowance { shares: Some(2), ..Allowance::default() }),
    ));
    for who in ["u3", "u2", "u1"] {
        let array = Some("1-400".parse().unwrap());
        story.try_submit(who, JobSpec { array, ..spec(timed(1, 1)) }).unwrap();
    }
    let mut runs = BTreeMap::<String, u32>::new();
    for _ in 0..40 {
        let started = story.schedule();
        story.second += HOUR / 2;
        for job in started {
            *runs.entry(story.record(job).user.name).or_default() += 1;
            story.end(job);
        }
    }
    for (who, fair) in [("u1", 320), ("u2", 160), ("u3", 160)] {
        assert!(runs[who].abs_diff(fair) <= 16, "{runs:?}");
    }
}

#[test]
fn use_decays_by_the_half_life() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(cpus(4));
    story.schedule();
    story.second = 100;
    story.end(job);
    story.second += 14 * 24 * HOUR;
    assert_eq!(
        story.scheduler.rules_view(&user("root"), story.now()).users["u1"].decayed_cpu_seconds,
        100.0
    );
}

#[test]
fn limits_hold_one_user_back_and_not_the_others() {
    let mut story = Story::with_nodes(&["a", "b"]);
    let limits = Allowance { max_cpus: Some(3), max_queued: Some(3), ..Allowance::default() };
    story.rule(Ruling::User(EVERYONE.into(), Some(limits)));
    let [first, second] = [(); 2].map(|()| story.submit(cpus(2)));
    let other = story.try_submit("u2", spec(Resources { max_cpus: Some(4), ..cpus(2) })).unwrap();
    assert_eq!(story.schedule(), [first, other]);
    assert_eq!(story.record(other).cpus_per_task, 3);
    assert_eq!(story.reason(second), "waiting at its user's limit of 3 CPUs");
    assert_eq!(
        story.try_submit("u1", spec(cpus(4))).unwrap_err(),
        "u1 may have at most 3 CPUs at once"
    );
    let array = JobSpec { array: Some("1-2".parse().unwrap()), ..spec(cpus(1)) };
    assert!(story.try_submit("u1", array).unwrap_err().contains("3 unfinished jobs"));
}

#[test]
fn a_partition_gives_defaults_limits_nodes_and_access() {
    let mut story = Story::with_nodes(&["a", "b"]);
    let short = Partition {
        nodes: [name("b")].into(),
        users: ["u1".into()].into(),
        max_time_seconds: Some(HOUR),
        default_memory_per_cpu_bytes: Some(GIB),
        ..Partition::default()
    };
    story.rule(Ruling::Partition("short".into(), Some(short)));
    let within = |resources| spec(Resources { partition: "short".into(), ..resources });
    assert!(story.try_submit("u2", within(cpus(1))).unwrap_err().contains("closed to u2"));
    assert!(story.try_submit("u1", within(timed(1, 2))).unwrap_err().ends_with("at most 1h"));
    let job = story.try_submit("u1", within(cpus(2))).unwrap();
    story.schedule();
    let JobRecord { resources, shares, .. } = story.record(job);
    assert_eq!(
        (story.layout(job), resources.time_seconds, shares[0].memory_bytes),
        ("b:1".into(), Some(HOUR), Some(2 * GIB))
    );
    assert!(story.apply(Event::Rule(Ruling::Partition("short".into(), None))).is_err());
}

#[test]
fn suspension_lends_the_youngest_jobs_cpus_and_gives_the_same_ones_back() {
    let mut story = Story::with_nodes(&["a"]);
    story.let_urgent_jobs(Preemption::Suspend);
    let [old, young] = [(); 2].map(|()| story.submit(timed(2, 1)));
    story.schedule();
    let later = story.submit(cpus(1));
    let urgent = story.submit(Resources { partition: "urgent".into(), ..cpus(1) });
    assert_eq!(story.reason(urgent), "waiting for preempted jobs to make room");
    story.schedule();
    assert_eq!(story.schedule(), [urgent]);
    assert_eq!(
        [old, young, later].map(|job| story.state(job)),
        [JobState::Running, JobState::Suspended, JobState::Pending]
    );
    story.second = 600;
    story.end(urgent);
    assert_eq!(story.schedule(), []);
    assert_eq!(
        (story.state(young), story.slots("a", young), story.record(young).suspended_ms),
        (JobState::Running, vec![2, 3], 600_000)
    );
}

#[test]
fn preemption_by_requeue_takes_no_more_than_it_needs() {
    let mut story = Story::with_nodes(&["a", "b"]);
    story.let_urgent_jobs(Preemption::Requeue);
    let once = Resources { requeue: Some(false), ..cpus(2) };
    let [spared, again, ends] = [cpus(4), cpus(2), once].map(|job| {
        story.second += 1;
        let job = story.submit(job);
        story.schedule();
        job
    });
    let urgent = story.submit(Resources { partition: "urgent".into(), ..cpus(3) });
    assert_eq!([story.schedule(), story.schedule()], [[], []]);
    assert_eq!(
        [spared, again, ends].map(|job| story.scheduler.jobs()[&job].is_stopping()),
        [false, true, true]
    );
    [again, ends].into_iter().for_each(|job| story.end_as(job, JobState::Cancelled));
    assert_eq!(story.schedule(), [urgent]);
    assert_eq!([again, ends].map(|job| story.state(job)), [JobState::Pending, JobState::Preempted]);
}

#[test]
fn a_trace_is_replayed_and_what_cannot_be_is_counted() {
    let mut trace = Trace::default();
    let job = |fields: &str| format!("{fields} -1 1 1 1 -1 -1 -1 -1 -1");
    let jobs = [
        "1 0 -1 100 3 -1 -1 -1 100",
        "2 1 -1 50 -1 -1 -1 4 -1",
        "3 2 -1 500 1 -1 -1 1 90",
        "4 3 -1 0 1 -1 -1 1 9",
        "5 4 -1 9 5 -1 -1 5 9",
    ];
    for line in
        ["A title".into(), "; MaxProcs: 4".into(), String::new()].into_iter().chain(jobs.map(job))
    {
        trace.read_line(&line).unwrap();
    }
    assert_eq!(trace.read_line("6 7 8"), Err(TraceError::Fields { line: 9, found: 3 }));
    assert!(matches!(
        trace.read_line(&job("6 x 1 1 1 1 1 1 1")),
        Err(TraceError::Number { field: 2, .. })
    ));
    let easy = QueuePolicy { algorithm: Algorithm::Easy, ..QueuePolicy::default() };
    let replay = replay(trace, 4, easy).unwrap();
    assert_eq!(
        replay.waits.iter().map(|(job, wait)| (job.run_seconds, *wait)).collect::<Vec<_>>(),
        [(100, 0), (50, 99), (90, 0)]
    );
    let Scores { jobs, skipped, mean_bounded_slowdown, utilization, .. } = replay.scores();
    assert_eq!(
        (jobs, skipped, mean_bounded_slowdown, utilization),
        (3, 2, Some(1.66), Some(0.9833))
    );
}

#[test]
fn a_job_at_its_users_limit_is_not_starved_by_their_smaller_ones() {
    let mut story = Story::with_nodes(&["a"]);
    story.rule(Ruling::User(
        "u1".into(),
        Some(Allowance { max_cpus: Some(2), ..Allowance::default() }),
    ));
    let first = story.submit(cpus(1));
    story.schedule();
    let wide = story.submit(cpus(2));
    story.second += 49 * HOUR;
    story.submit(cpus(1));
    let other = story.try_submit("u2", spec(cpus(1))).unwrap();
    assert_eq!(story.schedule(), [other]);
    story.end(first);
    assert_eq!(story.schedule(), [wide]);
}

#[test]
fn a_partitions_new_rules_hold_for_jobs_that_are_waiting() {
    let mut story = Story::with_nodes(&["a"]);
    let job = story.submit(timed(1, 2));
    let short = Partition { max_time_seconds: Some(HOUR), ..Partition::default() };
    let closed = Partition { users: ["u2".into()].into(), ..Partition::default() };
    for partition in [short, closed] {
        story.rule(Ruling::Partition("default".into(), Some(partition)));
        assert_eq!(story.schedule(), []);
        assert!(story.reason(job).contains("its partition to allow"));
    }
    story.rule(Ruling::Partition("default".into(), Some(Partition::default())));
    assert_eq!(story.schedule(), [job]);
}
