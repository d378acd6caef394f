//! The journal's entries, and how two versions of one are ranked.

use anthill_protocol::alert::Alert;
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::{JobId, Name, RandomId, Revision};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::assessment::Assessment;
use super::availability::{Maintenance, StatusChange};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum JournalEntry {
    Job(Box<JobRecord>),
    #[serde(rename = "Paper")]
    Blob(JobBlob),
    Action(AdminAction),
    Alert(Box<Alert>),
    Assessment(Box<Assessment>),
    NodeStatus(StatusChange),
    Maintenance(Maintenance),
}

impl JournalEntry {
    pub(crate) fn rank(&self) -> (Revision, u64) {
        match self {
            Self::Job(record) => (record.revision, measured_rank(record)),
            Self::Blob(blob) => (Revision::default(), blob.rank),
            Self::Alert(alert) => (Revision::default(), alert.rank()),
            Self::Assessment(assessment) => {
                (Revision::default(), assessment.started_at.as_millisecond().max(0) as u64)
            }
            Self::NodeStatus(change) => (Revision::default(), change.status.is_down.into()),
            Self::Maintenance(maintenance) => (Revision::default(), maintenance.rank),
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
    /// The latest checkpoint of this attempt's steps.
    Steps(u32),
}

impl BlobKind {
    pub(crate) fn is_stacks(&self) -> bool {
        matches!(self, Self::Stacks(_) | Self::StacksPiece(_))
    }
}

/// The rank of the small blob that replaces an expired one. Nothing outranks it, so repair spreads
/// the expiry, and cannot bring the old blob back.
pub(crate) const EXPIRED_RANK: u64 = u64::MAX;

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

/// What a lost node's clock skew adds to a record's rank. This is more than any attempt's length,
/// since knowing the skew can move a corrected end back.
const RANK_OF_SKEW: u64 = 1 << 42;

/// Orders records of the same revision. The rank grows whenever a figure is filled in, when a job
/// that a recovery lost is given its end, when a lost node's clock skew is filled in, when a lost
/// attempt's end is corrected, and when later samples move that end forward.
pub(crate) fn measured_rank(job: &JobRecord) -> u64 {
    let figures = all_shares(job).map(NodeShare::usage).chain([job.usage]).flat_map(|usage| {
        [usage.cpu_seconds.map(|seconds| (seconds * 1000.0) as u64), usage.memory_peak_bytes]
    });
    let ends = all_shares(job).filter_map(|share| share.outcome.as_ref());
    let skews = ends.filter(|end| end.is_lost() && end.clock_skew_seconds.is_some());
    let corrected = job.past_attempts.iter().filter(|past| {
        let first = past.shares.first().and_then(|share| share.outcome.as_ref());
        first.is_some_and(|end| end.is_lost() && past.ended_at < end.ended_at)
    });
    let last = job.uncorrected_end().and(job.started_at.zip(job.ended_at));
    let spans = corrected.map(|past| (past.started_at, past.ended_at)).chain(last);
    let lengths = spans.map(|(start, end)| end.duration_since(start).as_millis().max(0) as u64);
    let parts = figures.flatten().chain(lengths).chain(skews.map(|_| RANK_OF_SKEW));
    parts.fold(u64::from(job.state.is_finished()), |rank, part| {
        rank.saturating_add(part).saturating_add(1)
    })
}
