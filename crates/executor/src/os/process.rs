//! Forks, detaches and reaps processes.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::unistd::{ForkResult, Pid};
use procfs::FromRead;
use procfs::process::Stat;

/// How often to check, 1 ms apart, that other threads have exited. The kernel still counts a thread
/// for a moment after it has been joined.
const THREAD_EXIT_POLLS: u32 = 1000;
/// What a Rust program exits with after a panic.
const PANIC_STATUS: i32 = 101;

/// Makes `command` start in its own session, so that signals from this terminal do not reach it.
pub fn detach(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe and touches no memory.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
}

/// Fails unless the caller is this process's only thread, in which case nothing else can start
/// another.
fn ensure_single_thread() -> io::Result<()> {
    let mut polls = 0;
    loop {
        let threads = Stat::from_file("/proc/self/stat").map_err(io::Error::other)?.num_threads;
        if threads == 1 {
            return Ok(());
        }
        if polls == THREAD_EXIT_POLLS {
            let why = format!("a process with {threads} threads cannot fork safely");
            return Err(io::Error::other(why));
        }
        polls += 1;
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn checked_fork() -> io::Result<ForkResult> {
    ensure_single_thread()?;
    // SAFETY: with one thread, no other can hold a lock or be halfway through a change, so the
    // child may run any code.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// Exits without running destructors or exit handlers, which belong to the other process.
fn exit_now(status: i32) -> ! {
    // SAFETY: the call takes only a number, and does not return.
    unsafe { libc::_exit(status) }
}

/// Runs `work`, and exits with its status. A panic is caught here, since after a fork it must not
/// unwind into the frames that belong to the other process.
fn run_and_exit(work: impl FnOnce() -> i32) -> ! {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(status) => exit_now(status),
        Err(_payload) => exit_now(PANIC_STATUS),
    }
}

/// Runs `child` in a new process, which exits with the status that it returns. Fails if there are
/// other threads.
pub(crate) fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    match checked_fork()? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => run_and_exit(child),
    }
}

/// Forks and continues in the child, whose counters of children's usage start at zero. The parent
/// exits. Fails if there are other threads.
pub(crate) fn continue_in_child() -> io::Result<()> {
    continue_in_child_after(|| 0)
}

/// Like [`continue_in_child`], but the parent first runs `parent`, and exits with the status that it
/// returns.
pub(crate) fn continue_in_child_after(parent: impl FnOnce() -> i32) -> io::Result<()> {
    match checked_fork()? {
        ForkResult::Parent { .. } => run_and_exit(parent),
        ForkResult::Child => Ok(()),
    }
}

/// A reaped child, with the usage of it and of the children that it reaped.
pub(crate) struct ReapedChild {
    pub(crate) pid: Pid,
    pub(crate) status: ExitStatus,
    pub(crate) cpu_seconds: f64,
    /// The peak resident size of any one of those processes.
    pub(crate) peak_rss_bytes: u64,
}

/// Reaps one exited child, if any. `ECHILD` means that there are no children at all.
///
/// nix's `waitpid` would lose the status of a child that a real-time signal killed.
pub(crate) fn reap() -> nix::Result<Option<ReapedChild>> {
    let mut status = 0;
    // SAFETY: `rusage` holds only numbers, for which zero is valid.
    let mut used = unsafe { std::mem::zeroed::<libc::rusage>() };
    // SAFETY: `status` and `used` are both valid for the kernel to write.
    let pid = Errno::result(unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut used) })?;
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok((pid > 0).then(|| ReapedChild {
        pid: Pid::from_raw(pid),
        status: ExitStatus::from_raw(status),
        cpu_seconds: seconds(used.ru_utime) + seconds(used.ru_stime),
        peak_rss_bytes: (used.ru_maxrss as u64) << 10,
    }))
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{WaitStatus, waitpid};

    use super::*;

    fn exit_status(pid: Pid) -> i32 {
        match waitpid(pid, None) {
            Ok(WaitStatus::Exited(_, status)) => status,
            _ => -1,
        }
    }

    /// Runs `test` in a process that starts with one thread, and returns its exit status.
    fn in_own_process(test: fn() -> i32) -> i32 {
        // SAFETY: the child takes only locks that the C library resets after a fork.
        match unsafe { nix::unistd::fork() }.unwrap() {
            ForkResult::Parent { child } => exit_status(child),
            ForkResult::Child => exit_now(catch_unwind(test).unwrap_or(-2)),
        }
    }

    #[test]
    fn a_process_with_another_thread_may_not_fork() {
        let (_keep_waiting, wait) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || wait.recv());
        let refusal = fork(|| 0).unwrap_err().to_string();
        assert!(refusal.contains("threads cannot fork"), "{refusal}");
        assert!(continue_in_child().is_err());
    }

    #[test]
    fn a_panic_ends_the_child_before_it_reaches_the_parents_frames() {
        let status = in_own_process(|| {
            fork(|| std::panic::resume_unwind(Box::new(()))).map_or(-3, exit_status)
        });
        assert_eq!(status, PANIC_STATUS);
        assert_eq!(in_own_process(|| fork(|| 7).map_or(-3, exit_status)), 7);
    }
}
