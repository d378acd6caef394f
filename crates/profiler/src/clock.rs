//! The boot-time clock, and its use to detect clock steps, which are jumps of the wall clock.

use std::time::Duration;

use anthill_protocol::api::status::TOLERATED_SKEW_SECONDS;
use anthill_protocol::job::clock_step::ClockStep;
use jiff::{SignedDuration, Timestamp};
use nix::time::ClockId;
use serde::{Deserialize, Serialize};

/// The wall clock and the boot-time clock are read again if more than this passed between the two
/// readings.
const MAX_READING_MS: i64 = 100;

/// The boot-time clock (`CLOCK_BOOTTIME`) in milliseconds, which rates are computed against. It is
/// the same in every process, and keeps running while the machine sleeps.
pub fn boot_time_ms() -> i64 {
    let now = ClockId::CLOCK_BOOTTIME.now().expect("Linux has had this clock since 2.6.39");
    Duration::from(now).as_millis() as i64
}

/// The wall clock and the boot-time clock at one moment, in milliseconds.
fn read_clocks() -> (i64, i64) {
    loop {
        let boot_ms = boot_time_ms();
        let wall_ms = Timestamp::now().as_millisecond();
        if boot_time_ms() - boot_ms <= MAX_READING_MS {
            return (wall_ms, boot_ms);
        }
    }
}

/// Notices when the wall clock is set. NTP's gradual adjustments change both clocks alike, so their
/// difference changes only at a step.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct StepDetector {
    offset_ms: i64,
}

impl StepDetector {
    pub fn starting_now() -> Self {
        let (wall_ms, boot_ms) = read_clocks();
        Self { offset_ms: wall_ms - boot_ms }
    }

    /// Returns the step since the last one that was returned, if there has been one.
    pub fn take_step(&mut self) -> Option<ClockStep> {
        self.step_at(read_clocks())
    }

    /// Like [`Self::take_step`], for a caller that only moves the times that it has kept.
    pub fn take_shift(&mut self) -> Option<SignedDuration> {
        self.take_step().map(|step| SignedDuration::from_secs(step.seconds))
    }

    fn step_at(&mut self, (wall_ms, boot_ms): (i64, i64)) -> Option<ClockStep> {
        let seconds = (wall_ms - boot_ms - self.offset_ms + 500).div_euclid(1000);
        (seconds.abs() > TOLERATED_SKEW_SECONDS).then(|| {
            self.offset_ms += 1000 * seconds;
            ClockStep {
                seconds,
                noticed_second: wall_ms.div_euclid(1000),
                noticed_boot_ms: boot_ms,
            }
        })
    }
}

/// Moves a time that was read before a step onto the clock after it.
pub fn shift_time(at: &mut Timestamp, shift: SignedDuration) {
    *at = at.checked_add(shift).unwrap_or(*at);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_noticed_once_they_add_up_to_over_3_seconds() {
        let mut detector = StepDetector { offset_ms: 0 };
        let offsets_ms = [3_000, -3_000, 4_000, 4_000, 2_000, 0];
        let steps = offsets_ms.map(|ms| Some(detector.step_at((50_000 + ms, 50_000))?.seconds));
        assert_eq!(steps, [None, None, Some(4), None, None, Some(-4)]);
    }
}
