//! Builds the e-mails about a job's start, end or requeue, and about reservations.
//!
//! Each e-mail is sent as an alert's action, so it is retried and handed over between collectors
//! like any other action.

use std::collections::BTreeSet;
use std::fmt::Write;

use anthill_collector::HistoryError;
use anthill_protocol::alert::{
    self, ActionOutcome, ActionRecord, Alert, AlertAction, AlertState, JOB_ENDED, JobOwner,
    RESERVATION, is_valid_recipient,
};
use anthill_protocol::api::view::JobView;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobRecord;
use anthill_protocol::job::resources::{MailEvent, Resources};
use anthill_protocol::reservation::active::Violation;
use anthill_protocol::reservation::{ReservationView, ViolationRecord, format_local_time};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::{format_duration, format_size};
use anthill_protocol::{JobId, RandomId};
use anthill_scheduler::ReservationNotice;
use anthill_transport::blocking::run_blocking;
use jiff::{SignedDuration, Timestamp};

use super::alerts::Alerting;

/// How long an e-mail waits for the job's last samples, on which its findings depend.
const JOB_MAIL_DELAY: SignedDuration = SignedDuration::from_secs(2);
const MAX_JOB_MAILS_PER_SECOND: usize = 200;
/// A reminder that is this late, as after an outage, is not sent.
const MAX_REMINDER_DELAY: SignedDuration = SignedDuration::from_mins(15);
/// The most recipients of one alert. An alert is stored again after each of its e-mails is sent, so
/// further recipients go into further alerts.
const RECIPIENTS_PER_ALERT: usize = 100;

fn headline(job: &JobRecord, event: MailEvent) -> String {
    let news = match event {
        MailEvent::Begin => "has started".into(),
        MailEvent::Requeue => "has been requeued".into(),
        _ => format!("has ended: {}", job.state.to_string().replace('_', " ")),
    };
    format!("Job {} ({}) {news}", job.id, job.name.replace(char::is_control, " "))
}

/// Builds an alert that is already resolved and exists only to deliver a message.
pub(super) fn message_alert(
    plugin: &str,
    (job, owner): (Option<JobId>, JobOwner),
    (since, occurrence): (Timestamp, RandomId),
    message: String,
    to: impl Iterator<Item = String>,
) -> Alert {
    let actions = to.map(|to| ActionRecord {
        action: AlertAction::Email(to),
        on: AlertState::Resolved,
        outcome: ActionOutcome::Waiting,
        detail: None,
        at: Timestamp::now(),
    });
    Alert {
        occurrence,
        version: 0,
        plugin: plugin.into(),
        subject: alert::Subject { job, ..Default::default() },
        jobs: Vec::from_iter(job),
        owner: Some(owner),
        attempt: 0,
        nodes: Vec::new(),
        message,
        since,
        resolved_at: Some(since),
        is_dry_run: false,
        is_raised_by_agent: false,
        actions: actions.collect(),
    }
}

fn job_notification(job: &JobRecord, email: (MailEvent, u32), to: String) -> Alert {
    let owner = JobOwner { user: job.user.name.clone(), job_name: job.name.clone() };
    let key = job.email_alert_key(email);
    let message = headline(job, email.0);
    Alert {
        attempt: job.attempt,
        ..message_alert(JOB_ENDED, (Some(job.id), owner), key, message, [to].into_iter())
    }
}

fn is_worth_sending(due_at: Timestamp, now: Timestamp) -> bool {
    now.duration_since(due_at) < MAX_REMINDER_DELAY
}

fn reminder_text(reservation: &ReservationView, notice: ReservationNotice) -> String {
    let ReservationView { id, holder, .. } = reservation;
    let name = reservation.name.replace(char::is_control, " ");
    let nodes = reservation.nodes();
    let until = format_local_time(reservation.until);
    match notice {
        ReservationNotice::Starts => {
            format!(
                "Reservation {id} ({name}) of {nodes} starts at {}",
                format_local_time(reservation.from)
            )
        }
        ReservationNotice::Ends => format!("Reservation {id} ({name}) of {nodes} ends at {until}"),
        ReservationNotice::Released(why) => format!("Reservation {id} ({name}) is over: {why}"),
        ReservationNotice::Changed(why) => format!(
            "Reservation {id} ({name}) of {nodes} has been {why}, and now lasts from {} to {until}",
            format_local_time(reservation.from)
        ),
        ReservationNotice::Violation(ViolationRecord {
            kind: Violation::Overstay,
            user,
            node,
            ..
        }) => {
            format!(
                "{user} still has processes on {node}, though reservation {id} ended at {until}"
            )
        }
        ReservationNotice::Violation(ViolationRecord { user, node, .. }) => {
            format!("{user} is using {node}, which {holder} has booked until {until} ({id})")
        }
    }
}

/// An occurrence id that every collector derives identically from `mark`.
pub(super) fn derived_id(mark: &str) -> RandomId {
    let digest = ring::digest::digest(&ring::digest::SHA256, mark.as_bytes());
    RandomId(digest.as_ref().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes)))
}

/// Divides a reminder's recipients among alerts, with ids that every collector derives identically
/// from `mark`. There is always at least one batch, since the alerts page also shows the reminder.
fn recipient_batches(mark: &str, users: Vec<String>) -> Vec<(RandomId, Vec<String>)> {
    let RandomId(first_id) = derived_id(mark);
    let mut recipients = BTreeSet::from_iter(users);
    recipients.retain(|user| is_valid_recipient(user));
    let count = recipients.len().div_ceil(RECIPIENTS_PER_ALERT).max(1) as u64;
    let mut recipients = recipients.into_iter();
    let batch = |number| {
        (RandomId(first_id ^ number), recipients.by_ref().take(RECIPIENTS_PER_ALERT).collect())
    };
    (0..count).map(batch).collect()
}

fn mail_body(headline: String, job: &JobView) -> String {
    let facts = [
        ("Reason", job.reason.clone()),
        ("Exit code", job.exit_code.map(|code| code.to_string())),
        (
            "Tasks",
            job.array.map(|all| format!("{} completed, and {} did not", all.completed, all.failed)),
        ),
        ("Nodes", (!job.nodes.is_empty()).then(|| hosts::abbreviate(&job.nodes))),
        ("Run time", job.elapsed_seconds.map(format_duration)),
        ("CPU time", job.usage.cpu_seconds.map(format_duration)),
        ("Peak memory", job.usage.memory_peak_bytes.map(format_size)),
        ("Output", job.output.clone()),
    ];
    let mut text = format!("{headline}.\n\n");
    for (name, value) in facts {
        if let Some(value) = value {
            let _ = writeln!(text, "{name}: {value}");
        }
    }
    for finding in job.findings() {
        let _ = write!(
            text,
            "\nFinding ({}): {}\n{}\n",
            finding.severity, finding.message, finding.advice
        );
    }
    text
}

impl Alerting {
    async fn has_mail(&self) -> bool {
        let local = self.plugins.clone();
        run_blocking(move || local.has_mail()).await
    }

    /// Validates a job's mail recipient, and replaces `me` with the submitter.
    pub(crate) async fn validate_mail(
        &self,
        resources: &mut Resources,
        user: &str,
    ) -> Result<(), ApiError> {
        let has_mail = resources.mail.is_some() && self.has_mail().await;
        // Without a mail server, drop the recipient from a job in Slurm's dialect: Slurm accepts
        // such a job, and `sbatch` warns about it.
        resources.mail.take_if(|_| resources.slurm.is_some() && !has_mail);
        let Some(to) = &mut resources.mail else { return Ok(()) };
        if to.eq_ignore_ascii_case("me") {
            *to = user.into();
        }
        if !is_valid_recipient(to) {
            return Err(ApiError::Invalid(format!(
                "{to:.100?} is not an e-mail address or a user's name"
            )));
        }
        if !has_mail {
            let name = self.mesh.own_name();
            return Err(ApiError::Invalid(format!(
                "{name} has no mail server, so leave out --mail"
            )));
        }
        Ok(())
    }

    /// Builds the notifications that are due for jobs whose owners asked for e-mail.
    pub(crate) async fn notices(&self) -> Result<Vec<Alert>, HistoryError> {
        let mut notices = Vec::new();
        for (id, occurrence) in
            self.history.awaiting_mail().await?.into_iter().take(MAX_JOB_MAILS_PER_SECOND)
        {
            let Some(job) = self.history.job(id).await? else { continue };
            let is_due = |email: &(MailEvent, u32)| {
                let (since, own) = job.email_alert_key(*email);
                own == occurrence && Timestamp::now().duration_since(since).abs() >= JOB_MAIL_DELAY
            };
            let due = job.due_emails().into_iter().find(is_due).zip(job.resources.mail.clone());
            notices.extend(due.map(|(email, to)| job_notification(&job, email, to)));
        }
        Ok(notices)
    }

    /// Builds the reservation notifications that are due. Each goes to the reservation's users, or
    /// to the user who violated it.
    pub(crate) async fn reminders(&self) -> Result<Vec<Alert>, HistoryError> {
        let now = Timestamp::now();
        let due: Vec<Alert> = {
            let scheduler = self.consensus.scheduler();
            let fresh =
                scheduler.notices(now).into_iter().filter(|(_, at, _)| is_worth_sending(*at, now));
            let alerts = fresh.flat_map(|(one, since, notice)| {
                let view = one.view();
                let mut to = scheduler.reservation_members(one).cloned().collect::<Vec<_>>();
                let mut mark = format!("{} {since}", one.id);
                if let ReservationNotice::Violation(ViolationRecord { user, node, .. }) = notice {
                    to = vec![user.clone()];
                    mark = format!("{mark} {user} {node}");
                }
                let owner = JobOwner { user: to[0].clone(), job_name: view.name.clone() };
                let message = reminder_text(&view, notice);
                recipient_batches(&mark, to).into_iter().map(move |(occurrence, to)| {
                    let subject = (Some(one.id), owner.clone());
                    message_alert(
                        RESERVATION,
                        subject,
                        (since, occurrence),
                        message.clone(),
                        to.into_iter(),
                    )
                })
            });
            alerts.collect()
        };
        let mut new = if due.is_empty() { due } else { self.history.unknown_alerts(due).await? };
        if !new.is_empty() && !self.has_mail().await {
            for alert in new.iter_mut() {
                alert.actions.clear();
            }
        }
        Ok(new)
    }

    /// Builds the body of the e-mail about a job.
    pub(crate) async fn job_mail_text(&self, id: JobId, alert: &Alert) -> Option<String> {
        let record = self.history.job(id).await.ok()??;
        let headline = alert.message.clone();
        let view = self.views.recorded_view(&record);
        if record.ended_at != Some(alert.since) {
            return Some(format!("{headline}.\n"));
        }
        let stacks = self.profiles.stacks.stored(&record).await.ok().flatten();
        // The e-mail may name functions and files, because the job's owner chose its recipient.
        let input = self.views.finished_input(record, stacks);
        let described = self.profiles.describe(input).await;
        Some(mail_body(headline, &described.unwrap_or(view)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_100_recipients_a_reminder_takes_more_alerts_and_leaves_nobody_out() {
        for (count, alerts) in [(0, 1), (100, 1), (101, 2), (1001, 11)] {
            let users = Vec::from_iter((0..count).map(|number| format!("u{number:04}")));
            let (ids, recipients): (BTreeSet<_>, Vec<_>) =
                recipient_batches("r1", users.clone()).into_iter().unzip();
            assert_eq!((ids.len(), recipients.concat()), (alerts, users));
        }
    }

    #[test]
    fn a_reminder_is_sent_until_it_is_15_minutes_late() {
        let is_sent = |second| {
            is_worth_sending(Timestamp::UNIX_EPOCH, Timestamp::from_second(second).unwrap())
        };
        assert_eq!([899, 900].map(is_sent), [true, false]);
    }
}
