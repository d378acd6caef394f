//! ClusterCockpit's job archive, format 3: a `cluster.json` for each cluster, and for each job a
//! `meta.json` and a `data.json`. Only the conversion is here, and no file is touched.

mod read;
mod write;

pub use read::{ArchiveError, read};
pub use write::{Clusters, Exported, export_query, write};

const PREFIXES: [(&str, f64); 6] =
    [("K", 1e3), ("M", 1e6), ("G", 1e9), ("T", 1e12), ("P", 1e15), ("E", 1e18)];
/// The schema has no others.
const BASES: [&str; 11] = ["B", "F", "B/s", "F/s", "CPI", "IPC", "Hz", "W", "J", "°C", ""];

/// `GB/s` as the prefix `G` with its factor, and `B/s`. A unit that the schema lacks has neither.
pub(crate) fn split_unit(unit: &str) -> (Option<(&'static str, f64)>, &str) {
    let prefixed = PREFIXES.into_iter().find_map(|prefix| {
        Some((Some(prefix), unit.strip_prefix(prefix.0).filter(|base| BASES.contains(base))?))
    });
    prefixed.unwrap_or((None, if BASES.contains(&unit) { unit } else { "" }))
}
