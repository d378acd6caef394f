//! Tests of correcting what an attempt was charged, when its end was committed late.

use anthill_protocol::rpc::request::DrainState;

use super::*;
use crate::jobs::settlement::MAX_UNSETTLED;

const DAY: u64 = 24 * HOUR;

/// A cluster in which a job of four CPUs has just started.
fn running(requeue: bool, corrects: bool) -> (TestCluster, JobId) {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    if corrects {
        cluster.apply(Event::Settle(Vec::new())).unwrap();
    }
    let job = cluster.submit(Resources { requeue: Some(requeue), ..cpus(4) });
    cluster.schedule();
    (cluster, job)
}

/// The user's and the account's fair-share usage after ten days.
fn used(cluster: &TestCluster) -> [f64; 2] {
    let view = cluster.scheduler.rules_view(&user("root"), hour(240));
    [view.users["u1"].decayed_cpu_seconds, view.accounts["default"].decayed_cpu_seconds]
}

/// The usage of the same job if its end is committed at once, after `seconds`.
fn used_if_it_ran(seconds: u64) -> [f64; 2] {
    let (mut cluster, job) = running(false, false);
    cluster.second = seconds;
    cluster.end(job);
    used(&cluster)
}

fn mark_down(cluster: &mut TestCluster) {
    let down = DrainState { is_down: true, reason: "dead".into() };
    cluster.apply(Event::SetDrainState(name("a"), Some(down))).unwrap();
}

#[test]
fn a_lost_attempt_is_charged_for_as_long_as_history_says_that_it_ran() {
    for requeue in [false, true] {
        let (mut cluster, job) = running(requeue, true);
        cluster.second = 3 * DAY;
        mark_down(&mut cluster);
        assert_eq!(cluster.scheduler.unsettled_attempts(), Some(vec![(job, 0)]));
        for (ran, is_final, is_a_change, charged) in [
            (HOUR, false, true, HOUR),
            (HOUR, false, false, HOUR),
            (9 * DAY, false, true, 3 * DAY),
            (2 * HOUR, true, true, 2 * HOUR),
            (0, true, false, 2 * HOUR),
        ] {
            cluster.second += HOUR;
            let settlement = Settlement { attempt: (job, 0), ran_ms: 1000 * ran as i64, is_final };
            assert_eq!(cluster.scheduler.is_changed_by(&settlement), is_a_change);
            cluster.apply(Event::Settle(vec![settlement])).unwrap();
            assert_eq!(used(&cluster), used_if_it_ran(charged), "{ran} s");
        }
        assert_eq!(cluster.scheduler.unsettled_attempts(), Some(Vec::new()));
    }
}

#[test]
fn an_end_that_is_reported_over_a_minute_late_is_charged_as_the_node_measured_it() {
    for (delay, corrects, charged) in
        [(60, true, HOUR + 60), (61, true, HOUR), (DAY, true, HOUR), (DAY, false, HOUR + DAY)]
    {
        let (mut cluster, job) = running(false, corrects);
        cluster.second = HOUR;
        let end = Outcome { started_at: Some(hour(0)), ..cluster.outcome(JobState::Completed) };
        cluster.second += delay;
        cluster.report_end(&name("a"), job, end);
        assert_eq!(used(&cluster), used_if_it_ran(charged), "{delay} s late");
    }
}

#[test]
fn a_loss_from_before_corrections_began_leaves_no_trace_in_the_state() {
    let (mut cluster, _) = running(false, false);
    mark_down(&mut cluster);
    assert_eq!(cluster.scheduler.unsettled_attempts(), None);
}

#[test]
fn up_to_50_000_charges_await_correction() {
    let (mut first, job) = running(false, true);
    mark_down(&mut first);
    let charge = first.scheduler.unsettled.unwrap().remove(&(job, 0)).unwrap();
    for (earlier, oldest) in [(MAX_UNSETTLED - 1, 0), (MAX_UNSETTLED, 1)] {
        let (mut cluster, _) = running(false, true);
        let charges = (0..earlier).map(|index| ((JobId::new(0), index), charge.clone()));
        cluster.scheduler.unsettled = Some(charges.collect());
        mark_down(&mut cluster);
        let kept = cluster.scheduler.unsettled_attempts().unwrap();
        assert_eq!((kept.len(), kept[0].1), (MAX_UNSETTLED, oldest));
    }
}
