//! The journal's entries, and how two versions of one are ranked.

use anthill_protocol::alert::Alert;
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::{JobId, Name, RandomId, Revision};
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
    /// The archive of this attempt's stack profiles, or its first piece.
    Stacks(u32),
    StacksPiece(RandomId),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobBlob {
    pub(crate) job: JobId,
    #[serde(rename = "topic")]
    pub(crate) kind: BlobKind,
    /// Of two blobs of the same job and kind, the higher rank wins.
    pub(crate) rank: u64,
    body: Compressed,
}

/// MessagePack in a zstd frame.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Compressed(Bytes);

impl Compressed {
    pub(super) fn of(content: &impl Serialize) -> Self {
        let frame =
            zstd::bulk::compress(&codec::encode(content), 3).expect("memory takes any write");
        Self(frame.into())
    }

    pub(super) fn content<T: DeserializeOwned>(&self) -> Option<T> {
        codec::decode(&zstd::decode_all(&self.0[..]).ok()?).ok()
    }
}

impl JobBlob {
    pub(crate) fn entry(
        job: JobId,
        kind: BlobKind,
        rank: u64,
        content: &impl Serialize,
    ) -> JournalEntry {
        JournalEntry::Blob(Self { job, kind, rank, body: Compressed::of(content) })
    }

    pub(crate) fn content<T: DeserializeOwned>(&self) -> Option<T> {
        self.body.content()
    }
}

pub(super) fn all_shares(job: &JobRecord) -> impl Iterator<Item = &NodeShare> {
    job.past_attempts.iter().flat_map(|past| &past.shares).chain(&job.shares)
}

/// Orders records of the same revision. The rank grows whenever a figure is filled in, when a job
/// that a recovery lost is given its end, when a lost node's clock skew is filled in, and when a
/// lost attempt's end is corrected.
pub(crate) fn measured_rank(job: &JobRecord) -> u64 {
    let figures = all_shares(job).map(NodeShare::usage).chain([job.usage]).flat_map(|usage| {
        [usage.cpu_seconds.map(|seconds| (seconds * 1000.0) as u64), usage.memory_peak_bytes]
    });
    let for_its_end =
        u64::from(job.state.is_finished()) + u64::from(job.uncorrected_end().is_some());
    let ends = all_shares(job).filter_map(|share| share.outcome.as_ref());
    let skews = ends.filter(|end| end.is_lost() && end.clock_skew_seconds.is_some());
    let corrected = job.past_attempts.iter().filter(|past| {
        let first = past.shares.first().and_then(|share| share.outcome.as_ref());
        first.is_some_and(|end| end.is_lost() && past.ended_at < end.ended_at)
    });
    let for_corrections = (skews.count() + corrected.count()) as u64;
    figures.flatten().fold(for_its_end + for_corrections, |rank, figure| {
        rank.saturating_add(figure).saturating_add(1)
    })
}
