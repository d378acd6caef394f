//! Sets how the kernel schedules a thread's CPU time and I/O.

#![allow(unsafe_code)]

use nix::libc;

/// Sets this process's niceness, ignoring failure.
pub(crate) fn set_nice(nice: i32) {
    let _ = rustix::process::setpriority_process(None, nice);
}

/// Moves a thread to `SCHED_IDLE`, or back to the normal scheduling policy.
pub fn set_idle(thread: i32, is_idle: bool) {
    let policy = if is_idle { libc::SCHED_IDLE } else { libc::SCHED_OTHER };
    // SAFETY: the parameters are plain numbers, for which zero is valid, and are only read.
    unsafe { libc::sched_setscheduler(thread, policy, &std::mem::zeroed()) };
}

/// Gives this process the idle I/O class, which only some I/O schedulers honour.
pub(crate) fn set_io_idle() {
    const WHO_PROCESS: libc::c_int = 1;
    const CLASS_IDLE: libc::c_int = 3 << 13;
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, CLASS_IDLE) };
}

/// Sets this thread's policy, which its children do not inherit. Returns whether that was allowed.
fn set_policy(policy: libc::c_int, sched_priority: u32, sched_runtime: u64) -> bool {
    let wanted = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: policy as u32,
        sched_flags: libc::SCHED_FLAG_RESET_ON_FORK as u64,
        sched_nice: 0,
        sched_priority,
        sched_runtime,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads `wanted`.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &wanted, 0) == 0 }
}

/// Gives this thread a short time slice. From Linux 6.12, such a thread runs ahead of those with
/// long slices when it wakes.
pub(crate) fn set_short_time_slice() -> bool {
    set_policy(libc::SCHED_OTHER, 0, 200_000)
}

/// Makes this thread run as soon as it wakes, even on a busy CPU, or restores normal scheduling.
pub fn set_low_latency(is_low_latency: bool) {
    // Real-time priority needs root.
    let is_raised =
        is_low_latency && (set_policy(libc::SCHED_FIFO, 1, 0) || set_short_time_slice());
    if !is_raised {
        set_policy(libc::SCHED_OTHER, 0, 0);
    }
}
