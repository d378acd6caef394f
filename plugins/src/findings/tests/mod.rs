//! Tests the finding scripts' thresholds and advice. `tests/cluster/findings.rs` tries them on real
//! programs.

mod advice;
mod advice_properties;
mod load;
mod stacks;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use anthill_protocol::api::profile::Finding;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::resources::Resources;
use serde_json::{Value, json};

use super::functions;
use super::options::Dialect;
use crate::*;

fn changed(mut value: Value, changes: &[(&str, Value)]) -> Value {
    for (pointer, new) in changes {
        *value.pointer_mut(pointer).unwrap() = new.clone();
    }
    value
}

/// The facts of a job that used what it requested, with `changes` applied.
fn facts(changes: &[(&str, Value)]) -> Facts {
    let requested = json!({
        "nodes": 1, "tasks": 1, "cpus_per_task": 8, "gpus": 0, "features": [], "exclusive": false,
        "memory_bytes": 8_u64 << 30, "time_seconds": 3600, "on": [], "not_on": [], "slurm": null,
        "workstations": false, "prefer_nodes": [], "may_requeue": true, "sends_mail": false,
        "is_unconfined": false, "memory_per_cpu_bytes": null,
    });
    let job = json!({
        "id": "1", "name": "solve", "user": "u1", "attempt": 1, "nodes": ["a"], "url": "",
        "state": "completed", "submitted_at": "2027-01-01T00:00:00Z", "elapsed_seconds": 3000.0,
        "started_at": "2027-01-01T00:00:00Z", "partition": "", "account": "", "suspended_seconds": 0.0,
        "allocation": [], "earlier_attempts": [], "command": "", "folder": "", "ranks": [], "findings": [],
        "lost": {"owner_seconds": 0.0, "suspension_seconds": 0.0, "neighbours_seconds": 0.0},
        "units": {}, "time": {}, "commands": [], "timeline": [], "killed_below_limit_on": [],
        "requested": requested,
        "after": [],
        "usage": {"memory_peak_bytes": 6_u64 << 30},
        "metrics": {"cpu_used_cores": {"min": 1.0, "avg": 7.5, "max": 8.0}},
    });
    let job: JobView = serde_json::from_value(changed(job, changes)).unwrap();
    let metrics = job.analysis.as_ref().unwrap().metrics.clone();
    let nodes = vec![NodeFacts { name: job.nodes[0].clone(), cpus: 8, metrics }];
    let requested = &job.requested;
    let request = Resources {
        nodes: Some(requested.nodes),
        tasks: Some(requested.tasks),
        cpus: Some(requested.cpus_per_task),
        memory_bytes: requested.memory_bytes.filter(|_| requested.memory_per_cpu_bytes.is_none()),
        memory_per_cpu_bytes: requested.memory_per_cpu_bytes,
        time_seconds: requested.time_seconds,
        exclusive: requested.exclusive,
        ..Resources::default()
    };
    Facts { nodes, request: request.into(), admission: Some(Arc::new(|_| true)), ..Facts::new(job) }
}

static SHIPPED: LazyLock<Findings> =
    LazyLock::new(|| Findings::with_site_scripts(&BTreeMap::new()));

fn steady(cores: f64) -> Value {
    json!({"min": cores, "avg": cores, "max": cores})
}

/// The metrics of a job that kept `busy` CPUs busy while `waiting` threads waited, and other work
/// kept `others` busy.
fn cpu_metrics(busy: f64, waiting: f64, others: f64) -> (&'static str, Value) {
    let metrics = json!({
        "cpu_used_cores": steady(busy), "cpu_waiting_threads": steady(waiting),
        "others_cpu_used_cores": steady(others),
    });
    ("/metrics", metrics)
}

fn kinds(facts: &Facts) -> Vec<String> {
    findings(facts).into_iter().map(|finding| finding.kind).collect()
}

fn find(kind: &str, facts: &Facts) -> Option<Finding> {
    findings(facts).into_iter().find(|one| one.kind == kind)
}

fn findings(facts: &Facts) -> Vec<Finding> {
    let (found, failures) = SHIPPED.evaluate(facts);
    assert!(failures.is_empty(), "{failures:?}");
    found
}

#[test]
fn every_shipped_script_compiles() {
    for script in Findings::scripts(&BTreeMap::new()) {
        Findings::single(&script.kind, &script.source).unwrap();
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
    for (seconds, advice) in [(0.0, "--exclusive"), (900.0, "--workstations")] {
        let facts = facts(&[
            cpu_metrics(4.0, 4.0, 4.0),
            ("/lost/owner_seconds", json!(seconds)),
            ("/requested/workstations", json!(seconds > 0.0)),
        ]);
        assert!(find("noisy_neighbour", &facts).unwrap().advice.contains(advice));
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
        let found = findings(&Facts { ranks: RankFacts::of(&ranks), ..facts(&[]) });
        found.iter().any(|one| one.kind == "rank_imbalance")
    };
    assert!(is_imbalanced([Some(1000.0), Some(2900.0)]));
    assert!(!is_imbalanced([None, Some(2900.0)]) && !is_imbalanced([None, None]));
}

#[test]
fn memory_that_levels_off_is_not_growth() {
    let found = |gib: fn(i64) -> i64| {
        let points: Vec<_> = (0..50).map(|n| (60 * n, (gib(n) << 30) as f64, 60)).collect();
        let memory = SeriesFacts { min: Vec::new(), median: Vec::new(), max: points };
        kinds(&Facts { series: [("memory_used_bytes".into(), memory)].into(), ..facts(&[]) })
    };
    assert_eq!((found(|n| n), found(|n| n.min(30))), (vec!["memory_growth".into()], vec![]));
}

#[test]
fn a_script_cannot_exceed_its_limits_or_modify_its_input() {
    for (source, cause) in [
        ("loop {}", "Too many operations"),
        ("let text = \"x\"; loop { text += text; }", "too large"),
        ("fn deeper() { deeper() } deeper()", "Stack overflow"),
        ("job.state = \"failed\"", "constant"),
        ("#{ severity: \"grave\", message: \"\", advice: \"\" }", "grave"),
    ] {
        let (_, failures) = Findings::single("bad", source).unwrap().evaluate(&facts(&[]));
        assert!(failures[0].to_string().contains(cause), "{source}: {failures:?}");
    }
    for source in ["import \"/etc/passwd\" as secret;", "jobb.state", "eval(\"1\")"] {
        assert!(Findings::single("bad", source).is_err(), "{source}");
    }
}

fn has_finding(kind: &str, facts: &Facts) -> bool {
    find(kind, facts).is_some()
}

#[test]
fn a_finding_needs_a_run_that_is_long_enough_and_waste_that_is_large_enough() {
    let serial = ("/metrics/cpu_used_cores", steady(1.0));
    let idle = ("/metrics/cpu_used_cores", steady(2.0));
    let crowded =
        ("/metrics", json!({"cpu_used_cores": steady(8.0), "cpu_waiting_threads": steady(24.0)}));
    let neighbour = json!({
        "cpu_used_cores": steady(4.0), "cpu_waiting_threads": steady(4.0),
        "others_cpu_used_cores": steady(4.0),
    });
    let on_storage = ("/time", json!({"io_wait_seconds": 3.0}));
    let usual = ("/state", json!("completed"));
    let brief = ("/elapsed_seconds", json!(10.0));
    let small = ("/usage/memory_peak_bytes", json!(1 << 20));
    let elapsed = "/elapsed_seconds";
    let time_limit = "/requested/time_seconds";
    let memory_limit = "/requested/memory_bytes";
    for (kind, fault, figure, without, with) in [
        ("serial_on_many_cores", serial, elapsed, 4, 5_u64),
        ("idle_cpus", idle, elapsed, 4, 5),
        ("oversubscribed", crowded, elapsed, 2, 3),
        ("noisy_neighbour", ("/metrics", neighbour), elapsed, 2, 3),
        ("io_bound", on_storage, elapsed, 2, 3),
        ("idle_gpu", usual.clone(), elapsed, 29, 30),
        ("time_overrequested", brief, time_limit, 1809, 1810),
        ("time_overrequested", usual.clone(), time_limit, 11_999, 12_000),
        ("memory_overrequested", small, memory_limit, (513 << 20) - 1, 513 << 20),
        ("memory_overrequested", usual, memory_limit, (12 << 30) - 1, 12 << 30),
    ] {
        let found = [without, with].map(|value| {
            let mut facts = facts(&[fault.clone(), (figure, json!(value))]);
            facts.job.usage.cpu_seconds = Some(1.0);
            let node = facts.job.nodes[0].clone();
            facts.gpus.push(GpuFacts { name: "0".into(), node, utilization: 0.0 });
            facts.series.insert("others_cpu_used_cores".into(), highest(vec![(0, 4.0, 60)]));
            has_finding(kind, &facts)
        });
        assert_eq!(found, [false, true], "{kind}, {figure}");
    }
}

fn highest(max: Vec<(i64, f64, u64)>) -> SeriesFacts {
    SeriesFacts { min: Vec::new(), median: Vec::new(), max }
}

#[test]
fn a_stall_is_ten_seconds_in_a_short_run_and_half_an_hour_in_a_long_one() {
    for (elapsed, least) in [(20, 10), (1000, 300), (864_000, 1800)] {
        let found = [least - 1, least].map(|quiet| {
            let mut facts = facts(&[("/elapsed_seconds", json!(elapsed))]);
            let cpu = vec![(0, 0.0, quiet), (quiet as i64, 8.0, elapsed - quiet)];
            facts.series.insert("cpu_used_cores".into(), highest(cpu));
            has_finding("stalled", &facts)
        });
        assert_eq!(found, [false, true], "{elapsed}");
    }
}

#[test]
fn memory_growth_needs_eight_points_and_32_mib() {
    for (count, step_mib, is_found) in [(8, 6.4, true), (8, 6.3, false), (7, 100.0, false)] {
        let bytes = |n: i64| (n as f64 * step_mib * 1024.0).ceil() * 1024.0 + (n * 1024) as f64;
        let points = (0..count).map(|n| (60 * n, bytes(n), 60)).collect();
        let series = [("memory_used_bytes".into(), highest(points))].into();
        assert_eq!(has_finding("memory_growth", &Facts { series, ..facts(&[]) }), is_found);
    }
}

#[test]
fn advice_rounds_up_in_larger_units_past_4_gib_and_4_hours() {
    let engine = functions::engine(Dialect::Anthill, 1);
    for (call, option) in [
        ("mem_option(4032.0 * 1048576)", "--mem 4032M"),
        ("mem_option(4097.0 * 1048576)", "--mem 5G"),
        ("time_option(239.0 * 60)", "--time 239m"),
        ("time_option(241.0 * 60)", "--time 5h"),
    ] {
        assert_eq!(engine.eval::<String>(call).unwrap(), option);
    }
}

#[test]
fn a_job_on_ten_thousand_nodes_gets_its_findings_as_a_small_one_does() {
    let source = include_str!("../../../findings/idle_node.rhai");
    for count in [2, 10_000] {
        let mut facts = facts(&[]);
        let cpu = facts.nodes[0].metrics["cpu_used_cores"];
        let mut metrics = facts.nodes[0].metrics.clone();
        metrics.extend((0..25).map(|number| (format!("m{number}"), cpu)));
        facts.nodes = Vec::from_iter((0..count).map(|number| NodeFacts {
            name: format!("n{number}").parse().unwrap(),
            cpus: 8,
            metrics: metrics.clone(),
        }));
        facts.nodes[1].metrics.get_mut("cpu_used_cores").unwrap().avg = 0.0;
        let (found, failures) = Findings::single("idle_node", source).unwrap().evaluate(&facts);
        assert!(failures.is_empty(), "{failures:?}");
        assert_eq!(found[0].nodes, [facts.nodes[1].name.clone()]);
    }
}

#[test]
fn a_node_is_idle_only_in_a_run_of_three_seconds() {
    let is_found = |seconds: f64| {
        let mut facts = facts(&[("/elapsed_seconds", json!(seconds))]);
        let mut metrics = facts.nodes[0].metrics.clone();
        metrics.get_mut("cpu_used_cores").unwrap().avg = 0.0;
        facts.nodes.push(NodeFacts { name: "b".parse().unwrap(), cpus: 8, metrics });
        has_finding("idle_node", &facts)
    };
    assert_eq!([2.99, 3.0].map(is_found), [false, true]);
}

#[test]
fn ranks_are_judged_from_one_and_a_half_seconds_of_cpu_and_one_second_of_extra_work() {
    let with_ranks = |ranks: [(f64, f64); 2]| {
        let ranks = ranks.map(|(cpu, work)| {
            json!({"rank": 0, "node": "a", "time": {}, "cpu_seconds": cpu, "work_seconds": work,
                   "mpi_fraction": 1.0 - work / cpu})
        });
        let ranks: Vec<_> = serde_json::from_value(json!(ranks)).unwrap();
        Facts { ranks: RankFacts::of(&ranks), ..facts(&[("/elapsed_seconds", json!(2.0))]) }
    };
    let is_mpi_bound = |cpu| has_finding("mpi_bound", &with_ranks([(cpu, 0.25); 2]));
    assert_eq!([1.49, 1.5].map(is_mpi_bound), [false, true]);
    let is_imbalanced =
        |extra: f64| has_finding("rank_imbalance", &with_ranks([(2.0, 0.5), (2.0, 0.5 + extra)]));
    assert_eq!([0.99, 1.0].map(is_imbalanced), [false, true]);
}
