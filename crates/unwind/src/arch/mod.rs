//! What differs between processors: their registers, and the few instructions that are decoded.

#[cfg(not(target_arch = "x86_64"))]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Jump {
    Direct,
    Indirect,
}
