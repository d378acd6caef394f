//! Finds the stack archives in the journal, and counts the space that replaced ones still take.

use anthill_protocol::JobId;
use anthill_protocol::encoding::codec;

use super::{BlobRef, Catalog, JOB_BLOB, blob_key, key, last_number};
use crate::error::Result;
use crate::storage::entry::{BlobKind, EXPIRED_RANK, JobBlob};
use crate::storage::log::RecordLocation;

/// Key prefix, followed by the number of a journal file.
const REPLACED_BYTES: &[u8] = b"=replaced";

/// An archive, or a piece of one, that has not expired.
pub(crate) struct StackBlob {
    pub(crate) job: JobId,
    pub(crate) kind: BlobKind,
    pub(crate) bytes: u64,
}

impl Catalog {
    /// Every such blob, in order of job.
    pub(crate) fn stack_blobs(&self) -> Result<Vec<StackBlob>> {
        let mut blobs = Vec::new();
        for pair in self.scan(JOB_BLOB) {
            let (key, value) = pair?;
            let Some((job, kind)) = key.split_at_checked(JOB_BLOB.len() + size_of::<u64>()) else {
                continue;
            };
            let kind: BlobKind = codec::decode(kind)?;
            let (rank, (_, span)): BlobRef = codec::decode(&value)?;
            if kind.is_stacks() && rank != EXPIRED_RANK {
                let job = JobId::from_key(last_number(job));
                blobs.push(StackBlob { job, kind, bytes: span.end - span.start });
            }
        }
        Ok(blobs)
    }

    /// Counts the space of the blob that `blob`, which is being indexed at `location`, replaces.
    pub(super) fn count_replaced(&self, blob: &JobBlob, location: &RecordLocation) -> Result<()> {
        if blob.kind.is_stacks()
            && let Some((_, old)) = self.get::<BlobRef>(&blob_key(blob.job, &blob.kind))?
            && old != *location
        {
            let (file, span) = old;
            let key = key(REPLACED_BYTES, file);
            self.put(&key, &(self.get::<u64>(&key)?.unwrap_or(0) + span.end - span.start))?;
        }
        Ok(())
    }

    /// Each journal file that holds replaced stacks, with their size.
    pub(crate) fn replaced_bytes(&self) -> Result<Vec<(u64, u64)>> {
        let counts = self.scan(REPLACED_BYTES).map(|pair| -> Result<(u64, u64)> {
            let (key, value) = pair?;
            Ok((last_number(&key), codec::decode(&value)?))
        });
        counts.collect()
    }

    pub(crate) fn clear_replaced_bytes(&self, file: u64) -> Result<()> {
        Ok(self.db.remove(key(REPLACED_BYTES, file)).map(drop)?)
    }
}
