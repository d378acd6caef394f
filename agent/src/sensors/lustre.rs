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

pub(super) struct Lustre(PathBuf);

impl Lustre {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.into())
    }
}

impl Sensor for Lustre {
    fn read(&mut self, sample: &mut Sample) {
        let mut totals = BTreeMap::<String, [u64; 3]>::new();
        let mounts = PLACES.iter().flat_map(|place| sysfs::entries(self.0.join(place), ""));
        for (name, dir) in mounts.take(MAX_DEVICES) {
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
        for (name, total) in totals {
            let metrics = [metric::LUSTRE_READ, metric::LUSTRE_WRITTEN, metric::LUSTRE_METADATA];
            metrics.into_iter().zip(total).for_each(|(metric, total)| {
                sample.put(metric.labelled("filesystem", &name), total)
            });
        }
    }
}
