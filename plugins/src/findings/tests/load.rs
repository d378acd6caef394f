//! Tests that findings judge a job by what it wanted, and not by what a busy node gave it.

use anthill_protocol::api::profile::Severity;

use super::*;

fn with_cpus(cpus: u32, changes: &[(&str, Value)]) -> Facts {
    let mut facts = facts(&[changes, &[("/requested/cpus_per_task", json!(cpus))]].concat());
    facts.nodes[0].cpus = cpus;
    facts
}

#[test]
fn a_job_that_named_no_cpus_is_measured_against_the_machine() {
    let unconfined = ("/requested/is_unconfined", json!(true));
    for held in [0, 1] {
        let judge = |metrics| {
            let mut facts = with_cpus(1, &[unconfined.clone(), metrics]);
            facts.nodes[0].cpus = held;
            findings(&facts)
        };
        assert_eq!(judge(cpu_metrics(7.0, 0.6, 0.0)), []);
        let found = judge(cpu_metrics(1.9, 6.0, 0.1));
        assert!(matches!(&found[..], [one] if one.severity == Severity::Hint), "{found:?}");
        assert!(found[0].message.contains("shared 2 CPUs"), "{found:?}");
        assert!(found[0].advice.contains("-j2") && !found[0].advice.contains("--cpus"));
        assert_eq!(judge(cpu_metrics(1.0, 1.0, 1.0))[0].kind, "noisy_neighbour");
    }
}

#[test]
fn threads_that_wait_for_a_cpu_are_neither_serial_nor_idle() {
    let found = |busy, waiting| kinds(&with_cpus(2, &[cpu_metrics(busy, waiting, 1.0)]));
    assert_eq!(found(0.9, 0.6), ["noisy_neighbour"]);
    assert_eq!(found(0.3, 0.7), ["serial_on_many_cores", "noisy_neighbour"]);

    // Two threads ran for only part of the time, and never got more than one CPU.
    let mut facts = with_cpus(2, &[cpu_metrics(1.0, 0.2, 0.0)]);
    assert_eq!(kinds(&facts), ["serial_on_many_cores"]);
    let line = |value: fn(i64) -> f64| SeriesFacts {
        median: (0..15).map(|second| (second, value(second), 1)).collect(),
        ..highest(Vec::new())
    };
    facts.series.insert("cpu_used_cores".into(), line(|_| 1.0));
    facts.series.insert("cpu_waiting_threads".into(), line(|second| f64::from(second < 3)));
    assert_eq!(findings(&facts), []);
}

#[test]
fn a_wait_for_a_cpu_is_a_share_of_the_whole_run() {
    let neighbour =
        |busy, waiting| find("noisy_neighbour", &with_cpus(1, &[cpu_metrics(busy, waiting, 1.0)]));
    let found = neighbour(0.26, 0.33).unwrap();
    assert!(found.message.contains("33%") && found.advice.contains("1.5 times"), "{found:?}");
    let severities = [0.24, 0.25, 0.79, 0.8].map(|waiting| Some(neighbour(0.1, waiting)?.severity));
    assert_eq!(
        severities,
        [None, Some(Severity::Hint), Some(Severity::Hint), Some(Severity::Warning)]
    );
}

#[test]
fn too_many_threads_are_a_warning_only_if_neighbours_cannot_explain_the_queue() {
    for (busy, waiting, severity) in [
        (2.0, 0.98, None),
        (2.0, 1.0, Some(Severity::Hint)),
        (2.0, 1.58, Some(Severity::Hint)),
        (2.0, 1.62, Some(Severity::Warning)),
        (1.0, 4.9, Some(Severity::Hint)),
        (1.0, 5.0, Some(Severity::Warning)),
    ] {
        let found = find("oversubscribed", &with_cpus(2, &[cpu_metrics(busy, waiting, 0.0)]));
        assert_eq!(found.map(|one| one.severity), severity, "{busy}, {waiting}");
    }
}

#[test]
fn ranks_that_spin_while_a_peer_has_no_cpu_are_not_bound_by_mpi() {
    for (in_mpi, waiting, is_found) in
        [(0.55, 0.0, true), (0.55, 0.4, false), (0.95, 0.49, true), (0.95, 0.5, false)]
    {
        let rank =
            json!({"rank": 0, "node": "a", "time": {}, "cpu_seconds": 9, "mpi_fraction": in_mpi});
        let ranks: Vec<_> = serde_json::from_value(json!([rank, rank])).unwrap();
        let facts = with_cpus(2, &[cpu_metrics(2.0 - waiting, waiting, waiting)]);
        let facts = Facts { ranks: RankFacts::of(&ranks), ..facts };
        assert_eq!(has_finding("mpi_bound", &facts), is_found, "{in_mpi}, {waiting}");
    }
}
