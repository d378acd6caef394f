//! A job's time limit and its warning signal, which follow any change to the limit.

use std::time::Duration;

use anthill_protocol::job::resources::{Resources, Signal};

pub(super) struct TimeLimits {
    limit_seconds: Option<u64>,
    /// The warning signal, and how many seconds before the limit it is due.
    warning: Option<(Signal, u64)>,
    has_warned: bool,
}

impl TimeLimits {
    pub(super) fn new(requested: &Resources) -> Self {
        let Resources { time_seconds, warning, .. } = *requested;
        Self { limit_seconds: time_seconds, warning, has_warned: false }
    }

    pub(super) fn limit_seconds(&self) -> Option<u64> {
        self.limit_seconds
    }

    /// The run time at which the warning is due, unless it has been sent.
    pub(super) fn warning_seconds(&self) -> Option<u64> {
        let (_, notice) = self.warning.filter(|_| !self.has_warned)?;
        Some(self.limit_seconds?.saturating_sub(notice))
    }

    /// Returns the warning signal, and records that it has been sent.
    pub(super) fn take_warning(&mut self) -> Option<Signal> {
        self.has_warned = true;
        self.warning.map(|(signal, _)| signal)
    }

    /// Changes the limit of a job that has run for `run_time`. A job that has had its warning gets
    /// another only if the new warning is still to come.
    pub(super) fn change(&mut self, limit_seconds: Option<u64>, run_time: Duration) {
        let had_warned = std::mem::take(&mut self.has_warned);
        self.limit_seconds = limit_seconds;
        let is_past = |seconds| Duration::from_secs(seconds) <= run_time;
        self.has_warned = had_warned && self.warning_seconds().is_some_and(is_past);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_moves_with_the_limit_and_repeats_only_if_it_is_still_to_come() {
        let warning = Some((Signal { number: 10, to_script: true }, 60));
        let requested = Resources { time_seconds: Some(100), warning, ..Resources::default() };
        let mut limits = TimeLimits::new(&requested);
        let mut change_at = |second, limit, is_sent| {
            limits.change(limit, Duration::from_secs(second));
            let due = limits.warning_seconds();
            if is_sent {
                limits.take_warning();
            }
            due
        };
        assert_eq!(change_at(10, Some(200), false), Some(140));
        assert_eq!(change_at(20, Some(50), true), Some(0));
        assert_eq!(change_at(30, Some(90), false), None);
        assert_eq!(change_at(30, Some(91), true), Some(31));
        assert_eq!(change_at(40, None, false), None);
        assert_eq!(change_at(50, Some(500), false), Some(440));
    }
}
