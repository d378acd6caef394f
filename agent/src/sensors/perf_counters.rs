//! Reads the CPUs' hardware performance counters, summed over the node. They need root, and most
//! virtual machines have none.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anthill_executor::os::perf_event;
use anthill_protocol::telemetry::metric::{self, Metric};
use anthill_protocol::telemetry::sample::Sample;
use perf_event_open_sys::bindings as perf;

use super::{Sensor, sysfs};

/// One event on one CPU, with its last count, time enabled and time running.
struct Counter(File, [u64; 3]);

impl Counter {
    /// The count since the last call. If the kernel multiplexed the registers with a user's
    /// profiler, the count is scaled up to compensate.
    fn delta(&mut self) -> Option<u64> {
        let mut bytes = [0; 24];
        self.0.read_exact(&mut bytes).ok()?;
        let now: [u64; 3] = std::array::from_fn(|n| u64::from_ne_bytes(bytes.as_chunks().0[n]));
        let before = std::mem::replace(&mut self.1, now);
        let [count, enabled, counting] =
            [0, 1, 2].map(|n| u128::from(now[n].saturating_sub(before[n])));
        // An offline CPU's counter is not enabled, and counts as zero.
        (count * enabled)
            .checked_div(counting)
            .or((enabled == 0).then_some(0))
            .map(|delta| delta as u64)
    }
}

pub(super) struct PerfCounters {
    cpus: PathBuf,
    kind: u32,
    /// For each metric: the event's number, its per-CPU counters once they are open, and their
    /// total.
    events: Vec<(Metric, u32, Vec<Counter>, u64)>,
}

impl PerfCounters {
    pub(super) fn of_hardware(root: &Path) -> Self {
        let events = [
            (metric::CYCLES, perf::PERF_COUNT_HW_CPU_CYCLES),
            (metric::INSTRUCTIONS, perf::PERF_COUNT_HW_INSTRUCTIONS),
            (metric::CACHE_MISSES, perf::PERF_COUNT_HW_CACHE_MISSES),
        ];
        Self::new(root, perf::PERF_TYPE_HARDWARE, &events)
    }

    fn new(root: &Path, kind: u32, events: &[(Metric, u32)]) -> Self {
        let events = events.iter().map(|&(metric, event)| (metric, event, Vec::new(), 0)).collect();
        Self { cpus: root.join("sys/devices/system/cpu"), kind, events }
    }
}

impl Sensor for PerfCounters {
    fn read(&mut self, sample: &mut Sample) {
        if self.events.iter().all(|(_, _, counters, _)| counters.is_empty()) {
            let cpus = sysfs::entries(&self.cpus, "cpu");
            for (_, event, counters, _) in &mut self.events {
                let cpus = cpus.iter().filter_map(|(name, _)| name[3..].parse().ok());
                counters.extend(
                    cpus.filter_map(|cpu| {
                        perf_event::open_cpu_counter(self.kind, *event, cpu).ok()
                    })
                    .map(|file| Counter(file, [0; 3])),
                );
            }
        }
        for (metric, _, counters, total) in
            self.events.iter_mut().filter(|(_, _, counters, _)| !counters.is_empty())
        {
            let steps: Vec<Option<u64>> = counters.iter_mut().map(Counter::delta).collect();
            *total = steps.iter().flatten().fold(*total, |total, step| total.wrapping_add(*step));
            sample.put_if_known(
                metric.of_node(),
                steps.iter().all(Option::is_some).then_some(*total),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The software CPU clock stands in for hardware counters, since it is opened and read in the
    /// same way.
    #[test]
    #[ignore = "needs root"]
    fn every_cpus_count_is_summed() {
        let clock = [(metric::CYCLES, perf::PERF_COUNT_SW_CPU_CLOCK)];
        let mut counters = PerfCounters::new(Path::new("/"), perf::PERF_TYPE_SOFTWARE, &clock);
        let mut sample = Sample::default();
        let outer = std::time::Instant::now();
        counters.read(&mut sample);
        std::thread::sleep(std::time::Duration::from_millis(100));
        counters.read(&mut sample);
        let cpus = counters.events[0].2.len() as i64;
        let nanoseconds = (sample.values[1].1 - sample.values[0].1) / cpus;
        assert!(
            (99_000_000..=outer.elapsed().as_nanos() as i64).contains(&nanoseconds),
            "{nanoseconds}"
        );
    }
}
