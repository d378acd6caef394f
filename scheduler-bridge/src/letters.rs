//! The e-mail at a job's end, or its start or requeue. It goes as an alert's action, and so is retried and handed over alike.

use std::fmt::Write;

use anthill_collector::{HistoryError, Subject};
use anthill_protocol::alert::{
    self, Action, Alert, AlertState, Deed, DeedOutcome, JOB_ENDED, Owner, is_recipient,
};
use anthill_protocol::job::JobRecord;
use anthill_protocol::request::Refusal;
use anthill_protocol::resources::Occasion;
use anthill_protocol::units::{format_duration, format_size};
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, hosts};
use jiff::{SignedDuration, Timestamp};

use crate::Bridge;

/// For the last samples, on which findings rest.
const DELAY: SignedDuration = SignedDuration::from_secs(2);
const PER_SECOND: usize = 200;

fn headline(job: &JobRecord, occasion: Occasion) -> String {
    let news = match occasion {
        Occasion::Begin => "has started".into(),
        Occasion::Requeue => "has been requeued".into(),
        _ => format!("has ended: {}", job.state.to_string().replace('_', " ")),
    };
    format!("Job {} ({}) {news}", job.id, job.name.replace(char::is_control, " "))
}

fn notice(job: &JobRecord, letter: (Occasion, u32), to: String) -> Alert {
    let (since, spell) = job.letter_key(letter);
    let deed = Deed {
        action: Action::Email(to),
        on: AlertState::Resolved,
        outcome: DeedOutcome::Waiting,
        detail: None,
        at: Timestamp::now(),
    };
    Alert {
        spell,
        version: 0,
        plugin: JOB_ENDED.into(),
        subject: alert::Subject { job: Some(job.id), ..Default::default() },
        jobs: vec![job.id],
        owner: Some(Owner { user: job.user.name.clone(), job_name: job.name.clone() }),
        attempt: job.attempt,
        nodes: Vec::new(),
        message: headline(job, letter.0),
        since,
        resolved_at: Some(since),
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

    /// For the jobs whose owners have asked.
    pub(crate) async fn notices(&self) -> Result<Vec<Alert>, HistoryError> {
        let mut notices = Vec::new();
        for (id, spell) in self.history.awaiting_mail().await?.into_iter().take(PER_SECOND) {
            let Some(job) = self.history.job(id).await? else { continue };
            let is_due = |letter: &(Occasion, u32)| {
                let (since, own) = job.letter_key(*letter);
                own == spell && Timestamp::now().duration_since(since).abs() >= DELAY
            };
            let due = job.letters().into_iter().find(is_due).zip(job.resources.mail.clone());
            notices.extend(due.map(|(letter, to)| notice(&job, letter, to)));
        }
        Ok(notices)
    }

    pub(crate) async fn letter(&self, id: JobId, alert: &Alert) -> Option<String> {
        let record = self.history.job(id).await.ok()??;
        let (headline, view) = (alert.message.clone(), self.recorded_view(&record));
        if record.ended_at != Some(alert.since) {
            return Some(format!("{headline}.\n"));
        }
        let described = self
            .history
            .describe(Subject { record, view: view.clone(), dossiers: Vec::new() })
            .await;
        Some(body(headline, &described.unwrap_or(view)))
    }
}
