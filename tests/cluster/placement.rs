//! The placement of jobs by their workload class and by data locality.

use std::collections::HashMap;

use anthill_test_support::enrolled::LONG_JOB;
use anthill_test_support::harness::{Cluster, WORKLOAD, eventually};
use serde_json::json;

#[test]
#[ignore = "needs a quiet machine"]
fn the_second_run_of_an_io_heavy_job_is_placed_away_from_another() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    let other = cluster.submit(&["--kind", "io"], LONG_JOB);
    cluster.await_state(&other, "running");
    let run = || {
        cluster.finished(&cluster.submit(&["--name", "sorter"], &format!("{} sync 6", *WORKLOAD)))
    };
    let first = run();
    let second = run();
    assert_eq!(json!([first["nodes"], first["kind"]]), json!([["node-1"], null]));
    assert_eq!(json!([second["nodes"], second["kind"]]), json!([["node-2"], "io"]));
    let why = "Away from jobs that would compete with it; its workload class, I/O-bound, was learned from job 2.";
    assert!(cluster.get("/jobs/3").contains(why), "{second}");
}

#[test]
fn a_reduce_runs_where_its_maps_wrote_and_waits_only_so_long() {
    let cluster = Cluster::start_with(&["--nodes", "3", "--cpus", "4"]);
    let write = format!("{} write 8", *WORKLOAD);
    let maps = cluster.submit(&["--array", "1-2", "--on", "node-3", "--hold"], &write);
    let early = cluster.submit(&["--after", &maps, "--near", &maps], "true");
    cluster.run(&format!("release {maps}"));
    cluster.finished(&maps);
    let late = cluster.submit(&["--near", &maps], "true");
    for job in [early, late].map(|id| cluster.finished(&id)) {
        assert_eq!(
            json!([job["nodes"], job["placement"]]),
            json!([["node-3"], "near job 1, on the nodes where that job wrote data"])
        );
    }

    cluster.await_state(&cluster.submit(&["--on", "node-3", "--cpus", "4"], LONG_JOB), "running");
    let patient = cluster.submit(&["--prefer-nodes", "node-3"], "true");
    let hasty =
        cluster.finished(&cluster.submit(&["--near", &maps, "--prefer-wait", "2s"], "true"));
    assert!(
        hasty["placement"].to_string().contains("after waiting 2s")
            && hasty["nodes"] != json!(["node-3"]),
        "{hasty}"
    );
    eventually("it says why", || {
        cluster.job(&patient)["reason"].to_string().contains("that it prefers")
    });
    cluster.write("go", "");
    assert_eq!(cluster.finished(&patient)["nodes"], json!(["node-3"]));
    cluster.refuses("submit --near 99 -- true", 1, "there is no job 99");
    cluster.refuses("submit --prefer-nodes node-9 -- true", 1, "there is no node node-9");
}

#[test]
#[ignore = "needs MPI"]
fn the_examples_count_the_same_kmers_both_ways() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "2"]);
    cluster.compile("cc", "examples/kmers/kmers.c", "kmers");
    cluster.compile("mpicc.openmpi", "examples/kmers/kmers_mpi.c", "kmers_mpi");
    cluster.shell("./kmers generate a.fa 0.3 1; ./kmers generate b.fa 0.2 2").output().unwrap();
    let summary = cluster.count_kmers("mapreduce.sh 7 3 a.fa b.fa");
    assert_eq!(summary, cluster.count_kmers("mpi.sh 3 a.fa b.fa"));

    let all = cluster.read("a.fa") + cluster.read("b.fa").as_str();
    let mut counts = HashMap::new();
    for sequence in all.split('>').skip(1) {
        let bases: String = sequence.lines().skip(1).collect();
        let kmers = bases.as_bytes().windows(9).filter(|kmer| !kmer.contains(&b'N'));
        for kmer in kmers {
            *counts.entry(kmer.to_owned()).or_insert(0) += 1;
        }
    }
    let totals = format!("total {}\ndistinct {}\n", counts.values().sum::<u64>(), counts.len());
    assert!(summary.starts_with(&totals), "{summary}");
}
