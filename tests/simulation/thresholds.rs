//! Tests when an agent fails over from its collector, when it returns, and when a request times
//! out.

use std::env;
use std::process::Command;

use anthill_protocol::Name;
use anthill_protocol::api::status::Status;
use anthill_protocol::rpc::request::Request;

use crate::checks::await_health;
use crate::cluster::SimCluster;

/// Runs the test on a healthy simulated cluster. The test gets its own process, since a simulation
/// takes over the process's clock and logs.
fn in_a_healthy_cluster(test: impl FnOnce(&mut SimCluster)) {
    const IS_APART: &str = "ANTHILL_TEST_APART";
    if env::var_os(IS_APART).is_some() {
        let mut sim = SimCluster::new(0);
        await_health(&mut sim);
        // After this long, every agent has returned to its preferred collector.
        sim.advance(15_000);
        return test(&mut sim);
    }
    let mut apart = Command::new(env::current_exe().unwrap());
    apart.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    let output = apart.env(IS_APART, "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
}

fn host_named(sim: &SimCluster, name: Option<&Name>) -> usize {
    sim.hosts.iter().position(|host| Some(&host.name) == name).unwrap()
}

#[test]
fn an_agent_fails_over_after_2_s_without_acks_and_returns_about_8_s_later() {
    in_a_healthy_cluster(|sim| {
        let status: Status = sim.send_request(0, Request::Status).unwrap();
        let leader = host_named(sim, status.leader.as_ref());
        let node = status.nodes.iter().position(|node| node.collector != status.leader).unwrap();
        let preferred = &status.nodes[node].collector;
        let host = host_named(sim, preferred.as_ref());
        // Returns the milliseconds until the node is connected to its preferred collector or, if
        // `is_there` is false, until it is not.
        let ms_until = |sim: &mut SimCluster, is_there: bool, limit_ms: u64| {
            let start_ms = sim.now_ms;
            while sim.now_ms - start_ms < limit_ms {
                let status: Status = sim.send_request(leader, Request::Status).unwrap();
                if (status.nodes[node].collector == *preferred) == is_there {
                    return Some(sim.now_ms - start_ms);
                }
                sim.advance(50);
            }
            None
        };
        // Samples are sent on the second, so each freeze begins just before one.
        let freeze = |sim: &mut SimCluster| {
            sim.advance(1990 - sim.now_ms % 1000);
            sim.hosts[host].frozen_ms = Some(0);
        };
        freeze(sim);
        sim.advance(1900);
        sim.thaw(host);
        assert_eq!(ms_until(sim, false, 5000), None);

        freeze(sim);
        let left_ms = ms_until(sim, false, 10_000).unwrap();
        assert!((2000..3600).contains(&left_ms), "it left after {left_ms} ms");
        sim.thaw(host);
        // The agent waits a random 4 to 12 s, starting slightly before the test saw it fail over.
        let returned_ms = ms_until(sim, true, 30_000).unwrap();
        assert!((3000..13_500).contains(&returned_ms), "it returned after {returned_ms} ms");
    });
}

#[test]
fn a_request_waits_5_s_for_its_agent_to_find_a_collector() {
    in_a_healthy_cluster(|sim| {
        let node = sim.nodes().start;
        for collector in 0..sim.collectors {
            sim.crash(collector);
        }
        sim.advance(10_000);
        let start_ms = sim.now_ms;
        let refusal = sim.send_request::<Status>(node, Request::Status).unwrap_err().to_string();
        assert!(refusal.contains("is not connected to a collector"), "{refusal}");
        assert_eq!((sim.now_ms - start_ms) / 100, 50);
    });
}
