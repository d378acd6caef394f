//! What happens when a run has more of something than a profile can keep.

use std::collections::BTreeMap;

use anthill_protocol::job::stacks::Activity::*;
use anthill_protocol::job::stacks::MAX_STACK_PROFILE_BYTES;
use proptest::prelude::*;

use super::*;
use crate::FileIo;
use crate::profile::OTHER_THREADS;

#[test]
fn intervals_merge_only_once_there_are_over_512() {
    let mut run = Run::new();
    let main = run.thread(None, "a.out", 0);
    run.repeat(512, |run| run.add(main, "work", Computing, 1.0));
    assert_eq!(run.report(cpu()).resolution_seconds, 1.0);
    run.repeat(1, |run| run.add(main, "work", Computing, 1.0));
    assert_eq!(run.report(cpu()).resolution_seconds, 2.0);
    for _ in 0..1_000 {
        run.repeat(1, |run| run.add(main, "work", Computing, 1.0));
        run.mark("again");
    }
    assert!(run.profile().nodes[0].intervals.len() <= 512);
    let report = run.report(cpu());
    assert_eq!((report.phases.len(), report.omitted.phases), (100, 900));
    assert_same(report.wall_time.total(), 1_513.0);
}

#[test]
fn a_clock_that_is_set_back_loses_no_samples() {
    let mut run = Run::new();
    let main = run.thread(None, "a.out", 0);
    for step in [1.0, -100.0, 1.0, f64::EPSILON] {
        run.add(main, "work", Computing, 1.0);
        run.add(main, "work", Computing, f64::NAN);
        run.advance(step);
    }
    assert_same(run.report(cpu()).total_seconds, 4.0);
}

#[test]
fn deep_stacks_and_long_names_lose_their_middles() {
    for (depth, is_cut) in [(254, false), (255, true), (5_000, true)] {
        let mut run = Run::new();
        let main = run.thread(None, "a.out", 0);
        let name = "é".repeat(depth + 2);
        run.repeat(1, |run| run.add(main, &("recurse;".repeat(depth) + &name), Computing, 1.0));
        let report = run.report(cpu());
        assert_eq!(report.functions[0].name == name, !is_cut);
        assert!(report.functions[0].name.ends_with('é'));
        assert_eq!(report.functions.iter().any(|row| row.name == "[other]"), is_cut);
    }
}

#[test]
fn endless_frames_lose_their_lines_and_then_their_names() {
    let mut recorder = Run::new().recorder;
    let first = recorder.frame(frame("first:1"));
    let kept: Vec<Frame> = (0..10_000)
        .map(|index| {
            let id = recorder.frame(frame(&format!("{index:0500}:7")));
            recorder.get(id).clone()
        })
        .collect();
    assert_eq!((kept[7_000].line, kept[7_100].line), (Some(7), None));
    assert_eq!((kept[9_300].name.len(), &*kept[9_400].name), (500, "[other]"));
    assert_eq!(recorder.frame(frame("first:1")), first);
}

#[test]
fn endless_threads_steps_and_commands_are_folded() {
    let mut run = Run::new();
    let stack = run.stack("work");
    let threads = (0..3_000).map(|thread| key(Some(0), "a.out", thread));
    let steps = (0..3_000)
        .map(|step| ThreadKey { step: Some(step.to_string()), ..key(Some(1), "a.out", 0) });
    let commands = (0..3_000).map(|command| key(Some(2), &command.to_string(), 0));
    for key in threads
        .chain(steps)
        .chain(commands)
        .chain((0..3_000).map(|rank| key(Some(rank + 3), "b", 0)))
    {
        let thread = run.recorder.thread(key);
        run.recorder.add(sample(thread, &stack, Computing, 1.0));
    }
    run.advance(1.0);
    let profile = run.profile();
    let threads = &profile.nodes[0].threads;
    assert_eq!(
        (threads[2_047].thread, threads[2_048].thread, threads.len()),
        (2_047, OTHER_THREADS, 4_097)
    );
    let report = profile.report(&cpu(), &[]);
    assert_same(report.total_seconds, 12_000.0);
    report.ranks[..3].iter().for_each(|rank| assert_same(rank.totals.cpu_seconds, 3_000.0));
    assert_eq!((report.steps.len(), report.threads.len()), (100, 512));
}

#[test]
fn endless_files_fold_into_their_folders_and_a_late_busy_one_is_kept() {
    let mut run = Run::new();
    let main = run.thread(None, "a.out", 0);
    let io = FileIo { read_bytes: Some(10), opens: 1.0, ..FileIo::default() };
    for index in 0..20_000 {
        let path = format!("/data/train/{}/{index}.jpg", index % 2_000);
        run.recorder.add_file_io(main, &path, io);
        if index % 1_000 == 999 && index > 6_000 {
            run.add_wait(main, "load", &path, 0.001);
            if index > 15_000 {
                run.add_wait(main, "save", "/out/model.pt", 0.5);
            }
            run.advance(1.0);
        }
    }
    let profile = run.profile();
    assert!(profile.paths.len() < 3_072);
    assert_eq!(
        profile.nodes[0].io.iter().filter_map(|entry| entry.io.read_bytes).sum::<u64>(),
        200_000
    );
    let report = profile.report(&cpu(), &[]);
    assert_eq!(report.files[0].path, "/out/model.pt");
    assert_same(report.files[0].wait_seconds, 2.5);
    let folded = report.files.iter().find(|row| row.path == "/data/train/*").unwrap();
    assert!(folded.opens > 10_000.0, "{folded:?}");
    assert_near(folded.file_count as f64, folded.opens, 0.3 * folded.opens);
}

#[test]
fn endless_stacks_keep_their_functions_shares() {
    let mut run = Run::new();
    let main = run.thread(None, "a.out", 0);
    let frames = run.stack(&Vec::from_iter((0..40).map(|index| format!("f{index}"))).join(";"));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut first_leaf_count = 0;
    run.repeat(100, |run| {
        for _ in 0..200 {
            let mut stack = frames[..1].to_vec();
            stack.extend((0..12).map(|_| frames[rng.usize(5..40)]));
            let leaf = rng.usize(1..5);
            first_leaf_count += u32::from(leaf == 1);
            stack.push(frames[leaf]);
            run.recorder.add(sample(main, &stack, Computing, 0.005));
        }
    });
    let profile = run.profile();
    assert!(profile.stacks.len() < 112_000, "{}", profile.stacks.len());
    let report = profile.report(&cpu(), &[]);
    assert_same(report.total_seconds, 100.0);
    assert_near(
        function(&report, "f0").self_fraction,
        f64::from(first_leaf_count) / 20_000.0,
        0.003,
    );
    assert!(report.functions.iter().all(|row| row.name != "[other]"));
}

#[test]
fn names_that_do_not_compress_still_fit() {
    let mut run = Run::new();
    let mut rng = fastrand::Rng::with_seed(1);
    for thread in 0..40 {
        let thread = run.thread(None, "a.out", thread);
        let mut name = || String::from_iter((0..500).map(|_| rng.alphanumeric()));
        let stack = Vec::from_iter((0..200).map(|_| name())).join(";");
        run.add(thread, &stack, Computing, 1.0);
    }
    run.advance(1.0);
    assert!(run.recorder.encode(&[], &[]).len() <= MAX_STACK_PROFILE_BYTES);
    assert_same(run.report(cpu()).total_seconds, 40.0);
}

#[test]
fn a_wide_job_gives_each_node_fewer_bytes() {
    let [narrow, wide] = [1, 2_000].map(|job_nodes| {
        let mut run = Run::on("n1", job_nodes);
        let main = run.thread(Some(0), "a.out", 0);
        let mut rng = fastrand::Rng::with_seed(1);
        run.repeat(100, |run| {
            run.add(main, "main;hot", Computing, 0.6);
            for _ in 0..20 {
                run.add(main, &format!("main;rare;f{:x}", rng.u64(..)), Computing, 0.02);
            }
        });
        let report = run.report(cpu());
        assert_near(function(&report, "hot").self_fraction, 0.6, 0.005);
        assert_near(function(&report, "rare").total_fraction, 0.4, 0.005);
        run.recorder.encode(&[], &[]).len()
    });
    assert!(wide <= 8_000 && narrow > 16_000, "{narrow} and {wide}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn totals_by_thread_and_activity_are_exact(
        seed: u64,
        job_nodes in prop::sample::select(&[1, 500, 5_000][..]),
        thread_count in 1..20_u32,
        seconds in 1..700_usize,
    ) {
        let mut run = Run::on("n1", job_nodes);
        let mut rng = fastrand::Rng::with_seed(seed);
        let threads = Vec::from_iter((0..thread_count).map(|id| run.thread((id % 3).checked_sub(1), "a.out", id)));
        let frames = run.stack("a;b;c;d;e;f;g");
        let mut expected = BTreeMap::<_, u64>::new();
        run.repeat(seconds, |run| {
            for _ in 0..rng.usize(..20) {
                let thread = rng.u32(..thread_count);
                let activity = Activity::ALL[rng.usize(..10)];
                let stack = Vec::from_iter((0..rng.usize(..5)).map(|_| frames[rng.usize(..8)]));
                let micros = rng.u64(1..1_000_000) >> rng.u32(..16);
                run.recorder.add(sample(threads[thread as usize], &stack, activity, micros as f64 / 1e6));
                *expected.entry((thread, activity)).or_default() += micros;
            }
            if rng.u8(..) < 8 {
                run.mark("phase");
            }
        });
        expected.retain(|_, micros| *micros > 0);
        let profile = StackProfile::merge([run.profile()]);
        let mut found = BTreeMap::<_, u64>::new();
        for row in profile.nodes[0].intervals.iter().flat_map(|interval| &interval.rows) {
            *found.entry((row.thread, row.state.activity)).or_default() += row.micros();
        }
        prop_assert_eq!(found, expected);

        let cut = Some(at(rng.f64() * seconds as f64));
        let whole = profile.report(&wall(), &[]);
        let parts = [(None, cut), (cut, None)].map(|(from, to)| profile.report(&StackSelection { from, to, ..wall() }, &[]));
        assert_same(parts[0].total_seconds + parts[1].total_seconds, whole.total_seconds);
        prop_assert!(whole.wall_time.total() <= seconds as f64 + 0.01);
    }
}
