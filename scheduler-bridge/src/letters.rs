//! The e-mail at a job's end, start or requeue, and about reservations. It goes as an alert's action,
//! and so is retried and handed over alike.

use std::collections::BTreeSet;
use std::fmt::Write;

use anthill_collector::{HistoryError, Subject};
use anthill_protocol::alert::{
    self, Action, Alert, AlertState, Deed, DeedOutcome, JOB_ENDED, Owner, RESERVATION, is_recipient,
};
use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::JobRecord;
use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::{Intrusion, ReservationView, clock_time};
use anthill_protocol::resources::{Occasion, Resources};
use anthill_protocol::tenancy::Trespass;
use anthill_protocol::units::{format_duration, format_size};
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId, hosts};
use anthill_scheduler::Notice;
use jiff::{SignedDuration, Timestamp};

use crate::Bridge;

/// For the last samples, on which findings rest.
const DELAY: SignedDuration = SignedDuration::from_secs(2);
const PER_SECOND: usize = 200;
/// After an outage, a reminder that is so late is not sent.
const STALE: SignedDuration = SignedDuration::from_mins(15);
/// An alert is stored again as each of its e-mails is sent, so more recipients get further alerts.
const RECIPIENTS_PER_ALERT: usize = 100;

fn headline(job: &JobRecord, occasion: Occasion) -> String {
    let news = match occasion {
        Occasion::Begin => "has started".into(),
        Occasion::Requeue => "has been requeued".into(),
        _ => format!("has ended: {}", job.state.to_string().replace('_', " ")),
    };
    format!("Job {} ({}) {news}", job.id, job.name.replace(char::is_control, " "))
}

/// An alert that is over at once, and only carries a message.
fn carrier(
    plugin: &str,
    (id, owner): (JobId, Owner),
    (since, spell): (Timestamp, RandomId),
    message: String,
    to: impl Iterator<Item = String>,
) -> Alert {
    let deeds = to.map(|to| Deed {
        action: Action::Email(to),
        on: AlertState::Resolved,
        outcome: DeedOutcome::Waiting,
        detail: None,
        at: Timestamp::now(),
    });
    Alert {
        spell,
        version: 0,
        plugin: plugin.into(),
        subject: alert::Subject { job: Some(id), ..Default::default() },
        jobs: vec![id],
        owner: Some(owner),
        attempt: 0,
        nodes: Vec::new(),
        message,
        since,
        resolved_at: Some(since),
        is_dry_run: false,
        is_agents: false,
        deeds: deeds.collect(),
    }
}

fn notice(job: &JobRecord, letter: (Occasion, u32), to: String) -> Alert {
    let owner = Owner { user: job.user.name.clone(), job_name: job.name.clone() };
    let (key, message) = (job.letter_key(letter), headline(job, letter.0));
    Alert {
        attempt: job.attempt,
        ..carrier(JOB_ENDED, (job.id, owner), key, message, [to].into_iter())
    }
}

fn is_worth_sending(due_at: Timestamp, now: Timestamp) -> bool {
    now.duration_since(due_at) < STALE
}

fn reminder(of: &ReservationView, notice: Notice) -> String {
    let ReservationView { id, holder, .. } = of;
    let (name, nodes, until) =
        (of.name.replace(char::is_control, " "), of.nodes(), clock_time(of.until));
    match notice {
        Notice::Starts => {
            format!("Reservation {id} ({name}) of {nodes} starts at {}", clock_time(of.from))
        }
        Notice::Ends => format!("Reservation {id} ({name}) of {nodes} ends at {until}"),
        Notice::Released(why) => format!("Reservation {id} ({name}) is over: {why}"),
        Notice::Changed(why) => format!(
            "Reservation {id} ({name}) of {nodes} has been {why}, and now lasts from {} to {until}",
            clock_time(of.from)
        ),
        Notice::Trespass(Intrusion { kind: Trespass::Overstay, user, node, .. }) => {
            format!("{user} is still at work on {node}, though reservation {id} ended at {until}")
        }
        Notice::Trespass(Intrusion { user, node, .. }) => {
            format!("{user} is using {node}, which {holder} has booked until {until} ({id})")
        }
    }
}

/// Divides a reminder's recipients among alerts, each with an id that every collector derives alike
/// from `mark`. There is always one, since the alerts page shows the reminder too.
fn batches(mark: &str, users: Vec<String>) -> Vec<(RandomId, Vec<String>)> {
    let digest = ring::digest::digest(&ring::digest::SHA256, mark.as_bytes());
    let first_id = digest.as_ref().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    let mut recipients = BTreeSet::from_iter(users);
    recipients.retain(|user| is_recipient(user));
    let count = recipients.len().div_ceil(RECIPIENTS_PER_ALERT).max(1) as u64;
    let mut recipients = recipients.into_iter();
    let batch = |number| {
        (RandomId(first_id ^ number), recipients.by_ref().take(RECIPIENTS_PER_ALERT).collect())
    };
    (0..count).map(batch).collect()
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
    async fn has_mail(&self) -> bool {
        let local = self.local.clone();
        off_thread(move || local.has_mail()).await
    }

    /// Makes `me` the submitter.
    pub(crate) async fn vet_mail(
        &self,
        resources: &mut Resources,
        user: &str,
    ) -> Result<(), Refusal> {
        let has_mail = resources.mail.is_some() && self.has_mail().await;
        // Slurm takes such a job, and `sbatch` warns.
        resources.mail.take_if(|_| resources.slurm.is_some() && !has_mail);
        let Some(to) = &mut resources.mail else { return Ok(()) };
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
        has_mail.then_some(()).ok_or_else(unset)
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

    /// Each goes to a reservation's people, or to whoever has trespassed on it.
    pub(crate) async fn reminders(&self) -> Result<Vec<Alert>, HistoryError> {
        let now = Timestamp::now();
        let due: Vec<Alert> = {
            let scheduler = self.decisions.scheduler();
            let fresh =
                scheduler.notices(now).into_iter().filter(|(_, at, _)| is_worth_sending(*at, now));
            let alerts = fresh.flat_map(|(one, since, notice)| {
                let (view, mut to) =
                    (one.view(), scheduler.tenants(one).cloned().collect::<Vec<_>>());
                let mut mark = format!("{} {since}", one.id);
                if let Notice::Trespass(Intrusion { user, node, .. }) = notice {
                    (to, mark) = (vec![user.clone()], format!("{mark} {user} {node}"));
                }
                let owner = Owner { user: to[0].clone(), job_name: view.name.clone() };
                let message = reminder(&view, notice);
                batches(&mark, to).into_iter().map(move |(spell, to)| {
                    let subject = (one.id, owner.clone());
                    carrier(RESERVATION, subject, (since, spell), message.clone(), to.into_iter())
                })
            });
            alerts.collect()
        };
        let mut new = if due.is_empty() { due } else { self.history.unknown_alerts(due).await? };
        if !new.is_empty() && !self.has_mail().await {
            new.iter_mut().for_each(|alert| alert.deeds.clear());
        }
        Ok(new)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_100_recipients_a_reminder_takes_more_alerts_and_leaves_nobody_out() {
        for (count, alerts) in [(0, 1), (100, 1), (101, 2), (1001, 11)] {
            let users = Vec::from_iter((0..count).map(|number| format!("u{number:04}")));
            let (ids, recipients): (BTreeSet<_>, Vec<_>) =
                batches("r1", users.clone()).into_iter().unzip();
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
