//! Keeps a job from stalling its supervisor in `close`.

use nix::unistd::alarm;

const CLOSE_TIMEOUT_SECONDS: u32 = 30;

/// Runs `work`, which closes descriptors that the job has sent, under an alarm.
///
/// The job's user can make `close` block indefinitely, with a lingering socket or their own FUSE
/// file, and no limit would be enforced meanwhile. The alarm kills the supervisor instead, and the
/// agent then ends the job.
pub(super) fn with_close_timeout<T>(work: impl FnOnce() -> T) -> T {
    let outer = alarm::set(CLOSE_TIMEOUT_SECONDS);
    let done = work();
    outer.map_or_else(alarm::cancel, alarm::set);
    done
}
