//! Thresholds of a few seconds. Their margins are small, so these tests run one at a time.

use anthill_test_support::enrolled::{EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{Cluster, eventually, signal, text};
use nix::sys::signal::Signal;

use super::{both_sides, read_until_closed, sleep};

#[test]
#[ignore = "is timed, so it needs a quiet machine"]
fn the_other_ranks_have_2_s_to_clean_up_after_one_fails() {
    let has_cleaned_up = both_sides([1, 3], |seconds| {
        let cluster = Cluster::start();
        let script = format!(
            r#"if [ $ANTHILL_RANK = 0 ]; then until [ -e ready ]; do sleep 0.1; done; exit 7; fi
            trap 'trap "" TERM; sleep {seconds}; : >cleaned; exit' TERM
            : >ready
            while :; do sleep 0.1; done"#
        );
        // The script outlives the step, so that the rank is not killed by the job's end instead.
        cluster.write("rank.sh", script);
        let job = format!("'{}' run sh rank.sh; echo $? >status; sleep 4", Cluster::binary());
        cluster.finished(&cluster.submit(&["--tasks", "2"], &job));
        assert_eq!(cluster.read("status"), "7\n");
        cluster.path("cleaned").exists()
    });
    assert_eq!(has_cleaned_up, [true, false]);
}

#[test]
#[ignore = "is timed, so it needs a quiet machine"]
fn run_waits_5_s_for_the_jobs_summary() {
    let has_given_up = both_sides([1, 9], |seconds| {
        let cluster = Cluster::start();
        let collector = cluster.pid("collectors");
        let run = cluster.command(&["run", "--time", "1h", "sh", "-c", LONG_JOB]).spawn().unwrap();
        eventually("the job runs", || cluster.path("starts").exists());
        signal(collector, Signal::SIGSTOP);
        cluster.write("go", "");
        sleep(seconds);
        signal(collector, Signal::SIGCONT);
        let output = run.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        text(&output.stderr).contains("has not recorded the job's end yet")
    });
    assert_eq!(has_given_up, [false, true]);
}

#[test]
#[ignore = "is timed, so it needs a quiet machine"]
fn metrics_keep_a_silent_nodes_newest_sample_for_two_and_a_half_seconds() {
    let site = EnrolledCluster::new(1, 1);
    let cluster = site.on("c1");
    let bearer = cluster.bearer();
    let request = format!("GET /metrics HTTP/1.0\r\n{bearer}\r\n\r\n");
    let address = cluster.address();
    let has_sample = || read_until_closed(&address, request.as_bytes()).contains("load1{");
    eventually("the node has a sample", has_sample);
    // The newest sample is up to a second old when the agent stops.
    site.signal("n1", Signal::SIGSTOP);
    sleep(1);
    let early = has_sample();
    sleep(2);
    let late = has_sample();
    site.signal("n1", Signal::SIGCONT);
    assert_eq!([early, late], [true, false]);
}
