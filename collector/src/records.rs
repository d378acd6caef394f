//! Job records and the admins' log, on this collector and on its peers.

mod array_tasks;

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::job::JobRecord;
use anthill_protocol::search::JobFilter;
use anthill_protocol::settings::AdminAction;

use crate::calls::Call;
use crate::journal::Entry;
use crate::{History, Result};

fn entries(records: Vec<JobRecord>) -> impl Iterator<Item = Entry> {
    records.into_iter().map(|record| Entry::Job(record.into()))
}

impl History {
    /// Returns once they are on this collector's disk.
    pub async fn record(&self, jobs: Vec<JobRecord>, actions: Vec<AdminAction>) -> Result<()> {
        let entries = entries(jobs).chain(actions.into_iter().map(Entry::Action)).collect();
        self.with_store(|store| store.journal.merge(entries)).await
    }

    /// Returns whether the records are now on as many disks as makes them safe.
    pub async fn make_safe(&self, jobs: Vec<JobRecord>) -> bool {
        self.spread(entries(jobs).collect()).await
    }

    pub(crate) async fn spread(&self, entries: Vec<Entry>) -> bool {
        let (call, mut needed) = (Call::Record(entries), self.mesh.settings().safe_copies());
        for collector in [self.mesh.us().clone()].into_iter().chain(self.mesh.reachable()) {
            if needed > 0 && self.ask::<()>(&collector, &call).await.is_ok() {
                needed -= 1;
            }
        }
        needed == 0
    }

    pub async fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        self.with_store(move |store| store.job_with_owner(id)).await
    }

    /// See [`JobRecord::alias`].
    pub async fn aliased(&self, alias: JobId) -> Result<Option<JobId>> {
        self.with_store(move |store| store.catalog.aliased(alias)).await
    }

    /// The newest record that any peer in reach has, for when ours may have yet to come.
    pub async fn job_from_peers(&self, id: JobId) -> Option<JobRecord> {
        let mut records = Vec::new();
        for peer in self.mesh.reachable() {
            records
                .extend(self.ask::<Option<JobRecord>>(&peer, &Call::Job(id)).await.ok().flatten());
        }
        records.into_iter().max_by_key(|record| record.revision)
    }

    /// A page of the jobs that the filter selects, newest first, leaving out `known` ones.
    pub async fn jobs(&self, filter: JobFilter, known: BTreeSet<JobId>) -> Result<Vec<JobRecord>> {
        self.with_store(move |store| {
            let ids = store.journal.roll.read()?.search(&filter, &known);
            ids.into_iter().filter_map(|id| store.job_with_owner(id).transpose()).collect()
        })
        .await
    }

    /// Up to `limit` actions, newest first.
    pub async fn actions(&self, limit: usize) -> Result<Vec<AdminAction>> {
        self.with_store(move |store| store.catalog.actions(limit)).await
    }
}
