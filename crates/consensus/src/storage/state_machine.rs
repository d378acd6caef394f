//! Raft's state machine: applies committed entries to the in-memory state, and saves and loads
//! snapshots.

use std::io::{self, Cursor};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::encoding::{codec, disk};
use anthill_transport::blocking::run_blocking;
use bytes::Bytes;
use openraft::storage::RaftStateMachine;
use openraft::{
    BasicNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, SnapshotMeta,
    StorageError, StorageIOError, StoredMembership,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{MemberId, Types, wait_for_disk_space};
use crate::state::committed::CommittedState;
use crate::state::{Applied, CommandResult, ReplicatedState};

const PUBLISHED_POLL_INTERVAL: Duration = Duration::from_millis(50);

type StorageResult<T> = Result<T, StorageError<MemberId>>;
pub(super) type Meta = SnapshotMeta<MemberId, BasicNode>;
type Members = StoredMembership<MemberId, BasicNode>;
/// The contents of the snapshot file: its metadata and the encoded state.
pub(super) type SnapshotFile = (Meta, Bytes);

pub(crate) struct StateMachine {
    path: PathBuf,
    committed: Arc<CommittedState>,
    applied: Option<LogId<MemberId>>,
    members: Members,
    saved: SavedIndex,
}

/// The last index in the snapshot file. The lock is held while the file is written.
type SavedIndex = Arc<Mutex<watch::Sender<Option<u64>>>>;

fn snapshot_failed(error: impl std::error::Error + 'static) -> StorageError<MemberId> {
    StorageIOError::write_snapshot(None, &error).into()
}

fn into_snapshot((meta, state): SnapshotFile) -> Snapshot<Types> {
    Snapshot { meta, snapshot: Box::new(Cursor::new(state.into())) }
}

/// Saves a snapshot unless a newer one is on disk, so that a slow local snapshot does not replace
/// one from the leader.
async fn save(path: PathBuf, saved_index: SavedIndex, saved: SnapshotFile) -> StorageResult<()> {
    wait_for_disk_space(path.parent().unwrap_or(&path), saved.1.len()).await;
    let write = move || {
        let saved_index = saved_index.lock();
        let index = saved.0.last_log_id.map(|id| id.index);
        if index >= *saved_index.borrow() {
            disk::save(&path, &saved)?;
            saved_index.send_replace(index);
        }
        disk::Result::Ok(())
    };
    run_blocking(write).await.map_err(snapshot_failed)
}

impl StateMachine {
    pub(crate) fn open(path: PathBuf, committed: Arc<CommittedState>) -> disk::Result<Self> {
        let mut machine = Self {
            path,
            committed,
            applied: None,
            members: Members::default(),
            saved: Arc::default(),
        };
        if let Some(saved) = disk::load(&machine.path)? {
            machine
                .restore(&saved)
                .map_err(|error| disk::FileError::damaged(&machine.path, error))?;
        }
        machine.saved.lock().send_replace(machine.applied.map(|id| id.index));
        Ok(machine)
    }

    pub(super) fn saved_index(&self) -> watch::Receiver<Option<u64>> {
        self.saved.lock().subscribe()
    }

    fn restore(&mut self, (meta, state): &SnapshotFile) -> io::Result<()> {
        let state = codec::decode(state).map_err(io::Error::other)?;
        self.committed.replace(state, meta.last_log_id.map_or(0, |id| id.index));
        self.applied = meta.last_log_id;
        self.members = meta.last_membership.clone();
        Ok(())
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> StorageResult<(Option<LogId<MemberId>>, Members)> {
        Ok((self.applied, self.members.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> StorageResult<Vec<CommandResult>>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
        I::IntoIter: Send,
    {
        let replies = entries.into_iter().map(|Entry { log_id, payload }| {
            self.applied = Some(log_id);
            match payload {
                EntryPayload::Normal(proposal) => {
                    return self.committed.apply(log_id.index, proposal);
                }
                EntryPayload::Membership(members) => {
                    self.members = Members::new(Some(log_id), members)
                }
                EntryPayload::Blank => {}
            }
            self.committed.advance_to(log_id.index);
            Ok(Applied::default())
        });
        Ok(replies.collect())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let meta = Meta {
            last_log_id: self.applied,
            last_membership: self.members.clone(),
            snapshot_id: anthill_protocol::RandomId::generate().to_string(),
        };
        SnapshotBuilder {
            path: self.path.clone(),
            meta,
            saved: self.saved.clone(),
            state: self.committed.state().clone().into(),
            committed: self.committed.clone(),
        }
    }

    async fn begin_receiving_snapshot(&mut self) -> StorageResult<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(
        &mut self,
        meta: &Meta,
        state: Box<Cursor<Vec<u8>>>,
    ) -> StorageResult<()> {
        let path = self.path.clone();
        let saved = (meta.clone(), state.into_inner().into());
        self.restore(&saved).map_err(snapshot_failed)?;
        let index = meta.last_log_id.map_or(0, |id| id.index);
        tracing::info!("installed the leader's snapshot, up to log entry {index}");
        save(path, self.saved.clone(), saved).await
    }

    async fn get_current_snapshot(&mut self) -> StorageResult<Option<Snapshot<Types>>> {
        let path = self.path.clone();
        Ok(run_blocking(move || disk::load(&path))
            .await
            .map_err(snapshot_failed)?
            .map(into_snapshot))
    }
}

pub(crate) struct SnapshotBuilder {
    path: PathBuf,
    meta: Meta,
    saved: SavedIndex,
    state: Arc<ReplicatedState>,
    committed: Arc<CommittedState>,
}

impl SnapshotBuilder {
    /// Waits until history has the admin actions that this snapshot covers. The state does not hold
    /// the admin log, and a restart replays only what follows the snapshot, so a crash would
    /// otherwise lose them.
    async fn await_published_actions(&self) {
        let mut waiting = self.committed.unpublished_actions();
        while !waiting.is_empty() {
            tokio::time::sleep(PUBLISHED_POLL_INTERVAL).await;
            let unpublished = self.committed.unpublished_actions();
            waiting.retain(|one| unpublished.iter().any(|it| (it.at, it.id) == (one.at, one.id)));
        }
    }
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    async fn build_snapshot(&mut self) -> StorageResult<Snapshot<Types>> {
        self.await_published_actions().await;
        let state = self.state.clone();
        let saved: SnapshotFile =
            (self.meta.clone(), run_blocking(move || codec::encode(&state)).await.into());
        save(self.path.clone(), self.saved.clone(), saved.clone()).await?;
        tracing::debug!(
            index = self.meta.last_log_id.map(|id| id.index),
            bytes = saved.1.len(),
            "saved a snapshot"
        );
        Ok(into_snapshot(saved))
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::settings::{Settings, SettingsChange};
    use jiff::Timestamp;
    use tokio::time::timeout;

    use super::*;
    use crate::state::settings_change::SettingsCommand;
    use crate::state::{Command, Proposal};

    #[tokio::test]
    async fn a_snapshot_is_saved_only_once_history_has_the_admins_actions_in_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("snapshot");
        let committed = CommittedState::new(Settings::default(), None);
        let mut machine = StateMachine::open(path.clone(), committed.clone()).unwrap();
        let command =
            Command::Settings(SettingsCommand::Change(SettingsChange::AddAdmin("alice".into())));
        let action = crate::state::test_admin_action(1, "added alice");
        let proposal = Proposal { at: Timestamp::UNIX_EPOCH, command, action: Some(action) };
        committed.apply(1, proposal).unwrap();

        let mut builder = machine.get_snapshot_builder().await;
        let mut building = std::pin::pin!(builder.build_snapshot());
        assert!(timeout(Duration::from_secs(1), &mut building).await.is_err());
        assert!(!path.exists());
        committed.mark_published(&[], &committed.unpublished_actions());
        building.await.unwrap();
        assert!(path.exists());
    }
}
