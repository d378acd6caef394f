//! The settings, credentials and history that release 0.1 stores, and what it answers about them.

use anthill_protocol::telemetry::metric;
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, eventually, let_seconds_pass, named, now, number, succeeded,
};
use serde_json::{Value, json};

use super::ABSENT_NODE;
use crate::fake_agent::{credentials_in, frames, upload};
use crate::upgrades::{assert_contains, without_shipped};

const SETUP: &str = "partition set short --max-time 1h --tier 2
account set lab --shares 5 --max-jobs 50
user set nobody --max-jobs 3
policy --ageing 2d --reminder 5m
settings retention 2h
settings node-timeout 20m
settings reaction-cap --nodes 2
admin add nobody
plugin add seen.rhai
plugin add site_note.rhai
silence add --on n3 --for 1d
reserve --at +2d --for 1h --name weekly --repeat weekly --times 3 --on n3
import sacct sacct.txt";

const REACTION: &str =
    r#"fn fires(job) { job.name == "watched" } fn on_fire(job) { annotate("seen") }"#;
const FINDING: &str =
    r#"#{ severity: "hint", message: "The site saw this job.", advice: "None." }"#;
const SACCT: &str = "JobID|JobName|User|Submit|Start|End|State|ExitCode|NNodes|NCPUS|NodeList|TotalCPU
77|imported|root|2024-03-01T10:00:00|2024-03-01T10:00:00|2024-03-01T11:00:00|COMPLETED|0:0|1|4|x1|02:00:00
";

/// The fields that change as jobs run, or that each release works out afresh from what is stored.
const DERIVED_FIELDS: [(&str, &[&str]); 4] = [
    ("account", &["cpus", "decayed_cpu_seconds", "jobs", "queued"]),
    ("user", &["cpus", "decayed_cpu_seconds", "jobs", "queued"]),
    ("job ", &["findings"]),
    ("usage", &["utilization"]),
];

pub(super) struct OldData {
    /// Each command, and the old release's answer.
    answers: Vec<(String, Value)>,
    finished_job: String,
    /// The start of ten minutes of samples that have become rollups.
    rolled_up_from: i64,
    token: String,
    revoked_token: String,
    invitation: String,
}

/// Runs a job on which the site's reaction acts, and checks that the site's finding sees it too.
fn run_watched_job(admin: &Cluster, marker: &str) -> String {
    let script =
        format!("echo output; until [ -e {marker} ]; do timeout 1 sha1sum /dev/zero; done");
    let id = admin.submit(&["--name", "watched", "--on", "n1", "--account", "lab"], &script);
    let alert = format!("seen/job={id}");
    admin.await_actions(&alert, "annotate done");
    let_seconds_pass(4.0);
    admin.write(marker, "");
    admin.finished(&id);
    eventually("the alert has ended", || admin.alert(&alert)["state"] == "resolved");
    assert_has_site_finding(admin, &id);
    id
}

fn assert_has_site_finding(user: &Cluster, id: &str) {
    let findings = user.job(id)["findings"].take();
    assert!(findings.as_array().unwrap().iter().any(|it| it["kind"] == "site_note"), "{findings}");
}

/// Returns a command's answer without its [`DERIVED_FIELDS`].
fn stored_answer(user: &Cluster, command: &str) -> Value {
    let mut answer = without_shipped(user.json(&Vec::from_iter(command.split(' '))));
    let derived = DERIVED_FIELDS.iter().filter(|(prefix, _)| command.starts_with(prefix));
    for field in derived.flat_map(|(_, fields)| *fields) {
        let items = match &mut answer {
            Value::Array(items) => items.as_mut_slice(),
            item => std::slice::from_mut(item),
        };
        for item in items {
            item.as_object_mut().unwrap().remove(*field);
        }
    }
    answer
}

impl OldData {
    /// Stores one of everything. `seal` makes the collectors seal the samples that they have.
    pub(super) fn create(site: &mut EnrolledCluster, seal: fn(&mut EnrolledCluster)) -> Self {
        let admin = site.on("c1");
        let from = now() as i64;
        let rolled_up_from = (from / 3600 - 4) * 3600;
        let aged = frames(rolled_up_from..rolled_up_from + 600, &[(metric::LOAD_1.of_node(), 150)]);
        upload(&admin, credentials_in(&site.dir("n1")), &aged).unwrap();
        for (name, content) in
            [("seen.rhai", REACTION), ("site_note.rhai", FINDING), ("sacct.txt", SACCT)]
        {
            admin.write(name, content);
        }
        for command in SETUP.lines() {
            admin.run(command);
        }
        let token = admin.run("token");
        let revoked_token = admin.run("token");
        admin.ok(&["token", "revoke", &revoked_token]);
        let invitation = admin.run("invite n7");
        let finished_job = run_watched_job(&admin, "enough");
        let ended = let_seconds_pass(1.0) as i64;

        seal(site);
        admin.ok(&["node", "drain", ABSENT_NODE, "--reason", "a broken fan"]);
        let rollups =
            format!("query load1 --node n1 --from {rolled_up_from} --to {}", rolled_up_from + 600);
        eventually("the aged samples are rollups", || {
            stored_answer(&admin, &rollups)[0]["points"].as_array().is_some_and(|it| it.len() == 2)
        });
        // The samples since the restart are not sealed, so the period has both kinds.
        let to = let_seconds_pass(3.0) as i64 - 2;
        site.await_health();

        let lists =
            ["partition", "account", "user", "policy", "settings", "admin list", "admin log"];
        let more_lists = ["plugin list", "silence list", "reservations", "alerts --all"];
        let history = [
            format!("{rollups} --interval 5m"),
            format!("query load1 --node n1 --from {from} --to {to}"),
            format!("query cpu_used_cores --node n2 --from {from} --to {to}"),
            format!("query door_open --node n1 --from {from} --to {to}"),
            format!("query cpu_used_cores --job {finished_job}"),
            format!("job {finished_job}"),
            "jobs --all --name imported".into(),
            format!("usage --from 2024-01-01 --to {ended}"),
        ];
        let commands = lists.into_iter().chain(more_lists).map(String::from).chain(history);
        let answers = Vec::from_iter(commands.map(|command| {
            let answer = stored_answer(&admin, &command);
            assert_ne!(answer, json!([]), "{command}");
            (command, answer)
        }));
        Self { answers, finished_job, rolled_up_from, token, revoked_token, invitation }
    }

    /// Asserts that the collector on this machine answers as the old release did.
    pub(super) fn assert_kept(&self, collector: &Cluster) {
        for (command, then) in &self.answers {
            let mut now = stored_answer(collector, command);
            // Lists have grown since. Those whose items have no ids grow at the end.
            if let (Some(then), Some(now)) = (then.as_array(), now.as_array_mut()) {
                now.retain(|item| then.iter().any(|old| old["id"] == item["id"]));
                now.truncate(then.len());
            }
            assert_contains(then, &now, command);
        }
        assert_has_site_finding(collector, &self.finished_job);
        for (token, status) in [(&self.token, 200), (&self.revoked_token, 401)] {
            let header = format!("Authorization: Bearer {token}");
            assert_eq!(collector.http("GET /api/v1/nodes", &header).0, status);
        }
    }

    /// Asserts that PromQL and the pages, which the old release lacked or drew differently, show
    /// the old data.
    pub(super) fn assert_open_to_new_queries(&self, collector: &Cluster) {
        let promql = |query: &str, from: i64, to: i64| {
            let [from, to] = [from, to].map(|second| second.to_string());
            let arguments = ["query", "--promql", query, "--from", &from, "--to", &to];
            collector.json(&arguments)["data"]["result"][0].clone()
        };
        let value_of = |point: &Value| point[1].as_str().unwrap().parse::<f64>().unwrap();
        let sampled = self.answers.iter().filter(|(it, _)| it.starts_with("query load1")).nth(1);
        let points = sampled.unwrap().1[0]["points"].as_array().unwrap();
        let from = points[0][0].as_i64().unwrap();
        let to = from + points.len() as i64;
        let load = promql("anthill_node_load1{node='n1'}", from, to);
        for point in points.iter().filter(|point| !point[1].is_null()) {
            let same = load["values"].as_array().unwrap().iter().find(|it| it[0] == point[0]);
            assert_eq!(same.map(value_of), Some(number(&point[1])), "{point} in {load}");
        }

        let id = &self.finished_job;
        let aged = self.rolled_up_from;
        for (query, (from, to), expected) in [
            ("anthill_node_load1{node='n1'}".into(), (aged + 300, aged + 600), 1.5),
            ("{__name__=~'.*door_open'}".into(), (from, to), 0.25),
            (format!("anthill_job_info{{job_id='{id}', name='watched'}}"), (from, to), 1.0),
            (
                format!("anthill_job_cpu_used_seconds_total{{job_id='{id}'}} > bool 0"),
                (from, to),
                1.0,
            ),
        ] {
            let series = promql(&query, from, to);
            let last = series["values"].as_array().and_then(|values| values.last());
            assert_eq!(last.map(value_of), Some(expected), "{query}: {series}");
        }

        for (page, shown) in [
            (format!("/jobs/{id}"), "The site saw this job."),
            ("/jobs?from=2024-03-01&to=2024-03-02".into(), "imported"),
            ("/alerts".into(), "seen"),
            ("/nodes/n1".into(), "n1"),
            ("/usage".into(), "root"),
        ] {
            assert!(collector.get(&page).contains(shown), "{page} does not show {shown}");
        }
    }

    /// Asserts that the drain, the plugins, the added sensor and the invitation still take effect.
    pub(super) fn assert_still_in_use(&self, site: &EnrolledCluster) {
        let admin = site.on("c1");
        let nodes = admin.json(&["nodes"]);
        assert_eq!(named(&nodes, ABSENT_NODE)["reason"], "a broken fan", "{nodes}");
        assert_eq!(admin.ok(&["logs", &self.finished_job]), "output\n");
        run_watched_job(&admin, "enough-again");
        admin.write("door.prom", "door_open 0.75\n");
        eventually("the sensor is read", || {
            admin.latest(&["door_open", "--node", "n1"]).values().any(|&value| value == 0.75)
        });
        succeeded(site.enrolling("n7", &["join", &self.invitation]));
    }
}
