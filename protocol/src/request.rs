//! What a user can ask of a cluster, and the answers.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::alert::{AlertFilter, AlertView, Replay, Silence};
use crate::import::{Imported, ImportedJob};
use crate::job::JobSpec;
use crate::launch::Layout;
use crate::listing::{QueueQuery, QueueView, TaskSummary};
use crate::profile::{Finding, Profile, Script, Series};
use crate::reservation::{Clash, Rebooking, ReservationView, Wish};
use crate::resources::Signal;
use crate::rules::{RulesView, Ruling};
use crate::search::JobFilter;
use crate::settings::{AdminAction, Change, SettingsView};
use crate::status::Status;
use crate::usage::{UsageQuery, UsageReport};
use crate::view::{FrameworkView, JobView, NodeView};
use crate::{JobId, Name, RandomId};

/// Each is safe to repeat.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    Status,
    Clock,
    Nodes,
    /// Repeats of one `id` create one job.
    Submit {
        id: RandomId,
        spec: Box<JobSpec>,
    },
    /// Repeats of one `id` take effect once. An array's id stands for all its tasks.
    Act {
        id: RandomId,
        jobs: Vec<JobId>,
        action: Action,
    },
    /// The layout of one's own attached job, once it has begun, or none after a second.
    Attach(JobId),
    Jobs(JobFilter),
    /// A page of the unfinished jobs with arrays folded, and totals over all of them.
    Queue(QueueQuery),
    /// Every task of an array, by index.
    ArrayTasks(JobId),
    /// A job without what its samples add, which is cheap enough to poll.
    Record(JobId),
    Job(JobId),
    /// Answers when the job has finished, or after a second with the job as it is.
    Wait(JobId),
    /// Over its whole run, or over some Unix seconds of it.
    Profile(JobId, Option<Range<i64>>),
    Script(JobId),
    /// The end of its log.
    Output(JobId),
    Usage(UsageQuery),
    /// Up to [`crate::import::MAX_BATCH`], of which none is taken if one is unsound.
    Import(Vec<ImportedJob>),
    /// The findings' scripts, and the reactions'.
    Scripts,
    /// What a script would find in a job.
    TryScript {
        kind: String,
        source: String,
        job: JobId,
    },
    /// Newest first.
    Alerts(AlertFilter),
    Silences,
    /// The alerts that a script would have raised, oldest first.
    Replay(Box<Replay>),
    /// Those that overlap a period, the earliest first.
    Reservations(Range<Timestamp>),
    Reservation(JobId),
    /// Repeats of one `id` book once. The answer has each occurrence.
    Reserve {
        id: RandomId,
        wish: Box<Wish>,
    },
    /// Repeats of one `id` take effect once.
    Rebook {
        id: RandomId,
        reservation: JobId,
        change: Rebooking,
    },
    /// A link from which a calendar program can read the reservations, and nothing else.
    Feed,
    Frameworks,
    Query(Query),
    /// Of the metrics that a node is sending now.
    MetricNames(Name),
    /// The newest values of nodes, jobs and the cluster itself, as Prometheus reads them.
    Exposition,
    /// The certificate of the cluster's authority, in PEM.
    CaCertificate,
    /// A link that signs a browser in, to a job's page or the front page.
    SignIn(Option<JobId>),
    Token {
        lifetime_seconds: u64,
        /// Whether it may change the settings, if its user may.
        administers: bool,
    },
    Revoke(Revocation),
    Settings,
    Rules,
    /// The newest so many of the admins' actions, oldest first.
    AdminLog(usize),
    /// Repeats of one `id` take effect once. An invitation or a silence's id is the answer; the rest
    /// give no text.
    Administer {
        id: RandomId,
        order: Administration,
    },
}

impl Request {
    pub fn act(action: Action, jobs: Vec<JobId>) -> Self {
        Self::Act { id: RandomId::generate(), jobs, action }
    }

    /// Those that it names.
    pub fn jobs_mut(&mut self) -> &mut [JobId] {
        use Request::*;
        match self {
            Act { jobs, .. } => jobs,
            Record(job) | Job(job) | Wait(job) | Profile(job, _) | Script(job) | Output(job) => {
                std::slice::from_mut(job)
            }
            SignIn(job) | Query(self::Query { job, .. }) => job.as_mut_slice(),
            _ => &mut [],
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Cancel,
    Hold,
    Release,
    /// Stops a running job, and puts it back in the queue.
    Requeue,
    Signal(Signal),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Revocation {
    Token(String),
    /// Every token and sign-in of a user, or of the caller.
    AllOf(Option<String>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Administration {
    Rule(Ruling),
    Change(Change),
    /// With no closure, opens the node again.
    Node(Name, Option<Closure>),
}

/// Why a node takes no new jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closure {
    /// Whether its running jobs are given up too.
    pub is_down: bool,
    pub reason: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Query {
    /// For a job, none means all of its own.
    pub metrics: Vec<String>,
    pub node: Option<Name>,
    pub job: Option<JobId>,
    pub from: Option<Timestamp>,
    /// Exclusive.
    pub to: Option<Timestamp>,
    pub interval_seconds: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Status(Status),
    Clock(Timestamp),
    Nodes(Vec<NodeView>),
    Job(Box<JobView>),
    Jobs(Vec<JobView>),
    Queue(QueueView),
    Tasks(Vec<TaskSummary>),
    Profile(Box<Profile>),
    Series(Vec<Series>),
    Settings(SettingsView),
    AdminLog(Vec<AdminAction>),
    Rules(Box<RulesView>),
    Layout(Option<Layout>),
    Usage(UsageReport),
    Imported(Vec<Imported>),
    Scripts(Vec<Script>),
    Findings(Vec<Finding>),
    Alerts(Vec<AlertView>),
    Silences(Vec<Silence>),
    Reservations(Vec<ReservationView>),
    Frameworks(Vec<FrameworkView>),
    Names(Vec<String>),
    Text(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// Also the answer for another user's job.
    #[error("there is no {} {}", .0.noun(), .0)]
    NoSuchJob(JobId),
    #[error("there is no node {0}")]
    NoSuchNode(Name),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Clash(Box<Clash>),
    /// Nothing has been changed, and the same request may succeed later.
    #[error("{0}")]
    NotNow(String),
    /// It may or may not have been carried out, and may succeed later.
    #[error("{0}")]
    Unavailable(String),
}

pub type Answer = Result<Response, Refusal>;

/// The part of a [`Response`] that the caller expects.
pub trait FromResponse: Sized {
    fn from_response(response: Response) -> Result<Self, Refusal>;
}

macro_rules! responses {
    ($($variant:ident($content:ty)),*) => {$(
        impl FromResponse for $content {
            fn from_response(response: Response) -> Result<Self, Refusal> {
                match response {
                    Response::$variant(content) => Ok(content),
                    _ => Err(Refusal::Invalid("the cluster answered another question".into())),
                }
            }
        }
    )*};
}

/// For a batch of one.
impl FromResponse for Imported {
    fn from_response(response: Response) -> Result<Self, Refusal> {
        let only = Vec::<Self>::from_response(response)?.pop();
        only.ok_or_else(|| Refusal::Invalid("no job was imported".into()))
    }
}

impl FromResponse for ReservationView {
    fn from_response(response: Response) -> Result<Self, Refusal> {
        let first = Vec::<Self>::from_response(response)?.into_iter().next();
        first.ok_or_else(|| Refusal::Invalid("the reservation has been forgotten".into()))
    }
}

responses!(
    Status(Status),
    Clock(Timestamp),
    Nodes(Vec<NodeView>),
    Job(Box<JobView>),
    Jobs(Vec<JobView>),
    Queue(QueueView),
    Tasks(Vec<TaskSummary>),
    Profile(Box<Profile>),
    Series(Vec<Series>),
    Settings(SettingsView),
    AdminLog(Vec<AdminAction>),
    Rules(Box<RulesView>),
    Layout(Option<Layout>),
    Usage(UsageReport),
    Imported(Vec<Imported>),
    Scripts(Vec<Script>),
    Findings(Vec<Finding>),
    Alerts(Vec<AlertView>),
    Silences(Vec<Silence>),
    Reservations(Vec<ReservationView>),
    Frameworks(Vec<FrameworkView>),
    Names(Vec<String>),
    Text(String)
);
