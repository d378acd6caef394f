mod thresholds;

use std::path::Path;
use std::sync::Arc;

use anthill_protocol::JobId;
use anthill_protocol::alert::{AlertState, DeedOutcome, Installed, Measure};
use anthill_protocol::metric::{self, SeriesKey};
use anthill_protocol::readings::Readings;

use super::book::Book;
use super::delivery::Delivery;
use super::watcher::Watcher;
use super::*;

#[test]
fn every_shipped_reaction_passes_its_examples() {
    for (name, source) in SHIPPED {
        let cases =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("reactions/{name}.test.toml"));
        let verdicts = test(name, source, &cases).unwrap();
        assert!(verdicts.len() > 1);
        for Verdict { case, passed, happened, .. } in verdicts {
            assert!(passed, "{name}, {case}: {happened:?}");
        }
    }
}

#[test]
fn a_slip_is_refused_with_its_line() {
    let fires = "fn fires(node) { true }";
    let slips = [
        ("fn fires(node) { node.valeu(\"load1\") > 1 }", "valeu"),
        ("fn fires(node) { node.load1 > 1 }", "is read as"),
        ("fn fires(node) { node.value(\"load\" + node.name) > 1 }", "in quotes"),
        ("fn fires(node) { node.avg(\"load1\", \"5x\") > 1 }", "write a duration"),
        ("fn fires(node) { drain(); true }", "actions belong"),
        ("fn fires(node) { node.value(\"load1\") > \"5\" }", "compared with text"),
        ("fn fires(node) { node.value(\"load1\") > 5 && node.nme == \"a\" }", "no field nme"),
        ("fn fires(node) { let s = node.name; s.pad(20, \"\"); true }", "pad with a character"),
        ("fn fires(node) { loop {} }", "Too many operations"),
        ("const EACH = \"mont\"; fn fires(node) { node.value(\"load1\") > 5 }", "no such label"),
        (
            "const ON_AGENT = true; fn fires(node) { node.value(\"drained\") > 0 }",
            "only collectors",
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
    for (source, cause) in slips {
        let error =
            Reaction::check("slip", &format!("// A comment.\n{source}")).err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("line 2"), "{source}: {error}");
    }
}

/// Two nodes that share job 1, with these values of one series.
fn world(second: i64, key: &SeriesKey, values: [Option<f64>; 2]) -> World {
    let nodes = ["n1", "n2"].into_iter().zip(values).map(|(name, value)| NodeNow {
        name: name.parse().unwrap(),
        samples: value.map(|value| Readings {
            clock_ms: second * 1000,
            keys: [key.clone()].into(),
            values: vec![value],
        }),
        facts: None,
        jobs: vec![JobId::new(1)],
    });
    let facts = Arc::new(JobFacts::bare(JobId::new(1), "u1".into(), "solve".into()));
    let at = jiff::Timestamp::from_second(second).unwrap();
    World {
        at,
        second,
        nodes: nodes.collect(),
        jobs: vec![JobNow { facts, nodes: vec![0, 1], is_suspended: false }],
        ..World::default()
    }
}

/// Each alert's id, and the seconds at which it fired and was resolved.
fn play(
    source: &str,
    key: SeriesKey,
    values: impl Fn(i64) -> [Option<f64>; 2],
) -> Vec<(String, i64, Option<i64>)> {
    Reaction::check("r", source).unwrap();
    let mut rehearsal = Rehearsal::new("r", source);
    (0..100).for_each(|second| _ = rehearsal.step(&world(second, &key, values(second)), true));
    rehearsal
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
fn a_totals_rate_and_the_whole_clusters_lowest_value_can_be_asked() {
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
fn the_next_in_line_fires_on_time_although_the_node_was_silent_for_a_moment() {
    let source = "const HOLD = 20; fn fires(node) { node.value(\"load1\") > 1 }".into();
    let (mut watcher, mut book) = (Watcher::default(), Book::default());
    watcher.install(
        &[("r".into(), Installed { source, is_dry_run: false, is_on_agents: false })].into(),
    );
    for second in 0..30 {
        let value = Some(2.0).filter(|_| !(10..15).contains(&second));
        watcher.watch(
            &world(second, &metric::LOAD_1.of_node(), [value, None]),
            &mut book,
            second >= 13,
        );
    }
    assert_eq!(book.firing().map(|alert| alert.since.as_second()).collect::<Vec<_>>(), [20]);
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
fn a_metric_that_a_node_never_had_keeps_no_alert_firing_and_a_faulty_message_loses_none() {
    let script = r#"fn fires(node) { node.value("load1") > 1 || node.value("gpu_temperature_celsius") > 90 }
        fn message(node) { if node.value("load1") == 2 { node.nmae } }"#;
    let alerts = play(script, metric::LOAD_1.of_node(), |second| {
        [Some(if second < 5 { 2.0 } else { 0.0 }), None]
    });
    assert_eq!(alerts, [("r/fault=script".into(), 0, None), ("r/n1".into(), 0, Some(90))]);
}

#[test]
fn a_jobs_next_attempt_is_judged_afresh() {
    let mut rehearsal = Rehearsal::new("r", r#"fn fires(job) { job.min("threads", "5s") > 0 }"#);
    for second in 0..30 {
        let mut world = world(second, &metric::THREADS.of_job(JobId::new(1)), [Some(1.0), None]);
        Arc::make_mut(&mut world.jobs[0].facts).attempt += u32::from(second >= 10);
        rehearsal.step(&world, true);
    }
    let spells = rehearsal
        .alerts()
        .into_iter()
        .map(|one| (one.since.as_second(), one.resolved_at.map(|at| at.as_second())));
    assert_eq!(spells.collect::<Vec<_>>(), [(4, Some(10)), (15, None)]);
}

#[test]
fn a_receiver_is_told_of_one_alerts_spells_in_order_and_a_dry_run_ends_them_idly() {
    let source = r#"const CLEAR_HOLD = 0; fn fires(node) { node.value("load1") > 1 }
        fn on_fire(node) { webhook("http://127.0.0.1/") } fn on_recover(node) { webhook("http://127.0.0.1/") }"#;
    let (mut watcher, mut book, mut told) = (Watcher::default(), Book::default(), Vec::new());
    for second in 0..6 {
        let script =
            Installed { source: source.into(), is_dry_run: second == 5, is_on_agents: false };
        watcher.install(&[("r".into(), script)].into());
        watcher.watch(
            &world(
                second,
                &metric::LOAD_1.of_node(),
                [Some(2.0 * ((second + 1) % 2) as f64), None],
            ),
            &mut book,
            true,
        );
    }
    let now = jiff::Timestamp::now();
    while let [(alert, place)] = &book.due(&Reactions::default(), now)[..] {
        told.push(alert.deeds[*place].at.as_second());
        book.settle((alert.spell, *place), (DeedOutcome::Done, None), now);
    }
    assert_eq!(told, [0, 1, 2, 3, 4]);
}

#[test]
fn a_command_is_allowed_or_withdrawn_as_soon_as_its_file_is() {
    let mut rehearsal =
        Rehearsal::new("r", r#"fn fires(node) { true } fn on_fire(node) { run("it") }"#);
    rehearsal.step(&world(0, &metric::LOAD_1.of_node(), [Some(1.0), None]), true);
    let delivery = Delivery::of(&rehearsal.alerts()[0], 0);
    let dir = tempfile::tempdir().unwrap();
    let (local, file) = (crate::Local::new(vec![dir.path().into()]), dir.path().join("it.toml"));
    let refused =
        (DeedOutcome::Failed, Some("this machine's plugins folder allows no command it".into()));

    assert_eq!(delivery.carry_out(&local), refused);
    std::fs::write(&file, "[commands.it]\ncommand = '/bin/true'").unwrap();
    assert_eq!(delivery.carry_out(&local), (DeedOutcome::Done, None));
    std::fs::remove_file(&file).unwrap();
    assert_eq!(delivery.carry_out(&local), refused);
}

#[test]
fn rights_come_from_the_calls_that_a_script_can_reach() {
    let can = |measure: &Measure, body: &str, more: &str| {
        let source = format!("fn fires(node) {{ true }} fn on_fire(node) {{ {body} }} {more}");
        Reaction::compile("r", &source).unwrap().can_take(measure)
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
        assert_eq!(can(&Measure::Cancel, body, more), expected, "{body} {more}");
    }
    let drain = Measure::Drain(String::new());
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
        let mut rehearsal = Rehearsal::new("r", &source);
        rehearsal.step(&world(0, &metric::LOAD_1.of_node(), [Some(1.0), None]), true);
        Delivery::of(&rehearsal.alerts()[0], 0).webhook_body()
    };
    let text = "@\u{200b}channel &lt;!here&gt; [a]\u{200b}(b)";
    let usual = body("https://chat.example.org/hooks/ops");
    assert_eq!(usual["text"], text);
    assert_eq!(usual["message"], "@channel <!here> [a](b)");
    let google = body("https://chat.googleapis.com/v1/spaces/a/messages?key=b");
    assert_eq!(google, serde_json::json!({ "text": text }));
}

/// What is sent to Alertmanager in ten minutes, by second, for a condition that holds at `hot`.
async fn sent_to_alertmanager(hot: impl Fn(i64) -> bool) -> Vec<(i64, AlertState)> {
    let source = r#"const CLEAR_HOLD = 0; fn fires(node) { node.value("load1") > 1 }
        fn on_fire(node) { alertmanager("http://127.0.0.1/") }"#;
    let script = Installed { source: source.into(), is_dry_run: false, is_on_agents: false };
    let mut watcher = Watcher::default();
    watcher.install(&[("r".into(), script)].into());
    let mut book = Book::default();
    let mut sent = Vec::new();
    for second in 0..600 {
        let load = if hot(second) { 2.0 } else { 0.0 };
        let world = world(second, &metric::LOAD_1.of_node(), [Some(load), None]);
        watcher.watch(&world, &mut book, true);
        for (alert, place) in book.due(&Reactions::default(), world.at) {
            sent.push((second, alert.deeds[place].on));
            book.settle((alert.spell, place), (DeedOutcome::Done, None), world.at);
        }
        book.take_changed(world.at);
        tokio::time::advance(std::time::Duration::from_secs(1)).await;
    }
    assert_eq!(book.is_empty(), !hot(599));
    sent
}

#[tokio::test(start_paused = true)]
async fn alertmanager_hears_of_an_end_for_five_minutes_unless_the_alert_fires_again() {
    use AlertState::{Firing, Resolved};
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
    crate::mutation::fuzz_text(&seeds, |source| {
        super::is_reaction(source) & super::Reaction::check("fuzzed", source).is_ok()
    });
}
