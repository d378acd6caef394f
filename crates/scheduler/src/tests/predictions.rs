//! Predicted run times: how they are learned, what they change, and what they cannot win.

use anthill_protocol::api::priority::PriorityQuery;
use anthill_protocol::config::rules::QueuePolicy;
use anthill_protocol::encoding::codec;

use super::*;

impl TestCluster {
    /// Runs jobs that each have a limit of 1,000 s, one after another.
    pub(super) fn make_history(&mut self, who: &str, jobs: usize, run_seconds: u64) {
        for _ in 0..jobs {
            let job = self.submit_by(who, lasting(1, 1000));
            assert!(self.schedule().contains(&job));
            self.second += run_seconds;
            self.end(job);
        }
    }

    fn submit_by(&mut self, who: &str, resources: Resources) -> JobId {
        self.try_submit(who, spec(resources)).unwrap()
    }

    /// Returns the seconds by which the queue would size a job of one CPU.
    fn predicted_seconds(&mut self, who: &str, time_seconds: Option<u64>) -> f64 {
        let job = self.submit_by(who, Resources { time_seconds, ..cpus(1) });
        let query = PriorityQuery { jobs: vec![job], ..PriorityQuery::default() };
        let listed = self.scheduler.priorities(&query, |_| true, self.now());
        self.act(JobAction::Cancel, job);
        (-listed[0].terms.size).exp2().round()
    }
}

#[test]
fn run_times_are_predicted_once_20_jobs_have_ended_and_a_run_counts_as_at_least_10_s() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.make_history("u1", 19, 100);
    assert_eq!(cluster.predicted_seconds("u1", Some(1000)), 1000.0);
    cluster.make_history("u1", 1, 100);
    assert_eq!(cluster.predicted_seconds("u1", Some(1000)), 110.0);
    for (run_seconds, predicted) in [(11, 11.0), (10, 10.0), (0, 10.0), (1000, 1000.0)] {
        cluster.make_history("u1", 100, run_seconds);
        assert_eq!(cluster.predicted_seconds("u1", Some(1000)), predicted);
    }
}

#[test]
fn a_job_counts_as_having_used_at_least_a_256th_of_its_time_limit() {
    for (limit_seconds, predicted) in [(2500, 102.0), (2560, 100.0), (365 * 24 * HOUR, 100.0)] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        for _ in 0..100 {
            let job = cluster.submit_by("u1", lasting(1, limit_seconds));
            cluster.schedule();
            cluster.end(job);
        }
        assert_eq!(cluster.predicted_seconds("u1", Some(25_600)), predicted);
    }
}

#[test]
fn each_user_has_a_history_and_a_newcomer_starts_with_the_clusters() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.make_history("u1", 100, 1000);
    cluster.make_history("u2", 100, 100);
    let lost = cluster.submit(lasting(1, 1000));
    cluster.schedule();
    cluster.end_as(lost, JobState::NodeFail);
    cluster.scheduler = codec::decode(&codec::encode(&cluster.scheduler)).unwrap();
    let predicted = ["u1", "u2", "u3"].map(|who| cluster.predicted_seconds(who, Some(2000)));
    assert_eq!(predicted, [2000.0, 200.0, 200.0]);
    assert_eq!(cluster.predicted_seconds("u2", None), (7 * 24 * HOUR) as f64);
}

#[test]
fn a_prediction_orders_the_queue_but_backfill_goes_by_the_time_limit() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let policy = QueuePolicy { fair_share_weight: 0.0, ..QueuePolicy::default() };
    cluster.change_rules(RuleChange::Policy(policy));
    cluster.make_history("u1", 40, 1000);
    cluster.make_history("u2", 40, 10);
    cluster.submit_by("u3", timed(1, 2));
    cluster.schedule();
    cluster.submit_by("u3", Resources { priority: 100, ..timed(4, 1) });
    let [_, quick, _] = [("u1", 1), ("u2", 2), ("u2", 3)]
        .map(|(who, hours)| cluster.submit_by(who, timed(2, hours)));
    cluster.submit_by("u2", timed(1, 3));
    assert_eq!(cluster.schedule(), [quick]);
    assert_eq!(
        cluster.scheduler.jobs()[&quick].ends_at_ms() as u64,
        (cluster.second + 2 * HOUR) * 1000
    );
}

#[test]
fn a_user_who_holds_half_of_the_cluster_is_judged_by_time_limits() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.make_history("u1", 100, 10);
    for predicted in [10.0, 1000.0] {
        cluster.submit(timed(1, 1));
        cluster.schedule();
        assert_eq!(cluster.predicted_seconds("u1", Some(1000)), predicted);
    }
}

/// Returns a cluster with one free CPU, on which an overdue job waits for the whole node. Also
/// returns a second overdue job, of u3, that can be backfilled.
fn overloaded(running_limit: Option<u64>) -> (TestCluster, JobId) {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.submit(Resources { time_seconds: running_limit, ..cpus(3) });
    cluster.schedule();
    cluster.submit_by("u2", timed(4, 1));
    let overdue = cluster.submit_by("u3", timed(1, 5));
    cluster.second = 48 * HOUR;
    (cluster, overdue)
}

#[test]
fn a_job_of_up_to_15_minutes_is_backfilled_before_overdue_ones() {
    for (seconds, priority, is_first) in [(900, 0, true), (901, 0, false), (900, -1, false)] {
        let (mut cluster, overdue) = overloaded(Some(60 * HOUR));
        let short = cluster.submit_by("u4", Resources { priority, ..lasting(1, seconds) });
        let first = if is_first { short } else { overdue };
        assert_eq!(cluster.estimates()[&first], cluster.now());
        assert_eq!(cluster.schedule(), [first]);
    }
}

#[test]
fn a_short_job_passes_no_overdue_one_that_is_at_the_top_or_that_could_wait_for_ever() {
    let (mut cluster, overdue) = overloaded(Some(60 * HOUR));
    cluster.submit_by("u3", lasting(1, 60));
    cluster.act(JobAction::Top, overdue);
    assert_eq!(cluster.schedule(), [overdue]);

    let (mut cluster, _) = overloaded(None);
    cluster.join("b", Inventory { offered_cpus: 1, ..inventory(1) });
    cluster.submit_by("u4", lasting(1, 60));
    let started = cluster.schedule().into_iter().map(|job| cluster.record(job).user.name);
    assert_eq!(Vec::from_iter(started), ["u3"]);
}

#[test]
fn only_the_first_1000_short_jobs_may_pass_an_overdue_one() {
    for (too_wide, is_first) in [(999, true), (1000, false)] {
        let (mut cluster, overdue) = overloaded(Some(60 * HOUR));
        let array = Some(format!("1-{too_wide}").parse().unwrap());
        cluster.try_submit("u4", JobSpec { array, ..spec(lasting(2, 10)) }).unwrap();
        let short = cluster.submit_by("u4", lasting(1, 900));
        assert_eq!(cluster.schedule(), [if is_first { short } else { overdue }]);
    }
}

#[test]
fn users_who_game_their_predictions_starve_nobody() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let cheats = ["c1", "c2", "c3", "c4"];
    for who in cheats {
        cluster.make_history(who, 30, 0);
    }
    cluster.make_history("u1", 60, 1000);
    let since = cluster.second;
    let victims =
        [6, 1, 5, 2].map(|count| Resources { time_seconds: Some(4 * HOUR), ..tasks(count, None) });
    let victims = victims.map(|job| cluster.submit(job));
    // Each cheat has long jobs waiting at all times, and trivial ones to keep its prediction short.
    while victims.iter().any(|&job| cluster.state(job) == JobState::Pending) {
        assert!(cluster.second - since <= (48 + 4 * 4) * HOUR);
        for who in cheats {
            for _ in 0..2 {
                cluster.submit_by(who, timed(1, 3));
            }
            for _ in 0..4 {
                cluster.submit_by(who, Resources { shares_cpus: true, ..timed(1, 1000) });
            }
        }
        cluster.schedule();
        for job in cluster.allocated_jobs() {
            if cluster.record(job).resources.shares_cpus {
                cluster.end(job);
            }
        }
        cluster.second += HOUR;
        for job in cluster.allocated_jobs() {
            if cluster.scheduler.jobs()[&job].ends_at_ms() <= cluster.now().as_millisecond() {
                cluster.end(job);
            }
        }
    }
    assert!(cluster.second - since >= 48 * HOUR, "the cheats were ahead until then");
}
