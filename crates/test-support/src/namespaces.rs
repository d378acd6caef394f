//! Hosts in their own network namespaces, on a bridge whose nftables rules can drop their packets.
//!
//! The first collector is reached by an IPv4 address, the second by an IPv6 one, and the third by a
//! name.

use std::collections::BTreeMap;
use std::fs;
use std::process::{Child, Command, Stdio};

use crate::harness::{eventually, succeeded};

const HUB: &str = "hub";
const HOSTS: [&str; 7] = ["c1", "c2", "c3", "n1", "n2", "n3", "n4"];

/// The hosts' namespaces. Each is held by a process that reads a pipe from the test, so none
/// outlives the test.
pub struct Network(BTreeMap<&'static str, Child>);

impl Network {
    pub fn create() -> Self {
        let holders = [HUB].into_iter().chain(HOSTS).map(|name| {
            let holder = Command::new("unshare")
                .args(["--net", "--mount", "--uts", "cat"])
                .stdin(Stdio::piped())
                .spawn()
                .unwrap();
            let program = format!("/proc/{}/comm", holder.id());
            eventually("the namespace exists", || fs::read_to_string(&program).unwrap() == "cat\n");
            (name, holder)
        });
        let network = Self(holders.collect());
        network
            .shell(HUB, "ip link add switch type bridge mcast_snooping 0; ip link set switch up");
        network.shell(HUB, "nft 'add table bridge faults; add chain bridge faults traffic { type filter hook forward priority 0; }'");
        for (number, host) in (1..).zip(HOSTS) {
            let pid = network.0[host].id();
            network.shell(HUB, &format!("ip link add {host} type veth peer eth0 netns {pid}; ip link set {host} master switch up"));
            network.shell(
                host,
                &format!(
                    "ip link set lo up; ip link set eth0 up
                     ip address add 10.7.0.{number}/24 dev eth0; ip address add fd07::{number}/64 dev eth0 nodad
                     hosts=$(mktemp); printf '10.7.0.%s\\n' '1 c1' '3 third.test' '4 n1' '5 n2' >$hosts
                     echo 127.0.0.1 localhost >>$hosts
                     hostname {host}; mount --bind $hosts /etc/hosts; rm $hosts"
                ),
            );
        }
        network
    }

    pub fn address(&self, collector: &str) -> String {
        BTreeMap::from([("c1", "10.7.0.1"), ("c2", "[fd07::2]:7171"), ("c3", "third.test")])
            [collector]
            .into()
    }

    /// Returns the prefix that runs a command on the host.
    pub fn enter(&self, host: &str) -> Vec<String> {
        ["nsenter", "--net", "--mount", "--uts", "--target", &self.0[host].id().to_string()]
            .map(Into::into)
            .into()
    }

    #[track_caller]
    pub fn shell(&self, host: &str, script: &str) {
        let words = self.enter(host);
        succeeded(
            Command::new(&words[0]).args(&words[1..]).args(["sh", "-ec", script]).output().unwrap(),
        );
    }

    fn drop_packets(&self, which: &str) {
        self.shell(
            HUB,
            &format!("nft 'add rule bridge faults traffic meta l4proto udp {which} drop'"),
        );
    }

    /// Cuts the links between `ones` and `others`. If `others` is empty, `ones` are cut off from
    /// every host.
    pub fn cut(&self, ones: &[&str], others: &[&str]) {
        let [ones, others] =
            [ones, if others.is_empty() { &HOSTS } else { others }].map(|hosts| hosts.join(", "));
        self.drop_packets(&format!("iifname {{ {ones} }} oifname {{ {others} }}"));
        self.drop_packets(&format!("iifname {{ {others} }} oifname {{ {ones} }}"));
    }

    pub fn lose(&self, percent: u32) {
        self.drop_packets(&format!("numgen random mod 100 < {percent} counter"));
    }

    /// Fails unless [`Self::lose`] has dropped something.
    pub fn assert_lossy(&self) {
        self.shell(HUB, "nft list ruleset | grep -q 'counter packets [1-9]'");
    }

    pub fn heal(&self) {
        self.shell(HUB, "nft flush chain bridge faults traffic");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for holder in self.0.values_mut() {
            let _ = holder.kill().and_then(|()| holder.wait());
        }
    }
}
