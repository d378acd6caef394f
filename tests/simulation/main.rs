//! Runs real collectors, and the agents' real connections and spools, under random faults in
//! virtual time.
//!
//! Everything runs as shipped, from QUIC and TLS to foca, Raft and the files. Only the `network`,
//! the `clock`, the sensors and the supervisors are replaced. A `scenario` of faults is generated
//! from a seed, and `checks` then verifies the guarantees on the simulated `cluster`. `updates` and
//! `budgets` each add requests to the scenario, and check what those promise.
//!
//! `ANTHILL_SEEDS=0..2000` runs those seeds. `ANTHILL_SEED=7` runs one, with the daemons' logs.

#![allow(clippy::unwrap_used)]

mod budgets;
mod checks;
mod clock;
mod cluster;
mod fake_jobs;
mod network;
mod scenario;
mod thresholds;
mod updates;

use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};

const QUICK_SEEDS: &str = "0..4";
const FINGERPRINT_PREFIX: &str = "fingerprint ";

/// Runs one seed in its own process. Libraries keep counters in statics, which would stop a seed
/// from being reproducible.
fn run_in_subprocess(seed: u64) -> Result<String, String> {
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", "the_guarantees_hold", "--nocapture"])
        .env("ANTHILL_SEED", seed.to_string());
    let output = test.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    match printed.split_once(FINGERPRINT_PREFIX).filter(|_| output.status.success()) {
        Some((_, rest)) => Ok(rest.lines().next().unwrap().into()),
        None => Err(format!(
            "ANTHILL_SEED={seed}: {:.600}",
            String::from_utf8_lossy(&output.stderr).trim()
        )),
    }
}

#[test]
fn the_guarantees_hold() {
    if let Ok(seed) = env::var("ANTHILL_SEED") {
        let mut sim = cluster::SimCluster::new(seed.parse().unwrap());
        scenario::run(&mut sim);
        checks::check(&mut sim);
        return println!("{FINGERPRINT_PREFIX}{}", sim.fingerprint());
    }
    let seeds = env::var("ANTHILL_SEEDS").unwrap_or(QUICK_SEEDS.into());
    let (first, end) = seeds.split_once("..").expect("ANTHILL_SEEDS is a range, such as 0..2000");
    let next = AtomicU64::new(first.parse().unwrap());
    let end = end.parse::<u64>().unwrap();
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let failures =
            seeds.take_while(|&seed| seed < end).filter_map(|seed| run_in_subprocess(seed).err());
        failures.inspect(|failure| eprintln!("{failure}")).count()
    };
    let failed: usize = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().unwrap().get();
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    assert_eq!(failed, 0, "of the seeds {seeds}");
}

#[test]
fn a_seed_repeats_packet_for_packet() {
    assert_eq!(run_in_subprocess(2).unwrap(), run_in_subprocess(2).unwrap());
}
