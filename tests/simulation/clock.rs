//! Replaces the wall clock, randomness and `fsync` for every library at once.
//!
//! A program's own definition of a C function takes precedence over the C library's. Threads other
//! than the simulation's get the real clock and randomness.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::transmute;
use std::sync::atomic::{AtomicPtr, Ordering};

use nix::libc::{self, c_int, c_long, c_uint, c_void, clockid_t, timespec};

thread_local! {
    static WALL_MS: Cell<Option<i64>> = const { Cell::new(None) };
    static RANDOM: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(crate) fn set_wall(ms: i64) {
    WALL_MS.set(Some(ms));
}

/// Seeds the randomness behind hash maps, ids, keys and tokio's choice among ready branches.
pub(crate) fn seed_randomness(seed: u64) {
    RANDOM.set(Some(seed));
    fastrand::seed(seed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let Some(ms) = WALL_MS.get().filter(|_| clock == libc::CLOCK_REALTIME) else {
        // SAFETY: this forwards the caller's own arguments to the real system call.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    };
    // SAFETY: the caller passes a pointer that is valid for writing a `timespec`.
    unsafe { time.write(timespec { tv_sec: ms / 1000, tv_nsec: ms % 1000 * 1_000_000 }) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(bytes: *mut c_void, length: usize, flags: c_uint) -> isize {
    // SAFETY: this forwards the caller's own arguments to the real system call.
    unsafe { libc::syscall(libc::SYS_getrandom, bytes, length, flags) as isize }
}

type Syscall = unsafe extern "C" fn(c_long, usize, usize, usize, usize, usize, usize) -> c_long;

/// Intercepts `getrandom` made through `syscall`, which is how ring gets its keys. On Linux, a
/// variadic call passes integers in the same way as this signature.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // A `OnceLock` would not work here, because waiting on it calls `syscall` again.
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    let Some(seed) = RANDOM.get().filter(|_| number == libc::SYS_getrandom) else {
        if REAL.load(Ordering::Relaxed).is_null() {
            // SAFETY: the name is NUL-terminated.
            REAL.store(
                unsafe { libc::dlsym(libc::RTLD_NEXT, c"syscall".as_ptr()) },
                Ordering::Relaxed,
            );
        }
        // SAFETY: the pointer is the C library's `syscall`, which gets the caller's own arguments.
        return unsafe {
            transmute::<*mut c_void, Syscall>(REAL.load(Ordering::Relaxed))(
                number, a, b, c, d, e, f,
            )
        };
    };
    let mut random = fastrand::Rng::with_seed(seed);
    for place in a..a + b {
        // SAFETY: the caller passes a buffer of `b` bytes at address `a`.
        unsafe { (place as *mut u8).write(random.u8(..)) };
    }
    RANDOM.set(Some(random.u64(..)));
    b as c_long
}

// A simulated crash kills a process but not its machine, so waiting for the disk would change
// nothing.
#[unsafe(no_mangle)]
extern "C" fn fsync(_: c_int) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(_: c_int) -> c_int {
    0
}
