//! The records of steps, their limits and signals, and entering a running job.

use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, is_alive, kill_and_wait, number, signal, succeeded, text,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

/// Each step's name, state and exit code.
fn results(job: &Value) -> Value {
    let steps = job["steps"].as_array().unwrap().iter();
    steps.map(|step| json!([step["name"], step["state"], step["exit_code"]])).collect()
}

/// Waits until a script with Slurm's commands prints `expected`. A node that is slow to answer is
/// left out of an answer, so one try is not enough.
fn await_output(cluster: &Cluster, script: &str, expected: &str) {
    eventually(&format!("`{script}` prints {expected:?}"), || {
        text(&cluster.slurm(script).stdout).trim_end() == expected
    });
}

#[test]
fn steps_are_recorded_limited_signalled_and_cancelled() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "2"]);
    let script = format!(
        r#"#!/bin/sh
        srun -J '<spin>' '{workload}' spin 0.1
        srun -J bad sh -c 'exit $((SLURM_PROCID * 3))'
        srun -J big -N1 -n1 -w node-2 --mem 20M '{workload}' hog 60
        srun -J all --mem 20M --oom-kill-step sh -c '[ $SLURM_PROCID = 1 ] || exec sleep 600; exec "$0" hog 60' '{workload}'
        srun --mem 1T true
        srun -J long sh -c 'trap "echo >>heard" USR1; sleep 600 & echo $! >child-$SLURM_PROCID; while :; do wait; done'
        echo "the step gave $?""#,
        workload = *WORKLOAD
    );
    cluster.write("job.sh", script);
    let id = cluster.run_slurm("sbatch --parsable -N2 --mem 500M -J flow -o log job.sh");
    let children = ["child-0", "child-1"].map(|name| cluster.pid_in(name));

    let running = format!("{id}.4 long node-[1-2] 2\n{id}.batch batch node-1 1");
    await_output(&cluster, "squeue -s -h -o '%i %j %N %A'", &running);
    let usage = format!("sstat -nP -j {id} -o jobid,ntasks,maxrss | sed 's/|[0-9]*K$/|SIZE/'");
    await_output(&cluster, &usage, &format!("{id}.4|2|SIZE"));
    await_output(&cluster, &format!("sacct -nP -j {id}.1 -o state"), "FAILED");
    cluster.refuses(&format!("cancel {id}.1"), 1, "is not running");
    cluster.refuses(&format!("cancel {id}.x"), 2, "such as 12.3");
    cluster.ok(&["signal", "USR1", &format!("{id}.4")]);
    eventually("both tasks have the signal", || cluster.read("heard") == "\n\n");
    cluster.run_slurm(&format!("scancel {id}.4"));

    let job = cluster.finished(&id);
    assert_eq!((&job["state"], children.map(is_alive)), (&json!("completed"), [false; 2]));
    let expected = json!([
        ["<spin>", "completed", 0],
        ["bad", "failed", 3],
        ["big", "out_of_memory", 137],
        ["all", "out_of_memory", 137],
        ["long", "cancelled", 137],
    ]);
    assert_eq!(results(&job), expected, "{job}");
    assert!(number(&job["steps"][0]["cpu_seconds"]) >= 0.19, "{job}");
    assert!(number(&job["steps"][2]["memory_peak_bytes"]) > f64::from(20 << 20), "{job}");
    assert_eq!(job["steps"][2]["nodes"], json!(["node-2"]));
    let log = cluster.read("log");
    for said in ["over its memory limit on node-2", "its job has only 500 MiB", "gave 137"] {
        assert!(log.contains(said), "{log}");
    }

    let rows = cluster.run_slurm("sacct -nP --name flow -o jobid,jobname,state,exitcode,nnodes");
    let expected = "ID|flow|COMPLETED|0:0|2\nID.batch|batch|COMPLETED|0:0|1\n\
        ID.0|<spin>|COMPLETED|0:0|2\nID.1|bad|FAILED|3:0|2\nID.2|big|OUT_OF_MEMORY|0:125|1\n\
        ID.3|all|OUT_OF_MEMORY|0:125|2\nID.4|long|CANCELLED|0:9|2";
    assert_eq!(rows, expected.replace("ID", &id));
    assert_eq!(cluster.run_slurm(&format!("sacct -nXP -j {id} -o jobid")), id);
    assert!(cluster.ok(&["job", &id]).contains("bad failed: rank 1 on node-2 exited with code 3"));
    let page = cluster.get(&format!("/jobs/{id}"));
    assert!(page.contains("data-step=\"4\"") && page.contains("spin") && !page.contains("<spin>"));
    let report = cluster.get(&format!("/api/v1/jobs/{id}/report"));
    assert!(report.contains("data-step=\"1\"") && !report.contains("<td>bad</td>"));
}

#[test]
fn a_batch_job_on_one_node_can_be_entered() {
    let cluster = Cluster::start();
    let script =
        "trap 'echo script >>heard' USR1; echo $$ >script; until [ -e go ]; do sleep 0.1; done";
    let id = cluster.submit(&[], script);
    let held = cluster.submit(&["--hold"], "true");
    cluster.pid_in("script");
    cluster.refuses(&format!("shell --job {held} true"), 1, "only a running job");
    let said = cluster.ok(&["shell", "--job", &id, "sh", "-c", "echo $ANTHILL_JOB_ID"]);
    assert_eq!(said.trim(), id);
    let entered = cluster.slurm(&format!("srun --jobid {id} --overlap --pty sh -c 'exit 5'"));
    assert_eq!(entered.status.code(), Some(5), "{}", text(&entered.stderr));

    // An open shell does not take the script's signals, and cancelling it leaves the job running.
    let visit = ["shell", "--job", &id, "sh", "-c", "echo $$ >visitor; exec sleep 600"];
    let mut shell = cluster.command(&visit).spawn().unwrap();
    let visitor = cluster.pid_in("visitor");
    cluster.ok(&["signal", "USR1", &id]);
    eventually("the script has the signal", || cluster.read("heard") == "script\n");
    assert!(is_alive(visitor));
    eventually("the API has cancelled the shell", || {
        cluster.http(&format!("POST /api/v1/jobs/{id}.2/cancel"), &cluster.bearer());
        !is_alive(visitor)
    });
    assert_eq!(shell.wait().unwrap().code(), Some(137));

    cluster.write("go", "");
    let job = cluster.finished(&id);
    assert_eq!(job["state"], "completed");
    let expected = json!([["sh", "completed", 0], ["sh", "failed", 5], ["sh", "cancelled", 137]]);
    assert_eq!(results(&job), expected);
    cluster.refuses(&format!("shell --job {id} true"), 1, "only a running job");
}

#[test]
fn steps_outlive_the_jobs_supervisor() {
    let cluster = Cluster::stopped();
    let mut up = cluster.command(&["up", "--detach", "--port", "0"]);
    succeeded(
        up.env("ANTHILL_LOG", "anthill_agent::jobs::step_checkpoints=debug").output().unwrap(),
    );
    cluster.write(
        "job.sh",
        "#!/bin/sh\necho $PPID >supervisor\nsrun -J bad sh -c 'exit 3'\nsrun -J long sleep 600",
    );
    let id = cluster.run_slurm("sbatch --parsable job.sh");
    eventually("the second step's start is sent", || {
        cluster.read("cluster/node-1/daemon.log").contains("progress=3")
    });
    let agent = cluster.pid("nodes");
    signal(agent, Signal::SIGSTOP);
    let silent = cluster.job(&id);
    signal(agent, Signal::SIGCONT);
    assert_eq!(results(&silent), json!([["bad", "failed", 3], ["long", "unreachable", null]]));
    kill_and_wait(cluster.pid_in("supervisor"));

    let job = cluster.finished(&id);
    assert_eq!(results(&job), json!([["bad", "failed", 3], ["long", "node_fail", null]]));
    assert_eq!(job["are_steps_missing"], true);
    let listed = cluster.slurm(&format!("sacct -nP -j {id}.0 -o state,exitcode"));
    assert_eq!(text(&listed.stdout), "FAILED|3:0\n");
    assert!(text(&listed.stderr).contains("may be missing"));
}
