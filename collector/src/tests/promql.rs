//! Tests of PromQL over samples, overviews and rollups, and of the cluster's timeline.

use anthill_protocol::api::promql::{
    PromqlAnswer, PromqlData, PromqlQuestion, PromqlRequest, PromqlSeries, SeriesSearch,
};
use anthill_protocol::api::search::Viewer;
use anthill_protocol::job::attempt_profile::{TimelineEvent, TimelineEventKind};
use anthill_protocol::job::{RESUMED, SUSPENDED};

use super::*;
use crate::promql::sampled::MAX_CHUNKS;
use crate::storage::overviews::DAY;
use crate::storage::segment::Resolution::{Raw, Rollup};

const CPU: &str = "anthill_node_cpu_used_seconds_total";
const LOAD: &str = "anthill_node_load1";

/// The seconds after `T0` at which an hour begins.
const HOUR_START: i64 = 10;

fn facts(viewer: Option<&str>) -> ClusterFacts {
    let offer = NodeOffer { cpus: 4, gpus: 0, memory_bytes: 1 << 30, joined_ms: *T0 * 1000 };
    let viewer = viewer.map(|name| Viewer {
        user: User { name: name.into(), uid: 1000 },
        managed_accounts: Default::default(),
    });
    ClusterFacts { nodes: [(node(), offer)].into(), partitions: Vec::new(), viewer }
}

impl LoneCollector {
    fn ask(&self, viewer: Option<&str>, question: PromqlQuestion) -> PromqlAnswer {
        let no_figures = std::future::ready(Default::default());
        let request = PromqlRequest::from(question);
        self.runtime
            .block_on(self.history.promql.answer(request, facts(viewer), no_figures))
            .unwrap()
    }

    /// Evaluates a query from the first to the last of some seconds after `T0`.
    fn range(&self, query: &str, [first, last]: [i64; 2], step: i64) -> PromqlAnswer {
        let times_ms = (*T0 + first) * 1000..=(*T0 + last) * 1000;
        self.ask(
            None,
            PromqlQuestion::Range { query: query.into(), times_ms, step_ms: step * 1000 },
        )
    }

    /// The values of a query's only series, with their seconds after `T0`.
    fn points(&self, query: &str, ends: [i64; 2], step: i64) -> Vec<(i64, f64)> {
        let all = series(self.range(query, ends, step));
        assert!(all.len() <= 1, "{all:?}");
        let points = all.into_iter().flat_map(|one| one.points);
        points.map(|(time_ms, value)| (time_ms / 1000 - *T0, (value * 1e3).round() / 1e3)).collect()
    }
}

fn series(answer: PromqlAnswer) -> Vec<PromqlSeries> {
    match answer.data {
        PromqlData::Matrix(all) | PromqlData::Vector(all) => all,
        other => panic!("{other:?}"),
    }
}

/// Two busy cores, and a load that is the number of the second.
fn counting(n: i64) -> Vec<(SeriesKey, i64)> {
    [two_busy_cores(n), vec![(metric::LOAD_1.of_node(), 100 * n)]].concat()
}

fn with_three_hours() -> LoneCollector {
    let lone = LoneCollector::new();
    lone.store(&frames(0..3 * 3600, counting));
    lone.seal(Duration::ZERO);
    lone
}

#[test]
fn a_series_ends_with_its_job_or_a_minute_after_its_node_falls_silent() {
    let lone = LoneCollector::new();
    let with_job = |n| {
        let of_job = (metric::THREADS.of_job(JobId::new(1)), 3);
        counting(n).into_iter().chain((2..5).contains(&n).then_some(of_job)).collect()
    };
    lone.store(&frames(0..10, with_job));
    lone.store(&frames(200..210, counting));
    lone.record(vec![job(1, JobState::Completed)]);
    assert_eq!(lone.points("anthill_job_threads", [0, 9], 1), [(2, 3.0), (3, 3.0), (4, 3.0)]);
    let joined = "anthill_job_threads * on (job_id) group_left (user) anthill_job_info{user='u1'}";
    assert_eq!(lone.points(joined, [0, 9], 1), [(2, 3.0), (3, 3.0), (4, 3.0)]);
    assert_eq!(lone.points(LOAD, [68, 70], 1), [(68, 9.0), (69, 9.0)]);
    assert_eq!(lone.points("up", [69, 70], 1), [(69, 1.0), (70, 0.0)]);
    assert_eq!(lone.points("up", [199, 200], 1), [(199, 0.0), (200, 1.0)]);
    assert_eq!(
        lone.points("anthill_node_cpus_allocated", [1, 5], 2),
        [(1, 0.0), (3, 1.0), (5, 0.0)]
    );
    assert_eq!(lone.points("anthill_jobs{state='pending'}", [1, 3], 2), [(1, 1.0), (3, 0.0)]);
    assert_eq!(
        lone.points("count({__name__=~'anthill_.*(load1|threads)'})", [3, 3], 1),
        [(3, 2.0)]
    );

    let seen_by = |user| {
        let query = "{job_id='1'} or anthill_jobs > 0".into();
        let time_ms = Some((*T0 + 3) * 1000);
        let found = series(lone.ask(Some(user), PromqlQuestion::Instant { query, time_ms })).len();
        let question = PromqlQuestion::LabelValues("job_id".into(), SeriesSearch::default());
        let PromqlData::Names(ids) = lone.ask(Some(user), question).data else { panic!() };
        (found, ids.len())
    };
    assert_eq!(["u1", "u2"].map(seen_by), [(3, 1), (0, 0)]);
}

#[test]
fn a_plain_selector_has_the_same_values_at_any_step() {
    let lone = LoneCollector::new();
    lone.store(&frames(0..700, counting));
    lone.seal(Duration::ZERO);
    lone.store(&frames(800..1000, counting));
    for query in [LOAD.into(), format!("timestamp({LOAD})"), format!("last_over_time({LOAD}[90s])")]
    {
        let every_second = lone.points(&query, [3, 1100], 1);
        assert!(every_second.len() > 900, "{query}");
        for step in [2, 7, 60, 299] {
            let mut expected = every_second.clone();
            expected.retain(|(second, _)| (second - 3) % step == 0);
            assert_eq!(lone.points(&query, [3, 1100], step), expected, "{query} every {step} s");
        }
    }
}

#[test]
fn overviews_give_the_same_answers_as_samples_and_take_in_a_late_backlog() {
    let lone = LoneCollector::new();
    lone.store(&frames(0..3700, counting));
    lone.store(&frames(7200..10_800, counting));
    lone.seal(Duration::ZERO);
    let ends = [HOUR_START + 600, HOUR_START + 10_200];
    let rate = format!("rate({CPU}[10m])");
    let answers = || [LOAD, CPU].map(|query| lone.points(query, ends, 600));
    let from_samples = answers();
    lone.history.store.update_overviews().unwrap();
    assert!(lone.files("overviews") > 1);
    assert_eq!(answers(), from_samples);

    lone.store(&frames(3700..7200, counting));
    let whole = Vec::from_iter((ends[0]..=ends[1]).step_by(600).map(|n| (n, n as f64)));
    assert_eq!(answers()[0], whole, "from memory");
    lone.seal(Duration::ZERO);
    assert_eq!(answers()[0], whole, "from a segment");
    let last = *lone.history.store.samples.segments(Raw).all_numbers().unwrap().last().unwrap();
    lone.history.store.update_overviews_through(last).unwrap();
    let only_overviews = lone.copy(&["segments", "overviews"]);
    for file in fs::read_dir(only_overviews.dir.path().join("segments")).unwrap() {
        fs::remove_file(file.unwrap().path()).unwrap();
    }
    assert_eq!(only_overviews.points(LOAD, ends, 600), whole);
    assert!(only_overviews.points(&rate, ends, 600).iter().all(|&(_, cores)| cores == 2.0));
}

#[test]
fn a_damaged_overview_is_rebuilt_and_changes_no_answer() {
    let lone = with_three_hours();
    let ends = [HOUR_START, HOUR_START + 9000];
    lone.history.store.update_overviews().unwrap();
    let files = lone.files("overviews");
    for file in fs::read_dir(lone.dir.path().join("overviews")).unwrap() {
        fs::write(file.unwrap().path(), "not a segment at all").unwrap();
    }
    assert_eq!(lone.points(LOAD, ends, 900).len(), 11);
    lone.history.store.update_overviews().unwrap();
    assert_eq!((lone.points(LOAD, ends, 900).len(), lone.files("overviews")), (11, files));
}

#[test]
fn a_selector_is_thinned_with_a_warning_only_past_the_most_chunks() {
    let lone = with_three_hours();
    lone.history.store.update_overviews().unwrap();
    let highest = |chunks: i64| {
        let query = format!("max_over_time({LOAD}[{}s])", chunks * 300);
        let answer = lone.range(&query, [500, 500], 1);
        (answer.warnings.len(), series(answer)[0].points[0].1)
    };
    assert_eq!([MAX_CHUNKS, MAX_CHUNKS + 1].map(highest), [(0, 500.0), (1, 310.0)]);
}

#[test]
fn expired_samples_answer_from_overviews_or_else_from_rollups() {
    let lone = with_three_hours();
    lone.history.store.expire([*T0 + HOUR_START + 7200, 0], u64::MAX).unwrap();
    let ends = [HOUR_START + 900, HOUR_START + 9900];
    let exact = Vec::from_iter((ends[0]..=ends[1]).step_by(900).map(|n| (n, 2.0 * n as f64)));
    assert_eq!(lone.points(CPU, ends, 900), exact);
    let peak = format!("max_over_time({LOAD}[10m])");
    assert_eq!(lone.points(&peak, [ends[0], ends[0]], 900), [(ends[0], ends[0] as f64 - 1.0)]);

    // This is what the first release leaves, and what repair gives a new collector.
    let rolled_up = lone.copy(&["segments", "rollups"]);
    rolled_up.history.store.watermarks.raise(Raw, *T0 + HOUR_START + 7200).unwrap();
    for window in ["1m", "15m"] {
        let rates = rolled_up.points(&format!("rate({CPU}[{window}])"), ends, 900);
        assert_eq!(rates.len(), exact.len());
        assert!(rates.iter().all(|(_, cores)| (cores - 2.0).abs() < 0.02), "{window}: {rates:?}");
    }
    let totals = rolled_up.points(CPU, ends, 900);
    assert!(totals.iter().zip(&exact).all(|(a, b)| (a.1 - b.1).abs() < 5.0), "{totals:?}");
    assert!(rolled_up.range(CPU, ends, 900).warnings.is_empty());
    assert_eq!(rolled_up.range(CPU, [ends[0], ends[0] + 900], 900).warnings.len(), 1);
}

#[test]
fn a_rollup_is_read_only_where_it_covers_more_samples_than_remain() {
    // The node starts in the middle of a bucket, and has sent for 200 s when the bucket ends.
    let bucket = HOUR_START + 3600;
    let sent = frames(bucket + 100..bucket + 300, counting);
    let lone = LoneCollector::new();
    lone.store(&sent);
    lone.seal(Duration::ZERO);
    lone.history.store.expire([*T0 + bucket + 3600, 0], u64::MAX).unwrap();
    for (remaining, is_from_rollup) in [(199, true), (200, false)] {
        let copy = lone.copy(&["rollups"]);
        copy.store(&sent[..remaining]);
        let answer = copy.range(LOAD, [bucket + 150, bucket + 300], 50);
        assert_eq!(answer.warnings.concat().contains("rollups"), is_from_rollup, "{remaining}");
    }
}

#[test]
fn a_reset_among_rollups_makes_no_burst_where_the_samples_begin() {
    let lone = LoneCollector::new();
    let restarted = |n| two_busy_cores(if n < 3000 { n } else { n - 3000 });
    lone.store(&frames(0..3 * 3600, restarted));
    lone.seal(Duration::ZERO);
    let samples_start = HOUR_START + 7200;
    lone.history.store.expire([*T0 + samples_start, 0], u64::MAX).unwrap();
    let rolled_up = lone.copy(&["segments", "rollups"]);
    rolled_up.history.store.watermarks.raise(Raw, *T0 + samples_start).unwrap();
    let rates = rolled_up.points(&format!("rate({CPU}[15m])"), [1000, 9000], 100);
    assert_eq!(rates.len(), 81);
    assert!(rates.iter().all(|(_, cores)| (0.5..2.1).contains(cores)), "{rates:?}");
}

#[test]
fn an_inexact_answer_has_a_warning_that_tells_nothing_of_hidden_jobs() {
    let lone = with_three_hours();
    lone.record(vec![job(1, JobState::Completed)]);
    lone.history.store.expire([*T0 + HOUR_START + 7200, 0], u64::MAX).unwrap();
    let time_ms = Some((*T0 + HOUR_START + 3600) * 1000);
    let warning = |viewer, query: &str| {
        lone.ask(viewer, PromqlQuestion::Instant { query: query.into(), time_ms }).warnings.concat()
    };
    for exact in [LOAD, "anthill_job_threads", "max_over_time(anthill_job_threads[1h])"] {
        assert_eq!(warning(None, exact), "", "{exact}");
    }
    assert!(warning(None, &format!("quantile_over_time(0.9, {LOAD}[1h])")).contains("rollups"));
    assert!(warning(None, "min_over_time(up[400d])").contains("five minutes apart"));
    let of_job = "increase(anthill_job_cpu_used_seconds_total{job_id='1'}[1h])";
    assert!(warning(Some("u1"), of_job).contains("short jobs"));
    assert_eq!(warning(Some("u2"), of_job), "");
}

#[test]
fn a_node_is_not_down_for_the_time_whose_history_has_expired() {
    let lone = LoneCollector::new();
    let start = HOUR_START + 3600;
    lone.store(&frames(start..start + 100, counting));
    let up = || lone.points("up", [start - 1800, start + 50], 1850);
    assert_eq!(up(), [(start - 1800, 0.0), (start + 50, 1.0)]);
    for resolution in [Raw, Rollup] {
        lone.history.store.watermarks.raise(resolution, *T0 + start).unwrap();
    }
    assert_eq!(up(), [(start + 50, 1.0)]);
}

#[test]
fn a_window_over_the_queue_has_the_jobs_that_ended_in_it_however_long_the_range() {
    let lone = LoneCollector::new();
    lone.record(vec![job(1, JobState::Completed)]);
    assert_eq!(lone.points("last_over_time(anthill_job_info[5m])", [100, 100], 1), [(100, 1.0)]);
    let days = [100 - 60 * DAY, 100];
    assert_eq!(
        lone.points("max_over_time(anthill_jobs{state='pending'}[1m])", days, DAY).len(),
        61
    );
}

#[test]
fn the_timeline_has_what_jobs_held_and_waited_and_what_nodes_used() {
    let lone = with_three_hours();
    let start = HOUR_START as f64;
    let ran = JobRecord {
        submitted_at: at(start + 300.0).unwrap(),
        started_at: at(start + 450.0),
        ended_at: at(start + 900.0),
        ..job(1, JobState::Completed)
    };
    // The reservation that the job ran in must not count its CPU a second time.
    lone.record(vec![JobRecord { id: JobId::reservation(1), ..ran.clone() }, ran]);
    let timeline = |seconds: f64, viewer| {
        let period = at(start).unwrap()..at(start + seconds).unwrap();
        lone.runtime.block_on(lone.history.promql.timeline(period, facts(viewer))).unwrap()
    };
    let fine = timeline(1200.0, None);
    assert_eq!((fine.interval_seconds, fine.cpus.used[100]), (5, Some(2.0)));
    assert_eq!(
        [89, 90, 179, 180].map(|at| fine.cpus.allocated[at]),
        [0.0, 1.0, 1.0, 0.0].map(Some)
    );
    assert_eq!((fine.pending_jobs[60], fine.max_wait_seconds[90]), (Some(1.0), Some(150.0)));
    assert_eq!((fine.cpus.offered[0], fine.cpu_power_watts[0]), (Some(4.0), None));
    let hidden = timeline(1200.0, Some("u2"));
    assert_eq!((hidden.pending_jobs[60], hidden.cpus.allocated[90]), (Some(0.0), Some(1.0)));

    // An old job makes the period long enough to be read from the saved sums.
    let submitted_at = at(-2.0 * DAY as f64).unwrap();
    let old = JobRecord { id: JobId::new(2), submitted_at, ..job(1, JobState::Completed) };
    lone.record(vec![old]);
    lone.history.store.update_overviews().unwrap();
    lone.runtime.block_on(lone.history.promql.update_totals()).unwrap();
    let period = at(start - DAY as f64).unwrap()..at(start + 7200.0).unwrap();
    let long = lone.runtime.block_on(lone.history.promql.timeline(period, facts(None))).unwrap();
    assert_eq!((long.interval_seconds, &long.warnings[..]), (300, &[][..]));
    assert_eq!(long.cpus.allocated[288..292], [0.0, 0.5, 1.0, 0.0].map(Some));
    assert_eq!((long.cpus.used[200], long.cpus.used[300]), (None, Some(2.0)));
}

#[test]
fn a_suspension_that_has_ended_counts_as_suspended_and_holds_no_cpus() {
    let lone = LoneCollector::new();
    let event = |label: &str, second| TimelineEvent {
        kind: TimelineEventKind::Event,
        label: label.into(),
        at: at(second).unwrap(),
        until: None,
    };
    lone.record(vec![JobRecord {
        started_at: at(110.0),
        ended_at: at(610.0),
        events: vec![event(SUSPENDED, 210.0), event(RESUMED, 410.0)],
        suspended_ms: 200_000,
        ..job(1, JobState::Completed)
    }]);
    let values = |query| Vec::from_iter(lone.points(query, [160, 560], 200).iter().map(|it| it.1));
    assert_eq!(values("anthill_jobs{state='suspended'}"), [0.0, 1.0, 0.0]);
    assert_eq!(values("anthill_jobs{state='running'}"), [1.0, 0.0, 1.0]);
    assert_eq!(values("anthill_node_cpus_allocated"), [1.0, 0.0, 1.0]);

    let period = at(10.0).unwrap()..at(1210.0).unwrap();
    let timeline =
        lone.runtime.block_on(lone.history.promql.timeline(period, facts(None))).unwrap();
    assert_eq!([30, 70, 110].map(|at| timeline.cpus.allocated[at]), [1.0, 0.0, 1.0].map(Some));
}

#[test]
fn overviews_wait_for_60_segments_and_are_read_from_a_step_of_five_minutes() {
    let lone = LoneCollector::new();
    let store = &lone.history.store;
    store.update_overviews().unwrap();
    for number in 0..60 {
        assert_eq!(lone.files("overviews"), 0);
        lone.store(&frames(HOUR_START + 20 * number..HOUR_START + 20 * (number + 1), counting));
        lone.seal(Duration::ZERO);
        store.update_overviews().unwrap();
    }
    let first = |step| lone.points(LOAD, [HOUR_START + 7, HOUR_START + 1000], step)[0].1;
    assert_eq!([299, 300].map(first), [HOUR_START as f64 + 7.0, HOUR_START as f64]);
}

#[test]
fn a_query_that_is_out_of_time_says_so() {
    let lone = LoneCollector::new();
    let question = PromqlQuestion::Instant { query: LOAD.into(), time_ms: None };
    let request = PromqlRequest { timeout_ms: Some(0), ..question.into() };
    let answer = lone.history.promql.answer(request, facts(None), std::future::pending());
    let refusal = lone.runtime.block_on(answer).unwrap_err();
    assert!(matches!(refusal, anthill_protocol::api::promql::PromqlError::Timeout(_)), "{refusal}");
}
