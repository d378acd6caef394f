//! The `ptrace` and `wait` calls on one attached thread.
//!
//! nix's versions of some of these cannot express real-time signals, and would lose them.

#![allow(unsafe_code)]

use std::mem;

use nix::errno::Errno;
use nix::libc::{self, user_regs_struct};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

/// Why an attached thread has stopped.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    /// The tracer asked the thread to stop.
    Interrupt,
    /// The thread's process is being stopped, as by Ctrl-Z. The thread stays stopped when it is
    /// detached.
    Group,
    /// The thread was about to receive this signal, which is lost unless it is passed to `detach`.
    Signal(i32),
    /// The thread is entering or leaving a system call.
    Syscall,
}

/// A thread that the calling thread has attached.
///
/// If a method fails, the thread has died or is dying, and the calling thread must end. The kernel
/// then detaches the thread, and hands its exit status to its real parent.
pub(super) struct Tracee {
    tid: Pid,
}

impl Tracee {
    pub(super) fn seize(tid: i32) -> nix::Result<Self> {
        let tid = Pid::from_raw(tid);
        ptrace::seize(tid, Options::PTRACE_O_TRACESYSGOOD)?;
        Ok(Self { tid })
    }

    pub(super) fn tid(&self) -> i32 {
        self.tid.as_raw()
    }

    /// Asks the thread to stop, and waits for that or any earlier stop.
    pub(super) fn interrupt(&mut self) -> nix::Result<Stop> {
        ptrace::interrupt(self.tid)?;
        self.wait()
    }

    /// Lets the thread run, without a signal, until it next enters or leaves a system call or stops
    /// for another reason.
    pub(super) fn run_to_syscall(&mut self) -> nix::Result<Stop> {
        ptrace::syscall(self.tid, None)?;
        self.wait()
    }

    pub(super) fn registers(&self) -> nix::Result<user_regs_struct> {
        ptrace::getregs(self.tid)
    }

    pub(super) fn set_registers(&self, registers: user_regs_struct) -> nix::Result<()> {
        ptrace::setregs(self.tid, registers)
    }

    /// Lets the thread go from `stop`, with the signal that it was about to receive.
    pub(super) fn detach(self, stop: Stop) -> nix::Result<()> {
        let signal = match stop {
            Stop::Signal(signal) => signal,
            Stop::Interrupt | Stop::Group | Stop::Syscall => 0,
        };
        // SAFETY: This request takes a signal's number, and uses no memory of this process.
        let result =
            unsafe { libc::ptrace(libc::PTRACE_DETACH, self.tid(), 0usize, signal as usize) };
        Errno::result(result).map(drop)
    }

    /// Waits for the tracee's next stop.
    ///
    /// This waits for any child, which is safe because the calling thread has only this tracee and
    /// no children. Waiting by id would hang after an `exec`, which gives a thread the id of its
    /// process. The event is not consumed, so that neither an exit status nor a signal is lost if
    /// the tracer ends.
    fn wait(&mut self) -> nix::Result<Stop> {
        let flags =
            libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT | libc::__WALL | libc::__WNOTHREAD;
        // SAFETY: All zeros are a valid `siginfo_t`.
        let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
        // SAFETY: The kernel writes one `siginfo_t` through the pointer.
        while unsafe { libc::waitid(libc::P_ALL, 0, &mut info, flags) } != 0 {
            if Errno::last() != Errno::EINTR {
                return Err(Errno::last());
            }
        }
        if info.si_code != libc::CLD_TRAPPED {
            return Err(Errno::ESRCH);
        }
        // SAFETY: `waitid` fills in these two fields.
        let (tid, status) = unsafe { (info.si_pid(), info.si_status()) };
        self.tid = Pid::from_raw(tid);
        Ok(match (status >> 8, status & 0xff) {
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
            (0, signal) => Stop::Signal(signal),
            (_, libc::SIGTRAP) => Stop::Interrupt,
            _ => Stop::Group,
        })
    }
}
