//! Arrays, dependencies, directives, the queue's rules, preemption and `simulate`, through the
//! command line.

use anthill_test_support::harness::{Cluster, eventually, let_seconds_pass, number, refused, text};
use serde_json::json;

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.1; done";

#[test]
fn an_array_runs_under_its_throttle_and_its_dependents_follow() {
    let cluster = Cluster::start();
    let task = format!(
        "echo $ANTHILL_JOB_ID $ANTHILL_ARRAY_ID; {UNTIL_GO}; [ $ANTHILL_ARRAY_INDEX != 4 ]"
    );
    assert_eq!(cluster.submit(&["--array", "0-8:2%2", "--output", "out-%A-%a"], &task), "1");
    let [ok, failed, any, of_one] = ["1", "failed:1", "any:1", "ok:1_0:1_8"]
        .map(|after| cluster.submit(&["--after", after], "true"));
    cluster.await_state("1_0", "running");
    cluster.await_state("1_2", "running");
    cluster.await_reason("1_4", "waiting for its turn, since its array may run only 2 at a time");
    assert_eq!(cluster.job(&ok)["reason"], "waiting for job 1 to complete");
    assert!(cluster.run("jobs").contains("1_4..8 (3)"));
    cluster.refuses("submit --after 77 -- true", 1, "there is no job 77");
    cluster.refuses("submit --array 1-2 --output same -- true", 1, "put %j or %a in --output");
    cluster.run("cancel 1_6");

    cluster.write("go", "");
    assert_eq!(
        cluster.finished("1")["array"],
        json!({"tasks": 5, "throttle": 2, "running": 0, "completed": 3, "failed": 2})
    );
    assert_eq!(
        [&ok, &failed, &any, &of_one].map(|id| cluster.finished(id)["state"].clone()),
        ["cancelled", "completed", "completed", "completed"]
    );
    assert_eq!(
        (cluster.run("logs 1_2"), cluster.read("out-1-8")),
        ("1_2 1".into(), "1_8 1\n".into())
    );
    assert_eq!(cluster.json(&["jobs", "--all", "--array", "1"]).as_array().unwrap().len(), 5);
    cluster.refuses("submit --after 1_4 -- true", 1, "that job has already ended as failed");
}

#[test]
fn directives_set_options_under_those_of_the_command_line() {
    let cluster = Cluster::start();
    let script = "\u{feff}\r\n#!/bin/sh\r\n#ANTHILL --time 2-12 --cpus 2  # two\r\n#ANTHILL --name=solve --hold\r\necho $ANTHILL_CPUS\r\n#ANTHILL --mem 1G\r\n";
    cluster.write("job.sh", script);
    let warning = text(&cluster.output(&["submit", "--cpus", "3", "job.sh"]).stderr);
    assert!(warning.contains("job.sh, line 6: this directive is ignored"), "{warning}");
    let job = cluster.job("1");
    assert_eq!(
        [&job["name"], &job["requested"]["time_seconds"], &job["requested"]["memory_bytes"]],
        [&json!("solve"), &json!(216_000), &json!(null)]
    );
    assert!(job["reason"].as_str().unwrap().starts_with("held by"));
    cluster.run("release 1");
    assert_eq!(cluster.run("logs --follow 1"), "3");

    cluster.write("job.sh", "#!/bin/sh\n#ANTHILL --time 10m is enough\n");
    assert!(
        refused(cluster.output(&["submit", "job.sh"]), 1)
            .contains("job.sh, line 2: unexpected argument 'is'")
    );
}

#[test]
fn a_short_job_is_backfilled_and_a_waiting_one_says_when_it_should_start() {
    let cluster = Cluster::start();
    let first = cluster.submit(&["--cpus", "3", "--time", "1h"], UNTIL_GO);
    cluster.await_state(&first, "running");
    let wide = cluster.submit(&["--cpus", "4", "--time", "10m"], "true");
    let long = cluster.submit(&["--time", "2h"], "true");
    let ranged = cluster.submit(&["--cpus", "1-4", "--time", "50m"], "echo $ANTHILL_CPUS");
    assert_eq!(cluster.run(&format!("logs --follow {ranged}")), "1");
    cluster.await_reason(&long, &format!("waiting behind job {wide}"));
    let second = |id: &str, field: &str| {
        Some(cluster.job(id)[field].as_str()?.parse::<jiff::Timestamp>().unwrap().as_second())
    };
    // A busy collector may lose its lease for a moment, and gives no estimates meanwhile.
    let started = second(&first, "started_at").unwrap();
    eventually("both jobs have their expected starts", || {
        [&wide, &long].map(|id| second(id, "expected_start_at"))
            == [Some(started + 3600), Some(started + 4200)]
    });
    cluster.write("go", "");
    cluster.ok(&["wait", &wide, &long]);
}

#[test]
fn admins_change_partitions_accounts_and_limits_while_jobs_wait() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    cluster.run("account set Lab_1 --max-jobs 1 --shares 3");
    cluster.run("partition set short --nodes node-2 --max-time 1h --accounts lab_1");
    cluster.run("partition set short --default-mem-per-cpu 100M");
    cluster.refuses("submit --partition short -- true", 1, "is closed to");
    cluster.refuses("submit --partition short --account lab_1 --time 2h -- true", 1, "at most 1h");
    let [first, second] = [(); 2].map(|()| {
        cluster.submit(&["--partition", "short", "--account", "LAB_1", "--cpus", "2"], UNTIL_GO)
    });
    cluster.await_reason(
        &second,
        "waiting because its account has reached the limit of 1 running job",
    );
    cluster.await_state(&first, "running");
    let job = cluster.job(&first);
    assert_eq!(
        [&job["nodes"], &job["requested"]["time_seconds"], &job["requested"]["memory_bytes"]],
        [&json!(["node-2"]), &json!(3600), &json!(200 << 20)]
    );
    cluster.refuses("partition remove short", 1, "still has 2 unfinished jobs");
    cluster.run("account set lab_1 --max-jobs none");
    cluster.await_state(&second, "running");
    let account = &cluster.json(&["account"])[1];
    assert_eq!(
        [&account["name"], &account["shares"], &account["cpus"]],
        [&json!("lab_1"), &json!(3), &json!(4)]
    );

    cluster.run("user set everyone --max-queued 2");
    cluster.refuses("submit -- true", 1, "at most 2 unfinished jobs");
    cluster.run("policy --policy easy --half-life 3d");
    assert_eq!(cluster.json(&["policy"])["half_life_seconds"], 3 * 86400);
    assert!(cluster.run("admin log").contains("set the partition short to"));
}

#[test]
fn an_urgent_job_suspends_another_whose_time_stands_still() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    cluster.run("partition set default --preemption suspend");
    cluster.run("partition set urgent --tier 1");
    let tick = "until [ -e done ]; do printf . >>ticks-$ANTHILL_RANK; sleep 0.05; done";
    let low = cluster.run(&format!(
        "submit --nodes 2 --cpus 4 --time 1h --hold -- {} run sh tick.sh",
        Cluster::binary()
    ));
    cluster.write("tick.sh", tick);
    cluster.ok(&["release", &low]);
    let ticks = || [0, 1].map(|rank| cluster.read(&format!("ticks-{rank}")).len());
    eventually("both ranks tick", || !ticks().contains(&0));

    let urgent = cluster.submit(&["--partition", "urgent"], UNTIL_GO);
    cluster.await_state(&urgent, "running");
    assert_eq!(cluster.job(&low)["state"], "suspended");
    eventually("both ranks stand still", || {
        let before = ticks();
        let_seconds_pass(1.0);
        ticks() == before
    });
    for file in ["done", "go"] {
        cluster.write(file, "");
    }
    let job = cluster.finished(&low);
    assert!(
        job["state"] == "completed"
            && job["attempt"] == 1
            && number(&job["suspended_seconds"]) >= 1.0,
        "{job}"
    );
}

#[test]
fn a_job_is_requeued_for_an_urgent_one_or_by_hand_and_keeps_its_log() {
    let cluster = Cluster::start_with(&["--cpus", "4"]);
    cluster.run("partition set default --preemption requeue");
    cluster.run("partition set urgent --tier 1");
    let low = cluster.submit(&["--cpus", "2"], &format!("echo $ANTHILL_ATTEMPT; {UNTIL_GO}"));
    let once = cluster.submit(&["--cpus", "2", "--no-requeue"], UNTIL_GO);
    let has_logged = |log: &str| {
        eventually(log, || {
            text(&cluster.output(&["logs", &low]).stdout).replace("Terminated\n", "") == log
        })
    };
    has_logged("1\n");
    cluster.await_state(&once, "running");
    cluster.refuses(&format!("requeue {once}"), 1, "cannot be requeued");
    cluster.run("run --partition urgent --exclusive true");
    assert_eq!(cluster.finished(&once)["state"], "preempted");
    has_logged("1\n2\n");
    cluster.ok(&["requeue", &low]);
    has_logged("1\n2\n3\n");
}

#[test]
fn jobs_run_and_nodes_report_with_history_switched_off() {
    let cluster = Cluster::start();
    cluster.run("settings history off");
    let job = cluster.finished(&cluster.submit_workload(&[], "spin", "2.5"));
    assert!(job["state"] == "completed" && number(&job["usage"]["cpu_seconds"]) >= 2.5, "{job}");
    let series = &cluster.json(&["query", "memory_used_bytes", "--job", "1"])[0];
    assert_eq!(series["incomplete"], "sample history is switched off");
    assert!(
        series["points"].as_array().unwrap().iter().all(|point| point[1].is_null()),
        "{series}"
    );
    eventually("nothing is spooled", || {
        cluster.json(&["status"])["nodes"][0]["spool_samples"] == 0
    });

    cluster.run("settings history on");
    let from = (let_seconds_pass(0.0) as i64).to_string();
    eventually("samples are kept again", || {
        cluster.points(&["load1", "--from", &from]).iter().any(|(_, value)| value.is_some())
    });
}

fn simulate(cluster: &Cluster, trace: &str, options: &[&str]) -> serde_json::Value {
    let trace = format!("{}/swf/{trace}.swf.gz", std::env::var("ANTHILL_TEST_DATA").unwrap());
    cluster.json(&[&["simulate", &trace], options].concat())
}

#[test]
#[ignore = "needs the public traces"]
fn traces_give_the_reference_waits_under_easy_and_less_slowdown_by_default() {
    let cluster = Cluster::stopped();
    for (site, procs, jobs, slowdown) in
        [("CTC", "338", 77_199, 49.57), ("KTH", "100", 28_481, 92.58)]
    {
        let trace = format!("{site}-SP2.easy-ref");
        let easy =
            simulate(&cluster, &trace, &["--procs", procs, "--policy", "easy", "-o", "waits.swf"]);
        let default = simulate(&cluster, &trace, &["--procs", procs]);
        let ratio = |figure: &str| number(&default[figure]) / number(&easy[figure]);
        assert_eq!(
            (&easy["jobs"], &default["jobs"], &easy["skipped"]),
            (&json!(jobs), &json!(jobs), &json!(0))
        );
        assert!((number(&easy["mean_bounded_slowdown"]) / slowdown - 1.0).abs() <= 0.02, "{easy}");
        assert!(
            ratio("mean_bounded_slowdown") <= 0.5 && ratio("max_wait_seconds") <= 1.25,
            "{default} against {easy}"
        );
    }
    let compare = r#"gzip -dc "$ANTHILL_TEST_DATA/swf/KTH-SP2.easy-ref.swf.gz" |
        awk '/^;/ { next } NR == FNR { wait[$1] = $3; next } $3 == wait[$1] { same++ } END { print same }' - waits.swf"#;
    let same: f64 = text(&cluster.shell(compare).output().unwrap().stdout).trim().parse().unwrap();
    assert!(same >= 0.99 * 28_481.0, "{same} waits are the reference's");

    let [easy, default] = ["easy", "default"].map(|policy| {
        simulate(&cluster, "LLNL-Atlas-2006-2.1-cln", &["--procs", "7000", "--policy", policy])
    });
    for (figure, most) in [("mean_bounded_slowdown", 1.0), ("max_wait_seconds", 1.25)] {
        let ratio = number(&default[figure]) / number(&easy[figure]);
        assert!(ratio <= most, "under overload, {default} against {easy}");
    }

    for (trace, lines) in [("KTH-SP2", 28_489.0), ("LLNL-Atlas-2006-2.1-cln", 43_778.0)] {
        let scores = simulate(&cluster, trace, &[]);
        assert!(
            number(&scores["skipped"]) > 0.0
                && number(&scores["jobs"]) + number(&scores["skipped"]) == lines,
            "{scores}"
        );
    }
}
