//! A cluster run by root, with other users' jobs. `tests/system/run` provides the accounts.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::Output;

use anthill_test_support::harness::{Cluster, eventually, refused, succeeded, text};
use serde_json::{Value, json};

/// The uid of `u1`, who is also in the group `lab`.
pub(crate) const U1: u32 = 61001;
pub(crate) const U2: u32 = 61002;
const NAMELESS: u32 = 61999;

/// Runs a command as another user. The process has no supplementary groups, so any that its job has
/// came from NSS.
pub(crate) fn as_user(uid: u32, cluster: &Cluster, arguments: &[&str]) -> Output {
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

/// Returns a request for every page and every documented API route, with job 1 or its owner in the
/// path.
fn all_requests(cluster: &Cluster) -> Vec<String> {
    let api: Value = serde_json::from_str(&cluster.get("/api/v1/openapi.json")).unwrap();
    let routes = api["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
        let path = path.replace("{id}", "1").replace("{name}", "u1").replace("{kind}", "stalled");
        let methods = methods.as_object().unwrap().keys();
        methods.map(move |method| format!("{} /api/v1{path}", method.to_uppercase()))
    });
    let others = "/ /nodes /nodes/node-1 /queue /jobs /jobs?user=u1 /jobs?array=2 /jobs/1 /jobs/2 \
        /jobs/2_1 /jobs/1/compare?with=3 /jobs/3/compare?with=1 /users/u1 /usage /usage?by=job \
        /usage?by=job&user=u1 /api/v1/jobs?all=true /api/v1/usage?by=job \
        /api/v1/query?metric=threads&job=1 /metrics /alerts /alerts?job=1 /api/v1/alerts?all=true";
    routes.chain(others.split(' ').map(|path| format!("GET {path}"))).collect()
}

#[test]
#[ignore = "needs root and test accounts"]
fn nothing_of_one_users_job_reaches_another_until_the_site_opens_jobs_up() {
    let cluster = Cluster::start();
    cluster.write("job.sh", "echo secret-script >/dev/null; echo \"$A-output\"; sleep 600");
    for more in ["--cpus=1", "--array=1-2"] {
        let mut submit =
            cluster.command(&["submit", more, "--name=secret-name", "job.sh", "secret-argument"]);
        succeeded(
            submit.env("A", "secret").env("B", "secret-variable").uid(U1).gid(U1).output().unwrap(),
        );
    }
    succeeded(as_user(U2, &cluster, &["run", "true"]));
    eventually("it has printed", || cluster.read("anthill-1.out").contains("secret-output"));
    cluster.add_reaction("names", r#"fn fires(job) { true } fn message(job) { job.name } fn on_fire(job) { annotate() } // secret-script"#);
    cluster.await_actions("names/job=1", "annotate done");
    let commands = [
        "alerts --all --json",
        "alerts --job 1",
        "plugin show names",
        "plugin replay names.rhai",
        "job 1",
        "job 2_1",
        "logs 1",
        "report 1 -o -",
        "open 1 --print",
        "jobs --all --json",
        "jobs --user u1 --json",
        "top --json",
        "nodes --json",
        "usage --by job --json",
        "query threads --job 1",
        "cancel 1",
        "hold 1",
        "requeue 1",
        "cancel 2",
        "admin log",
    ];
    let seen_by = |uid: u32, methods: &str| -> BTreeSet<&str> {
        let token = succeeded(as_user(uid, &cluster, &["token"]));
        let token = format!("Authorization: Bearer {}", token.trim());
        let requests = all_requests(&cluster).into_iter().filter(|one| one.starts_with(methods));
        let mut all: String = requests.map(|request| cluster.http(&request, &token).1).collect();
        for command in commands.iter().filter(|_| uid == U2) {
            let output = as_user(uid, &cluster, &command.split(' ').collect::<Vec<_>>());
            assert_ne!(output.status.code(), Some(2), "{output:?}");
            all.extend([text(&output.stdout), text(&output.stderr)]);
        }
        let parts = ["argument", "name", "output", "script", "variable"].into_iter();
        parts.filter(|part| all.contains(&format!("secret-{part}"))).collect()
    };
    assert_eq!(seen_by(U1, "GET"), ["argument", "name", "output", "script"].into());
    assert_eq!(seen_by(U2, ""), [].into());
    let usage = succeeded(as_user(U2, &cluster, &["usage", "--json"]));
    assert!(usage.contains("u2") && !usage.contains("u1"), "{usage}");
    cluster.ok(&["settings", "open-jobs", "on"]);
    assert_eq!(seen_by(U2, ""), ["name"].into());
    for id in ["1", "2_1", "2_2"] {
        assert_eq!(
            (&cluster.job(id)["state"], &cluster.job(id)["attempt"]),
            (&json!("running"), &json!(1))
        );
    }
    cluster.ok(&["cancel", "1", "2"]);
    cluster.finished("1");
    assert_eq!(seen_by(U2, "GET"), ["name"].into());
}

#[test]
#[ignore = "needs root and test accounts"]
fn one_user_cannot_see_or_stop_anothers_job_or_the_cluster() {
    let cluster = Cluster::start();
    succeeded(as_user(U1, &cluster, &["submit", "--", "sleep", "600"]));
    cluster.await_state("1", "running");
    for command in ["job", "cancel", "logs", "wait", "report", "open"] {
        assert!(refused(as_user(U2, &cluster, &[command, "1"]), 1).contains("there is no job 1"));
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
fn a_temporary_cluster_stays_up_for_another_users_job() {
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

#[test]
#[ignore = "needs root and test accounts"]
fn root_neither_reveals_nor_deletes_files_that_a_job_redirects_it_to() {
    let cluster = Cluster::start();
    let prepare =
        "mkdir -p own/roots; echo secret >own/roots/key; chmod 600 own/roots/key; chown u1 own";
    succeeded(cluster.shell(prepare).output().unwrap());
    let script = "echo $TMPDIR >where; mv own $TMPDIR; ln -sf $TMPDIR/own/roots/key log";
    succeeded(as_user(U1, &cluster, &["submit", "--output", "log", "--", "sh", "-c", script]));
    cluster.finished("1");
    let left = cluster.read("where");
    let shown = cluster.output(&["logs", "1"]);
    let key = fs::read_to_string(format!("{}/own/roots/key", left.trim()));
    let _ = fs::remove_dir_all(left.trim());
    assert_eq!(key.unwrap(), "secret\n");
    assert!(refused(shown, 1).contains("not owned by u1"));
}

#[test]
#[ignore = "needs root and test accounts"]
fn cleanup_spares_private_files_in_a_directory_swapped_for_the_temporary_one() {
    let cluster = Cluster::start();
    let prepare = "mkdir -m 777 team team/roots; mkdir -m 700 team/roots/private; touch team/roots/private/key";
    succeeded(cluster.shell(prepare).output().unwrap());
    let script = "echo $TMPDIR >where; mv -T team/roots $TMPDIR";
    succeeded(as_user(U1, &cluster, &["submit", "--", "sh", "-c", script]));
    assert_eq!(cluster.finished("1")["state"], "completed");
    let left = cluster.read("where");
    let key = fs::metadata(format!("{}/private/key", left.trim()));
    let _ = fs::remove_dir_all(left.trim());
    key.unwrap();
}

#[test]
#[ignore = "needs root and test accounts"]
fn one_user_cannot_reach_anothers_steps_or_impersonate_them() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "2"]);
    let script = "$0 run true && echo $ANTHILL_JOB_DIR >dir; sleep 600";
    succeeded(as_user(
        U1,
        &cluster,
        &["submit", "--nodes", "2", "--", "sh", "-c", script, &Cluster::binary()],
    ));
    eventually("it has run a step", || cluster.read("dir").ends_with('\n'));
    for (uid, is_let_in) in [(U2, false), (U1, true)] {
        for command in ["mark here", "run true"] {
            let mut shell = cluster
                .shell(&format!("ANTHILL_JOB_DIR=$(cat dir) ANTHILL_JOB_ID=1 $ANTHILL {command}"));
            let output = shell.uid(uid).gid(uid).output().unwrap();
            assert_eq!(output.status.success(), is_let_in, "{output:?}");
        }
    }
    let mut forged = cluster.command(&["submit", "--", "true"]);
    let id = succeeded(
        forged
            .envs([("USER", "root"), ("LOGNAME", "root"), ("SUDO_UID", "0")])
            .uid(U2)
            .gid(U2)
            .output()
            .unwrap(),
    );
    assert_eq!(cluster.job(id.trim())["user"], "u2");
}
