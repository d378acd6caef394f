//! The wall clock, randomness and `fsync`, replaced beneath every library at once.
//!
//! A program's own definition of a C function wins over the C library's. Threads other than the
//! simulation's get the real calls.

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

/// Hash maps, ids, keys and tokio's choices among ready branches all draw on this.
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
    // SAFETY: this is the call that the caller meant, with its own arguments.
    unsafe { libc::syscall(libc::SYS_getrandom, bytes, length, flags) as isize }
}

type Syscall = unsafe extern "C" fn(c_long, usize, usize, usize, usize, usize, usize) -> c_long;

/// ring asks for its keys this way. On Linux, a variadic call passes integers as this one takes them.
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
    // Not a `OnceLock`, whose waiting would come back here.
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    let Some(seed) = RANDOM.get().filter(|_| number == libc::SYS_getrandom) else {
        if REAL.load(Ordering::Relaxed).is_null() {
            // SAFETY: the name ends with a zero.
            REAL.store(
                unsafe { libc::dlsym(libc::RTLD_NEXT, c"syscall".as_ptr()) },
                Ordering::Relaxed,
            );
        }
        // SAFETY: it is the C library's function, which gets the caller's own arguments.
        return unsafe {
            transmute::<*mut c_void, Syscall>(REAL.load(Ordering::Relaxed))(
                number, a, b, c, d, e, f,
            )
        };
    };
    let mut random = fastrand::Rng::with_seed(seed);
    for place in a..a + b {
        // SAFETY: the caller gives a place for so many bytes.
        unsafe { (place as *mut u8).write(random.u8(..)) };
    }
    RANDOM.set(Some(random.u64(..)));
    b as c_long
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
