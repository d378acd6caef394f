//! Reads CPU time, in total and per core, the scheduler's counters and the load averages.

use std::collections::BTreeMap;
use std::path::Path;

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;
use procfs::{FromRead, LoadAverage};

use super::Sensor;
use super::exporter::GroupWriter;
use super::kernel_file::KernelFile;

/// For each time in a line of `/proc/stat`, node_exporter's metric and its label `mode`.
const MODES: [(&str, &str); 10] = [
    ("cpu_seconds_total", "user"),
    ("cpu_seconds_total", "nice"),
    ("cpu_seconds_total", "system"),
    ("cpu_seconds_total", "idle"),
    ("cpu_seconds_total", "iowait"),
    ("cpu_seconds_total", "irq"),
    ("cpu_seconds_total", "softirq"),
    ("cpu_seconds_total", "steal"),
    ("cpu_guest_seconds_total", "user"),
    ("cpu_guest_seconds_total", "nice"),
];
const IDLE: usize = 3;
const IOWAIT: usize = 4;
const STEAL: usize = 7;
/// A CPU whose idle time falls by this much is taken to have been reset, as after a hotplug.
const RESET_HUNDREDTHS: i64 = 300;

/// One CPU's time in each of the [`MODES`], in hundredths of a second.
type Times = [Option<i64>; MODES.len()];

pub(super) struct Cpu {
    stat: KernelFile,
    load: KernelFile,
    /// Each CPU's highest times so far, by its number.
    highest: BTreeMap<u16, Times>,
    exported: GroupWriter,
}

impl Cpu {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            stat: KernelFile::new(root.join("proc/stat")),
            load: KernelFile::new(root.join("proc/loadavg")),
            highest: BTreeMap::new(),
            exported: GroupWriter::default(),
        }
    }
}

fn times(line: &str) -> Times {
    let per_second = procfs::ticks_per_second() as i64;
    let mut ticks = line.split_ascii_whitespace();
    MODES.map(|_| Some(ticks.next()?.parse::<i64>().ok()?.checked_mul(100)? / per_second))
}

/// Hundredths of a second in user and in kernel mode. Busy time is never derived from idle and
/// iowait, because those counters can step backwards.
fn busy(&[user, nice, system, _, _, irq, softirq, ..]: &Times) -> Option<(i64, i64)> {
    Some((user? + nice?, system? + irq.unwrap_or(0) + softirq.unwrap_or(0)))
}

fn put_total(times: &Times, sample: &mut Sample) {
    let Some((user, system)) = busy(times) else { return };
    for (metric, hundredths) in [
        (metric::CPU_USED, Some(user + system)),
        (metric::CPU_USER, Some(user)),
        (metric::CPU_SYSTEM, Some(system)),
        (metric::CPU_IOWAIT, times[IOWAIT]),
        (metric::CPU_STEAL, times[STEAL]),
    ] {
        sample.put_if_known(metric.of_node(), hundredths.map(|n| (n as u64).wrapping_mul(10_000)));
    }
}

/// Writes a CPU's times so that they never decrease slightly, which PromQL would mistake for a
/// counter reset.
fn export_times(cpu: &str, times: Times, highest: &mut Times, out: &mut GroupWriter) {
    if times[IDLE].zip(highest[IDLE]).is_some_and(|(now, most)| now <= most - RESET_HUNDREDTHS) {
        *highest = times;
    }
    for (place, (name, mode)) in MODES.into_iter().enumerate() {
        highest[place] = highest[place].max(times[place]);
        out.put_scaled(&name, &[("cpu", cpu), ("mode", mode)], highest[place], -2);
    }
}

impl Sensor for Cpu {
    fn read(&mut self, sample: &mut Sample) {
        let out = &mut self.exported;
        out.put("time_seconds", &[], Some(sample.second));
        self.stat.read(|text| {
            for (name, rest) in text.lines().filter_map(|line| line.split_once(' ')) {
                let metric = match name {
                    "intr" => "intr_total",
                    "ctxt" => "context_switches_total",
                    "btime" => "boot_time_seconds",
                    "processes" => "forks_total",
                    "procs_running" | "procs_blocked" => name,
                    "cpu" => {
                        put_total(&times(rest), sample);
                        continue;
                    }
                    _ => {
                        // The cores' numbers are not consecutive while some cores are offline.
                        let cpu = name.strip_prefix("cpu").unwrap_or_default();
                        let Ok(number) = cpu.parse() else { continue };
                        let times = times(rest);
                        let used = busy(&times).map(|(user, system)| (user + system) as u64);
                        sample.put_if_known(metric::CORE_USED.labelled("cpu", cpu), used);
                        export_times(cpu, times, self.highest.entry(number).or_default(), out);
                        continue;
                    }
                };
                out.put(metric, &[], rest.split(' ').next().and_then(|word| word.parse().ok()));
            }
            Ok(())
        });
        if let Some(load) = self.load.read(|text| LoadAverage::from_read(text.as_bytes())) {
            let metrics = [metric::LOAD_1, metric::LOAD_5, metric::LOAD_15];
            for (metric, value) in metrics.into_iter().zip([load.one, load.five, load.fifteen]) {
                let hundredths = (value * 100.0).round() as i64;
                sample.put(metric.of_node(), hundredths as u64);
                out.put_scaled(&metric.name, &[], Some(hundredths), -2);
            }
        }
    }

    fn exported(&mut self) -> SeriesGroup {
        self.exported.finish()
    }
}
