//! What a machine's certificate lets it do, and what it does not.

use anthill_protocol::alert::{Alert, AlertReport, QueueAction, Remediation, Subject};
use anthill_protocol::encoding::codec;
use anthill_protocol::job::launch::Progress;
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::node::Inventory;
use anthill_protocol::rpc::message::{
    AttemptReport, Hello, MAX_MESSAGE_BYTES, Order, StreamHeader,
};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::telemetry::metric;
use anthill_protocol::{AttemptId, RandomId, Role};
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, eventually, let_seconds_pass, named, now, number, refused, succeeded,
};
use anthill_transport::link;
use anthill_transport::tls::authority::Authority;
use anthill_transport::tls::credentials::Credentials;
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::json;

use crate::fake_agent::{call, credentials_in, frames, upload};

/// Returns `holder`'s certificate and key, but trusting `host`'s authority, so that only the
/// collector's check can fail.
fn trusting(holder: &Credentials, host: &Credentials) -> Credentials {
    let [(_, certificate, key), (authority, ..)]: [(Bytes, Bytes, Bytes); 2] =
        [holder, host].map(|credentials| codec::decode(&codec::encode(credentials)).unwrap());
    codec::decode(&codec::encode(&(authority, certificate, key))).unwrap()
}

#[test]
fn another_clusters_member_is_refused_and_so_is_nonsense() {
    let cluster = Cluster::start();
    let neighbour = Cluster::start();
    let genuine = credentials_in(&cluster.path("cluster/node-1"));
    let frames = frames(100..103, &[]);
    assert_eq!(upload(&cluster, genuine.clone(), &frames), Ok(()));

    let stranger = credentials_in(&neighbour.path("cluster/node-1"));
    assert!(upload(&cluster, stranger, &frames).unwrap_err().contains("invalid peer certificate"));
    // This forged certificate has all the right names.
    let identity = &genuine.identity;
    let forger = Authority::generate(identity.cluster.clone()).unwrap();
    let forged = forger.enrol((identity.role, &identity.machine, identity.enrolment), 60).unwrap();
    let error = upload(&cluster, trusting(&forged, &genuine), &frames).unwrap_err();
    assert!(
        error.contains("aborted by peer") && error.contains("invalid peer certificate"),
        "{error}"
    );

    assert!(upload(&cluster, genuine, &frames[2..]).unwrap_err().contains("does not follow"));
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");
}

#[test]
fn an_agent_cannot_write_another_nodes_samples_or_end_its_jobs() {
    let mut site = EnrolledCluster::new(1, 2);
    let id = site.start_long_job("n2");
    let c1 = site.on("c1");
    let job = id.parse().unwrap();
    let liar = credentials_in(&site.dir("n1"));
    site.kill("n1");
    let second = let_seconds_pass(2.0) as i64;
    let lies = [
        (metric::ELAPSED.of_job(job), 1),
        (metric::MEMORY_USED.of_job(job), 1 << 40),
        (metric::LOAD_1.of_node(), 99_900),
    ];
    upload(&c1, liar.clone(), &frames(second - 1..second, &lies)).unwrap();
    let highest = |query: &[&str]| {
        c1.points(query).into_iter().filter_map(|(_, value)| value).fold(0.0, f64::max)
    };
    assert_eq!(highest(&["load1", "--node", "n1"]), 999.0);
    assert!(highest(&["load1", "--node", "n2"]) < 999.0);
    assert!((1.0..1e9).contains(&highest(&["memory_used_bytes", "--job", &id])));

    let attempt = AttemptId { job, number: 1 };
    let order = call(&c1, liar, async |connection| {
        let (mut reports, mut orders) = connection.open_bi().await?;
        let inventory = Inventory {
            disk: RandomId(1),
            offered_cpus: 1,
            offered_memory_bytes: 1,
            allows_root_jobs: true,
            version: Some("9.9.9".into()),
            ..Inventory::default()
        };
        link::send(
            &mut reports,
            &StreamHeader::Control(Hello { inventory, held: Vec::new() }.into()),
        )
        .await?;
        let outcome = Outcome::unmeasured(JobState::Failed, "a lie", Timestamp::now());
        link::send(
            &mut reports,
            &AttemptReport {
                clock_steps: Vec::new(),
                attempt_profile: Default::default(),
                stack_profile: None,
                attempt,
                progress: Progress::Ended(outcome),
            },
        )
        .await?;
        link::receive(&mut orders, MAX_MESSAGE_BYTES).await
    });
    assert!(matches!(order, Ok(Order::Forget(forgotten)) if forgotten == attempt), "{order:?}");
    assert!(c1.ok(&["status"]).contains("Machines run different versions"));
    site.scratch.write("go", "");
    assert_eq!(c1.finished(&id)["state"], "completed");
}

#[test]
fn an_agent_acts_and_alerts_only_on_its_own_node_and_as_its_script_can() {
    let cluster = Cluster::start_with(&["--nodes", "2"]);
    let script = r#"fn fires(node) { false }
        // Do not cancel() here.
        fn on_fire(node) { drain("hot"); log("cancel"); }"#;
    cluster.add_reaction("central", script);
    cluster.add_reaction("local", &format!("const ON_AGENT = true;\n{script}"));
    let send = |header: StreamHeader| -> Result<(), ApiError> {
        call(&cluster, credentials_in(&cluster.path("cluster/node-1")), async |connection| {
            link::exchange(connection, &header, MAX_MESSAGE_BYTES).await
        })
        .unwrap()
    };
    let subject = |node: &str| Subject { node: node.parse().ok(), ..Subject::default() };
    let act = |plugin: &str, node: &str, action| {
        send(StreamHeader::Intervene(Remediation {
            request: RandomId::generate(),
            plugin: plugin.into(),
            subject: subject(node),
            action,
            jobs: Vec::new(),
        }))
    };
    let drain = || QueueAction::Drain("hot".into());
    for answer in [
        act("local", "node-1", QueueAction::Cancel),
        act("local", "node-2", drain()),
        act("central", "node-1", drain()),
    ] {
        assert!(matches!(answer, Err(ApiError::Forbidden(_))), "{answer:?}");
    }
    assert_eq!(act("local", "node-1", drain()), Ok(()));

    let alert = |(plugin, node): (&str, &str)| Alert {
        occurrence: RandomId::generate(),
        version: 1,
        plugin: plugin.into(),
        subject: subject(node),
        jobs: Vec::new(),
        owner: None,
        attempt: 0,
        nodes: Vec::new(),
        message: "hot".into(),
        since: Timestamp::now(),
        resolved_at: Some(Timestamp::now()),
        is_dry_run: false,
        is_raised_by_agent: true,
        actions: Vec::new(),
    };
    let changed = [("local", "node-2"), ("central", "node-1"), ("local", "node-1")].map(alert);
    let report = AlertReport { changed: changed.into(), open: Default::default() };
    assert_eq!(send(StreamHeader::Alerts(report)), Ok(()));
    eventually("its own alert is listed", || cluster.alert("local/node-1").is_object());
    assert!(cluster.alert("local/node-2").is_null() && cluster.alert("central/node-1").is_null());
}

#[test]
fn a_workstation_cannot_vouch_for_a_user_and_only_admins_administer() {
    let mut site = EnrolledCluster::new(1, 1);
    site.add("w1", "c1", &["--role", "workstation"]);
    let c1 = site.on("c1");
    let n1 = site.on("n1");
    let w1 = site.on("w1");
    site.await_status("c1", "the workstation reports", |status| {
        named(&status["nodes"], "w1")["state"] == "up"
    });
    for command in ["jobs", "submit -- true", "token", "admin add me"] {
        w1.refuses(command, 1, "a workstation is not trusted to identify its users");
    }
    let with_token = |token: &str, command: &[&str]| {
        w1.command(command).env("ANTHILL_TOKEN", token).output().unwrap()
    };
    let token = c1.ok(&["token"]);
    let id = succeeded(with_token(&token, &["submit", "--", "true"]));
    let job = c1.finished(id.trim());
    assert_eq!(job["nodes"], json!(["n1"]));
    assert!(
        refused(with_token(&token, &["admin", "add", "me"]), 1)
            .contains("a token cannot change the settings")
    );
    c1.ok(&["revoke", "tokens"]);
    assert!(refused(with_token(&token, &["jobs"]), 1).contains("ANTHILL_TOKEN has expired"));

    // Not even root is an admin on a node.
    let us = job["user"].as_str().unwrap();
    for command in
        ["invite n2", "node drain n1", "admin log", "settings retention 2d", "revoke node w1"]
    {
        n1.refuses(command, 1, "is not an admin");
    }
    n1.refuses("backup file", 1, "on a running collector's machine");
    c1.ok(&["node", "trust", "n1"]);
    c1.refuses("node trust w1", 1, "w1 is a workstation");
    c1.ok(&["admin", "add", us]);
    n1.ok(&["node", "drain", "w1", "--reason", "<b>lent</b>"]);
    n1.refuses("invite c2 --role collector", 1, "only root on a collector's machine");
    c1.ok(&["admin", "remove", us]);
    n1.refuses("node resume w1", 1, "is not an admin");
    assert_eq!(named(&c1.json(&["nodes"]), "w1")["state"], "drained");

    let log = c1.json(&["admin", "log", "--last", "4"]);
    let log: Vec<_> = log
        .as_array()
        .unwrap()
        .iter()
        .map(|line| json!([line["user"], line["machine"], line["action"]]))
        .collect();
    assert_eq!(
        json!(log),
        json!([
            [us, "c1", "trusted n1 to vouch for admins"],
            [us, "c1", format!("made {us} an admin")],
            [us, "n1", "marked w1 drained: <b>lent</b>"],
            [us, "c1", format!("removed {us} from the admins")],
        ])
    );
}

#[test]
fn a_revoked_or_replaced_node_is_rejected() {
    let mut site = EnrolledCluster::new(1, 2);
    let id = site.start_long_job("n1");
    let c1 = site.on("c1");
    let [revoked, replaced] = ["n1", "n2"].map(|node| credentials_in(&site.dir(node)));
    let has_history =
        || c1.points(&["load1", "--node", "n1"]).iter().any(|(_, value)| value.is_some());
    eventually("it has a sample", has_history);
    c1.ok(&["revoke", "node", "n1"]);
    assert_eq!(c1.finished(&id)["reason"], "n1 was removed from the cluster");
    eventually("its connection is closed", || site.log("n1").contains("n1 has been revoked"));
    site.on("n1").refuses("jobs", 1, "n1 has been revoked");
    assert!(has_history());
    c1.refuses("invite n9 --replace", 1, "there is no node n9 to replace");

    site.kill("n2");
    c1.refuses("invite n2", 1, "n2 is enrolled already");
    site.add("n2", "c1", &["--replace"]);
    // Enrolling the name again does not revive the old certificate.
    site.kill("n1");
    site.add("n1", "c1", &[]);
    for former in [revoked, replaced] {
        assert!(
            upload(&c1, former, &frames(100..101, &[]))
                .unwrap_err()
                .contains("revoked or replaced")
        );
    }
    site.await_health();
    assert_eq!(number(&c1.finished(&c1.submit(&["--on", "n2"], "true"))["exit_code"]), 0.0);

    // Re-enrolled as a workstation, the machine loses its former trust even before it connects.
    site.kill("n2");
    let invitation = site.invite("n2", "c1", &["--replace", "--role", "workstation"]);
    succeeded(site.enrolling("n2", &["join", &invitation]));
    c1.refuses("submit --on n2 -- true", 1, "there is no node n2");
    assert_eq!(
        site.invite("n2", "c1", &["--replace"]).parse::<link::JoinToken>().unwrap().role,
        Role::Workstation
    );
}

#[test]
fn an_invitation_is_valid_once_before_it_expires_for_its_name_and_cluster() {
    let site = EnrolledCluster::new(1, 0);
    let other = EnrolledCluster::new(1, 0);
    let join =
        |machine: &str, words: &[&str]| site.enrolling(machine, &[&["join"], words].concat());
    let is_refused = |machine, words: &[&str], cause| {
        let complaint = refused(join(machine, words), 1);
        assert!(complaint.contains(cause), "{complaint}");
    };
    let brief = site.invite("n3", "c1", &["--for", "1s"]);
    let expiry = now() + 1.0;
    let invitation = site.invite("n1", "c1", &[]);
    is_refused("n1", &[&invitation, "--name", "n2"], "the invitation is for n1");
    is_refused("n1", &[&invitation[..invitation.len() - 9]], "cut short");
    // An invitation's holder is not a node yet.
    let guest = invitation.parse::<link::JoinToken>().unwrap().guest;
    assert!(upload(&site.on("c1"), guest, &frames(100..101, &[])).is_err());
    succeeded(join("n1", &[&invitation]));
    is_refused("n2", &[&invitation], "the invitation has been used");
    is_refused("n1", &[&other.invite("n1", "c1", &[])], "belongs to another cluster");

    let withdrawn = site.invite("n2", "c1", &[]);
    site.on("c1").ok(&["revoke", "invitation", "n2"]);
    is_refused("n2", &[&withdrawn], "the invitation has been revoked");
    let_seconds_pass(expiry - now());
    is_refused("n3", &[&brief], "the invitation has expired");
    assert_eq!(site.on("c1").json(&["invitations"]), json!([]));
    assert_eq!(site.status("c1")["nodes"].as_array().unwrap().len(), 1);
}
