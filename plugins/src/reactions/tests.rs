//! Tests how reactions are compiled and evaluated, and how their actions are delivered.

mod thresholds;

use std::path::Path;
use std::sync::Arc;

use anthill_protocol::JobId;
use anthill_protocol::alert::{ActionOutcome, AlertState, InstalledScript, QueueAction};
use anthill_protocol::telemetry::metric::{self, SeriesKey};
use anthill_protocol::telemetry::readings::Readings;

use super::alert_state::AlertTracker;
use super::delivery::Delivery;
use super::evaluator::Evaluator;
use super::*;

#[test]
fn every_shipped_reaction_passes_its_examples() {
    for (name, source) in SHIPPED {
        let cases =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("reactions/{name}.test.toml"));
        let results = run_test_cases(name, source, &cases).unwrap();
        assert!(results.len() > 1);
        for CaseResult { case, passed, happened, .. } in results {
            assert!(passed, "{name}, {case}: {happened:?}");
        }
    }
}

#[test]
fn a_mistake_is_rejected_with_its_line() {
    let fires = "fn fires(node) { true }";
    let mistakes = [
        ("fn fires(node) { node.valeu(\"load1\") > 1 }", "valeu"),
        ("fn fires(node) { node.load1 > 1 }", "is read as"),
        ("fn fires(node) { node.value(\"load\" + node.name) > 1 }", "in quotes"),
        ("fn fires(node) { node.avg(\"load1\", \"5x\") > 1 }", "write a duration"),
        ("fn fires(node) { drain(); true }", "actions can be called only"),
        ("fn fires(node) { node.value(\"load1\") > \"5\" }", "compared with text"),
        ("fn fires(node) { node.value(\"load1\") > 5 && node.nme == \"a\" }", "no field nme"),
        ("fn fires(node) { let s = node.name; s.pad(20, \"\"); true }", "pad with a character"),
        ("fn fires(node) { loop {} }", "Too many operations"),
        (
            "const EACH = \"mont\"; fn fires(node) { node.value(\"load1\") > 5 }",
            "EACH names a label",
        ),
        (
            "const ON_AGENT = true; fn fires(node) { node.value(\"drained\") > 0 }",
            "only on collectors",
        ),
        ("fn fires(thing) { true }", "node, job or cluster"),
        ("fn fires(node) { let f = || 1; true }", "|"),
        ("fn fires(node) { open_file(\"/etc/passwd\"); true }", "open_file"),
        ("fn fires(job) { true } fn on_fire(job) { drain() }", "about a node"),
        (&format!("const HOLD_FOR = \"1m\"; {fires}"), "never used"),
        (&format!("const HOLD = \"soon\"; {fires}"), "write a duration"),
        (&format!("fn on_fired(node) {{ }} {fires}"), "never called"),
        (&format!("fn on_fire(node) {{ webhook(\"file:///etc\") }} {fires}"), "write a URL"),
        (
            &format!("fn on_fire(node) {{ email(\"a@b.org\\nBcc: c@d.org\") }} {fires}"),
            "one e-mail address",
        ),
        (&format!("import \"other\"; {fires}"), "import"),
    ];
    for (source, cause) in mistakes {
        let error =
            Reaction::check("slip", &format!("// A comment.\n{source}")).err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("line 2"), "{source}: {error}");
    }
}

/// A snapshot of two nodes that share job 1, with these values of one series.
fn snapshot(second: i64, key: &SeriesKey, values: [Option<f64>; 2]) -> ClusterSnapshot {
    let nodes = ["n1", "n2"].into_iter().zip(values).map(|(name, value)| NodeSnapshot {
        name: name.parse().unwrap(),
        samples: value.map(|value| Readings {
            clock_ms: second * 1000,
            keys: [key.clone()].into(),
            values: vec![value],
        }),
        facts: None,
        jobs: vec![JobId::new(1)],
    });
    let facts = Arc::new(JobFacts::placeholder(JobId::new(1), "u1".into(), "solve".into()));
    let at = jiff::Timestamp::from_second(second).unwrap();
    ClusterSnapshot {
        at,
        second,
        nodes: nodes.collect(),
        jobs: vec![JobSnapshot { facts, nodes: vec![0, 1], is_suspended: false }],
        ..ClusterSnapshot::default()
    }
}

/// Runs a script for 100 seconds. Returns each alert's id, and the seconds at which it fired and
/// was resolved.
fn play(
    source: &str,
    key: SeriesKey,
    values: impl Fn(i64) -> [Option<f64>; 2],
) -> Vec<(String, i64, Option<i64>)> {
    Reaction::check("r", source).unwrap();
    let mut dry_run = DryRun::new("r", source);
    for second in 0..100 {
        dry_run.step(&snapshot(second, &key, values(second)), true);
    }
    dry_run
        .alerts()
        .iter()
        .map(|one| (one.id(), one.since.as_second(), one.resolved_at.map(|at| at.as_second())))
        .collect()
}

#[test]
fn a_jobs_rate_is_over_all_its_nodes_and_a_reset_is_no_spike() {
    let key = metric::CPU_USED.of_job(JobId::new(1));
    let totals =
        |second: i64| [Some((second % 50) as f64), Some(3.0 * (second - 20).max(0) as f64)];
    let script = |limit| {
        format!("const LIMIT = {limit}; fn fires(job) {{ job.sum(\"cpu_used_cores\") > LIMIT }}")
    };
    assert_eq!(play(&script(3.5), key.clone(), totals), [("r/job=1".into(), 21, None)]);
    assert_eq!(play(&script(4.5), key, totals), []);
}

#[test]
fn a_counters_rate_and_the_clusters_lowest_value_can_be_queried() {
    let key = SeriesKey::external("errors_total", Vec::new());
    let totals = |second: i64| [Some((second / 5 * 10) as f64), Some(7.0)];
    let rate = "fn fires(node) { node.rate(\"errors_total\", \"10s\") == 2 }";
    assert_eq!(play(rate, key.clone(), totals), [("r/n1".into(), 10, None)]);
    let lowest = "fn fires(cluster) { cluster.lowest(\"errors_total\") == 7 }";
    assert_eq!(play(lowest, key, totals), [("r".into(), 5, None)]);
}

#[test]
fn a_metric_is_absent_only_from_a_node_that_reports() {
    let values =
        |second| [Some(if second < 10 { 1.0 } else { f64::NAN }), (second < 10).then_some(1.0)];
    let script = "const HOLD = 5; fn fires(node) { node.absent(\"load1\") }";
    assert_eq!(play(script, metric::LOAD_1.of_node(), values), [("r/n1".into(), 25, None)]);
}

#[test]
fn with_one_threshold_a_hovering_value_still_does_not_flap() {
    let values = |second: i64| [Some(if second < 60 && second % 7 < 2 { 2.0 } else { 0.5 }), None];
    let script = "fn fires(node) { node.value(\"load1\") > 1 }";
    assert_eq!(play(script, metric::LOAD_1.of_node(), values), [("r/n1".into(), 0, Some(88))]);
}

#[test]
fn a_standby_that_takes_over_fires_on_time_despite_a_short_gap() {
    let source = "const HOLD = 20; fn fires(node) { node.value(\"load1\") > 1 }".into();
    let mut evaluator = Evaluator::default();
    let mut tracker = AlertTracker::default();
    evaluator.install(
        &[("r".into(), InstalledScript { source, is_dry_run: false, runs_on_agents: false })]
            .into(),
    );
    for second in 0..30 {
        let value = Some(2.0).filter(|_| !(10..15).contains(&second));
        evaluator.evaluate(
            &snapshot(second, &metric::LOAD_1.of_node(), [value, None]),
            &mut tracker,
            second >= 13,
        );
    }
    assert_eq!(tracker.firing().map(|alert| alert.since.as_second()).collect::<Vec<_>>(), [20]);
}

#[test]
fn an_unknown_value_is_not_zero_nor_anything_else() {
    for comparison in ["== 0", "<= 0.0", ">= 0", "!= 0", "< 1", "+ 1 > 0"] {
        let script = format!("fn fires(node) {{ node.value(\"load1\") {comparison} }}");
        assert_eq!(
            play(&script, metric::LOAD_1.of_node(), |_| [Some(f64::NAN), None]),
            [],
            "{comparison}"
        );
    }
    let counted = "fn fires(node) { node.absent(\"cpu_used_cores\") }";
    assert_eq!(play(counted, metric::CPU_USED.of_node(), |_| [Some(1.0), None]), []);
}

#[test]
fn an_alert_survives_a_faulty_message_and_resolves_despite_a_never_seen_metric() {
    let script = r#"fn fires(node) { node.value("load1") > 1 || node.value("gpu_temperature_celsius") > 90 }
        fn message(node) { if node.value("load1") == 2 { node.nmae } }"#;
    let alerts = play(script, metric::LOAD_1.of_node(), |second| {
        [Some(if second < 5 { 2.0 } else { 0.0 }), None]
    });
    assert_eq!(alerts, [("r/fault=script".into(), 0, None), ("r/n1".into(), 0, Some(90))]);
}

#[test]
fn a_jobs_next_attempt_is_evaluated_afresh() {
    let mut dry_run = DryRun::new("r", r#"fn fires(job) { job.min("threads", "5s") > 0 }"#);
    for second in 0..30 {
        let mut snapshot =
            snapshot(second, &metric::THREADS.of_job(JobId::new(1)), [Some(1.0), None]);
        Arc::make_mut(&mut snapshot.jobs[0].facts).attempt += u32::from(second >= 10);
        dry_run.step(&snapshot, true);
    }
    let instances = dry_run
        .alerts()
        .into_iter()
        .map(|one| (one.since.as_second(), one.resolved_at.map(|at| at.as_second())));
    assert_eq!(instances.collect::<Vec<_>>(), [(4, Some(10)), (15, None)]);
}

#[test]
fn notifications_are_sent_in_order_and_switching_to_a_dry_run_sends_none() {
    let source = r#"const CLEAR_HOLD = 0; fn fires(node) { node.value("load1") > 1 }
        fn on_fire(node) { webhook("http://127.0.0.1/") } fn on_recover(node) { webhook("http://127.0.0.1/") }"#;
    let mut evaluator = Evaluator::default();
    let mut tracker = AlertTracker::default();
    let mut sent = Vec::new();
    for second in 0..6 {
        let script = InstalledScript {
            source: source.into(),
            is_dry_run: second == 5,
            runs_on_agents: false,
        };
        evaluator.install(&[("r".into(), script)].into());
        evaluator.evaluate(
            &snapshot(
                second,
                &metric::LOAD_1.of_node(),
                [Some(2.0 * ((second + 1) % 2) as f64), None],
            ),
            &mut tracker,
            true,
        );
    }
    let now = jiff::Timestamp::now();
    while let [(alert, place)] = &tracker.due_actions(&Reactions::default(), now)[..] {
        sent.push(alert.actions[*place].at.as_second());
        tracker.finish_action((alert.occurrence, *place), (ActionOutcome::Done, None), now);
    }
    assert_eq!(sent, [0, 1, 2, 3, 4]);
}

#[test]
fn a_command_is_allowed_or_withdrawn_as_soon_as_its_file_is() {
    let mut dry_run = DryRun::new("r", r#"fn fires(node) { true } fn on_fire(node) { run("it") }"#);
    dry_run.step(&snapshot(0, &metric::LOAD_1.of_node(), [Some(1.0), None]), true);
    let delivery = Delivery::of(&dry_run.alerts()[0], 0);
    let dir = tempfile::tempdir().unwrap();
    let local = crate::local_config::LocalPlugins::new(vec![dir.path().into()]);
    let file = dir.path().join("it.toml");
    let refused = (
        ActionOutcome::Failed,
        Some("this machine's plugins directory does not list it under [commands]".into()),
    );

    assert_eq!(delivery.execute(&local), refused);
    std::fs::write(&file, "[commands.it]\ncommand = '/bin/true'").unwrap();
    assert_eq!(delivery.execute(&local), (ActionOutcome::Done, None));
    std::fs::remove_file(&file).unwrap();
    assert_eq!(delivery.execute(&local), refused);
}

#[test]
fn permitted_actions_are_those_that_the_script_can_reach() {
    let can = |action: &QueueAction, body: &str, more: &str| {
        let source = format!("fn fires(node) {{ true }} fn on_fire(node) {{ {body} }} {more}");
        Reaction::compile("r", &source).unwrap().can_take(action)
    };
    for (body, more, expected) in [
        ("cancel()", "", true),
        ("if node.name == \"n1\" { act(); }", "fn act() { cancel(); }", true),
        ("", "fn on_recover(node) { let done = cancel(); }", true),
        ("Fn(\"cancel\").call()", "", true),
        ("log() /* cancel() */", "// cancel()", false),
        ("log(\"cancel()\")", "", false),
        ("let cancelled = true; log(`${cancelled}`)", "", false),
        ("log()", "fn unused() { cancel() } // unused", false),
        ("cancel()", "fn cancel() { log() }", false),
    ] {
        assert_eq!(can(&QueueAction::Cancel, body, more), expected, "{body} {more}");
    }
    let drain = QueueAction::Drain(String::new());
    assert!(can(&drain, "node.name.drain()", "") && can(&drain, "drain(\"why\")", ""));
    assert!(!can(&drain, "let all = [node.name]; all.drain(0, 1)", ""));

    let computed = r#"const ON_AGENT = true; fn fires(node) { true }
        fn on_fire(node) { Fn(if node.name == "" { "log" } else { "cancel" }).call() }"#;
    let error = Reaction::check("r", computed).err().unwrap().to_string();
    assert!(error.contains("call cancel() by its name"), "{error}");
}

#[test]
fn chat_services_get_no_mention_and_google_chat_only_the_text() {
    let body = |url: &str| {
        let source = format!(
            r#"fn fires(node) {{ true }} fn on_fire(node) {{ webhook("{url}") }}
               fn message(node) {{ "@channel <!here> [a](b)" }}"#
        );
        let mut dry_run = DryRun::new("r", &source);
        dry_run.step(&snapshot(0, &metric::LOAD_1.of_node(), [Some(1.0), None]), true);
        Delivery::of(&dry_run.alerts()[0], 0).webhook_body()
    };
    let text = "@\u{200b}channel &lt;!here&gt; [a]\u{200b}(b)";
    let usual = body("https://chat.example.org/hooks/ops");
    assert_eq!(usual["text"], text);
    assert_eq!(usual["message"], "@channel <!here> [a](b)");
    let google = body("https://chat.googleapis.com/v1/spaces/a/messages?key=b");
    assert_eq!(google, serde_json::json!({ "text": text }));
}

/// What is sent to Alertmanager over ten minutes, by second, for a condition that holds whenever
/// `hot` is true.
async fn sent_to_alertmanager(hot: impl Fn(i64) -> bool) -> Vec<(i64, AlertState)> {
    let source = r#"const CLEAR_HOLD = 0; fn fires(node) { node.value("load1") > 1 }
        fn on_fire(node) { alertmanager("http://127.0.0.1/") }"#;
    let script =
        InstalledScript { source: source.into(), is_dry_run: false, runs_on_agents: false };
    let mut evaluator = Evaluator::default();
    evaluator.install(&[("r".into(), script)].into());
    let mut tracker = AlertTracker::default();
    let mut sent = Vec::new();
    for second in 0..600 {
        let load = if hot(second) { 2.0 } else { 0.0 };
        let snapshot = snapshot(second, &metric::LOAD_1.of_node(), [Some(load), None]);
        evaluator.evaluate(&snapshot, &mut tracker, true);
        for (alert, place) in tracker.due_actions(&Reactions::default(), snapshot.at) {
            sent.push((second, alert.actions[place].on));
            tracker.finish_action(
                (alert.occurrence, place),
                (ActionOutcome::Done, None),
                snapshot.at,
            );
        }
        tracker.take_changed(snapshot.at);
        tokio::time::advance(std::time::Duration::from_secs(1)).await;
    }
    assert_eq!(tracker.is_empty(), !hot(599));
    sent
}

#[tokio::test(start_paused = true)]
async fn a_resolution_is_resent_to_alertmanager_for_five_minutes_unless_the_alert_fires_again() {
    use anthill_protocol::alert::AlertState::{Firing, Resolved};
    let ends = [70, 130, 190, 250, 310, 370].map(|second| (second, Resolved));
    let once = sent_to_alertmanager(|second| second < 70).await;
    assert_eq!(once, [&[(0, Firing), (60, Firing)], &ends[..]].concat());

    let twice = sent_to_alertmanager(|second| !(70..150).contains(&second)).await;
    assert_eq!(twice[2..6], [(70, Resolved), (130, Resolved), (150, Firing), (210, Firing)]);
    assert!(twice[6..].iter().all(|(_, state)| *state == Firing), "{twice:?}");
}

#[test]
fn fuzzed_scripts_are_checked_or_refused() {
    let seeds = Vec::from_iter(super::SHIPPED.iter().map(|(_, source)| *source));
    anthill_fuzz::fuzz_text(&seeds, |source| {
        super::script::is_reaction(source)
            & super::script::Reaction::check("fuzzed", source).is_ok()
    });
}

/// The messages of the alerts that a script raises on a node with three checks, of which two fail.
fn messages_about_checks(script: &str) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    let cases = dir.path().join("r.test.toml");
    let case = r#"
        [[case]]
        name = "checks"
        series.'check_status{check="clock"}' = "1 for 1m"
        series.'check_status{check="memory"}' = "0 for 1m"
        series.'check_status{check="scratch"}' = "2 for 1m"
        series.'check_text{check="clock",text="2 s off"}' = "1 for 1m"
        series.'check_text{check="scratch",text="slow"}' = "2 for 5s, none for 55s"
        series.'check_text{check="scratch",text="not mounted"}' = "none for 5s, 2 for 55s"
        expect = []
    "#;
    std::fs::write(&cases, case).unwrap();
    run_test_cases("r", script, &cases).unwrap().remove(0).messages
}

#[test]
fn an_alert_about_a_check_carries_that_checks_current_text() {
    let any = r#"const HOLD = 10; fn fires(node) { node.value("check_status") > 0 }"#;
    assert_eq!(messages_about_checks(any), ["not mounted (node)"]);
    assert_eq!(
        messages_about_checks(&format!("const EACH = \"check\"; {any}")),
        ["2 s off (node, check clock)", "not mounted (node, check scratch)"]
    );
    let one = r#"fn fires(node) { node.value("check_status{check=clock}") > 0 }"#;
    assert_eq!(messages_about_checks(one), ["2 s off (node)"]);
    let passing = r#"fn fires(node) { node.value("check_status{check=memory}") == 0 }"#;
    assert_eq!(messages_about_checks(passing), ["the condition of r is met for node"]);
    let by_text = r#"fn fires(node) { node.value("check_status") == 2 && node.check_text != "slow" }
        fn message(node) { `see: ${node.check_text}` }"#;
    assert_eq!(messages_about_checks(by_text), ["see: not mounted"]);
}
