//! Copies stack checkpoints between collectors, each of which keeps all of them.

use anthill_protocol::{AttemptId, Name};

use super::Replicas;
use super::peer_rpc::PeerCall;
use crate::error::Result;
use crate::storage::checkpoints::{Checkpoint, CheckpointCursor, CheckpointHeader};

/// The most checkpoints that one call asks for. The answer may hold fewer.
const MAX_FETCH: usize = 500;

/// Whether every collector runs a release that stores stacks. `reported` has an item for each
/// collector, which is `None` if that collector has not been heard from. `were_all`, the previous
/// answer, stands in for such an item.
fn are_all_upgraded(mut reported: impl Iterator<Item = Option<bool>>, were_all: bool) -> bool {
    reported.all(|stores_stacks| stores_stacks.unwrap_or(were_all))
}

impl Replicas {
    /// The reachable peers whose release stores stack profiles.
    pub(crate) fn peers_with_stacks(&self) -> Vec<Name> {
        let reports = self.mesh.reports().into_iter();
        let peers = reports.filter(|(name, it)| it.stores_stacks && name != self.mesh.own_name());
        peers.map(|(name, _)| name).collect()
    }

    /// Whether every collector, in reach or not, is known to have a release after the first. The
    /// first release cannot decode the later kinds of entry in the journal or in Raft's log, and
    /// would stop copying at such an entry until it was upgraded.
    pub fn are_all_upgraded(&self) -> bool {
        let settings = self.mesh.settings();
        let reported = settings.collectors.keys().map(|name| self.mesh.stores_stacks(name));
        are_all_upgraded(reported, self.store.have_all_stored_stacks())
    }

    /// Records on disk that every collector stores stacks, once that is true. After a restart,
    /// archiving then need not wait to hear from a collector that is down.
    pub(crate) async fn remember_upgrade(&self) -> Result<()> {
        if !self.store.have_all_stored_stacks() && self.are_all_upgraded() {
            self.store.blocking(|store| store.note_that_all_store_stacks()).await?;
        }
        Ok(())
    }

    pub(crate) async fn list_checkpoints(
        &self,
        collector: &Name,
        after: Option<CheckpointCursor>,
    ) -> Result<(Vec<CheckpointHeader>, CheckpointCursor)> {
        self.call_peer(collector, &PeerCall::ListCheckpoints(after)).await
    }

    /// Fetches checkpoints from `collector`, and passes them to `take` in batches. Those that it no
    /// longer has are skipped.
    pub(crate) async fn fetch_checkpoints<Taken: Future<Output = Result<()>>>(
        &self,
        collector: &Name,
        mut wanted: &[CheckpointHeader],
        mut take: impl FnMut(Vec<Checkpoint>) -> Taken,
    ) -> Result<()> {
        while !wanted.is_empty() {
            let call = PeerCall::FetchCheckpoints(wanted[..wanted.len().min(MAX_FETCH)].to_vec());
            let found: Vec<Option<Checkpoint>> = self.call_peer(collector, &call).await?;
            wanted = &wanted[found.len().clamp(1, wanted.len())..];
            take(found.into_iter().flatten().collect()).await?;
        }
        Ok(())
    }

    /// Copies those of a peer's checkpoints that this collector lacks.
    pub(crate) async fn pull_checkpoints(
        &self,
        peer: &Name,
        theirs: Vec<CheckpointHeader>,
    ) -> Result<()> {
        if theirs.is_empty() {
            return Ok(());
        }
        let wanted = self.store.blocking(|store| store.missing_checkpoints(theirs)).await?;
        let keep = |found| self.store.blocking(move |store| store.checkpoints.merge(found));
        self.fetch_checkpoints(peer, &wanted, keep).await
    }

    /// Copies an attempt's checkpoints from every reachable peer, without waiting for repair.
    pub(crate) async fn pull_checkpoints_of(&self, attempt: AttemptId) -> Result<()> {
        let mut result = Ok(());
        for peer in self.peers_with_stacks() {
            let pull = async {
                let theirs = self.call_peer(&peer, &PeerCall::CheckpointsOf(attempt)).await?;
                self.pull_checkpoints(&peer, theirs).await
            };
            result = result.and(pull.await);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_collector_holds_up_archives_until_all_have_been_seen_upgraded() {
        let may_archive =
            |peer, were_all| are_all_upgraded([Some(true), peer].into_iter(), were_all);
        let peers = [Some(true), None, Some(false)];
        assert_eq!(peers.map(|peer| may_archive(peer, false)), [true, false, false]);
        assert_eq!(peers.map(|peer| may_archive(peer, true)), [true, true, false]);
    }
}
