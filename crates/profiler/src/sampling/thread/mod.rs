//! Watches one thread: reads its counters, and collects observations of where it runs and waits.

mod weighting;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anthill_protocol::job::stacks::Activity;
use anthill_stacks::ThreadId;
use procfs::process::Stat;

use super::ledger::{Counters, Ledger};
use super::observer::{Image, Observer};
use super::perf_event::{CpuSample, FAST_PERIOD, PerfSampler, Record, SLOW_PERIOD};
use super::stack::{Frames, Observation};
use crate::process::tree;
use crate::syscall::BlockedThread;

pub(super) use weighting::Interval;

/// The CPU time that a thread must have used before it gets a sample buffer.
const MIN_SAMPLED_SECONDS: f64 = 0.005;
/// A thread that was runnable for this share of the time since the last look is very likely running.
const BUSY_SHARE: f64 = 0.9;
/// The greatest age at which a newly found thread still has its earlier time recorded. For an older
/// thread, recording starts from when it is found.
pub(super) const MAX_BACKDATED_AGE: Duration = Duration::from_secs(5);

/// How a thread is sampled while it is on a CPU.
pub(super) enum Sampling {
    NotStarted,
    Perf(PerfSampler),
    Ptrace,
}

pub(super) struct Thread {
    pub(super) tid: i32,
    pub(super) index: u32,
    pub(super) name: String,
    /// The thread's row in the profile, once its process's rank and command are settled.
    pub(super) row: Option<ThreadId>,
    pub(super) sampling: Sampling,
    pub(super) has_ended: bool,
    /// Whether the thread is looked at in every tick, and not only at the end of an interval.
    pub(super) is_active: bool,
    /// Whether the kernel samples the thread, and the thread has hardly blocked since the last
    /// interval began. Looking at such a thread finds nothing, so the looks can be further apart.
    pub(super) is_steady: bool,
    /// Whether a recent stack was deeper than a sample's copy, so that the rest had to be read from
    /// the running thread.
    has_deep_stack: bool,
    started_at: Instant,
    schedstat: Option<File>,
    syscall: Option<File>,
    counters: Counters,
    /// The counters at the end of the last interval.
    settled: Counters,
    ledger: Ledger,
    /// The period of the thread's perf event.
    period: Duration,
    /// The CPU time that the samples since the last reading of the counters stand for. A thread's
    /// counters vanish when it ends, so this is all that is known of its last moments.
    sampled_since_reading: Duration,
    /// CPU time from before sampling began, which no sample stands for.
    unsampled_seconds: f64,
    running: Vec<Observation>,
    /// This interval's observations of the blocked thread. Each is weighted by the seconds since
    /// the look before it.
    blocked: Vec<(Observation, f64)>,
    looked_at: Instant,
    last_running: Option<Observation>,
    /// Set if the thread was blocked at the last look.
    last_blocked: Option<Observation>,
    /// The call in which the thread has been waiting, blocked or spinning, and since when.
    waiting: Option<(Observation, Instant)>,
    last_whole_stack: Option<((u64, u64), Frames)>,
    calls_mpi: bool,
    /// The thread's time that has not yet been added to `mpi_callers_seconds`. It is added only
    /// once the thread is known to call MPI.
    seconds_before_mpi: f64,
}

fn read_small<'a>(file: &File, buffer: &'a mut [u8]) -> std::io::Result<&'a str> {
    let length = file.read_at(buffer, 0)?;
    str::from_utf8(&buffer[..length]).map_err(std::io::Error::other)
}

impl Thread {
    /// Begins watching the thread that `stat` describes, which is `age` old.
    pub(super) fn new(pid: i32, stat: &Stat, index: u32, age: Duration, now: Instant) -> Self {
        let open = |name| File::open(format!("/proc/{pid}/task/{}/{name}", stat.pid)).ok();
        let mut thread = Self {
            tid: stat.pid,
            index,
            name: stat.comm.clone(),
            row: None,
            sampling: Sampling::NotStarted,
            has_ended: false,
            is_active: true,
            is_steady: false,
            has_deep_stack: false,
            started_at: now.checked_sub(age).unwrap_or(now),
            schedstat: open("schedstat"),
            syscall: open("syscall"),
            counters: Counters::default(),
            settled: Counters::default(),
            ledger: Ledger::default(),
            period: FAST_PERIOD,
            sampled_since_reading: Duration::ZERO,
            unsampled_seconds: 0.0,
            running: Vec::new(),
            blocked: Vec::new(),
            looked_at: now - SLOW_PERIOD,
            last_running: None,
            last_blocked: None,
            waiting: None,
            last_whole_stack: None,
            calls_mpi: false,
            seconds_before_mpi: 0.0,
        };
        if age > MAX_BACKDATED_AGE {
            thread.read_counters(pid, now);
            thread.settled = thread.counters;
            thread.ledger = Ledger::starting_at(thread.counters);
        }
        thread
    }

    pub(super) fn cpu_seconds(&self) -> f64 {
        self.counters.ran
    }

    pub(super) fn is_running(&self) -> bool {
        self.last_blocked.is_none()
    }

    /// Whether the thread has used enough CPU time to be worth sampling. A thread that is asleep
    /// qualifies too, since its first sample is what tells the profiler that it has woken.
    pub(super) fn deserves_sampling(&self) -> bool {
        self.counters.ran >= MIN_SAMPLED_SECONDS
    }

    pub(super) fn start_sampling(&mut self, pid: i32, sampling: Sampling) {
        self.sampling = sampling;
        self.read_system_time(pid);
        self.unsampled_seconds += self.ledger.take_cpu_seconds(self.counters);
    }

    /// Whether each sample must be handled as soon as it is taken, and not at the next tick.
    pub(super) fn needs_prompt_drain(&self, image: &Image) -> bool {
        let Sampling::Perf(sampler) = &self.sampling else { return false };
        !self.has_ended
            && (image.is_python
                || self.has_deep_stack
                || !self.is_active
                || sampler.has_small_buffer())
    }

    /// Updates the counters. Returns whether the thread has been on a CPU since they were last read.
    fn read_counters(&mut self, pid: i32, now: Instant) -> bool {
        let mut buffer = [0; 64];
        let times = match &self.schedstat {
            Some(file) => read_small(file, &mut buffer).ok().and_then(|text| {
                let mut numbers = text.split(' ').map(|number| number.parse::<u64>().ok());
                Some([numbers.next()??, numbers.next()??].map(|ns| ns as f64 / 1e9))
            }),
            // A kernel built without CONFIG_SCHED_INFO has no such file.
            None => {
                tree::thread_stat(pid, self.tid).map(|it| [tree::seconds(it.utime + it.stime), 0.0])
            }
        };
        let sampled = std::mem::take(&mut self.sampled_since_reading).as_secs_f64();
        let Some([ran, waited]) = times else {
            self.counters.ran += sampled;
            self.counters.age += sampled;
            self.has_ended = true;
            return false;
        };
        let has_run = (ran, waited) != (self.counters.ran, self.counters.waited);
        let age = (now - self.started_at).as_secs_f64();
        self.counters = Counters { age, ran, waited, ..self.counters };
        has_run
    }

    fn read_system_time(&mut self, pid: i32) {
        if matches!(&self.sampling, Sampling::Perf(sampler) if !sampler.sees_kernel())
            && let Some(stat) = tree::thread_stat(pid, self.tid)
        {
            self.counters.unsampled_system = tree::seconds(stat.stime);
        }
    }

    /// A thread that wakes while its stack is being read overwrites that stack. In that case this
    /// gives `observation` the last stack that was read whole at the same stack and instruction
    /// pointers.
    fn with_whole_stack(
        &mut self,
        mut observation: Observation,
        pointers: (u64, u64),
    ) -> Observation {
        let mut buffer = [0; 256];
        let text = self.syscall.as_ref().and_then(|file| read_small(file, &mut buffer).ok());
        let has_stayed =
            |text| BlockedThread::parse(text).is_some_and(|it| (it.sp, it.ip) == pointers);
        if text.is_none_or(has_stayed) {
            self.last_whole_stack = Some((pointers, observation.frames.clone()));
        } else if let Some((known, frames)) = &self.last_whole_stack
            && *known == pointers
        {
            observation.frames = frames.clone();
        }
        observation
    }

    /// Observes the thread if it is blocked.
    fn observe_if_blocked(
        &mut self,
        observer: &mut Observer,
        image: &mut Image,
        has_been_busy: bool,
    ) -> Option<Observation> {
        let mut buffer = [0; 256];
        let own = self.syscall.as_ref().and_then(|file| read_small(file, &mut buffer).ok());
        if own.is_none() && has_been_busy {
            // Assume that a busy thread is still running, since asking the supervisor would cost
            // too much.
            return None;
        }
        let blocked = match own {
            Some(text) => Some(BlockedThread::parse(text)),
            None => {
                observer.inspector.read_syscall(self.tid).map(|text| BlockedThread::parse(&text))
            }
        };
        let blocked = match blocked {
            Some(None) => return None,
            Some(Some(blocked)) if blocked.call.is_some() => {
                let pointers = (blocked.sp, blocked.ip);
                let observation = observer.observe_blocked(image, self.tid, blocked);
                return Some(self.with_whole_stack(observation, pointers));
            }
            other => other.flatten(),
        };
        // Only the thread's state tells a page fault from a stop or an exit. The state is also all
        // that can be read of a process that has made itself private.
        let state = tree::thread_stat(image.pid, self.tid).map_or('X', |stat| stat.state);
        let activity = match (state, blocked) {
            ('Z' | 'X', _) => {
                self.has_ended = true;
                return None;
            }
            ('R' | 't', _) => return None,
            ('D', Some(blocked)) => {
                return Some(observer.observe_blocked(image, self.tid, blocked));
            }
            ('D', None) => Activity::Storage,
            ('S', None) => Activity::Sleep,
            _ => Activity::Suspended,
        };
        Some(observer.unsampled(image, activity))
    }

    /// Looks at whether the thread is running, and observes it if it is not.
    pub(super) fn look(&mut self, observer: &mut Observer, image: &mut Image, now: Instant) {
        let mut weight = now - std::mem::replace(&mut self.looked_at, now);
        let earlier = self.counters;
        let has_run = self.read_counters(image.pid, now);
        if self.has_ended {
            return self.end(now - weight / 2, weight / 2);
        }
        let runnable = self.counters.ran + self.counters.waited - earlier.ran - earlier.waited;
        let has_been_busy = self.is_running() && runnable > BUSY_SHARE * weight.as_secs_f64();
        if has_run || self.last_blocked.is_none() {
            let before = self.last_blocked.take();
            // An inactive thread is looked at only once in an interval, and may have left its last
            // call at any time since. Give half of that time to the last call.
            if let Some(before) = before.filter(|_| !self.is_active) {
                weight /= 2;
                self.blocked.push((before, weight.as_secs_f64()));
            }
            self.last_blocked = self.observe_if_blocked(observer, image, has_been_busy);
            match self.last_blocked.clone() {
                Some(blocked) => self.note_activity(&blocked, now),
                None => self.is_active = true,
            }
        }
        if let Some(blocked) = &self.last_blocked {
            self.blocked.push((blocked.clone(), weight.as_secs_f64()));
            self.is_steady = false;
        }
    }

    /// Ends the thread at `at`. If it was blocked, it is taken to have stayed so for the last `unseen`.
    fn end(&mut self, at: Instant, unseen: Duration) {
        self.has_ended = true;
        if let Some(blocked) = &self.last_blocked {
            self.counters.age = self.counters.age.max((at - self.started_at).as_secs_f64());
            self.blocked.push((blocked.clone(), unseen.as_secs_f64()));
        }
    }

    /// Ends a thread whose process has just exited.
    pub(super) fn end_now(&mut self, pid: i32, now: Instant) {
        self.read_counters(pid, now);
        self.end(now, now - self.looked_at);
    }

    /// Updates the counters of a frozen thread, whose state would look like a wait for storage.
    pub(super) fn skip_look(&mut self, pid: i32, now: Instant) {
        let weight = now - std::mem::replace(&mut self.looked_at, now);
        self.read_counters(pid, now);
        self.blocked.extend(self.last_blocked.clone().map(|it| (it, weight.as_secs_f64())));
    }

    /// Assumes that the thread stayed where it was last seen, without running, up to `until`.
    pub(super) fn stay_until(&mut self, until: Instant) {
        let Some(weight) = until.checked_duration_since(self.looked_at) else { return };
        self.looked_at = until;
        self.counters.age = (until - self.started_at).as_secs_f64();
        self.blocked.extend(self.last_blocked.clone().map(|it| (it, weight.as_secs_f64())));
    }

    fn note_activity(&mut self, observation: &Observation, now: Instant) {
        if observation.activity == Activity::Computing {
            self.waiting = None;
        } else if self.waiting.as_ref().is_none_or(|(it, _)| it.frames != observation.frames) {
            self.waiting = Some((observation.clone(), now));
        }
    }

    pub(super) fn add_sample(
        &mut self,
        observer: &mut Observer,
        image: &mut Image,
        sample: &CpuSample,
        now: Instant,
    ) {
        if !self.is_active {
            self.is_active = true;
            let weight = now - std::mem::replace(&mut self.looked_at, now);
            self.blocked.extend(self.last_blocked.take().map(|it| (it, weight.as_secs_f64())));
        }
        let (observation, is_deep) = observer.observe_running(image, self.tid, sample);
        self.has_deep_stack |= is_deep;
        self.note_activity(&observation, now);
        self.running.push(observation);
    }

    /// Handles the samples in the thread's buffer. Returns whether the thread has called `exec`.
    pub(super) fn drain(
        &mut self,
        observer: &mut Observer,
        image: &mut Image,
        scratch: &mut Vec<u8>,
        now: Instant,
    ) -> bool {
        let mut sampling = std::mem::replace(&mut self.sampling, Sampling::NotStarted);
        let mut has_exec = false;
        if let Sampling::Perf(sampler) = &mut sampling {
            sampler.drain(scratch, |record, is_newest| match record {
                Record::Exec => has_exec = true,
                // Python's frames are read from the running process, so they match only the newest
                // sample.
                Record::Sample(_) if has_exec || image.is_python && !is_newest => {}
                Record::Sample(sample) => {
                    self.sampled_since_reading += self.period;
                    self.add_sample(observer, image, &sample, now);
                }
            });
        }
        self.sampling = sampling;
        has_exec
    }

    /// Where the thread is now, and how long it has been waiting there.
    pub(super) fn position(&self, now: Instant) -> Option<(&Observation, Duration)> {
        let running = self.running.last().or(self.last_running.as_ref());
        let latest = self.last_blocked.as_ref().or(running)?;
        let waiting = self.waiting.as_ref().filter(|(it, _)| it.frames == latest.frames);
        Some((latest, waiting.map_or(Duration::ZERO, |(_, since)| now - *since)))
    }

    pub(super) fn slow_down(&mut self, image: &Image) {
        if let Sampling::Perf(sampler) = &self.sampling {
            self.period = image.slow_period();
            sampler.set_period(self.period);
        }
    }
}
