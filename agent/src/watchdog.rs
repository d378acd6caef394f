//! Ends a job whose keeper does not, because the keeper is stopped or hung.
//!
//! Each round sends every keeper a byte, and looks whether the last one has been read. A keeper that
//! SIGSTOP has stopped is resumed, and then enforces its job's limits as usual. If one stays silent
//! while its job should have ended, the agent kills the job's processes, and later the keeper.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::units::format_duration;
use anthill_protocol::{AttemptId, disk};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getuid};
use parking_lot::Mutex;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};

use crate::attempt_dir::{AttemptDir, Nudge, Started};
use crate::containment::tree;
use crate::{keeper, sampler, sys};

pub(crate) const ROUND: Duration = Duration::from_secs(2);
/// A keeper that has been silent for this long is unresponsive.
const UNRESPONSIVE_MS: i64 = 6000;
/// A keeper that is not stopped may be silent for a minute while it kills processes that are stuck
/// in the kernel, and its outcome is worth waiting for.
const HUNG_MS: i64 = 90_000;
const SUSPENSION_FILE: &str = "suspension";

/// The time that does not count toward a job's limit, by the clock that samples have.
#[derive(Default, Serialize, Deserialize)]
struct Suspension {
    earlier_ms: i64,
    since_ms: Option<i64>,
}

impl Suspension {
    /// Returns whether anything has changed.
    fn observe(&mut self, is_suspended: bool, now_ms: i64) -> bool {
        if is_suspended == self.since_ms.is_some() {
            return false;
        }
        self.earlier_ms = self.total_ms(now_ms);
        self.since_ms = is_suspended.then_some(now_ms);
        true
    }

    fn total_ms(&self, now_ms: i64) -> i64 {
        self.earlier_ms + self.since_ms.map_or(0, |since_ms| now_ms - since_ms)
    }
}

#[derive(Debug, PartialEq, PartialOrd)]
enum Escalation {
    Wait,
    KillJob,
    KillKeeper,
}

/// What to do about a job that should have ended.
fn escalation(silent_ms: i64, is_stopped: bool) -> Escalation {
    if silent_ms < UNRESPONSIVE_MS {
        Escalation::Wait
    } else if is_stopped || silent_ms >= HUNG_MS {
        Escalation::KillKeeper
    } else {
        Escalation::KillJob
    }
}

#[derive(Default)]
struct Watched {
    is_cancelled: bool,
    silent_since_ms: Option<i64>,
    /// None until it has been loaded.
    suspension: Option<Suspension>,
    /// Why the agent has killed the job's processes, if it has.
    killed_for: Option<(JobState, String)>,
}

/// The keeper's process, unless its pid has since gone to another.
fn keeper_process(started: &Started) -> Option<Stat> {
    tree::stat(started.keeper).filter(|process| tree::start_ms(process) <= started.clock_ms)
}

fn signal(pid: i32, signal: Signal) {
    // The process may have exited since it was read.
    let _ = kill(Pid::from_raw(pid), signal);
}

impl Watched {
    /// Returns the total so far. It is saved so that a restarted agent does not end a job early.
    fn track_suspension(&mut self, dir: &AttemptDir, now_ms: i64) -> i64 {
        let path = dir.0.join(SUSPENSION_FILE);
        let load = || disk::load(&path).ok().flatten().unwrap_or_default();
        let suspension = self.suspension.get_or_insert_with(load);
        if suspension.observe(dir.steering().is_suspended || dir.notice().is_some(), now_ms)
            && let Err(error) = disk::save(&path, suspension)
        {
            tracing::warn!(%error, "cannot save for how long a job has been suspended");
        }
        suspension.total_ms(now_ms)
    }

    /// Why the job should have ended by now, if it should.
    fn overdue(&self, dir: &AttemptDir, ran_ms: i64, now_ms: i64) -> Option<(JobState, String)> {
        if self.is_cancelled {
            return Some((JobState::Cancelled, "stopped on its node".into()));
        }
        if let Some(notice) = dir.notice().filter(|notice| notice.leaves_at_ms <= now_ms) {
            return Some((JobState::Preempted, format!("had to leave, since {}", notice.why)));
        }
        let limit = dir.brief().ok()?.launch.resources.time_seconds?;
        let reason = format!("reached its time limit of {}", format_duration(limit as f64));
        (ran_ms.max(0) as u64 / 1000 >= limit).then_some((JobState::Timeout, reason))
    }

    /// Returns whether the keeper is silent and has yet to say which process it is.
    fn check(&mut self, attempt: AttemptId, dir: &AttemptDir, now_ms: i64) -> bool {
        let Some(control) = dir.reach_keeper() else { return false };
        let has_answered = sys::unread_bytes(&control).unwrap_or(0) == 0;
        if has_answered {
            // The first request to stop is lost if the FIFO was full.
            dir.nudge(if self.is_cancelled { Nudge::Stop } else { Nudge::Ping });
        }
        let Ok(Some(started)) = dir.started() else { return !has_answered };
        let Some(process) = keeper_process(&started) else { return false };
        let suspended_ms = self.track_suspension(dir, now_ms);

        // The second state is that of a process that a debugger holds.
        let is_stopped = matches!(process.state, 'T' | 't');
        if process.state == 'T' {
            tracing::warn!(%attempt, "resuming a keeper that was stopped");
            signal(process.pid, Signal::SIGCONT);
        }
        // Once the job's folder has gone, the keeper is running the epilog, and reads nothing.
        if !is_stopped && (has_answered || !started.traces.dir.0.exists()) {
            self.silent_since_ms = None;
            return false;
        }
        let silent_ms = now_ms - *self.silent_since_ms.get_or_insert(now_ms);
        let escalation = escalation(silent_ms, is_stopped);
        if escalation >= Escalation::KillJob
            && let Some(why) = self.overdue(dir, now_ms - started.clock_ms - suspended_ms, now_ms)
        {
            if keeper::kill_processes(&started.traces) {
                tracing::warn!(%attempt, "killed a job whose keeper does not respond");
                self.killed_for.get_or_insert(why);
            }
            // Without a cgroup, these include the processes that have cleared their environment.
            for descendant in tree::descendants(process.pid) {
                signal(descendant.pid, Signal::SIGKILL);
            }
            if escalation == Escalation::KillKeeper {
                signal(process.pid, Signal::SIGKILL);
            }
        }
        false
    }
}

#[derive(Default)]
pub(crate) struct Watchdog(Mutex<BTreeMap<AttemptId, Watched>>);

impl Watchdog {
    pub(crate) fn watch(&self, attempt: AttemptId) {
        self.0.lock().entry(attempt).or_default();
    }

    pub(crate) fn note_cancelled(&self, attempt: AttemptId) {
        self.0.lock().entry(attempt).and_modify(|watched| watched.is_cancelled = true);
    }

    /// Blocks on the disk.
    pub(crate) fn check(&self, agent_dir: &Path) {
        let mut has_unknown_keeper = false;
        for (&attempt, watched) in self.0.lock().iter_mut() {
            let dir = AttemptDir::new(agent_dir, attempt);
            has_unknown_keeper |= watched.check(attempt, &dir, sampler::clock_ms());
        }
        if has_unknown_keeper {
            resume_stopped_keepers(agent_dir);
        }
    }

    /// Stops watching an attempt. If the agent killed its job, that is made the cause of its end.
    pub(crate) fn finish(&self, attempt: AttemptId, outcome: &mut Outcome) {
        let killed_for = self.0.lock().remove(&attempt).and_then(|watched| watched.killed_for);
        if let Some((state, reason)) = killed_for
            && matches!(outcome.state, JobState::Failed | JobState::NodeFail)
        {
            outcome.state = state;
            outcome.reason =
                Some(format!("{reason}; its keeper did not respond, so the agent killed it"));
        }
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let now_ms = sampler::clock_ms();
        let all = self.0.lock();
        let unresponsive = all.iter().filter(|(_, watched)| {
            watched.silent_since_ms.is_some_and(|since_ms| now_ms - since_ms >= UNRESPONSIVE_MS)
        });
        unresponsive
            .map(|(attempt, _)| format!("the keeper of job {} does not respond", attempt.job))
            .collect()
    }
}

/// Sends SIGCONT to every stopped keeper of the agent, and to the process that forks them. All have
/// the same command line. This reads every process on the machine.
pub(crate) fn resume_stopped_keepers(agent_dir: &Path) {
    let command = [b"anthill\0keeper\0", agent_dir.as_os_str().as_bytes(), b"\0"].concat();
    let stopped =
        tree::everyone().into_iter().filter_map(tree::stat).filter(|one| one.state == 'T');
    for Stat { pid, .. } in stopped {
        let is_ours = tree::real_uid(pid) == Some(getuid().as_raw())
            && std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|found| found == command);
        if is_ours {
            signal(pid, Signal::SIGCONT);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopped_keeper_is_killed_sooner_than_one_that_may_be_busy() {
        assert_eq!(escalation(UNRESPONSIVE_MS - 1, true), Escalation::Wait);
        assert_eq!(escalation(UNRESPONSIVE_MS, true), Escalation::KillKeeper);
        assert_eq!(escalation(UNRESPONSIVE_MS - 1, false), Escalation::Wait);
        assert_eq!(escalation(UNRESPONSIVE_MS, false), Escalation::KillJob);
        assert_eq!(escalation(HUNG_MS - 1, false), Escalation::KillJob);
        assert_eq!(escalation(HUNG_MS, false), Escalation::KillKeeper);
    }

    #[test]
    fn suspended_time_adds_up_across_a_restart_of_the_agent() {
        let folder = tempfile::tempdir().unwrap();
        let dir = AttemptDir(folder.path().into());
        let after_restart = |is_suspended, now_ms| {
            let steering =
                anthill_protocol::launch::Steering { is_suspended, ..Default::default() };
            dir.steer(&steering).unwrap();
            Watched::default().track_suspension(&dir, now_ms)
        };
        let steps = [(false, 10), (true, 20), (true, 50), (false, 60), (true, 100), (true, 105)];
        let totals = steps.map(|(is_suspended, now_ms)| after_restart(is_suspended, now_ms));
        assert_eq!(totals, [0, 0, 30, 40, 40, 45]);
    }
}
