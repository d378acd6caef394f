//! Triggers each finding with a real program that has that fault. Most of these tests need two idle
//! cores, so `tests/system/run` runs them one at a time. The finding about GPUs is tested in
//! `archives`, and those that name functions in `programs`.

use anthill_test_support::harness::{Cluster, WORKLOAD, eventually, number};
use serde_json::Value;

const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --mca pml ob1";

fn submit(cluster: &Cluster, options: &str, script: &str) -> String {
    let mpi = std::env::var("ANTHILL_TEST_MPI").unwrap_or_default();
    let script = format!("A='{}' W='{}' MPI='{mpi}'; {script}", Cluster::binary(), *WORKLOAD);
    cluster.submit(&options.split_whitespace().collect::<Vec<_>>(), &script)
}

fn run(cluster: &Cluster, options: &str, script: &str) -> Value {
    cluster.finished(&submit(cluster, options, script))
}

fn warnings(job: &Value) -> Vec<&str> {
    let all = job["findings"].as_array().unwrap().iter();
    all.filter(|one| one["severity"] != "hint").map(|one| one["kind"].as_str().unwrap()).collect()
}

/// Returns the job's finding of this kind, after checking that it is complete and that its advice
/// contains `advice`.
#[track_caller]
fn expect_finding<'a>(job: &'a Value, kind: &str, advice: &str) -> &'a Value {
    let finding = job["findings"].as_array().unwrap().iter().find(|one| one["kind"] == kind);
    let finding = finding.unwrap_or_else(|| panic!("no {kind} in {job}"));
    assert!(finding["advice"].as_str().unwrap().contains(advice), "{finding}");
    assert!(!finding["evidence"].as_object().unwrap().is_empty(), "{finding}");
    assert!(finding["nodes"][0].is_string(), "{finding}");
    assert!(finding["from"].is_string() && finding["to"].is_string(), "{finding}");
    finding
}

/// Like `expect_finding`, but also checks that the job has no other warning.
#[track_caller]
fn expect_only_finding<'a>(job: &'a Value, kind: &str, advice: &str) -> &'a Value {
    assert_eq!(warnings(job), [kind], "{job}");
    expect_finding(job, kind, advice)
}

#[test]
fn advice_is_within_the_partitions_limit_and_in_the_jobs_notation() {
    let cluster = Cluster::start();
    cluster.ok(&["partition", "set", "default", "--max-time", "45s"]);
    let job = run(&cluster, "--time 1s", "sleep 60");
    expect_only_finding(&job, "out_of_time", "--time 45s.");
    let summary = cluster.ok(&["job", job["id"].as_str().unwrap()]);
    assert!(summary.contains("[critical] The job was stopped"), "{summary}");

    cluster.ok(&["partition", "set", "default", "--max-time", "5h"]);
    let id = cluster.run_slurm("sbatch --parsable --time 300 --wrap true");
    expect_finding(&cluster.finished(id.trim()), "time_overrequested", "--time 00:01:00");
}

#[test]
fn a_job_is_compared_with_its_earlier_runs() {
    let cluster = Cluster::start();
    let sleep = |seconds: f64| {
        cluster.write("seconds", seconds.to_string());
        run(&cluster, "--name nightly", "sleep $(cat seconds)")
    };
    let usual = [0.0; 2].map(|seconds| number(&sleep(seconds)["elapsed_seconds"]));
    let slow = sleep(3.0 + 2.0 * usual[0].max(usual[1]));
    eventually("the earlier runs are found", || {
        let job = cluster.job(slow["id"].as_str().unwrap());
        job["findings"].to_string().contains("where its last 2 runs")
    });
}

#[test]
#[ignore = "needs a quiet machine and MPI"]
fn healthy_programs_get_no_warning() {
    let cluster = Cluster::start();
    for (options, script) in [
        ("--cpus 1 --mem 200M --time 2m", "$W threads 1"),
        ("--cpus 2", "$W threads 2"),
        ("--tasks 2", "$A run -- $MPI.mpich skew 1"),
        ("--tasks 2", &format!("{OPEN_MPI} $MPI.openmpi skew 1")),
    ] {
        let job = run(&cluster, options, script);
        assert!(job["state"] == "completed" && warnings(&job).is_empty(), "{script}: {job}");
        let sampled = number(&job["time"]["sampled"]["program_seconds"]);
        assert!(sampled > 0.7 * number(&job["usage"]["cpu_seconds"]), "{script}: {job}");
    }
}

#[test]
#[ignore = "needs a quiet machine and MPI"]
fn over_requesting_and_stalled_jobs_are_found() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "16"]);
    let [stuck, idle, serial] = [
        ("", "$W spin 0.5; $W write 1; mkfifo never; timeout 13 cat never; true"),
        ("--cpus 4", "for n in 1 2 3 4 5 6; do $W spin 0.1; sleep 1; done"),
        ("--cpus 4 --mem 2G --time 5h", "$W threads 1"),
    ]
    .map(|(options, script)| submit(&cluster, options, script));
    expect_only_finding(&cluster.finished(&idle), "idle_cpus", "--cpus 1");
    let job = cluster.finished(&serial);
    let advice =
        expect_only_finding(&job, "serial_on_many_cores", "--cpus 1")["advice"].as_str().unwrap();
    assert!(cluster.ok(&["job", &serial]).contains(advice));
    expect_finding(&job, "memory_overrequested", "--mem ");
    expect_finding(&job, "time_overrequested", "--time 1m");

    let job = run(&cluster, "--nodes 2", "$W spin 4");
    assert_eq!(expect_finding(&job, "idle_node", "--nodes 1")["nodes"][0], job["nodes"][1]);
    let job = cluster.finished(&stuck);
    let idle_seconds =
        number(&expect_only_finding(&job, "stalled", "look for")["evidence"]["idle_seconds"]);
    assert!((10.0..=14.0).contains(&idle_seconds), "{job}");
}

#[test]
#[ignore = "needs a quiet machine and MPI"]
fn jobs_that_run_short_of_memory_or_time() {
    let cluster = Cluster::start();
    let leak = submit(&cluster, "", "$W leak 10");
    expect_only_finding(&run(&cluster, "--mem 100M", "$W hog 300"), "out_of_memory", "--mem 256M");
    expect_only_finding(&run(&cluster, "--time 2s", "sleep 60"), "out_of_time", "--time ");
    let job = cluster.finished(&leak);
    let rate =
        number(&expect_finding(&job, "memory_growth", "--mem ")["evidence"]["bytes_per_second"]);
    assert!((10e6..25e6).contains(&rate), "{job}");
}

#[test]
#[ignore = "needs a quiet machine and MPI"]
fn jobs_that_wait_for_a_cpu_or_a_disk() {
    let cluster = Cluster::start();
    let job = run(&cluster, "--cpus 1", "taskset -c 0 $W threads 4");
    expect_only_finding(&job, "oversubscribed", "--cpus 4");
    assert!(number(&job["time"]["cpu_wait_seconds"]) > 12.0, "{job}");

    let mut stranger = cluster.shell(&format!("exec taskset -c 0 {} threads 1", *WORKLOAD));
    let mut stranger = stranger.spawn().unwrap();
    let job = run(&cluster, "", "taskset -c 0 $W threads 1");
    stranger.wait().unwrap();
    expect_finding(&job, "noisy_neighbour", "--exclusive");
    assert!(warnings(&job).is_empty(), "{job}");

    let job = run(&cluster, "", "$W sync 6");
    let kinds = warnings(&job);
    assert!(kinds == ["io_bound"] || kinds == ["small_io"], "{job}");
    expect_finding(&job, kinds[0], "sync");
    let [own, others] = ["", "others_"]
        .map(|whose| number(&job["metrics"][format!("{whose}io_written_bytes_per_second")]["avg"]));
    assert!(others < 0.25 * own, "{job}");
}

#[test]
#[ignore = "needs a quiet machine and MPI"]
fn each_ranks_share_in_mpi_is_what_it_measures_and_the_slow_one_is_named() {
    let cluster = Cluster::start();
    for launch in [
        "$A run -- $MPI.mpich",
        "UCX_TLS=tcp,self MPIR_CVAR_NOLOCAL=1 mpirun.mpich $MPI.mpich",
        &format!("{OPEN_MPI} --mca btl vader,self $MPI.openmpi"),
        &format!("{OPEN_MPI} --mca btl tcp,self --mca btl_tcp_if_include lo $MPI.openmpi"),
    ] {
        let job = run(&cluster, "--tasks 2", &format!("{launch} skew 4"));
        let log = cluster.ok(&["logs", job["id"].as_str().unwrap()]);
        for (rank, expected) in [(0, 0.6..0.85), (1, 0.0..0.15)] {
            let line = log.lines().find_map(|line| line.strip_prefix(&format!("share {rank} ")));
            let truth: f64 = line.unwrap_or_else(|| panic!("{launch}: {log}")).parse().unwrap();
            let ours = number(&job["ranks"][rank]["mpi_fraction"]);
            println!("{launch}: rank {rank} measured {truth:.3}, and was given {ours:.3}");
            assert!(expected.contains(&truth) && (ours - truth).abs() < 0.1, "{job}\n{log}");
        }
        assert_eq!(expect_only_finding(&job, "rank_imbalance", "rank 1 ")["evidence"]["rank"], 1.0);
    }
}

#[test]
#[ignore = "needs a quiet machine and MPI"]
fn mpi_bound_ranks_and_a_launcher_mismatch_are_found() {
    let cluster = Cluster::start();
    let id = submit(&cluster, "--tasks 2", "$A run -- $MPI.mpich chatter 4");
    eventually("it is found while the job runs", || warnings(&cluster.job(&id)) == ["mpi_bound"]);
    expect_only_finding(&cluster.finished(&id), "mpi_bound", "--tasks 1");
    for (script, advice) in [
        (&*format!("{OPEN_MPI} $MPI.mpich work 1"), "MPICH's mpirun"),
        ("OMPI_ALLOW_RUN_AS_ROOT=1 mpirun.mpich $MPI.openmpi work 1", "Open MPI's mpirun"),
        ("$MPI.mpich work 1", "--tasks 1"),
    ] {
        expect_finding(&run(&cluster, "--tasks 2", script), "mpi_launcher_mismatch", advice);
    }
}
