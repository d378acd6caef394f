//! Tests how advice is fitted to the cluster, worded, and kept from contradicting itself.

use anthill_protocol::api::profile::Severity;

use super::*;

fn advice(kind: &str, facts: &Facts) -> String {
    find(kind, facts).unwrap().advice
}

fn state(name: &str) -> (&'static str, Value) {
    ("/state", json!(name))
}

fn growing_memory(changes: &[(&str, Value)]) -> Facts {
    let points = (0..10).map(|n| (n, ((n + 1) << 26) as f64, 1)).collect();
    Facts { series: [("memory_used_bytes".into(), highest(points))].into(), ..facts(changes) }
}

#[test]
fn advice_stops_at_what_the_cluster_accepts() {
    let within = |cpus, seconds, change| {
        let accepts = move |asked: &Resources| {
            asked.cpus <= Some(cpus) && asked.time_seconds <= Some(seconds)
        };
        let facts = Facts { admission: Some(Arc::new(accepts)), ..facts(&[change]) };
        findings(&facts).remove(0).advice
    };
    let crowded = || cpu_metrics(8.0, 24.0, 0.0);
    assert!(within(12, 3600, crowded()).starts_with("Ask for --cpus 12, or"));
    assert!(within(8, 3600, crowded()).starts_with("Have each task limit"));
    assert!(within(8, 5400, state("timeout")).ends_with("try --time 90m."));
    assert!(within(8, 3600, state("timeout")).starts_with("No longer limit"));
}

#[test]
fn advice_says_when_the_limits_are_unknown() {
    let mut facts = facts(&[state("timeout")]);
    assert!(!advice("out_of_time", &facts).contains("limits"));
    facts.job.slurm_id = Some("1".into());
    assert!(advice("out_of_time", &facts).contains("limits allow"));
    facts.job.slurm_id = None;
    facts.admission = Some(Arc::new(|_| false));
    assert!(advice("out_of_time", &facts).contains("--time 120m. Check"));
}

#[test]
fn a_job_from_sbatch_is_advised_in_slurms_notation() {
    let facts =
        facts(&[("/requested/slurm", json!({})), state("timeout"), cpu_metrics(1.0, 0.0, 0.0)]);
    assert!(advice("out_of_time", &facts).contains("--time 02:00:00"));
    assert!(advice("serial_on_many_cores", &facts).contains("--cpus-per-task 1"));
    let script = r#"#{ severity: "hint", message: "", advice: time_option(90000.0) }"#;
    let (found, _) = Findings::single("own", script).unwrap().evaluate(&facts);
    assert_eq!(found[0].advice, "--time 1-01:00:00");
}

#[test]
fn a_job_with_memory_for_each_cpu_keeps_enough_on_fewer_cpus() {
    let per_cpu = ("/requested/memory_per_cpu_bytes", json!(1 << 30));
    let serial = facts(&[per_cpu.clone(), cpu_metrics(1.0, 0.0, 0.0)]);
    assert!(advice("serial_on_many_cores", &serial).contains("--cpus 1 --mem-per-cpu 8G"));
    let killed = facts(&[per_cpu, state("out_of_memory")]);
    assert!(advice("out_of_memory", &killed).contains("--mem-per-cpu 2048M"));
}

#[test]
fn growing_memory_is_not_called_too_much_and_is_a_warning_only_when_it_matters() {
    let brief = [("/usage/memory_peak_bytes", json!(640 << 20)), ("/elapsed_seconds", json!(13))];
    let mut facts = growing_memory(&brief);
    facts.job.requested.time_seconds = None;
    let found = findings(&facts);
    assert!(matches!(&found[..], [one] if !one.advice.contains("--mem")), "{found:?}");

    for (seconds, has_ended, severity) in [
        (599, true, Severity::Hint),
        (600, true, Severity::Warning),
        (59, false, Severity::Hint),
        (60, false, Severity::Warning),
    ] {
        let mut facts = growing_memory(&[("/elapsed_seconds", json!(seconds))]);
        facts.job.ended_at = facts.job.started_at.filter(|_| has_ended);
        assert_eq!(find("memory_growth", &facts).unwrap().severity, severity, "{seconds}");
    }
}

#[test]
fn a_job_that_was_stuck_at_its_time_limit_is_not_told_to_ask_for_more() {
    let with_cpu = |cpu| Facts {
        series: [("cpu_used_cores".into(), highest(cpu))].into(),
        ..facts(&[state("timeout")])
    };
    let found = findings(&with_cpu(vec![(0, 8.0, 1000), (1000, 0.0, 2000)]));
    assert!(matches!(&found[..], [one] if !one.advice.contains("--time")), "{found:?}");
    let recovered = with_cpu(vec![(0, 0.0, 2000), (2000, 8.0, 1000)]);
    assert_eq!(kinds(&recovered), ["out_of_time", "stalled"]);
}

#[test]
fn a_sites_scripts_can_supersede_findings_and_settle_options() {
    let with_scripts = |scripts: &[(&str, &str)]| {
        let script = |(kind, rest): &(&str, &str)| {
            let source = format!(r#"#{{ severity: "critical", message: "", {rest} }}"#);
            ((*kind).to_owned(), source.into())
        };
        let set = Findings::with_site_scripts(&scripts.iter().map(script).collect());
        let (found, failures) = set.evaluate(&facts(&[cpu_metrics(1.0, 0.0, 0.0)]));
        assert!(failures.is_empty(), "{failures:?}");
        Vec::from_iter(found.into_iter().map(|one| format!("{}: {}", one.kind, one.advice)))
    };
    let more = r#"advice: [#{ raise: #{ cpus: 16 }, say: "Use {option}." }]"#;
    assert_eq!(with_scripts(&[("a", more)]), ["a: Use --cpus 16."]);
    let rivals = [
        ("a", r#"advice: "A.", supersedes: ["b", "serial_on_many_cores", "idle_cpus"]"#),
        ("b", r#"advice: "B.", supersedes: ["a"]"#),
    ];
    assert_eq!(with_scripts(&rivals), ["a: A."]);
}
