//! Measures what one replicated command on 100,000 jobs costs a collector.

use std::fs;

use anthill_test_support::harness::{Cluster, MIB, eventually, number, succeeded, text};

/// The limit is on growth, because an idle release build takes under 60 MB and a debug build far
/// more.
const MAX_GROWTH_MIB: f64 = 240e6 / MIB;

fn peak_mib(cluster: &Cluster) -> f64 {
    let collectors = cluster.json(&["status"])["collectors"].take();
    let peaks = collectors.as_array().unwrap().iter().map(|collector| {
        let status = fs::read_to_string(format!("/proc/{}/status", collector["pid"])).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / MIB
    });
    peaks.fold(0.0, f64::max)
}

fn snapshot_written_at(cluster: &Cluster) -> std::time::SystemTime {
    let path = cluster.path("cluster/collector-1/data/raft/snapshot");
    fs::metadata(path).and_then(|file| file.modified()).unwrap()
}

#[test]
#[ignore = "needs a minute"]
fn cancelling_the_largest_array_takes_under_300_mb_and_a_restart_does_not_repeat_it() {
    let cluster = Cluster::start();
    let founded_at = snapshot_written_at(&cluster);
    let idle = peak_mib(&cluster);
    let id = cluster.run("submit --hold --array 1-100000 -- true");
    cluster.ok(&["cancel", &id]);
    eventually("the tasks have left the queue, and a snapshot has followed", || {
        let peak = peak_mib(&cluster);
        assert!(peak - idle < MAX_GROWTH_MIB, "{peak} MiB, from {idle} MiB");
        snapshot_written_at(&cluster) > founded_at
    });
    let peak = peak_mib(&cluster);

    cluster.kill_daemons();
    cluster.ok(&["up", "--detach"]);
    assert_eq!(number(&cluster.job(&id)["array"]["failed"]), 100_000.0);
    assert_eq!(cluster.job(&format!("{id}_100000"))["state"], "cancelled");
    let after_restart = peak_mib(&cluster);
    println!("The peak was {peak:.0} MiB, and {after_restart:.0} MiB after a restart.");
    assert!(after_restart < peak, "{after_restart} MiB, after {peak} MiB");
}

#[test]
#[ignore = "needs several minutes"]
fn cancelled_arrays_do_not_pile_up_in_memory_even_after_a_restart() {
    let cluster = Cluster::start();
    let idle = peak_mib(&cluster);
    let assert_lean = |stage: &str| {
        let growth = peak_mib(&cluster) - idle;
        println!("The peak had grown by {growth:.0} MiB {stage}.");
        assert!(growth < MAX_GROWTH_MIB, "{growth} MiB {stage}, from {idle} MiB");
    };
    let mut arrays = Vec::new();
    for round in 1..=4 {
        // Retry, because on a slow machine each submission is rejected after 30 s until the
        // previous array has been archived.
        let submit = || cluster.output(&["submit", "--hold", "--array", "1-100000", "--", "true"]);
        let mut tries = std::iter::repeat_with(submit).take(20);
        let output = tries.find(|output| !text(&output.stderr).contains("written to history"));
        let id = succeeded(output.expect("the queue makes room")).trim().to_owned();
        cluster.ok(&["cancel", &id]);
        arrays.push(id);
        assert_lean(&format!("after array {round}"));
    }
    for restart in 1..=2 {
        cluster.kill_daemons();
        cluster.ok(&["up", "--detach"]);
        // A usage report waits until every job has been read from the catalog.
        eventually("history is loaded", || cluster.output(&["usage"]).status.success());
        for id in &arrays {
            assert_eq!(number(&cluster.job(id)["array"]["failed"]), 100_000.0);
            assert_eq!(cluster.job(&format!("{id}_100000"))["state"], "cancelled");
        }
        assert_lean(&format!("after restart {restart}"));
    }
}
