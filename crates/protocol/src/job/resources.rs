//! The resources that a job asks for, and the conditions on its start.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::choices::{NodeRange, PartitionChoice};
use super::licenses::LicenseCounts;
use super::placement::WorkloadClass;
use super::slurm::SlurmCompat;
use crate::ids::{JobId, Name};
use crate::units::{format_duration, parse_duration};

/// The smallest memory request. Less cannot hold a shell, so the job would die before it could
/// report anything useful.
pub const MIN_MEMORY_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    /// The exact number of nodes, with the tasks spread evenly. By default, as few as possible.
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    /// CPUs per task. A job that gives none is counted as using one, but is not confined to it.
    pub cpus: Option<u32>,
    /// Each task gets up to this many CPUs, if they are free when the job starts.
    pub max_cpus: Option<u32>,
    /// Memory per node.
    pub memory_bytes: Option<u64>,
    pub memory_per_cpu_bytes: Option<u64>,
    /// GPUs per node.
    pub gpus: u32,
    pub time_seconds: Option<u64>,
    /// The nodes that the job may use. Empty means any.
    pub on: BTreeSet<Name>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub not_on: BTreeSet<Name>,
    pub features: BTreeSet<String>,
    pub exclusive: bool,
    /// Whether the job runs without being allocated any CPUs, and so never waits for them. Only
    /// admins may ask for this.
    pub shares_cpus: bool,
    /// `Some(true)` requeues the job even if its node only stops reporting. `Some(false)` never
    /// requeues it.
    pub requeue: Option<bool>,
    /// The scheduler fills in the default partition and account if these are empty. Until the job
    /// starts, `partition` may name several, separated by commas.
    pub partition: String,
    pub account: String,
    /// The job's priority, relative to the default of zero. Each increment doubles the priority.
    /// Only admins may go above zero.
    pub priority: i32,
    /// A signal to send, and how many seconds before the time limit to send it.
    pub warning: Option<(Signal, u64)>,
    /// The e-mail address or user name to notify.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail: Option<String>,
    /// The events to send e-mail for. Empty means the job's end.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub mail_on: BTreeSet<MailEvent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm: Option<Box<SlurmCompat>>,
    /// The reservation that the job runs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<JobId>,
    /// Whether the job runs on workstations. A job that sets this runs on no other nodes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub workstations: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<WorkloadClass>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub prefer: BTreeSet<Name>,
    /// An earlier job, or array, to run near. The scheduler prefers the nodes on which that
    /// earlier job wrote its data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub near: Option<JobId>,
    /// How long to wait for the preferred nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefer_seconds: Option<u64>,
    /// The class of service, or empty for none. The scheduler fills in the default class.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub qos: String,
    #[serde(skip_serializing_if = "LicenseCounts::is_empty")]
    pub licenses: LicenseCounts,
    /// The temporary disk space that each node must have. The space is not set aside for the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tmp_bytes: Option<u64>,
    /// If the job accepts several numbers of nodes, those numbers. `nodes` is the lowest of them
    /// while the job waits, and afterwards the number that it got.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_range: Option<NodeRange>,
    /// If the job may start in several partitions, the defaults that it gets in each. The scheduler
    /// fills this in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<PartitionChoice>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MailEvent {
    Begin,
    End,
    Fail,
    Requeue,
    Timeout,
    /// Send the other events' e-mails for each task, instead of for the array as a whole.
    ArrayTasks,
}

impl MailEvent {
    pub fn name(self) -> &'static str {
        match self {
            Self::Begin => "begin",
            Self::End => "end",
            Self::Fail => "fail",
            Self::Requeue => "requeue",
            Self::Timeout => "time_limit",
            Self::ArrayTasks => "array_tasks",
        }
    }
}

impl Resources {
    pub fn counted_cpus(&self) -> u32 {
        self.cpus.unwrap_or(1)
    }

    pub fn counted_tasks(&self) -> u32 {
        self.tasks.or(self.nodes).unwrap_or(1)
    }

    /// Whether the job specifies a number of tasks or nodes.
    pub fn is_parallel(&self) -> bool {
        self.tasks.is_some() || self.nodes.is_some()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal {
    pub number: i32,
    /// Whether to signal the job's script. Otherwise the signal goes to the tasks of the running
    /// steps, if there are any.
    pub to_script: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DependencyCondition {
    Ok,
    Failed,
    Any,
    /// The job, or every task of the array, has started or been cancelled.
    Started,
    /// Each task of an array waits for the other array's task of the same index to complete. Where
    /// there is no such task, this means the same as `ok`.
    Corresponding,
}

impl DependencyCondition {
    /// Whether the condition is met by a job that has ended.
    pub fn is_met(self, has_completed: bool) -> bool {
        match self {
            Self::Ok | Self::Corresponding => has_completed,
            Self::Failed => !has_completed,
            Self::Any | Self::Started => true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Dependency {
    pub condition: DependencyCondition,
    pub job: JobId,
    /// For `started`, how much longer to wait.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay_seconds: Option<u64>,
    /// When that delay is over. This is known once the other job has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub due_at: Option<Timestamp>,
}

/// A list of dependencies or of an array's indexes is malformed.
#[derive(Debug, thiserror::Error)]
pub enum ParseListError {
    #[error(
        "write a job's id, or ok:ID, failed:ID, any:ID, corresponding:ID or started:ID[+DELAY]"
    )]
    Dependency,
    #[error(
        "write up to 100,000 indexes below 1,000,000, such as 1-100, 1,5,9 or 0-98:2, and then \
         %N to run at most N at once"
    )]
    Array,
}

impl Dependency {
    pub fn new(condition: DependencyCondition, job: JobId) -> Self {
        Self { condition, job, delay_seconds: None, due_at: None }
    }

    /// Sets when the delay is over, given when the other job started.
    pub fn count_delay_from(&mut self, start: Timestamp) {
        let delay = std::time::Duration::from_secs(self.delay_seconds.unwrap_or(0));
        self.due_at = Some(start.checked_add(delay).unwrap_or(Timestamp::MAX));
    }

    /// Parses a job's id, which for `started` may have a delay. A bare number there is minutes.
    fn parse_job(condition: DependencyCondition, word: &str) -> Option<Self> {
        let Some((job, delay)) = word.split_once('+') else {
            return Some(Self::new(condition, word.parse().ok()?));
        };
        let seconds = match delay.parse::<u32>() {
            Ok(minutes) => u64::from(minutes) * 60,
            Err(_) => parse_duration(delay).ok()?,
        };
        let dependency = Self::new(condition, job.parse().ok()?);
        (condition == DependencyCondition::Started)
            .then_some(Self { delay_seconds: (seconds > 0).then_some(seconds), ..dependency })
    }

    /// Parses a list such as `12`, `any:12`, `ok:12:13` or `ok:12,started:14+5m`. Slurm's names for
    /// the conditions are accepted too.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, ParseListError> {
        let mut condition = DependencyCondition::Ok;
        let mut list = Vec::new();
        let mut wants_id = true;
        let text = text.to_ascii_lowercase();
        for word in text.split([',', ':', ';', ' ']).filter(|word| !word.is_empty()) {
            wants_id = true;
            match word.strip_prefix("after").unwrap_or(word) {
                "ok" => condition = DependencyCondition::Ok,
                "failed" | "notok" => condition = DependencyCondition::Failed,
                "any" => condition = DependencyCondition::Any,
                "started" | "" => condition = DependencyCondition::Started,
                "corresponding" | "corr" => condition = DependencyCondition::Corresponding,
                _ => {
                    list.push(Self::parse_job(condition, word).ok_or(ParseListError::Dependency)?);
                    wants_id = false;
                }
            }
        }
        if wants_id { Err(ParseListError::Dependency) } else { Ok(list) }
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.condition {
            DependencyCondition::Ok | DependencyCondition::Corresponding => "complete",
            DependencyCondition::Started => "start",
            DependencyCondition::Failed => "fail",
            DependencyCondition::Any => "end",
        };
        let job = self.job;
        match (self.delay_seconds.map(|seconds| format_duration(seconds as f64)), self.due_at) {
            (Some(delay), Some(_)) => write!(f, "{delay} to pass since job {job} started"),
            (Some(delay), None) => write!(f, "job {job} to {verb}, and then for {delay}"),
            (None, _) => write!(f, "job {job} to {verb}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    pub indexes: BTreeSet<u32>,
    /// How many of the array's tasks may run at once.
    pub throttle: Option<u32>,
}

impl Array {
    pub const MAX_TASKS: usize = 100_000;

    pub fn is_valid(&self) -> bool {
        self.indexes.last().is_some_and(|&last| last <= JobId::MAX_INDEX)
            && self.indexes.len() <= Self::MAX_TASKS
            && self.throttle != Some(0)
    }
}

impl FromStr for Array {
    type Err = ParseListError;

    fn from_str(text: &str) -> Result<Self, ParseListError> {
        let number = |text: &str| text.trim().parse::<u32>().ok();
        let read = || {
            let (list, throttle) = match text.split_once('%') {
                Some((list, throttle)) => (list, Some(number(throttle)?)),
                None => (text, None),
            };
            let mut indexes = BTreeSet::new();
            let mut remaining = Self::MAX_TASKS;
            let list = list.trim().trim_start_matches('[').trim_end_matches(']');
            for item in list.split(',').filter(|item| !item.trim().is_empty()) {
                let (range, step) = item.split_once(':').unwrap_or((item, "1"));
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let first = number(first)?;
                let last = number(last)?;
                let step = number(step).filter(|&step| step > 0)? as usize;
                remaining = remaining.checked_sub(last.checked_sub(first)? as usize / step + 1)?;
                indexes.extend((first..=last).step_by(step));
            }
            Some(Self { indexes, throttle }).filter(Self::is_valid)
        };
        read().ok_or(ParseListError::Array)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_take_lists_steps_and_a_throttle() {
        let array: Array = " 7, 0-4:2,2 %3".parse().unwrap();
        assert_eq!(array, Array { indexes: [0, 2, 4, 7].into(), throttle: Some(3) });
        for text in ["", "5-1", "1-4:0", "1-9%0", "1000000", "0-100000", "0-4294967295", "a"] {
            assert!(text.parse::<Array>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_condition_applies_to_the_ids_after_it() {
        let list = Dependency::parse_list("3,FAILED:4:5_1, afterany:6").unwrap();
        assert_eq!(
            list.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["job 3 to complete", "job 4 to fail", "job 5_1 to fail", "job 6 to end"]
        );
        let list = Dependency::parse_list("after:3+5:4+0,started:5+90s,aftercorr:6").unwrap();
        let delays: Vec<_> = list.iter().map(|one| one.delay_seconds).collect();
        assert_eq!(delays, [Some(300), None, Some(90), None]);
        assert_eq!(list[0].to_string(), "job 3 to start, and then for 5m");
        assert_eq!(list[3].condition, DependencyCondition::Corresponding);
        for text in ["", "ok:", "soon:3", "3,any", "ok:3+5", "after:3+", "after:3+soon"] {
            assert!(Dependency::parse_list(text).is_err(), "{text}");
        }
    }
}
