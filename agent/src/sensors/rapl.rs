//! Reads the energy that CPUs and memory have used from their RAPL counters, which only root may
//! read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;

use super::exporter::GroupWriter;
use super::{MAX_DEVICES, Sensor, sysfs};

/// The largest increase in a zone's counter that is plausible between two readings. If a counter
/// falls, and a wraparound would imply at least this much, the counter is taken to have been reset.
const MAX_STEP_MICROJOULES: u64 = 20_000_000_000;

pub(super) struct Rapl {
    dir: PathBuf,
    /// Each zone's last raw reading, and its total corrected for wraparound.
    zones: HashMap<String, (u64, u64)>,
    total: u64,
    exported: GroupWriter,
}

impl Rapl {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            dir: root.join("sys/class/powercap"),
            zones: HashMap::new(),
            total: 0,
            exported: GroupWriter::default(),
        }
    }
}

/// Writes a zone's raw counter. A zone such as `package-1` has its index in its name, and the others
/// are counted among the `earlier` zones of the same name.
fn export(name: &str, dir: &Path, microjoules: u64, earlier: &[String], out: &mut GroupWriter) {
    let count = earlier.iter().filter(|other| *other == name).count().to_string();
    let (domain, index) = name.split_once('-').unwrap_or((name, &count));
    let path = dir.to_string_lossy();
    let labels = [("index", index), ("path", &path)];
    let name = format_args!("rapl_{domain}_joules_total");
    out.put_scaled(&name, &labels, microjoules.try_into().ok(), -6);
}

impl Sensor for Rapl {
    fn read(&mut self, sample: &mut Sample) {
        let mut names = Vec::new();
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
            export(&name, &dir, now, &names, &mut self.exported);
            names.push(name.clone());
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

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}
