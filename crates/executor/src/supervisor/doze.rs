//! Decides when a supervisor may *doze*, which is to check its job only now and then because the
//! job has long been asleep.
//!
//! Waking a supervisor and its profiler process costs far more than reading the job's CPU time,
//! which the agent does every second anyway. The agent pings the supervisor when that time moves.

use std::time::{Duration, Instant};

/// How long a job must have used no CPU time before its supervisor dozes, and then the time between
/// checks. The checks notice a job that wakes while the agent is down.
pub(super) const DOZE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Doze {
    /// The job's CPU time, and since when it has had that value.
    unchanged: Option<(u64, Instant)>,
}

impl Doze {
    /// Returns whether the supervisor may doze. `cpu_usec` is `None` if anything other than the
    /// job's own activity needs regular checks.
    pub(super) fn observe(&mut self, cpu_usec: Option<u64>, now: Instant) -> bool {
        let known = self.unchanged.filter(|(before, _)| Some(*before) == cpu_usec);
        self.unchanged = known.or(cpu_usec.map(|usec| (usec, now)));
        known.is_some_and(|(_, since)| now - since >= DOZE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supervisor_dozes_once_its_job_has_used_no_cpu_time_for_15_s() {
        let start = Instant::now();
        let mut doze = Doze::default();
        let checks = [
            (0, Some(7), false),
            (14_999, Some(7), false),
            (15_000, Some(7), true),
            (16_000, Some(8), false),
            (31_000, Some(8), true),
            (32_000, None, false),
            (60_000, None, false),
            (61_000, Some(8), false),
        ];
        for (ms, cpu_usec, dozes) in checks {
            assert_eq!(doze.observe(cpu_usec, start + Duration::from_millis(ms)), dozes, "{ms}");
        }
    }
}
