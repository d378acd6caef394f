//! Measures how the threads of the busiest threaded process shared their work.
//!
//! A worker waits in the same place whether the main thread is in serial code or is the last to
//! finish a parallel region. So the two are told apart by where the working thread is: inside an
//! OpenMP region or, without OpenMP, in a function that other threads run too.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::job::stacks::{Activity, FrameKind};
use serde::{Deserialize, Serialize};

use super::places::{Place, Places};
use super::totals::{ThreadTime, Totals};
use super::{largest, sum_by_key, sum_where};
use crate::profile::Span;
use crate::recorder::WaitKind;
use crate::tables::EMPTY_STACK;

/// Copies of a program that run at once share their threads' rows. A row with more than this many
/// times its node's run must hold several copies, and says nothing about any one of them.
const MAX_RUN_RATIO: f64 = 1.1;

/// A thread belongs to the team only if its CPU time in the parallel code exceeds this share of the
/// busiest thread's.
const MIN_MEMBER_SHARE: f64 = 0.01;
/// The share that replaces [`MIN_MEMBER_SHARE`] for a thread that did most of its computing outside
/// the parallel code.
const MIN_PART_TIME_SHARE: f64 = 0.25;

/// The threads of one process that share its parallel work. Here, "work" is time spent computing,
/// or waiting for a CPU in order to compute.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Team {
    rank: Option<u32>,
    node: Name,
    threads: usize,
    /// How long the process ran, and the work of all its threads.
    run_seconds: f64,
    work_seconds: f64,
    /// One thread's work outside the parallel code, while the others had none.
    serial_seconds: f64,
    serial_place: Option<Place>,
    /// The part of the serial work that was in `serial_place`, if that is the user's own code.
    own_serial_seconds: f64,
    /// The thread with the most CPU time in the parallel code.
    busiest_thread: u32,
    busiest: Parallel,
    /// The mean of the other threads.
    others: Parallel,
    busiest_place: Option<Place>,
    is_parallel_code_own: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Parallel {
    cpu_seconds: f64,
    work_seconds: f64,
}

impl Team {
    pub(super) fn without_names(self) -> Self {
        Self { serial_place: None, busiest_place: None, ..self }
    }
}

struct Worker<'a> {
    thread: &'a ThreadTime<'a>,
    cpu: Vec<(u32, f64)>,
    work: Vec<(u32, f64)>,
}

impl<'a> Worker<'a> {
    fn new(thread: &'a ThreadTime<'a>, places: &Places) -> Self {
        let cpu = sum_by_key(thread.stacks(places.profile, Activity::Computing));
        // A wait for a CPU is recorded with the stack that the thread was running, which may be a
        // spin loop. Count the wait as work only if the thread also computed in that stack.
        let queued = thread.stacks(places.profile, Activity::CpuWait);
        let queued = queued.filter(|(stack, _)| cpu.contains_key(stack));
        let work = Vec::from_iter(sum_by_key(cpu.clone().into_iter().chain(queued)));
        Self { thread, cpu: Vec::from_iter(cpu), work }
    }

    fn parallel(&self, is_parallel: &[bool]) -> Parallel {
        let [cpu_seconds, work_seconds] =
            [&self.cpu, &self.work].map(|stacks| sum_where(stacks, |stack| is_parallel[stack]));
        Parallel { cpu_seconds, work_seconds }
    }

    fn work_seconds(&self) -> f64 {
        sum_where(&self.work, |_| true)
    }
}

/// The computing threads of the busiest process that has several, if its command did most of the
/// job's computing.
fn busiest_process<'a>(totals: &'a Totals) -> Option<Vec<&'a ThreadTime<'a>>> {
    let computing = |thread: &ThreadTime| thread.time.computing_seconds;
    let mut processes = BTreeMap::<_, Vec<&ThreadTime>>::new();
    for thread in totals.threads.iter().filter(|thread| computing(thread) > 0.0) {
        let key = (thread.node, thread.key.rank, &thread.key.step, &thread.key.command);
        processes.entry(key).or_default().push(thread);
    }
    let threaded = processes.into_values().filter(|threads| threads.len() > 1);
    let (threads, _) = largest(threaded.map(|threads| {
        let seconds = threads.iter().copied().map(computing).sum();
        (threads, seconds)
    }))?;
    let commands = sum_by_key(totals.threads.iter().map(|it| (&it.key.command, computing(it))));
    let is_main = commands[&threads[0].key.command] >= 0.5 * commands.values().sum::<f64>();
    is_main.then_some(threads)
}

/// For each stack, whether it is in an OpenMP region.
fn in_openmp(places: &Places) -> Vec<bool> {
    let regions = places.profile.innermost(|frame| {
        WaitKind::of(frame) == WaitKind::Barrier && !frame.name.starts_with("omp_")
    });
    regions.into_iter().map(|region| region != EMPTY_STACK).collect()
}

/// For each stack, whether several workers ran its function. Python's threads take turns, so they
/// never count.
fn in_shared_function(places: &Places, workers: &[Worker]) -> Vec<bool> {
    let function = |&working: &u32| {
        let is_native = places.profile.leaf(working).kind != FrameKind::Python;
        (working != EMPTY_STACK && is_native).then(|| places.function(working))
    };
    let runners = sum_by_key(workers.iter().flat_map(|worker| {
        let own = worker.cpu.iter().filter_map(|it| function(&places.working[it.0 as usize]));
        BTreeMap::from_iter(own.map(|function| (function, 1.0)))
    }));
    let is_shared = |function: u32| runners.get(&function).is_some_and(|&count| count > 1.0);
    places.working.iter().map(|working| function(working).is_some_and(is_shared)).collect()
}

/// Returns the workers that share the parallel work, with the busiest last, or `None` if there are
/// fewer than two.
fn members<'w, 'a>(
    workers: &'w [Worker<'a>],
    is_parallel: &[bool],
) -> Option<Vec<(&'w Worker<'a>, Parallel)>> {
    let mut all = Vec::from_iter(workers.iter().map(|it| (it, it.parallel(is_parallel))));
    all.sort_by(|a, b| a.1.cpu_seconds.total_cmp(&b.1.cpu_seconds));
    let most = all.last()?.1.cpu_seconds;
    all.retain(|(worker, own)| {
        let is_full_time = own.cpu_seconds >= 0.5 * worker.thread.time.computing_seconds;
        own.cpu_seconds > most * if is_full_time { MIN_MEMBER_SHARE } else { MIN_PART_TIME_SHARE }
    });
    (all.len() > 1).then_some(all)
}

pub(super) fn busiest(places: &Places, totals: &Totals) -> Option<Team> {
    let threads = busiest_process(totals)?;
    let run_seconds = threads.iter().map(|thread| thread.time.total()).fold(0.0, f64::max);
    let intervals = &places.profile.nodes[threads[0].node].intervals;
    let node_run = Span { from: intervals.first()?.span.from, to: intervals.last()?.span.to };
    if run_seconds > MAX_RUN_RATIO * node_run.seconds() {
        return None;
    }
    let workers = Vec::from_iter(threads.iter().map(|thread| Worker::new(thread, places)));
    let mut is_parallel = in_openmp(places);
    if members(&workers, &is_parallel).is_none() {
        is_parallel = in_shared_function(places, &workers);
    }
    let team = members(&workers, &is_parallel)?;
    let (&(busiest, most), others) = team.split_last()?;
    let mean = |part: fn(&Parallel) -> f64| {
        others.iter().map(|(_, own)| part(own)).sum::<f64>() / others.len() as f64
    };
    let only = |worker: &Worker, is_wanted: &dyn Fn(usize) -> bool| {
        Vec::from_iter(worker.work.iter().copied().filter(|it| is_wanted(it.0 as usize)))
    };
    let parallel = places.hotspot(&only(busiest, &|stack| is_parallel[stack]));

    // A truncated stack does not count as serial, since its lost frames may have included a
    // parallel region.
    let truncated = places.profile.innermost(|frame| frame.name == "[truncated]");
    let is_serial = |stack: usize| {
        !is_parallel[stack]
            && places.working[stack] != EMPTY_STACK
            && [truncated[stack], places.importing[stack]] == [EMPTY_STACK; 2]
    };
    let alone = largest(workers.iter().map(|it| (it, sum_where(&it.work, is_serial))));
    let (leader, leaders_seconds) = alone.unwrap_or((busiest, 0.0));
    let beside = workers.iter().filter(|worker| worker.thread.index != leader.thread.index);
    let beside_seconds = beside.map(Worker::work_seconds).fold(0.0, f64::max);
    let serial_seconds = leaders_seconds.min(run_seconds - beside_seconds).max(0.0);
    let serial = places.hotspot(&only(leader, &is_serial));
    let own_serial = serial.as_ref().filter(|it| it.is_own).map_or(0.0, |it| it.seconds);
    Some(Team {
        rank: busiest.thread.key.rank,
        node: places.profile.nodes[busiest.thread.node].name.clone(),
        threads: team.len(),
        run_seconds,
        work_seconds: workers.iter().map(Worker::work_seconds).sum(),
        serial_seconds,
        serial_place: serial.map(|it| it.place),
        own_serial_seconds: own_serial.min(serial_seconds),
        busiest_thread: busiest.thread.key.thread,
        busiest: most,
        others: Parallel {
            cpu_seconds: mean(|it| it.cpu_seconds),
            work_seconds: mean(|it| it.work_seconds),
        },
        is_parallel_code_own: parallel.as_ref().is_some_and(|it| it.is_own),
        busiest_place: parallel.map(|it| it.place),
    })
}
