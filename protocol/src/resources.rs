//! What a job asks for, and when it may start.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::placement::Kind;
use crate::slurm::Dialect;
use crate::{JobId, Name};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    /// Exactly so many, with the tasks spread evenly. Without it, as few as will do.
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    /// For each task. A job that names no CPUs counts as one, and is not confined to it.
    pub cpus: Option<u32>,
    /// Each task gets up to so many, if they are free when the job starts.
    pub max_cpus: Option<u32>,
    /// On each node.
    pub memory_bytes: Option<u64>,
    pub memory_per_cpu_bytes: Option<u64>,
    /// On each node.
    pub gpus: u32,
    pub time_seconds: Option<u64>,
    /// The nodes that it may use; empty means any.
    pub on: BTreeSet<Name>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub not_on: BTreeSet<Name>,
    pub features: BTreeSet<String>,
    pub exclusive: bool,
    /// Holds no CPUs, and so waits for none. Only admins may ask for this.
    pub shares_cpus: bool,
    /// True: run again even if its node only falls silent. False: never run again.
    pub requeue: Option<bool>,
    /// The queue fills these in if they are empty.
    pub partition: String,
    pub account: String,
    /// Each step doubles its priority. Only admins may go above zero.
    pub priority: i32,
    /// With how many seconds before the time limit.
    pub warning: Option<(Signal, u64)>,
    /// Who is told when it ends: an address, or a user's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail: Option<String>,
    /// Empty means at its end.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub mail_on: BTreeSet<Occasion>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm: Option<Box<Dialect>>,
    /// The one that it runs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<JobId>,
    /// Whether it runs on people's workstations, and nowhere else.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub workstations: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub prefer: BTreeSet<Name>,
    /// It prefers the nodes on which that one wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub near: Option<JobId>,
    /// How long it waits for those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefer_seconds: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Occasion {
    Begin,
    End,
    Fail,
    Requeue,
    Timeout,
    /// The others hold for each task, and not for the array.
    ArrayTasks,
}

impl Resources {
    pub fn counted_cpus(&self) -> u32 {
        self.cpus.unwrap_or(1)
    }

    pub fn counted_tasks(&self) -> u32 {
        self.tasks.or(self.nodes).unwrap_or(1)
    }

    /// Whether it has said how its ranks are laid out.
    pub fn is_parallel(&self) -> bool {
        self.tasks.is_some() || self.nodes.is_some()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal {
    pub number: i32,
    /// Otherwise it goes to the tasks of the running steps, if there are any.
    pub to_script: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Ok,
    Failed,
    Any,
}

impl Condition {
    pub fn is_met(self, has_completed: bool) -> bool {
        self == Self::Any || has_completed == (self == Self::Ok)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Dependency {
    pub condition: Condition,
    pub job: JobId,
}

impl Dependency {
    /// From `12`, `any:12`, `ok:12:13` or `ok:12,failed:14`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, &'static str> {
        const HOW: &str = "write a job's id, or ok:ID, failed:ID or any:ID";
        let (mut condition, mut list, mut wants_id) = (Condition::Ok, Vec::new(), true);
        let text = text.to_ascii_lowercase();
        for word in text.split([',', ':', ';', ' ']).filter(|word| !word.is_empty()) {
            wants_id = true;
            match word.strip_prefix("after").unwrap_or(word) {
                "ok" => condition = Condition::Ok,
                "failed" | "notok" => condition = Condition::Failed,
                "any" => condition = Condition::Any,
                _ => {
                    list.push(Self { condition, job: word.parse().map_err(|_| HOW)? });
                    wants_id = false;
                }
            }
        }
        if wants_id { Err(HOW) } else { Ok(list) }
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.condition {
            Condition::Ok => "complete",
            Condition::Failed => "fail",
            Condition::Any => "end",
        };
        write!(f, "job {} to {verb}", self.job)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    pub indexes: BTreeSet<u32>,
    /// How many of its tasks may run at once.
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
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let number = |text: &str| text.trim().parse::<u32>().ok();
        let read = || {
            let (list, throttle) = match text.split_once('%') {
                Some((list, throttle)) => (list, Some(number(throttle)?)),
                None => (text, None),
            };
            let (mut indexes, mut room) = (BTreeSet::new(), Self::MAX_TASKS);
            let list = list.trim().trim_start_matches('[').trim_end_matches(']');
            for item in list.split(',').filter(|item| !item.trim().is_empty()) {
                let (range, step) = item.split_once(':').unwrap_or((item, "1"));
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let (first, last) = (number(first)?, number(last)?);
                let step = number(step).filter(|&step| step > 0)? as usize;
                room = room.checked_sub(last.checked_sub(first)? as usize / step + 1)?;
                indexes.extend((first..=last).step_by(step));
            }
            Some(Self { indexes, throttle }).filter(Self::is_valid)
        };
        read().ok_or(
            "write up to 100,000 indexes below 1,000,000, such as 1-100, 1,5,9 or 0-98:2, \
             and then %N to run at most N at once",
        )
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
    fn a_condition_holds_for_the_ids_after_it() {
        let list = Dependency::parse_list("3,FAILED:4:5_1, afterany:6").unwrap();
        assert_eq!(
            list.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["job 3 to complete", "job 4 to fail", "job 5_1 to fail", "job 6 to end"]
        );
        for text in ["", "ok:", "soon:3", "3,any"] {
            assert!(Dependency::parse_list(text).is_err(), "{text}");
        }
    }
}
