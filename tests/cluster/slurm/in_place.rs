//! Anthill as a replacement for Slurm: compared with a real Slurm, under real workflow tools, and
//! with MPI.

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, succeeded, text};
use anthill_test_support::namespaces::Network;

use super::daemons::{FIRST_JOB, SCRIPTS_DIR, Slurm, on_host};
use crate::mpi::{assert_attributed, program};

#[test]
#[ignore = "needs root and Slurm"]
fn the_same_scripts_and_queries_give_what_a_real_slurm_gives() {
    let site = EnrolledCluster::empty(Some(Network::create()));
    // Slurm takes over the nodes' cgroup mounts, so the agents must start after it.
    let slurm = Slurm::start(&site, false);
    let site = site.with(1, 2);
    let cluster = site.on("c1");
    let slurm = slurm;
    for rule in [
        "set main --default --default-mem-per-cpu 100M",
        "set short --nodes n2 --max-time 10m",
        "remove default",
    ] {
        cluster.run_slurm(&format!("$ANTHILL partition {rule}"));
    }
    cluster.run("qos set high --max-time 30m --max-cpus 4 --per-user jobs=2");
    cluster.run("license set cad --count 3");
    // Advance the job ids, so that none can be mistaken for a count in the output.
    let past = (1..FIRST_JOB).map(|id| format!("{id}|u|COMPLETED|2020-01-01T00:00:00|0|n|1\n"));
    cluster.write(
        "past",
        format!("JobID|User|State|Start|ElapsedRaw|NodeList|NCPUS\n{}", past.collect::<String>()),
    );
    cluster.ok(&["import", "sacct", "past"]);

    let version = succeeded(slurm.shell(&site, "sinfo --version").output().unwrap());
    let release = version.split_whitespace().last().unwrap();
    let script = |folder: &str| {
        format!(
            "mkdir {folder}; cd {folder}; exec timeout 240 '{SCRIPTS_DIR}/compare.sh' {release} >../{folder}.txt"
        )
    };
    let real = slurm.shell(&site, &script("real")).spawn().unwrap();
    succeeded(
        on_host(&site, "c1", &format!("PATH=$PWD/links:$PATH; {}", script("ours")))
            .output()
            .unwrap(),
    );
    succeeded(real.wait_with_output().unwrap());
    let differences = text(&cluster.shell("diff -U2 real.txt ours.txt").output().unwrap().stdout);
    assert!(differences.is_empty(), "{differences}\n{}", cluster.read("ours/errors"));
    let saved = std::fs::read_dir(cluster.path("real")).unwrap();
    let saved = saved.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let differences = saved.filter(|name| name.ends_with(".json")).flat_map(|name| {
        let [ours, real] = ["ours", "real"]
            .map(|side| serde_json::from_str(&cluster.read(&format!("{side}/{name}"))).unwrap());
        super::json_shape::differences(&name, &ours, &real)
    });
    let differences = Vec::from_iter(differences).join("\n");
    assert!(differences.is_empty(), "{differences}");
    let transcript = cluster.read("real.txt");
    assert!(
        transcript.contains("\nhighest 2\n") && !transcript.contains("never was"),
        "{transcript}"
    );
}

#[test]
#[ignore = "needs root and MPI"]
fn mpich_open_mpi_and_srun_work_across_nodes_in_a_script() {
    let site = EnrolledCluster::empty(Some(Network::create())).with(1, 2);
    let cluster = site.on("n1");
    let launches = [
        (2, "UCX_TLS=tcp,self srun \"$MPI.mpich\""),
        (2, "UCX_TLS=tcp,self mpirun.mpich \"$MPI.mpich\""),
        (
            4,
            "mpirun.openmpi --allow-run-as-root --mca pml ob1 --mca mpi_yield_when_idle 1 \"$MPI.openmpi\"",
        ),
    ];
    for (ranks, launch) in launches {
        cluster.write(
            "job.sh",
            format!(
                "#!/bin/sh\n#SBATCH -N 2 -n {ranks} -t 2\nMPI='{}'\n{launch} work 0.6",
                program()
            ),
        );
        assert_attributed(&cluster, &cluster.run_slurm("sbatch --parsable job.sh"), ranks);
    }
}

/// Runs one of `workflows/`, which checks its own results, and returns the states of its jobs.
fn workflow(name: &str) -> Vec<String> {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    let tools = std::env::var("ANTHILL_TEST_CLIENTS").unwrap();
    let script = format!(
        "export HOME=$PWD PATH='{tools}/bin':$PATH; timeout 240 python '{SCRIPTS_DIR}/workflows/with_{name}.py'"
    );
    let output = cluster.slurm(&script);
    assert!(
        output.status.success(),
        "{}\n{}\n{}",
        text(&output.stdout),
        text(&output.stderr),
        cluster.ok(&["jobs", "--all"])
    );
    let jobs = cluster.json(&["jobs", "--all"]);
    let states = jobs.as_array().unwrap().iter().map(|job| {
        let id = job["id"].as_str().unwrap();
        let job = cluster.finished(id);
        assert!(job["usage"]["cpu_seconds"].as_f64() > Some(0.0), "{job}");
        assert!(cluster.get(&format!("/jobs/{id}")).contains("Memory, at its peak"), "{job}");
        job["state"].as_str().unwrap().to_owned()
    });
    let mut states: Vec<String> = states.collect();
    states.sort();
    states
}

#[test]
#[ignore = "needs Snakemake"]
fn snakemake_runs_a_workflow() {
    assert_eq!(
        workflow("snakemake"),
        ["cancelled", "completed", "completed", "completed", "failed"]
    );
}

#[test]
#[ignore = "needs submitit"]
fn submitit_runs_a_workflow() {
    assert_eq!(
        workflow("submitit"),
        ["cancelled", "completed", "completed", "completed", "completed", "completed", "failed"]
    );
}

#[test]
#[ignore = "needs dask-jobqueue"]
fn dask_runs_a_workflow() {
    assert_eq!(workflow("dask"), ["cancelled", "failed"]);
}

#[test]
#[ignore = "needs Parsl"]
fn parsl_runs_a_workflow() {
    assert_eq!(workflow("parsl"), ["cancelled", "failed"]);
}
