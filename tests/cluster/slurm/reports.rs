//! Dry runs, priorities, reports and JSON, through Anthill's commands and Slurm's.

use anthill_test_support::harness::{Cluster, current_user_name, eventually, now, refused, text};
use serde_json::{Value, json};

fn slurm_json(cluster: &Cluster, command: &str) -> Value {
    serde_json::from_str(&cluster.run_slurm(&format!("{command} --json"))).unwrap()
}

#[test]
fn a_waiting_job_shows_its_limits_its_priority_and_who_drained_its_node() {
    let cluster = Cluster::start_with(&["--cpus", "4"]);
    let me = current_user_name();
    let said = text(&cluster.slurm("sbatch --test-only -n2 --wrap true").stderr);
    assert!(said.starts_with("sbatch: Job 1 to start at "), "{said}");
    assert!(said.contains(" using 2 processors on nodes "), "{said}");
    assert!(refused(cluster.slurm("sbatch --test-only -c9 --wrap true"), 1).contains("9 CPUs"));
    assert!(refused(cluster.slurm("sbatch -x node-9 --wrap true"), 1).contains("no node node-9"));

    cluster.run("node drain node-1 --reason fan");
    let trial = cluster.run("submit --json --dry-run --time 5 -- true");
    let trial: Value = serde_json::from_str(&trial).unwrap();
    assert_eq!(json!([trial["time_seconds"], trial["expected_start_at"]]), json!([300, null]));
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));
    assert_eq!(cluster.json(&["nodes"])[0]["drained_by"], me);
    assert!(cluster.run("nodes").contains(&format!("fan (by {me}, since 2")));
    assert!(cluster.run_slurm("sinfo -hR -o '%E %u %H'").starts_with(&format!("fan {me} 2")));
    let nodes = &slurm_json(&cluster, "sinfo")["sinfo"][0];
    assert_eq!(
        json!([nodes["node"]["state"], nodes["reason"]["user"], nodes["cpus"]["other"]]),
        json!([["IDLE", "DRAIN"], me, 4])
    );

    let long = cluster.run_slurm(
        "sbatch --parsable -t 80 --mem 64 --tres-per-task=cpu=2 --extra x --mail-type=END,BEGIN \
         --mail-user a@example.org -o new/log --wrap 'echo $SLURM_TRES_PER_TASK; exit 3'",
    );
    let short = cluster.run_slurm("sbatch --parsable -t 10 -c 2 -a 1-3 -o /dev/null --wrap true");
    let shown = cluster.run(&format!("job {long}"));
    assert!(shown.contains("1h 20m, 64 MiB of memory on each node"), "{shown}");
    let shown = cluster.run_slurm(&format!("scontrol -o show job {long}"));
    for field in ["CPUs/Task=2", "Extra=x", "MailUser=a@example.org MailType=BEGIN,END"] {
        assert!(shown.contains(field), "{shown}");
    }
    let listed = cluster.json(&["priority"]);
    assert_eq!(json!([listed[0]["id"], listed[1]["id"]]), json!([format!("{short}_1"), long]));
    assert!(cluster.get("/api/v1/priorities").contains("fair_share"));
    // The jobs ask for 1,200 and 9,600 CPU-seconds.
    assert_eq!(
        cluster.run_slurm("sprio -h -S -Y -o '%i %J'"),
        format!("{short} -10229\n{long} -13229")
    );
    assert_eq!(cluster.run_slurm("squeue -h -S -p -o %A"), format!("{short}\n{long}"));
    let queued = &slurm_json(&cluster, "squeue")["jobs"];
    assert_eq!(queued[0]["time_limit"], json!({"set": true, "infinite": false, "number": 80}));
    assert_eq!(
        json!([queued[0]["job_state"], queued[1]["array_task_string"]]),
        json!([["PENDING"], "1-3"])
    );
    refused(cluster.slurm("squeue --json=v0.0.39"), 1);

    cluster.run(&format!("cancel {short}"));
    cluster.run("node resume node-1");
    cluster.finished(&long);
    assert_eq!(cluster.read("new/log"), "cpu=2\n");
    assert_eq!(cluster.json(&["nodes"])[0]["drained_at"], Value::Null);
    let ended = &slurm_json(&cluster, &format!("sacct -j {long}"))["jobs"][0];
    assert_eq!(
        json!([ended["exit_code"]["return_code"]["number"], ended["steps"][0]["step"]["name"]]),
        json!([3, "batch"])
    );
}

#[test]
fn sreport_adds_up_what_jobs_were_allocated_in_the_period() {
    let cluster = Cluster::start_with(&["--cpus", "4"]);
    cluster.write(
        "past",
        "JobID|User|Account|State|Start|ElapsedRaw|NodeList|NCPUS
1|ann|lab|COMPLETED|2020-01-14T23:00:00|7200|n|1
2|bob|lab|COMPLETED|2020-01-15T01:00:00|3600|n|4
3|ann|art|FAILED|2020-01-15T02:00:00|7200|n|3
4|bob|art|COMPLETED|2020-01-16T00:00:00|3600|n|1
",
    );
    cluster.run_slurm("TZ=UTC $ANTHILL import sacct past --zone UTC");
    let report = |words: &str| {
        let period = "start=2020-01-15 end=2020-01-16";
        cluster
            .run_slurm(&format!("TZ=UTC sreport -nP -t hours {words} {period}"))
            .replace('\n', " ")
    };
    let columns = "format=account,login,used";
    assert_eq!(
        report(&format!("cluster AccountUtilizationByUser {columns}")),
        "root||11 art||6 art|ann|6 lab||5 lab|ann|1 lab|bob|4"
    );
    assert_eq!(report(&format!("cluster account users=bob {columns}")), "lab|bob|4");
    assert_eq!(report(&format!("cluster user {columns}")), "art|ann|6 lab|bob|4 lab|ann|1");
    assert_eq!(report(&format!("user top group topcount=1 {columns}")), "art, lab|ann|7");
    // The cluster's own node had not joined yet.
    assert!(report("cluster utilization 2>&1").contains("include imported jobs"));
    assert_eq!(report("-Q cluster utilization 2>&1"), "anthill|11|0|0|0||11");
    assert_eq!(
        report("job sizesbyaccount grouping=2,4"),
        "anthill|art|0|6|0|6|54.55% anthill|lab|1|0|4|5|45.45%"
    );
    assert_eq!(
        report("job sizesbyaccount grouping=individual printjobcount users=ann,nobody"),
        "anthill|art|0|1|1|50.00% anthill|lab|1|0|1|50.00%"
    );
    assert_eq!(report("job sizesbyaccount partitions=nowhere"), "");
    let native = cluster.json(&["usage", "--by", "association"]);
    let keys = Vec::from_iter(native.as_array().unwrap().iter().map(|row| row["key"].clone()));
    assert_eq!(keys, ["art/ann", "art/bob", "lab/ann", "lab/bob"]);
    assert!(refused(cluster.slurm("sreport reservation utilization"), 1).contains("TopUsage"));
}

#[test]
fn sreport_tells_down_and_planned_time_from_idle_time() {
    // A report covers whole hours of local time, so choose a zone in which an hour begins now.
    let began = now() as i64;
    let past_the_hour = began % 3600;
    let zone = format!("XXX+0:{:02}:{:02}", past_the_hour / 60, past_the_hour % 60);
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    let report = || {
        let columns = "format=down,planneddown,idle,reported";
        let command = format!("TZ={zone} sreport -nP -t seconds cluster utilization start=now");
        let row = cluster.run_slurm(&format!("{command} {columns}"));
        let figures = Vec::from_iter(row.split('|').map(|cell| cell.parse::<i64>().unwrap()));
        <[i64; 4]>::try_from(figures).unwrap()
    };
    assert_eq!(report()[..2], [0, 0]);

    cluster.run("node drain node-2 --reason fan");
    cluster.run("reserve --maintenance --on node-1 --for 1h");
    eventually("the timeline shows that nothing is offered", || {
        let timeline: Value = serde_json::from_str(&cluster.get("/api/v1/timeline")).unwrap();
        timeline["cpus"]["offered"].as_array().unwrap().last() == Some(&json!(0.0))
    });
    let [_, _, idle_before, _] = report();
    eventually("both outages have lasted", || report()[..2].iter().all(|seconds| *seconds >= 8));
    let [down, planned, idle, reported] = report();
    assert!(idle.abs_diff(idle_before) <= 1, "{idle} after {idle_before}");
    // Each figure is rounded.
    assert!(reported.abs_diff(down + planned + idle) <= 2);
    assert!(reported <= 8 * (now() as i64 + 1 - began));

    cluster.run("node resume node-2");
    eventually("the node is idle again", || report()[2] >= idle + 4);
    let [down, ..] = report();
    cluster.run("down");
    cluster.ok(&["up", "--detach"]);
    assert_eq!(report()[0], down);
}
