//! Signing in, and the API. `tests/system/browser` looks at the pages in a real browser.

use serde_json::Value;

use crate::harness::Cluster;

fn bearer(cluster: &Cluster) -> String {
    format!("Authorization: Bearer {}", cluster.ok(&["token"]).trim())
}

#[test]
fn a_request_with_no_token_or_a_wrong_one_is_refused() {
    let (cluster, other) = (Cluster::start(), Cluster::start());
    cluster.finished(&cluster.submit(&["--name", "private"], "true"));
    let pages = ["/", "/jobs", "/jobs/1", "/nodes/node-1"].map(String::from);
    let api = ["status", "nodes", "jobs", "jobs/1", "jobs/1/profile", "query?metric=load1"];
    let headers = ["", "Authorization: Bearer nonsense", &bearer(&other)];
    for path in pages.into_iter().chain(api.map(|route| format!("/api/v1/{route}"))) {
        for header in headers {
            let (status, response) = cluster.http(&format!("GET {path}"), header);
            assert!(
                status == 401 && !response.contains("private"),
                "{path} with {header:?}: {response}"
            );
        }
        assert_eq!(cluster.http(&format!("GET {path}"), &bearer(&cluster)).0, 200, "{path}");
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
            && response.contains("location: /jobs/1\r\n")
            && response.contains("HttpOnly")
    );
    assert_eq!(cluster.http(&follow, "").0, 401);

    let cookie = response.split_once("set-cookie: ").unwrap().1.split_once(';').unwrap().0;
    let as_cookie = format!("Cookie: other=1; {cookie}");
    let as_token = format!("Authorization: Bearer {}", cookie.split_once('=').unwrap().1);
    assert_eq!(cluster.http("GET /jobs/1", &as_cookie).0, 200);
    assert_eq!(cluster.http("POST /api/v1/jobs/1/cancel", &as_cookie).0, 403);
    assert_eq!(cluster.http("POST /api/v1/jobs/1/cancel", &as_token).0, 401);
    assert_eq!(cluster.http("POST /api/v1/jobs/1/cancel", &bearer(&cluster)).0, 202);
    assert_eq!(cluster.finished(&id)["state"], "cancelled");
}

#[test]
fn the_api_gives_what_the_command_line_does_and_explains_refusals() {
    let cluster = Cluster::start();
    let token = bearer(&cluster);
    let get = |path: &str| {
        let (status, response) = cluster.http(&format!("GET /api/v1/{path}"), &token);
        (status, serde_json::from_str::<Value>(response.split_once("\r\n\r\n").unwrap().1).unwrap())
    };
    cluster.finished(&cluster.submit(&["--mem", "100M", "--time", "10"], "true"));
    assert_eq!(get("jobs?all=true"), (200, cluster.json(&["jobs", "--all"])));
    assert_eq!(
        get("jobs/1").1["requested"],
        serde_json::json!({
            "nodes": 1, "tasks": 1, "cpus_per_task": 1, "gpus": 0,
            "memory_bytes": 100 << 20, "time_seconds": 600, "max_cpus_per_task": null,
            "memory_per_cpu_bytes": null, "features": [], "exclusive": false,
        })
    );
    for (path, status, cause) in [
        ("jobs/9", 404, "there is no job 9"),
        ("jobs/1/cancel", 405, "does not take GET"),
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
