//! Reads temperatures from hwmon devices and thermal zones.

use std::path::{Path, PathBuf};

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;

use super::{Sensor, sysfs};

/// The plausible range, in thousandths of a degree. An input with nothing attached reads -128, 127
/// or -273.
const PLAUSIBLE: std::ops::Range<i64> = -100_000..127_000;
const MAX_SENSORS: usize = 512;

fn put(sample: &mut Sample, chip: &str, sensor: &str, file: &Path) {
    let value = sysfs::number(file)
        .filter(|value| PLAUSIBLE.contains(value) && sample.values.len() < MAX_SENSORS);
    sample.put_if_known(
        metric::TEMPERATURE.labelled("chip", chip).with_label("sensor", sensor),
        value.map(|value| value as u64),
    );
}

pub(super) struct Temperatures(PathBuf);

impl Temperatures {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.join("sys/class"))
    }
}

impl Sensor for Temperatures {
    fn read(&mut self, sample: &mut Sample) {
        let mut chips = Vec::new();
        for (entry, dir) in sysfs::entries(self.0.join("hwmon"), "hwmon") {
            let name = sysfs::text(dir.join("name")).unwrap_or(entry);
            // GPUs have their own temperature metric, and different limits.
            if name == "amdgpu" {
                continue;
            }
            // Name the chip after its device, since hwmon numbers change from boot to boot.
            let device = dir.join("device").canonicalize().ok();
            let chip = match device.as_ref().and_then(|device| device.file_name()?.to_str()) {
                Some(device) if device.starts_with(&name) => device.to_owned(),
                Some(device) => format!("{name} {device}"),
                None => name.clone(),
            };
            chips.push(name);
            for (file, path) in sysfs::entries(&dir, "temp") {
                let Some(input) = file.strip_suffix("_input") else { continue };
                let label = sysfs::text(dir.join(format!("{input}_label"))).unwrap_or_default();
                put(sample, &chip, format!("{input} {label}").trim(), &path);
            }
        }
        for (entry, dir) in sysfs::entries(self.0.join("thermal"), "thermal_zone") {
            // Most thermal zones are also hwmon devices, which have been read already.
            let kind = sysfs::text(dir.join("type"))
                .filter(|kind| !chips.contains(&kind.replace('-', "_")));
            if let Some(kind) = kind {
                put(sample, &kind, &entry, &dir.join("temp"));
            }
        }
    }
}
