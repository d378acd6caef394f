//! Tests of the totals that are kept of a finished job.

use super::*;

fn rounded<Name>(rows: Vec<(Name, f64)>) -> Vec<(Name, f64)> {
    rows.into_iter().map(|(name, seconds)| (name, (seconds * 100.0).round() / 100.0)).collect()
}

#[test]
fn functions_and_libraries_are_totalled_up_to_the_cut_off() {
    let mut run = Run::new();
    let thread = run.thread(None, "solver", 0);
    run.repeat(10, |run| {
        run.add(thread, "main;solve:4", Activity::Computing, 0.3);
        run.add(thread, "main;solve:5", Activity::Computing, 0.3);
        run.add(thread, "main;libm.so!libm.so+0x10", Activity::Computing, 0.1);
        run.add(thread, "main;libm.so!libm.so+0x20", Activity::Computing, 0.1);
        run.add(thread, "main;nap", Activity::Sleep, 0.2);
    });
    run.mark("stuck");
    run.repeat(5, |run| run.add(thread, "main;MPI_Recv", Activity::Mpi, 1.0));

    let cpu = run.profile().cpu_use(Some(at(10.0)));
    assert_same(cpu.seconds, 8.0);
    assert_same(cpu.total_seconds, 13.0);
    let name = |name: &str, module: &str| (name.to_owned(), Some(module.to_owned()));
    let expected = [(name("solve", "a.out"), 6.0), (name("[no symbols]", "libm.so"), 2.0)];
    assert_eq!(rounded(cpu.functions), expected);
    assert_eq!(rounded(cpu.libraries), [("libm.so".to_owned(), 2.0)]);
    assert_eq!(cpu.longest_command.unwrap(), "solver");
}

#[test]
fn time_goes_to_the_installed_python_package_that_the_user_called() {
    let mut run = Run::new();
    let thread = run.thread(None, "python3", 0);
    let python = |file: &str, package: &str| Frame {
        kind: FrameKind::Python,
        file: Some(file.into()),
        ..frame(&format!("{package}!call"))
    };
    let runpy = python("/usr/lib/python3.11/runpy.py", "runpy");
    let pandas = python("/env/site-packages/pandas/core/frame.py", "pandas");
    let numpy = frame("_multiarray_umath.cpython-311-x86_64-linux-gnu.so!matmul");
    let stacks =
        [(vec![&runpy, &pandas, &numpy], 0.5), (vec![&runpy, &numpy], 0.3), (vec![&runpy], 0.2)];
    for (frames, seconds) in stacks {
        let stack = Vec::from_iter(frames.into_iter().map(|it| run.recorder.frame(it.clone())));
        run.recorder.add(sample(thread, &stack, Activity::Computing, seconds));
    }
    run.advance(1.0);
    let packages = rounded(run.profile().cpu_use(None).python_packages);
    assert_eq!(packages, [("pandas".to_owned(), 0.5), ("numpy".to_owned(), 0.3)]);
}
