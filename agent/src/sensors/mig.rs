//! Lists the slices of an NVIDIA GPU that is in MIG (Multi-Instance GPU) mode.
//!
//! A slice is a compute instance within a GPU instance. A process needs three device files to use
//! it: the whole GPU's, and one capability file for each of the two instances.

#![allow(unsafe_code)]

use std::path::PathBuf;

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};

use super::MAX_DEVICES;

/// The driver's table of the capability files' minor numbers, relative to the root.
pub(super) const MINORS_FILE: &str = "proc/driver/nvidia-caps/mig-minors";
/// NVML's `NVML_DEVICE_MIG_ENABLE`.
const ENABLED: u32 = 1;

pub(super) struct Slice<'a> {
    pub(super) handle: Device<'a>,
    /// The slice's name in `CUDA_VISIBLE_DEVICES`.
    pub(super) id: String,
    /// The slice's place in its GPU, such as `gi1/ci0`.
    pub(super) place: String,
}

/// The ids of a slice's GPU instance and compute instance. `nvml-wrapper` does not wrap these calls.
fn instance_ids(slice: &Device) -> Result<(u32, u32), NvmlError> {
    let library = slice.nvml().lib();
    let get_gpu_instance = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let get_compute_instance = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut ids = (0, 0);
    // SAFETY: each call writes one number, and the handle is valid while `slice` lives.
    unsafe {
        nvml_try(get_gpu_instance(slice.handle(), &mut ids.0))?;
        nvml_try(get_compute_instance(slice.handle(), &mut ids.1))?;
    }
    Ok(ids)
}

/// Returns the GPU's slices, or `None` if it is not in MIG mode.
pub(super) fn slices<'a>(gpu: &Device<'a>, gpu_id: &str) -> Option<Vec<Slice<'a>>> {
    gpu.mig_mode().ok().filter(|mode| mode.current == ENABLED)?;
    // NVML gives the most slices that the GPU could have, and any index may be unused.
    let indexes = 0..gpu.mig_device_count().unwrap_or(0).min(MAX_DEVICES as u32);
    let slices = indexes.filter_map(|index| {
        let handle = gpu.mig_device_by_index(index).ok()?;
        let (gpu_instance, compute_instance) = instance_ids(&handle).ok()?;
        // Before R470, a slice has no UUID of its own, and CUDA names it after its GPU.
        let id = handle.uuid().ok().filter(|id| id.starts_with("MIG-"));
        let id = id.unwrap_or_else(|| format!("MIG-{gpu_id}/{gpu_instance}/{compute_instance}"));
        Some(Slice { handle, id, place: format!("gi{gpu_instance}/ci{compute_instance}") })
    });
    Some(slices.collect())
}

/// The capability files of the slice at `place` in the GPU with the minor number `gpu`. `minors` is
/// the text of [`MINORS_FILE`].
pub(super) fn capability_files(minors: &str, gpu: u32, place: &str) -> Option<Vec<PathBuf>> {
    let (gpu_instance, _) = place.split_once('/')?;
    let file = |instance: &str| {
        let name = format!("gpu{gpu}/{instance}/access ");
        let minor = minors.lines().find_map(|line| line.strip_prefix(&name))?;
        Some(format!("/dev/nvidia-caps/nvidia-cap{}", minor.trim().parse::<u32>().ok()?).into())
    };
    [gpu_instance, place].into_iter().map(file).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_needs_the_capabilities_of_both_its_instances() {
        let minors = "config 1\nmonitor 2\ngpu1/gi1/access 147\ngpu1/gi1/ci0/access 148\n\
                      gpu1/gi11/access 237\ngpu1/gi11/ci0/access 238\ngpu1/gi11/ci1/access 239\n";
        let files = ["/dev/nvidia-caps/nvidia-cap237", "/dev/nvidia-caps/nvidia-cap239"];
        assert_eq!(capability_files(minors, 1, "gi11/ci1"), Some(files.map(PathBuf::from).into()));
        assert_eq!(capability_files(minors, 0, "gi1/ci0"), None);
        assert_eq!(capability_files(minors, 1, "gi1/ci1"), None);
    }
}
