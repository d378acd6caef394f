//! Measures the scheduler's speed, and Slurm's where that is installed.
//!
//! Run `cargo bench --bench scheduler`. Add `-- queue` to skip the parts that run jobs, or
//! `-- pass` to skip all that start clusters.

#![allow(clippy::unwrap_used)]

mod booking;
mod pass;
mod peers;

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use peers::{Anthill, Queue, Slurm};

const STARTS: usize = 20;
const ARRAY_TASKS: u32 = 2000;
const ARRAYS: usize = 3;
const DEPENDENCIES: u32 = 10_000;
const DEPENDENT_JOBS: usize = 5;

fn median_and_max(mut values: Vec<f64>) -> (f64, f64) {
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2], values[values.len() - 1])
}

/// The time from just before the submitting command starts until the job reads the clock.
fn start_ms(queue: &dyn Queue) -> f64 {
    // Slurm starts jobs on a fixed cycle, so begin each round at a random point in it.
    thread::sleep(Duration::from_millis(fastrand::u64(500..1500)));
    let file = queue.dir().join("started");
    let before = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let _ = fs::remove_file(&file);
    queue.wait(&queue.submit(None, "date +%s%N >started"));
    let started: u128 = fs::read_to_string(file).unwrap().trim().parse().unwrap();
    (started - before.as_nanos()) as f64 / 1e6
}

/// An array's throughput, from its submission until the queue reports that all tasks have ended.
fn jobs_per_second(queue: &dyn Queue) -> f64 {
    let file = queue.dir().join("ran");
    let since = Instant::now();
    let _ = fs::remove_file(&file);
    queue.wait(&queue.submit(Some(ARRAY_TASKS), "echo >>ran"));
    let rate = f64::from(ARRAY_TASKS) / since.elapsed().as_secs_f64();
    assert_eq!(fs::metadata(file).unwrap().len(), u64::from(ARRAY_TASKS));
    rate
}

/// The times that `submit` takes for jobs that wait for as many others as a job may.
fn dependencies_ms(cluster: &Anthill) -> Vec<f64> {
    let array = peers::run(
        &mut cluster.command(&format!("submit --hold --array 1-{DEPENDENCIES} -- true")),
    );
    let ids: Vec<String> = (1..=DEPENDENCIES).map(|index| format!("{array}_{index}")).collect();
    let rounds = (0..DEPENDENT_JOBS).map(|_| {
        let since = Instant::now();
        peers::run(&mut cluster.command(&format!("submit --after {} -- true", ids.join(","))));
        since.elapsed().as_secs_f64() * 1000.0
    });
    rounds.collect()
}

fn measure(name: &str, queue: &dyn Queue, arrays: usize) {
    let (median, worst) = median_and_max((0..STARTS).map(|_| start_ms(queue)).collect());
    println!("{name}: submit to start {median:.1} ms, at worst {worst:.1} ms");
    let rates: Vec<f64> = (0..arrays).map(|_| jobs_per_second(queue)).collect();
    println!("{name}: trivial jobs a second, in one array after another, {rates:.0?}");
}

fn main() {
    println!("Targets: 50 ms to start, 150 jobs a second, 50 ms a pass, 5 s for KTH");
    let is_left_out = |by: &[&str]| env::args().any(|word| by.contains(&word.as_str()));
    if !is_left_out(&["pass", "queue"]) {
        measure("Anthill", &Anthill::start(), ARRAYS);
        match Slurm::start() {
            Some(slurm) => measure("Slurm", &slurm, 1),
            None => {
                println!("Slurm: skipped, since it needs root, slurmctld, slurmd and slurm-client")
            }
        }
    }
    if !is_left_out(&["pass"]) {
        let (median, worst) = median_and_max(dependencies_ms(&Anthill::start()));
        println!(
            "Submitting with {DEPENDENCIES} dependencies: {median:.0} ms, at worst {worst:.0} ms"
        );
    }
    for (case, times) in pass::measure().into_iter().chain(booking::measure()) {
        let (median, worst) = median_and_max(times);
        println!("{case}: {median:.1} ms, at worst {worst:.1} ms");
    }
    let Ok(data) = env::var("ANTHILL_TEST_DATA") else {
        return println!("KTH: skipped, since ANTHILL_TEST_DATA is not set");
    };
    for policy in ["easy", "default"] {
        let trace = format!("{data}/swf/KTH-SP2.swf.gz");
        let since = Instant::now();
        peers::run(Command::new(peers::ANTHILL).args(["simulate", &trace, "--policy", policy]));
        println!("KTH under {policy}: {:.2} s", since.elapsed().as_secs_f64());
    }
}
