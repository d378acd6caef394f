//! Kills daemons with `kill -9` while a job runs.

use std::fs;

use anthill_test_support::harness::{
    Cluster, eventually, is_alive, kill_and_wait, let_seconds_pass, now, seconds_within, signal,
    succeeded,
};
use nix::sys::signal::Signal;

/// A script that counts its starts, and exits with 7 once the file `go` exists.
const JOB: &str = "echo start >>starts; echo $$ >pid; until [ -e go ]; do sleep 0.1; done; exit 7";

#[track_caller]
fn assert_one_point_each(cluster: &Cluster, subject: [&str; 2], seconds: &[i64]) {
    assert!(seconds.len() >= 2);
    let points = |metric| cluster.points(&[metric, subject[0], subject[1]]);
    eventually("the backlog has arrived", || {
        let counts = points("samples");
        seconds.iter().all(|second| counts.contains(&(*second, Some(1.0))))
    });
    assert!(points("samples").iter().all(|(_, count)| count.is_none_or(|count| count == 1.0)));
    let cpu = points("cpu_used_cores");
    for second in seconds {
        let found = cpu.iter().filter(|(at, value)| at == second && value.is_some());
        assert_eq!(found.count(), 1, "second {second} in {cpu:?}");
    }
}

#[track_caller]
fn assert_ran_once(cluster: &Cluster, id: &str) {
    let job = cluster.finished(id);
    assert_eq!(
        (&job["state"], &job["exit_code"], &job["attempt"]),
        (&"failed".into(), &7.into(), &1.into())
    );
    assert_eq!(cluster.read("starts"), "start\n");
}

fn with_running_job() -> (Cluster, String, f64) {
    let cluster = Cluster::start();
    let id = cluster.submit(&[], JOB);
    cluster.pid_in("pid");
    (cluster, id, now())
}

#[test]
fn a_job_outlives_its_agent_and_is_sampled_whenever_one_runs() {
    let (cluster, id, started) = with_running_job();
    let agent = cluster.pid("nodes");
    let first_life = seconds_within(started, let_seconds_pass(3.0));
    eventually("they have been sampled", || {
        cluster.missing_samples("node-1", &first_life).is_empty()
    });
    kill_and_wait(agent);
    let dead = seconds_within(now(), let_seconds_pass(2.5));
    cluster.ok(&["up", "--detach"]);
    // `up` returns after the first sample, so the second in which it returns counts too.
    let second_life = seconds_within(now().floor(), let_seconds_pass(3.0));
    cluster.write("go", "");

    assert_ran_once(&cluster, &id);
    let ran = [first_life, second_life].concat();
    assert_one_point_each(&cluster, ["--node", "node-1"], &ran);
    assert_one_point_each(&cluster, ["--job", &id], &ran);
    let points = cluster.points(&["cpu_used_cores", "--job", &id]);
    assert!(
        dead.iter().all(|second| points.contains(&(*second, None))),
        "a gap was filled: {points:?}"
    );
}

#[test]
fn a_job_outlives_the_collector_and_no_second_is_lost() {
    let (cluster, id, started) = with_running_job();
    for _ in 0..2 {
        let collector = cluster.pid("collectors");
        let_seconds_pass(2.0);
        kill_and_wait(collector);
        let_seconds_pass(2.0);
        cluster.ok(&["up", "--detach"]);
    }
    let ran = seconds_within(started, let_seconds_pass(1.0));
    cluster.write("go", "");

    assert_ran_once(&cluster, &id);
    assert_one_point_each(&cluster, ["--node", "node-1"], &ran);
    assert_one_point_each(&cluster, ["--job", &id], &ran);
}

#[test]
fn a_job_that_ends_with_everything_dead_keeps_its_exit_code_and_spooled_samples() {
    let (cluster, id, started) = with_running_job();
    let agent = cluster.pid("nodes");
    let collector = cluster.pid("collectors");
    kill_and_wait(collector);
    let spooled = seconds_within(started, let_seconds_pass(3.0));
    // Wait a fixed time, since no daemon can be asked whether the last sample has reached the
    // spool.
    let_seconds_pass(2.0);
    kill_and_wait(agent);
    cluster.write("go", "");
    eventually("the job has exited", || !is_alive(cluster.pid_in("pid")));
    cluster.ok(&["up", "--detach"]);

    assert_ran_once(&cluster, &id);
    assert_one_point_each(&cluster, ["--job", &id], &spooled);
}

#[test]
fn the_supervisor_enforces_the_time_limit_alone() {
    let cluster = Cluster::start();
    let daemons = [cluster.pid("nodes"), cluster.pid("collectors")];
    let id = cluster.submit(&["--time", "3s"], JOB);
    let job = cluster.pid_in("pid");
    daemons.into_iter().for_each(kill_and_wait);
    eventually("the job has been stopped", || !is_alive(job));
    assert_eq!(cluster.finished(&id)["state"], "timeout");
}

#[test]
fn reading_history_after_a_crash_leaves_running_jobs_alone() {
    let (cluster, id, _) = with_running_job();
    cluster.kill_daemons();
    assert_eq!(cluster.job(&id)["state"], "running");
    cluster.write("go", "");
    assert_ran_once(&cluster, &id);
}

#[test]
fn a_job_on_a_silent_node_is_unreachable_until_the_node_returns() {
    let cluster = Cluster::start_with(&["--nodes", "2"]);
    let id = cluster.submit(&["--on", "node-1"], JOB);
    cluster.pid_in("pid");
    kill_and_wait(cluster.pid("nodes"));
    cluster.await_state(&id, "unreachable");
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["nodes"][0], "node-2");
    cluster.ok(&["up", "--detach"]);
    assert_eq!(cluster.job(&id)["state"], "running");
    cluster.ok(&["cancel", &id]);
    assert_eq!(cluster.finished(&id)["state"], "cancelled");
}

#[test]
fn jobs_submitted_through_crashes_each_run_once() {
    let cluster = Cluster::start();
    let mut ids = Vec::new();
    for victim in ["nodes", "collectors", "nodes", "collectors"] {
        let pid = cluster.pid(victim);
        ids.extend((0..8).map(|_| cluster.submit(&[], "echo $ANTHILL_JOB_ID >>starts; sleep 0.1")));
        kill_and_wait(pid);
        cluster.ok(&["up", "--detach"]);
    }
    cluster.ok(&["wait"].into_iter().chain(ids.iter().map(String::as_str)).collect::<Vec<_>>());
    let mut starts: Vec<String> = cluster.read("starts").lines().map(Into::into).collect();
    starts.sort_by_key(|id| id.parse::<u32>().unwrap());
    assert_eq!(starts, ids);
}

#[test]
fn a_deleted_or_damaged_sled_directory_is_rebuilt_from_the_files() {
    let cluster = Cluster::start();
    let sealed = cluster.submit_workload(&[], "spin", "2");
    cluster.finished(&sealed);
    cluster.ok(&["down"]);
    cluster.ok(&["up", "--detach"]);
    let logged = cluster.submit_workload(&[], "spin", "2");
    cluster.finished(&logged);
    let_seconds_pass(2.0);
    let history = || {
        let jobs = [&sealed, &logged]
            .map(|id| (cluster.job(id), cluster.points(&["cpu_used_cores", "--job", id])));
        (cluster.json(&["jobs", "--all"]), jobs)
    };
    let before = history();
    assert!(
        before.1.iter().all(|(_, points)| points
            .iter()
            .filter(|(_, value)| value.is_some())
            .count()
            >= 2)
    );

    let sled = cluster.path("cluster/collector-1/data/sled");
    let damages: [&dyn Fn() -> std::io::Result<()>; 2] = [&|| fs::remove_dir_all(&sled), &|| {
        fs::write(sled.join("conf"), "nonsense, of some length")
    }];
    for damage in damages {
        kill_and_wait(cluster.pid("collectors"));
        damage().unwrap();
        cluster.ok(&["up", "--detach"]);
        assert_eq!(history(), before);
    }
}

#[test]
fn daemons_whose_directory_is_deleted_stop_by_themselves() {
    let cluster = Cluster::start();
    let daemons = [cluster.pid("nodes"), cluster.pid("collectors")];
    eventually("the folder is deleted", || fs::remove_dir_all(cluster.path("cluster")).is_ok());
    eventually("the daemons have stopped", || !daemons.into_iter().any(is_alive));
}

#[test]
fn a_submission_that_a_stalled_collector_takes_late_is_one_job_with_an_id() {
    let cluster = Cluster::start();
    let collector = cluster.pid("collectors");
    signal(collector, Signal::SIGSTOP);
    let submit = cluster.command(&["submit", "--", "true"]).spawn().unwrap();
    let_seconds_pass(6.5);
    signal(collector, Signal::SIGCONT);
    assert_eq!(succeeded(submit.wait_with_output().unwrap()), "1\n");
    assert_eq!(cluster.submit(&[], "true"), "2");
}

#[test]
fn commands_skip_a_frozen_agent() {
    let cluster = Cluster::start_with(&["--nodes", "2"]);
    signal(cluster.pid("nodes"), Signal::SIGSTOP);
    succeeded(cluster.shell(r#"timeout 50 "$ANTHILL" status"#).output().unwrap());
}

#[test]
fn down_cancels_the_queue_of_a_dead_collector() {
    let cluster = Cluster::start_with(&["--cpus", "1"]);
    cluster.submit(&[], JOB);
    let queued = cluster.submit(&[], "touch ran");
    kill_and_wait(cluster.pid("collectors"));
    cluster.ok(&["down"]);
    assert_eq!(cluster.finished(&queued)["reason"], "cancelled by `anthill down`");
    assert!(!cluster.path("ran").exists());
}
