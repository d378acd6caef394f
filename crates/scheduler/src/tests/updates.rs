//! Changing, suspending and reordering jobs.

use anthill_protocol::config::budget::Budget;
use anthill_protocol::config::rules::{Account, Limits};
use anthill_protocol::job::change::{JobChange, TimeChange};
use anthill_protocol::job::choices::NodeRange;
use anthill_protocol::job::resources::Dependency;

use super::*;

fn time(change: TimeChange) -> JobChange {
    JobChange { time: Some(change), ..JobChange::default() }
}

fn after(list: &str) -> JobChange {
    JobChange {
        after: Some(Dependency::parse_list(list).unwrap_or_default()),
        ..Default::default()
    }
}

impl TestCluster {
    /// Applies an update, and returns its warnings. A refused update must change nothing.
    pub(super) fn update(
        &mut self,
        who: &str,
        job: JobId,
        change: JobChange,
    ) -> Result<Vec<String>, String> {
        let before = self.scheduler.clone();
        let is_admin = who == "root";
        let update =
            JobUpdate::new(RandomId(self.log.len() as u64), user(who), job, change.clone());
        if let Err(refusal) = self.apply(Event::UpdateJob(JobUpdate { is_admin, ..update }.into()))
        {
            assert_eq!(self.scheduler, before);
            return Err(refusal.to_string());
        }
        Ok(self.scheduler.update_warnings(job, &change, is_admin, self.now()))
    }

    #[track_caller]
    fn refuses(&mut self, who: &str, job: JobId, change: JobChange, cause: &str) {
        let refusal = self.update(who, job, change).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }

    fn submit_array(&mut self, indexes: &str, resources: Resources) -> JobId {
        self.try_submit("u1", JobSpec { array: indexes.parse().ok(), ..spec(resources) }).unwrap()
    }

    fn limit_of(&self, job: JobId) -> Option<u64> {
        self.record(job).resources.time_seconds
    }
}

#[test]
fn an_update_is_refused_whatever_a_submission_would_be() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let short = Partition { max_time_seconds: Some(HOUR), ..Partition::default() };
    cluster.change_rules(RuleChange::Partition("short".into(), Some(short)));
    let others = Account { users: ["u2".into()].into(), ..Account::default() };
    cluster.change_rules(RuleChange::Account("others".into(), Some(others)));
    let job = cluster.submit(timed(1, 2));
    let to_short = JobChange { partition: Some("short".into()), ..JobChange::default() };
    let no_change = JobChange::default;
    let refused = [
        (to_short.clone(), "at most 1h"),
        (JobChange { time: Some(TimeChange::Unlimited), ..to_short.clone() }, "at most 1h"),
        (JobChange { account: Some("others".into()), ..no_change() }, "has no account"),
        (JobChange { cpus: Some((5, None)), ..no_change() }, "needs 5 CPUs"),
        (JobChange { nodes: Some(NodeRange::exactly(0)), ..no_change() }, "task"),
        (JobChange { name: Some("n".repeat(257)), ..no_change() }, "name is over"),
        (JobChange { throttle: Some(1), ..no_change() }, "not an array"),
    ];
    for (change, cause) in refused {
        cluster.refuses("u1", job, change, cause);
    }
    cluster
        .update("u1", job, JobChange { time: Some(TimeChange::Shorten(HOUR)), ..to_short })
        .unwrap();
    assert_eq!(cluster.record(job).resources.partition, "short");
    cluster.schedule();
    cluster.end(job);
    cluster.refuses("u1", job, time(TimeChange::Set(1)), "has ended");
}

#[test]
fn a_job_counts_once_against_the_limit_of_the_account_that_it_moves_to() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let at_most = |count| Limits { max_queued: Some(count), ..Limits::default() };
    let small = Account { allowance: at_most(1), ..Account::default() };
    cluster.change_rules(RuleChange::Account("small".into(), Some(small)));
    cluster.change_rules(RuleChange::User("u1".into(), Some(at_most(2))));
    let [first, second] = [(); 2].map(|()| cluster.submit(cpus(1)));
    let to_small = JobChange { account: Some("small".into()), ..JobChange::default() };
    cluster.update("u1", first, to_small.clone()).unwrap();
    cluster.update("u1", first, time(TimeChange::Set(60))).unwrap();
    cluster.refuses("u1", second, to_small.clone(), "at most 1 unfinished job");
    cluster.act(JobAction::Cancel, first);
    cluster.update("u1", second, to_small).unwrap();
    assert_eq!(cluster.scheduler.unfinished_jobs(), 1);
}

#[test]
fn an_update_lifts_neither_a_hold_nor_the_exclusion_of_a_closed_node() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let job = cluster.submit(Resources { not_on: [name("a")].into(), ..cpus(1) });
    let act = |action, id| Event::Act {
        request: RandomId(id),
        jobs: vec![job],
        action,
        by: user("root"),
    };
    cluster.apply(act(JobAction::Hold, 100)).unwrap();
    let change = JobChange { not_on: Some(BTreeSet::new()), ..after("") };
    let update = JobUpdate::new(RandomId(101), user("u1"), job, change);
    let update = JobUpdate { closed_nodes: [name("a")].into(), ..update };
    cluster.apply(Event::UpdateJob(update.into())).unwrap();
    assert!(cluster.schedule().is_empty() && cluster.scheduler.is_held_by_admin(job));
    cluster.apply(act(JobAction::Release, 102)).unwrap();
    cluster.schedule();
    assert_eq!(cluster.layout(job), "b:1");
}

#[test]
fn a_new_output_path_cannot_reach_a_closed_node_through_a_running_task() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let array = cluster.submit_array("1-2%1", cpus(1));
    cluster.schedule();
    let change = JobChange { output: Some("/elsewhere/%a".into()), ..JobChange::default() };
    let update = JobUpdate::new(RandomId(100), user("u1"), array, change);
    let restricted = JobUpdate { closed_nodes: [name("a")].into(), ..update.clone() };
    let refusal = cluster.apply(Event::UpdateJob(restricted.into())).unwrap_err().to_string();
    assert!(refusal.contains("closed to you"), "{refusal}");
    cluster.apply(Event::UpdateJob(update.into())).unwrap();
}

#[test]
fn an_owner_cannot_go_above_the_priority_or_throttle_that_an_admin_set() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let array = cluster.submit_array("1-4", cpus(1));
    let priority = |points: i32| JobChange { priority: Some(points), ..JobChange::default() };
    let throttle = |most: u32| JobChange { throttle: Some(most), ..JobChange::default() };
    cluster.update("root", array.task(2), priority(-3)).unwrap();
    cluster.update("root", array, throttle(2)).unwrap();
    for change in [priority(-4), priority(-3), throttle(1), throttle(2)] {
        cluster.update("u1", array, change).unwrap();
    }
    for change in [priority(-2), throttle(3), throttle(0)] {
        cluster.refuses("u1", array, change, "only an admin");
    }
    cluster.update("u1", array.task(1), priority(0)).unwrap();
    cluster.update("root", array, JobChange { throttle: Some(0), ..priority(0) }).unwrap();
    cluster.update("u1", array, JobChange { throttle: Some(4), ..priority(0) }).unwrap();
}

#[test]
fn a_plan_from_before_an_update_does_not_start_the_job_at_its_old_size() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(1));
    let stale = cluster.scheduler.plan(&cluster.live, cluster.now());
    cluster.update("u1", job, JobChange { tasks: Some(3), ..JobChange::default() }).unwrap();
    cluster.apply(Event::Plan(stale)).unwrap();
    assert_eq!(cluster.state(job), JobState::Pending);
    cluster.schedule();
    assert_eq!(cluster.layout(job), "a:3");
}

#[test]
fn dependencies_are_replaced_unless_they_would_form_a_cycle() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let first = cluster.submit(cpus(1));
    let array = cluster.submit_array("1-2", cpus(1));
    let last = cluster.submit(cpus(1));
    cluster.update("u1", first, after("2_1")).unwrap();
    cluster.update("u1", array, after("3")).unwrap();
    for list in ["1", "3", "2_2"] {
        cluster.refuses("u1", last, after(list), "wait for itself");
    }
    cluster.refuses("u1", array.task(1), after(""), "update the whole array");
    assert_eq!(cluster.schedule(), [last]);
    cluster.update("u1", first, after("")).unwrap();
    assert_eq!(cluster.schedule(), [first]);
    cluster.end(last);
    assert_eq!(cluster.schedule(), [array.task(1), array.task(2)]);
}

#[test]
fn an_arrays_running_tasks_take_only_what_its_owner_may_give_them() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let array = cluster.submit_array("1-4%1", timed(1, 1));
    cluster.schedule();
    let change = JobChange { throttle: Some(3), ..time(TimeChange::Extend(HOUR)) };
    let warnings = cluster.update("u1", array, change).unwrap();
    assert!(warnings[0].contains("1 running task did not"), "{warnings:?}");
    assert_eq!(cluster.schedule().len(), 2);
    let limits = [array, array.task(1), array.task(4)].map(|job| cluster.limit_of(job));
    assert_eq!(limits, [2, 1, 2].map(|hours| Some(hours * HOUR)));
}

#[test]
fn an_owner_may_shorten_a_running_job_and_only_an_admin_may_extend_it() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let job = cluster.submit(Resources { time_seconds: Some(2 * HOUR), ..tasks(8, None) });
    cluster.schedule();
    let waiting = cluster.submit(cpus(1));
    let expected_hour = |cluster: &TestCluster| cluster.estimates()[&waiting].as_second() / 3600;
    for longer in [TimeChange::Extend(1), TimeChange::Unlimited] {
        cluster.refuses("u1", job, time(longer), "only an admin");
    }
    cluster.refuses("root", job, JobChange { gpus: Some(1), ..Default::default() }, "has started");
    cluster.update("u1", job, time(TimeChange::Set(HOUR))).unwrap();
    assert_eq!(expected_hour(&cluster), 1);

    // A retry must not extend the job a second time.
    let update =
        JobUpdate::new(RandomId(100), user("root"), job, time(TimeChange::Extend(4 * HOUR)));
    let event = Event::UpdateJob(JobUpdate { is_admin: true, ..update }.into());
    cluster.apply(event.clone()).unwrap();
    cluster.apply(event).unwrap();
    assert_eq!(expected_hour(&cluster), 5);
    let sent = cluster.scheduler.jobs()[&job].desired_state().unwrap().time_limit;
    assert_eq!(sent.unwrap().seconds, Some(5 * HOUR));
    assert_eq!(cluster.record(job).events.last().unwrap().label, "root changed time limit by +4h");
}

#[test]
fn only_an_admin_may_give_a_running_job_a_limit_that_its_budget_cannot_cover() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let budget = Some(Budget { cpu_hours: 4.0, ..Budget::default() });
    cluster.change_rules(RuleChange::Account(
        "default".into(),
        Some(Account { budget, ..Account::default() }),
    ));
    let job = cluster.submit(cpus(2));
    cluster.schedule();
    cluster.second = HOUR;
    cluster.refuses("u1", job, time(TimeChange::Set(2 * HOUR + 1)), "cannot cover");
    assert_eq!(cluster.update("u1", job, time(TimeChange::Set(2 * HOUR))), Ok(Vec::new()));
    let warnings = cluster.update("root", job, time(TimeChange::Extend(1))).unwrap();
    assert_eq!(warnings, ["the account default is committed beyond its budget"]);
}

#[test]
fn an_extension_stops_at_a_reservation_unless_that_is_released() {
    for is_released in [false, true] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let job = cluster.submit(timed(4, 1));
        cluster.schedule();
        let booking = cluster.try_reserve("u1", reservation_request(3, 4, None)).unwrap();
        assert_eq!(cluster.update("root", job, time(TimeChange::Set(2 * HOUR))), Ok(Vec::new()));
        let warnings = cluster.update("root", job, time(TimeChange::Set(9 * HOUR))).unwrap();
        assert!(warnings[0].contains(&format!("reservation {booking} of u1")), "{warnings:?}");
        if is_released {
            cluster
                .update_reservation(booking, ReservationUpdate::Release { onward: false })
                .unwrap();
        }
        cluster.second = 3 * HOUR - 7;
        cluster.schedule();
        assert_eq!(cluster.scheduler.jobs()[&job].is_stopping(), !is_released);
    }
}

#[test]
fn a_job_that_an_admin_suspends_lends_its_cpus_until_it_is_resumed() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(4));
    cluster.schedule();
    cluster.act(JobAction::Suspend, job);
    cluster.schedule();
    assert_eq!(cluster.state(job), JobState::Suspended);
    let urgent = cluster.submit(cpus(4));
    assert_eq!(cluster.schedule(), [urgent]);
    cluster.act(JobAction::Resume, job);
    cluster.schedule();
    assert_eq!(cluster.state(job), JobState::Suspended);
    cluster.end(urgent);
    cluster.submit(cpus(4));
    assert!(cluster.schedule().is_empty());
    assert_eq!(cluster.state(job), JobState::Running);
}

#[test]
fn a_job_at_the_top_passes_its_users_other_jobs_and_nobody_elses() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let mut submit = |who| cluster.try_submit(who, spec(cpus(1))).unwrap();
    let [first, others, second, third] = ["u1", "u2", "u1", "u1"].map(&mut submit);
    cluster.act(JobAction::Top, second);
    cluster.act(JobAction::Top, third);
    assert_eq!(cluster.schedule(), [others, third, second, first]);
}

#[test]
fn a_record_keeps_its_last_16_changes() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let job = cluster.submit(cpus(1));
    let mut oldest_after = |seconds| {
        cluster.update("u1", job, time(TimeChange::Set(seconds))).unwrap();
        cluster.record(job).changes[0].label.clone()
    };
    let oldest: Vec<String> = (1..=17).map(&mut oldest_after).collect();
    assert_eq!(oldest[15..], ["u1 changed time limit to 1s", "u1 changed time limit to 2s"]);
}
