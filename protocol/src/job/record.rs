//! A job's record, which is all that history knows of it besides its samples and papers.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ArrayCounts, JobState, Program, RESUMED, SUSPENDED, Share, Tier, Usage};
use crate::dossier::Moment;
use crate::import::Origin;
use crate::pattern::Blanks;
use crate::placement::Placement;
use crate::resources::{Occasion, Resources};
use crate::{AttemptId, JobId, Name, RandomId, Revision, User};

/// A job's whole state, without its script and environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    /// The decision that last changed it. Readers keep the highest.
    pub revision: Revision,
    pub name: String,
    pub user: User,
    pub resources: Arc<Resources>,
    /// The tasks of an array share one copy of each of these two.
    pub command: Arc<str>,
    pub folder: Arc<str>,
    pub output: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errors: Option<String>,
    pub state: JobState,
    /// Zero until it first starts.
    pub attempt: u32,
    /// The first is where its script runs.
    pub shares: Vec<Share>,
    /// What it was given, within the range that it asked for.
    pub cpus_per_task: u32,
    /// An array has a record of its own, which sums up its tasks' and is left out of lists.
    pub array: Option<ArrayCounts>,
    pub containment: Option<Tier>,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// Not counting a suspension that is still going on.
    pub suspended_ms: i64,
    pub usage: Usage,
    /// The latest things that were done to this attempt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Moment>,
    /// The attempts that ran before this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Stint>,
    /// For an imported job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Box<Origin>>,
    /// For a job that Slurm runs and we follow: its id as Slurm shows it, such as `12_3`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm_id: Option<String>,
    /// For a reservation: the CPU time that jobs in it have held, which counts as theirs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lent_cpu_ms: Option<i64>,
    /// Of its last attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Box<Placement>>,
}

/// What an attempt held and used before it was requeued.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stint {
    pub started_at: Timestamp,
    pub ended_at: Timestamp,
    pub suspended_ms: i64,
    pub shares: Vec<Share>,
}

impl JobRecord {
    /// A job that waits, with nothing else known of it.
    pub fn new(id: JobId, user: User, resources: Arc<Resources>, submitted_at: Timestamp) -> Self {
        Self {
            id,
            revision: Revision::default(),
            name: String::new(),
            user,
            command: Arc::default(),
            folder: Arc::default(),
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
            earlier: Vec::new(),
            origin: None,
            slurm_id: None,
            lent_cpu_ms: None,
            placement: None,
        }
    }

    /// Whether its exit code stands for a signal.
    pub fn was_signalled(&self) -> bool {
        let first = self.shares.first().and_then(|share| share.outcome.as_ref());
        first.is_some_and(|end| end.was_signalled)
    }

    pub fn is_followed(&self) -> bool {
        self.slurm_id.is_some()
    }

    /// Whether agents only measure its processes, and neither start nor stop them.
    pub fn is_watched(&self) -> bool {
        self.is_followed() || self.id.is_reservation()
    }

    /// For a task of one of Slurm's arrays, the id that its users know it by.
    pub fn alias(&self) -> Option<JobId> {
        self.slurm_id.as_ref()?.parse().ok().filter(|alias| *alias != self.id)
    }

    /// Gives it the paths of its logs, which may depend on its first node.
    pub fn name_files(&mut self, program: &Program) {
        let blanks = Blanks {
            slurm: self.resources.slurm.as_deref(),
            name: &self.name,
            user: &self.user.name,
            node: self.shares.first().map(|share| (&share.node, 0)),
            ..Blanks::of(self.id)
        };
        let path = |pattern: &Option<String>| {
            let path = Path::new(&program.folder).join(blanks.fill(pattern.as_ref()?));
            Some(path.to_string_lossy().into_owned())
        };
        (self.output, self.errors) = (path(&program.output), path(&program.errors));
    }

    /// The attempts before this one and this one, for a job that is run again after its end.
    pub fn stints(&self) -> Vec<Stint> {
        let last = self.started_at.zip(self.ended_at).map(|(started_at, ended_at)| Stint {
            started_at,
            ended_at,
            suspended_ms: self.suspended_ms,
            shares: self.shares.clone(),
        });
        self.earlier.iter().cloned().chain(last).collect()
    }

    /// The e-mail that is due, each with its attempt. Only an end has none.
    pub fn letters(&self) -> Vec<(Occasion, u32)> {
        let Resources { mail, mail_on, .. } = &*self.resources;
        let wants = |occasion| mail_on.contains(&occasion);
        let is_the_unit = match wants(Occasion::ArrayTasks) {
            true => self.array.is_none(),
            false => self.id.index().is_none(),
        };
        if mail.is_none() || !is_the_unit {
            return Vec::new();
        }
        let has_failed = !matches!(self.state, JobState::Completed | JobState::Cancelled);
        let tells_end = mail_on.is_empty()
            || wants(Occasion::End)
            || wants(Occasion::Fail) && has_failed
            || wants(Occasion::Timeout) && self.state == JobState::Timeout;
        let requeues = self.earlier.len() as u32;
        let starts = (1..=requeues + u32::from(self.started_at.is_some()))
            .filter(|_| wants(Occasion::Begin))
            .map(|attempt| (Occasion::Begin, attempt));
        let requeues = (1..=requeues).filter(|_| wants(Occasion::Requeue));
        let end = (self.state.is_finished() && tells_end).then_some((Occasion::End, 0));
        starts.chain(requeues.map(|attempt| (Occasion::Requeue, attempt))).chain(end).collect()
    }

    /// The time and the spell of a letter's alert, which are the same whoever makes it.
    pub fn letter_key(&self, (occasion, attempt): (Occasion, u32)) -> (Timestamp, RandomId) {
        match self.ended_at.filter(|_| occasion == Occasion::End) {
            Some(end) => (end, RandomId(self.id.key())),
            None => {
                let mark = u64::from(attempt) << 1 | u64::from(occasion == Occasion::Begin);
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

    /// When each began and ended, as far as its events go back.
    pub fn suspensions(&self) -> Vec<(Timestamp, Option<Timestamp>)> {
        let mut all = Vec::new();
        for Moment { label, at, .. } in &self.events {
            match (&**label, all.last_mut()) {
                (SUSPENDED, _) => all.push((*at, None)),
                (RESUMED, Some((_, end))) => *end = Some(*at),
                _ => {}
            }
        }
        all
    }

    /// The start of a suspension that is still going on.
    pub fn suspended_at(&self) -> Option<Timestamp> {
        (self.state == JobState::Suspended).then(|| Some(self.suspensions().pop()?.0))?
    }

    pub fn elapsed_seconds(&self, now: Timestamp) -> Option<f64> {
        let elapsed =
            self.ended_at.or(self.suspended_at()).unwrap_or(now).duration_since(self.started_at?);
        Some((elapsed.as_millis() as i64 - self.suspended_ms).max(0) as f64 / 1000.0)
    }
}
