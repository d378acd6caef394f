//! Checks that a new release opens the data that an earlier one stored.

use anthill_test_support::harness::{Cluster, refused, succeeded};
use serde_json::Value;

/// Unpacks a cluster in data format 1, which `tests/formats/write` created.
fn with_format_1() -> Cluster {
    let cluster = Cluster::stopped();
    cluster.write("data.tar.gz", include_bytes!("../formats/1.tar.gz"));
    succeeded(cluster.shell("tar --no-same-owner -xzf data.tar.gz").output().unwrap());
    cluster
}

/// Asserts that `now` contains everything in `then`, since a later release may add fields. Links
/// are skipped, because their port differs in each run.
#[track_caller]
pub(crate) fn assert_contains(then: &Value, now: &Value, place: &str) {
    match (then, now) {
        (Value::Object(then), _) => {
            let fields = then.iter().filter(|(name, _)| *name != "url");
            for (name, value) in fields {
                assert_contains(value, &now[name], &format!("{place}.{name}"))
            }
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            for (then, now) in then.iter().zip(now) {
                assert_contains(then, now, place);
            }
        }
        _ => assert_eq!(then, now, "{place}"),
    }
}

/// Leaves the shipped scripts out of a list, since they come from the binary and not from the data.
pub(crate) fn without_shipped(mut answer: Value) -> Value {
    if let Some(list) = answer.as_array_mut() {
        list.retain(|item| item["shipped"] != true);
    }
    answer
}

fn assert_answers_as_it_did(cluster: &Cluster) {
    cluster.ok(&["up", "--detach", "--port", "0"]);
    let answers: serde_json::Map<_, _> =
        serde_json::from_str(&cluster.read("answers.json")).unwrap();
    assert!(answers.len() > 5);
    for (command, then) in answers {
        let now = cluster.json(&command.split(' ').collect::<Vec<_>>());
        assert_contains(&without_shipped(then), &without_shipped(now), &command);
    }
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");
}

/// Asserts that PromQL gives the samples that the first release gave, and knows its job.
fn assert_answers_promql(cluster: &Cluster) {
    let answers: serde_json::Map<_, _> =
        serde_json::from_str(&cluster.read("answers.json")).unwrap();
    let (command, then) = answers.iter().find(|(it, _)| it.starts_with("query load1")).unwrap();
    let period = Vec::from_iter(command.split(' ').skip(2));
    let ask = |query| {
        cluster.json(&[&["query", "--promql", query], &period[..]].concat())["data"]["result"]
            .clone()
    };
    let load = ask("anthill_node_load1");
    let known = then[0]["points"].as_array().unwrap().iter().filter(|point| !point[1].is_null());
    for point in known {
        let spelt = serde_json::json!([point[0], point[1].as_f64().unwrap().to_string()]);
        assert!(load[0]["values"].as_array().unwrap().contains(&spelt), "{point} in {load}");
    }
    let cores = ask("rate(anthill_job_cpu_used_seconds_total[3s]) \
         * on (job_id) group_left (name) anthill_job_info > 0.9");
    assert_eq!(cores[0]["metric"]["name"], "sum", "{cores}");
}

#[test]
fn the_data_of_format_1_opens_whole_with_or_without_its_catalog() {
    let cluster = with_format_1();
    assert_answers_as_it_did(&cluster);
    assert_answers_promql(&cluster);
    // That release assessed no jobs, so what an assessment would say is unknown.
    let first = &cluster.json(&["usage", "--by", "job,application"])[0];
    assert_eq!(first["keys"]["application"], "(unknown)");
    assert_eq!(first["cpu_seconds_deadlocked"], Value::Null);
    let cluster = with_format_1();
    std::fs::remove_dir_all(cluster.path("cluster/collector-1/data/sled")).unwrap();
    assert_answers_as_it_did(&cluster);
}

#[test]
fn a_backup_of_format_1_is_restored_and_a_newer_one_refused() {
    let cluster = with_format_1();
    succeeded(cluster.shell("rm -r cluster; sed '1s/1/3/' backup >newer").output().unwrap());
    cluster.refuses("restore newer", 1, "not a backup that this release can read");
    cluster.run("restore backup");
    cluster.ok(&["up", "--detach", "--port", "0"]);
    let answers: Value = serde_json::from_str(&cluster.read("answers.json")).unwrap();
    assert_contains(&answers["job 1"], &cluster.job("1"), "job 1");
}

#[test]
fn a_newer_format_is_refused_untouched() {
    for dir in ["collector-1/data", "node-1"] {
        let cluster = with_format_1();
        cluster.write(&format!("cluster/{dir}/format"), "3");
        let sums = || {
            succeeded(
                cluster
                    .shell("find cluster -type f -size +0 -exec cksum {} + | sort")
                    .output()
                    .unwrap(),
            )
        };
        let before = sums();
        let complaint = refused(cluster.output(&["up", "--detach", "--port", "0"]), 1);
        assert!(
            complaint.contains("has format \"3\", and this release reads up to 2"),
            "{complaint}"
        );
        if dir != "node-1" {
            cluster.refuses("recover --yes --collector collector-1", 1, "has format");
        }
        assert_eq!((before.is_empty(), sums()), (false, before));
    }
}
