//! Measures how much time sampling takes from a job that keeps every CPU busy.
//!
//! Run times vary by more than the effect, so the job instead reads the clock continuously and adds
//! up the gaps in which it did not run. The baseline is the same cluster with sampling forbidden.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use crate::{ANTHILL, Cluster};

/// How long a thread is sampled at the higher rate.
const PHASE: Duration = Duration::from_secs(20);
const GAP: Duration = Duration::from_nanos(500);
const ROUNDS: usize = 5;

fn percent_lost() -> f64 {
    let start = Instant::now();
    let mut lost = Duration::ZERO;
    let mut last = start;
    while last - start < PHASE {
        let now = Instant::now();
        lost += Some(now - last).filter(|&gap| gap > GAP).unwrap_or_default();
        last = now;
    }
    100.0 * lost.as_secs_f64() / PHASE.as_secs_f64()
}

/// The job itself. It prints the mean loss of its threads in each of two phases.
pub(crate) fn compute() {
    let count = thread::available_parallelism().unwrap().get();
    let threads: Vec<_> =
        (0..count).map(|_| thread::spawn(|| [percent_lost(), percent_lost()])).collect();
    let all: Vec<[f64; 2]> = threads.into_iter().map(|one| one.join().unwrap()).collect();
    let mean = |phase: usize| all.iter().map(|one| one[phase]).sum::<f64>() / count as f64;
    println!("[{}, {}]", mean(0), mean(1));
}

fn losses(forbidder: Option<&str>) -> [f64; 2] {
    let cluster = Cluster::new();
    let up = ["unsampled", ANTHILL, "up", "--detach", "--port", "0"];
    match forbidder {
        Some(program) => cluster.run(program, &up),
        None => cluster.run(ANTHILL, &up[2..]),
    };
    let printed =
        cluster.run(ANTHILL, &["run", env::current_exe().unwrap().to_str().unwrap(), "compute"]);
    assert_eq!(cluster.run(ANTHILL, &["job", "1"]).contains("forbids"), forbidder.is_some());
    serde_json::from_str(&printed).unwrap()
}

pub(crate) fn measure() {
    let forbidder = concat!(env!("CARGO_TARGET_TMPDIR"), "/workload");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workload.c");
    assert!(
        Command::new("cc")
            .args(["-O1", "-pthread", "-o", forbidder, source])
            .status()
            .unwrap()
            .success()
    );
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [losses(None), losses(Some(forbidder))]).collect();
    println!("Target: sampling takes under 1% of a job's time");
    for (phase, name) in ["In its first 20 s", "After that"].into_iter().enumerate() {
        let [with, without] = [0, 1].map(|case| {
            let mut all: Vec<f64> = rounds.iter().map(|round| round[case][phase]).collect();
            all.sort_by(f64::total_cmp);
            all
        });
        let cost = with[ROUNDS / 2] - without[ROUNDS / 2];
        println!("{name}: {cost:.2}%; it lost {with:.2?}% with, and {without:.2?}% without");
    }
}
