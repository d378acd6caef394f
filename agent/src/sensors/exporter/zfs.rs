//! Reads the statistics of OpenZFS: its caches, pools and datasets.

use std::path::Path;

use anthill_protocol::telemetry::metric;

use super::group_writer::Labels;
use super::{GroupWriter, parse};
use crate::sensors::{MAX_DEVICES, sysfs};

/// The part of the metrics' names after `zfs_`, and the file that has them.
const FILES: [(&str, &str); 11] = [
    ("abd", "abdstats"),
    ("arc", "arcstats"),
    ("dbuf", "dbufstats"),
    ("dmu_tx", "dmu_tx"),
    ("dnode", "dnodestats"),
    ("fm", "fm"),
    ("vdev_cache", "vdev_cache_stats"),
    ("vdev_mirror", "vdev_mirror_stats"),
    ("xuio", "xuio_stats"),
    ("zfetch", "zfetchstats"),
    ("zil", "zil"),
];
const POOL_STATES: [&str; 7] =
    ["online", "degraded", "faulted", "offline", "removed", "unavail", "suspended"];

/// The rows of a table of named statistics, each as its name and its value.
fn rows(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().skip(2).filter_map(|line| {
        let (name, rest) = line.split_once(' ')?;
        let (_kind, value) = rest.trim_ascii_start().split_once(' ')?;
        Some((name, value.trim_ascii()))
    })
}

fn put<'a>(
    part: &str,
    labels: Labels,
    rows: impl Iterator<Item = (&'a str, &'a str)>,
    out: &mut GroupWriter,
) {
    for (name, value) in rows {
        let name = format!("zfs_{part}_{}", name.replace('-', "_"));
        out.put(&name, labels, value.parse().ok().filter(|_| metric::is_valid_name(&name)));
    }
}

pub(super) fn read(root: &Path, out: &mut GroupWriter) {
    let dir = root.join("proc/spl/kstat/zfs");
    if !dir.exists() {
        return;
    }
    for (part, file) in FILES {
        put(part, &[], rows(&parse::text_in(dir.join(file))), out);
    }
    let mut datasets_left = MAX_DEVICES;
    for (pool, dir) in parse::devices(dir, "") {
        let pool = ("zpool", pool.as_str());
        let io = parse::text_in(dir.join("io"));
        if let [_, names, counts] = Vec::from_iter(io.lines())[..] {
            put("zpool", &[pool], parse::columns(names, counts), out);
        }
        let current = parse::text_in(dir.join("state"));
        for state in POOL_STATES.into_iter().filter(|_| !current.is_empty()) {
            let is_current = current.eq_ignore_ascii_case(state);
            out.put("zfs_zpool_state", &[pool, ("state", state)], Some(is_current.into()));
        }
        for (_, path) in sysfs::entries(&dir, "objset-").into_iter().take(datasets_left) {
            datasets_left -= 1;
            let text = parse::text_in(path);
            if let Some((_, dataset)) = rows(&text).find(|(name, _)| *name == "dataset_name") {
                put("zpool_dataset", &[pool, ("dataset", dataset)], rows(&text), out);
            }
        }
    }
}
