//! Checks a job's profile and peak memory against what the job really did.

use std::fs;
use std::path::{Path, PathBuf};

use anthill_test_support::harness::{
    Cluster, MIB, WORKLOAD, eventually, kill_and_wait, number, succeeded,
};
use serde_json::Value;

#[track_caller]
pub(crate) fn assert_near(ours: f64, truth: f64, tolerance: f64, job: &Value) {
    assert!((ours / truth - 1.0).abs() <= tolerance, "{ours}, where the truth is {truth}: {job}");
}

pub(crate) fn sampled_seconds(time: &Value) -> f64 {
    time["sampled"].as_object().unwrap().values().map(number).sum()
}

#[test]
#[ignore = "needs perf_event_open"]
fn work_weighs_the_same_before_and_after_the_sampler_slows_down() {
    let cluster = Cluster::start();
    let job = cluster.finished(&cluster.submit_workload(&[], "two-phases", "0.8"));
    assert_near(sampled_seconds(&job["time"]), number(&job["usage"]["cpu_seconds"]), 0.05, &job);
    assert_near(number(&job["time"]["sampled"]["kernel_seconds"]), 2.0 * 0.8, 0.15, &job);
    assert_near(number(&job["time"]["sampled"]["program_seconds"]), 5.0 * 0.8, 0.08, &job);
    // The series lack the job's last second or two.
    let points = cluster.points(&["cpu_program_cores", "--job", "1"]);
    let in_series: f64 = points.iter().filter_map(|(_, cores)| *cores).sum();
    assert!((0.5..4.4).contains(&in_series), "{points:?}");
}

/// Runs `script`, which must use 200 MiB for a moment, then create the file `ticks` and wait for
/// `go`.
#[track_caller]
fn assert_running_peak_has_the_spike(script: &str) {
    let cluster = Cluster::start();
    let id = cluster.submit(&[], &format!("W='{}'; {script}", *WORKLOAD));
    eventually("the spike is over", || cluster.path("ticks").exists());
    let peak_mib = |of: &Value| of["memory_peak_bytes"].as_f64().unwrap_or(0.0) / MIB;
    eventually("the job and the queue show the spike", || {
        let top = cluster.json(&["top"]);
        let job = cluster.job(&id);
        let listed = cluster.json(&["jobs"]);
        let from_api: Value = serde_json::from_str(&cluster.get("/api/v1/jobs")).unwrap();
        let shown = [&job["usage"], &job["ranks"][0], &top["jobs"][0]["usage"]];
        let in_lists = [&listed[0]["usage"], &from_api[0]["usage"]];
        shown.into_iter().chain(in_lists).all(|usage| (195.0..220.0).contains(&peak_mib(usage)))
    });
    cluster.write("go", "");
    let job = cluster.finished(&id);
    assert_near(peak_mib(&job["usage"]), 200.0, 0.1, &job);
}

#[test]
fn a_running_jobs_peak_has_a_spike_between_samples() {
    assert_running_peak_has_the_spike("$W blip 200");
}

#[test]
fn a_rank_that_mpirun_started_has_its_spike_too() {
    assert_running_peak_has_the_spike("PMI_RANK=0 $W blip 200; true");
}

#[test]
#[ignore = "needs cgroups"]
fn a_running_jobs_peak_has_the_spike_of_a_process_that_has_ended() {
    assert_running_peak_has_the_spike(
        "mkdir done; touch done/go; sleep 5; (cd done; $W blip 200); $W tick ticks; true",
    );
}

#[test]
fn beside_parallel_file_systems_their_files_count_as_io_and_pipes_do_not() {
    let cluster = Cluster::stopped();
    for module in ["lustre", "mmfs26", "beegfs"] {
        cluster.replace(&format!("root/sys/module/{module}/version"), "2.15");
    }
    // This file is cached, so the kernel does not count reading it as I/O, just as for a file on
    // GPFS.
    cluster.replace("gpfs/input", vec![1; 32 << 20]);
    let gpfs = cluster.path("gpfs").canonicalize().unwrap();
    cluster.replace("root/proc/self/mounts", format!("fs0 {} gpfs rw 0 0\n", gpfs.display()));
    let mut up = cluster.command(&["up", "--detach", "--port", "0", "--cpus", "4"]);
    succeeded(up.env("ANTHILL_HARDWARE_ROOT", cluster.path("root")).output().unwrap());

    let script = format!("cd gpfs; '{}' copy 32 <input | cat | cat | wc -c", *WORKLOAD);
    let job = cluster.finished(&cluster.submit(&[], &script));
    assert_eq!(cluster.ok(&["logs", "1"]).trim(), (32 << 20).to_string());
    let mib = |field: &str| number(&job["usage"][field]) / MIB;
    assert_near(mib("read_bytes"), 32.0, 0.2, &job);
    assert!(mib("written_bytes") < 1.0, "{job}");
}

/// A cgroup with a memory limit, which stands in for a node's memory.
struct SmallNode(PathBuf);

impl SmallNode {
    fn new(bytes: u64) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (parent, limits) = match own.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, path)) => (
                format!("/sys/fs/cgroup/memory{path}"),
                [("memory.limit_in_bytes", bytes), ("memory.swappiness", 0)],
            ),
            None => ("/sys/fs/cgroup".into(), [("memory.max", bytes), ("memory.swap.max", 0)]),
        };
        let node = Self(Path::new(&parent).join(format!("small-node-{}", std::process::id())));
        fs::create_dir(&node.0).unwrap();
        for (file, value) in limits {
            fs::write(node.0.join(file), value.to_string()).unwrap();
        }
        node
    }
}

impl Drop for SmallNode {
    fn drop(&mut self) {
        let dir = self.0.to_str().unwrap();
        let _ = std::process::Command::new("find").args([dir, "-type", "d", "-delete"]).status();
    }
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_job_killed_for_the_nodes_lack_of_memory_is_not_blamed_for_its_limit() {
    let node = SmallNode::new(300 << 20);
    let cluster = Cluster::start();
    kill_and_wait(cluster.pid("nodes"));
    let restart = format!(
        "echo $$ >'{}/cgroup.procs'; exec $ANTHILL agent --local $ANTHILL_DIR/node-1 2>agent.log",
        node.0.display()
    );
    let mut agent = cluster.shell(&restart).spawn().unwrap();
    let hog = format!("echo 1000 >/proc/self/oom_score_adj; exec '{}' hog 500", *WORKLOAD);
    let [innocent, greedy] =
        ["1G", "64M"].map(|limit| cluster.finished(&cluster.submit(&["--mem", limit], &hog)));
    for (job, cause, advice) in [
        (innocent, "node-1 ran out of memory, though the job was below its limit", "Run it again"),
        (greedy, "at its memory limit of 64 MiB", "--mem 128M"),
    ] {
        assert_eq!(job["state"], "out_of_memory", "{job}");
        assert!(job["reason"].as_str().unwrap().contains(cause), "{job}");
        assert!(job["findings"][0]["advice"].as_str().unwrap().contains(advice), "{job}");
    }
    drop(cluster);
    agent.wait().unwrap();
}
