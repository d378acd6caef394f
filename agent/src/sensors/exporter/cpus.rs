//! Reads the series that each CPU has besides its time.

use std::collections::HashSet;
use std::path::Path;

use super::{GroupWriter, parse};

const CPUS: &str = "sys/devices/system/cpu";
/// Each frequency's metric, and its file in `cpufreq`, which holds kilohertz.
const FREQUENCIES: [(&str, &str); 6] = [
    ("cpu_frequency_hertz", "cpuinfo_cur_freq"),
    ("cpu_frequency_min_hertz", "cpuinfo_min_freq"),
    ("cpu_frequency_max_hertz", "cpuinfo_max_freq"),
    ("cpu_scaling_frequency_hertz", "scaling_cur_freq"),
    ("cpu_scaling_frequency_min_hertz", "scaling_min_freq"),
    ("cpu_scaling_frequency_max_hertz", "scaling_max_freq"),
];
const SOFTNET_COLUMNS: &str = "processed_total dropped_total times_squeezed_total _ _ _ _ _ \
    cpu_collision_total received_rps_total flow_limit_count_total backlog_len";
/// The column of `softnet_stat` that has the CPU's number, since Linux 5.10.
const SOFTNET_CPU_COLUMN: usize = 12;

pub(super) fn isolated(root: &Path, out: &mut GroupWriter) {
    for range in parse::text_in(root.join(CPUS).join("isolated")).split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (Ok(first), Ok(last)) = (first.parse::<u16>(), last.parse()) else { continue };
        for cpu in first..=last {
            out.put("cpu_isolated", &[("cpu", &cpu.to_string())], Some(1));
        }
    }
}

pub(super) fn frequencies_and_throttles(root: &Path, out: &mut GroupWriter) {
    let mut cores = HashSet::new();
    let mut packages = HashSet::new();
    for (cpu, dir) in parse::numbered(root.join(CPUS), "cpu") {
        frequencies(&cpu, &dir.join("cpufreq"), out);
        let throttles = dir.join("thermal_throttle");
        if !throttles.exists() {
            continue;
        }
        let package = parse::text_in(dir.join("topology/physical_package_id"));
        let core = parse::text_in(dir.join("topology/core_id"));
        if packages.insert(package.clone()) {
            let count = parse::number_in(throttles.join("package_throttle_count"));
            out.put("cpu_package_throttles_total", &[("package", &package)], count);
        }
        if cores.insert((package.clone(), core.clone())) {
            let count = parse::number_in(throttles.join("core_throttle_count"));
            out.put("cpu_core_throttles_total", &[("package", &package), ("core", &core)], count);
        }
    }
}

fn frequencies(cpu: &str, dir: &Path, out: &mut GroupWriter) {
    if !dir.exists() {
        return;
    }
    for (name, file) in FREQUENCIES {
        let hertz = parse::number_in(dir.join(file)).and_then(|khz| khz.checked_mul(1000));
        out.put(name, &[("cpu", cpu)], hertz);
    }
    let current = parse::text_in(dir.join("scaling_governor"));
    let available = parse::text_in(dir.join("scaling_available_governors"));
    for governor in available.split_ascii_whitespace() {
        let labels = [("cpu", cpu), ("governor", governor)];
        out.put("cpu_scaling_governor", &labels, Some((governor == current).into()));
    }
}

pub(super) fn softnet(root: &Path, out: &mut GroupWriter) {
    for (row, line) in (0..).zip(parse::text_in(root.join("proc/net/softnet_stat")).lines()) {
        let number = line.split_ascii_whitespace().nth(SOFTNET_CPU_COLUMN);
        let cpu = number.and_then(parse::hexadecimal).unwrap_or(row).to_string();
        for (name, count) in parse::columns(SOFTNET_COLUMNS, line) {
            out.put(format_args!("softnet_{name}"), &[("cpu", &cpu)], parse::hexadecimal(count));
        }
    }
}

pub(super) fn schedstat(root: &Path, out: &mut GroupWriter) {
    let names = "_ _ _ _ _ _ running_seconds waiting_seconds timeslices";
    for line in parse::text_in(root.join("proc/schedstat")).lines() {
        let Some((cpu, rest)) = line.strip_prefix("cpu").and_then(|it| it.split_once(' ')) else {
            continue;
        };
        for (name, count) in parse::columns(names, rest) {
            let exponent = if name.ends_with("seconds") { -9 } else { 0 };
            let name = format_args!("schedstat_{name}_total");
            out.put_scaled(&name, &[("cpu", cpu)], count.parse().ok(), exponent);
        }
    }
}
