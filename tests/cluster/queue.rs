//! Submitting, ordering and listing jobs, and what a job inherits.

use anthill_test_support::harness::{Cluster, eventually, succeeded, text};
use serde_json::json;

#[test]
fn jobs_wait_their_turn_and_say_why() {
    let cluster = Cluster::start_with(&["--cpus", "2", "--mem", "256M"]);
    cluster.run("policy --policy fcfs");
    let first =
        cluster.submit(&["--mem", "200M"], "until [ -e go ]; do sleep 0.1; done; echo 1 >>order");
    let second = cluster.submit(&["--mem", "200M", "--cpus", "2"], "echo 2 >>order");
    let dropped = cluster.submit(&[], "echo dropped >>order");
    let third = cluster.submit(&[], "echo 3 >>order");
    eventually("the last job knows why it waits", || {
        cluster.job(&third)["reason"] == "waiting behind job 2"
    });
    assert_eq!(cluster.job(&second)["reason"], "waiting for free CPUs");
    let node = &cluster.json(&["nodes"])[0];
    assert_eq!((&node["cpus_allocated"], &node["jobs"]), (&json!(1), &json!([first])));

    cluster.ok(&["cancel", &dropped]);
    cluster.write("go", "");
    cluster.ok(&["wait", &first, &second, &third]);
    assert_eq!(cluster.read("order"), "1\n2\n3\n");
    assert_eq!(cluster.finished(&dropped)["state"], "cancelled");
    let (reader, closed) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(
        cluster.command(&["wait", &dropped, "--json"]).stdout(closed).status().unwrap().code(),
        Some(1)
    );
    assert!(cluster.json(&["jobs", "--all"])[0].get("findings").is_none());
    assert_eq!(cluster.json(&["jobs"]), json!([]));
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 4);
    assert_eq!(cluster.json(&["jobs", "--all", "--user", "no-such-user"]), json!([]));
}

#[test]
fn a_job_has_its_submitters_directory_umask_environment_and_limits_and_not_the_daemons() {
    let cluster = Cluster::stopped();
    let up = r#"trap '' USR1; exec 9>leaked; DAEMONS=secret "$ANTHILL" up --detach --port 0"#;
    succeeded(cluster.shell(up).output().unwrap());
    cluster.write(
        "job.sh",
        r#"echo "${PWD##*/} $(umask) $(ulimit -n) $ANTHILL_JOB_ID [${DAEMONS-}] $#:$1:$2"
        printf %s "$ODD" | od -An -tx1
        [ -e /proc/$$/fd/9 ] && echo leaked
        kill -USR1 $$"#,
    );
    let submit = r#"mkdir 'a b' && cd 'a b' && umask 027 && ulimit -Sn 321 &&
        ODD=$(printf 'x\n\377') "$ANTHILL" submit --output 'out-%j' ../job.sh one -- '--two 2'"#;
    assert_eq!(succeeded(cluster.shell(submit).output().unwrap()), "1\n");
    assert_eq!(cluster.finished("1")["reason"], "killed by SIGUSR1");
    assert_eq!(cluster.read("a b/out-1"), "a b 0027 321 1 [] 2:one:--two 2\n 78 0a ff\n");
}

#[test]
fn a_script_is_copied_when_submitted_and_runs_with_crlf_and_a_byte_order_mark() {
    let cluster = Cluster::start_with(&["--cpus", "1"]);
    cluster.submit(&[], "until [ -e go ]; do sleep 0.1; done");
    cluster.write("job.sh", "\u{feff}#!/usr/bin/env sh\r\nif true; then\r\n  echo clean\r\nfi\r\n");
    let id = cluster.ok(&["submit", "job.sh"]);
    cluster.write("job.sh", "echo edited");
    cluster.write("go", "");
    assert_eq!(cluster.ok(&["logs", "--follow", id.trim()]), "clean\n");
    assert_eq!(cluster.job(id.trim())["name"], "job.sh");
}

#[test]
fn a_job_that_cannot_start_fails_with_the_reason() {
    let cluster = Cluster::start();
    cluster.write("job.sh", "#!/no/such/shell\n");
    let job = cluster.finished(cluster.ok(&["submit", "job.sh"]).trim());
    assert_eq!(
        (&job["exit_code"], &job["reason"]),
        (&json!(127), &json!("the command /no/such/shell was not found"))
    );
}

#[test]
fn down_cancels_jobs_and_keeps_history() {
    let cluster = Cluster::start_with(&["--cpus", "1"]);
    let ids = [(); 2].map(|()| cluster.submit(&[], "echo $$ >>pid; exec sleep 600"));
    cluster.pid_in("pid");
    cluster.ok(&["down"]);
    cluster.ok(&["up", "--detach"]);
    assert_eq!(cluster.json(&["nodes"])[0]["cpus"], 1);
    assert_eq!(ids.map(|id| cluster.job(&id)["state"].clone()), ["cancelled"; 2]);
    assert_eq!(cluster.read("pid").lines().count(), 1);
    assert_eq!(cluster.submit(&[], "true"), "3");
}

#[test]
fn a_jobs_name_stays_text_in_a_terminal_and_a_spreadsheet() {
    let cluster = Cluster::start();
    let name = "=1+1,\"\x1b[2J\n";
    let id = cluster.submit(&["--name", name], "true");
    assert_eq!(cluster.finished(&id)["name"], name);
    for command in [&["jobs", "--all"][..], &["job", &id]] {
        assert!(cluster.ok(command).contains("=1+1,\"\\u{1b}[2J\\n"));
    }
    let csv = cluster.ok(&["jobs", "--all", "--format", "csv"]);
    assert!(csv.lines().nth(1).unwrap().starts_with("1,\"'=1+1,\"\"\\u{1b}[2J\\n\","), "{csv}");
}

#[test]
fn doctor_names_the_tier_that_jobs_get() {
    let cluster = Cluster::start();
    let tier = cluster.json(&["nodes"])[0]["containment"].as_str().unwrap().replace('_', " ");
    let checks = cluster.json(&["doctor"]);
    assert_eq!(checks[0]["check"], "containment");
    assert!(checks[0]["detail"].as_str().unwrap().starts_with(&tier), "{checks}");
}

#[test]
fn the_demo_runs_real_programs_until_ctrl_c() {
    let cluster = Cluster::stopped();
    let up = cluster.command(&["up", "--demo", "--port", "0", "--cpus", "4"]).spawn().unwrap();
    eventually("the demo's jobs are submitted", || {
        cluster.output(&["status"]).status.success()
            && cluster.output(&["job", "4"]).status.success()
    });
    cluster.await_state("3", "out_of_memory");
    assert!(cluster.ok(&["logs", "1"]).starts_with("Round 1: generating\n"));
    anthill_test_support::harness::signal(up.id(), nix::sys::signal::Signal::SIGINT);
    let output = up.wait_with_output().unwrap();
    assert!(text(&output.stderr).contains("The cluster has stopped"));
    assert!(succeeded(output).starts_with("http://127.0.0.1:"));
    eventually("the cluster has gone", || cluster.processes().is_empty());
}
