//! Tests of job limits applied to reservations, of jobs with no time limit, and of maintenance.

use anthill_protocol::config::rules::{Account, EVERYONE, Limits};
use anthill_protocol::encoding::codec;
use anthill_protocol::reservation::ReservationState;

use super::*;
use crate::reservations::limits::MIN_GAP_SECONDS;

const DAY: u64 = 24 * HOUR;

fn seconds(from: u64, until: u64) -> ReservationRequest {
    let at = |second| Timestamp::from_second(second as i64).unwrap();
    ReservationRequest {
        periods: vec![(at(from), at(until))],
        ..reservation_request(0, 0, Some(1))
    }
}

fn maintenance(from_hour: u64, until_hour: u64) -> ReservationRequest {
    ReservationRequest { is_maintenance: true, ..reservation_request(from_hour, until_hour, None) }
}

fn at_most(cpus: u32) -> Limits {
    Limits { max_cpus: Some(cpus), ..Limits::default() }
}

fn hand_over(to: &str) -> ReservationUpdate {
    ReservationUpdate::HandOver { to: user(to), onward: false }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, String>, cause: &str) {
    let refusal = result.unwrap_err();
    assert!(refusal.contains(cause), "{refusal}");
}

impl TestCluster {
    fn limit_everyone(&mut self, limits: Limits) {
        self.change_rules(RuleChange::User(EVERYONE.into(), Some(limits)));
    }

    fn limit_time_to_an_hour(&mut self) {
        let partition = Partition { max_time_seconds: Some(HOUR), ..Partition::default() };
        self.change_rules(RuleChange::Partition("default".into(), Some(partition)));
    }

    /// Returns the job's deadline in seconds, and the reservation that causes it.
    fn deadline(&self, job: JobId) -> Option<(u64, JobId)> {
        let deadline = self.scheduler.jobs()[&job].deadline()?;
        Some((deadline.at().as_second() as u64, deadline.reservation))
    }

    fn displaced_by(&self, id: JobId) -> Vec<String> {
        self.scheduler.reservations()[&id].displaced.iter().map(ToString::to_string).collect()
    }
}

#[test]
fn by_default_a_user_may_book_a_week_and_180_days_ahead_and_an_admin_more() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    assert_refused(cluster.try_reserve("u1", seconds(0, 7 * DAY + 1)), "may last at most 7d");
    let week = cluster.try_reserve("u1", seconds(0, 7 * DAY)).unwrap();
    assert_refused(
        cluster.update_reservation(week, ReservationUpdate::Stretch(1)),
        "may last at most 7d",
    );
    let starting = |second| seconds(second, second + 60);
    assert_refused(cluster.try_reserve("u1", starting(180 * DAY + 1)), "at most 180d ahead");
    let distant = cluster.try_reserve("u1", starting(180 * DAY)).unwrap();
    let later =
        ReservationUpdate::Move { from: Some(hour(181 * 24)), until: None, on: BTreeSet::new() };
    assert_refused(cluster.update_reservation(distant, later), "at most 180d ahead");
    cluster.try_reserve("root", seconds(200 * DAY, 500 * DAY)).unwrap();
}

#[test]
fn a_reservation_is_no_larger_than_its_partition_lets_a_job_be() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let small = Partition { max_nodes: Some(1), max_cpus: Some(3), ..Partition::default() };
    cluster.change_rules(RuleChange::Partition("default".into(), Some(small)));
    assert_refused(cluster.try_reserve("u1", reservation_request(1, 2, None)), "at most 3 CPUs");
    let mut wide = reservation_request(1, 2, Some(1));
    wide.extent.nodes = Some(2);
    assert_refused(cluster.try_reserve("u1", wide), "at most 1 node");

    cluster.limit_time_to_an_hour();
    assert_refused(cluster.try_reserve("root", seconds(0, HOUR + 1)), "at most 1h");
    let long = Partition { nodes: [name("b")].into(), ..Partition::default() };
    cluster.change_rules(RuleChange::Partition("long".into(), Some(long)));
    let id = cluster.try_reserve("u1", seconds(0, HOUR + 1)).unwrap();
    assert_eq!(cluster.scheduler.reservations()[&id].view().nodes(), "b");
}

#[test]
fn extending_repeating_or_booking_back_to_back_gets_no_more_time() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.limit_time_to_an_hour();
    let first = cluster.try_reserve("u1", seconds(0, HOUR)).unwrap();
    assert_refused(cluster.update_reservation(first, ReservationUpdate::Stretch(1)), "at most 1h");
    let after = |gap| seconds(HOUR + gap, 2 * HOUR);
    assert_refused(cluster.try_reserve("u1", after(MIN_GAP_SECONDS as u64 - 1)), "count as one");
    cluster.try_reserve("u1", after(MIN_GAP_SECONDS as u64)).unwrap();
    let periods = vec![(hour(5), hour(6)), (hour(6), hour(7))];
    assert_refused(
        cluster.try_reserve("u1", ReservationRequest { periods, ..ReservationRequest::default() }),
        "count as one",
    );

    // Extending a chain as its first part ends does not evade the limit, but starting a new chain
    // is allowed.
    cluster.try_reserve("u2", seconds(0, HOUR / 2)).unwrap();
    let second = cluster.try_reserve("u2", seconds(HOUR / 2, HOUR)).unwrap();
    cluster.second = HOUR / 2;
    cluster.schedule();
    assert_refused(cluster.try_reserve("u2", seconds(HOUR, HOUR + 60)), "count as one");
    cluster
        .update_reservation_as("u2", second, ReservationUpdate::Release { onward: false })
        .unwrap();
    cluster.try_reserve("u2", seconds(HOUR / 2, HOUR / 2 + HOUR)).unwrap();
}

#[test]
fn reservations_at_one_time_add_up_toward_each_limit() {
    let none = Limits::default();
    let limits = [
        (at_most(2), "2 CPUs"),
        (Limits { max_gpus: Some(2), ..none }, "2 GPUs"),
        (Limits { max_jobs: Some(2), ..none }, "2 running jobs"),
        (Limits { max_queued: Some(2), ..none }, "2 unfinished jobs"),
    ];
    for (allowance, limit) in limits {
        for users in [["u1", "u1", "u1"], ["u1", "u2", "u3"]] {
            let mut cluster = TestCluster::with_nodes(&["a", "b"]);
            if users[0] == users[1] {
                cluster.limit_everyone(allowance);
            } else {
                let account = Account { allowance, ..Account::default() };
                cluster.change_rules(RuleChange::Account("default".into(), Some(account)));
            }
            let mut book = |who, from, until| {
                let mut wanted = reservation_request(from, until, Some(1));
                wanted.extent.gpus = Some(1);
                cluster.try_reserve(who, wanted)
            };
            book(users[0], 2, 4).and(book(users[1], 3, 5)).unwrap();
            assert_refused(book(users[2], 1, 6), &format!("may have at most {limit} at once"));
            assert_eq!(book(users[2], 4, 6).is_ok(), allowance.max_queued.is_none());
        }
    }
}

#[test]
fn jobs_outside_a_reservation_and_the_reservation_share_one_limit() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.limit_everyone(at_most(1));
    let running = cluster.submit(timed(1, 2));
    cluster.schedule();
    assert_refused(
        cluster.try_reserve("u1", reservation_request(1, 3, Some(1))),
        "at most 1 CPU at once",
    );
    let held = cluster.try_reserve("u1", reservation_request(2, 3, Some(1))).unwrap();
    cluster.end(running);
    let overlapping = cluster.submit(timed(1, 3));
    assert_eq!(cluster.schedule(), []);
    assert!(cluster.reason(overlapping).contains("r1 it would exceed a limit of 1 CPU"));

    let unlimited = cluster.submit(cpus(1));
    let inside = cluster.submit(within(held, cpus(1)));
    assert_eq!(cluster.schedule(), [unlimited]);
    assert_eq!(cluster.deadline(unlimited), Some((2 * HOUR - 7, held)));
    cluster.second = 2 * HOUR - 7;
    cluster.schedule();
    cluster.end_as(unlimited, JobState::Cancelled);
    cluster.second = 2 * HOUR;
    assert_eq!(cluster.schedule(), [inside]);
}

#[test]
fn a_hand_over_frees_nothing_for_the_giver_and_takes_nobody_past_their_limits() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.limit_everyone(at_most(1));
    let [first, second] = ["u1", "u2"]
        .map(|who| cluster.try_reserve(who, reservation_request(0, 1, Some(1))).unwrap());
    assert_refused(cluster.update_reservation(first, hand_over("u2")), "u2 may have at most 1 CPU");
    cluster.update_reservation(first, hand_over("u3")).unwrap();
    assert_refused(
        cluster.try_reserve("u1", reservation_request(0, 1, Some(1))),
        "u1 may have at most 1 CPU",
    );
    assert_refused(
        cluster.update_reservation_as("u2", second, hand_over("u3")),
        "u3 may have at most 1 CPU",
    );
    let recipients = cluster.try_submit("u3", spec(timed(1, 1))).unwrap();
    assert_eq!(cluster.schedule(), [recipients], "a gift holds up none of their own jobs");
}

#[test]
fn a_handed_over_reservation_counts_against_its_new_holder_only_once_extended() {
    for from_hour in [0, 1] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        cluster.limit_everyone(Limits {
            max_queued: Some(1),
            max_reservations: Some(1),
            ..at_most(1)
        });
        let handed_over =
            cluster.try_reserve("u1", reservation_request(from_hour, 3, Some(1))).unwrap();
        cluster.update_reservation(handed_over, hand_over("u2")).unwrap();
        cluster.second = HOUR;
        cluster.schedule();
        cluster.second = 2 * HOUR;
        let usage_of = |cluster: &TestCluster, who: &str| {
            let view = cluster.scheduler.rules_view(&user("root"), cluster.now());
            view.users
                .get(who)
                .map_or((0, false), |it| (it.held.queued, it.decayed_cpu_seconds > 0.0))
        };
        assert_eq!([usage_of(&cluster, "u1"), usage_of(&cluster, "u2")], [(1, true), (0, false)]);

        let own = cluster.try_reserve("u2", reservation_request(2, 3, Some(1))).unwrap();
        assert_refused(
            cluster.update_reservation_as("u2", handed_over, ReservationUpdate::Stretch(60)),
            "u2 may have at most",
        );
        cluster
            .update_reservation_as("u2", own, ReservationUpdate::Release { onward: false })
            .unwrap();
        cluster.update_reservation_as("u2", handed_over, ReservationUpdate::Stretch(60)).unwrap();
        assert_eq!(usage_of(&cluster, "u1").0, 0);
    }
}

#[test]
fn a_handed_over_reservation_is_recorded_as_its_bookers_until_the_new_holder_accepts_it() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let id = cluster.try_reserve("u1", reservation_request(0, 3, Some(1))).unwrap();
    for (by, to, recorded) in
        [("u1", "u2", "u1"), ("u2", "u3", "u1"), ("u3", "u3", "u3"), ("root", "u2", "u2")]
    {
        cluster.update_reservation_as(by, id, hand_over(to)).unwrap();
        let view = cluster.scheduler.reservations()[&id].view();
        assert_eq!((&*view.holder, cluster.record(id).user), (to, user(recorded)));
        assert_eq!(view.handed_over_by.as_deref(), (recorded != to).then_some(recorded));
    }
    cluster.update_reservation_as("u2", id, hand_over("u4")).unwrap();
    cluster.update_reservation_as("u4", id, ReservationUpdate::Release { onward: false }).unwrap();
    assert_eq!(cluster.record(id).user, user("u2"));
}

#[test]
fn jobs_inside_reservations_are_held_to_their_own_users_limits() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.limit_time_to_an_hour();
    let own = Partition { users: ["u1".into()].into(), ..Partition::default() };
    cluster.change_rules(RuleChange::Partition("long".into(), Some(own)));
    cluster.change_rules(RuleChange::User(
        "u2".into(),
        Some(Limits { max_queued: Some(2), ..at_most(1) }),
    ));
    let shared =
        ReservationRequest { users: ["u2".into()].into(), ..reservation_request(0, 5, None) };
    let held = cluster.try_reserve("u1", shared).unwrap();
    let mut submit = |wanted| cluster.try_submit("u2", spec(within(held, wanted)));
    assert_refused(submit(timed(2, 1)), "u2 may have at most 1 CPU");
    assert_refused(submit(cpus(1)), "at most 1h");
    let [first, second] = [(); 2].map(|()| submit(timed(1, 1)).unwrap());
    assert_refused(submit(timed(1, 1)), "2 unfinished jobs");
    assert_eq!(cluster.schedule(), [first]);
    assert_eq!(cluster.reason(second), "waiting because its user has reached the limit of 1 CPU");
}

#[test]
fn a_range_of_nodes_inside_a_reservation_ends_at_what_the_partitions_allow() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c"]);
    let narrow = Partition { max_nodes: Some(2), ..Partition::default() };
    cluster.change_rules(RuleChange::Partition("default".into(), Some(narrow)));
    let own = Partition { users: ["u1".into()].into(), ..Partition::default() };
    cluster.change_rules(RuleChange::Partition("wide".into(), Some(own)));
    let mut shared =
        ReservationRequest { users: ["u2".into()].into(), ..reservation_request(0, 5, Some(1)) };
    shared.extent.nodes = Some(3);
    let held = cluster.try_reserve("u1", shared).unwrap();
    for (who, most) in [("u1", 3), ("u2", 2)] {
        let wanted = within(held, super::choices::on_range(1, 3, cpus(1)));
        let job = cluster.try_submit(who, spec(wanted)).unwrap();
        assert_eq!(cluster.record(job).resources.node_range.unwrap().most, most);
    }
}

#[test]
fn a_job_with_no_limit_starts_if_it_has_an_hour_and_is_told_by_when_it_must_end() {
    for (from, starts) in [(HOUR + 5, false), (HOUR + 6, true), (9 * 365 * DAY, true)] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let whole = ReservationRequest {
            extent: ReservationResources::default(),
            ..seconds(from, from + 60)
        };
        let held = cluster.try_reserve("root", whole).unwrap();
        let job = cluster.submit(cpus(1));
        let mut during_an_upgrade = cluster.scheduler.plan(&cluster.live, cluster.now());
        during_an_upgrade.drop_starts_with_deadlines();
        assert!(during_an_upgrade.is_empty());
        assert_eq!(cluster.schedule() == [job], starts);
        assert_eq!(cluster.deadline(job), starts.then_some((from - 7, held)));
    }
}

#[test]
fn a_deadline_follows_its_reservation_and_no_later_booking_brings_it_forward() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let [first, second] = [10, 20]
        .map(|at| cluster.try_reserve("u1", reservation_request(at, at + 1, None)).unwrap());
    let job = cluster.submit(cpus(1));
    cluster.schedule();
    assert_refused(
        cluster.try_reserve("u2", reservation_request(5, 6, None)),
        "job 1 may run on a until",
    );
    cluster.update_reservation(first, ReservationUpdate::Release { onward: false }).unwrap();
    assert_eq!(cluster.deadline(job), Some((20 * HOUR - 7, second)));
    cluster.update_reservation(second, ReservationUpdate::Release { onward: false }).unwrap();
    assert_eq!(cluster.deadline(job), None);
}

#[test]
fn at_its_deadline_a_job_is_requeued_and_then_waits_for_twice_as_long_a_gap() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let periods = [2, 5, 12].map(|at| (hour(at), hour(at + 1))).into();
    cluster
        .try_reserve("u1", ReservationRequest { periods, ..ReservationRequest::default() })
        .unwrap();
    let job = cluster.submit(cpus(1));
    cluster.schedule();
    for (second, is_stopping) in [(2 * HOUR - 8, false), (2 * HOUR - 7, true)] {
        cluster.second = second;
        cluster.schedule();
        assert_eq!(cluster.scheduler.jobs()[&job].is_stopping(), is_stopping);
    }
    let stopped = Outcome { started_at: Some(hour(0)), ..cluster.outcome(JobState::Cancelled) };
    cluster.report_end(&name("a"), job, stopped);
    assert_eq!(cluster.estimates()[&job], hour(6));
}

#[test]
fn a_job_with_no_limit_takes_the_node_that_leaves_it_most_time() {
    let mut cluster = TestCluster::with_nodes(&["a", "b", "c"]);
    for (node, from) in [("a", 3), ("b", 100)] {
        let mut wanted = reservation_request(from, from + 1, None);
        wanted.extent.on = [name(node)].into();
        cluster.try_reserve("u1", wanted).unwrap();
    }
    let jobs = [(); 3].map(|()| cluster.submit(cpus(4)));
    cluster.schedule();
    assert_eq!(jobs.map(|job| cluster.layout(job)), ["c:1", "b:1", "a:1"]);
}

#[test]
fn maintenance_displaces_jobs_and_reservations_and_lists_them() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let [short, long, unlimited] =
        [timed(1, 3), timed(1, 9), cpus(1)].map(|job| cluster.submit(job));
    cluster.schedule();
    let [before, during, after] =
        [("u2", 3, 5), ("u3", 5, 6), ("u4", 6, 9)].map(|(who, from, until)| {
            cluster.try_reserve(who, reservation_request(from, until, Some(1))).unwrap()
        });
    let id = cluster.try_reserve("root", maintenance(4, 7)).unwrap();
    assert_eq!(
        cluster.displaced_by(id),
        [
            "reservation r3 of u4 is postponed",
            "reservation r2 of u3 is released",
            "reservation r1 of u2 is shortened",
            "job 3 of u1 is preempted if it is still running",
            "job 2 of u1 is preempted if it is still running",
        ]
    );
    let all = cluster.scheduler.reservations();
    assert_eq!([all[&before].until, all[&after].from], [hour(4), hour(7)]);
    assert_eq!(all[&during].state, ReservationState::Released);
    let notified: Vec<JobId> =
        cluster.scheduler.notices(hour(0)).iter().map(|(one, ..)| one.id).collect();
    assert_eq!(notified, [before, during, after]);
    let deadline = Some((4 * HOUR - 7, id));
    assert_eq!(
        [short, long, unlimited].map(|job| cluster.deadline(job)),
        [None, deadline, deadline]
    );

    let later = ReservationUpdate::Move { from: Some(hour(10)), until: None, on: BTreeSet::new() };
    cluster.update_reservation_as("root", id, later).unwrap();
    assert_eq!(
        [long, unlimited].map(|job| cluster.deadline(job)),
        [None, Some((10 * HOUR - 7, id))]
    );
    assert!(!cluster.displaced_by(id).iter().any(|text| text.starts_with("job 2")));

    cluster.try_reserve("root", maintenance(0, 11)).unwrap();
    cluster.end_as(short, JobState::Cancelled);
    assert_eq!(cluster.state(short), JobState::Pending);
}

#[test]
fn entries_of_the_first_release_are_replayed_without_the_new_rules() {
    #[derive(serde::Serialize)]
    enum FirstReleaseEvent {
        Reserve {
            request: RandomId,
            user: User,
            #[serde(rename = "wish")]
            wanted: ReservationRequest,
        },
        Submit {
            request: RandomId,
            user: User,
            spec: Box<JobSpec>,
            failed: [JobId; 0],
        },
    }
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.limit_everyone(at_most(1));
    cluster.limit_time_to_an_hour();
    let mut replay = |entry| cluster.apply(codec::decode(&codec::encode(&entry)).unwrap());
    let reserve = |number, wanted| FirstReleaseEvent::Reserve {
        request: RandomId(number),
        user: user("u1"),
        wanted,
    };
    let held = replay(reserve(100, reservation_request(0, 300 * 24, None))).unwrap().unwrap();
    replay(reserve(101, maintenance(1, 2))).unwrap_err();
    let spec = spec(within(held, cpus(4))).into();
    replay(FirstReleaseEvent::Submit {
        request: RandomId(102),
        user: user("u1"),
        spec,
        failed: [],
    })
    .unwrap();
}

#[test]
fn suspending_ones_own_job_does_not_take_the_urgent_one_past_a_limit() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.add_urgent_partition(Preemption::Suspend);
    cluster.limit_everyone(Limits { max_jobs: Some(2), ..Limits::default() });
    cluster.try_reserve("u1", reservation_request(2, 3, None)).unwrap();
    let on_b = |hours| Resources { on: [name("b")].into(), ..timed(4, hours) };
    cluster.submit(on_b(1));
    cluster.schedule();
    let urgent = cluster.submit(Resources { partition: "urgent".into(), ..on_b(3) });
    assert_eq!([cluster.schedule(), cluster.schedule()], [vec![], vec![urgent]]);
}
