//! Makes glibc return freed memory to the system.
//!
//! By default, each arena keeps the most memory that any thread ever needed from it. A collector's
//! large reads land on one thread after another, so its footprint would grow for hours with no more
//! memory in use.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use nix::libc;

/// The size from which an allocation gets its own mapping. Setting this also stops glibc from
/// raising the threshold by itself, which would let each arena keep more free memory.
const MMAP_THRESHOLD_BYTES: libc::c_int = 4 << 20;
const TRIM_THRESHOLD_BYTES: libc::c_int = 2 << 20;
/// The shortest pause between trims. Trims must be frequent, because memory that one arena has
/// freed is unavailable to the others until it is trimmed. For example, a large job array leaves
/// the queue within seconds, and the next array may well be built in another arena.
const MIN_TRIM_PAUSE: Duration = Duration::from_millis(500);
const MAX_TRIM_PAUSE: Duration = Duration::from_secs(10);
/// The pause after a trim, as a multiple of the time that the trim took. Trimming a large,
/// fragmented heap is slow.
const PAUSE_PER_TRIM_TIME: u32 = 100;

/// Tunes the allocator, and starts a thread that trims it periodically. Call this before starting
/// other threads.
pub(super) fn tune_allocator() {
    // Limit the arenas to about one for each CPU, since no more threads than that can allocate at a
    // time. glibc's default is eight for each CPU, and the threads that wait for the disk would
    // fill them all with partly used pages.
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
