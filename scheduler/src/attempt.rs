//! An attempt's life on its nodes, from its start until the last of them has told its end.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anthill_protocol::dossier::{Moment, MomentKind};
use anthill_protocol::job::{Delays, JobState, Outcome, Share, Stint, Usage};
use anthill_protocol::launch::Steering;
use anthill_protocol::placement::Placement;
use anthill_protocol::request::Closure;
use anthill_protocol::resources::Signal;
use anthill_protocol::{Address, AttemptId, JobId, Name};

use crate::calendar::{LEAD_MS, Stay};
use crate::change::Change;
use crate::ledger::{self, limit_in_the_way};
use crate::need::Need;
use crate::rota::rota;
use crate::state::{NEVER, Run, Stop, after};
use crate::{Effect, Holding, Job, Plan, Start, timeline};

/// After so many, the job is held, in case it is what breaks the nodes.
const MAX_FAILED_LAUNCHES: u32 = 3;
/// Or one that outgrows every workstation would go round them for good.
const MAX_EVICTIONS: usize = 20;
const REMEMBERED_SIGNALS: usize = 16;

/// Whether a later node's end explains an earlier one's. A step fails when its ranks are killed
/// elsewhere, and word of that can come first.
fn explains(later: JobState, earlier: JobState) -> bool {
    use JobState::{Completed, Failed, NodeFail, OutOfMemory, Preempted, Timeout};
    matches!(
        (later, earlier),
        (OutOfMemory, Completed | Failed) | (NodeFail | Timeout | Preempted, Failed)
    )
}

impl Change<'_> {
    pub(crate) fn on_plan(&mut self, Plan { starts, resumes, preemptions, recalls }: Plan) {
        recalls.iter().for_each(|(attempt, node)| self.recall(*attempt, node));
        starts.into_iter().for_each(|start| self.try_start(start));
        resumes.into_iter().for_each(|attempt| self.resume(attempt));
        preemptions.into_iter().for_each(|(attempt, by)| self.preempt(attempt, by));
    }

    pub(crate) fn try_start(&mut self, start: Start) {
        if self.may_start(&start).is_some() {
            let Start { job: id, certain_until_ms, .. } = start;
            self.occupy(self.state.jobs[&id].record.attempt + 1, start);
            if let Some(certain_until_ms) = certain_until_ms {
                self.review_deadline(id, certain_until_ms - LEAD_MS);
            }
        }
    }

    /// The plan may have been made before the books or the rules last changed.
    fn may_start(&self, start: &Start) -> Option<()> {
        let Start { job: id, cpus_per_task, tasks, row, certain_until_ms, .. } = start;
        let job @ Job { record, .. } =
            self.state.jobs.get(id).filter(|job| job.queued_at_ms.is_some())?;
        let (wanted, mut cpus) = (&record.resources, 0);
        let partition = self.state.rules.partitions.get(&wanted.partition)?;
        let (within, now_ms) = (wanted.reservation, self.stamp.at.as_millisecond());
        match within {
            Some(id) => self.state.wait_to_enter(id, &record.user.name, now_ms).is_none(),
            None => partition.takes(&record.user.name, wanted),
        }
        .then_some(())?;
        let until_ms = after(now_ms, wanted.time_seconds);
        let stay = Stay::until(certain_until_ms.unwrap_or(until_ms), job.yields_in(partition));
        let need = Need::of(wanted).with_cpus(*cpus_per_task);
        let rota = rota(wanted, partition, *row);
        for (name, tasks) in tasks {
            let node = self.state.nodes.get(name).filter(|node| node.closure.is_none())?;
            let offered = node.inventory.offered_cpus;
            let room = match within {
                Some(id) => node.left_in(id),
                None => partition.has(name).then(|| node.calendar(now_ms).spare(stay))?,
            };
            let free = node.free() + node.second_helping(rota.as_ref());
            (need.fit(free.min(room), offered) >= *tasks).then_some(())?;
            node.may_run(name, record).then_some(())?;
            cpus += need.amount(*tasks, offered).cpus as u64;
        }
        let gpus = u64::from(need.gpus) * tasks.len() as u64;
        let entitlements = self.state.entitlements(&record.user.name, &wanted.account);
        let is_over = within.is_none()
            && entitlements
                .iter()
                .any(|(held, of)| limit_in_the_way(held, of, cpus, gpus).is_some());
        let array = self.state.jobs.get(&id.submission())?.record.array.unwrap_or_default();
        (!is_over && array.throttle.is_none_or(|most| array.running < most)).then_some(())
    }

    pub(crate) fn occupy(&mut self, attempt: u32, start: Start) {
        let Start { job: id, cpus_per_task, tasks, row, grounds, ignores_doubtful_kind, .. } =
            start;
        let record = &self.state.jobs[&id].record;
        let placement = if ignores_doubtful_kind {
            self.state.placement_of(record)
        } else {
            self.state.unchecked_placement_of(record)
        };
        let placement = Placement { grounds, ..placement };
        let wanted = &self.state.jobs[&id].record.resources;
        let (need, within) = (Need::of(wanted).with_cpus(cpus_per_task), wanted.reservation);
        let partition = self.state.rules.partitions.get(&wanted.partition);
        let yields = partition.map(|one| self.state.jobs[&id].yields_in(one)).unwrap_or_default();
        let rota = partition.and_then(|partition| rota(wanted, partition, row));
        if let Some(one) = within.and_then(|id| self.state.reservations.get_mut(&id)) {
            one.is_used = true;
        }
        let (at, mut shares, mut containment) = (self.stamp.at, Vec::new(), None);
        for (name, tasks) in tasks {
            let Some(node) = self.state.nodes.get_mut(&name) else { continue };
            let amount = need.amount(tasks, node.inventory.offered_cpus);
            let holding = Holding {
                share: shares.len(),
                amount,
                cpu_slots: node.pick_cpus_in(rota.as_ref(), amount.cpus as u32, &placement.grounds),
                gpu_slots: node.pick_gpus(need.gpus),
                is_suspended: false,
                until_ms: NEVER,
                in_doubt: false,
                within,
                yields,
                kind: placement.kind,
                rota: rota.clone().map(Box::new),
                shared_cpus: 0,
            };
            node.holdings.insert(id, holding);
            containment.get_or_insert(node.inventory.containment);
            let memory_bytes = Some(amount.memory_bytes as u64).filter(|&bytes| bytes > 0);
            shares.push(Share {
                node: name,
                tasks,
                cpus: amount.cpus as u32,
                memory_bytes,
                outcome: None,
            });
        }
        let program = self.state.program(id).cloned().unwrap_or_default();
        let is_attached = program.is_attached();
        let porters = if is_attached || shares.len() > 1 { shares.len() } else { 0 };
        let run =
            Run { nodes_left: shares.len(), addresses: vec![None; porters], ..Run::default() };
        self.revise(id, |job| {
            (job.run, job.queued_at_ms, job.is_held, job.in_doubt) =
                (Some(run.into()), None, false, false);
            job.is_held_firmly = false;
            let record = &mut job.record;
            (record.state, record.attempt, record.reason) = (JobState::Running, attempt, None);
            (record.shares, record.cpus_per_task) = (shares, cpus_per_task);
            (record.started_at, record.containment) = (Some(at), containment);
            record.placement = Some(placement.into());
            record.name_files(&program);
        });
        let job = &self.state.jobs[&id];
        let (cpus, gpus, until_ms) = (job.held_cpus(), job.held_gpus(), job.ends_at_ms());
        self.state.ledger.change(job.payer, |held| ledger::take(held, cpus, gpus));
        self.charge(id, 1);
        self.on_nodes(id, |holding| holding.until_ms = until_ms);
        self.count_running(id, 1);
    }

    fn count_running(&mut self, id: JobId, change: i32) {
        let at = self.stamp.at;
        if id.index().is_some() {
            self.revise(id.submission(), |Job { record, .. }| {
                record
                    .array
                    .iter_mut()
                    .for_each(|n| n.running = n.running.saturating_add_signed(change));
                (record.state, record.started_at) =
                    (JobState::Running, record.started_at.or(Some(at)));
            });
        }
    }

    /// Starts or, with -1, stops counting the job's CPUs toward its owner's use. Those of a
    /// job in a reservation are counted already.
    pub(crate) fn charge(&mut self, id: JobId, sign: i64) {
        let (job, half_life) = (&self.state.jobs[&id], self.state.rules.policy.half_life_seconds);
        if job.record.resources.reservation.is_some() {
            return;
        }
        self.state.ledger.charge(
            job.payer,
            sign * job.held_cpus() as i64,
            self.stamp.at,
            half_life,
        );
    }

    /// Changes what the job holds on each node, and has them all told.
    pub(crate) fn on_nodes(&mut self, id: JobId, change: impl Fn(&mut Holding)) {
        for Share { node: name, .. } in &self.state.jobs[&id].record.shares {
            let Some(node) = self.state.nodes.get_mut(name) else { continue };
            let Some(holding) = node.holdings.get_mut(&id) else { continue };
            change(holding);
            holding.rota.is_some().then(|| node.count_shared_cpus());
            self.effects.push(Effect::Dispatch(name.clone()));
        }
    }

    pub(crate) fn run(&mut self, id: JobId) -> Option<&mut Run> {
        self.state.jobs.get_mut(&id)?.run.as_deref_mut()
    }

    pub(crate) fn steer(&mut self, id: JobId, change: impl FnOnce(&mut Steering)) {
        let revision = self.stamp.revision;
        if let Some(Run { steering, .. }) = self.run(id) {
            change(steering);
            steering.revision = revision;
            self.on_nodes(id, |_| {});
        }
    }

    /// Puts something on a running job's timeline.
    pub(crate) fn note(&mut self, id: JobId, label: String) {
        let event = Moment { kind: MomentKind::Event, label, at: self.stamp.at, until: None };
        if self.run(id).is_some() {
            self.revise(id, |Job { record, .. }| {
                record.events.push(event);
                timeline::trim(&mut record.events);
            });
        }
    }

    pub(crate) fn signal(&mut self, id: JobId, signal: Signal) {
        let revision = self.stamp.revision;
        self.note(id, format!("sent signal {}", signal.number));
        self.steer(id, |Steering { signals, .. }| {
            signals.push((revision, signal));
            signals.drain(..signals.len().saturating_sub(REMEMBERED_SIGNALS));
        });
    }

    pub(crate) fn on_ready(&mut self, node: &Name, attempt: AttemptId, address: Address) {
        if self.held_by(node, attempt).is_none_or(|job| !job.is_preparing() || job.is_stopping()) {
            return;
        }
        let (id, share) = (attempt.job, self.state.nodes[node].holdings[&attempt.job].share);
        let Some(run) = self.run(id) else { return };
        run.addresses[share] = Some(address);
        if run.addresses.iter().all(Option::is_some) {
            let mut addresses: Vec<Address> = run.addresses.drain(..).flatten().collect();
            // An agent that shares its collector's machine is seen on loopback, where the others
            // cannot reach it.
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
            self.steer(id, |steering| steering.addresses = addresses);
        }
    }

    /// Its resources stay held until each node says that its processes are gone. The first reason
    /// stands, except against a cancellation.
    pub(crate) fn stop(&mut self, id: JobId, why: Stop) {
        let Some(Run { stop, .. }) = self.run(id) else { return };
        let is_first = stop.is_none();
        if is_first
            || matches!(why, Stop::Cancel { .. })
                && !matches!(stop, Some(Stop::Ended | Stop::Cancel { .. }))
        {
            *stop = Some(why);
        }
        if is_first {
            self.on_nodes(id, |holding| holding.until_ms = 0);
        }
    }

    /// The first end on any node stops the attempt on the rest.
    pub(crate) fn end_share(&mut self, id: JobId, name: &Name, outcome: Outcome) {
        let Some(node) = self.state.nodes.get_mut(name) else { return };
        let Some(Holding { share, rota, .. }) = node.holdings.remove(&id) else { return };
        rota.is_some().then(|| node.count_shared_cpus());
        self.effects.push(Effect::Dispatch(name.clone()));
        if self.state.jobs[&id].record.is_watched() {
            return self.on_measured(id, share, outcome);
        }
        if let Some(reason) = outcome.fault.clone() {
            // A reaction's recovery says nothing of this fault.
            node.closure.take_if(|_| !std::mem::take(&mut node.drained_by).is_empty());
            node.closure.get_or_insert(Closure { is_down: false, reason });
        }
        let job = &self.state.jobs[&id];
        let could_have_run =
            outcome.started_at.is_some() || self.state.has_porters(job) && !job.is_preparing();
        self.stop(
            id,
            match &outcome.fault {
                Some(fault) if !could_have_run => Stop::Retry(format!("on {name}, {fault}")),
                _ => Stop::Ended,
            },
        );
        let Some(Job { record, run: Some(run), .. }) = self.state.jobs.get_mut(&id) else { return };
        let earlier = run.verdict.and_then(|share| record.shares[share].outcome.as_ref());
        if earlier.is_none_or(|earlier| explains(outcome.state, earlier.state)) {
            run.verdict = Some(share);
        }
        record.shares[share].outcome = Some(outcome.into());
        run.nodes_left -= 1;
        if run.nodes_left == 0 {
            self.conclude(id);
        }
    }

    fn conclude(&mut self, id: JobId) {
        self.set_deadline(id, None);
        self.end_suspension(id);
        self.charge(id, -1);
        self.count_running(id, -1);
        self.count_as_lent(id);
        let may_rerun = self.may_rerun(id);
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        let (cpus, gpus) = (job.held_cpus(), job.held_gpus());
        self.state.ledger.change(job.payer, |held| {
            (held.jobs, held.cpus, held.gpus) = (held.jobs - 1, held.cpus - cpus, held.gpus - gpus)
        });
        let Some(run) = job.run.take() else { return };
        let Some(mut outcome) = sum_up(&job.record.shares, run.verdict.unwrap_or(0)) else {
            return;
        };
        let ran_ms =
            outcome.started_at.map_or(0, |at| outcome.ended_at.duration_since(at).as_millis());
        let unheard_ms = outcome.delays.suspended_ms.min(ran_ms.max(0) as u64) as i64;
        job.record.suspended_ms = job.record.suspended_ms.max(unheard_ms);
        let is_evicted =
            outcome.state == JobState::Preempted && job.record.earlier.len() < MAX_EVICTIONS;
        let ended_by_itself = outcome.state == JobState::Completed
            || job.record.shares.len() == 1
                && !matches!(outcome.state, JobState::Cancelled | JobState::NodeFail);
        match run.stop {
            Some(Stop::Requeue) => return self.requeue(id),
            Some(Stop::Retry(why)) => {
                job.failed_launches += 1;
                let is_suspect = job.failed_launches >= MAX_FAILED_LAUNCHES;
                self.requeue(id);
                if is_suspect {
                    self.hold(
                        id,
                        &format!("held after {MAX_FAILED_LAUNCHES} failed launches; {why}"),
                        true,
                    );
                }
                return;
            }
            Some(Stop::Ended) if is_evicted && may_rerun => return self.requeue(id),
            _ if ended_by_itself => {}
            Some(Stop::Preempt { .. }) if may_rerun => return self.requeue(id),
            Some(Stop::Preempt { by }) => {
                (outcome.state, outcome.reason) =
                    (JobState::Preempted, Some(format!("preempted by {} {by}", by.noun())));
            }
            Some(Stop::Expired(of)) => {
                (outcome.state, outcome.reason) =
                    (JobState::Timeout, Some(format!("its reservation, {of}, was over")));
            }
            Some(Stop::Cancel { by }) => {
                (outcome.state, outcome.reason) =
                    (JobState::Cancelled, Some(format!("cancelled by {by}")));
            }
            Some(Stop::Ended | Stop::Listed(_)) | None => {}
        }
        self.finish(id, outcome);
    }

    fn requeue(&mut self, id: JobId) {
        self.revise(id, |Job { record, .. }| {
            let (shares, suspended_ms) = (std::mem::take(&mut record.shares), record.suspended_ms);
            // A node that was given up on never told when it started, and may have run for days.
            let first = shares.first().and_then(|share| share.outcome.as_ref());
            let ran = first.and_then(|first| {
                let is_lost = first.state == JobState::NodeFail && first.fault.is_none();
                Some((first.started_at.or(record.started_at.filter(|_| is_lost))?, first.ended_at))
            });
            record.earlier.extend(ran.map(|(started_at, ended_at)| Stint {
                started_at,
                ended_at,
                suspended_ms,
                shares,
            }));
            (record.state, record.events, record.suspended_ms) = (JobState::Pending, Vec::new(), 0);
            (record.started_at, record.containment, record.placement) = (None, None, None);
            record.cpus_per_task = record.resources.counted_cpus();
        });
        self.enqueue(id);
        let within = self.state.jobs[&id].record.resources.reservation;
        if let Some(own) = within {
            let next = self.state.onward(own).find(|one| !one.state.is_over()).map(|one| one.id);
            (next != within).then(|| self.strand(id, own, next));
        }
    }
}

/// The attempt's outcome: one share's cause, the script's exit code, and the usage of all.
fn sum_up(shares: &[Share], verdict: usize) -> Option<Outcome> {
    let ends = shares.iter().filter_map(|share| share.outcome.as_deref());
    let (cause, first) = (shares[verdict].outcome.as_deref()?, shares[0].outcome.as_deref()?);
    let is_killed = cause.state == JobState::OutOfMemory && verdict > 0;
    Some(Outcome {
        state: cause.state,
        exit_code: if is_killed { cause.exit_code } else { first.exit_code },
        was_signalled: first.was_signalled,
        reason: match (&cause.reason, verdict) {
            (Some(reason), 1..) if !reason.contains(shares[verdict].node.as_str()) => {
                Some(format!("{reason} (on {})", shares[verdict].node))
            }
            (reason, _) => reason.clone(),
        },
        // Both by one clock.
        started_at: first.started_at,
        ended_at: first.ended_at,
        delays: Delays {
            suspended_ms: ends.clone().map(|end| end.delays.suspended_ms).max().unwrap_or(0),
            ..Delays::default()
        },
        usage: ends.map(|end| end.usage).fold(Usage::default(), Usage::plus),
        has_dossier: false,
        has_correct_weights: false,
        fault: None,
    })
}
