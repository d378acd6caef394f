//! Signing in, and the API. `tests/system/browser` tests the pages in a real browser.

use anthill_test_support::harness::{Cluster, succeeded, text};
use serde_json::{Value, json};

#[test]
fn a_request_with_no_token_or_a_wrong_one_is_refused() {
    let cluster = Cluster::start();
    let other = Cluster::start();
    cluster.finished(&cluster.submit(&["--name", "private"], "true"));
    let pages = ["/", "/jobs", "/jobs/1", "/nodes/node-1"].map(String::from);
    let api = ["status", "nodes", "jobs", "jobs/1", "jobs/1/profile", "query?metric=load1"];
    let headers = ["", "Authorization: Bearer nonsense", &other.bearer()];
    for path in pages.into_iter().chain(api.map(|route| format!("/api/v1/{route}"))) {
        for header in headers {
            let (status, response) = cluster.http(&format!("GET {path}"), header);
            assert!(
                status == 401 && !response.contains("private"),
                "{path} with {header:?}: {response}"
            );
        }
        assert_eq!(cluster.http(&format!("GET {path}"), &cluster.bearer()).0, 200, "{path}");
    }
    assert_eq!(cluster.http("GET /healthz", "").0, 200);
}

#[test]
fn a_link_signs_in_once_and_its_cookie_only_reads() {
    let cluster = Cluster::start();
    let id = cluster.submit(&[], "sleep 600");
    assert!(!cluster.job(&id)["url"].as_str().unwrap().contains('?'));
    let link = cluster.ok(&["open", &id, "--print"]);
    let follow = format!("GET {}", &link.trim()[link.find("/jobs/").unwrap()..]);
    let (status, response) = cluster.http(&follow, "");
    assert!(
        status == 303
            && response.contains("location: /jobs/1#key=")
            && response.contains("HttpOnly")
    );
    assert_eq!(cluster.http(&follow, "").0, 401);

    let cookie = response.split_once("set-cookie: ").unwrap().1.split_once(';').unwrap().0;
    let as_cookie = format!("Cookie: other=1; {cookie}");
    let as_token = format!("Authorization: Bearer {}", cookie.split_once('=').unwrap().1);
    assert_eq!(cluster.http("GET /jobs/1", &as_cookie).0, 200);
    assert_eq!(cluster.http("POST /api/v1/jobs/1/cancel", &as_cookie).0, 403);
    assert_eq!(cluster.http("POST /api/v1/jobs/1/cancel", &as_token).0, 401);
    assert_eq!(cluster.http("POST /api/v1/jobs/1/cancel", &cluster.bearer()).0, 202);
    assert_eq!(cluster.finished(&id)["state"], "cancelled");
}

#[test]
fn the_api_gives_what_the_command_line_does_and_explains_refusals() {
    let cluster = Cluster::start();
    let token = cluster.bearer();
    let get = |path: &str| {
        let (status, response) = cluster.http(&format!("GET /api/v1/{path}"), &token);
        (status, serde_json::from_str::<Value>(response.split_once("\r\n\r\n").unwrap().1).unwrap())
    };
    cluster.finished(&cluster.submit(&["--mem", "100M", "--time", "10"], "true"));
    let both = cluster.json(&["query", "load1,load5", "--from", "2020", "--to", "2020-01-01 0:01"]);
    assert_eq!([&both[0]["metric"], &both[1]["metric"]], ["load1", "load5"]);
    assert_eq!(get("query?metric=load1,load5&from=2020&to=2020-01-01T00:01"), (200, both));
    assert_eq!(get("jobs?all=true"), (200, cluster.json(&["jobs", "--all"])));
    assert_eq!(
        get("jobs/1").1["requested"],
        json!({
            "nodes": 1, "tasks": 1, "cpus_per_task": 1, "gpus": 0,
            "memory_bytes": 100 << 20, "time_seconds": 600, "max_cpus_per_task": null,
            "on": [], "not_on": [], "not_before": null, "reservation": null, "may_requeue": true,
            "sends_mail": false, "slurm": null, "workstations": false, "prefer_nodes": [], "near": null,
            "memory_per_cpu_bytes": null, "features": [], "exclusive": false, "is_unconfined": true,
            "max_nodes": null, "qos": null, "licenses": {}, "tmp_bytes": null, "mail_to": null, "mail_on": [],
        })
    );
    for (path, status, cause) in [
        ("jobs/9", 404, "there is no job 9"),
        ("jobs/1/cancel", 405, "does not accept GET"),
        ("query", 400, "missing field `metric`"),
        ("query?metric=load1&from=whenever", 400, "for `from`"),
    ] {
        let (found, body) = get(path);
        assert!(
            found == status && body["error"].as_str().unwrap().contains(cause),
            "{path}: {body}"
        );
    }
}

#[test]
fn a_token_is_revoked_alone_or_with_all_of_its_users() {
    let cluster = Cluster::start();
    let [first, second] = [(); 2].map(|()| cluster.bearer());
    let statuses = || [&first, &second].map(|token| cluster.http("GET /api/v1/status", token).0);
    cluster.ok(&["token", "revoke", first.rsplit(' ').next().unwrap()]);
    assert_eq!(statuses(), [401, 200]);
    cluster.kill_daemons();
    cluster.ok(&["up", "--detach"]);
    assert_eq!(statuses(), [401, 200]);
    cluster.ok(&["token", "revoke", "--all"]);
    assert_eq!(statuses(), [401, 401]);
    cluster.get("/api/v1/status");
}

#[test]
fn the_api_submits_and_only_an_admins_token_administers() {
    let cluster = Cluster::start();
    let post = |path: &str, token: &str, body: Value| {
        let body = body.to_string();
        let rest = format!("{token}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        cluster.http(&format!("POST /api/v1/{path}"), &rest).0
    };
    let job = json!({"script": "#!/bin/sh\r\necho $1 $B\r\n", "command": ["a"], "request_id": 7,
        "environment": {"B": "b"}, "folder": cluster.path("")});
    for _ in 0..2 {
        assert_eq!(post("jobs", &cluster.bearer(), job.clone()), 200);
    }
    cluster.finished("1");
    assert_eq!(cluster.ok(&["logs", "1"]), "a b\n");
    cluster.refuses("job 2", 1, "no job 2");

    let admin = format!("Authorization: Bearer {}", cluster.ok(&["token", "--admin"]).trim());
    assert_eq!(post("settings", &cluster.bearer(), json!({"open_jobs": true})), 403);
    assert_eq!(post("settings", &admin, json!({"open_jobs": true})), 202);
    assert_eq!(post("nodes/node-1/drain", &admin, json!({"reason": "fan"})), 202);
    assert_eq!(cluster.json(&["nodes"])[0]["reason"], "fan");
}

#[test]
fn over_ssh_open_prints_the_link_and_the_tunnel() {
    let cluster = Cluster::start();
    let mut open = cluster.command(&["open"]);
    let output = open.env("SSH_CONNECTION", "192.0.2.1 5000 192.0.2.2 2222").output().unwrap();
    let address = cluster.address();
    let advice = text(&output.stderr);
    let port = address.rsplit(':').next().unwrap();
    assert!(advice.contains(&format!("ssh -N -L {port}:{address} -p 2222 ")), "{advice}");
    assert!(succeeded(output).starts_with(&format!("http://{address}/?code=")));
}
