//! Reactions: what they do, that they do it only once, and how they survive failures.

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, WORKLOAD, current_user_name, eventually, let_seconds_pass, named, now, seconds_within,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::receivers::Receiver;

fn heat(hold: u32, url: &str) -> String {
    format!(
        r#"const HOLD = "{hold}s";
        const CLEAR_HOLD = "2s";
        fn fires(node) {{ node.value("heat") > 90 }}
        fn clears(node) {{ node.value("heat") < 80 }}
        fn on_fire(node) {{ drain(); webhook("{url}"); }}
        fn on_recover(node) {{ resume(); webhook("{url}"); }}"#
    )
}

fn set_heat(cluster: &Cluster, name: &str, degrees: u32) {
    cluster.replace(&format!("{name}.prom"), format!("heat {degrees}"));
}

/// Starts three collectors, and nodes that each have a temperature sensor.
fn site(nodes: u32) -> EnrolledCluster {
    let site = EnrolledCluster::new(3, nodes);
    for node in site.running('n') {
        set_heat(&site.scratch, &node, 20);
        site.scratch.add_gauge(&node, &node);
    }
    site
}

fn in_charge(site: &EnrolledCluster) -> String {
    let find = || {
        let collectors = site.status("n1")["collectors"].clone();
        let names = site
            .running('c')
            .into_iter()
            .filter(|name| named(&collectors, name)["runs_reactions"] == true);
        <[String; 1]>::try_from(names.collect::<Vec<_>>())
    };
    let mut found = find();
    eventually("one collector is in charge", || {
        found = find();
        found.is_ok()
    });
    found.unwrap()[0].clone()
}

fn node(cluster: &Cluster, name: &str) -> Value {
    named(&cluster.try_json(&["nodes"]), name).clone()
}

/// Returns the second of the first sample above 90.
fn crossed_at(cluster: &Cluster, node: &str) -> f64 {
    let find = || {
        let series = cluster.try_json(&["query", "heat", "--node", node]);
        series[0]["points"].as_array()?.iter().find(|point| point[1].as_f64() > Some(90.0))?[0]
            .as_f64()
    };
    eventually("the threshold is crossed", || find().is_some());
    find().unwrap()
}

/// Takes a value over the threshold, lets it hover, and lets it recover. Returns how long after the
/// hold time the webhook was called.
fn cross_hover_and_recover() -> f64 {
    let site = site(2);
    let hook = Receiver::http();
    let admin = site.on("c1");
    admin.add_reaction("heat", &heat(3, &hook.url()));
    admin.ok(&["node", "drain", "n2", "--reason", "a new fan"]);
    in_charge(&site);

    set_heat(&admin, "n1", 95);
    let late = hook.await_message("heat/n1").0 - crossed_at(&admin, "n1") - 3.0;
    set_heat(&admin, "n2", 95);
    admin.await_actions("heat/n1", "drain done, webhook done");
    admin.await_actions("heat/n2", "drain skipped, webhook done");
    assert_eq!(node(&admin, "n1")["reason"], "heat: the condition of heat is met for n1");

    for degrees in [89, 91, 85, 91, 89] {
        set_heat(&admin, "n1", degrees);
        let_seconds_pass(1.5);
    }
    assert_eq!((&node(&admin, "n1")["state"], hook.events().len()), (&json!("drained"), 2));

    for node in ["n1", "n2"].iter() {
        set_heat(&admin, node, 20);
    }
    admin.await_actions("heat/n1", "drain done, webhook done, resume done, webhook done");
    admin.await_actions("heat/n2", "drain skipped, webhook done, resume skipped, webhook done");
    assert_eq!(
        (&node(&admin, "n1")["state"], &node(&admin, "n2")["reason"]),
        (&json!("up"), &json!("a new fan"))
    );
    let mut events = hook.events();
    events.sort();
    assert_eq!(
        events,
        ["heat/n1 firing", "heat/n1 resolved", "heat/n2 firing", "heat/n2 resolved"]
    );
    for collector in ["c2", "c3"] {
        eventually("every collector has the history", || {
            site.on(collector).alert("heat/n1") == admin.alert("heat/n1")
        });
    }
    assert!(
        !admin.get("/alerts").contains("secret-path")
            && admin.get("/alerts").contains("heat is met for n2")
    );
    late
}

#[test]
fn a_crossing_drains_and_notifies_once_and_recovery_undoes_only_that() {
    assert!(cross_hover_and_recover() >= 0.0);
}

#[test]
#[ignore = "is timed, so it needs a quiet machine"]
fn an_alert_goes_out_within_3_s_of_its_hold_time() {
    let late = cross_hover_and_recover();
    assert!((0.0..3.0).contains(&late), "{late}");
}

#[test]
fn killing_the_collector_in_charge_during_the_hold_or_after_it_loses_nothing() {
    let mut site = site(1);
    let hook = Receiver::http();
    site.on("c1").add_reaction("heat", &heat(8, &hook.url()));
    let first = in_charge(&site);
    set_heat(&site.scratch, "n1", 95);
    crossed_at(&site.on("n1"), "n1");
    site.kill(&first);
    assert_eq!(hook.events(), [""; 0]);
    site.on("n1").await_actions("heat/n1", "drain done, webhook done");

    // The next collector in charge knows of the alert, and resolves it.
    site.start(&first);
    site.await_status(&first, "it has caught up", |status| status["survives_failure"] == true);
    let second = in_charge(&site);
    site.kill(&second);
    set_heat(&site.scratch, "n1", 20);
    site.on("n1").await_actions("heat/n1", "drain done, webhook done, resume done, webhook done");
    assert_eq!(hook.events(), ["heat/n1 firing", "heat/n1 resolved"]);
}

#[test]
fn without_a_quorum_notifications_go_on_and_the_queue_waits_for_a_condition_that_still_holds() {
    let mut site = site(2);
    let hook = Receiver::http();
    let survivor = site.on("c1");
    survivor.add_reaction("heat", &heat(0, &hook.url()));
    for collector in ["c2", "c3"].iter() {
        site.kill(collector);
    }
    site.await_status("c1", "there is no quorum", |status| status["quorum"] == false);
    for node in ["n1", "n2"].iter() {
        set_heat(&survivor, node, 95);
    }
    survivor.await_actions("heat/n1", "drain waiting, webhook done");
    survivor.await_actions("heat/n2", "drain waiting, webhook done");
    set_heat(&survivor, "n2", 20);
    survivor.await_actions("heat/n2", "drain skipped, webhook done, resume waiting, webhook done");

    site.start("c2");
    survivor.await_actions("heat/n1", "drain done, webhook done");
    assert_eq!(
        (&node(&survivor, "n1")["state"], &node(&survivor, "n2")["reason"]),
        (&json!("drained"), &Value::Null)
    );
}

#[test]
fn an_agents_reaction_works_with_no_collector_and_a_backlog_fires_nothing() {
    let mut site = EnrolledCluster::new(1, 1);
    let hook = Receiver::http();
    let admin = site.on("c1");
    let log = site.scratch.path("fans");
    set_heat(&admin, "n1", 20);
    admin.add_gauge("n1", "n1");
    let fan = format!("['/bin/sh', '-c', 'echo $ANTHILL_ALERT $ANTHILL_STATE >>$0', {log:?}]");
    admin.replace(
        "n1/plugins/fan.toml",
        format!("[commands.fan]\ncommand = {fan}\nuser = '{}'", current_user_name()),
    );
    admin.add_reaction("central", &heat(0, &hook.url()).replace("> 90", "> 98"));
    let local = heat(0, "").replace(r#"webhook("")"#, r#"run("fan")"#);
    admin.add_reaction("local", &format!("const ON_AGENT = true;\n{local}"));
    eventually("the agent has the script", || site.dir("n1").join("reactions").exists());

    site.kill("c1");
    site.kill("n1");
    site.start("n1");
    for (degrees, lines) in [(99, 1), (20, 2), (95, 3)] {
        set_heat(&admin, "n1", degrees);
        eventually("the fan has been told", || admin.read("fans").lines().count() == lines);
    }
    site.start("c1");
    admin.await_actions("local/n1", "drain done, run done");
    assert_eq!(admin.read("fans"), "local/n1 firing\nlocal/n1 resolved\nlocal/n1 firing\n");
    assert_eq!(admin.json(&["alerts", "--all"])[0]["actions"][0]["outcome"], "skipped");

    eventually("the backlog has come", || {
        admin.points(&["heat"]).iter().any(|(_, value)| *value == Some(99.0))
    });
    assert_eq!(admin.json(&["plugin", "replay", "central.rhai"])[0]["id"], "central/n1");
    assert_eq!((admin.alert("central/n1"), hook.events().len()), (Value::Null, 0));
}

#[test]
fn a_runaway_script_is_stopped_and_a_broken_update_changes_nothing() {
    let cluster = Cluster::start();
    let hook = Receiver::http();
    set_heat(&cluster, "gauge", 20);
    cluster.add_gauge("cluster", "gauge");
    cluster.add_reaction("heat", &heat(0, &hook.url()));
    cluster.write("heat.rhai", "fn fires(node) {\n    node.value(\"heat\") > > 90\n}");
    cluster.refuses("plugin add heat.rhai", 1, "line 2");

    let runaways = [
        ("loops", "loop {}", "Too many operations"),
        ("recurses", "fires(node)", "Stack overflow"),
        ("allocates", r#"let text = "x"; loop { text += text; }"#, "too large"),
    ];
    for (name, body, cause) in runaways {
        cluster.write("at-once.rhai", format!("fn fires(node) {{ {body} }}"));
        cluster.refuses("plugin add at-once.rhai", 1, cause);
        let when_hot = format!(
            r#"fn fires(node) {{ if node.value("heat") > 90 {{ {body} }} else {{ false }} }}"#
        );
        cluster.add_reaction(name, &when_hot);
        cluster
            .add_reaction(&format!("{name}-here"), &format!("const ON_AGENT = true; {when_hot}"));
    }
    let since = now();
    set_heat(&cluster, "gauge", 95);
    for (name, _, cause) in runaways {
        for id in [format!("{name}/fault=script"), format!("{name}-here/node-1/fault=script")] {
            let alert = cluster.await_actions(&id, "log done");
            assert!(alert["message"].as_str().unwrap().contains(cause), "{alert}");
        }
    }
    cluster.await_actions("heat/node-1", "drain done, webhook done");
    let seconds = seconds_within(since, now());
    eventually("no sample is missing", || cluster.missing_samples("node-1", &seconds).is_empty());

    cluster.add_reaction("loops", "fn fires(node) { false }");
    cluster.ok(&["plugin", "remove", "recurses-here"]);
    for id in ["loops/fault=script", "recurses-here/node-1/fault=script"] {
        eventually("its fault is over", || cluster.alert(id)["state"] == "resolved");
    }
}

#[test]
fn notifications_are_retried_silences_hold_actions_back_and_the_cap_stops_them() {
    let cluster = Cluster::start_with(&["--nodes", "2"]);
    let hook = Receiver::http();
    set_heat(&cluster, "gauge", 95);
    cluster.add_gauge("cluster", "gauge");
    cluster.ok(&["settings", "reaction-cap", "--nodes", "1"]);
    cluster.refuses("silence add --plugin hea", 1, "no reaction hea");
    let silence = cluster.ok(&["silence", "add", "--on", "node-2", "--reason", "testing"]);
    hook.respond_with(503, "");
    cluster.add_reaction("heat", &heat(0, &hook.url()));
    eventually("the failure shows", || {
        cluster.alert("heat/node-1")["actions"][1]["detail"]
            == "it answered 503 Service Unavailable"
    });
    hook.respond_with(200, "");
    cluster.await_actions("heat/node-1", "drain done, webhook done");
    assert_eq!(
        cluster.await_actions("heat/node-2", "drain waiting, webhook waiting")["silenced"],
        true
    );

    cluster.ok(&["silence", "remove", silence.trim()]);
    let capped = cluster.await_actions("heat/node-2", "drain failed, webhook done");
    assert!(capped["actions"][0]["detail"].as_str().unwrap().contains("cap of 1 node"), "{capped}");
    assert_eq!(hook.events(), ["heat/node-1 firing", "heat/node-2 firing"]);
}

#[test]
fn jobs_are_suspended_resumed_requeued_and_annotated() {
    let cluster = Cluster::start();
    set_heat(&cluster, "gauge", 20);
    cluster.add_gauge("cluster", "gauge");
    let script = r#"const CLEAR_HOLD = 0;
        fn fires(job) { job.value("heat") > 90 }
        fn on_fire(job) { annotate("too warm"); if job.name == "pauses" { suspend() } else { requeue() } }
        fn on_recover(job) { resume(); }"#;
    let [pauses, again] =
        ["pauses", "again"].map(|name| cluster.submit(&["--name", name], "sleep 600"));
    cluster.await_state(&again, "running");
    cluster.ok(&["node", "drain", "node-1"]);
    cluster.add_reaction("cool", script);
    let silence = cluster.ok(&["silence", "add", "--on", "node-1"]);
    set_heat(&cluster, "gauge", 95);
    cluster.await_actions(&format!("cool/job={pauses}"), "annotate waiting, suspend waiting");
    cluster.ok(&["silence", "remove", silence.trim()]);
    cluster.await_state(&pauses, "suspended");
    cluster.await_state(&again, "pending");
    cluster
        .await_actions(&format!("cool/job={again}"), "annotate done, requeue done, resume skipped");
    assert_eq!(cluster.job(&pauses)["reason"], "suspended by the plugin cool");
    assert!(cluster.get(&format!("/jobs/{pauses}")).contains("cool: too warm"));
    set_heat(&cluster, "gauge", 20);
    cluster.await_state(&pauses, "running");
}

#[test]
fn a_lost_node_raises_an_alert_and_a_restarted_collector_does_not_clear_it() {
    let mut site = EnrolledCluster::new(1, 2);
    let admin = site.on("c1");
    admin.add_reaction("lost", "const CLEAR_HOLD = 0; fn fires(node) { node.value(\"silent_seconds\") >= 8 } fn on_fire(node) { log() }");
    site.signal("n2", Signal::SIGSTOP);
    let alert = admin.await_actions("lost/n2", "log done");
    site.kill("c1");
    site.start("c1");
    site.await_status("c1", "it runs the reactions", |status| {
        status["collectors"][0]["runs_reactions"] == true
    });
    let_seconds_pass(3.0);
    assert_eq!(admin.json(&["alerts", "--all"]), json!([alert]));
    site.signal("n2", Signal::SIGCONT);
    eventually("the node is back", || admin.alert("lost/n2")["state"] == "resolved");
}

#[test]
fn a_jobs_name_reaches_a_command_a_header_and_a_label_as_text_and_its_owner_is_told_of_its_end() {
    let cluster = Cluster::start();
    let mail = Receiver::mail();
    let hook = Receiver::http();
    let name = "-n $(touch made) `touch made`;\"} <!all>\r\nBcc: other@example.org\\";
    cluster.refuses("submit --mail me -- true", 1, "has no mail server");
    let command = format!(
        r#"['/bin/sh', '-c', 'cd "$0"; printf %s "$ANTHILL_JOB_NAME$*" >name', {:?}]"#,
        cluster.path("")
    );
    let config = format!(
        "[mail]\nserver = '{}'\nfrom = 'anthill@example.org'\n[commands.note]\ncommand = {command}\nuser = '{}'",
        mail.address,
        current_user_name()
    );
    cluster.replace("cluster/plugins/site.toml", config);
    let script = format!(
        r#"fn fires(job) {{ job.value("processes") > 0 }}
        fn message(job) {{ job.name }}
        fn on_fire(job) {{ run("note"); run("other"); email("ops@example.org"); webhook("{}"); }}"#,
        hook.url()
    );
    cluster.ok(&["submit", "--hold", "--mail", "me", "--", "true"]);
    cluster.refuses(
        "submit --mail a@example.org,b@example.org -- true",
        1,
        "is not an e-mail address",
    );
    cluster.add_reaction("names", &script);
    let id = cluster.submit(
        &[&format!("--name={name}"), "--mail", "me", "--mem", "64M"],
        &format!("until [ -e go ]; do sleep 0.2; done; {} hog 200", *WORKLOAD),
    );
    cluster.await_actions(
        &format!("names/job={id}"),
        "run done, run failed, email done, webhook done",
    );

    let kept = cluster.job(&id)["name"].as_str().unwrap().to_owned();
    assert!(kept.contains("$(touch made)") && !cluster.path("made").exists());
    assert_eq!(cluster.read("name"), kept);
    let body: Value = serde_json::from_str(&hook.received()[0].1).unwrap();
    assert!(body["job_name"] == kept && !body["text"].as_str().unwrap().contains('<'), "{body}");
    let escaped = kept.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    assert!(
        cluster
            .get("/metrics")
            .contains(&format!("anthill_job_info{{job_id=\"{id}\",name=\"{escaped}\","))
    );

    cluster.write("go", "");
    let letter = mail
        .await_message(&format!("RCPT TO:<{}@example.org>", current_user_name()))
        .1
        .replace("=\n", "");
    assert!(letter.contains("Finding (critical)") && letter.contains("--mem"), "{letter}");
    assert_eq!(mail.received().len(), 2);
    for (_, message) in mail.received() {
        let head = message.split("\n\n").next().unwrap();
        assert!(head.matches("RCPT").count() == 1 && !head.contains("\nBcc"), "{message}");
    }
}

#[test]
fn an_agents_open_alerts_past_a_thousand_are_reported_and_listed_once_there_is_room() {
    let cluster = Cluster::start();
    let heat_up = |hot: std::ops::Range<u32>| {
        let line = |part| format!("heat{{part=\"{part}\"}} {}\n", u8::from(hot.contains(&part)));
        cluster.replace("gauge.prom", (0..=1000).map(line).collect::<String>());
    };
    let listed = || cluster.json(&["alerts"]).as_array().unwrap().len();
    let problems = || node(&cluster, "node-1")["problems"].to_string();
    heat_up(0..1000);
    cluster.add_gauge("cluster", "gauge");
    cluster.add_reaction(
        "parts",
        r#"const ON_AGENT = true; const EACH = "part"; const CLEAR_HOLD = "1s";
        fn fires(node) { node.value("heat") > 0 }"#,
    );
    eventually("a thousand are listed", || listed() == 1000);
    assert!(!problems().contains("open alerts"));

    heat_up(0..1001);
    eventually("the node says what is not listed", || problems().contains("1001 open alerts"));
    assert_eq!(listed(), 1000);

    heat_up(1..1001);
    eventually("the last is listed", || {
        cluster.json(&["alerts"]).to_string().contains("part=1000")
    });
    eventually("the problem is over", || !problems().contains("open alerts"));
}
