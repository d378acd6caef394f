//! Disaster recovery: losing a majority permanently, and restoring from a backup.

use std::fs;

use anthill_test_support::enrolled::{DEFAULT_AGENT_CONFIG, EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{
    Cluster, eventually, let_seconds_pass, now, refused, seconds_within, succeeded, text,
};

#[test]
fn a_survivor_goes_on_alone_and_no_job_runs_twice() {
    let mut site = EnrolledCluster::new(3, 1);
    let n1 = site.on("n1");
    let since = now();
    let running = site.start_long_job("n1");
    let waiting = n1.submit(&["--cpus", "4", "--name", "waiting"], LONG_JOB);
    site.on("c3").await_state(&waiting, "pending");
    site.on("c3").refuses("recover --yes", 1, "is still running");
    for collector in ["c1", "c2"].iter() {
        site.kill(collector);
    }
    site.await_status("c3", "it has no quorum", |status| status["quorum"] == false);
    site.on("c3").refuses("submit -- true", 1, "no quorum");
    site.on("c3").refuses("submit --dry-run -- true", 1, "no quorum");

    let c3 = site.on("c3");
    c3.refuses("recover", 1, "run it with --yes");
    c3.refuses("recover --yes", 1, "stop it first");
    site.kill("c3");
    c3.ok(&["recover", "--yes"]);
    site.start("c3");
    site.await_health();
    let seconds = seconds_within(since, now() - 1.0);
    site.scratch.write("go", "");
    assert_eq!(n1.finished(&running)["state"], "completed");

    // The lost majority returns after all, with a quorum and a queue of its own.
    for machine in ["c3", "n1"].iter() {
        site.kill(machine);
    }
    for collector in ["c1", "c2"].iter() {
        site.start(collector);
    }
    site.await_status("c1", "it has a quorum", |status| status["quorum"] == true);
    let seed = site.on("c1").address();
    site.configure("n1", &format!("[agent]\n{DEFAULT_AGENT_CONFIG}\ncollectors = [{seed:?}]\n"));
    site.start("n1");
    eventually("the agent has turned them down", || {
        site.log("n1").contains("dropped from the cluster")
    });
    site.start("c3");
    assert!(site.exited("c1") && site.exited("c2"));
    site.await_health();

    assert!(
        n1.job(&waiting)["reason"]
            .as_str()
            .unwrap()
            .starts_with("held since the queue was recovered")
    );
    assert_eq!(site.starts("waiting"), 0);
    n1.ok(&["release", &waiting]);
    assert_eq!(n1.finished(&waiting)["state"], "completed");
    assert_eq!([site.starts("n1"), site.starts("waiting")], [1, 1]);
    assert!(n1.submit(&[], "true").ends_with("000001"));

    for collector in ["c1", "c2"].iter() {
        site.add(collector, "c3", &["--role", "collector"]);
    }
    site.await_health();
    assert_eq!(site.on("c1").missing_samples("n1", &seconds), [0; 0]);
}

#[test]
fn a_restored_cluster_has_its_history_and_its_nodes_and_starts_nothing_again() {
    let mut site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let since = now();
    let finished = c1.submit(&[], "sleep 2");
    c1.finished(&finished);
    let running = c1.submit(
        &["--cpus", "4", "--name", "running"],
        "echo running >>starts; until [ -e next ]; do sleep 0.1; done",
    );
    let waiting = c1.submit(&["--name", "waiting"], LONG_JOB);
    eventually("the job has started", || site.starts("running") == 1);
    let seconds = seconds_within(since, let_seconds_pass(2.0) - 1.0);
    let job = c1.job(&finished);
    c1.ok(&["backup", "backup"]);

    // Everything from here on is lost with the collector.
    site.scratch.write("next", "");
    c1.finished(&running);
    c1.submit(&["--name", "unknown"], &format!("{LONG_JOB}; echo finished >>starts"));
    eventually("the jobs have started", || site.starts("waiting") + site.starts("unknown") == 2);
    c1.refuses("restore backup", 1, "this machine has a collector already");
    assert!(
        refused(site.enrolling("c2", &["restore", "backup", "--name", "c2"]), 1)
            .contains("c1 is still running")
    );
    succeeded(site.enrolling("c2", &["restore", "backup", "--name", "c2", "--drill"]));
    site.kill("c1");
    fs::remove_dir_all(site.scratch.path("c1")).unwrap();

    let whole = fs::read(site.scratch.path("backup")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() - 100] ^= 1;
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], "truncated"),
        (&flipped, "damaged"),
        (b"#!/bin/sh", "not a backup"),
    ] {
        site.scratch.write("bad", bytes);
        c1.refuses("restore bad --name c1", 1, cause);
    }
    c1.ok(&["restore", "backup", "--name", "c1"]);
    site.start("c1");
    site.await_health();

    assert_eq!(c1.job(&finished), job);
    assert_eq!(c1.missing_samples("n1", &seconds), [0; 0]);
    assert_eq!(
        c1.finished(&running)["reason"],
        "its outcome was lost when the queue was recovered"
    );
    c1.await_state(&waiting, "running");
    site.scratch.write("go", "");
    assert_eq!(c1.finished(&waiting)["state"], "completed");
    eventually("the unknown job has been left to finish", || site.starts("finished") == 1);
    assert_eq!(["running", "waiting", "unknown"].map(|name| site.starts(name)), [1; 3]);
    assert!(c1.ok(&["admin", "log"]).contains("took a backup"));

    // A second restore of the backup knows nothing of the first restore's jobs, and leaves them
    // alone.
    let later = c1.submit(
        &[],
        "echo later >>starts; until [ -e last ]; do sleep 0.1; done; echo over >>starts",
    );
    eventually("the job has started", || site.starts("later") == 1);
    site.kill("c1");
    fs::remove_dir_all(site.scratch.path("c1")).unwrap();
    c1.ok(&["restore", "backup", "--name", "c1"]);
    site.start("c1");
    site.await_health();
    let next = c1.submit(&[], "true");
    assert!(next != later && c1.finished(&next)["state"] == "completed");
    site.scratch.write("last", "");
    eventually("it has been left to finish", || site.starts("over") == 1);
}

#[test]
fn a_local_cluster_is_restored_elsewhere_and_outlasts_wiped_collectors() {
    let cluster = Cluster::start_with(&["--collectors", "3"]);
    let copy = Cluster::stopped();
    let id = cluster.submit(&[], "sleep 1");
    let usage = cluster.finished(&id)["usage"].take();
    cluster.ok(&["down"]);
    fs::remove_dir_all(cluster.path("cluster/collector-1")).unwrap();
    let backup = cluster.output(&["backup", "-"]);
    copy.write("backup", &backup.stdout);
    succeeded(backup);

    copy.ok(&["restore", "backup"]);
    copy.ok(&["up", "--detach", "--port", "0"]);
    assert_eq!(copy.json(&["status"])["survives_failure"], true);
    copy.ok(&["down"]);
    for lost in ["collector-1", "collector-2"] {
        fs::remove_dir_all(copy.path("cluster").join(lost)).unwrap();
    }
    copy.refuses("recover --yes --collector collector-1", 1, "has lost its copy of the queue");
    copy.ok(&["recover", "--yes", "--collector", "collector-3"]);
    copy.ok(&["up", "--detach"]);
    assert_eq!(copy.json(&["job", &id, "--collector", "collector-1"])["usage"], usage);
    assert_eq!(copy.finished(&copy.submit(&[], "true"))["state"], "completed");
}

#[test]
fn a_lone_collector_that_loses_its_log_keeps_its_history_and_reuses_no_id() {
    let mut site = EnrolledCluster::new(1, 1);
    let id = site.start_long_job("n1");
    let c1 = site.on("c1");
    eventually("the job has samples", || {
        let points = c1.points(&["memory_used_bytes", "--job", &id]);
        points.iter().filter(|(_, bytes)| bytes.is_some()).count() >= 3
    });
    site.stop("c1");
    fs::remove_dir_all(site.dir("c1").join("data/raft")).unwrap();
    site.spawn("c1");
    assert!(!site.exited("c1") && site.log("c1").contains("recover --yes --without-queue"));
    let recovered = c1.output(&["recover", "--yes", "--without-queue"]);
    assert!(text(&recovered.stderr).contains("all partitions, accounts, limits and reservations"));
    site.start("c1");
    site.await_health();
    assert_eq!(c1.finished(&id)["reason"], "its outcome was lost when the queue was recovered");
    let usage = c1.json(&["usage", "--by", "job"]);
    assert_eq!(usage[0]["key"], *id, "{usage}");
    for figure in ["cpu_seconds_allocated", "memory_peak_bytes"] {
        assert!(usage[0][figure].as_f64() > Some(1.0), "{figure}: {usage}");
    }
    assert_eq!(c1.json(&["jobs", "--state", "node_fail"])[0]["id"], *id);
    let next = c1.submit(&[], "true");
    assert!(next.ends_with("000001") && c1.finished(&next)["state"] == "completed");
    assert_eq!(anthill_agent::jobs::watchdog::running_jobs(&site.dir("n1")), 1);
}
