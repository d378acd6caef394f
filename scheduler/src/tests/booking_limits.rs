//! Reservations against the limits on jobs, jobs with no time limit, and maintenance.

use anthill_protocol::codec;
use anthill_protocol::reservation::ReservationState;
use anthill_protocol::rules::{Account, Allowance, EVERYONE};

use super::*;
use crate::booking_limits::MIN_GAP_SECONDS;

const DAY: u64 = 24 * HOUR;

fn seconds(from: u64, until: u64) -> Wish {
    let at = |second| Timestamp::from_second(second as i64).unwrap();
    Wish { periods: vec![(at(from), at(until))], ..wish(0, 0, Some(1)) }
}

fn maintenance(from_hour: u64, until_hour: u64) -> Wish {
    Wish { is_maintenance: true, ..wish(from_hour, until_hour, None) }
}

fn at_most(cpus: u32) -> Allowance {
    Allowance { max_cpus: Some(cpus), ..Allowance::default() }
}

fn hand_over(to: &str) -> Rebooking {
    Rebooking::HandOver { to: user(to), onward: false }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, String>, cause: &str) {
    let refusal = result.unwrap_err();
    assert!(refusal.contains(cause), "{refusal}");
}

impl Story {
    fn limit_everyone(&mut self, allowance: Allowance) {
        self.rule(Ruling::User(EVERYONE.into(), Some(allowance)));
    }

    fn limit_time_to_an_hour(&mut self) {
        let partition = Partition { max_time_seconds: Some(HOUR), ..Partition::default() };
        self.rule(Ruling::Partition("default".into(), Some(partition)));
    }

    /// In seconds, with the reservation that it is for.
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
    let mut story = Story::with_nodes(&["a"]);
    assert_refused(story.try_reserve("u1", seconds(0, 7 * DAY + 1)), "may last at most 7d");
    let week = story.try_reserve("u1", seconds(0, 7 * DAY)).unwrap();
    assert_refused(story.rebook(week, Rebooking::Stretch(1)), "may last at most 7d");
    let starting = |second| seconds(second, second + 60);
    assert_refused(story.try_reserve("u1", starting(180 * DAY + 1)), "at most 180d ahead");
    let distant = story.try_reserve("u1", starting(180 * DAY)).unwrap();
    let later = Rebooking::Move { from: Some(hour(181 * 24)), until: None, on: BTreeSet::new() };
    assert_refused(story.rebook(distant, later), "at most 180d ahead");
    story.try_reserve("root", seconds(200 * DAY, 500 * DAY)).unwrap();
}

#[test]
fn a_reservation_is_no_larger_than_its_partition_lets_a_job_be() {
    let mut story = Story::with_nodes(&["a", "b"]);
    let small = Partition { max_nodes: Some(1), max_cpus: Some(3), ..Partition::default() };
    story.rule(Ruling::Partition("default".into(), Some(small)));
    assert_refused(story.try_reserve("u1", wish(1, 2, None)), "at most 3 CPUs");
    let mut wide = wish(1, 2, Some(1));
    wide.extent.nodes = Some(2);
    assert_refused(story.try_reserve("u1", wide), "at most 1 node");

    story.limit_time_to_an_hour();
    assert_refused(story.try_reserve("root", seconds(0, HOUR + 1)), "at most 1h");
    let long = Partition { nodes: [name("b")].into(), ..Partition::default() };
    story.rule(Ruling::Partition("long".into(), Some(long)));
    let id = story.try_reserve("u1", seconds(0, HOUR + 1)).unwrap();
    assert_eq!(story.scheduler.reservations()[&id].view().nodes(), "b");
}

#[test]
fn extending_repeating_or_booking_back_to_back_gets_no_more_time() {
    let mut story = Story::with_nodes(&["a"]);
    story.limit_time_to_an_hour();
    let first = story.try_reserve("u1", seconds(0, HOUR)).unwrap();
    assert_refused(story.rebook(first, Rebooking::Stretch(1)), "at most 1h");
    let after = |gap| seconds(HOUR + gap, 2 * HOUR);
    assert_refused(story.try_reserve("u1", after(MIN_GAP_SECONDS as u64 - 1)), "count as one");
    story.try_reserve("u1", after(MIN_GAP_SECONDS as u64)).unwrap();
    let periods = vec![(hour(5), hour(6)), (hour(6), hour(7))];
    assert_refused(story.try_reserve("u1", Wish { periods, ..Wish::default() }), "count as one");

    // Topping a row up as its first part ends is no way round, but starting afresh is fine.
    story.try_reserve("u2", seconds(0, HOUR / 2)).unwrap();
    let second = story.try_reserve("u2", seconds(HOUR / 2, HOUR)).unwrap();
    story.second = HOUR / 2;
    story.schedule();
    assert_refused(story.try_reserve("u2", seconds(HOUR, HOUR + 60)), "count as one");
    story.rebook_as("u2", second, Rebooking::Release { onward: false }).unwrap();
    story.try_reserve("u2", seconds(HOUR / 2, HOUR / 2 + HOUR)).unwrap();
}

#[test]
fn reservations_at_one_time_add_up_toward_each_limit() {
    let none = Allowance::default();
    let limits = [
        (at_most(2), "2 CPUs"),
        (Allowance { max_gpus: Some(2), ..none }, "2 GPUs"),
        (Allowance { max_jobs: Some(2), ..none }, "2 running jobs"),
        (Allowance { max_queued: Some(2), ..none }, "2 unfinished jobs"),
    ];
    for (allowance, limit) in limits {
        for users in [["u1", "u1", "u1"], ["u1", "u2", "u3"]] {
            let mut story = Story::with_nodes(&["a", "b"]);
            if users[0] == users[1] {
                story.limit_everyone(allowance);
            } else {
                let account = Account { allowance, ..Account::default() };
                story.rule(Ruling::Account("default".into(), Some(account)));
            }
            let mut book = |who, from, until| {
                let mut wish = wish(from, until, Some(1));
                wish.extent.gpus = Some(1);
                story.try_reserve(who, wish)
            };
            book(users[0], 2, 4).and(book(users[1], 3, 5)).unwrap();
            assert_refused(book(users[2], 1, 6), &format!("may have at most {limit} at once"));
            assert_eq!(book(users[2], 4, 6).is_ok(), allowance.max_queued.is_none());
        }
    }
}

#[test]
fn jobs_outside_a_reservation_and_the_reservation_share_one_limit() {
    let mut story = Story::with_nodes(&["a"]);
    story.limit_everyone(at_most(1));
    let running = story.submit(timed(1, 2));
    story.schedule();
    assert_refused(story.try_reserve("u1", wish(1, 3, Some(1))), "at most 1 CPU at once");
    let held = story.try_reserve("u1", wish(2, 3, Some(1))).unwrap();
    story.end(running);
    let overlapping = story.submit(timed(1, 3));
    assert_eq!(story.schedule(), []);
    assert!(story.reason(overlapping).contains("r1 it would pass a limit of 1 CPU"));

    let unlimited = story.submit(cpus(1));
    let inside = story.submit(within(held, cpus(1)));
    assert_eq!(story.schedule(), [unlimited]);
    assert_eq!(story.deadline(unlimited), Some((2 * HOUR - 7, held)));
    story.second = 2 * HOUR - 7;
    story.schedule();
    story.end_as(unlimited, JobState::Cancelled);
    story.second = 2 * HOUR;
    assert_eq!(story.schedule(), [inside]);
}

#[test]
fn a_hand_over_frees_nothing_for_the_giver_and_takes_nobody_past_their_limits() {
    let mut story = Story::with_nodes(&["a"]);
    story.limit_everyone(at_most(1));
    let [first, second] =
        ["u1", "u2"].map(|who| story.try_reserve(who, wish(0, 1, Some(1))).unwrap());
    assert_refused(story.rebook(first, hand_over("u2")), "u2 may have at most 1 CPU");
    story.rebook(first, hand_over("u3")).unwrap();
    assert_refused(story.try_reserve("u1", wish(0, 1, Some(1))), "u1 may have at most 1 CPU");
    assert_refused(story.rebook_as("u2", second, hand_over("u3")), "u3 may have at most 1 CPU");
    let recipients = story.try_submit("u3", spec(timed(1, 1))).unwrap();
    assert_eq!(story.schedule(), [recipients], "a gift holds up none of their own jobs");
}

#[test]
fn a_gift_uses_up_nothing_of_its_holders_until_they_extend_it() {
    for from_hour in [0, 1] {
        let mut story = Story::with_nodes(&["a"]);
        story.limit_everyone(Allowance {
            max_queued: Some(1),
            max_reservations: Some(1),
            ..at_most(1)
        });
        let gift = story.try_reserve("u1", wish(from_hour, 3, Some(1))).unwrap();
        story.rebook(gift, hand_over("u2")).unwrap();
        story.second = HOUR;
        story.schedule();
        story.second = 2 * HOUR;
        let standing = |story: &Story, who: &str| {
            let view = story.scheduler.rules_view(&user("root"), story.now());
            view.users
                .get(who)
                .map_or((0, false), |it| (it.held.queued, it.decayed_cpu_seconds > 0.0))
        };
        assert_eq!([standing(&story, "u1"), standing(&story, "u2")], [(1, true), (0, false)]);

        let own = story.try_reserve("u2", wish(2, 3, Some(1))).unwrap();
        assert_refused(story.rebook_as("u2", gift, Rebooking::Stretch(60)), "u2 may have at most");
        story.rebook_as("u2", own, Rebooking::Release { onward: false }).unwrap();
        story.rebook_as("u2", gift, Rebooking::Stretch(60)).unwrap();
        assert_eq!(standing(&story, "u1").0, 0);
    }
}

#[test]
fn jobs_inside_reservations_are_held_to_their_own_users_limits() {
    let mut story = Story::with_nodes(&["a"]);
    story.limit_time_to_an_hour();
    let own = Partition { users: ["u1".into()].into(), ..Partition::default() };
    story.rule(Ruling::Partition("long".into(), Some(own)));
    story.rule(Ruling::User("u2".into(), Some(Allowance { max_queued: Some(2), ..at_most(1) })));
    let shared = Wish { users: ["u2".into()].into(), ..wish(0, 5, None) };
    let held = story.try_reserve("u1", shared).unwrap();
    let mut submit = |wanted| story.try_submit("u2", spec(within(held, wanted)));
    assert_refused(submit(timed(2, 1)), "u2 may have at most 1 CPU");
    assert_refused(submit(cpus(1)), "at most 1h");
    let [first, second] = [(); 2].map(|()| submit(timed(1, 1)).unwrap());
    assert_refused(submit(timed(1, 1)), "2 unfinished jobs");
    assert_eq!(story.schedule(), [first]);
    assert_eq!(story.reason(second), "waiting at its user's limit of 1 CPU");
}

#[test]
fn a_job_with_no_limit_starts_if_it_has_an_hour_and_is_told_by_when_it_must_end() {
    for (from, starts) in [(HOUR + 5, false), (HOUR + 6, true), (9 * 365 * DAY, true)] {
        let mut story = Story::with_nodes(&["a"]);
        let whole = Wish { extent: Extent::default(), ..seconds(from, from + 60) };
        let held = story.try_reserve("root", whole).unwrap();
        let job = story.submit(cpus(1));
        let mut during_an_upgrade = story.scheduler.plan(&story.live, story.now());
        during_an_upgrade.drop_starts_with_deadlines();
        assert!(during_an_upgrade.is_empty());
        assert_eq!(story.schedule() == [job], starts);
        assert_eq!(story.deadline(job), starts.then_some((from - 7, held)));
    }
}

#[test]
fn a_deadline_follows_its_reservation_and_no_later_booking_brings_it_forward() {
    let mut story = Story::with_nodes(&["a"]);
    let [first, second] =
        [10, 20].map(|at| story.try_reserve("u1", wish(at, at + 1, None)).unwrap());
    let job = story.submit(cpus(1));
    story.schedule();
    assert_refused(story.try_reserve("u2", wish(5, 6, None)), "job 1 may run on a until");
    story.rebook(first, Rebooking::Release { onward: false }).unwrap();
    assert_eq!(story.deadline(job), Some((20 * HOUR - 7, second)));
    story.rebook(second, Rebooking::Release { onward: false }).unwrap();
    assert_eq!(story.deadline(job), None);
}

#[test]
fn at_its_deadline_a_job_is_requeued_and_then_waits_for_twice_as_long_a_gap() {
    let mut story = Story::with_nodes(&["a"]);
    let periods = [2, 5, 12].map(|at| (hour(at), hour(at + 1))).into();
    story.try_reserve("u1", Wish { periods, ..Wish::default() }).unwrap();
    let job = story.submit(cpus(1));
    story.schedule();
    for (second, is_stopping) in [(2 * HOUR - 8, false), (2 * HOUR - 7, true)] {
        story.second = second;
        story.schedule();
        assert_eq!(story.scheduler.jobs()[&job].is_stopping(), is_stopping);
    }
    let stopped = Outcome { started_at: Some(hour(0)), ..story.outcome(JobState::Cancelled) };
    story.tell(&name("a"), job, stopped);
    assert_eq!(story.estimates()[&job], hour(6));
}

#[test]
fn a_job_with_no_limit_takes_the_node_that_leaves_it_most_time() {
    let mut story = Story::with_nodes(&["a", "b", "c"]);
    for (node, from) in [("a", 3), ("b", 100)] {
        let mut wish = wish(from, from + 1, None);
        wish.extent.on = [name(node)].into();
        story.try_reserve("u1", wish).unwrap();
    }
    let jobs = [(); 3].map(|()| story.submit(cpus(4)));
    story.schedule();
    assert_eq!(jobs.map(|job| story.layout(job)), ["c:1", "b:1", "a:1"]);
}

#[test]
fn maintenance_displaces_jobs_and_reservations_and_lists_them() {
    let mut story = Story::with_nodes(&["a"]);
    let [short, long, unlimited] = [timed(1, 3), timed(1, 9), cpus(1)].map(|job| story.submit(job));
    story.schedule();
    let [before, during, after] = [("u2", 3, 5), ("u3", 5, 6), ("u4", 6, 9)]
        .map(|(who, from, until)| story.try_reserve(who, wish(from, until, Some(1))).unwrap());
    let id = story.try_reserve("root", maintenance(4, 7)).unwrap();
    assert_eq!(
        story.displaced_by(id),
        [
            "reservation r3 of u4 is postponed",
            "reservation r2 of u3 is released",
            "reservation r1 of u2 is shortened",
            "job 3 of u1 is preempted if it is still running",
            "job 2 of u1 is preempted if it is still running",
        ]
    );
    let all = story.scheduler.reservations();
    assert_eq!([all[&before].until, all[&after].from], [hour(4), hour(7)]);
    assert_eq!(all[&during].state, ReservationState::Released);
    let told: Vec<JobId> =
        story.scheduler.notices(hour(0)).iter().map(|(one, ..)| one.id).collect();
    assert_eq!(told, [before, during, after]);
    let deadline = Some((4 * HOUR - 7, id));
    assert_eq!([short, long, unlimited].map(|job| story.deadline(job)), [None, deadline, deadline]);

    let later = Rebooking::Move { from: Some(hour(10)), until: None, on: BTreeSet::new() };
    story.rebook_as("root", id, later).unwrap();
    assert_eq!([long, unlimited].map(|job| story.deadline(job)), [None, Some((10 * HOUR - 7, id))]);
    assert!(!story.displaced_by(id).iter().any(|text| text.starts_with("job 2")));

    story.try_reserve("root", maintenance(0, 11)).unwrap();
    story.end_as(short, JobState::Cancelled);
    assert_eq!(story.state(short), JobState::Pending);
}

#[test]
fn entries_of_the_first_release_are_replayed_without_the_new_rules() {
    #[derive(serde::Serialize)]
    enum Released {
        Reserve { request: RandomId, user: User, wish: Wish },
        Submit { request: RandomId, user: User, spec: Box<JobSpec>, failed: [JobId; 0] },
    }
    let mut story = Story::with_nodes(&["a"]);
    story.limit_everyone(at_most(1));
    story.limit_time_to_an_hour();
    let mut replay = |entry| story.apply(codec::decode(&codec::encode(&entry)).unwrap());
    let reserve =
        |number, wish| Released::Reserve { request: RandomId(number), user: user("u1"), wish };
    let held = replay(reserve(100, wish(0, 300 * 24, None))).unwrap().unwrap();
    replay(reserve(101, maintenance(1, 2))).unwrap_err();
    let spec = spec(within(held, cpus(4))).into();
    replay(Released::Submit { request: RandomId(102), user: user("u1"), spec, failed: [] })
        .unwrap();
}

#[test]
fn suspending_ones_own_job_does_not_take_the_urgent_one_past_a_limit() {
    let mut story = Story::with_nodes(&["a", "b"]);
    story.let_urgent_jobs(Preemption::Suspend);
    story.limit_everyone(Allowance { max_jobs: Some(2), ..Allowance::default() });
    story.try_reserve("u1", wish(2, 3, None)).unwrap();
    let on_b = |hours| Resources { on: [name("b")].into(), ..timed(4, hours) };
    story.submit(on_b(1));
    story.schedule();
    let urgent = story.submit(Resources { partition: "urgent".into(), ..on_b(3) });
    assert_eq!([story.schedule(), story.schedule()], [vec![], vec![urgent]]);
}
