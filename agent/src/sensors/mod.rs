//! Reads the node's counters. If a source is missing or unreadable, only its own metrics are lost.

mod amd;
mod background;
mod cpu;
mod device_totals;
mod disks;
mod ecc;
mod exporter;
mod filesystems;
mod infiniband;
mod infiniband_links;
mod kernel_file;
mod lustre;
mod memory;
mod mig;
mod network;
mod nfs;
mod nvidia;
mod nvml_legacy;
mod perf_counters;
mod pressure;
mod rapl;
mod sysfs;
mod temperature;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::{Duration, Instant};

use anthill_executor::containment::allocatable::GpuDevice;
use anthill_executor::os::paths::hardware_root;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;

use background::BackgroundSensor;
pub(crate) use exporter::fit;

/// The most devices of one kind that get their own series, so that churn cannot add series without
/// bound. Totals include all devices.
const MAX_DEVICES: usize = 64;
/// Rounds between readings of values that change slowly, and whose reading disturbs a CPU or a
/// disk.
const SLOW_ROUNDS: u64 = 5;
/// How long a sample waits for the background sensors.
pub(crate) const BACKGROUND_TIMEOUT: Duration = Duration::from_millis(200);

trait Sensor: Send {
    fn read(&mut self, sample: &mut Sample);

    /// The last reading's series under node_exporter's names. This is called once after each read.
    fn exported(&mut self) -> SeriesGroup {
        SeriesGroup::default()
    }

    /// The processes that had a GPU open at the last reading.
    fn gpu_users(&self) -> Vec<GpuUser> {
        Vec::new()
    }

    /// Why the last reading lacked some metrics for hardware that is present.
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

/// Finds NVIDIA GPUs or, if there are none, AMD GPUs that can compute.
fn find_gpus() -> Vec<GpuDevice> {
    let root = hardware_root();
    Some(nvidia::find(&root)).filter(|all| !all.is_empty()).unwrap_or_else(|| amd::find(&root))
}

/// The GPUs that the node offers: those that its configuration lists, or else all that it has. Only
/// the driver knows which capability files belong to a listed MIG slice.
pub fn offered_gpus(listed: Option<Vec<GpuDevice>>) -> Vec<GpuDevice> {
    let Some(listed) = listed else { return find_gpus() };
    let found = if listed.iter().any(GpuDevice::is_mig_slice) { find_gpus() } else { Vec::new() };
    let completed = |gpu: GpuDevice| {
        let slice = found.iter().find(|one| one.is_mig_slice() && one.id == gpu.id);
        slice.cloned().unwrap_or(gpu)
    };
    listed.into_iter().map(completed).collect()
}

/// All of the built-in sensors.
pub(crate) struct NodeSensors {
    inline: Vec<Box<dyn Sensor>>,
    background: Vec<BackgroundSensor>,
    /// node_exporter's series from the inline sensors' last reading, unless they are switched off.
    exported: Option<Vec<SeriesGroup>>,
}

impl NodeSensors {
    /// `root` and `hardware` each hold a `proc` and a `sys`.
    pub(crate) fn new(root: &Path, hardware: &Path) -> Self {
        Self {
            inline: vec![
                Box::new(cpu::Cpu::new(root)),
                Box::new(memory::Memory::new(root)),
                Box::new(pressure::Pressure::new(root)),
                Box::new(disks::Disks::new(root)),
                Box::new(network::Network::new(root)),
                Box::new(filesystems::Filesystems::new(root)),
            ],
            background: vec![
                BackgroundSensor::new(rapl::Rapl::new(hardware), 1),
                BackgroundSensor::new(infiniband::Infiniband::new(hardware), 1),
                BackgroundSensor::new(nfs::Nfs::new(hardware), 1),
                BackgroundSensor::new(lustre::Lustre::new(hardware), 1),
                BackgroundSensor::new(amd::Amd::new(hardware), 1),
                BackgroundSensor::new(nvidia::Nvidia::default(), 1),
                BackgroundSensor::new(perf_counters::PerfCounters::of_hardware(hardware), 1),
                BackgroundSensor::new(ecc::Ecc::new(hardware), 1),
                BackgroundSensor::new(temperature::Temperatures::new(hardware), SLOW_ROUNDS),
            ],
            exported: None,
        }
    }

    /// The same sensors as [`Self::new`] gives, which also read node_exporter's series.
    pub(crate) fn with_exporter(root: &Path, hardware: &Path) -> Self {
        let mut sensors = Self { exported: Some(Vec::new()), ..Self::new(root, hardware) };
        sensors.background.extend(exporter::sensors(root, hardware));
        sensors
    }

    /// node_exporter's series as of the last call to [`Self::finish`], most important first.
    pub(crate) fn exported(&self) -> Vec<SeriesGroup> {
        let Some(inline) = &self.exported else { return Vec::new() };
        let all = inline.iter().chain(self.background.iter().map(|sensor| &sensor.exported));
        all.filter(|group| !group.keys.is_empty()).cloned().collect()
    }

    /// Reads the sensors that cannot hang, and starts reading the rest in the background.
    pub(crate) fn begin(&mut self, sample: &mut Sample) {
        let mut groups = Vec::new();
        for sensor in self.inline.iter_mut() {
            sensor.read(sample);
            groups.push(sensor.exported());
        }
        if let Some(exported) = &mut self.exported {
            *exported = groups;
        }
        for sensor in &mut self.background {
            sensor.start_read();
        }
    }

    /// Collects the background readings, waiting up to `timeout`. Returns the processes that have a
    /// GPU open.
    pub(crate) fn finish(&mut self, sample: &mut Sample, timeout: Duration) -> Vec<GpuUser> {
        let deadline = Instant::now() + timeout;
        self.background.iter_mut().flat_map(|sensor| sensor.collect(sample, deadline)).collect()
    }

    /// Why some of the hardware that is present cannot be measured.
    pub(crate) fn limitations(&self) -> Vec<String> {
        self.background.iter().filter_map(|sensor| sensor.limitation.clone()).collect()
    }
}
