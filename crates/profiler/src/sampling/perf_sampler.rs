//! Samples one thread's instruction pointer, using `perf_event_open` with the software clock.
//!
//! There is one event per thread. An event that children inherit would need a buffer for every CPU,
//! and every fork in the job would copy them all.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};

/// How much stack each sample copies. This is usually enough to get past the C library's frames to
/// their caller.
const STACK_BYTES: u32 = 512;
const BUFFER_BYTES: usize = 32 << 10;

pub(super) struct StackSample<'a> {
    pub(super) is_in_kernel: bool,
    /// The user-space instruction pointer. For a sample in the kernel, this is where the thread
    /// entered it.
    pub(super) address: u64,
    /// The words on the user stack, starting from the top.
    pub(super) stack: &'a [u64],
}

pub(super) struct PerfSampler {
    event: OwnedFd,
    /// The metadata page, which the ring buffer follows.
    mapping: NonNull<perf_event_mmap_page>,
    pub(super) sees_kernel: bool,
    /// The current sampling period. A sample's own period field is no substitute: for a software
    /// clock, the kernel leaves it at its first value.
    period: Duration,
}

/// The sizes of the metadata page and of the ring buffer.
fn sizes() -> (usize, usize) {
    let page = procfs::page_size() as usize;
    (page, BUFFER_BYTES.max(page))
}

impl PerfSampler {
    /// Starts sampling `thread`. Falls back to user-space samples only, which is all that most
    /// kernels allow without privileges.
    pub(super) fn open(thread: i32, period: Duration) -> nix::Result<Self> {
        Self::open_with(thread, period, true).or_else(|_| Self::open_with(thread, period, false))
    }

    fn open_with(thread: i32, period: Duration, sees_kernel: bool) -> nix::Result<Self> {
        let mut wanted = perf_event_attr { size: perf::PERF_ATTR_SIZE_VER5, ..Default::default() };
        wanted.type_ = perf::PERF_TYPE_SOFTWARE;
        wanted.config = perf::PERF_COUNT_SW_TASK_CLOCK.into();
        wanted.__bindgen_anon_1.sample_period = period.as_nanos() as u64;
        // A call chain of length one yields the user-space instruction pointer on any architecture.
        wanted.sample_type = (perf::PERF_SAMPLE_CALLCHAIN | perf::PERF_SAMPLE_STACK_USER).into();
        wanted.sample_max_stack = 1;
        wanted.sample_stack_user = STACK_BYTES;
        wanted.set_exclude_callchain_kernel(1);
        wanted.set_exclude_hv(1);
        wanted.set_exclude_kernel((!sees_kernel).into());
        let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
        let (page, ring) = sizes();
        // SAFETY: the kernel reads `wanted`, and nothing else holds the descriptor that it makes.
        let event = unsafe {
            let made = perf_event_open_sys::perf_event_open(&mut wanted, thread, -1, -1, flags);
            OwnedFd::from_raw_fd(Errno::result(made)?)
        };
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let nowhere = std::ptr::null_mut();
        // SAFETY: a new mapping, at an address that the kernel picks.
        let mapping = unsafe {
            libc::mmap(nowhere, page + ring, rights, libc::MAP_SHARED, event.as_raw_fd(), 0)
        };
        let mapping = NonNull::new(Errno::result(mapping)?.cast()).ok_or(Errno::ENOMEM)?;
        Ok(Self { event, mapping, sees_kernel, period })
    }

    pub(super) fn period(&self) -> Duration {
        self.period
    }

    pub(super) fn set_period(&mut self, period: Duration) {
        let nanoseconds = period.as_nanos() as u64;
        // SAFETY: this request reads one `u64`.
        if unsafe { libc::ioctl(self.event.as_raw_fd(), perf::PERIOD as _, &nanoseconds) } == 0 {
            self.period = period;
        }
    }

    /// Calls `on_sample` for each sample taken since the last call.
    pub(super) fn drain(&mut self, mut on_sample: impl FnMut(StackSample)) {
        let first = self.mapping.as_ptr();
        let (page, ring) = sizes();
        // SAFETY: both are aligned, in our mapping, and shared with the kernel as atomics.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*first).data_head),
                AtomicU64::from_ptr(&raw mut (*first).data_tail),
            )
        };
        let start = tail.load(Ordering::Relaxed);
        let end = head.load(Ordering::Acquire);
        // SAFETY: records are aligned to eight bytes and lie in the ring. The kernel leaves those
        // between the tail and the head alone.
        let word =
            |at: u64| unsafe { first.byte_add(page + at as usize % ring).cast::<u64>().read() };
        let words: Vec<u64> = (start..end).step_by(8).map(word).collect();
        tail.store(end, Ordering::Release);

        let mut rest = &words[..];
        while let Some(header) = rest.first() {
            let [a, b, c, d, e, f, g, h] = header.to_ne_bytes();
            let kind = u32::from_ne_bytes([a, b, c, d]);
            let mode = u16::from_ne_bytes([e, f]);
            let length = usize::from(u16::from_ne_bytes([g, h]) / 8).max(1);
            let Some((record, later)) = rest.split_at_checked(length) else { return };
            let is_in_kernel = u32::from(mode) & perf::PERF_RECORD_MISC_CPUMODE_MASK
                == perf::PERF_RECORD_MISC_KERNEL;
            parse_sample(&record[1..], is_in_kernel)
                .filter(|_| kind == perf::PERF_RECORD_SAMPLE)
                .map(&mut on_sample);
            rest = later;
        }
    }
}

/// Parses a sample record: the call chain's length, the chain, the stack's size, the stack, and the
/// number of stack bytes that are filled.
fn parse_sample(words: &[u64], is_in_kernel: bool) -> Option<StackSample<'_>> {
    let [length, rest @ ..] = words else { return None };
    let (chain, rest) = rest.split_at_checked(*length as usize)?;
    let address = chain.iter().copied().find(|&entry| entry < perf::PERF_CONTEXT_MAX).unwrap_or(0);
    let stack = match rest {
        [_, stack @ .., filled] => &stack[..stack.len().min(*filled as usize / 8)],
        _ => &[],
    };
    Some(StackSample { is_in_kernel, address, stack })
}

impl Drop for PerfSampler {
    fn drop(&mut self) {
        let (page, ring) = sizes();
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.mapping.as_ptr().cast(), page + ring) };
    }
}
