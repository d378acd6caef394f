//! Raft's log, snapshots and directory on disk, and recovery from them.

pub mod bootstrap;
mod log;
mod state_machine;

use std::io::Cursor;
use std::path::Path;
use std::time::Duration;

use anthill_protocol::encoding::disk::has_free_space;
use openraft::BasicNode;

use crate::state::{CommandResult, Proposal};

pub(crate) type MemberId = u64;

openraft::declare_raft_types!(
    /// openraft's type configuration. A member's `addr` is its collector's name.
    pub(crate) Types: D = Proposal, R = CommandResult, NodeId = MemberId, Node = BasicNode
);

/// Waits until the disk has space. A failed write would stop Raft permanently, while waiting only
/// slows this member down.
async fn wait_for_disk_space(dir: &Path, bytes: usize) {
    while !has_free_space(dir, bytes as u64) {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::settings::Settings;
    use openraft::testing::{StoreBuilder, Suite};
    use tokio::sync::watch;

    use super::log::LogStore;
    use super::state_machine::StateMachine;
    use super::*;
    use crate::state::committed::CommittedState;

    /// The suite's other cases append with gaps or overwrite entries. Raft itself does neither, and
    /// `raft-log` rejects both.
    #[tokio::test]
    async fn the_stores_pass_openrafts_own_cases() {
        struct Stores;
        type Built = (tempfile::TempDir, LogStore, StateMachine);
        impl StoreBuilder<Types, LogStore, StateMachine, tempfile::TempDir> for Stores {
            async fn build(&self) -> Result<Built, openraft::StorageError<MemberId>> {
                let dir = tempfile::tempdir().unwrap();
                // These cases purge without taking snapshots.
                let log = LogStore::open(&dir.path().join("log"), watch::channel(Some(u64::MAX)).1)
                    .unwrap();
                let machine = StateMachine::open(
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
        let mut log = LogStore::open(dir.path(), in_snapshot).unwrap();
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
