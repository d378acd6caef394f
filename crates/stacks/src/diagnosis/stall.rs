//! Reads the nodes' last snapshots, to tell whether the job's threads all wait for each other.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::job::stacks::{Activity, CodeKind, FrameKind, SnapshotTrigger};
use anthill_protocol::units::format_ranges;
use serde::{Deserialize, Serialize};

use super::places::{Place, Places};
use crate::profile::{NodeProfile, SnapshotThread, Span, StoredSnapshot, seconds};
use crate::tables::EMPTY_STACK;

const MAX_GROUPS: usize = 4;
/// The longest time from a stall's snapshot to the end of the profile for which the stall still
/// counts as lasting to the end. Stopping a job takes time, and the snapshot is not retaken
/// meanwhile.
const MAX_STOPPING_SECONDS: f64 = 40.0;
/// A stall has ended if the node's work since the snapshot exceeds this many seconds plus
/// [`MIN_PROGRESS_SHARE`] of the time that has passed.
const MIN_PROGRESS_SECONDS: f64 = 0.5;
const MIN_PROGRESS_SHARE: f64 = 0.05;
/// Parts of the names of functions that take a lock. An idle pool waits in other functions.
const LOCK_FUNCTIONS: [&str; 8] = [
    "pthread_mutex_lock",
    "pthread_spin_lock",
    "pthread_rwlock_",
    "lll_lock_wait",
    "_contended",
    "omp_set_lock",
    "omp_set_nest_lock",
    "GOMP_critical",
];
/// Prefixes of the names of MPI calls that wait to receive from a peer.
const RECEIVING_CALLS: [&str; 4] = ["MPI_Recv", "MPI_Probe", "MPI_Mprobe", "MPI_Mrecv"];
const SENDING_CALLS: [&str; 3] = ["MPI_Send", "MPI_Ssend", "MPI_Rsend"];
/// Prefixes of the names of collective MPI calls that move none of the program's data.
const SYNCHRONISING_CALLS: [&str; 4] = ["MPI_Barrier", "MPI_Finalize", "MPI_Init", "MPI_Comm_"];

/// A stall that lasted until the end of the profile, in which every rank waited in MPI or for a
/// lock, or all the threads of a process waited and some of them for a lock.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Stall {
    /// The time for which all the stuck threads had stayed in their calls.
    seconds: f64,
    /// When the stall began and when it was last seen, in Unix seconds.
    from: i64,
    to: i64,
    /// How many nodes took part.
    nodes: usize,
    is_mpi: bool,
    /// Whether the calls could also be a very long transfer.
    may_be_transfer: bool,
    /// Whether a rank also has a thread asleep in the program's code. That thread may be a mere
    /// helper, or may yet send what the others wait for, so the stall is not known to be a deadlock.
    has_sleeper: bool,
    groups: Vec<Waiters>,
    /// The number of groups that were left out of `groups`.
    more_groups: usize,
}

/// The threads that wait in one place.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Waiters {
    /// The ranks as ranges or, for threads without ranks, their numbers.
    numbers: String,
    are_ranks: bool,
    count: usize,
    is_mpi: bool,
    place: Option<Place>,
}

impl Stall {
    pub(super) fn without_names(mut self) -> Self {
        self.groups.iter_mut().for_each(|group| group.place = None);
        self
    }
}

/// The node's last snapshot, unless the node has worked since.
fn lasting_snapshot(node: &NodeProfile) -> Option<&StoredSnapshot> {
    let kept = node.snapshots.iter().filter(|it| it.trigger != SnapshotTrigger::Request);
    let last = kept.max_by_key(|it| (it.trigger == SnapshotTrigger::Timeout, it.span.to))?;
    if last.trigger == SnapshotTrigger::Timeout {
        return Some(last);
    }
    let since = Span { from: last.span.to, to: node.intervals.last()?.span.to }.seconds();
    let later = node.intervals.iter().filter(|it| it.span.to > last.span.to);
    let rows = later.filter(|it| it.span.from >= last.span.from).flat_map(|it| &it.rows);
    let work =
        rows.filter(|it| matches!(it.state.activity, Activity::Computing | Activity::Storage));
    let worked: f64 = work.map(|row| seconds(row.micros())).sum();
    let has_progressed = worked > MIN_PROGRESS_SECONDS + MIN_PROGRESS_SHARE * since;
    (since <= MAX_STOPPING_SECONDS && !has_progressed).then_some(last)
}

/// Lookup tables that say what each stack waits in. They are built once, since many threads can
/// share a deep stack.
struct Waits<'a> {
    places: &'a Places<'a>,
    /// For each stack, the prefix that ends in the innermost MPI call.
    mpi_calls: Vec<u32>,
    /// For each stack, the prefix that ends in one of the [`LOCK_FUNCTIONS`], or else the empty
    /// stack.
    locking: Vec<u32>,
    /// For each stack, the prefix that holds only the outermost frame, which names the command.
    commands: Vec<u32>,
}

impl<'a> Waits<'a> {
    fn new(places: &'a Places<'a>) -> Self {
        let profile = places.profile;
        let mut commands = vec![EMPTY_STACK];
        for (id, node) in (0..).zip(&profile.stacks).skip(1) {
            let is_outermost = node.parent == EMPTY_STACK;
            commands.push(if is_outermost { id } else { commands[node.parent as usize] });
        }
        Self {
            places,
            mpi_calls: profile
                .innermost(|it| it.code == CodeKind::Mpi && it.name.starts_with("MPI_")),
            locking: profile
                .innermost(|it| LOCK_FUNCTIONS.iter().any(|part| it.name.contains(part))),
            commands,
        }
    }

    /// The MPI call in which a thread waits for other ranks.
    fn mpi_call(&self, thread: &SnapshotThread) -> Option<&'a str> {
        let call = self.mpi_calls[thread.stack as usize];
        let name = self.places.profile.leaf(call).name.as_str();
        let is_waiting = thread.activity == Activity::Mpi && !name.starts_with("MPI_File_");
        (call != EMPTY_STACK && is_waiting).then_some(name)
    }

    fn is_taking_lock(&self, thread: &SnapshotThread) -> bool {
        // Python's events and queues wait inside its standard library. So a wait directly in the
        // user's Python code must be for a lock.
        let working = self.places.profile.leaf(self.places.working[thread.stack as usize]);
        thread.activity == Activity::Threads
            && (working.kind == FrameKind::Python && working.code == CodeKind::Program
                || self.locking[thread.stack as usize] != EMPTY_STACK)
    }

    /// The threads of one command that are blocked until another thread acts. A thread of the
    /// program that is in one of the `waking` activities resumes by itself, and so is not stuck.
    fn stuck<'t>(
        &self,
        threads: &[&'t SnapshotThread],
        waking: &[Activity],
    ) -> Vec<&'t SnapshotThread> {
        // Threads that wait for a lock are stuck only if all of the command's threads wait. A
        // thread that sleeps or reads may hold the lock, and will release it.
        let all_wait =
            threads.iter().all(|it| matches!(it.activity, Activity::Threads | Activity::Mpi));
        // A thread in MPI may only be a listener, while the program goes on in another thread that
        // will wake by itself.
        let will_wake = threads.iter().any(|it| {
            waking.contains(&it.activity) && self.places.users[it.stack as usize] != EMPTY_STACK
        });
        let is_stuck = |thread: &&SnapshotThread| {
            !will_wake && self.mpi_call(thread).is_some() || all_wait && self.is_taking_lock(thread)
        };
        threads.iter().copied().filter(is_stuck).collect()
    }
}

fn may_be_transfer(calls: &BTreeSet<&str>) -> bool {
    let is_sending = |call: &&str| SENDING_CALLS.contains(call);
    let is_receiving = |call: &&str| RECEIVING_CALLS.iter().any(|start| call.starts_with(start));
    let sends = calls.iter().any(is_sending);
    let receives = calls.iter().any(is_receiving);
    // Any other call, such as `MPI_Waitall` or `MPI_Gatherv`, may be moving data whatever the
    // remaining ranks wait in.
    let moves_data = calls.iter().any(|call| {
        !is_sending(call)
            && !is_receiving(call)
            && !SYNCHRONISING_CALLS.iter().any(|start| call.starts_with(start))
    });
    moves_data || sends && receives || calls.len() == 1 && !sends && !receives
}

fn waiters(places: &Places, threads: &[&SnapshotThread]) -> Waiters {
    let ranks = BTreeSet::from_iter(threads.iter().filter_map(|it| it.rank));
    let are_ranks = !ranks.is_empty();
    let numbers = if are_ranks { ranks } else { threads.iter().map(|it| it.thread).collect() };
    Waiters {
        count: numbers.len(),
        numbers: format_ranges(&Vec::from_iter(numbers)),
        are_ranks,
        is_mpi: threads[0].activity == Activity::Mpi,
        place: places.place(&[(threads[0].stack, 1.0)]),
    }
}

pub(super) fn last(places: &Places) -> Option<Stall> {
    let profile = places.profile;
    let snapshots: Vec<_> = profile.nodes.iter().map(lasting_snapshot).collect::<Option<_>>()?;
    let waits = Waits::new(places);
    let mut commands = BTreeMap::<_, Vec<&SnapshotThread>>::new();
    for (node, snapshot) in snapshots.iter().enumerate() {
        for thread in &snapshot.threads {
            let command = waits.commands[thread.stack as usize];
            commands.entry((thread.rank, node, command)).or_default().push(thread);
        }
    }
    let all_stuck = |waking: &[Activity]| {
        let stuck = Vec::from_iter(commands.values().flat_map(|all| waits.stuck(all, waking)));
        let ranks = BTreeSet::from_iter(stuck.iter().map(|thread| thread.rank));
        // There is no deadlock unless every rank is stuck, since any other rank may yet send what
        // the rest wait for.
        let are_all = commands.keys().all(|(rank, ..)| rank.is_none() || ranks.contains(rank));
        (are_all && !stuck.is_empty()).then_some(stuck)
    };
    let deadlocked = all_stuck(&[Activity::Sleep, Activity::Network, Activity::Gpu]);
    let has_sleeper = deadlocked.is_none();
    let stuck = deadlocked.or_else(|| all_stuck(&[Activity::Network, Activity::Gpu]))?;
    let calls = BTreeSet::from_iter(stuck.iter().filter_map(|thread| waits.mpi_call(thread)));
    let span = snapshots.iter().map(|snapshot| snapshot.span).reduce(Span::intersection)?;
    let micros = stuck.iter().map(|thread| thread.waited_micros).min()?.min(span.micros());

    let mut by_stack = BTreeMap::<u32, Vec<&SnapshotThread>>::new();
    stuck.iter().for_each(|thread| by_stack.entry(thread.stack).or_default().push(thread));
    let mut groups = Vec::from_iter(by_stack.into_values());
    // List the smallest groups first, since the few threads that differ from the rest are the
    // likeliest cause.
    groups.sort_by_key(|threads| (threads.len(), threads[0].rank, threads[0].thread));
    let to = span.to / 1_000_000;
    Some(Stall {
        seconds: seconds(micros),
        from: to - seconds(micros) as i64,
        to,
        nodes: snapshots.len(),
        is_mpi: !calls.is_empty(),
        may_be_transfer: may_be_transfer(&calls)
            && stuck.iter().all(|thread| thread.activity == Activity::Mpi),
        has_sleeper,
        more_groups: groups.len().saturating_sub(MAX_GROUPS),
        groups: groups.iter().take(MAX_GROUPS).map(|threads| waiters(places, threads)).collect(),
    })
}
