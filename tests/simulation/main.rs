//! The real collectors, and the agents' real links and spools, under random faults in virtual time.
//!
//! Everything runs as it ships, from QUIC and TLS to foca, Raft and the files. Only the `network`,
//! the `clock`, the sensors and the keepers are stand-ins. A `story` of faults is drawn from a seed,
//! and `checks` then holds the `world` to the guarantees.
//!
//! `ANTHILL_SEEDS=0..2000` runs those seeds. `ANTHILL_SEED=7` runs one, with the daemons' logs.

#![allow(clippy::unwrap_used)]

mod checks;
mod clock;
mod network;
mod node;
mod story;
mod thresholds;
mod world;

use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};

const QUICK_SEEDS: &str = "0..4";
const LAST_LINE: &str = "fingerprint ";

/// In a process of its own, since libraries count things in statics, and a seed must repeat.
fn run_apart(seed: u64) -> Result<String, String> {
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", "the_guarantees_hold", "--nocapture"])
        .env("ANTHILL_SEED", seed.to_string());
    let output = test.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    match printed.split_once(LAST_LINE).filter(|_| output.status.success()) {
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
        let mut world = world::World::new(seed.parse().unwrap());
        story::tell(&mut world);
        checks::check(&mut world);
        return println!("{LAST_LINE}{}", world.fingerprint());
    }
    let seeds = env::var("ANTHILL_SEEDS").unwrap_or(QUICK_SEEDS.into());
    let (first, end) = seeds.split_once("..").expect("ANTHILL_SEEDS is a range, such as 0..2000");
    let (next, end) = (AtomicU64::new(first.parse().unwrap()), end.parse::<u64>().unwrap());
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let failures =
            seeds.take_while(|&seed| seed < end).filter_map(|seed| run_apart(seed).err());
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
    assert_eq!(run_apart(2).unwrap(), run_apart(2).unwrap());
}
