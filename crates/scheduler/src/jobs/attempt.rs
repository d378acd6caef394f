//! Tracks an attempt of a job, from its start until the last of its nodes reports its end.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anthill_protocol::job::attempt_profile::{TimelineEvent, TimelineEventKind};
use anthill_protocol::job::launch::DesiredState;
use anthill_protocol::job::placement::Placement;
use anthill_protocol::job::resources::Signal;
use anthill_protocol::job::{Delays, JobState, NodeShare, Outcome, PastAttempt, Usage};
use anthill_protocol::node::is_first_release;
use anthill_protocol::rpc::request::DrainState;
use anthill_protocol::{Address, AttemptId, JobId, Name};

use super::timeline;
use crate::state::accounting::{self, exceeded_limit};
use crate::state::calendar::{Occupancy, PREEMPTION_LEAD_MS};
use crate::state::demand::Demand;
use crate::state::event::{Effect, Plan, Start};
use crate::state::node::Holding;
use crate::state::time_sharing::time_share;
use crate::state::transition::Transition;
use crate::state::{ActiveAttempt, Job, NEVER, StopReason, end_time_ms};

/// The number of failed launches after which a job is held, in case the job is what breaks the
/// nodes.
const MAX_FAILED_LAUNCHES: u32 = 3;
/// The number of earlier attempts at which an evicted job is no longer requeued. Without a limit, a
/// job that outgrows every workstation would move between them forever.
const MAX_EVICTIONS: usize = 20;
const MAX_RECENT_SIGNALS: usize = 16;

/// Whether the `later` end state is the real cause of the `earlier` one, where the two are named by
/// the order of their reports. For example, a step fails when its ranks are killed on another node,
/// and the failure may be reported before the kill.
fn is_root_cause_of(later: JobState, earlier: JobState) -> bool {
    use anthill_protocol::job::JobState::{
        Completed, Failed, NodeFail, OutOfMemory, Preempted, Timeout,
    };
    matches!(
        (later, earlier),
        (OutOfMemory, Completed | Failed) | (NodeFail | Timeout | Preempted, Failed)
    )
}

impl Transition<'_> {
    pub(crate) fn on_plan(
        &mut self,
        Plan { starts, resumes, preemptions, owner_suspensions }: Plan,
    ) {
        for (attempt, node) in owner_suspensions.iter() {
            self.suspend_for_owner(*attempt, node);
        }
        for start in self.state.affordable(starts, self.stamp.at) {
            self.try_start(start);
        }
        for attempt in resumes {
            self.resume(attempt);
        }
        for (attempt, by) in preemptions {
            self.preempt(attempt, by);
        }
    }

    pub(crate) fn try_start(&mut self, start: Start) {
        let job = self.state.jobs.get(&start.job).filter(|job| job.queued_at_ms.is_some());
        let Some(unsettled) = job.map(|job| job.record.resources.clone()) else { return };
        if !self.settle_choices(&start) {
            return;
        }
        if self.validate_start(&start).is_some() {
            let Start { job: id, certain_until_ms, .. } = start;
            self.start_attempt(self.state.jobs[&id].record.attempt + 1, start);
            if let Some(certain_until_ms) = certain_until_ms {
                self.recompute_deadline(id, certain_until_ms - PREEMPTION_LEAD_MS);
            }
        } else if unsettled.has_choices() {
            self.replace_request(&start, unsettled);
        }
    }

    /// Checks that a planned start is still valid, since the state or the rules may have changed
    /// after the plan was made.
    fn validate_start(&self, start: &Start) -> Option<()> {
        let Start { job: id, cpus_per_task, tasks, row, certain_until_ms, .. } = start;
        let job @ Job { record, .. } =
            self.state.jobs.get(id).filter(|job| job.queued_at_ms.is_some())?;
        let requested = &record.resources;
        if job.updates != start.job_updates {
            return None;
        }
        let mut cpus = 0;
        let partition = self.state.rules.partitions.get(&requested.partition)?;
        let reservation = requested.reservation;
        let now_ms = self.stamp.at.as_millisecond();
        let is_admitted = match reservation {
            Some(id) => self.state.reservation_wait_reason(id, &record.user.name, now_ms).is_none(),
            None => partition.still_admits(
                &record.user.name,
                &requested.account,
                requested.time_seconds,
            ),
        };
        if !is_admitted {
            return None;
        }
        let until_ms = end_time_ms(now_ms, requested.time_seconds);
        let occupancy =
            Occupancy::until(certain_until_ms.unwrap_or(until_ms), job.preemption_in(partition));
        let demand = Demand::of(requested).with_cpus(*cpus_per_task);
        let time_share = time_share(requested, partition, *row);
        for (name, tasks) in tasks {
            let node = self.state.nodes.get(name).filter(|node| node.drain_state.is_none())?;
            let offered = node.inventory.offered_cpus;
            let available = match reservation {
                Some(id) => node.free_in_reservation(id),
                None => partition.contains(name).then(|| node.calendar(now_ms).spare(occupancy))?,
            };
            let free = node.free() + node.shareable_amount(time_share.as_ref());
            if demand.fit(free.min(available), offered) < *tasks || !node.may_run(name, record) {
                return None;
            }
            cpus += demand.amount(*tasks, offered).cpus as u64;
        }
        let gpus = u64::from(demand.gpus) * tasks.len() as u64;
        if !self.state.qos_and_licenses_allow(record, (cpus, gpus)) {
            return None;
        }
        let usage_and_limits = self.state.usage_and_limits(&record.user.name, &requested.account);
        let is_over = reservation.is_none()
            && usage_and_limits
                .iter()
                .any(|(held, of)| exceeded_limit(held, of, cpus, gpus).is_some());
        let array = self.state.jobs.get(&id.submission())?.record.array.unwrap_or_default();
        (!is_over && array.throttle.is_none_or(|most| array.running < most)).then_some(())
    }

    /// Allocates the nodes of a start, and marks the job as running.
    pub(crate) fn start_attempt(&mut self, attempt: u32, start: Start) {
        let Start {
            job: id,
            cpus_per_task,
            tasks,
            row,
            placement_reason,
            ignores_doubtful_kind,
            ..
        } = start;
        let record = &self.state.jobs[&id].record;
        let placement = if ignores_doubtful_kind {
            self.state.placement_of(record)
        } else {
            self.state.unchecked_placement_of(record)
        };
        let placement = Placement { reason: placement_reason, ..placement };
        let requested = &self.state.jobs[&id].record.resources;
        let demand = Demand::of(requested).with_cpus(cpus_per_task);
        let reservation = requested.reservation;
        let partition = self.state.rules.partitions.get(&requested.partition);
        let preemption =
            partition.map(|one| self.state.jobs[&id].preemption_in(one)).unwrap_or_default();
        let time_share = partition.and_then(|partition| time_share(requested, partition, row));
        if let Some(one) = reservation.and_then(|id| self.state.reservations.get_mut(&id)) {
            one.is_used = true;
        }
        let at = self.stamp.at;
        let mut shares = Vec::new();
        let mut containment = None;
        for (name, tasks) in tasks {
            let Some(node) = self.state.nodes.get_mut(&name) else { continue };
            let amount = demand.amount(tasks, node.inventory.offered_cpus);
            let holding = Holding {
                share: shares.len(),
                amount,
                cpu_slots: node.pick_time_shared_cpus(
                    time_share.as_ref(),
                    amount.cpus as u32,
                    &placement.reason,
                ),
                gpu_slots: node.pick_gpus(demand.gpus),
                is_suspended: false,
                until_ms: NEVER,
                in_doubt: false,
                reservation,
                preemption,
                kind: placement.kind,
                time_share: time_share.clone().map(Box::new),
                shared_cpus: 0,
            };
            node.holdings.insert(id, holding);
            containment.get_or_insert(node.inventory.containment);
            let memory_bytes = Some(amount.memory_bytes as u64).filter(|&bytes| bytes > 0);
            shares.push(NodeShare {
                node: name,
                tasks,
                cpus: amount.cpus as u32,
                memory_bytes,
                outcome: None,
            });
        }
        let program = self.state.program(id).cloned().unwrap_or_default();
        let is_attached = program.is_attached();
        let step_daemons = if is_attached || shares.len() > 1 { shares.len() } else { 0 };
        let version_on =
            |share: &NodeShare| self.state.nodes[&share.node].inventory.version.as_deref();
        let follows_new_limit = !shares.iter().filter_map(version_on).any(is_first_release);
        let active_attempt = ActiveAttempt {
            follows_new_limit,
            nodes_left: shares.len(),
            addresses: vec![None; step_daemons],
            ..ActiveAttempt::default()
        };
        self.update_job(id, |job| {
            job.run = Some(active_attempt.into());
            job.queued_at_ms = None;
            job.is_held = false;
            job.in_doubt = false;
            job.is_held_by_admin = false;
            let record = &mut job.record;
            record.state = JobState::Running;
            record.attempt = attempt;
            record.reason = None;
            record.shares = shares;
            record.cpus_per_task = cpus_per_task;
            record.started_at = Some(at);
            record.containment = containment;
            record.placement = Some(placement.into());
            record.set_log_paths(&program);
        });
        let job = &self.state.jobs[&id];
        let cpus = job.held_cpus();
        let gpus = job.held_gpus();
        let until_ms = job.ends_at_ms();
        self.state
            .accounting
            .update_held(job.association, |held| accounting::add_job(held, cpus, gpus));
        self.state.accounting.hold_qos_and_licenses(job);
        self.charge(id, 1);
        self.update_holdings(id, |holding| holding.until_ms = until_ms);
        self.count_running(id, 1);
        self.resolve_start_dependencies(id);
    }

    fn count_running(&mut self, id: JobId, change: i32) {
        let at = self.stamp.at;
        if id.index().is_some() {
            self.update_job(id.submission(), |Job { record, .. }| {
                for n in record.array.iter_mut() {
                    n.running = n.running.saturating_add_signed(change);
                }
                record.state = JobState::Running;
                record.started_at = record.started_at.or(Some(at));
            });
        }
    }

    /// Starts (`sign` = 1) or stops (`sign` = -1) counting the job's CPUs toward its owner's usage
    /// and its account's budget. Jobs in a reservation are skipped, because the reservation is
    /// charged instead.
    pub(crate) fn charge(&mut self, id: JobId, sign: i64) {
        if sign > 0 {
            self.open_charge(id);
        } else {
            self.close_charge(id);
        }
        let job = &self.state.jobs[&id];
        let half_life = self.state.rules.policy.half_life_seconds;
        if job.record.resources.reservation.is_some() {
            return;
        }
        self.state.accounting.charge(
            job.association,
            sign * job.held_cpus() as i64,
            self.stamp.at,
            half_life,
        );
    }

    /// Updates the job's holding on each of its nodes, and emits a dispatch effect for each node.
    pub(crate) fn update_holdings(&mut self, id: JobId, change: impl Fn(&mut Holding)) {
        for NodeShare { node: name, .. } in &self.state.jobs[&id].record.shares {
            let Some(node) = self.state.nodes.get_mut(name) else { continue };
            let Some(holding) = node.holdings.get_mut(&id) else { continue };
            change(holding);
            if holding.time_share.is_some() {
                node.count_shared_cpus();
            }
            self.effects.push(Effect::Dispatch(name.clone()));
        }
    }

    pub(crate) fn active_attempt(&mut self, id: JobId) -> Option<&mut ActiveAttempt> {
        self.state.jobs.get_mut(&id)?.run.as_deref_mut()
    }

    /// Updates a running attempt's desired state, and has it sent to the attempt's nodes.
    pub(crate) fn update_desired_state(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut DesiredState),
    ) {
        let revision = self.stamp.revision;
        if let Some(ActiveAttempt { desired_state, .. }) = self.active_attempt(id) {
            change(desired_state);
            desired_state.revision = revision;
            self.update_holdings(id, |_| {});
        }
    }

    /// Adds an event to a running job's timeline.
    pub(crate) fn add_timeline_event(&mut self, id: JobId, label: String) {
        let event =
            TimelineEvent { kind: TimelineEventKind::Event, label, at: self.stamp.at, until: None };
        if self.active_attempt(id).is_some() {
            self.update_job(id, |Job { record, .. }| {
                record.events.push(event);
                timeline::trim(&mut record.events);
            });
        }
    }

    pub(crate) fn signal(&mut self, id: JobId, signal: Signal) {
        let revision = self.stamp.revision;
        self.add_timeline_event(id, format!("sent signal {}", signal.number));
        self.update_desired_state(id, |DesiredState { signals, .. }| {
            signals.push((revision, signal));
            signals.drain(..signals.len().saturating_sub(MAX_RECENT_SIGNALS));
        });
    }

    pub(crate) fn on_ready(&mut self, node: &Name, attempt: AttemptId, address: Address) {
        if self
            .job_held_by(node, attempt)
            .is_none_or(|job| !job.is_preparing() || job.is_stopping())
        {
            return;
        }
        let id = attempt.job;
        let share = self.state.nodes[node].holdings[&attempt.job].share;
        let Some(active_attempt) = self.active_attempt(id) else { return };
        active_attempt.addresses[share] = Some(address);
        if active_attempt.addresses.iter().all(Option::is_some) {
            let mut addresses: Vec<Address> =
                active_attempt.addresses.drain(..).flatten().collect();
            // An agent on the same machine as its collector is seen at a loopback address, which
            // other nodes cannot reach. Use its host name instead.
            let is_loopback =
                |one: &Address| one.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            let nodes = self.state.jobs[&id]
                .record
                .shares
                .iter()
                .map(|one| &self.state.nodes[&one.node].inventory);
            let boots: BTreeSet<&String> = nodes.clone().map(|node| &node.boot).collect();
            for (address, node) in addresses
                .iter_mut()
                .zip(nodes)
                .filter(|(one, _)| boots.len() > 1 && is_loopback(one))
            {
                let name =
                    node.hardware.host.as_ref().and_then(|name| name.parse::<Address>().ok());
                address.host = name.map_or(address.host.clone(), |name| name.host);
            }
            self.update_desired_state(id, |desired_state| desired_state.addresses = addresses);
        }
    }

    /// Begins to stop an attempt. Its resources stay allocated until each node reports that its
    /// processes are gone. The first reason is kept, except that a cancellation overrides it.
    pub(crate) fn stop(&mut self, id: JobId, why: StopReason) {
        let Some(ActiveAttempt { stop, .. }) = self.active_attempt(id) else { return };
        let is_first = stop.is_none();
        if is_first
            || matches!(why, StopReason::Cancel { .. })
                && !matches!(stop, Some(StopReason::Ended | StopReason::Cancel { .. }))
        {
            *stop = Some(why);
        }
        if is_first {
            self.update_holdings(id, |holding| holding.until_ms = 0);
        }
    }

    /// Records that the attempt has ended on one node. The first such end stops the attempt on the
    /// other nodes.
    pub(crate) fn end_share(&mut self, id: JobId, name: &Name, outcome: Outcome) {
        let Some(node) = self.state.nodes.get_mut(name) else { return };
        let Some(Holding { share, time_share, .. }) = node.holdings.remove(&id) else { return };
        if time_share.is_some() {
            node.count_shared_cpus();
        }
        self.effects.push(Effect::Dispatch(name.clone()));
        if self.state.jobs[&id].record.is_external() {
            return self.on_measured(id, share, outcome);
        }
        if let Some(reason) = outcome.fault.clone() {
            // If an alert had drained the node, replace that drain with one for the fault.
            // Otherwise the alert's resolution would resume a faulty node.
            node.drain_state.take_if(|_| !std::mem::take(&mut node.drained_by).is_empty());
            if node.drain_state.is_none() {
                node.set_drain_state(Some(DrainState { is_down: false, reason }), self.stamp.at);
            }
        }
        let job = &self.state.jobs[&id];
        let could_have_run =
            outcome.started_at.is_some() || self.state.has_step_daemons(job) && !job.is_preparing();
        self.stop(
            id,
            match &outcome.fault {
                Some(fault) if !could_have_run => StopReason::Retry(format!("on {name}, {fault}")),
                _ => StopReason::Ended,
            },
        );
        let Some(Job { record, run: Some(active_attempt), .. }) = self.state.jobs.get_mut(&id)
        else {
            return;
        };
        let earlier =
            active_attempt.deciding_share.and_then(|share| record.shares[share].outcome.as_ref());
        if earlier.is_none_or(|earlier| is_root_cause_of(outcome.state, earlier.state)) {
            active_attempt.deciding_share = Some(share);
        }
        record.shares[share].outcome = Some(outcome.into());
        active_attempt.nodes_left -= 1;
        if active_attempt.nodes_left == 0 {
            self.end_attempt(id);
        }
    }

    /// Releases an attempt that has ended on all its nodes, then requeues or finishes the job.
    fn end_attempt(&mut self, id: JobId) {
        self.set_deadline(id, None);
        self.end_suspension(id);
        let budget_charge = self.close_charge(id);
        self.charge(id, -1);
        self.note_overcharge(id, budget_charge);
        self.count_running(id, -1);
        self.record_use_in_reservation(id);
        let may_rerun = self.may_rerun(id);
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        let cpus = job.held_cpus();
        let gpus = job.held_gpus();
        self.state.accounting.update_held(job.association, |held| {
            held.jobs -= 1;
            held.cpus -= cpus;
            held.gpus -= gpus;
        });
        self.state.accounting.release_qos_and_licenses(job);
        let Some(active_attempt) = job.run.take() else { return };
        let Some(mut outcome) =
            combine_outcomes(&job.record.shares, active_attempt.deciding_share.unwrap_or(0))
        else {
            return;
        };
        let ran_ms =
            outcome.started_at.map_or(0, |at| outcome.ended_at.duration_since(at).as_millis());
        let node_suspended_ms = outcome.delays.suspended_ms.min(ran_ms.max(0) as u64) as i64;
        job.record.suspended_ms = job.record.suspended_ms.max(node_suspended_ms);
        let is_evicted =
            outcome.state == JobState::Preempted && job.record.past_attempts.len() < MAX_EVICTIONS;
        let ended_by_itself = outcome.state == JobState::Completed
            || job.record.shares.len() == 1
                && !matches!(outcome.state, JobState::Cancelled | JobState::NodeFail);
        match active_attempt.stop {
            Some(StopReason::Requeue) => return self.requeue(id),
            Some(StopReason::Retry(why)) => {
                job.failed_launches += 1;
                let should_hold = job.failed_launches >= MAX_FAILED_LAUNCHES;
                self.requeue(id);
                if should_hold {
                    self.hold(
                        id,
                        &format!("held after {MAX_FAILED_LAUNCHES} failed launches; {why}"),
                        true,
                    );
                }
                return;
            }
            Some(StopReason::Ended) if is_evicted && may_rerun => return self.requeue(id),
            _ if ended_by_itself => {}
            Some(StopReason::Preempt { .. }) if may_rerun => return self.requeue(id),
            Some(StopReason::Preempt { by }) => {
                outcome.state = JobState::Preempted;
                outcome.reason = Some(format!("preempted by {} {by}", by.noun()));
            }
            Some(StopReason::Expired(of)) => {
                outcome.state = JobState::Timeout;
                outcome.reason = Some(format!("its reservation, {of}, ended"));
            }
            Some(StopReason::OutOfBudget) => {
                outcome.state = JobState::Timeout;
                outcome.reason = Some("its account's budget ran out".into());
            }
            Some(StopReason::Cancel { by }) => {
                outcome.state = JobState::Cancelled;
                outcome.reason = Some(format!("cancelled by {by}"));
            }
            Some(StopReason::Ended | StopReason::Listed(_)) | None => {}
        }
        self.finish(id, outcome);
    }

    fn requeue(&mut self, id: JobId) {
        self.update_job(id, |Job { record, .. }| {
            let shares = std::mem::take(&mut record.shares);
            let suspended_ms = record.suspended_ms;
            // A lost node never reported when the attempt started, so use the start in the job's
            // record. The attempt may have run for days, and must still be counted.
            let first = shares.first().and_then(|share| share.outcome.as_ref());
            let ran = first.and_then(|first| {
                let is_lost = first.state == JobState::NodeFail && first.fault.is_none();
                Some((first.started_at.or(record.started_at.filter(|_| is_lost))?, first.ended_at))
            });
            record.past_attempts.extend(ran.map(|(started_at, ended_at)| PastAttempt {
                started_at,
                ended_at,
                suspended_ms,
                shares,
            }));
            record.state = JobState::Pending;
            record.events = Vec::new();
            record.clock_steps.clear();
            record.suspended_ms = 0;
            record.started_at = None;
            record.containment = None;
            record.placement = None;
            record.cpus_per_task = record.resources.counted_cpus();
            if record.resources.has_choices() {
                Arc::make_mut(&mut record.resources).reopen_choices();
            }
        });
        self.enqueue(id);
        let reservation = self.state.jobs[&id].record.resources.reservation;
        if let Some(own) = reservation {
            let next =
                self.state.occurrences_from(own).find(|one| !one.state.is_over()).map(|one| one.id);
            if next != reservation {
                self.move_to_next_occurrence(id, own, next);
            }
        }
    }
}

/// Combines the nodes' outcomes into the attempt's: the state of the deciding share, the script's
/// exit code, and the total usage.
fn combine_outcomes(shares: &[NodeShare], deciding_share: usize) -> Option<Outcome> {
    let ends = shares.iter().filter_map(|share| share.outcome.as_deref());
    let cause = shares[deciding_share].outcome.as_deref()?;
    let first = shares[0].outcome.as_deref()?;
    let is_killed = cause.state == JobState::OutOfMemory && deciding_share > 0;
    Some(Outcome {
        state: cause.state,
        exit_code: if is_killed { cause.exit_code } else { first.exit_code },
        was_signalled: first.was_signalled,
        reason: match (&cause.reason, deciding_share) {
            (Some(reason), 1..) if !reason.contains(shares[deciding_share].node.as_str()) => {
                Some(format!("{reason} (on {})", shares[deciding_share].node))
            }
            (reason, _) => reason.clone(),
        },
        // Both times come from one node, so that they are on the same clock.
        started_at: first.started_at,
        ended_at: first.ended_at,
        delays: Delays {
            suspended_ms: ends.clone().map(|end| end.delays.suspended_ms).max().unwrap_or(0),
            ..Delays::default()
        },
        usage: ends.map(|end| end.usage).fold(Usage::default(), Usage::plus),
        has_attempt_profile: false,
        has_stack_profile: false,
        has_correct_weights: false,
        fault: None,
        clock_skew_seconds: first.clock_skew_seconds,
    })
}
