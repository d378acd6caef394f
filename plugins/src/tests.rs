//! The scripts' thresholds and advice. `tests/cluster/findings.rs` tries them on real programs.

use std::collections::BTreeMap;

use anthill_protocol::profile::Finding;
use anthill_protocol::view::JobView;
use serde_json::{Value, json};

use super::*;

/// A job that used what it asked for, with `changes` laid over it.
fn facts(changes: &[(&str, Value)]) -> Facts {
    let mut job = json!({
        "id": "1", "name": "solve", "user": "u1", "attempt": 1, "nodes": ["a"], "url": "",
        "state": "completed", "submitted_at": "2027-01-01T00:00:00Z", "elapsed_seconds": 3000.0,
        "started_at": "2027-01-01T00:00:00Z", "partition": "", "account": "", "suspended_seconds": 0.0,
        "allocation": [], "earlier_attempts": [], "command": "", "folder": "", "ranks": [], "findings": [],
        "lost": {"owner_seconds": 0.0, "suspension_seconds": 0.0, "neighbours_seconds": 0.0},
        "units": {}, "time": {}, "commands": [], "timeline": [], "killed_below_limit_on": [],
        "requested": {"nodes": 1, "tasks": 1, "cpus_per_task": 8, "gpus": 0, "features": [], "exclusive": false,
                      "memory_bytes": 8_u64 << 30, "time_seconds": 3600, "on": [], "not_on": [],
                      "workstations": false, "prefer_nodes": [], "may_requeue": true, "sends_mail": false},
        "after": [],
        "usage": {"memory_peak_bytes": 6_u64 << 30},
        "metrics": {"cpu_used_cores": {"min": 1.0, "avg": 7.5, "max": 8.0}},
    });
    for (pointer, value) in changes {
        *job.pointer_mut(pointer).unwrap() = value.clone();
    }
    let job: JobView = serde_json::from_value(job).unwrap();
    let metrics = job.analysis.as_ref().unwrap().metrics.clone();
    let nodes = vec![NodeFacts { name: job.nodes[0].clone(), cpus: 8, metrics }];
    Facts { job, nodes, ranks: None, gpus: Vec::new(), series: BTreeMap::new() }
}

fn findings(facts: &Facts) -> Vec<Finding> {
    let (found, failures) = Findings::with(&BTreeMap::new()).examine(facts);
    assert!(failures.is_empty(), "{failures:?}");
    found
}

#[test]
fn every_shipped_script_compiles() {
    for script in Findings::scripts(&BTreeMap::new()) {
        Findings::only(&script.kind, &script.source).unwrap();
    }
}

#[test]
fn a_healthy_or_unmeasured_job_has_no_findings() {
    assert_eq!(findings(&facts(&[])), []);
    assert_eq!(findings(&facts(&[("/metrics", json!({})), ("/usage", json!({}))])), []);
    let waiting = [
        ("/state", json!("pending")),
        ("/elapsed_seconds", json!(null)),
        ("/started_at", json!(null)),
    ];
    assert_eq!(findings(&facts(&waiting)), []);
}

#[test]
fn each_fault_gets_its_finding_and_what_to_ask_for() {
    let spread = |avg, max| json!({"min": 0.0, "avg": avg, "max": max});
    let crowded =
        json!({"cpu_used_cores": spread(8.0, 8.0), "cpu_waiting_threads": spread(24.0, 24.0)});
    for (change, kind, advice) in [
        (("/metrics/cpu_used_cores", spread(0.98, 1.02)), "serial_on_many_cores", "--cpus 1"),
        (("/metrics/cpu_used_cores", spread(2.2, 2.9)), "idle_cpus", "--cpus 3"),
        (("/metrics", crowded), "oversubscribed", "--cpus 32"),
        (("/state", json!("out_of_memory")), "out_of_memory", "--mem 16G"),
        (("/state", json!("timeout")), "out_of_time", "--time 120m"),
        (("/usage/memory_peak_bytes", json!(1 << 30)), "memory_overrequested", "--mem 1280M"),
        (("/requested/time_seconds", json!(86400)), "time_overrequested", "--time 75m"),
    ] {
        let found = findings(&facts(&[change]));
        assert!(matches!(&found[..], [one] if one.kind == kind), "{found:?}");
        assert!(found[0].advice.contains(advice) && !found[0].evidence.is_empty(), "{found:?}");
    }
}

#[test]
fn the_advice_about_a_neighbour_depends_on_whether_that_is_an_owner() {
    let steady = |cores| json!({"min": cores, "avg": cores, "max": cores});
    let metrics = json!({
        "cpu_used_cores": steady(4.0), "cpu_waiting_threads": steady(4.0),
        "others_cpu_used_cores": steady(4.0),
    });
    for (seconds, advice) in [(0.0, "--exclusive"), (900.0, "--workstations")] {
        let mut facts =
            facts(&[("/metrics", metrics.clone()), ("/lost/owner_seconds", json!(seconds))]);
        let others = SeriesFacts { min: Vec::new(), median: Vec::new(), max: vec![(0, 4.0, 60)] };
        facts.series.insert("others_cpu_used_cores".into(), others);
        let found = findings(&facts).into_iter().find(|one| one.kind == "noisy_neighbour");
        assert!(found.unwrap().advice.contains(advice));
    }
}

#[test]
fn a_job_killed_below_its_limit_is_not_told_to_ask_for_more() {
    let changes = [("/state", json!("out_of_memory")), ("/killed_below_limit_on", json!(["a"]))];
    let found = findings(&facts(&changes)).remove(0);
    assert!(found.message.contains("below its limit of 8 GiB"), "{found:?}");
    assert!(!found.advice.contains("--mem"), "{found:?}");
}

#[test]
fn ranks_whose_work_is_unknown_are_not_called_imbalanced() {
    let is_imbalanced = |work: [Option<f64>; 2]| {
        let rank = |seconds| json!({"rank": 0, "node": "a", "work_seconds": seconds, "time": {}});
        let ranks: Vec<_> = serde_json::from_value(json!(work.map(rank))).unwrap();
        let found = findings(&Facts { ranks: Ranks::of(&ranks), ..facts(&[]) });
        found.iter().any(|one| one.kind == "rank_imbalance")
    };
    assert!(is_imbalanced([Some(1000.0), Some(2900.0)]));
    assert!(!is_imbalanced([None, Some(2900.0)]) && !is_imbalanced([None, None]));
}

#[test]
fn memory_that_levels_off_is_not_growth() {
    let kinds = |gib: fn(i64) -> i64| {
        let points: Vec<_> = (0..50).map(|n| (60 * n, (gib(n) << 30) as f64, 60)).collect();
        let memory = SeriesFacts { min: Vec::new(), median: Vec::new(), max: points };
        let found = findings(&Facts {
            series: [("memory_used_bytes".into(), memory)].into(),
            ..facts(&[])
        });
        found.into_iter().map(|finding| finding.kind).collect::<Vec<_>>()
    };
    assert_eq!((kinds(|n| n), kinds(|n| n.min(30))), (vec!["memory_growth".into()], vec![]));
}

#[test]
fn a_script_cannot_run_away_or_change_what_the_next_one_sees() {
    for (source, cause) in [
        ("loop {}", "Too many operations"),
        ("let text = \"x\"; loop { text += text; }", "too large"),
        ("fn deeper() { deeper() } deeper()", "Stack overflow"),
        ("job.state = \"failed\"", "constant"),
        ("#{ severity: \"grave\", message: \"\", advice: \"\" }", "grave"),
    ] {
        let (_, failures) = Findings::only("bad", source).unwrap().examine(&facts(&[]));
        assert!(failures[0].to_string().contains(cause), "{source}: {failures:?}");
    }
    for source in ["import \"/etc/passwd\" as secret;", "jobb.state", "eval(\"1\")"] {
        assert!(Findings::only("bad", source).is_err(), "{source}");
    }
}
