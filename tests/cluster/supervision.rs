//! Jobs whose supervision fails, or that reach a default limit.

use std::fs;

use anthill_test_support::enrolled::{DEFAULT_AGENT_CONFIG, EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{
    Cluster, eventually, is_alive, kill_and_wait, signal, succeeded,
};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

/// Starts a sleeping job, and returns its id, its pid and its supervisor's pid.
fn start_sleeper(cluster: &Cluster, name: &str, options: &[&str]) -> (String, u32, u32) {
    let script = format!("echo $PPID >{name}-supervisor; echo $$ >{name}; exec sleep 600");
    let id = cluster.submit(options, &script);
    (id, cluster.pid_in(name), cluster.pid_in(&format!("{name}-supervisor")))
}

#[test]
fn a_stopped_supervisor_does_not_let_its_job_outlive_a_limit_or_cancel() {
    let cluster = Cluster::start();
    let (cancelled, cancelled_pid, supervisor) = start_sleeper(&cluster, "cancelled", &[]);
    signal(supervisor, Signal::SIGSTOP);
    let limited =
        cluster.submit(&["--time", "2s"], "kill -STOP $PPID; echo $$ >pid; exec sleep 600");
    cluster.ok(&["cancel", &cancelled]);
    assert_eq!(cluster.finished(&cancelled)["state"], "cancelled");
    assert_eq!(cluster.finished(&limited)["state"], "timeout");
    assert!(!is_alive(cancelled_pid) && !is_alive(cluster.pid_in("pid")));

    let (_, _, supervisor) = start_sleeper(&cluster, "last", &[]);
    let parent = |pid| procfs::process::Process::new(pid).unwrap().stat().unwrap().ppid;
    // A supervisor's parent is its profiler process.
    let forks_supervisors = parent(parent(supervisor as i32)) as u32;
    signal(forks_supervisors, Signal::SIGSTOP);
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");

    cluster.kill_daemons();
    signal(supervisor, Signal::SIGSTOP);
    cluster.ok(&["down"]);
    assert!(!is_alive(cluster.pid_in("last")));
}

#[test]
fn the_agent_reports_a_hung_supervisor_and_ends_its_job_only_when_that_is_due() {
    /// The request that asks a supervisor for the end of its job's log.
    const TAIL_REQUEST: [u8; 1] = [2];
    let cluster = Cluster::start();
    let attempt_file =
        |id: &str, name| cluster.path(format!("cluster/node-1/attempts/{id}.1/{name}"));
    // A supervisor without a log writes the reply itself, so it hangs when it opens a FIFO that has
    // no reader.
    let hang_supervisor = |id: &str| {
        nix::unistd::mkfifo(&attempt_file(id, "tail.draft"), Mode::S_IRWXU).unwrap();
        fs::write(attempt_file(id, "control"), TAIL_REQUEST).unwrap();
    };
    let release_supervisor = |id: &str| fs::read(attempt_file(id, "tail.draft")).unwrap();

    let (unlimited, unlimited_pid, _) = start_sleeper(&cluster, "a", &["--output", "/dev/null"]);
    hang_supervisor(&unlimited);
    let (limited, limited_pid, _) =
        start_sleeper(&cluster, "b", &["--output", "/dev/null", "--time", "8s"]);
    hang_supervisor(&limited);

    eventually("status warns", || cluster.ok(&["status"]).contains("node-1 reports a problem"));
    let problems = cluster.json(&["nodes"])[0]["problems"].to_string();
    assert!(problems.contains(&format!("supervisor of job {unlimited} does not")), "{problems}");
    eventually("the job with a limit is killed", || !is_alive(limited_pid));
    assert!(is_alive(unlimited_pid));
    cluster.ok(&["cancel", &unlimited]);
    eventually("the cancelled job is killed", || !is_alive(unlimited_pid));

    for (id, state) in [(&limited, "timeout"), (&unlimited, "cancelled")] {
        release_supervisor(id);
        assert_eq!(cluster.finished(id)["state"], state);
    }
    eventually("the warning has gone", || !cluster.ok(&["status"]).contains("a problem"));
}

#[test]
#[ignore = "needs cgroups"]
fn a_job_has_a_limit_on_processes_which_its_failure_names() {
    let cluster = Cluster::start();
    let own_limit = r#"path=$(grep -E ':pids:|^0::' /proc/self/cgroup | head -n 1 | cut -d: -f3-)
        cat "/sys/fs/cgroup/pids$path/pids.max" || cat "/sys/fs/cgroup$path/pids.max""#;
    let id = cluster.submit(&[], &format!("({own_limit}) 2>/dev/null"));
    cluster.finished(&id);
    let default: u32 = cluster.ok(&["logs", &id]).trim().parse().unwrap();
    assert!((1000..=16_384).contains(&default), "{default}");

    let cluster = Cluster::start_with(&["--max-job-processes", "20"]);
    let start = |count| format!("for n in $(seq {count}); do sleep 600 & done");
    let within = cluster.finished(&cluster.submit(&[], &format!("{}; exit 3", start(19))));
    assert_eq!(within["exit_code"], 3, "{within}");
    assert!(!within["reason"].to_string().contains("limit"), "{within}");
    let past =
        cluster.finished(&cluster.submit(&["--time", "40s"], &format!("{}; exit 3", start(20))));
    assert!(past["reason"].to_string().contains("limit of 20 processes"), "{past}");
}

#[test]
fn a_local_node_comes_back_from_damage_to_any_of_its_files_with_its_job() {
    let cluster = Cluster::start();
    let id = cluster.submit(&[], &format!("echo $$ >pid; {LONG_JOB}"));
    cluster.pid_in("pid");
    kill_and_wait(cluster.pid("nodes"));
    for file in ["roster", "attempts/disk", "reactions", "alerts", "confined", "spool/lost"] {
        cluster.write(&format!("cluster/node-1/{file}"), "damaged");
    }
    cluster.ok(&["up", "--detach"]);
    cluster.write("go", "");
    assert_eq!(cluster.finished(&id)["state"], "completed");
}

#[test]
fn a_workstation_whose_terms_are_damaged_stops_sharing_until_told() {
    let cluster = Cluster::start_with(&["--workstation"]);
    kill_and_wait(cluster.pid("nodes"));
    cluster.write("cluster/node-1/sharing", "damaged");
    cluster.ok(&["up", "--detach"]);
    eventually("sharing is paused", || cluster.json(&["nodes"])[0]["recalled"] == "paused");
    cluster.ok(&["sharing", "resume"]);
    eventually("sharing goes on", || cluster.json(&["nodes"])[0]["recalled"] != "paused");
}

#[test]
fn an_enrolled_agent_names_a_remedy_that_works_for_each_damaged_file() {
    let mut site = EnrolledCluster::new(1, 1);
    let complaint_about = |site: &mut EnrolledCluster, file: &str| {
        site.stop("n1");
        fs::write(site.dir("n1").join(file), "damaged").unwrap();
        site.spawn("n1");
        assert!(!site.exited("n1"));
        site.log("n1").lines().last().unwrap().to_owned()
    };
    let runs_jobs = |site: &mut EnrolledCluster| {
        site.start("n1");
        site.await_health();
        site.on("n1").ok(&["run", "--", "true"]);
    };

    let complaint = complaint_about(&mut site, "roster");
    assert!(complaint.contains("roster") && complaint.contains("collectors = ["), "{complaint}");
    let address = site.on("c1").address();
    site.configure("n1", &format!("[agent]\n{DEFAULT_AGENT_CONFIG}\ncollectors = ['{address}']"));
    runs_jobs(&mut site);
    assert!(anthill_agent::has_roster(&site.dir("n1")));

    let complaint = complaint_about(&mut site, "credentials");
    assert!(
        complaint.contains("delete the file") && complaint.contains("--replace"),
        "{complaint}"
    );
    fs::remove_file(site.dir("n1").join("credentials")).unwrap();
    succeeded(site.enrolling("n1", &["join", &site.invite("n1", "c1", &["--replace"])]));
    runs_jobs(&mut site);
}
