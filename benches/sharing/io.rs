//! Measures how the k-mer examples affect three other jobs that read from disk on one of two nodes.
//!
//! The nodes share this machine's disk, so each gets a blkio cgroup with its own limit.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, let_seconds_pass, succeeded};
use nix::sys::stat::{major, minor};

use crate::{figures, medians};

const BYTES_PER_SECOND: u32 = 40_000_000;
const NEIGHBOURS: [&str; 3] = ["batch", "interactive", "periodic"];
/// Each example reads 120 MB. The arguments are the number of splits and how many run at once, or
/// the number of ranks.
const EXAMPLES: [&str; 7] = [
    "mapreduce.sh 4 2",
    "mapreduce.sh 16 2",
    "mapreduce.sh 64 2",
    "mapreduce.sh 16 1",
    "mapreduce.sh 16 4",
    "mapreduce.sh 16 8",
    "mpi.sh 2",
];

struct Throttle(PathBuf);

impl Throttle {
    fn new(node: &str, scratch: &Path) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = own.lines().find_map(|line| line.split_once(":blkio:"))?.1;
        let dir = PathBuf::from(format!(
            "/sys/fs/cgroup/blkio{own}/anthill-{node}-{}",
            std::process::id()
        ));
        let throttle = fs::create_dir(&dir).ok().map(|()| Self(dir))?;
        let device = scratch.metadata().ok()?.dev();
        let limit = format!("{}:{} {BYTES_PER_SECOND}", major(device), minor(device));
        fs::write(throttle.0.join("blkio.throttle.read_bps_device"), limit).ok().map(|()| throttle)
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        // The agent's child processes outlive it briefly.
        eventually("the cgroup is removed", || fs::remove_dir(&self.0).is_ok());
    }
}

/// Returns the example's run time, followed by each neighbour's figure.
fn run(cluster: &Cluster, example: Option<&str>) -> Vec<f64> {
    let jobs = NEIGHBOURS
        .map(|name| cluster.submit(&["--on", "n1", "--kind", "io"], &format!("./loads {name}")));
    for id in jobs.iter() {
        cluster.await_state(id, "running");
    }
    let since = Instant::now();
    match example {
        Some(example) => drop(cluster.count_kmers(&format!("{example} reads.fa"))),
        None => drop(let_seconds_pass(4.0)),
    }
    let took = since.elapsed().as_secs_f64();
    cluster.write("go", "");
    for id in jobs.iter() {
        drop(cluster.finished(id));
    }
    fs::remove_file(cluster.path("go")).unwrap();
    [took].into_iter().chain(jobs.map(|id| figures(&cluster.ok(&["logs", &id]))[0])).collect()
}

pub(crate) fn measure(repeats: usize) {
    let scratch = Cluster::stopped();
    let [Some(first), Some(second)] =
        ["n1", "n2"].map(|node| Throttle::new(node, &scratch.path("")))
    else {
        return println!(
            "I/O: skipped, since it needs v1's blkio controller, and a file system on a whole disk"
        );
    };
    let mut site = EnrolledCluster::new(1, 0);
    for (node, Throttle(dir)) in [("n1", &first), ("n2", &second)] {
        let enter = format!("echo $$ >{}/cgroup.procs; exec \"$@\"", dir.display());
        site.launchers.insert(node.into(), ["sh", "-c", &enter, "sh"].map(Into::into).into());
        site.add_with(node, "cpus = 12\nallow_root_jobs = true", &[]);
    }
    site.await_health();
    let cluster = site.on("c1");
    cluster.compile("cc", "benches/sharing/loads.c", "loads");
    cluster.compile("cc", "examples/kmers/kmers.c", "kmers");
    cluster.compile("mpicc.openmpi", "examples/kmers/kmers_mpi.c", "kmers_mpi");
    let generate = "./kmers generate reads.fa 120 1; ./kmers generate own.fa 40 2";
    succeeded(cluster.shell(generate).output().unwrap());

    let cases =
        EXAMPLES.into_iter().flat_map(|example| ["off", "on"].map(|it| (Some(example), it)));
    let cases: Vec<_> = [(None, "off")].into_iter().chain(cases).collect();
    let all = medians(&cases, repeats, |(example, by_kind)| {
        cluster.run(&format!("policy --by-kind {by_kind}"));
        run(&cluster, *example)
    });
    println!(
        "| Example | By kind | It takes | Batch | Interactive, 99th percentile | Periodic, missed |"
    );
    for ((example, by_kind), own) in cases.iter().zip(all) {
        let name = example.unwrap_or("none");
        let [took, batch, p99, missed] = [0, 1, 2, 3].map(|n| own[n]);
        println!(
            "| {name} | {by_kind} | {took:.1} s | {batch:.1} MB/s | {p99:.1} ms | {missed:.0}% |"
        );
    }
}
