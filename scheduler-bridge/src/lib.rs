//! Joins the scheduler to monitoring. Internal to Anthill.
//!
//! Every request goes through [`Bridge::handle`], the only place that authorises. Decisions are
//! committed through `raft`. From the committed state, `placement` starts jobs on live nodes,
//! `dispatch` tells the agents, and `publish` writes job records to history.

mod dispatch;
mod door;
mod placement;
mod publish;
mod raft;
mod tokens;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anthill_collector::History;
use anthill_protocol::disk::FileError;
use anthill_protocol::link::Identity;
use anthill_protocol::request::Refusal;
use anthill_protocol::{JobId, Name, User};
use anthill_scheduler::{Event, WaitReason};
use parking_lot::RwLock;

pub use tokens::Purpose;

use crate::raft::Decisions;
use crate::tokens::Tokens;

pub struct Config {
    pub dir: PathBuf,
    pub identity: Identity,
    /// Where this collector's pages are, without a trailing slash.
    pub url: String,
    /// The uids, besides root's, that may see and cancel every job.
    pub admins: Vec<u32>,
    pub nodes: BTreeSet<Name>,
}

#[derive(Debug, thiserror::Error)]
pub enum BridgeError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the queue's log failed: {0}")]
    Raft(String),
}

/// Whoever makes a request, as a node or a token vouches for them.
#[derive(Debug, Clone)]
pub struct Caller {
    pub user: User,
    /// True for a browser's cookie, which other programs on the same host can also receive.
    pub read_only: bool,
}

pub struct Bridge {
    config: Config,
    history: Arc<History>,
    decisions: Decisions,
    tokens: Tokens,
    /// From the latest plan. Reasons follow live state, so they are never committed.
    waiting: RwLock<BTreeMap<JobId, WaitReason>>,
    agents: dispatch::Agents,
}

impl Bridge {
    /// Returns once the log has been replayed and this collector leads.
    pub async fn start(config: Config, history: Arc<History>) -> Result<Arc<Self>, BridgeError> {
        let tokens = Tokens::open(&config.dir.join("token.key"))?;
        let decisions = Decisions::open(config.dir.join("raft")).await?;
        let enrolled = decisions.commit(Event::Enrolled(config.nodes.clone())).await;
        enrolled.map_err(|refusal| BridgeError::Raft(refusal.to_string()))?;
        let (waiting, agents) = Default::default();
        Ok(Arc::new(Self { config, history, decisions, tokens, waiting, agents }))
    }

    /// Places jobs and publishes their records, until the log fails.
    pub async fn run(&self) -> BridgeError {
        tokio::select! {
            never = self.place_jobs() => match never {},
            never = self.publish_records() => match never {},
            failure = self.decisions.failure() => failure,
        }
    }

    /// Cancels every unfinished job. Called before [`Self::run`], it lets none of them start.
    pub async fn cancel_all(&self, by: &str) -> Result<(), Refusal> {
        let jobs = self.decisions.scheduler().jobs().keys().copied().collect();
        self.decisions.commit(Event::Cancel { jobs, by: by.into() }).await.map(drop)
    }

    pub async fn close(&self) {
        self.decisions.close().await;
    }

    pub fn has_enrolled(&self, node: &Name) -> bool {
        self.config.nodes.contains(node)
    }

    pub fn cluster(&self) -> &Name {
        &self.config.identity.cluster
    }
}
