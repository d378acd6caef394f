//! Works out how much CPU time each of a thread's samples represents.
//!
//! The samples of one batch share the CPU time that the kernel charged to the thread meanwhile.
//! Weighting each by the sampling period would be wrong whenever the buffer overflows or the kernel
//! throttles the event, and the software clock also counts time that a hypervisor has stolen.

use std::time::Duration;

#[derive(Default)]
pub(super) struct Weights {
    /// The thread's CPU time that has been assigned to samples, or that predates sampling.
    counted: Duration,
}

impl Weights {
    /// Starts from `cpu_time`, so that what the thread used before sampling began is assigned to no
    /// sample.
    pub(super) fn starting_at(cpu_time: Duration) -> Self {
        Self { counted: cpu_time }
    }

    /// The seconds that each sample of a batch represents. The time of an empty batch carries over
    /// to the next. `cpu_time` is `None` once the thread has ended, and the period is used instead.
    pub(super) fn seconds_per_sample(
        &mut self,
        samples: u32,
        cpu_time: Option<Duration>,
        period: Duration,
    ) -> f64 {
        if samples == 0 {
            return 0.0;
        }
        let batch = cpu_time.map_or(period * samples, |now| now.saturating_sub(self.counted));
        self.counted += batch;
        batch.as_secs_f64() / f64::from(samples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_add_up_to_the_cpu_time_whatever_their_period_and_however_many_were_lost() {
        let ms = Duration::from_millis;
        let mut weights = Weights::starting_at(ms(7000));
        let mut batch = |samples, cpu_ms: Option<u64>, period_ms| {
            let each = weights.seconds_per_sample(samples, cpu_ms.map(ms), ms(period_ms));
            (each * f64::from(samples) * 1e3).round()
        };
        assert_eq!(batch(30, Some(7300), 10), 300.0, "at the first rate");
        assert_eq!(batch(57, Some(9300), 10), 2000.0, "the buffer overflowed");
        assert_eq!(batch(20, Some(10_300), 50), 1000.0, "at the slower rate");
        assert_eq!(batch(0, Some(10_330), 50), 0.0, "too little work for a sample");
        assert_eq!(batch(1, Some(10_360), 50), 60.0, "with the work before it");
        assert_eq!(batch(4, None, 50), 200.0, "after the thread's end");
    }
}
