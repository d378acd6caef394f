//! Freezes and thaws a job, and keeps the clock of its time limit.
//!
//! The queue, the machine's owner and another job's turn may each want it frozen. Only the keeper
//! does it, so none of them can undo another's.

use std::time::{Duration, Instant};

use anthill_protocol::dossier::Pauses;
use anthill_protocol::launch::Steering;
use anthill_protocol::owner::Recall;
use nix::sys::signal::Signal;

use super::signal_all;
use crate::attempt_dir::{Notice, TURN_LEASE};
use crate::containment::{Cgroup, tree};
use crate::sampler::clock_ms;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Owner,
    Queue,
    /// Reservations are planned by time limits, so the clock goes on through this one.
    Turn,
}

pub(super) struct Brake<'a> {
    cgroup: Option<&'a Cgroup>,
    is_guest: bool,
    /// By a clock that stands still while the machine sleeps, and by one that does not.
    started: (Instant, i64),
    steered: Option<Cause>,
    notice: Option<Notice>,
    lease: Option<Instant>,
    is_released: bool,
    frozen: Option<(Cause, Instant)>,
    /// By cause, without the pause that is going on.
    totals: [Duration; 3],
}

impl<'a> Brake<'a> {
    pub(super) fn new(cgroup: Option<&'a Cgroup>, is_guest: bool) -> Self {
        let (steered, notice, lease, is_released, frozen, totals) = Default::default();
        let started = (Instant::now(), clock_ms());
        Self { cgroup, is_guest, started, steered, notice, lease, is_released, frozen, totals }
    }

    pub(super) fn steer(&mut self, steering: &Steering, notice: Option<Notice>) {
        let cause = if steering.is_recalled { Cause::Owner } else { Cause::Queue };
        // The agent takes this one back only at its next round, and the other ranks are going on.
        let notice = notice.filter(|it| it.why != Recall::Elsewhere || steering.is_recalled);
        (self.steered, self.notice) = (steering.is_suspended.then_some(cause), notice);
        self.settle();
    }

    pub(super) fn wait_for_turn(&mut self, waits: bool) {
        self.lease = waits.then(|| Instant::now() + TURN_LEASE);
        self.settle();
    }

    /// For good, so that the job can hear that it is to end.
    pub(super) fn release(&mut self) {
        self.is_released = true;
        self.settle();
    }

    /// Returns why the job must leave the machine, once it must.
    pub(super) fn check(&mut self) -> Option<Recall> {
        self.lease.take_if(|until| *until <= Instant::now());
        self.settle();
        // Without a freezer, a fork can outrun the signals.
        self.frozen.inspect(|_| self.freeze(true));
        self.notice.as_ref().filter(|it| it.leaves_at_ms <= clock_ms()).map(|it| it.why)
    }

    fn settle(&mut self) {
        let causes = [
            self.notice.as_ref().map(|_| Cause::Owner),
            self.steered,
            self.lease.map(|_| Cause::Turn),
        ];
        let cause = causes.into_iter().flatten().next().filter(|_| !self.is_released);
        if cause.is_some() != self.frozen.is_some() {
            self.freeze(cause.is_some());
        }
        let now = Instant::now();
        if let Some((before, since)) =
            std::mem::replace(&mut self.frozen, cause.map(|it| (it, now)))
        {
            self.totals[before as usize] += now - since;
        }
    }

    fn freeze(&self, is_frozen: bool) {
        if !self.cgroup.is_some_and(|cgroup| cgroup.try_freeze(is_frozen)) {
            let all = tree::descendants(std::process::id() as i32);
            signal_all(
                all.iter().map(|it| it.pid),
                if is_frozen { Signal::SIGSTOP } else { Signal::SIGCONT },
            );
        }
    }

    fn suspended(&self) -> Duration {
        self.totals[Cause::Owner as usize] + self.totals[Cause::Queue as usize]
    }

    fn slept(&self) -> Duration {
        let passed = Duration::from_millis(clock_ms().abs_diff(self.started.1));
        Some(passed.saturating_sub(self.started.0.elapsed()))
            .filter(|it| it.as_secs() > 0)
            .unwrap_or_default()
    }

    /// When it will have run for so long, unless it is suspended.
    pub(super) fn reaches(&self, seconds: Option<u64>) -> Option<Instant> {
        let seconds =
            seconds.filter(|_| self.frozen.is_none_or(|(cause, _)| cause == Cause::Turn))?;
        (self.started.0 + self.suspended()).checked_add(Duration::from_secs(seconds))
    }

    pub(super) fn uncharged_ms(&self) -> u64 {
        (self.suspended() + self.slept()).as_millis() as u64
    }

    pub(super) fn pauses(&self) -> Pauses {
        let for_owner = self.totals[Cause::Owner as usize] + self.slept();
        Pauses {
            owner_seconds: self.is_guest.then_some(for_owner.as_secs_f64()),
            turns_seconds: self.totals[Cause::Turn as usize].as_secs_f64(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machines_sleep_is_not_charged_once_it_reaches_a_second() {
        let uncharged_ms = |slept_ms: i64| {
            let mut brake = Brake::new(None, true);
            brake.started.1 -= slept_ms;
            brake.uncharged_ms()
        };
        assert_eq!(uncharged_ms(990), 0);
        // A delay between reading the two clocks can only shorten the sleep.
        assert!((1000..=1901).contains(&uncharged_ms(1900)));
    }
}
