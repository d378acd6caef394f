//! The limit on a job's processes and threads, which the `pids` controller enforces.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anthill_profiler::process::{parse_field, read_kernel_file};
use anthill_protocol::encoding::disk;

use super::cgroup::{Cgroup, ignore_error, read_number, write_control};

const MIN_DEFAULT_LIMIT: u32 = 16_384;
const DEFAULT_PER_CPU: u32 = 1024;

/// The most processes and threads that the kernel allows on this machine.
pub(crate) fn kernel_process_limit() -> Option<u32> {
    let limits = ["pid_max", "threads-max"].map(|name| Path::new("/proc/sys/kernel").join(name));
    limits.into_iter().filter_map(read_number).min()?.try_into().ok()
}

/// The default process limit for a job with `cpus` on this node. One job never gets more than half
/// of the kernel's limit, so that the node can still start other processes.
pub(crate) fn default_process_limit(cpus: u32, kernel_limit: Option<u32>) -> u32 {
    let wanted = cpus.saturating_mul(DEFAULT_PER_CPU).max(MIN_DEFAULT_LIMIT);
    kernel_limit.map_or(wanted, |all| wanted.min(all / 2))
}

fn has_refused_a_fork(dir: &Path) -> bool {
    read_kernel_file(dir.join("pids.events"))
        .and_then(|text| parse_field(&text, "max"))
        .is_some_and(|n| n > 0)
}

impl Cgroup {
    fn pids_dir(&self) -> Option<&Path> {
        match self {
            Self::V2 { dir, .. } => Some(dir),
            Self::V1 { pids, .. } => pids.as_deref(),
        }
    }

    /// Whether the children of this probed, but not yet prepared, cgroup could have a process
    /// limit.
    pub fn can_limit_processes(&self) -> bool {
        match self {
            Self::V2 { dir, .. } => read_kernel_file(dir.join("cgroup.controllers"))
                .is_some_and(|names| names.split_ascii_whitespace().any(|name| name == "pids")),
            Self::V1 { pids, .. } => pids.is_some(),
        }
    }

    /// Enables the `pids` controller for this cgroup's children, where that is allowed. In v1, the
    /// hierarchy is whichever of `candidates` has the controller's files.
    pub(super) fn enable_pids(&mut self, candidates: &[PathBuf]) {
        match self {
            Self::V2 { dir, .. } => drop(write_control(dir, "cgroup.subtree_control", "+pids")),
            Self::V1 { pids: Some(_), .. } => {}
            Self::V1 { pids, unified, .. } => {
                let in_v1 = candidates.iter().filter(|dir| Some(*dir) != unified.as_ref());
                let mut with_files = in_v1.filter(|dir| dir.join("pids.max").exists());
                *pids = with_files.find(|dir| super::probe::try_create_child(dir).is_ok()).cloned();
            }
        }
    }

    /// Sets the process limit. Does nothing if the controller is unavailable.
    pub(crate) fn limit_processes(&self, limit: u32) -> disk::Result<()> {
        let Some(dir) = self.pids_dir() else { return Ok(()) };
        ignore_error(ErrorKind::NotFound, write_control(dir, "pids.max", limit))
    }

    /// Whether a fork has failed because of this cgroup's own `limit`.
    pub(crate) fn has_reached_process_limit(&self, limit: u32) -> bool {
        // In v1, and in v2 before Linux 6.11, the events also count refusals by a parent's limit.
        self.pids_dir().is_some_and(|dir| {
            has_refused_a_fork(dir)
                && read_number(dir.join("pids.peak")).is_none_or(|peak| peak >= limit.into())
        })
    }

    /// Sets the process limit to zero if the job has hit it, so that a fork bomb cannot replace its
    /// processes as they are killed. A job that has not hit the limit keeps it. Otherwise a fork
    /// that was refused during the kill would make it seem that the job had.
    pub(super) fn stop_fork_bomb(&self) {
        if let Some(dir) = self.pids_dir().filter(|dir| has_refused_a_fork(dir)) {
            let _ = write_control(dir, "pids.max", 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_grows_with_cpus_and_leaves_half_of_the_kernels_limit() {
        let by_cpus = [0, 16, 17, 256].map(|cpus| default_process_limit(cpus, Some(4 << 20)));
        assert_eq!(by_cpus, [16_384, 16_384, 17_408, 262_144]);
        assert_eq!(default_process_limit(256, Some(32_768)), 16_384);
        assert_eq!(default_process_limit(1, Some(7000)), 3500);
    }

    #[test]
    fn hitting_a_parent_cgroups_limit_is_not_blamed_on_the_job() {
        let dir = tempfile::tempdir().unwrap();
        let cgroup = Cgroup::V2 { dir: dir.path().into(), cpu: false, cpuset: false };
        let reached_after = |file: &str, text: &str| {
            std::fs::write(dir.path().join(file), text).unwrap();
            cgroup.has_reached_process_limit(50)
        };
        assert!(!reached_after("pids.events", "max 0\n"));
        assert!(reached_after("pids.events", "max 3\n"));
        assert!(!reached_after("pids.peak", "49\n"));
        assert!(reached_after("pids.peak", "50\n"));
    }
}
