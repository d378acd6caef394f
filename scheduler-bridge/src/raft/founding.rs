//! Raft's folder: this member's id, its snapshot and its log.
//!
//! The id lives and dies with the log. A collector that has lost its log has also forgotten its
//! votes, so it must come back as another member.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::{Name, RandomId, codec};
use openraft::{BasicNode, EntryPayload, LogId, Membership, StoredMembership};

use tokio::sync::watch;

use super::log::Log;
use super::machine::{Machine, Meta, Saved};
use super::{Committed, MemberId};
use crate::state::State;

const MEMBER: &str = "member";
const SNAPSHOT: &str = "snapshot";
const LOG: &str = "log";

fn dir(data: &Path) -> PathBuf {
    data.join("raft")
}

pub(crate) fn exists(data: &Path) -> bool {
    [MEMBER, LOG, SNAPSHOT].iter().all(|part| dir(data).join(part).exists())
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
    let first = LogId { index: 1, ..LogId::default() };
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

/// The snapshot with all of the log. An entry that we never saw committed may have been.
pub(crate) fn last_known_state(data: &Path) -> disk::Result<State> {
    let (path, log) = (dir(data).join(SNAPSHOT), dir(data).join(LOG));
    let Some((meta, state)) = disk::load::<Saved>(&path)? else { return Ok(State::default()) };
    let mut state: State =
        codec::decode(&state).map_err(|error| FileError::damaged(&path, error))?;
    let first = meta.last_log_id.map_or(0, |id| id.index + 1);
    for entry in Log::open(&log, watch::channel(None).1)?.entries(first, u64::MAX).at(&log)? {
        if let EntryPayload::Normal(proposal) = entry.payload {
            let _ = state.apply(entry.log_id.index, proposal);
        }
    }
    Ok(state)
}
