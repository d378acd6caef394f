//! Jobs' resource limits, and the cleanup after a job.

use std::path::Path;

use anthill_test_support::harness::{Cluster, MIB, WORKLOAD, is_alive, kill_and_wait, number};

#[test]
fn a_job_killed_at_its_memory_limit_ends_out_of_memory() {
    let cluster = Cluster::start();
    let job = cluster.finished(&cluster.submit_workload(&["--mem", "64M"], "hog", "300"));
    assert_eq!((&job["state"], &job["exit_code"]), (&"out_of_memory".into(), &137.into()), "{job}");
    assert_eq!(job["findings"][0]["kind"], "out_of_memory");
    assert!(number(&job["usage"]["memory_peak_bytes"]) > 50.0 * MIB, "{job}");
}

#[test]
fn a_script_that_carries_on_after_a_child_is_killed_for_memory_ends_too() {
    let cluster = Cluster::start();
    let job = cluster.finished(
        &cluster.submit(&["--mem", "64M"], &format!("'{}' hog 300; sleep 600", *WORKLOAD)),
    );
    assert_eq!(job["state"], "out_of_memory", "{job}");
}

#[test]
fn page_cache_does_not_count_against_the_memory_limit() {
    let cluster = Cluster::start();
    let job = cluster.finished(&cluster.submit_workload(&["--mem", "64M"], "write", "200"));
    assert_eq!(job["state"], "completed", "{job}");
}

#[test]
fn the_time_limit_sends_sigterm_and_then_sigkill() {
    let cluster = Cluster::start();
    let polite =
        cluster.submit(&["--time", "2s"], "trap 'echo saved; exit 0' TERM; sleep 600 & wait");
    let deaf = cluster.submit(&["--time", "2s"], "trap '' TERM; sleep 600");
    for (id, exit_code) in [(&polite, 0), (&deaf, 137)] {
        let job = cluster.finished(id);
        assert_eq!((&job["state"], &job["exit_code"]), (&"timeout".into(), &exit_code.into()));
        assert!(number(&job["elapsed_seconds"]) >= 2.0, "{job}");
    }
    assert_eq!(cluster.ok(&["logs", &polite]), "saved\n");
}

#[test]
#[ignore = "needs cgroups"]
fn the_cpu_limit_holds_a_job_that_named_one() {
    let cluster = Cluster::start();
    let job = cluster.finished(&cluster.submit_workload(&["--cpus", "1"], "spin-twice", "2"));
    let cores = number(&job["usage"]["cpu_seconds"]) / number(&job["elapsed_seconds"]);
    assert!(cores < 1.1, "{job}");

    let quotas = |options: &[&str]| {
        let id = cluster.submit(
            options,
            "cat /proc/self/cgroup >in-$ANTHILL_JOB_ID; echo $$ >pid-$ANTHILL_JOB_ID; sleep 600",
        );
        cluster.pid_in(&format!("pid-{id}"));
        let cgroups = cgroups_left(&cluster.read(&format!("in-{id}")));
        let files = cgroups
            .iter()
            .flat_map(|dir| ["cpu.max", "cpu.cfs_quota_us"].map(|file| format!("{dir}/{file}")));
        files.filter_map(|file| std::fs::read_to_string(file).ok()).collect::<String>()
    };
    assert!(quotas(&["--cpus", "2"]).starts_with("200000"));
    assert!(["max 100000\n", "-1\n"].contains(&quotas(&[]).as_str()));
}

/// Returns the cgroups that a job's copy of `/proc/self/cgroup` names, and that still exist.
fn cgroups_left(membership: &str) -> Vec<String> {
    let lines = membership.lines().filter(|line| line.contains("/anthill-"));
    let paths = lines.map(|line| line.split_once(':').unwrap().1.replace(':', ""));
    let candidates = paths.flat_map(|path| {
        ["/sys/fs/cgroup/", "/sys/fs/cgroup/unified"].map(|root| format!("{root}{path}"))
    });
    candidates.filter(|path| Path::new(path).exists()).collect()
}

const STRAYS: &str = "cat /proc/self/cgroup >membership
    sleep 600 & echo $! >child
    (setsid sh -c 'trap \"\" TERM HUP; echo $$ >daemon; exec sleep 600' &)
    until [ -s daemon ]; do sleep 0.1; done";

#[track_caller]
fn assert_no_strays(cluster: &Cluster) {
    assert!(!is_alive(cluster.pid_in("child")) && !is_alive(cluster.pid_in("daemon")));
    assert_eq!(cgroups_left(&cluster.read("membership")), [""; 0]);
}

#[test]
fn what_a_script_leaves_running_is_killed() {
    let cluster = Cluster::start();
    assert_eq!(cluster.finished(&cluster.submit(&[], STRAYS))["state"], "completed");
    assert_no_strays(&cluster);
}

#[test]
fn a_killed_supervisor_leaves_nothing_behind() {
    let cluster = Cluster::start();
    let id = cluster.submit(&[], &format!("{STRAYS}; echo $PPID >supervisor; wait"));
    let supervisor = cluster.pid_in("supervisor");
    let has_cgroups = cluster.job(&id)["containment"] != "process_tree";
    assert_eq!(!cgroups_left(&cluster.read("membership")).is_empty(), has_cgroups);
    kill_and_wait(supervisor);
    assert_eq!(cluster.finished(&id)["state"], "node_fail");
    assert_no_strays(&cluster);
}

#[test]
fn down_stops_jobs_even_when_the_daemons_are_dead() {
    let cluster = Cluster::start();
    let id = cluster.submit(&[], &format!("{STRAYS}; wait"));
    cluster.pid_in("daemon");
    cluster.kill_daemons();
    cluster.ok(&["down"]);
    assert_no_strays(&cluster);
    assert_eq!(cluster.finished(&id)["state"], "cancelled");
}
