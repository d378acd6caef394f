//! The clock that a node's processes share.

use std::time::Duration;

use nix::time::ClockId;

/// The boot-time clock (`CLOCK_BOOTTIME`) in milliseconds, which rates are computed against. It is
/// the same in every process, and keeps running while the machine sleeps.
pub fn boot_time_ms() -> i64 {
    let now = ClockId::CLOCK_BOOTTIME.now().expect("Linux has had this clock since 2.6.39");
    Duration::from(now).as_millis() as i64
}
