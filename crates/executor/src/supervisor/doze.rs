//! Decides when a supervisor may *doze*, which is to check its job only now and then because the
//! job has long been asleep.
//!
//! Waking a supervisor and its profiler process costs far more than reading the job's CPU time,
//! which the agent does every second anyway. The agent pings the supervisor when that time moves.

use std::time::{Duration, Instant};

/// How long a job must have used no CPU time before its supervisor dozes.
pub(super) const MIN_DOZE: Duration = Duration::from_secs(15);
/// A doze lasts as long as the job has slept so far, up to this. The check at its end notices a job
/// that has woken while the agent was down.
const MAX_DOZE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Doze {
    /// The job's CPU time, and since when it has had that value.
    unchanged: Option<(u64, Instant)>,
}

impl Doze {
    /// Returns for how long the supervisor may doze. `cpu_usec` is `None` if anything other than the
    /// job's own activity needs regular checks.
    pub(super) fn observe(&mut self, cpu_usec: Option<u64>, now: Instant) -> Option<Duration> {
        let known = self.unchanged.filter(|(before, _)| Some(*before) == cpu_usec);
        self.unchanged = known.or(cpu_usec.map(|usec| (usec, now)));
        let slept = now - known?.1;
        (slept >= MIN_DOZE).then_some(slept.min(MAX_DOZE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supervisor_dozes_once_its_job_has_used_no_cpu_time_for_15_s_and_for_up_to_60_s() {
        let start = Instant::now();
        let mut doze = Doze::default();
        let checks = [
            (0, Some(7), None),
            (14, Some(7), None),
            (15, Some(7), Some(15)),
            (59, Some(7), Some(59)),
            (61, Some(7), Some(60)),
            (62, Some(8), None),
            (77, Some(8), Some(15)),
            (78, None, None),
            (100, None, None),
            (101, Some(8), None),
        ];
        for (second, cpu_usec, wanted) in checks {
            let length = doze.observe(cpu_usec, start + Duration::from_secs(second));
            assert_eq!(length, wanted.map(Duration::from_secs), "at {second} s");
        }
    }
}
