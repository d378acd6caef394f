//! Pressure stall information: the time for which some task waited for a resource.

use std::path::Path;

use anthill_protocol::metric::{self, Metric};
use anthill_protocol::sample::Sample;
use procfs::ProcResult;

use super::Sensor;
use super::source::Source;

pub(crate) const RESOURCES: [(&str, Metric); 3] = [
    ("cpu", metric::PRESSURE_CPU),
    ("memory", metric::PRESSURE_MEMORY),
    ("io", metric::PRESSURE_IO),
];

/// Only the first line is read: before Linux 5.13, the CPU's file has no second.
pub(crate) fn stalled_usec(text: &str) -> ProcResult<u64> {
    let some = text.lines().next().filter(|line| line.starts_with("some ")).unwrap_or_default();
    Ok(procfs::parse_pressure_record(some)?.total)
}

pub(super) struct Pressure([(Source, Metric); 3]);

impl Pressure {
    pub(super) fn new(root: &Path) -> Self {
        let dir = root.join("proc/pressure");
        Self(RESOURCES.map(|(name, metric)| (Source::new(dir.join(name)), metric)))
    }
}

impl Sensor for Pressure {
    fn read(&mut self, sample: &mut Sample) {
        for (source, metric) in &mut self.0 {
            sample.put_if_known(metric.of_node(), source.read(stalled_usec));
        }
    }
}
