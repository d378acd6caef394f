//! Stores the changes of nodes' statuses, and the maintenance that has begun.

use super::Records;
use crate::error::Result;
use crate::storage::availability::{Availability, Maintenance, StatusChange};
use crate::storage::entry::JournalEntry;

impl Records {
    /// Stores the entries that `find_news` returns, given the history so far.
    pub async fn update_availability(
        &self,
        find_news: impl FnOnce(&Availability) -> (Vec<StatusChange>, Vec<Maintenance>) + Send + 'static,
    ) -> Result<()> {
        // A collector of the first release could not read these entries in its peer's journal.
        if !self.replicas.are_all_upgraded() {
            return Ok(());
        }
        self.replicas.remember_upgrade().await?;
        let stored = self.store.blocking(|store| -> Result<Vec<JournalEntry>> {
            let (changes, maintenance) = find_news(&store.journal.job_index.read()?.availability);
            let changes = changes.into_iter().map(JournalEntry::NodeStatus);
            let entries = Vec::from_iter(
                changes.chain(maintenance.into_iter().map(JournalEntry::Maintenance)),
            );
            if !entries.is_empty() {
                store.journal.merge(entries.clone())?;
            }
            Ok(entries)
        });
        let stored = stored.await?;
        // Replicate now instead of leaving it to repair, because the next leader compares the nodes
        // with its own copy of these entries.
        if !stored.is_empty() {
            self.replicate(stored).await;
        }
        Ok(())
    }
}
