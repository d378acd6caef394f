//! Checks a job's measured usage against the kernel's figures, and against what the program is
//! known to do.

use anthill_test_support::harness::{Cluster, MIB, eventually, number};
use serde_json::Value;

#[track_caller]
fn assert_cpu_matches_the_kernel(cluster: &Cluster, id: &str, at_least: f64) -> Value {
    let job = cluster.finished(id);
    let log = cluster.ok(&["logs", id]);
    let kernel: f64 = log.lines().map(|line| line["cpu ".len()..].parse::<f64>().unwrap()).sum();
    let ours = number(&job["usage"]["cpu_seconds"]);
    assert!(kernel >= at_least, "the workload used only {kernel} s: {job}");
    assert!(
        (ours - kernel).abs() <= (0.02 * kernel).max(0.02),
        "ours {ours} s, the kernel's {kernel} s"
    );
    job
}

fn usage(workload: &str, amount: &str) -> (f64, f64) {
    let cluster = Cluster::start();
    let job = cluster.finished(&cluster.submit_workload(&[], workload, amount));
    assert_eq!(job["state"], "completed", "{job}");
    let mib = |field: &str| number(&job["usage"][field]) / MIB;
    (mib("memory_peak_bytes"), mib("written_bytes"))
}

#[track_caller]
fn assert_peak(workload: &str, amount: &str, expected_mib: f64) {
    let (peak, _) = usage(workload, amount);
    assert!((peak / expected_mib - 1.0).abs() <= 0.1, "{peak} MiB, for {expected_mib}");
}

#[test]
fn cpu_of_a_busy_loop() {
    let cluster = Cluster::start();
    let id = cluster.submit_workload(&[], "spin", "3");
    let job = assert_cpu_matches_the_kernel(&cluster, &id, 3.0);
    let mean = number(&job["usage"]["cpu_seconds"]) / number(&job["elapsed_seconds"]);
    let series = &job["metrics"]["cpu_used_cores"];
    assert!((number(&series["avg"]) / mean - 1.0).abs() < 0.25, "the series disagree: {job}");
}

#[test]
fn cpu_of_2000_short_lived_children() {
    let cluster = Cluster::start();
    assert_cpu_matches_the_kernel(&cluster, &cluster.submit_workload(&[], "children", "2000"), 0.4);
}

#[test]
fn cpu_of_a_daemonised_child() {
    let cluster = Cluster::start();
    assert_cpu_matches_the_kernel(&cluster, &cluster.submit_workload(&[], "daemon", "1.5"), 1.5);
}

#[test]
fn cpu_of_a_50_ms_job() {
    let cluster = Cluster::start();
    assert_cpu_matches_the_kernel(&cluster, &cluster.submit_workload(&[], "spin", "0.05"), 0.05);
}

#[test]
fn cpu_of_two_jobs_side_by_side() {
    let cluster = Cluster::start();
    let [long, short] = ["3", "1"].map(|seconds| cluster.submit_workload(&[], "spin", seconds));
    let short = assert_cpu_matches_the_kernel(&cluster, &short, 1.0);
    let long = assert_cpu_matches_the_kernel(&cluster, &long, 3.0);
    let at = |job: &Value, field| job[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(long["nodes"], short["nodes"]);
    assert!(at(&short, "started_at") < at(&long, "ended_at"), "they did not overlap");
}

#[test]
fn memory_of_a_600_mib_spike_that_lasts_300_ms() {
    assert_peak("spike", "600", 600.0);
}

#[test]
fn memory_of_processes_that_peak_in_turn_is_not_their_sum() {
    assert_peak("take-turns", "100", 100.0);
}

#[test]
fn memory_of_processes_that_share_pages_is_not_their_sum() {
    assert_peak("share", "100", 100.0);
}

#[test]
fn memory_of_processes_that_peak_together_is_their_sum() {
    assert_peak("each-own", "40", 160.0);
}

#[test]
fn writing_a_1_gb_file_is_io_and_not_memory() {
    let (peak, written) = usage("write", "1000");
    assert!((1000.0..1020.0).contains(&written), "{written} MiB written");
    assert!(peak < MAX_MIB_BESIDE_A_FILE, "{peak} MiB needed");
}

/// The peak is an estimate, which can include some of a large file that is being written quickly.
const MAX_MIB_BESIDE_A_FILE: f64 = 70.0;

#[test]
fn a_mapped_file_is_not_memory() {
    let (peak, _) = usage("map", "200");
    assert!(peak < MAX_MIB_BESIDE_A_FILE, "{peak} MiB needed");
}

#[test]
#[ignore = "needs cgroups"]
fn a_file_mapped_between_two_checks_is_not_memory() {
    let (peak, _) = usage("map-briefly", "200");
    assert!(peak < MAX_MIB_BESIDE_A_FILE, "{peak} MiB needed");
}

#[test]
fn a_running_job_and_its_node_are_sampled() {
    let cluster = Cluster::start();
    let id = cluster.submit(&[], "sleep 600 & sleep 600 & wait");
    let latest =
        |query: &[&str]| cluster.points(query).into_iter().rev().find_map(|(_, value)| value);
    eventually("three processes show", || latest(&["processes", "--job", &id]) == Some(3.0));
    assert_eq!(latest(&["threads", "--job", &id]), Some(3.0));
    assert!(latest(&["memory_anon_bytes", "--job", &id]) > Some(0.0));
    for metric in [
        "cpu_used_cores",
        "cpu_core_used_ratio",
        "load1",
        "swap_used_bytes",
        "interface_sent_bytes_per_second",
    ] {
        assert!(latest(&[metric, "--node", "node-1"]).is_some(), "{metric}");
    }
    let memory = latest(&["memory_total_bytes"]).unwrap();
    assert_eq!(memory, number(&cluster.json(&["nodes"])[0]["hardware"]["memory_bytes"]));
}
