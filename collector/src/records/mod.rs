//! Stores and reads what the journal holds, on this collector and on its peers: job records, the
//! admins' log, `job_blobs`, `stack_profiles`, `assessments`, `alerts` and the nodes' `availability`.

mod alerts;
mod array_tasks;
pub(crate) mod assessments;
mod availability;
pub(crate) mod job_blobs;
pub(crate) mod owners;
pub(crate) mod stack_profiles;

use std::collections::BTreeSet;
use std::sync::Arc;

use anthill_protocol::JobId;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::job::JobRecord;
use anthill_transport::mesh::Mesh;

use crate::error::Result;
use crate::replication::Replicas;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::entry::JournalEntry;
use crate::storage::store::Store;

fn entries(records: Vec<JobRecord>) -> impl Iterator<Item = JournalEntry> {
    records.into_iter().map(|record| JournalEntry::Job(record.into()))
}

/// The job records, job blobs, alerts and admin actions, which every collector keeps.
pub struct Records {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) replicas: Arc<Replicas>,
}

impl Records {
    /// Stores records and admin actions, and returns once they are on this collector's disk.
    pub async fn record(
        &self,
        jobs: Vec<JobRecord>,
        admin_actions: Vec<AdminAction>,
    ) -> Result<()> {
        let entries =
            entries(jobs).chain(admin_actions.into_iter().map(JournalEntry::Action)).collect();
        self.store.blocking(|store| store.journal.merge(entries)).await
    }

    /// Replicates the records, and returns whether they are now on enough disks to be safe.
    pub async fn make_safe(&self, jobs: Vec<JobRecord>) -> bool {
        self.replicate(entries(jobs).collect()).await
    }

    pub(crate) async fn replicate(&self, entries: Vec<JournalEntry>) -> bool {
        self.call_until_safe(PeerCall::Record(entries)).await
    }

    /// Makes a call that stores something on this collector and then on its peers, until enough of
    /// them have it. Returns whether they do.
    async fn call_until_safe(&self, call: PeerCall) -> bool {
        let mut needed = self.mesh.settings().safe_copies();
        for collector in [self.mesh.own_name().clone()].into_iter().chain(self.mesh.reachable()) {
            if needed > 0 && self.replicas.call_peer::<()>(&collector, &call).await.is_ok() {
                needed -= 1;
            }
        }
        needed == 0
    }

    pub async fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        self.store.blocking(move |store| store.job_with_owner(id)).await
    }

    /// Like [`Self::job`] for each id. Handing a lookup to another thread costs more than the lookup
    /// itself, so this does that once.
    pub async fn jobs_by_id(&self, ids: Vec<JobId>) -> Result<Vec<Option<JobRecord>>> {
        let look_up = |store: &Store| ids.into_iter().map(|id| store.job_with_owner(id)).collect();
        self.store.blocking(look_up).await
    }

    /// Resolves the id that Slurm's users know a task by; see [`JobRecord::alias`].
    pub async fn resolve_alias(&self, alias: JobId) -> Result<Option<JobId>> {
        self.store.blocking(move |store| store.catalog.resolve_alias(alias)).await
    }

    /// The newest record that any reachable peer has, for when it has not been replicated here yet.
    pub async fn job_from_peers(&self, id: JobId) -> Option<JobRecord> {
        let mut records = Vec::new();
        for peer in self.mesh.reachable() {
            records.extend(
                self.replicas
                    .call_peer::<Option<JobRecord>>(&peer, &PeerCall::Job(id))
                    .await
                    .ok()
                    .flatten(),
            );
        }
        records.into_iter().max_by_key(|record| record.revision)
    }

    /// One page of the jobs that match the filter, newest first, excluding those in `known`.
    pub async fn jobs(&self, filter: JobFilter, known: BTreeSet<JobId>) -> Result<Vec<JobRecord>> {
        self.store
            .blocking(move |store| {
                let ids = store.journal.job_index.read()?.search(&filter, &known);
                ids.into_iter().filter_map(|id| store.job_with_owner(id).transpose()).collect()
            })
            .await
    }

    /// Up to `limit` admin actions, newest first.
    pub async fn admin_actions(&self, limit: usize) -> Result<Vec<AdminAction>> {
        self.store.blocking(move |store| store.catalog.actions(limit)).await
    }
}
