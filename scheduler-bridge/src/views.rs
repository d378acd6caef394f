//! Lays live state over the committed state, to give what users see.

use anthill_collector::Sighting;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::request::Closure;
use anthill_protocol::view::{JobView, MachineState, NodeView, Requested};
use anthill_protocol::{JobId, Name};
use anthill_scheduler::Node;
use jiff::Timestamp;

use crate::Bridge;

pub(crate) fn node_state(node: &Node, is_reporting: bool) -> MachineState {
    match &node.closure {
        Some(Closure { is_down: true, .. }) => MachineState::Down,
        _ if !is_reporting => MachineState::Unreachable,
        Some(_) if node.jobs.is_empty() => MachineState::Drained,
        Some(_) => MachineState::Draining,
        None => MachineState::Up,
    }
}

fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

impl Bridge {
    pub(crate) fn fresh_sighting(&self, node: &Name) -> Option<Sighting> {
        self.history.live().sighting(node).filter(Sighting::is_fresh)
    }

    pub(crate) fn job_url(&self, id: JobId) -> String {
        format!("{}/jobs/{id}", self.url)
    }

    pub(crate) fn job_view(&self, record: &JobRecord) -> JobView {
        let silent = record.nodes.iter().find(|node| self.fresh_sighting(node).is_none());
        let (state, reason) = match (record.state, silent) {
            (JobState::Pending, _) if record.reason.is_none() => {
                (JobState::Pending, self.waiting.read().get(&record.id).map(ToString::to_string))
            }
            (JobState::Running, Some(node)) => {
                (JobState::Unreachable, Some(format!("{node} is not reporting")))
            }
            (state, _) => (state, record.reason.clone()),
        };
        let elapsed_seconds = record.elapsed_seconds(Timestamp::now());
        let record = record.clone();
        JobView {
            id: record.id,
            name: record.name,
            user: record.user.name,
            attempt: record.attempt,
            nodes: record.nodes,
            url: self.job_url(record.id),
            state,
            exit_code: record.exit_code,
            reason,
            submitted_at: record.submitted_at,
            started_at: record.started_at,
            ended_at: record.ended_at,
            elapsed_seconds,
            command: record.command,
            folder: record.folder,
            output: record.output,
            containment: record.containment,
            requested: Requested {
                nodes: 1,
                tasks: 1,
                cpus_per_task: record.resources.counted_cpus(),
                memory_bytes: record.resources.memory_bytes,
                gpus: 0,
                time_seconds: record.resources.time_seconds,
            },
            usage: record.usage,
            analysis: None,
        }
    }

    pub(crate) fn node_views(&self, may_see: impl Fn(&JobRecord) -> bool) -> Vec<NodeView> {
        let scheduler = self.decisions.scheduler();
        let live = self.live_nodes(&scheduler);
        let views = scheduler.nodes().iter().map(|(name, node)| {
            let last = self.history.live().sighting(name);
            let fresh = last.as_ref().filter(|seen| seen.is_fresh());
            let cpu_used_cores = fresh.and_then(|seen| seen.digest.cpu_used_cores);
            let foreign = cpu_used_cores.and(live.get(name)).map(|live| live.foreign_cpu_cores);
            let jobs = node.jobs.iter().filter_map(|id| scheduler.jobs().get(id));
            NodeView {
                name: name.clone(),
                state: node_state(node, fresh.is_some()),
                reason: (node.closure.as_ref().map(|closure| closure.reason.clone()))
                    .or(fresh.is_none().then(|| "its agent is not reporting".into())),
                seen_at: last.as_ref().map(|seen| seen.at),
                cpus: node.inventory.offered_cpus,
                cpus_allocated: node.allocated_cpus,
                cpu_used_cores: cpu_used_cores.map(f64::from).map(hundredths),
                foreign_cpu_cores: foreign.map(hundredths),
                memory_bytes: node.inventory.offered_memory_bytes,
                memory_allocated_bytes: node.allocated_memory_bytes,
                memory_available_bytes: fresh.and_then(|seen| seen.digest.memory_available_bytes),
                jobs: jobs.filter(|job| may_see(&job.record)).map(|job| job.record.id).collect(),
                workstation: node.is_workstation,
                containment: node.inventory.containment,
                clock_skew_seconds: fresh.map(Sighting::clock_skew_seconds),
                hardware: node.inventory.hardware.clone(),
            }
        });
        views.collect()
    }
}
