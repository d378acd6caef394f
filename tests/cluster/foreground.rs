//! `anthill run`, with and without a running cluster.

use std::process::{Child, Command};

use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, is_alive, number, signal, succeeded, text,
};
use nix::sys::signal::Signal;

#[test]
fn with_no_set_up_a_command_is_profiled_and_reported_afterwards() {
    let cluster = Cluster::stopped();
    let in_new_home = |arguments: &[&str]| {
        let mut command: Command = cluster.command(arguments);
        command
            .env_remove("ANTHILL_DIR")
            .env_remove("XDG_STATE_HOME")
            .env("HOME", cluster.path(""));
        command.output().unwrap()
    };
    let run = in_new_home(&["run", "--", &WORKLOAD, "spin", "1.5"]);
    let summary = text(&run.stderr);
    assert!(succeeded(run).starts_with("cpu 1.5"));
    assert!(
        summary.starts_with("Job 1 (workload) completed\n") && summary.contains("/jobs/1\n"),
        "{summary}"
    );
    assert!(cluster.path(".local/state/anthill").is_dir());
    assert_eq!(cluster.processes(), [""; 0], "the cluster outlived the command");

    succeeded(in_new_home(&["report", "1", "-o", "profile.html"]));
    let report = cluster.read("profile.html");
    assert!(
        report.len() < 1_000_000
            && report.contains("id=\"chart-cpu\"")
            && report.contains("this job")
    );
    assert!(!report.contains("<script src") && !report.contains("/assets/"));
    let job: serde_json::Value =
        serde_json::from_str(&succeeded(in_new_home(&["job", "1", "--json"]))).unwrap();
    assert!(number(&job["usage"]["cpu_seconds"]) >= 1.5);
    assert_eq!(cluster.processes(), [""; 0]);
}

#[test]
fn two_at_once_both_work_and_the_last_one_stops_the_cluster() {
    let cluster = Cluster::stopped();
    let run = |script| cluster.command(&["run", "sh", "-c", script]).spawn().unwrap();
    let first = run("until [ -e second ]; do sleep 0.1; done; echo one");
    let second = run("touch second; until [ -e go ]; do sleep 0.1; done; echo two");
    assert_eq!(succeeded(first.wait_with_output().unwrap()), "one\n");
    cluster.write("go", "");
    assert_eq!(succeeded(second.wait_with_output().unwrap()), "two\n");
    assert_eq!(cluster.processes(), [""; 0]);
}

#[test]
fn several_may_race_to_create_the_cluster() {
    let cluster = Cluster::stopped();
    let runs = ["a", "b", "c", "d"]
        .map(|word| (word, cluster.command(&["run", "echo", word]).spawn().unwrap()));
    for (word, run) in runs {
        assert_eq!(succeeded(run.wait_with_output().unwrap()).trim(), word);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 4);
}

#[test]
fn pipelines_and_nested_runs_do_not_wait_for_each_other() {
    let cluster = Cluster::stopped();
    cluster.ok(&["up", "--detach", "--port", "0", "--cpus", "1"]);
    let nested = r#"timeout 60 "$ANTHILL" run -- "$ANTHILL" run -- echo inner"#;
    assert_eq!(succeeded(cluster.shell(nested).output().unwrap()), "inner\n");
    cluster.ok(&["down"]);
    let pipeline =
        r#"run() { timeout 60 "$ANTHILL" run -- "$@"; }; run seq 200000 | run cat | run wc -l"#;
    assert_eq!(succeeded(cluster.shell(pipeline).output().unwrap()).trim(), "200000");
}

#[test]
fn a_job_has_the_priority_and_limits_of_its_own_run() {
    let cluster = Cluster::start();
    let look = r#"sh -c 'nice; ulimit -t; grep Cpus_allowed: /proc/self/status'"#;
    let through = |run: &str| {
        let confined = format!(
            "ulimit -St 100; cpu=$(taskset -cp $$ | grep -o '[0-9]*$'); nice -n 7 taskset -c $cpu {run} {look}"
        );
        succeeded(cluster.shell(&confined).output().unwrap())
    };
    assert_eq!(through(r#""$ANTHILL" run --"#), through(""));
}

#[test]
fn on_a_terminal_the_job_reads_and_writes_it_directly() {
    let cluster = Cluster::start();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let script = "[ -t 0 ] && [ -t 1 ] && read -r key <&2 && echo $key >typed";
    let mut run = cluster.command(&["run", "sh", "-c", script]);
    let end = || terminal.slave.try_clone().unwrap();
    nix::unistd::write(&terminal.master, b"q\n").unwrap();
    assert!(run.stdin(end()).stdout(end()).stderr(end()).status().unwrap().success());
    assert_eq!(cluster.read("typed"), "q\n");
}

#[test]
fn output_that_someone_made_non_blocking_arrives_whole() {
    let cluster = Cluster::start();
    let (mut reader, writer) = std::io::pipe().unwrap();
    nix::fcntl::fcntl(&writer, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    let script = "head -c 100000 /dev/zero; echo $$ >pid; head -c 900000 /dev/zero";
    let run = cluster.command(&["run", "sh", "-c", script]).stdout(writer).spawn().unwrap();
    cluster.pid_in("pid");
    assert_eq!(std::io::copy(&mut reader, &mut std::io::sink()).unwrap(), 1_000_000);
    succeeded(run.wait_with_output().unwrap());
}

#[test]
fn input_output_and_status_pass_through() {
    let cluster = Cluster::start();
    let piped = r#"printf 'a\0b' | "$ANTHILL" run -- sh -c 'cat; echo oops >&2; exit 42'"#;
    let output = cluster.shell(piped).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(42), &b"a\0b"[..]));
    assert!(text(&output.stderr).starts_with("oops\nJob 1 (sh) failed with exit code 42\n"));
    assert!(cluster.ok(&["logs", "1"]).contains("oops"));

    assert_eq!(
        succeeded(cluster.shell(r#""$ANTHILL" run yes | head -n 2"#).output().unwrap()),
        "y\ny\n"
    );
    assert_eq!(cluster.output(&["run", "sh", "-c", "kill -USR1 $$"]).status.code(), Some(138));
    let limited = r#"ulimit -Sf 100; "$ANTHILL" run seq 100000 | wc -l"#;
    assert_eq!(succeeded(cluster.shell(limited).output().unwrap()).trim(), "100000");
    let missing = cluster.output(&["run", "no-such-program"]);
    assert_eq!(missing.status.code(), Some(127));
    assert!(text(&missing.stderr).contains("the command no-such-program was not found"));
}

fn sleeper(cluster: &Cluster) -> (Child, u32) {
    let run =
        cluster.command(&["run", "sh", "-c", "echo $$ >pid; exec sleep 600"]).spawn().unwrap();
    (run, cluster.pid_in("pid"))
}

#[test]
fn ctrl_z_and_ctrl_c_reach_the_job() {
    let cluster = Cluster::start();
    let (run, job) = sleeper(&cluster);
    let is_stopped =
        |pid| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("State:\tT");
    signal(run.id(), Signal::SIGTSTP);
    eventually("both are suspended", || is_stopped(job) && is_stopped(run.id()));
    signal(run.id(), Signal::SIGCONT);
    eventually("the job goes on", || !is_stopped(job));
    signal(run.id(), Signal::SIGINT);
    assert_eq!(run.wait_with_output().unwrap().status.code(), Some(130));
    assert_eq!(cluster.job("1")["state"], "cancelled");
}

#[test]
fn killing_run_stops_its_job_and_the_cluster_that_it_started() {
    let cluster = Cluster::stopped();
    let (mut run, job) = sleeper(&cluster);
    run.kill().and_then(|()| run.wait()).unwrap();
    eventually("everything has stopped", || !is_alive(job) && cluster.processes().is_empty());
}

#[test]
fn a_foreground_job_needs_neither_agent_nor_collector() {
    let cluster = Cluster::start();
    let script = "echo $$ >pid; until [ -e go ]; do sleep 0.1; done; echo done; exit 9";
    let run = cluster.command(&["run", "sh", "-c", script]).spawn().unwrap();
    cluster.pid_in("pid");
    cluster.kill_daemons();
    cluster.write("go", "");
    let output = run.wait_with_output().unwrap();
    assert_eq!((output.status.code(), text(&output.stdout)), (Some(9), "done\n".into()));
    assert!(text(&output.stderr).contains("at its peak"));
}
