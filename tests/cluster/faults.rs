//! Three collectors and four nodes in network namespaces, running jobs through one fault each.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use anthill_protocol::settings::rank;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{Cluster, eventually, let_seconds_pass, now, number, seconds_within, text};
use crate::namespaces::Network;
use crate::site::{Site, named};

const COLLECTORS: [&str; 3] = ["c1", "c2", "c3"];
const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];

enum Told {
    Id(String),
    Refused,
    Unsure,
}

/// Submits short jobs from one node until told to stop.
fn keep_submitting(
    node: &'static str,
    machine: Cluster,
    stop: Arc<AtomicBool>,
) -> Vec<(String, Told)> {
    let mut told = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        let name = format!("{node}-{}", told.len());
        let output = machine.output(&[
            "submit",
            "--name",
            &name,
            "--",
            "sh",
            "-c",
            "echo $ANTHILL_JOB_NAME >>starts; sleep 1",
        ]);
        told.push(match text(&output.stderr) {
            _ if output.status.success() => (name, Told::Id(text(&output.stdout).trim().into())),
            complaint if complaint.contains("may have been queued") => (name, Told::Unsure),
            _ => (name, Told::Refused),
        });
        let_seconds_pass(1.5);
    }
    told
}

struct Trial {
    site: Site,
    since: f64,
    n1_was_down: Vec<i64>,
    long_jobs: Vec<String>,
    stop: Arc<AtomicBool>,
    submitters: Vec<JoinHandle<Vec<(String, Told)>>>,
}

impl Trial {
    fn begin() -> Self {
        Self::on(Site::empty(Some(Network::new())))
    }

    fn on(site: Site) -> Self {
        let (site, stop) = (site.with(3, 4), Arc::<AtomicBool>::default());
        let (since, long_jobs) = (now(), NODES.map(|node| site.occupy(node)).into());
        let submitters = NODES.map(|node| {
            let (machine, stop) = (site.on(node), stop.clone());
            thread::spawn(move || keep_submitting(node, machine, stop))
        });
        let_seconds_pass(3.0);
        Self {
            site,
            since,
            n1_was_down: Vec::new(),
            long_jobs,
            stop,
            submitters: submitters.into(),
        }
    }

    fn network(&self) -> &Network {
        self.site.network.as_ref().unwrap()
    }

    fn leader_first(&self) -> [&'static str; 3] {
        let (leader, mut collectors) = (self.site.leader(), COLLECTORS);
        collectors.sort_by_key(|name| *name != leader);
        collectors
    }

    /// The collector shows fresh samples from the nodes, and they can run a job from start to end.
    #[track_caller]
    fn assert_serves(&self, collector: &str, nodes: &[&str]) {
        let second = [now().ceil() as i64];
        for node in nodes {
            eventually("samples flow", || self.site.on(collector).amiss(node, &second).is_empty());
            let mut id = String::new();
            eventually("a job is taken", || {
                id = text(
                    &self.site.on(node).output(&["submit", "--on", node, "--", "true"]).stdout,
                );
                !id.is_empty()
            });
            self.site.on(collector).await_state(id.trim(), "completed");
        }
    }

    /// After the fault has healed, checks every guarantee.
    fn judge(mut self) {
        self.site.await_health();
        self.stop.store(true, Ordering::Relaxed);
        let told: Vec<_> =
            self.submitters.drain(..).flat_map(|thread| thread.join().unwrap()).collect();
        let (site, seconds) = (&self.site, seconds_within(self.since, now()));
        site.scratch.write("go", "");
        eventually("every job has ended", || site.on("c1").json(&["jobs"]) == json!([]));

        let jobs = site.on("c1").json(&["jobs", "--all"]);
        let long_jobs = NODES
            .iter()
            .zip(&self.long_jobs)
            .map(|(node, id)| (node.to_string(), Told::Id(id.clone())));
        for (name, told) in told.into_iter().chain(long_jobs) {
            let (job, starts) = (named(&jobs, &name), site.starts(&name));
            match told {
                Told::Id(id) => assert_eq!(
                    (starts, &job["id"], &job["state"]),
                    (1, &id.into(), &"completed".into()),
                    "{job}"
                ),
                Told::Refused => assert_eq!(starts, 0, "{name} was refused"),
                Told::Unsure => assert_eq!(starts, usize::from(!job.is_null()), "{name}"),
            }
        }

        // A report is the whole page, with every series.
        let same_on_all = || {
            for node in NODES {
                let mut seconds = seconds.clone();
                seconds.retain(|second| node != "n1" || !self.n1_was_down.contains(second));
                for collector in COLLECTORS {
                    assert_eq!(
                        site.on(collector).amiss(node, &seconds),
                        [0; 0],
                        "{node} on {collector}"
                    );
                }
            }
            let lists = COLLECTORS.map(|collector| site.on(collector).ok(&["jobs", "--all"]));
            assert!(lists.iter().all(|list| *list == lists[0]), "{lists:#?}");
            self.long_jobs
                .iter()
                .map(|id| {
                    let pages = COLLECTORS
                        .map(|collector| site.on(collector).ok(&["report", id, "-o", "-"]));
                    assert!(pages.iter().all(|page| page.contains("data-chart")));
                    pages
                })
                .collect::<Vec<_>>()
        };
        let_seconds_pass(3.0);
        site.await_health();
        assert!(
            same_on_all().iter().all(|pages| pages.iter().all(|page| *page == pages[0])),
            "the profiles differ"
        );

        // And each has it all by itself, not only by asking its peers.
        let_seconds_pass(3.0);
        self.network().cut(&COLLECTORS, &COLLECTORS);
        for collector in COLLECTORS {
            site.await_status(collector, "it is alone", |status| status["quorum"] == false);
        }
        assert!(same_on_all().iter().flatten().all(|page| page.contains("Samples may be missing")));
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

#[test]
#[ignore = "needs root and nftables"]
fn each_collector_is_killed_in_turn_and_agents_spread_out_again() {
    let mut trial = Trial::begin();
    let spread = |site: &Site| {
        NODES.map(|node| named(&site.status("c1")["nodes"], node)["collector"].clone())
    };
    let collectors = COLLECTORS.map(|name| name.parse().unwrap());
    let first_choices = NODES.map(|node| json!(rank(&node.parse().unwrap(), collectors.iter())[0]));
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
    trial.judge();
}

#[test]
#[ignore = "needs root and nftables"]
fn two_collectors_are_killed() {
    let mut trial = Trial::begin();
    ["c1", "c2"].into_iter().for_each(|victim| trial.site.kill(victim));
    let (site, second) = (&trial.site, [now().ceil() as i64]);
    site.await_status("c3", "samples wait for a second copy", |status| {
        status["quorum"] == false
            && NODES
                .iter()
                .all(|node| named(&status["nodes"], node)["spool_samples"].as_u64() > Some(5))
    });
    assert_eq!(site.on("c3").amiss("n1", &second), [0; 0]);
    assert_eq!(site.on("n1").job(&trial.long_jobs[0])["state"], "running");
    for command in ["submit -- true", &format!("cancel {}", trial.long_jobs[0])] {
        site.on("n1").refuses(
            command,
            1,
            "no quorum: c3 reaches 1 of the 3 voters, and not c1 or c2",
        );
    }
    site.on("c3").refuses("admin add u1", 1, "no quorum");
    ["c1", "c2"].into_iter().for_each(|victim| trial.site.start(victim));
    trial.judge();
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
    trial.judge();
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
    trial.judge();
}

#[test]
#[ignore = "needs root and nftables"]
fn the_link_between_the_leader_and_a_follower_is_cut() {
    let trial = Trial::begin();
    let [leader, follower, third] = trial.leader_first();
    let (one, other) = (leader.min(follower), leader.max(follower));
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
    trial.judge();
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
            trial.site.on(leader).amiss(node, &next).is_empty()
        });
    }
    trial.site.on("n1").refuses("submit -- true", 1, "no quorum");
    trial.network().heal();
    trial.judge();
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
    trial.judge();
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

    // With its keys gone too, it needs an invitation.
    trial.site.kill("c2");
    fs::remove_dir_all(trial.site.scratch.path("c2")).unwrap();
    trial.site.await_status("c3", "c2 is gone", |status| {
        named(&status["collectors"], "c2")["state"] == "unreachable"
    });
    trial.site.add("c2", "c3", &["--role", "collector", "--replace"]);
    trial.judge();
}

#[test]
#[ignore = "needs root and nftables"]
fn bytes_are_flipped_in_segments_and_the_journal() {
    let mut trial = Trial::begin();
    let_seconds_pass(5.0);
    // An agent's restart ends its chunk, so that it will not simply send that again.
    let stopped = now();
    trial.site.stop("n1");
    trial.site.start("n1");
    trial.n1_was_down = seconds_within(stopped - 1.0, let_seconds_pass(1.5) + 0.5);
    // A collector seals all that it has when it stops.
    trial.site.stop("c2");
    let data = trial.site.dir("c2").join("data");
    for file in
        ["segments", "journal"].iter().flat_map(|folder| fs::read_dir(data.join(folder)).unwrap())
    {
        let path = file.unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        let blocks = bytes.len() * 3 / 4;
        bytes[..blocks].iter_mut().skip(20).step_by(100).for_each(|byte| *byte ^= 0x10);
        fs::write(path, bytes).unwrap();
    }
    trial.site.start("c2");
    eventually("the damage is found", || {
        ["segments", "journal"]
            .iter()
            .all(|folder| data.join(folder).join("000000000000.damaged").exists())
    });
    trial.judge();
}

#[test]
#[ignore = "needs root and nftables"]
fn the_leaders_disk_fills() {
    let site = Site::empty(Some(Network::new()));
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
    trial.judge();
}
