//! The first versions of two NVML calls, which every driver has and `nvml-wrapper` does not wrap.
//! Drivers before R510 lack the versions that it uses.

#![allow(unsafe_code)]

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try, nvml_try_count};

/// The extra entries in the buffer for a GPU's processes. More may start between the call that
/// counts them and the call that lists them.
const SPARE_PROCESSES: u32 = 8;
/// NVML's `NVML_VALUE_NOT_AVAILABLE`.
const NOT_AVAILABLE: u64 = u64::MAX;

/// Used and total bytes. Here, used memory includes what the driver reserves.
pub(super) fn memory(device: &Device) -> Result<(u64, u64), NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    // SAFETY: the structure holds only numbers, and the handle is valid while `device` lives.
    let memory = unsafe {
        let mut memory = std::mem::zeroed();
        nvml_try(call(device.handle(), &mut memory))?;
        memory
    };
    Ok((memory.used, memory.total))
}

/// The pid of each compute process, with its bytes on the GPU if they are known.
pub(super) fn processes(device: &Device) -> Result<Vec<(u32, Option<u64>)>, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetComputeRunningProcesses.as_ref())?;
    let mut count = 0;
    // SAFETY: with a count of zero, NVML writes only the count.
    nvml_try_count(unsafe { call(device.handle(), &mut count, std::ptr::null_mut()) })?;
    count += SPARE_PROCESSES;
    // SAFETY: the entries hold only numbers, and NVML writes at most `count` of them.
    let entries = unsafe {
        let mut entries = vec![std::mem::zeroed(); count as usize];
        nvml_try(call(device.handle(), &mut count, entries.as_mut_ptr()))?;
        entries
    };
    let filled = entries.iter().take(count as usize);
    Ok(filled
        .map(|entry| (entry.pid, Some(entry.usedGpuMemory).filter(|&n| n != NOT_AVAILABLE)))
        .collect())
}
