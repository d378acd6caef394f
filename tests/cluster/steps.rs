//! Jobs on several nodes, their steps, and `shell`.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;

use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, is_alive, kill_and_wait, number, signal, succeeded, text,
};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::json;

fn two_nodes() -> Cluster {
    Cluster::start_with(&["--nodes", "2", "--cpus", "4"])
}

/// Submits a script in which `run` stands for `anthill run`.
fn submit(cluster: &Cluster, options: &str, script: &str) -> String {
    let script = format!("run() {{ '{}' run \"$@\"; }}\n{script}", Cluster::binary());
    cluster.submit(&options.split(' ').collect::<Vec<_>>(), &script)
}

fn sorted(lines: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = lines.lines().collect();
    lines.sort();
    lines
}

#[test]
fn tasks_know_their_rank_and_node_and_their_input_and_output_are_relayed() {
    let cluster = two_nodes();
    let id = submit(
        &cluster,
        "--nodes 2 --tasks 3",
        r#"echo $ANTHILL_NODES $ANTHILL_TASKS $ANTHILL_NODE >job
        mkdir here; cd here; export SET=later
        run --label sh -c 'echo $ANTHILL_RANK/$ANTHILL_SIZE $ANTHILL_LOCAL_RANK/$ANTHILL_LOCAL_SIZE $ANTHILL_NODE_RANK/$ANTHILL_NODE_COUNT \
            $ANTHILL_NODE $ANTHILL_FIRST_NODE $ANTHILL_FIRST_ADDRESS $SET ${PWD##*/}' >../places
        seq 200000 | run --on node-2 sh -c 'cat; echo $ANTHILL_FIRST_NODE >&2' 2>../errors | cksum >../sums
        seq 200000 | cksum >>../sums
        run sh -c 'for n in $(seq 20); do printf a; sleep 0.02; echo b; sleep 0.01; done' >../lines
        run yes | head -1
        run --tasks 9 true; run --on node-7 true; run --gpus 1 true; run --tasks 1 no-such-program; echo $?"#,
    );
    assert_eq!(cluster.finished(&id)["state"], "completed");
    assert_eq!(cluster.read("job"), "node-[1-2] 3 node-1\n");
    let places = ["0: 0/3 0/2 0/2 node-1", "1: 1/3 1/2 0/2 node-1", "2: 2/3 0/1 1/2 node-2"];
    assert_eq!(
        sorted(&cluster.read("places")),
        places.map(|place| format!("{place} node-1 127.0.0.1 later here"))
    );
    let sums = cluster.read("sums");
    assert_eq!((sorted(&sums)[0], cluster.read("errors").as_str()), (sorted(&sums)[1], "node-2\n"));
    // A partial line is sent on its own if its rank is kept off the CPU for 200 ms, so not every
    // line is whole.
    let lines = cluster.read("lines");
    assert_eq!(["a", "b", "\n"].map(|one| lines.matches(one).count()), [60; 3]);
    assert!(lines.lines().filter(|line| *line == "ab").count() >= 45, "{lines}");
    let log = cluster.ok(&["logs", &id]);
    for said in [
        "y\n",
        "do not fit in the job's 3 CPUs",
        "which are node-[1-2]",
        "leave out --gpus",
        "no-such-program was not found\n127\n",
    ] {
        assert!(log.contains(said), "{log}");
    }
}

#[test]
fn usage_is_kept_for_each_rank_and_each_node() {
    let cluster = two_nodes();
    let spin = format!("exec '{}' spin 0.$((ANTHILL_RANK * 3 + 2))", *WORKLOAD);
    let ran = cluster
        .output(&["run", "--nodes", "2", "--tasks", "3", "--label", "--", "sh", "-c", &spin]);
    let said = succeeded(ran);
    let job = cluster.job("1");
    for (n, line) in sorted(&said).iter().enumerate() {
        let own = line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        let rank = &job["ranks"][n];
        assert_eq!(
            (&rank["rank"], &rank["node"]),
            (&json!(n), &json!(format!("node-{}", n / 2 + 1)))
        );
        assert!((own..own + 0.15).contains(&number(&rank["cpu_seconds"])), "{job}");
    }
    let [first, second] = [0, 1].map(|n| number(&job["allocation"][n]["usage"]["cpu_seconds"]));
    assert!(
        first >= 0.7
            && second >= 0.8
            && (first + second - number(&job["usage"]["cpu_seconds"])).abs() < 1e-6,
        "{job}"
    );
}

#[test]
fn one_rank_that_dies_ends_the_job_with_its_rank_and_cause() {
    let cluster = two_nodes();
    let only = |rank: u32, then: &str| {
        format!("run sh -c 'trap \"\" TERM; [ $ANTHILL_RANK = {rank} ] && {then}; sleep 600'")
    };
    let job = cluster.finished(&submit(&cluster, "--nodes 2 --tasks 4", &only(2, "exit 7")));
    assert_eq!(
        (&job["exit_code"], &job["reason"]),
        (&json!(7), &json!("rank 2 on node-2 exited with code 7"))
    );

    for (rank, node) in [(3, "node-2"), (1, "node-1")] {
        let script = only(rank, &format!("exec \"{}\" hog 300", *WORKLOAD)) + "; sleep 600";
        let job = cluster.finished(&submit(&cluster, "--nodes 2 --tasks 4 --mem 100M", &script));
        let reason =
            format!("rank {rank} on {node} was killed at the job's memory limit of 100 MiB");
        assert_eq!(
            (&job["state"], &job["reason"]),
            (&json!("out_of_memory"), &json!(reason)),
            "{job}"
        );
    }
    let id = submit(
        &cluster,
        "--nodes 2",
        "run --keep-going sh -c '[ $ANTHILL_RANK = 0 ] && exit 3; sleep 1; echo last'",
    );
    assert_eq!(cluster.finished(&id)["exit_code"], 3);
    assert!(cluster.ok(&["logs", &id]).starts_with("last\n"));
}

#[test]
fn small_steps_wait_for_each_others_cpus_and_use_every_node() {
    let cluster = two_nodes();
    let script = "for n in 1 2 3 4 5; do
            run --tasks 1 sh -c 'mkdir $ANTHILL_NODE && sleep 0.5 && rmdir $ANTHILL_NODE && echo $ANTHILL_NODE' >>ran &
        done; wait";
    cluster.finished(&submit(&cluster, "--nodes 2", script));
    let ran = cluster.read("ran");
    assert!(ran.lines().count() == 5 && ran.contains("node-1") && ran.contains("node-2"), "{ran}");
}

#[test]
fn signals_reach_the_tasks_or_the_script_and_a_warning_comes_before_the_limit() {
    let cluster = two_nodes();
    let task = "trap \"echo task >>got\" USR1; echo >>ready; until [ -e go ]; do sleep 0.1; done";
    let id = submit(
        &cluster,
        "--nodes 2",
        &format!("trap 'echo script >>got' USR1; run sh -c '{task}' & until wait $!; do :; done"),
    );
    eventually("both tasks are ready", || cluster.read("ready") == "\n\n");
    cluster.ok(&["signal", "usr1", &id]);
    eventually("both have it", || cluster.read("got") == "task\ntask\n");
    cluster.ok(&["signal", "B:SIGUSR1", &id]);
    eventually("the script has it", || cluster.read("got") == "task\ntask\nscript\n");
    cluster.write("go", "");
    assert_eq!(cluster.finished(&id)["state"], "completed");

    let job = cluster.finished(&submit(
        &cluster,
        "--time 60s --signal USR2@58",
        "trap 'exit 0' USR2; sleep 600 & wait",
    ));
    assert!(job["state"] == "completed" && number(&job["elapsed_seconds"]) >= 2.0, "{job}");
}

#[test]
fn an_attached_job_passes_signals_on_and_ends_with_its_command() {
    let cluster = two_nodes();
    let start = |name: &str| {
        let task = format!("echo $$ >{name}-$ANTHILL_RANK; exec sleep 600");
        let run =
            cluster.command(&["run", "--nodes", "2", "--", "sh", "-c", &task]).spawn().unwrap();
        (run, [0, 1].map(|rank| cluster.pid_in(&format!("{name}-{rank}"))))
    };
    let (run, _) = start("first");
    signal(run.id(), Signal::SIGTERM);
    assert_eq!(run.wait_with_output().unwrap().status.code(), Some(143));

    let (mut run, tasks) = start("second");
    kill_and_wait(run.id());
    run.wait().unwrap();
    assert_eq!(cluster.finished("2")["state"], "cancelled");
    assert_eq!(tasks.map(is_alive), [false; 2]);

    let (run, _) = start("third");
    cluster.ok(&["cancel", "3"]);
    assert!(text(&run.wait_with_output().unwrap().stderr).contains("was cancelled by"));
}

#[test]
fn a_shell_has_a_real_terminal() {
    let cluster = two_nodes();
    let size = nix::pty::Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut keys = File::from(terminal.master);
    let its = File::from(terminal.slave);
    let mut shell = cluster.command(&["shell", "--on", "node-2"]);
    shell.env("SHELL", "/bin/sh").stdin(its.try_clone().unwrap()).stdout(its.try_clone().unwrap());
    let shell = shell.spawn().unwrap();
    let screen = Arc::new(Mutex::new(String::new()));
    let mut shown = keys.try_clone().unwrap();
    let seen = screen.clone();
    std::thread::spawn(move || {
        let mut bytes = [0; 4096];
        while let Ok(length @ 1..) = shown.read(&mut bytes) {
            seen.lock().push_str(&text(&bytes[..length]));
        }
    });
    let mut answers = |typed: &str, expected: &str| {
        keys.write_all(typed.as_bytes()).unwrap();
        eventually(&format!("the screen shows {expected}"), || screen.lock().contains(expected));
    };
    answers("echo $ANTHILL_NODE $(stty size </dev/tty)\n", "node-2 31 97");
    answers("sh -c 'echo $((6 * 7))nd; exec sleep 600'\n", "42nd");
    answers("\x03", "^C");
    answers("echo status $?\n", "status 130");
    succeeded(cluster.shell("stty rows 40 cols 120").stdin(its).output().unwrap());
    signal(shell.id(), Signal::SIGWINCH);
    answers("until stty size | grep 120; do sleep 0.1; done; exit 5\n", "40 120");
    assert_eq!(shell.wait_with_output().unwrap().status.code(), Some(5));
}
