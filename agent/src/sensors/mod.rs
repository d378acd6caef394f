//! Reads the node's counters. A source that is missing or refused loses its own metrics alone.

mod cpu;
mod disks;
mod filesystems;
mod memory;
mod network;
pub(crate) mod pressure;
mod source;
#[cfg(test)]
mod tests;
mod totals;

use std::path::Path;

use anthill_protocol::sample::Sample;

/// Per-device series stop here, so that churn cannot grow them without bound. Totals count all.
const MAX_DEVICES: usize = 64;

trait Sensor: Send {
    fn read(&mut self, sample: &mut Sample);
}

pub(crate) struct NodeSensors(Vec<Box<dyn Sensor>>);

impl NodeSensors {
    /// `root` holds `proc` and `sys`.
    pub(crate) fn new(root: &Path) -> Self {
        Self(vec![
            Box::new(cpu::Cpu::new(root)),
            Box::new(memory::Memory::new(root)),
            Box::new(pressure::Pressure::new(root)),
            Box::new(disks::Disks::new(root)),
            Box::new(network::Network::new(root)),
            Box::new(filesystems::Filesystems::new(root)),
        ])
    }

    pub(crate) fn read(&mut self, sample: &mut Sample) {
        for sensor in &mut self.0 {
            sensor.read(sample);
        }
    }
}
