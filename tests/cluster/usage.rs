//! Usage statistics and job search, over a year of history imported from an archive.

use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, kill_and_wait, let_seconds_pass, number, succeeded,
};
use serde_json::{Value, json};

use crate::archives::{archive, import};

const SUMS: [&str; 4] =
    ["cpu_seconds_allocated", "cpu_seconds", "gpu_seconds_allocated", "jobs_started"];

fn usage(cluster: &Cluster, options: &str) -> Vec<Value> {
    let words: Vec<&str> = ["usage"].into_iter().chain(options.split(' ')).collect();
    cluster.json(&words).as_array().unwrap().clone()
}

fn sum(rows: &[Value], field: &str) -> f64 {
    rows.iter().filter_map(|row| row[field].as_f64()).sum()
}

#[track_caller]
fn assert_close(found: f64, expected: f64, what: &str) {
    assert!((found - expected).abs() < 0.02 + 1e-9 * expected, "{what}: {found} for {expected}");
}

fn second(instant: &str) -> i64 {
    instant.parse::<jiff::Timestamp>().unwrap().as_second()
}

/// Starts a cluster with forty jobs of 12 days each, from before 2025 until after it. Job N has 2 ×
/// N CPUs, half of them busy.
fn with_a_year() -> Cluster {
    let cluster = Cluster::start();
    for n in 1..=40_i64 {
        let start = second("2024-12-15T10:00:00Z") + n * 10 * 86_400;
        let more = json!({
            "startTime": start, "submitTime": start - 60 * n, "duration": 12 * 86_400,
            "user": format!("u{}", n % 3), "project": format!("p{}", n % 2), "numAcc": 2 * (n % 2),
            "resources": [{"hostname": "a1"}, {"hostname": format!("b{}", n % 4)}],
            "numHwthreads": 2 * n, "statistics": {"cpu_user": {"min": 50, "avg": 50, "max": 50}},
            "metaData": {"jobName": if n == 7 { "=1+1".into() } else { format!("Run {n}") }},
        });
        archive(&cluster, 100 + n as u64, more, json!({}));
    }
    import(&cluster);
    cluster
}

#[test]
fn every_grouping_is_the_sum_over_jobs_and_the_months_add_up_to_the_year() {
    let cluster = with_a_year();
    let held = f64::from((1..=40).sum::<u32>()) * 2.0 * 12.0 * 86_400.0;
    let year = "--from 2025 --to 2026 --zone Europe/Berlin";
    for by in ["user", "account", "partition", "node", "job"] {
        let all = usage(&cluster, &format!("--by {by}"));
        assert_close(sum(&all, "cpu_seconds_allocated"), held, by);
        assert_close(sum(&all, "cpu_seconds"), held / 2.0, by);
        let whole = usage(&cluster, &format!("--by {by} {year}"));
        assert!(sum(&whole, "cpu_seconds_allocated") < held);
        for every in ["month", "day"] {
            let parts = usage(&cluster, &format!("--by {by} {year} --every {every}"));
            for field in SUMS {
                assert_close(sum(&parts, field), sum(&whole, field), &format!("{by} {field}"));
            }
        }
    }
    // Job 10 has 20 CPUs, and Berlin's clocks go forward while it runs.
    let days = usage(&cluster, &format!("--by job {year} --every day"));
    let day = days.iter().find(|row| row["key"] == "10" && row["period"] == "2025-03-30").unwrap();
    assert_eq!(day["cpu_seconds_allocated"], 20.0 * 23.0 * 3600.0);
    assert_eq!(day["energy_joules"], Value::Null);

    let worst = usage(&cluster, "--by job --sort wasted --top 1");
    assert_eq!((&worst[0]["key"], &worst[0]["mean_wait_seconds"]), (&json!("40"), &json!(2400.0)));
    let served = cluster.get("/api/v1/usage?by=account&from=2025&to=2026&zone=Europe/Berlin");
    let served: Vec<Value> = serde_json::from_str(&served).unwrap();
    assert_eq!(served, usage(&cluster, &format!("--by account {year}")));
    cluster.get("/api/v1/usage?by=job&sort=wasted");
    cluster.refuses("usage -o usage.xlsx", 1, ".csv");
    cluster.refuses("usage --zone Mars/Olympus", 1, "write a time zone");
}

#[test]
fn a_trace_replays_and_a_formula_stays_text() {
    let cluster = with_a_year();
    cluster.ok(&["usage", "-o", "year.swf"]);
    let replay = cluster.json(&["simulate", "year.swf", "--procs", "200"]);
    assert_eq!((&replay["jobs"], &replay["skipped"]), (&json!(40), &json!(0)));
    for file in [
        cluster.ok(&["usage", "--by", "job", "--format", "csv"]),
        cluster.ok(&["jobs", "--all", "--format", "csv"]),
        cluster.get("/api/v1/usage?by=job&format=csv"),
    ] {
        assert!(file.contains(",'=1+1,") && !file.contains(",="), "{file}");
    }
}

#[test]
fn jobs_are_found_by_each_filter_and_page_by_page() {
    let cluster = with_a_year();
    let ids = |query: &str| -> Vec<u32> {
        let jobs: Vec<Value> =
            serde_json::from_str(&cluster.get(&format!("/api/v1/jobs?all=true&{query}"))).unwrap();
        jobs.iter().map(|job| job["id"].as_str().unwrap().parse().unwrap()).collect()
    };
    assert_eq!(ids("name=rUN+4"), [40, 4]);
    assert_eq!(ids("user=u1&account=p0&node=b0"), [40, 28, 16, 4]);
    assert_eq!(ids("from=2025-01-05T00:00:00Z&to=2025-01-15T00:00:00Z"), [3, 2, 1]);
    assert_eq!([ids("limit=2"), ids("limit=2&before=39")], [[40, 39], [38, 37]]);
    assert!(ids("state=failed").is_empty() && ids("partition=other").is_empty());
    assert_eq!(cluster.json(&["jobs", "--all", "--name", "=1"])[0]["id"], "7");
}

#[test]
fn real_jobs_count_as_their_records_say_and_a_running_one_counts_too() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    let step = format!("{} run -- {} spin 0.5", Cluster::binary(), *WORKLOAD);
    let jobs = [["--nodes", "2"], ["--tasks", "3"]].map(|options| cluster.submit(&options, &step));
    let jobs = jobs.map(|id| cluster.finished(&id));
    let held = |cpus: f64, job: &Value| cpus * number(&job["elapsed_seconds"]);
    let used = jobs.iter().map(|job| number(&job["usage"]["cpu_seconds"])).sum();
    for by in ["--by user", "--by node"] {
        let rows = usage(&cluster, by);
        let expected = held(2.0, &jobs[0]) + held(3.0, &jobs[1]);
        assert_close(sum(&rows, "cpu_seconds_allocated"), expected, by);
        assert_close(sum(&rows, "cpu_seconds"), used, by);
    }
    cluster.submit(&["--cpus", "2"], &format!("{} spin 1; sleep 600", *WORKLOAD));
    eventually("the running job counts", || {
        let rows = usage(&cluster, "--by user");
        rows[0]["jobs"] == 3 && sum(&rows, "cpu_seconds") > used + 0.9
    });
}

#[test]
fn a_job_that_loses_its_supervisor_or_its_node_counts_as_its_page_says() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    let script = format!("{} spin 1; echo $PPID >$ANTHILL_JOB_NAME; sleep 600", *WORKLOAD);
    let nodes = ["node-1", "node-2"];
    let ids = nodes.map(|node| cluster.submit(&["--on", node, "--name", node], &script));
    let supervisors = nodes.map(|node| cluster.pid_in(node));
    let idle_from = let_seconds_pass(2.0) as i64;
    eventually("the idle seconds have been sampled", || {
        let last = |id: &String| cluster.points(&["cpu_used_cores", "--job", id]).pop();
        ids.iter().all(|id| last(id).is_some_and(|(second, _)| second > idle_from + 1))
    });
    let assert_split = || {
        let [before, after] =
            ["--to", "--from"].map(|side| usage(&cluster, &format!("{side} {idle_from}")));
        let [before, after] = [before, after].map(|rows| sum(&rows, "cpu_seconds"));
        assert!(before > 1.9 && after < 0.1, "{before} before, and {after} after");
    };
    assert_split();

    kill_and_wait(supervisors[0]);
    let status = cluster.json(&["status"]);
    kill_and_wait(
        number(&anthill_test_support::harness::named(&status["nodes"], "node-2")["pid"]) as u32
    );
    cluster.run("node down node-2");
    for id in &ids {
        let page = cluster.finished(id);
        assert_eq!(page["state"], "node_fail");
        let listed = cluster.json(&["jobs", "--all", "--name", page["name"].as_str().unwrap()]);
        let rows = usage(&cluster, "--by job");
        let row = rows.iter().find(|row| row["key"] == *id).unwrap();
        for found in [row, &listed[0]["usage"], &listed[0]["allocation"][0]["usage"]] {
            assert_close(number(&found["cpu_seconds"]), number(&page["usage"]["cpu_seconds"]), id);
            assert_eq!(found["memory_peak_bytes"], page["usage"]["memory_peak_bytes"]);
        }
        let sacct = cluster.slurm_shell(&format!("sacct -nXP -j {id} -o TotalCPU")).output();
        assert!(!succeeded(sacct.unwrap()).starts_with("00:00:00"));
    }
    assert_split();
}
