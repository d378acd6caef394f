//! Reads every attribute of the hwmon chips: temperatures, fans, voltages and their limits.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{GroupWriter, parse};
use crate::sensors::sysfs;

const KINDS: &[&str] = &[
    "cpu",
    "curr",
    "energy",
    "fan",
    "freq",
    "humidity",
    "in",
    "intrusion",
    "power",
    "pwm",
    "temp",
];

/// Turns a name into the lower-case letters, digits and underscores of node_exporter's labels.
fn cleaned(name: &str) -> String {
    let is_kept = |c: char| c.is_ascii_alphanumeric() || c == ':';
    name.to_ascii_lowercase().replace(|c| !is_kept(c), "_").trim_matches('_').to_owned()
}

struct Chip {
    /// The label `chip`, which names the device, since hwmon's numbers change from boot to boot.
    label: String,
    driver: String,
    entry: String,
    dir: PathBuf,
}

impl Chip {
    fn new((entry, dir): (String, PathBuf)) -> Self {
        let driver = cleaned(&parse::text_in(dir.join("name")));
        let device = dir.join("device").canonicalize().ok().and_then(|device| {
            let name = |path: &Path| Some(cleaned(path.file_name()?.to_str()?));
            Some(format!("{}_{}", name(device.parent()?)?, name(&device)?))
        });
        let label =
            device.unwrap_or_else(|| if driver.is_empty() { &entry } else { &driver }.clone());
        Self { label, driver, entry, dir }
    }
}

/// The end of the name of an attribute's metric, and the exponent of the attribute's unit.
fn unit(kind: &str, attribute: &str) -> (&'static str, i8) {
    match (kind, attribute) {
        (_, "fault" | "alarm") | ("temp", "type") => ("", 0),
        (_, "beep") => ("_enabled", 0),
        ("in" | "cpu", _) => ("_volts", -3),
        ("temp", _) => ("_celsius", -3),
        ("curr", _) => ("_amps", -3),
        ("energy", _) => ("_joule_total", -6),
        ("power", "accuracy") | ("humidity", _) => ("", -6),
        ("power", _) if attribute.starts_with("average_interval") => ("_seconds", -3),
        ("power", _) => ("_watt", -6),
        ("fan", "input" | "min" | "max" | "target") => ("_rpm", 0),
        _ => ("", 0),
    }
}

/// Writes the series of the files that are named as in `temp1_input` or `pwm2`.
fn put_attributes(chip: &str, dir: &Path, out: &mut GroupWriter) {
    // Older drivers keep their attributes in the device's directory.
    let files = [sysfs::entries(dir, ""), sysfs::entries(dir.join("device"), "")];
    let files = BTreeMap::from_iter(files.into_iter().flatten());
    for (file, path) in &files {
        let (sensor, attribute) = file.split_once('_').unwrap_or((file, ""));
        let kind = sensor.trim_end_matches(|c: char| c.is_ascii_digit());
        if kind == sensor || !KINDS.contains(&kind) {
            continue;
        }
        let labels = [("chip", chip), ("sensor", sensor)];
        if attribute == "label" {
            let text = parse::text_in(path);
            out.put("hwmon_sensor_label", &[labels[0], labels[1], ("label", &text)], Some(1));
        } else if (kind, attribute) == ("freq", "input") {
            let Some(label) = files.get(&format!("{sensor}_label")) else { continue };
            let label = cleaned(&parse::text_in(label));
            let labels = [("chip", chip), ("sensor", label.as_str())];
            out.put_scaled(&"hwmon_freq_freq_mhz", &labels, parse::number_in(path), -6);
        } else {
            let (unit, exponent) = unit(kind, attribute);
            let is_main =
                attribute.is_empty() || (attribute == "input" && !files.contains_key(sensor));
            let part = if is_main { String::new() } else { format!("_{}", cleaned(attribute)) };
            let name = format_args!("hwmon_{kind}{part}{unit}");
            out.put_scaled(&name, &labels, parse::number_in(path), exponent);
        }
    }
}

pub(super) fn read(root: &Path, out: &mut GroupWriter) {
    let chips =
        Vec::from_iter(parse::devices(root.join("sys/class/hwmon"), "hwmon").map(Chip::new));
    for chip in &chips {
        // The chips of one device are told apart by their drivers, or failing that their numbers.
        let siblings = || chips.iter().filter(|other| other.label == chip.label);
        let label = match siblings().filter(|other| other.driver == chip.driver).count() {
            _ if siblings().count() == 1 => chip.label.clone(),
            1 if !chip.driver.is_empty() => format!("{}_{}", chip.label, chip.driver),
            _ => format!("{}_{}", chip.label, chip.entry),
        };
        let names = [("chip", label.as_str()), ("chip_name", &chip.driver)];
        out.put("hwmon_chip_names", &names, (!chip.driver.is_empty()).then_some(1));
        put_attributes(&label, &chip.dir, out);
    }
}
