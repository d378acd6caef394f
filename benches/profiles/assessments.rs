//! Measures the lists and reports that read assessments, with a year of jobs that all have one.

use std::time::Instant;

use anthill_collector::{AssessedFinding, Assessment, CodeUse};
use anthill_protocol::JobId;
use anthill_protocol::api::profile::Severity;
use jiff::Timestamp;

use crate::history::{self, JOBS, NODES};
use crate::{ANTHILL, Cluster};

const KINDS: [&str; 4] = ["idle_cpus", "io_bound", "memory_overrequested", "time_overrequested"];

/// An assessment with the most functions and libraries, of one of 300 applications. A job has two
/// findings on average.
fn assessment(number: u64, start: i64) -> Assessment {
    let application = number % 300;
    let finding = |kind: &&str| AssessedFinding {
        kind: kind.to_string(),
        severity: Severity::Warning,
        message: format!("The job kept {} of its 128 CPUs busy on average.", number % 64),
        advice: "The job needs all of its CPUs only briefly: run that part as its own job.".into(),
    };
    let function = |_| {
        let name = format!("solver_{application}::integrate_step_{}", fastrand::u32(..100));
        ((name, Some(format!("app{application}"))), 0.1)
    };
    let library = |place| (format!("lib{}.so.3", (application + place) % 200), 0.05);
    Assessment {
        job: JobId::new(number),
        started_at: Timestamp::from_second(start).unwrap(),
        announced_at: None,
        command: Some(format!("app{application}")),
        findings: KINDS.iter().filter(|_| fastrand::bool()).map(finding).collect(),
        code: Some(CodeUse {
            deadlocked_fraction: if number.is_multiple_of(100) { 0.5 } else { 0.0 },
            python_package: application.is_multiple_of(3).then(|| "numpy".into()),
            functions: (0..8).map(function).collect(),
            libraries: (0..8).map(library).collect(),
        }),
    }
}

pub(crate) fn measure() {
    let jobs = std::env::var("ANTHILL_BENCH_JOBS").map_or(JOBS, |count| count.parse().unwrap());
    let cluster = Cluster::new();
    let up = || cluster.run(ANTHILL, &["up", "--detach", "--port", "0"]);
    up();
    cluster.run(ANTHILL, &["down"]);
    let data = cluster.path("collector-1/data");
    let new_year = "2025-01-01T00:00Z".parse::<Timestamp>().unwrap().as_second();
    let numbers = 1..jobs + 1;
    history::record_a_year(&data, new_year, numbers.clone(), NODES);
    history::with_history(&data, async |history| {
        for first in numbers.clone().step_by(1000) {
            let batch = (first..numbers.end.min(first + 1000)).map(|number| {
                assessment(number, history::start_in_year(new_year, &numbers, number))
            });
            history.records.store_assessments(batch.collect()).await.unwrap();
        }
    });
    let since = Instant::now();
    up();
    cluster.run(ANTHILL, &["jobs", "--all", "--name", "run-0000001"]);
    println!("The first search after a start: {:.1} s", since.elapsed().as_secs_f64());

    println!("Target: 1,000 ms with {jobs} assessed jobs stored");
    let year = "from=2025&to=2026&zone=Europe/Berlin";
    for (what, path, expected) in [
        ("Search by finding and user", "/jobs?finding=io_bound&user=u7".into(), "I/O bound"),
        ("A year by application", format!("/api/v1/usage?{year}&by=application"), "app3 (numpy)"),
        ("A year by user and finding", format!("/api/v1/usage?{year}&by=user,finding"), "u7/"),
        ("A month by name", "/api/v1/usage?from=2025-03&to=2025-04&by=name&top=500".into(), "run-"),
        ("A year's hotspots", format!("/usage/hotspots?{year}"), "integrate_step"),
        ("A monthly report", "/api/v1/usage/report?month=2025-03".into(), "Who needs help"),
    ] {
        cluster.time(what, &path, expected);
    }
    cluster.print_memory();
}
