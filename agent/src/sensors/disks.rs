//! Block devices. Only whole disks count, so that no byte is counted twice.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;
use procfs::DiskStat;

use super::source::Source;
use super::totals::Totals;
use super::{MAX_DEVICES, Sensor};

/// `/proc/diskstats` counts in these, whatever the disk's own sector size.
const SECTOR_BYTES: u64 = 512;

pub(super) struct Disks {
    stats: Source,
    block: PathBuf,
    is_disk: HashMap<String, bool>,
    totals: Totals,
}

impl Disks {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            stats: Source::new(root.join("proc/diskstats")),
            block: root.join("sys/block"),
            is_disk: HashMap::new(),
            totals: Totals::default(),
        }
    }
}

/// Partitions have no entry in `/sys/block`, and devices built on others list them as slaves.
fn is_disk(block: &Path, name: &str) -> bool {
    let dir = block.join(name.replace('/', "!"));
    let is_virtual = ["loop", "ram", "zram", "dm-", "md", "zd"].iter().any(|p| name.starts_with(p));
    let has_slaves = || fs::read_dir(dir.join("slaves")).is_ok_and(|mut all| all.next().is_some());
    // The hidden ones are the paths to a multipath NVMe disk.
    let is_hidden = || fs::read(dir.join("hidden")).is_ok_and(|flag| flag.starts_with(b"1"));
    !is_virtual && dir.exists() && !has_slaves() && !is_hidden()
}

impl Sensor for Disks {
    fn read(&mut self, sample: &mut Sample) {
        let disks = self.stats.read(|text| {
            if self.is_disk.len() > 2 * text.lines().count() {
                self.is_disk.clear();
            }
            let disks = text.lines().filter(|line| {
                let name = line.split_ascii_whitespace().nth(2).unwrap_or_default();
                let known = self.is_disk.entry(name.to_owned());
                *known.or_insert_with(|| is_disk(&self.block, name))
            });
            disks.map(DiskStat::from_line).collect::<Result<Vec<_>, _>>()
        });
        let Some(disks) = disks else { return };
        let bytes =
            |disk: &DiskStat| [disk.sectors_read, disk.sectors_written].map(|n| n * SECTOR_BYTES);
        for disk in disks.iter().take(MAX_DEVICES) {
            let [read, written] = bytes(disk);
            for (metric, value) in [
                (metric::DISK_READ, read),
                (metric::DISK_WRITTEN, written),
                (metric::DISK_READS, disk.reads),
                (metric::DISK_WRITES, disk.writes),
                (metric::DISK_BUSY, disk.time_in_progress),
            ] {
                sample.put(metric.labelled("device", &disk.name), value);
            }
        }
        let counters = disks.iter().map(|disk| (disk.name.clone(), bytes(disk)));
        if let Some([read, written]) = self.totals.advance(counters.collect()) {
            sample.put(metric::IO_READ.of_node(), read);
            sample.put(metric::IO_WRITTEN.of_node(), written);
        }
    }
}
