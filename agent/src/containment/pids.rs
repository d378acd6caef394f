//! The limit on a job's processes and threads, which the `pids` controller enforces.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anthill_protocol::disk;

use super::cgroup::{number, set, unless};
use super::{Cgroup, field, read};

const DEFAULT_LEAST: u32 = 16_384;
const DEFAULT_PER_CPU: u32 = 1024;

/// The most processes and threads that the kernel allows on this machine.
pub(crate) fn kernel_process_limit() -> Option<u32> {
    let limits = ["pid_max", "threads-max"].map(|name| Path::new("/proc/sys/kernel").join(name));
    limits.into_iter().filter_map(number).min()?.try_into().ok()
}

/// For a job with `cpus` on this node. One job never gets more than half of the kernel's limit, so
/// that the node can still start processes beside it.
pub(crate) fn default_process_limit(cpus: u32, kernel_limit: Option<u32>) -> u32 {
    let wanted = cpus.saturating_mul(DEFAULT_PER_CPU).max(DEFAULT_LEAST);
    kernel_limit.map_or(wanted, |all| wanted.min(all / 2))
}

fn has_refused_a_fork(dir: &Path) -> bool {
    read(dir.join("pids.events")).and_then(|text| field(&text, "max")).is_some_and(|n| n > 0)
}

impl Cgroup {
    fn pids_dir(&self) -> Option<&Path> {
        match self {
            Self::V2 { dir, .. } => Some(dir),
            Self::V1 { pids, .. } => pids.as_deref(),
        }
    }

    /// For a cgroup that has only been probed: whether its children could have a limit.
    pub(crate) fn can_limit_processes(&self) -> bool {
        match self {
            Self::V2 { dir, .. } => read(dir.join("cgroup.controllers"))
                .is_some_and(|names| names.split_ascii_whitespace().any(|name| name == "pids")),
            Self::V1 { pids, .. } => pids.is_some(),
        }
    }

    /// Gives the controller to this cgroup's children, where that is allowed. In v1 it is the
    /// hierarchy of whichever of `candidates` has its files.
    pub(super) fn enable_pids(&mut self, candidates: &[PathBuf]) {
        match self {
            Self::V2 { dir, .. } => drop(set(dir, "cgroup.subtree_control", "+pids")),
            Self::V1 { pids: Some(_), .. } => {}
            Self::V1 { pids, unified, .. } => {
                let in_v1 = candidates.iter().filter(|dir| Some(*dir) != unified.as_ref());
                let mut with_files = in_v1.filter(|dir| dir.join("pids.max").exists());
                *pids = with_files.find(|dir| super::probe::try_child(dir).is_ok()).cloned();
            }
        }
    }

    /// Does nothing without the controller.
    pub(crate) fn limit_processes(&self, limit: u32) -> disk::Result<()> {
        let Some(dir) = self.pids_dir() else { return Ok(()) };
        unless(ErrorKind::NotFound, set(dir, "pids.max", limit))
    }

    /// Whether a fork has failed because of this cgroup's own `limit`.
    pub(crate) fn has_reached_process_limit(&self, limit: u32) -> bool {
        // In v1, and in v2 before Linux 6.11, the events also count refusals by a parent's limit.
        self.pids_dir().is_some_and(|dir| {
            has_refused_a_fork(dir)
                && number(dir.join("pids.peak")).is_none_or(|peak| peak >= limit.into())
        })
    }

    /// Keeps a fork bomb from refilling the room that killing its processes makes. Other jobs keep
    /// their limit, since a fork that was refused now would look as if they had reached it.
    pub(super) fn stop_fork_bomb(&self) {
        if let Some(dir) = self.pids_dir().filter(|dir| has_refused_a_fork(dir)) {
            let _ = set(dir, "pids.max", 0);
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
    fn a_parents_limit_is_not_taken_for_the_jobs() {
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
