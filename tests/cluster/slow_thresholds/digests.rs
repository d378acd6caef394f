//! The limits of the weekly digest and the monthly report.

use anthill_test_support::enrolled::{EnrolledCluster, free_address};
use anthill_test_support::harness::{eventually, let_seconds_pass, succeeded};

use crate::archives::import;
use crate::assessments::{archive_long_job, introduce};
use crate::privileges::with_token;
use crate::receivers::Receiver;

#[test]
#[ignore = "runs with the other large inputs"]
fn digests_and_monthly_reports_leave_out_the_smallest_rows() {
    let site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    let boss = introduce(&site, "boss", 70_000);
    c1.run("account set lab --managers boss");
    let mut users = 0;
    let mut grow_to = |count: u32| {
        for number in users + 1..=count {
            let name = format!("u{number:02}");
            introduce(&site, &name, 70_000 + number);
            archive_long_job(&c1, number.into(), [&name, "lab", "job"], 10 + number);
        }
        users = count;
        import(&c1);
        eventually("every job is assessed", || {
            c1.json(&["jobs", "--finding", "any"]).as_array().unwrap().len() == count as usize
        });
        let digest = succeeded(with_token(&c1, &boss, "digest"));
        (digest, c1.run("report --month last -o -") + &*c1.run("report --month this -o -"))
    };
    for count in [3, 4] {
        assert_eq!(grow_to(count).0.matches("  Job ").count(), 3);
    }
    assert!(!grow_to(10).0.contains("other user"));
    let digest = grow_to(11).0;
    assert!(digest.contains("u10:") && !digest.contains("u11") && digest.contains("1 other user"));
    assert!(!grow_to(12).1.contains("Left out"));
    assert!(grow_to(13).1.contains("Left out: 1 smaller row."));

    // With the manager there are 17 digests, and the mail server refuses connections.
    grow_to(16);
    std::fs::create_dir_all(site.dir("c1").join("plugins")).unwrap();
    let use_server = |address: &str| {
        c1.replace(
            "c1/plugins/mail.toml",
            format!("[mail]\nserver = '{address}'\nfrom = 'a@example.org'"),
        )
    };
    use_server(&free_address());
    eventually("the setting changes", || {
        c1.output(&["settings", "weekly-digest", "all"]).status.success()
    });
    let digests =
        || c1.json(&["alerts", "--all", "--plugin", "weekly-digest"]).as_array().unwrap().len();
    eventually("16 digests wait", || digests() >= 16);
    let_seconds_pass(5.0);
    assert_eq!(digests(), 16);
    let mail = Receiver::mail();
    use_server(&mail.address);
    eventually("all are sent", || mail.received().len() == 17);
}
