//! Upgrades a cluster of release 0.1 one machine at a time, as `docs/install.md` describes.
//!
//! `ANTHILL_TEST_OLD_BINARY` names that release's binary, which `tests/system/run upgrade` builds.

mod old_data;
mod old_jobs;
mod samples;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, eventually, let_seconds_pass, named, refused, succeeded, text,
};

use old_data::OldData;
use old_jobs::OldJobs;
use samples::SpoolRecorder;

const COLLECTORS: [&str; 3] = ["c1", "c2", "c3"];
/// The nodes that run jobs.
const NODES: [&str; 2] = ["n1", "n2"];
/// A drained node that is off until the end of the upgrade, with unsent samples in its spool.
const ABSENT_NODE: &str = "n3";
/// Nodes offer enough CPUs for all the jobs at once.
const AGENT_CONFIG: &str = "cpus = 32\nallow_root_jobs = true";

/// Runs a step, with whichever release the job's first node has by then.
const STEP: &str = "bin/$ANTHILL_NODE/anthill run -- echo step";

/// Commands whose log entries release 0.1 cannot read.
const NEW_COMMANDS: [&str; 3] = ["qos set urgent", "node trust n2", "policy --public-queue off"];
const REPLACE_KEYS: &str = "keys replace --yes";

fn old_binary() -> String {
    std::env::var("ANTHILL_TEST_OLD_BINARY").expect("run `tests/system/run upgrade`")
}

fn old_cluster() -> EnrolledCluster {
    let site = EnrolledCluster::empty(None);
    for machine in COLLECTORS.into_iter().chain(NODES).chain([ABSENT_NODE]) {
        site.on(machine).install(&old_binary());
    }
    let mut site = site.with(3, 0);
    site.scratch.add_gauge("n1", "door");
    site.scratch.write("door.prom", "door_open 0.25\n");
    for node in NODES.into_iter().chain([ABSENT_NODE]) {
        site.add_with(node, AGENT_CONFIG, &[]);
    }
    site.await_health();
    assert_eq!(versions(&site), ["0.1.0"; 6]);
    site
}

fn versions(site: &EnrolledCluster) -> Vec<String> {
    let status = site.status("c1");
    let machines = ["collectors", "nodes"].iter().flat_map(|kind| status[kind].as_array().unwrap());
    machines.map(|machine| machine["version"].as_str().unwrap_or_default().into()).collect()
}

/// Restarts all the collectors, which makes them seal their samples into segments. The absent node
/// goes off while they are down.
fn restart_collectors(site: &mut EnrolledCluster) {
    for collector in COLLECTORS {
        site.stop(collector);
    }
    let_seconds_pass(3.0);
    site.kill(ABSENT_NODE);
    for collector in COLLECTORS {
        site.start(collector);
    }
    site.await_health();
}

/// Submits a job that runs a step on both nodes.
fn submit_probe(user: &Cluster) -> String {
    user.submit(&["--nodes", "2", "--name", "probe"], STEP)
}

#[track_caller]
fn await_probe(user: &Cluster, id: &str) {
    let job = user.finished(id);
    assert_eq!((&job["state"], &job["attempt"]), (&"completed".into(), &1.into()), "{job}");
    assert_eq!(user.ok(&["logs", id]), "step\nstep\n");
}

/// Follows steps 2 and 3 of the procedure, and submits a job at each stage.
fn upgrade(site: &mut EnrolledCluster, machine: &str, jobs: &mut OldJobs) {
    println!("upgrading {machine}");
    let local = site.on(machine);
    let elsewhere = site.on(if machine == "n1" { "n2" } else { "n1" });
    local.install(&Cluster::binary());
    await_probe(&local, &submit_probe(&local));

    jobs.before_stop(site, machine);
    site.stop(machine);
    let submitted_meanwhile = submit_probe(&elsewhere);
    jobs.while_stopped(site, machine);
    site.start(machine);

    eventually("the cluster can survive a loss again", || {
        let status = text(&local.output(&["status"]).stdout);
        status.contains("The cluster can survive the loss of any one collector.")
    });
    await_probe(&elsewhere, &submitted_meanwhile);
    await_probe(&local, &submit_probe(&local));
}

/// Restores a backup on a new machine beside the running cluster, and checks that it has the old
/// data and can run a job.
fn assert_restores(
    site: &mut EnrolledCluster,
    (collector, node): (&str, &str),
    backup: &str,
    check: impl Fn(&Cluster),
) {
    println!("restoring {backup} on {collector}");
    succeeded(site.enrolling(collector, &["restore", backup, "--name", collector, "--drill"]));
    site.start(collector);
    site.await_status(collector, "it has a quorum", |status| status["quorum"] == true);
    let restored = site.on(collector);
    check(&restored);
    site.add(node, collector, &[]);
    site.await_status(collector, "the node is up", |it| named(&it["nodes"], node)["state"] == "up");
    assert_eq!(restored.finished(&restored.submit(&["--on", node], "true"))["state"], "completed");
    site.stop(node);
    site.stop(collector);
}

/// Checks that release 0.1 refuses what it cannot read, without calling it damaged.
fn assert_old_release_refuses_new_data(site: &mut EnrolledCluster) {
    site.on("c7").install(&old_binary());
    let restore = site.enrolling("c7", &["restore", "new.backup", "--name", "c7", "--drill"]);
    let complaint = refused(restore, 1);
    assert!(complaint.contains("backup that this release can read"), "{complaint}");

    eventually("the format is raised", || site.scratch.read("c3/collector/data/format") == "2");
    site.stop("c3");
    site.on("c3").install(&old_binary());
    site.spawn("c3");
    assert!(!site.exited("c3") && site.log("c3").contains("the data has format \"2\""));
    site.on("c3").install(&Cluster::binary());
    site.start("c3");
    site.await_health();
}

#[test]
#[ignore = "needs the binary of release 0.1"]
fn a_cluster_of_the_first_release_is_upgraded_while_jobs_run_and_loses_nothing() {
    let mut site = old_cluster();
    let spools = SpoolRecorder::start(&site);
    let data = OldData::create(&mut site, restart_collectors);
    let mut jobs = OldJobs::start(&site);
    let c1 = site.on("c1");
    let script =
        format!("{STEP}; echo lasting >>starts; until [ -e last ]; do sleep 1; done; {STEP}");
    let lasting_job = site.on("n1").submit(&["--nodes", "2"], &script);
    eventually("the lasting job runs", || site.starts("lasting") == 1);
    c1.run("backup old.backup");

    upgrade(&mut site, "c1", &mut jobs);
    for command in NEW_COMMANDS.into_iter().chain([REPLACE_KEYS]) {
        c1.refuses(command, 1, "upgrade");
    }
    // Until every collector is upgraded, one can go back without a backup.
    site.stop("c1");
    c1.install(&old_binary());
    site.start("c1");
    site.await_health();
    for machine in COLLECTORS.into_iter().chain(NODES) {
        upgrade(&mut site, machine, &mut jobs);
        data.assert_kept(&c1);
    }
    site.on(ABSENT_NODE).install(&Cluster::binary());
    site.start(ABSENT_NODE);
    eventually("every machine is upgraded", || versions(&site) == [anthill_protocol::VERSION; 6]);

    data.assert_still_in_use(&site);
    for command in NEW_COMMANDS {
        c1.run(command);
    }
    let spanning_job = jobs.spanning_job();
    let finished = jobs.finish(&site);
    c1.run(&format!("node resume {ABSENT_NODE}"));
    site.await_health();
    spools.assert_all_stored(&site, &spanning_job);
    for collector in COLLECTORS {
        data.assert_kept(&site.on(collector));
        data.assert_open_to_new_queries(&site.on(collector));
    }

    c1.run("backup new.backup");
    assert_restores(&mut site, ("c4", "n4"), "old.backup", |restored| {
        data.assert_kept(restored);
        data.assert_open_to_new_queries(restored);
        assert_eq!(restored.job(&spanning_job)["name"], "single");
    });
    assert_restores(&mut site, ("c5", "n5"), "new.backup", |restored| {
        data.assert_kept(restored);
        data.assert_open_to_new_queries(restored);
        for job in &finished {
            let copy = restored.job(job["id"].as_str().unwrap());
            for field in ["state", "exit_code", "started_at", "ended_at", "usage"] {
                assert_eq!(copy[field], job[field], "{field} of {job}");
            }
        }
    });
    // The backup from before the upgrade is the way back to the old release.
    for machine in ["c6", "n6"] {
        site.on(machine).install(&old_binary());
    }
    assert_restores(&mut site, ("c6", "n6"), "old.backup", |restored| data.assert_kept(restored));
    assert_old_release_refuses_new_data(&mut site);

    // This comes last because it ends the old tokens. A job of the old release must outlive it.
    eventually("the keys are replaced", || {
        c1.output(&Vec::from_iter(REPLACE_KEYS.split(' '))).status.success()
    });
    site.await_health();
    site.scratch.write("last", "");
    assert_eq!(c1.finished(&lasting_job)["state"], "completed");
    assert_eq!(c1.ok(&["logs", &lasting_job]), "step\n".repeat(4));
    await_probe(&c1, &submit_probe(&c1));
}
