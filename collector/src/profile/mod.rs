//! Builds a job's analysis and the data for its page, from its summary and its attempt profiles.

pub(crate) mod analysis;
mod assess;
pub(crate) mod downsampler;
mod earlier_runs;
pub(crate) mod imported;
mod misweighted;
mod others_writes;
mod slowdown;
mod stack_facts;
pub(crate) mod stacks;
pub(crate) mod summary;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anthill_plugins::{Admission, Facts, Findings, ScriptError};
use anthill_protocol::Name;
use anthill_protocol::api::import::ImportedMetrics;
use anthill_protocol::api::profile::{Finding, Profile};
use anthill_protocol::api::stacks::{StackReport, StackSelection};
use anthill_protocol::api::steps::JobSteps;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::JobRecord;
use anthill_protocol::job::attempt_profile::AttemptProfile;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::Mesh;
use parking_lot::Mutex;

use crate::error::Result;
use crate::query::QueryEngine;
use crate::query::grid::Grid;
use crate::query::imported::recorded_span;
use crate::records::Records;
use crate::replication::Replicas;
use crate::storage::store::Store;
use stacks::{JobStacks, StackError, StackProfiles};
use summary::{FINDING_POINTS, SUMMARY_POINTS, Summary, SummaryCache, is_cheap, samples_in};

/// Findings that do not apply to reservations, because they concern what a job asked for or treat
/// idleness as a fault.
const JOB_ONLY_FINDINGS: [&str; 9] = [
    "idle_cpus",
    "idle_gpu",
    "idle_node",
    "memory_overrequested",
    "serial_on_many_cores",
    "serial_phase",
    "stalled",
    "thread_imbalance",
    "time_overrequested",
];

/// The most nodes that a small job has, and the number of points in its charts. A small job can
/// have more points than others, since its charts have few lines.
const SMALL_JOB_NODES_AND_POINTS: (usize, u64) = (8, 1200);
/// A zoom that covers more samples than this uses the summary's points, because reading them would
/// keep the viewer waiting.
const MAX_ZOOM_SAMPLES: u64 = 500 * 3600;

/// A job to analyse, with the attempt profiles from the nodes on which it is still running.
pub struct ProfileInput {
    /// Keeps advice within the cluster's limits, if those are known.
    pub admission: Option<Admission>,
    /// The CPUs of the job's smallest node, if they are known.
    pub node_cpus: Option<u32>,
    pub record: JobRecord,
    pub view: JobView,
    pub attempt_profiles: Vec<(Name, AttemptProfile)>,
    /// Whether the job's first node was lost, or did not answer for the job's steps.
    pub are_steps_missing: bool,
    pub stacks: Option<Arc<JobStacks>>,
    /// Whether the viewer may read the names of the job's functions and files.
    pub may_see_names: bool,
}

/// The source of the site's finding scripts, and the result of compiling them together with the
/// scripts that Anthill ships.
type CompiledFindings = (BTreeMap<String, Arc<str>>, Arc<Findings>);

fn points_for(job: &JobRecord) -> u64 {
    if job.shares.len() <= SMALL_JOB_NODES_AND_POINTS.0 {
        SMALL_JOB_NODES_AND_POINTS.1
    } else {
        SUMMARY_POINTS
    }
}

/// Summarises and analyses jobs.
pub struct Profiles {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) records: Arc<Records>,
    pub(crate) queries: Arc<QueryEngine>,
    pub stacks: Arc<StackProfiles>,
    pub(crate) is_one_machine: bool,
    pub(crate) summary_cache: SummaryCache,
    pub(crate) findings: Mutex<Option<CompiledFindings>>,
}

impl Profiles {
    fn findings(&self) -> Arc<Findings> {
        let settings = self.mesh.settings();
        let mut known = self.findings.lock();
        known.take_if(|(scripts, _)| *scripts != settings.scripts);
        let compile =
            || (settings.scripts.clone(), Findings::with_site_scripts(&settings.scripts).into());
        known.get_or_insert_with(compile).1.clone()
    }

    async fn summary_or_recording(
        &self,
        job: &JobRecord,
    ) -> Result<(Summary, Option<ImportedMetrics>)> {
        if job.origin.is_none() {
            return Ok((self.summary(job).await?, None));
        }
        let recording = self.records.imported_metrics(job.id).await?;
        let job = job.clone();
        Ok(run_blocking(move || {
            let run = recorded_span(&recording, &job);
            let grid = Grid::doubling(run.seconds, points_for(&job) + 1, run.interval);
            (imported::summary(&recording, &job, grid), Some(recording))
        })
        .await)
    }

    async fn analyse(
        &self,
        input: ProfileInput,
        summary: &Summary,
        recording: Option<&ImportedMetrics>,
        scripts: Arc<Findings>,
    ) -> Result<(JobView, Vec<ScriptError>)> {
        let ProfileInput {
            admission,
            node_cpus,
            record,
            view,
            mut attempt_profiles,
            are_steps_missing,
            stacks,
            may_see_names,
        } = input;
        attempt_profiles.extend(self.records.attempt_profiles(&record, usize::MAX).await?);
        let shifts = self.queries.clock_shifts(&record);
        for (node, attempt_profile) in &mut attempt_profiles {
            let shift = jiff::SignedDuration::from_secs(shifts.of(node));
            for event in &mut attempt_profile.timeline {
                for at in std::iter::once(&mut event.at).chain(&mut event.until) {
                    *at = at.checked_sub(shift).unwrap_or(*at);
                }
            }
        }
        let mut notes = self.records.annotations(record.id).await?;
        notes.retain(|note| {
            record.started_at.is_some_and(|start| start <= note.at)
                && record.ended_at.is_none_or(|end| note.at <= end)
        });
        let mut view =
            analysis::analyse(&record, view, summary, recording, (&mut attempt_profiles, notes));
        let sent = if are_steps_missing {
            self.records.checkpointed_steps(&record, &attempt_profiles).await?
        } else {
            None
        };
        if let Some(steps) = sent.or_else(|| JobSteps::combine(&record, &attempt_profiles)) {
            analysis::add_steps(&mut view, steps);
        }
        view.analysis.get_or_insert_default().are_steps_missing = are_steps_missing;
        let have_stacks_expired = stacks.as_ref().is_some_and(|stacks| stacks.have_expired());
        view.analysis.get_or_insert_default().have_stacks_expired = have_stacks_expired;
        let stacks = stacks.filter(|_| !have_stacks_expired);
        if let Some(stacks) = stacks.clone().filter(|_| may_see_names) {
            self.stacks.fill_in(view.analysis.get_or_insert_default(), stacks).await;
        }
        let facts = analysis::facts(&mut view, summary, FINDING_POINTS as usize);
        let (stacks, usual) = self.stack_facts(&record, stacks, may_see_names).await;
        let facts = Facts {
            request: record.resources.clone(),
            admission,
            node_cpus,
            stacks,
            usual,
            ..facts
        };
        let (mut findings, failures) = run_blocking(move || scripts.evaluate(&facts)).await;
        findings
            .retain(|one| !(record.id.is_reservation() && JOB_ONLY_FINDINGS.contains(&&*one.kind)));
        view.analysis.get_or_insert_default().findings = findings;
        Ok((view, failures))
    }

    async fn with_findings(
        &self,
        job: ProfileInput,
        summary: &Summary,
        recording: Option<&ImportedMetrics>,
    ) -> Result<JobView> {
        let (view, failures) = self.analyse(job, summary, recording, self.findings()).await?;
        for error in failures.iter() {
            tracing::warn!(job = %view.id, %error);
        }
        Ok(view)
    }

    /// Adds what history knows about a job to its view: its metrics, its usage so far, and its
    /// findings.
    pub async fn describe(&self, job: ProfileInput) -> Result<JobView> {
        let (summary, recording) = self.summary_or_recording(&job.record).await?;
        self.with_findings(job, &summary, recording.as_ref()).await
    }

    /// Reports on the selected part of a job's call stacks.
    pub async fn stack_report(
        &self,
        ProfileInput { record, mut attempt_profiles, stacks, .. }: ProfileInput,
        selection: StackSelection,
    ) -> Result<StackReport, StackError> {
        attempt_profiles.extend(self.records.attempt_profiles(&record, usize::MAX).await?);
        let timeline = analysis::timeline(&record, &attempt_profiles, Vec::new());
        self.stacks.report(&record, stacks, selection, timeline).await
    }

    pub async fn try_script(
        &self,
        kind: &str,
        source: &str,
        job: ProfileInput,
    ) -> Result<Vec<Finding>, ApiError> {
        let invalid = |error: ScriptError| ApiError::Invalid(error.to_string());
        let script = Findings::single(kind, source).map_err(invalid)?;
        let (summary, recording) = self.summary_or_recording(&job.record).await?;
        let (view, mut failures) =
            self.analyse(job, &summary, recording.as_ref(), script.into()).await?;
        failures.pop().map_or(Ok(view.findings().into()), |error| Err(invalid(error)))
    }

    /// Builds a job's profile for its whole run, or for the part of `seconds` that lies within it.
    pub async fn profile(&self, job: ProfileInput, seconds: Option<Range<i64>>) -> Result<Profile> {
        let record = job.record.clone();
        let run = self.queries.sampled_span(&job.record);
        let clamp = |second: i64| second.clamp(run.start - 1, run.end.max(run.start));
        let zoom = seconds
            .map(|seconds| clamp(seconds.start)..clamp(seconds.end))
            .filter(|zoom| !zoom.is_empty());
        let seconds = zoom.clone().unwrap_or(run.clone());
        let points = points_for(&record);
        let is_affordable = if zoom.is_some() {
            samples_in(&record, &seconds) <= MAX_ZOOM_SAMPLES
        } else {
            is_cheap(&record)
        };
        let mut fine = None;
        if record.origin.is_none() && is_affordable {
            fine = Some(self.read_summary(&record, self.grid(seconds.clone(), points)).await?);
        }
        let (summary, recording) = match &fine {
            Some(fine) if zoom.is_none() && !record.state.is_finished() => (fine.clone(), None),
            _ => self.summary_or_recording(&record).await?,
        };
        let mut finest =
            if seconds.start < self.replicas.highest_watermark() { u64::MAX } else { 1 };
        if let Some(recording) = &recording {
            let run = recorded_span(recording, &record);
            let from =
                seconds.start - (seconds.start - run.seconds.start).rem_euclid(run.interval as i64);
            let grid = Grid::doubling(from..seconds.end, points, run.interval);
            fine = zoom.is_some().then(|| imported::summary(recording, &record, grid));
            finest = run.interval;
        }
        let job = self.with_findings(job, &summary, recording.as_ref()).await?;
        // Fall back to the summary, which outlives the samples and their rollups.
        let fine = fine.filter(|fine| fine.samples > 0 || summary.samples == 0);
        let is_io_lower_bound = job.analysis.as_ref().is_some_and(|it| it.is_io_lower_bound);
        let shown = &fine.as_ref().unwrap_or(&summary).downsampled;
        let caveat = summary::caveat_for(shown, is_io_lower_bound);
        let mut downsampled = fine.unwrap_or(summary).downsampled;
        downsampled.incomplete = caveat;
        if let Some(zoom) = zoom {
            downsampled.crop(zoom.start, zoom.end);
        }
        downsampled.trim();
        Ok(Profile { job, has_finer: downsampled.interval_seconds > finest, sketch: downsampled })
    }
}
