//! A clock step: a jump of a node's wall clock, which was set while a job ran there. It is
//! unrelated to the job's own steps.
//!
//! A job's times on a node are all given by the node's latest clock. The node moves the times that
//! it still holds. Its samples have been sent already, so they are moved when they are read.

use serde::{Deserialize, Serialize};

/// The most steps that are kept for one attempt on one node. Earlier ones are dropped.
pub const MAX_CLOCK_STEPS: usize = 16;
/// The bound on a clock step's size and on its Unix time. Genuine values are far smaller, and the
/// bound keeps sums of them from overflowing.
const MAX_SECONDS: u64 = 1 << 38;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockStep {
    /// How far the clock was set forward, or back if this is negative.
    pub seconds: i64,
    /// When the step was noticed, according to the newly set clock.
    pub noticed_second: i64,
    /// The same moment by the node's boot-time clock, which tells apart the samples of a period
    /// that the wall clock went through twice.
    pub noticed_boot_ms: i64,
}

impl ClockStep {
    /// Whether a list of steps that a node sent is within the limits.
    pub fn are_valid(steps: &[Self]) -> bool {
        let numbers = steps.iter().flat_map(|step| [step.seconds, step.noticed_second]);
        steps.len() <= MAX_CLOCK_STEPS && numbers.map(i64::unsigned_abs).all(|n| n < MAX_SECONDS)
    }

    /// Converts a sample's second to the node's clock as it is after all the `steps`, which are in
    /// order of time. `boot_ms` is the sample's boot-time clock, or `None` for a rollup.
    pub fn on_latest_clock(steps: &[Self], second: i64, boot_ms: Option<i64>) -> i64 {
        steps.iter().fold(second, |second, step| {
            let moved = second.saturating_add(step.seconds);
            // The wall clock is compared too, since the boot-time clock starts again at a reboot.
            let is_earlier = moved <= step.noticed_second + 1
                && boot_ms.map_or(second < step.noticed_second, |ms| ms < step.noticed_boot_ms);
            if is_earlier { moved } else { second }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_may_send_16_steps_and_no_absurd_one() {
        let step = ClockStep { seconds: -5, noticed_second: 1000, noticed_boot_ms: 0 };
        assert_eq!([16, 17].map(|count| ClockStep::are_valid(&vec![step; count])), [true, false]);
        assert!(!ClockStep::are_valid(&[ClockStep { seconds: i64::MIN, ..step }]));
    }

    #[test]
    fn a_sample_from_after_a_reboot_is_not_taken_for_one_from_before_a_step() {
        let steps = [ClockStep { seconds: 100, noticed_second: 1000, noticed_boot_ms: 50_000 }];
        let moved = |second| ClockStep::on_latest_clock(&steps, second, Some(40_000));
        assert_eq!([890, 1100].map(moved), [990, 1100]);
    }
}
