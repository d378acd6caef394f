//! Prometheus's HTTP API, `query --promql`, and the pages that chart the cluster.

use std::collections::BTreeSet;

use anthill_protocol::User;
use anthill_test_support::enrolled::{EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{Cluster, eventually, refused};
use serde_json::{Value, json};

use crate::privileges::token_of;

/// Percent-encodes every byte, which is always allowed.
fn encoded(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

/// Calls a route of Prometheus's API, and returns the status and the body.
fn call(cluster: &Cluster, header: &str, route: &str) -> (u16, Value) {
    let (status, response) = cluster.http(&format!("GET /prometheus/api/v1/{route}"), header);
    (status, serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap())
}

/// The series of an instant query.
pub(crate) fn instant(cluster: &Cluster, query: &str) -> Vec<Value> {
    let answer = cluster.json(&["query", "--promql", query]);
    answer["data"]["result"].as_array().unwrap().clone()
}

#[test]
fn any_collector_answers_for_all_and_a_user_sees_only_their_own_jobs() {
    let mut site = EnrolledCluster::new(3, 2);
    let c1 = site.on("c1");
    let finished = c1.submit(&["--on", "n1", "--name", "long-gone"], "true");
    c1.finished(&finished);
    let id = c1.submit(&["--on", "n1", "--name", "secret-name"], LONG_JOB);
    let joined = "anthill_job_threads * on (job_id) group_left (name) anthill_job_info";
    for collector in ["c1", "c2", "c3"].map(|name| site.on(name)) {
        eventually("it has both nodes and the job", || {
            instant(&collector, "rate(node_cpu_seconds_total{cpu='0',mode='idle'}[1m])").len() == 2
                && instant(&collector, joined)
                    .iter()
                    .any(|it| it["metric"]["name"] == "secret-name")
        });
    }
    let one = &instant(&c1, "node_load1{instance='n2'}")[0]["metric"];
    assert_eq!(
        *one,
        json!({"__name__": "node_load1", "instance": "n2", "job": "node", "node": "n2"})
    );

    let admin = c1.bearer();
    let page = c1.get("/metrics");
    let scraped = page.lines().filter(|line| !line.starts_with('#'));
    let scraped = BTreeSet::from_iter(scraped.filter_map(|line| line.split(['{', ' ']).next()));
    eventually("every scraped metric can be queried", || {
        let listed = call(&c1, &admin, "label/__name__/values").1["data"].clone();
        scraped.iter().all(|name| listed.as_array().unwrap().contains(&json!(name)))
    });
    for (series, has_exporters) in [("all", true), ("Anthill", false)] {
        eventually("the scrape has the series that it asked for", || {
            let page = c1.get(&format!("/metrics?series={series}"));
            page.contains("\nanthill_node_load1{")
                && page.contains("\nnode_load1{") == has_exporters
                && page.contains("\nanthill_exporter_series_omitted 1") != has_exporters
        });
    }
    assert_eq!(c1.http("GET /metrics?series=some", &admin).0, 400);
    let metadata = call(&c1, &admin, "metadata?metric=anthill_node_cpu_used_seconds_total").1;
    assert_eq!(metadata["data"]["anthill_node_cpu_used_seconds_total"][0]["type"], "counter");
    let limited = call(&c1, &admin, "series?match[]=up&limit=1").1;
    assert_eq!(limited["data"][0]["instance"], "n1");
    assert_eq!(limited["warnings"], json!(["results truncated due to limit"]));
    assert_eq!(instant(&c1, "anthill_collector_up").len(), 3);

    let stranger = token_of(&site, User { name: "other".into(), uid: 70_000 });
    let stranger = format!("Authorization: Bearer {stranger}");
    let of_jobs = encoded("{job_id=~'.+'}");
    for route in [
        format!("query?query={of_jobs}"),
        format!("series?match[]={of_jobs}"),
        "label/name/values".into(),
    ] {
        assert!(call(&c1, &admin, &route).1.to_string().contains("secret-name"), "{route}");
        let (status, seen) = call(&c1, &stranger, &route);
        let seen = seen.to_string();
        assert!(
            status == 200 && !seen.contains("secret-name") && !seen.contains("job_id"),
            "{seen}"
        );
    }

    let many_to_many = encoded("up + on (job) up");
    for (route, status, kind) in [
        ("query?query=sum(", 400, "bad_data"),
        ("query_range?query=up&start=0&end=20000&step=1", 400, "bad_data"),
        ("query_range?query=up&start=0&end=1", 400, "bad_data"),
        ("series", 400, "bad_data"),
        (&format!("query?query={many_to_many}"), 422, "execution"),
        ("targets", 404, "not_found"),
    ] {
        let (found, body) = call(&c1, &admin, route);
        assert_eq!((found, &body["errorType"]), (status, &json!(kind)), "{route}: {body}");
    }
    assert_eq!(call(&c1, "", "query?query=1").0, 401);
    assert_eq!(call(&c1, &admin, "rules").1["data"], json!({"groups": []}));
    assert!(refused(c1.output(&["query", "--promql", "rate(up)"]), 1).contains("rate"));
    let csv = c1.ok(&[
        "query",
        "--promql",
        "-2",
        "--from",
        "1800000000",
        "--to",
        "1800000002",
        "--format",
        "csv",
    ]);
    assert_eq!(csv.lines().skip(1).filter(|line| line.ends_with(",-2.0")).count(), 2, "{csv}");

    assert!(c1.get("/nodes/n1").split_once("past-jobs").unwrap().1.contains("long-gone"));
    assert!(c1.get("/chart?metric=load1&nodes=n[1-2]&from=-1m").contains("chart-query"));
    assert!(c1.get("/timeline").contains("chart-waits"));
    c1.ok(&["cancel", &id]);
    eventually("the job's series end", || instant(&c1, "{job_id=~'.+'}").is_empty());

    let warnings = |c1: &Cluster| call(c1, &admin, "query?query=node_load1").1["warnings"].clone();
    eventually("it has no warning", || warnings(&c1).is_null());
    site.kill("c2");
    site.kill("c3");
    eventually("it warns", || warnings(&c1).to_string().contains("samples may be missing"));
}
