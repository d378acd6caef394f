//! Three collectors and four nodes in network namespaces, which run jobs while a test inflicts faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use serde_json::json;

use crate::harness::{Cluster, eventually, let_seconds_pass, now, seconds_within, text};
use crate::namespaces::Network;
use crate::site::{Site, named};

pub(crate) const COLLECTORS: [&str; 3] = ["c1", "c2", "c3"];
pub(crate) const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];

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

pub(crate) struct Trial {
    pub(crate) site: Site,
    since: f64,
    n1_was_down: Vec<i64>,
    pub(crate) long_jobs: Vec<String>,
    stop: Arc<AtomicBool>,
    submitters: Vec<JoinHandle<Vec<(String, Told)>>>,
}

impl Trial {
    pub(crate) fn begin() -> Self {
        Self::on(Site::empty(Some(Network::new())))
    }

    pub(crate) fn on(site: Site) -> Self {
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

    pub(crate) fn network(&self) -> &Network {
        self.site.network.as_ref().unwrap()
    }

    pub(crate) fn restart_n1(&mut self, stop: fn(&mut Site, &str)) {
        let stopped = now();
        stop(&mut self.site, "n1");
        self.site.start("n1");
        self.n1_was_down.extend(seconds_within(stopped - 1.0, let_seconds_pass(1.5) + 0.5));
    }

    pub(crate) fn leader_first(&self) -> [&'static str; 3] {
        let (leader, mut collectors) = (self.site.leader(), COLLECTORS);
        collectors.sort_by_key(|name| *name != leader);
        collectors
    }

    /// The collector shows fresh samples from the nodes, and they can run a job from start to end.
    #[track_caller]
    pub(crate) fn assert_serves(&self, collector: &str, nodes: &[&str]) {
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
    pub(crate) fn judge(mut self) {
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
