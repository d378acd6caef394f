//! Reads the classes of devices in `/sys` that have one small file for each value.

use std::path::Path;

use super::{GroupWriter, parse};
use crate::sensors::MAX_DEVICES;

const DMI_FILES: &str = "bios_date bios_release bios_vendor bios_version board_asset_tag \
    board_name board_serial board_vendor board_version chassis_asset_tag chassis_serial \
    chassis_vendor chassis_version product_family product_name product_serial product_sku \
    product_uuid product_version system_vendor=sys_vendor";
const WATCHDOG: &[(&str, &str, i8)] = &[
    ("access_cs0", "access_cs0", 0),
    ("bootstatus", "bootstatus", 0),
    ("fw_version", "fw_version", 0),
    ("nowayout", "nowayout", 0),
    ("pretimeout_seconds", "pretimeout", 0),
    ("timeleft_seconds", "timeleft", 0),
    ("timeout_seconds", "timeout", 0),
];
const POWER_SUPPLY: &[(&str, &str, i8)] = &[
    ("capacity", "capacity", 0),
    ("charge_ampere", "charge_now", -6),
    ("charge_full", "charge_full", -6),
    ("charge_full_design", "charge_full_design", -6),
    ("current_ampere", "current_now", -6),
    ("current_max", "current_max", -6),
    ("cyclecount", "cycle_count", 0),
    ("energy_full", "energy_full", -6),
    ("energy_full_design", "energy_full_design", -6),
    ("energy_watthour", "energy_now", -6),
    ("online", "online", 0),
    ("power_watt", "power_now", -6),
    ("present", "present", 0),
    ("temp_celsius", "temp", -1),
    ("voltage_max", "voltage_max", -6),
    ("voltage_min", "voltage_min", -6),
    ("voltage_min_design", "voltage_min_design", -6),
    ("voltage_volt", "voltage_now", -6),
];

pub(super) fn inventory(root: &Path, out: &mut GroupWriter) {
    let class = root.join("sys/class");
    if class.join("dmi/id").exists() {
        out.put_info("dmi_info", &[], &class.join("dmi/id"), DMI_FILES);
    }
    for (device, dir) in parse::devices(class.join("nvme"), "nvme") {
        let files = "firmware_revision=firmware_rev model serial state";
        out.put_info("nvme_info", &[("device", &device)], &dir, files);
    }
}

pub(super) fn state(root: &Path, out: &mut GroupWriter) {
    let class = root.join("sys/class");
    for (prefix, label, table) in [
        ("thermal_zone", "zone", &[("temp", "temp", -3)][..]),
        ("cooling_device", "name", &[("cur_state", "cur_state", 0), ("max_state", "max_state", 0)]),
    ] {
        for (number, dir) in parse::numbered(class.join("thermal"), prefix).take(MAX_DEVICES) {
            let kind = parse::text_in(dir.join("type"));
            out.put_files(prefix, &[(label, &number), ("type", &kind)], &dir, table);
        }
    }
    for (name, dir) in parse::devices(class.join("watchdog"), "watchdog") {
        let labels = [("name", name.as_str())];
        out.put_files("watchdog", &labels, &dir, WATCHDOG);
        let files = "identity options pretimeout_governor state status";
        out.put_info("watchdog_info", &labels, &dir, files);
    }
    for (name, dir) in parse::devices(class.join("power_supply"), "") {
        let labels = [("power_supply", name.as_str())];
        out.put_files("power_supply", &labels, &dir, POWER_SUPPLY);
        let files = "capacity_level charge_type health manufacturer model_name scope serial_number \
            status technology type usb_type";
        out.put_info("power_supply_info", &labels, &dir, files);
    }
    memory_errors(root, out);
}

fn memory_errors(root: &Path, out: &mut GroupWriter) {
    let table = |correctable, uncorrectable| {
        [
            ("correctable_errors_total", correctable, 0),
            ("uncorrectable_errors_total", uncorrectable, 0),
        ]
    };
    let counts = table("ce_count", "ue_count");
    for (controller, dir) in parse::numbered(root.join("sys/devices/system/edac/mc"), "mc") {
        let controller = ("controller", controller.as_str());
        out.put_files("edac", &[controller], &dir, &counts);
        let unplaced = table("ce_noinfo_count", "ue_noinfo_count");
        out.put_files("edac_csrow", &[controller, ("csrow", "unknown")], &dir, &unplaced);
        for (row, dir) in parse::numbered(dir, "csrow") {
            out.put_files("edac_csrow", &[controller, ("csrow", &row)], &dir, &counts);
        }
    }
}
