//! The replication of history, while collectors come and go.

use std::fs;
use std::time::UNIX_EPOCH;

use anthill_protocol::RandomId;
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::rpc::message::{ClientRequest, MAX_MESSAGE_BYTES};
use anthill_protocol::rpc::request::{AdminRequest, Answer, Request};
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, eventually, is_alive, kill_and_wait, let_seconds_pass, named, now, number,
    seconds_within, succeeded,
};
use anthill_transport::link;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// Returns a collector's view of a job, without the link, which points to that collector's own
/// pages.
fn profile(collector: &Cluster, id: &str) -> (Value, Vec<(i64, Option<f64>)>) {
    let mut job = collector.job(id);
    job["url"].take();
    (job, collector.points(&["memory_used_bytes", "--job", id]))
}

/// Runs `look` on each collector while the others are frozen.
pub(crate) fn each_alone<T>(site: &EnrolledCluster, look: impl Fn(&Cluster) -> T) -> Vec<T> {
    let collectors = site.running('c');
    for collector in collectors.iter() {
        site.signal(collector, Signal::SIGSTOP);
    }
    let seen = collectors.iter().map(|collector| {
        site.signal(collector, Signal::SIGCONT);
        let seen = look(&site.on(collector));
        site.signal(collector, Signal::SIGSTOP);
        seen
    });
    let seen = seen.collect();
    for collector in collectors.iter() {
        site.signal(collector, Signal::SIGCONT);
    }
    site.await_health();
    seen
}

#[test]
fn five_collectors_keep_three_copies_answer_for_all_and_repair_after_a_replacement() {
    let mut site = EnrolledCluster::new(5, 4);
    let nodes = ["n1", "n2", "n3", "n4"];
    let since = now();
    let jobs = nodes.map(|node| site.on(node).submit(&["--on", node], "sleep 3"));
    for id in jobs.iter() {
        assert_eq!(site.on("c1").finished(id)["state"], "completed");
    }
    let seconds = seconds_within(since, now());
    // A healthy collector's copies lag by under five seconds.
    let_seconds_pass(6.0);
    site.await_health();
    // Kill the agents, since they resend their open chunks whenever they move to another collector.
    // That would add copies, and is not the repair under test.
    for node in nodes.iter() {
        site.kill(node);
    }
    let profiles_on = |collector: &Cluster| jobs.each_ref().map(|id| profile(collector, id));
    eventually("the collectors agree about the jobs", || {
        let all = Vec::from_iter(site.running('c').iter().map(|one| profiles_on(&site.on(one))));
        all.iter().all(|profiles| *profiles == all[0])
    });
    let profiles = profiles_on(&site.on("c1"));
    for (job, points) in &profiles {
        let measured = points.iter().filter(|(_, value)| value.is_some());
        assert!(measured.count() >= 2, "{points:?} of {job}");
    }
    let copies = |site: &EnrolledCluster| {
        let held = each_alone(site, |collector| {
            nodes.map(|node| collector.missing_samples(node, &seconds).is_empty())
        });
        [0, 1, 2, 3].map(|node| held.iter().filter(|held| held[node]).count())
    };
    // An agent that has not yet reached one of its replicas leaves an extra copy on the collector
    // that it used.
    let before = copies(&site);
    assert!(
        before.iter().all(|&count| count >= 3) && before.iter().any(|&count| count < 5),
        "{before:?}"
    );

    for victim in site.running('c') {
        site.kill(&victim);
        for collector in site.running('c') {
            assert_eq!(profiles_on(&site.on(&collector)), profiles, "{collector} without {victim}");
        }
        site.start(&victim);
        site.await_health();
    }

    for (gone, new) in [("c1", "c6"), ("c2", "c7")] {
        site.kill(gone);
        site.on("c3").ok(&["revoke", "collector", gone]);
        site.add(new, "c3", &["--role", "collector"]);
        site.await_status(new, "it votes", |status| {
            named(&status["collectors"], new)["voter"] == true
                && named(&status["collectors"], gone).is_null()
        });
        site.await_health();
    }
    let after = copies(&site);
    assert!(after.iter().all(|&count| count >= 3), "{after:?}");
    assert_eq!(profiles_on(&site.on("c7")), profiles);
}

#[test]
fn the_demo_has_three_collectors_and_survives_losing_one() {
    let cluster = Cluster::start_with(&["--demo"]);
    let status = cluster.json(&["status"]);
    assert_eq!(status["collectors"].as_array().unwrap().len(), 3);
    kill_and_wait(
        number(&named(&status["collectors"], status["leader"].as_str().unwrap())["pid"]) as u32
    );
    assert_eq!(cluster.submit(&[], "true"), "5");
}

#[test]
fn a_cluster_moves_to_another_collector_while_a_job_runs() {
    let mut site = EnrolledCluster::new(1, 1);
    let id = site.start_long_job("n1");
    let since = now();
    site.on("c1").refuses("revoke collector c1", 1, "c1 is the last collector");
    site.on("c1").refuses("invite c1 --role collector --replace", 1, "c1 is running");
    let seconds = seconds_within(since, let_seconds_pass(2.5));
    site.add("c2", "c1", &["--role", "collector"]);
    site.await_health();
    site.on("c2").ok(&["revoke", "collector", "c1"]);
    assert!(site.exited("c1") && site.log("c1").contains("c1 has been removed"));
    site.await_health();
    assert_eq!(site.on("c2").missing_samples("n1", &seconds), [0; 0]);
    site.scratch.write("go", "");
    assert_eq!(
        (&site.on("n1").finished(&id)["state"], site.starts("n1")),
        (&"completed".into(), 1)
    );
}

#[test]
fn a_dead_nodes_last_samples_are_on_its_jobs_page() {
    let mut site = EnrolledCluster::new(3, 1);
    let id = site.start_long_job("n1");
    let since = now();
    let collector = site.status("c1")["nodes"][0]["collector"].as_str().unwrap().to_owned();
    let died = let_seconds_pass(5.0);
    site.kill("n1");
    fs::remove_dir_all(site.dir("n1").join("spool")).unwrap();
    site.kill(&collector);

    let survivor = site.on(&site.running('c')[0]);
    let page = |state: &str| {
        survivor.await_state(&id, state);
        survivor.get(&format!("/jobs/{id}"));
        let profile = survivor.get(&format!("/api/v1/jobs/{id}/profile"));
        let series = &serde_json::from_str::<Value>(&profile).unwrap()["sketch"];
        for second in seconds_within(since, died - 1.5) {
            let point = (second - series["from"].as_i64().unwrap()) as usize;
            let value = &series["tracks"]["memory_used_bytes"]["max"][point];
            assert!(value.is_number(), "second {second} of {series}");
        }
    };
    page("unreachable");
    survivor.ok(&["node", "down", "n1"]);
    page("node_fail");
    assert!(number(&survivor.job(&id)["usage"]["memory_peak_bytes"]) > 0.0);
}

#[test]
fn only_a_job_that_asked_is_run_again_on_silence_and_its_stale_attempt_is_killed() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    cluster.ok(&["settings", "node-timeout", "10s"]);
    cluster.ok(&["node", "drain", "node-2"]);
    let job = |name: &str| {
        format!("echo $$ >{name}-$ANTHILL_ATTEMPT; until [ -e go ]; do sleep 0.2; done")
    };
    let once = cluster.submit(&[], &job("once"));
    let again = cluster.submit(&["--requeue"], &job("again"));
    let [kept, stale] = ["once-1", "again-1"].map(|file| cluster.pid_in(file));
    kill_and_wait(cluster.pid("nodes"));
    cluster.ok(&["node", "resume", "node-2"]);
    cluster.pid_in("again-2");
    assert_eq!(
        (&cluster.job(&again)["nodes"], &cluster.job(&once)["state"]),
        (&json!(["node-2"]), &"unreachable".into())
    );

    cluster.ok(&["up", "--detach"]);
    eventually("the stale attempt is killed", || !is_alive(stale));
    assert!(is_alive(kept));
    cluster.write("go", "");
    let ends = [once, again]
        .map(|id| cluster.finished(&id))
        .map(|job| json!([job["state"], job["attempt"]]));
    assert_eq!(ends, [json!(["completed", 1]), json!(["completed", 2])]);
}

#[test]
fn a_learner_takes_a_dead_voters_place_and_the_leader_can_be_removed() {
    let mut site = EnrolledCluster::new(4, 1);
    let id = site.start_long_job("n1");
    let voters = |site: &EnrolledCluster| {
        let status = site.status("n1");
        let mut running = site.running('c');
        running.retain(|name| named(&status["collectors"], name)["voter"] == true);
        running
    };
    let dead = voters(&site).pop().unwrap();
    site.kill(&dead);
    eventually("the three that live all vote", || voters(&site).len() == 3);
    site.start(&dead);
    site.await_health();

    let leader = site.leader();
    site.on(&leader).ok(&["revoke", "collector", &leader]);
    assert!(site.exited(&leader));
    site.await_health();
    site.scratch.write("go", "");
    assert_eq!(
        (&site.on("n1").finished(&id)["state"], site.starts("n1")),
        (&"completed".into(), 1)
    );
}

#[test]
fn a_new_collector_reports_missing_samples_and_a_leaving_one_waits_for_it() {
    let mut site = EnrolledCluster::new(1, 1);
    let seconds = seconds_within(now(), let_seconds_pass(3.0));
    eventually("c1 has them", || site.on("c1").missing_samples("n1", &seconds).is_empty());
    site.kill("n1");
    succeeded(site.enrolling("c2", &["join", &site.invite("c2", "c1", &["--role", "collector"])]));
    site.kill("c1");
    site.start("c2");
    let series = site.on("c2").json(&["query", "load1"]);
    assert!(series[0]["incomplete"].as_str().unwrap().contains("c1 does not answer"), "{series}");

    site.kill("c2");
    site.start("c1");
    site.await_status("c1", "it leads", |status| status["quorum"] == true);
    let mut revoke = site.on("c1").command(&["revoke", "collector", "c1"]).spawn().unwrap();
    site.await_status("c1", "it is leaving", |status| {
        named(&status["collectors"], "c1")["leaving"] == true
    });
    revoke.kill().and_then(|()| revoke.wait()).unwrap();
    site.stop("c1");
    for collector in ["c2", "c1"].iter() {
        site.start(collector);
    }
    assert!(site.exited("c1"));
    assert_eq!(site.on("c2").missing_samples("n1", &seconds), [0; 0]);
}

#[test]
#[ignore = "takes thousands of decisions, which needs the release binary"]
fn a_collector_that_was_away_past_the_logs_compaction_catches_up_by_snapshot() {
    let mut site = EnrolledCluster::new(3, 1);
    site.kill("c3");
    let id = site.on("n1").submit(&[], "true");
    site.on("n1").finished(&id);
    let dir = site.dir("c1");
    let snapshot = site.dir("c1").join("data/raft/snapshot");
    let first_snapshot = fs::read(&snapshot).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let admin = async |dir: std::path::PathBuf, number: u32| {
            for _ in 0..150 {
                let order = AdminRequest::Change(SettingsChange::AddAdmin(format!("u{number}")));
                let request = Request::Administer { id: RandomId::generate(), order };
                let mut socket =
                    anthill_agent::connection::local_socket::connect(&dir).await.unwrap();
                link::send(&mut socket, &ClientRequest { request, collector: None, token: None })
                    .await
                    .unwrap();
                link::receive::<Answer>(&mut socket, MAX_MESSAGE_BYTES).await.unwrap().unwrap();
            }
        };
        tokio::task::JoinSet::from_iter((0..40).map(|number| admin(dir.clone(), number)))
            .join_all()
            .await;
    });
    eventually("a snapshot is taken", || fs::read(&snapshot).unwrap() != first_snapshot);

    // The file's access time shows whether the leader has read it since the last call.
    let leaders_snapshot = site.dir(&site.leader()).join("data/raft/snapshot");
    let was_read = || {
        let file = fs::File::open(&leaders_snapshot).unwrap();
        let accessed = file.metadata().unwrap().accessed().unwrap();
        file.set_times(fs::FileTimes::new().set_accessed(UNIX_EPOCH)).unwrap();
        accessed != UNIX_EPOCH
    };
    eventually("the leader has stopped reading its snapshot for the dead collector", || {
        let_seconds_pass(3.0);
        !was_read()
    });
    site.start("c3");
    site.await_health();
    assert!(was_read(), "this file system keeps no access times");
    assert!(
        site.log("c3").contains("installed the leader's snapshot, up to log entry 5")
            || site.log("c3").contains("up to log entry 4999"),
        "{}",
        site.log("c3")
    );

    for collector in site.running('c').iter() {
        site.kill(collector);
    }
    site.start("c3");
    let c3 = site.on("c3");
    assert_eq!(c3.json(&["admin", "list"]).as_array().unwrap().len(), 40);
    assert!(c3.json(&["admin", "log", "--last", "9999"]).as_array().unwrap().len() > 6000);
    assert_eq!(c3.job(&id)["state"], "completed");
}
