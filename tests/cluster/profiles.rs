//! The contents of a job's page, a site's own findings, and `top`.

use anthill_test_support::enrolled::{EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, let_seconds_pass, now, number, succeeded,
};
use serde_json::{Value, json};

#[test]
fn a_failures_error_file_and_a_foreground_steps_output_are_shown() {
    let cluster = Cluster::start_with(&["--cpus", "2"]);
    let script =
        "#!/bin/sh\n#SBATCH -e errors\nprintf '\\033[1mfine\\033[0m\\n'; echo broken >&2; exit 1\n";
    cluster.write("job.sh", script);
    let name = format!("{}-17", "x".repeat(50));
    cluster.ok(&["submit", "--name", &name, "job.sh"]);
    cluster.await_state("1", "failed");
    assert_eq!(cluster.ok(&["logs", "1"]), "\x1b[1mfine\x1b[0m\nbroken\n");
    assert_eq!(cluster.ok(&["logs", "1", "--no-errors"]), "\x1b[1mfine\x1b[0m\n");
    assert!(cluster.run("jobs --all").contains("xx-17 "));
    eventually("the page has both files", || {
        cluster
            .get("/jobs/1")
            .contains("<pre>fine\n\n==&#62; standard error &#60;==\nbroken\n</pre>")
    });

    let run = cluster.output(&["run", "--tasks", "2", "--", "sh", "-c", "echo gave up; exit 3"]);
    assert_eq!(run.status.code(), Some(3));
    cluster.await_state("2", "failed");
    eventually("the output is stored", || {
        cluster.get("/api/v1/jobs/2/output").starts_with("gave up\n")
    });
}

#[test]
fn steps_marks_script_and_output_show_while_a_job_runs_and_outlast_its_files() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "2"]);
    let script = format!(
        "#!/bin/sh\nA={}\n$A mark 'read <input>'\n$A run -- $A mark solve\nseq 100000\n\
         until [ -e go ]; do sleep 0.1; done\n",
        Cluster::binary()
    );
    cluster.write("job.sh", &script);
    cluster.ok(&["submit", "--nodes", "2", "--output", "log", "job.sh"]);
    let check = || {
        let job = cluster.job("1");
        let of_kind = |kind: &str| -> Vec<&Value> {
            let all = job["timeline"].as_array().unwrap().iter();
            all.filter(|one| one["kind"] == kind).map(|one| &one["label"]).collect()
        };
        assert_eq!(of_kind("mark"), ["read <input>", "solve", "solve"], "{job}");
        assert_eq!(of_kind("step").len(), 1, "{job}");
        assert_eq!(cluster.get("/api/v1/jobs/1/script"), script);
        let tail = cluster.get("/api/v1/jobs/1/output");
        assert!(tail.ends_with("99999\n100000\n") && tail.len() < 70_000, "{}", tail.len());
        let page = cluster.get("/jobs/1");
        assert!(page.contains("99999\n100000") && !page.contains("<input>"));
    };
    eventually("it has printed", || cluster.read("log").ends_with("100000\n"));
    check();
    cluster.write("go", "");
    cluster.finished("1");
    for name in ["job.sh", "log"].iter() {
        std::fs::remove_file(cluster.path(name)).unwrap();
    }
    cluster.kill_daemons();
    cluster.ok(&["up", "--detach"]);
    check();
    cluster.refuses("mark outside", 1, "inside a job");
}

#[test]
fn the_busiest_command_is_named_even_where_the_kernel_forbids_sampling() {
    let cluster = Cluster::stopped();
    let mut up = cluster.in_scratch(&WORKLOAD);
    up.args(["unsampled", &Cluster::binary(), "up", "--detach", "--port", "0"]);
    succeeded(up.output().unwrap());
    let job = cluster.finished(&cluster.submit(&[], &format!("{} spin 2; true", *WORKLOAD)));
    assert_eq!(job["commands"][0]["name"], "workload", "{job}");
    assert!((1.0..2.2).contains(&number(&job["commands"][0]["cpu_seconds"])), "{job}");
    assert_eq!(job["time"]["sampled"], Value::Null);
    for shown in [cluster.get("/jobs/1"), cluster.ok(&["job", "1"])] {
        assert!(shown.contains("the kernel forbids sampling"), "{shown}");
    }
}

#[test]
fn a_site_adds_findings_and_tunes_the_shipped_ones() {
    let cluster = Cluster::start();
    cluster.finished(&cluster.submit(&["--name", "mine", "--time", "5h"], "true"));
    let kinds = || -> Vec<Value> {
        let job = cluster.job("1");
        job["findings"].as_array().unwrap().iter().map(|one| one["kind"].clone()).collect()
    };
    assert_eq!(kinds(), ["time_overrequested"]);
    cluster.write(
        "named.rhai",
        "#{ severity: \"warning\", message: `It is ${job.name}.`, advice: \"Rename it.\" }",
    );
    let tried = cluster.json(&["plugin", "check", "named.rhai", "--job", "1"]);
    assert_eq!((&tried[0]["message"], kinds().len()), (&json!("It is mine."), 1));
    cluster.ok(&["plugin", "add", "named.rhai"]);
    assert_eq!(kinds(), ["named", "time_overrequested"]);

    let shipped = cluster.ok(&["plugin", "show", "time_overrequested"]);
    cluster.write("time_overrequested.rhai", shipped.replace("1800.0", "86400.0"));
    cluster.ok(&["plugin", "add", "time_overrequested.rhai"]);
    cluster.write("endless.rhai", "loop {}");
    cluster.refuses("plugin check endless.rhai --job 1", 1, "operations");
    cluster.write("nap.rhai", "sleep(600);");
    cluster.refuses("plugin check nap.rhai --job 1", 1, "cannot sleep");
    cluster.ok(&["plugin", "add", "endless.rhai"]);
    assert_eq!(kinds(), ["named"]);
    cluster.ok(&["plugin", "remove", "time_overrequested"]);
    assert_eq!(kinds(), ["named", "time_overrequested"]);

    cluster.write("broken.rhai", "let a = 1;\nlet = 2;");
    cluster.refuses("plugin add broken.rhai", 1, "line 2");
    cluster.refuses("plugin remove stalled", 1, "stalled");
}

#[test]
fn time_suspended_is_neither_charged_nor_taken_for_idleness() {
    let cluster = Cluster::start();
    cluster.ok(&["partition", "set", "low", "--preemption", "suspend"]);
    cluster.ok(&["partition", "set", "high", "--tier", "5"]);
    let script = "until [ -e stop ]; do :; done";
    let id = cluster.submit(&["--partition", "low"], script);
    eventually("it has been busy", || cluster.points(&["cpu_used_cores", "--job", &id]).len() > 2);
    cluster.submit(&["--partition", "high", "--cpus", "4"], "until [ -e go ]; do sleep 0.1; done");
    cluster.await_state(&id, "suspended");
    let figures = || {
        let job = cluster.job(&id);
        let usage = cluster.json(&["usage", "--by", "job"]);
        [&job["elapsed_seconds"], &usage[0]["cpu_seconds_allocated"]].map(number)
    };
    let before = figures();
    let_seconds_pass(12.0);
    assert_eq!(figures(), before);
    cluster.write("stop", "");
    cluster.write("go", "");
    let job = cluster.finished(&id);
    let mean = number(&job["usage"]["cpu_seconds"]) / number(&job["elapsed_seconds"]);
    assert!(number(&job["metrics"]["cpu_used_cores"]["avg"]) > 0.5 * mean, "{job}");
    assert!(number(&job["time"]["io_wait_seconds"]) < 4.0, "{job}");
    assert!(!job["findings"].to_string().contains("stalled"), "{job}");
}

#[test]
fn top_shows_the_nodes_and_why_jobs_wait() {
    let cluster = Cluster::start();
    cluster
        .await_state(&cluster.submit(&["--name", "first", "--cpus", "4"], "sleep 600"), "running");
    cluster.submit(&["--name", "second", "--array", "1-3"], "true");
    eventually("the second has a reason", || cluster.ok(&["top"]).contains("free CPUs"));
    let screen = cluster.ok(&["top"]);
    assert!(screen.contains("1 of 1 node up, 1 running, 3 waiting"), "{screen}");
    assert!(screen.contains("4/4") && screen.contains("2_1..3 (3)"), "{screen}");
    assert_eq!(cluster.json(&["top"])["jobs"][1]["name"], "second");
}

#[test]
fn a_job_has_all_its_series_although_its_nodes_clocks_are_an_hour_off() {
    let mut site = EnrolledCluster::new(1, 0);
    let cluster = site.on("c1");
    for (node, seconds) in [("n1", 3600), ("n2", -3600)] {
        let library = format!("{node}.so");
        cluster.compile(&format!("cc -shared -fPIC -DSECONDS={seconds}"), "tests/skew.c", &library);
        let preload = format!("LD_PRELOAD={}", cluster.path(&library).display());
        site.launchers.insert(node.into(), vec!["env".into(), preload]);
        site.add(node, "c1", &[]);
    }
    site.await_health();
    for id in ["n1", "n2"].map(|node| site.start_long_job(node)) {
        eventually("the running job has points and metrics", || {
            let points = cluster.points(&["memory_used_bytes", "--job", &id]);
            points.iter().any(|(_, bytes)| bytes.is_some())
                && cluster.job(&id)["metrics"]["memory_used_bytes"]["max"].is_number()
        });
    }

    let id = site.on("n1").submit(&["--nodes", "2", "--tasks", "2"], LONG_JOB);
    let has_both_series = || {
        ["n1", "n2"].iter().all(|node| {
            let points = cluster.points(&["memory_used_bytes", "--job", &id, "--node", node]);
            points.iter().any(|(_, bytes)| bytes.is_some())
        })
    };
    cluster.await_state(&id, "running");
    eventually("both nodes' series lie within the running job", has_both_series);
    site.scratch.write("go", "");
    cluster.finished(&id);
    eventually("both nodes' series lie within the finished job", has_both_series);
}

#[test]
fn a_job_keeps_its_length_and_series_when_its_clock_is_set_and_is_not_charged_once_its_node_dies() {
    let mut site = EnrolledCluster::new(1, 0);
    let cluster = site.on("c1");
    let set = cluster.path("set");
    let flags = format!("-shared -fPIC -DSECONDS=-7200 -DUNTIL_FILE='\"{}\"'", set.display());
    cluster.compile(&format!("cc {flags}"), "tests/skew.c", "skew.so");
    let preload = format!("LD_PRELOAD={}", cluster.path("skew.so").display());
    site.launchers.insert("n1".into(), vec!["env".into(), preload]);
    site.add("n1", "c1", &[]);
    site.await_health();
    let sampled = |id: &str| {
        let points = cluster.points(&["memory_used_bytes", "--job", id]).into_iter();
        Vec::from_iter(points.filter_map(|(second, bytes)| bytes.and(Some(second))))
    };
    let second = |at: &Value| at.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();

    let submitted = now() as i64;
    let id = cluster
        .submit(&["--name", "set"], &format!("{} mark early; {LONG_JOB}", Cluster::binary()));
    eventually("the job has started", || site.starts("set") == 1);
    let started = now() as i64;
    let mut early = 0;
    eventually("the job has been sampled since", || {
        early = sampled(&id).last().map_or(0, |second| second + 7200);
        early > started + 1
    });
    cluster.write("set", "");
    eventually("the earlier samples have moved", || sampled(&id).contains(&early));
    eventually("the earlier stacks have moved", || {
        let from = &cluster.json(&["profile", &id])["from"];
        from.is_string() && second(from) >= submitted
    });
    site.scratch.write("go", "");
    let job = cluster.finished(&id);
    let run = submitted..=now() as i64 + 1;
    let mark = job["timeline"].as_array().unwrap().iter().find(|it| it["label"] == "early");
    for at in [&job["started_at"], &job["ended_at"], &mark.unwrap()["at"]] {
        assert!(run.contains(&second(at)), "{at} is not in {run:?}");
    }
    assert!(sampled(&id).contains(&early));

    std::fs::remove_file(cluster.path("go")).unwrap();
    let id = site.start_long_job("n1");
    eventually("the second job has samples", || !sampled(&id).is_empty());
    site.kill("n1");
    let died = now() as i64;
    cluster.await_state(&id, "unreachable");
    let charged = || number(&cluster.json(&["account"])[0]["decayed_cpu_seconds"]);
    let charged_while_silent = charged();
    cluster.run("node down n1");
    // The job has been charged for at least 5 s of silence, and the figure is rounded.
    eventually("the charge is corrected", || charged() <= charged_while_silent - 3.0);
    eventually("the end is corrected", || second(&cluster.job(&id)["ended_at"]) <= died + 1);
    site.scratch.write("go", "");
}
