//! The requests that a user can make of a cluster, and their responses.

use std::collections::BTreeSet;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::alert::{AlertFilter, AlertView, ReplayRequest, Silence};
use crate::api::credentials::CredentialView;
use crate::api::dry_run::DryRunView;
use crate::api::import::{ImportOutcome, ImportedJob};
use crate::api::keys::{KeyAction, KeysView};
use crate::api::listing::{QueueQuery, QueueView, TaskSummary};
use crate::api::priority::{JobPriority, PriorityQuery};
use crate::api::profile::{Finding, Profile, Script, Series};
use crate::api::promql::{PromqlError, PromqlOutcome, PromqlRequest, ScrapedSeries};
use crate::api::search::JobFilter;
use crate::api::stacks::{Snapshot, StackReport, StackSelection};
use crate::api::status::Status;
use crate::api::steps::JobSteps;
use crate::api::timeline::ClusterTimeline;
use crate::api::usage::{Hotspots, UsageQuery, UsageReport};
use crate::api::utilization::{JobSizeQuery, JobSizeRow, Utilization};
use crate::api::view::{FrameworkView, JobView, NodeView, UpdatedJob};
use crate::config::budget::BudgetView;
use crate::config::rules::{RuleChange, RulesView};
use crate::config::settings::{AdminAction, SettingsChange, SettingsView};
use crate::ids::{JobId, Name, RandomId};
use crate::job::JobSpec;
use crate::job::change::JobChange;
use crate::job::launch::Layout;
use crate::job::resources::Signal;
use crate::job::steps::StepSignal;
use crate::reservation::{
    Conflict, Repeat, ReservationRequest, ReservationUpdate, ReservationView,
};

/// A user's request. Every request is safe to retry.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    Status,
    Clock,
    Nodes,
    /// Submits a job. Retries with the same `id` create only one job.
    Submit {
        id: RandomId,
        spec: Box<JobSpec>,
    },
    /// Checks a job as `Submit` does, and estimates its start, without queueing it.
    DryRun(Box<JobSpec>),
    /// Applies an action to jobs. Retries with the same `id` take effect once. An array's id stands
    /// for all its tasks.
    Act {
        id: RandomId,
        jobs: Vec<JobId>,
        action: JobAction,
    },
    /// Changes a job, or an array's unfinished tasks. Retries with the same `id` take effect once.
    UpdateJob {
        id: RandomId,
        job: JobId,
        change: Box<JobChange>,
    },
    /// Waits up to a second for the caller's job to begin, and returns its layout if it has. A job
    /// that is running without step daemons gets one now.
    Attach(JobId),
    /// The steps of up to [`crate::api::steps::MAX_JOBS_PER_STEP_QUERY`] jobs. The answer leaves out
    /// the jobs that have none, and those that the caller may not see.
    Steps(Vec<JobId>),
    /// Signals or cancels one running step. The answer is empty.
    SignalStep {
        job: JobId,
        signal: StepSignal,
    },
    Jobs(JobFilter),
    /// A page of unfinished jobs with arrays collapsed, and totals for the whole queue.
    Queue(QueueQuery),
    /// The priorities of the jobs that are eligible to start.
    Priorities(PriorityQuery),
    /// Every task of an array, by index.
    ArrayTasks(JobId),
    /// A job's record, without anything derived from samples. This is cheap enough to poll.
    Record(JobId),
    Job(JobId),
    /// Returns the job when it has finished, or after a second at the latest.
    Wait(JobId),
    /// A job's profile, for its whole run or for a range of Unix seconds.
    Profile(JobId, Option<Range<i64>>),
    /// Where the selected part of a job spent its time, by function and file.
    StackReport {
        job: JobId,
        selection: StackSelection,
    },
    /// Where each thread of a running job is now. For a finished job, the last snapshot that was
    /// kept.
    Stacks(JobId),
    Script(JobId),
    /// The end of a job's log.
    Output(JobId),
    Usage(UsageQuery),
    /// The busiest functions and libraries of the jobs that a usage query selects.
    Hotspots(UsageQuery),
    /// How much of the cluster was allocated, down and idle in a period.
    Utilization(Range<Timestamp>),
    /// The usage of the jobs that the caller may see, by account and size.
    JobSizes(JobSizeQuery),
    /// The text of the caller's weekly digest for the last complete week.
    WeeklyDigest,
    /// Imports up to [`crate::api::import::MAX_BATCH`] jobs. If one is invalid, none is imported.
    Import(Vec<ImportedJob>),
    /// Lists the scripts for findings and reactions.
    Scripts,
    /// Runs a finding script on a job without installing it.
    TryScript {
        kind: String,
        source: String,
        job: JobId,
    },
    /// Lists alerts, newest first.
    Alerts(AlertFilter),
    Silences,
    /// Lists the alerts that a script would have raised, oldest first.
    Replay(Box<ReplayRequest>),
    /// Lists the reservations that overlap a period, earliest first.
    Reservations(Range<Timestamp>),
    Reservation(JobId),
    /// Books a reservation, and returns each occurrence. Retries with the same `id` book only once.
    Reserve {
        id: RandomId,
        #[serde(rename = "wish")]
        request: Box<ReservationRequest>,
        /// How the reservation repeats. The request already lists its periods, so this is used only
        /// to suggest other starts after a conflict.
        #[serde(default)]
        repeat: Option<Repeat>,
        /// Whether the reservation begins at once if its start has passed.
        #[serde(default)]
        may_start_late: bool,
    },
    /// Changes a reservation. Retries with the same `id` take effect once.
    Rebook {
        id: RandomId,
        reservation: JobId,
        change: ReservationUpdate,
        /// The change is refused unless the reservation still has this `sequence`.
        #[serde(default)]
        if_sequence: Option<u32>,
    },
    /// A link that lets a calendar program read the reservations, and nothing else.
    Feed,
    Frameworks,
    /// A query for metric series.
    Query(Query),
    Promql(PromqlRequest),
    /// The whole cluster's load over a period.
    Timeline(Range<Timestamp>),
    /// The names of the metrics that a node is sending now.
    MetricNames(Name),
    /// The latest values for nodes, jobs and the cluster itself, in Prometheus's text format.
    Exposition(ScrapedSeries),
    /// The certificate of the cluster's authority, in PEM.
    CaCertificate,
    /// When the cluster's keys were last replaced, and which machines have the new ones.
    Keys,
    /// Retries with the same `id` take effect once. The answer is as for `Keys`.
    ChangeKeys {
        id: RandomId,
        action: KeyAction,
    },
    /// A link that signs a browser in, to a job's page or the front page.
    SignIn(Option<JobId>),
    Token {
        lifetime_seconds: u64,
        /// Whether the token may change settings, provided that its user may.
        administers: bool,
        /// What the token is for, to tell it from others in the list.
        #[serde(default)]
        name: Option<String>,
    },
    /// Lists the sessions, tokens and feeds of the named user, or else of the caller.
    Credentials(Option<String>),
    Revoke(Revocation),
    Settings,
    Rules,
    /// The balance of each account that has a budget.
    Budgets,
    /// Replaces the members of an account that the caller manages. Retries with the same `id` take
    /// effect once.
    SetMembers {
        id: RandomId,
        account: String,
        members: BTreeSet<String>,
    },
    /// This many of the latest admin actions, oldest first.
    AdminLog(usize),
    /// Carries out an admin's command. Retries with the same `id` take effect once. The answer is
    /// the invitation or the silence's id, and is empty for other commands.
    Administer {
        id: RandomId,
        order: AdminRequest,
    },
}

impl Request {
    pub fn act(action: JobAction, jobs: Vec<JobId>) -> Self {
        Self::Act { id: RandomId::generate(), jobs, action }
    }

    /// A request to send signal `number` to a step, or with `None` to cancel the step.
    pub fn signal_step(job: JobId, step: u64, number: Option<i32>) -> Self {
        Self::SignalStep { job, signal: StepSignal { id: RandomId::generate(), step, number } }
    }

    /// The job ids that the request refers to.
    pub fn jobs_mut(&mut self) -> &mut [JobId] {
        use Request::*;
        match self {
            Act { jobs, .. } => jobs,
            UpdateJob { job, .. } => std::slice::from_mut(job),
            Priorities(query) => &mut query.jobs,
            SignalStep { job, .. } => std::slice::from_mut(job),
            Record(job) | Job(job) | Wait(job) | Profile(job, _) | Script(job) | Output(job) => {
                std::slice::from_mut(job)
            }
            StackReport { job, .. } | Stacks(job) => std::slice::from_mut(job),
            SignIn(job) | Query(self::Query { job, .. }) => job.as_mut_slice(),
            _ => &mut [],
        }
    }
}

/// Something that a user can do to jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobAction {
    Cancel,
    Hold,
    Release,
    /// Stops a running job, and puts it back in the queue.
    Requeue,
    Signal(Signal),
    /// Freezes a running job and frees its CPUs, until an admin resumes it.
    Suspend,
    Resume,
    /// Puts waiting jobs, in the order given, ahead of their users' other jobs.
    Top,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Revocation {
    Token(String),
    /// Every token and sign-in of the named user, or else of the caller.
    AllOf(Option<String>),
    /// One entry in the list of the named user's credentials, or else of the caller's.
    Listed {
        user: Option<String>,
        id: String,
    },
    /// The session or token that comes with this request.
    Current,
}

impl Revocation {
    pub fn named_user(&self) -> Option<&str> {
        match self {
            Self::AllOf(user) | Self::Listed { user, .. } => user.as_deref(),
            Self::Token(_) | Self::Current => None,
        }
    }
}

/// A change that only an admin may make.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum AdminRequest {
    Rule(RuleChange),
    /// Makes the changes in order. If one is refused, none is made.
    Rules(Vec<RuleChange>),
    Change(SettingsChange),
    /// Drains a node or marks it down. `None` returns it to service.
    Node(Name, Option<DrainState>),
}

/// Why a node takes no new jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainState {
    /// Whether the node is down, so that its running jobs are abandoned too.
    pub is_down: bool,
    pub reason: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Query {
    /// The metrics to return. For a job, an empty list means all of the job's own metrics.
    pub metrics: Vec<String>,
    pub node: Option<Name>,
    pub job: Option<JobId>,
    pub from: Option<Timestamp>,
    /// The end of the period, exclusive.
    pub to: Option<Timestamp>,
    pub interval_seconds: Option<u64>,
}

/// Why a request failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ApiError {
    /// The job does not exist, or belongs to another user.
    #[error("there is no {} {}", .0.noun(), .0)]
    NoSuchJob(JobId),
    #[error("there is no node {0}")]
    NoSuchNode(Name),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    #[serde(rename = "Clash")]
    Conflict(Box<Conflict>),
    /// Nothing has been changed, and the same request may succeed later.
    #[error("{0}")]
    NotNow(String),
    /// The request may or may not have taken effect, and a retry may succeed.
    #[error("{0}")]
    Unavailable(String),
}

impl From<PromqlError> for ApiError {
    fn from(error: PromqlError) -> Self {
        match error {
            PromqlError::Unavailable(why) => Self::Unavailable(why),
            // A query that took too long would do so again, so it is not reported as a temporary
            // failure.
            PromqlError::BadData(why) | PromqlError::Execution(why) | PromqlError::Timeout(why) => {
                Self::Invalid(why)
            }
        }
    }
}

pub type Answer = Result<Response, ApiError>;

/// Extracts the variant of a [`Response`] that the caller expects.
pub trait FromResponse: Sized {
    fn from_response(response: Response) -> Result<Self, ApiError>;
}

/// Declares [`Response`], and implements [`FromResponse`] for the content of each variant.
macro_rules! responses {
    ($($(#[$attribute:meta])* $variant:ident($content:ty),)*) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub enum Response {
            $($(#[$attribute])* $variant($content),)*
        }

        $(impl FromResponse for $content {
            fn from_response(response: Response) -> Result<Self, ApiError> {
                match response {
                    Response::$variant(content) => Ok(content),
                    _ => Err(ApiError::Invalid("the cluster sent an unexpected kind of response".into())),
                }
            }
        })*
    };
}

responses! {
    Status(Status),
    Clock(Timestamp),
    Nodes(Vec<NodeView>),
    Job(Box<JobView>),
    Jobs(Vec<JobView>),
    UpdatedJob(Box<UpdatedJob>),
    Queue(QueueView),
    Priorities(Vec<JobPriority>),
    DryRun(DryRunView),
    Tasks(Vec<TaskSummary>),
    Profile(Box<Profile>),
    StackReport(Box<StackReport>),
    Snapshot(Box<Snapshot>),
    Series(Vec<Series>),
    Promql(PromqlOutcome),
    Timeline(Box<ClusterTimeline>),
    Settings(SettingsView),
    Keys(KeysView),
    Credentials(Vec<CredentialView>),
    AdminLog(Vec<AdminAction>),
    Rules(Box<RulesView>),
    Budgets(Vec<BudgetView>),
    Layout(Option<Layout>),
    Steps(Vec<JobSteps>),
    Usage(UsageReport),
    Hotspots(Hotspots),
    Utilization(Box<Utilization>),
    JobSizes(Vec<JobSizeRow>),
    Imported(Vec<ImportOutcome>),
    Scripts(Vec<Script>),
    Findings(Vec<Finding>),
    Alerts(Vec<AlertView>),
    Silences(Vec<Silence>),
    Reservations(Vec<ReservationView>),
    Frameworks(Vec<FrameworkView>),
    Names(Vec<String>),
    Text(String),
}

/// Extracts the outcome of a batch of one job.
impl FromResponse for ImportOutcome {
    fn from_response(response: Response) -> Result<Self, ApiError> {
        let only = Vec::<Self>::from_response(response)?.pop();
        only.ok_or_else(|| ApiError::Invalid("no job was imported".into()))
    }
}

impl FromResponse for ReservationView {
    fn from_response(response: Response) -> Result<Self, ApiError> {
        let first = Vec::<Self>::from_response(response)?.into_iter().next();
        first.ok_or_else(|| ApiError::Invalid("the reservation no longer exists".into()))
    }
}

pub const MAX_POINTS_PER_SERIES: u64 = 100_000;

pub const MAX_POINTS: usize = 5_000_000;

/// How the answer to a request counts against the memory budget for answers that are being sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AnswerSize {
    /// The answer is not counted, because it is small or reports a change. Rejecting the report of
    /// a change would wrongly suggest that nothing was done.
    Exempt,
    /// A list. It counts against the user's memory budget by its size.
    List,
    /// An answer of up to millions of values, or one that takes a forecast to compute. It counts
    /// against the user's memory budget by its size, and only a few such requests are served at
    /// once.
    Bulk,
}

pub fn forbidden<T>(why: impl ToString) -> Result<T, ApiError> {
    Err(ApiError::Forbidden(why.to_string()))
}

impl Request {
    pub fn answer_size(&self) -> AnswerSize {
        match self {
            Self::Query(_)
            | Self::Profile(..)
            | Self::StackReport { .. }
            | Self::Stacks(_)
            | Self::Usage(_)
            | Self::Hotspots(_)
            | Self::Utilization(_)
            | Self::JobSizes(_)
            | Self::WeeklyDigest
            | Self::Exposition(_)
            | Self::Promql(_)
            | Self::Timeline(_)
            | Self::DryRun(_)
            | Self::Replay(_) => AnswerSize::Bulk,
            Self::Status
            | Self::Nodes
            | Self::Jobs(_)
            | Self::Job(_)
            | Self::Queue(_)
            | Self::Priorities(_)
            | Self::ArrayTasks(_)
            | Self::Steps(_)
            | Self::Script(_)
            | Self::Alerts(_)
            | Self::Reservations(_)
            | Self::Frameworks
            | Self::Credentials(_)
            | Self::Keys
            | Self::Rules
            | Self::Budgets
            | Self::AdminLog(_) => AnswerSize::List,
            _ => AnswerSize::Exempt,
        }
    }
}
