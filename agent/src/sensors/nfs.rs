//! What the NFS client has moved to and from its servers. Reading this asks no server.

use std::path::{Path, PathBuf};

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;

use super::{MAX_DEVICES, Sensor, sysfs};

/// The first four count what programs read and wrote, from the cache or not.
const BEFORE_SERVER_BYTES: usize = 4;

pub(super) struct Nfs(PathBuf);

impl Nfs {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.join("proc"))
    }
}

impl Sensor for Nfs {
    fn read(&mut self, sample: &mut Sample) {
        // Without the client's module, the list of mounts is not worth reading.
        let Some(totals) = sysfs::text(self.0.join("net/rpc/nfs")) else { return };
        let calls = totals.lines().find_map(|line| line.strip_prefix("rpc ")).unwrap_or_default();
        for (metric, count) in
            [metric::NFS_REQUESTS, metric::NFS_RETRANSMISSIONS].into_iter().zip(calls.split(' '))
        {
            sample.put_if_known(metric.of_node(), count.parse().ok());
        }
        let mounts = sysfs::text(self.0.join("self/mountstats")).unwrap_or_default();
        let (mut mount, mut exports) = (None, Vec::new());
        for line in mounts.lines() {
            let mut words = line.split_ascii_whitespace();
            match words.next() {
                Some("device") => mount = words.next().zip(words.nth(2)),
                // Two mounts of one export have the same counters.
                Some("bytes:") if exports.len() < MAX_DEVICES => {
                    let Some((export, path)) =
                        mount.filter(|(export, _)| !exports.contains(export))
                    else {
                        continue;
                    };
                    exports.push(export);
                    for (metric, bytes) in [metric::NFS_READ, metric::NFS_WRITTEN]
                        .into_iter()
                        .zip(words.skip(BEFORE_SERVER_BYTES))
                    {
                        sample.put_if_known(
                            metric.labelled("mount", path.replace("\\040", " ")),
                            bytes.parse().ok(),
                        );
                    }
                }
                _ => {}
            }
        }
    }
}
