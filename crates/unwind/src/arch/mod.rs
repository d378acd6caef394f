//! What differs between processors: their registers, and the few instructions that are decoded.

#[cfg(not(target_arch = "x86_64"))]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::ops::Range;

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::*;

pub(crate) const IS_SUPPORTED: bool = cfg!(all(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_endian = "little",
    target_pointer_width = "64"
));

/// The registers from which unwinding starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    /// The frame pointer, which `/proc` does not give for a blocked thread.
    pub fp: Option<u64>,
    /// The link register of aarch64.
    pub lr: Option<u64>,
}

/// The bytes of code before a return address, which hold the call.
pub(crate) type CallBytes = [u8; 8];

/// How likely it is that some code leads to a given function.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Impossible,
    /// The code may jump to some other function, which might jump on.
    Unlikely,
    /// The code calls or jumps through a pointer.
    Possible,
    Certain,
}

/// How likely it is that the function at `own` reaches `target` by a jump to `destination`.
fn reach_of_jump(destination: u64, own: &Range<u64>, target: &Range<u64>) -> Reach {
    // A longer jump than this is ignored. Bytes that only look like a jump mostly give a distance
    // that is greater than any module's size.
    const MAX_DISTANCE: u64 = 256 << 20;
    if target.contains(&destination) {
        Reach::Certain
    } else if own.contains(&destination) || destination.abs_diff(own.start) > MAX_DISTANCE {
        Reach::Impossible
    } else {
        Reach::Unlikely
    }
}
