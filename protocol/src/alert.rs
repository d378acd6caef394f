//! Reactions as the settings hold them, and the alerts that they raise.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::listing::AlertCursor;
use crate::{JobId, Name, RandomId, Rfc3339, hosts};

/// What stands for the plugin in the alert that carries the e-mail at a job's end.
pub const JOB_ENDED: &str = "job-ended";
/// And in those that carry a reservation's reminders, and word of its intruders.
pub const RESERVATION: &str = "reservation";

/// Collectors keep so many open alerts of one agent. The agent reports the others as room is made.
pub const MAX_OPEN_PER_AGENT: usize = 1000;
/// The most that collectors keep of an agent's alert; see [`Alert::shortened`].
pub const MAX_REPORTED_BYTES: usize = 128 << 10;

/// Whether no script is behind the name.
pub fn is_notice(plugin: &str) -> bool {
    [JOB_ENDED, RESERVATION].contains(&plugin)
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reactions {
    /// By name.
    pub scripts: BTreeMap<String, Installed>,
    pub silences: BTreeMap<u64, Silence>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Installed {
    pub source: Arc<str>,
    pub is_dry_run: bool,
    /// What the script says.
    pub is_on_agents: bool,
}

impl Reactions {
    /// Those that agents run, or those that collectors do.
    pub fn only(&self, on_agents: bool) -> Self {
        let mut part = self.clone();
        part.scripts.retain(|_, script| script.is_on_agents == on_agents);
        part.silences.retain(|_, _| !(on_agents && part.scripts.is_empty()));
        part
    }

    pub fn silences(&self, alert: &Alert, now: Timestamp) -> bool {
        self.silences.values().any(|silence| now < silence.until && silence.covers(alert))
    }
}

/// Holds back the actions of the alerts that match all that it names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Silence {
    /// Filled in when it is decided, like `by`.
    pub id: u64,
    pub plugin: Option<String>,
    pub nodes: BTreeSet<Name>,
    pub job: Option<JobId>,
    #[schemars(with = "Rfc3339")]
    pub until: Timestamp,
    pub reason: String,
    pub by: String,
}

impl Silence {
    /// Such as `hot-node on n[1-4]`.
    pub fn scope(&self) -> String {
        let nodes = (!self.nodes.is_empty())
            .then(|| format!(" on {}", hosts::brief(&Vec::from_iter(self.nodes.clone()))));
        let job = self.job.map(|job| format!(" for job {job}"));
        format!(
            "{:.70}{}{}",
            self.plugin.as_deref().unwrap_or("every reaction"),
            nodes.unwrap_or_default(),
            job.unwrap_or_default()
        )
    }

    fn covers(&self, Alert { plugin, subject, nodes, .. }: &Alert) -> bool {
        let has_node = subject.node.iter().chain(nodes).any(|node| self.nodes.contains(node));
        self.plugin.as_ref().map_or(!is_notice(plugin), |ours| ours == plugin)
            && (self.nodes.is_empty() || has_node)
            && self.job.is_none_or(|job| subject.is_of(job))
    }
}

/// What an alert is about. With neither a node nor a job, it is the cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub node: Option<Name>,
    pub job: Option<JobId>,
    /// One part of it, such as a mount.
    pub label: Option<(String, String)>,
}

impl Subject {
    /// An array stands for its tasks.
    pub fn is_of(&self, job: JobId) -> bool {
        self.job.is_some_and(|own| own == job || own.submission() == job)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.job, &self.node) {
            (Some(job), Some(node)) => write!(f, "{} {job} on {node}", job.noun()),
            (Some(job), None) => write!(f, "{} {job}", job.noun()),
            (None, Some(node)) => node.fmt(f),
            (None, None) => f.write_str("the cluster"),
        }?;
        self.label.iter().try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Log(String),
    Annotate(String),
    /// With a URL, as the next is.
    Webhook(String),
    Alertmanager(String),
    /// With an address, or a user's name.
    Email(String),
    /// With the name that the machine's configuration has for the command.
    Run(String),
    Queue(Measure),
}

/// An action on the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Measure {
    /// With the reason.
    Drain(String),
    /// Undoes what the same alert drained or suspended, and nothing else.
    Resume,
    Suspend,
    Requeue,
    Cancel,
}

impl Action {
    /// The function that scripts call for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Log(_) => "log",
            Self::Annotate(_) => "annotate",
            Self::Webhook(_) => "webhook",
            Self::Alertmanager(_) => "alertmanager",
            Self::Email(_) => "email",
            Self::Run(_) => "run",
            Self::Queue(Measure::Drain(_)) => "drain",
            Self::Queue(Measure::Resume) => "resume",
            Self::Queue(Measure::Suspend) => "suspend",
            Self::Queue(Measure::Requeue) => "requeue",
            Self::Queue(Measure::Cancel) => "cancel",
        }
    }

    /// Of a URL only the host, since the rest is often a secret.
    pub fn target(&self) -> Option<&str> {
        match self {
            Self::Webhook(url) | Self::Alertmanager(url) => {
                url.split(['/', '?', '#']).nth(2)?.rsplit('@').next()
            }
            Self::Email(to) | Self::Run(to) => Some(to),
            _ => None,
        }
    }
}

/// A measure, as it is put to the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Intervention {
    /// Repeats take effect once.
    pub request: RandomId,
    pub plugin: String,
    pub subject: Subject,
    pub measure: Measure,
    pub jobs: Vec<JobId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AlertState {
    Firing,
    Resolved,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeedOutcome {
    Waiting,
    Done,
    Failed,
    Skipped,
    DryRun,
}

impl fmt::Display for AlertState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Firing { "firing" } else { "resolved" })
    }
}

impl fmt::Display for DeedOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Waiting => "waiting",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
            Self::DryRun => "dry_run",
        })
    }
}

/// One action of an alert, and what has come of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deed {
    pub action: Action,
    /// The state that the alert was entering.
    pub on: AlertState,
    pub outcome: DeedOutcome,
    pub detail: Option<String>,
    pub at: Timestamp,
}

/// One spell of a condition, from when it fired. It is written whole at each change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alert {
    /// Tells this spell from the others with its id.
    pub spell: RandomId,
    pub version: u32,
    pub plugin: String,
    pub subject: Subject,
    /// The subject, or the jobs that were on it when the alert fired.
    pub jobs: Vec<JobId>,
    pub owner: Option<Owner>,
    /// Of the job that is the subject, as are `nodes`.
    pub attempt: u32,
    pub nodes: Vec<Name>,
    pub message: String,
    pub since: Timestamp,
    pub resolved_at: Option<Timestamp>,
    pub is_dry_run: bool,
    /// Whether the subject's own agent raised it, and looks after it.
    pub is_agents: bool,
    pub deeds: Vec<Deed>,
}

/// Whose job the subject is, and what they called it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub user: String,
    pub job_name: String,
}

/// The same for every spell, so that receivers can fold repeats.
pub fn alert_id(plugin: &str, Subject { node, job, label }: &Subject) -> String {
    let parts = [
        Some(plugin.to_owned()),
        job.map(|job| format!("job={job}")),
        node.as_ref().map(Name::to_string),
        label.as_ref().map(|(name, value)| format!("{name}={value}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("/")
}

impl Alert {
    pub fn id(&self) -> String {
        alert_id(&self.plugin, &self.subject)
    }

    pub fn state(&self) -> AlertState {
        if self.resolved_at.is_some() { AlertState::Resolved } else { AlertState::Firing }
    }

    /// Whether it will change again.
    pub fn is_open(&self) -> bool {
        self.resolved_at.is_none()
            || self.deeds.iter().any(|deed| deed.outcome == DeedOutcome::Waiting)
    }

    /// Fits the alert into [`MAX_REPORTED_BYTES`], and says so in its message if that cuts anything.
    /// The most actions that a script can take, with the longest URLs, leave room for what is kept.
    pub fn shortened(mut self) -> Self {
        const DETAIL_BYTES: usize = 200;
        const JOBS: usize = 500;
        if crate::codec::encode(&self).len() <= MAX_REPORTED_BYTES {
            return self;
        }
        for detail in self.deeds.iter_mut().filter_map(|deed| deed.detail.as_mut()) {
            detail.truncate(detail.floor_char_boundary(DETAIL_BYTES));
        }
        self.jobs.truncate(JOBS);
        self.message += " (its list of jobs and its actions' details are cut short)";
        self
    }

    /// Of two copies, the higher counts.
    pub fn rank(&self) -> u64 {
        u64::from(self.resolved_at.is_some()) << 32 | u64::from(self.version)
    }

    pub fn view(&self) -> AlertView {
        let actions = self.deeds.iter().map(|Deed { action, on, outcome, detail, at }| DeedView {
            action: action.name().into(),
            target: action.target().map(Into::into),
            on: *on,
            outcome: *outcome,
            detail: detail.clone(),
            at: *at,
        });
        AlertView {
            id: self.id(),
            plugin: self.plugin.clone(),
            node: self.subject.node.clone(),
            job: self.subject.job,
            job_name: self.owner.as_ref().map(|owner| owner.job_name.clone()),
            user: self.owner.as_ref().map(|owner| owner.user.clone()),
            labels: self.subject.label.iter().cloned().collect(),
            state: self.state(),
            since: self.since,
            resolved_at: self.resolved_at,
            message: self.message.clone(),
            dry_run: self.is_dry_run,
            silenced: false,
            cursor: None,
            actions: actions.collect(),
        }
    }
}

/// What an agent tells of the alerts that it has raised.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bulletin {
    pub changed: Vec<Alert>,
    /// Any others that the cluster has open for this agent, it has forgotten.
    pub open: BTreeSet<RandomId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AlertView {
    /// The plugin and the subject.
    pub id: String,
    pub plugin: String,
    pub node: Option<Name>,
    pub job: Option<JobId>,
    pub job_name: Option<String>,
    pub user: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub state: AlertState,
    #[schemars(with = "Rfc3339")]
    pub since: Timestamp,
    #[schemars(with = "Option<Rfc3339>")]
    pub resolved_at: Option<Timestamp>,
    pub message: String,
    pub dry_run: bool,
    pub silenced: bool,
    /// Only admins see their targets and details.
    pub actions: Vec<DeedView>,
    /// In a list of alerts: as `before`, it selects those that follow this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cursor: Option<AlertCursor>,
}

impl AlertView {
    pub fn subject(&self) -> Subject {
        let label = self.labels.clone().pop_first();
        Subject { node: self.node.clone(), job: self.job, label }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeedView {
    pub action: String,
    pub target: Option<String>,
    pub on: AlertState,
    pub outcome: DeedOutcome,
    pub detail: Option<String>,
    #[schemars(with = "Rfc3339")]
    pub at: Timestamp,
}

impl fmt::Display for DeedView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.action)?;
        self.target.iter().try_for_each(|target| write!(f, " {target}"))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AlertFilter {
    /// Resolved ones too.
    pub all: bool,
    pub plugin: Option<String>,
    pub node: Option<Name>,
    pub job: Option<JobId>,
    /// Only those that fired before then.
    #[schemars(with = "Option<Rfc3339>")]
    pub to: Option<Timestamp>,
    /// The newest so many; by default 1,000. With `all`, up to 100,000.
    pub last: Option<usize>,
    /// Only older ones. For the next page, give the last `cursor` of this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub before: Option<AlertCursor>,
    /// With `all`, leaves out those that are firing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub only_resolved: bool,
}

impl AlertFilter {
    const DEFAULT_PAGE: usize = 1000;
    const MAX_PAGE_OF_HISTORY: usize = 100_000;

    /// For a total, which must not stop at the end of a page.
    pub fn every_firing() -> Self {
        Self { last: Some(usize::MAX), ..Self::default() }
    }

    pub fn page_size(&self) -> usize {
        let wanted = self.last.unwrap_or(Self::DEFAULT_PAGE);
        if self.all { wanted.min(Self::MAX_PAGE_OF_HISTORY) } else { wanted }
    }

    /// The filter for what follows `page`, unless that is too short to have been cut.
    pub fn after_page(&self, page: &[AlertView]) -> Option<Self> {
        let last = page.last().filter(|_| page.len() == self.page_size())?;
        Some(Self { before: Some(last.cursor?), ..self.clone() })
    }

    pub fn selects(&self, alert: &Alert) -> bool {
        let has = |job| alert.jobs.iter().any(|own| [*own, own.submission()].contains(&job));
        (self.all || alert.resolved_at.is_none())
            && (!self.only_resolved || alert.resolved_at.is_some())
            && self.plugin.as_ref().is_none_or(|plugin| *plugin == alert.plugin)
            && self.node.as_ref().is_none_or(|node| {
                alert.subject.node.iter().chain(&alert.nodes).any(|own| own == node)
            })
            && self.job.is_none_or(has)
            && self.to.is_none_or(|to| alert.since < to)
    }
}

/// A script to run over stored samples.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Replay {
    pub name: String,
    pub source: String,
    /// None means all.
    pub nodes: BTreeSet<Name>,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

/// An e-mail address, or a user's name, with nothing that could begin another or end a header.
pub fn is_recipient(text: &str) -> bool {
    let is_plain = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "._+-'=".contains(c))
    };
    text.len() <= 254 && text.splitn(2, '@').all(is_plain)
}
