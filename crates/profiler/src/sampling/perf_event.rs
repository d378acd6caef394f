//! Samples one thread's registers and stack, using `perf_event_open` with the software clock.
//!
//! There is one event per thread. An event that children inherit would need a buffer for every CPU,
//! and every fork in the job would copy them all.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anthill_unwind::Registers;
use nix::errno::Errno;
use nix::libc;
use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};

/// The sampling period at the start of a job, which is short so that a brief job has enough
/// samples. Neither this nor [`SLOW_PERIOD`] divides a round number, so sampling does not
/// synchronise with a program's own timers.
pub(super) const FAST_PERIOD: Duration = Duration::from_micros(10_103);
pub(super) const SLOW_PERIOD: Duration = Duration::from_micros(52_631);
/// A sample of Python costs several times as much as a native one, so Python gets a lower slow rate.
pub(super) const SLOW_PYTHON_PERIOD: Duration = Duration::from_micros(107_111);
/// How much stack each sample copies. With its registers, a sample takes just under 32 KiB.
const STACK_BYTES: u32 = 31 << 10;
/// A large buffer holds the samples of one tick at the fast rate. A small one holds two samples, and
/// must be drained as soon as one arrives.
const LARGE_BUFFER_BYTES: usize = 256 << 10;
const SMALL_BUFFER_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 8;

/// The registers that a sample holds, by their numbers in the kernel's `asm/perf_regs.h`: the first
/// three arguments of a system call, the frame pointer, the stack pointer, the instruction pointer,
/// and the link register.
#[cfg(target_arch = "aarch64")]
const REGISTERS: ([u32; 3], [u32; 3], Option<u32>) = ([0, 1, 2], [29, 31, 32], Some(30));
#[cfg(not(target_arch = "aarch64"))]
const REGISTERS: ([u32; 3], [u32; 3], Option<u32>) = ([5, 4, 3], [6, 7, 8], None);

fn register_mask() -> u64 {
    let (arguments, pointers, link) = REGISTERS;
    arguments.into_iter().chain(pointers).chain(link).map(|number| 1 << number).sum()
}

/// An event that has been opened on a thread, and takes no samples until it is enabled.
pub struct PerfEvent {
    pub descriptor: OwnedFd,
    /// Whether time in system calls and page faults is sampled too.
    pub sees_kernel: bool,
}

impl PerfEvent {
    /// Opens an event on `thread`. Falls back to user-space samples only, which is all that most
    /// kernels allow without privileges.
    pub fn open(thread: i32) -> nix::Result<Self> {
        Self::open_with(thread, true).or_else(|_| Self::open_with(thread, false))
    }

    fn open_with(thread: i32, sees_kernel: bool) -> nix::Result<Self> {
        let mut wanted = perf_event_attr { size: perf::PERF_ATTR_SIZE_VER5, ..Default::default() };
        wanted.type_ = perf::PERF_TYPE_SOFTWARE;
        wanted.config = perf::PERF_COUNT_SW_TASK_CLOCK.into();
        wanted.__bindgen_anon_1.sample_period = FAST_PERIOD.as_nanos() as u64;
        wanted.__bindgen_anon_2.wakeup_events = 1;
        wanted.sample_type = (perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER).into();
        wanted.sample_regs_user = register_mask();
        wanted.sample_stack_user = STACK_BYTES;
        wanted.set_disabled(1);
        wanted.set_comm(1);
        wanted.set_comm_exec(1);
        wanted.set_exclude_hv(1);
        wanted.set_exclude_kernel((!sees_kernel).into());
        let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the kernel reads `wanted`, and nothing else holds the descriptor that it makes.
        let descriptor = unsafe {
            let made = perf_event_open_sys::perf_event_open(&mut wanted, thread, -1, -1, flags);
            OwnedFd::from_raw_fd(Errno::result(made)?)
        };
        Ok(Self { descriptor, sees_kernel })
    }
}

/// A thread's state at one moment while it was on a CPU.
pub(super) struct CpuSample<'a> {
    pub(super) is_in_kernel: bool,
    /// The user-space registers. For a sample in the kernel, they show where the thread entered it.
    pub(super) registers: Registers,
    /// The registers that hold a system call's first three arguments, if they are known.
    pub(super) arguments: Option<[u64; 3]>,
    /// The stack, from the stack pointer up.
    pub(super) stack: &'a [u8],
}

pub(super) enum Record<'a> {
    Sample(CpuSample<'a>),
    /// The thread has called `exec`, so later samples are of another program.
    Exec,
}

/// An enabled event, with its ring buffer.
pub(super) struct PerfSampler {
    event: PerfEvent,
    /// The metadata page, which the ring buffer follows.
    mapping: NonNull<perf_event_mmap_page>,
    buffer_bytes: usize,
}

fn page_bytes() -> usize {
    procfs::page_size() as usize
}

fn map(event: &PerfEvent, buffer_bytes: usize) -> nix::Result<NonNull<perf_event_mmap_page>> {
    let rights = libc::PROT_READ | libc::PROT_WRITE;
    let length = page_bytes() + buffer_bytes;
    let descriptor = event.descriptor.as_raw_fd();
    // SAFETY: a new mapping, at an address that the kernel picks.
    let mapping = unsafe {
        libc::mmap(std::ptr::null_mut(), length, rights, libc::MAP_SHARED, descriptor, 0)
    };
    NonNull::new(Errno::result(mapping)?.cast()).ok_or(Errno::ENOMEM)
}

impl PerfSampler {
    /// Starts sampling at the fast rate. The buffer is small unless `wants_large_buffer` is set and
    /// the user's limit on locked memory allows a large one.
    pub(super) fn start(event: PerfEvent, wants_large_buffer: bool) -> nix::Result<Self> {
        let large = wants_large_buffer.then(|| map(&event, LARGE_BUFFER_BYTES).ok()).flatten();
        let (mapping, buffer_bytes) = match large {
            Some(mapping) => (mapping, LARGE_BUFFER_BYTES),
            None => (map(&event, SMALL_BUFFER_BYTES)?, SMALL_BUFFER_BYTES),
        };
        let sampler = Self { event, mapping, buffer_bytes };
        // SAFETY: this request takes only a number.
        Errno::result(unsafe { libc::ioctl(sampler.as_fd().as_raw_fd(), perf::ENABLE as _, 0) })?;
        Ok(sampler)
    }

    pub(super) fn sees_kernel(&self) -> bool {
        self.event.sees_kernel
    }

    pub(super) fn has_small_buffer(&self) -> bool {
        self.buffer_bytes == SMALL_BUFFER_BYTES
    }

    pub(super) fn set_period(&self, period: Duration) {
        let nanoseconds = period.as_nanos() as u64;
        // SAFETY: this request reads one `u64`.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), perf::PERIOD as _, &nanoseconds) };
    }

    /// Calls `on_record` for each record written since the last call, with whether it is the newest.
    /// `scratch` holds a record that wraps around the end of the buffer.
    pub(super) fn drain(&mut self, scratch: &mut Vec<u8>, mut on_record: impl FnMut(Record, bool)) {
        let page = self.mapping.as_ptr();
        // SAFETY: both are aligned, in our mapping, and shared with the kernel as atomics.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*page).data_head),
                AtomicU64::from_ptr(&raw mut (*page).data_tail),
            )
        };
        let mut at = tail.load(Ordering::Relaxed);
        let end = head.load(Ordering::Acquire);
        // The bytes from `at`, up to `length` of them or to the end of the buffer.
        let bytes = |at: u64, length: usize| {
            let start = at as usize % self.buffer_bytes;
            // SAFETY: the range lies in the buffer. It is also between the tail and the head, where
            // the kernel does not write until the tail has moved.
            unsafe {
                let first = page.byte_add(page_bytes() + start).cast::<u8>();
                std::slice::from_raw_parts(first, length.min(self.buffer_bytes - start))
            }
        };
        while at < end {
            // Records are aligned to eight bytes, so a header never wraps.
            let &[a, b, c, d, e, f, g, h] = bytes(at, HEADER_BYTES) else { break };
            let length = usize::from(u16::from_ne_bytes([g, h])).max(HEADER_BYTES);
            let mut record = bytes(at, length);
            if record.len() < length {
                scratch.clear();
                scratch.extend(record);
                scratch.extend(bytes(at + record.len() as u64, length - record.len()));
                record = scratch;
            }
            at += length as u64;
            let kind = u32::from_ne_bytes([a, b, c, d]);
            let flags = u32::from(u16::from_ne_bytes([e, f]));
            if let Some(record) = parse_record(kind, flags, &record[HEADER_BYTES..]) {
                on_record(record, at >= end);
            }
        }
        tail.store(end, Ordering::Release);
    }
}

fn parse_record(kind: u32, flags: u32, body: &[u8]) -> Option<Record<'_>> {
    if kind == perf::PERF_RECORD_COMM && flags & perf::PERF_RECORD_MISC_COMM_EXEC != 0 {
        return Some(Record::Exec);
    }
    let is_in_kernel = flags & perf::PERF_RECORD_MISC_CPUMODE_MASK == perf::PERF_RECORD_MISC_KERNEL;
    (kind == perf::PERF_RECORD_SAMPLE)
        .then(|| parse_sample(body, is_in_kernel))?
        .map(Record::Sample)
}

/// Parses a sample's words: the registers' ABI, the registers in order of number, the stack's size,
/// the stack, and the number of stack bytes that are filled.
fn parse_sample(body: &[u8], is_in_kernel: bool) -> Option<CpuSample<'_>> {
    let word = |index: usize| Some(u64::from_ne_bytes(*body.get(index * 8..)?.first_chunk()?));
    if word(0)? != u64::from(perf::PERF_SAMPLE_REGS_ABI_64) {
        return None;
    }
    let mask = register_mask();
    let register = |number: u32| word(1 + (mask & ((1 << number) - 1)).count_ones() as usize);
    let ([first, second, third], [fp, sp, ip], link) = REGISTERS;
    let registers = Registers {
        ip: register(ip)?,
        sp: register(sp)?,
        fp: register(fp),
        lr: link.and_then(register),
    };
    let arguments = Some([register(first)?, register(second)?, register(third)?]);
    let size_index = 1 + mask.count_ones() as usize;
    let filled = word(size_index + 1 + word(size_index)? as usize / 8).unwrap_or(0);
    let stack = body.get((size_index + 1) * 8..)?.get(..filled as usize)?;
    Some(CpuSample { is_in_kernel, registers, arguments, stack })
}

impl AsFd for PerfSampler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.descriptor.as_fd()
    }
}

impl Drop for PerfSampler {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.mapping.as_ptr().cast(), page_bytes() + self.buffer_bytes) };
    }
}
