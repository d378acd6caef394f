//! Generates a history that would take a year to collect. It has a day of samples from one wide
//! job, which real agents then send, and a million records, which are written directly to the
//! stopped collector's store.

use std::fs;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anthill_collector::{Config, History, Store};
use anthill_protocol::config::settings::{CollectorEntry, Settings};
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::job::attempt_profile::{AttemptProfile, RankUsage};
use anthill_protocol::job::record::Origin;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobRecord, JobState, NodeShare, Outcome, Usage};
use anthill_protocol::telemetry::sample::{Encoder, Frame, Sample};
use anthill_protocol::{JobId, Name, RandomId, Revision, Role, User};
use anthill_transport::link::Endpoint;
use anthill_transport::mesh::Mesh;
use anthill_transport::tls::authority::Authority;
use jiff::Timestamp;
use tokio::sync::watch;

pub(crate) const NODES: u32 = 256;
pub(crate) const JOBS: u64 = 1_000_000;
pub(crate) const WIDE_JOB: JobId = JobId::new(JOBS + 1);
pub(crate) const DAY: i64 = 86_400;
const RANKS_PER_NODE: u32 = 4;

pub(crate) fn ranks(node: u32) -> Range<u32> {
    (node - 1) * RANKS_PER_NODE..node * RANKS_PER_NODE
}

/// Generates a sample for each second, holding the node's and the job's metrics that a page reads.
pub(crate) fn frames(
    node: u32,
    job: Option<JobId>,
    seconds: RangeInclusive<i64>,
) -> impl Iterator<Item = Frame> {
    use anthill_protocol::telemetry::metric::*;
    let mut counters = Vec::from(
        [CPU_USED, IO_READ, IO_WRITTEN, NETWORK_RECEIVED, NETWORK_SENT].map(Metric::of_node),
    );
    let mut gauges = vec![MEMORY_USED.of_node()];
    if let Some(id) = job {
        let own = [CPU_USED, IN_PROGRAM, IN_MPI, IN_KERNEL, CPU_WAIT, IO_READ, IO_WRITTEN];
        counters.extend(own.map(|one| one.of_job(id)));
        counters
            .extend(ranks(node).map(|rank| SeriesKey { job, ..RANK_WORK.labelled("rank", rank) }));
        gauges.extend([MEMORY_USED, MEMORY_CACHE, PROCESSES, THREADS].map(|one| one.of_job(id)));
    }
    let mut counters: Vec<_> = counters.into_iter().map(|key| (key, 0)).collect();
    let mut encoder = Encoder::new(RandomId::generate());
    let start = *seconds.start();
    seconds.map(move |second| {
        for (_, total) in counters.iter_mut() {
            *total += fastrand::i64(900_000..1_000_000);
        }
        let gauges = gauges.iter().map(|key| (key.clone(), fastrand::i64(1000..1100)));
        let elapsed = job.map(|id| (ELAPSED.of_job(id), 1000 * (second - start)));
        let values = gauges.chain(counters.iter().cloned()).chain(elapsed).collect();
        encoder.encode(Sample { second, clock_ms: 1000 * second, values })
    })
}

/// Writes a spool with every second of the day before `end`.
pub(crate) fn spool(dir: &Path, node: u32, end: i64) {
    let mut chunks = Vec::<Vec<u8>>::new();
    for frame in frames(node, Some(WIDE_JOB), end - DAY..=end) {
        chunks.extend((frame.index == 0).then(Vec::new));
        disk::put_record(chunks.last_mut().unwrap(), &codec::encode_compact(&frame));
    }
    for (number, chunk) in (1_000_000_u64..).zip(&chunks) {
        fs::write(dir.join(format!("{number:012}")), chunk).unwrap();
    }
}

pub(crate) fn with_history(dir: &Path, work: impl AsyncFnOnce(&History)) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let name: Name = "collector-1".parse().unwrap();
        let enrolment = Revision::default();
        let authority = Authority::generate(name.clone()).unwrap();
        let credentials = authority.enrol((Role::Collector, &name, enrolment), 60).unwrap();
        let endpoint = Endpoint::bind(credentials, "127.0.0.1:0".parse().unwrap()).unwrap();
        let address = "127.0.0.1:1".parse().unwrap();
        let us = CollectorEntry { enrolment, address, url: String::new(), leaving: None };
        let settings = Settings { collectors: [(name, us)].into(), ..Settings::default() };
        let mesh = Mesh::new(endpoint.into(), watch::channel(settings.into()).1);
        let history = History::new(Store::open(dir).unwrap(), mesh, Config::default());
        work(&history).await;
        history.store.close().unwrap();
    });
}

pub(crate) fn finished(id: JobId, seconds: Range<i64>, nodes: Range<u32>) -> JobRecord {
    let [start, end] = [seconds.start, seconds.end].map(|at| Timestamp::from_second(at).unwrap());
    let number = id.number();
    let cpu_seconds = (seconds.end - seconds.start) as f64 * 3.0;
    let state = if number.is_multiple_of(13) { JobState::Failed } else { JobState::Completed };
    let usage = Usage {
        cpu_seconds: Some(cpu_seconds),
        memory_peak_bytes: Some(1 << 30),
        ..Usage::default()
    };
    let outcome = Outcome {
        usage,
        has_attempt_profile: id == WIDE_JOB,
        ..Outcome::unmeasured(state, "", end)
    };
    let share = |node| NodeShare {
        node: format!("node-{node}").parse().unwrap(),
        tasks: RANKS_PER_NODE,
        cpus: RANKS_PER_NODE,
        memory_bytes: Some(4 << 30),
        outcome: Some(outcome.clone().into()),
    };
    let account = format!("a{}", number % 50);
    JobRecord {
        changes: Default::default(),
        id,
        revision: Revision { epoch: u64::MAX, index: 2 },
        name: format!("run-{number:07}"),
        user: User { name: format!("u{}", number % 500), uid: 1000 },
        resources: Resources { account, partition: "default".into(), ..Resources::default() }
            .into(),
        command: "./solve --input case.dat".into(),
        dir: "/home/someone/case".into(),
        output: None,
        state,
        attempt: 1,
        usage: Usage { cpu_seconds: Some(cpu_seconds * nodes.len() as f64), ..usage },
        shares: nodes.map(share).collect(),
        cpus_per_task: 1,
        array: None,
        containment: None,
        exit_code: None,
        reason: None,
        submitted_at: start - std::time::Duration::from_secs(number % 900),
        started_at: Some(start),
        ended_at: Some(end),
        suspended_ms: 0,
        events: Vec::new(),
        past_attempts: Vec::new(),
        origin: None,
        errors: None,
        slurm_id: None,
        lent_cpu_ms: None,
        clock_steps: Default::default(),
        placement: None,
    }
}

pub(crate) fn record_wide_job(dir: &Path, end: i64, has_ended: bool) {
    let mut job = finished(WIDE_JOB, end - DAY..end, 1..NODES + 1);
    if !has_ended {
        (job.state, job.ended_at, job.revision.index) = (JobState::Running, None, 1);
    }
    with_history(dir, async |history| {
        for (node, share) in (1..).zip(&job.shares) {
            let used = |rank| {
                let cpu_seconds = if rank == 76 { 86_000.0 } else { 40_000.0 };
                RankUsage { rank, cpu_seconds, ..RankUsage::default() }
            };
            let attempt_profile = AttemptProfile {
                ranks: ranks(node).map(used).collect(),
                ..AttemptProfile::default()
            };
            assert!(
                history
                    .records
                    .store_attempt_profiles(
                        &share.node,
                        vec![(job.attempt_id(), attempt_profile.into())]
                    )
                    .await
            );
        }
        history.records.record(vec![job], Vec::new()).await.unwrap();
    });
}

/// Records jobs throughout the year after the second `year`, each lasting up to a day. One in ten
/// runs on eight nodes. They are marked as imported, so that the collector does not look for their
/// samples.
pub(crate) fn record_a_year(dir: &Path, year: i64, numbers: Range<u64>, nodes: u32) {
    let job = |number: u64| {
        let start = start_in_year(year, &numbers, number);
        let node = fastrand::u32(1..nodes - 7);
        let nodes = node..node + if number.is_multiple_of(10) { 8 } else { 1 };
        let origin = Origin { cluster: "old".into(), sub_cluster: None, job: number };
        let job = finished(JobId::new(number), start..start + fastrand::i64(1..DAY), nodes);
        JobRecord { origin: Some(origin.into()), ..job }
    };
    with_history(dir, async |history| {
        for first in numbers.clone().step_by(1000) {
            history
                .records
                .record((first..numbers.end.min(first + 1000)).map(job).collect(), Vec::new())
                .await
                .unwrap();
        }
    });
}

/// The second at which [`record_a_year`] starts the job with this number.
pub(crate) fn start_in_year(year: i64, numbers: &Range<u64>, number: u64) -> i64 {
    year + ((number - numbers.start) * 365 * DAY as u64 / (numbers.end - numbers.start)) as i64
}
