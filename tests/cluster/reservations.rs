//! Booking reservations, and starting them on time. Tests with several users are in
//! `reservation_enforcement`.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, current_user_name, eventually, let_seconds_pass, now, number, refused, succeeded,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::receivers::Receiver;

fn next_year() -> i16 {
    Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC).year() + 1
}

#[test]
fn a_reservation_is_booked_changed_and_released_and_a_conflict_suggests_alternatives() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    let year = next_year();
    let at = |time: &str| format!("{year}-03-01T{time}:00Z");
    let book = |time: &str, more: &str| format!("reserve --at {} --for 2h {more}", at(time));
    assert_eq!(cluster.run(&book("14:00", "--on node-1")), "r1");
    assert_eq!(cluster.run(&book("15:00", "--cpus 3")), "r2");
    let clash = format!("{} has booked node-1 from", current_user_name());
    cluster.refuses(&book("15:00", "--nodes 2"), 1, &clash);
    cluster.refuses(&book("15:00", "--cpus 2"), 1, "the nearest free slots start at");
    cluster.refuses(&book("15:00", "--nodes 3"), 1, "it needs 3 nodes");
    cluster.refuses(&book("15:00", "--on node-9"), 1, "node-9");
    cluster.refuses("reserve --at 2020-01-01 --for 1h", 1, "in the past");

    cluster.run("reservation extend r1 1h");
    cluster.run("reservation move r2 --at 11pm --until 1:00 --zone UTC");
    cluster.run("reservation move r2 --at 18:00 --zone UTC");
    cluster.refuses("reservation extend r2 1:30", 2, "1h30m");
    cluster.run("reservation shorten r2 30m");
    cluster.kill_daemons();
    cluster.ok(&["up", "--detach"]);
    let gist = |one: &Value| json!([one["from"], one["until"], one["allocation"][0]["node"]]);
    let all =
        || cluster.json(&["reservations"]).as_array().unwrap().iter().map(gist).collect::<Value>();
    assert_eq!(
        all(),
        json!([[at("14:00"), at("17:00"), "node-1"], [at("18:00"), at("19:30"), "node-2"]])
    );

    let waiting = cluster.submit(&["--reservation", "r1"], "true");
    cluster.refuses("submit --reservation r2 --cpus 4 -- true", 1, "r2");
    cluster.run("reservation release r1");
    assert_eq!(cluster.finished(&waiting)["state"], "cancelled");
    assert_eq!(all().as_array().unwrap().len(), 1);

    // The series conflicts on its second day, and is offered other times on its first.
    let series = |start: &str| {
        format!(
            "reserve --at {start} --for 2h --on node-2 --gpus 0 --repeat daily --times 3 --zone UTC"
        )
    };
    cluster.run(&format!("reserve --at {year}-04-02T10:00:20Z --for 1h --on node-2"));
    let asked = series(&format!("{year}-04-01T10:00Z"));
    let mut refusal = cluster.command(&Vec::from_iter(asked.split(' ')));
    let refusal = refused(refusal.env("TZ", "UTC").output().unwrap(), 1);
    let offers = format!("start at {year}-04-01 08:00 UTC, {year}-04-01 11:01 UTC");
    assert!(refusal.contains(&offers), "{refusal}");
    let first = cluster.run(&series(&format!("{year}-04-01T08:00Z")));
    assert_eq!(cluster.json(&["reservation", "show", &first])["allocation"][0]["cpus"], 4);

    let late = cluster
        .run_slurm(&format!("TZ=UTC sbatch --parsable --begin {year}-03-01T14:00 --wrap true"));
    cluster.await_reason(late.trim(), &format!("waiting until {}", at("14:00")));
    let listed = succeeded(cluster.command(&["jobs"]).env("TZ", "JST-9").output().unwrap());
    assert!(listed.contains(&format!("waiting until {year}-03-01 23:00:00")), "{listed}");
}

#[test]
fn repeats_keep_their_local_time_across_daylight_saving() {
    let cluster = Cluster::start();
    let at = format!("{}-03-20 14:00", next_year());
    let mut reserve = cluster.command(&["reserve", "--at", &at, "--until", "15:30", "--json"]);
    reserve
        .args(["--repeat", "fortnightly", "--times", "2"])
        .env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3");
    let all: Vec<Value> = serde_json::from_str(&succeeded(reserve.output().unwrap())).unwrap();
    let times = all.iter().flat_map(|one| [&one["from"], &one["until"]]);
    assert_eq!(
        times.map(|at| &at.as_str().unwrap()[5..16]).collect::<Vec<_>>(),
        ["03-20T13:00", "03-20T14:30", "04-03T12:00", "04-03T13:30"]
    );
}

#[test]
fn a_reservation_reminds_its_holder_stops_its_jobs_at_the_end_and_is_counted_once() {
    let cluster = Cluster::start();
    let mail = Receiver::mail();
    let config = format!("[mail]\nserver = '{}'\nfrom = 'anthill@example.org'", mail.address);
    cluster.replace("cluster/plugins/site.toml", config);
    cluster.run("submit --hold --mail me -- true");
    cluster.run("policy --reminder 5s");
    cluster.run("reserve --at +9s --for 8s --name lecture");
    let job = cluster
        .submit(&["--reservation", "r1", "--cpus", "4"], "echo $ANTHILL_RESERVATION; sleep 600");
    assert_eq!(cluster.finished(&job)["state"], "timeout");
    assert_eq!(cluster.ok(&["logs", &job]), "r1\n");
    for event in ["starts", "ends"] {
        mail.await_message(&format!("Reservation r1 (lecture) of node-1 {event} at"));
    }
    cluster.await_state("r1", "completed");
    let held = || number(&cluster.json(&["usage"])[0]["cpu_seconds_allocated"]);
    eventually("its 32 CPU-seconds are in the usage", || held() > 31.0);
    assert!(held() < 48.0, "{}", held());
}

#[test]
fn a_release_that_stops_jobs_asks_a_person_and_not_a_script() {
    let cluster = Cluster::start();
    for (options, is_typed, answer, is_released) in [
        ("", true, "\n", false),
        ("", true, " Yes\n", true),
        ("--yes", true, "no\n", true),
        ("", false, "no\n", true),
    ] {
        let id = cluster.run("reserve --for 1h --cpus 1");
        let job = cluster.submit(&["--reservation", &id], "sleep 600");
        cluster.await_state(&job, "running");
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut keyboard = File::from(terminal.master);
        keyboard.write_all(answer.as_bytes()).unwrap();
        let mut release = cluster.command(&["reservation", "release", &id]);
        release.args(options.split_whitespace());
        release.stdin(terminal.slave.try_clone().unwrap()).stderr(terminal.slave);
        if is_typed {
            release.process_group(0);
        }
        assert_eq!(release.status().unwrap().success(), is_released, "{options} {answer:?}");
        if !is_released {
            assert_eq!(cluster.json(&["reservation", "show", &id])["state"], "active");
            cluster.ok(&["reservation", "release", &id]);
        }
        cluster.finished(&job);
    }
}

#[test]
fn maintenance_keeps_long_jobs_and_bookings_off() {
    let cluster = Cluster::start();
    cluster.run("reserve --maintenance --at +1h --for 1h");
    let long = cluster.submit(&["--time", "2h"], "true");
    assert_eq!(cluster.finished(&cluster.submit(&["--time", "30m"], "true"))["state"], "completed");
    eventually("it says why it waits", || {
        cluster.job(&long)["reason"].as_str().is_some_and(|why| why.contains("r1"))
    });
    cluster.refuses("reserve --at +90m --for 5m --cpus 1", 1, "for maintenance");
    cluster.run("reservation release r1");
    assert_eq!(cluster.finished(&long)["state"], "completed");
}

/// Fills the queue, and books a reservation with one job that records its start. Returns the time
/// at which the reservation begins.
fn fill_queue_before_a_reservation(cluster: &Cluster) -> f64 {
    let short = cluster.submit(&["--time", "3s", "--array", "1-500"], "sleep 1");
    cluster.await_state(&format!("{short}_4"), "completed");
    let from = now().ceil() + 16.0;
    let at = Timestamp::from_second(from as i64).unwrap();
    let id = cluster.run(&format!("reserve --at {at} --for 1m"));
    cluster.submit(&["--time", "1h", "--array", "1-100"], "touch long; sleep 600");
    cluster.submit(&["--reservation", &id, "--cpus", "4"], "date +%s.%N >began");
    let done = || cluster.json(&["jobs"]).as_array().unwrap().len();
    let before = done();
    eventually("short jobs go ahead of it", || done() < before - 8);
    assert!(now() < from - 2.0);
    from
}

fn lateness(cluster: &Cluster, from: f64) -> f64 {
    eventually("its job has started", || cluster.read("began").ends_with('\n'));
    assert!(!cluster.path("long").exists());
    let late = cluster.read("began").trim().parse::<f64>().unwrap() - from;
    println!("It started {late:.3} s after the booked time.");
    late
}

#[test]
#[ignore = "needs a quiet machine"]
fn with_a_full_queue_a_reservations_job_starts_on_time() {
    let cluster = Cluster::start();
    let from = fill_queue_before_a_reservation(&cluster);
    assert!((0.0..2.0).contains(&lateness(&cluster, from)));
}

#[test]
#[ignore = "needs a quiet machine"]
fn a_reservations_job_starts_promptly_even_if_the_leader_has_just_died() {
    let mut site = EnrolledCluster::new(3, 1);
    let cluster = site.on("n1");
    let from = fill_queue_before_a_reservation(&cluster);
    let leader = site.leader();
    let_seconds_pass(from - 0.1 - now());
    site.kill(&leader);
    assert!((0.0..7.0).contains(&lateness(&cluster, from)));
}

#[test]
#[ignore = "needs icalendar"]
fn a_calendar_library_reads_the_feed() {
    let cluster = Cluster::start();
    let name = "Größen; a, b \\ ".repeat(8) + "\r\nEND:VEVENT";
    let at = format!("{}-10-20 09:00", next_year());
    let repeat = ["--repeat", "fortnightly", "--times", "2", "--zone", "Europe/Berlin"];
    cluster.ok(&[&["reserve", "--at", &at, "--for", "1h", "--name", &name], &repeat[..]].concat());
    cluster.run("reservation release r2");
    let link = cluster.run("reservations --feed");
    let events = succeeded(cluster.client("icalendar").arg(&link).output().unwrap());
    let summary = format!("{}: {} on node-1", current_user_name(), name.replace("\r\n", "  "));
    assert_eq!(
        serde_json::from_str::<Value>(&events).unwrap(),
        json!([
            ["10-20 09:00", "08:00", summary, "CONFIRMED"],
            ["11-03 09:00", "09:00", summary, "CANCELLED"]
        ])
    );
    let key = format!("Authorization: Bearer {}", link.split_once("key=").unwrap().1);
    assert_eq!(cluster.http("GET /api/v1/jobs", &key).0, 401);
    assert_eq!(cluster.http("GET /reservations.ics?key=wrong", "").0, 401);
}
