//! A fault-injection trial: three collectors and four nodes in network namespaces, which run jobs
//! while a test injects faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, eventually, let_seconds_pass, named, now, seconds_within, text,
};
use anthill_test_support::namespaces::Network;
use serde_json::{Value, json};

pub(crate) const COLLECTORS: [&str; 3] = ["c1", "c2", "c3"];
pub(crate) const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];

/// What a submitter learned about a submission.
enum SubmitOutcome {
    Accepted(String),
    Refused,
    Unknown,
}

/// Submits short jobs from one node until told to stop.
fn keep_submitting(
    node: &'static str,
    machine: Cluster,
    stop: Arc<AtomicBool>,
) -> Vec<(String, SubmitOutcome)> {
    let mut outcomes = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        let name = format!("{node}-{}", outcomes.len());
        let output = machine.output(&[
            "submit",
            "--name",
            &name,
            "--",
            "sh",
            "-c",
            "echo $ANTHILL_JOB_NAME >>starts; sleep 1",
        ]);
        outcomes.push(match text(&output.stderr) {
            _ if output.status.success() => {
                (name, SubmitOutcome::Accepted(text(&output.stdout).trim().into()))
            }
            complaint if complaint.contains("may have been queued") => {
                (name, SubmitOutcome::Unknown)
            }
            _ => (name, SubmitOutcome::Refused),
        });
        let_seconds_pass(1.5);
    }
    outcomes
}

/// Lists all jobs, without their links, which lead to the collector that answers.
fn listed_jobs(machine: &Cluster) -> Value {
    let mut jobs = machine.json(&["jobs", "--all"]);
    for job in jobs.as_array_mut().unwrap() {
        job["url"].take();
    }
    jobs
}

pub(crate) struct Trial {
    pub(crate) site: EnrolledCluster,
    since: f64,
    n1_was_down: Vec<i64>,
    pub(crate) long_jobs: Vec<String>,
    stop: Arc<AtomicBool>,
    submitters: Vec<JoinHandle<Vec<(String, SubmitOutcome)>>>,
}

impl Trial {
    pub(crate) fn begin() -> Self {
        Self::on(EnrolledCluster::empty(Some(Network::create())))
    }

    pub(crate) fn on(site: EnrolledCluster) -> Self {
        let site = site.with(3, 4);
        let stop = Arc::<AtomicBool>::default();
        let since = now();
        let long_jobs = NODES.map(|node| site.start_long_job(node)).into();
        let submitters = NODES.map(|node| {
            let machine = site.on(node);
            let stop = stop.clone();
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

    pub(crate) fn restart_n1(&mut self, stop: fn(&mut EnrolledCluster, &str)) {
        let stopped = now();
        stop(&mut self.site, "n1");
        self.site.start("n1");
        self.n1_was_down.extend(seconds_within(stopped - 1.0, let_seconds_pass(1.5) + 0.5));
    }

    pub(crate) fn leader_first(&self) -> [&'static str; 3] {
        let leader = self.site.leader();
        let mut collectors = COLLECTORS;
        collectors.sort_by_key(|name| *name != leader);
        collectors
    }

    /// Asserts that the collector shows fresh samples from the nodes, and that they can run a job
    /// to its end.
    #[track_caller]
    pub(crate) fn assert_serves(&self, collector: &str, nodes: &[&str]) {
        let second = [now().ceil() as i64];
        for node in nodes {
            eventually("samples flow", || {
                self.site.on(collector).missing_samples(node, &second).is_empty()
            });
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

    /// Checks every guarantee, after the fault has healed.
    pub(crate) fn check_guarantees(mut self) {
        self.site.await_health();
        self.stop.store(true, Ordering::Relaxed);
        let outcomes: Vec<_> =
            self.submitters.drain(..).flat_map(|thread| thread.join().unwrap()).collect();
        let site = &self.site;
        let seconds = seconds_within(self.since, now());
        site.scratch.write("go", "");
        eventually("every job has ended", || site.on("c1").json(&["jobs"]) == json!([]));

        let jobs = site.on("c1").json(&["jobs", "--all"]);
        let long_jobs = NODES
            .iter()
            .zip(&self.long_jobs)
            .map(|(node, id)| (node.to_string(), SubmitOutcome::Accepted(id.clone())));
        for (name, outcomes) in outcomes.into_iter().chain(long_jobs) {
            let job = named(&jobs, &name);
            let starts = site.starts(&name);
            match outcomes {
                SubmitOutcome::Accepted(id) => assert_eq!(
                    (starts, &job["id"], &job["state"]),
                    (1, &id.into(), &"completed".into()),
                    "{job}"
                ),
                SubmitOutcome::Refused => assert_eq!(starts, 0, "{name} was refused"),
                SubmitOutcome::Unknown => assert_eq!(starts, usize::from(!job.is_null()), "{name}"),
            }
        }

        // This closure asserts that every collector has all the samples and lists the same jobs. It
        // returns each long job's report from each collector. Reports are worth comparing, because
        // a report holds the job's whole page, with every series.
        let same_on_all = || {
            for node in NODES {
                let mut seconds = seconds.clone();
                seconds.retain(|second| node != "n1" || !self.n1_was_down.contains(second));
                for collector in COLLECTORS {
                    assert_eq!(
                        site.on(collector).missing_samples(node, &seconds),
                        [0; 0],
                        "{node} on {collector}"
                    );
                }
            }
            // The JSON leaves out the jobs' findings. A collector may make those at any time, and
            // cannot pass them on once it is cut off.
            eventually("every collector lists the same jobs", || {
                let lists = COLLECTORS.map(|collector| listed_jobs(&site.on(collector)));
                lists.iter().all(|list| *list == lists[0])
            });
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
        eventually("every collector lists the same findings", || {
            let tables = COLLECTORS.map(|collector| site.on(collector).ok(&["jobs", "--all"]));
            tables.iter().all(|table| *table == tables[0])
        });

        // Each collector must also hold all the data itself, without asking its peers.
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
