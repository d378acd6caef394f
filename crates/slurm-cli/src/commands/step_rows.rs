//! Describes a job's steps in Slurm's terms, for `sacct`, `sstat` and `squeue -s`.

use std::collections::{BTreeMap, BTreeSet};

use anthill_client::client::Client;
use anthill_client::terminal::output::note;
use anthill_protocol::JobId;
use anthill_protocol::api::steps::{
    JobSteps, MAX_JOBS_PER_STEP_QUERY, StepView, WHY_STEPS_ARE_MISSING,
};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::{JobState, Usage};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::format_count;
use anthill_slurm::exit::ExitStatus;
use anyhow::{Result, ensure};

use crate::job_row::JobRow;
use crate::selection;

/// What Slurm calls the step that runs a job's script.
pub(super) const BATCH: &str = "batch";
/// Steps that Slurm's users may ask for by name, and that Anthill never has.
const ABSENT_STEPS: [&str; 2] = ["extern", "interactive"];

/// One step. `job` is the step's job, with the step's own name, size, state, times and usage.
#[derive(Clone)]
pub(super) struct StepRow {
    pub(super) job: JobRow,
    /// What follows the dot in the step's id.
    pub(super) label: String,
    /// The highest and the mean peak memory of the step's tasks.
    pub(super) max_rss_bytes: Option<u64>,
    pub(super) mean_rss_bytes: Option<u64>,
}

impl StepRow {
    /// Builds the row of Slurm's `batch` step, which stands for the job's script. Its usage is
    /// whatever the job used outside its known steps.
    fn batch(mut job: JobRow, steps: Option<&JobSteps>) -> Self {
        let view = &mut job.job;
        view.name = BATCH.into();
        view.nodes.truncate(1);
        view.allocation.truncate(1);
        view.requested.nodes = 1;
        view.requested.tasks = 1;
        if let Some(steps) = steps.filter(|steps| !steps.are_missing) {
            let rest = |all: f64| (all - steps.cpu_seconds).max(0.0);
            view.usage.cpu_seconds = view.usage.cpu_seconds.map(rest);
            view.usage.memory_peak_bytes = steps.script_peak_bytes;
        }
        let peak = view.usage.memory_peak_bytes;
        Self { job, label: BATCH.into(), max_rss_bytes: peak, mean_rss_bytes: peak }
    }

    fn numbered(mut job: JobRow, step: &StepView) -> Self {
        let view = &mut job.job;
        view.name.clone_from(&step.name);
        view.state = step.state;
        view.exit_code = step.exit_code;
        view.signal = step.signal;
        view.submitted_at = step.started_at;
        view.started_at = Some(step.started_at);
        view.ended_at = step.ended_at;
        view.elapsed_seconds = Some(step.elapsed_seconds);
        view.suspended_seconds = 0.0;
        view.nodes.clone_from(&step.nodes);
        view.allocation.truncate(1);
        for share in &mut view.allocation {
            share.cpus = step.cpus;
            share.memory_bytes = None;
        }
        let size = &mut view.requested;
        size.nodes = step.node_count;
        size.tasks = step.tasks;
        size.cpus_per_task = step.cpus / step.tasks.max(1);
        size.time_seconds = step.time_seconds;
        size.not_before = None;
        if step.memory_bytes.is_some() {
            size.memory_bytes = step.memory_bytes;
            size.memory_per_cpu_bytes = None;
        }
        view.usage = Usage {
            cpu_seconds: step.cpu_seconds,
            memory_peak_bytes: step.memory_peak_bytes,
            ..Usage::default()
        };
        Self {
            job,
            label: step.number.to_string(),
            max_rss_bytes: step.task_memory_peak_bytes,
            mean_rss_bytes: step.task_memory_mean_bytes,
        }
    }

    pub(super) fn id(&self) -> String {
        format!("{}.{}", self.job.display_id(), self.label)
    }

    pub(super) fn is_running(&self) -> bool {
        !self.job.state.is_finished()
    }

    /// Slurm counts a step as cancelled whenever a signal ended it, unless the step itself ran out
    /// of memory or time.
    pub(super) fn state_name(&self) -> String {
        let is_own_timeout = self.job.state == JobState::Timeout && self.label != BATCH;
        let keeps_state = self.job.state == JobState::OutOfMemory || is_own_timeout;
        if self.job.signal.is_some() && !keeps_state {
            return "CANCELLED".into();
        }
        self.job.state_name()
    }

    pub(super) fn exit(&self) -> ExitStatus {
        match self.job.signal.filter(|_| self.job.state != JobState::OutOfMemory) {
            Some(signal) => ExitStatus { code: 0, signal },
            None => self.job.exit(),
        }
    }

    /// The mean CPU time of the step's tasks.
    pub(super) fn mean_cpu_seconds(&self) -> Option<u64> {
        Some(self.job.usage.cpu_seconds? as u64 / u64::from(self.job.requested.tasks.max(1)))
    }
}

/// Fetches the steps of those jobs that have any or may have, and warns if some are unknown.
pub(super) async fn fetch(client: &Client, jobs: &[JobView]) -> Result<BTreeMap<JobId, JobSteps>> {
    let may_have_steps = |job: &&JobView| {
        job.started_at.is_some()
            && !job.is_private
            && job.origin.is_none()
            && job.slurm_id.is_none()
    };
    let ids = Vec::from_iter(jobs.iter().filter(may_have_steps).map(|job| job.id));
    let mut all = BTreeMap::new();
    let mut missing = Vec::new();
    for batch in ids.chunks(MAX_JOBS_PER_STEP_QUERY) {
        let found: Vec<JobSteps> = client.request(Request::Steps(batch.into())).await?;
        for steps in found {
            missing.extend(steps.are_missing.then_some(steps.job));
            all.insert(steps.job, steps);
        }
    }
    if let Some((first, others)) = missing.split_first() {
        let jobs = match others.len() as u64 {
            0 => format!("job {first}"),
            count => format!("job {first} and {}", format_count(count, "other job")),
        };
        note(format!("warning: steps of {jobs} may be missing, because {WHY_STEPS_ARE_MISSING}"));
    }
    Ok(all)
}

/// A job's rows for its script, if it has one, and for its numbered steps.
pub(super) fn of_job(job: &JobRow, steps: Option<&JobSteps>) -> Vec<StepRow> {
    let has_script = job.started_at.is_some() && steps.is_none_or(|steps| !steps.is_attached);
    let batch = has_script.then(|| StepRow::batch(job.clone(), steps));
    let numbered = steps.into_iter().flat_map(|steps| &steps.steps);
    batch.into_iter().chain(numbered.map(|step| StepRow::numbered(job.clone(), step))).collect()
}

/// The jobs and steps in lists such as `12,13.0,13.batch`. A job without a step stands for all of
/// its steps.
#[derive(Default)]
pub(super) struct NamedSteps(pub(super) BTreeSet<(JobId, Option<String>)>);

impl NamedSteps {
    pub(super) fn parse<'a>(lists: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut named = BTreeSet::new();
        for item in lists.into_iter().flat_map(selection::items) {
            let (job, label) = item.split_once('.').map_or((item, None), |(a, b)| (a, Some(b)));
            let number = label.and_then(|label| label.parse::<u64>().ok());
            let is_name = |label: &str| label == BATCH || ABSENT_STEPS.contains(&label);
            ensure!(
                number.is_some() || label.is_none_or(is_name),
                "{item:.100?} is not a step's id, such as 12.3 or 12.batch"
            );
            let label = number.map(|number| number.to_string()).or(label.map(String::from));
            named.extend(selection::ids(job)?.into_iter().map(|id| (id, label.clone())));
        }
        Ok(Self(named))
    }

    pub(super) fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.0.iter().map(|(job, _)| *job)
    }

    /// Whether the job is named only through some of its steps.
    pub(super) fn has_only_steps_of(&self, job: JobId) -> bool {
        let labels = [job, job.submission()]
            .into_iter()
            .filter_map(|id| self.0.range((id, None)..).next().filter(|(named, _)| *named == id));
        labels.map(|(_, label)| label.is_some()).min() == Some(true)
    }

    /// Whether the step, its job or its array is named. An empty list includes every step.
    pub(super) fn includes(&self, step: &StepRow) -> bool {
        let is_named = |job: JobId| {
            [None, Some(step.label.clone())].into_iter().any(|label| self.0.contains(&(job, label)))
        };
        let alias = step.job.slurm_id.as_ref().and_then(|id| id.parse::<JobId>().ok());
        let ids = [step.job.id].into_iter().chain(alias);
        self.0.is_empty() || ids.flat_map(|id| [id, id.submission()]).any(is_named)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_names_jobs_and_steps() {
        let named = NamedSteps::parse(["12,13.00", "14_[1-2].batch"]).unwrap();
        let shown = named.0.iter().map(|(job, step)| format!("{job}{step:?}"));
        let expected = ["12None", "13Some(\"0\")", "14_1Some(\"batch\")", "14_2Some(\"batch\")"];
        assert_eq!(Vec::from_iter(shown), expected);
        for wrong in ["12.", "12.x", ".3", "12.3.4"] {
            assert!(NamedSteps::parse([wrong]).is_err(), "{wrong}");
        }
    }
}
