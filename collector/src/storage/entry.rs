//! The journal's entries, and how two versions of one are ranked.

use anthill_protocol::alert::Alert;
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::{JobId, Name, Revision};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum JournalEntry {
    Job(Box<JobRecord>),
    #[serde(rename = "Paper")]
    Blob(JobBlob),
    Action(AdminAction),
    Alert(Box<Alert>),
}

impl JournalEntry {
    pub(crate) fn rank(&self) -> (Revision, u64) {
        match self {
            Self::Job(record) => (record.revision, measured_rank(record)),
            Self::Blob(blob) => (Revision::default(), blob.rank),
            Self::Alert(alert) => (Revision::default(), alert.rank()),
            Self::Action(_) => Default::default(),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum BlobKind {
    Script,
    Summary,
    Recording,
    /// The profile of this attempt on this node.
    #[serde(rename = "Dossier")]
    AttemptProfile(u32, Name),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobBlob {
    pub(crate) job: JobId,
    #[serde(rename = "topic")]
    pub(crate) kind: BlobKind,
    /// Of two blobs of the same job and kind, the higher rank wins.
    pub(crate) rank: u64,
    /// MessagePack in a zstd frame.
    body: Bytes,
}

impl JobBlob {
    pub(crate) fn entry(
        job: JobId,
        kind: BlobKind,
        rank: u64,
        content: &impl Serialize,
    ) -> JournalEntry {
        let body =
            zstd::bulk::compress(&codec::encode(content), 3).expect("memory takes any write");
        JournalEntry::Blob(Self { job, kind, rank, body: body.into() })
    }

    pub(crate) fn content<T: DeserializeOwned>(&self) -> Option<T> {
        codec::decode(&zstd::decode_all(&self.body[..]).ok()?).ok()
    }
}

pub(super) fn all_shares(job: &JobRecord) -> impl Iterator<Item = &NodeShare> {
    job.past_attempts.iter().flat_map(|past| &past.shares).chain(&job.shares)
}

/// Whether the job's end has been moved back from the time in its first node's outcome.
pub(crate) fn has_corrected_end(job: &JobRecord) -> bool {
    let first = job.shares.first().and_then(|share| share.outcome.as_ref());
    first
        .zip(job.ended_at)
        .is_some_and(|(outcome, end)| outcome.is_lost() && end < outcome.ended_at)
}

/// Orders records of the same revision. The rank grows whenever a figure is filled in, when a job
/// that a recovery lost is given its end, and when that end is corrected.
pub(crate) fn measured_rank(job: &JobRecord) -> u64 {
    let figures = all_shares(job).map(NodeShare::usage).chain([job.usage]).flat_map(|usage| {
        [usage.cpu_seconds.map(|seconds| (seconds * 1000.0) as u64), usage.memory_peak_bytes]
    });
    let for_its_end = u64::from(job.state.is_finished()) + u64::from(has_corrected_end(job));
    figures
        .flatten()
        .fold(for_its_end, |rank, figure| rank.saturating_add(figure).saturating_add(1))
}
