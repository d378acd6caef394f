//! Lets a job's findings ask the scheduler whether their advice could be followed.

use std::sync::Arc;

use anthill_collector::{JobStacks, ProfileInput};
use anthill_plugins::Admission;
use anthill_protocol::job::JobRecord;

use super::views::JobViews;

impl JobViews {
    /// What the analysis of a finished job needs, for a reader who may see all of the job.
    pub(crate) fn finished_input(
        &self,
        record: JobRecord,
        stacks: Option<Arc<JobStacks>>,
    ) -> ProfileInput {
        ProfileInput {
            admission: self.admission(&record),
            node_cpus: self.node_cpus(&record),
            view: self.recorded_view(&record),
            attempt_profiles: Vec::new(),
            are_steps_missing: false,
            stacks,
            may_see_names: true,
            record,
        }
    }

    /// Returns `None` for an imported job, since it ran under another cluster's limits.
    pub(crate) fn admission(&self, record: &JobRecord) -> Option<Admission> {
        if record.origin.is_some() {
            return None;
        }
        let consensus = self.consensus.clone();
        let user = record.user.clone();
        Some(Arc::new(move |requested| consensus.scheduler().would_admit(&user, requested)))
    }

    /// The CPUs of the job's smallest node. A node may offer more CPUs than its machine has, and
    /// those do not count.
    pub(crate) fn node_cpus(&self, record: &JobRecord) -> Option<u32> {
        let scheduler = self.consensus.scheduler();
        let nodes = record.shares.iter().filter_map(|share| scheduler.nodes().get(&share.node));
        nodes.map(|node| node.inventory.offered_cpus.min(node.inventory.hardware.cpus)).min()
    }
}
