//! Where the time of a job's threads goes: in whose `code` a `tap` finds them running, and how
//! long they wait for a CPU or for I/O.

mod code;
mod tap;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anthill_protocol::dossier::{Effort, Mpi};
use nix::errno::Errno;
use procfs::process::Stat;

use self::code::{Code, Owner};
use self::tap::{Sample, Tap};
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

impl Thread {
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
        } += sample.seconds;
        if owner == Some(Owner::Runtime) {
            self.in_runtime =
                (self.in_runtime.0 + 1.0, self.in_runtime.1 + f64::from(u8::from(is_for_mpi)));
        }
    }

    /// `unseen_seconds` is system time. Where the kernel cannot be sampled, that is shared out as
    /// the samples in the runtime are, since that is where system calls are made.
    fn drain(&mut self, pid: i32, code: &mut Code, unseen_seconds: f64) -> Effort {
        let mut effort = Effort::default();
        let Some((mut tap, mut opened)) = self.tap.take() else { return effort };
        let mut may_reread = true;
        tap.drain(|sample| {
            if code.owner(sample.address).is_none() && std::mem::take(&mut may_reread) {
                Code::of(pid).into_iter().for_each(|newer| *code = newer);
            }
            self.count(&sample, code, &mut effort);
        });
        if !tap.sees_kernel {
            let for_mpi = self.in_runtime.1 / self.in_runtime.0.max(1.0);
            effort.sampled.mpi_seconds += unseen_seconds * for_mpi;
            effort.sampled.kernel_seconds += unseen_seconds * (1.0 - for_mpi);
        }
        self.sampled_seconds += effort.sampled.total();
        self.calls_mpi |= effort.sampled.mpi_seconds > 0.0;
        if self.calls_mpi {
            effort.mpi_callers_seconds = std::mem::take(&mut self.sampled_seconds);
        }
        if opened.take_if(|at| at.elapsed() > YOUNG_FOR).is_some() {
            tap.set_period(PERIOD);
        }
        self.tap = Some((tap, opened));
        effort
    }
}

impl Profiler {
    /// `processes` are all of the job's, each with its rank.
    pub(super) fn scan(&mut self, processes: &[(Stat, Option<u32>)]) {
        let now = Instant::now();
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
            self.follow(stat, &mut process, interval);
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

    fn follow(&mut self, stat: &Stat, process: &mut Process, interval: Duration) {
        let (pid, now, mut gone) = (stat.pid, Instant::now(), std::mem::take(&mut process.threads));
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
                effort += thread.drain(pid, &mut process.code, seconds(system_ticks));
                self.tap(tid, &mut thread);
            }
            thread.system_ticks = now_seen.stime;
            process.threads.insert(tid, thread);
        }
        self.add(process, effort);
        self.retire(pid, process, gone);
    }

    fn tap(&mut self, tid: i32, thread: &mut Thread) {
        if thread.tap.is_some() || thread.was_refused || self.taps == MAX_TAPS {
            return;
        }
        match Tap::open(tid, YOUNG_PERIOD) {
            Ok(tap) => {
                (thread.tap, self.access) = (Some((tap, Some(Instant::now()))), Some(Ok(())));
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
            let last = thread.drain(pid, &mut process.code, 0.0);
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
