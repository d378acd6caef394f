//! Estimates the I/O on parallel file systems that the kernel does not count as storage I/O.
//!
//! The kernel misses all of GPFS's I/O, and Lustre's direct I/O; BeeGFS reports all of its own. The
//! kernel does count every byte that a thread passes to `read` and `write`, but that includes
//! pipes, sockets and cached files. So a process's open descriptors decide how many of those bytes
//! to count. Bytes that cannot be told from such traffic are left out.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anthill_profiler::process::descriptor::{self, DescriptorInfo};
use anthill_profiler::process::read_kernel_file;
use anthill_profiler::process::tree::{self, ThreadIo};
use nix::libc;
use procfs::process::Stat;
use procfs::{FromBufRead, MountEntry};

use crate::os::paths::hardware_root;

/// How often the mount table is reread, since an automounter can add a file system while a job
/// runs.
const MOUNT_REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// The most descriptors of one process whose paths are read.
const MAX_DESCRIPTORS: usize = 16_384;
/// The most descriptors of one process that are examined on other file systems, pipes and sockets.
/// They only show that some traffic is not storage I/O, so a few are enough. An MPI rank may have a
/// socket for each of its peers.
const MAX_OTHER_DESCRIPTORS: usize = 256;
const GPFS: &str = "gpfs";
const LUSTRE: &str = "lustre";

/// The mount table, or nothing on a node that has neither GPFS nor Lustre.
#[derive(Default)]
struct Mounts(Vec<MountEntry>);

impl Mounts {
    fn parse(table: &str) -> Self {
        let all = Vec::<MountEntry>::from_buf_read(table.as_bytes()).unwrap_or_default();
        let has_any = all.iter().any(|mount| [GPFS, LUSTRE].contains(&&*mount.fs_vfstype));
        if has_any { Self(all) } else { Self::default() }
    }

    /// Whether the kernel misses I/O on this file. Only the path is used, because `stat` can hang
    /// on a file server.
    fn is_uncounted(&self, path: &Path, flags: i32) -> bool {
        let above = self.0.iter().filter(|mount| path.starts_with(&mount.fs_file));
        let nearest = above.max_by_key(|mount| mount.fs_file.len());
        match nearest.map(|mount| &*mount.fs_vfstype) {
            Some(GPFS) => true,
            Some(LUSTRE) => flags & libc::O_DIRECT != 0,
            _ => false,
        }
    }
}

struct Descriptor {
    number: i32,
    path: PathBuf,
    flags: i32,
    position: u64,
}

impl Descriptor {
    fn all_of(pid: i32, mounts: &Mounts) -> Vec<Self> {
        Self::among(pid, tree::descriptors(pid), mounts)
    }

    fn among(pid: i32, numbers: impl Iterator<Item = i32>, mounts: &Mounts) -> Vec<Self> {
        let paths = numbers
            .take(MAX_DESCRIPTORS)
            .filter_map(|number| Some((number, descriptor::link(pid, number)?)));
        let (files, mut others): (Vec<_>, Vec<_>) =
            paths.partition(|(_, path)| mounts.is_uncounted(path, libc::O_DIRECT));
        others.truncate(MAX_OTHER_DESCRIPTORS);
        let all = files.into_iter().chain(others);
        all.filter_map(|(number, path)| Self::of(pid, number, path)).collect()
    }

    fn of(pid: i32, number: i32, path: PathBuf) -> Option<Self> {
        let DescriptorInfo { flags, position } = DescriptorInfo::read(pid, number)?;
        Some(Self { number, path, flags, position })
    }

    /// Whether the descriptor is readable, and whether it is writable.
    fn directions(&self) -> [bool; 2] {
        let info = DescriptorInfo { flags: self.flags, position: self.position };
        let [is_readable, is_writable] = info.directions();
        [is_readable && self.path != Path::new("/dev/null"), is_writable]
    }

    fn is_standard(&self) -> bool {
        self.number <= libc::STDERR_FILENO
    }

    /// How far the file position has moved since `before`. A standard stream is usually inherited,
    /// so its initial position is another process's work.
    fn advance_since(&self, before: &[Descriptor]) -> u64 {
        match before.iter().find(|old| old.number == self.number && old.path == self.path) {
            Some(old) => self.position.saturating_sub(old.position),
            None if self.is_standard() => 0,
            None => self.position,
        }
    }
}

/// Estimates how many of a process's `unexplained` bytes, read and written since it had the
/// descriptors `before`, went to files whose I/O the kernel misses.
fn attribute(
    mounts: &Mounts,
    unexplained: [u64; 2],
    before: &[Descriptor],
    now: &[Descriptor],
    working_dir: &Path,
    has_reaped_a_child: bool,
) -> [u64; 2] {
    [0, 1].map(|direction| {
        let is_open = |one: &&Descriptor| one.directions()[direction];
        let is_file = |one: &&Descriptor| mounts.is_uncounted(&one.path, one.flags);
        let files: Vec<_> = now.iter().filter(is_open).filter(is_file).collect();
        // Count the working directory as well as the open files. Small files are opened and closed
        // between two scans, and are most likely in that directory.
        let uses_such_files = !files.is_empty() || mounts.is_uncounted(working_dir, 0);
        // The process may have had a pipe to a child that started and exited between two scans,
        // which neither scan saw.
        let has_other_traffic = has_reaped_a_child
            || before.iter().chain(now).filter(is_open).any(|one| !is_file(&one));
        if uses_such_files && !has_other_traffic {
            return unexplained[direction];
        }
        let advance = |is_two_way: bool| {
            let alike = files.iter().filter(|file| file.directions()[1 - direction] == is_two_way);
            alike.map(|file| file.advance_since(before)).fold(0, u64::saturating_add)
        };
        // In a file that is open for both reading and writing, both move the same position. Count
        // only the movement that the other direction's bytes cannot explain.
        let of_two_way_files = advance(true).saturating_sub(unexplained[1 - direction]);
        advance(false).saturating_add(of_two_way_files).min(unexplained[direction])
    })
}

/// Whether bytes were left out that may have gone to one of the `open` files, through `pread` for
/// example. Standard streams are ignored: they move their positions, and nearly every process has
/// the job's log open.
fn omits_io(
    mounts: &Mounts,
    unexplained: [u64; 2],
    counted: [u64; 2],
    open: &[Descriptor],
) -> bool {
    let mut files =
        open.iter().filter(|one| !one.is_standard() && mounts.is_uncounted(&one.path, one.flags));
    files.any(|file| (0..2).any(|way| file.directions()[way] && counted[way] < unexplained[way]))
}

#[derive(Default)]
struct ProcessIo {
    threads: HashMap<i32, ThreadIo>,
    descriptors: Vec<Descriptor>,
    /// The page faults of the process's reaped children. An increase shows that it has reaped
    /// another child.
    child_faults: u64,
    /// Whether the latest estimate may have left out some of the process's I/O. Set by
    /// [`Self::uncounted_bytes`], and cleared by its caller.
    has_omitted_io: bool,
}

impl ProcessIo {
    /// The bytes since the last call that were not counted as storage I/O. This sums the threads'
    /// counters, since the process's own include its reaped children's pipe traffic.
    fn unexplained_bytes(&mut self, stat: &Stat) -> [u64; 2] {
        let before = std::mem::take(&mut self.threads);
        let mut bytes = [0; 2];
        for tid in tree::thread_ids(stat) {
            let Some(now) = tree::thread_io(stat.pid, tid) else { continue };
            let old = before.get(&tid).copied().unwrap_or_default();
            for (direction, sum) in bytes.iter_mut().enumerate() {
                let all = now.transferred[direction].saturating_sub(old.transferred[direction]);
                let counted = now.storage[direction].saturating_sub(old.storage[direction]);
                *sum += all.saturating_sub(counted);
            }
            self.threads.insert(tid, now);
        }
        bytes
    }

    fn uncounted_bytes(&mut self, stat: &Stat, mounts: &Mounts) -> [u64; 2] {
        let pid = stat.pid;
        let has_reaped_a_child =
            std::mem::replace(&mut self.child_faults, stat.cminflt) != stat.cminflt;
        let unexplained = self.unexplained_bytes(stat);
        if unexplained == [0; 2] {
            return unexplained;
        }
        let now = Descriptor::all_of(pid, mounts);
        // Read the working directory last, to check that the process was alive throughout. An
        // exiting process closes its pipes first, and loses its directory next. If this read fails,
        // the list of descriptors may be incomplete, and is discarded.
        let Ok(dir) = fs::read_link(format!("/proc/{pid}/cwd")) else { return [0; 2] };
        let before = std::mem::replace(&mut self.descriptors, now);
        if self.descriptors.is_empty() {
            return [0; 2];
        }
        let counted =
            attribute(mounts, unexplained, &before, &self.descriptors, &dir, has_reaped_a_child);
        self.has_omitted_io = omits_io(mounts, unexplained, counted, &self.descriptors);
        counted
    }
}

#[derive(Default)]
pub(super) struct ParallelIo {
    mounts: Mounts,
    mounts_read_at: Option<Instant>,
    /// Keyed by pid and start time. `None` until the first scan that finds a parallel file system.
    processes: Option<HashMap<(i32, u64), ProcessIo>>,
    /// The estimated bytes read and written so far.
    pub(super) bytes: [u64; 2],
    /// Whether `bytes` is only a lower bound.
    pub(super) has_omitted_io: bool,
}

impl ParallelIo {
    pub(super) fn scan<'a>(&mut self, processes: impl Iterator<Item = &'a Stat>, now: Instant) {
        if self.mounts_read_at.is_none_or(|at| now - at >= MOUNT_REFRESH_INTERVAL) {
            let table = read_kernel_file(hardware_root().join("proc/self/mounts"));
            self.mounts = Mounts::parse(&table.unwrap_or_default());
            self.mounts_read_at = Some(now);
        }
        let before = self.processes.take();
        if self.mounts.0.is_empty() {
            return;
        }
        // The first scan only sets a baseline, since a process may be much older than the
        // reservation being measured.
        let is_baseline = before.is_none();
        let mut before = before.unwrap_or_default();
        let seen = self.processes.insert(HashMap::new());
        for stat in processes {
            let key = (stat.pid, stat.starttime);
            let mut process = before.remove(&key).unwrap_or_default();
            let [read, written] = process.uncounted_bytes(stat, &self.mounts);
            let has_omitted_io = std::mem::take(&mut process.has_omitted_io);
            if !is_baseline {
                self.has_omitted_io |= has_omitted_io;
                self.bytes = [self.bytes[0] + read, self.bytes[1] + written];
            }
            seen.insert(key, process);
        }
    }
}

#[cfg(test)]
mod tests {
    use libc::{O_DIRECT, O_RDONLY, O_RDWR, O_WRONLY};

    use super::*;

    const TABLE: &str = "/dev/sda1 / ext4 rw 0 0\nfs0 /gpfs gpfs rw 0 0\nnone /gpfs/tmp tmpfs rw 0 0\n\
        mds:/fs /lustre lustre rw 0 0\nbeegfs_nodev /beegfs beegfs rw 0 0\n";

    /// Attributes 1,000 bytes in each direction. Descriptors are numbered from 0, and all began at
    /// position 0.
    fn counted(dir: &str, open: &[(&str, i32, u64)]) -> [u64; 2] {
        let descriptors = |has_moved: bool| {
            Vec::from_iter((0..).zip(open).map(|(number, &(path, flags, position))| Descriptor {
                number,
                path: path.into(),
                flags,
                position: if has_moved { position } else { 0 },
            }))
        };
        let mounts = Mounts::parse(TABLE);
        let dir = Path::new(dir);
        attribute(&mounts, [1000; 2], &descriptors(false), &descriptors(true), dir, false)
    }

    fn in_pipeline(file: (&str, i32, u64)) -> [u64; 2] {
        let log = ("/gpfs/log", O_WRONLY, 0);
        counted("/gpfs", &[("pipe:[1]", O_RDONLY, 0), ("pipe:[2]", O_WRONLY, 0), log, file])
    }

    #[test]
    fn pipes_do_not_count_and_files_beside_them_do() {
        assert_eq!(in_pipeline(("socket:[3]", O_RDWR, 0)), [0, 0]);
        assert_eq!(in_pipeline(("/gpfs/in", O_RDONLY, 300)), [300, 0]);
        assert_eq!(in_pipeline(("/gpfs/out", O_WRONLY, 300)), [0, 300]);
        assert_eq!(in_pipeline(("/gpfs/sparse", O_WRONLY, 1 << 40)), [0, 1000]);
    }

    #[test]
    fn a_file_at_position_zero_counts_only_where_no_pipe_could_explain_the_bytes() {
        for file in [("/gpfs/held", O_RDWR, 0), ("/lustre/held", O_RDWR | O_DIRECT, 0)] {
            assert_eq!(in_pipeline(file), [0, 0], "{file:?}");
            assert_eq!(counted("/home", &[file]), [1000, 1000], "{file:?}");
        }
    }

    #[test]
    fn a_position_that_reads_or_writes_may_have_moved_does_not_make_pipes_count() {
        assert_eq!(in_pipeline(("/gpfs/both", O_RDWR, 300)), [0, 0]);
        assert_eq!(in_pipeline(("/gpfs/both", O_RDWR, 1300)), [300, 300]);
    }

    #[test]
    fn bytes_left_out_beside_an_open_file_make_the_estimate_a_lower_bound() {
        let mounts = Mounts::parse(TABLE);
        let omits = |number, path: &str, flags, position| {
            let socket =
                Descriptor { number: 9, path: "socket:[1]".into(), flags: O_RDWR, position: 0 };
            let open = [socket, Descriptor { number, path: path.into(), flags, position }];
            let counted = attribute(&mounts, [1000, 0], &[], &open, Path::new("/"), false);
            omits_io(&mounts, [1000, 0], counted, &open)
        };
        assert!(omits(3, "/gpfs/in", O_RDONLY, 0));
        assert!(omits(3, "/lustre/in", O_RDWR | O_DIRECT, 0));
        assert!(!omits(3, "/gpfs/in", O_RDONLY, 1000));
        assert!(!omits(3, "/gpfs/out", O_WRONLY, 0));
        assert!(!omits(3, "/lustre/in", O_RDONLY, 0));
        assert!(!omits(0, "/gpfs/in", O_RDONLY, 0));
    }

    #[test]
    fn a_pipe_that_has_been_closed_does_not_count() {
        let open = |number, path: &str| Descriptor {
            number,
            path: path.into(),
            flags: O_RDONLY,
            position: 0,
        };
        let read = |before: &[Descriptor], has_reaped_a_child| {
            let mounts = Mounts::parse(TABLE);
            let now = [open(0, "/dev/null")];
            attribute(&mounts, [1000, 0], before, &now, Path::new("/gpfs"), has_reaped_a_child)[0]
        };
        assert_eq!(read(&[], false), 1000);
        assert_eq!(read(&[open(3, "pipe:[1]")], false), 0);
        assert_eq!(read(&[], true), 0);
    }

    #[test]
    fn only_what_the_kernel_does_not_count_is_added() {
        assert_eq!(in_pipeline(("/lustre/in", O_RDONLY | O_DIRECT, 300)), [300, 0]);
        for path in ["/lustre/in", "/beegfs/in", "/gpfs/tmp/in", "/gpfs2/in", "/home/in"] {
            assert_eq!(in_pipeline((path, O_RDONLY, 300)), [0, 0], "{path}");
        }
        assert!(Mounts::parse("beegfs_nodev /beegfs beegfs rw 0 0\n").0.is_empty());
    }

    #[test]
    fn files_that_no_scan_saw_count_if_the_process_has_nothing_else_open() {
        let streams = [("/dev/null", O_RDONLY, 0), ("/gpfs/log", O_WRONLY, 5)];
        assert_eq!(counted("/gpfs/work", &streams), [1000, 1000]);
        assert_eq!(counted("/home", &streams[..1]), [0, 0]);
    }

    #[test]
    fn a_file_counts_however_many_sockets_were_opened_before_it() {
        use std::io::Read;

        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        let mounts = Mounts::parse(&format!("fs0 {} gpfs rw 0 0\n", dir.display()));
        fs::write(dir.join("in"), [0; 1000]).unwrap();
        for sockets in [1, 300] {
            let open = (0..sockets).map(|_| std::os::unix::net::UnixDatagram::unbound().unwrap());
            let _open = Vec::from_iter(open);
            let mut file = fs::File::open(dir.join("in")).unwrap();
            file.read_exact(&mut [0; 1000]).unwrap();
            // This process's own counters depend on the page cache and on the other tests.
            let seen = Descriptor::all_of(std::process::id() as i32, &mounts);
            let counted = attribute(&mounts, [5000; 2], &[], &seen, Path::new("/"), false);
            assert_eq!(counted, [1000, 0], "{sockets}");
        }
    }

    #[test]
    fn only_the_first_16_384_descriptors_are_examined() {
        use std::os::fd::AsRawFd;

        let file = tempfile::tempfile().unwrap();
        let examined = |others| {
            let numbers = std::iter::repeat_n(-1, others).chain([file.as_raw_fd()]);
            Descriptor::among(std::process::id() as i32, numbers, &Mounts::default()).len()
        };
        assert_eq!([16_383, 16_384].map(examined), [1, 0]);
    }

    #[test]
    fn the_mounts_are_read_again_after_30_s() {
        let start = Instant::now();
        let mounts = Mounts::parse("fs0 /unmounted gpfs rw 0 0\n");
        let mut io = ParallelIo { mounts, mounts_read_at: Some(start), ..ParallelIo::default() };
        let is_remembered = |ms| {
            io.scan(std::iter::empty(), start + Duration::from_millis(ms));
            io.mounts.is_uncounted(Path::new("/unmounted/file"), 0)
        };
        assert_eq!([29_999, 30_000].map(is_remembered), [true, false]);
    }
}
