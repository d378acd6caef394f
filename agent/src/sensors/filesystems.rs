//! Reads how full the file systems are.
//!
//! `statvfs` on a network file system can hang forever, so each is queried on its own thread, one
//! call at a time, and a hang is itself reported as a metric.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use nix::sys::statvfs::{Statvfs, statvfs};
use procfs::{FromBufRead, MountEntry};

use super::kernel_file::KernelFile;
use super::{MAX_DEVICES, Sensor};

/// The number of sampling rounds between reads of the mount table, and between queries to one
/// server.
const REFRESH_ROUNDS: u64 = 10;
const STALLED_AFTER_ROUNDS: u64 = 3;
const REMOTE_FS_TYPES: &[&str] = &[
    "9p",
    "beegfs",
    "ceph",
    "cifs",
    "fuse.glusterfs",
    "fuse.sshfs",
    "fuseblk",
    "gfs2",
    "gpfs",
    "lustre",
    "nfs",
    "nfs4",
    "ocfs2",
    "panfs",
    "smb3",
    "virtiofs",
    "wekafs",
];

#[derive(Default)]
struct Mount {
    remote: bool,
    space: Option<Statvfs>,
    /// The outstanding query: the round in which it began, and its thread.
    pending: Option<(u64, JoinHandle<Option<Statvfs>>)>,
}

pub(super) struct Filesystems {
    root: PathBuf,
    table: KernelFile,
    mounts: BTreeMap<String, Mount>,
    round: u64,
}

impl Filesystems {
    pub(super) fn new(root: &Path) -> Self {
        let table = KernelFile::new(root.join("proc/self/mounts"));
        Self { root: root.to_owned(), table, mounts: BTreeMap::new(), round: 0 }
    }

    fn list_mounts(&mut self) {
        let table = self.table.read(|text| Vec::<MountEntry>::from_buf_read(text.as_bytes()));
        let mut before = std::mem::take(&mut self.mounts);
        let mut devices = HashSet::new();
        for MountEntry { fs_spec: device, fs_file: path, fs_vfstype: kind, .. } in
            table.into_iter().flatten()
        {
            let remote = REMOTE_FS_TYPES.contains(&kind.as_str());
            let is_storage = remote || kind == "zfs" || device.starts_with("/dev/");
            let wanted = ["/", "/tmp", "/dev/shm"].contains(&path.as_str())
                | (is_storage && kind != "squashfs" && devices.insert(device));
            if wanted && self.mounts.len() < MAX_DEVICES {
                let known = before.remove(&path).or_else(|| self.mounts.remove(&path));
                self.mounts.insert(path, Mount { remote, ..known.unwrap_or_default() });
            }
        }
    }
}

impl Mount {
    /// Collects a finished query, and starts another if one is due. Returns whether the server has
    /// stalled.
    fn poll_server(&mut self, path: PathBuf, round: u64) -> bool {
        if let Some((_, thread)) = self.pending.take_if(|(_, thread)| thread.is_finished()) {
            self.space = thread.join().ok().flatten();
        }
        if self.pending.is_none() && round.is_multiple_of(REFRESH_ROUNDS) {
            let thread = thread::Builder::new().spawn(move || statvfs(&path).ok());
            self.pending = thread.ok().map(|thread| (round, thread));
        }
        self.pending.as_ref().is_some_and(|(asked, _)| round >= asked + STALLED_AFTER_ROUNDS)
    }
}

impl Sensor for Filesystems {
    fn read(&mut self, sample: &mut Sample) {
        if self.round.is_multiple_of(REFRESH_ROUNDS) {
            self.list_mounts();
        }
        for (name, mount) in &mut self.mounts {
            let path = self.root.join(name.trim_start_matches('/'));
            if mount.remote {
                let stalled = mount.poll_server(path, self.round);
                mount.space.take_if(|_| stalled);
                sample.put(metric::FILESYSTEM_STALLED.labelled("mount", name), stalled.into());
            } else {
                mount.space = statvfs(&path).ok();
            }
            let Some(space) = mount.space else { continue };
            for (metric, blocks) in [
                (metric::FILESYSTEM_SIZE, space.blocks()),
                (metric::FILESYSTEM_USED, space.blocks().saturating_sub(space.blocks_free())),
                (metric::FILESYSTEM_AVAILABLE, space.blocks_available()),
            ] {
                let bytes = blocks.saturating_mul(space.fragment_size());
                sample.put(metric.labelled("mount", name), bytes);
            }
        }
        self.round += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_does_not_answer_is_asked_once_and_reported() {
        let (_never, answer) = std::sync::mpsc::channel();
        let hung = thread::spawn(move || answer.recv().ok());
        let mut mount = Mount { remote: true, space: None, pending: Some((0, hung)) };
        let stalled =
            [1, STALLED_AFTER_ROUNDS, REFRESH_ROUNDS].map(|n| mount.poll_server("/".into(), n));
        assert_eq!(stalled, [false, true, true]);
        assert_eq!(mount.pending.unwrap().0, 0);
    }
}
