//! What is built on finished jobs' assessments: usage by application and finding, hotspots,
//! reactions, the weekly digest and the monthly report.

use anthill_protocol::User;
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, current_user_name, eventually, named, now, number, succeeded,
};
use serde_json::{Value, json};

use crate::archives::{archive, import};
use crate::privileges::{assert_refused, token_of, with_token};
use crate::receivers::Receiver;

const DAY: u64 = 86_400;

/// Archives a job that has run on 4 CPUs for the last 16 days, and so in any week that is due.
pub(crate) fn archive_long_job(
    cluster: &Cluster,
    id: u64,
    [user, account, name]: [&str; 3],
    load: u32,
) {
    let more = json!({
        "user": user, "project": account, "startTime": now() as u64 - 16 * DAY, "duration": 16 * DAY - 60,
        "metaData": {"jobName": name},
    });
    let series = [json!({"hostname": "a1", "data": vec![load; 64]})];
    archive(
        cluster,
        id,
        more,
        json!({"cpu_user": {"node": {"timestep": DAY / 4, "series": series}}}),
    );
}

/// Makes a user known to the cluster by a job that never runs, and returns their token.
pub(crate) fn introduce(site: &EnrolledCluster, name: &str, uid: u32) -> String {
    let token = token_of(site, User { name: name.into(), uid });
    let id = succeeded(with_token(&site.on("c1"), &token, "submit --hold -- true"));
    succeeded(with_token(&site.on("c1"), &token, &format!("cancel {}", id.trim())));
    // A usage report first writes the job to history, where an import looks for the user's uid.
    site.on("c1").run("usage");
    token
}

fn keys(rows: &Value) -> Vec<&str> {
    rows.as_array().unwrap().iter().map(|row| row["key"].as_str().unwrap()).collect()
}

#[test]
fn usage_lists_and_reports_show_applications_and_findings_to_those_who_may_see_them() {
    let site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let owner = current_user_name();
    let boss = introduce(&site, "lab-boss", 70_000);
    let stranger = introduce(&site, "stranger", 70_001);
    c1.run(&format!("account set lab --users {owner} --managers lab-boss"));
    let hook = Receiver::http();
    c1.write(
        "always.rhai",
        r#"#{ severity: "hint", message: `It ran in ${job.folder}.`, advice: "Rest." }"#,
    );
    c1.run("plugin add always.rhai");
    let reaction = format!(
        r#"fn fires(finished_job) {{ finished_job.has_finding("always") }}
        fn message(job) {{ `${{job.application}} ${{job.state}}: ${{job.findings[-1].message}}` }}
        fn on_fire(job) {{ webhook("{}"); }}"#,
        hook.url()
    );
    c1.add_reaction("ended", &reaction);
    c1.refuses("plugin replay ended.rhai", 1, "cannot be replayed");

    crate::stacks::build(&c1, "program", "");
    let id = c1.submit(&["--name", "<b>real"], "exec ./program solve 2");
    archive_long_job(&c1, 1, ["ann", "lab", "idler"], 10);
    archive_long_job(&c1, 2, ["zoe", "other", "secret-name"], 99);
    import(&c1);
    let listed = |options: &[&str]| c1.json(&[&["jobs"], options].concat());
    eventually("all three jobs are assessed", || {
        listed(&["--finding", "ALWAYS"]).as_array().unwrap().len() == 3
    });

    let idle = listed(&["--finding", "idle-cpus", "--account", "lab", "--user", "ann"]);
    assert_eq!(idle[0]["finding_labels"][0], json!({"kind": "idle_cpus", "severity": "warning"}));
    assert_eq!(listed(&["--finding", "idle_cpus", "--user", "zoe"]), json!([]));
    assert_eq!(
        listed(&["--all", "--with-findings", "--user", "stranger"])[0]["finding_labels"],
        Value::Null
    );
    assert!(c1.run("jobs --all").contains("idle_cpus,always"));
    assert!(c1.get("/jobs?finding=idle_cpus").contains(">idle CPUs</span>"));
    c1.refuses("jobs --finding idle", 1, "there is no finding idle; write any, or one of");
    c1.refuses("usage --by user,colour", 2, "or two of those");

    let applications = c1.json(&["usage", "--by", "application"]);
    assert_eq!(keys(&applications), ["(unknown)", "program"]);
    let rows = c1.json(&["usage", "--by", "user,finding", "--sort", "wasted"]);
    assert_eq!(rows[0]["keys"], json!({"user": "ann", "finding": "idle_cpus"}));
    assert!((number(&rows[0]["efficiency"]) - 0.1).abs() < 1e-3, "{rows}");
    assert_eq!(rows[0]["cpu_seconds_deadlocked"], Value::Null);
    let api: Value =
        serde_json::from_str(&c1.get("/api/v1/usage?by=user,finding&sort=wasted")).unwrap();
    assert_eq!(keys(&api), keys(&rows));
    let csv = c1.run("usage --by name,job --format csv");
    assert!(
        csv.contains(",keys.name,keys.job\n") && csv.contains(&format!(",<b>real,{id}")),
        "{csv}"
    );

    let hotspots = c1.json(&["hotspots"]);
    assert!(number(&hotspots["cpu_seconds_profiled"]) > 0.0, "{hotspots}");
    let function = hotspots["functions"][0]["name"].as_str().unwrap();
    assert!(c1.get("/usage/hotspots").contains(&format!("<code>{function}</code>")));
    assert_refused(with_token(&c1, &boss, "hotspots"), "is not an admin");
    for path in ["/usage/hotspots", "/api/v1/usage/hotspots"] {
        assert_eq!(
            c1.http(&format!("GET {path}"), &format!("Authorization: Bearer {boss}")).0,
            403
        );
    }

    // The reaction sees only the job that ran here, and not where it ran.
    let alert = c1.await_actions(&format!("ended/job={id}"), "webhook done");
    assert_eq!(alert["message"], "program completed: It ran in .");
    assert_eq!(hook.events(), [format!("ended/job={id} firing")]);

    // A month may begin at any point, so both months are read, and the current one first.
    let reports = |token: &str| {
        let report =
            |month| succeeded(with_token(&c1, token, &format!("report --month {month} -o -")));
        ["this", "last"].map(report).concat()
    };
    let whole = reports(&c1.run("token"));
    assert!(whole.contains("secret-name") && whole.contains("Who needs help"), "{whole}");
    assert!(!whole.contains("<b>") && !whole.contains("<script") && !whole.contains("http://"));
    let managed = reports(&boss);
    assert!(managed.contains("idler") && !managed.contains("secret-name"), "{managed}");
    assert!(!reports(&stranger).contains("idler"));
    assert_eq!(succeeded(with_token(&c1, &stranger, "jobs --finding any --json")).trim(), "[]");
    // A job that may not be seen leaves the form in place, even for a namesake of an admin.
    c1.run(&format!("admin add {owner}"));
    let namesake = token_of(&site, User { name: owner.clone(), uid: 70_002 });
    for (token, why) in [(&stranger, "There is no job"), (&namesake, "not an admin with this uid")]
    {
        let own = succeeded(with_token(&c1, token, "submit --hold -- true"));
        let request = format!("GET /jobs/{}/compare?with={id}", own.trim());
        let (status, page) = c1.http(&request, &format!("Authorization: Bearer {token}"));
        assert!(status == 400 && page.contains("Compare with job") && page.contains(why), "{page}");
    }
    c1.refuses("report --month 2999-01", 1, "January 2999 has not begun");
    c1.refuses("report --month soon", 1, "write a month such as");
}

#[test]
fn a_reaction_to_finished_jobs_sends_one_email_for_a_whole_array() {
    let cluster = Cluster::start();
    let mail = Receiver::mail();
    let config = format!("[mail]\nserver = '{}'\nfrom = 'anthill@example.org'", mail.address);
    cluster.replace("cluster/plugins/site.toml", config);
    let script = r#"fn fires(finished_job) { true } fn on_fire(job) { email("ann@example.org"); }"#;
    cluster.add_reaction("ended", script);
    let await_outcomes = |done: usize, skipped: usize| {
        eventually(&format!("{done} e-mails are sent and {skipped} are skipped"), || {
            let alerts = cluster.json(&["alerts", "--all", "--plugin", "ended"]);
            let alerts = alerts.as_array().unwrap();
            let count = |outcome: &str| {
                alerts.iter().filter(|it| it["actions"][0]["outcome"] == outcome).count()
            };
            (count("done"), count("skipped")) == (done, skipped)
        });
    };

    // The last task ends only once the alerts about the others have been stored.
    let array = cluster.run("submit --hold --array 1-3 -- true");
    cluster.run(&format!("release {array}_1 {array}_2"));
    await_outcomes(1, 1);
    mail.await_message(&format!("anthill alerts --all --job {array}"));
    cluster.run(&format!("release {array}_3"));
    cluster.run("submit --array 1-1 -- true");
    await_outcomes(2, 2);
    assert_eq!(mail.received().len(), 2);
}

#[test]
fn the_weekly_digest_is_sent_once_across_a_failover_and_shows_each_recipient_only_their_part() {
    let mut site = EnrolledCluster::new(3, 1);
    let c1 = site.on("c1");
    for (name, uid) in [("ann", 70_000), ("boss", 70_001), ("zoe", 70_002)] {
        introduce(&site, name, uid);
    }
    c1.run("account set lab --users ann --managers boss");
    archive_long_job(&c1, 1, ["ann", "lab", "idler\nforged line"], 10);
    archive_long_job(&c1, 2, ["zoe", "other", "zoes-job"], 20);
    import(&c1);
    for collector in site.running('c') {
        eventually("each collector has both assessments", || {
            site.on(&collector)
                .try_json(&["jobs", "--finding", "any"])
                .as_array()
                .is_some_and(|it| it.len() == 2)
        });
    }
    assert_eq!(c1.json(&["settings"])["weekly_digest"], "off");
    c1.refuses("settings weekly-digest all", 1, "has no mail server");
    let mail = Receiver::mail();
    for collector in site.running('c') {
        std::fs::create_dir_all(site.dir(&collector).join("plugins")).unwrap();
        let config = format!("[mail]\nserver = '{}'\nfrom = 'anthill@example.org'", mail.address);
        c1.replace(&format!("{collector}/plugins/mail.toml"), config);
    }
    c1.run("settings open-jobs on");
    eventually("the mail server is known", || {
        c1.output(&["settings", "weekly-digest", "managers"]).status.success()
    });

    let letter_to =
        |name: &str| mail.await_message(&format!("RCPT TO:<{name}@")).1.replace("=\n", "");
    let managed = letter_to("boss");
    assert!(
        managed.contains("ACCOUNT lab") && managed.contains("(idler forged line) of ann"),
        "{managed}"
    );
    assert!(managed.contains("1 job held 672 core-hours, at an efficiency of 10%"), "{managed}");
    assert!(managed.contains("of its 4 CPUs busy") && !managed.contains("zoe"), "{managed}");
    for collector in site.running('c') {
        eventually("each collector knows that the digest was sent", || {
            let alerts =
                site.on(&collector).try_json(&["alerts", "--all", "--plugin", "weekly-digest"]);
            alerts[0]["actions"][0]["outcome"] == "done"
        });
    }
    let id = managed.lines().find(|line| line.starts_with("Message-ID")).unwrap();
    let copies = || mail.received().iter().filter(|(_, letter)| letter.contains(id)).count();
    let sent_before = copies();
    assert!(mail.received().iter().all(|(_, letter)| letter.contains("RCPT TO:<boss@")));

    let mut sender = None;
    eventually("a collector runs the reactions", || {
        let collectors = site.status("c1")["collectors"].clone();
        sender = site
            .running('c')
            .into_iter()
            .find(|it| named(&collectors, it)["runs_reactions"] == true);
        sender.is_some()
    });
    site.kill(&sender.unwrap());
    let survivor = site.on(&site.running('c')[0]);
    eventually("the setting changes", || {
        survivor.output(&["settings", "weekly-digest", "all"]).status.success()
    });
    let own = letter_to("ann");
    assert!(own.contains("YOUR JOBS") && !own.contains("ACCOUNT") && !own.contains("zoe"), "{own}");
    // Recipients are taken in order of name, so the manager has been considered by now.
    assert!(letter_to("zoe").contains("zoes-job"));
    eventually("no digest waits", || {
        let alerts = survivor.try_json(&["alerts", "--all", "--plugin", "weekly-digest"]);
        alerts
            .as_array()
            .is_some_and(|all| all.iter().all(|it| it["actions"][0]["outcome"] == "done"))
    });
    assert_eq!(copies(), sent_before);
}
