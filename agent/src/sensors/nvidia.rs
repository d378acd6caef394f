//! Reads NVIDIA GPUs through NVML, which is loaded at run time if the driver has installed it.
//!
//! A GPU is identified by its UUID, because its index, its device file's number and CUDA's number
//! for it can all differ.

use std::sync::OnceLock;

use anthill_executor::containment::allocatable::GpuDevice;
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{GpuUser, MAX_DEVICES, Sensor, nvml_legacy};

fn library() -> Result<&'static Nvml, NvmlError> {
    static LOADED: OnceLock<Nvml> = OnceLock::new();
    LOADED.get().map_or_else(|| Nvml::init().map(|nvml| LOADED.get_or_init(|| nvml)), Ok)
}

/// Lists each GPU with its device name and UUID. A GPU that has fallen off the bus is left out.
fn devices(nvml: &Nvml) -> impl Iterator<Item = (Device<'_>, String, String)> {
    (0..nvml.device_count().unwrap_or(0).min(MAX_DEVICES as u32)).filter_map(|index| {
        let device = nvml.device_by_index(index).ok()?;
        let name = format!("nvidia{}", device.minor_number().unwrap_or(index));
        let id = device.uuid().ok()?;
        Some((device, name, id))
    })
}

pub(super) fn find() -> Vec<GpuDevice> {
    let all = library().into_iter().flat_map(devices);
    all.map(|(_, name, id)| GpuDevice { device: format!("/dev/{name}").into(), id }).collect()
}

#[derive(Default)]
pub(super) struct Nvidia {
    users: Vec<GpuUser>,
    limitation: Option<String>,
}

/// Whether the driver is too old to have this version of a call.
fn is_missing_call(error: &NvmlError) -> bool {
    matches!(error, NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

/// Used and total bytes.
fn memory(device: &Device) -> Result<(u64, u64), NvmlError> {
    match device.memory_info() {
        Err(error) if is_missing_call(&error) => nvml_legacy::memory(device),
        answer => answer.map(|memory| (memory.used, memory.total)),
    }
}

/// The pid of each compute process, with its bytes on the GPU if they are known.
fn processes(device: &Device) -> Result<Vec<(u32, Option<u64>)>, NvmlError> {
    let mut answer = device.running_compute_processes();
    if answer.as_ref().is_err_and(is_missing_call) {
        answer = device.running_compute_processes_v2();
    }
    if answer.as_ref().is_err_and(is_missing_call) {
        return nvml_legacy::processes(device);
    }
    let processes = answer?.into_iter().map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
        UsedGpuMemory::Unavailable => (process.pid, None),
    });
    Ok(processes.collect())
}

impl Nvidia {
    /// Returns the result, or records the error as the sensor's limitation.
    fn or_record_limitation<T>(&mut self, what: &str, answer: Result<T, NvmlError>) -> Option<T> {
        if let Err(error) = &answer {
            self.limitation.get_or_insert_with(|| format!("NVML cannot read {what}: {error}"));
        }
        answer.ok()
    }
}

impl Sensor for Nvidia {
    fn read(&mut self, sample: &mut Sample) {
        self.users.clear();
        self.limitation = None;
        let nvml = library();
        if matches!(nvml, Err(NvmlError::LibloadingError(_))) {
            return;
        }
        let Some(nvml) = self.or_record_limitation("NVIDIA's GPUs", nvml) else { return };
        for (device, name, id) in devices(nvml) {
            let (used, total) =
                self.or_record_limitation("a GPU's memory", memory(&device)).unzip();
            for (metric, value) in [
                // Utilization is not supported in MIG mode.
                (
                    metric::GPU_UTILIZATION,
                    device.utilization_rates().ok().map(|rates| rates.gpu.into()),
                ),
                (metric::GPU_MEMORY_USED, used),
                (metric::GPU_MEMORY_TOTAL, total),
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
                sample.put_if_known(metric.labelled("device", &name).with_label("gpu", &id), value);
            }
            let processes = self.or_record_limitation("a GPU's processes", processes(&device));
            for (pid, memory_bytes) in processes.into_iter().flatten() {
                self.users.push(GpuUser { pid: pid as i32, gpu: id.clone(), memory_bytes });
            }
        }
    }

    fn limitation(&self) -> Option<String> {
        self.limitation.clone()
    }

    fn gpu_users(&self) -> Vec<GpuUser> {
        self.users.clone()
    }
}
