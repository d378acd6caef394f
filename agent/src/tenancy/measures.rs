//! What is done to someone's processes. They all come from the patrol, which takes none of a
//! system user's, and none from outside the node's root cgroup.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use nix::libc::{O_NOCTTY, O_NONBLOCK, SCHED_IDLE};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Stat;

use super::crowd::owner;
use crate::containment::tree;
use crate::sys;

/// The major number of `/dev/pts`.
const PSEUDO_TERMINALS: i32 = 136;

/// Writes to those of the processes' terminals that are the user's own.
pub(super) fn tell<'a>(uid: u32, processes: impl Iterator<Item = &'a Stat>, text: &str) {
    let terminals = processes.map(Stat::tty_nr).filter(|(major, _)| *major == PSEUDO_TERMINALS);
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

pub(super) fn stop(uid: u32, process: &Stat, is_last_resort: bool) {
    let is_same = tree::stat(process.pid).is_some_and(|now| now.starttime == process.starttime);
    if is_same && owner(process.pid) == Some(uid) {
        let signal = if is_last_resort { Signal::SIGKILL } else { Signal::SIGTERM };
        let _ = kill(Pid::from_raw(process.pid), signal);
    }
}

/// Idle priority, on as many CPUs as nobody has booked, or on one.
pub(super) struct Confinement {
    few: CpuSet,
    all: CpuSet,
}

impl Confinement {
    /// Takes the last CPUs, since jobs are given the first.
    pub(super) fn to(cpus: usize) -> Self {
        let (all, mut few) =
            (sched_getaffinity(Pid::from_raw(0)).unwrap_or_default(), CpuSet::new());
        let last = (0..CpuSet::count()).rev().filter(|&cpu| all.is_set(cpu) == Ok(true));
        last.take(cpus.max(1)).for_each(|cpu| _ = few.set(cpu));
        Self { few, all }
    }

    /// Or lifts it, from the threads that still have it.
    pub(super) fn apply(&self, process: &Stat, holds: bool) {
        for thread in tree::threads(process) {
            if holds || thread.policy == Some(SCHED_IDLE as u32) {
                sys::set_idle(thread.pid, holds);
                let cpus = if holds { &self.few } else { &self.all };
                let _ = sched_setaffinity(Pid::from_raw(thread.pid), cpus);
            }
        }
    }
}
