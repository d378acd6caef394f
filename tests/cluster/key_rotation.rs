//! Replacing the cluster's keys after a collector has been stolen.

use anthill_protocol::config::settings::Roster;
use anthill_protocol::encoding::disk;
use anthill_protocol::rpc::message::{CollectorHealth, MAX_MESSAGE_BYTES, StreamHeader};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Identity, Revision, Role};
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, named, now, refused, succeeded, text};
use anthill_transport::link::{self, Authority, Credentials};
use bytes::Bytes;
use quinn::{Connection, ConnectionError};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use crate::fake_agent::{call, credentials_in};
use crate::https_and_proxies::https;

const OLD_KEYS: &str = "from before the cluster's keys were replaced";

/// Waits until exactly these machines lack the cluster's current keys, and are in these states.
#[track_caller]
fn await_keys(collector: &Cluster, is_in_progress: bool, others: Value) {
    eventually(&format!("the machines without current keys are {others}"), || {
        let keys = collector.try_json(&["keys"]);
        let machines = keys["machines"].as_array().into_iter().flatten();
        let lacking = machines.filter(|one| one["state"] != "current");
        let lacking: Value = lacking.map(|one| json!([one["name"], one["state"]])).collect();
        keys["is_in_progress"] == is_in_progress && lacking == others
    });
}

/// Runs the command again if it is refused, as it is while a busy collector looks unreachable.
fn replace_keys(collector: &Cluster) {
    eventually("the keys are replaced", || {
        collector.output(&["keys", "replace", "--yes"]).status.success()
    });
}

/// Asserts that the holder of these credentials gets no certificate from the new authority.
#[track_caller]
fn assert_shut_out(collector: &Cluster, credentials: &Credentials) {
    let renew = StreamHeader::Renew { public_key: credentials.public_key().unwrap() };
    eventually("the collector has said why it refuses the certificate", || {
        let answer = call(collector, credentials.clone(), async |connection| {
            link::exchange::<Result<Bytes, ApiError>>(connection, &renew, MAX_MESSAGE_BYTES).await
        });
        answer.unwrap_err().contains(OLD_KEYS)
    });
}

#[test]
fn after_a_rotation_under_running_jobs_a_removed_collectors_keys_open_nothing() {
    let mut site = EnrolledCluster::new(4, 2);
    let c1 = site.on("c1");
    let job = site.start_long_job("n1");
    // The first shell starts a step daemon, which only ever knows the old authority.
    let shell = format!("shell --job {job} printenv ANTHILL_NODE");
    assert_eq!(c1.run(&shell), "n1");
    let bearer = c1.bearer();
    let invitation = site.invite("n3", "c1", &[]);
    await_keys(&c1, false, json!([]));

    let stolen = Authority::load(&site.dir("c4")).unwrap();
    let [old_c2, old_n1, old_n2] = ["c2", "n1", "n2"].map(|name| credentials_in(&site.dir(name)));
    let forge = |Identity { role, machine, enrolment, .. }: &Identity| {
        stolen.enrol((*role, machine, *enrolment), 3600).unwrap()
    };
    let future = Revision { epoch: u64::MAX, index: 0 };
    let newcomer = Identity { role: Role::Collector, enrolment: future, ..old_n2.identity.clone() };
    let forged = [&old_n2.identity, &old_c2.identity, &newcomer].map(forge);
    site.kill("c4");
    site.kill("n2");
    site.await_status("c1", "c4 is gone", |status| {
        named(&status["collectors"], "c4")["state"] == "unreachable" && status["quorum"] == true
    });
    eventually("the replacement is refused because of c4", || {
        text(&c1.output(&["keys", "replace", "--yes"]).stderr).contains("c4 is unreachable")
    });
    eventually("c4 has left", || {
        c1.output(&["revoke", "collector", "c4"]);
        let status = site.status("c1");
        status["collectors"].as_array().is_some_and(|all| all.len() == 3)
    });
    site.await_health();
    c1.refuses("keys replace", 1, "gives the new keys to c[1-3]");
    site.on("n1").refuses("keys replace --yes", 1, "is not an admin");
    assert_eq!(c1.http("GET /api/v1/status", &bearer).0, 200);

    // Removing the collector does not stop its key from forging a node, but the rotation does.
    eventually("a forged node was connected during the rotation", || {
        let watch_rotation = async |connection: &Connection| {
            let header = StreamHeader::CollectorHealth;
            link::exchange::<CollectorHealth>(connection, &header, MAX_MESSAGE_BYTES).await?;
            replace_keys(&c1);
            eventually("the open connection is closed", || connection.close_reason().is_some());
            // Keep-alives prevent a timeout, unless the machine stalls.
            let why = connection.closed().await;
            let has_stalled = matches!(why, ConnectionError::TimedOut | ConnectionError::Reset);
            assert!(has_stalled || why.to_string().contains(OLD_KEYS), "{why}");
            Ok(())
        };
        call(&c1, forged[0].clone(), watch_rotation).is_ok()
    });
    await_keys(&c1, true, json!([["n2", "waiting"]]));
    assert!(c1.ok(&["keys"]).contains("Not moved yet: n2."));
    assert_eq!(c1.json(&["keys"])["older_jobs"].as_array().unwrap().len(), 1);
    for credentials in &forged {
        assert_shut_out(&c1, credentials);
    }
    assert!(refused(site.enrolling("n3", &["join", &invitation]), 1).contains(OLD_KEYS));

    site.await_health();
    let leader = site.leader();
    site.kill(&leader);
    site.start(&leader);
    site.start("n2");
    for collector in ["c1", "c2", "c3"].map(|name| site.on(name)) {
        await_keys(&collector, false, json!([]));
        for credentials in forged.iter().chain([&old_c2, &old_n1, &old_n2]) {
            assert_shut_out(&collector, credentials);
        }
        assert_eq!(collector.http("GET /api/v1/status", &bearer).0, 401);
    }
    site.spawn("c4");
    assert!(site.exited("c4") && site.log("c4").contains("c4 has been removed"));
    assert_eq!(Authority::load(&site.dir("c4")).unwrap().certificate(), stolen.certificate());

    site.await_health();
    assert_eq!(site.on("c2").http("GET /api/v1/status", &c1.bearer()).0, 200);
    assert_eq!(c1.run(&shell), "n1");
    site.scratch.write("go", "");
    assert_eq!((&c1.finished(&job)["state"], site.starts("n1")), (&json!("completed"), 1));
    assert_eq!(c1.run("run --nodes 2 echo step").matches("step").count(), 2);
    assert_eq!(named(&site.status("c1")["nodes"], "n1")["lost_samples"], 0);
    let from = (now() as i64 - 2).to_string();
    eventually("n1's samples still arrive", || {
        let points = c1.points(&["samples", "--node", "n1", "--from", &from]);
        points.iter().any(|(_, value)| value.is_some())
    });
    assert!(c1.ok(&["admin", "log"]).contains("replaced the cluster's keys"));
}

#[test]
fn a_rotated_cluster_enrols_machines_and_is_recovered_restored_and_rotated_again() {
    let mut site = EnrolledCluster::empty(None);
    succeeded(site.enrolling("c1", &["init", "--name", "c1", "--url", "https://hpc.test"]));
    site.start("c1");
    site.add("n1", "c1", &[]);
    site.add("n2", "c1", &[]);
    let [c1, c2, c3] = ["c1", "c2", "c3"].map(|name| site.on(name));
    await_keys(&c1, false, json!([]));
    c1.refuses("keys finish", 1, "not being replaced");
    let old_n1 = credentials_in(&site.dir("n1"));
    let old_ca = c1.ok(&["ca"]);
    site.kill("n2");
    replace_keys(&c1);
    await_keys(&c1, true, json!([["n2", "waiting"]]));
    let new_ca = c1.ok(&["ca"]);
    assert_ne!(new_ca, old_ca);
    let trusted = CertificateDer::from_pem_slice(new_ca.as_bytes()).unwrap();
    assert_eq!(&https(&c1.address(), &trusted, "GET /api/v1/status", &c1.bearer())[9..12], "200");

    assert!(c1.ok(&["keys", "finish"]).contains("Locked out: n2."));
    site.start("n2");
    eventually("n2 is told why it is refused", || site.log("n2").contains(OLD_KEYS));
    site.kill("n2");
    site.add("n2", "c1", &["--replace"]);
    site.add("c2", "c1", &["--role", "collector"]);
    site.await_health();
    await_keys(&c2, false, json!([]));

    let knows_c2 = |node| {
        let roster: Roster = disk::load(&site.dir(node).join("roster")).unwrap().unwrap();
        roster.collectors.len() == 2
    };
    eventually("the nodes know of c2", || knows_c2("n1") && knows_c2("n2"));
    site.kill("c1");
    site.kill("c2");
    c2.ok(&["recover", "--yes"]);
    site.start("c2");
    site.await_health();
    assert_shut_out(&c2, &old_n1);

    c2.ok(&["backup", "backup"]);
    site.kill("c2");
    c3.ok(&["restore", "backup", "--name", "c2"]);
    site.start("c3");
    await_keys(&c3, false, json!([]));
    assert_eq!(c3.ok(&["ca"]), new_ca);
    assert_shut_out(&c3, &old_n1);
    let moved_n1 = credentials_in(&site.dir("n1"));
    replace_keys(&c3);
    await_keys(&c3, false, json!([]));
    assert_shut_out(&c3, &moved_n1);
    assert_eq!(c3.finished(&c3.submit(&["--nodes", "2"], "true"))["state"], "completed");
}
