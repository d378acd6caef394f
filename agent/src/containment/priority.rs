//! Gives jobs only the time that nothing else wants, or more than their share.
//!
//! The kernel weighs a cgroup only against its siblings. An idle job inside an ordinary group still
//! has that group's weight, so the group that stands beside the owner's work must be idle too.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::cgroup::{number, set};
use super::probe::is_root;
use super::{Cgroup, field, read};
use crate::sys;

/// It holds `anthill-jobs.service` and nothing else.
const SLICE: &str = "anthill.slice";

/// `cpu.idle` came with Linux 5.15. The lowest weight is nearly as good.
fn set_idle(dir: &Path) {
    let _ = set(dir, "cpu.idle", 1)
        .or_else(|_| set(dir, "cpu.weight", 1))
        .or_else(|_| set(dir, "cpu.shares", 2));
}

/// In either version.
pub(crate) fn cpu_usec_in(dir: &Path) -> Option<u64> {
    let in_v2 = read(dir.join("cpu.stat")).and_then(|text| field(&text, "usage_usec"));
    in_v2.or_else(|| Some(number(dir.join("cpuacct.usage"))? / 1000))
}

impl Cgroup {
    fn cpu_dir(&self) -> Option<&Path> {
        match self {
            Self::V2 { dir, cpu, .. } => cpu.then_some(dir),
            Self::V1 { cpu, .. } => cpu.as_deref(),
        }
    }

    pub(crate) fn go_last(&self) {
        self.cpu_dir().into_iter().for_each(set_idle);
    }

    /// With twenty times the usual weight.
    pub(crate) fn go_first(&self) {
        let raise = |dir| set(dir, "cpu.weight", 2000).or_else(|_| set(dir, "cpu.shares", 20_480));
        let _ = self.cpu_dir().map(raise);
    }
}

/// For a job's first process, after it has begun a session. Its children inherit all this.
pub(crate) fn go_last() {
    sys::set_nice(19);
    sys::set_idle(0, true);
    sys::set_io_idle();
    // Outside any cgroup, the kernel may weigh each session as a whole. Users get ten changes a second.
    let is_early = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
    for _ in
        (0..20).take_while(|_| std::fs::write("/proc/self/autogroup", "19").is_err_and(is_early))
    {
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// How far up the tree jobs give way.
pub(crate) struct Deference {
    /// The highest cgroup that has nothing but what is ours, if there is one above the jobs'.
    ours: Option<PathBuf>,
    /// The one within which they give way.
    within: Option<PathBuf>,
}

impl Deference {
    /// `parent` is that of the jobs' cgroups.
    pub(crate) fn of(parent: Option<&Cgroup>) -> Self {
        let dir = parent.and_then(Cgroup::cpu_dir);
        let slice = dir.and_then(|dir| dir.ancestors().find(|above| above.ends_with(SLICE)));
        // In v2, we have controllers only in a cgroup that we have to ourselves.
        let ours = slice.or(dir.filter(|dir| !is_root(dir)));
        Self { ours: ours.map(Into::into), within: ours.map_or(dir, Path::parent).map(Into::into) }
    }

    /// systemd undoes it whenever it reloads.
    pub(crate) fn assert(&self) {
        let is_undone = |dir: &&PathBuf| number(dir.join("cpu.idle")) != Some(1);
        self.ours.iter().filter(is_undone).for_each(|dir| set_idle(dir));
    }

    /// For a node that may have been a workstation.
    pub(crate) fn lift(&self) {
        let _ = self
            .ours
            .as_ref()
            .filter(|dir| dir.ends_with(SLICE))
            .map(|dir| set(dir, "cpu.idle", 0));
    }

    pub(crate) fn weakness(&self) -> Option<String> {
        let Some(dir) = &self.within else {
            return Some(
                "without the cpu controller, jobs give way at once only to work in the agent's own cgroup".into(),
            );
        };
        let is_top = !dir.parent().is_some_and(|above| above.join("cgroup.procs").exists());
        (!is_top)
            .then(|| format!("jobs give way at once only to work in the cgroup {}", dir.display()))
    }
}
