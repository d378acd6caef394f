//! Tests of a collector without peers. This file has the harness, and tests of storing samples.

mod assessments;
mod availability;
mod corruption;
mod earlier_runs;
mod jobs;
mod profiles;
mod promql;
mod stacks;
mod thresholds;
mod usage;

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anthill_protocol::api::search::JobFilter;
use anthill_protocol::config::settings::{CollectorEntry, Settings};
use anthill_protocol::job::{JobRecord, JobState, NodeShare, Usage};
use anthill_protocol::node::Digest;
use anthill_protocol::rpc::request::Query;
use anthill_protocol::telemetry::metric::{self, SeriesKey};
use anthill_protocol::telemetry::sample::{Encoder, Frame, Sample};
use anthill_protocol::{JobId, Name, RandomId, Revision, Role, User};
use anthill_transport::link::Endpoint;
use anthill_transport::mesh::Mesh;
use anthill_transport::tls::authority::Authority;
use jiff::Timestamp;
use tokio::runtime::Runtime;
use tokio::sync::watch;

use super::*;
use crate::profile::{analysis, summary};

/// The tests' start time. It is ten seconds before the end of an hour, so that chunks straddle the
/// catalog's hourly buckets.
pub(crate) static T0: LazyLock<i64> =
    LazyLock::new(|| (Timestamp::now().as_second() / 3600 - 5) * 3600 - 10);

pub(crate) fn node() -> Name {
    "node-1".parse().unwrap()
}

fn at(seconds: f64) -> Option<Timestamp> {
    Timestamp::from_millisecond(*T0 * 1000 + (seconds * 1000.0) as i64).ok()
}

/// One incarnation's frames, for the given seconds after `T0`.
pub(crate) fn frames(
    seconds: Range<i64>,
    values: impl Fn(i64) -> Vec<(SeriesKey, i64)>,
) -> Vec<Frame> {
    let mut encoder = Encoder::new(RandomId::generate());
    let sample = |n| Sample { second: *T0 + n, clock_ms: 1000 * n, values: values(n) };
    seconds.map(|n| encoder.encode(sample(n))).collect()
}

pub(crate) fn two_busy_cores(n: i64) -> Vec<(SeriesKey, i64)> {
    vec![(metric::CPU_USED.of_node(), 2_000_000 * n)]
}

fn job(revision: u64, state: JobState) -> JobRecord {
    JobRecord {
        changes: Default::default(),
        id: JobId::new(1),
        revision: Revision { epoch: 0, index: revision },
        name: "solve".into(),
        user: User { name: "u1".into(), uid: 1000 },
        resources: Arc::default(),
        command: "".into(),
        dir: "".into(),
        output: None,
        state,
        attempt: 1,
        shares: vec![NodeShare {
            node: node(),
            tasks: 1,
            cpus: 1,
            memory_bytes: None,
            outcome: None,
        }],
        cpus_per_task: 1,
        array: None,
        suspended_ms: 0,
        lent_cpu_ms: None,
        clock_steps: Default::default(),
        placement: None,
        containment: None,
        exit_code: None,
        reason: None,
        submitted_at: Timestamp::UNIX_EPOCH,
        started_at: at(1.5),
        ended_at: at(4.5),
        usage: Usage { cpu_seconds: Some(3.5), ..Usage::default() },
        events: Vec::new(),
        past_attempts: Vec::new(),
        origin: None,
        errors: None,
        slurm_id: None,
    }
}

/// A collector with no peers.
pub(crate) struct LoneCollector {
    dir: tempfile::TempDir,
    pub(crate) history: History,
    pub(crate) runtime: Runtime,
}

impl LoneCollector {
    /// Opens a copy of the given directories, as a crash might leave them. The sled catalog is not
    /// copied.
    fn copy_of(from: &Path, dirs: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        for subdir in dirs {
            fs::create_dir(dir.path().join(subdir)).unwrap();
            for file in fs::read_dir(from.join(subdir)).unwrap().flatten() {
                fs::copy(file.path(), dir.path().join(subdir).join(file.file_name())).unwrap();
            }
        }
        Self::open(dir)
    }

    fn open(dir: tempfile::TempDir) -> Self {
        let runtime = Runtime::new().unwrap();
        let name: Name = "c".parse().unwrap();
        let enrolment = Revision::default();
        let address = "127.0.0.1:1".parse().unwrap();
        let credentials = Authority::generate(name.clone())
            .unwrap()
            .enrol((Role::Collector, &name, enrolment), 60);
        let endpoint = runtime
            .block_on(async { Endpoint::bind(credentials?, "127.0.0.1:0".parse().unwrap()) });
        let collectors =
            [(name, CollectorEntry { enrolment, address, url: String::new(), leaving: None })]
                .into();
        let settings =
            Settings { collectors, former_nodes: [node()].into(), ..Settings::default() };
        let (_, settings) = watch::channel(settings.into());
        let mesh = Mesh::new(endpoint.unwrap().into(), settings);
        let history = History::new(Store::open(dir.path()).unwrap(), mesh, Config::default());
        Self { dir, history, runtime }
    }

    pub(crate) fn new() -> Self {
        Self::copy_of(Path::new("/"), &[])
    }

    pub(crate) fn copy(&self, dirs: &[&str]) -> Self {
        Self::copy_of(self.dir.path(), dirs)
    }

    fn files(&self, subdir: &str) -> usize {
        fs::read_dir(self.dir.path().join(subdir)).unwrap().count()
    }

    pub(crate) fn store(&self, frames: &[Frame]) -> Vec<u32> {
        let node = node();
        let frames: Vec<_> = frames.iter().map(|frame| (&node, frame)).collect();
        self.history.store.samples.append(&frames).unwrap()
    }

    fn seal(&self, idle: Duration) {
        self.history.store.samples.seal(idle).unwrap();
    }

    fn record(&self, jobs: Vec<JobRecord>) {
        self.runtime.block_on(self.history.records.record(jobs, Vec::new())).unwrap();
    }

    fn summary(&self, job: &JobRecord) -> Option<summary::Summary> {
        self.runtime.block_on(self.history.profiles.stored_summary(job)).unwrap()
    }

    fn jobs_of(&self, user: &str) -> Vec<JobRecord> {
        let filter = JobFilter { all: true, user: Some(user.into()), ..JobFilter::default() };
        self.runtime.block_on(self.history.records.jobs(filter, Default::default())).unwrap()
    }

    fn values(
        &self,
        metric: &str,
        seconds: Range<i64>,
        job: Option<&JobRecord>,
    ) -> Vec<Option<f64>> {
        let from = at(seconds.start as f64);
        let to = at(seconds.end as f64);
        let query = Query { metrics: vec![metric.into()], from, to, ..Query::default() };
        let series = self
            .runtime
            .block_on(self.history.queries.query(&query, &[node()], job))
            .unwrap()
            .remove(0);
        series.points.values().collect()
    }

    fn flip_a_byte(&self, file: &str, offset: usize) {
        let path = self.dir.path().join(file);
        let mut bytes = fs::read(&path).unwrap();
        bytes[offset] ^= 1;
        fs::write(path, bytes).unwrap();
    }
}

#[test]
fn a_sample_counts_once_however_often_it_is_sent_and_sealed() {
    let collector = LoneCollector::new();
    let frames = frames(0..700, two_busy_cores);
    collector.store(&frames[..400]);
    collector.seal(Duration::ZERO);
    assert_eq!(collector.store(&frames[400..401]), [0], "the start of its chunk is sealed");
    collector.store(&frames[..650]);
    collector.store(&frames[600..]);

    let reopened = collector.copy(&["log", "segments"]);
    collector.history.store.close().unwrap();
    assert_eq!(collector.files("log"), 0);
    for collector in [collector, reopened] {
        assert_eq!(collector.values("samples", 1..700, None), [Some(1.0); 699]);
        assert_eq!(collector.values("cpu_used_cores", 300..700, None), [Some(2.0); 400]);
    }
}

#[test]
fn the_log_keeps_what_a_growing_chunk_needs() {
    let collector = LoneCollector::new();
    let frames = frames(0..20, two_busy_cores);
    collector.store(&frames[..10]);
    collector.seal(Duration::MAX);
    collector.store(&frames[10..]);
    collector.seal(Duration::MAX);
    let reopened = collector.copy(&["log", "segments"]);
    assert_eq!(reopened.values("samples", 1..20, None), [Some(1.0); 19]);
}

#[test]
fn a_growing_chunk_is_not_sealed_early_or_after_a_restart() {
    let collector = LoneCollector::new();
    let frames = frames(0..320, two_busy_cores);
    collector.store(&frames[..310]);
    let reopened = collector.copy(&["log"]);
    reopened.seal(Duration::from_secs(3600));
    assert_eq!(reopened.files("segments"), 0);
    reopened.history.store.samples.seal_older(Duration::ZERO).unwrap();
    assert_eq!(reopened.files("segments"), 1);
    assert_eq!(reopened.store(&frames[310..311]), [11]);
}

#[test]
fn a_restart_or_a_reset_is_a_gap_and_never_a_spike() {
    let collector = LoneCollector::new();
    collector.store(&frames(0..3, two_busy_cores));
    collector.store(&frames(4..9, |n| two_busy_cores(if n < 7 { n + 1000 } else { n })));
    let two = Some(2.0);
    assert_eq!(
        collector.values("cpu_used_cores", 1..9, None),
        [two, two, None, None, two, two, None, two]
    );
    assert_eq!(collector.values("pressure_io_ratio", 1..3, None), [None, None]);
}

#[test]
fn a_corrupt_block_is_a_gap_and_other_blocks_survive() {
    let collector = LoneCollector::new();
    let frames = frames(0..600, two_busy_cores);
    for chunk in frames.chunks(300) {
        collector.store(chunk);
        collector.seal(Duration::ZERO);
    }
    collector.flip_a_byte("segments/000000000000", 20);
    assert_eq!(collector.values("samples", 298..302, None), [None, None, Some(1.0), Some(1.0)]);
}

#[test]
fn a_jobs_series_cover_its_first_and_last_moments() {
    let collector = LoneCollector::new();
    let job = job(1, JobState::Completed);
    collector.store(&frames(0..8, |n| {
        let elapsed_ms = 1000 * n - 1500;
        let values = [(metric::ELAPSED, elapsed_ms), (metric::CPU_USED, 1000 * elapsed_ms)];
        values
            .map(|(metric, value)| (metric.of_job(job.id), value))
            .into_iter()
            .filter(|_| (2..5).contains(&n))
            .collect()
    }));
    let one = Some(1.0);
    assert_eq!(
        collector.values("cpu_used_cores", 1..7, Some(&job)),
        [None, one, one, one, Some(2.0), None]
    );

    let just_after_a_sample = JobRecord { ended_at: at(4.1), ..job.clone() };
    let merged = collector.values("cpu_used_cores", 3..6, Some(&just_after_a_sample));
    assert_eq!(merged, [one, Some(1.8182), None], "two CPU seconds in the last 1.1 s");

    collector.record(vec![job.clone()]);
    for (safe_before, stored) in [(*T0 + 4, false), (*T0 + 7, true)] {
        let digest = Digest { safe_before, taken_at_ms: safe_before, ..Digest::default() };
        collector.history.mesh.live().record(&node(), digest, &node(), Duration::ZERO);
        collector.runtime.block_on(collector.history.profiles.summarise_finished()).unwrap();
        assert_eq!(collector.summary(&job).is_some(), stored);
    }
    let without_samples = collector.copy(&["journal"]);
    let summary = without_samples.summary(&job).unwrap();
    assert_eq!(summary.tallies["cpu_used_cores"].statistics().unwrap().avg, 1.1667);
}

#[test]
fn the_catalog_keeps_a_jobs_highest_revision_and_is_rebuilt_from_the_journal() {
    let collector = LoneCollector::new();
    let newest = job(9, JobState::Completed);
    collector.record(vec![newest.clone(), job(5, JobState::Running)]);
    collector.record(vec![job(3, JobState::Pending)]);
    collector.history.store.close().unwrap();
    let rebuilt = collector.copy(&["journal"]);
    for collector in [collector, rebuilt] {
        assert_eq!(collector.jobs_of("u1"), std::slice::from_ref(&newest));
        assert_eq!(collector.jobs_of("u"), []);
    }
}

#[test]
fn a_damaged_journal_is_written_again_from_the_catalog() {
    let collector = LoneCollector::new();
    let jobs = [1, 2].map(|id| JobRecord { id: JobId::new(id), ..job(9, JobState::Completed) });
    collector.record(jobs.to_vec());
    collector.flip_a_byte("journal/000000000000", 2);
    assert_eq!(collector.copy(&["journal"]).history.store.job(JobId::new(2)).unwrap(), None);
    collector.history.store.journal.scrub(Default::default()).unwrap();
    assert_eq!(
        collector.copy(&["journal"]).history.store.job(JobId::new(2)).unwrap().as_ref(),
        Some(&jobs[1])
    );
}

/// Three whole hours of samples, beginning ten seconds after `T0`, with a spike in a job's memory.
fn three_hours() -> (LoneCollector, JobRecord) {
    let collector = LoneCollector::new();
    let job = JobRecord { started_at: at(9.0), ended_at: at(909.5), ..job(1, JobState::Completed) };
    let frames = frames(9..10 + 3 * 3600, |n| {
        let of_job = [
            (metric::ELAPSED, 1000 * (n - 9)),
            (metric::MEMORY_USED, if n == 400 { 3100 } else { 100 }),
        ];
        let of_job = of_job.map(|(metric, value)| (metric.of_job(job.id), value));
        let noise = (metric::LOAD_1.of_node(), RandomId::generate().0 as i64 % 1_000_000);
        two_busy_cores(n)
            .into_iter()
            .chain([noise])
            .chain(of_job.into_iter().filter(|_| n < 910))
            .collect()
    });
    collector.store(&frames);
    collector.seal(Duration::ZERO);
    (collector, job)
}

#[test]
fn old_samples_become_rollups_that_keep_means_peaks_and_counts() {
    let (collector, job) = three_hours();
    let store = &collector.history.store;
    let hour = |n: i64| *T0 + 10 + 3600 * n;
    store.expire([hour(2) + 1, 0], u64::MAX).unwrap();
    assert_eq!(
        (collector.files("segments"), collector.files("rollups")),
        (2, 2),
        "one chunk straddles the watermark"
    );
    for collector in [&collector, &collector.copy(&["segments", "rollups"])] {
        collector.history.store.expire([hour(2), 0], u64::MAX).unwrap();
        assert_eq!(collector.values("samples", 10..10 + 3 * 3600, None), [Some(300.0); 36]);
        assert_eq!(collector.values("cpu_used_cores", 10..10 + 3 * 3600, None), [Some(2.0); 36]);
        assert_eq!(collector.values("samples", 7210..7213, None), [Some(1.0); 3]);
        let means = [100.0, 110.0, 100.0].map(Some);
        assert_eq!(collector.values("memory_used_bytes", 10..910, Some(&job)), means);
    }
    collector.record(vec![job.clone()]);
    collector.history.mesh.live().record(
        &node(),
        Digest { safe_before: i64::MAX, ..Digest::default() },
        &node(),
        Duration::ZERO,
    );
    collector.runtime.block_on(collector.history.profiles.summarise_finished()).unwrap();
    assert_eq!(collector.summary(&job).unwrap().tallies["memory_used_bytes"].max, 3100.0);

    store.expire([hour(2), hour(1)], u64::MAX).unwrap();
    assert_eq!(collector.values("samples", 3310..3910, None), [None, Some(300.0)]);
    assert_eq!(store.job(job.id).unwrap(), Some(job));
}

#[test]
fn over_its_budget_a_collector_rolls_up_the_oldest_hours_first() {
    let (collector, _) = three_hours();
    let store = &collector.history.store;
    store.catalog.flush().unwrap();
    let used = store.expire([0, 0], u64::MAX).unwrap();
    assert!(store.expire([0, 0], used - 5000).unwrap() <= used - 5000);
    assert_eq!(collector.values("samples", 10..310, None), [Some(300.0)]);
    assert_eq!(collector.values("samples", 7210..7213, None), [Some(1.0); 3]);
}

#[test]
fn a_wall_clock_that_has_jumped_ahead_expires_nothing() {
    const DAY: i64 = 24 * 3600;
    let dir = tempfile::tempdir().unwrap();
    let now = Timestamp::now().as_second();
    let age_limit = |lone: LoneCollector| {
        (lone.history.replicas.age_limits()[0] - now + DAY / 2).div_euclid(DAY)
    };
    assert_eq!(age_limit(LoneCollector::new()), -30);
    // The collector last ran a hundred days earlier.
    anthill_protocol::encoding::disk::save(&dir.path().join("floors"), &([0, 0], now - 100 * DAY))
        .unwrap();
    assert_eq!(age_limit(LoneCollector::open(dir)), -130);
}
