//! Ends a job whose supervisor cannot, because the supervisor is stopped or hung.
//!
//! Each round sends every supervisor a byte, and checks whether the previous one was read. A
//! supervisor stopped by SIGSTOP is resumed, and then enforces its job's limits as usual. If one
//! stays silent after its job should have ended, the agent kills the job's processes, and later the
//! supervisor.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anthill_executor::attempt::attempt_dir::{AttemptDir, StartRecord, SupervisorCommand};
use anthill_executor::os::descriptors;
use anthill_executor::supervisor;
use anthill_profiler::process::tree;
use anthill_protocol::AttemptId;
use anthill_protocol::encoding::disk;
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::units::format_duration;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getuid};
use parking_lot::Mutex;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};

pub(crate) const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A supervisor that has answered this many checks in a row is checked only in every
/// [`RELAXED_ROUNDS`]th round, since a check costs more than sampling a sleeping job does.
const ANSWERS_BEFORE_RELAXING: u32 = 15;
const RELAXED_ROUNDS: u32 = 5;
/// A supervisor that has been silent for this long is unresponsive.
const UNRESPONSIVE_MS: i64 = 6000;
/// A supervisor that is not stopped is killed only after this long. It may be silent for a minute
/// while it kills processes that are stuck in the kernel, and its outcome is worth waiting for.
const HUNG_MS: i64 = 90_000;
const SUSPENSION_FILE: &str = "suspension";

/// The time that does not count toward a job's limit, on the boot-time clock.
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
    KillSupervisor,
}

/// What to do about a job that should have ended.
fn escalation(silent_ms: i64, is_stopped: bool) -> Escalation {
    if silent_ms < UNRESPONSIVE_MS {
        Escalation::Wait
    } else if is_stopped || silent_ms >= HUNG_MS {
        Escalation::KillSupervisor
    } else {
        Escalation::KillJob
    }
}

#[derive(Default)]
struct WatchedAttempt {
    is_cancelled: bool,
    silent_since_ms: Option<i64>,
    /// The rounds since the supervisor was last found silent or stopped.
    healthy_rounds: u32,
    /// The time that does not count toward the job's limit. `None` until loaded from disk.
    suspension: Option<Suspension>,
    /// Why the agent has killed the job's processes, if it has.
    killed_for: Option<(JobState, String)>,
}

/// The supervisor's process, unless its pid has since been reused.
fn supervisor_process(started: &StartRecord) -> Option<Stat> {
    tree::stat(started.supervisor).filter(|process| tree::start_ms(process) <= started.clock_ms)
}

fn signal(pid: i32, signal: Signal) {
    // The process may have exited since it was read.
    let _ = kill(Pid::from_raw(pid), signal);
}

impl WatchedAttempt {
    /// Counts a round, and returns whether the supervisor must be checked in it.
    fn is_due(&mut self) -> bool {
        self.healthy_rounds = self.healthy_rounds.wrapping_add(1);
        self.is_cancelled
            || self.healthy_rounds <= ANSWERS_BEFORE_RELAXING
            || self.healthy_rounds.is_multiple_of(RELAXED_ROUNDS)
    }

    /// Returns the total time suspended. The total is saved so that a restarted agent does not end
    /// a job early.
    fn track_suspension(&mut self, dir: &AttemptDir, now_ms: i64) -> i64 {
        let path = dir.0.join(SUSPENSION_FILE);
        let load = || disk::load(&path).ok().flatten().unwrap_or_default();
        let suspension = self.suspension.get_or_insert_with(load);
        if suspension
            .observe(dir.desired_state().is_suspended || dir.eviction_notice().is_some(), now_ms)
            && let Err(error) = disk::save(&path, suspension)
        {
            tracing::warn!(%error, "cannot save a job's total suspended time");
        }
        suspension.total_ms(now_ms)
    }

    /// Why the job should have ended by now, if it should.
    fn overdue(&self, dir: &AttemptDir, ran_ms: i64, now_ms: i64) -> Option<(JobState, String)> {
        if self.is_cancelled {
            return Some((JobState::Cancelled, "stopped on its node".into()));
        }
        if let Some(notice) = dir.eviction_notice().filter(|notice| notice.leaves_at_ms <= now_ms) {
            return Some((
                JobState::Preempted,
                format!("was evicted from a workstation because {}", notice.why),
            ));
        }
        let limit = match dir.desired_state().time_limit {
            Some(changed) => changed.seconds?,
            None => dir.spec().ok()?.launch.resources.time_seconds?,
        };
        let reason = format!("reached its time limit of {}", format_duration(limit as f64));
        (ran_ms.max(0) as u64 / 1000 >= limit).then_some((JobState::Timeout, reason))
    }

    /// Checks one supervisor, and escalates if it is silent. Returns true if it is silent and has
    /// not yet recorded its pid.
    fn check(&mut self, attempt: AttemptId, dir: &AttemptDir, now_ms: i64) -> bool {
        let Some(control) = dir.connect_to_supervisor() else { return false };
        let has_answered = descriptors::unread_bytes(&control).unwrap_or(0) == 0;
        if has_answered {
            // Repeat a request to stop, since the first is lost if the FIFO was full.
            dir.send_command(if self.is_cancelled {
                SupervisorCommand::Stop
            } else {
                SupervisorCommand::Ping
            });
        } else {
            self.healthy_rounds = 0;
        }
        let Ok(Some(started)) = dir.start_record() else { return !has_answered };
        let Some(process) = supervisor_process(&started) else { return false };
        let suspended_ms = self.track_suspension(dir, now_ms);

        // State `t` means stopped by a debugger.
        let is_stopped = matches!(process.state, 'T' | 't');
        if process.state == 'T' {
            tracing::warn!(%attempt, "resuming a job supervisor that was stopped");
            signal(process.pid, Signal::SIGCONT);
        }
        // Once the job's directory is gone, the supervisor is running the epilog and reads no
        // commands.
        if !is_stopped && (has_answered || !started.node_resources.dir.0.exists()) {
            self.silent_since_ms = None;
            return false;
        }
        self.healthy_rounds = 0;
        let silent_ms = now_ms - *self.silent_since_ms.get_or_insert(now_ms);
        let escalation = escalation(silent_ms, is_stopped);
        if escalation >= Escalation::KillJob
            && let Some(why) = self.overdue(dir, now_ms - started.clock_ms - suspended_ms, now_ms)
        {
            if supervisor::kill_processes(&started.node_resources) {
                tracing::warn!(%attempt, "killed a job whose supervisor does not respond");
                self.killed_for.get_or_insert(why);
            }
            // Without a cgroup, this also catches processes that have cleared their environment.
            for descendant in tree::descendants(process.pid) {
                signal(descendant.pid, Signal::SIGKILL);
            }
            if escalation == Escalation::KillSupervisor {
                signal(process.pid, Signal::SIGKILL);
            }
        }
        false
    }
}

#[derive(Default)]
pub(crate) struct Watchdog(Mutex<BTreeMap<AttemptId, WatchedAttempt>>);

impl Watchdog {
    pub(crate) fn watch(&self, attempt: AttemptId) {
        self.0.lock().entry(attempt).or_default();
    }

    pub(crate) fn note_cancelled(&self, attempt: AttemptId) {
        self.0.lock().entry(attempt).and_modify(|watched| watched.is_cancelled = true);
    }

    /// Checks every supervisor. This blocks on the disk.
    pub(crate) fn check(&self, agent_dir: &Path) {
        let mut has_unknown_supervisor = false;
        for (&attempt, watched) in self.0.lock().iter_mut() {
            if !watched.is_due() {
                continue;
            }
            let dir = AttemptDir::new(agent_dir, attempt);
            has_unknown_supervisor |=
                watched.check(attempt, &dir, anthill_executor::os::clock::boot_time_ms());
        }
        if has_unknown_supervisor {
            resume_stopped_supervisors(agent_dir);
        }
    }

    /// Stops watching an attempt. If the agent killed its job, the outcome is changed to say why.
    pub(crate) fn finish(&self, attempt: AttemptId, outcome: &mut Outcome) {
        let killed_for = self.0.lock().remove(&attempt).and_then(|watched| watched.killed_for);
        if let Some((state, reason)) = killed_for
            && matches!(outcome.state, JobState::Failed | JobState::NodeFail)
        {
            outcome.state = state;
            outcome.reason =
                Some(format!("{reason}; its supervisor did not respond, so the agent killed it"));
        }
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let now_ms = anthill_executor::os::clock::boot_time_ms();
        let all = self.0.lock();
        let unresponsive = all.iter().filter(|(_, watched)| {
            watched.silent_since_ms.is_some_and(|since_ms| now_ms - since_ms >= UNRESPONSIVE_MS)
        });
        unresponsive
            .map(|(attempt, _)| format!("the supervisor of job {} does not respond", attempt.job))
            .collect()
    }
}

/// Sends SIGCONT to every stopped supervisor of the agent, and to the fork server. All have the
/// same command line. This reads every process on the machine.
pub(crate) fn resume_stopped_supervisors(agent_dir: &Path) {
    let command = [b"anthill\0keeper\0", agent_dir.as_os_str().as_bytes(), b"\0"].concat();
    let stopped =
        tree::all_pids().into_iter().filter_map(tree::stat).filter(|one| one.state == 'T');
    for Stat { pid, .. } in stopped {
        let is_ours = tree::real_uid(pid) == Some(getuid().as_raw())
            && std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|found| found == command);
        if is_ours {
            signal(pid, Signal::SIGCONT);
        }
    }
}

/// Counts the live supervisors under an agent's directory, whether or not the agent is running.
pub fn running_jobs(agent_dir: &Path) -> usize {
    AttemptDir::list(agent_dir)
        .iter()
        .filter(|(_, dir)| dir.connect_to_supervisor().is_some())
        .count()
}

/// Asks every supervisor and watcher under an agent's directory to stop.
pub fn stop_jobs(agent_dir: &Path) {
    let watchers =
        AttemptDir::list_in(&agent_dir.join(anthill_executor::attempt::attempt_dir::WATCHERS_DIR));
    for (_, dir) in AttemptDir::list(agent_dir).iter().chain(&watchers) {
        dir.send_command(SupervisorCommand::Stop);
    }
    resume_stopped_supervisors(agent_dir);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopped_supervisor_is_killed_sooner_than_one_that_may_be_busy() {
        assert_eq!(escalation(UNRESPONSIVE_MS - 1, true), Escalation::Wait);
        assert_eq!(escalation(UNRESPONSIVE_MS, true), Escalation::KillSupervisor);
        assert_eq!(escalation(UNRESPONSIVE_MS - 1, false), Escalation::Wait);
        assert_eq!(escalation(UNRESPONSIVE_MS, false), Escalation::KillJob);
        assert_eq!(escalation(HUNG_MS - 1, false), Escalation::KillJob);
        assert_eq!(escalation(HUNG_MS, false), Escalation::KillSupervisor);
    }

    #[test]
    fn a_supervisor_that_has_answered_for_30_s_is_checked_every_10_s_unless_its_job_is_cancelled() {
        let mut watched = WatchedAttempt::default();
        let due = Vec::from_iter((1..=26).filter(|_| watched.is_due()));
        assert_eq!(due, Vec::from_iter((1..=15).chain([20, 25])));
        watched.is_cancelled = true;
        assert!(watched.is_due());
    }

    #[test]
    fn a_job_is_overdue_by_its_changed_time_limit() {
        use anthill_protocol::job::launch::{DesiredState, TimeLimit};
        let temporary = tempfile::tempdir().unwrap();
        let dir = AttemptDir(temporary.path().into());
        let is_overdue = |seconds, ran_ms| {
            let time_limit = Some(TimeLimit { seconds });
            dir.set_desired_state(&DesiredState { time_limit, ..Default::default() }).unwrap();
            WatchedAttempt::default().overdue(&dir, ran_ms, 0).is_some()
        };
        assert!(!is_overdue(Some(60), 59_999) && is_overdue(Some(60), 60_000));
        assert!(!is_overdue(None, i64::MAX));
    }

    #[test]
    fn suspended_time_adds_up_across_a_restart_of_the_agent() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = AttemptDir(temporary.path().into());
        let after_restart = |is_suspended, now_ms| {
            let state =
                anthill_protocol::job::launch::DesiredState { is_suspended, ..Default::default() };
            dir.set_desired_state(&state).unwrap();
            WatchedAttempt::default().track_suspension(&dir, now_ms)
        };
        let steps = [(false, 10), (true, 20), (true, 50), (false, 60), (true, 100), (true, 105)];
        let totals = steps.map(|(is_suspended, now_ms)| after_restart(is_suspended, now_ms));
        assert_eq!(totals, [0, 0, 30, 40, 40, 45]);
    }
}
