//! Admits a job that leaves its partition or its number of nodes open, and settles both when the
//! job starts.

use std::collections::BTreeSet;
use std::sync::Arc;

use anthill_protocol::User;
use anthill_protocol::job::choices::{PartitionChoice, join_partitions};
use anthill_protocol::job::resources::Resources;
use anthill_protocol::rpc::request::ApiError;

use crate::state::Scheduler;
use crate::state::choices::fitting_node_counts;
use crate::state::event::{Start, ensure};
use crate::state::transition::Transition;

/// The most partitions that one job may name. A scheduling pass considers the job once in each.
const MAX_PARTITIONS_OF_A_JOB: usize = 16;

/// Removes what the scheduler worked out for an earlier version of the request, and the parts of a
/// range that the request's size no longer agrees with.
pub(super) fn reset_choices(requested: &mut Resources) {
    requested.partitions = Vec::new();
    let nodes = requested.nodes.unwrap_or(0);
    requested
        .node_range
        .take_if(|range| range.fewest == 0 || range.is_exact() || !range.contains(nodes));
    if let Some(range) = &mut requested.node_range {
        range.tasks_per_node.take_if(|each| each.checked_mul(nodes) != requested.tasks);
    }
}

/// Raises the start of the job's range of nodes to the fewest that can hold its tasks. `fits` says
/// how many tasks each node could hold if it were empty.
pub(super) fn narrow_node_range(
    requested: &mut Resources,
    fits: impl FnOnce(&Resources) -> Vec<u32>,
) {
    let Some(mut range) = requested.node_range else { return };
    let fits = fits(requested);
    // If the job fits on no number of nodes, use the largest number. The refusal then says what is
    // lacking even with the fewest tasks on each node.
    let thinnest = range.most.min(fits.len() as u32).min(requested.counted_tasks());
    let fewest = fitting_node_counts(requested, fits).first().copied();
    range.fewest = fewest.unwrap_or(thinnest.max(range.fewest));
    requested.node_range = Some(range);
    requested.settle_nodes(range.fewest);
}

impl Scheduler {
    /// Admits `count` jobs to those of their partitions that can take them. As in Slurm, one such
    /// partition is enough, but every name must exist.
    pub(super) fn admit_to_partitions(
        &self,
        user: &User,
        requested: Resources,
        count: u32,
    ) -> Result<Resources, ApiError> {
        if !requested.partition.contains(',') {
            return self.admit_to_partition(user, requested, count);
        }
        let mut seen = BTreeSet::new();
        let names = requested.partition.split(',').map(str::trim);
        let names: Vec<&str> =
            names.filter(|name| !name.is_empty() && seen.insert(*name)).collect();
        ensure((1..=MAX_PARTITIONS_OF_A_JOB).contains(&names.len()), || {
            format!("a job may name from 1 to {MAX_PARTITIONS_OF_A_JOB} partitions")
        })?;
        let mut admitted = Vec::new();
        let mut refusal = None;
        for name in names {
            let in_one = Resources { partition: name.into(), ..requested.clone() };
            match self.admit_to_partition(user, in_one, count) {
                Ok(resources) => admitted.push(resources),
                Err(why) if !self.rules.partitions.contains_key(name) => return Err(why),
                Err(why) => refusal = refusal.or(Some(format!("in {name}, {why}"))),
            }
        }
        if admitted.len() < 2 {
            let why = refusal.unwrap_or_default();
            return admitted.pop().ok_or_else(|| {
                ApiError::Invalid(format!("none of the job's partitions can take it; {why}"))
            });
        }
        let choice = |there: Resources| PartitionChoice {
            time_seconds: there.time_seconds.filter(|_| requested.time_seconds.is_none()),
            memory_per_cpu_bytes: there
                .memory_per_cpu_bytes
                .filter(|_| requested.memory_per_cpu_bytes.is_none()),
            fewest_nodes: there.node_range.map(|range| range.fewest),
            name: there.partition,
        };
        let partitions: Vec<PartitionChoice> = admitted.into_iter().map(choice).collect();
        Ok(Resources { partition: join_partitions(&partitions), partitions, ..requested })
    }
}

impl Transition<'_> {
    /// Writes a start's partition and number of nodes into its job's request. Returns `false`, and
    /// changes nothing, if the job does not accept them, as when it was changed after the plan was
    /// made.
    pub(super) fn settle_choices(&mut self, start: &Start) -> bool {
        let Some(job) = self.state.jobs.get(&start.job) else { return false };
        let requested = &job.record.resources;
        if !requested.has_choices() {
            return start.partition.as_ref().is_none_or(|name| *name == requested.partition);
        }
        let nodes = start.tasks.len() as u32;
        let is_planned = |choice: &&PartitionChoice| start.partition.as_ref() == Some(&choice.name);
        let choice = requested.partitions.iter().find(is_planned);
        if choice.is_none() && !requested.partitions.is_empty()
            || requested.node_range.is_some_and(|range| !range.contains(nodes))
        {
            return false;
        }
        let mut settled = Resources::clone(requested);
        settled.settle_nodes(nodes);
        if let Some(choice) = choice {
            settled.settle_partition(choice);
        }
        self.replace_request(start, settled.into());
        true
    }

    /// Replaces the request of a start's job, without publishing the job's record.
    pub(super) fn replace_request(&mut self, start: &Start, requested: Arc<Resources>) {
        if let Some(job) = self.state.jobs.get_mut(&start.job) {
            job.record.resources = requested;
        }
    }
}
