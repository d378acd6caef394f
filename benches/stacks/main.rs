//! Measures what call stacks cost a job, and compares them with those of perf and py-spy.
//!
//! `cargo bench --bench stacks [-- slowdown|cpu|native|python|memory]`
//!
//! docs/benchmarks.md lists what must be installed. `ANTHILL_BENCH_SCALE` multiplies every duration,
//! to try the benchmark quickly.

#![allow(clippy::unwrap_used)]

mod cost;
mod jobs;
mod peers;

use std::env;

const PARTS: [(&str, fn()); 5] = [
    ("slowdown", cost::slowdown),
    ("cpu", cost::cpu),
    ("native", peers::native),
    ("python", peers::python),
    ("memory", cost::memory),
];

fn main() {
    let arguments = Vec::from_iter(env::args().skip(1).filter(|word| word != "--bench"));
    if let [role, threads, seconds] = &arguments[..]
        && role == "spin"
    {
        return cost::spin(threads.parse().unwrap(), seconds.parse().unwrap());
    }
    for word in &arguments {
        assert!(PARTS.iter().any(|(name, _)| name == word), "there is no part named {word}");
    }
    for (name, measure) in PARTS {
        if arguments.is_empty() || arguments.iter().any(|word| word == name) {
            println!("== {name}");
            measure();
        }
    }
}
