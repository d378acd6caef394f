//! Replicates the state with Raft. Every change to the queue or the settings goes through
//! [`Consensus`].
//!
//! Any collector can send a `proposal` to the leader over the `network`. `election` tracks the
//! leader and its lease, and `membership` keeps the voters in line with the settings. `compaction`
//! triggers snapshots, and `completeness` decides whether the local copy may be listed.

mod compaction;
mod completeness;
mod election;
mod membership;
mod network;
mod proposal;
#[cfg(test)]
mod threshold_tests;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_transport::mesh::Mesh;
use openraft::{Raft, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use crate::state::committed::CommittedState;
use crate::storage::{MemberId, Types, bootstrap};
use election::LeaderLease;

pub use network::RpcError;

const SNAPSHOT_INTERVAL_ENTRIES: u64 = 5000;

/// This collector's member of the Raft group, and its copy of the committed state.
pub struct Consensus {
    raft: Raft<Types>,
    member: MemberId,
    dir: PathBuf,
    committed: Arc<CommittedState>,
    mesh: Arc<Mesh>,
    lease: Mutex<Option<LeaderLease>>,
    leaders: watch::Sender<Option<Name>>,
    proposal_permits: Semaphore,
}

impl Deref for Consensus {
    type Target = CommittedState;

    fn deref(&self) -> &CommittedState {
        &self.committed
    }
}

/// Why Raft could not start, or has stopped.
#[derive(Debug, thiserror::Error)]
pub enum ConsensusError {
    #[error(transparent)]
    File(#[from] anthill_protocol::encoding::disk::FileError),
    #[error("{0}")]
    Unopened(String),
    #[error("the queue's log failed: {0}")]
    Stopped(String),
}

fn raft_error(error: impl ToString) -> ConsensusError {
    ConsensusError::Stopped(error.to_string())
}

impl Consensus {
    pub async fn open(
        data: &Path,
        committed: Arc<CommittedState>,
        mesh: Arc<Mesh>,
    ) -> Result<Self, ConsensusError> {
        let config = openraft::Config {
            heartbeat_interval: 400,
            election_timeout_min: 800,
            election_timeout_max: 1100,
            enable_elect: false,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_INTERVAL_ENTRIES),
            install_snapshot_timeout: 60_000,
            ..Default::default()
        };
        let config = Arc::new(config.validate().map_err(raft_error)?);
        let (member, log, machine) = bootstrap::open(data, committed.clone())
            .map_err(|error| ConsensusError::Unopened(error.to_string()))?;
        let raft = Raft::new(member, config, network::Network(mesh.clone()), log, machine);
        let raft = raft.await.map_err(|error| ConsensusError::Unopened(error.to_string()))?;
        Ok(Self {
            raft,
            member,
            dir: data.into(),
            committed,
            mesh,
            lease: Mutex::default(),
            leaders: watch::Sender::default(),
            proposal_permits: Semaphore::new(proposal::MAX_CONCURRENT_PROPOSALS),
        })
    }

    /// Runs the background tasks. Returns only if Raft stops, which happens when its disk fails.
    pub async fn run(&self) -> ConsensusError {
        let mut metrics = self.raft.metrics();
        let stopped = async {
            match metrics.wait_for(|metrics| metrics.running_state.is_err()).await {
                Ok(metrics) => {
                    metrics.running_state.clone().map_or_else(raft_error, |()| raft_error(""))
                }
                Err(stopped) => raft_error(stopped),
            }
        };
        tokio::select! {
            failure = stopped => failure,
            never = self.renew_lease() => match never {},
            never = self.watch_leader() => match never {},
            never = self.fetch_newer_settings() => match never {},
            never = self.reconcile_membership() => match never {},
            never = self.compact() => match never {},
        }
    }

    pub async fn close(&self) {
        // Raft may have stopped already, or be waiting for disk space.
        let _ = tokio::time::timeout(Duration::from_secs(2), self.raft.shutdown()).await;
    }
}
