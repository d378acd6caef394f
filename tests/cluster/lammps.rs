//! Checks the profile of a real application, LAMMPS, against the application's own timers.

use anthill_test_support::harness::{Cluster, number};

use crate::sampling::{assert_near, sampled_seconds};

/// Returns the lowest and the highest of the ranks' seconds in one row of LAMMPS's timing
/// breakdown.
fn timer(log: &str, section: &str) -> [f64; 2] {
    let rows = log.lines().map(|line| Vec::from_iter(line.split('|').map(str::trim)));
    let row = rows.into_iter().find(|cells| cells[0] == section);
    let cells = row.unwrap_or_else(|| panic!("no {section} in {log}"));
    [cells[1], cells[3]].map(|cell| cell.parse().unwrap())
}

#[test]
#[ignore = "needs LAMMPS, and two quiet cores for two minutes"]
fn two_minutes_on_two_ranks_are_profiled_as_lammps_times_them() {
    let cluster = Cluster::start();
    cluster.write("liquid.in", include_str!("../lammps.in"));
    let script = "OMP_NUM_THREADS=1 mpirun.openmpi --allow-run-as-root --mca pml ob1 \
        --mca mpi_yield_when_idle 0 lmp -in liquid.in -log none";
    let id = cluster.submit(&["--tasks", "2", "--time", "5m"], script);
    // Wait here first, because the harness's own wait would time out.
    cluster.output(&["wait", &id]);
    let job = cluster.finished(&id);
    let log = cluster.ok(&["logs", &id]);
    assert_eq!(job["state"], "completed", "{job}\n{log}");
    let loop_time = log.lines().find_map(|line| line.strip_prefix("Loop time of "));
    let loop_seconds: f64 = loop_time.unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(loop_seconds > 115.0, "{log}");

    let cpu_seconds = number(&job["usage"]["cpu_seconds"]);
    println!(
        "the job used {cpu_seconds:.2} s, and {:.2} s were sampled",
        sampled_seconds(&job["time"])
    );
    assert_near(sampled_seconds(&job["time"]), cpu_seconds, 0.02, &job);

    // LAMMPS's Sync timer is all MPI, and its Comm timer is partly MPI, so the true time in MPI
    // lies between Sync and the sum of both. Rank 0 has the most atoms, and so the lowest Sync.
    let [_, most_comm] = timer(&log, "Comm");
    for (rank, sync) in timer(&log, "Sync").into_iter().enumerate() {
        let profiled = &job["ranks"][rank];
        let ours = number(&profiled["mpi_fraction"]);
        let [low, high] = [sync, sync + most_comm].map(|seconds| seconds / loop_seconds);
        println!(
            "rank {rank} was in MPI for {low:.3} to {high:.3} by its timers, and was given {ours:.3}"
        );
        assert!((ours - low).abs() <= 0.03 && (ours - high).abs() <= 0.03, "{job}\n{log}");
        assert_near(
            sampled_seconds(&profiled["time"]),
            number(&profiled["cpu_seconds"]),
            0.02,
            &job,
        );
    }
    assert!(number(&job["ranks"][1]["mpi_fraction"]) > 0.4, "the box is not imbalanced: {log}");
}
