//! Reads NVIDIA GPUs through NVML, which is loaded at run time if the driver has installed it.
//!
//! A GPU is identified by its UUID, because its index, its device file's number and CUDA's number
//! for it can all differ.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use anthill_executor::containment::allocatable::GpuDevice;
use anthill_protocol::telemetry::metric::{self, Metric, SeriesKey};
use anthill_protocol::telemetry::sample::Sample;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{GpuUser, MAX_DEVICES, Sensor, mig, nvml_legacy, sysfs};

fn library() -> Result<&'static Nvml, NvmlError> {
    static LOADED: OnceLock<Nvml> = OnceLock::new();
    LOADED.get().map_or_else(|| Nvml::init().map(|nvml| LOADED.get_or_init(|| nvml)), Ok)
}

struct Gpu<'a> {
    handle: Device<'a>,
    /// The number in the name of the GPU's device file.
    minor: u32,
    id: String,
}

/// Opens each GPU, in the order of NVML's indexes.
fn open_all(nvml: &Nvml) -> impl Iterator<Item = Result<Gpu<'_>, NvmlError>> {
    (0..nvml.device_count().unwrap_or(0).min(MAX_DEVICES as u32)).map(|index| {
        let handle = nvml.device_by_index(index)?;
        Ok(Gpu { minor: handle.minor_number().unwrap_or(index), id: handle.uuid()?, handle })
    })
}

fn device_name(minor: u32) -> String {
    format!("nvidia{minor}")
}

fn series_key(metric: Metric, device: &str, id: &str) -> SeriesKey {
    metric.labelled("device", device).with_label("gpu", id)
}

/// Finds the GPUs that jobs can use. CUDA cannot use a GPU in MIG mode as a whole, so its slices
/// take its place.
pub(super) fn find(root: &Path) -> Vec<GpuDevice> {
    let minors = sysfs::text(root.join(mig::MINORS_FILE)).unwrap_or_default();
    let mut found = Vec::new();
    for Gpu { handle, minor, id } in library().into_iter().flat_map(open_all).flatten() {
        let device = Path::new("/dev").join(device_name(minor));
        let Some(slices) = mig::slices(&handle, &id) else {
            found.push(GpuDevice::new(device, id));
            continue;
        };
        for mig::Slice { id, place, .. } in slices {
            let capabilities = mig::capability_files(&minors, minor, &place).unwrap_or_default();
            if capabilities.is_empty() || !capabilities.iter().all(|file| file.exists()) {
                tracing::warn!(
                    slice = id,
                    "a MIG slice lacks its files in /dev/nvidia-caps, so only \
                     CUDA_VISIBLE_DEVICES keeps other jobs off it"
                );
            }
            found.push(GpuDevice { device: device.clone(), id, capabilities });
        }
    }
    found
}

#[derive(Default)]
pub(super) struct Nvidia {
    users: Vec<GpuUser>,
    limitation: Option<String>,
    /// The UUID of each GPU that has been seen, by its minor number. NVML cannot name a GPU that
    /// has fallen off the bus.
    seen: BTreeMap<u32, String>,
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

    /// Reads the memory and the processes of a whole GPU or of a slice.
    fn read_use(&mut self, handle: &Device, name: &str, id: &str, sample: &mut Sample) {
        let (used, total) = self.or_record_limitation("a GPU's memory", memory(handle)).unzip();
        sample.put_if_known(series_key(metric::GPU_MEMORY_USED, name, id), used);
        sample.put_if_known(series_key(metric::GPU_MEMORY_TOTAL, name, id), total);
        let processes = self.or_record_limitation("a GPU's processes", processes(handle));
        for (pid, memory_bytes) in processes.into_iter().flatten() {
            self.users.push(GpuUser { pid: pid as i32, gpu: id.into(), memory_bytes });
        }
    }

    /// Reads one GPU, and returns false if it has fallen off the bus.
    fn read_gpu(&mut self, Gpu { handle, minor, id }: &Gpu, sample: &mut Sample) -> bool {
        // NVML may answer from its cache which GPU this is, but must ask the GPU for a reading.
        let degrees = handle.temperature(TemperatureSensor::Gpu);
        if matches!(degrees, Err(NvmlError::GpuLost)) {
            return false;
        }
        let name = device_name(*minor);
        for (metric, value) in [
            // Utilization is not supported in MIG mode.
            (
                metric::GPU_UTILIZATION,
                handle.utilization_rates().ok().map(|rates| rates.gpu.into()),
            ),
            (metric::GPU_POWER, handle.power_usage().ok().map(u64::from)),
            (metric::GPU_TEMPERATURE, degrees.ok().map(|degrees| u64::from(degrees) * 1000)),
            (
                metric::GPU_ECC_UNCORRECTED,
                handle.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok(),
            ),
        ] {
            sample.put_if_known(series_key(metric, &name, id), value);
        }
        // The slices' memory replaces the GPU's, so that a sum counts each byte once.
        let slices = mig::slices(handle, id).unwrap_or_default();
        for slice in &slices {
            self.read_use(&slice.handle, &format!("{name}/{}", slice.place), &slice.id, sample);
        }
        if slices.is_empty() {
            self.read_use(handle, &name, id, sample);
        }
        true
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
        let mut opened = Vec::new();
        let mut working = Vec::new();
        let mut failed_indexes = Vec::new();
        for (index, gpu) in open_all(nvml).enumerate() {
            match gpu {
                Ok(gpu) => {
                    opened.push(gpu.minor);
                    if self.read_gpu(&gpu, sample) {
                        working.push(gpu.minor);
                    }
                    self.seen.insert(gpu.minor, gpu.id);
                }
                // Some drivers answer `Unknown` for a GPU that has fallen off the bus.
                Err(NvmlError::GpuLost | NvmlError::Unknown) => failed_indexes.push(index),
                Err(error) => _ = self.or_record_limitation::<()>("a GPU", Err(error)),
            }
        }
        for (minor, id) in &self.seen {
            let is_lost = !working.contains(minor);
            sample.put(series_key(metric::GPU_LOST, &device_name(*minor), id), is_lost.into());
        }
        // A GPU that was lost before the agent started is known only by its index.
        let named = self.seen.keys().filter(|minor| !opened.contains(minor)).count();
        for index in failed_indexes.into_iter().skip(named) {
            sample.put(metric::GPU_LOST.labelled("device", format!("index{index}")), 1);
        }
    }

    fn limitation(&self) -> Option<String> {
        self.limitation.clone()
    }

    fn gpu_users(&self) -> Vec<GpuUser> {
        self.users.clone()
    }
}
