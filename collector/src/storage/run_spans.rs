//! When the jobs in each block of consecutive ids ran, so that a report on a period reads only the
//! blocks that reach into it. Ids are given out in order of time, so most blocks are short.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use anthill_protocol::JobId;

use super::job_index::{IndexedJob, IndexedJobs, OPEN};

/// An array has one number, so all its tasks are in one block.
const NUMBERS_PER_BLOCK: u64 = 1024;

/// When a set of jobs ran, in Unix milliseconds.
#[derive(Clone, Copy)]
pub(crate) struct RunSpan {
    pub(crate) first_ms: i64,
    /// The first start of a job that was not imported.
    pub(crate) first_own_ms: i64,
    /// The last end, or the start of a running attempt if that is later.
    pub(crate) last_ms: i64,
    /// The last end, or [`OPEN`] if an attempt is running.
    pub(crate) end_ms: i64,
}

impl RunSpan {
    const EMPTY: Self =
        Self { first_ms: i64::MAX, first_own_ms: i64::MAX, last_ms: i64::MIN, end_ms: i64::MIN };

    fn of(job: &IndexedJob) -> Self {
        let parts = job.parts.iter().map(|part| Self {
            first_ms: part.start_ms,
            first_own_ms: if job.is_imported { i64::MAX } else { part.start_ms },
            last_ms: if part.end_ms == OPEN { part.start_ms } else { part.end_ms },
            end_ms: part.end_ms,
        });
        parts.fold(Self::EMPTY, Self::union)
    }

    fn union(self, other: Self) -> Self {
        Self {
            first_ms: self.first_ms.min(other.first_ms),
            first_own_ms: self.first_own_ms.min(other.first_own_ms),
            last_ms: self.last_ms.max(other.last_ms),
            end_ms: self.end_ms.max(other.end_ms),
        }
    }
}

/// The span of each block that has a job. A span is worked out when it is next read, because a new
/// record can also shorten it, as when a running job ends.
#[derive(Default)]
pub(super) struct BlockSpans(BTreeMap<u64, OnceLock<RunSpan>>);

impl BlockSpans {
    pub(super) fn invalidate(&mut self, job: JobId) {
        self.0.insert(job.number() / NUMBERS_PER_BLOCK, OnceLock::new());
    }
}

impl IndexedJobs {
    fn blocks(&self) -> impl Iterator<Item = (RangeInclusive<JobId>, RunSpan)> {
        self.block_spans.0.iter().map(|(block, span)| {
            let first = block * NUMBERS_PER_BLOCK;
            let last = JobId::new(first + NUMBERS_PER_BLOCK - 1).task(JobId::MAX_INDEX);
            let ids = JobId::new(first)..=last;
            let span = *span.get_or_init(|| {
                let spans = self.jobs.range(ids.clone()).map(|(_, job)| RunSpan::of(job));
                spans.fold(RunSpan::EMPTY, RunSpan::union)
            });
            (ids, span)
        })
    }

    pub(crate) fn run_span(&self) -> RunSpan {
        self.blocks().map(|(_, span)| span).fold(RunSpan::EMPTY, RunSpan::union)
    }

    /// The jobs from `first` on, in order of id, in the blocks whose spans are wanted.
    pub(crate) fn jobs_in_blocks(
        &self,
        first: JobId,
        is_wanted: impl Fn(&RunSpan) -> bool,
    ) -> impl Iterator<Item = (JobId, &IndexedJob)> {
        self.blocks()
            .filter(move |(ids, span)| first <= *ids.end() && is_wanted(span))
            .flat_map(move |(ids, _)| self.jobs.range(first.max(*ids.start())..=*ids.end()))
            .map(|(&id, job)| (id, &**job))
    }
}
