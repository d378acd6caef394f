//! Lists processes and reads their CPU time, memory and I/O from `/proc`. A process that exits
//! during a scan is skipped.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};

use super::{MemoryUsage, fd_cache, parse_field, read_kernel_file};

/// Proportional set sizes (PSS) are read only if the processes other than the largest use more than
/// this together. Otherwise, counting shared pages twice matters too little to justify the cost.
const PSS_THRESHOLD_BYTES: u64 = 4 << 20;
/// How many levels of cgroups are searched. Slurm's go four deep, and systemd's a few more.
const MAX_DEPTH: u32 = 12;

pub fn stat(pid: i32) -> Option<Stat> {
    Stat::from_read(&fd_cache::read(format!("/proc/{pid}/stat"))?[..]).ok()
}

/// Opens a descriptor that becomes readable when the process dies. This needs Linux 5.3.
pub fn pidfd(pid: i32) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()
}

fn numbered_entries(dir: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn all_pids() -> Vec<i32> {
    numbered_entries("/proc").collect()
}

/// The pids in a cgroup and its descendants.
pub fn pids_in_cgroup(cgroup: &Path) -> Vec<i32> {
    let mut pids = Vec::new();
    let mut dirs = vec![(cgroup.to_owned(), 0)];
    while let Some((dir, depth)) = dirs.pop() {
        let list = read_kernel_file(dir.join("cgroup.procs")).unwrap_or_default();
        pids.extend(list.lines().filter_map(|line| line.parse().ok()).filter(|&pid: &i32| pid > 0));
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let inner = entries
            .filter(|it| depth < MAX_DEPTH && it.file_type().is_ok_and(|kind| kind.is_dir()));
        dirs.extend(inner.map(|entry| (entry.path(), depth + 1)));
    }
    pids
}

/// Whether SIGKILL is ending the process. A process frees its memory long before it can be reaped, so
/// its size does not show that it was the one killed for memory.
pub fn is_being_killed(process: &Stat) -> bool {
    let sigkill = Signal::KILL.as_raw();
    process.signal & (1 << (sigkill - 1)) != 0 || process.exit_code == Some(sigkill)
}

/// The process's start time on the boot-time clock.
pub fn start_ms(process: &Stat) -> i64 {
    (process.starttime * 1000 / procfs::ticks_per_second()) as i64
}

pub fn thread_ids(process: &Stat) -> Vec<i32> {
    match process.num_threads {
        1 => vec![process.pid],
        _ => numbered_entries(&format!("/proc/{}/task", process.pid)).collect(),
    }
}

/// The `stat` of one thread, with the thread id as its `pid`. The process's own `stat` is no
/// substitute even for a single thread, because its times include threads that have ended.
pub fn thread_stat(pid: i32, tid: i32) -> Option<Stat> {
    Stat::from_read(&fd_cache::read(format!("/proc/{pid}/task/{tid}/stat"))?[..]).ok()
}

pub fn threads(process: &Stat) -> Vec<Stat> {
    thread_ids(process).into_iter().filter_map(|tid| thread_stat(process.pid, tid)).collect()
}

/// Converts one of the times in a `stat` to seconds.
pub(crate) fn seconds(ticks: u64) -> f64 {
    ticks as f64 / procfs::ticks_per_second() as f64
}

/// The process's open descriptors.
pub fn descriptors(pid: i32) -> impl Iterator<Item = i32> {
    numbered_entries(&format!("/proc/{pid}/fd"))
}

fn children(parent: &Stat) -> Vec<i32> {
    let pid = parent.pid;
    let threads = thread_ids(parent);
    let lists = threads
        .iter()
        .filter_map(|thread| read_kernel_file(format!("/proc/{pid}/task/{thread}/children")));
    lists
        .collect::<String>()
        .split_ascii_whitespace()
        .filter_map(|child| child.parse().ok())
        .collect()
}

/// Lists every descendant of `ancestor`, with parents before their children.
pub fn descendants(ancestor: i32) -> Vec<Stat> {
    // Scan every process only on a kernel built without CONFIG_PROC_CHILDREN.
    let lists_children = fs::exists("/proc/thread-self/children").unwrap_or(false);
    let all_processes: Option<Vec<Stat>> =
        (!lists_children).then(|| numbered_entries("/proc").filter_map(stat).collect());
    let mut found: Vec<Stat> = stat(ancestor).into_iter().collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        let candidates: Vec<Stat> = match &all_processes {
            Some(all) => all.iter().filter(|child| child.ppid == parent.pid).cloned().collect(),
            None => children(parent).into_iter().filter_map(stat).collect(),
        };
        // Check the parent again, in case the pid has been reused since it was listed.
        let parent = parent.pid;
        found.extend(candidates.into_iter().filter(|child| child.ppid == parent));
        next += 1;
    }
    found.split_off(found.len().min(1))
}

/// The processes whose environment holds the given `NAME=value` entry.
pub fn pids_with_env(variable_and_value: &str) -> Vec<i32> {
    let is_tagged = |pid: &i32| {
        let environment = read_kernel_file(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split('\0').any(|entry| entry == variable_and_value)
    };
    numbered_entries("/proc").filter(is_tagged).collect()
}

pub fn processes_named(name: &str) -> Vec<Stat> {
    numbered_entries("/proc").filter_map(stat).filter(|process| process.comm == name).collect()
}

pub fn real_uid(pid: i32) -> Option<u32> {
    parse_field(&read_kernel_file(format!("/proc/{pid}/status"))?, "Uid")?.try_into().ok()
}

pub struct PeakRss {
    /// The process's peak resident size (`VmHWM`).
    pub bytes: u64,
    /// The size of its currently resident file mappings (`RssFile`).
    pub mapped_files: u64,
}

pub fn peak_rss(pid: i32) -> Option<PeakRss> {
    let status = read_kernel_file(format!("/proc/{pid}/status"))?;
    Some(PeakRss {
        bytes: parse_field(&status, "VmHWM")? << 10,
        mapped_files: parse_field(&status, "RssFile")? << 10,
    })
}

/// Looks for each of `names` in the process's initial environment. Returns the first numeric value,
/// with the tag paired with that name.
pub fn env_number<T: Copy>(pid: i32, names: &[(&str, T)]) -> Option<(u32, T)> {
    let environment = read_kernel_file(format!("/proc/{pid}/environ"))?;
    let value = |name: &str| {
        environment.split('\0').find_map(|one| one.strip_prefix(name)?.strip_prefix('='))
    };
    names.iter().find_map(|&(name, tag)| Some((value(name)?.parse().ok()?, tag)))
}

fn reaped_ticks(stat: &Stat) -> u64 {
    (stat.cutime + stat.cstime).max(0) as u64
}

/// The CPU time of `processes`, including the children that they have reaped.
pub fn cpu_usec_of(processes: &[Stat]) -> u64 {
    let ticks: u64 =
        processes.iter().map(|stat| stat.utime + stat.stime + reaped_ticks(stat)).sum();
    ticks * 1_000_000 / procfs::ticks_per_second()
}

/// The CPU time of `processes`, including the children that they and the supervisor have reaped.
pub fn total_cpu_usec(supervisor: &Stat, processes: &[Stat]) -> u64 {
    reaped_ticks(supervisor) * 1_000_000 / procfs::ticks_per_second() + cpu_usec_of(processes)
}

/// Bytes read from and written to storage, local or not. Writes count when they are made, unlike
/// in a cgroup's counters, which also miss network file systems.
fn io_bytes(path: String) -> Option<[u64; 2]> {
    let text = fd_cache::read_text(path)?;
    Some([parse_field(&text, "read_bytes")?, parse_field(&text, "write_bytes")?])
}

/// One thread's I/O counters, each as `[read, written]` bytes.
#[derive(Clone, Copy, Default)]
pub struct ThreadIo {
    /// Bytes passed to system calls on any descriptor, including pipes and cached files.
    pub transferred: [u64; 2],
    pub storage: [u64; 2],
}

pub fn thread_io(pid: i32, tid: i32) -> Option<ThreadIo> {
    let text = read_kernel_file(format!("/proc/{pid}/task/{tid}/io"))?;
    Some(ThreadIo {
        transferred: [parse_field(&text, "rchar")?, parse_field(&text, "wchar")?],
        storage: [parse_field(&text, "read_bytes")?, parse_field(&text, "write_bytes")?],
    })
}

/// A process's storage I/O, including that of the children that it has reaped.
pub fn io_bytes_of(pid: i32) -> Option<[u64; 2]> {
    io_bytes(format!("/proc/{pid}/io"))
}

/// The I/O of `processes` and of all that they and the supervisor have reaped.
pub fn total_io_bytes(supervisor: i32, processes: &[Stat]) -> Option<[u64; 2]> {
    // Subtract the supervisor's own I/O. Its process's counters include its reaped children's, and
    // its thread's do not.
    let [all_read, all_written] = io_bytes_of(supervisor)?;
    let [own_read, own_written] = io_bytes(format!("/proc/{supervisor}/task/{supervisor}/io"))?;
    let reaped = [all_read.saturating_sub(own_read), all_written.saturating_sub(own_written)];
    let live = processes.iter().filter_map(|stat| io_bytes_of(stat.pid));
    Some(live.fold(reaped, |[read, written], [r, w]| [read + r, written + w]))
}

fn resident_memory(pid: i32) -> Option<MemoryUsage> {
    let status = read_kernel_file(format!("/proc/{pid}/status"))?;
    let [anon, shmem, files] =
        ["RssAnon", "RssShmem", "RssFile"].map(|name| parse_field(&status, name));
    Some(MemoryUsage {
        anon: anon? << 10,
        shmem: shmem? << 10,
        cache: None,
        mapped_files: files? << 10,
    })
}

/// Reads resident memory with each shared page divided among its users (PSS). The kernel walks page
/// tables for this, so the cost grows with the memory.
fn proportional_memory(pids: impl Iterator<Item = i32>) -> Vec<MemoryUsage> {
    let shares_of = |pid| {
        let rollup = read_kernel_file(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
        // Before Linux 5.3 there is only the total, `Pss`.
        let kib = |name| parse_field(&rollup, name).or_else(|| parse_field(&rollup, "Pss"));
        (pid, ["Pss_Anon", "Pss_Shmem"].map(kib))
    };
    let shares = Vec::from_iter(pids.map(shares_of));
    // Cap each process's share at what it still holds, so that no page is counted twice. If the
    // process has since exited or called exec, its pages are already in the shares of the processes
    // read after it. A vfork child was only borrowing its parent's pages.
    let still_held = |(pid, [anon, shmem]): (i32, [Option<u64>; 2])| {
        let now = resident_memory(pid)?;
        let part = |kib: Option<u64>, whole: u64| kib.map_or(whole, |kib| whole.min(kib << 10));
        Some(MemoryUsage { anon: part(anon, now.anon), shmem: part(shmem, now.shmem), ..now })
    };
    shares.into_iter().filter_map(still_held).collect()
}

/// Whether the processes other than the largest use enough memory for shared pages to skew the sum.
fn sharing_matters(processes: &[MemoryUsage]) -> bool {
    let needs = processes.iter().map(MemoryUsage::unreclaimable);
    needs.clone().sum::<u64>() - needs.max().unwrap_or(0) > PSS_THRESHOLD_BYTES
}

pub fn memory(processes: &[Stat]) -> MemoryUsage {
    let pids = || processes.iter().map(|stat| stat.pid);
    let mut each = Vec::from_iter(pids().filter_map(resident_memory));
    if sharing_matters(&each) {
        each = proportional_memory(pids());
    }
    each.into_iter().fold(MemoryUsage::default(), |sum, one| MemoryUsage {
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
        let first = child.id() as i32;
        let second = std::process::id() as i32;
        let both = proportional_memory([first, second].into_iter()).len();
        let ending = [first].into_iter().chain(std::iter::once_with(|| {
            child.kill().and_then(|()| child.wait()).unwrap();
            second
        }));
        assert_eq!((both, proportional_memory(ending).len()), (2, 1));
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
        assert_eq!(pids_in_cgroup(root.path()), Vec::from_iter(1..=12));
    }

    #[test]
    fn shared_pages_are_measured_once_the_smaller_processes_exceed_4_mib() {
        let process = |anon, shmem| MemoryUsage { anon, shmem, ..MemoryUsage::default() };
        let matters =
            |shmem| sharing_matters(&[process(3 << 20, 0), process(1 << 30, 0), process(0, shmem)]);
        assert_eq!([1 << 20, (1 << 20) + 1].map(matters), [false, true]);
    }
}
