//! Reads block device counters. Only whole disks count, so that no byte is counted twice.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;
use procfs::DiskStat;

use super::device_totals::DeviceTotals;
use super::exporter::{GroupWriter, storage};
use super::kernel_file::KernelFile;
use super::{MAX_DEVICES, Sensor};

/// The unit of `/proc/diskstats`, whatever the disk's own sector size.
pub(super) const SECTOR_BYTES: u64 = 512;

enum DeviceClass {
    Disk,
    /// One of the paths to a multipath NVMe disk, with that disk's name.
    PathTo(String),
    /// A partition, or a device that is built on others.
    Other,
}

/// A multipath disk's counters, summed from those of its paths.
#[derive(Default)]
struct PathSums {
    bytes: DeviceTotals,
    operations: DeviceTotals,
    /// Each path's busy time at the last reading.
    path_busy_ms: HashMap<String, u64>,
    busy_ms: u64,
}

struct DiskCounters {
    /// Bytes read and written.
    bytes: [u64; 2],
    operations: [u64; 2],
    busy_ms: u64,
}

pub(super) struct Disks {
    stats: KernelFile,
    block: PathBuf,
    classes: HashMap<String, DeviceClass>,
    path_sums: HashMap<String, PathSums>,
    totals: DeviceTotals,
    exported: GroupWriter,
}

impl Disks {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            stats: KernelFile::new(root.join("proc/diskstats")),
            block: root.join("sys/block"),
            classes: HashMap::new(),
            path_sums: HashMap::new(),
            totals: DeviceTotals::default(),
            exported: GroupWriter::default(),
        }
    }
}

/// The multipath disk that `path` leads to. The kernel names the paths to `nvme0n1` after their
/// controllers, as in `nvme0c3n1`.
fn multipath_disk(path: &str) -> Option<String> {
    let (subsystem, rest) = path.strip_prefix("nvme")?.split_once('c')?;
    let (_controller, namespace) = rest.split_once('n')?;
    Some(format!("nvme{subsystem}n{namespace}"))
}

pub(super) fn is_virtual(name: &str) -> bool {
    ["loop", "ram", "zram", "dm-", "md", "zd"].iter().any(|prefix| name.starts_with(prefix))
}

/// Classifies a block device. Partitions have no entry in `/sys/block`, and devices built on others
/// list them as slaves.
fn classify(block: &Path, name: &str) -> DeviceClass {
    if let Some(disk) = multipath_disk(name) {
        return DeviceClass::PathTo(disk);
    }
    let dir = block.join(name.replace('/', "!"));
    let has_slaves = || fs::read_dir(dir.join("slaves")).is_ok_and(|mut all| all.next().is_some());
    if !is_virtual(name) && dir.exists() && !has_slaves() {
        DeviceClass::Disk
    } else {
        DeviceClass::Other
    }
}

impl DiskCounters {
    fn of(disk: &DiskStat) -> Self {
        Self {
            bytes: [disk.sectors_read, disk.sectors_written].map(|n| n * SECTOR_BYTES),
            operations: [disk.reads, disk.writes],
            busy_ms: disk.time_in_progress,
        }
    }
}

impl PathSums {
    fn advance(&mut self, paths: &[DiskStat]) -> Option<DiskCounters> {
        // Use the busiest path. Paths can be busy at the same time, so a sum could exceed the
        // elapsed time.
        let busy_steps = paths.iter().map(|path| {
            let before = self.path_busy_ms.get(&path.name).unwrap_or(&0);
            path.time_in_progress.saturating_sub(*before)
        });
        self.busy_ms += busy_steps.max()?;
        self.path_busy_ms =
            paths.iter().map(|path| (path.name.clone(), path.time_in_progress)).collect();
        let by_path = |pick: fn(DiskCounters) -> [u64; 2]| {
            paths.iter().map(|path| (path.name.clone(), pick(DiskCounters::of(path)))).collect()
        };
        Some(DiskCounters {
            bytes: self.bytes.advance(by_path(|counters| counters.bytes))?,
            operations: self.operations.advance(by_path(|counters| counters.operations))?,
            busy_ms: self.busy_ms,
        })
    }
}

impl Sensor for Disks {
    fn read(&mut self, sample: &mut Sample) {
        let mut paths = HashMap::<String, Vec<DiskStat>>::new();
        let disks = self.stats.read(|text| {
            if self.classes.len() > 2 * text.lines().count() {
                self.classes.clear();
            }
            storage::put_disks(text, &mut self.exported);
            let mut disks = Vec::new();
            for line in text.lines() {
                let name = line.split_ascii_whitespace().nth(2).unwrap_or_default();
                let known = self.classes.entry(name.to_owned());
                match known.or_insert_with(|| classify(&self.block, name)) {
                    DeviceClass::Disk => disks.push(DiskStat::from_line(line)?),
                    DeviceClass::PathTo(disk) => {
                        paths.entry(disk.clone()).or_default().push(DiskStat::from_line(line)?);
                    }
                    DeviceClass::Other => {}
                }
            }
            Ok(disks)
        });
        let Some(disks) = disks else { return };
        self.path_sums.retain(|name, _| disks.iter().any(|disk| disk.name == *name));

        let mut bytes_by_disk = HashMap::new();
        for (index, disk) in disks.into_iter().enumerate() {
            // Older kernels count a multipath disk's I/O only on its paths, and newer ones on both.
            let paths = paths.get(&disk.name).filter(|_| disk.reads == 0 && disk.writes == 0);
            let summed = paths.and_then(|paths| {
                self.path_sums.entry(disk.name.clone()).or_default().advance(paths)
            });
            let DiskCounters { bytes, operations, busy_ms } =
                summed.unwrap_or(DiskCounters::of(&disk));
            if index < MAX_DEVICES {
                for (metric, value) in [
                    (metric::DISK_READ, bytes[0]),
                    (metric::DISK_WRITTEN, bytes[1]),
                    (metric::DISK_READS, operations[0]),
                    (metric::DISK_WRITES, operations[1]),
                    (metric::DISK_BUSY, busy_ms),
                ] {
                    sample.put(metric.labelled("device", &disk.name), value);
                }
            }
            bytes_by_disk.insert(disk.name, bytes);
        }
        if let Some([read, written]) = self.totals.advance(bytes_by_disk) {
            sample.put(metric::IO_READ.of_node(), read);
            sample.put(metric::IO_WRITTEN.of_node(), written);
        }
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}
