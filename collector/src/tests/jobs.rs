//! Tests of summaries, job blobs and usage.

use anthill_protocol::api::usage::{Grouping, UsageOrder, UsagePeriod, UsageQuery, UsageReport};
use anthill_protocol::job::{Outcome, PastAttempt};

use super::*;
use crate::query::grid::job_span;

const HOUR: i64 = 3600;

#[test]
fn an_incremental_summary_equals_a_fresh_one_and_keeps_a_spike() {
    let collector = LoneCollector::new();
    let nodes = ["a", "b", "c"].map(|name| name.parse::<Name>().unwrap());
    let start = -10 * HOUR;
    let spike = -HOUR - 7;
    let shares = nodes
        .iter()
        .map(|node| NodeShare { node: node.clone(), ..job(1, JobState::Running).shares.remove(0) });
    let job = JobRecord {
        shares: shares.collect(),
        started_at: at(start as f64),
        ..job(1, JobState::Running)
    };
    for (cores, node) in (1..).zip(&nodes) {
        let frames = frames(start..4 * HOUR, |n| {
            let memory = if (cores, n) == (2, spike) { 9000 } else { 100 };
            let own = [
                (metric::ELAPSED, 1000 * (n - start)),
                (metric::CPU_USED, cores * 1_000_000 * (n - start)),
                (metric::MEMORY_USED, memory),
            ];
            let own = own.map(|(metric, value)| (metric.of_job(job.id), value));
            own.into_iter().chain([(metric::CPU_USED.of_node(), 4_000_000 * (n - start))]).collect()
        });
        collector
            .history
            .store
            .samples
            .append(&frames.iter().map(|frame| (node, frame)).collect::<Vec<_>>())
            .unwrap();
    }
    collector.seal(Duration::ZERO);
    let until = |end: i64| {
        for node in &nodes {
            let digest =
                Digest { safe_before: *T0 + end, taken_at_ms: *T0 + end, ..Digest::default() };
            collector.history.mesh.live().record(node, digest, node, Duration::ZERO);
        }
        let job = JobRecord { ended_at: at(end as f64), usage: Usage::default(), ..job.clone() };
        (collector.runtime.block_on(collector.history.profiles.summary(&job)).unwrap(), job)
    };
    let (grown, job) = [-HOUR / 2, HOUR + 13, 3 * HOUR + 1234, 4 * HOUR - 10]
        .map(until)
        .into_iter()
        .last()
        .unwrap();
    let grid = collector.history.profiles.grid(job_span(&job), summary::SUMMARY_POINTS);
    let whole =
        collector.runtime.block_on(collector.history.profiles.read_summary(&job, grid)).unwrap();

    assert_eq!(
        (grown.samples, grown.usage(), grown.downsampled.points),
        (whole.samples, whole.usage(), whole.downsampled.points)
    );
    let tracks = &grown.downsampled.tracks;
    assert_eq!(tracks["cpu_used_cores"], whole.downsampled.tracks["cpu_used_cores"]);
    let bands = |metric: &str| {
        [&tracks[metric].min, &tracks[metric].median, &tracks[metric].max]
            .map(|line| line[5].unwrap())
    };
    assert_eq!([bands("cpu_used_cores"), bands("others_cpu_used_cores")], [[1.0, 2.0, 3.0]; 2]);
    let point = (spike - start - 1) as usize / grown.downsampled.interval_seconds as usize;
    assert_eq!(
        (grown.downsampled.interval_seconds, tracks["memory_used_bytes"].max[point]),
        (256, Some(9000.0))
    );
}

#[test]
fn a_corrupt_blob_is_dropped_so_that_it_can_be_stored_again_and_others_survive() {
    let collector = LoneCollector::new();
    let ids = [1, 2].map(JobId::new);
    let keep = |id| {
        collector.runtime.block_on(collector.history.records.store_script(id, b"echo")).unwrap()
    };
    let scripts = || {
        ids.map(|id| {
            collector.runtime.block_on(collector.history.records.script(id)).unwrap().is_some()
        })
    };
    for id in ids {
        keep(id);
    }
    collector.flip_a_byte("journal/000000000000", 20);
    collector.history.store.journal.scrub(Default::default()).unwrap();
    assert_eq!(scripts(), [false, true]);
    keep(ids[0]);
    assert_eq!(scripts(), [true, true]);
    let rebuilt = collector.copy(&["journal"]);
    assert_eq!(
        rebuilt.runtime.block_on(rebuilt.history.records.script(ids[1])).unwrap().unwrap(),
        "echo"
    );
}

fn share(cpus: u32, cpu_seconds: f64) -> NodeShare {
    let usage = Usage { cpu_seconds: Some(cpu_seconds), ..Usage::default() };
    let outcome =
        Outcome { usage, ..Outcome::unmeasured(JobState::Completed, "", Timestamp::UNIX_EPOCH) };
    NodeShare { node: node(), tasks: 1, cpus, memory_bytes: None, outcome: Some(outcome.into()) }
}

#[test]
fn usage_splits_jobs_at_a_zones_midnights_and_counts_every_attempt() {
    let instant = |text: &str| text.parse::<Timestamp>().unwrap();
    let ran = |id, from, to, shares| JobRecord {
        id: JobId::new(id),
        submitted_at: instant(from) - Duration::from_secs(60 * id),
        started_at: Some(instant(from)),
        ended_at: Some(instant(to)),
        shares,
        ..job(1, JobState::Completed)
    };
    // The middle day has 23 hours.
    let across =
        ran(1, "2025-03-29T23:00+01:00", "2025-03-31T01:00+02:00", vec![share(2, 25.0 * 3600.0)]);
    let started_at = instant("2025-03-29T10:00Z");
    let ended_at = instant("2025-03-29T12:00Z");
    let earlier = vec![PastAttempt {
        started_at,
        ended_at,
        suspended_ms: 3_600_000,
        shares: vec![share(8, 0.0)],
    }];
    let requeued = JobRecord {
        past_attempts: earlier,
        ..ran(2, "2025-03-29T13:00Z", "2025-03-29T14:00Z", vec![share(1, 3600.0)])
    };
    let open = |id| JobRecord {
        ended_at: None,
        state: JobState::Running,
        ..ran(id, "2025-03-31T08:00Z", "2025-03-31T08:00Z", vec![share(1, 0.0)])
    };
    let collector = LoneCollector::new();
    collector.record(vec![across, requeued, open(3), open(4)]);

    let so_far = Usage { cpu_seconds: Some(1800.0), ..Usage::default() };
    let report = |query: UsageQuery| {
        let query = UsageQuery { zone: Some("CET-1CEST,M3.5.0,M10.5.0/3".into()), ..query };
        let running = [(JobId::new(3), vec![(node(), so_far)])].into();
        let present = LiveUsage { nodes: [(node(), 10)].into(), running, ..LiveUsage::default() };
        let report =
            collector.history.usage.report_at(query, present, instant("2025-03-31T10:00Z"));
        collector.runtime.block_on(report).unwrap()
    };
    let hours = |UsageReport { rows, .. }| -> Vec<_> {
        let row = |row: anthill_protocol::api::usage::UsageRow| {
            let [held, used] = [row.cpu_seconds_allocated, row.cpu_seconds.unwrap()]
                .map(|seconds| seconds / 3600.0);
            (row.period.unwrap_or(row.key), row.jobs, row.jobs_started, held, used)
        };
        rows.into_iter().map(row).collect()
    };
    let days = report(UsageQuery { every: Some(UsagePeriod::Day), ..UsageQuery::default() });
    assert_eq!(days.rows[1].utilization, Some(0.2));
    let utilization_with_late_nodes = |joined_at| {
        let nodes = [node(), "late".parse().unwrap()];
        let live = LiveUsage {
            nodes: nodes.clone().map(|name| (name, 10)).into(),
            joined_at: nodes.map(|name| (name, instant(joined_at))).into(),
            ..LiveUsage::default()
        };
        let [from, to] = ["2025-03-30T00:00Z", "2025-03-30T10:00Z"].map(|at| Some(instant(at)));
        let query = UsageQuery { from, to, ..UsageQuery::default() };
        let report = collector.history.usage.report_at(query, live, instant("2025-03-31T10:00Z"));
        collector.runtime.block_on(report).unwrap().totals[0].utilization
    };
    // The first node ran jobs before it joined again, so it counts throughout.
    assert_eq!(
        ["2025-03-31T00:00Z", "2025-03-30T04:00Z", "2025-03-01T00:00Z"]
            .map(utilization_with_late_nodes),
        [Some(0.2), Some(0.125), Some(0.1)]
    );
    assert_eq!(
        hours(days),
        [
            ("2025-03-29".into(), 2, 2, 11.0, 2.0),
            ("2025-03-30".into(), 1, 0, 46.0, 23.0),
            ("2025-03-31".into(), 2, 1, 4.0, 1.5)
        ]
    );
    assert_eq!(hours(report(UsageQuery::default())), [("u1".into(), 3, 3, 61.0, 26.5)]);
    let worst = report(UsageQuery {
        by: Grouping::Job,
        sort: UsageOrder::Wasted,
        top: Some(2),
        ..UsageQuery::default()
    });
    assert_eq!(worst.totals[0].max_wait_seconds, Some(180.0));
    assert_eq!(hours(worst), [("1".into(), 1, 1, 50.0, 25.0), ("2".into(), 1, 1, 9.0, 1.0)]);
}

#[test]
fn a_job_without_a_uid_belongs_to_the_first_uid_seen_under_its_name() {
    use anthill_protocol::User;
    use anthill_protocol::api::search::JobFilter;

    let collector = LoneCollector::new();
    let of = |id, uid| JobRecord {
        id: JobId::new(id),
        user: User { name: "no-such-user".into(), uid },
        ..job(id, JobState::Completed)
    };
    let found = |uid| {
        let filter = JobFilter { all: true, uid: Some(uid), ..JobFilter::default() };
        let jobs =
            collector.runtime.block_on(collector.history.records.jobs(filter, Default::default()));
        Vec::from_iter(jobs.unwrap().iter().map(|job| (job.id.number(), job.user.uid)))
    };
    let imported =
        || collector.runtime.block_on(collector.history.records.uid_for_import("no-such-user"));
    collector.record(vec![of(1, User::UNKNOWN_UID), of(2, User::NO_ACCOUNT_UID)]);
    assert_eq!(found(2000), [(1, User::UNKNOWN_UID)]);
    assert_eq!(imported(), Ok(User::NO_ACCOUNT_UID));

    collector.record(vec![of(4, 2000), of(3, 1000)]);
    assert_eq!(found(1000), [(3, 1000), (1, 1000)]);
    assert_eq!(found(2000), [(4, 2000)]);
    assert_eq!(found(User::UNKNOWN_UID), [(2, User::NO_ACCOUNT_UID)]);
    assert_eq!(imported(), Ok(1000));
}
