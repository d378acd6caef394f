//! Samples that are dropped because of their age, a collector's disk budget, or a full spool.

use std::fs;

use anthill_protocol::RandomId;
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::{Encoder, Frame, Sample};
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, now, number, succeeded};

use crate::fake_agent::{credentials_in, frames, upload};
use crate::replication::each_alone;

#[test]
fn expired_samples_stay_expired_and_their_rollups_are_repaired() {
    let mut site = EnrolledCluster::new(3, 1);
    let hour = (now() as i64 / 3600 - 4) * 3600;
    let old = frames(hour..hour + 600, &[(metric::LOAD_1.of_node(), 150)]);
    upload(&site.on("c1"), credentials_in(&site.dir("n1")), &old).unwrap();
    let from = hour.to_string();
    let to = (hour + 600).to_string();
    let read = |collector: &Cluster, options: &[&str]| {
        collector.points(&[&["load1", "--from", &from, "--to", &to], options].concat())
    };
    let is_whole = |collector: &Cluster| {
        read(collector, &["--interval", "1s"]).iter().all(|(_, value)| value.is_some())
    };
    eventually("all three have them", || each_alone(&site, is_whole) == [true; 3]);

    site.kill("c3");
    site.on("c1").ok(&["settings", "retention", "2h"]);
    // A restart seals the chunks, which would otherwise take minutes.
    for collector in ["c1", "c2"] {
        site.stop(collector);
        site.start(collector);
    }
    let rolled_up = [(hour, Some(1.5)), (hour + 300, Some(1.5))];
    eventually("they are rolled up", || {
        read(&site.on("c1"), &[]) == rolled_up && !is_whole(&site.on("c1"))
    });

    site.kill("c2");
    fs::remove_dir_all(site.dir("c2").join("data")).unwrap();
    for collector in ["c2", "c3"].iter() {
        site.start(collector);
    }
    site.await_health();
    let alone = || {
        each_alone(&site, |collector| (is_whole(collector), read(collector, &["--interval", "5m"])))
    };
    assert_eq!(alone()[..2], vec![(false, rolled_up.to_vec()); 2]);
    eventually("the one that was away has let them go too", || !is_whole(&site.on("c3")));
    assert_eq!(alone(), vec![(false, rolled_up.to_vec()); 3]);

    // A restored collector also knows that this period has only rollups.
    site.on("c1").ok(&["backup", "backup"]);
    succeeded(site.enrolling("c4", &["restore", "backup", "--name", "c4", "--drill"]));
    site.start("c4");
    site.await_status("c4", "it has a quorum", |status| status["quorum"] == true);
    eventually("it shows the rollups", || read(&site.on("c4"), &[]) == rolled_up);
}

/// Returns five minutes of random samples, which take about 750 kB however they are compressed.
fn noise(from: i64) -> Vec<Frame> {
    let mut encoder = Encoder::new(RandomId::generate());
    let frames = (from..from + 300).map(|second| {
        let values = (0..300).map(|n| (metric::LOAD_5.labelled("n", n), fastrand::i64(..)));
        encoder.encode(Sample { second, clock_ms: 1000 * second, values: values.collect() })
    });
    frames.collect()
}

#[test]
fn a_collector_keeps_to_its_disk_budget() {
    let mut site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let hours = [6, 5, 4, 3].map(|ago| (now() as i64 / 3600 - ago) * 3600);
    for hour in hours {
        upload(&c1, credentials_in(&site.dir("n1")), &noise(hour)).unwrap();
    }
    site.stop("c1");
    site.configure("c1", "[collector]\ndisk_budget = \"2500K\"\n");
    site.start("c1");
    site.await_status("c1", "it is within its budget", |status| {
        let collector = &status["collectors"][0];
        collector["disk_budget_bytes"] == 2_560_000
            && number(&collector["disk_bytes"]) <= 2_560_000.0
    });
    let points = |hour: i64| {
        let points = c1.points(&[
            "samples",
            "--from",
            &hour.to_string(),
            "--to",
            &(hour + 300).to_string(),
            "--interval",
            "1s",
        ]);
        points.into_iter().filter_map(|(_, count)| count).collect::<Vec<f64>>()
    };
    assert_eq!((points(hours[0]), points(hours[3])), (vec![299.0], vec![1.0; 299]));
}

#[test]
fn what_a_full_spool_drops_is_counted_and_shown() {
    let mut site = EnrolledCluster::new(1, 1);
    for machine in ["n1", "c1"].iter() {
        site.stop(machine);
    }
    let starts = [3, 2].map(|ago| now() as i64 - 300 * ago);
    for (number, start) in (1000..).zip(starts) {
        let mut chunk = Vec::new();
        for frame in noise(start).iter() {
            disk::put_record(&mut chunk, &codec::encode_compact(frame));
        }
        fs::write(site.dir("n1").join(format!("spool/{number:012}")), chunk).unwrap();
    }
    site.configure("n1", "[agent]\nspool_size = \"1M\"\n");
    site.start("n1");
    eventually("the loss is logged", || site.log("n1").contains("samples have been lost"));
    site.start("c1");
    site.await_health();

    let c1 = site.on("c1");
    assert_eq!(site.status("c1")["nodes"][0]["lost_samples"], 300);
    let header = format!("Authorization: Bearer {}", c1.ok(&["token"]).trim());
    assert!(c1.http("GET /", &header).1.contains("amiss\">300<"));
    assert_eq!(c1.missing_samples("n1", &starts.map(|start| start + 100)), [starts[0] + 100]);
}
