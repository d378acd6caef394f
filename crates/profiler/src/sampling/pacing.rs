//! Decides how often the profiler looks at threads, and how often it searches for new processes.
//! Each round of looking at threads is a *tick*.

use std::time::{Duration, Instant};

use super::perf_event::SLOW_PERIOD;
use crate::process::fd_cache;

/// A job is sampled at the fast rate for this long.
pub(super) const FAST_PHASE: Duration = Duration::from_secs(20);
/// The time between ticks during [`FAST_PHASE`], if threads are sampled with `ptrace` and so only
/// at ticks.
const FAST_TICK: Duration = Duration::from_micros(20_407);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The share of a CPU that ticks may use for each active thread, in the fast phase and after it.
const FAST_BUDGET: f64 = 0.005;
const SLOW_BUDGET: f64 = 0.0015;

/// Ticks come this often while every active thread only computes, and no process comes or goes.
const STEADY_TICK: Duration = SLOW_PERIOD.saturating_mul(3);

/// What the job's threads need ticks for.
#[derive(Clone, Copy)]
pub(super) enum Demand {
    /// Running threads are sampled only at ticks.
    Samples,
    /// Some threads block, and must be looked at often.
    Looks,
    /// Every active thread only computes.
    Little,
}

pub(super) struct Pacing {
    started_at: Instant,
    pub(super) next_tick: Instant,
    /// The CPU time of recent ticks.
    costs: [Duration; 5],
    next_search: Instant,
    /// When a search last found a change among the job's processes.
    last_found_at: Instant,
    search_pause: Duration,
    /// The newest pid on the machine at the last search.
    newest_pid: Option<String>,
}

impl Pacing {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            started_at: now,
            next_tick: now,
            costs: Default::default(),
            next_search: now,
            last_found_at: now,
            search_pause: Duration::ZERO,
            newest_pid: None,
        }
    }

    pub(super) fn is_in_fast_phase(&self, now: Instant) -> bool {
        now - self.started_at < FAST_PHASE
    }

    /// Schedules the next tick, later than usual if ticks cost more than their budget.
    pub(super) fn end_tick(
        &mut self,
        now: Instant,
        cost: Duration,
        active_threads: usize,
        demand: Demand,
    ) {
        self.costs.rotate_left(1);
        self.costs[0] = cost;
        // Use the median cost, so that one tick that had to load a library's symbols does not slow
        // the rest.
        let mut costs = self.costs;
        costs.sort_unstable();
        let is_fast = self.is_in_fast_phase(now);
        let budget = if is_fast { FAST_BUDGET } else { SLOW_BUDGET } * active_threads.max(1) as f64;
        let usual = match demand {
            Demand::Samples if is_fast => FAST_TICK,
            Demand::Little if !is_fast && self.last_found_at + LONGEST_PAUSE < now => STEADY_TICK,
            _ => SLOW_PERIOD,
        };
        self.next_tick = now + costs[costs.len() / 2].div_f64(budget).clamp(usual, LONGEST_PAUSE);
    }

    /// Whether a search could find anything: a pause has passed, and either the last search found
    /// something or some process on the machine has forked.
    pub(super) fn should_search(&mut self, now: Instant) -> bool {
        if now < self.next_search {
            return false;
        }
        let newest = fd_cache::read_text("/proc/loadavg")
            .and_then(|it| Some(it.rsplit(' ').next()?.to_owned()));
        let has_forked = newest.is_none() || newest != self.newest_pid;
        self.newest_pid = newest;
        has_forked || self.search_pause.is_zero()
    }

    /// Schedules the next search. The pause doubles after each search that finds nothing, since on
    /// a shared node other jobs' forks keep triggering searches.
    pub(super) fn end_search(&mut self, now: Instant, has_found: bool) {
        self.search_pause = if has_found {
            Duration::ZERO
        } else {
            (self.search_pause * 2).clamp(FAST_TICK / 2, LONGEST_PAUSE)
        };
        self.next_search = now + self.search_pause;
        if has_found {
            self.last_found_at = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_only_computes_gets_fewer_ticks_after_its_fast_phase() {
        let start = Instant::now();
        let pause_ms = |age_ms, found_at_ms| {
            let at = |ms| start + Duration::from_millis(ms);
            let mut pacing = Pacing::new(start);
            pacing.end_search(at(found_at_ms), true);
            pacing.end_tick(at(age_ms), Duration::ZERO, 1, Demand::Little);
            (pacing.next_tick - at(age_ms)).as_millis()
        };
        assert_eq!(
            [pause_ms(19_000, 0), pause_ms(21_000, 20_100), pause_ms(21_000, 19_900)],
            [52, 52, 157]
        );
    }

    #[test]
    fn ticks_slow_down_once_they_exceed_their_budget() {
        let start = Instant::now();
        let pause_ms = |age_seconds, cost_usec, threads| {
            let mut pacing = Pacing::new(start);
            let now = start + Duration::from_secs(age_seconds);
            for _ in 0..5 {
                pacing.end_tick(now, Duration::from_micros(cost_usec), threads, Demand::Looks);
            }
            (pacing.next_tick - now).as_millis()
        };
        assert_eq!([pause_ms(19, 250, 1), pause_ms(19, 500, 1)], [52, 100]);
        assert_eq!(
            [pause_ms(20, 75, 1), pause_ms(20, 300, 1), pause_ms(20, 300, 4)],
            [52, 200, 52]
        );
        assert_eq!(pause_ms(20, 100_000, 1), 1000);
    }
}
