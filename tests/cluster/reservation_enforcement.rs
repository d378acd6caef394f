//! Reservations among several users, who work on the node outside any job.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;

use anthill_test_support::harness::{
    Cluster, eventually, is_alive, number, refused, succeeded, text,
};
use serde_json::json;

use crate::as_root::{U1, U2, as_user};
use crate::logins::Logins;

/// The uid of the account `daemon`.
const SYSTEM_USER: u32 = 1;
const SCHED_IDLE: &str = "5";

fn is_confined(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.split(' ').nth(40) == Some(SCHED_IDLE)
}

#[track_caller]
fn await_violation(cluster: &Cluster, wanted: [&str; 3]) {
    eventually(&format!("the reservation shows {wanted:?}"), || {
        let all = cluster.json(&["reservation", "show", "r1"])["intrusions"].take();
        let mut all = all.as_array().unwrap().iter();
        all.any(|one| json!([one["user"], one["kind"], one["measure"]]) == json!(wanted))
    });
}

#[test]
#[ignore = "needs root and test accounts"]
fn the_holders_process_is_in_the_profile_and_anothers_is_an_intrusion() {
    let mut logins = Logins::new();
    let site = logins.site();
    let cluster = site.on("c1");
    succeeded(as_user(U1, &cluster, &["reserve", "--for", "1h"]));
    logins.spin(U1);
    let intruder = logins.spin(U2);
    await_violation(&cluster, ["u2", "intrusion", "tell"]);
    eventually("the profile has the holder's work", || {
        let cores = cluster.points(&["cpu_used_cores", "--job", "r1"]).into_iter();
        cores.filter(|(_, cores)| cores.is_some_and(|it| (0.5..1.2).contains(&it))).count() >= 3
    });
    assert!(cluster.get("/jobs/r1").contains("u2 intruded on n1"));
    assert!(succeeded(as_user(U2, &cluster, &["reservations"])).contains("u2 intruded on n1"));
    assert!(refused(as_user(U2, &cluster, &["job", "r1"]), 1).contains("r1"));
    assert!(is_alive(intruder) && !is_confined(intruder));

    succeeded(as_user(U1, &cluster, &["reservation", "release", "r1"]));
    await_violation(&cluster, ["u1", "overstay", "tell"]);
    eventually("its totals are in", || {
        cluster.job("r1")["usage"]["cpu_seconds"].as_f64() > Some(2.0)
    });
    let record = cluster.job("r1");
    let at = |name: &str| record[name].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let lasted = at("ended_at").duration_since(at("started_at")).as_secs_f64();
    assert!(number(&record["usage"]["cpu_seconds"]) < lasted + 1.5, "{record}");
}

#[test]
#[ignore = "needs root and test accounts"]
fn enforcement_spares_system_users_and_what_is_outside_the_root_cgroup() {
    let mut logins = Logins::new();
    let mut site = logins.site();
    let cluster = site.on("n1");
    let admin = site.on("c1");
    admin.run("policy --enforcement confine --warning 1s");
    succeeded(as_user(U1, &cluster, &["reserve", "--for", "1h"]));
    let intruder = logins.spin(U2);
    let spared = [logins.spin(SYSTEM_USER), logins.spin_elsewhere(U2)];
    await_violation(&cluster, ["u2", "intrusion", "confine"]);
    assert!(is_confined(intruder));
    assert_eq!(spared.map(is_confined), [false; 2]);
    admin.run("policy --enforcement tell");
    eventually("that is lifted", || !is_confined(intruder));
    admin.run("policy --enforcement confine");
    eventually("it is confined again", || is_confined(intruder));
    site.stop("n1");
    admin.run("policy --enforcement tell");
    site.start("n1");
    eventually("the next agent lifts that", || !is_confined(intruder));
    admin.run("policy --enforcement stop");
    eventually("the intruder is stopped", || !is_alive(intruder));
    assert_eq!(spared.map(is_alive), [true; 2]);

    logins.end_all();
    admin.run("policy --no-show 1s");
    eventually("the holder has not come, so it is released", || {
        cluster.json(&["reservation", "show", "r1"])["state"] == "released"
    });
}

#[test]
#[ignore = "needs root and test accounts"]
fn an_unknown_name_excuses_nobody_until_its_login_reaches_the_node() {
    let passwd = std::env::var("ANTHILL_TEST_PASSWD").expect("the file mounted on /etc/passwd");
    let mut logins = Logins::new();
    let site = logins.site();
    let cluster = site.on("c1");
    cluster.run("policy --enforcement confine --warning 1s");
    cluster.run("account set team --users u1,u3");
    succeeded(as_user(U1, &cluster, &["reserve", "--for", "1h", "--group", "team"]));
    let [newcomer, nameless, stranger] = [61003, 61004, U2].map(|uid| logins.spin(uid));
    eventually("a name that nobody has excuses nobody", || {
        [newcomer, nameless, stranger].map(is_confined) == [true; 3]
    });
    let mut passwd = fs::OpenOptions::new().append(true).open(passwd).unwrap();
    passwd.write_all(b"u3:x:61003:61003::/:/bin/sh\n").unwrap();
    eventually("the tenant is let go", || !is_confined(newcomer));
    cluster.run("account set team --users u1,u2,u3,u4");
    eventually("the new tenant is let go", || !is_confined(stranger));
    assert!(is_confined(nameless));
}

#[test]
#[ignore = "needs root and test accounts"]
fn an_unknown_name_in_one_reservation_excuses_nobody_in_another() {
    let mut logins = Logins::new();
    let site = logins.site();
    let cluster = site.on("c1");
    let reserve = |uid, options: &[&str]| {
        succeeded(as_user(uid, &cluster, &[&["reserve", "--for", "1h"], options].concat()))
    };
    cluster.run("account set ghosts --users u2,ghost");
    let all_but_one = number(&cluster.json(&["nodes"])[0]["cpus"]) - 1.0;
    reserve(U1, &["--cpus", &all_but_one.to_string(), "--mem", "64M"]);
    reserve(U2, &["--cpus", "1", "--mem", "64M", "--group", "ghosts"]);
    for _ in 0..6 {
        logins.spin(61005);
    }
    await_violation(&cluster, ["61005", "intrusion", "tell"]);
}

#[test]
#[ignore = "needs root and test accounts"]
fn of_two_users_who_book_one_slot_through_different_collectors_one_gets_it() {
    let cluster = Cluster::start_with(&["--collectors", "3"]);
    for day in 1..=10 {
        let racers = [(U1, "collector-1"), (U2, "collector-2")].map(|(uid, collector)| {
            let mut reserve =
                cluster.command(&["--collector", collector, "reserve", "--for", "1h"]);
            reserve.args(["--at", &format!("+{day}d")]).uid(uid).gid(uid).spawn().unwrap()
        });
        let outputs = racers.map(|racer| racer.wait_with_output().unwrap());
        let [winner, loser] = if outputs[0].status.success() { [0, 1] } else { [1, 0] };
        assert_eq!(text(&outputs[winner].stdout), format!("r{day}\n"), "{outputs:?}");
        let complaint = refused(outputs[loser].clone(), 1);
        assert!(complaint.contains(&format!("u{} has booked node-1", winner + 1)), "{complaint}");
    }
}

#[test]
#[ignore = "needs root and test accounts"]
fn only_the_holder_changes_a_reservation_and_its_group_may_use_it() {
    let cluster = Cluster::start();
    let run = |uid, command: &str| as_user(uid, &cluster, &command.split(' ').collect::<Vec<_>>());
    succeeded(run(U2, "reserve --for 1h --cpus 1 --group lab"));
    succeeded(run(U1, "reserve --for 1h --cpus 1"));
    succeeded(run(U1, "run --reservation r1 true"));
    assert!(refused(run(U2, "submit --reservation r2 -- true"), 1).contains("r2"));
    assert!(refused(run(U1, "reservation release r1"), 1).contains("belongs to u2"));
    assert!(refused(run(U1, "reserve --maintenance --at +2h --for 1h"), 1).contains("admin"));
    succeeded(run(U1, "reservation hand-over r2 u2"));
    succeeded(run(U2, "run --reservation r2 true"));
    assert!(refused(run(U1, "reservation extend r2 1h"), 1).contains("belongs to u2"));
}
