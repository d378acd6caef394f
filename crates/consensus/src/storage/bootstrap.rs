//! Creates, opens and recovers Raft's directory, which holds this member's id, its snapshot and its
//! log.
//!
//! The id is kept and discarded together with the log. A collector that has lost its log has also
//! forgotten its votes, so it must rejoin as a new member.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_protocol::config::settings::{AdminAction, Settings};
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, FileError, PathContext};
use anthill_protocol::reservation::format_local_time;
use anthill_protocol::{Name, RandomId};
use jiff::Timestamp;
use openraft::{BasicNode, Entry, EntryPayload, LogId, Membership, StoredMembership};
use tokio::sync::watch;

use super::log::{self, LogStore};
use super::state_machine::{Meta, SnapshotFile, StateMachine};
use super::{MemberId, Types};
use crate::state::ReplicatedState;
use crate::state::committed::CommittedState;

const MEMBER_FILE: &str = "member";
const SNAPSHOT_FILE: &str = "snapshot";
const LOG_DIR: &str = "log";
/// The last index in a new group's initial snapshot.
const FIRST_INDEX: u64 = 1;

fn dir(data: &Path) -> PathBuf {
    data.join("raft")
}

/// Whether the log and snapshot exist. The member id may still be missing.
pub fn exists(data: &Path) -> bool {
    [LOG_DIR, SNAPSHOT_FILE].iter().all(|part| dir(data).join(part).exists())
}

fn remove(dir: &Path) -> disk::Result<()> {
    if dir.exists() { fs::remove_dir_all(dir).at(dir) } else { Ok(()) }
}

/// Renames Raft's directory to `raft.former`, replacing any earlier directory of that name.
/// Deleting it instead could leave a half-deleted directory for the next start to open.
pub fn discard(data: &Path) -> disk::Result<()> {
    let dir = dir(data);
    let former = data.join("raft.former");
    if dir.exists() {
        remove(&former)?;
        fs::rename(&dir, former).at(&dir)?;
    }
    Ok(())
}

/// Creates a Raft group with the given state and one new member.
pub fn create_group(data: &Path, state: &ReplicatedState, name: &Name) -> disk::Result<()> {
    let member = RandomId::generate().0;
    let draft = data.join("raft.draft");
    let first = LogId { index: FIRST_INDEX, ..LogId::default() };
    let members = BTreeMap::from([(member, BasicNode::new(name))]);
    let membership = Membership::new(vec![BTreeSet::from([member])], members);
    let meta = Meta {
        last_log_id: Some(first),
        last_membership: StoredMembership::new(Some(first), membership),
        snapshot_id: RandomId::generate().to_string(),
    };
    remove(&draft)?;
    disk::create_dir(&draft.join(LOG_DIR), 0o700)?;
    disk::save::<SnapshotFile>(&draft.join(SNAPSHOT_FILE), &(meta, codec::encode(state).into()))?;
    disk::save(&draft.join(MEMBER_FILE), &member)?;
    discard(data)?;
    fs::rename(&draft, dir(data)).at(&draft)?;
    disk::sync_parent(&draft)
}

pub(crate) fn open(
    data: &Path,
    committed: Arc<CommittedState>,
) -> disk::Result<(MemberId, LogStore, StateMachine)> {
    let dir = dir(data);
    let member = match disk::load(&dir.join(MEMBER_FILE))?.filter(|_| dir.join(LOG_DIR).exists()) {
        Some(member) => member,
        None => {
            let member = RandomId::generate().0;
            discard(data)?;
            disk::create_dir(&dir.join(LOG_DIR), 0o700)?;
            disk::save(&dir.join(MEMBER_FILE), &member).map(|()| member)?
        }
    };
    let machine = StateMachine::open(dir.join(SNAPSHOT_FILE), committed)?;
    Ok((member, LogStore::open(&dir.join(LOG_DIR), machine.saved_index())?, machine))
}

fn load<T: serde::de::DeserializeOwned>(data: &Path, file: &str) -> disk::Result<T> {
    let path = dir(data).join(file);
    disk::load(&path)?.ok_or(ErrorKind::NotFound).at(&path)
}

/// Opens the log while no collector is running. A missing log is an error.
fn open_log(data: &Path) -> disk::Result<LogStore> {
    let path = dir(data).join(LOG_DIR);
    path.metadata().at(&path)?;
    LogStore::open(&path, watch::channel(None).1)
}

fn entries(data: &Path, first: u64) -> disk::Result<Vec<Entry<Types>>> {
    open_log(data)?.entries(first, u64::MAX).at(&dir(data).join(LOG_DIR))
}

fn truncated_log_error(data: &Path) -> FileError {
    FileError::damaged(&dir(data).join(LOG_DIR), "its latest entries are missing")
}

fn last_index(meta: &Meta) -> u64 {
    meta.last_log_id.map_or(0, |id| id.index)
}

/// Returns the snapshot's state and the index of the entry that follows it.
fn snapshot(data: &Path) -> disk::Result<(ReplicatedState, u64)> {
    let (meta, state): SnapshotFile = load(data, SNAPSHOT_FILE)?;
    let damaged = |error| FileError::damaged(&dir(data).join(SNAPSHOT_FILE), error);
    Ok((codec::decode(&state).map_err(damaged)?, last_index(&meta) + 1))
}

/// Applies the consecutive entries from index `first`, stopping at any gap. Returns the time of the
/// last command among them, and the admin actions that took effect.
fn replay(
    state: &mut ReplicatedState,
    first: u64,
    entries: Vec<Entry<Types>>,
) -> (Option<Timestamp>, Vec<AdminAction>) {
    let later = entries.into_iter().filter(|entry| entry.log_id.index >= first);
    let consecutive = later.zip(first..).take_while(|(entry, index)| entry.log_id.index == *index);
    let mut last_at = None;
    let mut actions = Vec::new();
    for (entry, index) in consecutive {
        if let EntryPayload::Normal(proposal) = entry.payload {
            last_at = Some(proposal.at);
            let action = proposal.action.clone();
            let (reply, _) = state.apply(index, proposal);
            if reply.is_ok_and(|applied| applied.revision.index == index) {
                actions.extend(action);
            }
        }
    }
    (last_at, actions)
}

/// Returns each member of the newest configuration, with its collector's name.
fn members(data: &Path) -> disk::Result<BTreeMap<MemberId, String>> {
    let (meta, _): SnapshotFile = load(data, SNAPSHOT_FILE)?;
    let mut newest = meta.last_membership.membership().clone();
    for entry in entries(data, last_index(&meta) + 1)? {
        if let EntryPayload::Membership(membership) = entry.payload {
            newest = membership;
        }
    }
    Ok(newest.nodes().map(|(&id, node)| (id, node.addr.clone())).collect())
}

/// Returns this member's name according to the log.
pub fn own_name(data: &Path) -> disk::Result<Option<Name>> {
    let member: MemberId = load(data, MEMBER_FILE)?;
    Ok(members(data)?.get(&member).and_then(|name| name.parse().ok()))
}

/// Checks that a cluster's only collector can read everything that it committed, and restores its
/// member id from the log if that file is lost.
///
/// A collector with peers must not do this. Its log could be a partial copy, and the id could
/// belong to a former member whose votes it has forgotten.
pub fn prepare_sole_member(
    data: &Path,
    name: &Name,
    saved_settings: &Settings,
) -> disk::Result<()> {
    let path = dir(data).join(SNAPSHOT_FILE);
    path.metadata().at(&path)?;
    // A truncated log opens without an error, but the settings file is saved after the log and so
    // reveals the loss.
    let saved_index = saved_settings.revision.index;
    if open_log(data)?.last_index() < saved_index
        && last_index(&load::<SnapshotFile>(data, SNAPSHOT_FILE)?.0) < saved_index
    {
        return Err(truncated_log_error(data));
    }
    match load::<MemberId>(data, MEMBER_FILE) {
        Err(error) if error.is_corruption() => match Vec::from_iter(members(data)?).as_slice() {
            [(member, only)] if only == name.as_str() => {
                tracing::warn!(%error, "taking this member's id from the queue's log");
                disk::save(&dir(data).join(MEMBER_FILE), member)
            }
            _ => Err(error),
        },
        other => other.map(drop),
    }
}

/// Returns the settings as of the last entry that is known to be committed.
pub fn committed_settings(data: &Path) -> disk::Result<Settings> {
    let (mut state, first) = snapshot(data)?;
    let end = open_log(data)?.committed_index() + 1;
    let mut entries = entries(data, first)?;
    entries.retain(|entry| entry.log_id.index < end);
    replay(&mut state, first, entries);
    Ok(state.settings)
}

/// Describes which log entries a recovered state has lost, and why.
#[derive(Debug, thiserror::Error)]
pub enum DataLoss {
    #[error(
        "{cause}, so changes to jobs, partitions, accounts, limits and reservations after {} are lost",
        after.map_or("the last snapshot".into(), format_local_time)
    )]
    Partial { cause: FileError, after: Option<Timestamp> },
    #[error(
        "{0}, so unfinished jobs and all partitions, accounts, limits and reservations are lost"
    )]
    Total(FileError),
}

/// Rebuilds the state from the snapshot and as much of the log as can be read. Entries not known to
/// be committed are included, since they may have been. The log's admin actions are returned too,
/// because history may lack them.
pub fn last_known_state(
    data: &Path,
    saved_settings: &Settings,
) -> disk::Result<(ReplicatedState, Vec<AdminAction>, Option<DataLoss>)> {
    let path = dir(data).join(LOG_DIR);
    let (entries, damage) = match entries(data, 0) {
        Ok(entries) => (entries, None),
        Err(error) if !path.exists() => (Vec::new(), Some(error)),
        Err(error) => (log::entries_before_damage(&path)?, Some(error)),
    };
    // A cluster that was never recovered started empty, so a complete log needs no snapshot.
    let is_complete_log = entries.first().is_some_and(|one| one.log_id.index == FIRST_INDEX + 1);
    let (mut state, first) = match snapshot(data) {
        Ok(found) => found,
        Err(error) if !error.is_corruption() => return Err(error),
        Err(_) if is_complete_log && saved_settings.revision.epoch == 0 => {
            let settings =
                Settings { collectors: saved_settings.collectors.clone(), ..Settings::default() };
            (ReplicatedState::with_settings(settings), FIRST_INDEX + 1)
        }
        Err(error) => {
            return Ok((ReplicatedState::default(), Vec::new(), Some(DataLoss::Total(error))));
        }
    };
    let (after, actions) = replay(&mut state, first, entries);
    let is_truncated =
        saved_settings.collectors.len() == 1 && state.settings.revision < saved_settings.revision;
    let damage = damage.or_else(|| is_truncated.then(|| truncated_log_error(data)));
    Ok((state, actions, damage.map(|cause| DataLoss::Partial { cause, after })))
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::settings::SettingsChange;

    use super::*;
    use crate::state::settings_change::SettingsCommand;
    use crate::state::{Command, Proposal};

    #[test]
    fn a_replay_returns_each_applied_admin_action_once() {
        let entries = [(1, "alice"), (1, "alice"), (2, "bob")].into_iter().zip(1..);
        let entries = entries.map(|((id, name), index)| {
            let command =
                Command::Settings(SettingsCommand::Change(SettingsChange::AddAdmin(name.into())));
            let action = crate::state::test_admin_action(id, name);
            let proposal = Proposal { at: Timestamp::UNIX_EPOCH, command, action: Some(action) };
            Entry {
                log_id: LogId { index, ..LogId::default() },
                payload: EntryPayload::Normal(proposal),
            }
        });
        let (_, actions) = replay(&mut ReplicatedState::default(), 1, entries.collect());
        assert_eq!(Vec::from_iter(actions.into_iter().map(|one| one.action)), ["alice", "bob"]);
    }
}
