//! Tests against real Prometheus, VictoriaMetrics, Alertmanager and Nagios checks, and against
//! node_exporter's own readings.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use anthill_test_support::enrolled::free_address;
use anthill_test_support::harness::{
    Cluster, eventually, kill_and_wait, let_seconds_pass, named, now, number, succeeded,
};
use serde_json::{Value, json};

const NAME: &str = "a \"b\" \\ c} d{x=\"1 é";

/// A third-party server, listening on loopback.
struct Server {
    process: Child,
    address: String,
}

impl Server {
    /// Starts a server. `@` in the command stands for its address.
    fn start(cluster: &Cluster, address: &str, command: &str) -> Self {
        let mut shell = cluster.shell(&format!("exec {}", command.replace('@', address)));
        Self {
            process: shell.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
            address: address.into(),
        }
    }

    /// Fetches JSON from the server. Returns null until the server responds.
    fn get(&self, path: &str) -> Value {
        let mut response = String::new();
        let _ = TcpStream::connect(&self.address).and_then(|mut stream| {
            write!(stream, "GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", self.address)?;
            stream.read_to_string(&mut response)
        });
        response
            .split_once("\r\n\r\n")
            .and_then(|(_, body)| serde_json::from_str(body).ok())
            .unwrap_or_default()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn start_job(cluster: &Cluster) -> String {
    let id = cluster.submit(
        &["--name", NAME],
        r#"echo 'loss{set="a\"b"} 0.125' >"$ANTHILL_METRICS_FILE"; sleep 600"#,
    );
    eventually("it has published", || !cluster.latest(&["app_loss", "--job", &id]).is_empty());
    id
}

fn data(name: &str) -> String {
    format!("{}/node-trees/{name}", std::env::var("ANTHILL_TEST_DATA").unwrap())
}

/// Unpacks node_exporter's test tree, and links `proc/self` to the process whose mounts its own
/// tests read.
fn unpack_tree(cluster: &Cluster) {
    let script = format!(
        "mkdir tree; tar -C tree -xf {}; ln -s 10 tree/proc/self",
        data("node_exporter.tar.gz")
    );
    succeeded(cluster.shell(&script).output().unwrap());
}

#[test]
#[ignore = "needs Prometheus and the test data"]
fn prometheus_scrapes_the_whole_cluster_from_one_collector_and_promtool_finds_no_fault() {
    let cluster = Cluster::stopped();
    unpack_tree(&cluster);
    cluster.replace(
        "cluster/plugins/load.toml",
        "[sensors.load]\nnagios = '/usr/lib/nagios/plugins/check_load -w 99 -c 99'",
    );
    let mut up =
        cluster.command(&["up", "--detach", "--port", "0", "--collectors", "3", "--nodes", "3"]);
    succeeded(up.env("ANTHILL_HARDWARE_ROOT", cluster.path("tree")).output().unwrap());
    cluster.ok(&["plugin", "add", "hot-node"]);
    let id = start_job(&cluster);
    cluster.write("token", cluster.ok(&["token"]));
    let target = json!({"job_name": "anthill", "authorization": {"credentials_file": "token"}, "static_configs": [{"targets": [cluster.address()]}]});
    cluster.write(
        "prometheus.yml",
        json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [target]}).to_string(),
    );
    let command =
        "prometheus --config.file prometheus.yml --storage.tsdb.path tsdb --web.listen-address @";
    let prometheus = Server::start(&cluster, &free_address(), command);

    let series = |metric: &str| {
        prometheus.get(&format!("/api/v1/query?query={metric}"))["data"]["result"].clone()
    };
    for (metric, count) in [
        ("anthill_node_cpu_used_seconds_total", 3),
        ("anthill_collector_up", 3),
        ("check_status", 3),
        ("anthill_job_memory_used_bytes", 1),
    ] {
        eventually(&format!("Prometheus has {metric}"), || {
            series(metric).as_array().is_some_and(|all| all.len() == count)
        });
    }
    let info = series("anthill_job_info");
    let loss = series("anthill_job_app_loss");
    assert_eq!(
        (&info[0]["metric"]["name"], &info[0]["metric"]["job_id"]),
        (&json!(NAME), &json!(id))
    );
    assert_eq!(
        (&loss[0]["metric"]["set"], &loss[0]["value"][1]),
        (&json!("a\"b"), &json!("0.125"))
    );

    let text = cluster.get("/metrics");
    assert!(
        text.contains("anthill_node_rapl_energy_joules_total{")
            && text.contains("anthill_alerts_firing{")
    );
    cluster.write("metrics", text);
    // node_exporter's own names, such as `node_memory_MemFree_bytes`, break promtool's rules of style.
    let check = "grep -Ev '^(# [A-Z]+ )?node_' metrics | promtool check metrics";
    succeeded(cluster.shell(check).output().unwrap());
    assert_eq!(cluster.http("GET /metrics", "").0, 401);
}

#[test]
#[ignore = "needs VictoriaMetrics"]
fn victoriametrics_returns_what_was_written_even_while_it_was_away() {
    let cluster = Cluster::start();
    let address = free_address();
    cluster.replace(
        "cluster/plugins/store.toml",
        format!("[remote_write.store]\nurl = 'http://{address}/api/v1/write'\ninterval = '1s'"),
    );
    let id = start_job(&cluster);
    let waiting = || {
        cluster
            .get("/metrics")
            .lines()
            .find(|line| line.starts_with("anthill_remote_write_waiting"))
            .is_some_and(|line| !line.ends_with(" 0.0"))
    };
    eventually("samples are waiting", waiting);
    let from = now() as i64 + 1;
    eventually("there are some more", || now() as i64 > from + 4);
    let store = Server::start(
        &cluster,
        &address,
        "victoria-metrics -storageDataPath store -httpListenAddr @",
    );

    let export = |metric: &str| {
        store.get("/internal/force_flush");
        store.get(&format!("/api/v1/export?match[]={metric}&start={from}&end={}", from + 3))
    };
    eventually("it has them all", || {
        export("anthill_job_app_loss")["values"] == json!([0.125, 0.125, 0.125, 0.125])
    });
    let labels =
        json!({"__name__": "anthill_job_app_loss", "job_id": id, "node": "node-1", "set": "a\"b"});
    assert_eq!(export("anthill_job_app_loss")["metric"], labels);
    let theirs = export("anthill_node_memory_used_bytes");
    let points =
        theirs["timestamps"].as_array().unwrap().iter().zip(theirs["values"].as_array().unwrap());
    let theirs: Vec<_> =
        points.map(|(ms, value)| (ms.as_i64().unwrap() / 1000, value.as_f64())).collect();
    assert_eq!(
        theirs,
        cluster.points(&[
            "memory_used_bytes",
            "--from",
            &from.to_string(),
            "--to",
            &(from + 4).to_string()
        ])
    );
}

/// Prometheus rejects any sample that arrives out of order, so this also checks the order.
#[test]
#[ignore = "needs Prometheus"]
fn prometheus_gets_what_a_dead_collector_had_waiting_and_sees_a_job_end() {
    let cluster = Cluster::start_with(&["--collectors", "3"]);
    let address = free_address();
    cluster.replace(
        "cluster/plugins/store.toml",
        format!("[remote_write.store]\nurl = 'http://{address}/api/v1/write'\ninterval = '1s'"),
    );
    let id = start_job(&cluster);
    let from = let_seconds_pass(4.0) as i64;
    let_seconds_pass(3.0);
    let status = cluster.json(&["status"]);
    let sender = named(&status["collectors"], status["nodes"][0]["collector"].as_str().unwrap());
    kill_and_wait(number(&sender["pid"]) as u32);
    cluster.write("prometheus.yml", "{}");
    let command = "prometheus --config.file prometheus.yml --storage.tsdb.path tsdb --web.enable-remote-write-receiver --web.listen-address @";
    let prometheus = Server::start(&cluster, &address, command);
    let query = |query: &str| {
        prometheus.get(&format!("/api/v1/query?query={query}"))["data"]["result"].clone()
    };

    let to = now() as i64 + 5;
    let mut seconds = Vec::new();
    eventually("Prometheus has caught up", || {
        let points = query("anthill_node_memory_used_bytes[10m]")[0]["values"].clone();
        seconds =
            points.as_array().into_iter().flatten().map(|point| number(&point[0]) as i64).collect();
        seconds.last() >= Some(&to)
    });
    seconds.retain(|second| (from..to).contains(second));
    let ours = cluster.points(&[
        "memory_used_bytes",
        "--from",
        &from.to_string(),
        "--to",
        &to.to_string(),
    ]);
    assert_eq!(
        seconds,
        Vec::from_iter(ours.iter().filter_map(|(second, value)| value.and(Some(*second))))
    );

    assert_eq!(query("anthill_job_app_loss")[0]["value"][1], "0.125");
    cluster.ok(&["cancel", &id]);
    eventually("the job's series have ended", || query("anthill_job_app_loss") == json!([]));
}

#[test]
#[ignore = "needs Alertmanager"]
fn alertmanager_shows_an_alert_until_it_is_resolved() {
    let cluster = Cluster::start();
    cluster.write(
        "alertmanager.yml",
        json!({"route": {"receiver": "none"}, "receivers": [{"name": "none"}]}).to_string(),
    );
    let command = "prometheus-alertmanager --config.file alertmanager.yml --storage.path alerts --cluster.listen-address= --web.listen-address @";
    let manager = Server::start(&cluster, &free_address(), command);
    let script = format!(
        r#"fn fires(job) {{ job.value("app_loss") > 0.1 }} fn on_fire(job) {{ alertmanager("http://{}"); }}"#,
        manager.address
    );
    cluster.add_reaction("loss", &script);
    let id = start_job(&cluster);
    eventually("it shows the alert", || {
        manager.get("/api/v2/alerts")[0]["status"]["state"] == "active"
    });
    let labels = json!({"alertname": "loss", "job_id": id, "job_name": NAME, "user": "root"});
    assert_eq!(manager.get("/api/v2/alerts")[0]["labels"], labels);
    cluster.ok(&["cancel", &id]);
    eventually("it is gone", || manager.get("/api/v2/alerts") == json!([]));
}

#[test]
#[ignore = "needs the Monitoring Plugins"]
fn check_disk_and_check_load_work_unmodified() {
    let cluster = Cluster::start();
    let config = "[sensors.disk]\nnagios = '/usr/lib/nagios/plugins/check_disk -w 100% -c 0% -p /'\n\
                  [sensors.load]\nnagios = '/usr/lib/nagios/plugins/check_load -w 999,999,999 -c 999,999,999'";
    cluster.replace("cluster/plugins/checks.toml", config);
    eventually("both have run", || {
        cluster.latest(&["check_status"]) == [("disk".into(), 1.0), ("load".into(), 0.0)].into()
    });
    let theirs = cluster.latest(&["check_bytes"])["disk /"];
    let ours = cluster.latest(&["filesystem_used_bytes"])["/"];
    assert!((theirs / ours - 1.0).abs() < 0.02, "{theirs} and {ours}");
    let theirs = cluster.latest(&["check_value"]);
    let ours = cluster.latest(&["load15"])[""];
    assert!(
        theirs.len() == 3 && (theirs["load load15"] - ours).abs() < 0.5,
        "{theirs:?} and {ours}"
    );
}

/// Checks that the series which `anthill sensors` read under node_exporter's names have its values.
fn assert_exported_series_agree(read: &Value, theirs: &[(&str, f64)]) {
    let theirs = BTreeMap::from_iter(theirs.iter().copied());
    let mut compared = 0;
    for one in read.as_array().unwrap() {
        let labels = one["labels"].as_object().unwrap().iter();
        let labels =
            Vec::from_iter(labels.map(|(name, value)| format!("{name}={value}"))).join(",");
        let key = format!("{}{{{labels}}}", one["metric"].as_str().unwrap());
        // The output is from a release that swaps these two. The kernel and release 1.9 do not.
        let is_swapped = key.contains("LayoutGet") || key.contains("GetDeviceInfo");
        if let Some(wanted) = theirs.get(key.trim_end_matches("{}")).filter(|_| !is_swapped) {
            let ours = number(&one["value"]);
            assert!((ours - wanted).abs() <= 1e-12 * wanted.abs(), "{key}: {ours} and {wanted}");
            compared += 1;
        }
    }
    assert!(compared > 1500, "only {compared} series have node_exporter's names and labels");
}

#[test]
#[ignore = "needs the test data"]
fn values_from_node_exporters_tree_agree_with_its_output_which_is_accepted_as_a_sensors() {
    let cluster = Cluster::stopped();
    unpack_tree(&cluster);
    let output = std::fs::read_to_string(data("e2e-output.txt")).unwrap();
    // Parse the output here, so that a fault in Anthill's parser cannot hide itself.
    let lines = output
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.rsplit_once(' ').unwrap());
    let theirs: Vec<(&str, f64)> =
        lines.map(|(key, value)| (key, value.parse().unwrap())).collect();
    let read = cluster.json(&["sensors", "--root", "tree"]);
    let sorted = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values
    };
    let ours = |name: &str| {
        let (metric, label) = name.split_once(' ').unwrap_or((name, ""));
        let series = read
            .as_array()
            .unwrap()
            .iter()
            .filter(|one| one["metric"] == metric && one["labels"].to_string().contains(label));
        sorted(series.map(|one| number(&one["value"])).collect())
    };
    // Each pair is Anthill's metric, with part of a label, and the prefix of node_exporter's.
    let pairs = [
        ("infiniband_received_bytes_per_second", "node_infiniband_port_data_received_bytes_total"),
        ("infiniband_sent_bytes_per_second", "node_infiniband_port_data_transmitted_bytes_total"),
        (
            "infiniband_errors_per_second mlx4_0:1",
            r#"node_infiniband_port_errors_received_total{device="mlx4_0",port="1"}"#,
        ),
        ("rapl_power_watts", "node_rapl_"),
        ("temperature_celsius", "node_hwmon_temp_celsius node_thermal_zone_temp"),
        ("ecc_corrected_errors_per_second", "node_edac_correctable_errors_total"),
        ("ecc_uncorrected_errors_per_second", "node_edac_uncorrectable_errors_total"),
        ("nfs_requests_per_second", "node_nfs_rpcs_total"),
        ("nfs_retransmissions_per_second", "node_nfs_rpc_retransmissions_total"),
        // The tree has three mounts of one export, on two superblocks.
        ("nfs_read_bytes_per_second", "node_mountstats_nfs_total_read_bytes_total"),
        ("load1", "node_load1$"),
        ("load15", "node_load15"),
        ("memory_total_bytes", "node_memory_MemTotal_bytes"),
        ("memory_anon_bytes", "node_memory_AnonPages_bytes"),
        ("swap_total_bytes", "node_memory_SwapTotal_bytes"),
        ("pressure_cpu_ratio", "node_pressure_cpu_waiting_seconds_total"),
        ("pressure_io_ratio", "node_pressure_io_waiting_seconds_total"),
        ("disk_read_bytes_per_second sda", r#"node_disk_read_bytes_total{device="sda"}"#),
        ("disk_writes_per_second sda", r#"node_disk_writes_completed_total{device="sda"}"#),
        ("disk_busy_ratio sda", r#"node_disk_io_time_seconds_total{device="sda"}"#),
    ];
    for (name, starts) in pairs {
        let wanted = theirs
            .iter()
            .filter(|(key, _)| starts.split(' ').any(|start| format!("{key}$").starts_with(start)));
        let wanted = sorted(wanted.map(|(_, value)| *value).collect());
        let ours = ours(name);
        let agree = ours.iter().zip(&wanted).all(|(a, b)| (a - b).abs() <= 1e-9 * b.abs());
        assert!(
            agree && ours.len() == wanted.len() && !ours.is_empty(),
            "{name}: {ours:?} and {wanted:?}"
        );
    }

    assert_exported_series_agree(&read, &theirs);

    cluster.write("node.prom", &output);
    cluster.add_gauge("cluster", "node");
    cluster.ok(&["up", "--detach", "--port", "0"]);
    eventually("it is accepted whole", || cluster.latest(&["sensor_up"]).into_values().eq([1.0]));
    let values_by_name = |lines: &mut dyn Iterator<Item = (&str, f64)>| {
        let mut all = BTreeMap::<String, Vec<f64>>::new();
        for (key, value) in lines.filter(|(_, value)| value.is_finite()) {
            all.entry(key.split('{').next().unwrap().into()).or_default().push(value)
        }
        all.into_iter().map(|(name, values)| (name, sorted(values))).collect::<Vec<_>>()
    };
    let served = cluster.get("/metrics");
    let served =
        served.lines().filter(|line| !line.starts_with('#') && !line.starts_with("anthill_"));
    let mut served = served
        .map(|line| line.rsplit_once(' ').unwrap())
        .map(|(key, value)| (key, value.parse().unwrap()));
    let mut served = values_by_name(&mut served);
    let theirs = values_by_name(&mut theirs.iter().copied());
    // The agent adds the metrics that the sensor lacks.
    served.retain(|(name, _)| theirs.iter().any(|(given, _)| given == name));
    assert_eq!(served, theirs);
    assert_eq!(
        cluster.latest(&["node_rapl_core_joules_total"]).into_values().collect::<Vec<_>>(),
        [118821.284256]
    );
}

#[test]
#[ignore = "needs promtool and Python's prometheus-api-client"]
fn promtool_and_a_python_client_query_anthill_unmodified() {
    let cluster = Cluster::start();
    let start = now().ceil() as i64;
    eventually("ten seconds have samples", || {
        !crate::promql::instant(&cluster, &format!("timestamp(node_load1) > {start} + 10"))
            .is_empty()
    });
    let token = cluster.run("token");
    let address = cluster.address();
    // promtool has no option for a token that works in all its commands.
    let url = format!("http://anyone:{token}@{address}/prometheus");
    let promtool = |words: String| {
        succeeded(cluster.shell(&format!("promtool query {words}")).output().unwrap())
    };
    let up = r#"instance="node-1", job="node", node="node-1"}"#;
    assert!(promtool(format!("instant {url} up")).starts_with(&format!("up{{{up} => 1 @[")));
    assert!(promtool(format!("instant {url} 1+1")).starts_with("scalar: 2 @["));
    let period = format!("--start {} --end {}", start + 1, start + 10);
    let range = promtool(format!("range {period} --step 3s {url} node_memory_MemTotal_bytes"));
    assert_eq!(range.matches(" @[").count(), 4, "{range}");
    assert_eq!(
        promtool(format!("series --match up {url}")).trim(),
        format!(r#"{{__name__="up", {up}"#)
    );
    assert_eq!(promtool(format!("labels {url} instance")).trim(), "node-1");
    let with_password = "Authorization: Basic YTpi";
    assert_eq!(cluster.http("GET /prometheus/api/v1/labels", with_password).0, 401);
    let elsewhere =
        format!("curl -s -o /dev/null -w '%{{http_code}}' -u a:{token} {address}/api/v1/jobs");
    assert_eq!(succeeded(cluster.shell(&elsewhere).output().unwrap()), "401");

    let mut python = cluster.client("prometheus_api_client");
    python.args([&format!("http://{address}/prometheus"), &token, &(start + 1).to_string()]);
    succeeded(python.output().unwrap());
}
