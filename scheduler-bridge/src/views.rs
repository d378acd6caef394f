//! Lays live state over the committed state, to give what users see.

use anthill_collector::Sighting;
use anthill_protocol::job::{JobRecord, JobState, Share};
use anthill_protocol::request::Closure;
use anthill_protocol::reservation::clock_time;
use anthill_protocol::view::{
    EarlierAttempt, JobView, MachineState, NodeView, Obstacle, Requested, ShareView,
};
use anthill_protocol::{JobId, Name};
use anthill_scheduler::{Job, Node};
use jiff::Timestamp;

use crate::{Bridge, Caller};

pub(crate) fn node_state(node: &Node, is_reporting: bool) -> MachineState {
    match &node.closure {
        Some(Closure { is_down: true, .. }) => MachineState::Down,
        _ if !is_reporting => MachineState::Unreachable,
        Some(_) if node.holdings.is_empty() => MachineState::Drained,
        Some(_) => MachineState::Draining,
        None => MachineState::Up,
    }
}

fn share_views(shares: &[Share]) -> Vec<ShareView> {
    let view = |share @ &Share { tasks, cpus, memory_bytes, .. }: &Share| ShareView {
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
    pub(crate) fn fresh_sighting(&self, node: &Name) -> Option<Sighting> {
        self.history.live().sighting(node).filter(Sighting::is_fresh)
    }

    pub(crate) fn job_url(&self, id: JobId) -> String {
        format!("{}/jobs/{id}", self.url)
    }

    /// Where a site lets users see each other's jobs, a command is as private as a script.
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
            let outlook = self.outlook();
            view.reason = outlook.reasons.get(&record.id).map(ToString::to_string);
            view.waits_for = outlook.reasons.get(&record.id).map(|why| why.kind());
            view.expected_start_at = self.expected_starts().get(&record.id).copied();
        }
        if matches!(record.state, JobState::Running | JobState::Suspended)
            && let Some(deadline) =
                self.decisions.scheduler().jobs().get(&record.id).and_then(Job::deadline)
        {
            view.must_end_by = Some(deadline.at());
            view.reason.get_or_insert_with(|| {
                let by = clock_time(deadline.at());
                format!("it must end by {by}, before the reservation {}", deadline.reservation)
            });
        }
        if record.state == JobState::Pending {
            let scheduler = self.decisions.scheduler();
            let job = |id| scheduler.jobs().get(&id);
            view.after = job(record.id.submission()).map_or(Vec::new(), |job| job.awaits().into());
            if job(record.id).is_some_and(|job| job.is_held()) {
                let is_firm = scheduler.is_held_firmly(record.id);
                view.waits_for = Some(if is_firm { Obstacle::AdminHold } else { Obstacle::Hold });
            }
        }
        view
    }

    /// Without why it waits.
    pub(crate) fn recorded_view(&self, record: &JobRecord) -> JobView {
        let mut holders = record.shares.iter().filter(|share| share.outcome.is_none());
        let silent = holders.find(|share| self.fresh_sighting(&share.node).is_none());
        let (state, reason) = match (record.state, silent) {
            // Slurm's word stands, and its nodes need not all have agents.
            (JobState::Running | JobState::Suspended, Some(Share { node, .. }))
                if !record.is_watched() =>
            {
                (JobState::Unreachable, Some(format!("{node} is not reporting")))
            }
            (state, _) => (state, record.reason.clone()),
        };
        let (elapsed_seconds, nodes) = (record.elapsed_seconds(Timestamp::now()), record.nodes());
        let allocation = share_views(&record.shares);
        let earlier = record.earlier.iter().map(|stint| EarlierAttempt {
            started_at: stint.started_at,
            ended_at: stint.ended_at,
            suspended_seconds: stint.suspended_ms as f64 / 1000.0,
            allocation: share_views(&stint.shares),
        });
        let earlier_attempts = earlier.collect();
        let signal = record.exit_code.filter(|_| record.was_signalled()).map(|code| code - 128);
        let (record, wanted) = (record.clone(), &record.resources);
        JobView {
            id: record.id,
            name: record.name,
            user: record.user.name,
            partition: wanted.partition.clone(),
            account: wanted.account.clone(),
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
            folder: record.folder.to_string(),
            output: record.output,
            errors: record.errors,
            containment: record.containment,
            placement: record.placement.as_ref().map(ToString::to_string),
            kind: record.placement.and_then(|placement| placement.kind).or(wanted.kind),
            requested: Requested {
                nodes: wanted.nodes.unwrap_or(1).max(nodes.len() as u32),
                tasks: wanted.counted_tasks(),
                cpus_per_task: record.cpus_per_task,
                max_cpus_per_task: wanted.max_cpus,
                memory_bytes: allocation
                    .iter()
                    .filter_map(|share| share.memory_bytes)
                    .max()
                    .or(wanted.memory_bytes),
                memory_per_cpu_bytes: wanted.memory_per_cpu_bytes,
                gpus: wanted.gpus,
                time_seconds: wanted.time_seconds,
                features: wanted.features.clone(),
                exclusive: wanted.exclusive,
                on: wanted.on.clone(),
                not_on: wanted.not_on.clone(),
                not_before: wanted.not_before,
                reservation: wanted.reservation,
                workstations: wanted.workstations,
                prefer_nodes: wanted.prefer.clone(),
                near: wanted.near,
                may_requeue: wanted.requeue != Some(false),
                sends_mail: wanted.mail.is_some(),
                slurm: wanted.slurm.as_deref().cloned(),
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
        let (may_see, is_admin) = (self.may_see(caller), self.is_admin(caller));
        let scheduler = self.decisions.scheduler();
        let (loads, now) = (self.loads(&scheduler), Timestamp::now());
        let views = scheduler.nodes().iter().map(|(name, node)| {
            let last = self.history.live().sighting(name);
            let fresh = last.as_ref().filter(|seen| seen.is_fresh());
            let cpu_used_cores = fresh.and_then(|seen| seen.digest.cpu_used_cores);
            let (load, allocated) = (loads.get(name), node.allocated());
            let foreign = cpu_used_cores.and(load).map(|load| load.foreign_cpu_cores);
            let open = load.filter(|_| node.closure.is_none());
            let jobs = node
                .holdings
                .keys()
                .filter(|id| !id.is_reservation())
                .filter_map(|id| scheduler.jobs().get(id));
            let partitions = scheduler.rules().partitions.iter().filter(|(_, one)| one.has(name));
            NodeView {
                name: name.clone(),
                state: node_state(node, fresh.is_some()),
                avoided: open.is_none_or(|load| load.live.withheld_cpus > 0),
                reason: match (&node.closure, load) {
                    (Some(closure), _) => Some(closure.reason.clone()),
                    (None, Some(load)) => load.complaint.map(|why| why.to_string()),
                    (None, None) => Some("its agent is not reporting".into()),
                },
                seen_at: last.as_ref().map(|seen| seen.at),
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
                memory_available_bytes: fresh.and_then(|seen| seen.digest.memory_available_bytes),
                jobs: jobs.filter(|job| may_see(&job.record)).map(|job| job.record.id).collect(),
                reservations: node.reserved_by(now).collect(),
                workstation: node.is_workstation,
                trusted: self.is_trusted_node(name),
                recalled: fresh.and_then(|seen| seen.digest.spare?.recall),
                containment: node.inventory.containment,
                clock_skew_seconds: fresh.map(Sighting::clock_skew_seconds),
                hardware: node.inventory.hardware.clone(),
                problems: fresh
                    .filter(|_| is_admin)
                    .map_or(Vec::new(), |seen| seen.digest.problems.clone()),
            }
        });
        views.collect()
    }
}
