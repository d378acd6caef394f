//! Makes glibc return freed memory to the system.
//!
//! By default, each arena keeps the most memory that any thread ever needed from it. A collector's
//! large reads land on one thread after another, so its footprint would grow for hours with no more
//! memory in use.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use nix::libc;

/// Allocations of this size or more get their own mapping. Setting this also stops glibc from
/// raising the threshold, and with it the free memory that an arena may keep at its end.
const MMAP_THRESHOLD_BYTES: libc::c_int = 4 << 20;
const TRIM_THRESHOLD_BYTES: libc::c_int = 2 << 20;
/// The shortest pause between trims. Memory that one arena has freed is unavailable to the others
/// until it is trimmed. A large array takes seconds to leave the queue, and the next may well be
/// built in another arena.
const MIN_TRIM_PAUSE: Duration = Duration::from_millis(500);
const MAX_TRIM_PAUSE: Duration = Duration::from_secs(10);
/// A trim of a large, fragmented heap is slow, so the pause is this many times as long as it took.
const PAUSE_PER_TRIM_TIME: u32 = 100;

/// Tunes the allocator, and starts a thread that trims it periodically. Call this before starting
/// other threads.
pub(super) fn tune_allocator() {
    // glibc allows eight arenas for each CPU. The threads that wait for the disk would fill them
    // all with partly used pages, though only one thread for each CPU can allocate at a time.
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let arenas = libc::c_int::try_from(cpus.max(2)).unwrap_or(libc::c_int::MAX);
    // SAFETY: these calls only tune the allocator, and no other thread is using it yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, arenas);
        libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES);
    }
    std::thread::spawn(|| {
        loop {
            let since = Instant::now();
            // SAFETY: `malloc_trim` takes each arena's lock, and releases only free pages.
            unsafe { libc::malloc_trim(0) };
            let pause = since.elapsed() * PAUSE_PER_TRIM_TIME;
            std::thread::sleep(pause.clamp(MIN_TRIM_PAUSE, MAX_TRIM_PAUSE));
        }
    });
}
