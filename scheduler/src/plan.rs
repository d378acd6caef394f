//! First come, first served, over CPUs and memory, on nodes that are live.

use std::collections::BTreeMap;

use anthill_protocol::job::{JobRecord, Resources};
use anthill_protocol::{JobId, Name};

use crate::{Node, Scheduler};

/// What monitoring knows of a node that is reporting now. Silent nodes have none.
#[derive(Debug, Clone, Copy, Default)]
pub struct LiveNode {
    pub foreign_cpu_cores: f64,
    /// `None` where the figure is unknown, or must not hold jobs back.
    pub memory_available_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum WaitReason {
    #[error("waiting for a node: none that could run it is up")]
    NoLiveNode,
    #[error("waiting for free CPUs")]
    Cpus,
    #[error("waiting for free memory")]
    Memory,
    #[error("waiting for memory that other programs on the node are using")]
    ForeignMemory,
    #[error("waiting behind job {0}")]
    Behind(JobId),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub starts: Vec<(JobId, Name)>,
    pub waiting: BTreeMap<JobId, WaitReason>,
}

/// A live node's room, as the plan uses it up.
struct Room<'a> {
    name: &'a Name,
    node: &'a Node,
    free: (u32, u64),
    live: LiveNode,
    /// The earliest waiting job that could run here. Later ones may not pass it.
    claimed_by: Option<JobId>,
}

impl Room<'_> {
    fn could_ever_hold(&self, JobRecord { user, resources: wanted, .. }: &JobRecord) -> bool {
        self.node.is_allowed(self.name, user, wanted)
            && wanted.counted_cpus() <= self.node.inventory.offered_cpus
            && wanted.memory_bytes.unwrap_or(0) <= self.node.inventory.offered_memory_bytes
    }

    fn obstacle(&self, wanted: &Resources) -> Option<WaitReason> {
        let memory = wanted.memory_bytes.unwrap_or(0);
        let takes_room = wanted.held_cpus() > 0 || memory > 0;
        if let Some(earlier) = self.claimed_by.filter(|_| takes_room) {
            Some(WaitReason::Behind(earlier))
        } else if wanted.held_cpus() > self.free.0 {
            Some(WaitReason::Cpus)
        } else if memory > self.free.1 {
            Some(WaitReason::Memory)
        } else if self.live.memory_available_bytes.is_some_and(|available| memory > available) {
            Some(WaitReason::ForeignMemory)
        } else {
            None
        }
    }

    fn idle_cores(&self) -> f64 {
        f64::from(self.free.0) - self.live.foreign_cpu_cores
    }

    fn take(&mut self, wanted: &Resources) {
        let memory = wanted.memory_bytes.unwrap_or(0);
        self.free = (self.free.0 - wanted.held_cpus(), self.free.1 - memory);
        if let Some(available) = &mut self.live.memory_available_bytes {
            *available -= memory;
        }
    }
}

impl Scheduler {
    /// Places waiting jobs in order of arrival, each on the node with the most idle cores.
    pub fn plan(&self, live: &BTreeMap<Name, LiveNode>) -> Plan {
        let rooms = self.nodes.iter().filter_map(|(name, node)| {
            let live = *live.get(name).filter(|_| node.closure.is_none())?;
            Some(Room { name, node, free: node.free(), live, claimed_by: None })
        });
        let mut rooms: Vec<Room> = rooms.collect();
        let mut plan = Plan::default();
        for &id in &self.pending {
            match place(&self.jobs[&id].record, &mut rooms) {
                Ok(node) => plan.starts.push((id, node)),
                Err(reason) => drop(plan.waiting.insert(id, reason)),
            }
        }
        plan
    }
}

fn place(job: &JobRecord, rooms: &mut [Room]) -> Result<Name, WaitReason> {
    let wanted = &job.resources;
    let open = rooms
        .iter_mut()
        .filter(|room| room.could_ever_hold(job) && room.obstacle(wanted).is_none());
    if let Some(room) = open.min_by(|a, b| b.idle_cores().total_cmp(&a.idle_cores())) {
        room.take(wanted);
        return Ok(room.name.clone());
    }
    let mut reason = None;
    for room in rooms.iter_mut().filter(|room| room.could_ever_hold(job)) {
        let obstacle = room.obstacle(wanted);
        reason = reason.or(obstacle);
        // Others' memory may never come free, and holding the node for it would stop the queue.
        if obstacle != Some(WaitReason::ForeignMemory) {
            room.claimed_by.get_or_insert(job.id);
        }
    }
    Err(reason.unwrap_or(WaitReason::NoLiveNode))
}
