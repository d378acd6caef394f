//! What programs have asked of the Lustre client.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;

use super::{MAX_DEVICES, Sensor, sysfs};

/// Since Lustre 2.12, and before.
const PLACES: [&str; 2] = ["sys/kernel/debug/lustre/llite", "proc/fs/lustre/llite"];
const METADATA: &str =
    "open close getattr setattr create mknod mkdir rmdir link symlink unlink rename statfs";
/// Lists the mounts to any user, and also under lockdown.
const MOUNT_LIST: &str = "sys/fs/lustre/llite";

pub(super) struct Lustre {
    root: PathBuf,
    has_statistics: bool,
}

impl Lustre {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.into(), has_statistics: false }
    }

    /// The file lists every mode, with the current one in brackets.
    fn is_locked_down(&self) -> bool {
        let modes = sysfs::text(self.root.join("sys/kernel/security/lockdown"));
        modes.is_some_and(|modes| modes.contains('[') && !modes.contains("[none]"))
    }
}

impl Sensor for Lustre {
    fn limitation(&self) -> Option<String> {
        let has_mounts = |place: &&str| !sysfs::entries(self.root.join(place), "").is_empty();
        if self.has_statistics || !PLACES.iter().chain([&MOUNT_LIST]).any(has_mounts) {
            return None;
        }
        let cause = if self.is_locked_down() {
            "kernel lockdown, which Secure Boot usually turns on, denies them even to root"
        } else {
            "they need root, and debugfs mounted at /sys/kernel/debug"
        };
        Some(format!("Lustre's statistics in debugfs cannot be read: {cause}"))
    }

    fn read(&mut self, sample: &mut Sample) {
        let mut totals = BTreeMap::<String, [u64; 3]>::new();
        let mounts = PLACES.iter().flat_map(|place| sysfs::entries(self.root.join(place), ""));
        for (name, dir) in mounts {
            let Some(stats) = sysfs::text(dir.join("stats")) else { continue };
            // After the hyphen comes an address, which changes with every mount.
            let name = name.rsplit_once('-').map_or(&*name, |(name, _)| name);
            let total = totals.entry(name.into()).or_default();
            // Such as `read_bytes 12 samples [bytes] MIN MAX SUM`. What has not happened has no line.
            for words in stats.lines().map(|line| line.split_ascii_whitespace().collect::<Vec<_>>())
            {
                let (place, figure) = match words[..] {
                    ["read_bytes", _, _, _, _, _, sum, ..] => (0, sum),
                    ["write_bytes", _, _, _, _, _, sum, ..] => (1, sum),
                    [operation, count, ..] if METADATA.split(' ').any(|one| one == operation) => {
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
            metrics.into_iter().zip(total).for_each(|(metric, total)| {
                sample.put(metric.labelled("filesystem", &name), total)
            });
        }
    }
}
