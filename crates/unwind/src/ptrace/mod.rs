//! Samples running threads with `ptrace`, for machines that forbid `perf_event_open`.
//!
//! A thread is attached, stopped, copied and detached again for each sample, so that a debugger can
//! attach at any other time. Small tracer threads do this. A thread may need a whole time slice to
//! reach its stop, and would stay stopped if the caller were busy reading symbols at that moment.

#[cfg(target_arch = "x86_64")]
mod stop;
#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests;
#[cfg(target_arch = "x86_64")]
mod tracee;
#[cfg(target_arch = "x86_64")]
mod transfer;

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use crate::arch::Registers;

/// The most threads that may be attached at once. Further requests for samples are dropped.
const MAX_TRACERS: usize = 256;
const TRACER_STACK_BYTES: usize = 128 << 10;
/// How long a thread is left unsampled after a stop has cut one of its transfers short (see
/// `transfer`). The next sample would probably interrupt another.
const PAUSE_AFTER_TRANSFER: Duration = Duration::from_millis(500);

/// A thread's state at the moment when it was stopped.
pub struct Interrupted {
    pub pid: i32,
    pub tid: i32,
    pub registers: Registers,
    /// The stack, from the stack pointer up.
    pub stack: Vec<u8>,
    /// The first three arguments of the system call that the thread was in, if it was in one.
    pub syscall_arguments: Option<[u64; 3]>,
}

/// Stops running threads for microseconds, to copy their registers and stacks.
///
/// The calling process must not wait for "any child", which would take the tracers' events. For the
/// same reason it must not sample its own child while it waits for that child.
pub struct Interrupter {
    idle: Vec<Sender<Request>>,
    /// The tracer at work on each thread.
    busy: FxHashMap<i32, Sender<Request>>,
    paused_until: FxHashMap<i32, Instant>,
    pause_after_transfer: Duration,
    /// The number of requests that may still give a sample.
    awaited: usize,
    event_sender: Sender<Event>,
    events: Receiver<Event>,
    was_refused: bool,
    has_sampled: bool,
    repairs_calls: bool,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
struct Request {
    pid: i32,
    tid: i32,
    /// Whether interrupted system calls are restarted or completed. Only tests turn this off, to
    /// show what goes wrong without it.
    repairs_calls: bool,
}

#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
enum Event {
    /// The request is over, and its tracer is free unless it has ended.
    Done {
        tid: i32,
        outcome: Outcome,
        has_tracer_ended: bool,
    },
    /// The thread stays attached until its transfer is complete, which `Completed` reports.
    Completing(Interrupted),
    Completed {
        tid: i32,
        has_tracer_ended: bool,
    },
}

#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
enum Outcome {
    Sampled(Interrupted),
    Skipped,
    Refused,
}

impl Default for Interrupter {
    fn default() -> Self {
        let (event_sender, events) = mpsc::channel();
        Self {
            idle: Vec::new(),
            busy: FxHashMap::default(),
            paused_until: FxHashMap::default(),
            pause_after_transfer: PAUSE_AFTER_TRANSFER,
            awaited: 0,
            event_sender,
            events,
            was_refused: false,
            has_sampled: false,
            repairs_calls: true,
        }
    }
}

impl Interrupter {
    /// Asks for a sample of a thread, without waiting for it. There will be none if the thread is
    /// not running, has only just started, or has a debugger.
    ///
    /// Fails with `ENOTSUP` on processors other than x86-64. On aarch64 the kernel overwrites the
    /// first argument of an interrupted system call before a tracer can see it, so the call could
    /// not be restarted.
    pub fn request(&mut self, pid: i32, tid: i32) -> nix::Result<()> {
        if cfg!(not(target_arch = "x86_64")) {
            return Err(Errno::ENOTSUP);
        }
        let is_paused = self.paused_until.get(&tid).is_some_and(|until| Instant::now() < *until);
        if is_paused || self.busy.contains_key(&tid) || self.busy.len() >= MAX_TRACERS {
            return Ok(());
        }
        let tracer = match self.idle.pop() {
            Some(tracer) => tracer,
            None => self.spawn_tracer()?,
        };
        if tracer.send(Request { pid, tid, repairs_calls: self.repairs_calls }).is_ok() {
            self.busy.insert(tid, tracer);
            self.awaited += 1;
        }
        Ok(())
    }

    /// Returns the next sample. Waits for at most `timeout`, and only while one may still come.
    pub fn collect(&mut self, timeout: Duration) -> Option<Interrupted> {
        let deadline = Instant::now() + timeout;
        loop {
            let event = if self.awaited == 0 {
                self.events.try_recv().ok()?
            } else {
                self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?
            };
            if let Some(sample) = self.on_event(event) {
                self.has_sampled = true;
                return Some(sample);
            }
        }
    }

    /// Whether a thread was still attached at the last `collect`. If the calling process exits
    /// meanwhile, that thread runs on, but its current system call may give a wrong result.
    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Whether the machine seems to forbid `ptrace` too: it was refused, and has never worked.
    pub fn is_refused(&self) -> bool {
        self.was_refused && !self.has_sampled
    }

    fn on_event(&mut self, event: Event) -> Option<Interrupted> {
        match event {
            Event::Done { tid, outcome, has_tracer_ended } => {
                self.awaited -= 1;
                self.release_tracer(tid, has_tracer_ended);
                self.was_refused |= matches!(outcome, Outcome::Refused);
                match outcome {
                    Outcome::Sampled(sample) => Some(sample),
                    Outcome::Skipped | Outcome::Refused => None,
                }
            }
            Event::Completing(sample) => {
                self.awaited -= 1;
                Some(sample)
            }
            Event::Completed { tid, has_tracer_ended } => {
                self.release_tracer(tid, has_tracer_ended);
                let now = Instant::now();
                self.paused_until.retain(|_, until| now < *until);
                self.paused_until.insert(tid, now + self.pause_after_transfer);
                None
            }
        }
    }

    fn release_tracer(&mut self, tid: i32, has_ended: bool) {
        self.idle.extend(self.busy.remove(&tid).filter(|_| !has_ended));
    }

    fn spawn_tracer(&self) -> nix::Result<Sender<Request>> {
        let (sender, requests) = mpsc::channel();
        let events = self.event_sender.clone();
        let builder = thread::Builder::new().name("tracer".into()).stack_size(TRACER_STACK_BYTES);
        builder.spawn(move || serve(&requests, &events)).map_err(|_| Errno::EAGAIN)?;
        Ok(sender)
    }
}

#[cfg(target_arch = "x86_64")]
use stop::serve;

#[cfg(not(target_arch = "x86_64"))]
fn serve(_: &Receiver<Request>, _: &Sender<Event>) {}
