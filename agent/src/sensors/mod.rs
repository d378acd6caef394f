//! Reads the node's counters. A source that is missing or refused loses its own metrics alone.

mod amd;
mod apart;
mod counters;
mod cpu;
mod disks;
mod ecc;
mod filesystems;
mod infiniband;
mod lustre;
mod memory;
mod network;
mod nfs;
mod nvidia;
mod nvml_legacy;
pub(crate) mod pressure;
mod rapl;
mod source;
mod sysfs;
mod temperature;
#[cfg(test)]
mod tests;
mod totals;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anthill_protocol::sample::Sample;

use self::apart::Apart;
use crate::Gpu;

/// Per-device series stop here, so that churn cannot grow them without bound. Totals count all.
const MAX_DEVICES: usize = 64;
/// Rounds between readings of what changes slowly, and disturbs a CPU or a disk when it is read.
const SLOW_ROUNDS: u64 = 5;
/// How long a sample waits for the sensors that are read apart.
pub(crate) const PATIENCE: Duration = Duration::from_millis(200);

trait Sensor: Send {
    fn read(&mut self, sample: &mut Sample);

    /// As of the last reading.
    fn gpu_users(&self) -> Vec<GpuUser> {
        Vec::new()
    }

    /// Why the last reading lacked metrics of hardware that is present.
    fn limitation(&self) -> Option<String> {
        None
    }
}

/// A process that has a GPU open.
#[derive(Clone)]
pub(crate) struct GpuUser {
    pub(crate) pid: i32,
    pub(crate) gpu: String,
    pub(crate) memory_bytes: Option<u64>,
}

/// Holds the `proc` and `sys` in which hardware is found. In a container, that may be the host's.
pub(crate) fn hardware_root() -> PathBuf {
    std::env::var_os("ANTHILL_HARDWARE_ROOT").map_or("/".into(), PathBuf::from)
}

/// NVIDIA's, or if there are none, AMD's that can compute.
pub fn find_gpus() -> Vec<Gpu> {
    Some(nvidia::find())
        .filter(|all| !all.is_empty())
        .unwrap_or_else(|| amd::find(&hardware_root()))
}

pub(crate) struct NodeSensors {
    quick: Vec<Box<dyn Sensor>>,
    apart: Vec<Apart>,
}

impl NodeSensors {
    /// Both hold a `proc` and a `sys`.
    pub(crate) fn new(root: &Path, hardware: &Path) -> Self {
        Self {
            quick: vec![
                Box::new(cpu::Cpu::new(root)),
                Box::new(memory::Memory::new(root)),
                Box::new(pressure::Pressure::new(root)),
                Box::new(disks::Disks::new(root)),
                Box::new(network::Network::new(root)),
                Box::new(filesystems::Filesystems::new(root)),
            ],
            apart: vec![
                Apart::new(rapl::Rapl::new(hardware), 1),
                Apart::new(infiniband::Infiniband::new(hardware), 1),
                Apart::new(nfs::Nfs::new(hardware), 1),
                Apart::new(lustre::Lustre::new(hardware), 1),
                Apart::new(amd::Amd::new(hardware), 1),
                Apart::new(nvidia::Nvidia::default(), 1),
                Apart::new(counters::Counters::of_hardware(hardware), 1),
                Apart::new(ecc::Ecc::new(hardware), 1),
                Apart::new(temperature::Temperatures::new(hardware), SLOW_ROUNDS),
            ],
        }
    }

    /// Reads what cannot hang, and asks the rest.
    pub(crate) fn begin(&mut self, sample: &mut Sample) {
        self.quick.iter_mut().for_each(|sensor| sensor.read(sample));
        self.apart.iter_mut().for_each(Apart::ask);
    }

    pub(crate) fn finish(&mut self, sample: &mut Sample, patience: Duration) -> Vec<GpuUser> {
        let deadline = Instant::now() + patience;
        self.apart.iter_mut().flat_map(|sensor| sensor.collect(sample, deadline)).collect()
    }

    /// Why some of the hardware that is present cannot be measured.
    pub(crate) fn limitations(&self) -> Vec<String> {
        self.apart.iter().filter_map(|sensor| sensor.limitation.clone()).collect()
    }
}
