//! A node-wide counter over devices that come, go and reset.

use std::collections::HashMap;

/// Adds up each device's steps forward. A sum of the devices' own counters would jump whenever
/// one appeared.
#[derive(Default)]
pub(super) struct Totals {
    last: HashMap<String, [u64; 2]>,
    totals: [u64; 2],
}

impl Totals {
    /// `None` when there is no device to count.
    pub(super) fn advance(&mut self, devices: HashMap<String, [u64; 2]>) -> Option<[u64; 2]> {
        for (device, now) in &devices {
            let before = self.last.get(device).unwrap_or(now);
            for (total, (now, before)) in self.totals.iter_mut().zip(now.iter().zip(before)) {
                *total += now.saturating_sub(*before);
            }
        }
        self.last = devices;
        (!self.last.is_empty()).then_some(self.totals)
    }
}
