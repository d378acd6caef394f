//! Chooses how each running thread is sampled, and wakes the profiler for samples that cannot wait.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anthill_unwind::{Interrupted, Interrupter};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rustc_hash::FxHashSet;

use super::inspector::Inspector;
use super::observer::Image;
use super::perf_event::PerfSampler;
use super::thread::{Sampling, Thread};
use crate::process::tree;

/// The most threads that have a perf event. Further ones are sampled with `ptrace`.
pub(super) const MAX_EVENTS: usize = 1024;
/// The most events that get a large buffer.
pub(super) const MAX_LARGE_BUFFERS: usize = 128;
/// How long a tick waits for the threads that it has interrupted.
const INTERRUPT_TIMEOUT: Duration = Duration::from_millis(2);

pub(super) enum Wakeup {
    Sample {
        pid: i32,
        tid: i32,
    },
    Exit {
        pid: i32,
    },
    /// The descriptor that was given to [`CpuSamplers::wake_on`] is readable.
    Descriptor,
}

pub(super) struct CpuSamplers {
    /// The perf events whose samples must be handled at once, and the other descriptors that wake
    /// the profiler.
    epoll: Epoll,
    in_epoll: FxHashSet<i32>,
    pub(super) events: usize,
    /// Whether new events start at the fast rate.
    pub(super) is_fast: bool,
    has_opened_event: bool,
    /// Why `perf_event_open` last failed.
    refusal: Option<Errno>,
    pub(super) interrupter: Interrupter,
    cannot_interrupt: bool,
}

fn packed_ids(pid: i32, tid: i32) -> u64 {
    u64::from(pid.unsigned_abs()) << 32 | u64::from(tid.unsigned_abs())
}

impl CpuSamplers {
    pub(super) fn new() -> nix::Result<Self> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            in_epoll: FxHashSet::default(),
            events: 0,
            is_fast: true,
            has_opened_event: false,
            refusal: None,
            interrupter: Interrupter::default(),
            cannot_interrupt: false,
        })
    }

    fn open(&mut self, inspector: &mut dyn Inspector, tid: i32) -> Sampling {
        if self.events == MAX_EVENTS {
            return Sampling::Ptrace;
        }
        let wants_large_buffer = self.events < MAX_LARGE_BUFFERS;
        match inspector.open_event(tid).and_then(|it| PerfSampler::start(it, wants_large_buffer)) {
            Ok(sampler) => {
                self.events += 1;
                self.has_opened_event = true;
                Sampling::Perf(sampler)
            }
            Err(Errno::ESRCH) => Sampling::NotStarted,
            Err(error) => {
                self.refusal = Some(error);
                Sampling::Ptrace
            }
        }
    }

    /// Starts sampling the thread once it has used enough CPU time. If the thread is running and
    /// has no perf event, requests a sample with `ptrace`.
    pub(super) fn sample(
        &mut self,
        inspector: &mut dyn Inspector,
        image: &Image,
        thread: &mut Thread,
    ) {
        if matches!(thread.sampling, Sampling::NotStarted) && thread.deserves_sampling() {
            let sampling = self.open(inspector, thread.tid);
            thread.start_sampling(image.pid, sampling);
            if !self.is_fast {
                thread.slow_down(image);
            }
        }
        if matches!(thread.sampling, Sampling::Ptrace) && thread.is_running() {
            self.cannot_interrupt |=
                self.interrupter.request(image.pid, thread.tid) == Err(Errno::ENOTSUP);
        }
    }

    /// Returns the next sample taken with `ptrace`, waiting until at most [`INTERRUPT_TIMEOUT`]
    /// after `since`.
    pub(super) fn next_interrupted(&mut self, since: Instant) -> Option<Interrupted> {
        self.interrupter.collect(INTERRUPT_TIMEOUT.saturating_sub(since.elapsed()))
    }

    /// Adds the thread's event to those that wake the profiler, or removes it.
    pub(super) fn update_wakeups(&mut self, image: &Image, thread: &Thread) {
        let Sampling::Perf(sampler) = &thread.sampling else { return };
        if !thread.needs_prompt_drain(image) {
            if self.in_epoll.remove(&thread.tid) {
                let _ = self.epoll.delete(sampler);
            }
        } else if self.in_epoll.insert(thread.tid) {
            // Use edge triggering, so that a thread's end is reported only once. Its event stays
            // ready from then on.
            let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
            let ids = packed_ids(image.pid, thread.tid);
            let _ = self.epoll.add(sampler, EpollEvent::new(flags, ids));
        }
    }

    /// Makes [`Self::wait`] return when `descriptor` is readable.
    pub(super) fn wake_on(&self, descriptor: BorrowedFd) -> nix::Result<()> {
        self.epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))
    }

    /// Makes [`Self::wait`] return when the process exits, for as long as the result is kept.
    pub(super) fn wake_on_exit(&self, pid: i32) -> Option<OwnedFd> {
        let pidfd = tree::pidfd(pid)?;
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT;
        self.epoll.add(&pidfd, EpollEvent::new(flags, packed_ids(pid, 0))).ok()?;
        Some(pidfd)
    }

    /// Waits for a wakeup, or for `timeout`.
    ///
    /// The caller cannot poll the epoll descriptor instead, because a perf event reports each wakeup
    /// only once.
    pub(super) fn wait(&self, timeout: Option<Duration>) -> Vec<Wakeup> {
        let rounded_up = timeout.map(|timeout| timeout + Duration::from_micros(999));
        let timeout = rounded_up.and_then(|timeout| EpollTimeout::try_from(timeout).ok());
        let mut events = [EpollEvent::empty(); 64];
        let count =
            self.epoll.wait(&mut events, timeout.unwrap_or(EpollTimeout::NONE)).unwrap_or(0);
        let wakeups = events[..count].iter().map(|event| match event.data() {
            0 => Wakeup::Descriptor,
            ids if ids as i32 == 0 => Wakeup::Exit { pid: (ids >> 32) as i32 },
            ids => Wakeup::Sample { pid: (ids >> 32) as i32, tid: ids as i32 },
        });
        wakeups.collect()
    }

    /// Notes that a thread is about to be dropped, which closes its event.
    pub(super) fn forget(&mut self, thread: &Thread) {
        self.in_epoll.remove(&thread.tid);
        self.events -= usize::from(matches!(thread.sampling, Sampling::Perf(_)));
    }

    /// Whether running threads are sampled only by interrupting them.
    pub(super) fn relies_on_ptrace(&self) -> bool {
        self.refusal.is_some() && !self.has_opened_event
    }

    pub(super) fn why_unsampled(&self) -> Option<String> {
        let is_refused = self.cannot_interrupt || self.interrupter.is_refused();
        (self.relies_on_ptrace() && is_refused).then(|| {
            "the kernel forbids sampling; an agent that is not root needs kernel.perf_event_paranoid at 2 or \
             lower, and a container must allow perf_event_open or ptrace"
                .into()
        })
    }
}
