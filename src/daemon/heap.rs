//! Has glibc give freed memory back.
//!
//! Left alone, each of its arenas keeps the most that any thread ever needed of it. A collector's
//! large reads land on one thread after another, so it would grow for hours with no more in use.

#![allow(unsafe_code)]

use std::time::Duration;

use nix::libc;

/// Setting this also stops glibc from raising it, and with it what an arena may keep at its end.
const MAPPED_APART_BYTES: libc::c_int = 4 << 20;
const KEPT_AT_THE_END_BYTES: libc::c_int = 2 << 20;
const TRIM_EVERY: Duration = Duration::from_secs(10);

/// For before there are other threads.
pub(super) fn keep_lean() {
    // SAFETY: these only tune the allocator, and nothing else is using it yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, MAPPED_APART_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_AT_THE_END_BYTES);
    }
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(TRIM_EVERY);
            // SAFETY: it takes each arena's lock, and releases only pages that are free.
            unsafe { libc::malloc_trim(0) };
        }
    });
}
