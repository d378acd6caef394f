//! The calls that one collector makes to another's store, and the code that answers them.

use anthill_protocol::encoding::codec;
use anthill_protocol::{AttemptId, JobId, Name, RandomId};
use anthill_transport::mesh::{CallError, Service};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Replicas;
use crate::error::Result;
use crate::storage::checkpoints::{Checkpoint, CheckpointCursor, CheckpointHeader};
use crate::storage::column_request::ColumnRequest;
use crate::storage::entry::{BlobKind, JournalEntry};
use crate::storage::latest::LatestQuery;
use crate::storage::log::LogPosition;
use crate::storage::read_request::ReadRequest;
use crate::storage::remote_write_queue::CursorVersion;
use crate::storage::samples::ChunkTransfer;
use crate::storage::segment::{Extent, Resolution};
use crate::storage::store::Store;

const BATCH_BYTES: usize = 2 << 20;
const MAX_LISTING_EXTENTS: usize = 20_000;

#[derive(Serialize, Deserialize)]
pub(crate) enum PeerCall {
    /// Stores chunks, and returns how many frames of each are now on disk.
    Store(Vec<ChunkTransfer>),
    /// Returns the [`ChunkListing`] after this cursor.
    List(Option<SegmentCursor>),
    /// Returns the chunks that [`pack`] produces.
    Fetch(Vec<(Extent, u32)>),
    /// Returns the blocks that a query needs.
    Read(ReadRequest),
    /// Merges entries into the journal, and returns once they are on disk.
    Record(Vec<JournalEntry>),
    /// Returns the next journal entries and the cursor after them, or `None` at the end.
    Journal(Option<JournalCursor>),
    /// Returns the job's record, if there is one.
    Job(JobId),
    /// Returns those of the job's blobs that this collector has.
    #[serde(rename = "Papers")]
    JobBlobs(JobId, Vec<BlobKind>),
    Latest(LatestQuery),
    /// Returns this remote-write receiver's cursors that have changed since the given version, if
    /// the receiver exists.
    RemoteWriteCursors(String, Option<CursorVersion>),
    /// Merges stack checkpoints, and returns once they are on disk.
    StoreCheckpoints(Vec<Checkpoint>),
    /// Returns the headers of the checkpoints that were stored after this cursor, and the next cursor.
    ListCheckpoints(Option<CheckpointCursor>),
    /// Returns the headers of an attempt's checkpoints.
    CheckpointsOf(AttemptId),
    /// Returns the first of these checkpoints, or later versions of them, as many as fill a batch.
    FetchCheckpoints(Vec<CheckpointHeader>),
    /// Returns the decoded blocks that a PromQL query needs.
    Columns(ColumnRequest),
}

/// A position in a peer's segments: its catalog's id, and the first unlisted segment at each
/// resolution.
pub(crate) type SegmentCursor = (RandomId, [u64; 2]);
pub(crate) type JournalCursor = (RandomId, LogPosition);

#[derive(Serialize, Deserialize)]
pub(crate) struct ChunkListing {
    pub(crate) extents: Vec<Extent>,
    pub(crate) next: SegmentCursor,
    /// Whether this is the last page, which also lists the chunks that are not sealed yet.
    pub(crate) is_last: bool,
}

/// Packs the wanted chunks, each from the given frame on, until the batch is full. A chunk that the
/// store cannot supply is `None`.
pub(crate) fn pack(store: &Store, wanted: &[(Extent, u32)]) -> Result<Vec<Option<ChunkTransfer>>> {
    let transfers = wanted.iter().map(|(extent, from)| store.samples.transfer(extent, *from));
    fill_batch(transfers, ChunkTransfer::size)
}

fn fill_batch<T>(
    items: impl Iterator<Item = Result<Option<T>>>,
    size: impl Fn(&T) -> usize,
) -> Result<Vec<Option<T>>> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    for item in items {
        let item = item?;
        bytes += item.as_ref().map_or(0, &size);
        batch.push(item);
        if bytes > BATCH_BYTES {
            break;
        }
    }
    Ok(batch)
}

fn list(store: &Store, cursor: Option<SegmentCursor>) -> Result<ChunkListing> {
    let mut next =
        cursor.filter(|(id, _)| *id == store.catalog.id).unwrap_or((store.catalog.id, [0; 2]));
    // Read the unsealed chunks before the segments, so that a chunk that is sealed meanwhile
    // appears in at least one.
    let unsealed = store.samples.unsealed();
    let mut extents = Vec::new();
    for resolution in [Resolution::Raw, Resolution::Rollup] {
        let segments = store.samples.segments(resolution);
        let first = &mut next.1[resolution as usize];
        let (numbers, end) = segments.numbers_from(*first)?;
        for number in numbers {
            if extents.len() > MAX_LISTING_EXTENTS {
                *first = number;
                return Ok(ChunkListing { extents, next, is_last: false });
            }
            extents.extend(segments.index(number)?.iter().map(|(extent, _)| extent.clone()));
        }
        *first = end;
    }
    extents.extend(unsealed);
    Ok(ChunkListing { extents, next, is_last: true })
}

fn answer(store: &Store, call: PeerCall, cluster_nodes: usize) -> Result<Vec<u8>> {
    Ok(match call {
        PeerCall::Store(transfers) => codec::encode(&store.samples.store(&transfers)?),
        PeerCall::List(cursor) => codec::encode_compact(&list(store, cursor)?),
        PeerCall::Fetch(wanted) => codec::encode_compact(&pack(store, &wanted)?),
        PeerCall::Read(read) => codec::encode_compact(&read.execute(store)?),
        PeerCall::Columns(request) => codec::encode_compact(&request.execute(store)?),
        PeerCall::Record(entries) => codec::encode(&store.journal.merge(entries)?),
        PeerCall::Journal(cursor) => {
            let id = store.catalog.id;
            let from = cursor.filter(|(theirs, _)| *theirs == id).map(|(_, from)| from);
            let page = store.journal.page(from.unwrap_or_default())?;
            codec::encode(&page.map(|page| {
                (
                    page.entries.into_iter().map(|(entry, _)| entry).collect::<Vec<_>>(),
                    (id, page.next),
                )
            }))
        }
        PeerCall::JobBlobs(job, kinds) => codec::encode(&store.journal.blobs(job, &kinds)?),
        PeerCall::StoreCheckpoints(all) => codec::encode(&store.checkpoints.merge(all)?),
        PeerCall::ListCheckpoints(after) => codec::encode_compact(&store.checkpoints.since(after)),
        PeerCall::CheckpointsOf(id) => codec::encode_compact(&store.checkpoints.of_attempt(id)),
        PeerCall::FetchCheckpoints(wanted) => {
            let found = wanted.iter().map(|it| store.checkpoints.read(it.attempt, &it.node));
            codec::encode_compact(&fill_batch(found, |checkpoint| checkpoint.profile.len())?)
        }
        PeerCall::Latest(query) => {
            codec::encode_compact(&store.latest.answer(query, cluster_nodes))
        }
        PeerCall::Job(id) => codec::encode(&store.job(id)?),
        PeerCall::RemoteWriteCursors(receiver, since) => {
            codec::encode_compact(&store.remote_write_queues.cursors(&receiver, since))
        }
    })
}

impl Replicas {
    /// Answers a call to [`Service::History`].
    pub async fn answer(&self, call: Bytes) -> Result<Vec<u8>, CallError> {
        let cluster_nodes = self.mesh.settings().nodes.len();
        self.store
            .blocking(move |store| {
                let call = codec::decode(&call).map_err(CallError::failed)?;
                answer(store, call, cluster_nodes).map_err(CallError::failed)
            })
            .await
    }

    /// Calls any collector, including this one.
    pub(crate) async fn call_peer<T: DeserializeOwned>(
        &self,
        collector: &Name,
        call: &PeerCall,
    ) -> Result<T> {
        let call = match call {
            // Journal entries outlive releases, which may add fields, so they are sent with field
            // names.
            PeerCall::Record(_) => codec::encode(call),
            _ => codec::encode_compact(call),
        };
        let answer = if collector == self.mesh.own_name() {
            Bytes::from(self.answer(call.into()).await?)
        } else {
            self.mesh.call(collector, Service::History, call.into()).await?
        };
        Ok(codec::decode(&answer).map_err(CallError::failed)?)
    }

    /// Fetches chunks from `collector`, and passes them to `take` in batches. Chunks that it no
    /// longer has are skipped.
    pub(crate) async fn fetch<Taken: Future<Output = Result<()>>>(
        &self,
        collector: &Name,
        mut wanted: &[(Extent, u32)],
        mut take: impl FnMut(Vec<ChunkTransfer>) -> Taken,
    ) -> Result<()> {
        while !wanted.is_empty() {
            let batch = wanted[..wanted.len().min(2000)].to_vec();
            let transfers: Vec<Option<ChunkTransfer>> =
                self.call_peer(collector, &PeerCall::Fetch(batch)).await?;
            wanted = &wanted[transfers.len().clamp(1, wanted.len())..];
            take(transfers.into_iter().flatten().collect()).await?;
        }
        Ok(())
    }
}
