//! Measures the space and the time that a wide job's call stacks take on a collector. The stacks
//! are made up, but are recorded, checkpointed and archived by the code that handles real ones.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anthill_client::client::Client;
use anthill_client::deployment::local::LocalCluster;
use anthill_collector::FinalStacks;
use anthill_protocol::Name;
use anthill_protocol::api::stacks::{StackReport, StackSelection, TreeSize};
use anthill_protocol::encoding::codec;
use anthill_protocol::job::stacks::{Activity, CodeKind, Frame, FrameKind};
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::Request;
use anthill_stacks::{FrameId, Recorder, Sample, ThreadKey};
use bytes::Bytes;
use jiff::Timestamp;

use crate::history::{DAY, NODES, WIDE_JOB, finished, ranks, with_history};
use crate::{ANTHILL, Cluster, print_times};

const FUNCTIONS: usize = 1500;
const CALL_PATHS: usize = 4000;
/// The length of the intervals in which samples are made up. A real profiler takes over ten times
/// as many samples. Each made-up sample stands for more time instead, so that the benchmark ends in
/// a minute or so.
const INTERVAL_SECONDS: i64 = 60;
const SAMPLES_PER_INTERVAL: usize = 30;
/// The hours of the run at which each node sends a checkpoint. A real node sends about 150 in a
/// day, but each replaces the one before it, so a few are enough here.
const CHECKPOINT_HOURS: [i64; 3] = [1, 12, 23];

/// A call path: its functions from `main` inwards, each with its current line.
type CallPath = Vec<(usize, u32)>;

/// Grows a call tree up to 20 deep. Each path branches off an earlier one.
fn call_paths() -> Vec<CallPath> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut paths = vec![vec![(0, 10)]];
    while paths.len() < CALL_PATHS {
        let parent: &CallPath = &paths[random.usize(..paths.len())];
        let mut path = parent[..parent.len().min(17)].to_vec();
        for _ in 0..random.usize(1..=3) {
            path.push((random.usize(1..FUNCTIONS), random.u32(1..400)));
        }
        paths.push(path);
    }
    paths
}

fn frame(name: String, line: Option<u32>, kind: FrameKind, code: CodeKind) -> Frame {
    let file = line.map(|_| format!("/home/someone/solver/src/{name}.cpp"));
    Frame { name, module: Some("solve".into()), file, line, kind, code }
}

/// Each path's frames and activity. One path in ten ends in MPI.
fn stacks(recorder: &mut Recorder, paths: &[CallPath]) -> Vec<(Vec<FrameId>, Activity)> {
    let root = recorder.frame(frame("solve".into(), None, FrameKind::Command, CodeKind::Program));
    let mpi = recorder.frame(frame("MPI_Waitall".into(), None, FrameKind::Native, CodeKind::Mpi));
    let stack = |(number, path): (usize, &CallPath)| {
        let mut frames = vec![root];
        for &(function, line) in path {
            let name = format!("Grid{}::kernel_{function}", function % 40);
            frames.push(recorder.frame(frame(
                name,
                Some(line),
                FrameKind::Native,
                CodeKind::Program,
            )));
        }
        let is_mpi = number % 10 == 3;
        frames.extend(is_mpi.then_some(mpi));
        (frames, if is_mpi { Activity::Mpi } else { Activity::Computing })
    };
    paths.iter().enumerate().map(stack).collect()
}

/// A node's checkpoints, and then its final profile.
fn profiles(node: u32, name: &Name, start: i64, paths: &[CallPath]) -> Vec<Bytes> {
    let at = |seconds| Timestamp::from_second(start + seconds).unwrap();
    let mut random = fastrand::Rng::with_seed(node.into());
    let mut recorder = Recorder::new(name.clone(), at(0), NODES as usize);
    let stacks = stacks(&mut recorder, paths);
    let key = |rank| ThreadKey {
        rank: Some(rank),
        step: Some("0".into()),
        command: "solve".into(),
        thread: 0,
        name: "solve".into(),
    };
    let threads = Vec::from_iter(ranks(node).map(|rank| recorder.thread(key(rank))));
    let mut profiles = Vec::new();
    for second in (INTERVAL_SECONDS..=DAY).step_by(INTERVAL_SECONDS as usize) {
        for &thread in threads.iter().cycle().take(threads.len() * SAMPLES_PER_INTERVAL) {
            // The nth path has about 1/n of the time of the first, so there is a long tail.
            let (stack, activity) = &stacks[(CALL_PATHS as f64).powf(random.f64()) as usize - 1];
            let seconds = INTERVAL_SECONDS as f64 / SAMPLES_PER_INTERVAL as f64;
            let activity = *activity;
            recorder.add(Sample { thread, stack, activity, is_on_cpu: true, file: None, seconds });
        }
        recorder.end_interval(at(second), false);
        if second == DAY || CHECKPOINT_HOURS.iter().any(|hour| hour * 3600 == second) {
            profiles.push(recorder.encode(&[], &[]).into());
        }
    }
    profiles
}

fn all_profiles(job: &JobRecord, start: i64) -> Vec<Vec<Bytes>> {
    let paths = &call_paths();
    let nodes = Vec::from_iter((1..).zip(job.nodes()));
    let threads = thread::available_parallelism().unwrap().get();
    thread::scope(|scope| {
        let record = |part: &[(u32, Name)]| {
            Vec::from_iter(part.iter().map(|(node, name)| profiles(*node, name, start, paths)))
        };
        let parts = nodes.chunks(nodes.len().div_ceil(threads));
        let parts = Vec::from_iter(parts.map(|part| scope.spawn(move || record(part))));
        parts.into_iter().flat_map(|part| part.join().unwrap()).collect()
    })
}

fn file_sizes(dir: &Path) -> Vec<u64> {
    fs::read_dir(dir).unwrap().flatten().filter_map(|it| Some(it.metadata().ok()?.len())).collect()
}

fn print_size(what: &str, data: &Path) {
    let files = ["journal", "checkpoints", "premerged"]
        .into_iter()
        .flat_map(|dir| file_sizes(&data.join(dir)));
    println!("{what:<40} {:.1} MB", files.sum::<u64>() as f64 / 1e6);
}

fn request_flame_graph(cluster: &Cluster, rank: Option<u32>) -> (Duration, usize) {
    let client = Client::from(&LocalCluster::containing(&cluster.path("collector-1")));
    let selection = StackSelection { rank, tree: TreeSize::Pruned, ..StackSelection::default() };
    let request = client.request(Request::StackReport { job: WIDE_JOB, selection });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let since = Instant::now();
    let report: Box<StackReport> = runtime.block_on(request).unwrap();
    let took = since.elapsed();
    assert_eq!(report.choices.ranks.len(), 1024);
    assert!(report.tree.nodes.len() > 100, "{:?}", report.notes);
    (took, codec::encode(&report).len())
}

pub(crate) fn measure() {
    let cluster = Cluster::new();
    let data = cluster.path("collector-1/data");
    let up = || cluster.run(ANTHILL, &["up", "--detach", "--port", "0"]);
    let down = || cluster.run(ANTHILL, &["down"]);
    let time_flame_graph = |what: &str, rank: Option<u32>| {
        up();
        print_times(what, || request_flame_graph(&cluster, rank));
        down();
    };
    up();
    down();

    let end = Timestamp::now().as_second() - 10;
    let mut job = finished(WIDE_JOB, end - DAY..end, 1..NODES + 1);
    for outcome in job.shares.iter_mut().flat_map(|share| &mut share.outcome) {
        outcome.has_stack_profile = true;
    }
    let mut running = JobRecord { state: JobState::Running, ended_at: None, ..job.clone() };
    running.revision.index -= 1;
    for share in &mut running.shares {
        share.outcome = None;
    }
    let attempt = job.attempt_id();
    let profiles = all_profiles(&job, end - DAY);
    println!(
        "Targets for the stacks of 1,024 ranks over 24 hours: 20 MB, and 300 ms for the flame graph"
    );
    println!("Each first request comes just after a restart");

    with_history(&data, async |history| {
        for (node, profiles) in job.nodes().iter().zip(&profiles) {
            for profile in &profiles[..CHECKPOINT_HOURS.len()] {
                assert!(history.records.store_checkpoint(node, attempt, profile.clone()).await);
            }
        }
        // A real collector premerges the checkpoints of its very wide running jobs every few
        // minutes.
        history.profiles.stacks.premerge(&running).await.unwrap();
        history.records.record(vec![running], Vec::new()).await.unwrap();
    });
    print_size("On disk, while the job runs", &data);
    time_flame_graph("Its flame graph, while it runs", None);

    with_history(&data, async |history| {
        for (node, profiles) in job.nodes().iter().zip(&profiles) {
            let profile = profiles.last().unwrap().clone();
            let finals = vec![FinalStacks { attempt, profile, is_only_node: false }];
            assert!(history.records.store_final_stacks(node, finals).await);
        }
        history.records.record(vec![job], Vec::new()).await.unwrap();
    });
    up();
    while ["checkpoints", "premerged"].iter().any(|dir| !file_sizes(&data.join(dir)).is_empty()) {
        thread::sleep(Duration::from_millis(200));
    }
    down();
    print_size("On disk, after the job has ended", &data);
    time_flame_graph("Its flame graph", None);
    time_flame_graph("The flame graph of one rank", Some(76));
    up();
    cluster.time("Its page, without samples", &format!("/jobs/{WIDE_JOB}"), "::kernel_");
}
