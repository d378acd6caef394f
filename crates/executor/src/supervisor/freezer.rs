//! Freezes and thaws a job, and tracks how much of its time limit it has used.
//!
//! The scheduler, the machine's owner and coscheduling may each want the job frozen. Only the
//! supervisor freezes it, so none of them can undo another's freeze.

use std::time::{Duration, Instant};

use anthill_profiler::process::tree;
use anthill_protocol::config::workstation::EvictionReason;
use anthill_protocol::job::attempt_profile::Pauses;
use anthill_protocol::job::launch::DesiredState;
use nix::sys::signal::Signal;

use super::kill::signal_all;
use crate::attempt::attempt_dir::{EvictionNotice, PAUSE_LEASE};
use crate::containment::Cgroup;
use crate::os::clock::boot_time_ms;

#[derive(Clone, Copy, PartialEq, Eq)]
enum FreezeCause {
    Owner,
    Queue,
    /// Another job has the time slice. This pause counts toward the time limit, because
    /// reservations are planned by time limits.
    Coscheduling,
}

pub(super) struct Freezer<'a> {
    cgroup: Option<&'a Cgroup>,
    is_guest: bool,
    /// The job's start on the monotonic clock, which stops while the machine sleeps, and on the
    /// boot-time clock, which does not.
    started: (Instant, i64),
    suspended_by: Option<FreezeCause>,
    notice: Option<EvictionNotice>,
    lease: Option<Instant>,
    is_disabled: bool,
    frozen: Option<(FreezeCause, Instant)>,
    /// The time spent frozen for each cause, excluding the current pause.
    totals: [Duration; 3],
}

impl<'a> Freezer<'a> {
    pub(super) fn new(cgroup: Option<&'a Cgroup>, is_guest: bool) -> Self {
        let (suspended_by, notice, lease, is_disabled, frozen, totals) = Default::default();
        let started = (Instant::now(), boot_time_ms());
        Self { cgroup, is_guest, started, suspended_by, notice, lease, is_disabled, frozen, totals }
    }

    pub(super) fn apply_desired_state(
        &mut self,
        state: &DesiredState,
        notice: Option<EvictionNotice>,
    ) {
        let cause =
            if state.is_suspended_for_owner { FreezeCause::Owner } else { FreezeCause::Queue };
        // A notice with the reason `Elsewhere` only mirrors a suspension on another node, so ignore
        // it once that suspension has ended. The agent withdraws the notice only at its next round,
        // and the other ranks have already resumed.
        let notice =
            notice.filter(|it| it.why != EvictionReason::Elsewhere || state.is_suspended_for_owner);
        self.suspended_by = state.is_suspended.then_some(cause);
        self.notice = notice;
        self.update();
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.lease = is_paused.then(|| Instant::now() + PAUSE_LEASE);
        self.update();
    }

    /// Thaws the job permanently, so that it can receive the signals that end it.
    pub(super) fn thaw_permanently(&mut self) {
        self.is_disabled = true;
        self.update();
    }

    /// Expires the pause lease. Returns the reason for eviction once the eviction deadline has
    /// passed.
    pub(super) fn check(&mut self) -> Option<EvictionReason> {
        self.lease.take_if(|until| *until <= Instant::now());
        self.update();
        // Freeze again, since without the cgroup freezer a fork can outrun SIGSTOP.
        self.frozen.inspect(|_| self.freeze(true));
        self.notice.as_ref().filter(|it| it.leaves_at_ms <= boot_time_ms()).map(|it| it.why)
    }

    /// Whether [`Self::check`] has anything to do.
    pub(super) fn needs_checks(&self) -> bool {
        self.frozen.is_some() || self.notice.is_some() || self.lease.is_some()
    }

    fn update(&mut self) {
        let causes = [
            self.notice.as_ref().map(|_| FreezeCause::Owner),
            self.suspended_by,
            self.lease.map(|_| FreezeCause::Coscheduling),
        ];
        let cause = causes.into_iter().flatten().next().filter(|_| !self.is_disabled);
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

    pub(super) fn is_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    fn suspended(&self) -> Duration {
        self.totals[FreezeCause::Owner as usize] + self.totals[FreezeCause::Queue as usize]
    }

    fn slept(&self) -> Duration {
        let passed = Duration::from_millis(boot_time_ms().abs_diff(self.started.1));
        Some(passed.saturating_sub(self.started.0.elapsed()))
            .filter(|it| it.as_secs() > 0)
            .unwrap_or_default()
    }

    /// When the job will have run for `seconds`, not counting suspensions. Returns `None` while it
    /// is suspended.
    pub(super) fn deadline_after(&self, seconds: Option<u64>) -> Option<Instant> {
        let seconds = seconds
            .filter(|_| self.frozen.is_none_or(|(cause, _)| cause == FreezeCause::Coscheduling))?;
        (self.started.0 + self.suspended()).checked_add(Duration::from_secs(seconds))
    }

    /// How long the job had run when its state was last applied, not counting suspensions.
    pub(super) fn run_time(&self) -> Duration {
        self.started.0.elapsed().saturating_sub(self.suspended())
    }

    pub(super) fn uncharged_ms(&self) -> u64 {
        (self.suspended() + self.slept()).as_millis() as u64
    }

    pub(super) fn pauses(&self) -> Pauses {
        let for_owner = self.totals[FreezeCause::Owner as usize] + self.slept();
        Pauses {
            owner_seconds: self.is_guest.then_some(for_owner.as_secs_f64()),
            turns_seconds: self.totals[FreezeCause::Coscheduling as usize].as_secs_f64(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machines_sleep_is_not_charged_once_it_reaches_a_second() {
        let uncharged_ms = |slept_ms: i64| {
            let mut freezer = Freezer::new(None, true);
            freezer.started.1 -= slept_ms;
            freezer.uncharged_ms()
        };
        assert_eq!(uncharged_ms(990), 0);
        // A delay between reading the two clocks can only make the measured sleep shorter.
        assert!((1000..=1901).contains(&uncharged_ms(1900)));
    }
}
