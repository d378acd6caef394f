//! Importing and exporting ClusterCockpit archives. `tests/system/browser/files.test.js` tests a
//! real archive, and the schemas.

use std::fs;

use anthill_test_support::harness::{Cluster, WORKLOAD, number, succeeded, text};
use serde_json::{Value, json};

/// Writes one job of an archive. The fields in `more` override those of a default job.
pub(crate) fn archive(cluster: &Cluster, id: u64, more: Value, data: Value) {
    let mut meta = json!({
        "jobId": id, "cluster": "old", "user": "u1", "project": "lab", "partition": "work",
        "startTime": 1_700_000_000, "duration": 3600, "jobState": "completed", "shared": "none",
        "resources": [{"hostname": "a1"}], "numHwthreads": 4,
    });
    meta.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let folder = format!("archive/old/0/{id}/0");
    fs::create_dir_all(cluster.path(&folder)).unwrap();
    cluster.write(&format!("{folder}/meta.json"), meta.to_string());
    cluster.write(&format!("{folder}/data.json"), data.to_string());
}

pub(crate) fn import(cluster: &Cluster) -> Value {
    cluster.json(&["import", "clustercockpit", "archive"])
}

#[test]
fn recorded_series_show_an_idle_gpu() {
    let cluster = Cluster::start();
    for (id, second) in [(1, 1.0), (2, 80.0)] {
        let gpu = |id, load: f64| json!({"hostname": "a1", "id": id, "data": vec![load; 60]});
        let series = [gpu("0", 95.0), gpu("1", second)];
        let data = json!({"acc_utilization": {"accelerator": {"timestep": 60, "series": series}}});
        archive(&cluster, id, json!({"numAcc": 2}), data);
    }
    import(&cluster);
    let finding = &cluster.job("1")["findings"][0];
    assert_eq!((&finding["kind"], &finding["nodes"]), (&json!("idle_gpu"), &json!(["a1"])));
    assert!(finding["advice"].as_str().unwrap().contains("--gpus 1"));
    assert_eq!(cluster.job("2")["findings"], json!([]));
}

#[test]
fn an_imported_job_gets_the_findings_about_cpu_and_memory_and_keeps_its_hosts_apart() {
    let cluster = Cluster::start();
    let hosts = ["n1.a.test", "n1.b.test"];
    let metric = |prefix: &str, value: &dyn Fn(u32) -> u32| {
        let data: Vec<u32> = (0..60).map(value).collect();
        let series = hosts.map(|host| json!({"hostname": host, "data": data}));
        json!({"node": {"timestep": 60, "unit": {"base": "B", "prefix": prefix}, "series": series}})
    };
    let data = json!({"cpu_user": metric("", &|n| 90 * u32::from(n < 10)), "mem_used": metric("G", &|n| n)});
    let resources = hosts.map(|host| json!({"hostname": host}));
    archive(&cluster, 1, json!({"resources": resources, "numHwthreads": 16}), data);
    import(&cluster);
    let job = cluster.job("1");
    let kinds: Vec<&Value> =
        job["findings"].as_array().unwrap().iter().map(|one| &one["kind"]).collect();
    assert_eq!(kinds, ["stalled", "idle_cpus", "memory_growth"], "{job}");
    assert_eq!(job["nodes"], json!(["n1-a-test", "n1-b-test"]));
    assert_eq!(cluster.json(&["usage"])[0]["mean_wait_seconds"], Value::Null);
}

#[test]
fn a_spike_survives_downsampling_and_a_zoom_has_every_point() {
    let cluster = Cluster::start();
    let load: Vec<_> = (0..20_000).map(|n| if n == 12_345 { 50 } else { 1 }).collect();
    let series = [json!({"hostname": "a1", "data": load})];
    let data = json!({"cpu_load": {"node": {"timestep": 1, "series": series}}});
    archive(&cluster, 1, json!({"duration": 20_000}), data);
    import(&cluster);
    let look = |zoom: &str| {
        let profile: Value =
            serde_json::from_str(&cluster.get(&format!("/api/v1/jobs/1/profile{zoom}"))).unwrap();
        let highest = |line: &str| {
            let line = profile["sketch"]["tracks"]["cpu_load"][line].as_array().unwrap();
            line.iter().filter_map(Value::as_f64).fold(0.0, f64::max)
        };
        (number(&profile["sketch"]["interval_seconds"]), highest("median"), highest("max"))
    };
    let (interval, mean, most) = look("");
    assert!(interval >= 16.0 && mean < 5.0 && most == 50.0, "{interval} {mean} {most}");
    assert_eq!(look("?from=1700012300&to=1700012400"), (1.0, 50.0, 50.0));
}

#[test]
fn a_bad_job_is_reported_and_the_rest_are_imported_once() {
    let cluster = Cluster::start();
    archive(&cluster, 1, json!({"startTime": "yesterday"}), json!({}));
    archive(&cluster, 2, json!({}), json!({}));
    for result in ["imported", "already there"] {
        let output = cluster.output(&["import", "clustercockpit", "archive"]);
        assert_eq!(output.status.code(), Some(1));
        assert!(
            text(&output.stderr)
                .contains("0/1/0: its meta.json does not describe a job: startTime"),
            "{output:?}"
        );
        assert!(text(&output.stdout).contains(result), "{output:?}");
    }
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 1);
    assert_eq!(cluster.submit(&[], "true"), "2");
    cluster.refuses("import clustercockpit nowhere", 1, "nowhere");
}

#[test]
fn an_exported_job_is_the_same_job_in_another_cluster() {
    let cluster = Cluster::start();
    let other = Cluster::start();
    cluster.write("job.sh", format!("{} spin 3", *WORKLOAD));
    cluster.ok(&["submit", "--cpus", "2", "--name", "solve", "job.sh"]);
    let job = cluster.finished("1");
    cluster.ok(&["export", "clustercockpit", other.path("archive").to_str().unwrap()]);
    import(&other);
    let again =
        cluster.json(&["import", "clustercockpit", other.path("archive").to_str().unwrap()]);
    assert_eq!((&again[0]["id"], &again[0]["is_new"]), (&json!("1"), &json!(false)));
    let copy = other.job("1");
    for field in ["name", "user", "state", "nodes"] {
        assert_eq!(copy[field], job[field], "{field}");
    }
    let [used, copied] = [&job, &copy].map(|job| number(&job["usage"]["cpu_seconds"]));
    assert!((used - copied).abs() < 0.4 * used, "{job}\n{copy}");
    assert_eq!(other.get("/api/v1/jobs/1/script"), cluster.read("job.sh"));

    // ClusterCockpit decodes every key of `data.json` as a metric by scope.
    let [meta, data] =
        ["cat archive/*/0/001/*/meta.json", "gzip -dc archive/*/0/001/*/data.json.gz"]
            .map(|read| succeeded(other.shell(read).output().unwrap()))
            .map(|file| serde_json::from_str::<Value>(&file).unwrap());
    for (name, scopes) in data.as_object().unwrap() {
        assert!(scopes["node"]["series"][0]["data"].is_array(), "{name}: {scopes}");
    }
    let names = |all: &Value| Vec::from_iter(all.as_object().unwrap().keys().cloned());
    assert_eq!(names(&meta["statistics"]), names(&data));
    assert!(data["cpu_user"].is_object() && data["flops_any"].is_null(), "{data}");
}
