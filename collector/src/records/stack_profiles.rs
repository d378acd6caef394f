//! Stores the stack profiles that nodes send: as checkpoints while an attempt runs, and as one
//! archive in the journal once it has ended.

use std::sync::atomic::Ordering;

use anthill_protocol::api::stacks::STACKS_EXPIRED;
use anthill_protocol::{AttemptId, JobId, Name, RandomId};
use anthill_stacks::StackProfile;
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Records;
use crate::error::Result;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::checkpoints::{Checkpoint, CheckpointHeader, CheckpointVersion};
use crate::storage::entry::{BlobKind, EXPIRED_RANK, JobBlob, JournalEntry};
use crate::storage::store::Store;

/// An archive is split into pieces of this size, because a journal's record has a size limit.
pub(crate) const PIECE_BYTES: usize = 4 << 20;

/// An attempt's stack profile on all its nodes.
#[derive(Serialize, Deserialize)]
pub(crate) struct StackArchive {
    pub(crate) profile: Bytes,
    /// What is missing from the profile, in sentences for the user.
    pub(crate) notes: Vec<String>,
    /// Whether a collector encoded the profile. If not, it holds the bytes that the attempt's only
    /// node sent, which the job's user could have forged.
    pub(crate) is_merged: bool,
}

/// The content of a [`BlobKind::Stacks`] blob.
#[derive(Serialize, Deserialize)]
struct FirstPiece {
    /// The archive, with only the start of its profile.
    start: StackArchive,
    /// The ids of the other pieces, in order. They are random, so that two collectors that archive
    /// an attempt at once cannot mix their pieces.
    rest: Vec<RandomId>,
}

/// Computes an archive's rank. `are_final` says, for each checkpoint in the archive, whether it is
/// its node's final profile. Of two archives of an attempt, the more complete one ranks higher.
pub(crate) fn archive_rank(are_final: impl IntoIterator<Item = bool>) -> u64 {
    are_final.into_iter().map(|is_final| 1 + u64::from(is_final)).sum()
}

fn first_piece(attempt: AttemptId, rank: u64, piece: &FirstPiece) -> JournalEntry {
    JobBlob::entry(attempt.job, BlobKind::Stacks(attempt.number), rank, piece)
}

/// The entry that replaces an expired archive, or a piece of one.
pub(crate) fn expired_stacks(job: JobId, kind: BlobKind) -> JournalEntry {
    if matches!(kind, BlobKind::StacksPiece(_)) {
        return JobBlob::entry(job, kind, EXPIRED_RANK, &Bytes::new());
    }
    let profile = StackProfile::merge([]).encode().into();
    let start = StackArchive { profile, notes: vec![STACKS_EXPIRED.into()], is_merged: true };
    JobBlob::entry(job, kind, EXPIRED_RANK, &FirstPiece { start, rest: Vec::new() })
}

/// The stack profile that a node sent with an attempt's outcome.
pub struct FinalStacks {
    pub attempt: AttemptId,
    pub profile: Bytes,
    /// Whether the attempt ran on no other node, so that there is nothing to merge.
    pub is_only_node: bool,
}

impl Records {
    fn checkpoint(
        &self,
        attempt: AttemptId,
        node: &Name,
        profile: Bytes,
        is_final: bool,
    ) -> Checkpoint {
        // The clock may have been set back, or be behind that of the node's previous collector.
        let previous = self.store.checkpoints.version(attempt, node);
        let earliest = previous.map_or(0, |previous| previous.received_ms + 1);
        let received_ms = Timestamp::now().as_millisecond().max(earliest);
        let version = CheckpointVersion { is_final, received_ms };
        Checkpoint { header: CheckpointHeader { attempt, node: node.clone(), version }, profile }
    }

    /// Stores and replicates a running attempt's stack profile. Returns whether it is now safe.
    pub async fn store_checkpoint(&self, node: &Name, attempt: AttemptId, profile: Bytes) -> bool {
        let checkpoint = self.checkpoint(attempt, node, profile, false);
        self.call_until_safe(PeerCall::StoreCheckpoints(vec![checkpoint])).await
    }

    /// Stores and replicates the last stack profiles of attempts. Returns whether they are now safe.
    pub async fn store_final_stacks(&self, node: &Name, finals: Vec<FinalStacks>) -> bool {
        let mut archives = Vec::new();
        let mut checkpoints = Vec::new();
        let may_archive = self.replicas.are_all_upgraded();
        if !may_archive && self.store.are_checkpoints_full.load(Ordering::Relaxed) {
            // Drop the profiles. During an upgrade they can be stored only as checkpoints, which
            // do not expire.
            return true;
        }
        for FinalStacks { attempt, profile, is_only_node } in finals {
            if is_only_node && may_archive {
                let start = StackArchive { profile, notes: Vec::new(), is_merged: false };
                let piece = FirstPiece { start, rest: Vec::new() };
                archives.push(first_piece(attempt, archive_rank([true]), &piece));
            } else {
                checkpoints.push(self.checkpoint(attempt, node, profile, true));
            }
        }
        let are_archived = archives.is_empty() || self.replicate(archives).await;
        let are_stored = checkpoints.is_empty()
            || self.call_until_safe(PeerCall::StoreCheckpoints(checkpoints)).await;
        are_archived && are_stored
    }

    /// Writes an archive to this collector's journal, from which its peers copy it.
    pub(crate) async fn store_stack_archive(
        &self,
        attempt: AttemptId,
        rank: u64,
        mut start: StackArchive,
    ) -> Result<()> {
        let write = move |store: &Store| {
            let remainder = start.profile.split_off(start.profile.len().min(PIECE_BYTES));
            let mut rest = Vec::new();
            // The first piece is written last. A collector deletes the checkpoints once it has that
            // piece, so the other pieces must already be in the journal.
            for piece in remainder.chunks(PIECE_BYTES) {
                let id = RandomId::generate();
                let piece = serde_bytes::Bytes::new(piece);
                let entry = JobBlob::entry(attempt.job, BlobKind::StacksPiece(id), 0, &piece);
                store.journal.merge(vec![entry])?;
                rest.push(id);
            }
            let piece = FirstPiece { start, rest };
            store.journal.merge(vec![first_piece(attempt, rank, &piece)])
        };
        self.store.blocking(write).await
    }

    /// Reads an attempt's archive, from peers if this collector has no whole copy.
    pub(crate) async fn stack_archive(&self, attempt: AttemptId) -> Result<Option<StackArchive>> {
        let mut first =
            self.blobs(attempt.job, vec![BlobKind::Stacks(attempt.number)], true).await?;
        let Some((_, FirstPiece { start, rest })) = first.pop() else { return Ok(None) };
        let mut profile = Vec::from(start.profile);
        for id in rest {
            let mut found =
                self.blobs::<Bytes>(attempt.job, vec![BlobKind::StacksPiece(id)], true).await?;
            let Some((_, piece)) = found.pop() else { return Ok(None) };
            profile.extend_from_slice(&piece);
        }
        Ok(Some(StackArchive { profile: profile.into(), ..start }))
    }
}
