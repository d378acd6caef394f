//! Applies committed entries to the scheduler, which lives in memory between snapshots.

use std::io::{self, Cursor};
use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::{codec, disk};
use anthill_scheduler::{Effect, Reply, Scheduler, Stamp};
use bytes::Bytes;
use openraft::storage::RaftStateMachine;
use openraft::{
    EmptyNode, Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, SnapshotMeta,
    StorageError, StorageIOError, StoredMembership,
};

use super::{Committed, MemberId, Proposal, Types};

type Stored<T> = Result<T, StorageError<MemberId>>;
type Meta = SnapshotMeta<MemberId, EmptyNode>;
type Members = StoredMembership<MemberId, EmptyNode>;
/// The snapshot file holds this, with the scheduler already encoded.
type Saved = (Meta, Bytes);

pub(super) struct Machine {
    path: PathBuf,
    committed: Arc<Committed>,
    applied: Option<LogId<MemberId>>,
    members: Members,
}

fn snapshot_failed(error: impl std::error::Error + 'static) -> StorageError<MemberId> {
    StorageIOError::write_snapshot(None, &error).into()
}

fn into_snapshot((meta, state): Saved) -> Snapshot<Types> {
    Snapshot { meta, snapshot: Box::new(Cursor::new(state.into())) }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> disk::Result<T> + Send + 'static,
) -> Stored<T> {
    tokio::task::spawn_blocking(work).await.map_err(snapshot_failed)?.map_err(snapshot_failed)
}

impl Machine {
    pub(super) fn open(path: PathBuf, committed: Arc<Committed>) -> disk::Result<Self> {
        let mut machine = Self { path, committed, applied: None, members: Members::default() };
        if let Some(saved) = disk::load(&machine.path)? {
            machine
                .restore(&saved)
                .map_err(|error| disk::FileError::damaged(&machine.path, error))?;
        }
        Ok(machine)
    }

    fn restore(&mut self, (meta, state): &Saved) -> io::Result<()> {
        let scheduler: Scheduler = codec::decode(state).map_err(io::Error::other)?;
        let jobs = scheduler.jobs().keys().copied().map(Effect::Publish);
        let effects: Vec<_> =
            jobs.chain(scheduler.nodes().keys().cloned().map(Effect::Dispatch)).collect();
        *self.committed.scheduler.write() = scheduler;
        self.committed.announce(effects);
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
                EntryPayload::Normal(Proposal { at, event }) => {
                    let stamp = Stamp { index: log_id.index, at };
                    let (reply, effects) = self.committed.scheduler.write().apply(stamp, event);
                    self.committed.announce(effects);
                    return reply;
                }
                EntryPayload::Membership(members) => {
                    self.members = Members::new(Some(log_id), members)
                }
                EntryPayload::Blank => {}
            }
            Ok(None)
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
            scheduler: self.committed.scheduler.read().clone().into(),
        }
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(&mut self, meta: &Meta, state: Box<Cursor<Vec<u8>>>) -> Stored<()> {
        let (path, saved) = (self.path.clone(), (meta.clone(), state.into_inner().into()));
        self.restore(&saved).map_err(snapshot_failed)?;
        off_thread(move || disk::save(&path, &saved)).await
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let path = self.path.clone();
        Ok(off_thread(move || disk::load(&path)).await?.map(into_snapshot))
    }
}

pub(super) struct Builder {
    path: PathBuf,
    meta: Meta,
    scheduler: Arc<Scheduler>,
}

impl RaftSnapshotBuilder<Types> for Builder {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let (path, meta, scheduler) =
            (self.path.clone(), self.meta.clone(), self.scheduler.clone());
        off_thread(move || {
            let saved = (meta, codec::encode(&scheduler).into());
            disk::save(&path, &saved).map(|()| into_snapshot(saved))
        })
        .await
    }
}
