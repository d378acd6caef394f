//! What one collector may ask of another's store.

use anthill_protocol::{JobId, Name, RandomId, codec};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::gather::Read;
use crate::journal::Entry;
use crate::latest::Question;
use crate::log::Position;
use crate::papers::Topic;
use crate::remote_write::{CursorVersion, Outlets};
use crate::samples::Parcel;
use crate::segment::{Extent, Grain};
use crate::{CallError, History, Result, Service, Store};

const BATCH_BYTES: usize = 2 << 20;
const LISTING_EXTENTS: usize = 20_000;

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    /// Gives how many frames of each parcel's chunk are now on disk.
    Store(Vec<Parcel>),
    /// Gives the [`Listing`] after this mark.
    List(Option<ShelfMark>),
    /// Gives what [`pack`] does.
    Fetch(Vec<(Extent, u32)>),
    /// Gives the blocks.
    Read(Read),
    /// Returns once the entries are on disk.
    Record(Vec<Entry>),
    /// Gives the next entries and the mark after them, unless there are none.
    Journal(Option<JournalMark>),
    /// Gives the job's record, if any.
    Job(JobId),
    /// Gives those of the job's papers that are there.
    Papers(JobId, Vec<Topic>),
    Latest(Question),
    /// Gives the cursors of this receiver that have changed since that version, if there is one of
    /// the name.
    RemoteWriteCursors(String, Option<CursorVersion>),
}

/// A catalog's id, and the first segment of each grain that has not been listed.
pub(crate) type ShelfMark = (RandomId, [u64; 2]);
pub(crate) type JournalMark = (RandomId, Position);

#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub(crate) extents: Vec<Extent>,
    pub(crate) next: ShelfMark,
    /// The last page also has the chunks that are not sealed yet.
    pub(crate) is_last: bool,
}

/// A parcel for each of the first so many chunks, from the given frame on, if we have as much.
pub(crate) fn pack(store: &Store, wanted: &[(Extent, u32)]) -> Result<Vec<Option<Parcel>>> {
    let (mut parcels, mut bytes) = (Vec::new(), 0);
    for (extent, from) in wanted {
        let parcel = store.samples.parcel(extent, *from)?;
        bytes += parcel.as_ref().map_or(0, Parcel::size);
        parcels.push(parcel);
        if bytes > BATCH_BYTES {
            break;
        }
    }
    Ok(parcels)
}

fn list(store: &Store, mark: Option<ShelfMark>) -> Result<Listing> {
    let mut next =
        mark.filter(|(id, _)| *id == store.catalog.id).unwrap_or((store.catalog.id, [0; 2]));
    // Before the shelves, so that a chunk which is sealed meanwhile is in one or the other.
    let unsealed = store.samples.unsealed();
    let mut extents = Vec::new();
    for grain in [Grain::Raw, Grain::Rollup] {
        let (shelf, first) = (store.samples.shelf(grain), &mut next.1[grain as usize]);
        let (numbers, end) = shelf.numbers_from(*first)?;
        for number in numbers {
            if extents.len() > LISTING_EXTENTS {
                *first = number;
                return Ok(Listing { extents, next, is_last: false });
            }
            extents.extend(shelf.index(number)?.iter().map(|(extent, _)| extent.clone()));
        }
        *first = end;
    }
    extents.extend(unsealed);
    Ok(Listing { extents, next, is_last: true })
}

fn answer(store: &Store, outlets: &Outlets, call: Call) -> Result<Vec<u8>> {
    Ok(match call {
        Call::Store(parcels) => codec::encode(&store.samples.store(&parcels)?),
        Call::List(mark) => codec::encode_compact(&list(store, mark)?),
        Call::Fetch(wanted) => codec::encode_compact(&pack(store, &wanted)?),
        Call::Read(read) => codec::encode_compact(&read.on(store)?),
        Call::Record(entries) => codec::encode(&store.journal.merge(entries)?),
        Call::Journal(mark) => {
            let id = store.catalog.id;
            let from = mark.filter(|(theirs, _)| *theirs == id).map(|(_, from)| from);
            let page = store.journal.page(from.unwrap_or_default())?;
            codec::encode(&page.map(|page| {
                (
                    page.entries.into_iter().map(|(entry, _)| entry).collect::<Vec<_>>(),
                    (id, page.next),
                )
            }))
        }
        Call::Papers(job, topics) => codec::encode(&store.journal.papers(job, &topics)?),
        Call::Latest(question) => codec::encode_compact(&store.latest.answer(question)),
        Call::Job(id) => codec::encode(&store.job(id)?),
        Call::RemoteWriteCursors(receiver, since) => {
            codec::encode_compact(&outlets.cursors(&receiver, since))
        }
    })
}

impl History {
    /// Answers a call to [`Service::History`].
    pub async fn answer(&self, call: Bytes) -> Result<Vec<u8>, String> {
        let outlets = self.outlets.clone();
        self.with_store(move |store| {
            let call = codec::decode(&call).map_err(|error| error.to_string())?;
            answer(store, &outlets, call).map_err(|error| error.to_string())
        })
        .await
    }

    /// Calls any collector, ourselves included.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        collector: &Name,
        call: &Call,
    ) -> Result<T> {
        let call = match call {
            // These outlast releases, which may add fields.
            Call::Record(_) => codec::encode(call),
            _ => codec::encode_compact(call),
        };
        let answer = match collector == self.mesh.us() {
            true => self.answer(call.into()).await.map(Bytes::from).map_err(CallError::Failed)?,
            false => self.mesh.call(collector, Service::History, call.into()).await?,
        };
        Ok(codec::decode(&answer).map_err(|error| CallError::Failed(error.to_string()))?)
    }

    /// Fetches the chunks from `collector`, and gives them to `take` a batch at a time. One that
    /// it no longer has is skipped.
    pub(crate) async fn fetch<Taken: Future<Output = Result<()>>>(
        &self,
        collector: &Name,
        mut wanted: &[(Extent, u32)],
        mut take: impl FnMut(Vec<Parcel>) -> Taken,
    ) -> Result<()> {
        while !wanted.is_empty() {
            let batch = wanted[..wanted.len().min(2000)].to_vec();
            let parcels: Vec<Option<Parcel>> = self.ask(collector, &Call::Fetch(batch)).await?;
            wanted = &wanted[parcels.len().clamp(1, wanted.len())..];
            take(parcels.into_iter().flatten().collect()).await?;
        }
        Ok(())
    }
}
