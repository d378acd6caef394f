//! Sends signals and sets their actions. Signals are plain numbers here, because neither nix nor
//! rustix has a safe type for the real-time ones.

#![allow(unsafe_code)]

use nix::libc;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// Resets every signal to its default action. An ignored signal would otherwise stay ignored after
/// `exec`.
pub(crate) fn reset_handlers() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Ignores SIGCHLD, so that the kernel reaps this process's children.
pub(crate) fn auto_reap_children() {
    // SAFETY: ignoring a signal runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Signals a child that has not been reaped.
pub(crate) fn send(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::kill(child.as_raw(), number) };
}

/// Signals the child's process group, or the child itself if it has not created one yet.
pub(crate) fn send_to_group(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    if unsafe { libc::killpg(child.as_raw(), number) } != 0 {
        send(child, number);
    }
}

pub(crate) fn name(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string())
}
