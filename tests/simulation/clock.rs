//! The wall clock, randomness and `fsync`, replaced beneath every library at once.
//!
//! A program's own definition of a C function wins over the C library's. Threads other than the
//! simulation's get the real calls.

#![allow(unsafe_code)]

use std::cell::Cell;

use nix::libc::{self, c_int, c_uint, c_void, clockid_t, timespec};

thread_local! {
    static WALL_MS: Cell<Option<i64>> = const { Cell::new(None) };
    static RANDOM: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(crate) fn set_wall(ms: i64) {
    WALL_MS.set(Some(ms));
}

/// Hash maps, ids and tokio's choices among ready branches all draw on this.
pub(crate) fn seed_randomness(seed: u64) {
    RANDOM.set(Some(seed));
    fastrand::seed(seed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let Some(ms) = WALL_MS.get().filter(|_| clock == libc::CLOCK_REALTIME) else {
        // SAFETY: this is the call that the caller meant, with its own arguments.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    };
    // SAFETY: the caller gives a place for the time.
    unsafe { time.write(timespec { tv_sec: ms / 1000, tv_nsec: ms % 1000 * 1_000_000 }) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(bytes: *mut c_void, length: usize, flags: c_uint) -> isize {
    let Some(seed) = RANDOM.get().filter(|_| length > 0) else {
        // SAFETY: this is the call that the caller meant, with its own arguments.
        return unsafe { libc::syscall(libc::SYS_getrandom, bytes, length, flags) } as isize;
    };
    let mut random = fastrand::Rng::with_seed(seed);
    for offset in 0..length {
        // SAFETY: the caller gives a place for `length` bytes.
        unsafe { bytes.cast::<u8>().add(offset).write(random.u8(..)) };
    }
    RANDOM.set(Some(random.u64(..)));
    length as isize
}

// A crash here kills a process and not its machine, so waiting for the disk would change nothing.
#[unsafe(no_mangle)]
extern "C" fn fsync(_: c_int) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(_: c_int) -> c_int {
    0
}
