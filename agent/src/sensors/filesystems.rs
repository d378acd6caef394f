//! How full the file systems are.
//!
//! Asking a network file system can hang for good, so each is asked from a thread of its own, one
//! question at a time, and the hang is itself a metric.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;
use nix::sys::statvfs::{Statvfs, statvfs};
use procfs::{FromBufRead, MountEntry};

use super::source::Source;
use super::{MAX_DEVICES, Sensor};

/// Rounds between looks at the mount table, and between questions to one server.
const SLOW_ROUNDS: u64 = 10;
const STALLED_AFTER_ROUNDS: u64 = 3;
const REMOTE: &[&str] = &[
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
    /// The round in which it was asked, and the thread that waits.
    question: Option<(u64, JoinHandle<Option<Statvfs>>)>,
}

pub(super) struct Filesystems {
    root: PathBuf,
    table: Source,
    mounts: BTreeMap<String, Mount>,
    round: u64,
}

impl Filesystems {
    pub(super) fn new(root: &Path) -> Self {
        let table = Source::new(root.join("proc/self/mounts"));
        Self { root: root.to_owned(), table, mounts: BTreeMap::new(), round: 0 }
    }

    fn list_mounts(&mut self) {
        let table = self.table.read(|text| Vec::<MountEntry>::from_buf_read(text.as_bytes()));
        let mut before = std::mem::take(&mut self.mounts);
        let mut devices = HashSet::new();
        for MountEntry { fs_spec: device, fs_file: path, fs_vfstype: kind, .. } in
            table.into_iter().flatten()
        {
            let remote = REMOTE.contains(&kind.as_str());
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
    /// Collects an answer or asks again. Returns whether the server has stalled.
    fn poll_server(&mut self, path: PathBuf, round: u64) -> bool {
        if let Some((_, thread)) = self.question.take_if(|(_, thread)| thread.is_finished()) {
            self.space = thread.join().ok().flatten();
        }
        if self.question.is_none() && round.is_multiple_of(SLOW_ROUNDS) {
            let thread = thread::Builder::new().spawn(move || statvfs(&path).ok());
            self.question = thread.ok().map(|thread| (round, thread));
        }
        self.question.as_ref().is_some_and(|(asked, _)| round >= asked + STALLED_AFTER_ROUNDS)
    }
}

impl Sensor for Filesystems {
    fn read(&mut self, sample: &mut Sample) {
        if self.round.is_multiple_of(SLOW_ROUNDS) {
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
        let mut mount = Mount { remote: true, space: None, question: Some((0, hung)) };
        let stalled =
            [1, STALLED_AFTER_ROUNDS, SLOW_ROUNDS].map(|n| mount.poll_server("/".into(), n));
        assert_eq!(stalled, [false, true, true]);
        assert_eq!(mount.question.unwrap().0, 0);
    }
}
