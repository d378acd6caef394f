//! Reads the Lustre client's counts of bytes and metadata operations.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;

use super::{MAX_DEVICES, Sensor, sysfs};

/// Where the statistics are since Lustre 2.12, and where they were before.
const STATS_DIRS: [&str; 2] = ["sys/kernel/debug/lustre/llite", "proc/fs/lustre/llite"];
const METADATA_OPERATIONS: &str =
    "open close getattr setattr create mknod mkdir rmdir link symlink unlink rename statfs";
/// A directory that lists the mounts to any user, even under kernel lockdown.
const MOUNT_LIST: &str = "sys/fs/lustre/llite";

pub(super) struct Lustre {
    root: PathBuf,
    has_statistics: bool,
}

impl Lustre {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.into(), has_statistics: false }
    }

    /// Whether kernel lockdown is on. Its file lists every mode, with the current one in brackets.
    fn is_locked_down(&self) -> bool {
        let modes = sysfs::text(self.root.join("sys/kernel/security/lockdown"));
        modes.is_some_and(|modes| modes.contains('[') && !modes.contains("[none]"))
    }
}

impl Sensor for Lustre {
    fn limitation(&self) -> Option<String> {
        let has_mounts = |place: &&str| !sysfs::entries(self.root.join(place), "").is_empty();
        if self.has_statistics || !STATS_DIRS.iter().chain([&MOUNT_LIST]).any(has_mounts) {
            return None;
        }
        let cause = if self.is_locked_down() {
            "kernel lockdown, which Secure Boot usually turns on, denies access even to root"
        } else {
            "reading them needs root, and debugfs mounted at /sys/kernel/debug"
        };
        Some(format!("Lustre's statistics in debugfs cannot be read: {cause}"))
    }

    fn read(&mut self, sample: &mut Sample) {
        let mut totals = BTreeMap::<String, [u64; 3]>::new();
        let mounts = STATS_DIRS.iter().flat_map(|place| sysfs::entries(self.root.join(place), ""));
        for (name, dir) in mounts {
            let Some(stats) = sysfs::text(dir.join("stats")) else { continue };
            // Drop the address after the hyphen, which changes with every mount.
            let name = name.rsplit_once('-').map_or(&*name, |(name, _)| name);
            let total = totals.entry(name.into()).or_default();
            // Lines look like `read_bytes 12 samples [bytes] MIN MAX SUM`. An operation that has
            // never happened has no line.
            for words in stats.lines().map(|line| line.split_ascii_whitespace().collect::<Vec<_>>())
            {
                let (place, figure) = match words[..] {
                    ["read_bytes", _, _, _, _, _, sum, ..] => (0, sum),
                    ["write_bytes", _, _, _, _, _, sum, ..] => (1, sum),
                    [operation, count, ..]
                        if METADATA_OPERATIONS.split(' ').any(|one| one == operation) =>
                    {
                        (2, count)
                    }
                    _ => continue,
                };
                total[place] = total[place].wrapping_add(figure.parse().unwrap_or(0));
            }
        }
        self.has_statistics = !totals.is_empty();
        for (name, total) in totals.into_iter().take(MAX_DEVICES) {
            let metrics = [metric::LUSTRE_READ, metric::LUSTRE_WRITTEN, metric::LUSTRE_METADATA];
            for (metric, total) in metrics.into_iter().zip(total) {
                sample.put(metric.labelled("filesystem", &name), total)
            }
        }
    }
}
