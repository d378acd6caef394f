//! Routes each request to its handler. Start with `router`; the other files hold the handlers.

mod accounts;
mod admin;
pub(crate) mod credentials;
mod dependencies;
mod import;
mod job_updates;
mod jobs;
mod keys;
mod listing;
mod metrics;
mod nodes;
mod promql;
mod queries;
mod reservations;
mod router;
mod stacks;
mod status;
mod steps;
mod usage;

use std::sync::Arc;

use anthill_collector::{
    Profiles, PromqlEngine, QueryEngine, Records, RemoteWriter, UsageReporter,
};
use anthill_consensus::raft::Consensus;
use anthill_transport::link::Endpoint;
use anthill_transport::mesh::Mesh;
use tokio::time::Instant;

use crate::agents::agent_queries::AgentQueries;
use crate::agents::liveness::Liveness;
use crate::alerting::alerts::Alerting;
use crate::alerting::weekly_digest::WeeklyDigests;
use crate::auth::Authenticator;
use crate::auth::keyring::Keyring;
use crate::cluster::rotation::KeyRotator;
use crate::control::live_usage::LiveUsageSource;
use crate::control::publish::Publisher;
use crate::jobs::estimates::Estimates;
use crate::jobs::records::JobLookup;
use crate::jobs::views::JobViews;
use crate::urls::Urls;

/// Answers users' requests, whichever interface they come from.
pub(crate) struct Api {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) rotator: Arc<KeyRotator>,
    pub(crate) history: Arc<Records>,
    pub(crate) query_engine: Arc<QueryEngine>,
    pub(crate) promql_engine: Arc<PromqlEngine>,
    pub(crate) profiles: Arc<Profiles>,
    pub(crate) usage_reporter: Arc<UsageReporter>,
    pub(crate) remote_writer: Arc<RemoteWriter>,
    pub(crate) urls: Arc<Urls>,
    pub(crate) auth: Arc<Authenticator>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) agent_queries: Arc<AgentQueries>,
    pub(crate) lookup: Arc<JobLookup>,
    pub(crate) estimates: Arc<Estimates>,
    pub(crate) views: Arc<JobViews>,
    pub(crate) publisher: Arc<Publisher>,
    pub(crate) alerting: Arc<Alerting>,
    pub(crate) live_usage: Arc<LiveUsageSource>,
    pub(crate) digests: Arc<WeeklyDigests>,
    pub(crate) credential_checks: credentials::RecentChecks,
    pub(crate) is_local_cluster: bool,
    /// When this collector started.
    pub(crate) started: Instant,
}
