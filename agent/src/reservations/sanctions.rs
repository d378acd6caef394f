//! Warns a user, or confines or stops their processes.
//!
//! All processes come from the detector, which never selects a system user's, or one outside the
//! node's root cgroup.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use anthill_executor::os::scheduling;
use anthill_executor::usage::login_processes::effective_uid;
use anthill_profiler::process::tree;
use nix::libc::{O_NOCTTY, O_NONBLOCK, SCHED_IDLE};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Stat;

/// The major device number of `/dev/pts`.
const PTS_MAJOR: i32 = 136;

/// Writes `text` to each terminal of these processes that the user owns.
pub(super) fn write_to_terminals<'a>(
    uid: u32,
    processes: impl Iterator<Item = &'a Stat>,
    text: &str,
) {
    let terminals = processes.map(Stat::tty_nr).filter(|(major, _)| *major == PTS_MAJOR);
    let text = format!("\r\n\x07Anthill: {}.\r\n", text.replace(char::is_control, " "));
    for (_, number) in terminals.collect::<BTreeSet<_>>() {
        let terminal = File::options()
            .write(true)
            .custom_flags(O_NOCTTY | O_NONBLOCK)
            .open(format!("/dev/pts/{number}"));
        let own = terminal.ok().filter(|it| it.metadata().is_ok_and(|found| found.uid() == uid));
        let _ = own.map(|mut terminal| terminal.write(text.as_bytes()));
    }
}

pub(super) fn stop(uid: u32, process: &Stat, use_sigkill: bool) {
    let is_same = tree::stat(process.pid).is_some_and(|now| now.starttime == process.starttime);
    if is_same && effective_uid(process.pid) == Some(uid) {
        let signal = if use_sigkill { Signal::SIGKILL } else { Signal::SIGTERM };
        let _ = kill(Pid::from_raw(process.pid), signal);
    }
}

/// Restricts processes to idle priority, on as many CPUs as are unreserved, and at least one.
pub(super) struct Confinement {
    few: CpuSet,
    all: CpuSet,
}

impl Confinement {
    /// Confines to the last `cpus` CPUs, since jobs are given the first.
    pub(super) fn to_cpus(cpus: usize) -> Self {
        let all = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let mut few = CpuSet::new();
        let last = (0..CpuSet::count()).rev().filter(|&cpu| all.is_set(cpu) == Ok(true));
        for cpu in last.take(cpus.max(1)) {
            let _ = few.set(cpu);
        }
        Self { few, all }
    }

    /// Confines a process or, if `is_confined` is false, releases those of its threads that are
    /// still confined.
    pub(super) fn apply(&self, process: &Stat, is_confined: bool) {
        for thread in tree::threads(process) {
            if is_confined || thread.policy == Some(SCHED_IDLE as u32) {
                scheduling::set_idle(thread.pid, is_confined);
                let cpus = if is_confined { &self.few } else { &self.all };
                let _ = sched_setaffinity(Pid::from_raw(thread.pid), cpus);
            }
        }
    }
}
