//! The rate of a counter between two samples, for PromQL, `anthill query` and reactions alike.
//!
//! They agree on what a reset is, and differ only in what it means. PromQL follows Prometheus, and
//! takes the counter to have restarted from zero. Anthill's own metrics leave that one rate unknown,
//! because a kernel's counter can also step back slightly, which would then look like a burst.
//! Over a longer time, `rate` extrapolates as Prometheus does, while the others weight each step's
//! rate by its seconds.

/// Whether a counter that changed by this much was reset.
#[inline]
pub(crate) fn is_reset(change: f64) -> bool {
    change < 0.0
}

/// A counter's change from one sample to the next.
#[derive(Clone, Copy)]
pub struct CounterStep {
    /// The later total minus the earlier one.
    pub change: f64,
    pub interval_ms: i64,
}

impl CounterStep {
    /// Two samples from the same millisecond count as one millisecond apart.
    #[inline]
    pub fn seconds(self) -> f64 {
        self.interval_ms.max(1) as f64 / 1000.0
    }

    /// The increase, or `None` if the counter was reset.
    #[inline]
    pub fn increase(self) -> Option<f64> {
        (!is_reset(self.change)).then_some(self.change)
    }

    /// The increase per second, or `None` if the counter or the clock went backwards.
    #[inline]
    pub fn rate(self) -> Option<f64> {
        Some(self.increase()? / self.seconds()).filter(|_| self.interval_ms >= 0)
    }

    /// The increase per second, if a counter that was reset has since counted from zero to `total`.
    pub(crate) fn rate_across_reset(self, total: f64) -> f64 {
        self.increase().unwrap_or(total) / self.seconds()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_two_kinds_of_rate_differ_only_at_a_reset() {
        let rates = |change, interval_ms| {
            let step = CounterStep { change, interval_ms };
            (step.rate(), step.rate_across_reset(3.0))
        };
        assert_eq!(rates(8.0, 2000), (Some(4.0), 4.0));
        assert_eq!(rates(0.0, 0), (Some(0.0), 0.0));
        assert_eq!(rates(-8.0, 2000), (None, 1.5));
        assert_eq!(rates(8.0, -1).0, None);
    }
}
