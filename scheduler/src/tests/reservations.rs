use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::{Clash, ReservationState};
use anthill_protocol::rules::{Allowance, EVERYONE, QueuePolicy};

use super::*;

impl Story {
    fn clash(&self, wish: Wish) -> Clash {
        match self.scheduler.may_reserve(
            (RandomId(u64::MAX), &user("u2")),
            &wish,
            Some(BookerRole::User),
            self.now(),
        ) {
            Err(Refusal::Clash(clash)) => *clash,
            other => panic!("{other:?}"),
        }
    }

    fn state_of(&self, reservation: JobId) -> ReservationState {
        self.scheduler.reservations()[&reservation].state
    }
}

#[test]
fn a_clash_names_the_holder_and_the_nearest_free_slots() {
    let mut story = Story::with_nodes(&["a"]);
    let held = story.try_reserve("u1", wish(10, 12, None)).unwrap();
    story.try_reserve("u3", wish(13, 14, Some(1))).unwrap();
    let clash = story.clash(wish(11, 13, None));
    assert_eq!((clash.with, clash.holder.as_deref()), (held, Some("u1")));
    assert_eq!(clash.free_from, [hour(8), hour(14)]);
    story.try_reserve("u2", wish(12, 14, Some(3))).unwrap();
    assert_eq!(story.clash(wish(13, 14, Some(1))).holder.as_deref(), Some("u3"));
}

#[test]
fn the_queue_plans_around_a_reservation_and_its_jobs_start_and_stop_with_it() {
    let mut story = Story::with_nodes(&["a"]);
    let held = story.try_reserve("u1", wish(2, 4, Some(3))).unwrap();
    let [long, short, beside, inside] =
        [timed(2, 3), timed(2, 1), timed(1, 9), within(held, cpus(3))].map(|job| story.submit(job));
    assert_eq!(BTreeSet::from_iter(story.schedule()), [short, beside].into());
    let starts = story.estimates();
    assert_eq!([inside, long].map(|job| starts[&job]), [hour(2), hour(4)]);

    story.second = HOUR;
    story.end(short);
    let unlimited = story.submit(cpus(2));
    assert!(story.reason(unlimited).contains("r1"), "{}", story.reason(unlimited));
    story.second = 2 * HOUR - 1;
    assert_eq!(story.schedule(), []);
    story.second += 1;
    assert_eq!(story.schedule(), [inside]);
    story.second = 4 * HOUR;
    assert_eq!(story.schedule(), []);
    story.end_as(inside, JobState::Cancelled);
    assert_eq!(story.state(inside), JobState::Timeout);
    assert_eq!((story.state_of(held), story.schedule().len()), (ReservationState::Ended, 1));
}

#[test]
fn a_booking_that_a_running_job_could_overrun_is_refused() {
    let mut story = Story::with_nodes(&["a"]);
    let limited = story.submit(timed(2, 3));
    story.schedule();
    let clash = story.clash(wish(2, 4, None));
    assert_eq!((clash.with, clash.until), (limited, Some(hour(3))));
    assert_eq!(clash.free_from[0].as_second() as u64, 3 * HOUR + 6);
    let unlimited = story.submit(cpus(1));
    story.schedule();
    let refusal = story.try_reserve("u2", wish(100, 101, None)).unwrap_err();
    assert!(refusal.starts_with(&format!("job {unlimited} on a has no time limit")), "{refusal}");
    story.try_reserve("u2", wish(100, 101, Some(3))).unwrap();
}

#[test]
fn a_job_with_no_limit_that_can_be_preempted_runs_until_it_must_make_way() {
    for preemption in [Preemption::Suspend, Preemption::Requeue] {
        let mut story = Story::with_nodes(&["a"]);
        story.let_urgent_jobs(preemption);
        let held = story.try_reserve("u1", wish(2, 4, None)).unwrap();
        let [filler, inside] = [cpus(4), within(held, cpus(4))].map(|job| story.submit(job));
        assert_eq!(story.schedule(), [filler]);
        story.second = 2 * HOUR - 7;
        story.schedule();
        if preemption == Preemption::Requeue {
            story.end_as(filler, JobState::Cancelled);
        }
        assert_eq!(story.schedule(), []);
        assert_ne!(story.state(filler), JobState::Running);
        story.second = 2 * HOUR;
        assert_eq!(story.schedule(), [inside]);
        story.end(inside);
        story.schedule();
        assert_ne!(story.state(filler), JobState::Running);
        story.rebook(held, Rebooking::Release { onward: false }).unwrap();
        story.schedule();
        assert_eq!(story.state(filler), JobState::Running);
    }
}

#[test]
fn only_its_people_use_a_reservation_and_a_hand_over_changes_who_they_are() {
    let mut story = Story::with_nodes(&["a"]);
    let shared = Wish { users: ["u2".into()].into(), ..wish(1, 2, None) };
    let held = story.try_reserve("u1", shared).unwrap();
    let mut submit = |who| story.try_submit(who, spec(within(held, cpus(1))));
    let (holders, guests) = (submit("u1").unwrap(), submit("u2").unwrap());
    assert!(submit("u3").is_err());
    story.rebook(held, Rebooking::HandOver { to: user("u3"), onward: false }).unwrap();
    story.second = HOUR;
    assert_eq!(story.schedule(), [guests]);
    story.second = 2 * HOUR;
    story.schedule();
    assert_eq!(story.state(holders), JobState::Cancelled);
}

#[test]
fn extending_needs_room_and_quota_and_a_series_is_booked_whole_or_not_at_all() {
    let mut story = Story::with_nodes(&["a"]);
    let quota = Allowance {
        max_reservations: Some(2),
        max_reserved_cpu_hours: Some(12),
        ..Allowance::default()
    };
    story.rule(Ruling::User(EVERYONE.into(), Some(quota)));
    let held = story.try_reserve("u1", wish(1, 2, None)).unwrap();
    story.try_reserve("u2", wish(5, 6, None)).unwrap();
    let mut stretch = |hours: i64| story.rebook(held, Rebooking::Stretch(hours * HOUR as i64));
    assert!(stretch(4).unwrap_err().starts_with("u2 has booked a from"));
    assert!(stretch(3).unwrap_err().starts_with("u1 may have at most 12 CPU-hours"));
    stretch(2).and_then(|()| stretch(-1)).unwrap();
    let daily = |first: u64, times: u64| Wish {
        periods: (0..times).map(|n| (hour(first + 24 * n), hour(first + 24 * n + 1))).collect(),
        ..wish(0, 0, Some(1))
    };
    assert!(story.try_reserve("u1", daily(8, 2)).unwrap_err().contains("at most 2 reservations"));
    story.try_reserve("u2", wish(32, 33, None)).unwrap();
    assert!(story.try_reserve("u3", daily(8, 2)).unwrap_err().starts_with("u2 has booked"));
    assert_eq!(story.scheduler.reservations().len(), 3);
}

#[test]
fn one_that_nobody_uses_is_released_but_not_while_its_node_is_silent() {
    let mut story = Story::with_nodes(&["a", "b"]);
    story.rule(Ruling::Policy(QueuePolicy { no_show_seconds: Some(HOUR), ..Default::default() }));
    let [unused, used] = [(); 2].map(|()| story.try_reserve("u1", wish(1, 9, None)).unwrap());
    story.submit(within(used, cpus(1)));
    story.second = HOUR;
    story.schedule();
    assert_eq!(story.scheduler.hear(story.now(), |_| Some(Vec::new())), []);
    story.second = 2 * HOUR;
    assert_eq!(story.scheduler.hear(story.now(), |_| None), []);
    let words = story.scheduler.hear(story.now(), |_| Some(Vec::new()));
    story.apply(Event::Witnessed(words)).unwrap();
    assert_eq!(
        [unused, used].map(|id| story.state_of(id)),
        [ReservationState::Released, ReservationState::Active]
    );
}

#[test]
fn its_jobs_stop_early_only_for_a_next_one_that_needs_their_room() {
    for (next_cpus, must_stop) in [(3, false), (4, true)] {
        let mut story = Story::with_nodes(&["a"]);
        let held = story.try_reserve("u1", wish(0, 1, Some(1))).unwrap();
        story.try_reserve("u2", wish(1, 2, Some(next_cpus))).unwrap();
        let job = story.submit(within(held, cpus(1)));
        story.schedule();
        story.second = HOUR - 5;
        story.schedule();
        assert_eq!(story.scheduler.jobs()[&job].is_stopping(), must_stop);
    }
}

#[test]
fn a_full_calendar_refuses_one_more_but_not_maintenance() {
    let mut story = Story::default();
    for node in (0..50).map(|number| format!("n{number}")) {
        story.join(&node, inventory(1));
        let periods = (1..=400).map(|n| (hour(n), hour(n + 1))).collect();
        story.try_reserve("root", Wish { periods, ..Wish::default() }).unwrap();
    }
    let refusal = story.try_reserve("u1", wish(500, 501, None)).unwrap_err();
    assert!(refusal.contains("the calendar holds 20000 reservations"), "{refusal}");
    story.try_reserve("root", Wish { is_maintenance: true, ..wish(500, 501, None) }).unwrap();
}

#[test]
fn too_many_nodes_in_all_or_users_are_refused() {
    let mut story = Story::default();
    (0..501).for_each(|number| story.join(&format!("n{number}"), inventory(1)));
    let periods = (1..=400).map(|n| (hour(n), hour(n + 1))).collect();
    let extent = Extent { nodes: Some(501), ..Extent::default() };
    let refusal = story.try_reserve("u1", Wish { periods, extent, ..Wish::default() }).unwrap_err();
    assert!(refusal.contains("of 200000 nodes in all"), "{refusal}");
    let users = (0..1001).map(|number| format!("u{number}")).collect();
    let refusal = story.try_reserve("u1", Wish { users, ..wish(1, 2, None) }).unwrap_err();
    assert!(refusal.contains("at most 1,000 users"), "{refusal}");
}

#[test]
fn a_booking_may_have_1000_users_and_400_repeats_and_the_calendar_200_000_nodes() {
    let mut story = Story::default();
    (0..501).for_each(|number| story.join(&format!("n{number}"), inventory(1)));
    let is_taken = |wish: Wish| {
        let request = (RandomId(u64::MAX), &user("root"));
        story.scheduler.may_reserve(request, &wish, Some(BookerRole::Admin), story.now()).is_ok()
    };
    let shared = |count| Wish {
        users: (0..count).map(|number| format!("u{number}")).collect(),
        ..wish(1, 2, None)
    };
    assert_eq!([1000, 1001].map(shared).map(is_taken), [true, false]);
    let repeated = |times, nodes| Wish {
        periods: (1..=times).map(|n| (hour(n), hour(n + 1))).collect(),
        extent: Extent { nodes: Some(nodes), ..Extent::default() },
        ..Wish::default()
    };
    assert_eq!([repeated(400, 1), repeated(401, 1)].map(is_taken), [true, false]);
    story.try_reserve("root", repeated(400, 500)).unwrap();
    let refusal = story.try_reserve("root", wish(500, 501, None)).unwrap_err();
    assert!(refusal.contains("of 200000 nodes in all"), "{refusal}");
}

#[test]
fn a_clash_suggests_no_slot_that_is_2_000_000_steps_away() {
    let mut story = Story::with_nodes(&["a"]);
    let hours = Vec::from_iter(1..=1413);
    for hours in hours.chunks(400) {
        let periods = hours.iter().map(|&n| (hour(n), hour(n + 1))).collect();
        story.try_reserve("root", Wish { periods, ..Wish::default() }).unwrap();
    }
    // Each booking's end is tried in turn, and each try takes two steps more than there are bookings.
    assert_eq!(story.clash(wish(1, 2, None)).free_from, [hour(0), hour(1414)]);
    story.try_reserve("root", wish(1414, 1415, None)).unwrap();
    assert_eq!(story.clash(wish(1, 2, None)).free_from, [hour(0)]);
}
