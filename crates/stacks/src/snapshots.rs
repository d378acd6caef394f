//! Joins the nodes' snapshots, and groups their threads by stack.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use anthill_protocol::api::stacks::{Snapshot, StackGroup};
use anthill_protocol::job::stacks::{Activity, Frame, SnapshotTrigger};

use crate::profile::{
    SnapshotThread, Span, StackProfile, StoredSnapshot, is_program, seconds, timestamp,
};
use crate::tables::frame_bytes;

const MAX_JOB_SNAPSHOTS: usize = 8;
/// The size of the frames in one snapshot's groups, beyond which groups are left out.
const MAX_SNAPSHOT_BYTES: usize = 2 << 20;

/// The snapshots that different nodes took of one event.
struct Event<'a> {
    trigger: SnapshotTrigger,
    /// The time that all the parts have in common.
    shared: Span,
    parts: BTreeMap<usize, &'a StoredSnapshot>,
}

/// A thread in a snapshot, and the index of its node.
type Member<'a> = (usize, &'a SnapshotThread);

impl StackProfile {
    /// The job's snapshots, oldest first.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let mut parts: Vec<(usize, &StoredSnapshot)> = (self.nodes.iter().enumerate())
            .flat_map(|(index, node)| node.snapshots.iter().map(move |part| (index, part)))
            .collect();
        // Put the stalls last, and the longest of them first, so that the short stalls are dropped
        // if there are too many events.
        parts.sort_by_key(|(_, part)| match part.trigger {
            SnapshotTrigger::Stall => (true, Reverse(part.span.micros() as i64)),
            SnapshotTrigger::Request | SnapshotTrigger::Timeout => (false, Reverse(part.span.to)),
        });
        let mut events: Vec<Event> = Vec::new();
        for (node, part) in parts {
            let is_same = |event: &Event| {
                let overlaps = event.shared.intersection(part.span).micros() > 0;
                event.trigger == part.trigger
                    && (overlaps || part.trigger != SnapshotTrigger::Stall)
                    && !event.parts.contains_key(&node)
            };
            if let Some(index) = events.iter().position(is_same) {
                events[index].shared = events[index].shared.intersection(part.span);
                events[index].parts.insert(node, part);
            } else if events.len() < MAX_JOB_SNAPSHOTS {
                let parts = [(node, part)].into();
                events.push(Event { trigger: part.trigger, shared: part.span, parts });
            }
        }
        let functions = if events.is_empty() { Vec::new() } else { self.function_ids() };
        let mut snapshots: Vec<Snapshot> =
            events.iter().map(|event| self.snapshot(event, &functions)).collect();
        snapshots.sort_by_key(|snapshot| snapshot.at);
        snapshots
    }

    fn snapshot(&self, event: &Event, functions: &[u32]) -> Snapshot {
        let all: Vec<Member> = (event.parts.iter())
            .flat_map(|(&node, part)| part.threads.iter().map(move |thread| (node, thread)))
            .collect();
        // Group running threads together even if they are at different lines of their innermost
        // function, or are waiting for a CPU. Both differences last only a moment.
        let key = |(_, thread): &Member| {
            let leaf = self.stacks[thread.stack as usize];
            let is_running = thread.activity == Activity::CpuWait;
            let activity = if is_running { Activity::Computing } else { thread.activity };
            (leaf.parent, functions[leaf.frame as usize], activity)
        };
        let mut shown = self.without_idle_threads(&all);
        shown.sort_by_key(|member| (key(member), member.1.activity));
        let mut groups: Vec<&[Member]> = shown.chunk_by(|a, b| key(a) == key(b)).collect();
        groups.sort_by_cached_key(|members| {
            let threads = members.iter().map(|(_, thread)| thread);
            threads.map(|one| (one.rank.is_none(), one.thread != 0, one.rank, one.thread)).min()
        });
        let mut bytes = 0;
        let groups: Vec<StackGroup> = (groups.into_iter().map(|members| self.group(members)))
            .take_while(|group| {
                bytes += size_of::<StackGroup>()
                    + group.locations.iter().map(frame_bytes).sum::<usize>();
                bytes <= MAX_SNAPSHOT_BYTES
            })
            .collect();
        let last = event.parts.values().map(|part| part.span.to).max();
        Snapshot {
            trigger: event.trigger,
            at: timestamp(last.unwrap_or(event.shared.to)),
            progressed_at: timestamp(event.shared.from),
            nodes: event.parts.keys().map(|&node| self.nodes[node].name.clone()).collect(),
            omitted_threads: all.len()
                - groups.iter().map(|group| group.thread_count).sum::<usize>(),
            groups,
            notes: Vec::new(),
        }
    }

    /// Leaves out helper threads that wait, launchers, and parents of processes that are shown.
    fn without_idle_threads<'a>(&self, all: &[Member<'a>]) -> Vec<Member<'a>> {
        let has_ranks = all.iter().any(|(_, thread)| thread.rank.is_some());
        let is_relevant = |thread: &SnapshotThread| match thread.activity {
            Activity::Computing | Activity::CpuWait | Activity::Mpi | Activity::Storage => true,
            _ if has_ranks && thread.rank.is_none() => false,
            _ => {
                thread.thread == 0
                    || self.ancestors(thread.stack).any(|id| is_program(self.leaf(id)))
            }
        };
        let relevant = all.iter().copied().filter(|(_, thread)| is_relevant(thread));
        let (parents, mut shown): (Vec<Member>, Vec<Member>) = relevant.partition(|(_, thread)| {
            thread.activity == Activity::Processes
                && !self.ancestors(thread.stack).any(|id| {
                    let frame = self.leaf(id);
                    is_program(frame) && frame.line.is_some()
                })
        });
        let seen: HashSet<_> = shown.iter().map(|&(node, thread)| (node, thread.rank)).collect();
        shown.extend(parents.into_iter().filter(|&(node, one)| !seen.contains(&(node, one.rank))));
        shown
    }

    fn group(&self, members: &[Member]) -> StackGroup {
        let (_, first) = members[0];
        let mut locations: Vec<Frame> =
            self.ancestors(first.stack).map(|stack| self.leaf(stack).clone()).collect();
        let command = locations.pop().map(|frame| frame.name).unwrap_or_default();
        locations.reverse();
        let threads = || members.iter().map(|(_, thread)| thread);
        let nodes: BTreeSet<usize> = members.iter().map(|&(node, _)| node).collect();
        StackGroup {
            ranks: Vec::from_iter(threads().filter_map(|one| one.rank).collect::<BTreeSet<_>>()),
            frames: locations.iter().map(|frame| frame.name.clone()).collect(),
            locations,
            command,
            threads: Vec::from_iter(threads().map(|one| one.thread).collect::<BTreeSet<_>>()),
            thread_count: members.len(),
            nodes: nodes.into_iter().map(|node| self.nodes[node].name.clone()).collect(),
            activity: first.activity,
            waited_seconds: seconds(threads().map(|one| one.waited_micros).min().unwrap_or(0)),
        }
    }
}
