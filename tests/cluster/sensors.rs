//! Sensors that admins add, metrics that jobs publish, and simulated hardware.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, MIB, WORKLOAD, current_user_name, eventually, is_alive, kill_and_wait,
    let_seconds_pass, now, number, seconds_within, succeeded, text,
};
use serde_json::{Value, json};

use crate::receivers::Receiver;

fn shell_sensor(name: &str, script: &str, more: &str) -> String {
    format!(
        "[sensors.{name}]\ncommand = ['/bin/sh', '-c', \'\'\'{script}\'\'\']\ninterval = 1\nuser = '{}'\n{more}\n",
        current_user_name()
    )
}

fn by_label<const N: usize>(pairs: [(&str, f64); N]) -> BTreeMap<String, f64> {
    pairs.map(|(label, value)| (label.into(), value)).into()
}

#[track_caller]
fn await_values<const N: usize>(cluster: &Cluster, query: &[&str], wanted: [(&str, f64); N]) {
    eventually(&format!("{query:?} gives {wanted:?}"), || {
        cluster.latest(query) == by_label(wanted)
    });
}

#[test]
fn each_kind_of_sensor_is_in_queries_charts_and_reactions_with_no_restart() {
    let cluster = Cluster::start();
    let exporter = Receiver::http();
    let user = current_user_name();
    exporter
        .respond_with(200, "# TYPE requests_total counter\nrequests_total{code=\"200\"} 1.5e15\n");
    cluster.replace("texts/backup.prom", "\u{feff}backup_ok 1\r\nnode_load1 -7\n");
    let check = "['/bin/sh', '-c', 'echo \"CRITICAL | lag=250ms;1;2\"; exit 2']";
    let config = [
        shell_sensor("own", "echo 'drift{clock=\"a\"} -3e-9'", ""),
        format!("[sensors.ntp]\nnagios = {check}\nuser = '{user}'\n"),
        format!("[sensors.texts]\nfolder = {:?}\nuser = '{user}'\n", cluster.path("texts")),
        format!("[sensors.web]\nurl = '{}'\n", exporter.url()),
    ];
    cluster.replace("cluster/plugins/all.toml", config.concat());
    cluster.add_reaction("check", r#"fn fires(node) { node.value("check_status{check=ntp}") == 2 } fn on_fire(node) { log() }"#);
    cluster.add_reaction("exported", r#"const ON_AGENT = true; fn fires(node) { node.value("node_cpu_seconds_total{mode=idle}") > 0 } fn on_fire(node) { log() }"#);

    await_values(&cluster, &["drift"], [("a", -3e-9)]);
    await_values(&cluster, &["check_seconds"], [("ntp lag", 0.25)]);
    await_values(&cluster, &["backup_ok"], [("", 1.0)]);
    await_values(&cluster, &["requests_total"], [("200", 1.5e15)]);
    cluster.await_actions("check/node-1", "log done");
    cluster.await_actions("exported/node-1", "log done");
    await_values(
        &cluster,
        &["node_memory_MemTotal_bytes"],
        [("", cluster.latest(&["memory_total_bytes"])[""])],
    );
    // An added sensor's metric replaces the agent's own of the same name.
    eventually("there is one node_load1", || {
        let page = cluster.get("/metrics");
        let loads = Vec::from_iter(page.lines().filter(|line| line.starts_with("node_load1{")));
        matches!(loads[..], [only] if only.ends_with(" -7.0"))
    });
    let page = cluster.get("/nodes/node-1");
    assert!(
        ["drift", "check_status", "backup_ok", "requests_total"]
            .iter()
            .all(|name| page.contains(&format!("chart-metric-{name}")))
    );
    assert!(
        cluster
            .get("/metrics")
            .contains("\nrequests_total{code=\"200\",node=\"node-1\"} 1500000000000000.0\n")
    );
    cluster.refuses("query drif", 1, "there is no metric");

    cluster.replace(
        "cluster/plugins/all.toml",
        config.concat().replace("interval = 1", "interval = 'soon'"),
    );
    eventually("the broken update is reported", || {
        cluster.json(&["nodes"])[0]["problems"][0]
            .as_str()
            .is_some_and(|why| why.contains("all.toml, line 3"))
    });
    let since = (now() as i64 + 1).to_string();
    await_values(&cluster, &["drift", "--from", &since], [("a", -3e-9)]);
}

#[test]
fn a_sensor_that_hangs_crashes_or_floods_is_stopped_and_reported_and_costs_no_sample() {
    let cluster = Cluster::start();
    let hang = format!("sleep 600 & echo $! >>{:?}; wait", cluster.path("sleepers"));
    let config = [
        shell_sensor("hangs", &hang, "deadline = '2s'"),
        shell_sensor("crashes", "echo half 1; echo bye >&2; kill -SEGV $$", ""),
        shell_sensor("floods", "exec cat /dev/zero", ""),
        shell_sensor("many", "seq -f \"many{n=%g} 1\" 11", "series_limit = 10"),
        shell_sensor("garbles", "echo whole 1; echo load1 9; echo ???", ""),
        shell_sensor("works", "echo works 1", ""),
    ];
    let since = now();
    cluster.replace("cluster/plugins/all.toml", config.concat());
    let up = [
        ("crashes", 0.0),
        ("floods", 0.0),
        ("garbles", 0.0),
        ("hangs", 0.0),
        ("many", 0.0),
        ("works", 1.0),
    ];
    await_values(&cluster, &["sensor_up"], up);
    let problems = || cluster.json(&["nodes"])[0]["problems"].to_string();
    for cause in [
        "timed out after 2",
        "SIGSEGV",
        ": bye",
        "over 4",
        "series_limit of 10",
        "load1 is reserved",
    ] {
        eventually(&format!("the node says {cause}"), || problems().contains(cause));
    }
    await_values(&cluster, &["whole"], [("", 1.0)]);
    assert!(cluster.latest(&["half"]).is_empty() && cluster.latest(&["many"]).is_empty());

    let sleepers =
        || cluster.read("sleepers").lines().map(|pid| pid.parse().unwrap()).collect::<Vec<u32>>();
    eventually("it has been tried again", || sleepers().len() > 1);
    assert!(!is_alive(sleepers()[0]));
    let seconds = seconds_within(since, now());
    eventually("no sample is missing", || cluster.missing_samples("node-1", &seconds).is_empty());
    cluster.ok(&["down"]);
    eventually("none is left", || !sleepers().into_iter().any(is_alive));
}

#[test]
fn a_job_publishes_metrics_under_a_prefix_and_within_a_limit() {
    let cluster = Cluster::start();
    let script = r#"exec >"$ANTHILL_METRICS_FILE"; echo loss 0.5; echo 'rate{phase="a"} 7'; printf 'load1 3\nloss 3e-7'
        until [ -e go ]; do sleep 0.1; done; echo; yes loss 1 | head -n 400000; sleep 2; echo loss 2
        until [ -e more ]; do sleep 0.1; done; yes loss 3 | head -n 4000; seq -f 'many{n=%g} 1' 40; sleep 600"#;
    let id = cluster.submit(&[], script);
    await_values(&cluster, &["app_loss", "--job", &id], [("", 3e-7)]);
    await_values(&cluster, &["app_rate", "--job", &id], [("a", 7.0)]);
    assert_eq!(cluster.job(&id)["metrics"]["app_load1"]["max"], 3.0);
    assert_eq!(cluster.job(&id)["metrics"]["app_loss"]["min"], 3e-7);
    assert!(cluster.get(&format!("/jobs/{id}")).contains("chart-app_loss"));
    cluster.write("go", "");
    await_values(&cluster, &["app_loss", "--job", &id], [("", 2.0)]);
    assert!(
        fs::metadata(cluster.path(format!("cluster/node-1/jobs/{id}.1/metrics"))).unwrap().blocks()
            < 2100
    );
    cluster.write("more", "");
    await_values(&cluster, &["app_refused_lines", "--job", &id], [("", 11.0)]);
}

/// Starts the cluster with the variables that point its agent at simulated hardware.
fn start_on(cluster: &Cluster, options: &[&str]) {
    let mut up =
        cluster.command(&[&["up", "--detach", "--port", "0", "--cpus", "4"], options].concat());
    up.env("ANTHILL_HARDWARE_ROOT", cluster.path("root"))
        .env("LD_LIBRARY_PATH", cluster.path(""))
        .env("NVML_LOST_FILE", cluster.path("lost"))
        .env("NVML_PID_FILE", cluster.path("pid"));
    succeeded(up.output().unwrap());
}

fn build_nvml(cluster: &Cluster) {
    build_nvml_with(cluster, "");
}

fn build_nvml_with(cluster: &Cluster, options: &str) {
    cluster.write("nvml.c", include_str!("../nvml.c"));
    let compile = format!("cc -shared -fPIC {options} -o libnvidia-ml.so.1 nvml.c");
    succeeded(cluster.shell(&compile).output().unwrap());
}

#[test]
fn drivers_before_r510_give_memory_and_processes() {
    const GIB: f64 = 1024.0 * MIB;
    for release in [418, 470] {
        let cluster = Cluster::stopped();
        build_nvml_with(&cluster, &format!("-DRELEASE={release}"));
        start_on(&cluster, &[]);
        let id = cluster.submit(&[], "echo $$ >pid; exec sleep 600");
        await_values(&cluster, &["gpu_memory_used_bytes", "--job", &id], [("GPU-busy", 2.0 * GIB)]);
        assert_eq!(cluster.latest(&["gpu_memory_used_bytes"])["nvidia1 GPU-busy"], 3.0 * GIB);
        assert_eq!(cluster.latest(&["gpu_memory_total_bytes"])["nvidia1 GPU-busy"], 80.0 * GIB);
    }
}

#[test]
fn doctor_says_why_hardware_that_is_present_cannot_be_measured() {
    let cluster = Cluster::stopped();
    cluster.replace("root/sys/fs/lustre/llite/work-ffff8800/uuid", "");
    cluster.replace("root/sys/kernel/security/lockdown", "none [integrity] confidentiality\n");
    build_nvml_with(&cluster, "-DnvmlDeviceGetMemoryInfo_v2=unknown_call");
    let script =
        "ANTHILL_HARDWARE_ROOT=root LD_LIBRARY_PATH=$PWD NVML_PID_FILE=pid $ANTHILL doctor";
    let report = text(&cluster.shell(script).output().unwrap().stdout);
    assert!(report.contains("kernel lockdown"), "{report}");
    assert!(report.contains("NVML cannot read a GPU's memory"), "{report}");
}

#[test]
fn one_reading_has_real_sums_and_each_added_series_once() {
    let cluster = Cluster::stopped();
    cluster.replace("root/proc/diskstats", "8 0 sda 1 0 6 0 1 0 8 0 0 0 0\n");
    cluster.replace("root/sys/block/sda/size", "");
    cluster.replace("texts/a.prom", "twice{n=\"0\"} 1\ntwice{n=\"0\"} 5\nshared 2\n");
    let folder =
        format!("folder = {:?}\nuser = '{}'\n", cluster.path("texts"), current_user_name());
    let config = format!("[sensors.a]\n{folder}{}", shell_sensor("b", "echo shared 3", ""));
    cluster.replace("cluster/plugins/all.toml", config);

    let output = cluster.output(&["sensors", "--root", "root", "--json"]);
    let series: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let values = |metric: &str| -> Vec<f64> {
        let named = series.iter().filter(|one| one["metric"] == metric);
        named.map(|one| number(&one["value"])).collect()
    };
    assert_eq!(values("io_read_bytes_per_second"), [6.0 * 512.0]);
    assert_eq!(values("twice"), [1.0]);
    assert_eq!(values("shared"), [2.0]);
    assert_eq!(values("sensor_up"), [0.0, 1.0]);
    assert!(text(&output.stderr).contains("twice is given twice"), "{}", text(&output.stderr));
}

#[test]
fn gpus_go_by_uuid_unknown_is_not_zero_and_an_allocation_shows_without_a_process() {
    let cluster = Cluster::stopped();
    build_nvml(&cluster);
    start_on(&cluster, &["--gpus", "3"]);
    // The jobs get the GPUs in the order of their devices.
    let [mig, busy, idle] = [(); 3].map(|()| cluster.submit(&["--gpus", "1"], "sleep 600"));
    await_values(
        &cluster,
        &["gpu_utilization_ratio"],
        [("nvidia1 GPU-busy", 0.87), ("nvidia2 GPU-idle", 0.0)],
    );
    await_values(&cluster, &["gpu_utilization_ratio", "--job", &busy], [("GPU-busy", 0.87)]);
    await_values(&cluster, &["gpu_utilization_ratio", "--job", &idle], [("GPU-idle", 0.0)]);
    await_values(&cluster, &["gpu_allocated", "--job", &mig], [("GPU-mig", 1.0)]);
    assert_eq!(cluster.job(&mig)["metrics"]["gpu_utilization_ratio"], Value::Null);

    let_seconds_pass(3.0);
    cluster.ok(&["cancel", &busy]);
    let job = cluster.finished(&busy);
    let watts = number(&job["usage"]["energy_joules"]) / number(&job["elapsed_seconds"]);
    assert!((150.0..301.0).contains(&watts), "{job}");
}

#[test]
fn a_node_offers_the_gpus_that_it_finds_and_a_job_that_was_given_none_is_charged_for_those_it_uses()
{
    let cluster = Cluster::stopped();
    build_nvml(&cluster);
    start_on(&cluster, &[]);
    let user = cluster.submit(&[], "echo $$ >pid; exec sleep 600");
    let other = cluster.submit(&[], "sleep 600");
    await_values(
        &cluster,
        &["gpu_memory_used_bytes", "--job", &user],
        [("GPU-busy", 2.0 * 1024_f64.powi(3))],
    );
    await_values(&cluster, &["gpu_utilization_ratio", "--job", &user], [("GPU-busy", 0.87)]);
    assert!(cluster.latest(&["gpu_memory_used_bytes", "--job", &other]).is_empty());

    let mut site = EnrolledCluster::new(1, 0);
    site.variables.push(("LD_LIBRARY_PATH", cluster.path("")));
    site.variables.push(("NVML_PID_FILE", cluster.path("pid")));
    site.add("n1", "c1", &[]);
    site.await_health();
    let visible =
        site.on("n1").ok(&["run", "--gpus", "3", "--", "printenv", "CUDA_VISIBLE_DEVICES"]);
    assert_eq!(visible, "GPU-busy,GPU-mig,GPU-idle\n");
}

#[test]
fn mig_slices_are_offered_in_place_of_their_gpu_and_each_job_sees_only_its_own_use() {
    let cluster = Cluster::stopped();
    build_nvml_with(&cluster, "-DMIG");
    let mut site = EnrolledCluster::new(1, 0);
    site.variables.push(("LD_LIBRARY_PATH", cluster.path("")));
    site.variables.push(("NVML_PID_FILE", cluster.path("pid")));
    site.add("n1", "c1", &[]);
    site.await_health();
    let node = site.on("n1");
    let visible = node.ok(&["run", "--gpus", "4", "--", "printenv", "CUDA_VISIBLE_DEVICES"]);
    assert_eq!(visible, "GPU-busy,MIG-1,MIG-2,GPU-idle\n");

    let id = node.submit(&["--gpus", "3"], "sleep 600");
    let busy = 3072.0 * MIB;
    await_values(
        &node,
        &["gpu_memory_used_bytes", "--job", &id],
        [("GPU-busy", busy), ("MIG-1", 0.0), ("MIG-2", busy)],
    );
    // The power of a GPU with slices is not charged in full to each of their jobs.
    await_values(&node, &["gpu_power_watts", "--job", &id], [("GPU-busy", 300.0)]);
    let totals = node.latest(&["gpu_memory_total_bytes"]);
    assert_eq!(totals["nvidia0/gi2/ci0 MIG-2"], 40.0 * 1024.0 * MIB);
    assert_eq!(totals.values().sum::<f64>(), 3.0 * 80.0 * 1024.0 * MIB);
}

#[test]
fn a_failed_check_and_a_lost_gpu_drain_the_node_and_say_why() {
    let cluster = Cluster::stopped();
    build_nvml(&cluster);
    start_on(&cluster, &[]);
    for name in ["failed-check", "gpu-lost"] {
        let source = cluster.ok(&["plugin", "show", name]);
        cluster.add_reaction(name, &source.replace("\"30s\"", "0").replace("\"10s\"", "0"));
    }
    let complaint = "CRITICAL: /scratch is <b>not</b> mounted";
    cluster.replace("complaint", format!("{complaint}\x1b[2J | free=0B\nmore\n"));
    let check = format!("['/bin/sh', '-c', '! cat $0 || exit 2', {:?}]", cluster.path("complaint"));
    let user = current_user_name();
    let config = format!("[sensors.scratch]\nnagios = {check}\ninterval = 1\nuser = '{user}'\n");
    cluster.replace("cluster/plugins/all.toml", config);
    let reason = || cluster.json(&["nodes"])[0]["reason"].as_str().unwrap_or_default().to_owned();

    eventually("the check's text is the reason", || reason().contains(complaint));
    let message = format!("{complaint}\\u{{1b}}[2J (node-1, check scratch)");
    eventually("the alert has the text", || {
        cluster.alert("failed-check/node-1/check=scratch")["message"] == *message
    });
    for page in ["/alerts", "/nodes/node-1"].map(|path| cluster.get(path)) {
        assert!(page.contains("CRITICAL: /scratch is") && !page.contains("<b>not"), "{page}");
    }
    fs::remove_file(cluster.path("complaint")).unwrap();
    eventually("the node is resumed", || cluster.json(&["nodes"])[0]["state"] == "up");

    let all = [("nvidia0 GPU-mig", 0.0), ("nvidia1 GPU-busy", 0.0), ("nvidia2 GPU-idle", 0.0)];
    await_values(&cluster, &["gpu_lost"], all);
    cluster.write("lost", "for good");
    eventually("the GPU is the reason", || reason().contains("nvidia2 of node-1 has fallen off"));

    // A process that starts after the loss finds it too, by name if the GPU can still be opened.
    for (content, device) in [("for good", "device=index2"), ("", "device=nvidia2")] {
        cluster.write("lost", content);
        let script = "LD_LIBRARY_PATH=$PWD NVML_PID_FILE=pid NVML_LOST_FILE=lost $ANTHILL sensors";
        let table = text(&cluster.shell(script).output().unwrap().stdout);
        let lost =
            table.lines().filter(|line| line.starts_with("gpu_lost") && line.contains(" 1 "));
        assert!(matches!(Vec::from_iter(lost)[..], [line] if line.contains(device)), "{table}");
    }
}

#[test]
fn energy_survives_a_wrap_and_goes_to_the_job_that_used_the_cpu_as_an_estimate() {
    const WATTS: f64 = 100.0;
    const RANGE_MICROJOULES: u64 = 350_000_000;
    let cluster = Cluster::stopped();
    let is_done = AtomicBool::new(false);
    let zone = "root/sys/class/powercap/intel-rapl:0";
    cluster.replace(&format!("{zone}/name"), "package-0");
    cluster.replace(&format!("{zone}/max_energy_range_uj"), RANGE_MICROJOULES.to_string());
    let draw = || {
        cluster.replace(
            &format!("{zone}/energy_uj"),
            ((now() * WATTS * 1e6) as u64 % RANGE_MICROJOULES).to_string(),
        )
    };
    draw();
    let [busy, idle] = thread::scope(|scope| {
        let since = now();
        let draw = &draw;
        let is_done = &is_done;
        scope.spawn(move || {
            while !is_done.load(Ordering::Relaxed) && now() < since + 120.0 {
                draw();
                let_seconds_pass(0.01);
            }
        });
        start_on(&cluster, &[]);
        let jobs = [cluster.submit_workload(&[], "spin", "4"), cluster.submit(&[], "sleep 4")]
            .map(|id| cluster.finished(&id));
        is_done.store(true, Ordering::Relaxed);
        jobs
    });
    let joules = |job: &Value| number(&job["usage"]["energy_joules"]);
    assert!(
        joules(&busy) > 10.0 * joules(&idle)
            && joules(&busy) < WATTS * (number(&busy["elapsed_seconds"]) + 2.0),
        "{busy}"
    );
    let watts: Vec<f64> =
        cluster.points(&["power_watts"]).into_iter().filter_map(|(_, value)| value).collect();
    assert!(watts.len() > 3 && watts.iter().all(|watts| *watts < 3.5 * WATTS), "{watts:?}");
    let total = number(&cluster.json(&["usage"])[0]["energy_joules"]);
    assert!((total - joules(&busy) - joules(&idle)).abs() < 0.01, "{total}");
    assert!(
        cluster.ok(&["job", "1"]).contains(", estimated")
            && cluster.get("/jobs/1").contains("Power, estimated")
    );
}

#[test]
fn odd_process_names_and_a_missing_node_leave_the_rest_of_a_profile_standing() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    let script =
        r#"name=$(printf 'a) S 1 (b\377'); ln -s "$0" "$name"; "./$name" spin 2; sleep 600"#;
    let id = cluster.submit(&["--nodes", "2"], &script.replace("$0", &WORKLOAD));
    let processes = |node: &str, from: &str| {
        cluster.latest(&["processes", "--job", &id, "--node", node, "--from", from])
    };
    eventually("both nodes are sampled", || {
        ["node-1", "node-2"].iter().all(|node| !processes(node, "-1m").is_empty())
    });
    let busiest = || cluster.job(&id)["commands"].to_string();
    eventually("the odd name is read whole", || busiest().contains("a) S 1 (b\u{fffd}"));

    kill_and_wait(number(&cluster.json(&["status"])["nodes"][1]["pid"]) as u32);
    let since = (let_seconds_pass(2.0) as i64).to_string();
    let_seconds_pass(2.0);
    let profile: Value =
        serde_json::from_str(&cluster.get(&format!("/api/v1/jobs/{id}/profile?from={since}")))
            .unwrap();
    let rows = &profile["sketch"]["tracks"]["memory_used_bytes"]["rows"];
    assert!(rows[0]["values"][0].is_number() && rows[1]["values"][0] == json!(null), "{rows}");
}

#[test]
#[ignore = "needs root and FUSE"]
fn a_mount_that_really_hangs_is_a_metric_and_costs_no_sample() {
    let cluster = Cluster::stopped();
    // Nobody reads the device, so no request is ever answered.
    let script = "mkdir hung; exec 3<>/dev/fuse; mount -i -t fuse.sshfs -o fd=3,rootmode=40000,user_id=0,group_id=0 server: hung
        $ANTHILL up --detach --port 0 3<&-; echo $$ >pid; read -r _";
    let mut holder = cluster.in_scratch("unshare");
    holder
        .args(["--mount", "sh", "-ec", script])
        .env("ANTHILL", Cluster::binary())
        .stdin(std::process::Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    cluster.pid_in("pid");
    let since = now();
    eventually("the hang shows", || {
        cluster.latest(&["filesystem_stalled"]).into_values().eq([1.0])
    });
    let seconds = seconds_within(since, let_seconds_pass(8.0));
    eventually("no sample is missing", || cluster.missing_samples("node-1", &seconds).is_empty());
    let threads = fs::read_dir(format!("/proc/{}/task", cluster.pid("nodes"))).unwrap().flatten();
    let stuck = threads.filter(|thread| {
        fs::read_to_string(thread.path().join("syscall"))
            .is_ok_and(|call| call.starts_with(&format!("{} ", nix::libc::SYS_statfs)))
    });
    assert_eq!(stuck.count(), 1);
    drop(holder.stdin.take());
    holder.wait().unwrap();
}

#[test]
#[ignore = "needs root and test accounts"]
fn a_sensor_has_its_users_rights_and_only_roots_files_are_obeyed() {
    let cluster = Cluster::stopped();
    cluster.replace("texts/readable.prom", "open 1");
    let setup = "echo 'secret 1' >secret; chmod 600 secret; ln -s ../secret texts/secret.prom
        printf '#!/bin/sh\\necho theirs 1' >theirs; chmod 755 theirs; chown u1 theirs";
    succeeded(cluster.shell(setup).output().unwrap());
    let id = "command = ['/bin/sh', '-c', 'echo \"uid{groups=\\\"$(id -G)\\\"} $(id -u)\"']";
    let config = format!(
        "[sensors.default]\n{id}\n[sensors.named]\n{id}\nuser = 'u2'\n[sensors.texts]\nfolder = {:?}\n[sensors.theirs]\ncommand = [{:?}]\nuser = 'root'",
        cluster.path("texts"),
        cluster.path("theirs")
    );
    cluster.replace("cluster/plugins/a.toml", config);
    cluster.replace("cluster/plugins/b.toml", "[sensors.planted]\ncommand = '/bin/echo planted 1'");
    succeeded(cluster.shell("chown u1 cluster/plugins/b.toml").output().unwrap());

    let read = cluster.output(&["sensors"]);
    let values = text(&read.stdout);
    let problems = text(&read.stderr);
    let lines: Vec<String> =
        values.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for wanted in ["uid 65534 groups=65534", "uid 61002 groups=61002", "open 1"] {
        assert!(lines.iter().any(|line| line == wanted), "{values}");
    }
    assert!(
        !lines.iter().any(|line| ["secret ", "theirs ", "planted "]
            .iter()
            .any(|name| line.starts_with(name))),
        "{values}"
    );
    for cause in [
        "secret.prom: Permission denied",
        "theirs must be owned by root",
        "b.toml must be owned by root",
    ] {
        assert!(problems.contains(cause), "{problems}");
    }
}

#[test]
fn up_to_64_nvidia_gpus_get_series() {
    for count in [64, 65] {
        let cluster = Cluster::stopped();
        build_nvml_with(&cluster, &format!("-DGPUS={count}"));
        start_on(&cluster, &[]);
        let gpus = || cluster.latest(&["gpu_memory_total_bytes"]);
        eventually("the GPUs have a sample", || gpus().len() > 1);
        assert_eq!(gpus().len(), 64);
    }
}
