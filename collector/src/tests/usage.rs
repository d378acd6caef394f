//! Tests of usage that no supervisor measured, and of jobs that cross the edge of a period.

use std::collections::BTreeSet;

use anthill_protocol::api::import::{ImportedMetric, ImportedMetrics, ImportedSeries};
use anthill_protocol::api::profile::Statistics;
use anthill_protocol::api::usage::{
    Grouping, UsageOrder, UsagePeriod, UsageQuery, UsageReport, UsageRow,
};
use anthill_protocol::job::attempt_profile::{TimelineEvent, TimelineEventKind};
use anthill_protocol::job::record::Origin;
use anthill_protocol::job::resources::MailEvent;
use anthill_protocol::job::{ArrayCounts, Outcome, PastAttempt, RESUMED, SUSPENDED};
use anthill_protocol::rpc::request::ApiError;

use super::*;

/// The values of a job that starts at second `start`, keeps two cores busy for 100 s and then
/// idles.
fn busy_then_idle(id: JobId, start: i64, n: i64) -> Vec<(SeriesKey, i64)> {
    let values = [
        (metric::ELAPSED, 1000 * (n - start)),
        (metric::CPU_USED, 2_000_000 * (n - start).min(100)),
        (metric::MEMORY_USED, if n - start == 50 { 9000 } else { 100 }),
    ];
    values.map(|(metric, value)| (metric.of_job(id), value)).into()
}

/// A job that ran from second 20 to second 420.
pub(super) fn ended(id: JobId, state: JobState, cpu_seconds: Option<f64>) -> JobRecord {
    let usage = Usage { cpu_seconds, ..Usage::default() };
    let outcome = Outcome { usage, ..Outcome::unmeasured(state, "", at(420.0).unwrap()) };
    let mut job =
        JobRecord { id, usage, started_at: at(20.0), ended_at: at(420.0), ..job(9, state) };
    job.shares[0].cpus = 2;
    job.shares[0].outcome = Some(outcome.into());
    job
}

impl LoneCollector {
    fn usage(&self, seconds: Range<i64>, live: LiveUsage) -> UsageRow {
        let query = UsageQuery {
            from: at(seconds.start as f64),
            to: at(seconds.end as f64),
            ..UsageQuery::default()
        };
        self.runtime.block_on(self.history.usage.fill_in_unmeasured()).unwrap();
        let report = self.history.usage.report_at(query, live, at(420.0).unwrap());
        self.runtime.block_on(report).unwrap().rows.remove(0)
    }

    /// The whole CPU seconds that were used before and after `edge`.
    fn cpu_around(&self, edge: i64, live: impl Fn() -> LiveUsage) -> [f64; 2] {
        [0..edge, edge..1000].map(|period| self.usage(period, live()).cpu_seconds.unwrap().round())
    }

    pub(super) fn store_summaries(&self) {
        let digest = Digest { safe_before: i64::MAX, ..Digest::default() };
        self.history.mesh.live().record(&node(), digest, &node(), Duration::ZERO);
        self.runtime.block_on(self.history.profiles.summarise_finished()).unwrap();
    }
}

#[test]
fn a_lost_jobs_usage_comes_from_its_samples_and_grows_with_those_that_come_late() {
    let collector = LoneCollector::new();
    let task = JobId::new(1).task(7);
    let frames = frames(20..420, |n| busy_then_idle(task, 20, n));
    collector.store(&frames[..61]);
    let counts = ArrayCounts { tasks: 1, failed: 1, ..ArrayCounts::default() };
    let array = JobRecord {
        array: Some(counts),
        shares: Vec::new(),
        ..ended(JobId::new(1), JobState::Failed, None)
    };
    let lost = ended(task, JobState::NodeFail, None);
    collector.record(vec![lost.clone(), array]);

    // A collector that starts with such a record finds it too.
    for collector in [&collector.copy(&["journal", "log"]), &collector] {
        let row = collector.usage(0..1000, LiveUsage::default());
        assert_eq!((row.cpu_seconds, row.memory_peak_bytes), (Some(120.0), Some(9000)));
    }
    collector.store(&frames[61..]);
    collector.store_summaries();
    collector.record(vec![lost]);
    assert_eq!(collector.usage(0..1000, LiveUsage::default()).cpu_seconds, Some(200.0));
    let without_samples = collector.copy(&["journal"]);
    for id in [task, JobId::new(1)] {
        let usage = without_samples.history.store.job(id).unwrap().unwrap().usage;
        assert_eq!((usage.cpu_seconds, usage.memory_peak_bytes), (Some(200.0), Some(9000)), "{id}");
    }
}

/// A job that started at second 20, and whose node was marked down at second 10,000.
fn lost_job() -> JobRecord {
    let state = JobState::NodeFail;
    let mut job = JobRecord { ended_at: at(10_000.0), ..ended(JobId::new(1), state, None) };
    job.shares[0].outcome = Some(Outcome::unmeasured(state, "", at(10_000.0).unwrap()).into());
    job
}

impl LoneCollector {
    fn examined(&self, id: JobId) -> JobRecord {
        self.runtime.block_on(self.history.usage.fill_in_unmeasured()).unwrap();
        self.history.store.job(id).unwrap().unwrap()
    }
}

#[test]
fn a_lost_nodes_samples_are_read_with_its_last_known_skew() {
    for skew in [-3600, 3600] {
        let collector = LoneCollector::new();
        let id = JobId::new(1);
        collector.store(&frames(20 + skew..334 + skew, |n| busy_then_idle(id, 20 + skew, n)));
        super::profiles::hear_from(&collector, &node(), 1000 * skew);
        collector.record(vec![lost_job()]);
        collector.store_summaries();
        let job = collector.examined(id);
        assert_eq!((job.ended_at, job.usage.cpu_seconds), (at(333.0), Some(200.0)), "{skew}");
    }
}

#[test]
fn a_job_that_lost_its_first_node_ends_at_its_last_sample_or_its_last_reported_end() {
    for (reported, expected) in [(100.0, 333.0), (500.0, 500.0), (10_005.0, 10_000.0)] {
        let collector = LoneCollector::new();
        let mut job = lost_job();
        let id = job.id;
        let end = Outcome::unmeasured(JobState::Failed, "", at(reported).unwrap());
        let survivor: Name = "survivor".parse().unwrap();
        super::profiles::hear_from(&collector, &survivor, 0);
        let share =
            NodeShare { node: survivor, outcome: Some(end.into()), ..job.shares[0].clone() };
        job.shares.push(share);
        collector.store(&frames(20..334, |n| busy_then_idle(id, 20, n)));
        collector.record(vec![job]);
        collector.store_summaries();
        assert_eq!(collector.examined(id).ended_at, at(expected));
    }
}

impl LoneCollector {
    fn length_of_first_attempt(&self) -> Option<(i64, bool)> {
        self.runtime.block_on(self.history.usage.lost_attempt_length(JobId::new(1), 0)).unwrap()
    }
}

#[test]
fn a_requeued_attempt_is_charged_until_its_last_sample_while_the_job_still_runs() {
    let collector = LoneCollector::new();
    let id = JobId::new(1);
    let next_attempt = frames(10_001..10_005, |n| busy_then_idle(id, 10_000, n));
    let frames = frames(20..334, |n| busy_then_idle(id, 20, n));
    collector.store(&frames[..100]);
    collector.store(&next_attempt);
    let job = JobRecord {
        past_attempts: lost_job().all_attempts(),
        started_at: at(10_000.5),
        ended_at: None,
        ..job(9, JobState::Running)
    };
    collector.record(vec![job.clone()]);
    assert_eq!(collector.length_of_first_attempt(), None);
    let early = collector.examined(id);
    assert_eq!(collector.length_of_first_attempt(), Some((99_000, false)));

    // The node was only cut off. Peers' copies from before its return change nothing.
    collector.store(&frames[100..]);
    super::profiles::hear_from(&collector, &node(), 0);
    assert_eq!(collector.length_of_first_attempt(), Some((313_000, true)));
    collector.record(vec![job, early]);
    assert_eq!(Some(collector.examined(id).past_attempts[0].ended_at), at(333.0));
}

#[test]
fn a_lost_job_without_samples_ends_at_its_nodes_last_heartbeat_or_else_at_its_start() {
    for (heard_at, expected) in
        [(None, 20), (Some(10.0), 20), (Some(500.0), 500), (Some(10_500.0), 20)]
    {
        let collector = LoneCollector::new();
        if let Some(heard_at) = heard_at.and_then(at) {
            let age = Timestamp::now().duration_since(heard_at).unsigned_abs();
            collector.history.mesh.live().record(&node(), Digest::default(), &node(), age);
        }
        let heartbeat = collector.history.mesh.live().heartbeat(&node());
        // The heartbeat's time is later by however long it took to record.
        let recorded = heartbeat.filter(|_| expected > 20).map(|it| it.at.as_second());
        collector.record(vec![lost_job()]);
        let end = collector.examined(JobId::new(1)).ended_at.unwrap().as_second();
        assert_eq!(end, recorded.unwrap_or(*T0 + expected), "{heard_at:?}");
    }
}

#[test]
fn a_job_that_ran_on_while_its_node_was_cut_off_gets_its_whole_length_back() {
    let collector = LoneCollector::new();
    let id = JobId::new(1);
    let frames = frames(20..500, |n| busy_then_idle(id, 20, n));
    collector.store(&frames[..200]);
    collector.record(vec![ended(id, JobState::NodeFail, None)]);
    let early = collector.examined(id);
    assert_eq!(early.ended_at, at(219.0));
    collector.store(&frames[200..]);
    collector.store_summaries();
    collector.examined(id);
    collector.record(vec![early]);
    let end = collector.examined(id).ended_at.unwrap();
    assert_eq!(at(420.0).unwrap().duration_since(end).as_millis(), 1);
}

#[test]
fn a_lost_job_is_charged_until_its_last_sample_and_gets_one_email() {
    // Each job holds two CPUs from second 20, and is found to be lost at second 10,000.
    for (state, sampled_until, suspended_from, charged_seconds) in [
        (JobState::NodeFail, 333, None, 313.0),
        (JobState::NodeFail, 333, Some(300.0), 280.0),
        (JobState::NodeFail, 0, None, 0.0),
        (JobState::Cancelled, 333, None, 9980.0),
    ] {
        let collector = LoneCollector::new();
        let id = JobId::new(1);
        let mut job = JobRecord { ended_at: at(10_000.0), ..ended(id, state, None) };
        job.shares[0].outcome = Some(Outcome::unmeasured(state, "", job.ended_at.unwrap()).into());
        if let Some(from) = suspended_from {
            let kind = TimelineEventKind::Event;
            let label = SUSPENDED.into();
            job.events.push(TimelineEvent { kind, label, at: at(from).unwrap(), until: None });
            job.suspended_ms = (1000.0 * (10_000.0 - from)) as i64;
        }
        let frames = frames(20..sampled_until + 1, |n| busy_then_idle(id, 20, n));
        let (early, late) = frames.split_at(frames.len() / 2);
        collector.store(early);
        collector.record(vec![job.clone()]);
        let email_key = |job: &JobRecord| job.email_alert_key((MailEvent::End, 0));
        let first_key = email_key(&job);
        let charged = || {
            collector.runtime.block_on(collector.history.usage.fill_in_unmeasured()).unwrap();
            let stored = collector.history.store.job(id).unwrap().unwrap();
            assert_eq!(email_key(&stored), first_key);
            stored.elapsed_seconds(Timestamp::now()).unwrap()
        };
        assert!(charged() <= charged_seconds, "{state}");

        collector.store(late);
        collector.store_summaries();
        assert_eq!(charged(), charged_seconds, "{state}");
        // A peer's uncorrected copy does not undo the correction.
        collector.record(vec![job]);
        assert_eq!(charged(), charged_seconds, "{state}");
        let query = UsageQuery { from: at(0.0), to: at(20_000.0), ..UsageQuery::default() };
        let report =
            collector.history.usage.report_at(query, LiveUsage::default(), Timestamp::now());
        let rows = collector.runtime.block_on(report).unwrap().rows;
        let allocated: f64 = rows.iter().map(|row| row.cpu_seconds_allocated).sum();
        assert_eq!(allocated, 2.0 * charged_seconds, "{state}");
    }
}

#[test]
fn an_attempt_that_was_lost_and_requeued_counts_on_the_side_where_it_was_busy() {
    let collector = LoneCollector::new();
    let id = JobId::new(1);
    collector.store(&frames(20..420, |n| busy_then_idle(id, 20, n)));
    let earlier: Vec<PastAttempt> = ended(id, JobState::NodeFail, None).all_attempts();
    let waiting = JobRecord {
        past_attempts: earlier,
        shares: Vec::new(),
        started_at: None,
        ended_at: None,
        ..job(9, JobState::Pending)
    };
    collector.record(vec![waiting]);
    assert_eq!(collector.cpu_around(95, LiveUsage::default), [150.0, 50.0]);
}

#[test]
fn a_job_is_split_by_its_samples_while_it_runs_and_by_its_summary_afterwards() {
    let collector = LoneCollector::new();
    let finished = ended(JobId::new(1), JobState::Completed, Some(200.0));
    collector.store(&frames(20..420, |n| busy_then_idle(finished.id, 20, n)));
    collector.record(vec![JobRecord {
        started_at: at(20.0),
        ended_at: None,
        ..job(5, JobState::Running)
    }]);
    let running = || LiveUsage {
        running: [(finished.id, vec![(node(), finished.usage)])].into(),
        ..LiveUsage::default()
    };
    assert_eq!(
        [95, 220].map(|edge| collector.cpu_around(edge, running)),
        [[150.0, 50.0], [200.0, 0.0]]
    );

    collector.record(vec![finished]);
    let without_summary = collector.copy(&["journal"]);
    assert_eq!(without_summary.cpu_around(220, LiveUsage::default), [100.0, 100.0]);
    collector.store_summaries();
    for collector in [&collector, &collector.copy(&["journal"])] {
        let split = [95, 220].map(|edge| collector.cpu_around(edge, LiveUsage::default));
        assert_eq!(split, [[150.0, 50.0], [200.0, 0.0]]);
    }
}

#[test]
fn only_jobs_that_could_cross_a_midnight_get_usage_curves_in_advance() {
    let collector = LoneCollector::new();
    // An hour ends at second 10.
    let within = ended(JobId::new(1), JobState::Completed, Some(1.0));
    let across = JobRecord { id: JobId::new(2), started_at: at(5.0), ..within.clone() };
    collector.record(vec![within, across]);
    collector.store_summaries();
    collector.runtime.block_on(collector.history.usage.precompute_curves()).unwrap();
    let has_curves =
        |id| collector.history.store.catalog.usage_curves(JobId::new(id)).unwrap().is_some();
    assert_eq!([1, 2].map(has_curves), [false, true]);
}

#[test]
fn a_suspended_job_holds_nothing_in_the_period_of_its_suspension() {
    let collector = LoneCollector::new();
    let event = |label: &str, second| TimelineEvent {
        kind: TimelineEventKind::Event,
        label: label.into(),
        at: at(second).unwrap(),
        until: None,
    };
    collector.record(vec![JobRecord {
        events: vec![event(SUSPENDED, 220.0), event(RESUMED, 410.0)],
        suspended_ms: 190_000,
        ..ended(JobId::new(1), JobState::Completed, Some(1.0))
    }]);
    let held = || {
        [0..220, 220..1000].map(|period| {
            collector.usage(period, LiveUsage::default()).cpu_seconds_allocated.round()
        })
    };
    assert_eq!(held(), [400.0, 20.0]);
    collector.store_summaries();
    assert_eq!(held(), [400.0, 20.0]);
}

#[test]
fn an_imported_job_is_split_by_its_recording() {
    let collector = LoneCollector::new();
    let origin = Origin { cluster: "old".into(), sub_cluster: None, job: 1 };
    let job = JobRecord {
        origin: Some(origin.into()),
        ..ended(JobId::new(1), JobState::Completed, Some(200.0))
    };
    let values = [75.0, 25.0, 0.0, 0.0].map(Some).into();
    let cpu_user = ImportedMetric {
        unit: "%".into(),
        interval_seconds: 100,
        statistics: Statistics { min: 0.0, avg: 25.0, max: 75.0 },
        series: vec![ImportedSeries { node: node(), gpu: None, values }],
    };
    let recording = ImportedMetrics([("cpu_user".into(), cpu_user)].into());
    assert!(
        collector
            .runtime
            .block_on(collector.history.records.store_imports(vec![(job, None, recording)]))
    );
    assert_eq!(collector.cpu_around(120, LiveUsage::default), [150.0, 50.0]);
}

/// Records imported jobs that each begin in 1970 and last for the given number of days. Job N has N
/// CPUs.
fn history_of_long_jobs(days: &[i64]) -> LoneCollector {
    let jobs = (1..).zip(days).map(|(number, days)| {
        let origin = Origin { cluster: "old".into(), sub_cluster: None, job: number };
        let mut job = JobRecord {
            origin: Some(origin.into()),
            started_at: Some(Timestamp::UNIX_EPOCH),
            ended_at: Timestamp::from_second(days * 86_400).ok(),
            ..ended(JobId::new(number), JobState::Completed, Some(1.0))
        };
        job.shares[0].cpus = number as u32;
        job
    });
    let collector = LoneCollector::new();
    collector.record(jobs.collect());
    collector
}

fn by_job_and_day(
    collector: &LoneCollector,
    days: i64,
    query: UsageQuery,
) -> Result<UsageReport, ApiError> {
    let query = UsageQuery {
        by: Grouping::Job,
        every: Some(UsagePeriod::Day),
        zone: Some("UTC".into()),
        from: Some(Timestamp::UNIX_EPOCH),
        to: Timestamp::from_second(days * 86_400).ok(),
        ..query
    };
    collector.runtime.block_on(collector.history.usage.report(query, LiveUsage::default()))
}

#[test]
fn past_50_000_rows_a_report_by_job_resumes_where_it_stopped() {
    let collector = history_of_long_jobs(&[[1000; 49].as_slice(), &[999, 1, 2]].concat());
    let first = by_job_and_day(&collector, 1000, UsageQuery::default()).unwrap();
    assert_eq!((first.rows.len(), first.next), (50_000, Some(JobId::new(52))));
    let query = UsageQuery { resume_at: first.next, ..UsageQuery::default() };
    let rest = by_job_and_day(&collector, 1000, query).unwrap();
    let keys = Vec::from_iter(rest.rows.iter().map(|row| &*row.key));
    assert_eq!((keys, rest.next), (vec!["52", "52"], None));
}

#[test]
fn a_ranking_is_unchanged_by_early_pruning() {
    for days in [2, 1100] {
        let collector = history_of_long_jobs(&[days, days, 1]);
        let query =
            UsageQuery { sort: UsageOrder::Allocated, top: Some(2), ..UsageQuery::default() };
        let report = by_job_and_day(&collector, days, query).unwrap();
        let keys = BTreeSet::from_iter(report.rows.iter().map(|row| &*row.key));
        assert_eq!(keys, ["2", "3"].into());
        let allocated: f64 = report.totals.iter().map(|row| row.cpu_seconds_allocated).sum();
        assert_eq!((allocated / 86_400.0).round() as i64, 3 * days + 3);
    }
}

#[test]
fn the_most_wasteful_rows_are_those_of_a_report_that_is_sorted_by_waste() {
    for days in [2, 1100] {
        let collector = history_of_long_jobs(&[days, days, 1]);
        let report = |query| by_job_and_day(&collector, days, query).unwrap();
        let beside =
            UsageQuery { top: Some(1), lists_most_wasteful: true, ..UsageQuery::default() };
        let sorted = UsageQuery { sort: UsageOrder::Wasted, top: Some(5), ..UsageQuery::default() };
        let (found, sorted) = (report(beside).most_wasteful, report(sorted));
        assert_eq!((found.len(), sorted.most_wasteful.len()), (5, 0));
        assert!(sorted.rows.iter().all(|row| found.contains(row)), "{found:?}");
    }
}

#[test]
fn pages_follow_each_other_through_a_whole_report() {
    let collector = history_of_long_jobs(&[3, 5, 2, 4]);
    let report = |query| by_job_and_day(&collector, 5, query).unwrap();
    let sort = UsageOrder::Allocated;
    let mut rows = Vec::new();
    for (page, omitted) in [(0..5, 9), (5..10, 9), (10..15, 10), (15..20, 14)] {
        let part = report(UsageQuery { sort, page: Some(page), ..UsageQuery::default() });
        assert_eq!(part.omitted_rows, omitted);
        rows.extend(part.rows);
    }
    assert_eq!(rows, report(UsageQuery { sort, top: Some(20), ..UsageQuery::default() }).rows);
}

#[test]
fn a_period_has_its_jobs_whatever_their_ids_and_however_their_records_change() {
    let collector = LoneCollector::new();
    let record = |id: JobId, revision, seconds: Range<i64>| {
        let origin = Origin { cluster: "old".into(), sub_cluster: None, job: id.key() };
        let mut job = JobRecord {
            origin: Some(origin.into()),
            started_at: Timestamp::from_second(seconds.start).ok(),
            ended_at: Timestamp::from_second(seconds.end).ok(),
            ..ended(id, JobState::Completed, Some(1.0))
        };
        job.revision.index += revision;
        collector.record(vec![job]);
    };
    let jobs_in = |seconds: Range<i64>| {
        let [from, to] = [seconds.start, seconds.end].map(|at| Timestamp::from_second(at).ok());
        let query = UsageQuery { by: Grouping::Job, from, to, ..UsageQuery::default() };
        let report = collector.history.usage.report(query, LiveUsage::default());
        let rows = collector.runtime.block_on(report).unwrap().rows;
        Vec::from_iter(rows.into_iter().map(|row| row.key)).join(" ")
    };
    record(JobId::new(1023).task(JobId::MAX_INDEX), 0, 300..400);
    record(JobId::new(1024), 0, 100..200);
    record(JobId::new(5000), 0, 200..200);
    assert_eq!(jobs_in(0..1000), "1023_999999 1024 5000");
    assert_eq!([0..100, 100..200, 200..300].map(jobs_in), ["", "1024", "5000"]);

    record(JobId::new(1024), 1, 100..500);
    assert_eq!(jobs_in(400..1000), "1024");
}

#[test]
fn a_report_may_have_40_000_periods() {
    let collector = LoneCollector::new();
    let periods = |days| by_job_and_day(&collector, days, UsageQuery::default());
    assert_eq!(periods(40_000).unwrap().totals.len(), 40_000);
    assert!(periods(40_001).unwrap_err().to_string().contains("over 40000 periods"));
}

#[test]
fn a_report_by_node_may_have_400_000_rows() {
    let collector = LoneCollector::new();
    let record = |number, nodes: Range<u32>, days: i64| {
        let origin = Origin { cluster: "old".into(), sub_cluster: None, job: number };
        let mut job = JobRecord {
            origin: Some(origin.into()),
            started_at: Some(Timestamp::UNIX_EPOCH),
            ended_at: Timestamp::from_second(days * 86_400).ok(),
            ..ended(JobId::new(number), JobState::Completed, Some(1.0))
        };
        let share = job.shares.remove(0);
        job.shares.extend(
            nodes.map(|n| NodeShare { node: format!("n{n}").parse().unwrap(), ..share.clone() }),
        );
        collector.record(vec![job]);
    };
    let rows = || {
        let query = UsageQuery {
            by: Grouping::Node,
            every: Some(UsagePeriod::Day),
            zone: Some("UTC".into()),
            from: Some(Timestamp::UNIX_EPOCH),
            to: Timestamp::from_second(1000 * 86_400).ok(),
            ..UsageQuery::default()
        };
        let report =
            collector.runtime.block_on(collector.history.usage.report(query, LiveUsage::default()));
        report.map(|report| report.rows.len())
    };
    record(1, 0..400, 1000);
    assert_eq!(rows(), Ok(400_000));
    record(2, 400..401, 1);
    assert!(rows().unwrap_err().to_string().contains("over 400000 rows"));
}

#[test]
fn a_lost_job_in_the_queue_gets_its_usage_from_samples_for_30_s() {
    let is_filled_in = |age: i64| {
        let collector = LoneCollector::new();
        let id = JobId::new(1);
        let end = Timestamp::now().as_second() - *T0 - age;
        collector.store(&frames(end - 10..end, |n| busy_then_idle(id, end - 10, n)));
        let mut job = ended(id, JobState::NodeFail, None);
        job.started_at = at((end - 10) as f64);
        job.ended_at = at(end as f64);
        job.shares[0].outcome =
            Some(Outcome::unmeasured(job.state, "", job.ended_at.unwrap()).into());
        let mut jobs = [job];
        collector.runtime.block_on(collector.history.usage.fill_in_just_ended(&mut jobs)).unwrap();
        jobs[0].usage.cpu_seconds.is_some()
    };
    assert_eq!([22, 30].map(is_filled_in), [true, false]);
}

#[test]
fn a_pass_examines_lost_jobs_200_times_and_leaves_the_rest_for_the_next() {
    let collector = LoneCollector::new();
    let ids = Vec::from_iter((1..=101).map(JobId::new));
    collector
        .store(&frames(20..23, |n| ids.iter().flat_map(|&id| busy_then_idle(id, 20, n)).collect()));
    collector.record(ids.iter().map(|&id| ended(id, JobState::NodeFail, None)).collect());
    let filled_in_after_a_pass = || {
        collector.runtime.block_on(collector.history.usage.fill_in_unmeasured()).unwrap();
        let jobs = ids.iter().map(|&id| collector.history.store.job(id).unwrap().unwrap());
        jobs.filter(|job| job.usage.cpu_seconds.is_some()).count()
    };
    // Storing a filled-in record queues its job again, so each job is examined twice.
    assert_eq!([filled_in_after_a_pass(), filled_in_after_a_pass()], [100, 101]);
}
