//! Compares Anthill with node_exporter, VictoriaMetrics and Prometheus on the same work.
//!
//! `cargo bench --bench peers [-- series|agent|jobs|disk|query|dashboards|scale|nodes|growth]`

#![allow(clippy::unwrap_used)]

mod agent;
mod collector;
mod dashboards;
mod growth;
mod recording;
mod series;
mod servers;
mod swarm;

use std::cell::LazyCell;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use recording::Recording;

/// Prints a figure next to a peer's, and whether their ratio is at most `most`.
fn compare(what: &str, ours: f64, (peer, theirs): (&str, f64), most: f64) {
    let ratio = ours / theirs;
    let verdict = if ours / theirs <= most { "met" } else { "MISSED" };
    println!(
        "{what}: {ours:.3} against {peer}'s {theirs:.3}; ratio {ratio:.3}, target {most:.3}, {verdict}"
    );
}

fn bound(what: &str, ours: f64, most: f64) {
    println!("{what}: {ours:.2}; target {most}, {}", if ours <= most { "met" } else { "MISSED" });
}

fn main() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let wants = |part: &str| words.is_empty() || words.iter().any(|word| word == part);
    let recording = LazyCell::new(Recording::load);
    if wants("series") {
        series::measure();
    }
    let scrape_bytes = wants("agent").then(agent::idle);
    if wants("jobs") {
        agent::with_sleeping_jobs();
    }
    let their_ingest_ns = wants("disk").then(|| collector::disk(&recording));
    if wants("query") {
        collector::query(&recording);
    }
    if wants("dashboards") {
        let nodes = |name| words.iter().find_map(|word| word.strip_prefix(name)?.parse().ok());
        dashboards::measure(nodes("hour=").unwrap_or(1000), nodes("month=").unwrap_or(100));
    }
    let large = wants("scale").then(|| collector::scale(&recording, 5000));
    if let Some(large) = &large {
        their_ingest_ns.inspect(|&ns| {
            compare("Ingest, ns of CPU a sample", large.sample_ns, ("VictoriaMetrics", ns), 0.2)
        });
        scrape_bytes.inspect(|&bytes| {
            compare("Bytes a round", large.round_bytes, ("node_exporter", bytes), 1.0 / 15.0)
        });
    }
    if let Some((small, large)) =
        wants("nodes").then(|| collector::scale(&recording, 500)).zip(large)
    {
        bound(
            "Growth of CPU at ten times the nodes",
            10.0 * large.sample_ns / small.sample_ns,
            10.0,
        );
        bound("Growth of memory", large.peak_mib / small.peak_mib, 10.0);
    }
    if wants("growth") {
        growth::measure(&recording);
    }
}
