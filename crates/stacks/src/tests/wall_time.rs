//! Where the time went, for the usual shapes of job.

use anthill_protocol::job::stacks::Activity::*;
use anthill_protocol::job::stacks::WallTime;

use super::*;

#[track_caller]
fn assert_split(time: WallTime, expected: &[(Activity, f64)]) {
    assert_same(time.total(), expected.iter().map(|(_, seconds)| seconds).sum());
    for &(activity, seconds) in expected {
        assert_near(time[activity], seconds, time.total() * 0.015);
    }
}

#[test]
fn parents_and_idle_helpers_do_not_dilute_a_program_that_sleeps() {
    let mut run = Run::new();
    let shell = run.thread(None, "bash", 0);
    let [main, progress, pool] = [0, 1, 2].map(|thread| run.thread(None, "a.out", thread));
    let mut second = 0;
    run.repeat(90, |run| {
        let (stack, activity) =
            if second < 60 { ("main;work", Computing) } else { ("main;nap", Sleep) };
        run.add(main, stack, activity, 1.0);
        run.add(shell, "libc!wait4", Processes, 1.0);
        run.add(progress, "libc!epoll_wait", Network, 0.999);
        run.add(progress, "libevent!dispatch", Computing, 0.001);
        let spin = if second == 0 { 0.1 } else { 0.0 };
        run.add(pool, "blas!sched_yield", Computing, spin);
        run.add(pool, "libc!pthread_cond_wait", Threads, 1.0 - spin);
        second += 1;
    });
    let report = run.report(wall());
    assert_split(report.wall_time, &[(Computing, 60.0), (Sleep, 30.0)]);
    assert_near(function(&report, "nap").self_fraction, 1.0 / 3.0, 0.005);
    assert!(report.functions.iter().all(|row| !row.name.contains("wait")));
    let working = report.threads.iter().filter(|row| row.is_working);
    assert_eq!(
        Vec::from_iter(working.map(|row| (&*row.command, row.thread))),
        [("a.out", Some(0))]
    );
    report.threads.iter().for_each(|row| assert_same(row.totals.wall_time.total(), 90.0));

    let helper = run.report(StackSelection { thread: Some(1), ..wall() });
    assert_split(helper.wall_time, &[(Network, 90.0)]);
    assert_eq!(helper.functions[0].name, "epoll_wait");
    let shell = run.report(StackSelection { command: Some("bash".into()), ..wall() });
    assert_split(shell.wall_time, &[(Processes, 90.0)]);
}

#[test]
fn a_scripts_sleep_counts_unless_something_else_works() {
    let mut run = Run::new();
    let [shell, sleep, make, cc1] =
        ["bash", "sleep", "make", "cc1"].map(|name| run.thread(None, name, 0));
    let wait = |run: &mut Run| {
        run.add(shell, "libc!wait4", Processes, 1.0);
        run.add(sleep, "libc!nanosleep", Sleep, 1.0);
    };
    run.repeat(1_000, wait);
    run.repeat(1_000, |run| {
        wait(run);
        run.add(make, "libc!wait4", Processes, 1.0);
        run.add(cc1, "compile", Computing, 8.0);
    });
    assert_split(run.report(cpu()).wall_time, &[(Sleep, 1_000.0), (Computing, 1_000.0)]);
}

#[test]
fn short_sleeps_between_short_commands_count() {
    let mut run = Run::new();
    let [shell, sleep, tool] = ["bash", "sleep", "tool"].map(|name| run.thread(None, name, 0));
    run.repeat(10, |run| {
        run.add(shell, "libc!wait4", Processes, 1.0);
        run.add(sleep, "libc!nanosleep", Sleep, 0.7);
        run.add(tool, "work", Computing, 0.3);
    });
    assert_split(run.report(cpu()).wall_time, &[(Sleep, 7.0), (Computing, 3.0)]);
}

#[test]
fn a_thread_at_an_openmp_barrier_counts_whether_it_spins_or_blocks() {
    for is_on_cpu in [false, true] {
        let mut run = Run::new();
        let [main, second] = [0, 1].map(|thread| run.thread(None, "a.out", thread));
        let barrier = run.stack("libgomp.so.1!libgomp.so.1+0x1f2e0");
        for _ in 0..3 {
            run.repeat(1, |run| {
                [main, second].into_iter().for_each(|id| run.add(id, "work", Computing, 1.0))
            });
            run.repeat(9, |run| {
                run.add(main, "work", Computing, 1.0);
                run.recorder.add(Sample { is_on_cpu, ..sample(second, &barrier, Threads, 1.0) });
            });
        }
        assert_split(run.report(cpu()).wall_time, &[(Computing, 16.5), (Threads, 13.5)]);
    }
}

#[test]
fn a_team_that_was_used_only_at_the_start_stops_counting() {
    let mut run = Run::new();
    let [main, second] = [0, 1].map(|thread| run.thread(None, "a.out", thread));
    run.add(second, "work", Computing, 0.1);
    run.repeat(300, |run| {
        run.add(main, "work", Computing, 1.0);
        run.add(second, "libgomp.so.1!wait", Threads, 1.0);
    });
    assert_near(run.report(cpu()).wall_time.threads_seconds, 2.0, 0.5);
}

#[test]
fn a_main_thread_that_joins_gives_way_to_its_workers() {
    for (wait, activity, margin) in [
        ("main;libc!__pthread_clockjoin_ex", Computing, 0.01),
        ("main;libc!__pthread_clockjoin_ex", Network, 0.01),
        ("main;libc!pthread_cond_wait", Computing, 1.1),
    ] {
        let mut run = Run::new();
        let [main, worker] = [0, 1].map(|thread| run.thread(None, "a.out", thread));
        run.repeat(2, |run| run.add(main, "main;load", Storage, 1.0));
        run.repeat(20, |run| {
            run.add(main, wait, Threads, 1.0);
            run.add(worker, "work", activity, 1.0);
        });
        assert_near(run.report(cpu()).wall_time[activity], 20.0, margin);
    }
}

#[test]
fn threads_that_contend_for_a_lock_wait_for_each_other() {
    let mut run = Run::new();
    let threads = [1, 2, 3, 4].map(|thread| run.thread(None, "a.out", thread));
    run.repeat(100, |run| {
        for thread in threads {
            run.add(thread, "work", Computing, 0.25);
            run.add(thread, "libc!pthread_mutex_lock", Threads, 0.75);
        }
    });
    assert_split(run.report(cpu()).wall_time, &[(Computing, 25.0), (Threads, 75.0)]);
}

#[test]
fn a_pipeline_counts_its_busy_end() {
    let mut run = Run::new();
    let [cat, gzip] = ["cat", "gzip"].map(|name| run.thread(None, name, 0));
    run.repeat(10, |run| {
        run.add(cat, "copy", Computing, 0.1);
        run.add(cat, "libc!write", Processes, 0.9);
        run.add(gzip, "deflate", Computing, 1.0);
    });
    assert_split(run.report(cpu()).wall_time, &[(Computing, 10.0)]);
}

#[test]
fn ranks_are_averaged_over_nodes_and_the_script_counts_between_steps() {
    let nodes = [("n1", 0..1), ("n2", 1..4)].map(|(node, ranks)| {
        let mut run = Run::on(node, 2);
        let is_first = ranks.start == 0;
        let launcher = run.thread(None, "launcher", 0);
        let ranks: Vec<ThreadId> = ranks.map(|rank| run.thread(Some(rank), "a.out", 0)).collect();
        run.repeat(20, |run| {
            run.add(launcher, "stage", if is_first { Storage } else { Network }, 1.0)
        });
        run.repeat(80, |run| {
            run.add(launcher, "libc!poll", Network, 1.0);
            let (stack, activity) = if is_first { ("solve", Computing) } else { ("MPI_Recv", Mpi) };
            ranks.iter().for_each(|&rank| run.add(rank, stack, activity, 1.0));
        });
        run.profile()
    });
    let profile = StackProfile::merge(nodes);
    let report = profile.report(&cpu(), &[]);
    assert_split(report.wall_time, &[(Storage, 20.0), (Computing, 20.0), (Mpi, 60.0)]);
    assert_split(report.steps[0].totals.wall_time, &[(Computing, 20.0), (Mpi, 60.0)]);
    assert_split(report.ranks[3].totals.wall_time, &[(Mpi, 80.0)]);
    assert_eq!(report.ranks[3].node.as_str(), "n2");
    assert_eq!(report.ranks[0].totals.top_function.as_deref(), Some("solve"));
    assert_eq!(report.choices.ranks, [0, 1, 2, 3]);
    let rank = profile.report(&StackSelection { rank: Some(0), ..cpu() }, &[]);
    assert_split(rank.wall_time, &[(Computing, 80.0)]);
    let node = profile.report(&StackSelection { node: "n2".parse().ok(), ..cpu() }, &[]);
    assert_split(node.wall_time, &[(Network, 20.0), (Mpi, 80.0)]);
}

#[test]
fn narrow_and_wide_steps_keep_their_weights_in_merged_intervals() {
    let mut run = Run::new();
    let ranks: Vec<ThreadId> = (0..16).map(|rank| run.thread(Some(rank), "a.out", 0)).collect();
    let stack = run.stack("work");
    for _ in 0..1_000 {
        run.repeat(1, |run| run.recorder.add(sample(ranks[0], &stack, Storage, 1.0)));
        run.repeat(1, |run| {
            ranks.iter().for_each(|&rank| run.recorder.add(sample(rank, &stack, Computing, 1.0)));
        });
    }
    let report = run.report(cpu());
    assert!(report.resolution_seconds >= 4.0);
    assert_split(report.wall_time, &[(Storage, 1_000.0), (Computing, 1_000.0)]);
}

#[test]
fn a_scripts_wait_does_not_dilute_a_deadlock_among_its_programs_threads() {
    let mut run = Run::new();
    let shell = run.thread(None, "bash", 0);
    let [main, worker] = [0, 1].map(|thread| run.thread(None, "a.out", thread));
    run.repeat(20, |run| {
        run.add(shell, "libc!wait4", Processes, 1.0);
        run.add(main, "main;libc!pthread_join", Threads, 1.0);
        run.add(worker, "work;libc!pthread_mutex_lock", Threads, 1.0);
    });
    assert_split(run.report(cpu()).wall_time, &[(Threads, 20.0)]);
}
