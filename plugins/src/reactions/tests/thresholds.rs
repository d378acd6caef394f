//! Tests both sides of each duration and size at which reactions change their behaviour.

use std::ops::Range;
use std::time::Duration;

use anthill_protocol::alert::Silence;
use jiff::Timestamp;

use super::*;
use crate::reactions::windows::{self, SeriesSet};

const DAY: i64 = 24 * 3600;

fn reaction_with_query(query: &str) -> Reaction {
    Reaction::compile("r", &format!("fn fires(node) {{ node.{query} > 0 }}")).unwrap()
}

/// The query's answer in each second up to `last`. The node is silent where `value` returns `None`.
fn answers(query: &str, key: SeriesKey, last: i64, value: impl Fn(i64) -> Option<f64>) -> Vec<f64> {
    let reaction = reaction_with_query(query);
    let keys: Arc<[SeriesKey]> = [key].into();
    let mut series_set = SeriesSet::default();
    let mut answer = Vec::new();
    let all = (0..=last).map(|second| {
        let readings = value(second).map(|value| Readings {
            clock_ms: second * 1000,
            keys: keys.clone(),
            values: vec![value],
        });
        series_set.update(readings.as_ref(), reaction.selection(), second);
        windows::answer(&reaction.queries, series_set.series(), (second, false), &mut answer);
        answer[0]
    });
    all.collect()
}

/// The query's answers for a counter that grows by two each second, on a node that is silent during
/// `gap`.
fn steady_total(query: &str, gap: Range<i64>) -> Vec<f64> {
    let key = SeriesKey::external("errors_total", Vec::new());
    answers(query, key, gap.end + 100, |second| {
        (!gap.contains(&second)).then_some(2.0 * second as f64)
    })
}

fn evaluator_for(source: &str) -> Evaluator {
    let script =
        InstalledScript { source: source.into(), is_dry_run: false, runs_on_agents: false };
    let mut evaluator = Evaluator::default();
    evaluator.install(&[("r".into(), script)].into());
    evaluator
}

/// The seconds at which each alert fired and was resolved.
fn alert_periods(
    source: &str,
    seconds: i64,
    cluster: impl Fn(i64) -> ClusterSnapshot,
) -> Vec<(i64, Option<i64>)> {
    let mut dry_run = DryRun::new("r", source);
    for second in 0..seconds {
        dry_run.step(&cluster(second), true);
    }
    let alerts = dry_run.alerts().into_iter();
    alerts.map(|one| (one.since.as_second(), one.resolved_at.map(|at| at.as_second()))).collect()
}

fn loaded(second: i64, load: Option<f64>) -> ClusterSnapshot {
    snapshot(second, &metric::LOAD_1.of_node(), [load, None])
}

/// A snapshot of one job on `count` nodes.
fn wide_snapshot(count: usize) -> ClusterSnapshot {
    let mut cluster = loaded(0, None);
    cluster.nodes = Vec::from_iter((0..count).map(|number| NodeSnapshot {
        name: format!("n{number:04}").parse().unwrap(),
        samples: None,
        facts: None,
        jobs: vec![JobId::new(1)],
    }));
    cluster.jobs[0].nodes = (0..count).collect();
    cluster
}

#[test]
fn a_window_answers_once_it_is_full_and_holds_a_value_for_its_length() {
    for length in [1, 10, 11, 100, DAY] {
        let spike = length + 3;
        let gone = spike + length + 2 * (length + 9) / 10;
        let query = format!(r#"max("load1", "{length}s")"#);
        let highest = answers(&query, metric::LOAD_1.of_node(), gone, |second| {
            Some(if second == spike { 9.0 } else { 1.0 })
        });
        let during = |seconds: Range<i64>| &highest[seconds.start as usize..seconds.end as usize];
        assert!(during(0..length - 1).iter().all(|value| value.is_nan()), "{length}");
        assert_eq!(during(length - 1..spike), [1.0; 4], "{length}");
        assert!(during(spike..spike + length).iter().all(|&value| value == 9.0), "{length}");
        assert_eq!(highest[gone as usize], 1.0, "{length}");
    }
}

#[test]
fn a_rate_is_right_across_a_gap_and_unknown_after_one_as_long_as_its_window() {
    for (silent_seconds, unknown_seconds) in [(1, 0), (30, 0), (59, 0), (60, 59), (600, 59)] {
        let end = 100 + silent_seconds;
        let rates = steady_total(r#"rate("errors_total", "1m")"#, 100..end);
        let (unknown, known) = rates[end as usize..].split_at(unknown_seconds);
        assert!(unknown.iter().all(|rate| rate.is_nan()), "{silent_seconds}: {unknown:?}");
        assert!(known.iter().all(|rate| (rate - 2.0).abs() < 1e-9), "{silent_seconds}: {known:?}");
    }
}

#[test]
fn an_increase_has_only_its_windows_part_of_a_gap() {
    for silent_seconds in [1, 30, 59, 60, 600] {
        let end = 100 + silent_seconds;
        let increases = steady_total(r#"increase("errors_total", "1m")"#, 100..end);
        // A window can be up to a tenth longer than requested.
        let is_one_minutes = |increase: &f64| (119.9..132.1).contains(increase);
        let after = &increases[end as usize..];
        assert!(after.iter().all(is_one_minutes), "{silent_seconds}: {after:?}");
    }
}

#[test]
fn a_node_that_rebooted_for_longer_than_a_window_has_to_fill_it_again() {
    for (back_at, is_known) in [(159, true), (160, false)] {
        let cpu_seconds = |second| match second {
            ..100 => Some(second as f64),
            _ if second < back_at => None,
            _ => Some((second - back_at) as f64),
        };
        let query = r#"avg("cpu_used_cores", "1m")"#;
        let means = answers(query, metric::CPU_USED.of_node(), back_at + 60, cpu_seconds);
        assert_eq!(!means[back_at as usize + 1].is_nan(), is_known);
        assert_eq!(means.last(), Some(&1.0));
    }
}

#[test]
fn a_stopped_series_is_forgotten_after_a_minute_only_among_many() {
    let reaction = reaction_with_query(r#"value("depth")"#);
    for (count, stopped_for, remembered) in [(256, 600, 256), (257, 59, 257), (257, 60, 0)] {
        let key = |number| SeriesKey::external("depth", Vec::new()).with_label("queue", number);
        let keys = (0..count).map(key).collect();
        let before = Readings { clock_ms: 0, keys, values: vec![1.0; count] };
        let after = Readings { clock_ms: 1, keys: [].into(), values: Vec::new() };
        let mut series_set = SeriesSet::default();
        series_set.update(Some(&before), reaction.selection(), 0);
        series_set.update(Some(&after), reaction.selection(), stopped_for);
        assert_eq!(series_set.series().count(), remembered);
    }
}

#[test]
fn a_hold_survives_a_gap_of_up_to_ten_seconds() {
    let source = r#"const HOLD = 30; fn fires(node) { node.value("load1") > 1 }"#;
    for (next_sample, fires_at) in [(15, 30), (16, 46)] {
        let cluster =
            |second| loaded(second, (second <= 5 || second >= next_sample).then_some(2.0));
        assert_eq!(alert_periods(source, 60, cluster), [(fires_at, None)]);
    }
}

#[test]
fn an_alert_ends_three_seconds_after_its_job_and_five_minutes_after_its_label() {
    let job_until_10 = |second| {
        let mut cluster = loaded(second, Some(1.0));
        cluster.jobs.retain(|_| second < 10);
        cluster
    };
    assert_eq!(alert_periods("fn fires(job) { true }", 20, job_until_10), [(0, Some(13))]);
    let no_queue_until_15 =
        |second| ClusterSnapshot { is_partial: second < 15, ..job_until_10(second) };
    assert_eq!(alert_periods("fn fires(job) { true }", 20, no_queue_until_15), [(0, Some(18))]);

    let source = r#"const EACH = "queue"; fn fires(node) { node.value("depth") > 0 }"#;
    let key = SeriesKey::external("depth", Vec::new()).with_label("queue", "a");
    let stops =
        |second| snapshot(second, &key, [Some(if second < 10 { 1.0 } else { f64::NAN }), None]);
    // A series counts as present for ten seconds after its last value.
    assert_eq!(alert_periods(source, 400, stops), [(0, Some(320))]);
    let node_is_silent = |second| snapshot(second, &key, [(second < 10).then_some(1.0), None]);
    assert_eq!(alert_periods(source, 400, node_is_silent), [(0, None)]);
}

#[test]
fn a_failed_script_is_skipped_for_a_minute_and_its_alert_resolves_after_two() {
    let source = r#"fn fires(node) {
        if node.value("load1") == 7 { throw "bad" }
        node.value("load1") > 1
    }"#;
    let cluster = |second| loaded(second, Some(if second == 0 { 7.0 } else { 2.0 }));
    assert_eq!(alert_periods(source, 130, cluster), [(0, Some(121)), (60, None)]);
}

#[tokio::test(start_paused = true)]
async fn a_notification_is_retried_ever_more_slowly_and_given_up_after_a_day() {
    let source =
        r#"fn fires(cluster) { true } fn on_fire(cluster) { webhook("http://127.0.0.1/") }"#;
    let mut tracker = AlertTracker::default();
    evaluator_for(source).evaluate(&loaded(0, None), &mut tracker, true);
    let mut tries = Vec::new();
    for second in 0..DAY + 200 {
        let at = Timestamp::from_second(second).unwrap();
        for (alert, place) in tracker.due_actions(&Reactions::default(), at) {
            tries.push(second);
            tracker.finish_action(
                (alert.occurrence, place),
                (ActionOutcome::Waiting, Some("down".into())),
                at,
            );
        }
        tokio::time::advance(Duration::from_secs(1)).await;
    }
    assert_eq!(tries[..10], [0, 1, 2, 4, 8, 16, 32, 64, 124, 184]);
    assert_eq!(tries[tries.len() - 2..], [DAY - 56, DAY + 4]);
    assert_eq!(tracker.firing().next().unwrap().actions[0].outcome, ActionOutcome::Failed);
}

#[test]
fn a_receiver_gets_eight_notifications_at_a_time_and_the_rest_follow() {
    let source = r#"fn fires(node) { true } fn on_fire(node) { webhook("http://127.0.0.1/") }"#;
    let mut tracker = AlertTracker::default();
    evaluator_for(source).evaluate(&wide_snapshot(9), &mut tracker, true);
    let at = Timestamp::UNIX_EPOCH;
    let first = tracker.due_actions(&Reactions::default(), at);
    assert_eq!((first.len(), tracker.due_actions(&Reactions::default(), at).len()), (8, 0));
    tracker.finish_action((first[0].0.occurrence, 0), (ActionOutcome::Done, None), at);
    assert_eq!(tracker.due_actions(&Reactions::default(), at).len(), 1);
}

#[test]
fn a_silence_on_any_node_of_a_wide_job_holds_its_actions_back() {
    let cluster = wide_snapshot(1000);
    for (node, due) in [("n0000", 0), ("n0999", 0), ("n1000", 1)] {
        let mut tracker = AlertTracker::default();
        evaluator_for("fn fires(job) { true } fn on_fire(job) { cancel() }").evaluate(
            &cluster,
            &mut tracker,
            true,
        );
        let silence = Silence {
            id: 1,
            plugin: None,
            nodes: [node.parse().unwrap()].into(),
            job: None,
            until: Timestamp::MAX,
            reason: String::new(),
            by: String::new(),
        };
        let reactions = Reactions { silences: [(1, silence)].into(), ..Reactions::default() };
        assert_eq!(tracker.due_actions(&reactions, cluster.at).len(), due, "{node}");
    }
}

#[test]
fn a_silenced_alert_tells_its_resolution_to_exactly_the_receivers_that_got_its_firing() {
    let cluster = wide_snapshot(1);
    let silence = Silence {
        id: 1,
        plugin: None,
        nodes: [].into(),
        job: None,
        until: Timestamp::MAX,
        reason: String::new(),
        by: String::new(),
    };
    let silenced = Reactions { silences: [(1, silence)].into(), ..Reactions::default() };
    for action in [r#"webhook("http://127.0.0.1/")"#, r#"email("u1")"#, r#"run("page")"#] {
        for was_told in [true, false] {
            let mut tracker = AlertTracker::default();
            let script = format!("fn fires(job) {{ true }} fn on_fire(job) {{ {action} }}");
            evaluator_for(&script).evaluate(&cluster, &mut tracker, true);
            let alert = tracker.firing().next().unwrap().clone();
            let at_firing = if was_told { &Reactions::default() } else { &silenced };
            for (_, index) in tracker.due_actions(at_firing, cluster.at) {
                let done = (ActionOutcome::Done, None);
                tracker.finish_action((alert.occurrence, index), done, cluster.at);
            }
            tracker.resolve(alert.occurrence, vec![alert.actions[0].action.clone()], cluster.at);
            // Each round takes one action from a lane.
            let due: usize = (0..2).map(|_| tracker.due_actions(&silenced, cluster.at).len()).sum();
            assert_eq!(due, usize::from(was_told), "{action}");
        }
    }
}

#[test]
fn a_script_is_accepted_at_each_limit_and_refused_past_it() {
    type Script = fn(usize) -> String;
    let limits: [(Script, usize, &str); 4] = [
        (|bytes| format!("{:bytes$}", "fn fires(node) { true }"), 32 << 10, "bytes"),
        (
            |seconds| format!(r#"fn fires(node) {{ node.avg("load1", "{seconds}s") > 1 }}"#),
            DAY as usize,
            "at most a day",
        ),
        (
            |count| {
                let asks =
                    (0..count).map(|n| format!(r#"if node.value("m{n}") < 0 {{ return true }} "#));
                format!("fn fires(node) {{ {} false }}", asks.collect::<String>())
            },
            16,
            "different metric queries",
        ),
        (
            |count| {
                format!(
                    "fn fires(node) {{ true }} fn on_fire(node) {{ {} }}",
                    "log();".repeat(count)
                )
            },
            16,
            "actions at once",
        ),
    ];
    for (script, limit, cause) in limits {
        Reaction::check("r", &script(limit)).unwrap();
        let error = Reaction::check("r", &script(limit + 1)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn after_20_failures_in_a_second_the_other_subjects_wait_for_the_next() {
    let source = r#"fn fires(node) {
        if node.value("load1") == 7 { throw "bad" }
        node.value("load1") > 1
    }"#;
    // The node whose script does not fail comes last.
    let fired_at = |failing: usize| {
        let mut dry_run = DryRun::new("r", source);
        for second in 0..3 {
            let node = |number: usize| {
                let load = if number < failing { 7.0 } else { 2.0 };
                let name = format!("n{number:02}").parse().unwrap();
                NodeSnapshot {
                    name,
                    jobs: Vec::new(),
                    ..loaded(second, Some(load)).nodes.remove(0)
                }
            };
            let nodes = (0..=failing).map(node).collect();
            dry_run
                .step(&ClusterSnapshot { nodes, jobs: Vec::new(), ..loaded(second, None) }, true);
        }
        let alerts = dry_run.alerts();
        let alert = alerts.iter().find(|alert| alert.id() == format!("r/n{failing}"));
        alert.unwrap().since.as_second()
    };
    assert_eq!([19, 20].map(fired_at), [0, 1]);
}

#[test]
fn a_script_that_keeps_failing_for_1300_subjects_still_evaluates_the_later_ones() {
    let source = r#"fn fires(node) {
        if node.value("load1") == 7 { throw "bad" }
        node.value("load1") > 1
    }"#;
    let mut dry_run = DryRun::new("r", source);
    for second in 0..150 {
        let node = |number: usize| {
            let load = match number {
                1300.. if second >= 100 => 2.0,
                1301 => 0.0,
                _ => 7.0,
            };
            let name = format!("n{number:04}").parse().unwrap();
            NodeSnapshot { name, jobs: Vec::new(), ..loaded(second, Some(load)).nodes.remove(0) }
        };
        let nodes = (0..=1301).map(node).collect();
        dry_run.step(&ClusterSnapshot { nodes, jobs: Vec::new(), ..loaded(second, None) }, true);
    }
    let alerts = dry_run.alerts();
    let fired_at = |id| alerts.iter().find(|it| it.id() == id).map(|it| it.since.as_second());
    // The script also failed on `n1300`, in second 65, so that node waits for its retry. Retries
    // run at 20 a second from second 60. Ahead of it are one for each earlier node, and a second
    // one for the 120 that were retried up to second 65.
    assert_eq!(["r/n1300", "r/n1301"].map(fired_at), [Some(131), Some(100)]);
}
