//! Records, measures, limits and signals a job's steps on this node.
//!
//! `records` has each step's name and result, on the job's first node only. The `meter` measures the
//! tasks that run here, and enforces a step's memory limit. Both put ended steps in a bounded
//! `history`.

mod history;
pub(super) mod meter;
mod records;

use std::collections::VecDeque;

use anthill_protocol::job::launch::Launch;
use anthill_protocol::job::steps::{StepLog, StepSignal};
use nix::unistd::Pid;

use crate::attempt::job_dir::StepMember;
use meter::StepMeter;
use records::StepRecords;

/// How many signals are remembered, so that a retried one is not delivered again.
const REMEMBERED_SIGNALS: usize = 256;

pub(super) struct Steps {
    pub(super) records: StepRecords,
    pub(super) meter: StepMeter,
    delivered: VecDeque<StepSignal>,
    is_attached: bool,
}

impl Steps {
    pub(super) fn new(launch: &Launch) -> Self {
        Self::with_capacity(
            history::capacity(launch.layout.shares.len()),
            launch.program.is_attached(),
        )
    }

    fn with_capacity(capacity: usize, is_attached: bool) -> Self {
        Self {
            records: StepRecords::new(capacity),
            meter: StepMeter::new(capacity),
            delivered: VecDeque::new(),
            is_attached,
        }
    }

    pub(super) fn task_started(&mut self, pid: Pid, member: Option<StepMember>) {
        let Some(member) = member else { return };
        self.meter.add_task(pid, member);
        // A step can be cancelled before all of its tasks have started.
        if self.records.is_cancelled(member.step) {
            self.meter.cancel(member.step);
        }
    }

    /// Delivers a signal. Returns whether the step was running, as far as this node knows.
    pub(super) fn signal(&mut self, signal: StepSignal) -> bool {
        if self.delivered.contains(&signal) {
            return true;
        }
        let is_running = self.records.is_open(signal.step) || self.meter.has_tasks(signal.step);
        if !is_running {
            return false;
        }
        match signal.number {
            Some(number) => self.meter.signal(signal.step, number),
            None => {
                self.records.cancel(signal.step);
                self.meter.cancel(signal.step);
            }
        }
        self.delivered.push_front(signal);
        self.delivered.truncate(REMEMBERED_SIGNALS);
        true
    }

    /// The steps so far, running and ended.
    pub(super) fn log(&self) -> StepLog {
        let log = StepLog {
            records: self.records.all(),
            omitted: self.records.omitted(),
            usage: self.meter.all(),
            cpu_seconds: self.meter.cpu_seconds(),
            script_peak_bytes: self.meter.script_peak_bytes(),
            is_attached: self.is_attached,
        };
        if log.is_empty() { StepLog::default() } else { log }
    }

    /// Closes the steps that outlasted the job, and returns the final log. Its peaks are capped at
    /// the job's own peak, from which mapped files are subtracted more accurately.
    pub(super) fn finish(mut self, job_peak_bytes: Option<u64>) -> StepLog {
        self.records.close_all();
        self.meter.retire_ended();
        let mut log = self.log();
        let ceiling = job_peak_bytes.unwrap_or(u64::MAX);
        log.script_peak_bytes = log.script_peak_bytes.map(|bytes| bytes.min(ceiling));
        // A step that was killed for its memory was measured then, more closely than the job.
        for usage in log.usage.iter_mut().filter(|usage| !usage.ran_out_of_memory) {
            let for_all_tasks = ceiling.saturating_mul(usage.tasks.into());
            usage.memory_peak_bytes = usage.memory_peak_bytes.min(ceiling);
            usage.task_peak_bytes = usage.task_peak_bytes.min(ceiling);
            usage.task_peaks_sum_bytes = usage.task_peaks_sum_bytes.min(for_all_tasks);
        }
        log
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use anthill_protocol::RandomId;
    use anthill_protocol::encoding::codec;
    use anthill_protocol::job::JobState;
    use anthill_protocol::job::attempt_profile::MAX_ATTEMPT_PROFILE_BYTES;
    use anthill_protocol::job::steps::{STEP_TIME_LIMIT, StepStart};
    use nix::sys::resource::{Resource, getrlimit, setrlimit};

    use super::*;
    use crate::attempt::job_dir::{MAX_STEP_TEXT_BYTES, StepEnd};
    use crate::os::process::ReapedChild;

    /// Opens a step's record, and returns the launcher's end of the connection.
    fn begin(steps: &mut Steps, number: u64, name: &str) -> UnixStream {
        let (launcher, ours) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        steps.records.begin(StepStart { number, name: name.into(), ..StepStart::default() }, ours);
        launcher
    }

    fn end(steps: &mut Steps, launcher: &mut UnixStream, exit_code: i32, reason: &str) {
        let end = StepEnd { exit_code, reason: Some(reason.into()) };
        launcher.write_all(&codec::encode(&end)).unwrap();
        steps.records.receive(false);
    }

    #[test]
    fn a_steps_state_says_how_it_ended() {
        let mut steps = Steps::with_capacity(10, false);
        let mut launchers = [0, 1, 2, 3, 4].map(|number| begin(&mut steps, number, "step"));
        let cancel = |step| StepSignal { id: RandomId(step), step, number: None };
        assert!(steps.signal(cancel(3)));
        for (launcher, (code, reason)) in
            launchers.iter_mut().zip([(0, ""), (3, ""), (143, STEP_TIME_LIMIT), (137, "")])
        {
            end(&mut steps, launcher, code, reason);
        }
        assert_eq!([3, 1].map(|step| steps.signal(cancel(step))), [true, false], "3 is a retry");
        assert_eq!(steps.log().records.last().unwrap().state, JobState::Running);
        let states = Vec::from_iter(steps.finish(None).records.iter().map(|it| it.state));
        use JobState::{Cancelled, Completed, Failed, Timeout};
        assert_eq!(states, [Completed, Failed, Timeout, Cancelled, Cancelled]);
    }

    #[test]
    fn a_retry_is_recognised_among_the_last_256_signals() {
        let is_remembered = |signals: u64| {
            let mut steps = Steps::with_capacity(10, false);
            let mut launcher = begin(&mut steps, 0, "step");
            // The step has no tasks, so no process is signalled.
            let signal = |id| StepSignal { id: RandomId(id), step: 0, number: Some(0) };
            assert!((0..signals).all(|id| steps.signal(signal(id))));
            end(&mut steps, &mut launcher, 0, "");
            steps.signal(signal(0))
        };
        assert_eq!([256, 257].map(is_remembered), [true, false]);
    }

    #[test]
    fn up_to_4096_running_steps_are_recorded_and_they_fit_in_an_answer() {
        // Each open record holds a descriptor.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let mut steps = Steps::with_capacity(10, false);
        let name = "x".repeat(MAX_STEP_TEXT_BYTES);
        for number in 0..4097 {
            drop(begin(&mut steps, number, &name));
        }
        let log = steps.log();
        assert_eq!((log.records.len(), log.omitted.count), (4096, 1));
        assert!(codec::encode(&log).len() < MAX_ATTEMPT_PROFILE_BYTES / 2);
    }

    #[test]
    fn the_log_of_a_job_with_many_steps_is_small_and_still_counts_all_of_their_cpu_time() {
        let mut steps = Steps::with_capacity(history::capacity(1), false);
        let text = "x".repeat(MAX_STEP_TEXT_BYTES + 1);
        for step in 0..3000 {
            let mut launcher = begin(&mut steps, step, &text);
            // No signal is sent to this process, since the step has no limit and is not cancelled.
            let pid = Pid::this();
            let member = StepMember { step, memory_bytes: None, oom_kills_step: false };
            steps.task_started(pid, Some(member));
            let code = if step == 1234 { 3 } else { 0 };
            let status = ExitStatus::from_raw(code << 8);
            let reaped = ReapedChild { pid, status, cpu_seconds: 0.5, peak_rss_bytes: 1 << 40 };
            steps.meter.note_reaped(&reaped, 0);
            steps.meter.retire_ended();
            end(&mut steps, &mut launcher, code, &text);
        }
        let log = steps.finish(Some(7));
        assert_eq!((log.records.len(), log.usage.len(), log.omitted.count), (1000, 1000, 2000));
        assert_eq!(log.cpu_seconds, 1500.0);
        let failed = log.records.iter().find(|it| it.start.number == 1234).unwrap();
        assert_eq!((failed.exit_code, failed.start.name.len()), (Some(3), MAX_STEP_TEXT_BYTES));
        assert!(log.usage.iter().any(|it| it.number == 1234 && it.memory_peak_bytes == 7));
        assert!(codec::encode(&log).len() < MAX_ATTEMPT_PROFILE_BYTES / 4);
    }
}
