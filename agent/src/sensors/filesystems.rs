//! Reads how full the file systems are.
//!
//! `statvfs` on a network file system can hang forever, so each is queried on its own thread, one
//! call at a time, and a hang is itself reported as a metric. The same goes for any file system
//! that is not known to be local, or that is mounted beneath such a file system.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;
use nix::errno::Errno;
use nix::sys::stat::{major, minor};
use nix::sys::statvfs::{Statvfs, statvfs};
use procfs::{FromBufRead, MountEntry};

use super::exporter::GroupWriter;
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

/// The types that hold no files of their own, which node_exporter leaves out.
const VIRTUAL_FS_TYPES: &str = "autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts \
    devtmpfs erofs fusectl hugetlbfs iso9660 mqueue nsfs overlay proc pstore rpc_pipefs securityfs \
    selinuxfs squashfs sysfs tracefs";
/// The mounts below these directories get none of node_exporter's series. Most of them come and go
/// with containers and logins.
const UNEXPORTED_DIRS: &str = "/dev/ /proc/ /sys/ /run/containerd/ /run/credentials/ /run/docker/ \
    /run/k3s/ /run/user/ /var/lib/containerd/ /var/lib/containers/storage/ /var/lib/docker/ \
    /var/lib/kubelet/";

/// A file system's space and its device number.
type Space = Result<(Statvfs, Option<u64>), Errno>;

#[derive(Default)]
struct Mount {
    device: String,
    kind: String,
    is_read_only: bool,
    may_hang: bool,
    /// Whether the mount has Anthill's own series, which each file system has only once.
    is_measured: bool,
    /// Whether the mount has node_exporter's series.
    is_exported: bool,
    space: Option<Space>,
    /// The outstanding query: the round in which it began, and its thread.
    pending: Option<(u64, JoinHandle<Space>)>,
}

pub(super) struct Filesystems {
    root: PathBuf,
    table: KernelFile,
    mounts: BTreeMap<String, Mount>,
    round: u64,
    exported: GroupWriter,
}

fn space_of(path: &Path) -> Space {
    Ok((statvfs(path)?, path.metadata().ok().map(|found| found.dev())))
}

fn is_remote(entry: &MountEntry) -> bool {
    REMOTE_FS_TYPES.contains(&entry.fs_vfstype.as_str())
}

fn is_on_local_disk(entry: &MountEntry) -> bool {
    entry.fs_vfstype == "zfs" || entry.fs_spec.starts_with("/dev/")
}

fn is_virtual(entry: &MountEntry) -> bool {
    VIRTUAL_FS_TYPES.split(' ').any(|kind| kind == entry.fs_vfstype)
}

fn may_hang(entry: &MountEntry) -> bool {
    let kind = entry.fs_vfstype.as_str();
    let is_in_memory = ["tmpfs", "ramfs", "rootfs"].contains(&kind) || is_virtual(entry);
    is_remote(entry) || kind.starts_with("fuse.") || !(is_in_memory || is_on_local_disk(entry))
}

impl Filesystems {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            table: KernelFile::new(root.join("proc/self/mounts")),
            mounts: BTreeMap::new(),
            round: 0,
            exported: GroupWriter::default(),
        }
    }

    fn list_mounts(&mut self) {
        let table = self.table.read(|text| Vec::<MountEntry>::from_buf_read(text.as_bytes()));
        let table = table.unwrap_or_default();
        let hanging = table.iter().filter(|entry| may_hang(entry));
        let hanging: HashSet<&Path> = hanging.map(|entry| Path::new(&entry.fs_file)).collect();
        let mut devices = HashSet::new();
        let mut entries = Vec::from_iter(table.iter().map(|entry| {
            let is_storage = is_remote(entry) || is_on_local_disk(entry);
            let is_measured = ["/", "/tmp", "/dev/shm"].contains(&entry.fs_file.as_str())
                | (is_storage && entry.fs_vfstype != "squashfs" && devices.insert(&entry.fs_spec));
            (is_measured, entry)
        }));
        entries.sort_by_key(|(is_measured, _)| !is_measured);
        let mut before = std::mem::take(&mut self.mounts);
        for (is_measured, entry) in entries {
            let path = &entry.fs_file;
            let is_exported =
                !is_virtual(entry) && !UNEXPORTED_DIRS.split(' ').any(|dir| path.starts_with(dir));
            let is_wanted = is_measured || (is_exported && !self.mounts.contains_key(path));
            if is_wanted && self.mounts.len() < MAX_DEVICES {
                let known = before.remove(path).or_else(|| self.mounts.remove(path));
                let mount = Mount {
                    device: entry.fs_spec.clone(),
                    kind: entry.fs_vfstype.clone(),
                    is_read_only: entry.fs_mntops.contains_key("ro"),
                    may_hang: Path::new(path).ancestors().any(|dir| hanging.contains(dir)),
                    is_measured,
                    is_exported,
                    ..known.unwrap_or_default()
                };
                self.mounts.insert(path.clone(), mount);
            }
        }
    }
}

impl Mount {
    /// Collects a finished query, and starts another if one is due. Returns whether the server has
    /// stalled.
    fn poll_server(&mut self, path: PathBuf, round: u64) -> bool {
        if let Some((_, thread)) = self.pending.take_if(|(_, thread)| thread.is_finished()) {
            self.space = thread.join().ok();
        }
        if self.pending.is_none() && round.is_multiple_of(REFRESH_ROUNDS) {
            let thread = thread::Builder::new().spawn(move || space_of(&path));
            self.pending = thread.ok().map(|thread| (round, thread));
        }
        self.pending.as_ref().is_some_and(|(asked, _)| round >= asked + STALLED_AFTER_ROUNDS)
    }

    fn measure(&self, path: &str, is_stalled: bool, sample: &mut Sample) {
        if self.may_hang {
            sample.put(metric::FILESYSTEM_STALLED.labelled("mount", path), is_stalled.into());
        }
        let Some(Ok((space, _))) = self.space else { return };
        for (metric, blocks) in [
            (metric::FILESYSTEM_SIZE, space.blocks()),
            (metric::FILESYSTEM_USED, space.blocks().saturating_sub(space.blocks_free())),
            (metric::FILESYSTEM_AVAILABLE, space.blocks_available()),
        ] {
            sample
                .put(metric.labelled("mount", path), blocks.saturating_mul(space.fragment_size()));
        }
    }

    fn export(&self, path: &str, is_stalled: bool, out: &mut GroupWriter) {
        let error = match self.space {
            _ if is_stalled => "mountpoint timeout".into(),
            Some(Err(error)) => error.desc().to_lowercase(),
            Some(Ok(_)) => String::new(),
            None => return,
        };
        let device = ("device", self.device.as_str());
        let path = ("mountpoint", path);
        let labels = [device, ("fstype", &self.kind), path, ("device_error", &error)];
        out.put("filesystem_device_error", &labels, Some((!error.is_empty()).into()));
        out.put("filesystem_readonly", &labels, Some(self.is_read_only.into()));
        let Some(Ok((space, number))) = self.space else { return };
        for (name, count, unit) in [
            ("filesystem_size_bytes", space.blocks(), space.fragment_size()),
            ("filesystem_free_bytes", space.blocks_free(), space.fragment_size()),
            ("filesystem_avail_bytes", space.blocks_available(), space.fragment_size()),
            ("filesystem_files", space.files(), 1),
            ("filesystem_files_free", space.files_free(), 1),
        ] {
            out.put(name, &labels, count.saturating_mul(unit).try_into().ok());
        }
        if let Some(number) = number {
            let [major, minor] = [major(number), minor(number)].map(|part| part.to_string());
            let labels = [device, ("major", &major), ("minor", &minor), path];
            out.put("filesystem_mount_info", &labels, Some(1));
        }
    }
}

impl Sensor for Filesystems {
    fn read(&mut self, sample: &mut Sample) {
        let is_refresh = self.round.is_multiple_of(REFRESH_ROUNDS);
        if is_refresh {
            self.list_mounts();
        }
        for (name, mount) in &mut self.mounts {
            let path = self.root.join(name.trim_start_matches('/'));
            let is_stalled = mount.may_hang && mount.poll_server(path.clone(), self.round);
            if is_stalled {
                mount.space = None;
            } else if !mount.may_hang && (mount.is_measured || is_refresh) {
                mount.space = Some(space_of(&path));
            }
            if mount.is_measured {
                mount.measure(name, is_stalled, sample);
            }
            if mount.is_exported {
                mount.export(name, is_stalled, &mut self.exported);
            }
        }
        self.round += 1;
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_does_not_answer_is_asked_once_and_reported() {
        let (_never, answer) = std::sync::mpsc::channel();
        let hung = thread::spawn(move || answer.recv().unwrap_or(Err(Errno::EIO)));
        let mut mount = Mount { pending: Some((0, hung)), ..Mount::default() };
        let stalled =
            [1, STALLED_AFTER_ROUNDS, REFRESH_ROUNDS].map(|n| mount.poll_server("/".into(), n));
        assert_eq!(stalled, [false, true, true]);
        assert_eq!(mount.pending.unwrap().0, 0);
    }

    #[test]
    fn only_mounts_that_are_local_all_the_way_are_queried_on_the_sampling_thread() {
        let root = tempfile::tempdir().unwrap();
        let table = "/dev/sda / ext4 rw 0 0\ntmpfs /run tmpfs rw 0 0\na:/ /home nfs4 rw 0 0\n\
            /dev/sdb /home/a xfs rw 0 0\n/dev/sdc /home2 xfs rw 0 0\ncvmfs2 /cvmfs fuse ro 0 0\n";
        std::fs::create_dir_all(root.path().join("proc/self")).unwrap();
        std::fs::write(root.path().join("proc/self/mounts"), table).unwrap();
        let mut sensor = Filesystems::new(root.path());
        sensor.list_mounts();
        let local = sensor.mounts.iter().filter(|(_, mount)| !mount.may_hang);
        assert_eq!(Vec::from_iter(local.map(|(path, _)| path)), ["/", "/home2", "/run"]);
        assert_eq!(sensor.mounts.len(), 6);
    }
}
