//! Measures coscheduling with two MPI jobs of two ranks each, on two nodes of one CPU each, over
//! TCP.

use std::fs;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, succeeded};
use anthill_test_support::namespaces::Network;

use crate::{figures, medians};

const PATTERNS: [&str; 6] = ["ping-pong", "ring", "all-to-all", "barrier", "irregular", "silent"];
const MODES: [&str; 3] = ["none", "explicit", "implicit"];
const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --mca pml ob1 --mca btl tcp,self \
    --mca mpi_yield_when_idle 0";
/// The share of a CPU that the local load gets next to two ranks, without coscheduling.
const LOCAL_SHARE: &str = "33%";

/// Returns when the first job ended, when the second ended, the longest stall, and the local load's
/// CPU share.
fn run(cluster: &Cluster, pattern: &str, mode: &str, is_loaded: bool) -> Vec<f64> {
    let share = if is_loaded { LOCAL_SHARE } else { "0%" };
    cluster.run(&format!(
        "partition set default --jobs-per-cpu 2 --coscheduling {mode} --local-share {share}"
    ));
    let jobs = ["a", "b"].map(|name| {
        cluster.submit(
            &["--nodes", "2", "--time", "80s"],
            &format!("{MPIRUN} ./patterns {pattern} {name}"),
        )
    });
    eventually("both are ready", || ["a", "b"].iter().all(|name| cluster.path(name).exists()));
    let load =
        |cpu| cluster.shell(&format!("setsid taskset -c {cpu} ./loads local")).spawn().unwrap();
    let loads: Vec<_> = (0..2).filter(|_| is_loaded).map(load).collect();
    cluster.write("start", "");
    eventually("both have ended", || ["a", "b"].iter().all(|name| !cluster.read(name).is_empty()));
    cluster.write("go", "");
    for id in jobs.iter() {
        assert_eq!(cluster.finished(id)["state"], "completed");
    }
    let local =
        loads.into_iter().map(|load| figures(&succeeded(load.wait_with_output().unwrap()))[0]);
    let local = local.fold(0.0, |sum, one| sum + one / 2.0);
    let [a, b] = ["a", "b"].map(|name| figures(&cluster.read(name)));
    for name in ["a", "b", "start", "go"].iter() {
        fs::remove_file(cluster.path(name)).unwrap();
    }
    vec![a[0].min(b[0]), a[0].max(b[0]), a[1].max(b[1]), local]
}

pub(crate) fn measure(repeats: usize) {
    let mut site = EnrolledCluster::empty(Some(Network::create())).with(1, 0);
    site.add_pinned_pair();
    let cluster = site.on("c1");
    cluster.compile("cc", "benches/sharing/loads.c", "loads");
    cluster.compile("mpicc.openmpi", "benches/sharing/patterns.c", "patterns");
    println!(
        "| Pattern | Local load | Mode | First ends | Both end | Gain | Longest stall | Local load's CPU |"
    );
    for (is_loaded, pattern) in
        [false, true].into_iter().flat_map(|it| PATTERNS.map(|one| (it, one)))
    {
        let all = medians(&MODES, repeats, |mode| run(&cluster, pattern, mode, is_loaded));
        for (mode, own) in MODES.iter().zip(&all) {
            let [first, last, stall, local] = [0, 1, 2, 3].map(|n| own[n]);
            let gain = all[0][1] / own[1];
            println!(
                "| {pattern} | {is_loaded} | {mode} | {first:.2} s | {last:.2} s | {gain:.2} | {:.0} ms | {:.0}% |",
                1000.0 * stall,
                100.0 * local
            );
        }
    }
}
