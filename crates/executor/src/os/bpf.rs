//! Loads the BPF program that keeps a job from opening other jobs' devices.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::libc;

/// Attaches a BPF program that the kernel consults whenever a process in the v2 cgroup opens a
/// device.
pub(crate) fn filter_devices(cgroup: &File, program: &[[u8; 8]]) -> io::Result<()> {
    const PROG_LOAD: u32 = 5;
    const PROG_ATTACH: u32 = 8;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    /// The attach flag that keeps the programs of parent cgroups, such as systemd's, in effect.
    const ALLOW_MULTI: u32 = 2;
    /// The start of `union bpf_attr`. The kernel treats the rest as zero.
    #[repr(C)]
    struct Load(u32, u32, u64, u64);

    let instructions = program.as_ptr() as u64;
    let licence = c"".as_ptr() as u64;
    let load = Load(TYPE_CGROUP_DEVICE, program.len() as u32, instructions, licence);
    // SAFETY: the kernel only reads `load` and what it points to, which outlive the call.
    let loaded = Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_LOAD, &load, size_of_val(&load))
    })?;
    // SAFETY: the kernel has just made this descriptor, and nothing else holds it.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as RawFd) };
    let attach =
        [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the kernel only reads `attach`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_ATTACH, &attach, size_of_val(&attach))
    })?;
    Ok(())
}
