use std::fs;
use std::ops::Range;

use anthill_protocol::job::{JobState, Resources, Usage};
use anthill_protocol::metric::{self, SeriesKey};
use anthill_protocol::node::Digest;
use anthill_protocol::request::Query;
use anthill_protocol::sample::{Encoder, Frame, Sample};
use anthill_protocol::{Name, RandomId, User};
use jiff::Timestamp;

use super::*;

/// Ten seconds before an hour ends, so that chunks straddle the catalog's buckets.
const T0: i64 = 1_800_000_000 - 10;

fn node() -> Name {
    "node-1".parse().unwrap()
}

fn at(seconds: f64) -> Option<Timestamp> {
    Timestamp::from_millisecond(T0 * 1000 + (seconds * 1000.0) as i64).ok()
}

/// One incarnation's frames, for the given seconds after `T0`.
fn frames(seconds: Range<i64>, values: impl Fn(i64) -> Vec<(SeriesKey, i64)>) -> Vec<Frame> {
    let mut encoder = Encoder::new(RandomId::generate());
    let sample = |n| Sample { second: T0 + n, clock_ms: 1000 * n, values: values(n) };
    seconds.map(|n| encoder.encode(sample(n))).collect()
}

fn two_busy_cores(n: i64) -> Vec<(SeriesKey, i64)> {
    vec![(metric::CPU_USED.of_node(), 2_000_000 * n)]
}

fn job(revision: u64, state: JobState) -> JobRecord {
    JobRecord {
        id: JobId(1),
        revision,
        name: "solve".into(),
        user: User { name: "u1".into(), uid: 1000 },
        resources: Resources::default(),
        command: String::new(),
        folder: String::new(),
        output: None,
        state,
        attempt: 1,
        nodes: vec![node()],
        containment: None,
        exit_code: None,
        reason: None,
        submitted_at: Timestamp::UNIX_EPOCH,
        started_at: at(1.5),
        ended_at: at(4.5),
        usage: Usage { cpu_seconds: Some(3.5), ..Usage::default() },
    }
}

impl History {
    fn store(&self, frames: &[Frame]) -> Vec<u32> {
        let node = node();
        self.samples.append(frames.iter().map(|frame| (&node, frame)))
    }

    fn values(
        &self,
        metric: &str,
        seconds: Range<i64>,
        job: Option<&JobRecord>,
    ) -> Vec<Option<f64>> {
        let (from, to) = (at(seconds.start as f64), at(seconds.end as f64));
        let query = Query { metrics: vec![metric.into()], from, to, ..Query::default() };
        let series = self.query(&query, &[node()], job).unwrap().remove(0);
        series.points.into_iter().map(|(_, value)| value).collect()
    }
}

/// Opens what a crash would leave of the given folders, which leaves out sled.
fn reopen(from: &Path, folders: &[&str]) -> (tempfile::TempDir, History) {
    let to = tempfile::tempdir().unwrap();
    for folder in folders {
        fs::create_dir(to.path().join(folder)).unwrap();
        for file in fs::read_dir(from.join(folder)).unwrap().flatten() {
            fs::copy(file.path(), to.path().join(folder).join(file.file_name())).unwrap();
        }
    }
    let history = History::open(to.path()).unwrap();
    (to, history)
}

fn fresh() -> (tempfile::TempDir, History) {
    reopen(Path::new("/"), &[])
}

#[test]
fn a_sample_counts_once_however_often_it_is_sent_and_sealed() {
    let (dir, history) = fresh();
    let frames = frames(0..700, two_busy_cores);
    history.store(&frames[..400]);
    history.samples.seal(Duration::ZERO).unwrap();
    assert_eq!(history.store(&frames[400..401]), [0], "the start of its chunk is sealed");
    history.store(&frames[..650]);
    history.store(&frames[600..]);

    let (_copy, reopened) = reopen(dir.path(), &["log", "segments"]);
    history.close().unwrap();
    assert_eq!(fs::read_dir(dir.path().join("log")).unwrap().count(), 0);
    for history in [history, reopened] {
        assert_eq!(history.values("samples", 1..700, None), [Some(1.0); 699]);
        assert_eq!(history.values("cpu_used_cores", 300..700, None), [Some(2.0); 400]);
    }
}

#[test]
fn the_log_keeps_what_a_growing_chunk_needs() {
    let (dir, history) = fresh();
    let frames = frames(0..20, two_busy_cores);
    history.store(&frames[..10]);
    history.samples.seal(Duration::MAX).unwrap();
    history.store(&frames[10..]);
    history.samples.seal(Duration::MAX).unwrap();
    let (_copy, reopened) = reopen(dir.path(), &["log", "segments"]);
    assert_eq!(reopened.values("samples", 1..20, None), [Some(1.0); 19]);
}

#[test]
fn a_restart_or_a_reset_is_a_gap_and_never_a_spike() {
    let (_dir, history) = fresh();
    history.store(&frames(0..3, two_busy_cores));
    history.store(&frames(4..9, |n| two_busy_cores(if n < 7 { n + 1000 } else { n })));
    let two = Some(2.0);
    assert_eq!(
        history.values("cpu_used_cores", 1..9, None),
        [two, two, None, None, two, two, None, two]
    );
    assert_eq!(history.values("pressure_io_ratio", 1..3, None), [None, None]);
}

#[test]
fn a_damaged_block_is_a_gap_and_the_rest_stands() {
    let (dir, history) = fresh();
    let frames = frames(0..600, two_busy_cores);
    for chunk in frames.chunks(300) {
        history.store(chunk);
        history.samples.seal(Duration::ZERO).unwrap();
    }
    let path = dir.path().join("segments/000000000000");
    let mut bytes = fs::read(&path).unwrap();
    bytes[20] ^= 1;
    fs::write(path, bytes).unwrap();
    assert_eq!(history.values("samples", 298..302, None), [None, None, Some(1.0), Some(1.0)]);
}

#[test]
fn a_jobs_series_cover_its_first_and_last_moments() {
    let (dir, history) = fresh();
    let job = job(1, JobState::Completed);
    history.store(&frames(0..8, |n| {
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
        history.values("cpu_used_cores", 1..7, Some(&job)),
        [None, one, one, one, Some(2.0), None]
    );

    let just_after_a_sample = JobRecord { ended_at: at(4.1), ..job.clone() };
    let merged = history.values("cpu_used_cores", 3..6, Some(&just_after_a_sample));
    assert_eq!(merged, [one, Some(1.8182), None], "two CPU seconds in the last 1.1 s");

    history.record_jobs(vec![job.clone()]).unwrap();
    for (safe_before, stored) in [(T0 + 4, false), (T0 + 7, true)] {
        history.live.note(&node(), Digest { safe_before, ..Digest::default() });
        history.summarise_finished().unwrap();
        assert_eq!(history.catalog.summary(job.id).unwrap().is_some(), stored);
    }
    let (_copy, without_samples) = reopen(dir.path(), &["journal"]);
    let summary = without_samples.catalog.summary(job.id).unwrap().unwrap();
    assert_eq!(summary.metrics["cpu_used_cores"].avg, 1.1667);
}

#[test]
fn the_catalog_keeps_a_jobs_highest_revision_and_is_rebuilt_from_the_journal() {
    let (dir, history) = fresh();
    let newest = job(9, JobState::Completed);
    history.record_jobs(vec![newest.clone(), job(5, JobState::Running)]).unwrap();
    history.record_jobs(vec![job(3, JobState::Pending)]).unwrap();
    history.close().unwrap();
    let (_copy, rebuilt) = reopen(dir.path(), &["journal"]);
    for history in [history, rebuilt] {
        assert_eq!(
            history.jobs(Some("u1"), JobId(u64::MAX), 10).unwrap(),
            std::slice::from_ref(&newest)
        );
        assert_eq!(history.jobs(Some("u"), JobId(u64::MAX), 10).unwrap(), []);
    }
}
