//! The name and result of each step, which the job's first node keeps.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anthill_protocol::encoding::codec;
use anthill_protocol::job::JobState;
use anthill_protocol::job::steps::{OmittedSteps, STEP_TIME_LIMIT, StepRecord, StepStart};
use jiff::Timestamp;

use super::history::History;
use crate::attempt::job_dir::{MAX_REQUEST_BYTES, MAX_STEP_TEXT_BYTES, StepEnd};

/// The most running steps that are recorded. With their usage, they must fit in an agent's answer.
const MAX_RUNNING_STEPS: usize = 4096;

struct OpenStep {
    start: StepStart,
    started_at: Timestamp,
    since: Instant,
    /// The connection on which the step's result will arrive.
    launcher: UnixStream,
    is_cancelled: bool,
}

impl OpenStep {
    fn running(&self) -> StepRecord {
        StepRecord {
            start: self.start.clone(),
            state: JobState::Running,
            exit_code: None,
            reason: None,
            started_at: self.started_at,
            ended_at: None,
            elapsed_seconds: self.since.elapsed().as_millis() as f64 / 1000.0,
        }
    }

    /// The final record. `end` is `None` if the launcher reported no result.
    fn ended(&self, end: Option<StepEnd>, is_job_ending: bool) -> StepRecord {
        let exit_code = end.as_ref().map(|end| end.exit_code);
        let own_reason = end.and_then(|end| end.reason).map(truncated);
        let is_late = own_reason.as_ref().is_some_and(|why| why.starts_with(STEP_TIME_LIMIT));
        let (state, reason) = match exit_code {
            Some(0) => (JobState::Completed, None),
            _ if self.is_cancelled => (JobState::Cancelled, None),
            _ if is_late => (JobState::Timeout, own_reason),
            _ if is_job_ending => (JobState::Cancelled, Some("its job ended first".into())),
            None => (JobState::Cancelled, Some("the command that started it was lost".into())),
            Some(_) => (JobState::Failed, own_reason),
        };
        StepRecord { state, exit_code, reason, ended_at: Some(Timestamp::now()), ..self.running() }
    }
}

fn truncated(text: String) -> String {
    text[..text.floor_char_boundary(MAX_STEP_TEXT_BYTES)].into()
}

pub(crate) struct StepRecords {
    open: Vec<OpenStep>,
    ended: History<StepRecord>,
}

impl StepRecords {
    pub(super) fn new(capacity: usize) -> Self {
        Self { open: Vec::new(), ended: History::new(capacity) }
    }

    /// The descriptors that become readable when [`Self::receive`] must be called.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.open.iter().map(|step| step.launcher.as_fd())
    }

    /// Opens a step's record. `launcher` must not block.
    pub(crate) fn begin(&mut self, mut start: StepStart, mut launcher: UnixStream) {
        if self.open.len() >= MAX_RUNNING_STEPS {
            self.ended.omitted.count += 1;
            return;
        }
        start.name = truncated(start.name);
        let _ = launcher.write_all(&[0]);
        let started_at = Timestamp::now();
        let since = Instant::now();
        self.open.push(OpenStep { start, started_at, since, launcher, is_cancelled: false });
    }

    /// Closes the record of each step whose launcher has sent its result, or has disconnected.
    pub(crate) fn receive(&mut self, is_job_ending: bool) {
        let mut bytes = [0; MAX_REQUEST_BYTES];
        for mut step in std::mem::take(&mut self.open) {
            match step.launcher.read(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.open.push(step),
                read => {
                    let end = read.ok().and_then(|length| codec::decode(&bytes[..length]).ok());
                    self.close(step, end, is_job_ending);
                }
            }
        }
    }

    fn close(&mut self, mut step: OpenStep, end: Option<StepEnd>, is_job_ending: bool) {
        let record = step.ended(end, is_job_ending);
        let has_failed = record.state != JobState::Completed;
        self.ended.push(record, has_failed);
        let _ = step.launcher.write_all(&[0]);
    }

    /// Closes every record, once the job has ended.
    pub(super) fn close_all(&mut self) {
        self.receive(true);
        for step in std::mem::take(&mut self.open) {
            self.close(step, None, true);
        }
    }

    pub(super) fn is_open(&self, number: u64) -> bool {
        self.open.iter().any(|step| step.start.number == number)
    }

    pub(super) fn cancel(&mut self, number: u64) {
        for step in self.open.iter_mut().filter(|step| step.start.number == number) {
            step.is_cancelled = true;
        }
    }

    pub(super) fn is_cancelled(&self, number: u64) -> bool {
        self.open.iter().any(|step| step.is_cancelled && step.start.number == number)
    }

    pub(super) fn all(&self) -> Vec<StepRecord> {
        self.ended.iter().cloned().chain(self.open.iter().map(OpenStep::running)).collect()
    }

    pub(super) fn omitted(&self) -> OmittedSteps {
        self.ended.omitted
    }
}
