//! Damaged and missing files, and the remedies that the daemons suggest.

use std::fs;
use std::path::Path;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, kill_and_wait, number, refused, text};
use serde_json::Value;

fn flip_byte(path: &Path, offset: impl FnOnce(&[u8]) -> usize) {
    let mut bytes = fs::read(path).unwrap();
    let offset = offset(&bytes);
    bytes[offset] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn damage(path: &Path) {
    flip_byte(path, |bytes| bytes.len() - 1);
}

fn set_rules(cluster: &Cluster) {
    cluster.run("partition set short --max-time 1h");
    cluster.run("user set everyone --max-queued 7");
    cluster.run("reserve --at +2d --for 1h --cpus 1");
}

fn rules(cluster: &Cluster) -> [Value; 3] {
    let booked = cluster.json(&["reservations"])[0]["id"].take();
    [cluster.json(&["partition"]), cluster.json(&["user"]), booked]
}

#[test]
fn a_sole_collector_repairs_its_small_files_and_loses_nothing() {
    let mut site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let dir = site.dir("c1");
    set_rules(&c1);
    let waiting = c1.submit(&["--hold"], "true");
    let before = (rules(&c1), c1.job(&waiting));
    let damages: [&dyn Fn(); 3] = [
        &|| damage(&dir.join("data/raft/member")),
        &|| fs::remove_file(dir.join("data/raft/member")).unwrap(),
        &|| ["settings", "credentials", "data/floors"].iter().for_each(|f| damage(&dir.join(f))),
    ];
    for damage in damages {
        site.stop("c1");
        damage();
        site.start("c1");
        site.await_status("c1", "it has a quorum", |status| status["quorum"] == true);
        assert_eq!((rules(&c1), c1.job(&waiting)), before);
    }
    c1.ok(&["release", &waiting]);
    assert_eq!(c1.finished(&waiting)["state"], "completed");

    site.stop("c1");
    damage(&dir.join("authority"));
    c1.refuses("collector", 1, "anthill restore");
}

#[test]
fn a_sole_collector_with_a_damaged_queue_stops_and_recovers_what_can_be_read() {
    let mut site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let raft = site.dir("c1").join("data/raft");
    set_rules(&c1);
    let before = rules(&c1);
    let recover = |site: &mut EnrolledCluster| {
        site.spawn("c1");
        assert!(!site.exited("c1"));
        let complaint = site.log("c1").lines().last().unwrap().to_owned();
        assert!(complaint.contains("recover --yes --without-queue"), "{complaint}");
        let output = c1.output(&["recover", "--yes", "--without-queue"]);
        assert!(output.status.success(), "{}", text(&output.stderr));
        site.start("c1");
        site.await_health();
        assert_eq!(rules(&c1), before);
        text(&output.stderr)
    };

    site.stop("c1");
    damage(&raft.join("snapshot"));
    assert!(!recover(&mut site).contains("are lost"), "the log has every decision");

    c1.run("partition set short --max-time 2h");
    c1.run("partition set short --max-time 1h");
    c1.run("partition set afterwards --max-time 1h");
    site.stop("c1");
    let files = fs::read_dir(raft.join("log")).unwrap().map(|file| file.unwrap().path());
    let log = files.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    flip_byte(&log, |bytes| bytes.windows(10).position(|word| word == b"afterwards").unwrap());
    c1.refuses("recover --yes", 1, "--without-queue");
    let said = recover(&mut site);
    assert!(said.contains("limits and reservations after") && !said.contains("snapshot"), "{said}");
}

#[test]
fn a_local_collector_with_damaged_keys_keeps_its_queue() {
    let cluster = Cluster::start();
    set_rules(&cluster);
    let [partitions, limits, _] = rules(&cluster);
    cluster.ok(&["down"]);
    damage(&cluster.path("cluster/collector-1/credentials"));
    damage(&cluster.path("cluster/collector-1/authority"));
    cluster.ok(&["up", "--detach"]);
    assert_eq!(rules(&cluster)[..2], [partitions, limits]);

    cluster.ok(&["down"]);
    fs::remove_dir_all(cluster.path("cluster/collector-1/data/raft/log")).unwrap();
    let complaint = refused(cluster.output(&["up", "--detach"]), 1);
    assert!(complaint.contains("recover --yes --without-queue"), "{complaint}");
    cluster.run("recover --yes --without-queue");
    cluster.ok(&["up", "--detach"]);
}

#[test]
fn jobs_that_a_local_recovery_holds_are_still_held_after_up() {
    let cluster = Cluster::start_with(&["--collectors", "3", "--cpus", "1"]);
    let running = cluster.submit(&["--cpus", "1"], "sleep 600");
    cluster.await_state(&running, "running");
    let waiting = cluster.submit(&["--cpus", "1"], "true");
    eventually("the survivor has the job", || {
        cluster.try_json(&["job", &waiting, "--collector", "collector-3"])["state"] == "pending"
    });
    for collector in cluster.json(&["status"])["collectors"].as_array().unwrap() {
        kill_and_wait(number(&collector["pid"]) as u32);
    }
    cluster.ok(&["down"]);
    let recovered = cluster.output(&["recover", "--yes", "--collector", "collector-3"]);
    assert!(text(&recovered.stderr).contains("are held"));
    cluster.ok(&["up", "--detach"]);
    assert_ne!(cluster.finished(&running)["state"], "completed");
    assert_eq!(cluster.job(&waiting)["state"], "pending");
    cluster.ok(&["release", &waiting]);
    assert_eq!(cluster.finished(&waiting)["state"], "completed");
}
