//! The functions, trees, files, MPI calls and phases of a report.

use anthill_protocol::api::stacks::{CallTree, TreeSize};
use anthill_protocol::job::stacks::Activity::*;

use super::*;
use crate::FileIo;

fn folded(tree: &CallTree) -> Vec<String> {
    let stacks = tree.stacks().map(|(frames, node)| {
        let names: Vec<&str> = frames.iter().map(|&id| &*tree.frames[id as usize].name).collect();
        format!("{} {:.1}", names.join(";"), node.self_seconds)
    });
    stacks.collect()
}

fn solver() -> Run {
    let mut run = Run::new();
    let main = run.thread(Some(0), "a.out", 0);
    run.repeat(10, |run| {
        run.add(main, "main:5;solve:20;solve:20;solve:41", Computing, 0.4);
        run.add(main, "main:5;solve:30", Computing, 0.1);
        run.add(main, "main:6;blas!dgemm;blas!kernel", Computing, 0.2);
        run.add(main, "main:7;exchange:50;wrapper!receive;MPI_Recv", Mpi, 0.1);
        run.add_wait(main, "main:8;save:60;libc!write", "/data/out.h5", 0.2);
        let io =
            FileIo { written_bytes: Some(4_000), writes: 4.0, opens: 2.0, ..FileIo::default() };
        run.recorder.add_file_io(main, "/data/out.h5", io);
        run.recorder.add_file_io(main, "/data/log", FileIo { is_estimate: true, ..io });
    });
    run
}

#[test]
fn a_function_has_its_hottest_line_and_counts_once_in_a_recursion() {
    let report = solver().report(cpu());
    assert_same(report.total_seconds, 8.0);
    let solve = &report.functions[0];
    assert_eq!(
        (&*solve.name, solve.file.as_deref(), solve.line),
        ("solve", Some("main.c"), Some(41))
    );
    assert_same(solve.self_fraction, 0.625);
    assert_same(solve.total_fraction, 0.625);
    let main = function(&report, "main");
    assert_eq!((main.line, main.self_seconds), (Some(5), 0.0));
    assert_same(main.total_fraction, 1.0);
    assert!(report.functions.iter().all(|row| row.name != "job" && row.name != "write"));
    assert_same(function(&solver().report(wall()), "write").self_fraction, 0.2);
    let lines = report.program_lines.iter().map(|line| (line.frame.line, line.callee.as_deref()));
    assert_eq!(Vec::from_iter(lines.take(2)), [(Some(41), None), (Some(6), Some("dgemm"))]);
}

#[test]
fn python_functions_of_one_name_are_told_apart_by_their_files() {
    let mut run = Run::new();
    let main = run.thread(None, "python", 0);
    for file in ["a.py", "b.py"] {
        let frame = Frame { kind: FrameKind::Python, file: Some(file.into()), ..frame("forward") };
        let stack = [run.recorder.frame(frame)];
        run.repeat(1, |run| run.recorder.add(sample(main, &stack, Computing, 1.0)));
    }
    assert_eq!(run.report(cpu()).functions.len(), 2);
}

#[test]
fn a_flame_graph_joins_a_functions_lines_and_an_export_keeps_them() {
    let tree = solver().report(StackSelection { tree: TreeSize::Pruned, ..wall() }).tree;
    assert_eq!(folded(&tree)[..2], ["job;main;solve 1.0", "job;main;solve;solve;solve 4.0"]);
    assert_eq!(tree.nodes.iter().filter(|node| node.activity == Storage).count(), 2);
    assert_same(tree.nodes[0].total_seconds, 10.0);
    assert!(!tree.is_pruned);
    let whole = solver().report(StackSelection { tree: TreeSize::Whole, ..wall() }).tree;
    let mains = |tree: &CallTree| tree.frames.iter().filter(|frame| frame.name == "main").count();
    assert_eq!((mains(&tree), mains(&whole)), (1, 4));
    assert!(solver().report(wall()).tree.nodes.is_empty());
}

#[test]
fn long_lists_and_wide_trees_are_cut_and_say_so() {
    for (count, is_cut) in [(498, false), (4_000, true)] {
        let mut run = Run::new();
        let main = run.thread(None, "a.out", 0);
        for index in 0..count {
            run.add(main, &format!("main;step;f{index}"), Computing, f64::from(index + 1));
        }
        run.advance(1.0);
        let report = run.report(StackSelection { tree: TreeSize::Pruned, ..cpu() });
        assert_eq!((report.functions.len(), report.omitted.functions), (500, count as usize - 498));
        assert_eq!(report.functions[0].name, format!("f{}", count - 1));
        assert_same(function(&report, "main").total_fraction, 1.0);
        assert_eq!(report.tree.is_pruned, is_cut);
        assert_eq!(report.tree.nodes.len(), if is_cut { 3_001 } else { 501 });
        assert_same(
            report.tree.nodes.iter().map(|node| node.self_seconds).sum(),
            report.total_seconds,
        );
    }
}

#[test]
fn files_and_mpi_calls_name_the_programs_function() {
    let report = solver().report(cpu());
    let [out, log] = &report.files[..] else { panic!("{:?}", report.files) };
    assert_eq!(
        (&*out.path, out.read_bytes, out.written_bytes),
        ("/data/out.h5", None, Some(40_000))
    );
    assert_eq!((out.mean_write_bytes, out.mean_read_bytes), (Some(1_000.0), None));
    assert_eq!((out.is_estimate, log.is_estimate), (false, true));
    assert_eq!(out.function, Some(frame("save:60")));
    assert_same(out.wait_seconds, 2.0);
    assert_same(out.wait_fraction, 0.2);
    assert_same(out.opens_per_second, 2.0);
    let folder = &report.folders[0];
    assert_eq!(
        (&*folder.path, folder.file_count, folder.written_bytes),
        ("/data", 2, Some(80_000))
    );

    let [call] = &report.mpi_calls[..] else { panic!("{:?}", report.mpi_calls) };
    assert_eq!((&*call.name, &call.call_site), ("MPI_Recv", &Some(frame("exchange:50"))));
    assert_same(call.fraction, 0.1);
}

#[test]
fn a_range_cuts_intervals_in_proportion() {
    let range = |from, to| {
        solver().report(StackSelection { from: Some(at(from)), to: Some(at(to)), ..wall() })
    };
    let report = range(7.5, 20.0);
    assert_same(report.total_seconds, 2.5);
    assert_same(report.wall_time.storage_seconds, 0.5);
    assert_eq!((report.from, report.to), (Some(at(7.5)), Some(at(10.0))));
    assert_eq!((report.files[0].written_bytes, report.files[0].is_estimate), (Some(10_000), true));
    for empty in [range(11.0, 12.0), range(5.2, 5.1), range(5.0, 5.0)] {
        assert_eq!(
            (empty.from, empty.total_seconds, &empty.choices.ranks[..]),
            (None, 0.0, &[0][..])
        );
    }
}

#[test]
fn a_short_phase_of_a_long_run_keeps_exact_totals() {
    let mut run = Run::new();
    let main = run.thread(None, "a.out", 0);
    run.repeat(1_501, |run| run.add(main, "load", Storage, 1.0));
    run.mark("setup");
    run.repeat(1, |run| run.add(main, "setup", Sleep, 1.0));
    run.mark("solve");
    run.repeat(3_000, |run| run.add(main, "solve", Computing, 1.0));
    let report = run.report(wall());
    assert!(report.resolution_seconds > 8.0);
    let expected = [
        (None, "load", Storage, 1_501.0),
        (Some("setup"), "setup", Sleep, 1.0),
        (Some("solve"), "solve", Computing, 3_000.0),
    ];
    assert_eq!(report.phases.len(), 3);
    for (phase, (label, function, activity, seconds)) in report.phases.iter().zip(expected) {
        assert_eq!(
            (phase.label.as_deref(), phase.totals.top_function.as_deref()),
            (label, Some(function))
        );
        assert_same(phase.totals.wall_time[activity], seconds);
        assert_same(phase.totals.wall_time.total(), seconds);
    }
}
