//! Divides a thread's time among the observations of it.
//!
//! The kernel counts exactly how long a thread ran and how long it waited for a CPU, and the rest of
//! its life it was blocked. Each interval's CPU time is shared among the samples taken on a CPU, and
//! its blocked time among the observations of the blocked thread. Weighting samples by the sampling
//! period would be wrong whenever the buffer overflows or the kernel throttles the event, and the
//! software clock also counts time that a hypervisor has stolen.

use std::time::Duration;

/// The most CPU time or blocked time that is carried into the next interval when there is no
/// observation to attribute it to. Dropping that time would bias the profile against a thread that
/// seldom runs, or seldom blocks.
const MAX_CARRIED_SECONDS: f64 = 0.16;

/// The kernel's counts for a thread, in seconds since the thread began.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Counters {
    pub(super) age: f64,
    pub(super) ran: f64,
    /// The part of `ran` that was spent in the kernel, if samples do not cover it.
    pub(super) unsampled_system: f64,
    pub(super) waited: f64,
}

/// What was observed of a thread in one interval, which decides how its time is divided.
#[derive(Clone, Copy)]
pub(super) struct Evidence {
    pub(super) has_cpu_samples: bool,
    pub(super) has_blocked_observations: bool,
    pub(super) frozen: Duration,
    /// Whether this is the thread's last interval, so that nothing may be carried over.
    pub(super) is_last: bool,
}

/// One interval's seconds, by where they are to be recorded.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Shares {
    pub(super) sampled: f64,
    /// Time in the kernel that samples do not cover.
    pub(super) system: f64,
    /// CPU time with no sample to stand for it.
    pub(super) unsampled: f64,
    pub(super) cpu_wait: f64,
    pub(super) blocked: f64,
    pub(super) suspended: f64,
}

/// How much of a thread's time has been recorded.
#[derive(Default)]
pub(super) struct Ledger {
    recorded: Counters,
}

impl Ledger {
    /// A ledger that will never record the time that `counters` already hold.
    pub(super) fn starting_at(counters: Counters) -> Self {
        Self { recorded: counters }
    }

    /// Takes the CPU time that has not been recorded, so that no later sample stands for it.
    pub(super) fn take_cpu_seconds(&mut self, now: Counters) -> f64 {
        let cpu = (now.ran - self.recorded.ran).max(0.0);
        self.recorded.ran += cpu;
        self.recorded.age += cpu;
        self.recorded.unsampled_system = now.unsampled_system;
        cpu
    }

    pub(super) fn settle(&mut self, now: Counters, evidence: Evidence) -> Shares {
        let mut shares = Shares::default();
        let may_carry = if evidence.is_last { 0.0 } else { MAX_CARRIED_SECONDS };
        let recorded = self.recorded;
        if evidence.has_cpu_samples || now.ran - recorded.ran > may_carry {
            let cpu = self.take_cpu_seconds(now);
            shares.system = (now.unsampled_system - recorded.unsampled_system).clamp(0.0, cpu);
            let user =
                if evidence.has_cpu_samples { &mut shares.sampled } else { &mut shares.unsampled };
            *user = cpu - shares.system;
        }

        let mut off_cpu = ((now.age - now.ran) - (recorded.age - recorded.ran)).max(0.0);
        let mut take = |seconds: f64| {
            let taken = seconds.clamp(0.0, off_cpu);
            off_cpu -= taken;
            self.recorded.age += taken;
            (taken, off_cpu)
        };
        shares.suspended = take(evidence.frozen.as_secs_f64()).0;
        let (cpu_wait, rest) = take(now.waited - recorded.waited);
        shares.cpu_wait = cpu_wait;
        if evidence.has_blocked_observations {
            shares.blocked = take(rest).0;
        } else {
            // The thread was never seen blocked, so treat the rest as a wait for a CPU. The
            // kernel's own count can miss such time: it includes a wait only once that has ended,
            // and omits time that a hypervisor took.
            shares.cpu_wait += take(rest - may_carry).0;
        }
        self.recorded.waited = now.waited;
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Settles one interval, and returns its shares in milliseconds.
    fn settle(ledger: &mut Ledger, [age, ran, waited]: [f64; 3], seen: &str) -> [i64; 5] {
        let evidence = Evidence {
            has_cpu_samples: seen.contains("running"),
            has_blocked_observations: seen.contains("blocked"),
            frozen: Duration::from_millis(if seen.contains("frozen") { 400 } else { 0 }),
            is_last: seen.contains("last"),
        };
        let it = ledger.settle(Counters { age, ran, unsampled_system: 0.0, waited }, evidence);
        [it.sampled, it.unsampled, it.cpu_wait, it.blocked, it.suspended]
            .map(|seconds| (seconds * 1e3).round() as i64)
    }

    #[test]
    fn a_threads_shares_add_up_to_its_life() {
        let ledger = &mut Ledger::default();
        assert_eq!(settle(ledger, [1.0, 0.6, 0.1], "running blocked"), [600, 0, 100, 300, 0]);
        assert_eq!(
            settle(ledger, [2.0, 1.1, 0.1], "running blocked frozen"),
            [500, 0, 0, 100, 400]
        );
        assert_eq!(settle(ledger, [3.0, 1.1, 0.1], ""), [0, 0, 840, 0, 0], "starved");
        assert_eq!(
            settle(ledger, [4.0, 2.1, 1.1], "running"),
            [1000, 0, 160, 0, 0],
            "counted late"
        );
        assert_eq!(settle(ledger, [4.1, 2.15, 1.1], "last"), [0, 50, 50, 0, 0]);
    }

    #[test]
    fn up_to_160_ms_wait_for_an_observation() {
        let ledger = &mut Ledger::default();
        assert_eq!(settle(ledger, [1.0, 0.15, 0.0], "blocked"), [0, 0, 0, 850, 0]);
        assert_eq!(settle(ledger, [2.0, 0.2, 0.0], "running blocked"), [200, 0, 0, 950, 0]);
        assert_eq!(settle(ledger, [3.0, 0.37, 0.0], "blocked"), [0, 170, 0, 830, 0]);
        assert_eq!(settle(ledger, [4.0, 1.22, 0.0], "running"), [850, 0, 0, 0, 0]);
        assert_eq!(settle(ledger, [5.0, 2.2, 0.0], "running blocked"), [980, 0, 0, 170, 0]);
    }
}
