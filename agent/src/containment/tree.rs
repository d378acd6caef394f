//! A keeper's descendants, read from `/proc`. A process that exits in mid-scan is skipped.

use std::fs;
use std::path::Path;

use procfs::FromRead;
use procfs::process::Stat;

use super::{Memory, field, read};
use crate::kept;

/// Below this, counting shared pages twice matters less than the cost of finding them.
const SHARING_MATTERS_BYTES: u64 = 4 << 20;
/// Slurm's cgroups go four deep, and systemd's a few more.
const MAX_DEPTH: u32 = 12;

pub(crate) fn stat(pid: i32) -> Option<Stat> {
    Stat::from_read(&kept::read(format!("/proc/{pid}/stat"))?[..]).ok()
}

fn numbered_entries(dir: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub(crate) fn everyone() -> Vec<i32> {
    numbered_entries("/proc").collect()
}

/// Those in a cgroup, or beneath it.
pub(crate) fn beneath(cgroup: &Path) -> Vec<i32> {
    let (mut pids, mut dirs) = (Vec::new(), vec![(cgroup.to_owned(), 0)]);
    while let Some((dir, depth)) = dirs.pop() {
        let list = read(dir.join("cgroup.procs")).unwrap_or_default();
        pids.extend(list.lines().filter_map(|line| line.parse().ok()).filter(|&pid: &i32| pid > 0));
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let inner = entries
            .filter(|it| depth < MAX_DEPTH && it.file_type().is_ok_and(|kind| kind.is_dir()));
        dirs.extend(inner.map(|entry| (entry.path(), depth + 1)));
    }
    pids
}

/// By the clock that samples have.
pub(crate) fn start_ms(process: &Stat) -> i64 {
    (process.starttime * 1000 / procfs::ticks_per_second()) as i64
}

pub(crate) fn thread_ids(process: &Stat) -> Vec<i32> {
    match process.num_threads {
        1 => vec![process.pid],
        _ => numbered_entries(&format!("/proc/{}/task", process.pid)).collect(),
    }
}

/// Each has its own id for a pid. The process's own record will not do even for a sole thread,
/// because its times include those of the threads that have ended.
pub(crate) fn threads(process: &Stat) -> Vec<Stat> {
    let pid = process.pid;
    let stat =
        |tid| Stat::from_read(&fs::read(format!("/proc/{pid}/task/{tid}/stat")).ok()?[..]).ok();
    thread_ids(process).into_iter().filter_map(stat).collect()
}

/// The process's open descriptors.
pub(crate) fn descriptors(pid: i32) -> impl Iterator<Item = i32> {
    numbered_entries(&format!("/proc/{pid}/fd"))
}

fn children(parent: &Stat) -> Vec<i32> {
    let pid = parent.pid;
    let threads = thread_ids(parent);
    let lists =
        threads.iter().filter_map(|thread| read(format!("/proc/{pid}/task/{thread}/children")));
    lists
        .collect::<String>()
        .split_ascii_whitespace()
        .filter_map(|child| child.parse().ok())
        .collect()
}

/// Every descendant, parents before their children.
pub(crate) fn descendants(ancestor: i32) -> Vec<Stat> {
    // Only a kernel built without CONFIG_PROC_CHILDREN makes us look at every process.
    let lists_children = fs::exists("/proc/thread-self/children").unwrap_or(false);
    let everyone: Option<Vec<Stat>> =
        (!lists_children).then(|| numbered_entries("/proc").filter_map(stat).collect());
    let mut found: Vec<Stat> = stat(ancestor).into_iter().collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        let candidates: Vec<Stat> = match &everyone {
            Some(all) => all.iter().filter(|child| child.ppid == parent.pid).cloned().collect(),
            None => children(parent).into_iter().filter_map(stat).collect(),
        };
        // A pid that has been reused since it was listed has another parent.
        let parent = parent.pid;
        found.extend(candidates.into_iter().filter(|child| child.ppid == parent));
        next += 1;
    }
    found.split_off(found.len().min(1))
}

/// The processes whose environment holds `variable`, which is `NAME=value`.
pub(crate) fn tagged(variable: &str) -> Vec<i32> {
    let is_tagged = |pid: &i32| {
        let environment = read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split('\0').any(|entry| entry == variable)
    };
    numbered_entries("/proc").filter(is_tagged).collect()
}

pub(crate) fn named(name: &str) -> Vec<Stat> {
    numbered_entries("/proc").filter_map(stat).filter(|process| process.comm == name).collect()
}

pub(crate) fn real_uid(pid: i32) -> Option<u32> {
    field(&read(format!("/proc/{pid}/status"))?, "Uid")?.try_into().ok()
}

pub(crate) struct HighWater {
    /// The most that the process has had resident.
    pub(crate) bytes: u64,
    /// The files that it has resident now.
    pub(crate) mapped_files: u64,
}

pub(crate) fn high_water(pid: i32) -> Option<HighWater> {
    let status = read(format!("/proc/{pid}/status"))?;
    Some(HighWater {
        bytes: field(&status, "VmHWM")? << 10,
        mapped_files: field(&status, "RssFile")? << 10,
    })
}

/// The number in the first of the variables that the process was started with, and that one's tag.
pub(crate) fn variable<T: Copy>(pid: i32, names: &[(&str, T)]) -> Option<(u32, T)> {
    let environment = read(format!("/proc/{pid}/environ"))?;
    let value = |name: &str| {
        environment.split('\0').find_map(|one| one.strip_prefix(name)?.strip_prefix('='))
    };
    names.iter().find_map(|&(name, tag)| Some((value(name)?.parse().ok()?, tag)))
}

fn reaped_ticks(stat: &Stat) -> u64 {
    (stat.cutime + stat.cstime).max(0) as u64
}

/// The CPU time of `processes` and of all that they have reaped.
pub(crate) fn cpu_usec_of(processes: &[Stat]) -> u64 {
    let ticks: u64 =
        processes.iter().map(|stat| stat.utime + stat.stime + reaped_ticks(stat)).sum();
    ticks * 1_000_000 / procfs::ticks_per_second()
}

/// The same, with all that the keeper has reaped.
pub(super) fn cpu_usec(keeper: &Stat, processes: &[Stat]) -> u64 {
    reaped_ticks(keeper) * 1_000_000 / procfs::ticks_per_second() + cpu_usec_of(processes)
}

/// Bytes read from and written to storage, local or not. Writes count when they are made, unlike
/// in a cgroup's counters, which also miss network file systems.
fn io_bytes(path: String) -> Option<[u64; 2]> {
    let text = kept::text(path)?;
    Some([field(&text, "read_bytes")?, field(&text, "write_bytes")?])
}

/// One thread's counters of bytes, each as read and written.
#[derive(Clone, Copy, Default)]
pub(crate) struct ThreadIo {
    /// Through system calls on any descriptor, pipes and cached files included.
    pub(crate) transferred: [u64; 2],
    pub(crate) storage: [u64; 2],
}

pub(crate) fn thread_io(pid: i32, tid: i32) -> Option<ThreadIo> {
    let text = read(format!("/proc/{pid}/task/{tid}/io"))?;
    Some(ThreadIo {
        transferred: [field(&text, "rchar")?, field(&text, "wchar")?],
        storage: [field(&text, "read_bytes")?, field(&text, "write_bytes")?],
    })
}

/// With that of all that it has reaped.
pub(crate) fn io_bytes_of(pid: i32) -> Option<[u64; 2]> {
    io_bytes(format!("/proc/{pid}/io"))
}

/// The I/O of `processes` and of all that they and the keeper have reaped.
pub(crate) fn total_io_bytes(keeper: i32, processes: &[Stat]) -> Option<[u64; 2]> {
    // A process's counters include its reaped children's, and a thread's do not.
    let [all_read, all_written] = io_bytes_of(keeper)?;
    let [own_read, own_written] = io_bytes(format!("/proc/{keeper}/task/{keeper}/io"))?;
    let reaped = [all_read.saturating_sub(own_read), all_written.saturating_sub(own_written)];
    let live = processes.iter().filter_map(|stat| io_bytes_of(stat.pid));
    Some(live.fold(reaped, |[read, written], [r, w]| [read + r, written + w]))
}

fn resident(pid: i32) -> Option<Memory> {
    let status = read(format!("/proc/{pid}/status"))?;
    let [anon, shmem, files] = ["RssAnon", "RssShmem", "RssFile"].map(|name| field(&status, name));
    Some(Memory { anon: anon? << 10, shmem: shmem? << 10, cache: None, mapped_files: files? << 10 })
}

/// Resident memory, with each shared page split among its users. The kernel walks page tables
/// for this, so it takes time in proportion to the memory.
fn proportional(pids: impl Iterator<Item = i32>) -> Vec<Memory> {
    let shares_of = |pid| {
        let rollup = read(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
        // Before Linux 5.3 there is only the sum.
        let kib = |name| field(&rollup, name).or_else(|| field(&rollup, "Pss"));
        (pid, ["Pss_Anon", "Pss_Shmem"].map(kib))
    };
    let shares = Vec::from_iter(pids.map(shares_of));
    // The pages of one that has since ended or called exec are in the shares of those read after
    // it, and a vfork child was borrowing its parent's. So each counts for what it still has.
    let still_held = |(pid, [anon, shmem]): (i32, [Option<u64>; 2])| {
        let now = resident(pid)?;
        let part = |kib: Option<u64>, whole: u64| kib.map_or(whole, |kib| whole.min(kib << 10));
        Some(Memory { anon: part(anon, now.anon), shmem: part(shmem, now.shmem), ..now })
    };
    shares.into_iter().filter_map(still_held).collect()
}

/// Whether the processes beside the largest hold enough for their shared pages to skew the sum.
fn sharing_matters(processes: &[Memory]) -> bool {
    let needs = processes.iter().map(Memory::need);
    needs.clone().sum::<u64>() - needs.max().unwrap_or(0) > SHARING_MATTERS_BYTES
}

pub(crate) fn memory(processes: &[Stat]) -> Memory {
    let pids = || processes.iter().map(|stat| stat.pid);
    let mut each = Vec::from_iter(pids().filter_map(resident));
    if sharing_matters(&each) {
        each = proportional(pids());
    }
    each.into_iter().fold(Memory::default(), |sum, one| Memory {
        anon: sum.anon + one.anon,
        shmem: sum.shmem + one.shmem,
        cache: None,
        mapped_files: sum.mapped_files.max(one.mapped_files),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_ends_while_others_are_read_does_not_count() {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let (first, second) = (child.id() as i32, std::process::id() as i32);
        let both = proportional([first, second].into_iter()).len();
        let ending = [first].into_iter().chain(std::iter::once_with(|| {
            child.kill().and_then(|()| child.wait()).unwrap();
            second
        }));
        assert_eq!((both, proportional(ending).len()), (2, 1));
    }

    #[test]
    fn cgroups_are_searched_twelve_deep() {
        let root = tempfile::tempdir().unwrap();
        let mut dir = root.path().to_owned();
        for depth in 1..=13 {
            dir.push("inner");
            fs::create_dir(&dir).unwrap();
            fs::write(dir.join("cgroup.procs"), format!("{depth}\n")).unwrap();
        }
        assert_eq!(beneath(root.path()), Vec::from_iter(1..=12));
    }

    #[test]
    fn shared_pages_are_looked_for_past_4_mib_beside_the_largest_process() {
        let process = |anon, shmem| Memory { anon, shmem, ..Memory::default() };
        let matters =
            |shmem| sharing_matters(&[process(3 << 20, 0), process(1 << 30, 0), process(0, shmem)]);
        assert_eq!([1 << 20, (1 << 20) + 1].map(matters), [false, true]);
    }
}
