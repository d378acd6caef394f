//! One cgroup, in either version.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anthill_protocol::disk::{self, At};
use serde::{Deserialize, Serialize};

use super::{Memory, field, read};
use crate::kept;
use crate::offer::Grant;
use crate::sensors::pressure;

const CPU_PERIOD_USEC: u64 = 100_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cgroup {
    /// Without the `cpu` controller, CPU time is counted but cannot be limited.
    V2 { dir: PathBuf, cpu: bool, cpuset: bool },
    /// `unified` is a v2 hierarchy beside the v1 controllers, which adds pressure and freezing.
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

pub(super) fn set(dir: &Path, file: &str, value: impl ToString) -> disk::Result<()> {
    let path = dir.join(file);
    let mut file = OpenOptions::new().write(true).open(&path).at(&path)?;
    file.write_all(value.to_string().as_bytes()).at(&path)
}

pub(super) fn unless(kind: ErrorKind, result: disk::Result<()>) -> disk::Result<()> {
    result.or_else(|error| if error.cause.kind() == kind { Ok(()) } else { Err(error) })
}

pub(super) fn number(path: PathBuf) -> Option<u64> {
    kept::text(path)?.trim().parse().ok()
}

impl Cgroup {
    /// Each v1 hierarchy costs time at every start, so a job is in only those that it needs.
    pub(crate) fn child(&self, name: &str, grant: &Grant) -> Self {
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

    /// Controllers that are mounted together repeat a folder.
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

    pub(crate) fn limits_cpus(&self) -> bool {
        matches!(self, Self::V2 { cpu: true, .. } | Self::V1 { cpu: Some(_), .. })
    }

    pub(crate) fn create(
        &self,
        memory_bytes: Option<u64>,
        cpus: Option<u32>,
        pinned: &[u32],
    ) -> disk::Result<()> {
        for dir in self.dirs() {
            unless(ErrorKind::AlreadyExists, fs::create_dir(dir).at(dir))?;
        }
        if let Some(bytes) = memory_bytes {
            self.limit_memory(bytes)?;
        }
        if !pinned.is_empty() {
            self.pin(pinned)?;
        }
        match (self, cpus.map(|cpus| u64::from(cpus) * CPU_PERIOD_USEC)) {
            (Self::V2 { dir, cpu: true, .. }, Some(quota)) => {
                set(dir, "cpu.max", format!("{quota} {CPU_PERIOD_USEC}"))
            }
            (Self::V1 { cpu: Some(dir), .. }, Some(quota)) => {
                set(dir, "cpu.cfs_period_us", CPU_PERIOD_USEC)?;
                // v1 refuses a quota above the parent's, which then is the tighter limit anyway.
                unless(ErrorKind::InvalidInput, set(dir, "cpu.cfs_quota_us", quota))
            }
            _ => Ok(()),
        }
    }

    /// Unlike an affinity, the job cannot undo this. Memory comes from the nearest domain anyway.
    fn pin(&self, cpus: &[u32]) -> disk::Result<()> {
        let list = cpus.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        match self {
            Self::V2 { dir, cpuset: true, .. } => set(dir, "cpuset.cpus", list),
            Self::V1 { cpuset: Some(dir), .. } => {
                let domains = read(dir.with_file_name("cpuset.mems")).unwrap_or_default();
                set(dir, "cpuset.mems", domains).and_then(|()| set(dir, "cpuset.cpus", list))
            }
            _ => Ok(()),
        }
    }

    /// Returns whether the kernel could (5.2 and later). The job cannot tell, nor thaw itself.
    pub(crate) fn try_freeze(&self, is_frozen: bool) -> bool {
        self.unified().is_some_and(|dir| set(dir, "cgroup.freeze", u8::from(is_frozen)).is_ok())
    }

    /// Swap is shut off too, or a job over its limit would crawl instead of ending.
    fn limit_memory(&self, bytes: u64) -> disk::Result<()> {
        match self {
            Self::V2 { dir, .. } => {
                set(dir, "memory.max", bytes)?;
                unless(ErrorKind::NotFound, set(dir, "memory.swap.max", 0))
            }
            Self::V1 { memory, .. } => {
                set(memory, "memory.limit_in_bytes", bytes)?;
                set(memory, "memory.memsw.limit_in_bytes", bytes)
                    .or_else(|_| set(memory, "memory.swappiness", 0))
            }
        }
    }

    /// Moves the calling process in, which is several times faster than being moved.
    pub(crate) fn join(&self) -> disk::Result<()> {
        self.dirs().into_iter().try_for_each(|dir| set(dir, "cgroup.procs", 0))
    }

    /// Also removes any cgroups that the job made beneath its own.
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
            self.dirs().into_iter().map(|dir| unless(ErrorKind::NotFound, remove_tree(dir)));
        results.collect::<Vec<_>>().into_iter().collect()
    }

    pub(crate) fn processes(&self) -> Vec<i32> {
        let list = read(self.dirs()[0].join("cgroup.procs")).unwrap_or_default();
        // Zero stands for a process in another pid namespace.
        list.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0).collect()
    }

    /// Kills all at once where the kernel can (5.14 and later), which no fork bomb outruns.
    pub(crate) fn try_kill(&self) {
        self.stop_fork_bomb();
        let _ = self.unified().map(|dir| set(dir, "cgroup.kill", 1));
    }

    pub(crate) fn cpu_usec(&self) -> Option<u64> {
        match self {
            Self::V2 { dir, .. } => field(&kept::text(dir.join("cpu.stat"))?, "usage_usec"),
            Self::V1 { cpuacct, .. } => Some(number(cpuacct.join("cpuacct.usage"))? / 1000),
        }
    }

    pub(crate) fn memory(&self) -> Option<Memory> {
        let (dir, names) = match self {
            Self::V2 { dir, .. } => (dir, ["anon", "shmem", "file", "file_mapped"]),
            Self::V1 { memory, .. } => {
                (memory, ["total_rss", "total_shmem", "total_cache", "total_mapped_file"])
            }
        };
        let stat = kept::text(dir.join("memory.stat"))?;
        let [anon, shmem, files, mapped] = names.map(|name| field(&stat, name));
        // Both counts of files include shared memory.
        let shmem = shmem.unwrap_or(0);
        let [files, mapped] = [files, mapped].map(|bytes| Some(bytes?.saturating_sub(shmem)));
        Some(Memory { anon: anon?, shmem, cache: files, mapped_files: mapped.unwrap_or(0) })
    }

    /// The most that was ever charged, page cache included. v2 has it from Linux 5.19.
    pub(crate) fn charged_peak_bytes(&self) -> Option<u64> {
        match self {
            Self::V2 { dir, .. } => number(dir.join("memory.peak")),
            Self::V1 { memory, .. } => number(memory.join("memory.max_usage_in_bytes")),
        }
    }

    pub(super) fn stalled_usec(&self, resource: &str) -> Option<u64> {
        pressure::stalled_usec(&kept::text(self.unified()?.join(format!("{resource}.pressure")))?)
            .ok()
    }
}
