//! Tests the encoding of stack profiles, and the decoding of damaged and forged ones.

use anthill_protocol::api::stacks::TreeSize;
use anthill_protocol::job::stacks::Activity::*;
use anthill_protocol::job::stacks::SnapshotTrigger;

use super::snapshots::{stack, taken};
use super::*;
use crate::encoding::{pack, unpack};
use crate::profile::{Interval, NodeProfile, Row, Span};
use crate::tables::{Limits, MAX_DEPTH, StackNode};
use crate::{DecodeError, FileIo};

fn example() -> (Vec<u8>, Vec<TimelineEvent>) {
    let mut run = Run::new();
    let threads = [
        run.thread(Some(0), "a.out", 0),
        run.thread(Some(1), "a.out", 1),
        run.thread(None, "sh", 0),
    ];
    for label in ["one", "two"] {
        run.repeat(1, |run| {
            run.add(threads[0], "main:1;solve:2", Computing, 0.5);
            run.add(threads[0], "main:1;MPI_Recv", Mpi, 0.5);
            run.add_wait(threads[1], "save:3;libc!write", "/data/out", 0.5);
            run.add(threads[2], "libc!wait4", Processes, 1.0);
            let io = FileIo { read_bytes: Some(9), reads: 1.5, ..FileIo::default() };
            run.recorder.add_file_io(threads[1], "/data/in", io);
        });
        run.mark(label);
    }
    let snapshot =
        taken(SnapshotTrigger::Stall, 0.0, 2.0, vec![stack(Some(0), 0, "main:1;MPI_Recv", Mpi)]);
    (run.recorder.encode(&[snapshot], &["A note.".into()]), run.marks)
}

#[test]
fn a_profile_round_trips_and_notes_are_not_repeated() {
    let (bytes, _) = example();
    let profile = StackProfile::decode_node(&bytes).unwrap();
    assert_eq!(profile.encode(), bytes);
    let merged = StackProfile::merge([profile.clone(), profile]);
    assert_eq!(merged.notes, ["A note."]);
    assert_eq!(StackProfile::decode(&merged.encode()).as_ref(), Ok(&merged));
    assert_eq!(StackProfile::decode_node(&merged.encode()), Err(DecodeError::TooLarge));
    assert!(StackProfile::decode(&StackProfile::merge([]).encode()).is_ok());
}

#[test]
fn any_changed_or_missing_byte_is_noticed() {
    let (bytes, _) = example();
    for index in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[index] ^= 3;
        let error = if index == 0 { DecodeError::Version(2) } else { DecodeError::Damaged };
        assert_eq!(StackProfile::decode(&changed), Err(error));
        assert_eq!(StackProfile::decode(&bytes[..index]), Err(DecodeError::Damaged));
    }
}

#[test]
fn small_inputs_cannot_ask_for_much_memory() {
    let refused = |profile: &StackProfile| StackProfile::decode_node(&profile.encode()).err();
    assert_eq!(StackProfile::decode_node(&pack(&vec![0; 23 << 20])), Err(DecodeError::TooLarge));
    let profile = StackProfile::decode(&example().0).unwrap();

    let mut many_rows = profile.clone();
    let rows = &mut many_rows.nodes[0].intervals[0].rows;
    *rows = vec![Row { cells: Vec::new(), ..rows[0] }; 360_000];
    assert_eq!(refused(&many_rows), Some(DecodeError::TooLarge));

    let mut many_frames = profile.clone();
    many_frames.frames.resize(10_000, frame(&"x".repeat(512)).into());
    assert_eq!(refused(&many_frames), Some(DecodeError::TooLarge));

    let mut deep = profile;
    deep.stacks.push(StackNode { parent: 0, frame: 1 });
    for depth in 2..=MAX_DEPTH + 1 {
        deep.stacks.push(StackNode { parent: deep.stacks.len() as u32 - 1, frame: 1 });
        assert_eq!(refused(&deep).is_some(), depth > MAX_DEPTH);
    }
}

#[test]
fn a_node_may_have_no_more_than_a_recorder_keeps() {
    let profile = StackProfile::decode(&example().0).unwrap();
    let check = |most: usize, resize: fn(&mut NodeProfile, usize)| {
        for (count, error) in [(most, None), (most + 1, Some(DecodeError::TooLarge))] {
            let mut forged = profile.clone();
            forged.nodes[0].intervals.truncate(1);
            forged.nodes[0].intervals[0].rows.truncate(1);
            resize(&mut forged.nodes[0], count);
            assert_eq!(StackProfile::decode_node(&forged.encode()).err(), error, "{count}");
        }
    };
    check(4_100, |node, count| node.threads.resize(count, key(None, "sh", 0)));
    check(512, |node, count| {
        let span = |from| Span { from, to: from + 1 };
        let empty = |from| Interval { span: span(from), ends_at_mark: false, rows: Vec::new() };
        node.intervals = (0..count as i64).map(empty).collect();
    });
    check(262_144, |node, count| {
        let cells = &mut node.intervals[0].rows[0].cells;
        *cells = vec![cells[0]; count];
    });
    check(2_048, |node, count| {
        let threads = &mut node.snapshots[0].threads;
        *threads = vec![threads[0]; count];
    });
    check(8, |node, count| node.snapshots = vec![node.snapshots[0].clone(); count]);
}

/// Returns whether the decoder accepts `plain` as a node's uncompressed profile. If so, that
/// profile is merged, encoded and queried, which must not panic or give a NaN or an infinity.
fn survives(plain: &[u8], marks: &[TimelineEvent]) -> bool {
    let Ok(node) = StackProfile::decode_node(&pack(plain)) else { return false };
    let merged = StackProfile::merge([node.clone(), node.clone()]);
    assert_eq!(StackProfile::decode(&node.encode()).map(|_| ()), Ok(()));
    for profile in [node, StackProfile::decode(&merged.encode()).unwrap()] {
        profile.snapshots();
        for selection in [
            StackSelection { tree: TreeSize::Pruned, ..wall() },
            StackSelection { tree: TreeSize::Whole, rank: Some(0), from: Some(at(0.5)), ..cpu() },
            StackSelection { thread: Some(0), ..wall() },
        ] {
            let report = format!("{:?}", profile.report(&selection, marks));
            assert!(!report.contains(": NaN") && !report.contains(": inf"), "{report}");
        }
    }
    true
}

#[test]
fn forged_contents_never_cause_a_panic() {
    let (bytes, marks) = example();
    let plain = unpack(&bytes, Limits::NODE).unwrap();
    anthill_fuzz::fuzz(&[&plain], |plain| survives(plain, &marks));

    // Most of the mutations above shift the columns, so the reader refuses them at once. The
    // following mutations keep the columns in place.
    let mut rng = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for index in 0..plain.len() {
        for byte in [0, plain[index].wrapping_add(1), plain[index] ^ 0x80, rng.u8(..)] {
            let mut forged = plain.clone();
            forged[index] = byte;
            accepted += usize::from(survives(&forged, &marks));
        }
    }
    assert!(accepted > 100, "{accepted}");
}

#[test]
fn extreme_times_and_amounts_never_cause_a_panic() {
    let (bytes, marks) = example();
    let mut profile = StackProfile::decode(&bytes).unwrap();
    let node = &mut profile.nodes[0];
    node.intervals[0].span.from = Timestamp::MIN.as_microsecond();
    node.intervals.last_mut().unwrap().span.to = Timestamp::MAX.as_second() * 1_000_000;
    for row in node.intervals.iter_mut().flat_map(|interval| &mut interval.rows) {
        row.cells.iter_mut().for_each(|cell| cell.micros = u64::MAX);
        row.cells.extend(row.cells.last().copied());
        row.rank_micros = u64::MAX;
        row.node_micros = u64::MAX - 1;
    }
    node.io[0].io = FileIo { read_bytes: Some(u64::MAX), opens: f64::MAX, ..FileIo::default() };
    profile.paths[1].file_count = u64::MAX;
    assert!(survives(&unpack(&profile.encode(), Limits::NODE).unwrap(), &marks));
}
