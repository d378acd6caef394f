//! Lowers a job's CPU priority to idle, or raises it above normal.
//!
//! The kernel weighs a cgroup only against its siblings. An idle job inside an ordinary group still
//! has that group's weight, so the ancestor that is a sibling of the owner's work must be idle too.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_profiler::process::{parse_field, read_kernel_file};

use super::cgroup::{Cgroup, read_number, write_control};
use super::probe::is_root;
use crate::os::scheduling;

/// The systemd slice that holds only `anthill-jobs.service`.
const SLICE: &str = "anthill.slice";

/// Gives a cgroup idle priority. `cpu.idle` needs Linux 5.15; otherwise the lowest weight is nearly
/// as good.
fn set_idle(dir: &Path) {
    let _ = write_control(dir, "cpu.idle", 1)
        .or_else(|_| write_control(dir, "cpu.weight", 1))
        .or_else(|_| write_control(dir, "cpu.shares", 2));
}

/// The CPU time of the cgroup at `dir`, in either v1 or v2.
pub fn cpu_usec_in(dir: &Path) -> Option<u64> {
    let in_v2 =
        read_kernel_file(dir.join("cpu.stat")).and_then(|text| parse_field(&text, "usage_usec"));
    in_v2.or_else(|| Some(read_number(dir.join("cpuacct.usage"))? / 1000))
}

impl Cgroup {
    fn cpu_dir(&self) -> Option<&Path> {
        match self {
            Self::V2 { dir, cpu, .. } => cpu.then_some(dir),
            Self::V1 { cpu, .. } => cpu.as_deref(),
        }
    }

    pub(crate) fn set_idle_priority(&self) {
        if let Some(dir) = self.cpu_dir() {
            set_idle(dir);
        }
    }

    /// Gives the cgroup twenty times the default CPU weight.
    pub(crate) fn set_high_priority(&self) {
        let raise = |dir| {
            write_control(dir, "cpu.weight", 2000)
                .or_else(|_| write_control(dir, "cpu.shares", 20_480))
        };
        let _ = self.cpu_dir().map(raise);
    }
}

/// Gives the calling process idle CPU and I/O priority, which its children inherit. Call this in a
/// job's first process, after `setsid`.
pub(crate) fn set_idle_priority() {
    scheduling::set_nice(19);
    scheduling::set_idle(0, true);
    scheduling::set_io_idle();
    // Outside any cgroup, the kernel's autogroup feature may weigh each session as a whole.
    // Unprivileged users get only ten changes a second, so retry.
    let is_rate_limited = |error: std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
    for _ in (0..20)
        .take_while(|_| std::fs::write("/proc/self/autogroup", "19").is_err_and(is_rate_limited))
    {
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// Keeps the cgroup above all jobs at idle priority on a workstation.
pub struct IdlePriority {
    /// The highest cgroup above the jobs' that holds only Anthill's processes, if there is one.
    idle_cgroup: Option<PathBuf>,
    /// The cgroup within which jobs yield to other work.
    scope: Option<PathBuf>,
}

impl IdlePriority {
    /// Finds the cgroup to keep idle, given `parent`, the parent of the jobs' cgroups.
    pub fn of(parent: Option<&Cgroup>) -> Self {
        let dir = parent.and_then(Cgroup::cpu_dir);
        let slice = dir.and_then(|dir| dir.ancestors().find(|above| above.ends_with(SLICE)));
        // Outside Anthill's systemd slice, make the jobs' parent cgroup idle instead, unless it is
        // the root. In cgroup v2 that slows no other programs, because the agent can use
        // controllers only in a cgroup that it has to itself.
        let idle_cgroup = slice.or(dir.filter(|dir| !is_root(dir)));
        Self {
            idle_cgroup: idle_cgroup.map(Into::into),
            scope: idle_cgroup.map_or(dir, Path::parent).map(Into::into),
        }
    }

    /// Sets idle priority unless it is already set. Call this repeatedly, since systemd resets it
    /// on every reload.
    pub fn apply(&self) {
        let is_undone = |dir: &&PathBuf| read_number(dir.join("cpu.idle")) != Some(1);
        for dir in self.idle_cgroup.iter().filter(is_undone) {
            set_idle(dir);
        }
    }

    /// Removes idle priority, in case this node was a workstation in an earlier run.
    pub fn remove(&self) {
        let _ = self
            .idle_cgroup
            .as_ref()
            .filter(|dir| dir.ends_with(SLICE))
            .map(|dir| write_control(dir, "cpu.idle", 0));
    }

    /// Describes, for the owner, the work that jobs do not yield to immediately, if there is any.
    pub fn limitation(&self) -> Option<String> {
        let Some(dir) = &self.scope else {
            return Some(
                "without the cpu controller, jobs yield the CPU immediately only to processes \
                 in the agent's own cgroup"
                    .into(),
            );
        };
        let is_top = !dir.parent().is_some_and(|above| above.join("cgroup.procs").exists());
        (!is_top).then(|| {
            format!(
                "jobs yield the CPU immediately only to processes in the cgroup {}",
                dir.display()
            )
        })
    }
}
