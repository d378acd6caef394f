//! A node-wide counter summed over devices that can appear, disappear and reset.

use std::collections::HashMap;

/// Starts from the sum of the first devices' counters, and then adds only each device's increases.
/// A plain sum would jump whenever a device appeared.
#[derive(Default)]
pub(super) struct DeviceTotals<const N: usize = 2> {
    last: HashMap<String, [u64; N]>,
    totals: Option<[u64; N]>,
}

impl<const N: usize> DeviceTotals<N> {
    /// Updates the totals from each device's counters. Returns `None` if there are no devices.
    pub(super) fn advance(&mut self, devices: HashMap<String, [u64; N]>) -> Option<[u64; N]> {
        let is_first = self.totals.is_none();
        for (device, now) in &devices {
            let before = if is_first { &[0; N] } else { self.last.get(device).unwrap_or(now) };
            let totals = self.totals.get_or_insert([0; N]);
            for (total, (now, before)) in totals.iter_mut().zip(now.iter().zip(before)) {
                *total = total.wrapping_add(now.saturating_sub(*before));
            }
        }
        self.last = devices;
        self.totals.filter(|_| !self.last.is_empty())
    }
}
