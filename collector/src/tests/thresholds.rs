//! The times and sizes at which stored samples are read or kept differently.

use anthill_protocol::alert::Replay;

use super::*;

const HOUR: i64 = 3600;

/// From second `start`, job 1 keeps four cores busy until second 200, and one after that.
fn slowing_down(start: i64, n: i64) -> Vec<(SeriesKey, i64)> {
    let cpu_seconds = 4 * (n.min(200) - start) + (n - 200).max(0);
    let values =
        [(metric::ELAPSED, 1000 * (n - start)), (metric::CPU_USED, 1_000_000 * cpu_seconds)];
    values.map(|(metric, value)| (metric.of_job(JobId::new(1)), value)).into()
}

fn running_between(start: f64, end: f64) -> JobRecord {
    let job = job(1, JobState::Completed);
    JobRecord { started_at: at(start), ended_at: at(end), usage: Usage::default(), ..job }
}

#[test]
fn a_jobs_rates_and_total_survive_the_rollup_wherever_its_chunks_begin() {
    // Hours begin at seconds 10 and 3610. From -290, chunks begin there too, so the sample before
    // an hour's first has expired by the time that the hour is rolled up.
    for start in [-200, -290] {
        let history = Lone::new();
        let job = running_between(start as f64, 4209.0);
        history.store(&frames(start..4210, |n| slowing_down(start, n)));
        history.seal(Duration::ZERO);
        history.history.store.expire([*T0 + 10 + 2 * HOUR, 0], u64::MAX).unwrap();
        assert_eq!(history.files("segments"), 0);

        let cores = history.values("cpu_used_cores", 3310..4210, Some(&job));
        assert_eq!(cores, [Some(1.0); 3], "from {start}");
        let summary = history.runtime.block_on(history.history.summary(&job)).unwrap();
        let error = summary.usage().cpu_seconds.unwrap() - (4 * (200 - start) + 4009) as f64;
        assert!(error.abs() < 6.0, "from {start}, {error} CPU seconds too many");
    }
}

#[test]
fn a_rate_after_lost_samples_is_over_the_gap_or_unknown_and_never_over_the_whole_job() {
    let history = Lone::new();
    let job = running_between(0.0, 900.0);
    let frames = frames(0..700, |n| slowing_down(0, n));
    history.store(&frames[..300]);
    history.store(&frames[600..]);
    let after_gap = |from| {
        let cores = history.values("cpu_used_cores", from..602, Some(&job));
        *cores.last_chunk::<2>().unwrap()
    };
    assert_eq!(after_gap(359), [Some(1.0), Some(1.0)]);
    assert_eq!(after_gap(360), [None, Some(1.0)]);
}

#[test]
fn a_jobs_total_fills_in_its_last_moments_only_up_to_a_second_and_a_quarter() {
    let history = Lone::new();
    history.store(&frames(0..4, |n| slowing_down(0, n)));
    let last_point = |end| {
        let usage = Usage { cpu_seconds: Some(18.0), ..Usage::default() };
        let job = JobRecord { usage, ..running_between(0.0, end) };
        history.values("cpu_used_cores", 4..5, Some(&job))[0]
    };
    assert_eq!([4.2, 4.25].map(last_point), [Some(5.0), None]);
}

#[test]
fn a_summary_waits_a_week_for_a_node_that_does_not_return() {
    let a_week_ago = (Timestamp::now().as_second() - *T0 - 7 * 24 * HOUR) as f64;
    for (end, is_stored) in [(a_week_ago + 600.0, false), (a_week_ago - 600.0, true)] {
        let history = Lone::new();
        let job = running_between(end - 10.0, end);
        history.record(vec![job.clone()]);
        history.runtime.block_on(history.history.summarise_finished()).unwrap();
        assert_eq!(history.summary(&job).is_some(), is_stored);
    }
}

#[test]
fn over_its_budget_a_collector_rolls_up_future_samples_only_from_two_days_ahead() {
    let now = Timestamp::now().as_second() - *T0;
    for (hours_ahead, rollups) in [(46, 0), (49, 1)] {
        let history = Lone::new();
        let start = (now + hours_ahead * HOUR) / HOUR * HOUR + 100;
        history.store(&frames(start..start + 10, two_busy_cores));
        history.seal(Duration::ZERO);
        history.history.store.expire([0, 0], 0).unwrap();
        assert_eq!([history.files("rollups"), history.files("segments")], [rollups, 1 - rollups]);
    }
}

#[test]
fn past_100_000_points_a_querys_interval_grows_unless_it_was_given() {
    let interval = |seconds, interval_seconds| {
        let query = Query { from: at(0.0), to: at(seconds), interval_seconds, ..Query::default() };
        query::grid(&query, None).map(|grid| grid.interval).ok()
    };
    assert_eq!([interval(100_000.0, None), interval(100_001.0, None)], [Some(1), Some(2)]);
    assert_eq!([interval(100_000.0, Some(1)), interval(100_001.0, Some(1))], [Some(1), None]);
}

#[test]
fn a_replayed_hold_runs_on_from_one_slice_to_the_next_and_a_replay_has_a_limit() {
    let history = Lone::new();
    let is_high = |n| (3570..3640).contains(&n);
    history.store(&frames(3500..3700, |n| vec![(metric::LOAD_1.of_node(), is_high(n).into())]));
    let replay = |hold: u32, from: f64| {
        let source =
            format!("const HOLD = \"{hold}s\"; fn fires(node) {{ node.value(\"load1\") > 0 }}");
        let nodes = [node()].into();
        let replay = Replay { name: "busy".into(), source, nodes, from: at(from), to: at(3700.0) };
        history.runtime.block_on(history.history.replay(replay)).map(|alerts| alerts.len())
    };
    // From second 0, the first slice ends at second 3600.
    for from in [3500.0, 0.0] {
        assert_eq!([replay(60, from), replay(80, from)], [Ok(1), Ok(0)], "from {from}");
    }
    let refusal = replay(60, 3700.0 - 10_000_001.0).unwrap_err().to_string();
    assert!(refusal.contains("a replay on these nodes may cover"), "{refusal}");
}

#[test]
fn a_script_is_kept_whole_up_to_256_kib_and_then_marked_as_cut() {
    let history = Lone::new();
    let whole = "a".repeat(256 << 10);
    for (id, more, mark) in [(1, "", ""), (2, "b", "…")] {
        let script = format!("{whole}{more}");
        let id = JobId::new(id);
        history.runtime.block_on(history.history.keep_script(id, script.as_bytes())).unwrap();
        let kept = history.runtime.block_on(history.history.script(id)).unwrap().unwrap();
        assert_eq!(kept.strip_prefix(&whole), Some(mark));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_is_silent_after_five_seconds_counting_the_age_of_a_relayed_digest() {
    let live = Live::default();
    live.note(&node(), Digest::default(), &node(), Duration::from_secs(2));
    tokio::time::advance(Duration::from_millis(2999)).await;
    assert!(live.sighting(&node()).unwrap().is_fresh());
    tokio::time::advance(Duration::from_millis(1)).await;
    assert!(!live.sighting(&node()).unwrap().is_fresh());
}

#[tokio::test(start_paused = true)]
async fn a_digest_from_a_clock_that_went_back_counts_before_its_node_seems_silent() {
    let live = Live::default();
    let hear = |taken_at_ms| {
        live.note(&node(), Digest { taken_at_ms, ..Digest::default() }, &node(), Duration::ZERO);
        live.sighting(&node()).unwrap().digest.taken_at_ms
    };
    hear(9000);
    tokio::time::advance(Duration::from_millis(2500)).await;
    assert_eq!(hear(1000), 9000);
    tokio::time::advance(Duration::from_millis(1)).await;
    assert_eq!(hear(1000), 1000);
}
