//! Measures the costs and gains of sharing a machine. Run it as root, with MPI installed:
//!
//! `cargo bench --bench sharing [-- owner|coscheduling|io] [REPEATS]`

#![allow(clippy::unwrap_used)]

mod coscheduling;
mod io;
mod owner;

/// Parses the numbers in a program's output.
fn figures(text: &str) -> Vec<f64> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// Returns the median of each figure for each case. The cases are interleaved, so that a slow
/// period affects all of them equally.
fn medians<T>(cases: &[T], repeats: usize, mut run: impl FnMut(&T) -> Vec<f64>) -> Vec<Vec<f64>> {
    let rounds: Vec<Vec<_>> = (0..repeats).map(|_| cases.iter().map(&mut run).collect()).collect();
    let median = |case: usize, figure: usize| {
        let mut all: Vec<f64> = rounds.iter().map(|round| round[case][figure]).collect();
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    };
    let of_case = |case: usize| (0..rounds[0][case].len()).map(|n| median(case, n)).collect();
    (0..cases.len()).map(of_case).collect()
}

fn main() {
    assert!(nix::unistd::geteuid().is_root(), "this benchmark needs root");
    let words: Vec<String> = std::env::args().collect();
    let repeats = words.iter().find_map(|word| word.parse().ok()).unwrap_or(3);
    let parts = [
        ("owner", owner::measure as fn(usize)),
        ("coscheduling", coscheduling::measure),
        ("io", io::measure),
    ];
    let is_named = |name: &str| words.iter().any(|word| word == name);
    let wants_all = !parts.iter().any(|(name, _)| is_named(name));
    for (_, part) in parts.iter().filter(|(name, _)| wants_all || is_named(name)) {
        part(repeats);
    }
}
