//! Applies committed entries to the state, which lives in memory between snapshots.

use std::io::{self, Cursor};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::{codec, disk};

use bytes::Bytes;
use openraft::storage::RaftStateMachine;
use openraft::{
    BasicNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, SnapshotMeta,
    StorageError, StorageIOError, StoredMembership,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Committed, MemberId, Types, wait_for_room};
use crate::state::{Decided, Reply, State};

const CHECK_PUBLISHED_EVERY: Duration = Duration::from_millis(50);

type Stored<T> = Result<T, StorageError<MemberId>>;
pub(super) type Meta = SnapshotMeta<MemberId, BasicNode>;
type Members = StoredMembership<MemberId, BasicNode>;
/// The snapshot file holds this, with the state already encoded.
pub(super) type Saved = (Meta, Bytes);

pub(super) struct Machine {
    path: PathBuf,
    committed: Arc<Committed>,
    applied: Option<LogId<MemberId>>,
    members: Members,
    saved: InFile,
}

/// The last index in the snapshot file. The lock is held while that is written.
type InFile = Arc<Mutex<watch::Sender<Option<u64>>>>;

fn snapshot_failed(error: impl std::error::Error + 'static) -> StorageError<MemberId> {
    StorageIOError::write_snapshot(None, &error).into()
}

fn into_snapshot((meta, state): Saved) -> Snapshot<Types> {
    Snapshot { meta, snapshot: Box::new(Cursor::new(state.into())) }
}

/// A snapshot of ours that is finished late must not replace a newer one from the leader.
async fn save(path: PathBuf, in_file: InFile, saved: Saved) -> Stored<()> {
    wait_for_room(path.parent().unwrap_or(&path), saved.1.len()).await;
    let write = move || {
        let (in_file, index) = (in_file.lock(), saved.0.last_log_id.map(|id| id.index));
        if index >= *in_file.borrow() {
            disk::save(&path, &saved)?;
            in_file.send_replace(index);
        }
        disk::Result::Ok(())
    };
    off_thread(write).await.map_err(snapshot_failed)
}

impl Machine {
    pub(super) fn open(path: PathBuf, committed: Arc<Committed>) -> disk::Result<Self> {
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

    pub(super) fn in_file(&self) -> watch::Receiver<Option<u64>> {
        self.saved.lock().subscribe()
    }

    fn restore(&mut self, (meta, state): &Saved) -> io::Result<()> {
        let state = codec::decode(state).map_err(io::Error::other)?;
        self.committed.replace(state, meta.last_log_id.map_or(0, |id| id.index));
        (self.applied, self.members) = (meta.last_log_id, meta.last_membership.clone());
        Ok(())
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> Stored<(Option<LogId<MemberId>>, Members)> {
        Ok((self.applied, self.members.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> Stored<Vec<Reply>>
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
            self.committed.reach(log_id.index);
            Ok(Decided::default())
        });
        Ok(replies.collect())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        let meta = Meta {
            last_log_id: self.applied,
            last_membership: self.members.clone(),
            snapshot_id: anthill_protocol::RandomId::generate().to_string(),
        };
        Builder {
            path: self.path.clone(),
            meta,
            saved: self.saved.clone(),
            state: self.committed.state().clone().into(),
            committed: self.committed.clone(),
        }
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(&mut self, meta: &Meta, state: Box<Cursor<Vec<u8>>>) -> Stored<()> {
        let (path, saved) = (self.path.clone(), (meta.clone(), state.into_inner().into()));
        self.restore(&saved).map_err(snapshot_failed)?;
        let index = meta.last_log_id.map_or(0, |id| id.index);
        tracing::info!("installed the leader's snapshot, up to decision {index}");
        save(path, self.saved.clone(), saved).await
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let path = self.path.clone();
        Ok(off_thread(move || disk::load(&path)).await.map_err(snapshot_failed)?.map(into_snapshot))
    }
}

pub(super) struct Builder {
    path: PathBuf,
    meta: Meta,
    saved: InFile,
    state: Arc<State>,
    committed: Arc<Committed>,
}

impl Builder {
    /// The state does not hold the admins' log, and a restart replays only what follows the
    /// snapshot. So an action that history had yet to get would be lost in a crash.
    async fn await_published_actions(&self) {
        let mut waiting = self.committed.unpublished_actions();
        while !waiting.is_empty() {
            tokio::time::sleep(CHECK_PUBLISHED_EVERY).await;
            let unpublished = self.committed.unpublished_actions();
            waiting.retain(|one| unpublished.iter().any(|it| (it.at, it.id) == (one.at, one.id)));
        }
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        self.await_published_actions().await;
        let state = self.state.clone();
        let saved: Saved =
            (self.meta.clone(), off_thread(move || codec::encode(&state)).await.into());
        save(self.path.clone(), self.saved.clone(), saved.clone()).await?;
        Ok(into_snapshot(saved))
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::settings::{Change, Settings};
    use jiff::Timestamp;
    use tokio::time::timeout;

    use super::*;
    use crate::Caller;
    use crate::amendment::Amendment;
    use crate::state::{Decision, Proposal};

    #[tokio::test]
    async fn a_snapshot_is_saved_only_once_history_has_the_admins_actions_in_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("snapshot");
        let committed = Committed::new(Settings::default(), None);
        let mut machine = Machine::open(path.clone(), committed.clone()).unwrap();
        let decision = Decision::Amend(Amendment::Change(Change::AddAdmin("alice".into())));
        let action = Caller::behind_proxy("root".into()).action(RandomId(1), "added alice".into());
        let proposal = Proposal { at: Timestamp::UNIX_EPOCH, decision, action: Some(action) };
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
