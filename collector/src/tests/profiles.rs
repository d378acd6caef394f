//! Tests of a job's profile, and of the sizes at which its behaviour changes.

use anthill_protocol::api::profile::Profile;
use anthill_protocol::api::view::{Analysis, JobView};
use anthill_protocol::job::attempt_profile::{
    AttemptProfile, MpiFamily, RankUsage, TimeBreakdown, TimeSplit, TimelineEvent,
    TimelineEventKind,
};
use anthill_protocol::job::{Outcome, RESUMED, SUSPENDED};
use anthill_protocol::telemetry::tally::Tally;
use serde_json::json;

use super::*;
use crate::profile::downsampler::Downsampler;
use crate::query::grid::{Grid, job_span, query_grid};
use crate::storage::entry::{BlobKind, JobBlob};

fn view() -> JobView {
    let requested = json!({
        "nodes": 1, "tasks": 2, "cpus_per_task": 1, "gpus": 0, "features": [], "exclusive": false,
        "on": [], "not_on": [], "workstations": false, "prefer_nodes": [], "may_requeue": false,
        "sends_mail": false,
    });
    let view = json!({
        "id": "1", "name": "", "user": "", "partition": "", "account": "", "attempt": 1, "url": "",
        "nodes": [node()], "state": "completed", "after": [], "submitted_at": at(0.0), "usage": {},
        "started_at": at(0.0), "elapsed_seconds": 20.0, "suspended_seconds": 0.0, "command": "", "folder": "",
        "allocation": [], "earlier_attempts": [], "requested": requested,
    });
    serde_json::from_value(view).unwrap()
}

pub(super) fn input(record: &JobRecord) -> ProfileInput {
    ProfileInput {
        record: record.clone(),
        view: view(),
        attempt_profiles: Vec::new(),
        are_steps_missing: false,
        admission: None,
        node_cpus: None,
        stacks: None,
        may_see_names: true,
    }
}

pub(super) fn job_lasting(seconds: f64, nodes: usize) -> JobRecord {
    let job = job(1, JobState::Completed);
    let share =
        |n| NodeShare { node: format!("node-{n}").parse().unwrap(), ..job.shares[0].clone() };
    let shares = (1..=nodes).map(share).collect();
    JobRecord { shares, started_at: at(0.0), ended_at: at(seconds), ..job }
}

/// An attempt profile in which each rank spends 80% of its time in MPI.
fn attempt_profile(ranks: u32, has_correct_weights: bool) -> AttemptProfile {
    let sampled = TimeSplit { program_seconds: 4.0, mpi_seconds: 16.0, ..TimeSplit::default() };
    let breakdown =
        TimeBreakdown { sampled, mpi_callers_seconds: 20.0, ..TimeBreakdown::default() };
    let mpi = Some(MpiFamily::Mpich);
    let usage =
        |rank| RankUsage { rank, cpu_seconds: 20.0, breakdown, mpi, ..RankUsage::default() };
    let ranks = (0..ranks).map(usage).collect();
    AttemptProfile { breakdown, mpi, ranks, has_correct_weights, ..AttemptProfile::default() }
}

fn profile(
    collector: &LoneCollector,
    record: &JobRecord,
    attempt_profile: AttemptProfile,
) -> Profile {
    let input = ProfileInput { attempt_profiles: vec![(node(), attempt_profile)], ..input(record) };
    collector.runtime.block_on(collector.history.profiles.profile(input, None)).unwrap()
}

#[test]
fn the_first_releases_time_breakdown_is_hidden_for_jobs_over_20_seconds() {
    for (seconds, is_first_release, is_shown) in
        [(20.0, true, true), (20.1, true, false), (20.1, false, true)]
    {
        let collector = LoneCollector::new();
        let job = job_lasting(seconds, 1);
        let mut in_mpi = metric::IN_MPI.of_job(job.id);
        if is_first_release {
            in_mpi.exponent = -3;
        }
        collector.store(&frames(0..21, |n| {
            let own = [(metric::ELAPSED, 1000 * n), (metric::CPU_USED, 1_000_000 * n)];
            let own = own.map(|(metric, value)| (metric.of_job(job.id), value));
            own.into_iter().chain([(in_mpi.clone(), 80 * n)]).collect()
        }));
        let check = |source: &str| {
            let Profile { job: view, sketch, .. } =
                profile(&collector, &job, attempt_profile(2, !is_first_release));
            let analysis = view.analysis.unwrap();
            let rank = &analysis.ranks[1];
            let shown = [
                analysis.time.sampled.is_some(),
                analysis.unsampled.is_none(),
                rank.time.sampled.is_some(),
                rank.mpi_fraction.is_some(),
                rank.work_seconds.is_some(),
                analysis.findings.iter().any(|one| one.kind == "mpi_bound"),
                analysis.metrics.contains_key("cpu_mpi_cores"),
                sketch.tracks.contains_key("cpu_mpi_cores"),
                collector.values("cpu_mpi_cores", 5..6, Some(&job))[0].is_some(),
            ];
            assert_eq!(shown, [is_shown; 9], "{seconds} s, from {source}");
            assert!(analysis.metrics.contains_key("cpu_used_cores") && rank.cpu_seconds.is_some());
        };
        check("its samples");

        let summary = collector
            .runtime
            .block_on(collector.history.profiles.summary(&job_lasting(20.0, 1)))
            .unwrap();
        let summary = summary::Summary { has_correct_weights: !is_first_release, ..summary };
        assert!(summary.tallies.contains_key("cpu_mpi_cores"));
        let blob = JobBlob::entry(job.id, BlobKind::Summary, 0, &summary);
        collector.history.store.journal.merge(vec![blob]).unwrap();
        check("a stored summary");
    }
}

#[test]
fn file_system_overhead_of_a_syncing_job_is_not_attributed_to_others() {
    let collector = LoneCollector::new();
    let job = job_lasting(20.0, 1);
    collector.store(&frames(0..21, |n| {
        let by_neighbour = 7_000_000 * (n - 10).max(0);
        let through_cache = 2_000_000 * n + by_neighbour;
        vec![
            (metric::ELAPSED.of_job(job.id), 1000 * n),
            (metric::IO_WRITTEN.of_job(job.id), 2_000_000 * n),
            (metric::PAGE_CACHE_DIRTIED.of_node(), through_cache),
            (metric::PAGE_CACHE_FLUSHED.of_node(), through_cache),
            (metric::IO_WRITTEN.of_node(), through_cache + 6_000_000 * n),
            (metric::DISK_WRITES.labelled("device", "sda"), 1500 * n),
        ]
    }));
    let tracks = profile(&collector, &job, AttemptProfile::default()).sketch.tracks;
    let others = &tracks["others_io_written_bytes_per_second"].max;
    assert_eq!([others[5], others[15]], [Some(0.0), Some(7e6)]);
    assert!(!tracks.keys().any(|name| name.contains("page_cache") || name.contains("disk_")));
}

#[test]
fn a_page_has_finer_points_up_to_8_nodes_and_24_node_hours() {
    let collector = LoneCollector::new();
    let interval = |seconds, nodes| {
        let job = job_lasting(seconds, nodes);
        let own = [metric::ELAPSED, metric::MEMORY_USED].map(|metric| metric.of_job(job.id));
        collector.store(&frames(0..3, |n| own.iter().map(|key| (key.clone(), 1000 * n)).collect()));
        profile(&collector, &job, AttemptProfile::default()).sketch.interval_seconds
    };
    assert_eq!([interval(1000.0, 8), interval(1000.0, 9)], [1, 4]);
    assert_eq!([interval(86_399.0, 1), interval(86_400.0, 1)], [128, 256]);
    assert_eq!([7, 8].map(|nodes| summary::is_wide(&job_lasting(1.0, nodes))), [false, true]);
}

#[test]
fn a_zoom_reads_samples_up_to_500_node_hours() {
    let collector = LoneCollector::new();
    let record = job_lasting(400_000.0, 10);
    let interval = |seconds: i64| {
        let input = input(&record);
        let zoom = collector.history.profiles.profile(input, Some(*T0..*T0 + seconds));
        collector.runtime.block_on(zoom).unwrap().sketch.interval_seconds
    };
    assert_eq!([interval(180_000), interval(180_001)], [512, 2048]);
}

#[test]
fn scripts_see_each_rank_up_to_1024_and_the_page_sees_all() {
    for (ranks, seen_by_scripts) in [(1024, 1024), (1025, 0)] {
        let attempt_profiles = &mut [(node(), attempt_profile(ranks, true))];
        let summary = summary::Summary::default();
        let mut view = analysis::analyse(
            &job_lasting(1.0, 1),
            view(),
            &summary,
            None,
            (attempt_profiles, Vec::new()),
        );
        let facts = analysis::facts(&mut view, &summary, 64);
        assert_eq!(facts.job.analysis.unwrap().ranks.len(), seen_by_scripts);
        assert_eq!(view.analysis.unwrap().ranks.len(), ranks as usize);
    }
}

fn downsampler(job: &JobRecord) -> Downsampler {
    Downsampler::new(job, Grid { seconds: 0..1, interval: 1 })
}

fn cell(value: f64) -> [Tally; 1] {
    [Tally { sum: value, weight: 1.0, min: value, max: value }]
}

#[test]
fn past_256_nodes_a_row_is_the_mean_of_neighbours() {
    for (nodes, rows, name, value) in
        [(256, 256, "node-1", 1.0), (257, 129, "node-1 to node-2", 1.5)]
    {
        let job = job_lasting(1.0, nodes);
        let mut downsampler = downsampler(&job);
        for (number, node) in (1..).zip(job.nodes()) {
            downsampler.add("cpu_used_cores", &node, None, &cell(number.into()), None);
        }
        let track = &downsampler.finish(false).downsampled.tracks["cpu_used_cores"];
        let first = &track.rows[0];
        assert_eq!((track.rows.len(), &*first.name, first.values[0]), (rows, name, Some(value)));
        assert_eq!(track.max[0], Some(nodes as f32));
    }
}

#[test]
fn a_summary_keeps_96_metrics_and_still_updates_them() {
    let mut downsampler = downsampler(&job_lasting(1.0, 1));
    for number in (1..=97).chain([1]) {
        downsampler.add(&format!("app_{number}"), &node(), None, &cell(1.0), None);
    }
    let tracks = downsampler.finish(false).downsampled.tracks;
    assert_eq!((tracks.len(), tracks["app_1"].members, tracks["app_96"].members), (96, 2, 1));
}

#[test]
fn a_summary_has_the_same_figures_whether_it_is_read_afresh_or_built_in_parts() {
    let collector = LoneCollector::new();
    collector.store(&frames(0..3500, |n| {
        let own = [
            (metric::ELAPSED, 1000 * n),
            (metric::CPU_USED, 2_000_000 * n.min(1000)),
            (metric::MEMORY_USED, if n == 3490 { 9000 } else { 100 }),
        ];
        own.map(|(metric, value)| (metric.of_job(JobId::new(1)), value)).into()
    }));
    let summarise = |nodes| {
        let job = JobRecord { usage: Usage::default(), ..job_lasting(3499.0, nodes) };
        for node in job.nodes() {
            let digest = Digest { safe_before: *T0 + 2000, ..Digest::default() };
            collector.history.mesh.live().record(&node, digest, &node, Duration::ZERO);
        }
        collector.runtime.block_on(collector.history.profiles.summary(&job)).unwrap()
    };
    // The second job has over 24 node-hours.
    for (summary, interval) in [(summarise(24), 64), (summarise(25), 16)] {
        assert_eq!(summary.downsampled.interval_seconds, interval);
        let usage = summary.usage();
        assert_eq!((usage.cpu_seconds, usage.memory_peak_bytes), (Some(2000.0), Some(9000)));
        let cpu = summary.tallies["cpu_used_cores"];
        assert_eq!((summary.samples, cpu.sum, cpu.weight), (3499, 2000.0, 3499.0));
    }
}

#[test]
fn a_long_jobs_summary_is_saved_each_minute_so_that_a_restart_rereads_few_samples() {
    let collector = LoneCollector::new();
    collector.store(&frames(0..3500, |n| vec![(metric::ELAPSED.of_job(JobId::new(1)), 1000 * n)]));
    let job = job_lasting(3499.0, 25);
    collector.record(vec![job.clone()]);
    let arrive_until = |collector: &LoneCollector, second: i64| {
        for node in job.nodes() {
            let digest =
                Digest { safe_before: *T0 + second, taken_at_ms: second, ..Digest::default() };
            collector.history.mesh.live().record(&node, digest, &node, Duration::ZERO);
        }
    };
    let mut clock = tokio::runtime::Builder::new_current_thread();
    let clock = clock.enable_time().start_paused(true).build().unwrap();
    for (wait_seconds, arrived, saved) in [(0, 1025, 1024), (59, 2049, 1024), (1, 2049, 2048)] {
        clock.block_on(async {
            tokio::time::advance(Duration::from_secs(wait_seconds)).await;
            arrive_until(&collector, arrived);
            collector.history.profiles.precompute_summary(&job).await.unwrap();
        });
        // This copy has no samples, so all that it counts comes from the saved summary.
        let restarted = collector.copy(&["summaries"]);
        let summary = restarted.runtime.block_on(restarted.history.profiles.summary(&job));
        assert_eq!(summary.unwrap().samples, saved);
    }
    arrive_until(&collector, 4000);
    collector.runtime.block_on(collector.history.profiles.summarise_finished()).unwrap();
    assert_eq!((collector.summary(&job).unwrap().samples, collector.files("summaries")), (3499, 0));
}

fn timeline_event(kind: TimelineEventKind, label: &str, second: u32) -> TimelineEvent {
    TimelineEvent { kind, label: label.into(), at: at(second.into()).unwrap(), until: None }
}

fn analyse(
    job: &JobRecord,
    summary: &summary::Summary,
    attempt_profile: AttemptProfile,
) -> Analysis {
    let attempt_profiles = &mut [(node(), attempt_profile)];
    analysis::analyse(job, view(), summary, None, (attempt_profiles, Vec::new())).analysis.unwrap()
}

#[test]
fn a_timeline_over_1000_entries_keeps_events_and_reports_omitted_marks() {
    let suspension = timeline_event(TimelineEventKind::Event, SUSPENDED, 2000);
    let job = JobRecord { events: vec![suspension], ..job_lasting(3000.0, 1) };
    let cut = ["m", "1 more after this point, not shown", SUSPENDED];
    for (marks, last_labels) in [(999, &["m", SUSPENDED][..]), (1000, &cut)] {
        let timeline = (1..=marks)
            .map(|second| timeline_event(TimelineEventKind::Mark, "m", second))
            .collect();
        let attempt_profile = AttemptProfile { timeline, ..AttemptProfile::default() };
        let timeline = analyse(&job, &summary::Summary::default(), attempt_profile).timeline;
        let labels = timeline[998..].iter().map(|timeline_event| &*timeline_event.label);
        assert_eq!(Vec::from_iter(labels), last_labels);
    }
}

#[test]
fn the_ten_busiest_commands_are_named() {
    for (count, least_busy) in [(10, "c1"), (11, "c2")] {
        let commands = (1..=count).map(|n| (format!("c{n}"), f64::from(n))).collect();
        let attempt_profile = AttemptProfile { commands, ..AttemptProfile::default() };
        let commands =
            analyse(&job_lasting(20.0, 1), &summary::Summary::default(), attempt_profile).commands;
        assert_eq!((commands.len(), &*commands[9].name), (10, least_busy));
    }
}

#[test]
fn waiting_for_io_is_blamed_on_neighbours_from_a_megabyte_a_second() {
    let lost = |others_bytes| {
        let job = job_lasting(20.0, 1);
        let mut downsampler = downsampler(&job);
        let others = "others_io_written_bytes_per_second";
        downsampler.add(others, &node(), None, &cell(others_bytes), None);
        let breakdown = TimeBreakdown { io_wait_seconds: 10.0, ..TimeBreakdown::default() };
        let attempt_profile = AttemptProfile { breakdown, ..AttemptProfile::default() };
        analyse(&job, &downsampler.finish(false), attempt_profile).lost.neighbours_seconds
    };
    assert_eq!([19.9e6, 20e6].map(lost), [0.0, 10.0]);
}

#[test]
fn a_jobs_rates_are_gaps_in_each_of_its_suspensions() {
    let collector = LoneCollector::new();
    let events = [(SUSPENDED, 2), (RESUMED, 4), (SUSPENDED, 7), (RESUMED, 8), (SUSPENDED, 11)];
    let events = events
        .map(|(label, second)| timeline_event(TimelineEventKind::Event, label, second))
        .into();
    let job = JobRecord { events, ..job_lasting(12.0, 1) };
    let own = [metric::ELAPSED, metric::CPU_USED].map(|metric| metric.of_job(job.id));
    collector.store(&frames(0..13, |n| own.iter().map(|key| (key.clone(), 1000 * n)).collect()));
    let summary = collector.runtime.block_on(collector.history.profiles.summary(&job)).unwrap();
    let points = (1..).zip(&summary.downsampled.tracks["cpu_used_cores"].max);
    let known = points.filter_map(|(second, cores)| cores.and(Some(second)));
    assert_eq!(Vec::from_iter(known), [1, 2, 6, 7, 10, 11]);
}

#[test]
fn an_export_has_a_longer_interval_for_a_longer_job_and_always_fits_in_a_query() {
    const DAY: f64 = 86_400.0;
    for (elapsed, suspended, nodes, interval) in [
        (600.0, 0.0, 1, 1),
        (601.0, 0.0, 1, 10),
        (3600.0, 0.0, 1, 10),
        (3601.0, 0.0, 1, 60),
        (69.0 * DAY, 0.0, 1, 60),
        (70.0 * DAY, 0.0, 1, 120),
        (600.0, 2.0 * DAY, 1, 60),
        (7.0 * DAY, 0.0, 61, 60),
        (7.0 * DAY, 0.0, 100, 120),
    ] {
        let job = job_lasting(elapsed + suspended, nodes);
        let elapsed_seconds = Some(elapsed);
        let ended_at = job.ended_at;
        let view = JobView { elapsed_seconds, ended_at, nodes: job.nodes(), ..view() };
        let export = anthill_formats::clustercockpit::export_query(&view);
        let grid = query_grid(&export, Some(job_span(&job))).unwrap();
        assert!(
            grid.len() * nodes * export.metrics.len() <= anthill_protocol::rpc::request::MAX_POINTS
        );
        assert_eq!(grid.interval, interval, "{elapsed} s on {nodes} nodes");
    }
}

/// Stores a node's samples of a 20 s job whose memory spikes in second 10, by a clock that is
/// `shift` seconds ahead.
fn store_spike(collector: &LoneCollector, job: &JobRecord, share: usize, shift: i64) {
    let frames = frames(shift..shift + 21, |second| {
        let n = second - shift;
        let own = [(metric::ELAPSED, 1000 * n), (metric::MEMORY_USED, if n == 10 { 9 } else { 1 })];
        own.map(|(metric, value)| (metric.of_job(job.id), value)).into()
    });
    let frames = Vec::from_iter(frames.iter().map(|frame| (&job.shares[share].node, frame)));
    collector.history.store.samples.append(&frames).unwrap();
}

/// The seconds at which each node's memory spikes, in the job's profile and in a query.
fn spikes(collector: &LoneCollector, job: &JobRecord) -> [Vec<Option<i64>>; 2] {
    let series = profile(collector, job, AttemptProfile::default()).sketch;
    let rows = series.tracks[metric::MEMORY_USED.name].rows.iter();
    let on_page = rows.map(|row| row.values.iter().position(|&value| value == Some(9.0)));
    let query = Query { metrics: vec![metric::MEMORY_USED.name.into()], ..Query::default() };
    let nodes = job.nodes();
    let answer = collector.history.queries.query(&query, &nodes, Some(job));
    let answer = collector.runtime.block_on(answer).unwrap();
    let queried = answer.iter().map(|one| one.points.iter().find(|point| point.1 == Some(9.0)));
    [
        on_page.map(|point| Some(series.second(point?) - *T0)).collect(),
        queried.map(|point| Some(point?.0 - *T0)).collect(),
    ]
}

#[test]
fn the_series_of_a_node_whose_clock_is_over_3_seconds_off_are_aligned() {
    for (shift, spike) in [(3, 13), (4, 10), (-4, 10), (3600, 10), (-3600, 10)] {
        for is_recorded in [false, true] {
            let collector = LoneCollector::new();
            let mut job = job_lasting(20.0, 2);
            for (index, shift) in [0, shift].into_iter().enumerate() {
                store_spike(&collector, &job, index, shift);
                // Both clocks are also 100 s ahead of the collector's.
                let share = &mut job.shares[index];
                if is_recorded {
                    let end = Outcome::unmeasured(job.state, "", at(20.0 + shift as f64).unwrap());
                    let started_at = at(shift as f64);
                    let clock_skew_seconds = Some(100 + shift);
                    share.outcome = Some(Outcome { started_at, clock_skew_seconds, ..end }.into());
                }
                // A clock that is corrected after the job's end changes nothing.
                let skew = if is_recorded { 0 } else { 100 + shift };
                hear_from(&collector, &share.node, 1000 * skew);
            }
            let expected = [Some(10), Some(spike)];
            assert_eq!(spikes(&collector, &job), [expected; 2], "{shift} s, {is_recorded}");
        }
    }
}

#[test]
fn the_series_of_a_node_whose_clock_was_set_in_mid_job_are_whole_and_aligned() {
    use anthill_protocol::job::clock_step::ClockStep;
    for sizes in [[30, 0], [-10, 0], [7200, 0], [-7200, 0], [-20, 3600]] {
        let collector = LoneCollector::new();
        let mut job = job_lasting(100.0, 1);
        let steps = [(40, sizes[0]), (70, sizes[1])];
        // The node's clock is right after the last step.
        let second =
            |n: i64| *T0 + n - steps.iter().filter(|it| n < it.0).map(|it| it.1).sum::<i64>();
        let mut encoder = Encoder::new(RandomId::generate());
        collector.store(&Vec::from_iter((0..=100).map(|n| {
            let values = [
                (metric::ELAPSED, 1000 * n),
                (metric::MEMORY_USED, n),
                (metric::CPU_USED, 1_000_000 * n),
            ];
            let values = values.map(|(metric, value)| (metric.of_job(job.id), value)).into();
            encoder.encode(Sample { second: second(n), clock_ms: 1000 * n, values })
        })));
        let expected = Vec::from_iter((1..100).map(|n| Some(f64::from(n))));
        assert_ne!(collector.values("memory_used_bytes", 1..100, Some(&job)), expected);

        let steps = steps.iter().filter(|it| it.1 != 0).map(|&(n, seconds)| ClockStep {
            seconds,
            noticed_second: second(n),
            noticed_boot_ms: 1000 * n,
        });
        job.clock_steps.insert(node(), steps.collect());
        assert_eq!(
            collector.values("memory_used_bytes", 1..100, Some(&job)),
            expected,
            "{sizes:?}"
        );
        assert_eq!(collector.values("memory_used_bytes", 5..7, Some(&job)), expected[4..6]);
        assert_eq!(collector.values("cpu_used_cores", 1..100, Some(&job)), [Some(1.0); 99]);
    }
}

/// Records five heartbeats from a node whose clock is `skew_ms` ahead.
pub(super) fn hear_from(collector: &LoneCollector, sender: &Name, skew_ms: i64) {
    for number in 0..5 {
        let taken_at_ms = Timestamp::now().as_millisecond() + skew_ms + number;
        let digest = Digest { taken_at_ms, safe_before: i64::MAX, ..Digest::default() };
        collector.history.mesh.live().record(sender, digest, &node(), Duration::ZERO);
    }
}

#[test]
fn a_delayed_heartbeat_is_not_taken_for_a_wrong_clock() {
    let collector = LoneCollector::new();
    let job = job_lasting(20.0, 2);
    let live = collector.history.mesh.live();
    let late = &job.shares[1].node;
    hear_from(&collector, &job.shares[0].node, 0);
    let now_ms = Timestamp::now().as_millisecond();
    // Five heartbeats arrived without delay, 20 to 16 s ago. The sixth took 10 s.
    for (taken_ago, age) in [(20, 20), (19, 19), (18, 18), (17, 17), (16, 16), (10, 0)] {
        let digest = Digest { taken_at_ms: now_ms - 1000 * taken_ago, ..Digest::default() };
        live.record(late, digest, &node(), Duration::from_secs(age));
    }
    assert!(live.heartbeat(late).unwrap().clock_skew_seconds() <= -10);
    for share in [0, 1] {
        store_spike(&collector, &job, share, 0);
    }
    assert_eq!(spikes(&collector, &job), [[Some(10); 2]; 2]);
}

#[test]
fn a_job_whose_io_was_partly_left_out_says_that_it_is_a_lower_bound() {
    for has_omitted_io in [false, true] {
        let attempt_profile = AttemptProfile { has_omitted_io, ..AttemptProfile::default() };
        let Profile { job, sketch, .. } =
            profile(&LoneCollector::new(), &job_lasting(20.0, 1), attempt_profile);
        assert_eq!(job.analysis.unwrap().incomplete, sketch.incomplete);
        let caveat = sketch.incomplete.unwrap_or_default();
        assert_eq!(caveat.contains("I/O is a lower bound"), has_omitted_io, "{caveat}");
    }
}
