//! The state, replicated by Raft. Every decision takes this one path.
//!
//! `log` and `machine` store it, and `committed` is this collector's copy. Any collector takes a
//! decision to the `leader`, over the `network`. `election` says who leads, and that one's
//! `steering` keeps the voters in line with the settings.

mod committed;
mod compaction;
mod completeness;
mod election;
pub(crate) mod founding;
mod leader;
mod lock;
mod log;
mod machine;
mod network;
mod steering;
#[cfg(test)]
pub(crate) mod threshold_tests;

use std::io::Cursor;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{Mesh, has_room};
use anthill_protocol::Name;
use openraft::{BasicNode, Raft, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

pub(crate) use self::committed::Committed;
use self::election::Mandate;
use crate::BridgeError;
use crate::state::{Proposal, Reply};

type MemberId = u64;
const SNAPSHOT_EVERY_ENTRIES: u64 = 5000;

openraft::declare_raft_types!(
    /// A member's `addr` is its collector's name.
    pub(crate) Types: D = Proposal, R = Reply, NodeId = MemberId, Node = BasicNode
);

pub(crate) struct Decisions {
    raft: Raft<Types>,
    member: MemberId,
    dir: PathBuf,
    committed: Arc<Committed>,
    mesh: Arc<Mesh>,
    mandate: Mutex<Option<Mandate>>,
    leaders: watch::Sender<Option<Name>>,
    errands: Semaphore,
}

impl Deref for Decisions {
    type Target = Committed;

    fn deref(&self) -> &Committed {
        &self.committed
    }
}

fn raft_error(error: impl ToString) -> BridgeError {
    BridgeError::Raft(error.to_string())
}

/// A failed write would stop Raft for good. One that waits only makes this member slow.
async fn wait_for_room(dir: &Path, bytes: usize) {
    while !has_room(dir, bytes as u64) {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

impl Decisions {
    pub(crate) async fn open(
        data: &Path,
        committed: Arc<Committed>,
        mesh: Arc<Mesh>,
    ) -> Result<Self, BridgeError> {
        let config = openraft::Config {
            heartbeat_interval: 400,
            election_timeout_min: 800,
            election_timeout_max: 1100,
            enable_elect: false,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_EVERY_ENTRIES),
            install_snapshot_timeout: 60_000,
            ..Default::default()
        };
        let config = Arc::new(config.validate().map_err(raft_error)?);
        let (member, log, machine) = founding::open(data, committed.clone())
            .map_err(|error| BridgeError::Unopened(error.to_string()))?;
        let raft = Raft::new(member, config, network::Network(mesh.clone()), log, machine);
        let (raft, mandate, leaders) = (
            raft.await.map_err(|error| BridgeError::Unopened(error.to_string()))?,
            Mutex::default(),
            watch::Sender::default(),
        );
        let errands = Semaphore::new(leader::ERRANDS_AT_ONCE);
        Ok(Self { raft, member, dir: data.into(), committed, mesh, mandate, leaders, errands })
    }

    /// Returns only if Raft stops, which it does when its disk fails.
    pub(crate) async fn run(&self) -> BridgeError {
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
            never = self.renew_mandate() => match never {},
            never = self.watch_leader() => match never {},
            never = self.fetch_newer_settings() => match never {},
            never = self.steer() => match never {},
            never = self.compact() => match never {},
        }
    }

    pub(crate) async fn close(&self) {
        // It may have stopped already, or be waiting for room.
        let _ = tokio::time::timeout(Duration::from_secs(2), self.raft.shutdown()).await;
    }
}

#[cfg(test)]
mod tests {
    use openraft::testing::{StoreBuilder, Suite};

    use anthill_protocol::settings::Settings;

    use super::*;

    /// The suite's other cases append holes or overwrite entries. Raft itself does neither, and
    /// `raft-log` refuses both.
    #[tokio::test]
    async fn the_stores_pass_openrafts_own_cases() {
        struct Stores;
        type Built = (tempfile::TempDir, log::Log, machine::Machine);
        impl StoreBuilder<Types, log::Log, machine::Machine, tempfile::TempDir> for Stores {
            async fn build(&self) -> Result<Built, openraft::StorageError<MemberId>> {
                let dir = tempfile::tempdir().unwrap();
                // The cases purge without making snapshots.
                let log = log::Log::open(&dir.path().join("log"), watch::channel(Some(u64::MAX)).1)
                    .unwrap();
                let machine = machine::Machine::open(
                    dir.path().join("snapshot"),
                    Committed::new(Settings::default(), None),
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
        let (dir, (saved, in_snapshot)) = (tempfile::tempdir().unwrap(), watch::channel(Some(6)));
        let mut log = log::Log::open(dir.path(), in_snapshot).unwrap();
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
