//! A job's analysis and its page's data, from its summary and its keepers' dossiers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anthill_plugins::{Findings, ScriptError};
use anthill_protocol::Name;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::dossier::Dossier;
use anthill_protocol::import::Recording;
use anthill_protocol::job::JobRecord;
use anthill_protocol::profile::{Finding, Profile};
use anthill_protocol::request::Refusal;
use anthill_protocol::view::JobView;

use crate::query::Grid;
use crate::summary::{FEW_POINTS, POINTS, Summary, is_cheap, samples_in};
use crate::{History, Result, analysis, imported};

/// These findings are about what a job asked for, or take a pause for a fault.
const OF_JOBS_ALONE: [&str; 7] = [
    "idle_cpus",
    "idle_gpu",
    "idle_node",
    "memory_overrequested",
    "serial_on_many_cores",
    "stalled",
    "time_overrequested",
];

/// For a job on up to so many nodes, whose charts have few lines.
const NARROW: (usize, u64) = (8, 1200);
/// Reading more would keep the viewer waiting, so a wider zoom has the summary's points.
const MAX_ZOOM_SAMPLES: u64 = 500 * 3600;

/// A job, with the dossiers of the nodes on which it is still running.
pub struct Subject {
    pub record: JobRecord,
    pub view: JobView,
    pub dossiers: Vec<(Name, Dossier)>,
}

/// The site's scripts, and those with the shipped ones, compiled.
pub(crate) type Compiled = (BTreeMap<String, Arc<str>>, Arc<Findings>);

fn points_for(job: &JobRecord) -> u64 {
    if job.shares.len() <= NARROW.0 { NARROW.1 } else { POINTS }
}

impl History {
    fn findings(&self) -> Arc<Findings> {
        let (settings, mut known) = (self.mesh.settings(), self.findings.lock());
        known.take_if(|(scripts, _)| *scripts != settings.scripts);
        let compile = || (settings.scripts.clone(), Findings::with(&settings.scripts).into());
        known.get_or_insert_with(compile).1.clone()
    }

    async fn summary_or_recording(&self, job: &JobRecord) -> Result<(Summary, Option<Recording>)> {
        if job.origin.is_none() {
            return Ok((self.summary(job).await?, None));
        }
        let (recording, job) = (self.recording(job.id).await?, job.clone());
        Ok(off_thread(move || {
            let run = imported::run_of(&recording, &job);
            let grid = Grid::doubling(run.seconds, points_for(&job) + 1, run.interval);
            (imported::summary(&recording, &job, grid), Some(recording))
        })
        .await)
    }

    async fn analyse(
        &self,
        Subject { record, view, mut dossiers }: Subject,
        summary: &Summary,
        recording: Option<&Recording>,
        scripts: Arc<Findings>,
    ) -> Result<(JobView, Vec<ScriptError>)> {
        dossiers.extend(self.dossiers(&record, usize::MAX).await?);
        let mut notes = self.annotations(record.id).await?;
        notes.retain(|note| {
            record.started_at.is_some_and(|start| start <= note.at)
                && record.ended_at.is_none_or(|end| note.at <= end)
        });
        let mut view = analysis::of(&record, view, summary, recording, (&mut dossiers, notes));
        let facts = analysis::facts(&mut view, summary, FEW_POINTS as usize);
        let (mut findings, failures) = off_thread(move || scripts.examine(&facts)).await;
        findings.retain(|one| !(record.id.is_reservation() && OF_JOBS_ALONE.contains(&&*one.kind)));
        view.analysis.get_or_insert_default().findings = findings;
        Ok((view, failures))
    }

    async fn with_findings(
        &self,
        job: Subject,
        summary: &Summary,
        recording: Option<&Recording>,
    ) -> Result<JobView> {
        let (view, failures) = self.analyse(job, summary, recording, self.findings()).await?;
        failures.iter().for_each(|error| tracing::warn!(job = %view.id, %error));
        Ok(view)
    }

    /// Fills in what history knows of a job: its metrics, its usage so far, and its findings.
    pub async fn describe(&self, job: Subject) -> Result<JobView> {
        let (summary, recording) = self.summary_or_recording(&job.record).await?;
        self.with_findings(job, &summary, recording.as_ref()).await
    }

    pub async fn try_script(
        &self,
        kind: &str,
        source: &str,
        job: Subject,
    ) -> Result<Vec<Finding>, Refusal> {
        let invalid = |error: ScriptError| Refusal::Invalid(error.to_string());
        let script = Findings::only(kind, source).map_err(invalid)?;
        let (summary, recording) = self.summary_or_recording(&job.record).await?;
        let (view, mut failures) =
            self.analyse(job, &summary, recording.as_ref(), script.into()).await?;
        failures.pop().map_or(Ok(view.findings().into()), |error| Err(invalid(error)))
    }

    /// Over the job's whole run, or over those of `seconds` that are within it.
    pub async fn profile(&self, job: Subject, seconds: Option<Range<i64>>) -> Result<Profile> {
        let (record, run) = (job.record.clone(), self.sampled_run(&job.record));
        let clamp = |second: i64| second.clamp(run.start - 1, run.end.max(run.start));
        let zoom = seconds
            .map(|seconds| clamp(seconds.start)..clamp(seconds.end))
            .filter(|zoom| !zoom.is_empty());
        let (seconds, points) = (zoom.clone().unwrap_or(run.clone()), points_for(&record));
        let is_in_reach = if zoom.is_some() {
            samples_in(&record, &seconds) <= MAX_ZOOM_SAMPLES
        } else {
            is_cheap(&record)
        };
        let mut fine = None;
        if record.origin.is_none() && is_in_reach {
            fine = Some(self.read_summary(&record, self.grid(seconds.clone(), points)).await?);
        }
        let (summary, recording) = match &fine {
            Some(fine) if zoom.is_none() && !record.state.is_finished() => (fine.clone(), None),
            _ => self.summary_or_recording(&record).await?,
        };
        let mut finest = if seconds.start < self.highest_floor() { u64::MAX } else { 1 };
        if let Some(recording) = &recording {
            let run = imported::run_of(recording, &record);
            let from =
                seconds.start - (seconds.start - run.seconds.start).rem_euclid(run.interval as i64);
            let grid = Grid::doubling(from..seconds.end, points, run.interval);
            (fine, finest) =
                (zoom.is_some().then(|| imported::summary(recording, &record, grid)), run.interval);
        }
        let job = self.with_findings(job, &summary, recording.as_ref()).await?;
        // The summary outlasts the samples and their rollups.
        let fine = fine.filter(|fine| fine.samples > 0 || summary.samples == 0);
        let caveat = summary.caveat_for(&fine.as_ref().unwrap_or(&summary).sketch);
        let mut sketch = fine.unwrap_or(summary).sketch;
        sketch.incomplete = caveat;
        zoom.iter().for_each(|zoom| sketch.crop(zoom.start, zoom.end));
        sketch.trim();
        Ok(Profile { job, has_finer: sketch.interval_seconds > finest, sketch })
    }
}
