//! How the nodes' snapshots are joined and grouped.

use anthill_protocol::api::stacks::Snapshot;
use anthill_protocol::job::stacks::Activity::*;
use anthill_protocol::job::stacks::SnapshotTrigger::{self, Request, Stall};
use anthill_protocol::job::stacks::{NodeSnapshot, ThreadStack};

use super::*;

pub(super) fn stack(
    rank: Option<u32>,
    thread: u32,
    frames: &str,
    activity: Activity,
) -> ThreadStack {
    let frames = frames.split(';').map(frame).collect();
    let waited_seconds = 30.0 + f64::from(rank.unwrap_or(0));
    ThreadStack { rank, command: "a.out".into(), thread, activity, frames, waited_seconds }
}

pub(super) fn taken(
    trigger: SnapshotTrigger,
    from: f64,
    to: f64,
    threads: Vec<ThreadStack>,
) -> NodeSnapshot {
    NodeSnapshot {
        node: "n1".parse().unwrap(),
        trigger,
        at: at(to),
        progressed_at: at(from),
        threads,
    }
}

fn merged(nodes: &[&[NodeSnapshot]]) -> Vec<Snapshot> {
    let profiles = nodes.iter().zip(1..).map(|(snapshots, number)| {
        let bytes = Run::on(&format!("n{number}"), 2).recorder.encode(snapshots, &[]);
        StackProfile::decode_node(&bytes).unwrap()
    });
    StackProfile::decode(&StackProfile::merge(profiles).encode()).unwrap().snapshots()
}

#[test]
fn ranks_are_grouped_by_stack_without_helpers_and_launchers() {
    let receive = |rank| stack(Some(rank), 0, "main:3;exchange:9;MPI_Recv", Mpi);
    let first = vec![
        stack(None, 0, "hydra!poll", Network),
        stack(Some(0), 2, "worker:70;libc!pthread_mutex_lock", Threads),
        stack(Some(0), 1, "libevent!loop;libc!epoll_wait", Network),
        stack(Some(0), 0, "execute_command;libc!wait4", Processes),
        stack(Some(1), 0, "main:4;solve:20", Computing),
        receive(0),
    ];
    let second = vec![receive(2), stack(Some(3), 0, "main:4;solve:21", CpuWait)];
    let snapshots =
        merged(&[&[taken(Request, 1.0, 50.0, first)], &[taken(Request, 51.0, 51.0, second)]]);
    let [snapshot] = &snapshots[..] else { panic!("{snapshots:?}") };
    let groups =
        snapshot.groups.iter().map(|group| format!("{:?} {}", group.ranks, group.frames.join(";")));
    let expected =
        ["[0, 2] main;exchange;MPI_Recv", "[1, 3] main;solve", "[0] worker;pthread_mutex_lock"];
    assert_eq!(Vec::from_iter(groups), expected);
    let group = &snapshot.groups[0];
    assert_eq!(
        (&*group.command, group.locations[1].line, group.waited_seconds),
        ("a.out", Some(9), 30.0)
    );
    assert_eq!((snapshot.at, snapshot.omitted_threads, group.nodes.len()), (at(51.0), 3, 2));
}

#[test]
fn a_process_that_waits_for_input_is_shown_if_there_is_nothing_else() {
    let threads = vec![stack(None, 0, "main;libc!read", Processes)];
    assert_eq!(
        merged(&[&[taken(Request, 0.0, 9.0, threads)]])[0].groups[0].frames,
        ["main", "read"]
    );
}

#[test]
fn only_stalls_that_overlap_are_joined() {
    let stall = |from, to| taken(Stall, from, to, vec![stack(Some(0), 0, "MPI_Recv", Mpi)]);
    let snapshots =
        merged(&[&[stall(0.0, 20.0), stall(50.0, 99.0)], &[stall(25.0, 40.0), stall(55.0, 100.0)]]);
    let found = snapshots.iter().map(|one| (one.progressed_at, one.at, one.nodes.len()));
    let expected = [(0.0, 20.0, 1), (25.0, 40.0, 1), (55.0, 100.0, 2)];
    assert_eq!(Vec::from_iter(found), expected.map(|(from, to, nodes)| (at(from), at(to), nodes)));
}

#[test]
fn the_longest_stalls_and_the_main_threads_are_kept() {
    let helpers = (1..=2_048).map(|thread| stack(Some(0), thread, "worker", Threads));
    let threads = Vec::from_iter(helpers.chain([stack(Some(0), 0, "MPI_Recv", Mpi)]));
    let stall = |from: f64| taken(Stall, from, from + 10.0 + from / 100.0, Vec::new());
    let first = Vec::from_iter((0..8).map(|index| stall(f64::from(index) * 100.0)));
    assert_eq!(merged(&[&first]).len(), 8);
    let snapshots = merged(&[&first, &[taken(Stall, 1_000.0, 2_000.0, threads)]]);
    assert_eq!((snapshots.len(), snapshots[0].progressed_at), (8, at(100.0)));
    assert_eq!(
        Vec::from_iter(snapshots[7].groups.iter().map(|group| group.thread_count)),
        [1, 2_047]
    );
}
