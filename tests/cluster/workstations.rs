//! Jobs on workstations, whose owners come first.

use std::fs;
use std::os::unix::process::CommandExt;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, kill_and_wait, let_seconds_pass, named, now, number, refused,
    signal, succeeded,
};
use anthill_test_support::namespaces::Network;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::as_root::{U1, U2, as_user};
use crate::logins::Logins;

/// Starts workstations with thresholds so high that the load of other tests is not taken for the
/// owner's.
fn undisturbed(nodes: &str) -> Cluster {
    let cluster = Cluster::start_with(&["--workstation", "--cpus", "64", "--nodes", nodes]);
    cluster.run("sharing set --busy 1000 --reserve 4M");
    cluster
}

fn ticking(cluster: &Cluster, name: &str, options: &[&str]) -> String {
    let id = cluster.submit_workload(options, "tick", name);
    await_tick(cluster, name);
    id
}

#[track_caller]
fn await_tick(cluster: &Cluster, name: &str) {
    let before = cluster.read(name);
    eventually("the job goes on", || cluster.read(name) != before);
}

/// Waits until `progress` has stayed the same for two seconds.
#[track_caller]
fn await_standstill<T: PartialEq>(progress: impl Fn() -> T) {
    let mut last = (progress(), now());
    eventually("the job stands still", || {
        if progress() != last.0 {
            last = (progress(), now());
        }
        now() > last.1 + 2.0
    });
}

#[test]
fn an_owner_pauses_jobs_with_no_collector_and_that_time_is_not_charged() {
    let cluster = undisturbed("1");
    let id = ticking(&cluster, "ticks", &["--time", "30s"]);
    kill_and_wait(cluster.pid("collectors"));
    assert!(cluster.run("sharing pause").contains("its owner has paused sharing"));
    await_standstill(|| cluster.read("ticks"));
    let_seconds_pass(29.0);
    assert_eq!(cluster.json(&["sharing", "resume"])[0]["recalled"], Value::Null);
    await_tick(&cluster, "ticks");
    cluster.write("go", "");
    cluster.run("up --detach");
    let job = cluster.finished(&id);
    assert_eq!(job["state"], "completed");
    assert!(
        number(&job["suspended_seconds"]) >= 2.5 && number(&job["lost"]["owner_seconds"]) >= 2.5,
        "{job}"
    );
    assert!(cluster.get(&format!("/jobs/{id}")).contains("to the owner"));
}

#[test]
fn a_job_that_the_cluster_has_suspended_goes_on_without_it() {
    let cluster = undisturbed("1");
    let id = ticking(&cluster, "ticks", &[]);
    cluster.run("sharing pause");
    cluster.await_state(&id, "suspended");
    await_standstill(|| cluster.read("ticks"));
    kill_and_wait(cluster.pid("collectors"));
    cluster.run("sharing resume");
    await_tick(&cluster, "ticks");
    cluster.write("go", "");
    cluster.run("up --detach");
    assert_eq!(cluster.finished(&id)["state"], "completed");
}

#[test]
fn a_job_leaves_its_other_nodes_when_one_stays_away() {
    let cluster = undisturbed("2");
    cluster.run("sharing set --patience 2s");
    let id = cluster.submit(&["--nodes", "2", "--no-requeue"], "echo $$ >pid; exec sleep 600");
    let script = cluster.pid_in("pid");
    let other = number(&cluster.json(&["status"])["nodes"][1]["pid"]);
    kill_and_wait(other as u32);
    eventually("the script has been ended", || !anthill_test_support::harness::is_alive(script));
    cluster.run("up --detach");
    assert_eq!(cluster.finished(&id)["state"], "preempted");
}

#[test]
fn memory_that_a_job_has_yet_to_touch_is_not_offered_again() {
    let cluster = undisturbed("1");
    let spare = number(&cluster.json(&["sharing"])[0]["spare_memory_bytes"]);
    cluster.run(&format!(
        "sharing set --reserve {:.0}M",
        spare / 2.0 / anthill_test_support::harness::MIB
    ));
    // The collector learns of the reserve with the next sample.
    let_seconds_pass(3.0);
    let size = format!("{:.0}M", 0.35 * spare / anthill_test_support::harness::MIB);
    let first = ticking(&cluster, "ticks", &["--mem", &size]);
    let second = cluster.submit(&["--mem", &size], "true");
    let_seconds_pass(3.0);
    assert_eq!(cluster.job(&second)["state"], "pending");
    cluster.ok(&["cancel", &first]);
    assert_eq!(cluster.finished(&second)["state"], "completed");
}

#[test]
fn jobs_run_at_idle_priority_and_leave_when_the_owners_patience_is_up() {
    let cluster = undisturbed("1");
    let asking = cluster.submit(&[], "chrt -p $$; ionice");
    cluster.finished(&asking);
    let said = cluster.ok(&["logs", &asking]);
    assert!(said.contains("SCHED_IDLE") && said.ends_with("\nidle\n"), "{said}");

    let again = ticking(&cluster, "again", &[]);
    let once = ticking(&cluster, "once", &["--no-requeue"]);
    cluster.run("sharing pause");
    cluster.await_state(&again, "suspended");
    assert_eq!(cluster.json(&["nodes"])[0]["recalled"], "paused");
    cluster.run("sharing set --patience 1s");
    let ended = cluster.finished(&once);
    let reason = "was evicted from node-1 because its owner has paused sharing";
    assert_eq!([&ended["state"], &ended["reason"]], ["preempted", reason]);
    eventually("the other waits again", || {
        cluster.job(&again)["reason"].to_string().contains("their owners")
    });
    cluster.run("sharing pause --for 1s");
    cluster.write("go", "");
    assert_eq!(cluster.finished(&again)["attempt"], 2);
}

#[test]
fn only_what_is_within_the_owners_hours_and_above_their_reserve_is_offered() {
    let cluster = undisturbed("1");
    let another_day =
        (jiff::ZonedDateTime::now() + jiff::Span::new().days(3)).strftime("%a").to_string();
    for (terms, why) in [
        (format!("--hours {another_day}"), "off_hours"),
        ("--hours always --reserve 1000T".into(), "memory"),
    ] {
        cluster.run(&format!("sharing set {terms}"));
        eventually(why, || cluster.json(&["nodes"])[0]["recalled"] == why);
        assert_eq!(cluster.json(&["nodes"])[0]["cpus_free"], 0);
    }
    let id = cluster.submit(&["--workstations"], "true");
    assert_eq!(cluster.job(&id)["state"], "pending");
    cluster.refuses("sharing set --hours mon,wed18-8", 2, "it is unclear");
    cluster.run("sharing set --reserve 4M");
    assert_eq!(cluster.finished(&id)["state"], "completed");
}

#[test]
fn a_laptop_that_sleeps_holds_its_jobs_other_ranks_and_rejoins() {
    let cluster = undisturbed("2");
    let id = ticking(&cluster, "ticks", &["--nodes", "2"]);
    let agent = number(&named(&cluster.json(&["status"])["nodes"], "node-2")["pid"]) as u32;
    signal(agent, Signal::SIGSTOP);
    await_standstill(|| cluster.read("ticks"));
    eventually("the collector has hung up", || cluster.job(&id)["state"] == "unreachable");
    let_seconds_pass(8.0);
    signal(agent, Signal::SIGCONT);
    cluster.await_state(&id, "running");
    cluster.write("go", "");
    assert!(number(&cluster.finished(&id)["suspended_seconds"]) > 8.0);
}

#[test]
#[ignore = "needs root, test accounts and MPI"]
fn a_returning_owner_suspends_an_mpi_job_on_both_nodes_and_it_later_finishes() {
    let mut desks = [Logins::new(), Logins::new()];
    let mut site = EnrolledCluster::empty(Some(Network::create())).with(1, 0);
    for (node, desk) in ["n1", "n2"].into_iter().zip(&desks) {
        let settings = format!("cpus = 1\nowners = \"u2\"\nroot_cgroup = {:?}", desk.cgroup);
        site.add_with(node, &settings, &["--role", "workstation"]);
        succeeded(as_user(
            U2,
            &site.on(node),
            &["sharing", "set", "--busy", "0.5", "--quiet", "1s"],
        ));
    }
    site.await_health();
    assert!(
        refused(as_user(U1, &site.on("n2"), &["sharing", "pause"]), 1)
            .contains("only u2 may change")
    );
    let cluster = site.on("c1");
    assert!(
        refused(as_user(U1, &cluster, &["submit", "--", "true"]), 1).contains("--workstations")
    );

    let anthill = Cluster::binary();
    let program = crate::mpi::program();
    let rank = format!("echo $$ >$ANTHILL_NODE.pid; exec {program}.mpich until go");
    let script = format!("UCX_TLS=tcp,self {anthill} run -- sh -c '{rank}'");
    succeeded(as_user(
        U1,
        &cluster,
        &["submit", "--workstations", "--nodes", "2", "--", "sh", "-c", &script],
    ));
    await_tick(&cluster, "rounds");
    let ranks = ["n1.pid", "n2.pid"].map(|name| cluster.pid_in(name));
    let cpu_times =
        || ranks.map(|pid| fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap());

    desks[1].spin(U2);
    cluster.await_state("1", "suspended");
    await_standstill(cpu_times);
    let nodes = cluster.json(&["nodes"]);
    assert_eq!(json!([nodes[0]["recalled"], nodes[1]["recalled"]]), json!([null, "busy"]));
    desks[1].end_all();
    await_tick(&cluster, "rounds");
    cluster.write("go", "");
    // The program checks every message that it receives.
    let job = cluster.finished("1");
    assert_eq!(json!([job["state"], job["attempt"]]), json!(["completed", 1]), "{job}");
    assert_eq!(cluster.ok(&["logs", "1"]).matches(" 2 n").count(), 2);
    assert!(number(&job["lost"]["owner_seconds"]) >= 2.0, "{job}");
    assert!(number(&job["lost"]["suspension_seconds"]) < 0.5, "{job}");
    let usage = cluster.json(&["usage", "--by", "job"]);
    assert!(
        number(&usage[0]["cpu_seconds_allocated"]) < 2.0 * number(&job["elapsed_seconds"]) + 0.1
    );
}

#[test]
#[ignore = "needs root and test accounts"]
fn anyone_at_the_machine_may_pause_it_and_no_job_can_resume_it() {
    let cluster = undisturbed("1");
    let complaint =
        cluster.command(&["run", &Cluster::binary(), "sharing", "resume"]).uid(U1).gid(U1).output();
    assert!(
        anthill_test_support::harness::text(&complaint.unwrap().stderr).contains("a job may not")
    );
    succeeded(as_user(U1, &cluster, &["sharing", "pause"]));
    assert_eq!(cluster.json(&["sharing"])[0]["paused"], true);
}

#[test]
#[ignore = "needs root and two quiet cores"]
fn the_jobs_of_a_local_clusters_other_nodes_are_not_the_owners_load() {
    let cluster = Cluster::start_with(&["--workstation", "--cpus", "1", "--nodes", "2"]);
    cluster.run("sharing set --busy 0.8 --reserve 4M");
    let id = cluster.submit(&["--on", "node-1"], &format!("{} spin 6", *WORKLOAD));
    assert_eq!(cluster.finished(&id)["suspended_seconds"], 0.0);
    assert_eq!(cluster.json(&["sharing"])[1]["recalled"], Value::Null);
}
