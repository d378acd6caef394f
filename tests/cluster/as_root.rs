//! Root's cluster, running other users' jobs. `tests/system/run` provides the accounts.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::Output;

use serde_json::json;

use crate::harness::{Cluster, refused, succeeded};

/// `u1` is also in the group `lab`.
const U1: u32 = 61001;
const U2: u32 = 61002;
const NAMELESS: u32 = 61999;

/// The process has no supplementary groups, so any that its job has came from NSS.
fn as_user(uid: u32, cluster: &Cluster, arguments: &[&str]) -> Output {
    cluster.command(arguments).uid(uid).gid(uid).output().unwrap()
}

#[test]
#[ignore = "needs root and test accounts"]
fn a_job_runs_as_its_submitter_with_their_groups() {
    let cluster = Cluster::start();
    cluster.write("job.sh", "id -un; id -Gn; grep -E '^(Uid|CapEff)' /proc/self/status");
    succeeded(as_user(U1, &cluster, &["submit", "job.sh"]));
    assert_eq!(cluster.finished("1")["user"], "u1");
    assert_eq!(
        succeeded(as_user(U1, &cluster, &["logs", "1"])),
        "u1\nu1 lab\nUid:\t61001\t61001\t61001\t61001\nCapEff:\t0000000000000000\n"
    );
    assert_eq!(fs::metadata(cluster.path("anthill-1.out")).unwrap().uid(), U1);
    assert_eq!(succeeded(as_user(U2, &cluster, &["run", "id", "-un"])), "u2\n");

    assert!(!as_user(NAMELESS, &cluster, &["run", "true"]).status.success());
    assert_eq!(cluster.job("3")["reason"], "the node knows no user 61999");
}

#[test]
#[ignore = "needs root and test accounts"]
fn a_jobs_output_is_opened_with_its_users_rights() {
    let cluster = Cluster::start_with(&["--cpus", "1"]);
    cluster.write("roots", "untouched");
    cluster.submit(&[], "until [ -e go ]; do sleep 0.1; done");
    succeeded(as_user(U1, &cluster, &["submit", "--output", "log", "--", "echo", "hello"]));
    symlink("roots", cluster.path("log")).unwrap();
    cluster.write("go", "");
    assert!(cluster.finished("2")["reason"].as_str().unwrap().contains("Permission denied"));
    assert_eq!(cluster.read("roots"), "untouched");
}

#[test]
#[ignore = "needs root and test accounts"]
fn one_user_cannot_see_or_stop_anothers_job_or_the_cluster() {
    let cluster = Cluster::start();
    succeeded(as_user(U1, &cluster, &["submit", "--", "sleep", "600"]));
    for command in ["job", "cancel", "logs", "wait", "report", "open"] {
        assert!(refused(as_user(U2, &cluster, &[command, "1"]), 1).contains("there is no job 1"));
    }
    assert_eq!(
        succeeded(as_user(U2, &cluster, &["jobs", "--all", "--user", "u1", "--json"])),
        "[]\n"
    );
    let token =
        format!("Authorization: Bearer {}", succeeded(as_user(U2, &cluster, &["token"])).trim());
    for request in
        ["GET /jobs/1", "GET /api/v1/query?metric=threads&job=1", "POST /api/v1/jobs/1/cancel"]
    {
        assert_eq!(cluster.http(request, &token).0, 404, "{request}");
    }
    assert!(refused(as_user(U2, &cluster, &["down"]), 1).contains("belongs to another user"));
    let readable = cluster
        .shell("find cluster -type f -readable -size +0 2>/dev/null")
        .uid(U2)
        .gid(U2)
        .output();
    assert_eq!(readable.unwrap().stdout, b"");
    assert_eq!(cluster.job("1")["state"], json!("running"));
}

#[test]
#[ignore = "needs root and test accounts"]
fn an_ordinary_users_cluster_is_theirs_alone() {
    let cluster = Cluster::stopped();
    succeeded(as_user(U1, &cluster, &["up", "--detach", "--port", "0"]));
    let others = [(U2, "status"), (0, "up"), (0, "down")]
        .map(|(uid, command)| as_user(uid, &cluster, &[command]));
    let roots_job = cluster.output(&["run", "true"]);
    succeeded(as_user(U1, &cluster, &["down"]));
    fs::remove_dir_all(cluster.path("cluster")).unwrap();
    for output in others.into_iter().chain([roots_job]) {
        assert!(refused(output, 1).contains("belongs to another user"));
    }
}

#[test]
#[ignore = "needs root and test accounts"]
fn a_borrowed_cluster_stays_up_for_another_users_job() {
    let cluster = Cluster::stopped();
    let script = "echo $$ >pid; until [ -e go ]; do sleep 0.1; done";
    let run = cluster.command(&["run", "sh", "-c", script]).spawn().unwrap();
    cluster.pid_in("pid");
    succeeded(as_user(U1, &cluster, &["submit", "--", "sleep", "600"]));
    cluster.write("go", "");
    succeeded(run.wait_with_output().unwrap());
    assert_eq!(cluster.json(&["jobs"])[0]["user"], "u1");
}

#[test]
#[ignore = "needs root and test accounts"]
fn a_user_cannot_release_an_admins_hold() {
    let cluster = Cluster::start();
    succeeded(as_user(U1, &cluster, &["submit", "--hold", "--", "true"]));
    cluster.ok(&["hold", "1"]);
    assert!(refused(as_user(U1, &cluster, &["release", "1"]), 1).contains("only an admin"));
    cluster.ok(&["release", "1"]);
    assert_eq!(cluster.finished("1")["state"], "completed");
}
