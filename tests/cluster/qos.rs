//! Classes of service, licenses, temporary disk space, several partitions, ranges of nodes and the
//! dependencies on starts and corresponding tasks, through Anthill's and Slurm's commands.

use anthill_test_support::harness::{Cluster, named, refused};
use serde_json::json;

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.1; done";

#[test]
fn classes_and_licenses_hold_jobs_back_and_say_so() {
    let cluster = Cluster::start_with(&["--cpus", "4"]);
    cluster.run("qos set debug --priority 2 --max-time 30m --per-user jobs=1,queued=9");
    cluster.run("qos set debug --per-user queued=none");
    cluster.run("qos set closed --users daemon");
    cluster.run("license set CAD --count 2");
    cluster.refuses("qos set debug --total cores=4", 2, "write limits such as");
    cluster.refuses("submit --qos closed -- true", 1, "open to this user and account are: debug");
    cluster.refuses("submit --qos debug --time 1h -- true", 1, "at most 30m for one job");
    cluster.refuses("submit --licenses cad:3 -- true", 1, "the cluster has 2");
    cluster.refuses("submit --tmp 1000000T -- true", 1, "of temporary disk space");
    assert!(
        refused(cluster.slurm("sbatch -q high --wrap true"), 1).contains("no class of service")
    );

    let script = format!("echo $SLURM_JOB_QOS $SLURM_JOB_LICENSES; {UNTIL_GO}");
    let holder = cluster
        .run_slurm(&format!("sbatch --parsable -q debug -L cad:2 --tmp 1M --wrap '{script}'"));
    cluster.await_state(&holder, "running");
    let in_class = cluster.submit(&["--qos", "debug"], "true");
    let licensed = cluster.submit(&["--licenses", "cad"], "true");
    cluster.await_reason(
        &in_class,
        "waiting because its class of service allows at most 1 running job for each user",
    );
    cluster.await_reason(&licensed, "waiting for free licenses; see `anthill license`");
    assert_eq!(
        cluster.run_slurm("squeue -h -S i -o '%q %W %d %r'"),
        "debug cad:2 1M None\ndebug (null) 0 QOSResourceLimit\nnormal cad:1 0 Licenses"
    );
    assert_eq!(
        cluster.run_slurm("scontrol -o show licenses"),
        "LicenseName=cad Total=2 Used=2 Free=0 Reserved=0 Remote=no"
    );
    assert_eq!(
        cluster.run_slurm(
            "sacctmgr -nP show qos debug format=name,priority,maxwall,maxjobspu,maxsubmitpu"
        ),
        "debug|2|00:30:00|1|"
    );
    assert_eq!(named(&cluster.json(&["qos"]), "debug")["queued"], 2);
    assert_eq!(
        cluster.json(&["license"]),
        json!([{"name": "cad", "count": 2, "used": 2, "free": 0}])
    );
    assert!(cluster.get("/queue").contains("<td>cad</td>"));
    assert!(cluster.get(&format!("/jobs/{holder}")).contains("class debug"));
    cluster.refuses("license remove cad", 1, "still has 2 unfinished jobs");

    cluster.write("go", "");
    cluster.run(&format!("wait {holder} {in_class} {licensed}"));
    assert_eq!(cluster.read(&format!("slurm-{holder}.out")), "debug cad:2\n");
    assert_eq!(cluster.run_slurm("sacct -nXP -q debug -o jobid"), format!("{holder}\n{in_class}"));
    let remove = |header: &str| cluster.http("DELETE /api/v1/licenses/cad", header).0;
    let as_admin = format!("Authorization: Bearer {}", cluster.run("token --admin"));
    assert_eq!([remove(&cluster.bearer()), remove(&as_admin)], [403, 202]);
    assert_eq!(cluster.json(&["license"]), json!([]));
}

#[test]
fn a_job_settles_its_partition_and_nodes_at_its_start_and_can_follow_starts_and_tasks() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    cluster.run("partition set left --nodes node-1");
    cluster.run("partition set right --nodes node-2");
    cluster.run("node drain node-1");
    let partition = cluster.run_slurm("salloc -Q -p left,right printenv SLURM_JOB_PARTITION");
    assert_eq!(partition, "right");
    cluster.run("node resume node-1");

    // The number of nodes is whatever is free, which other programs' load on this machine can lower.
    let script =
        "echo $((SLURM_NTASKS / SLURM_NNODES)) $(($(srun hostname | wc -l) / SLURM_NNODES))";
    cluster.run_slurm(&format!("sbatch -W -N1-3 --ntasks-per-node 2 -o range --wrap '{script}'"));
    assert_eq!(cluster.read("range"), "2 2\n");
    let wide = cluster.submit(&["--nodes", "1-4", "--tasks", "6"], "true");
    assert_eq!(cluster.finished(&wide)["nodes"], json!(["node-1", "node-2"]));

    let first = cluster.submit(&["--array", "1-2", "--hold"], "[ $ANTHILL_ARRAY_INDEX = 1 ]");
    let submit =
        |options: &str| cluster.run_slurm(&format!("sbatch --parsable {options} --wrap true"));
    let follower = submit(&format!("-d after:{first}"));
    let delayed = submit(&format!("-d after:{first}+60"));
    cluster.await_reason(&follower, &format!("waiting for job {first} to start"));
    cluster.run(&format!("release {first}"));
    cluster.finished(&first);
    assert_eq!(cluster.finished(&follower)["state"], "completed");
    assert_eq!(
        cluster.run_slurm(&format!("squeue -h -j {delayed} -o %E")),
        format!("after:{first}+60(unfulfilled)")
    );
    let second = submit(&format!("-a 1-3 -d aftercorr:{first}"));
    let states =
        [1, 2, 3].map(|index| cluster.finished(&format!("{second}_{index}"))["state"].clone());
    assert_eq!(states, ["completed", "cancelled", "cancelled"]);
}
