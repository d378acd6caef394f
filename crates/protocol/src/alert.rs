//! Installed reaction scripts, silences, and the alerts that reactions raise.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::schema::Rfc3339;
use crate::ids::{JobId, Name, RandomId, hosts};

/// The plugin name of the built-in alert that sends the e-mail when a job ends.
pub const JOB_ENDED: &str = "job-ended";
/// The plugin name of the built-in alerts that send a reservation's reminders and report its
/// violations.
pub const RESERVATION: &str = "reservation";
/// The plugin name of the built-in alert that sends one user's weekly digest.
pub const WEEKLY_DIGEST: &str = "weekly-digest";

/// The most open alerts that collectors keep for one agent. The agent reports the rest as earlier
/// ones close.
pub const MAX_OPEN_PER_AGENT: usize = 1000;
/// The size limit of an alert that an agent reports; see [`Alert::shortened`].
pub const MAX_REPORTED_BYTES: usize = 128 << 10;

/// Whether `plugin` names a built-in notification rather than a script.
pub fn is_builtin_notification(plugin: &str) -> bool {
    [JOB_ENDED, RESERVATION, WEEKLY_DIGEST].contains(&plugin)
}

/// The reaction scripts and silences in the cluster's settings.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reactions {
    /// The installed scripts, by name.
    pub scripts: BTreeMap<String, InstalledScript>,
    pub silences: BTreeMap<u64, Silence>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstalledScript {
    pub source: Arc<str>,
    pub is_dry_run: bool,
    /// Whether the script declares that it runs on agents rather than on collectors.
    #[serde(rename = "is_on_agents")]
    pub runs_on_agents: bool,
}

impl Reactions {
    /// Returns only the reactions that run on agents, or only those that run on collectors.
    pub fn only(&self, on_agents: bool) -> Self {
        let mut part = self.clone();
        part.scripts.retain(|_, script| script.runs_on_agents == on_agents);
        part.silences.retain(|_, _| !(on_agents && part.scripts.is_empty()));
        part
    }

    pub fn silences(&self, alert: &Alert, now: Timestamp) -> bool {
        self.silences.values().any(|silence| now < silence.until && silence.covers(alert))
    }
}

/// Suppresses the actions of alerts that match all of the given plugin, nodes and job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Silence {
    /// Assigned by the cluster when the silence is created, as is `by`.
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
    /// Describes what is silenced, such as `hot-node on n[1-4]`.
    pub fn scope(&self) -> String {
        let nodes = (!self.nodes.is_empty())
            .then(|| format!(" on {}", hosts::abbreviate(&Vec::from_iter(self.nodes.clone()))));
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
        self.plugin.as_ref().map_or(!is_builtin_notification(plugin), |ours| ours == plugin)
            && (self.nodes.is_empty() || has_node)
            && self.job.is_none_or(|job| subject.concerns_job(job))
    }
}

/// What an alert is about. With neither a node nor a job, the subject is the whole cluster.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub node: Option<Name>,
    pub job: Option<JobId>,
    /// A label that narrows the subject to one part, such as a mount.
    pub label: Option<(String, String)>,
}

impl Subject {
    /// Whether the subject is `job`, or is a task of the array `job`.
    pub(crate) fn concerns_job(&self, job: JobId) -> bool {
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

/// Something that a reaction does when an alert fires or resolves.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum AlertAction {
    Log(String),
    Annotate(String),
    /// Posts the alert to this URL.
    Webhook(String),
    Alertmanager(String),
    /// Sends e-mail to this address or user name.
    Email(String),
    /// Runs the command that has this name in the machine's configuration.
    Run(String),
    Queue(QueueAction),
}

/// An action that changes the state of a node or job in the queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueAction {
    /// Drains the node, with this reason.
    Drain(String),
    /// Undoes this alert's own drain or suspension, and no other.
    Resume,
    Suspend,
    Requeue,
    Cancel,
}

impl AlertAction {
    /// The name of the script function that requests this action.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Log(_) => "log",
            Self::Annotate(_) => "annotate",
            Self::Webhook(_) => "webhook",
            Self::Alertmanager(_) => "alertmanager",
            Self::Email(_) => "email",
            Self::Run(_) => "run",
            Self::Queue(QueueAction::Drain(_)) => "drain",
            Self::Queue(QueueAction::Resume) => "resume",
            Self::Queue(QueueAction::Suspend) => "suspend",
            Self::Queue(QueueAction::Requeue) => "requeue",
            Self::Queue(QueueAction::Cancel) => "cancel",
        }
    }

    /// The recipient, command or host that the action is aimed at. Only the host of a URL is
    /// returned, because the rest often holds a secret.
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

/// A [`QueueAction`] as it is submitted to the scheduler, with the alert and jobs that it applies
/// to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remediation {
    /// An idempotency key: a repeated request takes effect only once.
    pub request: RandomId,
    pub plugin: String,
    pub subject: Subject,
    #[serde(rename = "measure")]
    pub action: QueueAction,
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
pub enum ActionOutcome {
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

impl fmt::Display for ActionOutcome {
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

/// One action of an alert, and its outcome.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActionRecord {
    pub action: AlertAction,
    /// The state that the alert was entering when it triggered the action.
    pub on: AlertState,
    pub outcome: ActionOutcome,
    pub detail: Option<String>,
    pub at: Timestamp,
}

/// One occurrence of a condition, from the time that it fired. The whole record is rewritten at
/// each change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alert {
    /// Distinguishes this occurrence from others with the same alert id.
    #[serde(rename = "spell")]
    pub occurrence: RandomId,
    pub version: u32,
    pub plugin: String,
    pub subject: Subject,
    /// The job that the alert is about, or else the jobs that were running on its node when it
    /// fired.
    pub jobs: Vec<JobId>,
    pub owner: Option<JobOwner>,
    /// If the alert is about a job, the number of that job's attempt.
    pub attempt: u32,
    pub nodes: Vec<Name>,
    pub message: String,
    pub since: Timestamp,
    pub resolved_at: Option<Timestamp>,
    pub is_dry_run: bool,
    /// Whether the subject node's own agent raised the alert and keeps it up to date.
    #[serde(rename = "is_agents")]
    pub is_raised_by_agent: bool,
    #[serde(rename = "deeds")]
    pub actions: Vec<ActionRecord>,
}

/// The owner and name of the job that an alert is about.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobOwner {
    pub user: String,
    pub job_name: String,
}

/// Builds an alert's id. The id is the same for every occurrence, so that receivers can deduplicate
/// repeats.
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

    /// Whether the alert reports something that has happened, and so was resolved as it fired.
    pub fn is_event(&self) -> bool {
        self.resolved_at == Some(self.since)
    }

    /// Whether the alert can still change: it is firing, or an action is pending.
    pub fn is_open(&self) -> bool {
        self.resolved_at.is_none()
            || self.actions.iter().any(|record| record.outcome == ActionOutcome::Waiting)
    }

    /// Truncates the alert to fit in [`MAX_REPORTED_BYTES`], and notes any truncation in its
    /// message. The result fits even with the most actions and the longest URLs that a script can
    /// produce.
    pub fn shortened(mut self) -> Self {
        const DETAIL_BYTES: usize = 200;
        const JOBS: usize = 500;
        if crate::encoding::codec::encode(&self).len() <= MAX_REPORTED_BYTES {
            return self;
        }
        for detail in self.actions.iter_mut().filter_map(|record| record.detail.as_mut()) {
            detail.truncate(detail.floor_char_boundary(DETAIL_BYTES));
        }
        self.jobs.truncate(JOBS);
        self.message += " (its list of jobs and its actions' details are truncated)";
        self
    }

    /// The merge order: of two copies of an alert, the one with the higher rank wins.
    pub fn rank(&self) -> u64 {
        u64::from(self.resolved_at.is_some()) << 32 | u64::from(self.version)
    }

    pub fn view(&self) -> AlertView {
        let actions =
            self.actions.iter().map(|ActionRecord { action, on, outcome, detail, at }| {
                ActionView {
                    action: action.name().into(),
                    target: action.target().map(Into::into),
                    on: *on,
                    outcome: *outcome,
                    detail: detail.clone(),
                    at: *at,
                }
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

/// An agent's report of the alerts that it has raised.
#[derive(Debug, Serialize, Deserialize)]
pub struct AlertReport {
    pub changed: Vec<Alert>,
    /// Every alert that the agent has open. If the cluster holds any other alert open for this
    /// agent, the agent has forgotten it, for example in a restart.
    pub open: BTreeSet<RandomId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AlertView {
    /// Identifies the plugin and the subject.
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
    /// The alert's actions. Only admins see their targets and details.
    pub actions: Vec<ActionView>,
    /// Present in a list of alerts. Pass it as `before` to get the alerts that follow this one.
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
pub struct ActionView {
    pub action: String,
    pub target: Option<String>,
    pub on: AlertState,
    pub outcome: ActionOutcome,
    pub detail: Option<String>,
    #[schemars(with = "Rfc3339")]
    pub at: Timestamp,
}

impl fmt::Display for ActionView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.action)?;
        self.target.iter().try_for_each(|target| write!(f, " {target}"))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AlertFilter {
    /// Also list resolved alerts.
    pub all: bool,
    pub plugin: Option<String>,
    pub node: Option<Name>,
    pub job: Option<JobId>,
    /// Only alerts that fired before this time.
    #[schemars(with = "Option<Rfc3339>")]
    pub to: Option<Timestamp>,
    /// How many of the newest alerts to list. The default is 1,000. With `all`, the limit is
    /// 100,000.
    pub last: Option<usize>,
    /// Only alerts older than this cursor. For the next page, give the last `cursor` of the current
    /// page.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub before: Option<AlertCursor>,
    /// With `all`, leave out alerts that are still firing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub only_resolved: bool,
}

impl AlertFilter {
    const DEFAULT_PAGE: usize = 1000;
    const MAX_HISTORY_PAGE: usize = 100_000;

    /// A filter for all firing alerts with no page limit, for computing totals.
    pub fn all_firing() -> Self {
        Self { last: Some(usize::MAX), ..Self::default() }
    }

    pub fn page_size(&self) -> usize {
        let wanted = self.last.unwrap_or(Self::DEFAULT_PAGE);
        if self.all { wanted.min(Self::MAX_HISTORY_PAGE) } else { wanted }
    }

    /// Returns the filter for the next page, or `None` if `page` is not full and is therefore the
    /// last.
    pub fn next_page(&self, page: &[AlertView]) -> Option<Self> {
        let last = page.last().filter(|_| page.len() == self.page_size())?;
        Some(Self { before: Some(last.cursor?), ..self.clone() })
    }

    pub fn matches(&self, alert: &Alert) -> bool {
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

/// A request to run a reaction script over stored samples.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReplayRequest {
    pub name: String,
    pub source: String,
    /// The nodes to replay. An empty set means all nodes.
    pub nodes: BTreeSet<Name>,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
}

/// Whether `text` is an e-mail address or user name with no character that could add a recipient or
/// end a mail header.
pub fn is_valid_recipient(text: &str) -> bool {
    let is_plain = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "._+-'=".contains(c))
    };
    text.len() <= 254 && text.splitn(2, '@').all(is_plain)
}

/// An alert's position in the list of alerts. A time alone is not enough, because all the alerts
/// from one evaluation have the same time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AlertCursor {
    pub since: Timestamp,
    pub occurrence: RandomId,
}

#[derive(Debug, thiserror::Error)]
#[error("that is not a valid `cursor` for alerts")]
pub struct ParseCursorError;

impl From<AlertCursor> for String {
    fn from(cursor: AlertCursor) -> Self {
        format!("{}.{:x}", cursor.since.as_microsecond(), cursor.occurrence.0)
    }
}

impl TryFrom<String> for AlertCursor {
    type Error = ParseCursorError;

    fn try_from(text: String) -> Result<Self, ParseCursorError> {
        let read = || {
            let (since, occurrence) = text.split_once('.')?;
            Some(Self {
                since: Timestamp::from_microsecond(since.parse().ok()?).ok()?,
                occurrence: RandomId(u64::from_str_radix(occurrence, 16).ok()?),
            })
        };
        read().ok_or(ParseCursorError)
    }
}
