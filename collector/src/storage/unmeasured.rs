//! Tracks the jobs that may have an attempt whose end no supervisor measured. The journal adds
//! them, and the usage reporter fills in their usage from samples.

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::job::{JobRecord, NodeShare};
use parking_lot::Mutex;

use super::entry::all_shares;

/// The jobs that are waiting to be examined.
#[derive(Default)]
pub(crate) struct UnmeasuredJobs {
    pub(crate) jobs: Mutex<BTreeSet<JobId>>,
}

impl UnmeasuredJobs {
    pub(crate) fn add(&self, job: JobId) {
        self.jobs.lock().insert(job);
    }

    pub(crate) fn add_if_unmeasured(&self, job: &JobRecord) {
        let may_lack_a_task =
            job.state.is_finished() && job.array.is_some_and(|tasks| tasks.failed > 0);
        if may_lack_a_task || has_unmeasured_share(job) {
            self.add(job.id);
        }
    }
}

pub(crate) fn is_unmeasured(share: &NodeShare) -> bool {
    share.outcome.as_ref().is_some_and(|end| end.usage.cpu_seconds.is_none() || end.is_lost())
}

pub(crate) fn has_unmeasured_share(job: &JobRecord) -> bool {
    job.origin.is_none() && all_shares(job).any(is_unmeasured)
}
