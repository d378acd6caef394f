//! Reads AMD GPUs through the amdgpu driver's sysfs files.

use std::path::{Path, PathBuf};

use anthill_executor::containment::allocatable::GpuDevice;
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::Sample;

use super::{MAX_DEVICES, Sensor, sysfs};

/// Lists each GPU's device name, id and sysfs directory. A GPU with no serial number is identified
/// by its PCI slot.
fn devices(drm: &Path) -> impl Iterator<Item = (String, String, PathBuf)> + use<> {
    let found = sysfs::entries(drm, "renderD").into_iter().filter_map(|(name, dir)| {
        let dir =
            Some(dir.join("device")).filter(|dir| dir.join("mem_info_vram_total").exists())?;
        let serial = sysfs::text(dir.join("unique_id")).map(|id| format!("GPU-{id}"));
        let id =
            serial.or_else(|| Some(dir.canonicalize().ok()?.file_name()?.to_str()?.to_owned()))?;
        Some((name, id, dir))
    });
    found.take(MAX_DEVICES)
}

/// Finds the GPUs that jobs can use, which needs the compute driver (kfd). Their ids are indices,
/// because HIP accepts only numbers in `CUDA_VISIBLE_DEVICES`.
pub(super) fn find(root: &Path) -> Vec<GpuDevice> {
    let all = devices(&root.join("sys/class/drm")).filter(|_| root.join("sys/class/kfd").exists());
    all.enumerate()
        .map(|(n, (name, ..))| GpuDevice::new(Path::new("/dev/dri").join(name), n.to_string()))
        .collect()
}

pub(super) struct Amd(PathBuf);

impl Amd {
    pub(super) fn new(root: &Path) -> Self {
        Self(root.join("sys/class/drm"))
    }
}

impl Sensor for Amd {
    fn read(&mut self, sample: &mut Sample) {
        for (name, id, dir) in devices(&self.0) {
            let monitor = sysfs::entries(dir.join("hwmon"), "hwmon").pop().map(|(_, dir)| dir);
            let monitored = |file: &str| sysfs::count(monitor.as_ref()?.join(file));
            let microwatts = monitored("power1_average").or_else(|| monitored("power1_input"));
            for (metric, value) in [
                (metric::GPU_UTILIZATION, sysfs::count(dir.join("gpu_busy_percent"))),
                (metric::GPU_MEMORY_USED, sysfs::count(dir.join("mem_info_vram_used"))),
                (metric::GPU_MEMORY_TOTAL, sysfs::count(dir.join("mem_info_vram_total"))),
                (metric::GPU_POWER, microwatts.map(|power| power / 1000)),
                // Use the edge temperature, or the hot spot on GPUs that lack it.
                (
                    metric::GPU_TEMPERATURE,
                    monitored("temp1_input").or_else(|| monitored("temp2_input")),
                ),
            ] {
                sample.put_if_known(metric.labelled("device", &name).with_label("gpu", &id), value);
            }
        }
    }
}
