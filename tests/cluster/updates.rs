//! Changing, suspending and resuming jobs, with Anthill's commands, Slurm's and the API.

use std::io::{Read, Write};
use std::net::TcpStream;

use anthill_test_support::harness::{
    Cluster, eventually, is_alive, kill_and_wait, now, refused, succeeded, text,
};
use serde_json::{Value, json};

use crate::as_root::{U1, U2, as_user};

/// Starts nodes that offer so many CPUs that other load on the machine cannot keep jobs off them.
fn start_two_nodes() -> Cluster {
    Cluster::start_with(&["--nodes", "2", "--cpus", "64"])
}

/// Sends an update through the HTTP API, and returns the status and the body.
fn post_update(cluster: &Cluster, id: &str, body: &Value) -> (u16, Value) {
    let body = body.to_string();
    let head = format!("{}\r\nContent-Length: {}", cluster.bearer(), body.len());
    let mut stream = TcpStream::connect(cluster.address()).unwrap();
    write!(stream, "POST /api/v1/jobs/{id}/update HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let answer = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
    (response[9..12].parse().unwrap(), answer)
}

#[test]
fn a_waiting_job_starts_as_it_was_changed_through_each_interface() {
    let cluster = Cluster::start_with(&["--cpus", "4"]);
    cluster.run("partition set short --max-time 1h");
    let first = cluster.submit(&["--hold"], "true");
    let script = "echo $SLURM_JOB_NAME $SLURM_JOB_PARTITION $SLURM_NTASKS; srun echo task";
    let id = cluster
        .run_slurm(&format!("sbatch --parsable -t 2:00:00 -n 1 -d {first} --wrap '{script}'"));

    cluster.refuses(&format!("update {id} --partition short"), 1, "at most 1h");
    cluster.refuses(&format!("update {id} --cpus 5"), 1, "needs 5 CPUs");
    cluster.refuses(&format!("update {first} --after {id}"), 1, "wait for itself");
    cluster.refuses(&format!("update {id}"), 1, "say what to change");
    cluster.refuses("update 99 --name x", 1, "no job 99");
    cluster.run(&format!("update {id} --partition short --time -90m --output changed.log"));
    cluster.run_slurm(&format!("scontrol update JobId={id} NumTasks=2 TimeLimit+=5"));
    let change = json!({"name": "<b>", "time": "+1m", "request_id": 7});
    for _retry in 0..2 {
        let (status, answer) = post_update(&cluster, &id, &change);
        assert_eq!((status, &answer["job"]["requested"]["time_seconds"]), (200, &json!(36 * 60)));
    }
    assert_eq!(post_update(&cluster, &id, &json!({"time_seconds": 0})).0, 400);
    let page = cluster.get(&format!("/jobs/{id}"));
    assert!(page.contains("changed name to &") && !page.contains("name to <b>"));
    assert!(cluster.run("admin log").contains("time limit by -1h 30m"));

    cluster.run_slurm(&format!("scontrol update JobId={id} Dependency="));
    assert_eq!(cluster.finished(&id)["changes"].as_array().unwrap().len(), 4);
    assert_eq!(cluster.read("changed.log"), "<b> short 2\ntask\ntask\n");
    cluster.refuses(&format!("update {id} --name late"), 1, "has ended");

    let array = cluster.run_slurm("sbatch --parsable -H -a 1-4 -t 5 --wrap true");
    cluster.run_slurm(&format!("scontrol update JobId={array}_4 TimeLimit=7"));
    let rows = cluster.run_slurm(&format!("squeue -h -S i -j {array} -o '%K %l'"));
    assert_eq!(rows, "1-3 5:00\n4 7:00");

    cluster.run_slurm("scontrol update NodeName=node-1 State=DRAIN Reason='new disk'");
    assert_eq!(cluster.json(&["nodes"])[0]["reason"], "new disk");
    cluster.run_slurm("scontrol update NodeName=node-1 State=RESUME");
    assert_eq!(cluster.json(&["nodes"])[0]["state"], "up");
}

#[test]
fn a_running_jobs_new_limit_reaches_every_node_even_one_whose_agent_was_down() {
    let cluster = start_two_nodes();
    let script = "trap 'echo >warned' USR1; echo $$ >pid; while :; do sleep 0.2; done";
    let id = cluster.submit(&["--nodes", "2", "--time", "1h", "--signal", "B:USR1@10m"], script);
    let pid = cluster.pid_in("pid");
    let on_first_node =
        cluster.submit(&["--on", "node-1", "--time", "1h"], "echo $$ >other; exec sleep 600");
    cluster.pid_in("other");
    let booking = cluster.run("reserve --at +2h --for 1h --nodes 2");
    let shown = cluster.run_slurm("scontrol show reservation");
    assert!(shown.contains(&format!("ReservationName={booking} ")), "{shown}");
    let said = text(&cluster.output(&["update", &id, "--time", "+2h"]).stderr);
    assert!(said.contains(&format!("because of the reservation {booking}")), "{said}");
    assert!(cluster.job(&id)["must_end_by"].is_string());
    cluster.refuses(&format!("update {id} --cpus 2"), 1, "has started");

    cluster.run(&format!("suspend {id}"));
    cluster.await_state(&id, "suspended");
    cluster.run(&format!("resume {id}"));
    cluster.run(&format!("update {id} --time 10m"));
    eventually("the warning has moved with the limit", || cluster.path("warned").exists());

    kill_and_wait(cluster.pid("nodes"));
    cluster.run(&format!("update {id} --time 1s"));
    cluster.run(&format!("update {on_first_node} --time 1s"));
    cluster.run("up --detach");
    assert_eq!(cluster.finished(&on_first_node)["state"], "timeout");
    let job = cluster.finished(&id);
    assert!(job["reason"].as_str().unwrap().contains("time limit of 1s"), "{job}");
    assert!(job["timeline"].to_string().contains("changed time limit by +2h"), "{job}");
    assert!(!is_alive(pid));
}

#[test]
fn an_extended_job_outlives_its_old_limit_without_its_agent() {
    let cluster = start_two_nodes();
    let has_new_limit = |id: &str, node| {
        let state = std::fs::read(cluster.path(format!("cluster/{node}/attempts/{id}.1/steering")));
        state.is_ok_and(|state| text(&state).contains("time_limit"))
    };
    // On a slow machine the job may time out before it can be extended, so it then gets longer.
    for seconds in [3, 9, 27] {
        let script = format!("echo $$ >pid{seconds}; until [ -e go ]; do sleep 0.2; done");
        let submitted_at = now();
        let id = cluster.submit(&["--nodes", "2", "--time", &format!("{seconds}s")], &script);
        let has_begun = || cluster.path(format!("pid{seconds}")).exists();
        let has_ended = || cluster.job(&id)["ended_at"].is_string();
        eventually("the job has begun", || has_begun() || has_ended());
        let begun_by = now();
        cluster.output(&["update", &id, "--time", "1h"]);
        let is_told = || has_new_limit(&id, "node-1") && has_new_limit(&id, "node-2");
        eventually("the nodes know the new limit", || is_told() || has_ended());
        if !is_told() || now() - submitted_at >= f64::from(seconds) {
            cluster.run(&format!("cancel {id}"));
            continue;
        }
        kill_and_wait(cluster.pid("nodes"));
        eventually("the old limit has passed", || now() > begun_by + f64::from(seconds) + 1.0);
        cluster.run("up --detach");
        cluster.write("go", "");
        return assert_eq!(cluster.finished(&id)["state"], "completed");
    }
    panic!("no job could be extended in time");
}

#[test]
#[ignore = "needs root and test accounts"]
fn a_user_changes_only_their_own_jobs_and_gains_nothing_that_needs_an_admin() {
    let cluster = Cluster::start();
    let run = |uid, command: &str| as_user(uid, &cluster, &command.split(' ').collect::<Vec<_>>());
    let refuses = |uid, command: &str, cause: &str| {
        let said = refused(run(uid, command), 1);
        assert!(said.contains(cause), "`{command}` said: {said}");
    };
    succeeded(run(U1, "submit --time 1h -- sleep 600"));
    cluster.await_state("1", "running");
    refuses(U2, "update 1 --time 1m", "no job 1");
    refuses(U1, "update 1 --time +1s", "only an admin");
    refuses(U1, "suspend 1", "not an admin");
    succeeded(run(U1, "update 1 --time 30m --name shorter"));
    cluster.run("suspend 1");
    refuses(U1, "resume 1", "not an admin");
    refuses(U1, "release 1", "only an admin");
    refuses(U1, "requeue 1", "an admin suspended");

    succeeded(run(U1, "submit --hold -- true"));
    cluster.run("hold 2");
    refuses(U1, "update 2 --priority 1", "only an admin");
    succeeded(run(U1, "update 2 --after none --begin now --top"));
    assert_eq!(cluster.job("2")["waits_for"], "admin_hold");
    let log = cluster.run("admin log");
    assert!(log.contains("suspended job 1 of u1") && !log.contains("shorter"), "{log}");
}
