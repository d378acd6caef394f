//! Fault injection, with one fault in each trial.

use std::fs;

use anthill_protocol::config::settings::rank_collectors;
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{eventually, let_seconds_pass, named, now, number};
use anthill_test_support::namespaces::Network;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::trial::{COLLECTORS, NODES, Trial};

#[test]
#[ignore = "needs root and nftables"]
fn each_collector_is_killed_in_turn_and_agents_spread_out_again() {
    let mut trial = Trial::begin();
    let spread = |site: &EnrolledCluster| {
        NODES.map(|node| named(&site.status("c1")["nodes"], node)["collector"].clone())
    };
    let collectors = COLLECTORS.map(|name| name.parse().unwrap());
    let first_choices =
        NODES.map(|node| json!(rank_collectors(&node.parse().unwrap(), collectors.iter())[0]));
    let leader = trial.site.leader();
    for victim in
        [&*leader].into_iter().chain(COLLECTORS.into_iter().filter(|name| *name != leader))
    {
        trial.site.kill(victim);
        let witness = trial.site.running('c').remove(0);
        trial.assert_serves(&witness, &NODES);
        trial.site.await_status(&witness, "one is gone", |status| {
            named(&status["collectors"], victim)["state"] == "unreachable"
                && status["survives_failure"] == false
        });
        trial.site.start(victim);
        trial.site.await_health();
    }
    eventually("agents are back with their first choices", || spread(&trial.site) == first_choices);
    assert!(first_choices.iter().any(|collector| *collector != first_choices[0]));
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn two_collectors_are_killed() {
    let mut trial = Trial::begin();
    for victim in ["c1", "c2"] {
        trial.site.kill(victim);
    }
    let site = &trial.site;
    let second = [now().ceil() as i64];
    site.await_status("c3", "samples wait for a second copy", |status| {
        status["quorum"] == false
            && NODES
                .iter()
                .all(|node| named(&status["nodes"], node)["spool_samples"].as_u64() > Some(5))
    });
    assert_eq!(site.on("c3").missing_samples("n1", &second), [0; 0]);
    assert_eq!(site.on("n1").job(&trial.long_jobs[0])["state"], "running");
    for command in ["submit -- true", &format!("cancel {}", trial.long_jobs[0])] {
        site.on("n1").refuses(
            command,
            1,
            "no quorum: c3 reaches 1 of the 3 voters, and cannot reach c1 or c2",
        );
    }
    site.on("c3").refuses("admin add u1", 1, "no quorum");
    for victim in ["c1", "c2"] {
        trial.site.start(victim);
    }
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn the_leader_is_frozen() {
    let trial = Trial::begin();
    let leader = trial.site.leader();
    trial.site.signal(&leader, Signal::SIGSTOP);
    trial.assert_serves(COLLECTORS.into_iter().find(|name| *name != leader).unwrap(), &NODES);
    let_seconds_pass(5.0);
    trial.site.signal(&leader, Signal::SIGCONT);
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn a_node_is_cut_off_for_a_minute() {
    let trial = Trial::begin();
    trial.network().cut(&["n1"], &[]);
    let since = now();
    trial.site.on("c2").await_state(&trial.long_jobs[0], "unreachable");
    trial.assert_serves("c2", &NODES[1..]);
    let_seconds_pass(since + 60.0 - now());
    trial.network().heal();
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn the_link_between_the_leader_and_a_follower_is_cut() {
    let trial = Trial::begin();
    let [leader, follower, third] = trial.leader_first();
    let one = leader.min(follower);
    let other = leader.max(follower);
    trial.network().cut(&[leader], &[follower]);
    for collector in COLLECTORS {
        trial.site.await_status(collector, "the link is down", |status| {
            status["links_down"] == json!([[one, other]])
        });
        trial.assert_serves(collector, &NODES);
        trial.site.await_status(collector, "all are up, but not safe", |status| {
            COLLECTORS.iter().all(|name| named(&status["collectors"], name)["state"] == "up")
                && NODES.iter().all(|name| named(&status["nodes"], name)["state"] == "up")
                && status["quorum"] == true
                && status["survives_failure"] == false
        });
    }
    assert!(
        trial
            .site
            .on(third)
            .ok(&["status"])
            .contains(&format!("The link between {one} and {other} is down."))
    );
    trial.network().heal();
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn the_cluster_is_split_with_its_leader_in_the_minority() {
    let trial = Trial::begin();
    let [leader, second, third] = trial.leader_first();
    trial.network().cut(&[leader, "n1", "n2"], &[second, third, "n3", "n4"]);
    trial.assert_serves(second, &["n3", "n4"]);
    let next = [now().ceil() as i64];
    for node in ["n1", "n2"] {
        eventually("the minority takes samples", || {
            trial.site.on(leader).missing_samples(node, &next).is_empty()
        });
    }
    trial.site.on("n1").refuses("submit -- true", 1, "no quorum");
    trial.network().heal();
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn a_fifth_of_all_packets_are_dropped() {
    let trial = Trial::begin();
    trial.network().lose(20);
    let since = now();
    trial.assert_serves("c3", &NODES);
    let_seconds_pass(since + 25.0 - now());
    trial.network().assert_lossy();
    trial.network().heal();
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn the_leaders_disk_is_wiped() {
    let mut trial = Trial::begin();
    let leader = trial.site.leader();
    trial.site.kill(&leader);
    fs::remove_dir_all(trial.site.dir(&leader).join("data")).unwrap();
    trial.site.start(&leader);
    trial.site.await_health();

    // A collector that has also lost its keys needs a new invitation.
    trial.site.kill("c2");
    fs::remove_dir_all(trial.site.scratch.path("c2")).unwrap();
    trial.site.await_status("c3", "c2 is gone", |status| {
        named(&status["collectors"], "c2")["state"] == "unreachable"
    });
    trial.site.add("c2", "c3", &["--role", "collector", "--replace"]);
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn bytes_are_flipped_in_segments_and_the_journal() {
    let mut trial = Trial::begin();
    let_seconds_pass(5.0);
    // Restart the agent to end its chunk, so that it will not simply send that chunk again.
    trial.restart_n1(EnrolledCluster::stop);
    // A collector seals all its chunks when it stops.
    trial.site.stop("c2");
    let data = trial.site.dir("c2").join("data");
    for file in
        ["segments", "journal"].iter().flat_map(|folder| fs::read_dir(data.join(folder)).unwrap())
    {
        let path = file.unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        let blocks = bytes.len() * 3 / 4;
        for byte in bytes[..blocks].iter_mut().skip(20).step_by(100) {
            *byte ^= 0x10;
        }
        fs::write(path, bytes).unwrap();
    }
    trial.site.start("c2");
    eventually("the damage is found", || {
        ["segments", "journal"]
            .iter()
            .all(|folder| data.join(folder).join("000000000000.damaged").exists())
    });
    trial.check_guarantees();
}

#[test]
#[ignore = "needs root and nftables"]
fn the_leaders_disk_fills() {
    let site = EnrolledCluster::empty(Some(Network::create()));
    let data = site.dir("c2").join("data").display().to_string();
    site.network
        .as_ref()
        .unwrap()
        .shell("c2", &format!("mkdir -p {data}; mount -t tmpfs -o size=64M,mode=700 small {data}"));
    let mut trial = Trial::on(site);
    while trial.site.leader() != "c2" {
        let leader = trial.site.leader();
        trial.site.kill(&leader);
        trial.site.await_status("c2", "another leads", |status| {
            status["leader"].is_string() && status["leader"] != *leader
        });
        trial.site.start(&leader);
        trial.site.await_health();
    }
    trial.network().shell("c2", &format!("! cat /dev/zero >{data}/filler"));
    trial.site.await_status("c1", "c2 is full", |status| {
        let full = named(&status["collectors"], "c2");
        full["problem"].as_str().is_some_and(|why| why.contains("disk is full"))
            || full["state"] == "unreachable"
    });
    trial.assert_serves("c1", &NODES);
    assert_eq!(trial.site.status("c1")["survives_failure"], false);
    let_seconds_pass(5.0);
    trial.network().shell("c2", &format!("rm {data}/filler"));
    trial.site.await_health();
    assert_eq!(number(&named(&trial.site.status("c2")["nodes"], "n1")["lost_samples"]), 0.0);
    trial.check_guarantees();
}
