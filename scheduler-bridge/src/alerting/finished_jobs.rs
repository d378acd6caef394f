//! Gives each newly assessed job to the reactions about finished jobs.

use std::collections::HashSet;

use anthill_collector::{Assessment, HistoryError};
use anthill_plugins::reactions::{FinishedJob, JobFacts, JobFinding};
use anthill_protocol::JobId;
use anthill_protocol::alert::{ActionOutcome, ActionRecord, Alert, AlertAction, AlertFilter};
use anthill_protocol::job::JobRecord;
use anthill_transport::blocking::run_blocking;

use super::alerts::Alerting;
use super::notifications::derived_id;

const MAX_JOBS_PER_SECOND: usize = 200;
const ALREADY_MAILED: &str = "the recipient has been told of another task of this array";

fn facts(job: &JobRecord, assessment: &Assessment) -> Option<JobFacts> {
    let ended_at = job.uncorrected_end().or(job.ended_at)?;
    let elapsed_seconds = job.elapsed_seconds(ended_at)?;
    let facts = JobFacts::of(job);
    let deadlocked = assessment.code.as_ref().map_or(0.0, |code| code.deadlocked_fraction);
    let findings = assessment.findings.iter().cloned().map(|it| JobFinding {
        kind: it.kind,
        severity: it.severity,
        message: it.message,
        advice: it.advice,
    });
    let finished = FinishedJob {
        state: job.state,
        ended_at,
        elapsed_seconds,
        cpu_seconds: job.usage.cpu_seconds.unwrap_or(f64::NAN) * f64::from(1.0 - deadlocked),
        cpu_seconds_allocated: f64::from(facts.cpus) * elapsed_seconds,
        application: assessment.command.clone(),
        findings: findings.collect(),
    };
    Some(JobFacts { finished: Some(finished), ..facts })
}

impl Alerting {
    /// Whether a stored alert of this reaction has e-mailed `to` about a task of the array, or will.
    async fn has_mailed(
        &self,
        reaction: &str,
        array: JobId,
        to: &str,
    ) -> Result<bool, HistoryError> {
        let email = AlertAction::Email(to.into());
        // An e-mail that was skipped as a repeat counts too, so the search ends at the newest alert.
        let is_evidence = move |record: &ActionRecord| {
            record.action == email
                && (matches!(record.outcome, ActionOutcome::Waiting | ActionOutcome::Done)
                    || record.detail.as_deref() == Some(ALREADY_MAILED))
        };
        let filter = AlertFilter {
            all: true,
            plugin: Some(reaction.into()),
            job: Some(array),
            last: Some(1),
            ..AlertFilter::default()
        };
        let found =
            self.history.alerts(filter, move |alert| alert.actions.iter().any(&is_evidence));
        Ok(!found.await?.is_empty())
    }

    /// Lets a reaction e-mail each recipient about only one task of an array.
    async fn skip_repeated_emails(&self, alerts: &mut [Alert]) -> Result<(), HistoryError> {
        let mut mailed = HashSet::new();
        for alert in alerts.iter_mut().filter(|alert| !alert.is_dry_run) {
            let Some(task) = alert.subject.job.filter(|job| job.index().is_some()) else {
                continue;
            };
            for record in &mut alert.actions {
                let AlertAction::Email(to) = &record.action else { continue };
                if !mailed.insert((alert.plugin.clone(), task.submission(), to.clone()))
                    || self.has_mailed(&alert.plugin, task.submission(), to).await?
                {
                    record.outcome = ActionOutcome::Skipped;
                    record.detail = Some(ALREADY_MAILED.into());
                }
            }
        }
        Ok(())
    }

    /// A collector that takes over sees some of the same jobs again. It raises no alert twice,
    /// because an alert's key depends only on the reaction and the job.
    pub(super) async fn react_to_finished_jobs(&self) -> Result<(), HistoryError> {
        let assessments = self.history.awaiting_reactions(MAX_JOBS_PER_SECOND).await?;
        if assessments.is_empty() {
            return Ok(());
        }
        let settings = self.mesh.settings();
        let reactions = settings.reactions.scripts.iter().filter_map(|(name, installed)| {
            let reaction = self.compiled_reactions.get(&settings.reactions, name)?;
            reaction
                .is_about_finished_jobs()
                .then(|| (name.clone(), reaction, installed.is_dry_run))
        });
        let reactions: Vec<_> = reactions.collect();
        let mut jobs = Vec::new();
        for assessment in assessments.iter().filter(|_| !reactions.is_empty()) {
            let job = self.history.job(assessment.job).await?;
            let job = job.filter(|job| assessment.is_current(job));
            jobs.extend(job.and_then(|job| facts(&job, assessment)).map(std::sync::Arc::new));
        }
        let alerts = run_blocking(move || {
            let pairs = jobs.iter().flat_map(|job| reactions.iter().map(move |it| (job, it)));
            let alerts = pairs.filter_map(|(job, (name, reaction, is_dry_run))| {
                let occurrence = derived_id(&format!("{name} {}", job.id));
                reaction.react_to_end(name, job.clone(), occurrence, *is_dry_run)
            });
            Vec::from_iter(alerts)
        });
        let mut alerts = self.history.unknown_alerts(alerts.await).await?;
        self.skip_repeated_emails(&mut alerts).await?;
        if !alerts.is_empty() {
            self.history.store_alerts(alerts).await?;
        }
        self.history.stop_awaiting_reactions(assessments).await
    }
}
