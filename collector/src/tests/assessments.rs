//! Tests of storing jobs' assessments, and of the reports that read them.

use anthill_protocol::api::profile::Severity;
use anthill_protocol::api::usage::{
    Grouping, Groupings, PackageAccess, TableQuery, UsageOrder, UsageQuery, UsageRow,
};
use jiff::SignedDuration;

use super::profiles::input;
use super::usage::ended;
use super::*;
use crate::records::assessments::share_of;

/// A job that held two CPUs from second 20 to second 420, and kept both busy.
fn busy(number: u64) -> JobRecord {
    ended(JobId::new(number), JobState::Timeout, Some(800.0))
}

fn assessment(job: &JobRecord, kinds: &[&str], deadlocked_fraction: f32) -> Assessment {
    let finding = |kind: &&str| AssessedFinding {
        kind: kind.to_string(),
        severity: Severity::Warning,
        message: String::new(),
        advice: String::new(),
    };
    Assessment {
        job: job.id,
        started_at: job.started_at.unwrap(),
        announced_at: None,
        command: Some("python3".into()),
        findings: kinds.iter().map(finding).collect(),
        code: Some(CodeUse {
            deadlocked_fraction,
            python_package: Some("torch".into()),
            functions: vec![(("forward".into(), Some("torch".into())), 0.5)],
            libraries: vec![("libtorch.so".into(), 0.25)],
        }),
    }
}

impl LoneCollector {
    fn store_assessments(&self, assessments: Vec<Assessment>) {
        self.runtime.block_on(self.history.records.store_assessments(assessments)).unwrap();
    }

    fn rows(&self, query: UsageQuery) -> Vec<UsageRow> {
        self.runtime.block_on(self.history.usage.report(query, LiveUsage::default())).unwrap().rows
    }

    fn keys(&self, query: UsageQuery) -> Vec<String> {
        self.rows(query).into_iter().map(|row| format!("{} {}", row.key, row.jobs)).collect()
    }

    fn with_finding(&self, kind: &str) -> Vec<u64> {
        let filter = JobFilter { finding: Some(kind.into()), ..JobFilter::default() };
        let jobs = self.runtime.block_on(self.history.records.jobs(filter, Default::default()));
        jobs.unwrap().iter().map(|job| job.id.number()).collect()
    }
}

fn by(by: Grouping) -> UsageQuery {
    UsageQuery { by, ..UsageQuery::default() }
}

#[test]
fn assessments_count_whichever_arrives_first_and_after_the_catalog_is_rebuilt() {
    let collector = LoneCollector::new();
    let jobs = [1, 2, 3, 4].map(busy);
    collector.store_assessments(vec![assessment(&jobs[0], &["stalled", "idle_cpus"], 0.0)]);
    collector.record(jobs.to_vec());
    collector.store_assessments(vec![
        assessment(&jobs[1], &["idle_cpus"], 0.0),
        assessment(&jobs[2], &[], 0.0),
    ]);
    collector.record(vec![JobRecord { revision: Revision { epoch: 0, index: 10 }, ..busy(2) }]);
    for collector in [&collector, &collector.copy(&["journal"])] {
        let keys = ["(none) 1", "(unknown) 1", "idle_cpus 1", "stalled 1"];
        assert_eq!(collector.keys(by(Grouping::Finding)), keys);
        assert_eq!(collector.with_finding("idle_cpus"), [2, 1]);
        assert_eq!(collector.with_finding("any"), [2, 1]);
        assert_eq!(collector.with_finding("deadlock"), [0; 0]);
        let stalled = UsageQuery { finding: Some("stalled".into()), ..by(Grouping::Job) };
        assert_eq!(collector.keys(stalled), ["1 1"]);
    }

    // Slurm runs job 1 again, so its assessment no longer describes it.
    let revision = Revision { epoch: 0, index: 11 };
    let again = JobRecord { revision, started_at: at(30.0), ..busy(1) };
    collector.record(vec![again.clone()]);
    assert_eq!(collector.with_finding("stalled"), [0; 0]);
    collector.store_assessments(vec![assessment(&again, &["io_bound"], 0.0)]);
    assert_eq!(collector.with_finding("io_bound"), [1]);
}

#[test]
fn spinning_in_a_deadlock_is_wasted_in_the_periods_in_which_it_happened() {
    let collector = LoneCollector::new();
    collector.record(vec![busy(1)]);
    let figures = |from, to| {
        let row = collector
            .rows(UsageQuery { from: at(from), to: at(to), ..by(Grouping::User) })
            .remove(0);
        [row.cpu_seconds, row.cpu_seconds_wasted, row.cpu_seconds_deadlocked, row.efficiency]
    };
    assert_eq!(figures(0.0, 500.0), [Some(800.0), Some(0.0), None, Some(1.0)]);
    collector.store_assessments(vec![assessment(&busy(1), &["deadlock"], 0.75)]);
    assert_eq!(figures(0.0, 500.0), [200.0, 600.0, 600.0, 0.25].map(Some));
    assert_eq!(figures(0.0, 220.0), [200.0, 200.0, 200.0, 0.5].map(Some));
    assert_eq!(figures(220.0, 500.0), [0.0, 400.0, 400.0, 0.0].map(Some));
}

#[test]
fn only_a_jobs_owner_and_admins_see_its_python_package() {
    let collector = LoneCollector::new();
    collector.record(vec![busy(1)]);
    collector.store_assessments(vec![assessment(&busy(1), &[], 0.0)]);
    let own = |name: &str, uid| PackageAccess::OwnJobs(User { name: name.into(), uid });
    for (package_access, key) in [
        (PackageAccess::All, "u1/python3 (torch) 1"),
        (own("u1", 1000), "u1/python3 (torch) 1"),
        (own("u1", 1001), "u1/python3 1"),
        (own("u2", 1000), "u1/python3 1"),
        (PackageAccess::None, "u1/python3 1"),
    ] {
        let then_by = Some(Grouping::Application);
        assert_eq!(
            collector.keys(UsageQuery { then_by, package_access, ..by(Grouping::User) }),
            [key]
        );
    }
}

#[test]
fn hotspots_add_up_the_used_time_of_the_jobs_that_have_call_stacks() {
    let collector = LoneCollector::new();
    collector.record([1, 2, 3].map(busy).to_vec());
    let hotspots = |to| {
        let query = UsageQuery { to: at(to), ..UsageQuery::default() };
        collector
            .runtime
            .block_on(collector.history.usage.hotspots(query, LiveUsage::default()))
            .unwrap()
    };
    assert_eq!(hotspots(500.0).cpu_seconds_profiled, None);
    collector
        .store_assessments(vec![assessment(&busy(1), &[], 0.0), assessment(&busy(2), &[], 0.5)]);
    let whole = hotspots(500.0);
    assert_eq!([whole.cpu_seconds, whole.cpu_seconds_profiled], [2000.0, 1200.0].map(Some));
    let function = &whole.functions[0];
    assert_eq!((&*function.name, function.module.as_deref()), ("forward", Some("torch")));
    assert_eq!((function.cpu_seconds, function.fraction, function.jobs), (600.0, 0.3, 2));
    assert_eq!((&*whole.libraries[0].name, whole.libraries[0].cpu_seconds), ("libtorch.so", 300.0));
    assert_eq!(hotspots(120.0).functions[0].cpu_seconds, 200.0);
}

#[test]
fn a_job_is_assessed_once_and_only_after_its_summary() {
    let collector = LoneCollector::new();
    collector.record(vec![busy(1)]);
    let due =
        || collector.runtime.block_on(collector.history.records.jobs_to_assess()).unwrap().len();
    assert_eq!(due(), 0);
    collector.store_summaries();
    assert_eq!(due(), 1);
    let assessed =
        collector.runtime.block_on(collector.history.profiles.assess(input(&busy(1)))).unwrap();
    assert_eq!((&assessed.command, &assessed.code), (&None, &None));
    collector.store_assessments(vec![assessed]);
    assert_eq!(due(), 0);
}

#[test]
fn an_idle_collector_assesses_anothers_job_10_minutes_after_its_end() {
    let end = busy(1).ended_at.unwrap();
    let chosen = |own: u64, seconds| {
        let now = end + SignedDuration::from_secs(seconds);
        let jobs = share_of(vec![busy(1), busy(2)], |job| job.id.number() == own, now);
        let mut numbers = Vec::from_iter(jobs.iter().map(|job| job.id.number()));
        numbers.sort_unstable();
        numbers
    };
    assert_eq!([chosen(3, 599), chosen(3, 600), chosen(2, 600)], [vec![], vec![1, 2], vec![2]]);
}

#[test]
fn reactions_see_a_job_that_is_assessed_within_a_day_and_for_15_minutes() {
    let collector = LoneCollector::new();
    let now = Timestamp::now();
    let is_announced = |minutes| {
        let end = now - SignedDuration::from_mins(minutes);
        let job = JobRecord {
            started_at: Some(end - SignedDuration::from_secs(9)),
            ended_at: Some(end),
            ..busy(1)
        };
        let assessed = collector.runtime.block_on(collector.history.profiles.assess(input(&job)));
        assessed.unwrap().announced_at.is_some()
    };
    assert_eq!([23 * 60, 24 * 60 + 1].map(is_announced), [true, false]);

    let announced = Assessment { announced_at: Some(now), ..assessment(&busy(1), &[], 0.0) };
    collector.store_assessments(vec![announced.clone()]);
    let catalog = &collector.history.store.catalog;
    let waiting = |seconds| {
        catalog.awaiting_reactions(now + SignedDuration::from_secs(seconds), 9).unwrap().len()
    };
    assert_eq!([900, 901].map(waiting), [1, 0]);
    catalog.stop_awaiting_reactions(&announced).unwrap();
    assert_eq!(waiting(0), 0);
}

#[test]
fn a_backlog_past_the_limit_is_not_listed() {
    let collector = LoneCollector::new();
    for (count, listed) in [(100, Some(100)), (101, None)] {
        collector.record((1..=count).map(busy).collect());
        let jobs = collector.runtime.block_on(collector.history.records.jobs_being_assessed());
        assert_eq!(jobs.unwrap().map(|jobs| jobs.len()), listed);
    }
}

#[test]
fn each_extra_table_equals_a_report_of_its_own() {
    let collector = LoneCollector::new();
    let jobs = [1, 2, 3].map(busy);
    collector.record(jobs.to_vec());
    collector.store_assessments(vec![
        assessment(&jobs[0], &["deadlock"], 0.5),
        assessment(&jobs[1], &[], 0.0),
    ]);
    let report = |query| {
        let report = collector.history.usage.report(query, LiveUsage::default());
        collector.runtime.block_on(report).unwrap()
    };
    let tables = [
        (Groupings(Grouping::Node, Some(Grouping::Finding)), false),
        (Groupings(Grouping::User, Some(Grouping::Finding)), true),
        (Groupings(Grouping::Job, None), false),
    ];
    let sort = UsageOrder::Wasted;
    let tables =
        tables.map(|(by, requires_finding)| TableQuery { by, sort, top: 2, requires_finding });
    let whole = UsageQuery { lists_most_wasteful: true, ..by(Grouping::Account) };
    let found = report(UsageQuery { extra_tables: tables.into(), ..whole }).extra_tables;
    let sizes = Vec::from_iter(found.iter().map(|table| (table.rows.len(), table.omitted_rows)));
    assert_eq!(sizes, [(2, 1), (1, 0), (2, 1)]);
    for (found, TableQuery { by: Groupings(first, then_by), requires_finding, .. }) in
        found.iter().zip(tables)
    {
        let finding = requires_finding.then(|| "any".into());
        let own = report(UsageQuery { then_by, sort, top: Some(2), finding, ..by(first) });
        assert_eq!(found.rows, own.rows);
    }
}
