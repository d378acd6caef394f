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

use std::io::Cursor;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::encoding::disk::has_free_space;
use anthill_transport::mesh::Mesh;
use openraft::{BasicNode, Raft, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use crate::state::{CommandResult, Proposal};
use crate::storage::bootstrap;
use election::LeaderLease;

pub(crate) use crate::state::committed::CommittedState;

pub(crate) type MemberId = u64;
const SNAPSHOT_INTERVAL_ENTRIES: u64 = 5000;

openraft::declare_raft_types!(
    /// openraft's type configuration. A member's `addr` is its collector's name.
    pub(crate) Types: D = Proposal, R = CommandResult, NodeId = MemberId, Node = BasicNode
);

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

/// Waits until the disk has space. A failed write would stop Raft permanently, while waiting only
/// slows this member down.
pub(crate) async fn wait_for_disk_space(dir: &Path, bytes: usize) {
    while !has_free_space(dir, bytes as u64) {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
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
        let lease = Mutex::default();
        let leaders = watch::Sender::default();
        let proposal_permits = Semaphore::new(proposal::MAX_CONCURRENT_PROPOSALS);
        Ok(Self {
            raft,
            member,
            dir: data.into(),
            committed,
            mesh,
            lease,
            leaders,
            proposal_permits,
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

#[cfg(test)]
mod tests {
    use openraft::testing::{StoreBuilder, Suite};

    use anthill_protocol::config::settings::Settings;

    use super::*;

    /// The suite's other cases append with gaps or overwrite entries. Raft itself does neither, and
    /// `raft-log` rejects both.
    #[tokio::test]
    async fn the_stores_pass_openrafts_own_cases() {
        struct Stores;
        type Built = (
            tempfile::TempDir,
            crate::storage::log::LogStore,
            crate::storage::state_machine::StateMachine,
        );
        impl
            StoreBuilder<
                Types,
                crate::storage::log::LogStore,
                crate::storage::state_machine::StateMachine,
                tempfile::TempDir,
            > for Stores
        {
            async fn build(&self) -> Result<Built, openraft::StorageError<MemberId>> {
                let dir = tempfile::tempdir().unwrap();
                // These cases purge without taking snapshots.
                let log = crate::storage::log::LogStore::open(
                    &dir.path().join("log"),
                    watch::channel(Some(u64::MAX)).1,
                )
                .unwrap();
                let machine = crate::storage::state_machine::StateMachine::open(
                    dir.path().join("snapshot"),
                    CommittedState::new(Settings::default(), None),
                );
                Ok((dir, log, machine.unwrap()))
            }
        }
        macro_rules! cases {
            ($($case:ident)*) => {$(
                let (_dir, log, machine) = Stores.build().await.unwrap();
                Suite::<Types, _, _, Stores, _>::$case(log, machine).await.unwrap();
            )*};
        }
        cases! {
            save_vote get_log_entries limited_get_log_entries try_get_log_entry initial_logs
            get_log_id last_applied_state purge_logs_upto_0 purge_logs_upto_5 purge_logs_upto_20
            delete_logs_since_11 delete_logs_since_0 append_to_log snapshot_meta apply_single
            apply_multiple
        }
        Suite::transfer_snapshot(&Stores).await.unwrap();
    }

    #[tokio::test]
    async fn the_log_is_not_purged_past_the_snapshot_that_is_on_disk() {
        use openraft::storage::RaftLogStorage;
        let dir = tempfile::tempdir().unwrap();
        let (saved, in_snapshot) = watch::channel(Some(6));
        let mut log = crate::storage::log::LogStore::open(dir.path(), in_snapshot).unwrap();
        let through = openraft::LogId { index: 7, ..Default::default() };
        assert!(
            tokio::time::timeout(Duration::from_millis(200), log.purge(through)).await.is_err()
        );
        assert_eq!(log.get_log_state().await.unwrap().last_purged_log_id, None);
        saved.send_replace(Some(7));
        log.purge(through).await.unwrap();
        assert_eq!(log.get_log_state().await.unwrap().last_purged_log_id, Some(through));
    }
}
