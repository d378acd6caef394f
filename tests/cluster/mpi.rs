//! Real MPI programs under MPICH and Open MPI, across nodes in their own network namespaces.
//! `tests/system/run` builds the programs.

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, now, number, text};
use anthill_test_support::namespaces::Network;
use serde_json::Value;

/// Each way to start an MPI program, with how many ranks it gets. Over TCP, Debian's MPICH often
/// hangs in `MPI_Finalize` with more than two.
const LAUNCHES: [(&str, &str); 3] = [
    ("2", "UCX_TLS=tcp,self \"$ANTHILL\" run -- \"$MPI.mpich\""),
    ("2", "UCX_TLS=tcp,self mpirun.mpich \"$MPI.mpich\""),
    (
        "4",
        "mpirun.openmpi --allow-run-as-root --mca pml ob1 --mca mpi_yield_when_idle 1 \"$MPI.openmpi\"",
    ),
];

pub(crate) fn program() -> String {
    std::env::var("ANTHILL_TEST_MPI").unwrap()
}

fn submit(cluster: &Cluster, options: &[&str], script: &str) -> String {
    let script = format!("ANTHILL='{}' MPI='{}'; {script}", Cluster::binary(), program());
    cluster.submit(&[&["--nodes", "2", "--time", "80s"], options].concat(), &script)
}

fn last_number(file: &str) -> f64 {
    file.lines().last().and_then(|line| line.parse().ok()).unwrap_or(0.0)
}

/// Checks the job's figures against those that its ranks printed about themselves.
#[track_caller]
pub(crate) fn assert_attributed(cluster: &Cluster, id: &str, size: usize) {
    let job = cluster.finished(id);
    let log = cluster.ok(&["logs", id]);
    assert_eq!(job["state"], "completed", "{job}\n{log}");
    let mut said: Vec<Vec<&str>> = log.lines().map(|line| line.split(' ').collect()).collect();
    said.retain(|words| words.len() == 4 && words[1] == size.to_string());
    said.sort();
    assert_eq!((said.len(), job["ranks"].as_array().unwrap().len()), (size, size), "{job}\n{log}");
    let cpu = |words: &Vec<&str>| words[3].parse::<f64>().unwrap();
    for (rank, words) in job["ranks"].as_array().unwrap().iter().zip(&said) {
        assert_eq!(
            (rank["rank"].to_string().as_str(), &rank["node"]),
            (words[0], &Value::from(words[2]))
        );
        // Allow for the CPU time that a rank used in `MPI_Finalize`, after it printed.
        assert!(
            (0.85 * cpu(words) - 0.1..cpu(words) + 2.0).contains(&number(&rank["cpu_seconds"])),
            "{job}\n{log}"
        );
    }
    for share in job["allocation"].as_array().unwrap() {
        let own: Vec<f64> =
            said.iter().filter(|words| share["node"] == words[2]).map(cpu).collect();
        assert_eq!(own.len(), size / 2, "{log}");
        assert!(number(&share["usage"]["cpu_seconds"]) >= own.iter().sum(), "{job}");
        let node = share["node"].as_str().unwrap();
        eventually("the job's samples on that node show it busy", || {
            let points = cluster.points(&["cpu_used_cores", "--job", id, "--node", node]);
            points.iter().filter_map(|(_, cores)| *cores).sum::<f64>()
                > 0.5 * own.iter().sum::<f64>()
        });
    }
}

#[test]
#[ignore = "needs root and MPI"]
fn mpich_and_open_mpi_run_across_nodes_and_each_ranks_cpu_is_its_own() {
    let site = EnrolledCluster::empty(Some(Network::create())).with(1, 2);
    let cluster = site.on("n1");
    for (ranks, launch) in LAUNCHES {
        let id = submit(&cluster, &["--tasks", ranks], &format!("{launch} work 0.6"));
        assert_attributed(&cluster, &id, ranks.parse().unwrap());
    }

    // Run from a machine that is not a node, and with several ranks on each node.
    let run = |family: &str| {
        site.on_network(
            "c1",
            &[
                "run",
                "--nodes",
                "2",
                "--tasks",
                "4",
                "--",
                &format!("{}.{family}", program()),
                "work",
                "0",
            ],
        )
        .output()
        .unwrap()
    };
    for family in ["mpich", "openmpi"] {
        let direct = run(family);
        assert_eq!(text(&direct.stdout).matches(" 4 n").count(), 4, "{}", text(&direct.stderr));
        assert!(!text(&direct.stderr).contains("warning"));
    }
}

#[test]
#[ignore = "needs root and MPI"]
fn open_mpi_is_started_directly_and_a_failed_rank_is_named_and_leaves_no_files() {
    let site = EnrolledCluster::empty(Some(Network::create())).with(1, 2);
    let cluster = site.on("n1");
    let settings = "export OMPI_MCA_pml=ob1 OMPI_MCA_mpi_yield_when_idle=1";
    // Without the exchange of all addresses at the start, each rank fetches those that it needs.
    let on_demand = "OMPI_MCA_pmix_base_async_modex=1 OMPI_MCA_pmix_base_collect_data=0";
    let id = cluster.run_slurm(&format!(
        "{settings} {on_demand}; sbatch --parsable -N 2 -n 4 --wrap 'srun {}.openmpi work 0.3'",
        program()
    ));
    assert_attributed(&cluster, &id, 4);
    assert!(!cluster.job(&id)["findings"].to_string().contains("mpi_launcher_mismatch"));

    cluster.write("absent", "[ $ANTHILL_RANK = 1 ] || exec \"$@\" work 0");
    let script = format!(
        "{settings} OMPI_MCA_btl_vader_backing_directory=$TMPDIR
         run() {{ \"$ANTHILL\" run \"$@\" 2>&1 | grep '^anthill: ' >>said; }}
         for fault in 'abort 2' 'crash 1' 'leave 3'; do run -- \"$MPI.openmpi\" $fault; done
         run -- sh absent \"$MPI.openmpi\"
         ls -A $TMPDIR >left
         run --mpi pmi2 -- \"$MPI.openmpi\" work 0"
    );
    cluster.finished(&submit(&cluster, &["--tasks", "4"], &script));
    let said = cluster.read("said");
    for cause in [
        "rank 2 on n2 called MPI_Abort with code 9",
        "rank 1 on n1 was killed by SIGSEGV",
        "rank 3 on n2 exited without calling MPI_Finalize",
        "rank 1 on n1 exited while the others were waiting for it",
        "cannot find each other without --mpi=pmix",
    ] {
        assert!(said.contains(cause), "no `{cause}` in {said}");
    }
    assert_eq!(cluster.read("left"), "");
}

#[test]
#[ignore = "needs root and MPI"]
fn mpi_jobs_continue_without_any_collector_and_through_an_agents_restart() {
    let mut site = EnrolledCluster::empty(Some(Network::create())).with(3, 2);
    let cluster = site.on("n1");
    let jobs = LAUNCHES.iter().enumerate().map(|(n, (ranks, launch))| {
        // A step that starts during the outage needs no daemon either.
        let script = format!(
            "mkdir {n}; cd {n}; {launch} until ../go && \"$ANTHILL\" run -- true && touch done"
        );
        submit(&cluster, &["--tasks", ranks], &script)
    });
    let jobs: Vec<String> = jobs.collect();
    let all_go_round = || {
        let since = now();
        eventually("all go round", || {
            (0..jobs.len())
                .all(|n| last_number(&cluster.read(&format!("{n}/rounds"))) > since + 1.0)
        });
    };
    all_go_round();
    site.kill("n2");
    all_go_round();
    site.start("n2");
    for collector in ["c1", "c2", "c3"] {
        site.kill(collector);
    }
    all_go_round();
    site.stop("n1");
    site.start("n1");
    cluster.write("go", "");
    eventually("all have ended", || {
        (0..jobs.len()).all(|n| cluster.path(format!("{n}/done")).exists())
    });

    for collector in ["c1", "c2", "c3"] {
        site.start(collector);
    }
    site.await_health();
    for (id, (ranks, _)) in jobs.iter().zip(LAUNCHES) {
        let job = cluster.finished(id);
        assert_eq!((&job["state"], &job["attempt"]), (&"completed".into(), &1.into()), "{job}");
        assert_eq!(job["ranks"].as_array().unwrap().len().to_string(), ranks, "{job}");
    }
}

#[test]
#[ignore = "needs root and MPI"]
fn a_rank_that_dies_ends_the_job_and_is_named() {
    let site = EnrolledCluster::empty(Some(Network::create())).with(1, 2);
    let cluster = site.on("n1");
    for (ranks, launch) in LAUNCHES {
        let last = if ranks == "2" { "1" } else { "3" };
        let job = cluster.finished(&submit(
            &cluster,
            &["--tasks", ranks, "--mem", "128M"],
            &format!("{launch} hog {last}"),
        ));
        let ended: jiff::Timestamp = job["ended_at"].as_str().unwrap().parse().unwrap();
        let took = ended.as_millisecond() as f64 / 1000.0 - last_number(&cluster.read("struck"));
        assert_eq!(job["state"], "out_of_memory", "{job}");
        assert!(
            job["reason"].as_str().unwrap().starts_with(&format!("rank {last} on n2 was killed")),
            "{job}"
        );
        assert!(took < 5.0, "{launch} took {took} s");
    }
    let job = cluster.finished(&submit(&cluster, &[], &format!("{} crash 1", LAUNCHES[0].1)));
    assert_eq!(
        (&job["exit_code"], &job["reason"]),
        (&139.into(), &"rank 1 on n2 was killed by SIGSEGV".into())
    );
}

#[test]
#[ignore = "needs root and MPI"]
fn mpi_jobs_run_across_the_nodes_of_a_local_cluster() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    for (ranks, launch) in LAUNCHES {
        let id = submit(&cluster, &["--tasks", ranks], &format!("{launch} work 0.4"));
        assert_attributed(&cluster, &id, ranks.parse().unwrap());
    }
}
