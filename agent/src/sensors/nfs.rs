//! Reads the bytes that the NFS client has exchanged with its servers. No server is contacted.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;

use super::device_totals::DeviceTotals;
use super::exporter::{self, GroupWriter};
use super::{MAX_DEVICES, Sensor, sysfs};

/// The fields to skip in a `bytes:` line. They count what programs read and wrote, including from
/// the cache.
const APPLICATION_BYTE_FIELDS: usize = 4;

/// The label under which the mounts past [`MAX_DEVICES`] are counted together.
const OTHER_MOUNTS: &str = "other";

pub(super) struct Nfs {
    proc: PathBuf,
    others: DeviceTotals,
    exported: GroupWriter,
}

impl Nfs {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            proc: root.join("proc"),
            others: DeviceTotals::default(),
            exported: GroupWriter::default(),
        }
    }
}

fn put_bytes(sample: &mut Sample, mount: &str, bytes: [Option<u64>; 2]) {
    for (metric, bytes) in [metric::NFS_READ, metric::NFS_WRITTEN].into_iter().zip(bytes) {
        sample.put_if_known(metric.labelled("mount", mount), bytes);
    }
}

/// Identifies the mounts that share one set of counters.
///
/// The kernel counts per superblock. Mounts of different directories of one file system on a server
/// usually share a superblock, and mounts of one directory with different options do not.
#[derive(PartialEq, Eq, Hash)]
enum CounterSet<'a> {
    /// The device number in `mountinfo`.
    Superblock(&'a str),
    /// The server and the counters' values, for a mount that `mountinfo` does not list.
    Values(&'a str, &'a str),
}

/// The device number of each NFS mount, by its export and its mount point.
fn superblocks(mountinfo: &str) -> HashMap<(&str, &str), &str> {
    let mounts = mountinfo.lines().filter_map(|line| {
        let (mount, file_system) = line.split_once(" - nfs")?;
        let mut fields = mount.split(' ');
        let device = fields.nth(2)?;
        let mount_point = fields.nth(1)?;
        let export = file_system.split(' ').nth(1)?;
        Some(((export, mount_point), device))
    });
    mounts.collect()
}

impl Sensor for Nfs {
    fn read(&mut self, sample: &mut Sample) {
        // If the NFS client module is not loaded, skip reading the mounts.
        let Some(totals) = sysfs::text(self.proc.join("net/rpc/nfs")) else { return };
        exporter::nfs::put_client(&totals, &mut self.exported);
        let calls = totals.lines().find_map(|line| line.strip_prefix("rpc ")).unwrap_or_default();
        for (metric, count) in
            [metric::NFS_REQUESTS, metric::NFS_RETRANSMISSIONS].into_iter().zip(calls.split(' '))
        {
            sample.put_if_known(metric.of_node(), count.parse().ok());
        }
        let mounts = sysfs::text(self.proc.join("self/mountstats")).unwrap_or_default();
        let mountinfo = sysfs::text(self.proc.join("self/mountinfo")).unwrap_or_default();
        let superblocks = superblocks(&mountinfo);
        let mut counted = HashSet::new();
        let mut others = HashMap::new();
        let mut mount = None;
        for line in mounts.lines() {
            let mut words = line.split_ascii_whitespace();
            match (words.next(), mount) {
                (Some("device"), _) => mount = words.next().zip(words.nth(2)),
                (Some("bytes:"), Some((export, path))) => {
                    let server = export.split_once(":/").map_or(export, |(server, _)| server);
                    let set = match superblocks.get(&(export, path)) {
                        Some(device) => CounterSet::Superblock(device),
                        None => CounterSet::Values(server, line),
                    };
                    if !counted.insert(set) {
                        continue;
                    }
                    let mut figures = words.skip(APPLICATION_BYTE_FIELDS);
                    let bytes = [(); 2].map(|()| figures.next()?.parse().ok());
                    if counted.len() <= MAX_DEVICES {
                        put_bytes(sample, &path.replace("\\040", " "), bytes);
                    } else if let [Some(read), Some(written)] = bytes {
                        others.insert(path.to_owned(), [read, written]);
                    }
                }
                _ => {}
            }
        }
        if let Some(bytes) = self.others.advance(others) {
            put_bytes(sample, OTHER_MOUNTS, bytes.map(Some));
        }
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}
