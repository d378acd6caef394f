//! The e-mail at a job's end. It goes as an alert's action, and so is retried and handed over alike.

use std::fmt::Write;

use anthill_collector::{HistoryError, Subject};
use anthill_protocol::alert::{
    self, Action, Alert, AlertState, Deed, DeedOutcome, JOB_ENDED, Owner, is_recipient,
};
use anthill_protocol::job::JobRecord;
use anthill_protocol::request::Refusal;
use anthill_protocol::units::{format_duration, format_size};
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId, hosts};
use jiff::{SignedDuration, Timestamp};

use crate::Bridge;

/// For the last samples, on which findings rest.
const DELAY: SignedDuration = SignedDuration::from_secs(2);
const PER_SECOND: usize = 200;

fn headline(job: &JobRecord) -> String {
    format!(
        "Job {} ({}) has ended: {}",
        job.id,
        job.name.replace(char::is_control, " "),
        job.state.to_string().replace('_', " ")
    )
}

fn notice(job: &JobRecord, ended_at: Timestamp, to: String) -> Alert {
    let deed = Deed {
        action: Action::Email(to),
        on: AlertState::Resolved,
        outcome: DeedOutcome::Waiting,
        detail: None,
        at: Timestamp::now(),
    };
    Alert {
        spell: RandomId(job.id.key()),
        version: 0,
        plugin: JOB_ENDED.into(),
        subject: alert::Subject { job: Some(job.id), ..Default::default() },
        jobs: vec![job.id],
        owner: Some(Owner { user: job.user.name.clone(), job_name: job.name.clone() }),
        attempt: job.attempt,
        nodes: Vec::new(),
        message: headline(job),
        since: ended_at,
        resolved_at: Some(ended_at),
        is_dry_run: false,
        is_agents: false,
        deeds: vec![deed],
    }
}

fn body(headline: String, job: &JobView) -> String {
    let facts = [
        ("Reason", job.reason.clone()),
        ("Exit code", job.exit_code.map(|code| code.to_string())),
        (
            "Tasks",
            job.array.map(|all| format!("{} completed, and {} not", all.completed, all.failed)),
        ),
        ("Nodes", (!job.nodes.is_empty()).then(|| hosts::brief(&job.nodes))),
        ("Run time", job.elapsed_seconds.map(format_duration)),
        ("CPU time", job.usage.cpu_seconds.map(format_duration)),
        ("Peak memory", job.usage.memory_peak_bytes.map(format_size)),
        ("Output", job.output.clone()),
    ];
    let mut text = format!("{headline}.\n\n");
    facts
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .for_each(|(name, value)| _ = writeln!(text, "{name}: {value}"));
    for finding in job.findings() {
        let _ = write!(
            text,
            "\nFinding ({}): {}\n{}\n",
            finding.severity, finding.message, finding.advice
        );
    }
    text
}

impl Bridge {
    /// Makes `me` the submitter.
    pub(crate) fn vet_mail(&self, to: &mut String, user: &str) -> Result<(), Refusal> {
        if to.eq_ignore_ascii_case("me") {
            *to = user.into();
        }
        if !is_recipient(to) {
            return Err(Refusal::Invalid(format!(
                "{to:.100?} is not an e-mail address or a user's name"
            )));
        }
        let unset =
            || Refusal::Invalid(format!("{} has no mail server, so leave out --mail", self.us()));
        self.local.has_mail().then_some(()).ok_or_else(unset)
    }

    /// For the jobs that have ended, and whose owners have asked.
    pub(crate) async fn notices(&self) -> Result<Vec<Alert>, HistoryError> {
        let mut notices = Vec::new();
        for id in self.history.awaiting_mail().await?.into_iter().take(PER_SECOND) {
            let Some(job) = self.history.job(id).await? else { continue };
            let is_due = |end: &Timestamp| Timestamp::now().duration_since(*end).abs() >= DELAY;
            notices.extend(
                job.ended_at
                    .filter(is_due)
                    .zip(job.resources.mail.clone())
                    .map(|(end, to)| notice(&job, end, to)),
            );
        }
        Ok(notices)
    }

    pub(crate) async fn letter(&self, id: JobId) -> Option<String> {
        let record = self.history.job(id).await.ok()??;
        let (headline, view) = (headline(&record), self.recorded_view(&record));
        let described = self
            .history
            .describe(Subject { record, view: view.clone(), dossiers: Vec::new() })
            .await;
        Some(body(headline, &described.unwrap_or(view)))
    }
}
