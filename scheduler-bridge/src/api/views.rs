//! Builds the job and node views that users see, by combining live state with committed state.

use anthill_protocol::api::view::{
    EarlierAttempt, JobView, MachineState, NodeView, PendingReason, RequestedResources, ShareView,
};
use anthill_protocol::job::{JobRecord, JobState, NodeShare};
use anthill_protocol::reservation::format_local_time;
use anthill_protocol::rpc::request::DrainState;
use anthill_protocol::{JobId, Name};
use anthill_scheduler::{Job, Node};
use anthill_transport::mesh::live::NodeHeartbeat;
use jiff::Timestamp;

use crate::Bridge;
use crate::auth::caller::Caller;

pub(crate) fn node_state(node: &Node, is_reporting: bool) -> MachineState {
    match &node.drain_state {
        Some(DrainState { is_down: true, .. }) => MachineState::Down,
        _ if !is_reporting => MachineState::Unreachable,
        Some(_) if node.holdings.is_empty() => MachineState::Drained,
        Some(_) => MachineState::Draining,
        None => MachineState::Up,
    }
}

fn share_views(shares: &[NodeShare]) -> Vec<ShareView> {
    let view = |share @ &NodeShare { tasks, cpus, memory_bytes, .. }: &NodeShare| ShareView {
        node: share.node.clone(),
        tasks,
        cpus,
        memory_bytes,
        usage: share.usage(),
    };
    shares.iter().map(view).collect()
}

fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

impl Bridge {
    pub(crate) fn fresh_heartbeat(&self, node: &Name) -> Option<NodeHeartbeat> {
        self.history.mesh.live().heartbeat(node).filter(NodeHeartbeat::is_fresh)
    }

    pub(crate) fn job_url(&self, id: JobId) -> String {
        format!("{}/jobs/{id}", self.url)
    }

    /// Builds a job's view for a caller. Another user's job is redacted, since its command is as
    /// private as its script.
    pub(crate) fn view_for(&self, caller: &Caller, record: &JobRecord) -> JobView {
        let view = self.job_view(record);
        if caller.user.owns(&record.user) || self.is_admin(caller) {
            return view;
        }
        view.redacted()
    }

    fn job_view(&self, record: &JobRecord) -> JobView {
        let mut view = self.recorded_view(record);
        if record.state == JobState::Pending && record.reason.is_none() {
            let pending_reasons = self.pending_reasons();
            view.reason = pending_reasons.reasons.get(&record.id).map(ToString::to_string);
            view.waits_for = pending_reasons.reasons.get(&record.id).map(|why| why.kind());
            view.expected_start_at = self.expected_starts().get(&record.id).copied();
        }
        if matches!(record.state, JobState::Running | JobState::Suspended)
            && let Some(deadline) =
                self.consensus.scheduler().jobs().get(&record.id).and_then(Job::deadline)
        {
            view.must_end_by = Some(deadline.at());
            view.reason.get_or_insert_with(|| {
                let by = format_local_time(deadline.at());
                format!("it must end by {by}, before the reservation {}", deadline.reservation)
            });
        }
        if record.state == JobState::Pending {
            let scheduler = self.consensus.scheduler();
            let job = |id| scheduler.jobs().get(&id);
            view.after = job(record.id.submission()).map_or(Vec::new(), |job| job.awaits().into());
            if job(record.id).is_some_and(|job| job.is_held()) {
                let is_admin_hold = scheduler.is_held_by_admin(record.id);
                view.waits_for = Some(if is_admin_hold {
                    PendingReason::AdminHold
                } else {
                    PendingReason::Hold
                });
            }
        }
        view
    }

    /// Builds a job's view from its record, without the pending reason or start estimate.
    pub(crate) fn recorded_view(&self, record: &JobRecord) -> JobView {
        let mut holders = record.shares.iter().filter(|share| share.outcome.is_none());
        let silent = holders.find(|share| self.fresh_heartbeat(&share.node).is_none());
        let (state, reason) = match (record.state, silent) {
            // A job that Slurm runs keeps Slurm's state, since not all of its nodes need have
            // agents.
            (JobState::Running | JobState::Suspended, Some(NodeShare { node, .. }))
                if !record.is_external() =>
            {
                (JobState::Unreachable, Some(format!("{node} is not reporting")))
            }
            (state, _) => (state, record.reason.clone()),
        };
        let elapsed_seconds = record.elapsed_seconds(Timestamp::now());
        let nodes = record.nodes();
        let allocation = share_views(&record.shares);
        let earlier = record.past_attempts.iter().map(|attempt| EarlierAttempt {
            started_at: attempt.started_at,
            ended_at: attempt.ended_at,
            suspended_seconds: attempt.suspended_ms as f64 / 1000.0,
            allocation: share_views(&attempt.shares),
        });
        let earlier_attempts = earlier.collect();
        let signal = record.exit_code.filter(|_| record.was_signalled()).map(|code| code - 128);
        let (record, requested) = (record.clone(), &record.resources);
        JobView {
            id: record.id,
            name: record.name,
            user: record.user.name,
            partition: requested.partition.clone(),
            account: requested.account.clone(),
            array: record.array,
            attempt: record.attempt,
            url: self.job_url(record.id),
            state,
            exit_code: record.exit_code,
            signal,
            reason,
            waits_for: None,
            after: Vec::new(),
            submitted_at: record.submitted_at,
            expected_start_at: None,
            must_end_by: None,
            started_at: record.started_at,
            ended_at: record.ended_at,
            elapsed_seconds,
            suspended_seconds: record.suspended_ms as f64 / 1000.0,
            command: record.command.to_string(),
            folder: record.dir.to_string(),
            output: record.output,
            errors: record.errors,
            containment: record.containment,
            placement: record.placement.as_ref().map(ToString::to_string),
            kind: record.placement.and_then(|placement| placement.kind).or(requested.kind),
            requested: RequestedResources {
                nodes: requested.nodes.unwrap_or(1).max(nodes.len() as u32),
                tasks: requested.counted_tasks(),
                cpus_per_task: record.cpus_per_task,
                max_cpus_per_task: requested.max_cpus,
                memory_bytes: allocation
                    .iter()
                    .filter_map(|share| share.memory_bytes)
                    .max()
                    .or(requested.memory_bytes),
                memory_per_cpu_bytes: requested.memory_per_cpu_bytes,
                gpus: requested.gpus,
                time_seconds: requested.time_seconds,
                features: requested.features.clone(),
                exclusive: requested.exclusive,
                on: requested.on.clone(),
                not_on: requested.not_on.clone(),
                not_before: requested.not_before,
                reservation: requested.reservation,
                workstations: requested.workstations,
                prefer_nodes: requested.prefer.clone(),
                near: requested.near,
                may_requeue: requested.requeue != Some(false),
                sends_mail: requested.mail.is_some(),
                slurm: requested.slurm.as_deref().cloned(),
            },
            nodes,
            allocation,
            usage: record.usage,
            earlier_attempts,
            origin: record.origin.map(|origin| *origin),
            slurm_id: record.slurm_id,
            analysis: None,
        }
    }

    pub(crate) fn node_views(&self, caller: &Caller) -> Vec<NodeView> {
        let may_see = self.may_see(caller);
        let is_admin = self.is_admin(caller);
        let scheduler = self.consensus.scheduler();
        let loads = self.node_loads(&scheduler);
        let now = Timestamp::now();
        let views = scheduler.nodes().iter().map(|(name, node)| {
            let last = self.history.mesh.live().heartbeat(name);
            let fresh = last.as_ref().filter(|heartbeat| heartbeat.is_fresh());
            let cpu_used_cores = fresh.and_then(|heartbeat| heartbeat.digest.cpu_used_cores);
            let load = loads.get(name);
            let allocated = node.allocated();
            let foreign = cpu_used_cores.and(load).map(|load| load.foreign_cpu_cores);
            let open = load.filter(|_| node.drain_state.is_none());
            let jobs = node
                .holdings
                .keys()
                .filter(|id| !id.is_reservation())
                .filter_map(|id| scheduler.jobs().get(id));
            let partitions =
                scheduler.rules().partitions.iter().filter(|(_, one)| one.contains(name));
            NodeView {
                name: name.clone(),
                state: node_state(node, fresh.is_some()),
                avoided: open.is_none_or(|load| load.live.withheld_cpus > 0),
                reason: match (&node.drain_state, load) {
                    (Some(drain_state), _) => Some(drain_state.reason.clone()),
                    (None, Some(load)) => load.avoid_reason.map(|why| why.to_string()),
                    (None, None) => Some("its agent is not reporting".into()),
                },
                seen_at: last.as_ref().map(|heartbeat| heartbeat.at),
                cpus: node.inventory.offered_cpus,
                cpus_allocated: allocated.cpus as u32,
                cpus_free: open
                    .map_or(0, |load| node.usable_at(&load.live, now).cpus.max(0) as u32),
                cpu_used_cores: cpu_used_cores.map(f64::from).map(hundredths),
                foreign_cpu_cores: foreign.map(hundredths),
                memory_bytes: node.inventory.offered_memory_bytes,
                memory_allocated_bytes: allocated.memory_bytes as u64,
                gpus: node.inventory.gpus,
                gpus_allocated: allocated.gpus as u32,
                features: node.inventory.features.clone(),
                partitions: partitions.map(|(name, _)| name.clone()).collect(),
                pins_cpus: !node.inventory.numa_cpus.is_empty(),
                memory_available_bytes: fresh
                    .and_then(|heartbeat| heartbeat.digest.memory_available_bytes),
                jobs: jobs.filter(|job| may_see(&job.record)).map(|job| job.record.id).collect(),
                reservations: node.reservations_begun_by(now).collect(),
                workstation: node.is_workstation,
                trusted: self.is_trusted_node(name),
                recalled: fresh.and_then(|heartbeat| heartbeat.digest.spare?.recall),
                containment: node.inventory.containment,
                clock_skew_seconds: fresh.map(NodeHeartbeat::clock_skew_seconds),
                hardware: node.inventory.hardware.clone(),
                problems: fresh
                    .filter(|_| is_admin)
                    .map_or(Vec::new(), |heartbeat| heartbeat.digest.problems.clone()),
            }
        });
        views.collect()
    }
}
