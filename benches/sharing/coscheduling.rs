//! Two MPI jobs of two ranks each, on two nodes of one CPU each, over TCP.

use std::fs;

use crate::harness::{Cluster, eventually, succeeded};
use crate::namespaces::Network;
use crate::site::Site;
use crate::{figures, medians};

const PATTERNS: [&str; 6] = ["ping-pong", "ring", "all-to-all", "barrier", "irregular", "silent"];
const MODES: [&str; 3] = ["none", "explicit", "implicit"];
const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --mca pml ob1 --mca btl tcp,self \
    --mca mpi_yield_when_idle 0";
/// What the local load gets of a CPU beside two ranks, if nothing is done.
const LOCAL_SHARE: &str = "33%";

/// When the first job ended and when the second, the longest stall, and the local load's CPU share.
fn run(cluster: &Cluster, pattern: &str, mode: &str, is_loaded: bool) -> Vec<f64> {
    let share = if is_loaded { LOCAL_SHARE } else { "0%" };
    cluster.says(&format!(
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
    jobs.iter().for_each(|id| assert_eq!(cluster.finished(id)["state"], "completed"));
    let local =
        loads.into_iter().map(|load| figures(&succeeded(load.wait_with_output().unwrap()))[0]);
    let (local, [a, b]) = (
        local.fold(0.0, |sum, one| sum + one / 2.0),
        ["a", "b"].map(|name| figures(&cluster.read(name))),
    );
    ["a", "b", "start", "go"].iter().for_each(|name| fs::remove_file(cluster.path(name)).unwrap());
    vec![a[0].min(b[0]), a[0].max(b[0]), a[1].max(b[1]), local]
}

pub(crate) fn measure(repeats: usize) {
    let mut site = Site::empty(Some(Network::new())).with(1, 0);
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
            let ([first, last, stall, local], gain) =
                ([0, 1, 2, 3].map(|n| own[n]), all[0][1] / own[1]);
            println!(
                "| {pattern} | {is_loaded} | {mode} | {first:.2} s | {last:.2} s | {gain:.2} | {:.0} ms | {:.0}% |",
                1000.0 * stall,
                100.0 * local
            );
        }
    }
}
