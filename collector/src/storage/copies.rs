//! Chooses among the copies of a chunk. Each is a prefix of the whole, so the longest wins.

use std::cmp::Reverse;
use std::sync::atomic::AtomicBool;

use anthill_protocol::telemetry::chunk_buffer::ChunkBuffer;

use super::log::RecordLocation;
use super::segment::Extent;
use crate::error::{HistoryError, Result};

const MAX_TRIES: usize = 3;

#[derive(Clone)]
pub(crate) enum ChunkCopy {
    Head(ChunkBuffer),
    Sealed(RecordLocation),
}

/// The copies that one collector has of a node's chunks and rollups.
pub(crate) type Copies = Vec<(Extent, ChunkCopy)>;

/// Adds `more` to `found`, and keeps only the longest of those with the same id. `describe` gives a
/// copy's id and its number of frames.
pub(crate) fn merge<T, Id: Ord>(
    found: &mut Vec<T>,
    more: Vec<T>,
    describe: impl Fn(&T) -> (Id, u32),
) {
    if more.is_empty() {
        return;
    }
    found.extend(more);
    found.sort_by_cached_key(|copy| {
        let (id, frames) = describe(copy);
        (id, Reverse(frames))
    });
    found.dedup_by_key(|copy| describe(copy).0);
}

/// Reads the longest copy of each chunk. If `read` returns `None`, the next longest is tried.
pub(crate) fn read_longest<T>(
    mut copies: Copies,
    is_needed: impl Fn(&Extent) -> bool,
    mut read: impl FnMut(Extent, ChunkCopy) -> Result<Option<T>>,
) -> Result<Vec<T>> {
    copies.sort_by_key(|(extent, _)| (extent.resolution, extent.chunk, Reverse(extent.frames)));
    let mut all = Vec::new();
    let mut last_read = None;
    for (extent, copy) in copies {
        let id = Some((extent.resolution, extent.chunk));
        if id != last_read
            && is_needed(&extent)
            && let Some(one) = read(extent, copy)?
        {
            all.push(one);
            last_read = id;
        }
    }
    Ok(all)
}

/// Repeats `read` for as long as it sets its flag, which says that a file has expired or has been
/// replaced since it was listed.
pub(crate) fn until_settled<T>(read: impl Fn(&AtomicBool) -> Result<T>) -> Result<T> {
    for _ in 0..MAX_TRIES {
        let is_outdated = AtomicBool::new(false);
        let found = read(&is_outdated)?;
        if !is_outdated.into_inner() {
            return Ok(found);
        }
    }
    Err(HistoryError::Changing)
}
