//! Reads CPU time, in total and per core, and the load averages.

use std::path::Path;

use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use procfs::{CpuTime, FromRead, FromReadSI, KernelStats, LoadAverage};

use super::Sensor;
use super::kernel_file::KernelFile;

pub(super) struct Cpu {
    stat: KernelFile,
    load: KernelFile,
}

impl Cpu {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            stat: KernelFile::new(root.join("proc/stat")),
            load: KernelFile::new(root.join("proc/loadavg")),
        }
    }
}

/// Milliseconds in user and in kernel mode. Busy time is never derived from idle and iowait,
/// because those counters can step backwards.
fn busy_ms(time: &CpuTime) -> (u64, u64) {
    let interrupts = time.irq_ms().unwrap_or(0) + time.softirq_ms().unwrap_or(0);
    (time.user_ms() + time.nice_ms(), time.system_ms() + interrupts)
}

impl Sensor for Cpu {
    fn read(&mut self, sample: &mut Sample) {
        self.stat.read(|text| {
            let stats = KernelStats::from_read(text.as_bytes(), procfs::current_system_info())?;
            let (user, system) = busy_ms(&stats.total);
            for (metric, ms) in [
                (metric::CPU_USED, Some(user + system)),
                (metric::CPU_USER, Some(user)),
                (metric::CPU_SYSTEM, Some(system)),
                (metric::CPU_IOWAIT, stats.total.iowait_ms()),
                (metric::CPU_STEAL, stats.total.steal_ms()),
            ] {
                sample.put_if_known(metric.of_node(), ms.map(|ms| ms * 1000));
            }
            // Read the cores' numbers from the text, since the parser drops them. They are not
            // consecutive while some cores are offline.
            let numbers =
                text.lines().filter_map(|line| line.strip_prefix("cpu")?.split(' ').next());
            for (number, time) in numbers.filter(|n| !n.is_empty()).zip(&stats.cpu_time) {
                let (user, system) = busy_ms(time);
                sample.put(metric::CORE_USED.labelled("cpu", number), (user + system) / 10);
            }
            Ok(())
        });
        if let Some(load) = self.load.read(|text| LoadAverage::from_read(text.as_bytes())) {
            let metrics = [metric::LOAD_1, metric::LOAD_5, metric::LOAD_15];
            for (metric, value) in metrics.into_iter().zip([load.one, load.five, load.fifteen]) {
                sample.put(metric.of_node(), (value * 100.0).round() as u64);
            }
        }
    }
}
