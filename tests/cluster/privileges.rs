//! Who may do what, and for how long.

use std::process::Output;

use anthill_executor::step::JobRoute;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::rpc::request::{AdminRequest, DrainState, FromResponse, Request};
use anthill_protocol::{RandomId, User};
use anthill_test_support::enrolled::{EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{
    Cluster, current_user_name, eventually, is_alive, named, refused, succeeded,
};
use anthill_transport::link;
use serde_json::{Value, json};

use crate::fake_agent::{ask, own_user};

/// Returns a different user with the same name as the current one.
fn user_with_new_uid() -> User {
    User { uid: own_user().uid + 1, ..own_user() }
}

pub(crate) fn token_of(site: &EnrolledCluster, user: User) -> String {
    let request = Request::Token { lifetime_seconds: 3600, administers: false, name: None };
    String::from_response(ask(site, "c1", user, request, None).unwrap()).unwrap()
}

/// Runs `command`, split at spaces, with `ANTHILL_TOKEN` set.
pub(crate) fn with_token(machine: &Cluster, token: &str, command: &str) -> Output {
    let words: Vec<&str> = command.split(' ').collect();
    machine.command(&words).env("ANTHILL_TOKEN", token).output().unwrap()
}

#[track_caller]
pub(crate) fn assert_refused(output: Output, cause: &str) {
    let complaint = refused(output, 1);
    assert!(complaint.contains(cause), "{complaint}");
}

#[test]
fn a_new_user_with_a_reused_name_inherits_nothing() {
    let site = EnrolledCluster::new(1, 1);
    let n1 = site.on("n1");
    n1.finished(&n1.submit(&["--name", "old-job"], "true"));
    n1.submit(&["--hold", "--name", "old-job"], "true");
    let booking = n1.run("reserve --at +1h --for 10m --nodes 1 --cpus 1");
    let host = token_of(&site, User { name: "other".into(), uid: 70_000 });
    let reserve =
        format!("reserve --at +2h --for 10m --nodes 1 --cpus 1 --users {}", current_user_name());
    let shared = succeeded(with_token(&n1, &host, &reserve));
    site.on("c1").add_reaction("names", "fn fires(job) { true } fn message(job) { job.name }");
    let running = n1.submit(&["--name", "old-job"], anthill_test_support::enrolled::LONG_JOB);
    eventually("the alert fires", || n1.alert(&format!("names/job={running}")).is_object());

    let old = token_of(&site, own_user());
    let new = token_of(&site, user_with_new_uid());
    for list in ["jobs --all", "jobs", "usage --by job", "alerts --all"] {
        let seen = |token| succeeded(with_token(&n1, token, &format!("{list} --json")));
        assert!(seen(&old).contains("old-job"), "{list}");
        let rows: Vec<Value> = serde_json::from_str(&seen(&new)).unwrap();
        assert!(rows.iter().all(|row| row["is_private"] == true), "{list}");
        assert!(!seen(&new).contains("old-job"), "{list}");
    }
    let as_guest = format!("submit --reservation {} -- true", shared.trim());
    assert_refused(with_token(&n1, &new, &as_guest), "another user of your name");
    let profile = format!("job {}", shared.trim());
    succeeded(with_token(&n1, &old, &profile));
    assert!(!with_token(&n1, &new, &profile).status.success());
    for command in ["job 1", "logs 1", "cancel 2", "release 2", "query threads --job 1"] {
        assert_refused(with_token(&n1, &new, command), "there is no job");
    }
    for (command, reason) in [
        ("reservation release BOOKING", "belongs to"),
        ("submit --reservation BOOKING -- true", "is for another user"),
    ] {
        let command = command.replace("BOOKING", &booking);
        assert_refused(
            with_token(&n1, &new, &command),
            &format!("the reservation {booking} {reason}"),
        );
    }
    // The node refuses to run the job, but it has started, so it counts in usage.
    let own = succeeded(with_token(&n1, &new, "submit -- true"));
    site.on("c1").finished(own.trim());
    let usage = site.on("c1").json(&["usage", "--by", "user"]);
    let former = format!("{} (uid {})", current_user_name(), own_user().uid);
    assert_eq!([&usage[0]["key"], &usage[1]["key"]], [&json!(current_user_name()), &json!(former)]);

    site.on("c1").run("settings open-jobs on");
    assert_refused(with_token(&n1, &new, "cancel 2"), "belongs to another user");
    assert!(!succeeded(with_token(&n1, &new, "job 2 --json")).contains("sh -c"));
}

#[test]
fn neither_a_report_nor_an_open_job_shows_a_command_line_or_a_path() {
    let site = EnrolledCluster::new(1, 1);
    let n1 = site.on("n1");
    site.on("c1").run("settings open-jobs on");
    let finding = r#"#{ severity: "hint", message: `It ran ${job.command}.`, advice: "Rest." }"#;
    site.on("c1").add_reaction("quotes", finding);
    for folder in ["secret-folder", "secret-gone", "secret-logs"] {
        std::fs::create_dir(n1.path(folder)).unwrap();
    }
    let submit = |folder: &str, arguments: &[&str]| {
        let mut command = n1.command(&[&["submit", "--hold"], arguments].concat());
        succeeded(command.current_dir(n1.path(folder)).output().unwrap()).trim().to_owned()
    };
    let jobs = [
        submit("secret-folder", &["--", "true", "--api-key=secret-key"]),
        submit("secret-folder", &["--", "true --url=http://host/secret-key"]),
        submit("secret-folder", &["--", "./secret-path/missing"]),
        submit("secret-folder", &["--output", "../secret-logs/log", "--", "true"]),
        submit("secret-gone", &["--", "true"]),
    ];
    for folder in ["secret-gone", "secret-logs"] {
        std::fs::remove_dir(n1.path(folder)).unwrap();
    }
    let other = token_of(&site, User { name: "other".into(), uid: 70_000 });
    let bearer = format!("Authorization: Bearer {other}");
    let assert_clean = |what: &str, text: &str| {
        let leak = text.find("secret-").map(|at| &text[at..text.len().min(at + 20)]);
        assert_eq!(leak, None, "in {what}");
    };
    for id in &jobs {
        n1.ok(&["release", id]);
        let job = n1.finished(id);
        assert!(id == "1" || job["reason"].as_str().unwrap().contains("secret-"), "{job}");
        assert_clean("the owner's report", &n1.ok(&["report", id, "-o", "-"]));
        assert_clean("job", &succeeded(with_token(&n1, &other, &format!("job {id} --json"))));
        let (status, page) = site.on("c1").http(&format!("GET /jobs/{id}"), &bearer);
        assert_eq!(status, 200);
        assert_clean("the page", &page);
    }
    assert!(n1.job("1")["findings"].to_string().contains("secret-key"));
    assert_clean("the download", &site.on("c1").get("/api/v1/jobs/1/report"));
    let list = succeeded(with_token(&n1, &other, "jobs --all --json"));
    assert!(list.contains("its working directory could not be entered"), "{list}");
    assert_clean("the list", &list);
}

#[test]
fn an_admin_cannot_hide_an_action_by_reusing_its_id() {
    let site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let token = c1.run("token");
    let drain = Some(DrainState { is_down: false, reason: "hidden".into() });
    for closure in [None, drain.clone(), drain] {
        let order = AdminRequest::Node("n1".parse().unwrap(), closure);
        let request = Request::Administer { id: RandomId(7), order };
        ask(&site, "c1", own_user(), request, Some(token.clone())).unwrap();
    }
    let log = c1.json(&["admin", "log", "--last", "2"]);
    assert_eq!(
        [&log[0]["action"], &log[1]["action"]],
        [&json!("resumed n1"), &json!("marked n1 drained: hidden")]
    );
}

/// Follows a link from `anthill open`, and returns the headers for the cookie and the page key.
pub(crate) fn sign_in(collector: &Cluster, link: &str) -> (String, String) {
    let code = link.trim().split_once("?code=").unwrap().1;
    let (_, response) = collector.http(&format!("GET /?code={code}"), "");
    let after = |start| response.split_once(start).unwrap().1.split([';', '\r']).next().unwrap();
    (format!("Cookie: {}", after("set-cookie: ")), format!("X-Anthill-Key: {}", after("#key=")))
}

#[test]
fn no_admin_or_collector_is_added_while_a_running_job_would_gain_their_rights() {
    let site = EnrolledCluster::new(1, 2);
    let c1 = site.on("c1");
    c1.run("node trust n1");
    let id = site.on("n2").submit(&["--on", "n1"], LONG_JOB);
    c1.await_state(&id, "running");
    let add_admin = format!("admin add {}", current_user_name());
    let cause = format!("job {id} runs on n1");
    // The job's user also runs the collectors, and so would be an admin on a collector's machine.
    let invitation = site.invite("n1", "c1", &["--role", "collector"]);
    c1.refuses(&add_admin, 1, &cause);
    assert_refused(site.enrolling("c2", &["join", &invitation]), &cause);

    site.scratch.write("go", "");
    c1.finished(&id);
    c1.run(&add_admin);
}

#[test]
fn a_node_can_vouch_for_an_admin_only_while_it_is_trusted() {
    let mut site = EnrolledCluster::new(1, 2);
    let c1 = site.on("c1");
    let n1 = site.on("n1");
    let n2 = site.on("n2");
    c1.ok(&["admin", "add", &current_user_name()]);
    let other = token_of(&site, User { name: "other".into(), uid: 70_000 });
    succeeded(with_token(&n1, &other, "submit --hold --output /dev/null -- true"));
    for command in ["node drain n2", "admin log", "token --admin", "node trust n1", "cancel 1"] {
        n1.refuses(command, 1, "`anthill node trust n1`");
    }
    let early = n1.run("token");
    let (cookie, _) = sign_in(&c1, &n1.run("open --print"));
    assert_eq!(c1.http("GET /api/v1/admin-log", &cookie).0, 403);

    let waiting = n2.submit(&["--hold"], "true");
    c1.run("node trust n1");
    assert_eq!(c1.job(&waiting)["requested"]["not_on"], json!(["n1"]));
    let trusted = |node| named(&c1.json(&["nodes"]), node)["trusted"].clone();
    assert_eq!([trusted("n1"), trusted("n2")], [true, false]);
    n1.run("cancel 1");
    let late = n1.run("token --admin");
    succeeded(with_token(&n2, &late, "settings retention 2d"));
    assert_refused(with_token(&n1, &early, "admin log"), "make a new one");
    let new_uid_token = token_of(&site, user_with_new_uid());
    assert_refused(with_token(&n1, &new_uid_token, "admin log"), "not an admin with this uid");

    // A job on the trusted node would be a way around the rule.
    n2.refuses("submit --on n1 -- true", 1, "would have admin rights on n1");
    assert_eq!(n2.finished(&n2.submit(&[], "true"))["requested"]["not_on"], json!(["n1"]));

    c1.run("node untrust n1");
    n1.refuses("admin log", 1, "is not an admin on n1");
    assert_refused(with_token(&n2, &late, "admin log"), "make a new one");

    c1.run("node trust n1");
    site.kill("n1");
    site.add("n1", "c1", &["--replace"]);
    n1.refuses("admin log", 1, "is not an admin on n1");
    c1.run("node trust n1");
    assert_refused(with_token(&n2, &late, "admin log"), "make a new one");
}

/// Connects to the job's first step daemon as the job's owner, unless it refuses the credential.
async fn occupy(layout: &Layout) -> Option<anthill_executor::step::JobLease> {
    JobRoute::without_ownership(layout.clone()).unwrap().acquire_lease().await.ok()
}

#[test]
fn a_step_credential_is_valid_only_as_long_as_the_token_that_obtained_it() {
    let site = EnrolledCluster::new(1, 2);
    let c1 = site.on("c1");
    let id = c1.submit(&["--nodes", "2"], anthill_test_support::enrolled::LONG_JOB);
    c1.await_state(&id, "running");
    let attach = |token: Option<&String>| {
        let mut layout = None;
        eventually("the job has its porters", || {
            let request = Request::Attach(id.parse().unwrap());
            let answer = ask(&site, "c1", own_user(), request, token.cloned()).unwrap();
            layout = Option::<Layout>::from_response(answer).unwrap();
            layout.is_some()
        });
        layout.unwrap()
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // Disconnecting would cancel the job, so keep each accepted connection open.
    let mut connections = Vec::new();
    let mut is_let_in = |layout: &Layout| {
        let connection = runtime.block_on(occupy(layout));
        connection.map(|connection| connections.push(connection)).is_some()
    };
    // Wait for the step daemons before the brief token's time begins. On an overloaded machine it
    // may still expire before it is used, and a longer one is then tried.
    attach(None);
    let use_in_time = |lifetime_seconds| {
        let request = Request::Token { lifetime_seconds, administers: false, name: None };
        let brief =
            String::from_response(ask(&site, "c1", own_user(), request, None).unwrap()).unwrap();
        let request = Request::Attach(id.parse().unwrap());
        let answer = ask(&site, "c1", own_user(), request, Some(brief.clone())).ok()?;
        let layout = Option::<Layout>::from_response(answer).unwrap()?;
        is_let_in(&layout).then_some((brief, layout))
    };
    let (brief, expiring) = [5, 15, 60].into_iter().find_map(use_in_time).unwrap();

    let [revoked, kept] = [(); 2].map(|()| c1.run("token"));
    let layouts = [attach(Some(&revoked)), attach(Some(&kept)), attach(None)];
    let mut step = c1.slurm_shell(&format!(
        "exec srun --jobid {id} --overlap -N1 -n1 sh -c 'echo $$ >step; exec sleep 600'"
    ));
    let mut step = step.env("ANTHILL_TOKEN", &revoked).spawn().unwrap();
    let task = c1.pid_in("step");
    // A job on one node gets its step daemon only when it is entered.
    let single = c1.submit(&[], anthill_test_support::enrolled::LONG_JOB);
    c1.await_state(&single, "running");
    let mut shell =
        c1.command(&["shell", "--job", &single, "sh", "-c", "echo $$ >shell; exec sleep 600"]);
    let mut shell = shell.env("ANTHILL_TOKEN", &revoked).spawn().unwrap();
    let visitor = c1.pid_in("shell");
    c1.run(&format!("token revoke {revoked}"));
    eventually("the step and the shell are killed", || !is_alive(task) && !is_alive(visitor));
    assert!(!step.wait().unwrap().success() && !shell.wait().unwrap().success());
    assert_eq!(c1.job(&single)["state"], "running");
    eventually("the brief token expires", || !with_token(&c1, &brief, "jobs").status.success());
    assert_eq!(layouts.each_ref().map(&mut is_let_in), [false, true, true]);
    assert!(!is_let_in(&expiring));
    assert_eq!(c1.job(&id)["state"], "running");

    // The connection made with the token `kept` stands in for a foreground command, so revoking
    // that token ends the job.
    c1.run("revoke tokens");
    assert_eq!(c1.finished(&id)["state"], "cancelled");
}

#[test]
fn revoking_a_token_also_revokes_what_it_created() {
    let site = EnrolledCluster::new(1, 0);
    let c1 = site.on("c1");
    for revocation in ["token revoke TOKEN", "token revoke --all", "revoke tokens"] {
        let token = c1.run("token --admin");
        let make = |command| succeeded(with_token(&c1, &token, command));
        let invitations = [make("invite n1"), make("invite rack --hosts n1")];
        let unused_link = make("open --print");
        let (cookie, key) = sign_in(&c1, &make("open --print"));
        let release = |cookie: &str| {
            c1.http("POST /api/v1/reservations/r1/release", &format!("{cookie}\r\n{key}")).0
        };
        assert_eq!(release(&cookie), 404);
        let listed = c1.json(&["invitations"]);

        c1.run(&revocation.replace("TOKEN", &token));
        assert_eq!(c1.http("GET /", &cookie).0, 401, "{revocation}");
        assert_eq!(release(&sign_in(&c1, &c1.run("open --print")).0), 403, "{revocation}");
        let code = unused_link.trim().split_once("?code=").unwrap().1;
        assert_eq!(c1.http(&format!("GET /?code={code}"), "").0, 401, "{revocation}");
        assert_eq!(c1.json(&["invitations"]), json!([]), "{revocation}");
        assert_refused(site.enrolling("n1", &["join", &invitations[0]]), "been revoked");
        let ticket: link::JoinToken = invitations[1].parse().unwrap();
        assert!(ticket.is_diskless);
        assert_refused(
            site.enrolling("n1", &["join", &invitations[1], "--name", "n1"]),
            "been revoked",
        );
        assert!(listed[1]["expires_at"].is_string(), "{listed}");
    }
    // An invitation that no token made is not affected.
    let invitation = site.invite("n1", "c1", &[]);
    c1.run("revoke tokens");
    succeeded(site.enrolling("n1", &["join", &invitation]));
}
