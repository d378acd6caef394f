//! Lets a job's findings ask the scheduler whether their advice could be followed.

use std::sync::Arc;

use anthill_plugins::Admission;
use anthill_protocol::job::JobRecord;

use super::views::JobViews;

impl JobViews {
    /// Returns `None` for an imported job, since it ran under another cluster's limits.
    pub(crate) fn admission(&self, record: &JobRecord) -> Option<Admission> {
        if record.origin.is_some() {
            return None;
        }
        let consensus = self.consensus.clone();
        let user = record.user.clone();
        Some(Arc::new(move |requested| consensus.scheduler().would_admit(&user, requested)))
    }
}
