//! Reads the energy that CPUs and memory have used from their RAPL counters, which only root may
//! read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;

use super::{MAX_DEVICES, Sensor, sysfs};

/// The largest increase in a zone's counter that is plausible between two readings. If a counter
/// falls, and a wraparound would imply at least this much, the counter is taken to have been reset.
const MAX_STEP_MICROJOULES: u64 = 20_000_000_000;

pub(super) struct Rapl {
    dir: PathBuf,
    /// Each zone's last raw reading, and its total corrected for wraparound.
    zones: HashMap<String, (u64, u64)>,
    total: u64,
}

impl Rapl {
    pub(super) fn new(root: &Path) -> Self {
        Self { dir: root.join("sys/class/powercap"), zones: HashMap::new(), total: 0 }
    }
}

impl Sensor for Rapl {
    fn read(&mut self, sample: &mut Sample) {
        let mut has_total = false;
        let is_first_reading = self.zones.is_empty();
        // AMD's zones use this prefix too. `intel-rapl-mmio` is skipped, since it counts the same
        // energy again.
        for (entry, dir) in sysfs::entries(&self.dir, "intel-rapl:").into_iter().take(MAX_DEVICES) {
            let (Some(name), Some(now)) =
                (sysfs::text(dir.join("name")), sysfs::count(dir.join("energy_uj")))
            else {
                continue;
            };
            let zone = entry["intel-rapl:".len()..].to_owned();
            let (last, total) = self.zones.entry(zone.clone()).or_insert((now, now));
            let wrapped =
                || (sysfs::count(dir.join("max_energy_range_uj"))? + now).checked_sub(*last);
            let step = now
                .checked_sub(*last)
                .or_else(|| wrapped().filter(|step| *step < MAX_STEP_MICROJOULES))
                .unwrap_or(0);
            *last = now;
            *total += step;
            // Sum only packages and DRAM: cores are part of their package, and `psys` includes the
            // packages.
            if name.starts_with("package") || name == "dram" {
                self.total += if is_first_reading { now } else { step };
                has_total = true;
            }
            sample
                .put(metric::RAPL_POWER.labelled("domain", name).with_label("zone", zone), *total);
        }
        sample.put_if_known(metric::POWER.of_node(), has_total.then_some(self.total));
    }
}
