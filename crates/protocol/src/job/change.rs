//! A change to a job that has already been submitted.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Program;
use super::choices::NodeRange;
use super::licenses::{LicenseCounts, format_licenses};
use super::placement::WorkloadClass;
use super::resources::{Dependency, Resources, Signal};
use crate::ids::{JobId, Name, hosts};
use crate::units::{self, MAX_DURATION_SECONDS, UnitError, format_duration, format_size};

/// The most characters of one value that the description of a change quotes.
const MAX_QUOTED_CHARS: usize = 80;
const TRES_PER_TASK: &str = "SLURM_TRES_PER_TASK";

/// A new time limit, given outright or relative to the current one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeChange {
    Set(u64),
    Extend(u64),
    Shorten(u64),
    Unlimited,
}

/// Why a change makes no sense for a particular job.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChangeError {
    #[error("the job has no time limit to add to or subtract from, so give the whole limit")]
    NoLimit,
    #[error("the job's time limit is only {}", format_duration(*.0 as f64))]
    TooShort(u64),
    #[error("a time limit may be at most 100 years")]
    TooLong,
    #[error("only a job that was submitted with Slurm's commands has a comment")]
    NoComment,
}

impl TimeChange {
    fn applied_to(self, limit: Option<u64>) -> Result<Option<u64>, ChangeError> {
        let seconds = match (self, limit) {
            (Self::Unlimited, _) => return Ok(None),
            (Self::Set(seconds), _) => seconds,
            (_, None) => return Err(ChangeError::NoLimit),
            (Self::Extend(more), Some(limit)) => limit.saturating_add(more),
            (Self::Shorten(less), Some(limit)) if less < limit => limit - less,
            (Self::Shorten(_), Some(limit)) => return Err(ChangeError::TooShort(limit)),
        };
        if seconds > MAX_DURATION_SECONDS { Err(ChangeError::TooLong) } else { Ok(Some(seconds)) }
    }

    /// The duration that the change names, if any.
    pub fn seconds_mut(&mut self) -> Option<&mut u64> {
        match self {
            Self::Set(seconds) | Self::Extend(seconds) | Self::Shorten(seconds) => Some(seconds),
            Self::Unlimited => None,
        }
    }
}

impl FromStr for TimeChange {
    type Err = UnitError;

    /// Parses a time limit, one after `+` or `-`, or `unlimited`.
    fn from_str(text: &str) -> Result<Self, UnitError> {
        let text = text.trim();
        if ["unlimited", "infinite", "none"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
            return Ok(Self::Unlimited);
        }
        match text.split_at_checked(1) {
            Some(("+", more)) => units::parse_time_limit(more).map(Self::Extend),
            Some(("-", less)) => units::parse_time_limit(less).map(Self::Shorten),
            _ => units::parse_time_limit(text).map(Self::Set),
        }
    }
}

impl fmt::Display for TimeChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Set(seconds) => write!(f, "to {}", format_duration(seconds as f64)),
            Self::Extend(seconds) => write!(f, "by +{}", format_duration(seconds as f64)),
            Self::Shorten(seconds) => write!(f, "by -{}", format_duration(seconds as f64)),
            Self::Unlimited => f.write_str("to none"),
        }
    }
}

/// The parts of a job to change. `None` leaves a part as it is, and an empty value clears it. Each
/// field that is not described here replaces the one of the same name in [`Resources`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobChange {
    pub name: Option<String>,
    pub time: Option<TimeChange>,
    pub nodes: Option<NodeRange>,
    pub tasks: Option<u32>,
    /// The fewest CPUs for each task and, for a range, the most.
    pub cpus: Option<(u32, Option<u32>)>,
    /// Memory on each node. This and `memory_per_cpu_bytes` each replace the other.
    pub memory_bytes: Option<u64>,
    pub memory_per_cpu_bytes: Option<u64>,
    pub gpus: Option<u32>,
    pub licenses: Option<LicenseCounts>,
    pub tmp_bytes: Option<u64>,
    pub on: Option<BTreeSet<Name>>,
    pub not_on: Option<BTreeSet<Name>>,
    pub features: Option<BTreeSet<String>>,
    pub exclusive: Option<bool>,
    pub workstations: Option<bool>,
    pub kind: Option<WorkloadClass>,
    pub prefer: Option<BTreeSet<Name>>,
    pub near: Option<JobId>,
    pub prefer_seconds: Option<u64>,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub reservation: Option<JobId>,
    pub leaves_reservation: bool,
    pub priority: Option<i32>,
    pub warning: Option<(Signal, u64)>,
    pub mail: Option<String>,
    pub requeue: Option<bool>,
    pub not_before: Option<Timestamp>,
    /// The comment of a job that was submitted with Slurm's commands.
    pub comment: Option<String>,
    /// The pattern of the log's path.
    pub output: Option<String>,
    /// The dependencies, in place of those that the job still waits for.
    pub after: Option<Vec<Dependency>>,
    /// How many of an array's tasks may run at once. Zero means any number.
    pub throttle: Option<u32>,
}

fn non_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl JobChange {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the part of the change that a job can take after it has started.
    pub fn for_running_job(&self) -> Self {
        Self {
            name: self.name.clone(),
            time: self.time,
            mail: self.mail.clone(),
            requeue: self.requeue,
            comment: self.comment.clone(),
            throttle: self.throttle,
            ..Self::default()
        }
    }

    /// Returns the request that a job would have after the change.
    pub fn applied_to(&self, current: &Resources) -> Result<Resources, ChangeError> {
        let mut new = current.clone();
        macro_rules! replace {
            ($($field:ident)*) => { $(new.$field = self.$field.clone().unwrap_or(new.$field);)* };
        }
        macro_rules! replace_optional {
            ($($field:ident)*) => { $(new.$field = self.$field.or(new.$field);)* };
        }
        replace!(on not_on features prefer partition account qos licenses);
        replace_optional!(tasks tmp_bytes kind near prefer_seconds reservation);
        replace_optional!(warning requeue not_before);
        new.gpus = self.gpus.unwrap_or(new.gpus);
        new.exclusive = self.exclusive.unwrap_or(new.exclusive);
        new.workstations = self.workstations.unwrap_or(new.workstations);
        new.priority = self.priority.unwrap_or(new.priority);
        new.reservation.take_if(|_| self.leaves_reservation);
        if let Some(range) = new.node_range.as_mut().filter(|_| self.tasks.is_some()) {
            range.tasks_per_node = None;
        }
        if let Some(asked) = self.nodes {
            let former = new.node_range.unwrap_or(asked);
            let tasks_per_node = asked.tasks_per_node.or(former.tasks_per_node);
            let prefers_fewest = former.prefers_fewest;
            new.node_range = Some(NodeRange { tasks_per_node, prefers_fewest, ..asked });
            new.settle_nodes(asked.fewest);
            new.node_range.take_if(|range| range.is_exact());
        }
        if let Some(time) = self.time {
            new.time_seconds = time.applied_to(new.time_seconds)?;
        }
        if let Some((fewest, most)) = self.cpus {
            new.cpus = Some(fewest);
            new.max_cpus = most;
        }
        if self.memory_bytes.or(self.memory_per_cpu_bytes).is_some() {
            new.memory_bytes = self.memory_bytes;
            new.memory_per_cpu_bytes = self.memory_per_cpu_bytes;
        }
        if let Some(mail) = &self.mail {
            new.mail = non_empty(mail);
        }
        if let Some(comment) = &self.comment {
            new.slurm.as_mut().ok_or(ChangeError::NoComment)?.comment = non_empty(comment);
        }
        Ok(new)
    }

    /// Lists each changed part with its new value. The values of the private parts are left out,
    /// because other users may read a job's timeline.
    fn parts(&self) -> Vec<String> {
        fn to(part: &str, value: Option<impl ToString>) -> Option<String> {
            let value = non_empty(&value?.to_string()).unwrap_or("none".into());
            Some(format!("{part} to {value:.MAX_QUOTED_CHARS$}"))
        }
        let yes_or_no = |is_on: bool| if is_on { "yes" } else { "no" };
        let range = |fewest: u32, most: u32| {
            if fewest == most { fewest.to_string() } else { format!("{fewest}-{most}") }
        };
        let cpus = |(fewest, most): (u32, Option<u32>)| range(fewest, most.unwrap_or(fewest));
        let throttle = |most: u32| if most == 0 { String::new() } else { most.to_string() };
        let duration = |seconds: u64| format_duration(seconds as f64);
        let warning = |(signal, notice): (Signal, u64)| format!("{}@{notice}s", signal.number);
        let parts = [
            to("name", self.name.as_ref()),
            self.time.map(|time| format!("time limit {time}")),
            to("nodes", self.nodes.map(|nodes| range(nodes.fewest, nodes.most))),
            to("tasks", self.tasks),
            to("CPUs per task", self.cpus.map(cpus)),
            to("memory", self.memory_bytes.map(format_size)),
            to("memory per CPU", self.memory_per_cpu_bytes.map(format_size)),
            to("GPUs", self.gpus),
            to("licenses", self.licenses.as_ref().map(format_licenses)),
            to("temporary disk space", self.tmp_bytes.map(format_size)),
            to("named nodes", self.on.as_ref().map(hosts::fold)),
            to("excluded nodes", self.not_on.as_ref().map(hosts::fold)),
            to("features", self.features.as_ref().map(join)),
            to("exclusive", self.exclusive.map(yes_or_no)),
            to("workstations", self.workstations.map(yes_or_no)),
            to("kind", self.kind),
            to("preferred nodes", self.prefer.as_ref().map(hosts::fold)),
            to("the job to run near", self.near),
            to("the wait for preferred nodes", self.prefer_seconds.map(duration)),
            to("partition", self.partition.as_ref()),
            to("account", self.account.as_ref()),
            to("class of service", self.qos.as_ref()),
            to("reservation", self.reservation),
            to("reservation", self.leaves_reservation.then_some("")),
            to("priority", self.priority),
            to("warning signal", self.warning.map(warning)),
            to("requeue", self.requeue.map(yes_or_no)),
            to("earliest start", self.not_before.map(|at| format!("{at:.0}"))),
            to("dependencies", self.after.as_ref().map(join)),
            to("throttle", self.throttle.map(throttle)),
            self.mail.as_ref().map(|_| "mail address".into()),
            self.comment.as_ref().map(|_| "comment".into()),
            self.output.as_ref().map(|_| "output file".into()),
        ];
        parts.into_iter().flatten().collect()
    }
}

/// Completes a sentence that begins "alice changed", as in `name to b; time limit by +1h`.
impl fmt::Display for JobChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parts().join("; "))
    }
}

impl Program {
    pub fn has_variable(&self, name: &str) -> bool {
        self.environment.iter().any(|(other, _)| other == name)
    }

    /// Returns the program with the `SLURM_*` variables of a job of this size. `sbatch` sets them
    /// at submission, and `srun` would otherwise start the tasks that the job first asked for.
    pub fn with_slurm_size(&self, size: &Resources) -> Self {
        let nodes = u64::from(size.nodes.unwrap_or(1).max(1));
        let tasks = u64::from(size.counted_tasks());
        let cpus = u64::from(size.counted_cpus());
        let gpus = u64::from(size.gpus);
        let mebibytes = |bytes: Option<u64>| bytes.map(|bytes| bytes.div_ceil(1 << 20));
        let if_set = |name, value: Option<u64>| (name, value.filter(|_| self.has_variable(name)));
        let has_cpus = cpus > 1 || self.has_variable("SLURM_CPUS_PER_TASK");
        let cpus_per_task = (has_cpus && size.max_cpus.is_none()).then_some(cpus);
        let numbers = [
            ("SLURM_NTASKS", size.tasks.map(u64::from)),
            ("SLURM_NPROCS", size.tasks.map(u64::from)),
            ("SLURM_CPUS_PER_TASK", cpus_per_task),
            ("SLURM_MEM_PER_NODE", mebibytes(size.memory_bytes)),
            ("SLURM_MEM_PER_CPU", mebibytes(size.memory_per_cpu_bytes)),
            if_set("SLURM_NTASKS_PER_NODE", tasks.is_multiple_of(nodes).then(|| tasks / nodes)),
            if_set("SLURM_GPUS", Some(gpus * nodes)),
            if_set("SLURM_GPUS_PER_NODE", Some(gpus)),
            if_set(
                "SLURM_GPUS_PER_TASK",
                (gpus * nodes).is_multiple_of(tasks).then(|| gpus * nodes / tasks.max(1)),
            ),
        ];
        let texts = numbers.map(|(name, value)| (name, value.map(|value| value.to_string())));
        let tres = (TRES_PER_TASK, self.tres_per_task_with(cpus_per_task));
        let mut program = self.clone();
        for (name, value) in texts.into_iter().chain([tres]) {
            program.environment.retain(|(other, _)| other != name);
            program.environment.extend(value.map(|value| (name.into(), value.into())));
        }
        program
    }

    /// The value of `SLURM_TRES_PER_TASK` with this number of CPUs, unless that would be empty.
    fn tres_per_task_with(&self, cpus: Option<u64>) -> Option<String> {
        let old = self.environment.iter().find(|(name, _)| name == TRES_PER_TASK);
        let old = old.and_then(|(_, value)| value.to_str()).unwrap_or_default();
        let is_kept = |item: &&str| !item.is_empty() && !item.to_lowercase().starts_with("cpu");
        let mut items = Vec::from_iter(cpus.map(|cpus| format!("cpu={cpus}")));
        items.extend(old.split(',').filter(is_kept).map(String::from));
        (!items.is_empty()).then(|| items.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_limit_is_set_outright_or_moved_within_its_range() {
        let after = |text: &str, limit| text.parse::<TimeChange>().unwrap().applied_to(limit);
        assert_eq!(after("90", None), Ok(Some(5400)));
        assert_eq!(after("+1-0", Some(60)), Ok(Some(86_460)));
        assert_eq!(after("-59s", Some(60)), Ok(Some(1)));
        assert_eq!(after("-1m", Some(60)), Err(ChangeError::TooShort(60)));
        assert_eq!(after("+1m", None), Err(ChangeError::NoLimit));
        assert_eq!(after("+1s", Some(MAX_DURATION_SECONDS)), Err(ChangeError::TooLong));
        assert_eq!(after("UNLIMITED", Some(60)), Ok(None));
        for text in ["", "+", "-", "0", "soon", "é"] {
            assert!(text.parse::<TimeChange>().is_err(), "{text}");
        }
    }

    #[test]
    fn the_resources_of_a_task_follow_its_cpus_and_keep_its_gpus() {
        for (old, cpus, new) in [
            (Some("cpu=2"), 4, Some("cpu=4")),
            (Some("gres/gpu=1,CPU:2"), 4, Some("cpu=4,gres/gpu=1")),
            (None, 4, Some("cpu=4")),
            (None, 1, None),
        ] {
            let environment = Vec::from_iter(old.map(|old| (TRES_PER_TASK.into(), old.into())));
            let size = Resources { cpus: Some(cpus), ..Resources::default() };
            let program = Program { environment, ..Program::default() }.with_slurm_size(&size);
            let found = program.environment.iter().find(|(name, _)| name == TRES_PER_TASK);
            assert_eq!(found.and_then(|(_, value)| value.to_str()), new);
        }
    }

    #[test]
    fn a_description_names_private_parts_without_their_values() {
        let change = JobChange {
            time: Some(TimeChange::Extend(3600)),
            after: Some(Vec::new()),
            output: Some("/secret/log".into()),
            ..JobChange::default()
        };
        assert_eq!(change.to_string(), "time limit by +1h; dependencies to none; output file");
    }
}
