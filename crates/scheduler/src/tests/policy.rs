//! The queue's policy: backfill, priority, limits and preemption.

use anthill_protocol::config::rules::{Account, Algorithm, EVERYONE, Limits, QueuePolicy};

use super::*;

fn cluster_with_algorithm(algorithm: Algorithm, nodes: &[&str]) -> TestCluster {
    let mut cluster = TestCluster::with_nodes(nodes);
    cluster.change_rules(RuleChange::Policy(QueuePolicy { algorithm, ..QueuePolicy::default() }));
    cluster
}

#[test]
fn without_backfill_a_small_job_does_not_pass_an_earlier_large_one() {
    let mut cluster = cluster_with_algorithm(Algorithm::Fcfs, &["a"]);
    let [first, large, small] =
        [timed(2, 9), timed(4, 1), timed(1, 1)].map(|job| cluster.submit(job));
    assert_eq!(cluster.schedule(), [first]);
    assert_eq!(
        [large, small].map(|job| cluster.reason(job)),
        ["waiting for free CPUs", "waiting behind job 2"]
    );
}

#[test]
fn backfill_starts_only_jobs_that_do_not_delay_the_first_and_estimates_the_rest() {
    let mut cluster = cluster_with_algorithm(Algorithm::Easy, &["a", "b"]);
    let running = cluster.submit(timed(3, 2));
    cluster.schedule();
    let wide = cluster.submit(Resources { time_seconds: Some(HOUR), ..tasks(6, Some(2)) });
    let [delaying, short, beside] =
        [timed(2, 3), timed(3, 2), timed(1, 9)].map(|job| cluster.submit(job));
    assert_eq!(cluster.schedule(), [short, beside]);
    let starts = cluster.estimates();
    assert_eq!([wide, delaying].map(|job| starts[&job].as_second() as u64), [2 * HOUR, 3 * HOUR]);
    cluster.second = 2 * HOUR;
    for job in [running, short] {
        cluster.end(job);
    }
    assert_eq!(cluster.schedule(), [wide]);
}

/// Returns how long a wide job waits while two users keep submitting small jobs that each run for
/// three hours.
fn hours_until_a_wide_job_starts(limit: Option<u64>) -> u64 {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let small = Resources { time_seconds: limit, ..cpus(1) };
    cluster.submit(small.clone());
    cluster.schedule();
    let wide = cluster
        .try_submit(
            "u3",
            spec(Resources { time_seconds: limit.map(|limit| 100 * limit), ..tasks(8, None) }),
        )
        .unwrap();
    while cluster.state(wide) == JobState::Pending && cluster.second < 1000 * HOUR {
        cluster.second += HOUR;
        for job in cluster.allocated_jobs() {
            if cluster.record(job).elapsed_seconds(cluster.now()) >= Some(3.0 * HOUR as f64) {
                cluster.end(job);
            }
        }
        for who in ["u1", "u2"] {
            drop(cluster.try_submit(who, spec(small.clone())));
        }
        cluster.schedule();
    }
    cluster.second / HOUR
}

#[test]
fn a_wide_job_is_not_starved_with_time_limits_or_without() {
    assert!((12..=15).contains(&hours_until_a_wide_job_starts(Some(3 * HOUR))));
    assert!(hours_until_a_wide_job_starts(None) <= 15);
}

#[test]
fn backlogged_accounts_and_their_users_get_their_shares() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c", "d"]);
    for (account, shares, users) in [("big", 3, ["u1", "u2"]), ("small", 1, ["u3", "u3"])] {
        let allowance = Limits { shares: Some(shares), ..Limits::default() };
        cluster.change_rules(RuleChange::Account(
            account.into(),
            Some(Account { users: users.map(Into::into).into(), allowance, ..Account::default() }),
        ));
    }
    cluster.change_rules(RuleChange::User(
        "u1".into(),
        Some(Limits { shares: Some(2), ..Limits::default() }),
    ));
    for who in ["u3", "u2", "u1"] {
        let array = Some("1-400".parse().unwrap());
        cluster.try_submit(who, JobSpec { array, ..spec(timed(1, 1)) }).unwrap();
    }
    let mut runs = BTreeMap::<String, u32>::new();
    for _ in 0..40 {
        let started = cluster.schedule();
        cluster.second += HOUR / 2;
        for job in started {
            *runs.entry(cluster.record(job).user.name).or_default() += 1;
            cluster.end(job);
        }
    }
    for (who, fair) in [("u1", 320), ("u2", 160), ("u3", 160)] {
        assert!(runs[who].abs_diff(fair) <= 16, "{runs:?}");
    }
}

#[test]
fn usage_decays_by_the_half_life() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(4));
    cluster.schedule();
    cluster.second = 100;
    cluster.end(job);
    cluster.second += 14 * 24 * HOUR;
    assert_eq!(
        cluster.scheduler.rules_view(&user("root"), cluster.now()).users["u1"].decayed_cpu_seconds,
        100.0
    );
}

#[test]
fn limits_hold_one_user_back_and_not_the_others() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let limits = Limits { max_cpus: Some(3), max_queued: Some(3), ..Limits::default() };
    cluster.change_rules(RuleChange::User(EVERYONE.into(), Some(limits)));
    let [first, second] = [(); 2].map(|()| cluster.submit(cpus(2)));
    let other = cluster.try_submit("u2", spec(Resources { max_cpus: Some(4), ..cpus(2) })).unwrap();
    assert_eq!(cluster.schedule(), [first, other]);
    assert_eq!(cluster.record(other).cpus_per_task, 3);
    assert_eq!(cluster.reason(second), "waiting because its user has reached the limit of 3 CPUs");
    assert_eq!(
        cluster.try_submit("u1", spec(cpus(4))).unwrap_err(),
        "u1 may have at most 3 CPUs at once"
    );
    let array = JobSpec { array: Some("1-2".parse().unwrap()), ..spec(cpus(1)) };
    assert!(cluster.try_submit("u1", array).unwrap_err().contains("3 unfinished jobs"));
}

#[test]
fn a_partition_gives_defaults_limits_nodes_and_access() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let short = Partition {
        nodes: [name("b")].into(),
        users: ["u1".into()].into(),
        max_time_seconds: Some(HOUR),
        default_memory_per_cpu_bytes: Some(GIB),
        ..Partition::default()
    };
    cluster.change_rules(RuleChange::Partition("short".into(), Some(short)));
    let within = |resources| spec(Resources { partition: "short".into(), ..resources });
    assert!(cluster.try_submit("u2", within(cpus(1))).unwrap_err().contains("closed to u2"));
    assert!(cluster.try_submit("u1", within(timed(1, 2))).unwrap_err().ends_with("at most 1h"));
    let job = cluster.try_submit("u1", within(cpus(2))).unwrap();
    cluster.schedule();
    let JobRecord { resources, shares, .. } = cluster.record(job);
    assert_eq!(
        (cluster.layout(job), resources.time_seconds, shares[0].memory_bytes),
        ("b:1".into(), Some(HOUR), Some(2 * GIB))
    );
    assert!(cluster.apply(Event::Rule(RuleChange::Partition("short".into(), None))).is_err());
}

#[test]
fn suspension_lends_the_youngest_jobs_cpus_and_gives_the_same_ones_back() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.add_urgent_partition(Preemption::Suspend);
    let [old, young] = [(); 2].map(|()| cluster.submit(timed(2, 1)));
    cluster.schedule();
    let later = cluster.submit(cpus(1));
    let urgent = cluster.submit(Resources { partition: "urgent".into(), ..cpus(1) });
    assert_eq!(cluster.reason(urgent), "waiting for preempted jobs to make room");
    cluster.schedule();
    assert_eq!(cluster.schedule(), [urgent]);
    assert_eq!(
        [old, young, later].map(|job| cluster.state(job)),
        [JobState::Running, JobState::Suspended, JobState::Pending]
    );
    cluster.second = 600;
    cluster.end(urgent);
    assert_eq!(cluster.schedule(), []);
    assert_eq!(
        (cluster.state(young), cluster.slots("a", young), cluster.record(young).suspended_ms),
        (JobState::Running, vec![2, 3], 600_000)
    );
}

#[test]
fn preemption_by_requeue_takes_no_more_than_it_needs() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.add_urgent_partition(Preemption::Requeue);
    let once = Resources { requeue: Some(false), ..cpus(2) };
    let [spared, again, ends] = [cpus(4), cpus(2), once].map(|job| {
        cluster.second += 1;
        let job = cluster.submit(job);
        cluster.schedule();
        job
    });
    let urgent = cluster.submit(Resources { partition: "urgent".into(), ..cpus(3) });
    assert_eq!([cluster.schedule(), cluster.schedule()], [[], []]);
    assert_eq!(
        [spared, again, ends].map(|job| cluster.scheduler.jobs()[&job].is_stopping()),
        [false, true, true]
    );
    for job in [again, ends] {
        cluster.end_as(job, JobState::Cancelled);
    }
    assert_eq!(cluster.schedule(), [urgent]);
    assert_eq!(
        [again, ends].map(|job| cluster.state(job)),
        [JobState::Pending, JobState::Preempted]
    );
}

#[test]
fn a_trace_is_replayed_and_skipped_jobs_are_counted() {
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
    let ReplayScores { jobs, skipped, mean_bounded_slowdown, utilization, .. } = replay.scores();
    assert_eq!(
        (jobs, skipped, mean_bounded_slowdown, utilization),
        (3, 2, Some(1.66), Some(0.9833))
    );
}

#[test]
fn a_job_at_its_users_limit_is_not_starved_by_their_smaller_ones() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.change_rules(RuleChange::User(
        "u1".into(),
        Some(Limits { max_cpus: Some(2), ..Limits::default() }),
    ));
    let first = cluster.submit(cpus(1));
    cluster.schedule();
    let wide = cluster.submit(cpus(2));
    cluster.second += 49 * HOUR;
    cluster.submit(cpus(1));
    let other = cluster.try_submit("u2", spec(cpus(1))).unwrap();
    assert_eq!(cluster.schedule(), [other]);
    cluster.end(first);
    assert_eq!(cluster.schedule(), [wide]);
}

#[test]
fn a_partitions_new_rules_hold_for_jobs_that_are_waiting() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(timed(1, 2));
    let short = Partition { max_time_seconds: Some(HOUR), ..Partition::default() };
    let closed = Partition { users: ["u2".into()].into(), ..Partition::default() };
    for partition in [short, closed] {
        cluster.change_rules(RuleChange::Partition("default".into(), Some(partition)));
        assert_eq!(cluster.schedule(), []);
        assert!(cluster.reason(job).contains("its partition no longer allows"));
    }
    cluster.change_rules(RuleChange::Partition("default".into(), Some(Partition::default())));
    assert_eq!(cluster.schedule(), [job]);
}
