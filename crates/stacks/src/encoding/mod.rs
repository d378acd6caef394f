//! A profile's bytes: a version, and a checksummed zstd frame of columns. See `docs/formats.md`.

mod columns;
mod read;
mod write;

use anthill_protocol::encoding::disk;
use anthill_protocol::job::stacks::{
    CodeKind, FrameKind, MAX_STACK_PROFILE_BYTES, SnapshotTrigger,
};

use crate::profile::StackProfile;
use crate::tables::Limits;

const VERSION: u8 = 1;
const ZSTD_LEVEL: i32 = 3;

// A value is stored as its index in one of these lists, or in `Activity::ALL`.
const FRAME_KINDS: [FrameKind; 6] = [
    FrameKind::Command,
    FrameKind::Native,
    FrameKind::Inlined,
    FrameKind::Python,
    FrameKind::Jit,
    FrameKind::Note,
];
const CODE_KINDS: [CodeKind; 5] =
    [CodeKind::Program, CodeKind::Mpi, CodeKind::Maths, CodeKind::Library, CodeKind::Runtime];
const TRIGGERS: [SnapshotTrigger; 3] =
    [SnapshotTrigger::Request, SnapshotTrigger::Stall, SnapshotTrigger::Timeout];

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the stack profile has format {0}, and this release reads {VERSION}")]
    Version(u8),
    #[error("the stack profile is damaged")]
    Damaged,
    #[error("the stack profile is larger than Anthill writes them")]
    TooLarge,
}

impl StackProfile {
    pub fn encode(&self) -> Vec<u8> {
        pack(&write::write(self))
    }

    /// Reads a profile of any number of nodes.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        read::read(&unpack(bytes, Limits::JOB)?, Limits::JOB)
    }

    /// Reads what one node's recorder wrote. The job's user could have forged that, so it is held to
    /// a recorder's bounds, which are much tighter than those of a merged profile.
    pub fn decode_node(bytes: &[u8]) -> Result<Self, DecodeError> {
        if bytes.len() > MAX_STACK_PROFILE_BYTES {
            return Err(DecodeError::TooLarge);
        }
        read::read(&unpack(bytes, Limits::NODE)?, Limits::NODE)
    }
}

pub(crate) fn pack(plain: &[u8]) -> Vec<u8> {
    let packed = zstd::bulk::compress(plain, ZSTD_LEVEL).expect("memory takes any write");
    let mut bytes = vec![VERSION];
    disk::put_record(&mut bytes, &packed);
    bytes
}

pub(crate) fn unpack(bytes: &[u8], limits: Limits) -> Result<Vec<u8>, DecodeError> {
    let (&version, rest) = bytes.split_first().ok_or(DecodeError::Damaged)?;
    if version != VERSION {
        return Err(DecodeError::Version(version));
    }
    let packed = disk::records(rest).next().flatten().ok_or(DecodeError::Damaged)?;
    let size = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten();
    let size = size.ok_or(DecodeError::Damaged)?;
    if size > (limits.sample_bytes + limits.frame_bytes) as u64 {
        return Err(DecodeError::TooLarge);
    }
    zstd::bulk::decompress(packed, size as usize).map_err(|_| DecodeError::Damaged)
}
