//! Converts to and from ClusterCockpit's job archive, format 3. An archive has a `cluster.json` for
//! each cluster, and a `meta.json` and a `data.json` for each job. This module does no file I/O.

pub mod read;
pub mod write;

pub use read::{ArchiveError, read};
pub use write::{ClusterDescriptions, ExportedJob, export_query, write};

const PREFIXES: [(&str, f64); 6] =
    [("K", 1e3), ("M", 1e6), ("G", 1e9), ("T", 1e12), ("P", 1e15), ("E", 1e18)];
/// The only base units that the schema allows.
const BASES: [&str; 11] = ["B", "F", "B/s", "F/s", "CPI", "IPC", "Hz", "W", "J", "°C", ""];

/// Splits a unit such as `GB/s` into the prefix `G`, with its factor, and the base `B/s`. A unit
/// outside the schema gives no prefix and an empty base.
pub fn split_unit(unit: &str) -> (Option<(&'static str, f64)>, &str) {
    let prefixed = PREFIXES.into_iter().find_map(|prefix| {
        Some((Some(prefix), unit.strip_prefix(prefix.0).filter(|base| BASES.contains(base))?))
    });
    prefixed.unwrap_or((None, if BASES.contains(&unit) { unit } else { "" }))
}
