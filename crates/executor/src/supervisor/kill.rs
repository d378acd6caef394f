//! Kills a job's processes, for its supervisor or, once that has died, for the agent.

use std::thread;
use std::time::{Duration, Instant};

use anthill_profiler::process::tree;
use anthill_protocol::job::{JobState, Outcome};
use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::attempt_resources;
use crate::attempt::attempt_dir::{AttemptDir, AttemptResources};
use crate::attempt::environment;

/// How long to keep trying to kill a job's processes, in case one is stuck in the kernel.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn signal_all(pids: impl IntoIterator<Item = i32>, signal: Signal) {
    for pid in pids {
        // The process may have exited since it was listed.
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// Sends SIGKILL to the job's processes without involving its supervisor. Returns whether there
/// were any.
pub fn kill_processes(node_resources: &AttemptResources) -> bool {
    let pids = match &node_resources.cgroup {
        Some(cgroup) => cgroup.processes(),
        None => tree::pids_with_env(&format!("{}={}", environment::TAG, node_resources.tag)),
    };
    if let Some(cgroup) = &node_resources.cgroup {
        cgroup.try_kill();
    }
    signal_all(pids.iter().copied(), Signal::SIGKILL);
    !pids.is_empty()
}

/// Repeats `kill_round`, which returns whether it found a process, until it finds none or the
/// deadline has passed. Returns whether every process died.
pub(super) fn kill_until_gone(
    now: impl Fn() -> Instant,
    mut kill_round: impl FnMut() -> bool,
) -> bool {
    let deadline = now() + KILL_TIMEOUT;
    loop {
        // Read the clock before killing, so that if this process stalls past the deadline, it still
        // makes one more round.
        let is_last_round = now() > deadline;
        if !kill_round() {
            return true;
        }
        if is_last_round {
            return false;
        }
    }
}

/// Kills the job and removes its resources after its supervisor has died. This runs in the agent.
pub fn clean_up_orphaned_attempt(dir: &AttemptDir) -> Outcome {
    let (started_at, node_resources) = match dir.start_record() {
        Ok(started) => started.map(|started| (started.at, started.node_resources)).unzip(),
        Err(_) => (None, dir.spec().ok().map(|spec| spec.node_resources)),
    };
    let mut fault = None;
    if let Some(node_resources) = &node_resources {
        let kill_round = || {
            let found_any = kill_processes(node_resources);
            if found_any {
                thread::sleep(Duration::from_millis(10));
            }
            found_any
        };
        if !kill_until_gone(Instant::now, kill_round) {
            fault = Some("a job's processes are stuck in the kernel, and could not be killed");
        }
        attempt_resources::remove(node_resources);
    }
    let reason = if dir.has_outcome_file() {
        "the job ended, but the node's record of its outcome is damaged"
    } else {
        "the job's supervisor was killed, or its node restarted"
    };
    let outcome = Outcome::unmeasured(JobState::NodeFail, reason, Timestamp::now());
    Outcome { started_at, fault: fault.map(Into::into), ..outcome }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_survives_sigkill_is_given_up_after_60_s() {
        let start = Instant::now();
        let is_gone = |survives_seconds| {
            let second = std::cell::Cell::new(0);
            let now = || start + Duration::from_secs(second.get());
            kill_until_gone(now, || second.replace(second.get() + 1) <= survives_seconds)
        };
        assert_eq!([60, 61].map(is_gone), [true, false]);
    }
}
