//! Tests both sides of the times and sizes at which behaviour changes.

use std::process::Stdio;

use anthill_test_support::harness::{
    Cluster, eventually, let_seconds_pass, signal, succeeded, text,
};
use nix::sys::signal::Signal;

#[test]
fn a_foreground_jobs_log_stops_at_16_mib_unless_it_was_asked_for() {
    const LIMIT: usize = 16 << 20;
    let cluster = Cluster::start();
    for (id, options, bytes, is_whole) in [
        ("1", "", LIMIT, true),
        ("2", "", LIMIT + 1, false),
        ("3", "--output log", LIMIT + 1, true),
    ] {
        let script =
            format!("$ANTHILL run {options} -- head -c {bytes} /dev/zero 2>errors | wc -c");
        assert_eq!(succeeded(cluster.shell(&script).output().unwrap()).trim(), bytes.to_string());
        let log = cluster.output(&["logs", id]).stdout;
        assert_eq!(log.len() == bytes && log.ends_with(&[0]), is_whole, "job {id}");
        assert_eq!(log.ends_with(b"use --output.]\n"), !is_whole, "job {id}");
    }
}

#[test]
fn scancel_reaches_more_jobs_than_fit_in_one_request() {
    let cluster = Cluster::start();
    let id = cluster.submit(&["--hold", "--array", "1-2001"], "true");
    let count = "squeue --noheader --array | wc -l";
    let script = format!("{count}; scancel {id}; {count}");
    let counts = succeeded(cluster.slurm_shell(&script).output().unwrap());
    assert_eq!(Vec::from_iter(counts.split_whitespace()), ["2001", "0"]);
}

#[test]
fn a_jobs_summary_lists_16_ranks_and_says_where_the_rest_are() {
    let cluster = Cluster::start();
    for tasks in [16, 17] {
        let script = format!("'{}' run --overlap --tasks {tasks} true", Cluster::binary());
        let id = cluster.submit(&[], &script);
        cluster.finished(&id);
        let summary = cluster.ok(&["job", &id]);
        let ranks = summary.lines().filter(|line| line.starts_with("Rank "));
        assert_eq!(ranks.count(), 16, "{summary}");
        assert_eq!(summary.contains("--json has all 17 ranks"), tasks == 17, "{summary}");
    }
}

#[test]
fn only_two_interrupts_within_two_seconds_end_a_job_that_handles_them() {
    let cluster = Cluster::start();
    let script = "trap 'echo >>handled' INT; echo $$ >pid; while :; do sleep 0.05; done";
    let mut run = cluster.command(&["run", "sh", "-c", script]).spawn().unwrap();
    cluster.pid_in("pid");
    signal(run.id(), Signal::SIGINT);
    eventually("the first is handled", || cluster.read("handled").len() == 1);
    let_seconds_pass(2.1);
    signal(run.id(), Signal::SIGINT);
    eventually("the second is handled", || cluster.read("handled").len() == 2);
    eventually("two in a row end it", || {
        signal(run.id(), Signal::SIGINT);
        run.try_wait().unwrap().is_some()
    });
    run.wait().unwrap();
    cluster.await_state("1", "cancelled");
}

#[test]
fn a_log_that_cannot_be_written_is_reported_and_the_output_still_arrives() {
    let cluster = Cluster::start();
    let output = cluster.output(&["run", "--output", "/dev/full", "--", "echo", "result"]);
    let errors = text(&output.stderr);
    assert!(errors.contains("log stops here") && errors.contains("No space left"), "{errors}");
    assert_eq!(succeeded(output), "result\n");
}

#[test]
fn an_archive_is_searched_eight_directories_down_and_says_where_it_stopped() {
    let cluster = Cluster::start();
    for job in ["archive/1/2/3/4/5/6/7/found", "archive/1/2/3/4/5/6/7/deep/missed"] {
        std::fs::create_dir_all(cluster.path(job)).unwrap();
        cluster.write(&format!("{job}/meta.json"), "not a job");
    }
    let errors = text(&cluster.output(&["import", "clustercockpit", "archive"]).stderr);
    assert!(errors.contains("7/found") && !errors.contains("missed"), "{errors}");
    assert!(errors.contains("7/deep, which is 8 directories down"), "{errors}");
}

#[test]
fn a_reader_that_has_paused_does_not_keep_a_jobs_allocation_and_misses_nothing() {
    let cluster = Cluster::start();
    // The output is just more than a pipe holds, so the tasks end while the relay is blocked.
    let mut run = cluster.command(&["run", "--tasks", "2", "head", "-c", "33000", "/dev/zero"]);
    let mut run = run.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the job has ended", || cluster.try_json(&["job", "1"])["state"] == "completed");
    assert!(run.try_wait().unwrap().is_none(), "the output has not been read yet");
    let output = run.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(output.stdout.iter().filter(|&&byte| byte == 0).count(), 66_000);
}
