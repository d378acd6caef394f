//! What supervisors record about a job's steps, and the signals that users send to one step.
//!
//! The job's first node hands out the CPUs of every step, so it knows them all and keeps a
//! [`StepRecord`] of each. Every node that runs a step's tasks measures them, in a [`StepUsage`].

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::JobState;
use crate::ids::{JobId, ParseIdError, RandomId};

/// The start of the `reason` of a step that ran out of time.
pub const STEP_TIME_LIMIT: &str = "the step reached its time limit";

/// A job such as `12`, or one of its steps such as `12.3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JobOrStep {
    pub job: JobId,
    pub step: Option<u64>,
}

impl FromStr for JobOrStep {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let Some((job, step)) = text.trim().split_once('.') else {
            return Ok(Self { job: text.parse()?, step: None });
        };
        match (job.parse(), step.parse()) {
            (Ok(job), Ok(step)) => Ok(Self { job, step: Some(step) }),
            _ => Err(ParseIdError::Step(text.to_owned())),
        }
    }
}

impl fmt::Display for JobOrStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Some(step) => write!(f, "{}.{step}", self.job),
            None => write!(f, "{}", self.job),
        }
    }
}

/// An order to signal or cancel one running step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepSignal {
    /// Retries with the same `id` deliver the signal once.
    pub id: RandomId,
    pub step: u64,
    /// The signal for the step's tasks. `None` cancels the step, which kills all of its processes.
    pub number: Option<i32>,
}

/// What is known of a step when it starts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepStart {
    pub number: u64,
    pub name: String,
    pub nodes: u32,
    pub tasks: u32,
    pub cpus: u32,
    /// The step's own memory limit on each node. If that differs between nodes, the largest.
    pub memory_bytes: Option<u64>,
    pub time_seconds: Option<u64>,
}

/// A step, as the job's first node knows it. Times are from that node's clock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    pub start: StepStart,
    pub state: JobState,
    /// The exit code of the step's launcher, unless that is still running or was killed.
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub elapsed_seconds: f64,
}

/// What a step's tasks used on one node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepUsage {
    pub number: u64,
    /// How many of the step's tasks the figures cover.
    pub tasks: u32,
    /// How many of them have not had their memory measured. They add nothing to the peaks.
    pub tasks_without_peak: u32,
    pub cpu_seconds: f64,
    pub memory_peak_bytes: u64,
    /// The highest of the single tasks' peaks, and their sum.
    pub task_peak_bytes: u64,
    pub task_peaks_sum_bytes: u64,
    /// The different signals that have ended tasks.
    pub signals: Vec<i32>,
    pub ran_out_of_memory: bool,
}

/// The ended steps of a job that had too many to keep.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OmittedSteps {
    pub count: u64,
    /// How many of them ended in any state other than completed.
    pub failed: u64,
}

/// All that one node keeps about an attempt's steps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepLog {
    /// Only the job's first node has records. It counts in `omitted` the records that it has
    /// dropped.
    pub records: Vec<StepRecord>,
    pub omitted: OmittedSteps,
    pub usage: Vec<StepUsage>,
    /// The CPU time of all steps on this node, including those that are no longer listed.
    pub cpu_seconds: f64,
    /// The peak memory of the job's processes that belong to no step, if it was measured.
    pub script_peak_bytes: Option<u64>,
    /// Whether the job has no script, because a foreground command starts all of its steps.
    pub is_attached: bool,
}

impl StepLog {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.usage.is_empty()
    }

    /// How many starts and ends of steps the log has seen, which orders an attempt's checkpoints.
    pub fn progress(&self) -> u64 {
        let events = self.records.iter().map(|it| 1 + u64::from(it.state.is_finished()));
        events.fold(self.omitted.count.saturating_mul(2), u64::saturating_add)
    }

    /// Ends the steps that were running when a node sent this log, before that node was lost. What
    /// they had used by then is dropped, since it would be taken for their total.
    pub(crate) fn end_as_lost(&mut self) {
        for record in self.records.iter_mut().filter(|it| !it.state.is_finished()) {
            record.state = JobState::NodeFail;
            record.reason = Some("how the step ended is unknown".into());
            self.usage.retain(|usage| usage.number != record.start.number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_named_by_its_job_and_its_number() {
        for text in ["12", "12.0", "12_3.45"] {
            assert_eq!(text.parse::<JobOrStep>().unwrap().to_string(), text);
        }
        for text in ["12.", ".3", "12.x", "12.-1", "12.3.4"] {
            let error = text.parse::<JobOrStep>().unwrap_err().to_string();
            assert!(error.contains("such as 12.3"), "{error}");
        }
    }
}
