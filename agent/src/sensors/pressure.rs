//! Reads pressure stall information (PSI): the time for which some task waited for a resource.

use std::path::Path;

use anthill_executor::containment::pressure::{RESOURCES, stalled_usec};
use anthill_protocol::telemetry::metric::Metric;
use anthill_protocol::telemetry::sample::Sample;

use super::Sensor;
use super::kernel_file::KernelFile;

pub(super) struct Pressure([(KernelFile, Metric); 3]);

impl Pressure {
    pub(super) fn new(root: &Path) -> Self {
        let dir = root.join("proc/pressure");
        Self(RESOURCES.map(|(name, metric)| (KernelFile::new(dir.join(name)), metric)))
    }
}

impl Sensor for Pressure {
    fn read(&mut self, sample: &mut Sample) {
        for (source, metric) in &mut self.0 {
            sample.put_if_known(metric.of_node(), source.read(stalled_usec));
        }
    }
}
