//! Tests which of a user's jobs count as earlier runs of a job.

use super::*;

/// A run of `python train.py` that starts at 1,000 times its number.
fn run(number: u64, name: &str, seconds: f64) -> JobRecord {
    let start = 1000.0 * number as f64;
    JobRecord {
        id: JobId::new(number),
        name: name.into(),
        command: "/usr/bin/python train.py".into(),
        started_at: at(start),
        ended_at: at(start + seconds),
        ..job(1, JobState::Completed)
    }
}

/// The number of earlier runs that count, and their median run time.
fn usual(earlier: Vec<JobRecord>, job: &JobRecord) -> Option<(usize, f64)> {
    let collector = LoneCollector::new();
    let history = &collector.history;
    collector.runtime.block_on(history.records.record(earlier, Vec::new())).unwrap();
    drop(history.store.journal.job_index.read().unwrap());
    let (usual, _) = collector.runtime.block_on(history.profiles.usual_run(job)).unwrap()?;
    Some((usual.runs, usual.seconds))
}

#[test]
fn a_usual_run_is_the_median_of_the_last_ten_runs_of_the_same_job() {
    let earlier = || Vec::from_iter((1..=11).map(|n| run(n, "python", 93.0 + n as f64)));
    assert_eq!(usual(earlier(), &run(20, "python", 125.0)), Some((10, 100.0)));
    assert_eq!(usual(earlier(), &run(20, "python", 124.9)), None);
}

#[test]
fn only_the_same_users_completed_runs_of_the_same_size_count() {
    let changes: [fn(&mut JobRecord); 7] = [
        |job| job.user.name = "other".into(),
        |job| job.user.uid += 1,
        |job| job.name = "trainer".into(),
        |job| job.state = JobState::Failed,
        |job| job.shares[0].cpus += 1,
        |job| job.id = job.id.task(1),
        |job| job.started_at = at(19_950.0),
    ];
    let mut earlier = vec![run(10, "train", 100.0)];
    for (number, change) in (1..).zip(changes) {
        let mut other = run(number, "train", 100.0);
        change(&mut other);
        other.ended_at = other.started_at.map(|at| at + std::time::Duration::from_secs(100));
        earlier.push(other);
    }
    assert_eq!(usual(earlier, &run(20, "train", 900.0)), Some((1, 100.0)));
}

#[test]
fn other_arguments_are_another_job_unless_the_user_named_it() {
    for (name, runs) in [("python", None), ("wrap", None), ("train", Some((1, 100.0)))] {
        let other = JobRecord { command: "/usr/bin/python plot.py".into(), ..run(1, name, 100.0) };
        assert_eq!(usual(vec![other], &run(2, name, 900.0)), runs, "{name}");
    }
}
