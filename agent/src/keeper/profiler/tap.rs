//! Samples of one thread's instruction pointer, from `perf_event_open` on the software clock.
//!
//! An event that children inherited would need a buffer for every CPU, and would make each fork of
//! the job copy them all.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};

/// Enough, as a rule, to get past the C library's frames to whoever called it.
const STACK_BYTES: u32 = 512;
const BUFFER_BYTES: usize = 32 << 10;

pub(super) struct Sample<'a> {
    pub(super) is_in_kernel: bool,
    /// Where the thread was in its own code, or where it entered the kernel.
    pub(super) address: u64,
    /// From the top.
    pub(super) stack: &'a [u64],
}

pub(super) struct Tap {
    event: OwnedFd,
    /// A page of heads and tails, and then the ring.
    mapping: NonNull<perf_event_mmap_page>,
    pub(super) sees_kernel: bool,
    /// The period field of a sample is no substitute: for a software clock, the kernel leaves it
    /// at its first value.
    period: Duration,
}

/// Of the first page, and of the ring.
fn sizes() -> (usize, usize) {
    let page = procfs::page_size() as usize;
    (page, BUFFER_BYTES.max(page))
}

impl Tap {
    /// Without privileges, most kernels allow only samples outside themselves.
    pub(super) fn open(thread: i32, period: Duration) -> nix::Result<Self> {
        Self::open_with(thread, period, true).or_else(|_| Self::open_with(thread, period, false))
    }

    fn open_with(thread: i32, period: Duration, sees_kernel: bool) -> nix::Result<Self> {
        let mut wanted = perf_event_attr { size: perf::PERF_ATTR_SIZE_VER5, ..Default::default() };
        (wanted.type_, wanted.config) =
            (perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_TASK_CLOCK.into());
        wanted.__bindgen_anon_1.sample_period = period.as_nanos() as u64;
        // A chain of one is the user's instruction pointer, on any architecture.
        wanted.sample_type = (perf::PERF_SAMPLE_CALLCHAIN | perf::PERF_SAMPLE_STACK_USER).into();
        (wanted.sample_max_stack, wanted.sample_stack_user) = (1, STACK_BYTES);
        wanted.set_exclude_callchain_kernel(1);
        wanted.set_exclude_hv(1);
        wanted.set_exclude_kernel((!sees_kernel).into());
        let (flags, (page, ring)) = (perf::PERF_FLAG_FD_CLOEXEC.into(), sizes());
        // SAFETY: the kernel reads `wanted`, and nothing else holds the descriptor that it makes.
        let event = unsafe {
            let made = perf_event_open_sys::perf_event_open(&mut wanted, thread, -1, -1, flags);
            OwnedFd::from_raw_fd(Errno::result(made)?)
        };
        let (rights, nowhere) = (libc::PROT_READ | libc::PROT_WRITE, std::ptr::null_mut());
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

    /// Gives `take` the samples that have come since the last call.
    pub(super) fn drain(&mut self, mut take: impl FnMut(Sample)) {
        let (first, (page, ring)) = (self.mapping.as_ptr(), sizes());
        // SAFETY: both are aligned, in our mapping, and shared with the kernel as atomics.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*first).data_head),
                AtomicU64::from_ptr(&raw mut (*first).data_tail),
            )
        };
        let (start, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        // SAFETY: records are aligned to eight bytes and lie in the ring. The kernel leaves those
        // between the tail and the head alone.
        let word =
            |at: u64| unsafe { first.byte_add(page + at as usize % ring).cast::<u64>().read() };
        let words: Vec<u64> = (start..end).step_by(8).map(word).collect();
        tail.store(end, Ordering::Release);

        let mut rest = &words[..];
        while let Some(header) = rest.first() {
            let [a, b, c, d, e, f, g, h] = header.to_ne_bytes();
            let (kind, mode) = (u32::from_ne_bytes([a, b, c, d]), u16::from_ne_bytes([e, f]));
            let length = usize::from(u16::from_ne_bytes([g, h]) / 8).max(1);
            let Some((record, later)) = rest.split_at_checked(length) else { return };
            let is_in_kernel = u32::from(mode) & perf::PERF_RECORD_MISC_CPUMODE_MASK
                == perf::PERF_RECORD_MISC_KERNEL;
            sample(&record[1..], is_in_kernel)
                .filter(|_| kind == perf::PERF_RECORD_SAMPLE)
                .map(&mut take);
            rest = later;
        }
    }
}

/// A chain with its length, and a stack between its size and how much of it is filled.
fn sample(words: &[u64], is_in_kernel: bool) -> Option<Sample<'_>> {
    let [length, rest @ ..] = words else { return None };
    let (chain, rest) = rest.split_at_checked(*length as usize)?;
    let address = chain.iter().copied().find(|&entry| entry < perf::PERF_CONTEXT_MAX).unwrap_or(0);
    let stack = match rest {
        [_, stack @ .., filled] => &stack[..stack.len().min(*filled as usize / 8)],
        _ => &[],
    };
    Some(Sample { is_in_kernel, address, stack })
}

impl Drop for Tap {
    fn drop(&mut self) {
        let (page, ring) = sizes();
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.mapping.as_ptr().cast(), page + ring) };
    }
}
