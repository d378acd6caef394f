//! The jobs that release 0.1 starts or queues, and how each must end after the upgrade.

use std::process::Child;

use anthill_test_support::enrolled::{EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{WORKLOAD, eventually, number, text};
use serde_json::{Value, json};

use super::{NODES, STEP};

/// The command line on the node that a job runs on, whichever release that node has by then.
const ANTHILL: &str = "bin/$ANTHILL_NODE/anthill";
const TIME_LIMIT_SECONDS: f64 = 60.0;

pub(super) struct OldJobs {
    single: String,
    multi_node: String,
    array: String,
    reserved: String,
    waiting: String,
    held: String,
    /// A job that an admin suspends, resumes, requeues and cancels after the upgrade.
    managed: String,
    /// An `anthill run` of the old release.
    foreground: Child,
    /// One job on each node that ends while no agent runs there.
    unattended: Vec<String>,
    /// One job on each node that reaches its time limit under the new agent.
    limited: Vec<String>,
}

/// Sums the CPU times that the shell's `times` prints, such as `0m4.130000s`.
fn total_seconds(times: &str) -> f64 {
    let seconds = |time: &str| {
        let (minutes, seconds) = time.trim_end_matches('s').split_once('m').unwrap();
        60.0 * minutes.parse::<f64>().unwrap() + seconds.parse::<f64>().unwrap()
    };
    times.split_whitespace().map(seconds).sum()
}

impl OldJobs {
    pub(super) fn start(site: &EnrolledCluster) -> Self {
        let user = site.on("n1");
        let submit =
            |options: &str, script: &str| user.submit(&Vec::from_iter(options.split(' ')), script);
        let spin = format!("{} spin 2 >/dev/null", *WORKLOAD);
        let single = submit(
            "--name single --on n1 --account lab --partition short",
            &format!(
                "echo before; {spin}; {LONG_JOB}; {ANTHILL} mark upgraded; {spin}; echo after; times >times; exit 7"
            ),
        );
        let reservation = user.run("reserve --for 2h --name active --on n2 --cpus 1");
        let in_foreground = format!("echo before; {LONG_JOB}; echo after; exit 4");
        let jobs = Self {
            // The first step spans the upgrade, and the old step daemons start the second after it.
            multi_node: submit(
                "--name multi --nodes 2",
                &format!("{ANTHILL} run -- sh -c '{LONG_JOB}' && {STEP}"),
            ),
            array: submit(
                "--name array --array 1-4%2",
                &format!("{LONG_JOB}; exit $ANTHILL_ARRAY_INDEX"),
            ),
            reserved: submit(&format!("--name reserved --reservation {reservation}"), LONG_JOB),
            waiting: submit(&format!("--name waiting --after failed:{single}"), LONG_JOB),
            held: submit("--name held --hold", LONG_JOB),
            managed: submit("--name managed --on n2 --time 50m", LONG_JOB),
            foreground: user
                .command(&[
                    "run",
                    "--name",
                    "foreground",
                    "--on",
                    "n2",
                    "--",
                    "sh",
                    "-c",
                    &in_foreground,
                ])
                .spawn()
                .unwrap(),
            unattended: Vec::from_iter(NODES.map(|node| {
                let script = format!(
                    "echo unattended >>starts; until [ -e stopped.{node} ]; do sleep 0.2; done
                     echo $$ >ended.{node}; exit 5"
                );
                submit(&format!("--name unattended --on {node}"), &script)
            })),
            limited: Vec::new(),
            single,
        };
        let names = ["single", "multi", "array", "reserved", "managed", "foreground", "unattended"];
        eventually("the jobs run", || names.map(|name| site.starts(name)) == [1, 2, 2, 1, 1, 1, 2]);
        jobs
    }

    /// The id of a job that runs on `n1` from before the upgrade until after it.
    pub(super) fn spanning_job(&self) -> String {
        self.single.clone()
    }

    /// Starts the job that reaches its time limit on this node. A job from the start of the upgrade
    /// might not outlast the collectors' restarts.
    pub(super) fn before_stop(&mut self, site: &EnrolledCluster, machine: &str) {
        if NODES.contains(&machine) {
            let limit = format!("{TIME_LIMIT_SECONDS}s");
            let options = ["--name", "limited", "--on", machine, "--time", &limit];
            self.limited
                .push(site.on(machine).submit(&options, "echo limited >>starts; sleep 900"));
            eventually("the limited job runs", || site.starts("limited") == self.limited.len());
        }
    }

    /// Ends a node's unattended job.
    pub(super) fn while_stopped(&self, site: &EnrolledCluster, machine: &str) {
        if NODES.contains(&machine) {
            site.scratch.write(&format!("stopped.{machine}"), "");
            site.scratch.pid_in(&format!("ended.{machine}"));
        }
    }

    fn assert_can_be_managed(&self, site: &EnrolledCluster) {
        let admin = site.on("c1");
        let id = &self.managed;
        admin.refuses(&format!("update {id} --time +5m"), 1, "was started by release 0.1");
        for (command, state) in [("suspend", "suspended"), ("resume", "running")] {
            admin.ok(&[command, id]);
            admin.await_state(id, state);
        }
        admin.ok(&["requeue", id]);
        eventually("the job runs again", || site.starts("managed") == 2);
        admin.ok(&["update", id, "--time", "+5m"]);
        admin.ok(&["cancel", id]);
        admin.await_state(id, "cancelled");
    }

    /// Lets the jobs end, checks each outcome, and returns their records.
    pub(super) fn finish(mut self, site: &EnrolledCluster) -> Vec<Value> {
        self.assert_can_be_managed(site);
        let user = site.on("n1");
        for id in [&self.waiting, &self.held, &format!("{}_3", self.array)] {
            assert_eq!(user.job(id)["state"], "pending", "job {id}");
        }
        user.ok(&["release", &self.held]);
        site.scratch.write("go", "");

        let mut records = Vec::new();
        let mut assert_ends = |id: &str, state: &str, exit_code: Option<u32>| {
            let job = user.finished(id);
            assert_eq!(json!([job["state"], job["attempt"]]), json!([state, 1]), "{job}");
            assert!(exit_code.is_none_or(|code| job["exit_code"] == code), "{job}");
            let page = site.on("c1").get(&format!("/jobs/{id}"));
            assert!(page.contains(job["name"].as_str().unwrap()) && page.contains(state), "{page}");
            records.push(job.clone());
            job
        };
        let single = assert_ends(&self.single, "failed", Some(7));
        // The job spins for 2 s on each side of the upgrade, so losing either part would show.
        let reported = total_seconds(&site.scratch.read("times"));
        let error = number(&single["usage"]["cpu_seconds"]) - reported;
        assert!(reported > 3.9 && error.abs() < 0.5, "{reported} s in {single}");
        assert_eq!(user.ok(&["logs", &self.single]), "before\nafter\n");
        assert!(site.on("c1").get(&format!("/jobs/{}", self.single)).contains("upgraded"));

        let multi_node = assert_ends(&self.multi_node, "completed", Some(0));
        for node in [0, 1] {
            assert!(number(&multi_node["allocation"][node]["usage"]["cpu_seconds"]) > 0.0);
        }
        assert_eq!(user.ok(&["logs", &self.multi_node]), "step\nstep\n");
        for index in 1..=4 {
            assert_ends(&format!("{}_{index}", self.array), "failed", Some(index));
        }
        for id in [&self.reserved, &self.waiting, &self.held] {
            assert_ends(id, "completed", Some(0));
        }
        for id in &self.unattended {
            assert_ends(id, "failed", Some(5));
        }
        for id in &self.limited {
            let job = assert_ends(id, "timeout", None);
            assert!(number(&job["elapsed_seconds"]) >= TIME_LIMIT_SECONDS, "{job}");
        }

        eventually("`anthill run` has ended", || self.foreground.try_wait().unwrap().is_some());
        let run = self.foreground.wait_with_output().unwrap();
        let outcome = (run.status.code(), text(&run.stdout));
        assert_eq!(outcome, (Some(4), "before\nafter\n".into()), "{}", text(&run.stderr));
        let names = ["single", "multi", "array", "reserved", "waiting", "held", "foreground"];
        assert_eq!(names.map(|name| site.starts(name)), [1, 2, 4, 1, 1, 1, 1]);
        records
    }
}
