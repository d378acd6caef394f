//! Creates, limits, measures and removes one cgroup, in either v1 or v2.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anthill_profiler::process::{MemoryUsage, fd_cache, parse_field, read_kernel_file};
use anthill_protocol::encoding::disk::{self, PathContext};
use serde::{Deserialize, Serialize};

use super::allocatable::Grant;

const CPU_PERIOD_USEC: u64 = 100_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cgroup {
    /// A cgroup in the unified hierarchy. Without the `cpu` controller, CPU time is counted but
    /// cannot be limited.
    V2 { dir: PathBuf, cpu: bool, cpuset: bool },
    /// A directory under each v1 controller. `unified` is in a v2 hierarchy mounted beside them,
    /// which adds pressure data and freezing.
    V1 {
        memory: PathBuf,
        cpuacct: PathBuf,
        cpu: Option<PathBuf>,
        cpuset: Option<PathBuf>,
        devices: Option<PathBuf>,
        #[serde(default)]
        pids: Option<PathBuf>,
        unified: Option<PathBuf>,
    },
}

pub(super) fn write_control(dir: &Path, file: &str, value: impl ToString) -> disk::Result<()> {
    let path = dir.join(file);
    let mut file = OpenOptions::new().write(true).open(&path).at(&path)?;
    file.write_all(value.to_string().as_bytes()).at(&path)
}

pub(super) fn ignore_error(kind: ErrorKind, result: disk::Result<()>) -> disk::Result<()> {
    result.or_else(|error| if error.cause.kind() == kind { Ok(()) } else { Err(error) })
}

pub(super) fn read_number(path: PathBuf) -> Option<u64> {
    fd_cache::read_text(path)?.trim().parse().ok()
}

impl Cgroup {
    /// Describes a child cgroup without creating it. Each v1 hierarchy slows every job start, so a
    /// job joins only those that it needs.
    pub fn child(&self, name: &str, grant: &Grant) -> Self {
        match self {
            Self::V2 { dir, cpu, cpuset } => {
                Self::V2 { dir: dir.join(name), cpu: *cpu, cpuset: *cpuset }
            }
            Self::V1 { memory, cpuacct, cpu, cpuset, devices, pids, unified } => Self::V1 {
                cpuset: cpuset
                    .as_ref()
                    .filter(|_| !grant.cpus.is_empty())
                    .map(|dir| dir.join(name)),
                devices: devices
                    .as_ref()
                    .filter(|_| !grant.others_gpus.is_empty())
                    .map(|dir| dir.join(name)),
                memory: memory.join(name),
                cpuacct: cpuacct.join(name),
                cpu: cpu.as_ref().map(|dir| dir.join(name)),
                pids: pids.as_ref().map(|dir| dir.join(name)),
                unified: unified.as_ref().map(|dir| dir.join(name)),
            },
        }
    }

    /// The cgroup's directory in each hierarchy. Controllers that are mounted together yield the
    /// same directory twice.
    fn dirs(&self) -> Vec<&PathBuf> {
        match self {
            Self::V2 { dir, .. } => vec![dir],
            Self::V1 { memory, cpuacct, cpu, cpuset, devices, pids, unified } => [memory, cpuacct]
                .into_iter()
                .chain([cpu, cpuset, devices, pids, unified].into_iter().flatten())
                .collect(),
        }
    }

    pub(super) fn unified(&self) -> Option<&PathBuf> {
        match self {
            Self::V2 { dir, .. } => Some(dir),
            Self::V1 { unified, .. } => unified.as_ref(),
        }
    }

    pub fn limits_cpus(&self) -> bool {
        matches!(self, Self::V2 { cpu: true, .. } | Self::V1 { cpu: Some(_), .. })
    }

    pub(crate) fn create(
        &self,
        memory_bytes: Option<u64>,
        cpus: Option<u32>,
        pinned: &[u32],
    ) -> disk::Result<()> {
        for dir in self.dirs() {
            ignore_error(ErrorKind::AlreadyExists, fs::create_dir(dir).at(dir))?;
        }
        if let Some(bytes) = memory_bytes {
            self.limit_memory(bytes)?;
        }
        if !pinned.is_empty() {
            self.pin(pinned)?;
        }
        match (self, cpus.map(|cpus| u64::from(cpus) * CPU_PERIOD_USEC)) {
            (Self::V2 { dir, cpu: true, .. }, Some(quota)) => {
                write_control(dir, "cpu.max", format!("{quota} {CPU_PERIOD_USEC}"))
            }
            (Self::V1 { cpu: Some(dir), .. }, Some(quota)) => {
                write_control(dir, "cpu.cfs_period_us", CPU_PERIOD_USEC)?;
                // v1 rejects a quota above the parent's. Ignore that error, since the parent's
                // quota is then the tighter limit anyway.
                ignore_error(ErrorKind::InvalidInput, write_control(dir, "cpu.cfs_quota_us", quota))
            }
            _ => Ok(()),
        }
    }

    /// Restricts the cgroup to `cpus`. Unlike an affinity mask, the job cannot undo this. Memory is
    /// not pinned, since the kernel allocates from the nearest NUMA domain anyway.
    fn pin(&self, cpus: &[u32]) -> disk::Result<()> {
        let list = cpus.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        match self {
            Self::V2 { dir, cpuset: true, .. } => write_control(dir, "cpuset.cpus", list),
            Self::V1 { cpuset: Some(dir), .. } => {
                let domains =
                    read_kernel_file(dir.with_file_name("cpuset.mems")).unwrap_or_default();
                write_control(dir, "cpuset.mems", domains)
                    .and_then(|()| write_control(dir, "cpuset.cpus", list))
            }
            _ => Ok(()),
        }
    }

    /// Freezes or thaws the cgroup, and returns whether the kernel could (Linux 5.2 and later). The
    /// job can neither detect nor undo a freeze.
    pub(crate) fn try_freeze(&self, is_frozen: bool) -> bool {
        self.unified()
            .is_some_and(|dir| write_control(dir, "cgroup.freeze", u8::from(is_frozen)).is_ok())
    }

    /// Sets the memory limit. Swap is disabled too, or a job over its limit would thrash instead of
    /// being killed.
    fn limit_memory(&self, bytes: u64) -> disk::Result<()> {
        match self {
            Self::V2 { dir, .. } => {
                write_control(dir, "memory.max", bytes)?;
                ignore_error(ErrorKind::NotFound, write_control(dir, "memory.swap.max", 0))
            }
            Self::V1 { memory, .. } => {
                write_control(memory, "memory.limit_in_bytes", bytes)?;
                write_control(memory, "memory.memsw.limit_in_bytes", bytes)
                    .or_else(|_| write_control(memory, "memory.swappiness", 0))
            }
        }
    }

    /// Moves the calling process into the cgroup. This is several times faster than moving another
    /// process.
    pub(crate) fn join(&self) -> disk::Result<()> {
        self.dirs().into_iter().try_for_each(|dir| write_control(dir, "cgroup.procs", 0))
    }

    /// Removes the cgroup, and any that the job created beneath it.
    pub(crate) fn remove(&self) -> disk::Result<()> {
        fn remove_tree(dir: &Path) -> disk::Result<()> {
            for entry in fs::read_dir(dir).at(dir)?.flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    remove_tree(&entry.path())?;
                }
            }
            fs::remove_dir(dir).at(dir)
        }
        let results =
            self.dirs().into_iter().map(|dir| ignore_error(ErrorKind::NotFound, remove_tree(dir)));
        results.collect::<Vec<_>>().into_iter().collect()
    }

    pub(crate) fn processes(&self) -> Vec<i32> {
        let list = read_kernel_file(self.dirs()[0].join("cgroup.procs")).unwrap_or_default();
        // Skip zero, which stands for a process in another pid namespace.
        list.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0).collect()
    }

    /// Kills every process atomically where the kernel can (Linux 5.14 and later), so a fork bomb
    /// cannot outrun it.
    pub(crate) fn try_kill(&self) {
        self.stop_fork_bomb();
        let _ = self.unified().map(|dir| write_control(dir, "cgroup.kill", 1));
    }

    pub(crate) fn cpu_usec(&self) -> Option<u64> {
        match self {
            Self::V2 { dir, .. } => {
                parse_field(&fd_cache::read_text(dir.join("cpu.stat"))?, "usage_usec")
            }
            Self::V1 { cpuacct, .. } => Some(read_number(cpuacct.join("cpuacct.usage"))? / 1000),
        }
    }

    pub(crate) fn memory(&self) -> Option<MemoryUsage> {
        let (dir, names) = match self {
            Self::V2 { dir, .. } => (dir, ["anon", "shmem", "file", "file_mapped"]),
            Self::V1 { memory, .. } => {
                (memory, ["total_rss", "total_shmem", "total_cache", "total_mapped_file"])
            }
        };
        let stat = fd_cache::read_text(dir.join("memory.stat"))?;
        let [anon, shmem, files, mapped] = names.map(|name| parse_field(&stat, name));
        // Both file counters include shared memory.
        let shmem = shmem.unwrap_or(0);
        let [files, mapped] = [files, mapped].map(|bytes| Some(bytes?.saturating_sub(shmem)));
        Some(MemoryUsage { anon: anon?, shmem, cache: files, mapped_files: mapped.unwrap_or(0) })
    }

    /// The peak memory charged to the cgroup, including page cache. In v2 this needs Linux 5.19.
    pub(crate) fn charged_peak_bytes(&self) -> Option<u64> {
        match self {
            Self::V2 { dir, .. } => read_number(dir.join("memory.peak")),
            Self::V1 { memory, .. } => read_number(memory.join("memory.max_usage_in_bytes")),
        }
    }

    pub(crate) fn stalled_usec(&self, resource: &str) -> Option<u64> {
        super::pressure::stalled_usec(&fd_cache::read_text(
            self.unified()?.join(format!("{resource}.pressure")),
        )?)
        .ok()
    }
}
