//! Checks that reservations obey their owners' limits.

use std::io::{Read, Write};
use std::net::TcpStream;

use anthill_test_support::harness::{
    Cluster, current_user_name, eventually, refused, succeeded, text,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::as_root::{U1, as_user};

/// Posts to the API, and returns the status and the body. The calendar page uses the same routes.
fn post(cluster: &Cluster, path: &str, body: Value) -> (u16, Value) {
    let body = body.to_string();
    let mut stream = TcpStream::connect(cluster.address()).unwrap();
    let head = format!("POST /api/v1/{path} HTTP/1.0\r\n{}", cluster.bearer());
    write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (_, body) = response.split_once("\r\n\r\n").unwrap();
    (response[9..12].parse().unwrap(), serde_json::from_str(body).unwrap())
}

#[track_caller]
fn assert_refused((status, body): (u16, Value), cause: &str) {
    assert!(status == 400 && body["error"].as_str().unwrap().contains(cause), "{status}: {body}");
}

fn in_hours(count: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_hours(count)
}

#[test]
fn limits_and_unknown_users_are_refused_on_the_command_line_and_over_http() {
    let cluster = Cluster::start();
    cluster.run("user set everyone --max-cpus 1");
    cluster.run("partition set default --max-time 1h");
    cluster.refuses("reserve --for 300d --cpus 1", 1, "at most 1h");
    cluster.refuses("reserve --for 1h", 1, "at most 1 CPU at once");
    let id = cluster.run("reserve --at +5h --for 1h --cpus 1");
    cluster.refuses(&format!("reservation extend {id} 1m"), 1, "at most 1h");

    let from = in_hours(10);
    let until = from + SignedDuration::from_mins(30);
    let whole = json!({"from": from, "until": until});
    assert_refused(post(&cluster, "reservations", whole), "at most 1 CPU at once");
    let shared = json!({"from": from, "until": until, "cpus": 1, "users": ["nobdy"]});
    assert_refused(post(&cluster, "reservations", shared), "there is no user nobdy");
    let hand_over = format!("reservations/{id}/hand-over");
    assert_refused(post(&cluster, &hand_over, json!({"to": "nobdy"})), "there is no user nobdy");
    assert_eq!(post(&cluster, &hand_over, json!({"to": "nobody"})).1["holder"], "nobody");
}

#[test]
fn a_job_with_no_limit_starts_before_a_distant_booking_and_maintenance_displaces_both() {
    let cluster = Cluster::start();
    let distant = cluster.json(&["reserve", "--at", "+30d", "--for", "1m"])[0].take();
    let job = cluster.submit(&[], "sleep 600");
    cluster.await_state(&job, "running");
    let instant = |value: &Value| value.as_str().unwrap().parse::<Timestamp>().unwrap();
    let must_end_by = instant(&cluster.job(&job)["must_end_by"]);
    assert_eq!(instant(&distant["from"]).duration_since(must_end_by).as_secs(), 7);
    assert!(cluster.ok(&["job", &job]).contains("it must end by"));
    let run = cluster.output(&["run", "true"]);
    assert!(run.status.success() && text(&run.stderr).contains("it must end by"), "{run:?}");

    let booked = cluster.output(&["reserve", "--maintenance", "--for", "31d"]);
    let told = text(&booked.stderr);
    assert_eq!(succeeded(booked), "r2\n");
    let user = current_user_name();
    for displaced in [format!("job {job} of {user}"), format!("r1 of {user} is released")] {
        assert!(told.contains(&displaced), "{told}");
        assert!(cluster.get("/reservations").contains(&displaced));
    }
    eventually("the job is back in the queue", || cluster.job(&job)["state"] == "pending");
}

#[test]
fn a_job_that_asks_for_all_of_a_nodes_memory_runs() {
    let cluster = Cluster::start();
    let id = cluster.slurm_shell("sbatch --parsable --mem=0 --wrap true").output().unwrap();
    assert_eq!(cluster.finished(succeeded(id).trim())["state"], "completed");
}

#[test]
#[ignore = "needs root and test accounts"]
fn a_user_is_held_to_the_policys_length_and_horizon() {
    let cluster = Cluster::start();
    let reserve = |at, length| as_user(U1, &cluster, &["reserve", "--at", at, "--for", length]);
    assert!(refused(reserve("+1h", "300d"), 1).contains("may last at most 7d"));
    assert!(refused(reserve("+3285d", "1m"), 1).contains("at most 180d ahead"));
    cluster.run("policy --max-reservation none --booking-horizon 4000d");
    succeeded(reserve("+3285d", "300d"));
}
