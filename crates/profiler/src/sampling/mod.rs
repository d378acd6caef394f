//! Measures where a job's threads spend their time: which kind of code they run, and how long they
//! wait for a CPU or for I/O.

mod code_map;
mod perf_sampler;
mod weights;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anthill_protocol::job::attempt_profile::{MpiFamily, TimeBreakdown};
use nix::errno::Errno;
use procfs::process::Stat;

use crate::process::{read_kernel_file, tree};
use code_map::{CodeKind, CodeMap};
use perf_sampler::{PerfSampler, StackSample};
use weights::Weights;

/// A thread is sampled at a higher rate for this long, so that a short job has enough samples.
/// Neither period divides a round number, so sampling does not synchronise with a program's own
/// timers.
const FAST_PHASE_DURATION: Duration = Duration::from_secs(20);
const FAST_PERIOD: Duration = Duration::from_micros(10_103);
const SLOW_PERIOD: Duration = Duration::from_micros(52_631);
/// How often buffers must be drained at the fast rate, at which one holds half a second of samples.
pub const FAST_DRAIN_INTERVAL: Duration = Duration::from_millis(300);
/// A thread that has run for less than this is not worth a sample buffer.
const MIN_RUN_NS: u64 = 5_000_000;
const MAX_SAMPLERS: usize = 512;
const MAX_COMMANDS: usize = 256;

#[derive(Default)]
struct Thread {
    waited_ns: u64,
    system_ticks: u64,
    /// The thread's sampler and, during the fast phase, the time at which it was opened.
    sampler: Option<(PerfSampler, Option<Instant>)>,
    weights: Weights,
    was_refused: bool,
    sampled_seconds: f64,
    calls_mpi: bool,
    /// The number of samples in the runtime: in total, and on behalf of MPI.
    in_runtime: (f64, f64),
}

struct Process {
    rank: Option<u32>,
    first_seen: Instant,
    ticks: u64,
    code: CodeMap,
    /// The process's virtual size when `code` was read, and the earliest time to reread it if the
    /// size changes.
    read_at: (u64, Instant),
    threads: HashMap<i32, Thread>,
}

/// The profiler's results for a whole job, or for one rank.
#[derive(Clone, Copy, Default)]
pub struct ProfileTotals {
    pub breakdown: TimeBreakdown,
    pub mpi: Option<MpiFamily>,
}

/// Samples the threads of one job on one node.
#[derive(Default)]
pub struct Profiler {
    /// Keyed by pid and start time.
    processes: HashMap<(i32, u64), Process>,
    scanned_at: Option<Instant>,
    sampler_count: usize,
    /// `Ok` if any sampler has been opened, and otherwise the last error.
    access: Option<nix::Result<()>>,
    pub all: ProfileTotals,
    pub ranks: BTreeMap<u32, ProfileTotals>,
    /// CPU seconds by command name.
    pub commands: HashMap<String, f64>,
}

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / procfs::ticks_per_second() as f64
}

/// A thread's CPU time, by the kernel's count.
#[derive(Clone, Copy)]
struct CpuTime {
    /// User and system time together. Unknown on a kernel without `schedstat`.
    total: Option<Duration>,
    user: Duration,
    /// The system time since the last scan.
    new_system_seconds: f64,
}

impl CpuTime {
    /// The part of the CPU time in which `sampler` can take samples.
    fn visible_to(self, sampler: &PerfSampler) -> Option<Duration> {
        if sampler.sees_kernel { self.total } else { Some(self.user) }
    }
}

impl Thread {
    /// Adds one to the sample's category in `breakdown`. The caller then scales the counts to
    /// seconds.
    fn count(&mut self, sample: &StackSample, code: &CodeMap, breakdown: &mut TimeBreakdown) {
        let kind = code.kind_at(sample.address);
        let split = &mut breakdown.sampled;
        let is_for_mpi =
            code.mpi.is_some() && code.caller(sample.address, sample.stack) == Some(CodeKind::Mpi);
        *match kind {
            _ if is_for_mpi => &mut split.mpi_seconds,
            _ if sample.is_in_kernel => &mut split.kernel_seconds,
            Some(CodeKind::Maths) => &mut split.maths_seconds,
            Some(CodeKind::Library | CodeKind::Runtime) => &mut split.libraries_seconds,
            _ => &mut split.program_seconds,
        } += 1.0;
        if kind == Some(CodeKind::Runtime) {
            self.in_runtime =
                (self.in_runtime.0 + 1.0, self.in_runtime.1 + f64::from(u8::from(is_for_mpi)));
        }
    }

    /// Converts the buffered samples to seconds. `cpu_time` is `None` for a thread that has ended.
    ///
    /// If the kernel cannot be sampled, system time is divided in the same proportions as the
    /// samples in the runtime, since that is where system calls are made.
    fn drain(&mut self, pid: i32, code: &mut CodeMap, cpu_time: Option<CpuTime>) -> TimeBreakdown {
        let mut breakdown = TimeBreakdown::default();
        let Some((mut sampler, opened)) = self.sampler.take() else { return breakdown };
        let mut may_reread = true;
        sampler.drain(|sample| {
            if code.kind_at(sample.address).is_none()
                && std::mem::take(&mut may_reread)
                && let Some(newer) = CodeMap::of(pid)
            {
                *code = newer;
            }
            self.count(&sample, code, &mut breakdown);
        });
        let samples = breakdown.sampled.total() as u32;
        let visible = cpu_time.and_then(|time| time.visible_to(&sampler));
        let weight = self.weights.seconds_per_sample(samples, visible, sampler.period());
        for part in breakdown.sampled.parts_mut() {
            *part *= weight;
        }
        if !sampler.sees_kernel {
            let unseen_seconds = cpu_time.map_or(0.0, |time| time.new_system_seconds);
            let for_mpi = self.in_runtime.1 / self.in_runtime.0.max(1.0);
            breakdown.sampled.mpi_seconds += unseen_seconds * for_mpi;
            breakdown.sampled.kernel_seconds += unseen_seconds * (1.0 - for_mpi);
        }
        self.sampled_seconds += breakdown.sampled.total();
        self.calls_mpi |= breakdown.sampled.mpi_seconds > 0.0;
        if self.calls_mpi {
            breakdown.mpi_callers_seconds = std::mem::take(&mut self.sampled_seconds);
        }
        self.sampler = Some((sampler, opened));
        breakdown
    }

    /// Switches to the slow rate once the fast phase is over. Call this after a drain, so that each
    /// batch of samples has one period.
    fn slow_down_if_due(&mut self, now: Instant) {
        if let Some((sampler, opened)) = &mut self.sampler
            && opened.take_if(|at| now - *at > FAST_PHASE_DURATION).is_some()
        {
            sampler.set_period(SLOW_PERIOD);
        }
    }
}

impl Profiler {
    /// Updates the totals. `processes` must list all of the job's processes, each with its rank.
    pub fn scan(&mut self, processes: &[(Stat, Option<u32>)], now: Instant) {
        let interval = self.scanned_at.replace(now).map_or(Duration::ZERO, |before| now - before);
        let mut gone = std::mem::take(&mut self.processes);
        for (stat, rank) in processes {
            let key = (stat.pid, stat.starttime);
            let mut process = gone.remove(&key).unwrap_or_else(|| Process {
                rank: None,
                first_seen: now,
                ticks: 0,
                code: CodeMap::default(),
                read_at: (0, now),
                threads: HashMap::new(),
            });
            process.rank = rank.or(process.rank);
            let ticks = stat.utime + stat.stime;
            self.add_command_time(
                &stat.comm,
                ticks.saturating_sub(std::mem::replace(&mut process.ticks, ticks)),
            );
            self.scan_process(stat, &mut process, interval, now);
            self.processes.insert(key, process);
        }
        for ((pid, _), mut process) in gone {
            let threads = std::mem::take(&mut process.threads);
            self.drain_ended_threads(pid, &mut process, threads);
        }
    }

    fn add_command_time(&mut self, command: &str, ticks: u64) {
        if ticks > 0 {
            *self.commands.entry(command.into()).or_default() += seconds(ticks);
        }
        if self.commands.len() > MAX_COMMANDS {
            self.commands = self.busiest(MAX_COMMANDS / 2).collect();
        }
    }

    pub fn busiest(&self, count: usize) -> impl Iterator<Item = (String, f64)> + use<> {
        let mut all: Vec<(String, f64)> = self.commands.clone().into_iter().collect();
        all.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        all.into_iter().take(count)
    }

    fn scan_process(
        &mut self,
        stat: &Stat,
        process: &mut Process,
        interval: Duration,
        now: Instant,
    ) {
        let pid = stat.pid;
        let mut gone = std::mem::take(&mut process.threads);
        let mut breakdown = TimeBreakdown::default();
        for thread_stat in tree::threads(stat) {
            let tid = thread_stat.pid;
            let times =
                read_kernel_file(format!("/proc/{pid}/task/{tid}/schedstat")).unwrap_or_default();
            let mut times = times.split(' ').map(|number| number.parse::<u64>().ok());
            let run_ns = times.next().flatten();
            let waited_ns = times.next().flatten().unwrap_or(0);
            let mut thread = gone.remove(&tid).unwrap_or_default();
            let waited = waited_ns.saturating_sub(thread.waited_ns);
            thread.waited_ns += waited;
            breakdown.cpu_wait_seconds += waited as f64 / 1e9;
            // Estimate I/O wait from the thread's state. The kernel's own counter is off by
            // default, and misses network file systems.
            if thread_stat.state == 'D' {
                breakdown.io_wait_seconds += interval.as_secs_f64();
            }
            if run_ns.unwrap_or((thread_stat.utime + thread_stat.stime) * MIN_RUN_NS) >= MIN_RUN_NS
            {
                if process.read_at.0 != stat.vsize && now >= process.read_at.1 {
                    if let Some(newer) = CodeMap::of(pid) {
                        process.code = newer;
                    }
                    process.read_at = (stat.vsize, now + (now - process.first_seen) / 4);
                }
                let system_ticks = thread_stat.stime.saturating_sub(thread.system_ticks);
                let cpu_time = CpuTime {
                    total: run_ns.map(Duration::from_nanos),
                    user: Duration::from_secs_f64(seconds(thread_stat.utime)),
                    new_system_seconds: seconds(system_ticks),
                };
                breakdown += thread.drain(pid, &mut process.code, Some(cpu_time));
                thread.slow_down_if_due(now);
                self.attach_sampler(tid, &mut thread, cpu_time, now);
            }
            thread.system_ticks = thread_stat.stime;
            process.threads.insert(tid, thread);
        }
        self.add(process, breakdown);
        self.drain_ended_threads(pid, process, gone);
    }

    fn attach_sampler(&mut self, tid: i32, thread: &mut Thread, cpu_time: CpuTime, now: Instant) {
        if thread.sampler.is_some() || thread.was_refused || self.sampler_count == MAX_SAMPLERS {
            return;
        }
        match PerfSampler::open(tid, FAST_PERIOD) {
            Ok(sampler) => {
                thread.weights =
                    Weights::starting_at(cpu_time.visible_to(&sampler).unwrap_or_default());
                thread.sampler = Some((sampler, Some(now)));
                self.access = Some(Ok(()));
                self.sampler_count += 1;
            }
            Err(Errno::ESRCH) => {}
            Err(error) => {
                thread.was_refused = true;
                self.access = self.access.filter(Result::is_ok).or(Some(Err(error)));
            }
        }
    }

    fn drain_ended_threads(
        &mut self,
        pid: i32,
        process: &mut Process,
        threads: HashMap<i32, Thread>,
    ) {
        for mut thread in threads.into_values().filter(|thread| thread.sampler.is_some()) {
            let last = thread.drain(pid, &mut process.code, None);
            self.add(process, last);
            self.sampler_count -= 1;
        }
    }

    fn add(&mut self, process: &Process, breakdown: TimeBreakdown) {
        let of_rank = process.rank.map(|rank| self.ranks.entry(rank).or_default());
        for totals in of_rank.into_iter().chain([&mut self.all]) {
            totals.breakdown += breakdown;
            totals.mpi = totals.mpi.or(process.code.mpi);
        }
    }

    pub fn has_fast_samplers(&self) -> bool {
        let mut threads = self.processes.values().flat_map(|process| process.threads.values());
        threads.any(|thread| matches!(thread.sampler, Some((_, Some(_)))))
    }

    pub fn why_unsampled(&self) -> Option<String> {
        Some(match self.access?.err()? {
            Errno::EACCES | Errno::EPERM => "the kernel forbids sampling; an agent that is not root \
                needs kernel.perf_event_paranoid at 2 or lower, and a container must allow perf_event_open"
                .into(),
            error => format!("the kernel does not offer sampling ({})", error.desc()),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Child, Command};

    use super::*;

    struct Process(Child);

    impl Process {
        fn running(script: &str) -> Self {
            Self(Command::new("sh").args(["-c", script]).spawn().unwrap())
        }

        fn stat(&self) -> Stat {
            tree::stat(self.0.id() as i32).unwrap()
        }

        fn cpu_seconds(&self) -> f64 {
            tree::cpu_usec_of(&[self.stat()]) as f64 / 1e6
        }

        fn await_more_cpu(&self, seconds: f64) {
            let until = self.cpu_seconds() + seconds;
            while self.cpu_seconds() < until {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    impl Drop for Process {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).unwrap();
        }
    }

    const BUSY_LOOP: &str = "while :; do :; done";

    #[test]
    #[ignore = "needs perf_event_open"]
    fn sampled_time_is_cpu_time_at_both_rates_and_when_the_buffer_overflows() {
        let process = Process::running(BUSY_LOOP);
        let start = Instant::now();
        let mut profiler = Profiler::default();
        process.await_more_cpu(0.02);
        profiler.scan(&[(process.stat(), None)], start);
        let second = Duration::from_secs(1);
        for (work_seconds, age, is_fast) in [
            (0.3, second, true),
            (0.9, FAST_PHASE_DURATION, true),
            (0.1, FAST_PHASE_DURATION + second, false),
            (0.5, FAST_PHASE_DURATION + 2 * second, false),
        ] {
            let before = process.cpu_seconds() - profiler.all.breakdown.sampled.total();
            process.await_more_cpu(work_seconds);
            profiler.scan(&[(process.stat(), None)], start + age);
            let missed = process.cpu_seconds() - profiler.all.breakdown.sampled.total() - before;
            assert!(missed.abs() < 0.15, "{missed} s of {work_seconds} s missed at {age:?}");
            assert_eq!(profiler.has_fast_samplers(), is_fast, "at {age:?}");
        }
    }

    #[test]
    #[ignore = "needs perf_event_open"]
    fn only_threads_that_have_worked_are_sampled_and_only_up_to_the_limit() {
        let [idle, first, second] = ["exec sleep 600", BUSY_LOOP, BUSY_LOOP].map(Process::running);
        first.await_more_cpu(0.02);
        second.await_more_cpu(0.02);
        let mut profiler = Profiler { sampler_count: MAX_SAMPLERS - 1, ..Profiler::default() };
        let mut samplers_among = |processes: &[&Process]| {
            let stats = Vec::from_iter(processes.iter().map(|process| (process.stat(), None)));
            profiler.scan(&stats, Instant::now());
            profiler.sampler_count
        };
        assert_eq!(samplers_among(&[&idle]), MAX_SAMPLERS - 1);
        assert_eq!(samplers_among(&[&first, &second]), MAX_SAMPLERS);
        assert_eq!(samplers_among(&[&second]), MAX_SAMPLERS - 1);
        assert_eq!(samplers_among(&[&second]), MAX_SAMPLERS, "a freed place is used again");
    }

    #[test]
    fn the_busiest_commands_are_kept_when_over_the_limit() {
        let mut profiler = Profiler::default();
        for number in 1..=MAX_COMMANDS {
            profiler.add_command_time(&number.to_string(), number as u64);
        }
        assert_eq!(profiler.commands.len(), MAX_COMMANDS);
        profiler.add_command_time("brief", 1);
        assert_eq!(profiler.commands.len(), MAX_COMMANDS / 2);
        assert_eq!(profiler.busiest(1).next().unwrap().0, MAX_COMMANDS.to_string());
    }
}
