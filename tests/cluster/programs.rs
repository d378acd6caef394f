//! Runs real applications, which must get no warning, and programs with a planted fault, which must
//! get the finding that names its place. `tests/applications/run` has them all.
//!
//! | Variable | Effect |
//! |---|---|
//! | `ANTHILL_TEST_PROGRAMS` | Runs only these programs, separated by commas |
//! | `ANTHILL_TEST_SECONDS` | How long each runs, instead of about 10 s |
//! | `ANTHILL_TEST_REPORTS` | A folder in which to keep each job's offline report |

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, thread};

use anthill_test_support::harness::{Cluster, number};
use serde_json::Value;

/// Each healthy application, with the options that its user would give.
const HEALTHY: [(&str, &str); 14] = [
    ("lammps-mpi", "--tasks 2"),
    ("gromacs", "--cpus 1"),
    ("hpcc", ""),
    ("numpy", "--cpus 1"),
    ("pandas", ""),
    ("pytorch", "--cpus 1"),
    ("make", ""),
    ("xz", "--cpus 1"),
    ("sort", ""),
    ("sqlite", "--cpus 1"),
    ("java", ""),
    ("node", ""),
    ("openmp", "--cpus 2"),
    ("fortran", "--cpus 1"),
];

/// Each planted fault, with its options, its finding, and the name that the finding must give.
const FAULTS: [(&str, &str, &str, &str); 8] = [
    ("deadlock", "--tasks 2 --time 20s", "deadlock", "gather_results"),
    ("late-rank", "--tasks 2", "waiting_rank", "poll_licence_server"),
    ("imbalance", "--cpus 2", "thread_imbalance", "integrate_cells"),
    ("serial-phase", "--cpus 2", "serial_phase", "build_mesh"),
    ("python-loop", "", "python_loop", "pairwise_distances"),
    ("small-writes", "", "small_io", "trajectory.dat"),
    ("many-files", "", "many_files", "samples"),
    ("regression", "", "slower_than_usual", "apply_boundaries"),
];

/// How many earlier runs establish what is usual for the `regression` program.
const USUAL_RUNS: usize = 3;

fn is_selected(name: &str) -> bool {
    env::var("ANTHILL_TEST_PROGRAMS").map_or(true, |list| list.split(',').any(|one| one == name))
}

fn prepare(cluster: &Cluster, name: &str) -> String {
    let seconds = env::var("ANTHILL_TEST_SECONDS").map_or(10, |text| text.parse().unwrap());
    cluster.prepare_application(name, seconds)
}

/// Runs a job, prints its findings, and keeps its report as `LABEL.html`.
fn run(cluster: &Cluster, name: &str, options: &str, script: &str, label: &str) -> Value {
    let options = Vec::from_iter(["--name", name].into_iter().chain(options.split_whitespace()));
    let id = cluster.submit(&options, script);
    let job = cluster.finished(&id);
    println!(
        "{label}: {}, with {:.1} s of CPU",
        job["state"],
        job["usage"]["cpu_seconds"].as_f64().unwrap_or(0.0)
    );
    for finding in findings(&job) {
        let [severity, kind, message, advice] =
            ["severity", "kind", "message", "advice"].map(|key| finding[key].as_str().unwrap());
        println!("    {severity} {kind}: {message}\n        {advice}");
    }
    if let Ok(folder) = env::var("ANTHILL_TEST_REPORTS") {
        fs::create_dir_all(&folder).unwrap();
        let report = cluster.ok(&["report", &id, "-o", "-"]);
        fs::write(format!("{folder}/{label}.html"), report).unwrap();
    }
    job
}

fn findings(job: &Value) -> &[Value] {
    job["findings"].as_array().unwrap()
}

/// Keeps every CPU busy until it is dropped.
struct Load(Arc<AtomicBool>);

impl Load {
    fn start() -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        for _ in 0..thread::available_parallelism().unwrap().get() {
            let is_over = is_over.clone();
            thread::spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        Self(is_over)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn assert_no_false_warning(is_busy: bool) {
    let cluster = Cluster::start_with(&[]);
    let mut failures = Vec::new();
    for (name, options) in HEALTHY.into_iter().filter(|(name, _)| is_selected(name)) {
        let script = prepare(&cluster, name);
        let _load = is_busy.then(Load::start);
        let label = format!("{name}-{}", if is_busy { "busy" } else { "quiet" });
        let job = run(&cluster, name, options, &script, &label);
        if job["state"] != "completed" {
            let log = cluster.ok(&["logs", job["id"].as_str().unwrap()]);
            failures.push(format!("{name} did not complete: {log}"));
        }
        let is_true = |finding: &&Value| is_busy && finding["kind"] == "noisy_neighbour";
        let warnings = findings(&job).iter().filter(|it| it["severity"] != "hint" && !is_true(it));
        failures.extend(warnings.map(|finding| format!("{name} got {}", finding["kind"])));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs a quiet machine and many applications"]
fn healthy_applications_get_no_warning_on_a_quiet_node() {
    assert_no_false_warning(false);
}

#[test]
#[ignore = "needs a quiet machine and many applications"]
fn healthy_applications_get_no_false_warning_on_a_busy_node() {
    assert_no_false_warning(true);
}

#[test]
#[ignore = "needs a quiet machine and many applications"]
fn each_planted_fault_gets_the_finding_that_names_its_place() {
    let cluster = Cluster::start_with(&[]);
    let mut failures = Vec::new();
    for (name, options, kind, place) in FAULTS.into_iter().filter(|fault| is_selected(fault.0)) {
        let script = prepare(&cluster, name);
        if kind == "slower_than_usual" {
            (0..USUAL_RUNS).for_each(|_| drop(run(&cluster, name, options, &script, "usual")));
            cluster.write(&format!("{name}/changed"), "");
        }
        let job = run(&cluster, name, options, &script, name);
        let finding = findings(&job).iter().find(|finding| finding["kind"] == kind);
        if !finding.is_some_and(|it| format!("{}{}", it["message"], it["advice"]).contains(place)) {
            failures.push(format!("{name} got no {kind} that names {place}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs Open MPI and NumPy"]
fn usage_names_a_python_package_and_counts_a_deadlocks_spinning_as_waste() {
    let cluster = Cluster::start_with(&[]);
    run(&cluster, "numpy", "--cpus 1", &prepare(&cluster, "numpy"), "numpy");
    let script = prepare(&cluster, "deadlock");
    let stuck = run(&cluster, "deadlock", "--tasks 2 --time 30s", &script, "deadlock");
    let rows = cluster.json(&["usage", "--by", "name,application"]);
    println!("{rows:#}");
    assert_eq!(rows[0]["key"], "deadlock/solver");
    assert!(rows[1]["key"].as_str().unwrap().ends_with(" (numpy)"));

    let [used, spun] = ["cpu_seconds", "cpu_seconds_deadlocked"].map(|it| number(&rows[0][it]));
    let spent = number(&stuck["usage"]["cpu_seconds"]);
    assert!((used + spun - spent).abs() < 0.01 && spun > 0.3 * spent);
    assert_eq!(rows[1]["cpu_seconds_deadlocked"], Value::Null);
    let hotspots = cluster.json(&["hotspots"]);
    println!("{hotspots:#}");
    assert!(hotspots["libraries"].to_string().contains("openblas"));
}
