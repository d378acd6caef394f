//! Real applications, unmodified, on two nodes in network namespaces. Their scripts are in
//! `tests/applications/two_nodes`, and `tests/system/run` installs them and sets these variables:
//!
//! | Variable | Names |
//! |---|---|
//! | `ANTHILL_TEST_OPENMPI5` | An installation of Open MPI 5, with LAMMPS and a Python that has mpi4py |
//! | `ANTHILL_TEST_MPICH5` | An installation of MPICH 5 |
//! | `ANTHILL_TEST_APPTAINER` | An installation of Apptainer |
//! | `ANTHILL_TEST_SPARK` | A Python environment that has pyspark |
//! | `ANTHILL_TEST_TORCH` | A Python that has PyTorch |

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, number, succeeded};
use anthill_test_support::namespaces::Network;
use anthill_test_support::profiling::share_with_frame;
use serde_json::Value;

use crate::mpi::assert_attributed;
use crate::sampling::assert_near;

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");

fn installed(name: &str) -> String {
    let variable = format!("ANTHILL_TEST_{name}");
    std::env::var(&variable).unwrap_or_else(|_| panic!("{variable} is not set"))
}

fn two_nodes() -> (EnrolledCluster, Cluster) {
    let site = EnrolledCluster::empty(Some(Network::create())).with(1, 2);
    let cluster = site.on("n1");
    cluster.run_slurm(&format!(
        "cp '{TESTS}'/applications/melt.in '{TESTS}'/applications/two_nodes/* ."
    ));
    (site, cluster)
}

/// Builds `tests/mpi.c` as `program`, against an installation of MPI.
fn build_mpi(cluster: &Cluster, installation: &str, program: &str) {
    let at = installed(installation);
    cluster.run_slurm(&format!(
        "cc -O1 -g -o {program} '{TESTS}/mpi.c' -I'{at}/include' -L'{at}/lib' -Wl,-rpath,'{at}/lib' -lmpi"
    ));
}

fn sbatch(cluster: &Cluster, tasks: u32, command: &str) -> String {
    cluster.write("job.sh", format!("#!/bin/sh\n#SBATCH -N 2 -n {tasks} -t 5\n{command}\n"));
    cluster.run_slurm("sbatch --parsable job.sh")
}

/// Waits for a job, which must complete with no warning, and returns it with its log. The nodes
/// share a machine, so a finding about a noisy neighbour is correct, and is allowed.
#[track_caller]
fn healthy(cluster: &Cluster, id: &str) -> (Value, String) {
    completed(cluster, id, &["noisy_neighbour"])
}

/// Like [`healthy`], but allows the warnings that are true of this job.
#[track_caller]
fn completed(cluster: &Cluster, id: &str, true_warnings: &[&str]) -> (Value, String) {
    // Wait here first, because the harness's own wait could time out.
    cluster.output(&["wait", id]);
    let job = cluster.finished(id);
    let log = cluster.ok(&["logs", id]);
    assert_eq!(job["state"], "completed", "{job}\n{log}");
    println!("{}{}", cluster.ok(&["job", id]), cluster.ok(&["profile", id]));
    let findings = job["findings"].as_array().unwrap().iter();
    let warnings = findings.filter(|it| {
        it["severity"] != "hint" && true_warnings.iter().all(|kind| it["kind"] != *kind)
    });
    assert_eq!(Vec::from_iter(warnings), [&Value::Null; 0]);
    (job, log)
}

/// Compares a job's CPU time with the total of the lines `cpu SECONDS` that it printed.
#[track_caller]
fn assert_cpu_as_printed(job: &Value, log: &str) {
    let printed = log.lines().filter_map(|line| line.strip_prefix("cpu ")?.parse::<f64>().ok());
    let printed: f64 = printed.sum();
    let measured = number(&job["usage"]["cpu_seconds"]);
    println!("the job used {measured:.1} s of CPU, and its processes counted {printed:.1} s");
    assert_near(measured, printed, 0.05, job);
}

/// The share of a job's CPU time that is in functions whose names contain `part`, or their callees.
fn share_under(cluster: &Cluster, id: &str, part: &str) -> f64 {
    let stacks = cluster.folded_stacks(id).into_iter();
    let under = stacks.filter(|(frames, _)| frames.iter().any(|frame| frame.contains(part)));
    under.map(|(_, share)| share).sum()
}

#[test]
#[ignore = "needs root and real applications"]
fn srun_starts_lammps_under_open_mpi_5() {
    let (_site, cluster) = two_nodes();
    let lmp = format!("{}/bin/lmp", installed("OPENMPI5"));
    let id = sbatch(&cluster, 2, &format!("srun '{lmp}' -in melt.in -var seconds 8 -log none"));
    let (job, log) = healthy(&cluster, &id);
    assert_eq!(log.matches(" on 2 procs for ").count(), 1, "{log}");
    assert_eq!([&job["ranks"][0]["node"], &job["ranks"][1]["node"]], ["n1", "n2"]);
    assert_eq!(job["mpi"], "open_mpi");
    assert!(share_under(&cluster, &id, "PairLJCut") > 0.1);
}

#[test]
#[ignore = "needs root and real applications"]
fn mpi4py_finds_its_ranks_and_those_on_its_node() {
    let (site, cluster) = two_nodes();
    let python = format!("{}/bin/python", installed("OPENMPI5"));
    let expected = [(0, "n1"), (1, "n1"), (2, "n2"), (3, "n2")]
        .map(|(rank, node)| format!("{rank} of 4, with 2 on {node}, sums to 6"));
    let id = sbatch(&cluster, 4, &format!("srun '{python}' reduce.py"));
    let script = cluster.path("reduce.py").display().to_string();
    let run = ["run", "--nodes", "2", "--tasks", "4", "--", &python, &script];
    for output in
        [healthy(&cluster, &id).1, succeeded(site.on_network("c1", &run).output().unwrap())]
    {
        assert!(expected.iter().all(|line| output.contains(line)), "{output}");
    }
}

#[test]
#[ignore = "needs root and real applications"]
fn mpich_5_and_open_mpi_5_start_directly_and_through_mpirun() {
    let (_site, cluster) = two_nodes();
    for (installation, options) in [("MPICH5", ""), ("OPENMPI5", "--allow-run-as-root")] {
        build_mpi(&cluster, installation, "program");
        let mpirun = format!("'{}/bin/mpirun' {options}", installed(installation));
        for launcher in ["srun", &mpirun] {
            let script = format!("UCX_TLS=tcp,self {launcher} ./program work 1");
            assert_attributed(&cluster, &sbatch(&cluster, 2, &script), 2);
        }
    }
    let job = cluster.finished(&sbatch(&cluster, 4, "srun ./program crash 3"));
    assert_eq!(job["reason"], "rank 3 on n2 was killed by SIGSEGV");
}

#[test]
#[ignore = "needs root and real applications"]
fn torchrun_trains_on_cpus() {
    let (_site, cluster) = two_nodes();
    let id =
        cluster.run_slurm(&format!("TORCH='{}' sbatch --parsable torch.sh", installed("TORCH")));
    let (job, log) = healthy(&cluster, &id);
    assert!(log.contains(" of 2 on n1") && log.contains(" of 2 on n2"), "{log}");
    assert_cpu_as_printed(&job, &log);
    assert!(share_under(&cluster, &id, "train_step") > 0.1);
}

#[test]
#[ignore = "needs root and real applications"]
fn spark_counts_words_beside_an_mpi_job_and_each_has_its_own_profile() {
    let (_site, cluster) = two_nodes();
    build_mpi(&cluster, "OPENMPI5", "program");
    let spark =
        cluster.run_slurm(&format!("SPARK='{}' sbatch --parsable spark.sh", installed("SPARK")));
    cluster.await_state(&spark, "running");
    let mpi = sbatch(&cluster, 2, "srun ./program skew 1");

    healthy(&cluster, &mpi);
    assert_attributed(&cluster, &mpi, 2);
    assert!(share_under(&cluster, &mpi, "work_in_steps") > 0.7);
    // Four JVMs share the one CPU of the first node.
    let (job, log) = completed(&cluster, &spark, &["noisy_neighbour", "oversubscribed"]);
    assert!(log.contains("counted on n1 n2"), "{log}");
    assert_cpu_as_printed(&job, &log);
    assert!(job["mpi"].is_null(), "{job}");
    assert!(share_under(&cluster, &spark, "split_words") > 0.005);
    assert_eq!(share_under(&cluster, &spark, "work_in_steps"), 0.0);
}

#[test]
#[ignore = "needs root and real applications"]
fn programs_in_apptainer_have_named_functions_and_can_use_mpi() {
    let (_site, cluster) = two_nodes();
    let path = format!("PATH='{}/bin':$PATH", installed("APPTAINER"));
    // The image holds the only copy of the program, with the libraries that it needs.
    cluster.run_slurm(&format!(
        "set -e; mkdir -p root/opt; cc -O1 -g -o root/opt/contained contained.c
         for file in /bin/sh $(ldd root/opt/contained /bin/sh | grep -o '/[^ ]* (' | tr -d '('); do
             cp -L --parents $file root
         done
         {path} APPTAINER_CACHEDIR=$PWD/cache apptainer --quiet build image.sif root; rm -r root"
    ));
    // With `--userns`, root gets the container that an ordinary user would, mounted through FUSE.
    let id = sbatch(
        &cluster,
        2,
        &format!("{path} srun apptainer exec --userns image.sif /opt/contained"),
    );
    let (_, log) = healthy(&cluster, &id);
    assert_eq!(log.matches("in a container").count(), 2, "{log}");
    let stacks = cluster.folded_stacks(&id);
    let shares = ["relax_grid", "measure_error"].map(|name| share_with_frame(&stacks, name));
    assert!(shares[0] > 0.45 && shares[1] > 0.2, "{shares:?}");

    // The container has its own Open MPI, at a path that the host lacks, so the ranks are served by
    // the host's libpmix.
    build_mpi(&cluster, "OPENMPI5", "program");
    let binds = format!("--bind '{}':/opt/mpi,/lib/x86_64-linux-gnu", installed("OPENMPI5"));
    let variables = "--env OPAL_PREFIX=/opt/mpi,PMIX_PREFIX=/opt/mpi,LD_LIBRARY_PATH=/opt/mpi/lib";
    let script = format!(
        "{path} srun apptainer exec --userns {binds} {variables} image.sif ./program work 1"
    );
    assert_attributed(&cluster, &sbatch(&cluster, 2, &script), 2);
}
