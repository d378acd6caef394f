//! Budgets: what is charged, and what waits, is refused or is stopped.

use anthill_protocol::config::budget::{Budget, BudgetPeriod, BudgetView};
use anthill_protocol::config::rules::Account;
use anthill_protocol::rpc::request::DrainState;

use super::*;

fn once(cpu_hours: f64) -> Budget {
    Budget { cpu_hours, ..Budget::default() }
}

fn daily(cpu_hours: f64) -> Budget {
    Budget { period: BudgetPeriod::Day, ..once(cpu_hours) }
}

fn budget_rule(budget: Option<Budget>) -> RuleChange {
    RuleChange::Account("default".into(), Some(Account { budget, ..Account::default() }))
}

impl TestCluster {
    fn with_budget(budget: Budget) -> Self {
        let mut cluster = Self::with_nodes(&["a", "b"]);
        cluster.change_rules(budget_rule(Some(budget)));
        cluster
    }

    fn budget_view(&self) -> BudgetView {
        self.scheduler.budget_views(self.now()).remove(0)
    }

    /// Returns the CPU-hours that are spent, committed and left.
    fn budget_hours(&self) -> [f64; 3] {
        let view = self.budget_view();
        [view.spent_cpu_hours, view.committed_cpu_hours, view.balance_cpu_hours]
    }

    fn schedule_at_hour(&mut self, count: u64) -> Vec<JobId> {
        self.second = count * HOUR;
        self.schedule()
    }
}

#[test]
fn a_job_waits_until_the_balance_covers_its_whole_time_limit() {
    let mut cluster = TestCluster::with_budget(once(10.0));
    let first = cluster.submit(timed(2, 3));
    let second = cluster.submit(timed(2, 3));
    let too_large = cluster.submit(timed(4, 3));
    assert_eq!(cluster.schedule(), [first]);
    assert!(cluster.reason(second).contains("budget cannot cover"), "{}", cluster.reason(second));
    assert!(cluster.reason(too_large).contains("whole budget"));
    assert_eq!(cluster.budget_hours(), [0.0, 6.0, 4.0]);

    assert_eq!(cluster.schedule_at_hour(2), []);
    assert_eq!(cluster.budget_hours(), [4.0, 2.0, 4.0]);
    assert_eq!(cluster.budget_view().runs_out_at, Some(hour(5)));
    cluster.end(first);
    assert_eq!(cluster.schedule(), [second], "a job may use the balance exactly");
    assert_eq!(cluster.budget_hours(), [4.0, 6.0, 0.0]);

    cluster.change_rules(budget_rule(Some(once(22.0))));
    assert_eq!(cluster.schedule(), [too_large]);
    assert_eq!(cluster.budget_hours(), [4.0, 18.0, 0.0]);
}

#[test]
fn gpus_and_memory_are_charged_by_the_weights_in_force_at_the_time() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(Resources { gpus: 2, memory_bytes: Some(4 * GIB), ..timed(1, 5) });
    cluster.schedule();
    cluster.second = HOUR;
    let weighted = Budget { gpu_weight: 10.0, memory_weight: 0.25, ..once(100.0) };
    cluster.change_rules(budget_rule(Some(weighted)));
    assert_eq!(cluster.budget_hours(), [0.0, 88.0, 12.0]);
    cluster.second = 2 * HOUR;
    cluster.change_rules(budget_rule(Some(once(100.0))));
    cluster.second = 3 * HOUR;
    cluster.end(job);
    assert_eq!(cluster.budget_hours(), [23.0, 0.0, 77.0]);
    cluster.change_rules(budget_rule(None));
    assert_eq!(cluster.scheduler.budget_views(cluster.now()), []);
}

#[test]
fn a_range_of_cpus_and_an_exclusive_job_are_held_to_what_they_would_be_given() {
    let mut cluster = TestCluster::with_budget(once(3.0));
    let exclusive = cluster.submit(Resources { exclusive: true, ..timed(1, 1) });
    let elastic = cluster.submit(Resources { max_cpus: Some(4), ..timed(1, 1) });
    assert_eq!(cluster.schedule(), [elastic]);
    assert_eq!(cluster.record(elastic).cpus_per_task, 3);
    assert!(cluster.reason(exclusive).contains("whole budget"));
}

#[test]
fn a_job_with_no_time_limit_needs_a_second_and_is_stopped_when_the_balance_is_gone() {
    let mut cluster = TestCluster::with_budget(once(1.9 / 3600.0));
    let job = cluster.submit(cpus(2));
    assert_eq!(cluster.schedule(), []);
    cluster.change_rules(budget_rule(Some(once(2.0 / 3600.0))));
    assert_eq!(cluster.schedule(), [job]);
    cluster.change_rules(budget_rule(Some(once(4.0))));

    cluster.second = 2 * HOUR - 1;
    cluster.schedule();
    assert_eq!(cluster.budget_view().runs_out_at, Some(hour(2)));
    assert!(!cluster.scheduler.jobs()[&job].is_stopping());
    cluster.schedule_at_hour(2);
    assert!(cluster.scheduler.jobs()[&job].is_stopping());
    cluster.end_as(job, JobState::Cancelled);
    assert_eq!(cluster.state(job), JobState::Timeout);
    assert_eq!(cluster.record(job).reason.unwrap(), "its account's budget ran out");
    assert_eq!(cluster.budget_hours(), [4.0, 0.0, 0.0]);
}

#[test]
fn a_new_job_leaves_enough_for_those_with_no_time_limit_until_it_ends() {
    let mut cluster = TestCluster::with_budget(once(10.0));
    let untimed = cluster.submit(cpus(1));
    assert_eq!(cluster.schedule(), [untimed]);
    cluster.submit(timed(1, 6));
    let short = cluster.submit(timed(1, 4));
    assert_eq!(cluster.schedule(), [short]);

    let second_untimed = cluster.submit(cpus(1));
    assert_eq!(cluster.estimates()[&second_untimed], hour(2));
    assert_eq!(cluster.schedule_at_hour(1), []);
    assert_eq!(cluster.schedule_at_hour(2), [second_untimed]);
}

#[test]
fn suspensions_requeues_and_repeated_reports_charge_only_the_time_held() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.change_rules(budget_rule(Some(once(100.0))));
    cluster.add_urgent_partition(Preemption::Suspend);
    let job = cluster.submit(timed(4, 5));
    cluster.schedule();
    cluster.second = HOUR;
    let urgent = cluster.submit(Resources { partition: "urgent".into(), ..timed(4, 2) });
    cluster.schedule();
    assert_eq!(cluster.schedule(), [urgent]);
    cluster.second = 3 * HOUR;
    assert_eq!(cluster.budget_hours(), [12.0, 16.0, 72.0]);
    cluster.end(urgent);
    cluster.schedule();
    assert_eq!(cluster.state(job), JobState::Running);

    cluster.second = 4 * HOUR;
    cluster.act(JobAction::Requeue, job);
    let end = (name("a"), cluster.attempt(job), cluster.outcome(JobState::Cancelled));
    cluster.apply(Event::Ended(vec![end.clone()])).unwrap();
    assert_eq!(cluster.budget_hours(), [16.0, 0.0, 84.0]);
    assert_eq!(cluster.schedule_at_hour(5), [job]);
    cluster.second = 6 * HOUR;
    cluster.apply(Event::Ended(vec![end])).unwrap();
    assert_eq!(cluster.budget_hours(), [20.0, 16.0, 64.0]);

    // A new leader may have replayed the log, or loaded a snapshot.
    let mut replayed = TestCluster::default();
    for (second, event) in cluster.log.clone() {
        replayed.second = second;
        replayed.apply(event).unwrap();
    }
    assert_eq!(replayed.scheduler, cluster.scheduler);
    let snapshot = anthill_protocol::encoding::codec::encode(&cluster.scheduler);
    replayed.scheduler = anthill_protocol::encoding::codec::decode(&snapshot).unwrap();
    assert_eq!(replayed.budget_hours(), [20.0, 16.0, 64.0]);
}

#[test]
fn an_end_that_is_reported_late_is_charged_as_measured_or_else_up_to_the_time_limit() {
    let mut cluster = TestCluster::with_budget(once(100.0));
    let measured = cluster.submit(timed(1, 3));
    let lost = cluster.submit(timed(1, 2));
    cluster.schedule();
    cluster.second = 50 * HOUR;
    assert_eq!(cluster.budget_hours(), [5.0, 0.0, 95.0]);
    let outcome = cluster.outcome(JobState::Completed);
    let outcome = Outcome { started_at: Some(hour(7)), ended_at: hour(8), ..outcome };
    cluster.report_end(&cluster.record(measured).nodes()[0], measured, outcome);
    cluster.end_as(lost, JobState::NodeFail);
    assert_eq!(cluster.budget_hours(), [3.0, 0.0, 97.0]);
}

#[test]
fn a_lost_job_is_charged_in_the_end_for_what_history_shows() {
    let mut cluster = TestCluster::with_budget(daily(100.0));
    cluster.apply(Event::Settle(Vec::new())).unwrap();
    cluster.second = 20 * HOUR;
    let lost = cluster.submit(timed(2, 10));
    cluster.schedule();
    cluster.second = 40 * HOUR;
    let node = cluster.record(lost).nodes().remove(0);
    let down = DrainState { is_down: true, reason: String::new() };
    cluster.apply(Event::SetDrainState(node, Some(down))).unwrap();
    assert_eq!(cluster.budget_hours()[0], 12.0);
    for (ran_hours, spent) in [(1, 0.0), (5, 2.0), (5, 2.0), (15, 12.0)] {
        let ran_ms = ran_hours * 3_600_000;
        let settlement = Settlement { attempt: (lost, 0), ran_ms, is_final: false };
        cluster.apply(Event::Settle(vec![settlement])).unwrap();
        assert_eq!(cluster.budget_hours()[0], spent, "after {ran_hours} hours");
    }
}

#[test]
fn a_job_whose_node_reports_its_loss_after_a_reboot_is_charged_for_what_history_shows() {
    let mut cluster = TestCluster::with_budget(once(100.0));
    cluster.apply(Event::Settle(Vec::new())).unwrap();
    let lost = cluster.submit(timed(2, 10));
    cluster.schedule();
    cluster.second = 8 * HOUR;
    let outcome = Outcome { started_at: Some(hour(0)), ..cluster.outcome(JobState::NodeFail) };
    cluster.report_end(&cluster.record(lost).nodes()[0], lost, outcome);
    let settlement = Settlement { attempt: (lost, 0), ran_ms: 3_600_000, is_final: true };
    cluster.apply(Event::Settle(vec![settlement])).unwrap();
    assert_eq!(cluster.budget_hours()[0], 2.0);
}

#[test]
fn a_plan_that_the_balance_no_longer_covers_is_not_carried_out() {
    let mut cluster = TestCluster::with_budget(once(4.0));
    let jobs = [cluster.submit(timed(1, 2)), cluster.submit(timed(1, 2))];
    let plan = cluster.scheduler.plan(&cluster.live, cluster.now());
    assert_eq!(plan.starts.len(), 2);
    cluster.change_rules(budget_rule(Some(once(3.0))));
    cluster.apply(Event::Plan(plan)).unwrap();
    assert_eq!(jobs.map(|job| cluster.state(job)), [JobState::Running, JobState::Pending]);
}

#[test]
fn time_is_charged_to_the_period_in_which_it_is_used() {
    let mut cluster = TestCluster::with_budget(daily(10.0));
    cluster.second = 21 * HOUR;
    let first = cluster.submit(timed(2, 4));
    let second = cluster.submit(timed(2, 4));
    let third = cluster.submit(timed(2, 4));
    assert_eq!(cluster.schedule(), [first]);
    let estimates = cluster.estimates();
    assert_eq!([estimates[&second], estimates[&third]], [hour(24), hour(48)]);
    assert_eq!(cluster.budget_view().renews_at, Some(hour(24)));

    cluster.second = 24 * HOUR - 1;
    assert_eq!(cluster.schedule(), []);
    assert_eq!(cluster.schedule_at_hour(24), [second]);
    cluster.second = 25 * HOUR;
    cluster.end(first);
    assert_eq!(cluster.budget_hours(), [4.0, 6.0, 0.0]);
    cluster.second = 24 * HOUR - 1;
    assert_eq!(cluster.budget_hours()[0], 2.0, "a clock that is behind renews nothing");
}

#[test]
fn an_estimate_allows_for_the_job_that_its_budget_will_stop() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.change_rules(budget_rule(Some(daily(40.0))));
    cluster.change_rules(RuleChange::Account("other".into(), Some(Account::default())));
    cluster.second = 20 * HOUR;
    cluster.submit(cpus(4));
    cluster.schedule();
    let waiting = cluster.submit(Resources { account: "other".into(), ..timed(4, 1) });
    assert_eq!(cluster.estimates()[&waiting], hour(34));
}

#[test]
fn a_reservation_is_charged_once_and_its_jobs_not_at_all() {
    let mut cluster = TestCluster::with_budget(once(10.0));
    let refusal = cluster.try_reserve("u1", reservation_request(1, 4, None)).unwrap_err();
    assert!(refusal.ends_with("needs 12 more CPU-hours, and the balance is 10"), "{refusal}");
    let booking = cluster.try_reserve("u1", reservation_request(1, 3, None)).unwrap();
    assert_eq!(cluster.budget_hours(), [0.0, 8.0, 2.0]);
    let outside = cluster.submit(timed(1, 3));
    let inside = cluster.submit(within(booking, timed(4, 1)));
    assert_eq!(cluster.schedule_at_hour(1), [inside]);

    cluster.second = 2 * HOUR;
    cluster.end(inside);
    assert_eq!(cluster.budget_hours(), [4.0, 4.0, 2.0]);
    let refusal = cluster.update_reservation(booking, ReservationUpdate::Stretch(1801));
    assert!(refusal.unwrap_err().contains("cannot cover the reservation"));
    cluster.update_reservation(booking, ReservationUpdate::Stretch(1800)).unwrap();
    assert_eq!(cluster.budget_hours(), [4.0, 6.0, 0.0]);
    cluster.update_reservation(booking, ReservationUpdate::Release { onward: false }).unwrap();
    assert_eq!(cluster.budget_hours(), [4.0, 0.0, 6.0]);
    assert_eq!(cluster.schedule(), [outside]);
}

#[test]
fn a_reservation_counts_in_each_period_that_it_falls_in() {
    let mut cluster = TestCluster::with_budget(daily(10.0));
    cluster.try_reserve("u1", reservation_request(23, 26, None)).unwrap();
    assert_eq!(cluster.budget_hours(), [0.0, 4.0, 6.0]);
    let refusal = cluster.try_reserve("u1", reservation_request(30, 31, None)).unwrap_err();
    assert!(refusal.contains("in the period from 1970-01-02, and the balance is 2"), "{refusal}");

    cluster.second = 22 * HOUR;
    let reaching = cluster.submit(timed(1, 5));
    assert_eq!(cluster.schedule(), [], "its last three hours would overdraw the next day");
    cluster.act(JobAction::Cancel, reaching);
    let shorter = cluster.submit(timed(1, 4));
    assert_eq!(cluster.schedule(), [shorter]);
}

#[test]
fn a_budget_and_its_weights_must_be_in_range() {
    let mut cluster = TestCluster::default();
    let mut is_accepted = |budget| cluster.apply(Event::Rule(budget_rule(Some(budget)))).is_ok();
    let amounts = [0.0, 1e12, 1.1e12, -1.0, f64::NAN];
    assert_eq!(amounts.map(|hours| is_accepted(once(hours))), [true, true, false, false, false]);
    let weights = [1e6, 1.1e6, -1.0].map(|gpu_weight| Budget { gpu_weight, ..once(1.0) });
    assert_eq!(weights.map(is_accepted), [true, false, false]);
}

#[test]
fn a_manager_who_adds_a_member_does_not_take_over_the_members_jobs() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let managers = ["boss".to_owned()].into();
    let lab = Account { users: ["boss".into()].into(), managers, ..Account::default() };
    cluster.change_rules(RuleChange::Account("lab".into(), Some(lab)));
    let members = |names: &[&str]| {
        let names = names.iter().map(|&name| name.to_owned());
        Event::Rule(RuleChange::Members("lab".into(), names.collect()))
    };
    assert!(cluster.apply(members(&[])).is_err());
    cluster.apply(members(&["boss", "u1"])).unwrap();
    let account_of = |cluster: &mut TestCluster, named: &str| {
        let job = cluster.submit(Resources { account: named.into(), ..cpus(1) });
        cluster.record(job).resources.account.clone()
    };
    assert_eq!([account_of(&mut cluster, ""), account_of(&mut cluster, "lab")], ["default", "lab"]);
    cluster.change_rules(RuleChange::Account(
        "default".into(),
        Some(Account { users: ["root".into()].into(), ..Account::default() }),
    ));
    assert_eq!(account_of(&mut cluster, ""), "lab");
}

#[test]
fn a_manager_must_have_both_the_name_and_the_uid() {
    let mut lab = Account { managers: ["boss".to_owned()].into(), ..Account::default() };
    assert!(!lab.is_managed_by(&user("boss")));
    lab.manager_uids.insert("boss".into(), 1);
    let namesake = User { uid: 2, ..user("boss") };
    assert!(lab.is_managed_by(&user("boss")) && !lab.is_managed_by(&namesake));
}

#[test]
fn an_account_has_at_most_100_managers_and_a_manager_may_list_10_000_members() {
    let mut cluster = TestCluster::default();
    let names = |count: usize| (0..count).map(|number| format!("u{number}")).collect();
    let mut is_accepted = |change| cluster.apply(Event::Rule(change)).is_ok();
    let managed = [100, 101].map(|count| Account { managers: names(count), ..Account::default() });
    let managed = managed.map(|account| RuleChange::Account("default".into(), Some(account)));
    assert_eq!(managed.map(&mut is_accepted), [true, false]);
    let listed = [10_000, 10_001].map(|count| RuleChange::Members("default".into(), names(count)));
    assert_eq!(listed.map(is_accepted), [true, false]);
}
