//! Measures how much a workstation's owner is slowed while a job uses all its CPUs.

use anthill_test_support::harness::{Cluster, eventually, succeeded};

use crate::{figures, medians};

/// Each case's name, the cluster's options, a command to run on it, and the job's load.
const CASES: [(&str, Option<&[&str]>, &str, &str); 5] = [
    ("no cluster", None, "", ""),
    ("protected", Some(&["--workstation"]), "sharing", "guest"),
    ("protected, from a light job", Some(&["--workstation"]), "sharing", "light-guest"),
    ("idle priority alone", Some(&["--workstation"]), "sharing set --busy 1000", "guest"),
    ("protection off", Some(&[]), "nodes", "guest"),
];

pub(crate) fn measure(repeats: usize) {
    let cpus = std::thread::available_parallelism().unwrap().to_string();
    let all = medians(&CASES, repeats, |(_, options, command, load)| {
        let cluster = options.map_or_else(Cluster::stopped, Cluster::start_with);
        cluster.compile("cc", "benches/sharing/loads.c", "loads");
        if options.is_some() {
            cluster.run(command);
            cluster.submit(
                &["--cpus", &cpus],
                &format!("for n in $(seq {cpus}); do ./loads {load} & done; wait"),
            );
            eventually("the job is at work", || cluster.path("started").exists());
        }
        let said = succeeded(cluster.shell("./loads typing; ./loads computing").output().unwrap());
        figures(&said)
    });
    println!("| The owner's tasks | Response, 99th percentile | Ratio | Run time | Ratio |");
    for ((name, ..), own) in CASES.iter().zip(&all) {
        let [p99, run] = [0, 1].map(|n| (own[n], own[n] / all[0][n]));
        println!("| {name} | {:.2} ms | {:.2} | {:.2} s | {:.2} |", p99.0, p99.1, run.0, run.1);
    }
}
