//! What a node provides to a job, and what happens to a node that cannot provide it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anthill_test_support::enrolled::{EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{Cluster, WORKLOAD, eventually, named, now, number, succeeded};
use serde_json::json;

/// Restarts the node with these settings in its `[agent]` section.
fn reconfigure(site: &mut EnrolledCluster, node: &str, settings: &str) {
    site.stop(node);
    site.configure(node, &format!("[agent]\nallow_root_jobs = true\n{settings}\n"));
    site.start(node);
}

fn hook(site: &EnrolledCluster, name: &str, script: &str) -> String {
    let path = site.scratch.path(name);
    site.scratch
        .write(name, format!("#!/bin/sh\ncd '{}'\n{script}\n", site.scratch.path("").display()));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    format!("{name} = {path:?}\n")
}

#[test]
fn a_job_has_a_private_temporary_directory_that_is_removed_with_it() {
    let cluster = Cluster::start();
    let script = "mkdir -p $TMPDIR/a/b kept; touch $TMPDIR/a/b/c kept/file; ln -s $PWD/kept $TMPDIR/link; chmod 0 $TMPDIR/a; stat -c '%a %n' $TMPDIR";
    let said = cluster.ok(&["run", "sh", "-c", script]);
    let folder = said.trim().strip_prefix("700 ").unwrap();
    assert!(!Path::new(folder).exists() && cluster.path("kept/file").exists());
}

#[test]
fn jobs_and_their_tasks_are_pinned_to_cpus_of_their_own() {
    let cluster = Cluster::start_with(&["--cpus", "2"]);
    let own = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    let is_pinned = std::thread::available_parallelism().unwrap().get() >= 2;
    assert_eq!(cluster.json(&["nodes"])[0]["pins_cpus"], is_pinned);
    let jobs = [1, 2].map(|n| {
        cluster.submit(
            &["--cpus", "1"],
            &format!("{own} >cpu-{n}; until [ -e cpu-1 -a -e cpu-2 ]; do sleep 0.1; done"),
        )
    });
    cluster.ok(&["wait", &jobs[0], &jobs[1]]);
    let of_tasks = cluster.ok(&["run", "--tasks", "2", "--cpus", "1", "sh", "-c", own]);
    for cpus in [cluster.read("cpu-1") + &*cluster.read("cpu-2"), of_tasks] {
        let cpus: Vec<u32> = cpus.lines().map(|cpu| cpu.parse().unwrap()).collect();
        assert_eq!(cpus[0] != cpus[1], is_pinned, "{cpus:?}");
    }
}

#[test]
#[ignore = "needs root and cgroups"]
fn a_job_can_open_only_its_own_gpus_and_cannot_leave_its_cpus() {
    let mut site = EnrolledCluster::new(1, 1);
    // To the kernel, any character devices can stand in for GPUs.
    reconfigure(&mut site, "n1", r#"gpus = ["/dev/zero", { device = "/dev/full", id = "GPU-b" }]"#);
    let cluster = site.on("n1");
    eventually("the node has GPUs", || cluster.json(&["nodes"])[0]["gpus"] == 2);
    let look = "echo \"[$CUDA_VISIBLE_DEVICES]\" $(for d in zero full null; do (: </dev/$d) 2>&- && echo $d; done)";
    let first = cluster.submit(&["--gpus", "1", "--name", "first"], &format!("{look}; {LONG_JOB}"));
    eventually("it has started", || site.starts("first") == 1);
    assert_eq!(cluster.ok(&["logs", &first]), "[0] zero null\n");
    assert_eq!(cluster.ok(&["run", "--gpus", "1", "sh", "-c", look]), "[GPU-b] full null\n");
    assert_eq!(cluster.ok(&["run", "sh", "-c", look]), "[] null\n");
    assert_eq!(cluster.ok(&["run", "taskset", "-c", "0-63", "nproc"]), "1\n");
}

#[test]
fn a_failed_prolog_drains_its_node_and_the_launch_is_undone_on_all() {
    let mut site = EnrolledCluster::new(1, 3);
    let prolog = hook(
        &site,
        "prolog",
        "echo prolog $ANTHILL_NODE $ANTHILL_ATTEMPT $SECRET >>hooks; [ $ANTHILL_NODE != n2 ]",
    );
    let epilog = hook(
        &site,
        "epilog",
        "echo epilog $ANTHILL_NODE $ANTHILL_ATTEMPT $ANTHILL_JOB_STATE >>hooks",
    );
    for node in ["n1", "n2", "n3"] {
        reconfigure(&mut site, node, &format!("cpus = 4\nfeatures = \"Hooked\"\n{prolog}{epilog}"));
    }
    let cluster = site.on("n1");
    eventually("all are back", || {
        cluster
            .json(&["nodes"])
            .as_array()
            .unwrap()
            .iter()
            .all(|node| node["features"] == json!(["hooked"]))
    });
    let submit = cluster
        .command(&[
            "submit",
            "--nodes",
            "2",
            "--features",
            "hooked",
            "--",
            "sh",
            "-c",
            "echo ran >>hooks",
        ])
        .env("SECRET", "x")
        .output();
    let job = cluster.finished(succeeded(submit.unwrap()).trim());
    assert_eq!(
        [&job["state"], &job["attempt"], &job["nodes"]],
        [&json!("completed"), &json!(2), &json!(["n1", "n3"])]
    );
    let node = named(&cluster.json(&["nodes"]), "n2").clone();
    assert!(
        node["state"] == "drained"
            && node["reason"].as_str().unwrap().contains("prolog failed with exit status: 1"),
        "{node}"
    );
    let hooks = cluster.read("hooks");
    let (before, after) = hooks.split_once("ran\n").unwrap();
    for line in ["prolog n2 1\n", "epilog n1 1 cancelled\n", "prolog n1 2\n", "prolog n3 2\n"] {
        assert!(before.contains(line), "{hooks}");
    }
    assert!(after.contains("epilog n1 2 completed\n") && !after.contains("ran"), "{hooks}");
}

#[test]
fn a_node_that_cannot_launch_is_drained_and_its_job_runs_elsewhere() {
    let mut site = EnrolledCluster::new(1, 2);
    fs::create_dir(site.scratch.path("scratch")).unwrap();
    let settings = format!("cpus = 3\ntmp_dir = {:?}", site.scratch.path("scratch"));
    reconfigure(&mut site, "n1", &settings);
    let cluster = site.on("n2");
    eventually("n1 is back", || named(&cluster.json(&["nodes"]), "n1")["cpus"] == 3);
    fs::remove_dir(site.scratch.path("scratch")).unwrap();
    assert_eq!(cluster.ok(&["run", "sh", "-c", "echo $ANTHILL_NODE $ANTHILL_ATTEMPT"]), "n2 2\n");
    assert!(
        named(&cluster.json(&["nodes"]), "n1")["reason"]
            .as_str()
            .unwrap()
            .contains("could not start a job")
    );
}

#[test]
#[ignore = "needs two CPUs to itself"]
fn a_node_that_is_loaded_from_outside_is_avoided_and_one_that_runs_jobs_is_not() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "1"]);
    let node = |n: usize| cluster.json(&["nodes"])[n].clone();
    eventually("the machine is quiet", || [0, 1].map(|n| node(n)["avoided"].clone()) == [false; 2]);
    let cpu = cluster.ok(&[
        "run",
        "--on",
        "node-1",
        "--cpus",
        "1",
        "sh",
        "-c",
        "grep Cpus_allowed_list /proc/self/status | cut -f2",
    ]);
    let since = now();
    let mut load = cluster
        .in_scratch("taskset")
        .args(["-c", cpu.trim(), &WORKLOAD, "spin", "60"])
        .spawn()
        .unwrap();
    eventually("node-1 is avoided", || node(0)["avoided"] == true);
    let took = now() - since;
    let loaded = node(0);
    assert!(
        took < 3.0 && number(&loaded["foreign_cpu_cores"]) >= 0.6 && loaded["cpus_free"] == 0,
        "{loaded} after {took} s"
    );
    assert!(
        loaded["reason"]
            .as_str()
            .unwrap()
            .starts_with("processes outside Anthill's jobs are using")
    );

    let ours = cluster.submit_workload(&["--cpus", "1"], "spin", "60");
    let named = cluster.submit(&["--on", "node-1"], "true");
    eventually("our own load shows", || {
        cluster.job(&ours)["usage"]["cpu_seconds"].as_f64() > Some(2.0)
    });
    assert_eq!(
        (&cluster.job(&ours)["nodes"], &node(1)["avoided"]),
        (&json!(["node-2"]), &json!(false))
    );
    assert!(
        cluster.job(&named)["reason"].as_str().unwrap().contains("not busy with processes outside")
    );
    load.kill().and_then(|()| load.wait()).unwrap();
    assert_eq!(cluster.finished(&named)["state"], "completed");
}
