//! The scheduler, run as a Raft state machine. Every decision takes this one path.

mod log;
mod machine;
mod network;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Cursor;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::request::Refusal;
use anthill_protocol::{JobId, Name};
use anthill_scheduler::{Effect, Event, Reply, Scheduler};
use jiff::Timestamp;
use openraft::{EmptyNode, Raft, ServerState, SnapshotPolicy};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::BridgeError;

type MemberId = u64;
const FIRST_MEMBER: MemberId = 1;
const SNAPSHOT_EVERY_ENTRIES: u64 = 5000;
const COMMIT_DEADLINE: Duration = Duration::from_secs(20);

/// An event, with the time at which the leader proposed it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    at: Timestamp,
    event: Event,
}

openraft::declare_raft_types!(
    pub(crate) Types: D = Proposal, R = Reply, NodeId = MemberId, Node = EmptyNode
);

/// The committed state, and word of its effects for those who carry them out.
#[derive(Default)]
struct Committed {
    scheduler: RwLock<Scheduler>,
    changes: watch::Sender<()>,
    unpublished: Mutex<BTreeSet<JobId>>,
    nodes: Mutex<HashMap<Name, watch::Sender<()>>>,
}

impl Committed {
    fn announce(&self, effects: impl IntoIterator<Item = Effect>) {
        for effect in effects {
            match effect {
                Effect::Publish(job) => drop(self.unpublished.lock().insert(job)),
                Effect::Dispatch(node) => {
                    self.nodes.lock().entry(node).or_default().send_replace(())
                }
            }
        }
        self.changes.send_replace(());
    }
}

pub(crate) struct Decisions {
    raft: Raft<Types>,
    committed: Arc<Committed>,
}

fn raft_error(error: impl ToString) -> BridgeError {
    BridgeError::Raft(error.to_string())
}

impl Decisions {
    /// Starts a group with this collector as its one voter, and waits until it leads.
    pub(crate) async fn open(dir: PathBuf) -> Result<Self, BridgeError> {
        let config = openraft::Config {
            heartbeat_interval: 250,
            election_timeout_min: 750,
            election_timeout_max: 1500,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_EVERY_ENTRIES),
            max_in_snapshot_log_to_keep: 0,
            ..Default::default()
        };
        let config = Arc::new(config.validate().map_err(raft_error)?);
        let committed = Arc::new(Committed::default());
        let log = log::Log::open(&dir.join("log"))?;
        let machine = machine::Machine::open(dir.join("snapshot"), committed.clone())?;
        let raft = Raft::new(FIRST_MEMBER, config, network::NoPeers, log, machine);
        let raft = raft.await.map_err(raft_error)?;
        if !raft.is_initialized().await.map_err(raft_error)? {
            raft.initialize(BTreeMap::from([(FIRST_MEMBER, EmptyNode {})]))
                .await
                .map_err(raft_error)?;
        }
        raft.wait(None).state(ServerState::Leader, "starting").await.map_err(raft_error)?;
        Ok(Self { raft, committed })
    }

    /// Returns once the event is on disk and applied.
    pub(crate) async fn commit(&self, event: Event) -> Reply {
        let write = self.raft.client_write(Proposal { at: Timestamp::now(), event });
        let refused = |why| Refusal::Unavailable(format!("the queue cannot take changes: {why}"));
        match tokio::time::timeout(COMMIT_DEADLINE, write).await {
            Ok(Ok(response)) => response.data,
            Ok(Err(error)) => Err(refused(error.to_string())),
            Err(_) => Err(refused("its disk does not answer".into())),
        }
    }

    pub(crate) fn scheduler(&self) -> RwLockReadGuard<'_, Scheduler> {
        self.committed.scheduler.read()
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.committed.changes.subscribe()
    }

    /// Changes whenever what `node` should be running does.
    pub(crate) fn changes_on(&self, node: &Name) -> watch::Receiver<()> {
        self.committed.nodes.lock().entry(node.clone()).or_default().subscribe()
    }

    /// The jobs whose records have changed since the last call.
    pub(crate) fn take_unpublished(&self) -> BTreeSet<JobId> {
        std::mem::take(&mut self.committed.unpublished.lock())
    }

    /// The current term, while this collector leads.
    pub(crate) fn leading_term(&self) -> Option<u64> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow();
        (metrics.running_state.is_ok() && metrics.state.is_leader()).then_some(metrics.current_term)
    }

    pub(crate) async fn close(&self) {
        // It may have stopped already.
        let _ = self.raft.shutdown().await;
    }

    /// Completes if Raft stops, which it does when its disk fails.
    pub(crate) async fn failure(&self) -> BridgeError {
        match self.raft.metrics().wait_for(|metrics| metrics.running_state.is_err()).await {
            Ok(metrics) => raft_error(format!("{:?}", metrics.running_state)),
            Err(stopped) => raft_error(stopped),
        }
    }
}

#[cfg(test)]
mod tests {
    use openraft::testing::{StoreBuilder, Suite};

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
                let log = log::Log::open(&dir.path().join("log")).unwrap();
                let machine = machine::Machine::open(dir.path().join("snapshot"), Arc::default());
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

    #[test]
    fn the_state_returns_from_a_snapshot_and_the_log_after_it() {
        let dir = tempfile::tempdir().unwrap();
        let joined = |node: &str| {
            let inventory = anthill_protocol::node::Inventory {
                disk: anthill_protocol::RandomId(1),
                boot: String::new(),
                offered_cpus: 1,
                offered_memory_bytes: 1,
                containment: anthill_protocol::job::Tier::ProcessTree,
                hardware: Default::default(),
            };
            Event::Joined { node: node.parse().unwrap(), inventory: Box::new(inventory) }
        };
        let before = tokio::runtime::Runtime::new().unwrap().block_on(async {
            let decisions = Decisions::open(dir.path().into()).await.unwrap();
            decisions.commit(joined("a")).await.unwrap();
            decisions.raft.trigger().snapshot().await.unwrap();
            decisions.raft.wait(None).metrics(|m| m.purged.is_some(), "purged").await.unwrap();
            decisions.commit(joined("b")).await.unwrap();
            decisions.close().await;
            decisions.scheduler().clone()
        });
        let after = tokio::runtime::Runtime::new().unwrap().block_on(async {
            let decisions = Decisions::open(dir.path().into()).await.unwrap();
            decisions.commit(Event::Archived(Vec::new())).await.unwrap();
            decisions.scheduler().clone()
        });
        assert_eq!((after.nodes().len(), &after), (2, &before));
    }
}
