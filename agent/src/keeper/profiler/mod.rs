//! Where the time of a job's threads goes: in whose `code` a `tap` finds them running, and how
//! long they wait for a CPU or for I/O.

mod code;
mod tap;
mod weights;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anthill_protocol::dossier::{Effort, Mpi};
use nix::errno::Errno;
use procfs::process::Stat;

use self::code::{Code, Owner};
use self::tap::{Sample, Tap};
use self::weights::Weights;
use crate::containment::{read, tree};

/// A thread is sampled closely at first, so that a short job has enough samples. Neither period
/// divides a round number, which a program's own beat could keep in step with.
const YOUNG_FOR: Duration = Duration::from_secs(20);
const YOUNG_PERIOD: Duration = Duration::from_micros(10_103);
const PERIOD: Duration = Duration::from_micros(52_631);
/// A young thread's buffer holds half a second.
pub(super) const YOUNG_DRAIN: Duration = Duration::from_millis(300);
/// A thread that has run for less is not worth a buffer.
const LEAST_RUN_NS: u64 = 5_000_000;
const MAX_TAPS: usize = 512;
const MAX_COMMANDS: usize = 256;

#[derive(Default)]
struct Thread {
    waited_ns: u64,
    system_ticks: u64,
    /// With when it was opened, until it has been slowed down.
    tap: Option<(Tap, Option<Instant>)>,
    weights: Weights,
    was_refused: bool,
    sampled_seconds: f64,
    calls_mpi: bool,
    /// The samples in the runtime: all, and those that MPI had called it for.
    in_runtime: (f64, f64),
}

struct Process {
    rank: Option<u32>,
    first_seen: Instant,
    ticks: u64,
    code: Code,
    /// Its size when `code` was read, and when a change of size is next worth a look.
    read_at: (u64, Instant),
    threads: HashMap<i32, Thread>,
}

/// What a whole job, or one rank, has been seen to do.
#[derive(Clone, Copy, Default)]
pub(super) struct Seen {
    pub(super) effort: Effort,
    pub(super) mpi: Option<Mpi>,
}

#[derive(Default)]
pub(super) struct Profiler {
    /// By pid and start time.
    processes: HashMap<(i32, u64), Process>,
    scanned_at: Option<Instant>,
    taps: usize,
    /// What came of the attempts to open one: success, or else the last refusal.
    access: Option<nix::Result<()>>,
    pub(super) all: Seen,
    pub(super) ranks: BTreeMap<u32, Seen>,
    /// CPU seconds by name.
    pub(super) commands: HashMap<String, f64>,
}

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / procfs::ticks_per_second() as f64
}

/// A thread's CPU time, by the kernel's count.
#[derive(Clone, Copy)]
struct CpuTime {
    /// Unknown on a kernel without `schedstat`.
    total: Option<Duration>,
    user: Duration,
    /// Since the last scan.
    new_system_seconds: f64,
}

impl CpuTime {
    /// The part in which `tap` can take samples.
    fn visible_to(self, tap: &Tap) -> Option<Duration> {
        if tap.sees_kernel { self.total } else { Some(self.user) }
    }
}

impl Thread {
    /// Adds one to a part of `effort`, which the caller then scales to seconds.
    fn count(&mut self, sample: &Sample, code: &Code, effort: &mut Effort) {
        let (owner, split) = (code.owner(sample.address), &mut effort.sampled);
        let is_for_mpi =
            code.mpi.is_some() && code.caller(sample.address, sample.stack) == Some(Owner::Mpi);
        *match owner {
            _ if is_for_mpi => &mut split.mpi_seconds,
            _ if sample.is_in_kernel => &mut split.kernel_seconds,
            Some(Owner::Maths) => &mut split.maths_seconds,
            Some(Owner::Library | Owner::Runtime) => &mut split.libraries_seconds,
            _ => &mut split.program_seconds,
        } += 1.0;
        if owner == Some(Owner::Runtime) {
            self.in_runtime =
                (self.in_runtime.0 + 1.0, self.in_runtime.1 + f64::from(u8::from(is_for_mpi)));
        }
    }

    /// `cpu_time` is unknown for a thread that has ended. Where the kernel cannot be sampled, system
    /// time is shared out as the samples in the runtime are, since that is where system calls are made.
    fn drain(&mut self, pid: i32, code: &mut Code, cpu_time: Option<CpuTime>) -> Effort {
        let mut effort = Effort::default();
        let Some((mut tap, opened)) = self.tap.take() else { return effort };
        let mut may_reread = true;
        tap.drain(|sample| {
            if code.owner(sample.address).is_none() && std::mem::take(&mut may_reread) {
                Code::of(pid).into_iter().for_each(|newer| *code = newer);
            }
            self.count(&sample, code, &mut effort);
        });
        let samples = effort.sampled.total() as u32;
        let visible = cpu_time.and_then(|time| time.visible_to(&tap));
        let weight = self.weights.seconds_per_sample(samples, visible, tap.period());
        effort.sampled.parts_mut().into_iter().for_each(|part| *part *= weight);
        if !tap.sees_kernel {
            let unseen_seconds = cpu_time.map_or(0.0, |time| time.new_system_seconds);
            let for_mpi = self.in_runtime.1 / self.in_runtime.0.max(1.0);
            effort.sampled.mpi_seconds += unseen_seconds * for_mpi;
            effort.sampled.kernel_seconds += unseen_seconds * (1.0 - for_mpi);
        }
        self.sampled_seconds += effort.sampled.total();
        self.calls_mpi |= effort.sampled.mpi_seconds > 0.0;
        if self.calls_mpi {
            effort.mpi_callers_seconds = std::mem::take(&mut self.sampled_seconds);
        }
        self.tap = Some((tap, opened));
        effort
    }

    /// Call this after a drain, so that each batch of samples has one period.
    fn slow_down_if_due(&mut self, now: Instant) {
        if let Some((tap, opened)) = &mut self.tap
            && opened.take_if(|at| now - *at > YOUNG_FOR).is_some()
        {
            tap.set_period(PERIOD);
        }
    }
}

impl Profiler {
    /// `processes` are all of the job's, each with its rank.
    pub(super) fn scan(&mut self, processes: &[(Stat, Option<u32>)], now: Instant) {
        let interval = self.scanned_at.replace(now).map_or(Duration::ZERO, |before| now - before);
        let mut gone = std::mem::take(&mut self.processes);
        for (stat, rank) in processes {
            let key = (stat.pid, stat.starttime);
            let mut process = gone.remove(&key).unwrap_or_else(|| Process {
                rank: None,
                first_seen: now,
                ticks: 0,
                code: Code::default(),
                read_at: (0, now),
                threads: HashMap::new(),
            });
            process.rank = rank.or(process.rank);
            let ticks = stat.utime + stat.stime;
            self.credit(
                &stat.comm,
                ticks.saturating_sub(std::mem::replace(&mut process.ticks, ticks)),
            );
            self.follow(stat, &mut process, interval, now);
            self.processes.insert(key, process);
        }
        for ((pid, _), mut process) in gone {
            let threads = std::mem::take(&mut process.threads);
            self.retire(pid, &mut process, threads);
        }
    }

    fn credit(&mut self, command: &str, ticks: u64) {
        if ticks > 0 {
            *self.commands.entry(command.into()).or_default() += seconds(ticks);
        }
        if self.commands.len() > MAX_COMMANDS {
            self.commands = self.busiest(MAX_COMMANDS / 2).collect();
        }
    }

    pub(super) fn busiest(&self, count: usize) -> impl Iterator<Item = (String, f64)> + use<> {
        let mut all: Vec<(String, f64)> = self.commands.clone().into_iter().collect();
        all.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        all.into_iter().take(count)
    }

    fn follow(&mut self, stat: &Stat, process: &mut Process, interval: Duration, now: Instant) {
        let pid = stat.pid;
        let mut gone = std::mem::take(&mut process.threads);
        let mut effort = Effort::default();
        for now_seen in tree::threads(stat) {
            let tid = now_seen.pid;
            let times = read(format!("/proc/{pid}/task/{tid}/schedstat")).unwrap_or_default();
            let mut times = times.split(' ').map(|number| number.parse::<u64>().ok());
            let (run_ns, waited_ns) = (times.next().flatten(), times.next().flatten().unwrap_or(0));
            let mut thread = gone.remove(&tid).unwrap_or_default();
            let waited = waited_ns.saturating_sub(thread.waited_ns);
            thread.waited_ns += waited;
            effort.cpu_wait_seconds += waited as f64 / 1e9;
            // The kernel's own count of this is off by default, and misses network file systems.
            if now_seen.state == 'D' {
                effort.io_wait_seconds += interval.as_secs_f64();
            }
            if run_ns.unwrap_or((now_seen.utime + now_seen.stime) * LEAST_RUN_NS) >= LEAST_RUN_NS {
                if process.read_at.0 != stat.vsize && now >= process.read_at.1 {
                    Code::of(pid).into_iter().for_each(|newer| process.code = newer);
                    process.read_at = (stat.vsize, now + (now - process.first_seen) / 4);
                }
                let system_ticks = now_seen.stime.saturating_sub(thread.system_ticks);
                let cpu_time = CpuTime {
                    total: run_ns.map(Duration::from_nanos),
                    user: Duration::from_secs_f64(seconds(now_seen.utime)),
                    new_system_seconds: seconds(system_ticks),
                };
                effort += thread.drain(pid, &mut process.code, Some(cpu_time));
                thread.slow_down_if_due(now);
                self.tap(tid, &mut thread, cpu_time, now);
            }
            thread.system_ticks = now_seen.stime;
            process.threads.insert(tid, thread);
        }
        self.add(process, effort);
        self.retire(pid, process, gone);
    }

    fn tap(&mut self, tid: i32, thread: &mut Thread, cpu_time: CpuTime, now: Instant) {
        if thread.tap.is_some() || thread.was_refused || self.taps == MAX_TAPS {
            return;
        }
        match Tap::open(tid, YOUNG_PERIOD) {
            Ok(tap) => {
                thread.weights =
                    Weights::starting_at(cpu_time.visible_to(&tap).unwrap_or_default());
                thread.tap = Some((tap, Some(now)));
                self.access = Some(Ok(()));
                self.taps += 1;
            }
            Err(Errno::ESRCH) => {}
            Err(error) => {
                thread.was_refused = true;
                self.access = self.access.filter(Result::is_ok).or(Some(Err(error)));
            }
        }
    }

    fn retire(&mut self, pid: i32, process: &mut Process, threads: HashMap<i32, Thread>) {
        for mut thread in threads.into_values().filter(|thread| thread.tap.is_some()) {
            let last = thread.drain(pid, &mut process.code, None);
            self.add(process, last);
            self.taps -= 1;
        }
    }

    fn add(&mut self, process: &Process, effort: Effort) {
        let of_rank = process.rank.map(|rank| self.ranks.entry(rank).or_default());
        for seen in of_rank.into_iter().chain([&mut self.all]) {
            seen.effort += effort;
            seen.mpi = seen.mpi.or(process.code.mpi);
        }
    }

    pub(super) fn has_young_threads(&self) -> bool {
        let mut threads = self.processes.values().flat_map(|process| process.threads.values());
        threads.any(|thread| matches!(thread.tap, Some((_, Some(_)))))
    }

    pub(super) fn why_unsampled(&self) -> Option<String> {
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
        for (work_seconds, age, is_young) in [
            (0.3, second, true),
            (0.9, YOUNG_FOR, true),
            (0.1, YOUNG_FOR + second, false),
            (0.5, YOUNG_FOR + 2 * second, false),
        ] {
            let before = process.cpu_seconds() - profiler.all.effort.sampled.total();
            process.await_more_cpu(work_seconds);
            profiler.scan(&[(process.stat(), None)], start + age);
            let missed = process.cpu_seconds() - profiler.all.effort.sampled.total() - before;
            assert!(missed.abs() < 0.15, "{missed} s of {work_seconds} s missed at {age:?}");
            assert_eq!(profiler.has_young_threads(), is_young, "at {age:?}");
        }
    }

    #[test]
    #[ignore = "needs perf_event_open"]
    fn only_threads_that_have_worked_are_sampled_and_only_up_to_the_limit() {
        let [idle, first, second] = ["exec sleep 600", BUSY_LOOP, BUSY_LOOP].map(Process::running);
        first.await_more_cpu(0.02);
        second.await_more_cpu(0.02);
        let mut profiler = Profiler { taps: MAX_TAPS - 1, ..Profiler::default() };
        let mut taps_among = |processes: &[&Process]| {
            let stats = Vec::from_iter(processes.iter().map(|process| (process.stat(), None)));
            profiler.scan(&stats, Instant::now());
            profiler.taps
        };
        assert_eq!(taps_among(&[&idle]), MAX_TAPS - 1);
        assert_eq!(taps_among(&[&first, &second]), MAX_TAPS);
        assert_eq!(taps_among(&[&second]), MAX_TAPS - 1);
        assert_eq!(taps_among(&[&second]), MAX_TAPS, "a freed place is used again");
    }

    #[test]
    fn past_the_limit_on_commands_the_busiest_are_kept() {
        let mut profiler = Profiler::default();
        for number in 1..=MAX_COMMANDS {
            profiler.credit(&number.to_string(), number as u64);
        }
        assert_eq!(profiler.commands.len(), MAX_COMMANDS);
        profiler.credit("brief", 1);
        assert_eq!(profiler.commands.len(), MAX_COMMANDS / 2);
        assert_eq!(profiler.busiest(1).next().unwrap().0, MAX_COMMANDS.to_string());
    }
}
