//! A job's steps as users see them, combined from what each of its nodes has recorded.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::schema::Rfc3339;
use crate::ids::{JobId, Name};
use crate::job::attempt_profile::AttemptProfile;
use crate::job::steps::{OmittedSteps, StepLog, StepRecord, StepStart, StepUsage};
use crate::job::{JobRecord, JobState};
use crate::units::format_count;

/// The most jobs whose steps one request may ask for.
pub const MAX_JOBS_PER_STEP_QUERY: usize = 200;

/// The explanation that users are given when a job's steps are missing from an answer.
pub const WHY_STEPS_ARE_MISSING: &str = "the job's first node was lost or did not report them";

/// Whether a job may have steps that its first node has not reported. `has_answered` says whether
/// that node has just listed them, and matters only while the job is running there.
pub fn are_steps_missing(job: &JobRecord, has_answered: bool) -> bool {
    let Some(first) = job.shares.first() else { return false };
    let may_have_steps = job.started_at.is_some() && job.origin.is_none() && !job.is_external();
    let is_unreported = match &first.outcome {
        Some(outcome) => outcome.is_lost(),
        None => !has_answered && !job.state.is_finished(),
    };
    may_have_steps && is_unreported
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepView {
    /// The job's id and the step's number, such as `12.3`.
    pub id: String,
    pub number: u64,
    /// Empty for a user who may not see the job's command.
    pub name: String,
    pub state: JobState,
    /// The exit code, which is 128 + N after signal N.
    pub exit_code: Option<i32>,
    /// The signal that the exit code stands for.
    pub signal: Option<i32>,
    pub reason: Option<String>,
    /// The nodes that have reported on the step's tasks, out of `node_count`.
    pub nodes: Vec<Name>,
    pub node_count: u32,
    pub tasks: u32,
    pub cpus: u32,
    /// The step's own memory limit on each node.
    pub memory_bytes: Option<u64>,
    pub time_seconds: Option<u64>,
    #[schemars(with = "Rfc3339")]
    pub started_at: Timestamp,
    #[schemars(with = "Option<Rfc3339>")]
    pub ended_at: Option<Timestamp>,
    pub elapsed_seconds: f64,
    /// The sum over all tasks. This and the peaks are unknown unless every task was measured.
    pub cpu_seconds: Option<f64>,
    /// The peak on the node that needed most, which is comparable with `--mem`. The peaks are also
    /// unknown for a small step that ended before its memory was first read.
    pub memory_peak_bytes: Option<u64>,
    /// The highest peak of one task.
    pub task_memory_peak_bytes: Option<u64>,
    /// The mean of the tasks' peaks.
    pub task_memory_mean_bytes: Option<u64>,
}

impl StepView {
    fn new(job: &JobRecord, record: &StepRecord, on_nodes: &[(&Name, &StepUsage)]) -> Self {
        let StepStart { number, name, nodes, tasks, cpus, memory_bytes, time_seconds } =
            record.start.clone();
        let each = || on_nodes.iter().map(|(_, usage)| *usage);
        let measured_tasks: u64 = each().map(|usage| u64::from(usage.tasks)).sum();
        let is_measured = measured_tasks >= u64::from(tasks.max(1));
        let state = match record.state {
            JobState::Running if job.state == JobState::Suspended => JobState::Suspended,
            JobState::Running => JobState::Running,
            _ if each().any(|usage| usage.ran_out_of_memory) => JobState::OutOfMemory,
            state => state,
        };
        let code_of = |signal: i32| signal.saturating_add(128);
        let mut signals = each().flat_map(|usage| usage.signals.iter().copied());
        let signal = signals
            .find(|&signal| record.exit_code.is_none_or(|code| code == code_of(signal)))
            .filter(|_| state.is_finished());
        let peaks_sum = each().map(|usage| usage.task_peaks_sum_bytes).fold(0, u64::saturating_add);
        let highest = |of: fn(&StepUsage) -> u64| {
            each().map(of).max().filter(|&bytes| is_measured && bytes > 0)
        };
        let has_every_peak = is_measured && each().all(|usage| usage.tasks_without_peak == 0);
        let mut names: Vec<Name> = on_nodes.iter().map(|(node, _)| Name::clone(node)).collect();
        names.sort();
        names.dedup();
        Self {
            id: format!("{}.{number}", job.id),
            number,
            name,
            state,
            exit_code: record.exit_code.or(signal.map(code_of)),
            signal,
            reason: record.reason.clone(),
            nodes: names,
            node_count: nodes,
            tasks,
            cpus,
            memory_bytes,
            time_seconds,
            started_at: record.started_at,
            ended_at: record.ended_at,
            elapsed_seconds: record.elapsed_seconds,
            cpu_seconds: is_measured.then(|| each().map(|usage| usage.cpu_seconds).sum()),
            memory_peak_bytes: highest(|usage| usage.memory_peak_bytes),
            task_memory_peak_bytes: highest(|usage| usage.task_peak_bytes),
            task_memory_mean_bytes: has_every_peak.then(|| peaks_sum / measured_tasks),
        }
    }

    /// Removes the text that came from the job, which is as private as its command.
    pub fn redact(&mut self) {
        self.name.clear();
        self.reason = None;
    }

    /// Chooses up to `count` of `steps` to show, in their order. Running steps are chosen first,
    /// and then those that did not complete.
    pub fn most_telling(steps: &[Self], count: usize) -> Vec<&Self> {
        let mut chosen = Vec::from_iter(steps);
        chosen.sort_by_key(|step| (step.state.is_finished(), step.state == JobState::Completed));
        chosen.truncate(count);
        chosen.sort_by_key(|step| step.number);
        chosen
    }
}

/// The steps of a job's last attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobSteps {
    pub job: JobId,
    /// In order of their numbers.
    pub steps: Vec<StepView>,
    pub omitted: OmittedSteps,
    /// The CPU time of all the steps, including the omitted ones.
    pub cpu_seconds: f64,
    /// The peak memory of the job's script, without its steps.
    pub script_peak_bytes: Option<u64>,
    /// Whether the job has no script.
    pub is_attached: bool,
    /// Whether the job may have steps that are not listed. See [`are_steps_missing`].
    pub are_missing: bool,
}

impl JobSteps {
    pub fn missing(job: JobId) -> Self {
        Self {
            job,
            steps: Vec::new(),
            omitted: OmittedSteps::default(),
            cpu_seconds: 0.0,
            script_peak_bytes: None,
            is_attached: false,
            are_missing: true,
        }
    }

    /// Combines the logs in the attempt profiles of the job's nodes. Returns `None` if the first
    /// node has reported no steps.
    pub fn combine(job: &JobRecord, attempt_profiles: &[(Name, AttemptProfile)]) -> Option<Self> {
        let first_node = &job.shares.first()?.node;
        let first = &attempt_profiles.iter().find(|(node, _)| node == first_node)?.1.steps;
        Self::from_logs(job, first, attempt_profiles.iter().map(|(node, it)| (node, &it.steps)))
    }

    /// Combines the last checkpoint of a first node that was lost with the other nodes' logs.
    pub fn from_checkpoint(
        job: &JobRecord,
        mut first: StepLog,
        others: &[(Name, AttemptProfile)],
    ) -> Option<Self> {
        first.end_as_lost();
        let others = others.iter().map(|(node, it)| (node, &it.steps));
        let logs = others.chain([(&job.shares.first()?.node, &first)]);
        Some(Self { are_missing: true, ..Self::from_logs(job, &first, logs)? })
    }

    fn from_logs<'a>(
        job: &JobRecord,
        first: &StepLog,
        logs: impl Iterator<Item = (&'a Name, &'a StepLog)>,
    ) -> Option<Self> {
        let mut by_step = BTreeMap::<u64, Vec<(&Name, &StepUsage)>>::new();
        let mut cpu_seconds = 0.0;
        for (node, log) in logs {
            cpu_seconds += log.cpu_seconds;
            for usage in &log.usage {
                by_step.entry(usage.number).or_default().push((node, usage));
            }
        }
        let mut steps = Vec::from_iter(first.records.iter().map(|record| {
            StepView::new(job, record, &by_step.remove(&record.start.number).unwrap_or_default())
        }));
        steps.sort_by_key(|step| step.number);
        (!steps.is_empty()).then_some(Self {
            job: job.id,
            steps,
            omitted: first.omitted,
            cpu_seconds,
            script_peak_bytes: first.script_peak_bytes,
            is_attached: first.is_attached,
            are_missing: false,
        })
    }
}

impl OmittedSteps {
    /// Says what was left out, if anything was.
    pub fn describe(&self) -> Option<String> {
        let steps = format_count(self.count, "more step");
        match (self.count, self.failed) {
            (0, _) => None,
            (_, 0) => Some(format!("no record was kept of {steps} that completed")),
            (_, failed) => {
                Some(format!("no record was kept of {steps}, of which {failed} did not complete"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::User;
    use crate::job::{NodeShare, Outcome};

    fn record(number: u64, state: JobState, exit_code: Option<i32>) -> StepRecord {
        StepRecord {
            start: StepStart { number, nodes: 2, tasks: 2, ..StepStart::default() },
            state,
            exit_code,
            reason: None,
            started_at: Timestamp::UNIX_EPOCH,
            ended_at: None,
            elapsed_seconds: 1.0,
        }
    }

    fn usage(number: u64, bytes: u64) -> StepUsage {
        StepUsage {
            number,
            tasks: 1,
            cpu_seconds: 1.5,
            memory_peak_bytes: bytes,
            task_peak_bytes: bytes,
            task_peaks_sum_bytes: bytes,
            ..StepUsage::default()
        }
    }

    /// A job whose first node is `b`, and whose second is `a`.
    fn job() -> JobRecord {
        let user = User { name: "u".into(), uid: 1 };
        let mut job = JobRecord::new(JobId::new(7), user, Default::default(), Timestamp::now());
        let [a, b] = ["a", "b"].map(|name| name.parse::<Name>().unwrap());
        let share = |node| NodeShare { node, tasks: 1, cpus: 1, memory_bytes: None, outcome: None };
        job.shares = vec![share(b), share(a)];
        job
    }

    fn combine(records: Vec<StepRecord>, [first, second]: [Vec<StepUsage>; 2]) -> Vec<StepView> {
        let job = job();
        let [b, a] = [0, 1].map(|share: usize| job.shares[share].node.clone());
        let profile = |records, usage| AttemptProfile {
            steps: StepLog { records, usage, ..StepLog::default() },
            ..AttemptProfile::default()
        };
        let profiles = [(a, profile(Vec::new(), second)), (b, profile(records, first))];
        JobSteps::combine(&job, &profiles).unwrap().steps
    }

    #[test]
    fn usage_is_combined_over_nodes_and_is_unknown_if_a_node_lacks_it() {
        let records = [1, 0].map(|number| record(number, JobState::Completed, Some(0)));
        let steps = combine(records.into(), [vec![usage(0, 10), usage(1, 10)], vec![usage(0, 30)]]);
        let figures = |step: &StepView| {
            (step.cpu_seconds, step.memory_peak_bytes, step.task_memory_mean_bytes)
        };
        assert_eq!((&*steps[0].id, figures(&steps[0])), ("7.0", (Some(3.0), Some(30), Some(20))));
        assert_eq!(figures(&steps[1]), (None, None, None));
    }

    #[test]
    fn a_peak_that_was_not_measured_is_unknown() {
        let records = [0, 1].map(|number| record(number, JobState::Completed, Some(0)));
        let unseen = |number| StepUsage { tasks_without_peak: 1, ..usage(number, 0) };
        let steps =
            combine(records.into(), [vec![unseen(0), unseen(1)], vec![unseen(0), usage(1, 30)]]);
        let figures = |step: &StepView| {
            (step.cpu_seconds, step.memory_peak_bytes, step.task_memory_mean_bytes)
        };
        assert_eq!(figures(&steps[0]), (Some(3.0), None, None));
        assert_eq!(figures(&steps[1]), (Some(3.0), Some(30), None));
    }

    #[test]
    fn steps_are_missing_if_the_first_node_is_silent_or_was_lost() {
        let mut job = job();
        assert!(!are_steps_missing(&job, false), "the job has not started");
        job.state = JobState::Running;
        job.started_at = Some(Timestamp::UNIX_EPOCH);
        assert_eq!([true, false].map(|answer| are_steps_missing(&job, answer)), [false, true]);
        for (state, is_missing) in [(JobState::Failed, false), (JobState::NodeFail, true)] {
            let outcome = Outcome::unmeasured(state, "a reason", Timestamp::UNIX_EPOCH);
            job.shares[0].outcome = Some(outcome.into());
            assert_eq!(are_steps_missing(&job, false), is_missing);
        }
    }

    #[test]
    fn a_checkpoint_keeps_ended_steps_and_gives_no_totals_for_a_running_one() {
        let records =
            vec![record(0, JobState::Failed, Some(3)), record(1, JobState::Running, None)];
        let log = |records| StepLog {
            records,
            usage: vec![usage(0, 1), usage(1, 1)],
            ..StepLog::default()
        };
        let first = log(records);
        assert_eq!(first.progress(), 3);
        let job = job();
        let second = AttemptProfile { steps: log(Vec::new()), ..AttemptProfile::default() };
        let found = JobSteps::from_checkpoint(&job, first, &[(job.shares[1].node.clone(), second)])
            .unwrap();
        let ends = Vec::from_iter(found.steps.iter().map(|it| (it.state, it.cpu_seconds)));
        assert_eq!(ends, [(JobState::Failed, Some(3.0)), (JobState::NodeFail, None)]);
        assert!(found.are_missing);
    }

    #[test]
    fn a_node_adds_the_signal_or_the_lack_of_memory_that_ended_a_step() {
        let killed = |number| StepUsage { signals: vec![15, 9], ..usage(number, 1) };
        let records = vec![
            record(0, JobState::Failed, Some(3)),
            record(1, JobState::Failed, Some(137)),
            record(2, JobState::Cancelled, None),
            record(3, JobState::Running, None),
        ];
        let starved = StepUsage { ran_out_of_memory: true, ..killed(1) };
        let steps = combine(records, [Vec::new(), vec![killed(0), starved, killed(2), killed(3)]]);
        let ends = Vec::from_iter(steps.iter().map(|it| (it.state, it.exit_code, it.signal)));
        let expected = [
            (JobState::Failed, Some(3), None),
            (JobState::OutOfMemory, Some(137), Some(9)),
            (JobState::Cancelled, Some(143), Some(15)),
            (JobState::Running, None, None),
        ];
        assert_eq!(ends, expected);
    }

    #[test]
    fn running_and_failed_steps_are_shown_before_completed_ones() {
        let states =
            [JobState::Completed, JobState::Completed, JobState::Failed, JobState::Running];
        let records = (0..).zip(states).map(|(number, state)| record(number, state, None));
        let steps = combine(records.collect(), Default::default());
        let shown = |count| {
            Vec::from_iter(StepView::most_telling(&steps, count).iter().map(|it| it.number))
        };
        assert_eq!([shown(1), shown(3), shown(9)], [vec![3], vec![0, 2, 3], vec![0, 1, 2, 3]]);
    }
}
