//! Tests of the times and sizes at which stored samples are read or retained differently.

use anthill_protocol::alert::ReplayRequest;
use anthill_transport::mesh::live::LiveNodes;

use super::*;
use crate::query::grid::query_grid;
use crate::records::owners;
use crate::replication::peer_rpc;
use crate::storage::read_request::SeriesFilter;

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
    // Hours begin at seconds 10 and 3610. With a start of -290, chunks begin there too, so the
    // sample before an hour's first has already expired when that hour is rolled up.
    for start in [-200, -290] {
        let collector = LoneCollector::new();
        let job = running_between(start as f64, 4209.0);
        collector.store(&frames(start..4210, |n| slowing_down(start, n)));
        collector.seal(Duration::ZERO);
        collector.history.store.expire([*T0 + 10 + 2 * HOUR, 0], u64::MAX).unwrap();
        assert_eq!(collector.files("segments"), 0);

        let cores = collector.values("cpu_used_cores", 3310..4210, Some(&job));
        assert_eq!(cores, [Some(1.0); 3], "from {start}");
        let summary = collector.runtime.block_on(collector.history.profiles.summary(&job)).unwrap();
        let error = summary.usage().cpu_seconds.unwrap() - (4 * (200 - start) + 4009) as f64;
        assert!(error.abs() < 6.0, "from {start}, {error} CPU seconds too many");
    }
}

#[test]
fn a_rate_after_lost_samples_is_over_the_gap_or_unknown_and_never_over_the_whole_job() {
    let collector = LoneCollector::new();
    let job = running_between(0.0, 900.0);
    let frames = frames(0..700, |n| slowing_down(0, n));
    collector.store(&frames[..300]);
    collector.store(&frames[600..]);
    let after_gap = |from| {
        let cores = collector.values("cpu_used_cores", from..602, Some(&job));
        *cores.last_chunk::<2>().unwrap()
    };
    assert_eq!(after_gap(359), [Some(1.0), Some(1.0)]);
    assert_eq!(after_gap(360), [None, Some(1.0)]);
}

#[test]
fn a_jobs_total_fills_in_a_tail_only_if_it_is_under_1250_ms() {
    let collector = LoneCollector::new();
    collector.store(&frames(0..4, |n| slowing_down(0, n)));
    let last_point = |end| {
        let usage = Usage { cpu_seconds: Some(18.0), ..Usage::default() };
        let job = JobRecord { usage, ..running_between(0.0, end) };
        collector.values("cpu_used_cores", 4..5, Some(&job))[0]
    };
    assert_eq!([4.2, 4.25].map(last_point), [Some(5.0), None]);
}

#[test]
fn a_summary_waits_a_week_for_a_node_that_does_not_return() {
    let a_week_ago = (Timestamp::now().as_second() - *T0 - 7 * 24 * HOUR) as f64;
    for (end, is_stored) in [(a_week_ago + 600.0, false), (a_week_ago - 600.0, true)] {
        let collector = LoneCollector::new();
        let job = running_between(end - 10.0, end);
        collector.record(vec![job.clone()]);
        collector.runtime.block_on(collector.history.profiles.summarise_finished()).unwrap();
        assert_eq!(collector.summary(&job).is_some(), is_stored);
    }
}

#[test]
fn over_its_budget_a_collector_rolls_up_future_samples_only_from_two_days_ahead() {
    let now = Timestamp::now().as_second() - *T0;
    for (hours_ahead, rollups) in [(46, 0), (49, 1)] {
        let collector = LoneCollector::new();
        let start = (now + hours_ahead * HOUR) / HOUR * HOUR + 100;
        collector.store(&frames(start..start + 10, two_busy_cores));
        collector.seal(Duration::ZERO);
        collector.history.store.expire([0, 0], 0).unwrap();
        assert_eq!(
            [collector.files("rollups"), collector.files("segments")],
            [rollups, 1 - rollups]
        );
    }
}

#[test]
fn past_100_000_points_a_querys_interval_grows_unless_it_was_given() {
    let interval = |seconds, interval_seconds| {
        let query = Query { from: at(0.0), to: at(seconds), interval_seconds, ..Query::default() };
        query_grid(&query, None).map(|grid| grid.interval).ok()
    };
    assert_eq!([interval(100_000.0, None), interval(100_001.0, None)], [Some(1), Some(2)]);
    assert_eq!([interval(100_000.0, Some(1)), interval(100_001.0, Some(1))], [Some(1), None]);
}

#[test]
fn a_replayed_hold_spans_slices_and_a_replay_has_a_size_limit() {
    let collector = LoneCollector::new();
    let is_high = |n| (3570..3640).contains(&n);
    collector.store(&frames(3500..3700, |n| vec![(metric::LOAD_1.of_node(), is_high(n).into())]));
    let replay = |hold: u32, from: f64| {
        let source =
            format!("const HOLD = \"{hold}s\"; fn fires(node) {{ node.value(\"load1\") > 0 }}");
        let nodes = [node()].into();
        let replay =
            ReplayRequest { name: "busy".into(), source, nodes, from: at(from), to: at(3700.0) };
        collector
            .runtime
            .block_on(collector.history.queries.replay(replay))
            .map(|alerts| alerts.len())
    };
    // Starting from second 0, the first slice ends at second 3600.
    for from in [3500.0, 0.0] {
        assert_eq!([replay(60, from), replay(80, from)], [Ok(1), Ok(0)], "from {from}");
    }
    let refusal = replay(60, 3700.0 - 10_000_001.0).unwrap_err().to_string();
    assert!(refusal.contains("a replay on these nodes may cover"), "{refusal}");
}

#[test]
fn a_script_is_kept_whole_up_to_256_kib_and_then_marked_as_cut() {
    let collector = LoneCollector::new();
    let whole = "a".repeat(256 << 10);
    for (id, more, mark) in [(1, "", ""), (2, "b", "…")] {
        let script = format!("{whole}{more}");
        let id = JobId::new(id);
        collector
            .runtime
            .block_on(collector.history.records.store_script(id, script.as_bytes()))
            .unwrap();
        let kept =
            collector.runtime.block_on(collector.history.records.script(id)).unwrap().unwrap();
        assert_eq!(kept.strip_prefix(&whole), Some(mark));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_is_silent_after_five_seconds_counting_the_age_of_a_relayed_digest() {
    let live = LiveNodes::default();
    live.record(&node(), Digest::default(), &node(), Duration::from_secs(2));
    tokio::time::advance(Duration::from_millis(2999)).await;
    assert!(live.heartbeat(&node()).unwrap().is_fresh());
    tokio::time::advance(Duration::from_millis(1)).await;
    assert!(!live.heartbeat(&node()).unwrap().is_fresh());
}

#[tokio::test(start_paused = true)]
async fn a_digest_from_a_clock_that_went_back_counts_before_its_node_seems_silent() {
    let live = LiveNodes::default();
    let receive = |taken_at_ms| {
        live.record(&node(), Digest { taken_at_ms, ..Digest::default() }, &node(), Duration::ZERO);
        live.heartbeat(&node()).unwrap().digest.taken_at_ms
    };
    receive(9000);
    tokio::time::advance(Duration::from_millis(2500)).await;
    assert_eq!(receive(1000), 9000);
    tokio::time::advance(Duration::from_millis(1)).await;
    assert_eq!(receive(1000), 1000);
}

fn paused_runtime() -> Runtime {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).max_blocking_threads(1).build().unwrap()
}

/// Runs `work` while every blocking call hangs for the first `stall_ms`, as on a stalled disk.
fn with_a_stall<T>(stall_ms: u64, work: impl Future<Output = T>) -> T {
    paused_runtime().block_on(async {
        let (release, released) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || released.recv());
        let stall = async {
            tokio::task::yield_now().await;
            tokio::time::advance(Duration::from_millis(stall_ms)).await;
            tokio::task::yield_now().await;
            drop(release);
        };
        tokio::join!(work, stall).0
    })
}

#[test]
fn a_collector_has_20_s_to_read_its_samples() {
    let collector = LoneCollector::new();
    let wanted = SeriesFilter::new(None, &["load1"], &[]);
    let is_read = |ms| {
        with_a_stall(ms, collector.history.queries.gather(&[node()], &wanted, &(*T0..*T0 + 1)))
            .is_ok()
    };
    assert_eq!([19_990, 20_010].map(is_read), [true, false]);
}

#[test]
fn the_user_directory_has_10_s_to_answer() {
    let uid = |ms| with_a_stall(ms, owners::look_up_uid("root")).ok();
    assert_eq!([9990, 10_010].map(uid), [Some(Some(0)), None]);
}

#[test]
fn chunks_are_sealed_early_from_512_mib_and_in_a_restore_past_256() {
    let collector = LoneCollector::new();
    let store = &collector.history.store;
    paused_runtime().block_on(async {
        collector.store(&frames(20..330, two_busy_cores));
        tokio::time::advance(Duration::from_secs(5)).await;
        let chunks_left = |bytes| {
            store.seal_early(bytes).unwrap();
            store.samples.unsealed().len()
        };
        assert_eq!(
            [(512 << 20) - 1, 512 << 20, (2 << 30) - 1, 2 << 30].map(chunks_left),
            [2, 1, 1, 0]
        );
        collector.store(&frames(400..410, two_busy_cores));
        let chunks_left = |bytes| {
            store.seal_restored(bytes).unwrap();
            store.samples.unsealed().len()
        };
        assert_eq!([256 << 20, (256 << 20) + 1].map(chunks_left), [1, 0]);
    });
}

fn numbered_nodes(numbers: Range<usize>) -> Vec<Name> {
    numbers.map(|number| format!("n{number}").parse().unwrap()).collect()
}

/// Stores a chunk of one sample for each of the numbered nodes.
fn store_chunks(collector: &LoneCollector, numbers: Range<usize>) {
    let frame = frames(20..21, two_busy_cores).remove(0);
    let nodes = numbered_nodes(numbers);
    let frames = Vec::from_iter(nodes.iter().map(|node| (node, &frame)));
    collector.history.store.samples.append(&frames).unwrap();
}

#[test]
fn chunks_are_sealed_in_batches_of_600_and_fetched_in_batches_of_2000_without_loss() {
    for (chunks, segments, fetched) in
        [(600, 1, &[600][..]), (601, 2, &[601]), (2000, 4, &[2000]), (2001, 4, &[2000, 1])]
    {
        let lone = LoneCollector::new();
        let history = &lone.history;
        store_chunks(&lone, 0..chunks);
        let wanted =
            Vec::from_iter(history.store.samples.unsealed().into_iter().map(|extent| (extent, 0)));
        lone.seal(Duration::ZERO);
        assert_eq!((lone.files("segments"), history.store.samples.unsealed_bytes()), (segments, 0));
        let mut batches = Vec::new();
        let take = |transfers: Vec<_>| {
            batches.push(transfers.len());
            std::future::ready(Ok(()))
        };
        lone.runtime
            .block_on(history.replicas.fetch(history.mesh.own_name(), &wanted, take))
            .unwrap();
        assert_eq!(batches, fetched);
    }
}

#[test]
#[ignore = "seals 20,002 chunks"]
fn a_repair_listing_is_paginated_past_20_000_chunks() {
    let lone = LoneCollector::new();
    let history = &lone.history;
    let pages_after = |numbers| {
        store_chunks(&lone, numbers);
        lone.seal(Duration::ZERO);
        let mut pages = Vec::new();
        let mut cursor = None;
        loop {
            let call = peer_rpc::PeerCall::List(cursor);
            let listing: peer_rpc::ChunkListing = lone
                .runtime
                .block_on(history.replicas.call_peer(history.mesh.own_name(), &call))
                .unwrap();
            pages.push(listing.extents.len());
            if listing.is_last {
                return pages;
            }
            cursor = Some(listing.next);
        }
    };
    let pages = [0..20_000, 20_000..20_001, 20_001..20_002].map(pages_after);
    assert_eq!(pages, [vec![20_000], vec![20_001], vec![20_001, 1]]);
}

#[test]
fn an_answer_may_have_5_000_000_points() {
    let collector = LoneCollector::new();
    let query = Query {
        metrics: vec!["load1".into()],
        from: at(-100_000.0),
        to: at(0.0),
        interval_seconds: Some(1),
        ..Query::default()
    };
    let series = |nodes| {
        collector
            .runtime
            .block_on(collector.history.queries.query(&query, &numbered_nodes(0..nodes), None))
            .map(|series| series.len())
    };
    assert_eq!(series(50), Ok(50));
    let refusal = series(51).unwrap_err().to_string();
    assert!(refusal.contains("5000000"), "{refusal}");
}

#[test]
fn a_replay_may_raise_10_000_alerts() {
    let collector = LoneCollector::new();
    let alerts = |nodes| {
        let source = "const HOLD = \"1s\"; fn fires(node) { true }".into();
        let nodes = numbered_nodes(0..nodes).into_iter().collect();
        let replay =
            ReplayRequest { name: "always".into(), source, nodes, from: at(0.0), to: at(3.0) };
        collector
            .runtime
            .block_on(collector.history.queries.replay(replay))
            .map(|alerts| alerts.len())
    };
    assert_eq!(alerts(10_000), Ok(10_000));
    let refusal = alerts(10_001).unwrap_err().to_string();
    assert!(refusal.contains("over 10000 alerts"), "{refusal}");
}
