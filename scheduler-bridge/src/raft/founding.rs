//! Raft's folder: this member's id, its snapshot and its log.
//!
//! The id lives and dies with the log. A collector that has lost its log has also forgotten its
//! votes, so it must come back as another member.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::reservation::clock_time;
use anthill_protocol::settings::{AdminAction, Settings};
use anthill_protocol::{Name, RandomId, codec};
use jiff::Timestamp;
use openraft::{BasicNode, Entry, EntryPayload, LogId, Membership, StoredMembership};

use tokio::sync::watch;

use super::log::{self, Log};
use super::machine::{Machine, Meta, Saved};
use super::{Committed, MemberId, Types};
use crate::state::State;

const MEMBER: &str = "member";
const SNAPSHOT: &str = "snapshot";
const LOG: &str = "log";
/// Where the snapshot of a new group ends.
const FIRST_INDEX: u64 = 1;

fn dir(data: &Path) -> PathBuf {
    data.join("raft")
}

/// Whether the queue is there, if perhaps not the member's id.
pub(crate) fn exists(data: &Path) -> bool {
    [LOG, SNAPSHOT].iter().all(|part| dir(data).join(part).exists())
}

fn remove(dir: &Path) -> disk::Result<()> {
    if dir.exists() { fs::remove_dir_all(dir).at(dir) } else { Ok(()) }
}

/// The folder is moved first, so that no half of it is ever opened, and the last is kept.
pub(crate) fn forget(data: &Path) -> disk::Result<()> {
    let (dir, former) = (dir(data), data.join("raft.former"));
    if dir.exists() {
        remove(&former)?;
        fs::rename(&dir, former).at(&dir)?;
    }
    Ok(())
}

/// Starts a group that has `state` and one new member.
pub(crate) fn found(data: &Path, state: &State, name: &Name) -> disk::Result<()> {
    let (member, draft) = (RandomId::generate().0, data.join("raft.draft"));
    let first = LogId { index: FIRST_INDEX, ..LogId::default() };
    let members = BTreeMap::from([(member, BasicNode::new(name))]);
    let membership = Membership::new(vec![BTreeSet::from([member])], members);
    let meta = Meta {
        last_log_id: Some(first),
        last_membership: StoredMembership::new(Some(first), membership),
        snapshot_id: RandomId::generate().to_string(),
    };
    remove(&draft)?;
    disk::create_dir(&draft.join(LOG), 0o700)?;
    disk::save::<Saved>(&draft.join(SNAPSHOT), &(meta, codec::encode(state).into()))?;
    disk::save(&draft.join(MEMBER), &member)?;
    forget(data)?;
    fs::rename(&draft, dir(data)).at(&draft)?;
    disk::sync_parent(&draft)
}

pub(super) fn open(
    data: &Path,
    committed: Arc<Committed>,
) -> disk::Result<(MemberId, Log, Machine)> {
    let dir = dir(data);
    let member = match disk::load(&dir.join(MEMBER))?.filter(|_| dir.join(LOG).exists()) {
        Some(member) => member,
        None => {
            let member = RandomId::generate().0;
            forget(data)?;
            disk::create_dir(&dir.join(LOG), 0o700)?;
            disk::save(&dir.join(MEMBER), &member).map(|()| member)?
        }
    };
    let machine = Machine::open(dir.join(SNAPSHOT), committed)?;
    Ok((member, Log::open(&dir.join(LOG), machine.in_file())?, machine))
}

fn load<T: serde::de::DeserializeOwned>(data: &Path, file: &str) -> disk::Result<T> {
    let path = dir(data).join(file);
    disk::load(&path)?.ok_or(ErrorKind::NotFound).at(&path)
}

/// Opens the log while no collector runs. A missing one is an error.
fn open_log(data: &Path) -> disk::Result<Log> {
    let path = dir(data).join(LOG);
    path.metadata().at(&path)?;
    Log::open(&path, watch::channel(None).1)
}

fn entries(data: &Path, first: u64) -> disk::Result<Vec<Entry<Types>>> {
    open_log(data)?.entries(first, u64::MAX).at(&dir(data).join(LOG))
}

fn cut_short(data: &Path) -> FileError {
    FileError::damaged(&dir(data).join(LOG), "its latest decisions are missing")
}

fn last_index(meta: &Meta) -> u64 {
    meta.last_log_id.map_or(0, |id| id.index)
}

/// The snapshot's state, and the index of the entry that follows it.
fn snapshot(data: &Path) -> disk::Result<(State, u64)> {
    let (meta, state): Saved = load(data, SNAPSHOT)?;
    let damaged = |error| FileError::damaged(&dir(data).join(SNAPSHOT), error);
    Ok((codec::decode(&state).map_err(damaged)?, last_index(&meta) + 1))
}

/// Applies the entries that follow without a hole from index `first`. Returns the time of the last
/// decision among them, and the admins' actions that took effect.
fn replay(
    state: &mut State,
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
            if reply.is_ok_and(|decided| decided.revision.index == index) {
                actions.extend(action);
            }
        }
    }
    (last_at, actions)
}

/// Each member in the newest configuration, with its collector's name.
fn members(data: &Path) -> disk::Result<BTreeMap<MemberId, String>> {
    let (meta, _): Saved = load(data, SNAPSHOT)?;
    let mut newest = meta.last_membership.membership().clone();
    for entry in entries(data, last_index(&meta) + 1)? {
        if let EntryPayload::Membership(membership) = entry.payload {
            newest = membership;
        }
    }
    Ok(newest.nodes().map(|(&id, node)| (id, node.addr.clone())).collect())
}

/// The name that the log has for this member.
pub(crate) fn own_name(data: &Path) -> disk::Result<Option<Name>> {
    let member: MemberId = load(data, MEMBER)?;
    Ok(members(data)?.get(&member).and_then(|name| name.parse().ok()))
}

/// Makes sure that a cluster's only collector can open all that it has decided, and takes its id
/// from the log if that file is lost.
///
/// A collector with peers may not do so: its log could be a part of one that it was copying, and
/// the id that of a former member whose votes it has forgotten.
pub(crate) fn prepare_sole_member(data: &Path, name: &Name, kept: &Settings) -> disk::Result<()> {
    let path = dir(data).join(SNAPSHOT);
    path.metadata().at(&path)?;
    // A log whose end is gone opens without complaint, but the settings were saved after it.
    let decided = kept.revision.index;
    if open_log(data)?.last_index() < decided
        && last_index(&load::<Saved>(data, SNAPSHOT)?.0) < decided
    {
        return Err(cut_short(data));
    }
    match load::<MemberId>(data, MEMBER) {
        Err(error) if error.is_damage() => match Vec::from_iter(members(data)?).as_slice() {
            [(member, only)] if only == name.as_str() => {
                tracing::warn!(%error, "taking this member's id from the queue's log");
                disk::save(&dir(data).join(MEMBER), member)
            }
            _ => Err(error),
        },
        other => other.map(drop),
    }
}

/// As of the last entry that is known to be committed.
pub(crate) fn committed_settings(data: &Path) -> disk::Result<Settings> {
    let (mut state, first) = snapshot(data)?;
    let end = open_log(data)?.committed_index() + 1;
    let mut entries = entries(data, first)?;
    entries.retain(|entry| entry.log_id.index < end);
    replay(&mut state, first, entries);
    Ok(state.settings)
}

/// Why a state lacks some of the decisions that its collector once had.
#[derive(Debug, thiserror::Error)]
pub enum Loss {
    #[error(
        "{cause}, so changes to jobs, partitions, accounts, limits and reservations after {} are lost",
        after.map_or("the last snapshot".into(), clock_time)
    )]
    Partial { cause: FileError, after: Option<Timestamp> },
    #[error(
        "{0}, so unfinished jobs and all partitions, accounts, limits and reservations are lost"
    )]
    Total(FileError),
}

/// The snapshot with all of the log, or with as much as can be read. An entry that we never saw
/// committed may have been. History may lack the admins' actions in the log, so they are given too.
pub(crate) fn last_known_state(
    data: &Path,
    kept: &Settings,
) -> disk::Result<(State, Vec<AdminAction>, Option<Loss>)> {
    let path = dir(data).join(LOG);
    let (entries, damage) = match entries(data, 0) {
        Ok(entries) => (entries, None),
        Err(error) if !path.exists() => (Vec::new(), Some(error)),
        Err(error) => (log::entries_before_damage(&path)?, Some(error)),
    };
    // A cluster that was never recovered began empty, so its whole log needs no snapshot.
    let begins_at_founding = entries.first().is_some_and(|one| one.log_id.index == FIRST_INDEX + 1);
    let (mut state, first) = match snapshot(data) {
        Ok(found) => found,
        Err(error) if !error.is_damage() => return Err(error),
        Err(_) if begins_at_founding && kept.revision.epoch == 0 => {
            let settings = Settings { collectors: kept.collectors.clone(), ..Settings::default() };
            (State::founded_on(settings), FIRST_INDEX + 1)
        }
        Err(error) => return Ok((State::default(), Vec::new(), Some(Loss::Total(error)))),
    };
    let (after, actions) = replay(&mut state, first, entries);
    let is_cut_short = kept.collectors.len() == 1 && state.settings.revision < kept.revision;
    let damage = damage.or_else(|| is_cut_short.then(|| cut_short(data)));
    Ok((state, actions, damage.map(|cause| Loss::Partial { cause, after })))
}

#[cfg(test)]
mod tests {
    use anthill_protocol::settings::Change;

    use super::*;
    use crate::Caller;
    use crate::amendment::Amendment;
    use crate::state::{Decision, Proposal};

    #[test]
    fn a_replay_gives_each_admins_action_that_took_effect_once() {
        let entries = [(1, "alice"), (1, "alice"), (2, "bob")].into_iter().zip(1..);
        let entries = entries.map(|((id, name), index)| {
            let decision = Decision::Amend(Amendment::Change(Change::AddAdmin(name.into())));
            let action = Caller::behind_proxy("root".into()).action(RandomId(id), name.into());
            let proposal = Proposal { at: Timestamp::UNIX_EPOCH, decision, action: Some(action) };
            Entry {
                log_id: LogId { index, ..LogId::default() },
                payload: EntryPayload::Normal(proposal),
            }
        });
        let (_, actions) = replay(&mut State::default(), 1, entries.collect());
        assert_eq!(Vec::from_iter(actions.into_iter().map(|one| one.action)), ["alice", "bob"]);
    }
}
