//! AMD's GPUs, through the files of the amdgpu driver.

use std::path::{Path, PathBuf};

use anthill_protocol::metric;
use anthill_protocol::sample::Sample;

use super::{MAX_DEVICES, Sensor, sysfs};
use crate::Gpu;

/// Each with its device's name, its id and its folder. One without a serial number goes by its slot.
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

/// HIP takes only numbers in `CUDA_VISIBLE_DEVICES`. Without the compute driver, a GPU is only a display.
pub(super) fn find(root: &Path) -> Vec<Gpu> {
    let all = devices(&root.join("sys/class/drm")).filter(|_| root.join("sys/class/kfd").exists());
    all.enumerate()
        .map(|(n, (name, ..))| Gpu { device: Path::new("/dev/dri").join(name), id: n.to_string() })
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
                // The edge, or on those that lack it, the hot spot.
                (
                    metric::GPU_TEMPERATURE,
                    monitored("temp1_input").or_else(|| monitored("temp2_input")),
                ),
            ] {
                sample.put_if_known(metric.labelled("device", &name).with("gpu", &id), value);
            }
        }
    }
}
