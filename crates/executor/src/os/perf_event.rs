//! Opens the CPUs' performance counters.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::FromRawFd;

use nix::errno::Errno;
use perf_event_open_sys::bindings as perf;

/// Opens a `perf_event_open` counter on one CPU. A read gives the count, the time enabled and the
/// time running.
pub fn open_cpu_counter(kind: u32, event: u32, cpu: i32) -> nix::Result<File> {
    let read_format = perf::PERF_FORMAT_TOTAL_TIME_ENABLED | perf::PERF_FORMAT_TOTAL_TIME_RUNNING;
    let mut wanted = perf::perf_event_attr {
        size: perf::PERF_ATTR_SIZE_VER5,
        type_: kind,
        config: event.into(),
        read_format: read_format.into(),
        ..Default::default()
    };
    // SAFETY: the kernel reads `wanted`, and nothing else holds the descriptor that it makes.
    unsafe {
        let made = perf_event_open_sys::perf_event_open(
            &mut wanted,
            -1,
            cpu,
            -1,
            perf::PERF_FLAG_FD_CLOEXEC.into(),
        );
        Ok(File::from_raw_fd(Errno::result(made)?))
    }
}
