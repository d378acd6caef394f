//! Has the jobs that share CPUs take turns, so that a parallel job's ranks run together.
//!
//! One thread decides, by `explicit` slices of the cluster's `clock`, or by the `implicit` rule over
//! the jobs' `traffic`. It only asks: each job's keeper freezes it, and for no longer than a lease.
//! Changing weights instead would not do, since a spinning rank takes whatever time it is given.

mod clock;
mod explicit;
mod implicit;
#[cfg(test)]
mod simulation;
mod traffic;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anthill_protocol::AttemptId;
use anthill_protocol::launch::Launch;
use anthill_protocol::rota::{Coscheduling, Rota};
use parking_lot::Mutex;

use self::clock::Clock;
use self::implicit::Arbiter;
use self::traffic::{Probe, Sockets};
use crate::attempt_dir::{AttemptDir, Nudge, TURN_LEASE};
use crate::containment::tree;
use crate::sys;

/// For who is suspended and which sockets they have.
const REVIEW_EVERY: Duration = Duration::from_millis(250);
/// A job that uses less of one CPU while it may run is not worth keeping others waiting for.
const IDLE_SHARE: f64 = 0.1;
/// CPU time comes in ticks of 10 ms.
const SHORTEST_TRIAL: Duration = Duration::from_millis(80);

#[derive(Default)]
pub(crate) struct Turns {
    /// With whether the thread is running.
    members: Mutex<(BTreeMap<AttemptId, Member>, bool)>,
    clock: Clock,
}

struct Member {
    dir: AttemptDir,
    rota: Rota,
    slots: BTreeSet<u32>,
    keeper: Option<i32>,
    sockets: Sockets,
    /// When it was last told to wait, unless it has been told to go since.
    waits_since: Option<Instant>,
    trial: Trial,
}

/// Whether a job uses the time that it is given.
struct Trial {
    is_busy: bool,
    cpu_usec: u64,
    given: Duration,
    counted_at: Instant,
}

/// Jobs that are linked by the CPUs that they share.
struct Circle {
    attempts: Vec<AttemptId>,
    arbiter: Arbiter,
}

impl Member {
    /// Returns whether it wants its CPUs.
    fn review(&mut self) -> bool {
        self.keeper = self.keeper.or_else(|| Some(self.dir.started().ok()??.keeper));
        let processes = self.keeper.map_or(Vec::new(), tree::descendants);
        if self.rota.terms.coscheduling == Coscheduling::Implicit {
            self.sockets.find(&processes);
        }
        let Trial { is_busy, cpu_usec, given, .. } = &mut self.trial;
        if *given >= SHORTEST_TRIAL {
            let before = std::mem::replace(cpu_usec, tree::cpu_usec_of(&processes));
            *is_busy = cpu_usec.abs_diff(before) as f64
                > IDLE_SHARE * std::mem::take(given).as_micros() as f64;
        }
        *is_busy && !self.dir.steering().is_suspended && self.dir.notice().is_none()
    }

    fn tell(&mut self, waits: bool) {
        let passed = std::mem::replace(&mut self.trial.counted_at, Instant::now()).elapsed();
        self.trial.given += if self.waits_since.is_none() { passed } else { Duration::ZERO };
        let is_due = self.waits_since.is_none_or(|since| since.elapsed() > TURN_LEASE / 4);
        if waits && is_due {
            self.dir.nudge(Nudge::Wait);
            self.waits_since = Some(Instant::now());
        } else if !waits && self.waits_since.take().is_some() {
            self.dir.nudge(Nudge::Go);
        }
    }
}

impl Turns {
    pub(crate) fn admit(self: &Arc<Self>, launch: &Launch, dir: &AttemptDir) {
        let is_ours = |rota: &Rota| rota.terms.coscheduling != Coscheduling::None;
        let Some(rota) = launch.rota.clone().filter(is_ours) else { return };
        if rota.terms.coscheduling == Coscheduling::Explicit {
            self.clock.want();
        }
        let slots = launch.cpu_slots.iter().cloned().flatten().collect();
        // An earlier agent may have left it waiting.
        let (dir, sockets, waits_since) =
            (dir.clone(), Sockets::default(), Instant::now().checked_sub(TURN_LEASE));
        let trial =
            Trial { is_busy: true, cpu_usec: 0, given: Duration::ZERO, counted_at: Instant::now() };
        let (members, is_running) = &mut *self.members.lock();
        members.insert(
            launch.attempt(),
            Member { dir, rota, slots, keeper: None, sockets, waits_since, trial },
        );
        if !std::mem::replace(is_running, true) {
            let turns = self.clone();
            thread::spawn(move || turns.run());
        }
    }

    pub(crate) fn dismiss(&self, attempt: AttemptId) {
        self.members.lock().0.remove(&attempt);
    }

    pub(crate) fn let_all_go(&self) {
        std::mem::take(&mut self.members.lock().0).values_mut().for_each(|one| one.tell(false));
    }

    fn run(&self) {
        let (mut circles, mut known) = (Vec::new(), Vec::new());
        let (probe, mut review_at) = (Probe::open(), Instant::now());
        loop {
            let mut guard = self.members.lock();
            let (members, is_running) = &mut *guard;
            if members.is_empty() {
                *is_running = false;
                return;
            }
            if Instant::now() >= review_at || !members.keys().eq(&known) {
                (known, review_at) =
                    (members.keys().copied().collect(), Instant::now() + REVIEW_EVERY);
                // How long this takes is up to the jobs.
                sys::set_punctual(false);
                circles = regroup(members, &circles);
                sys::set_punctual(true);
            }
            let pauses =
                circles.iter_mut().map(|circle| self.serve(circle, members, probe.as_ref()));
            let pause = pauses.fold(REVIEW_EVERY, Duration::min);
            drop(guard);
            thread::sleep(pause);
        }
    }

    /// Returns how long this can stand.
    fn serve(
        &self,
        Circle { attempts, arbiter }: &mut Circle,
        members: &mut BTreeMap<AttemptId, Member>,
        probe: Option<&Probe>,
    ) -> Duration {
        let terms = members[&attempts[0]].rota.terms;
        let (order, pause) = if terms.coscheduling == Coscheduling::Explicit {
            let rows: Vec<u32> = attempts.iter().map(|id| members[id].rota.row).collect();
            explicit::order(&terms, &rows, self.clock.cluster_time())
        } else {
            let mut signs = Vec::new();
            for id in &*attempts {
                signs.extend(members.get_mut(id).map(|one| one.sockets.read(probe)));
            }
            let order = arbiter.step(clock::own_time().as_secs_f64() * 1000.0, &signs);
            (order, Duration::from_secs_f64(arbiter.poll_ms() / 1000.0))
        };
        // Whoever comes later still runs, if it needs no CPU that is taken.
        let (mut taken, mut going) = (BTreeSet::new(), Vec::new());
        for id in order.into_iter().map(|place| attempts[place]) {
            if members[&id].slots.is_disjoint(&taken) {
                taken.extend(&members[&id].slots);
                going.push(id);
            }
        }
        arbiter.alongside =
            going.iter().skip(1).filter_map(|id| attempts.binary_search(id).ok()).collect();
        for id in attempts.iter().filter(|id| !going.contains(id)).chain(&going) {
            members.entry(*id).and_modify(|one| one.tell(!going.contains(id)));
        }
        pause
    }
}

fn regroup(members: &mut BTreeMap<AttemptId, Member>, before: &[Circle]) -> Vec<Circle> {
    let mut groups: Vec<(BTreeSet<AttemptId>, BTreeSet<u32>)> = Vec::new();
    for (&id, member) in members.iter_mut() {
        if !member.review() {
            member.tell(false);
            continue;
        }
        let mut own = (BTreeSet::from([id]), member.slots.clone());
        for (attempts, slots) in
            groups.extract_if(.., |(_, slots)| !slots.is_disjoint(&member.slots))
        {
            own.0.extend(attempts);
            own.1.extend(slots);
        }
        groups.push(own);
    }
    let circles = groups.into_iter().map(|(attempts, _)| {
        let attempts: Vec<AttemptId> = attempts.into_iter().collect();
        let rows: BTreeSet<u32> = attempts.iter().map(|id| members[id].rota.row).collect();
        let mut arbiter =
            Arbiter::new(&members[&attempts[0]].rota.terms, attempts.len(), rows.len());
        if let Some(former) =
            before.iter().find(|circle| circle.attempts.iter().any(|id| attempts.contains(id)))
        {
            arbiter.succeed(
                &former.arbiter,
                attempts.iter().map(|id| former.attempts.binary_search(id).ok()),
            );
        }
        Circle { attempts, arbiter }
    });
    circles.collect()
}
