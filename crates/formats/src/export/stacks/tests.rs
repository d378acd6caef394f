//! `tests/system/browser/stacks.test.js` also gives each export to a third party's reader.

use anthill_protocol::api::stacks::FunctionRow;
use anthill_protocol::job::stacks::{Activity, CodeKind, FrameKind, WallTime};

use super::*;

fn frame(name: &str, line: u32) -> Frame {
    Frame {
        name: name.into(),
        module: None,
        file: Some("/src/solve.c".into()),
        line: Some(line),
        kind: FrameKind::Native,
        code: CodeKind::Program,
    }
}

/// Builds a report from frames and their nodes, each given as its parent, frame and self time.
fn report(frames: Vec<Frame>, nodes: &[(Option<u32>, u32, f64)]) -> StackReport {
    let nodes = nodes.iter().map(|&(parent, frame, self_seconds)| CallNode {
        parent,
        frame,
        self_seconds,
        total_seconds: self_seconds,
        activity: Activity::Computing,
    });
    let tree = CallTree { frames, nodes: nodes.collect(), is_pruned: false };
    StackReport { tree, ..StackReport::default() }
}

fn with_functions(functions: &[(&str, &str, f64)]) -> StackReport {
    let rows = functions.iter().map(|&(name, file, seconds)| FunctionRow {
        name: name.into(),
        module: None,
        file: Some(file.into()),
        line: None,
        kind: if file.ends_with(".py") { FrameKind::Python } else { FrameKind::Native },
        code: CodeKind::Program,
        self_fraction: 0.0,
        total_fraction: 0.0,
        self_seconds: seconds,
        total_seconds: seconds,
    });
    StackReport { functions: rows.collect(), total_seconds: 100.0, ..StackReport::default() }
}

#[test]
fn folded_stacks_merge_a_functions_lines_and_keep_each_name_in_its_place() {
    let frames = vec![frame("main", 1), frame("main", 2), frame("a;b\nc 7", 3)];
    let nodes = [(None, 0, 0.25), (Some(0), 2, 1.0), (None, 1, 0.0), (Some(2), 2, 0.5)];
    let folded = write(&report(frames, &nodes), "", StackFormat::Folded).unwrap();
    assert_eq!(String::from_utf8(folded).unwrap(), "main 250000\nmain;a:b\\nc 7 1500000\n");
}

#[test]
fn an_export_is_refused_only_over_its_limit() {
    // Each stack in a chain of calls repeats those above it, so 15 calls write the name 120 times.
    let chain = |calls: u32| {
        let nodes: Vec<_> = (0..calls).map(|call| (call.checked_sub(1), 0, 1.0)).collect();
        report(vec![frame(&"f".repeat(MAX_EXPORT_BYTES / 128), 1)], &nodes)
    };
    assert!(write(&chain(15), "", StackFormat::Folded).is_ok());
    let refusal = write(&chain(16), "", StackFormat::Folded).unwrap_err();
    assert_eq!(refusal.kind(), io::ErrorKind::FileTooLarge);
}

#[test]
fn a_difference_matches_native_functions_by_name_and_python_ones_also_by_file() {
    let before = with_functions(&[
        ("solve", "old.c", 10.0),
        ("run", "/a/x.py", 5.0),
        ("gone", "old.c", 2.0),
        ("steady", "old.c", 1.0),
    ]);
    let after = with_functions(&[
        ("solve", "new.c", 30.0),
        ("run", "/b/x.py", 4.0),
        ("run", "/b/y.py", 3.0),
        ("steady", "new.c", 1.4),
    ]);
    let changes = difference::notable_changes(&after, &before);
    let shown = changes.iter().map(|one| format!("{} {} {}", one.name, one.source(), one.signed()));
    let expected = ["solve new.c +20s", "run y.py +3s", "gone old.c -2s", "run x.py -1s"];
    assert_eq!(shown.collect::<Vec<_>>(), expected);
}

#[test]
fn wall_time_is_preferred_only_for_a_job_that_mostly_waited_of_its_own_accord() {
    let clock = |sleep_seconds| {
        let busy =
            WallTime { computing_seconds: 5.0, cpu_wait_seconds: 20.0, ..WallTime::default() };
        labels::telling_clock(&WallTime { sleep_seconds, ..busy }).to_string()
    };
    assert_eq!([clock(4.9), clock(5.1)], ["cpu", "wall"]);
}
