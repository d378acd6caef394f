//! A job's record: everything that history stores about a job, apart from its samples and job
//! blobs.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::attempt_profile::TimelineEvent;
use super::clock_step::ClockStep;
use super::pattern::PatternVars;
use super::placement::Placement;
use super::resources::{MailEvent, Resources};
use super::{
    ArrayCounts, ContainmentTier, JobState, NodeShare, Program, RESUMED, SUSPENDED, Usage,
};
use crate::ids::{AttemptId, JobId, Name, RandomId, Revision, User};

/// A job's whole state, without its script and environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    /// The revision of the command that last changed the record. Of two copies, readers keep the
    /// higher.
    pub revision: Revision,
    pub name: String,
    pub user: User,
    pub resources: Arc<Resources>,
    /// The command line. The tasks of an array share one copy of this and of `dir`.
    pub command: Arc<str>,
    #[serde(rename = "folder")]
    pub dir: Arc<str>,
    pub output: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errors: Option<String>,
    pub state: JobState,
    /// The current attempt's number, which is zero until the job first starts.
    pub attempt: u32,
    /// The job's part on each of its nodes. The script runs on the first.
    pub shares: Vec<NodeShare>,
    /// The CPUs per task that the job was given, within the range that it asked for.
    pub cpus_per_task: u32,
    /// Set on an array's own record, which summarises its tasks and is left out of job lists.
    pub array: Option<ArrayCounts>,
    pub containment: Option<ContainmentTier>,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// Time spent suspended, not counting a suspension that is still in progress.
    pub suspended_ms: i64,
    pub usage: Usage,
    /// The most recent events of this attempt, such as suspensions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<TimelineEvent>,
    /// The most recent updates since the job was submitted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<TimelineEvent>,
    /// The attempts that ran before this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "earlier")]
    pub past_attempts: Vec<PastAttempt>,
    /// Where the job ran, if it was imported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Box<Origin>>,
    /// For an external job that Slurm runs: its id as Slurm shows it, such as `12_3`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm_id: Option<String>,
    /// For a reservation: the CPU time allocated to jobs inside it, which is charged to those jobs
    /// instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lent_cpu_ms: Option<i64>,
    /// Each node's clock steps during this attempt, in order of time.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub clock_steps: BTreeMap<Name, Vec<ClockStep>>,
    /// Why the last attempt was placed where it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Box<Placement>>,
}

/// What an attempt held and used before it was requeued.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PastAttempt {
    pub started_at: Timestamp,
    pub ended_at: Timestamp,
    pub suspended_ms: i64,
    pub shares: Vec<NodeShare>,
}

impl JobRecord {
    /// Creates the record of a pending job, with every other field empty.
    pub fn new(id: JobId, user: User, resources: Arc<Resources>, submitted_at: Timestamp) -> Self {
        Self {
            id,
            revision: Revision::default(),
            name: String::new(),
            user,
            command: Arc::default(),
            dir: Arc::default(),
            output: None,
            errors: None,
            state: JobState::Pending,
            attempt: 0,
            shares: Vec::new(),
            cpus_per_task: resources.counted_cpus(),
            resources,
            array: None,
            containment: None,
            exit_code: None,
            reason: None,
            submitted_at,
            started_at: None,
            ended_at: None,
            suspended_ms: 0,
            usage: Usage::default(),
            events: Vec::new(),
            changes: Vec::new(),
            past_attempts: Vec::new(),
            origin: None,
            slurm_id: None,
            lent_cpu_ms: None,
            clock_steps: BTreeMap::new(),
            placement: None,
        }
    }

    /// Whether the exit code represents a signal.
    pub fn was_signalled(&self) -> bool {
        let first = self.shares.first().and_then(|share| share.outcome.as_ref());
        first.is_some_and(|end| end.was_signalled)
    }

    /// If history has moved a lost job's end back to its last sample, the end that was recorded
    /// first.
    pub fn uncorrected_end(&self) -> Option<Timestamp> {
        let first = self.shares.first()?.outcome.as_ref()?;
        (first.is_lost() && self.ended_at? < first.ended_at).then_some(first.ended_at)
    }

    /// A copy that ends at [`Self::uncorrected_end`], so that it spans every sample that the job's
    /// nodes may yet deliver.
    pub fn with_uncorrected_end(&self) -> Self {
        let noticed = self.uncorrected_end().filter(|_| !self.is_external());
        Self { ended_at: noticed.or(self.ended_at), ..self.clone() }
    }

    pub fn is_slurm_job(&self) -> bool {
        self.slurm_id.is_some()
    }

    /// Whether this is an external job, whose processes agents measure but neither start nor stop.
    pub fn is_external(&self) -> bool {
        self.is_slurm_job() || self.id.is_reservation()
    }

    /// For a task of a Slurm array, the id that Slurm's users know it by.
    pub fn alias(&self) -> Option<JobId> {
        self.slurm_id.as_ref()?.parse().ok().filter(|alias| *alias != self.id)
    }

    /// Sets the paths of the job's logs from its file name patterns, which may refer to its first
    /// node.
    pub fn set_log_paths(&mut self, program: &Program) {
        let vars = PatternVars {
            slurm: self.resources.slurm.as_deref(),
            name: &self.name,
            user: &self.user.name,
            node: self.shares.first().map(|share| (&share.node, 0)),
            ..PatternVars::for_job(self.id)
        };
        let path = |pattern: &Option<String>| {
            let path = Path::new(&program.dir).join(vars.expand(pattern.as_ref()?));
            Some(path.to_string_lossy().into_owned())
        };
        self.output = path(&program.output);
        self.errors = path(&program.errors);
    }

    /// All attempts up to and including this one, for use when a finished job is run again.
    pub fn all_attempts(&self) -> Vec<PastAttempt> {
        let last = self.started_at.zip(self.ended_at).map(|(started_at, ended_at)| PastAttempt {
            started_at,
            ended_at,
            suspended_ms: self.suspended_ms,
            shares: self.shares.clone(),
        });
        self.past_attempts.iter().cloned().chain(last).collect()
    }

    /// The e-mails that are due so far, each with its attempt number. The e-mail for the job's end
    /// has attempt 0.
    pub fn due_emails(&self) -> Vec<(MailEvent, u32)> {
        let Resources { mail, mail_on, .. } = &*self.resources;
        let wants = |event| mail_on.contains(&event);
        let is_mail_subject = match wants(MailEvent::ArrayTasks) {
            true => self.array.is_none(),
            false => self.id.index().is_none(),
        };
        if mail.is_none() || !is_mail_subject {
            return Vec::new();
        }
        let has_failed = !matches!(self.state, JobState::Completed | JobState::Cancelled);
        let mails_end = mail_on.is_empty()
            || wants(MailEvent::End)
            || wants(MailEvent::Fail) && has_failed
            || wants(MailEvent::Timeout) && self.state == JobState::Timeout;
        let requeues = self.past_attempts.len() as u32;
        let starts = (1..=requeues + u32::from(self.started_at.is_some()))
            .filter(|_| wants(MailEvent::Begin))
            .map(|attempt| (MailEvent::Begin, attempt));
        let requeues = (1..=requeues).filter(|_| wants(MailEvent::Requeue));
        let end = (self.state.is_finished() && mails_end).then_some((MailEvent::End, 0));
        starts.chain(requeues.map(|attempt| (MailEvent::Requeue, attempt))).chain(end).collect()
    }

    /// The time and occurrence id of the built-in alert that sends one of the job's e-mails. Both
    /// depend only on the record, so every collector creates the same alert and the e-mail is sent
    /// once.
    pub fn email_alert_key(&self, (event, attempt): (MailEvent, u32)) -> (Timestamp, RandomId) {
        match self.uncorrected_end().or(self.ended_at).filter(|_| event == MailEvent::End) {
            Some(end) => (end, RandomId(self.id.key())),
            None => {
                let mark = u64::from(attempt) << 1 | u64::from(event == MailEvent::Begin);
                (self.submitted_at, RandomId(self.id.key() ^ mark.reverse_bits()))
            }
        }
    }

    pub fn nodes(&self) -> Vec<Name> {
        self.shares.iter().map(|share| share.node.clone()).collect()
    }

    pub fn attempt_id(&self) -> AttemptId {
        AttemptId { job: self.id, number: self.attempt }
    }

    /// The start and end of each suspension that is still recorded in `events`.
    pub fn suspensions(&self) -> Vec<(Timestamp, Option<Timestamp>)> {
        let mut all = Vec::new();
        for TimelineEvent { label, at, .. } in &self.events {
            match (&**label, all.last_mut()) {
                (SUSPENDED, _) => all.push((*at, None)),
                (RESUMED, Some((_, end))) => *end = Some(*at),
                _ => {}
            }
        }
        all
    }

    /// The start of the current suspension, if the job is suspended.
    pub fn suspended_at(&self) -> Option<Timestamp> {
        (self.state == JobState::Suspended).then(|| Some(self.suspensions().pop()?.0))?
    }

    pub fn elapsed_seconds(&self, now: Timestamp) -> Option<f64> {
        let elapsed =
            self.ended_at.or(self.suspended_at()).unwrap_or(now).duration_since(self.started_at?);
        Some((elapsed.as_millis() as i64 - self.suspended_ms).max(0) as f64 / 1000.0)
    }
}

/// The job's identity on the cluster where it ran. Together with its start time, this identifies
/// the job uniquely.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub cluster: String,
    pub sub_cluster: Option<String>,
    pub job: u64,
}
