//! NVIDIA's GPUs, through NVML, which is loaded if the driver has brought it.
//!
//! A GPU's index, the number of its device file and CUDA's number for it can all differ, so it goes
//! by its UUID.

use std::sync::OnceLock;

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{GpuUser, MAX_DEVICES, Sensor};
use crate::Gpu;

fn library() -> Result<&'static Nvml, NvmlError> {
    static LOADED: OnceLock<Nvml> = OnceLock::new();
    LOADED.get().map_or_else(|| Nvml::init().map(|nvml| LOADED.get_or_init(|| nvml)), Ok)
}

/// Each with its device's name and its UUID. One that has fallen off the bus is left out.
fn devices(nvml: &Nvml) -> impl Iterator<Item = (Device<'_>, String, String)> {
    (0..nvml.device_count().unwrap_or(0).min(MAX_DEVICES as u32)).filter_map(|index| {
        let device = nvml.device_by_index(index).ok()?;
        let (name, id) =
            (format!("nvidia{}", device.minor_number().unwrap_or(index)), device.uuid().ok()?);
        Some((device, name, id))
    })
}

pub(super) fn find() -> Vec<Gpu> {
    let all = library().into_iter().flat_map(devices);
    all.map(|(_, name, id)| Gpu { device: format!("/dev/{name}").into(), id }).collect()
}

#[derive(Default)]
pub(super) struct Nvidia {
    users: Vec<GpuUser>,
    has_complained: bool,
}

impl Sensor for Nvidia {
    fn read(&mut self, sample: &mut Sample) {
        self.users.clear();
        let nvml = match library() {
            Ok(nvml) => nvml,
            Err(NvmlError::LibloadingError(_)) => return,
            Err(_) if std::mem::replace(&mut self.has_complained, true) => return,
            Err(error) => return tracing::warn!(%error, "NVIDIA's GPUs are unavailable"),
        };
        for (device, name, id) in devices(nvml) {
            let memory = device.memory_info().ok();
            for (metric, value) in [
                // With MIG, this is not supported.
                (
                    metric::GPU_UTILIZATION,
                    device.utilization_rates().ok().map(|rates| rates.gpu.into()),
                ),
                (metric::GPU_MEMORY_USED, memory.as_ref().map(|memory| memory.used)),
                (metric::GPU_MEMORY_TOTAL, memory.as_ref().map(|memory| memory.total)),
                (metric::GPU_POWER, device.power_usage().ok().map(u64::from)),
                (
                    metric::GPU_TEMPERATURE,
                    device
                        .temperature(TemperatureSensor::Gpu)
                        .ok()
                        .map(|degrees| u64::from(degrees) * 1000),
                ),
                (
                    metric::GPU_ECC_UNCORRECTED,
                    device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok(),
                ),
            ] {
                sample.put_if_known(metric.labelled("device", &name).with("gpu", &id), value);
            }
            self.users.extend(device.running_compute_processes().into_iter().flatten().map(
                |process| {
                    let memory_bytes = match process.used_gpu_memory {
                        UsedGpuMemory::Used(bytes) => Some(bytes),
                        UsedGpuMemory::Unavailable => None,
                    };
                    GpuUser { pid: process.pid as i32, gpu: id.clone(), memory_bytes }
                },
            ));
        }
    }

    fn gpu_users(&self) -> Vec<GpuUser> {
        self.users.clone()
    }
}
