//! Reads the state of the kernel's clock, and the time zone.

#![allow(unsafe_code)]

use std::path::Path;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use nix::libc;

use super::{GroupWriter, parse};

pub(super) fn settings(root: &Path, out: &mut GroupWriter) {
    // `TimeZone::system` would first list the whole database of zones.
    let file = std::fs::read(root.join("etc/localtime")).unwrap_or_default();
    let zone = TimeZone::tzif("local", &file).unwrap_or(TimeZone::UTC);
    let now = zone.to_offset_info(Timestamp::now());
    let offset = Some(now.offset().seconds().into());
    out.put("time_zone_offset_seconds", &[("time_zone", now.abbreviation())], offset);
    let sources = root.join("sys/devices/system/clocksource");
    for (device, dir) in parse::numbered(sources, "clocksource") {
        for kind in ["available", "current"] {
            let names = parse::text_in(dir.join(format!("{kind}_clocksource")));
            for name in names.split_ascii_whitespace() {
                let labels = [("device", device.as_str()), ("clocksource", name)];
                out.put(format_args!("time_clocksource_{kind}_info"), &labels, Some(1));
            }
        }
    }
}

/// Reads how well NTP or PTP is keeping the clock.
pub(super) fn timex(_: &Path, out: &mut GroupWriter) {
    // SAFETY: `timex` holds only integers, so zeros are valid. With `modes` zero, the call changes
    // nothing, and only writes to the struct, which outlives it.
    let (state, clock) = unsafe {
        let mut clock: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&mut clock), clock)
    };
    if state < 0 {
        return;
    }
    let unit_ns = if clock.status & libc::STA_NANO == 0 { 1000 } else { 1 };
    // The kernel gives frequencies in parts per million, multiplied by 65,536.
    let parts_in_1e15 = |frequency: i64| frequency.saturating_mul(1_000_000_000) / 65_536;
    for (name, value, exponent) in [
        ("sync_status", i64::from(state != libc::TIME_ERROR), 0),
        ("status", clock.status.into(), 0),
        ("offset_seconds", clock.offset * unit_ns, -9),
        ("frequency_adjustment_ratio", 10_i64.pow(15) + parts_in_1e15(clock.freq), -15),
        ("maxerror_seconds", clock.maxerror, -6),
        ("estimated_error_seconds", clock.esterror, -6),
        ("loop_time_constant", clock.constant, 0),
        ("tick_seconds", clock.tick, -6),
        ("tai_offset_seconds", clock.tai.into(), 0),
        ("pps_frequency_hertz", parts_in_1e15(clock.ppsfreq), -15),
        ("pps_stability_hertz", parts_in_1e15(clock.stabil), -15),
        ("pps_jitter_seconds", clock.jitter * unit_ns, -9),
        ("pps_shift_seconds", clock.shift.into(), 0),
        ("pps_jitter_total", clock.jitcnt, 0),
        ("pps_calibration_total", clock.calcnt, 0),
        ("pps_error_total", clock.errcnt, 0),
        ("pps_stability_exceeded_total", clock.stbcnt, 0),
    ] {
        out.put_scaled(&format_args!("timex_{name}"), &[], Some(value), exponent);
    }
}
