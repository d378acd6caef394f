//! Making, changing and releasing reservations, and how jobs run around them.

use anthill_protocol::config::rules::{EVERYONE, Limits, QueuePolicy};
use anthill_protocol::reservation::{Conflict, ReservationState};
use anthill_protocol::rpc::request::ApiError;

use super::*;

impl TestCluster {
    fn conflict(&self, request: ReservationRequest) -> Conflict {
        match self.scheduler.check_reservation(
            (RandomId(u64::MAX), &user("u2")),
            &request,
            Some(BookerRole::User),
            self.now(),
        ) {
            Err(ApiError::Conflict(conflict)) => {
                let once = |only| Some(vec![only]);
                let role = Some(BookerRole::User);
                let free_from =
                    self.scheduler.free_starts(&user("u2"), &request, &once, role, self.now());
                Conflict { free_from, ..*conflict }
            }
            other => panic!("{other:?}"),
        }
    }

    fn state_of(&self, reservation: JobId) -> ReservationState {
        self.scheduler.reservations()[&reservation].state
    }
}

#[test]
fn a_conflict_names_the_holder_and_the_nearest_free_slots() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let held = cluster.try_reserve("u1", reservation_request(10, 12, None)).unwrap();
    cluster.try_reserve("u3", reservation_request(13, 14, Some(1))).unwrap();
    let conflict = cluster.conflict(reservation_request(11, 13, None));
    assert_eq!((conflict.with, conflict.holder.as_deref()), (held, Some("u1")));
    assert_eq!(conflict.free_from, [hour(8), hour(14)]);
    cluster.try_reserve("u2", reservation_request(12, 14, Some(3))).unwrap();
    assert_eq!(
        cluster.conflict(reservation_request(13, 14, Some(1))).holder.as_deref(),
        Some("u3")
    );
}

#[test]
fn the_queue_plans_around_a_reservation_and_its_jobs_start_and_stop_with_it() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let held = cluster.try_reserve("u1", reservation_request(2, 4, Some(3))).unwrap();
    let [long, short, beside, inside] =
        [timed(2, 3), timed(2, 1), timed(1, 9), within(held, cpus(3))]
            .map(|job| cluster.submit(job));
    assert_eq!(BTreeSet::from_iter(cluster.schedule()), [short, beside].into());
    let starts = cluster.estimates();
    assert_eq!([inside, long].map(|job| starts[&job]), [hour(2), hour(4)]);

    cluster.second = HOUR;
    cluster.end(short);
    let unlimited = cluster.submit(cpus(2));
    assert!(cluster.reason(unlimited).contains("r1"), "{}", cluster.reason(unlimited));
    cluster.second = 2 * HOUR - 1;
    assert_eq!(cluster.schedule(), []);
    cluster.second += 1;
    assert_eq!(cluster.schedule(), [inside]);
    cluster.second = 4 * HOUR;
    assert_eq!(cluster.schedule(), []);
    cluster.end_as(inside, JobState::Cancelled);
    assert_eq!(cluster.state(inside), JobState::Timeout);
    assert_eq!((cluster.state_of(held), cluster.schedule().len()), (ReservationState::Ended, 1));
}

#[test]
fn a_booking_that_a_running_job_could_overrun_is_refused() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let limited = cluster.submit(timed(2, 3));
    cluster.schedule();
    let conflict = cluster.conflict(reservation_request(2, 4, None));
    assert_eq!((conflict.with, conflict.until), (limited, Some(hour(3))));
    assert_eq!(conflict.free_from[0].as_second() as u64, 3 * HOUR + 60);
    let unlimited = cluster.submit(cpus(1));
    cluster.schedule();
    let refusal = cluster.try_reserve("u2", reservation_request(100, 101, None)).unwrap_err();
    assert!(refusal.starts_with(&format!("job {unlimited} on a has no time limit")), "{refusal}");
    cluster.try_reserve("u2", reservation_request(100, 101, Some(3))).unwrap();
}

#[test]
fn a_job_with_no_limit_that_can_be_preempted_runs_until_it_must_make_way() {
    for preemption in [Preemption::Suspend, Preemption::Requeue] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        cluster.add_urgent_partition(preemption);
        let held = cluster.try_reserve("u1", reservation_request(2, 4, None)).unwrap();
        let [filler, inside] = [cpus(4), within(held, cpus(4))].map(|job| cluster.submit(job));
        assert_eq!(cluster.schedule(), [filler]);
        cluster.second = 2 * HOUR - 7;
        cluster.schedule();
        if preemption == Preemption::Requeue {
            cluster.end_as(filler, JobState::Cancelled);
        }
        assert_eq!(cluster.schedule(), []);
        assert_ne!(cluster.state(filler), JobState::Running);
        cluster.second = 2 * HOUR;
        assert_eq!(cluster.schedule(), [inside]);
        cluster.end(inside);
        cluster.schedule();
        assert_ne!(cluster.state(filler), JobState::Running);
        cluster.update_reservation(held, ReservationUpdate::Release { onward: false }).unwrap();
        cluster.schedule();
        assert_eq!(cluster.state(filler), JobState::Running);
    }
}

#[test]
fn only_members_use_a_reservation_and_a_hand_over_changes_the_members() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let shared =
        ReservationRequest { users: ["u2".into()].into(), ..reservation_request(1, 2, None) };
    let held = cluster.try_reserve("u1", shared).unwrap();
    let mut submit = |who| cluster.try_submit(who, spec(within(held, cpus(1))));
    let holders = submit("u1").unwrap();
    let guests = submit("u2").unwrap();
    assert!(submit("u3").is_err());
    cluster
        .update_reservation(held, ReservationUpdate::HandOver { to: user("u3"), onward: false })
        .unwrap();
    cluster.second = HOUR;
    assert_eq!(cluster.schedule(), [guests]);
    cluster.second = 2 * HOUR;
    cluster.schedule();
    assert_eq!(cluster.state(holders), JobState::Cancelled);
}

#[test]
fn extending_needs_room_and_quota_and_a_series_is_booked_whole_or_not_at_all() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let quota =
        Limits { max_reservations: Some(2), max_reserved_cpu_hours: Some(12), ..Limits::default() };
    cluster.change_rules(RuleChange::User(EVERYONE.into(), Some(quota)));
    let held = cluster.try_reserve("u1", reservation_request(1, 2, None)).unwrap();
    cluster.try_reserve("u2", reservation_request(5, 6, None)).unwrap();
    let mut stretch = |hours: i64| {
        cluster.update_reservation(held, ReservationUpdate::Stretch(hours * HOUR as i64))
    };
    assert!(stretch(4).unwrap_err().starts_with("u2 has booked a from"));
    assert!(stretch(3).unwrap_err().starts_with("u1 may have at most 12 CPU-hours"));
    stretch(2).and_then(|()| stretch(-1)).unwrap();
    let daily = |first: u64, times: u64| ReservationRequest {
        periods: (0..times).map(|n| (hour(first + 24 * n), hour(first + 24 * n + 1))).collect(),
        ..reservation_request(0, 0, Some(1))
    };
    assert!(cluster.try_reserve("u1", daily(8, 2)).unwrap_err().contains("at most 2 reservations"));
    cluster.try_reserve("u2", reservation_request(32, 33, None)).unwrap();
    assert!(cluster.try_reserve("u3", daily(8, 2)).unwrap_err().starts_with("u2 has booked"));
    assert_eq!(cluster.scheduler.reservations().len(), 3);
}

#[test]
fn an_unused_reservation_is_released_but_not_while_its_node_is_silent() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.change_rules(RuleChange::Policy(QueuePolicy {
        no_show_seconds: Some(HOUR),
        ..Default::default()
    }));
    let [unused, used] =
        [(); 2].map(|()| cluster.try_reserve("u1", reservation_request(1, 9, None)).unwrap());
    cluster.submit(within(used, cpus(1)));
    cluster.second = HOUR;
    cluster.schedule();
    assert_eq!(cluster.scheduler.presence_reports(cluster.now(), |_| Some(Vec::new())), []);
    cluster.second = 2 * HOUR;
    assert_eq!(cluster.scheduler.presence_reports(cluster.now(), |_| None), []);
    let reports = cluster.scheduler.presence_reports(cluster.now(), |_| Some(Vec::new()));
    cluster.apply(Event::Presence(reports)).unwrap();
    assert_eq!(
        [unused, used].map(|id| cluster.state_of(id)),
        [ReservationState::Released, ReservationState::Active]
    );
}

#[test]
fn a_reservations_jobs_stop_early_only_if_the_next_reservation_needs_their_resources() {
    for (next_cpus, must_stop) in [(3, false), (4, true)] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let held = cluster.try_reserve("u1", reservation_request(0, 1, Some(1))).unwrap();
        cluster.try_reserve("u2", reservation_request(1, 2, Some(next_cpus))).unwrap();
        let job = cluster.submit(within(held, cpus(1)));
        cluster.schedule();
        cluster.second = HOUR - 5;
        cluster.schedule();
        assert_eq!(cluster.scheduler.jobs()[&job].is_stopping(), must_stop);
    }
}

#[test]
fn a_full_calendar_refuses_one_more_but_not_maintenance() {
    let mut cluster = TestCluster::default();
    for node in (0..50).map(|number| format!("n{number}")) {
        cluster.join(&node, inventory(1));
        let periods = (1..=400).map(|n| (hour(n), hour(n + 1))).collect();
        cluster
            .try_reserve("root", ReservationRequest { periods, ..ReservationRequest::default() })
            .unwrap();
    }
    let refusal = cluster.try_reserve("u1", reservation_request(500, 501, None)).unwrap_err();
    assert!(refusal.contains("it holds at most 20000 reservations"), "{refusal}");
    cluster
        .try_reserve(
            "root",
            ReservationRequest { is_maintenance: true, ..reservation_request(500, 501, None) },
        )
        .unwrap();
}

#[test]
fn too_many_nodes_in_all_or_users_are_refused() {
    let mut cluster = TestCluster::default();
    for number in 0..501 {
        cluster.join(&format!("n{number}"), inventory(1));
    }
    let periods = (1..=400).map(|n| (hour(n), hour(n + 1))).collect();
    let extent = ReservationResources { nodes: Some(501), ..ReservationResources::default() };
    let refusal = cluster
        .try_reserve("u1", ReservationRequest { periods, extent, ..ReservationRequest::default() })
        .unwrap_err();
    assert!(refusal.contains("with 200000 nodes in all"), "{refusal}");
    let users = (0..1001).map(|number| format!("u{number}")).collect();
    let refusal = cluster
        .try_reserve("u1", ReservationRequest { users, ..reservation_request(1, 2, None) })
        .unwrap_err();
    assert!(refusal.contains("at most 1,000 users"), "{refusal}");
}

#[test]
fn a_reservation_may_have_1000_users_and_400_repeats_and_the_calendar_200_000_nodes() {
    let mut cluster = TestCluster::default();
    for number in 0..501 {
        cluster.join(&format!("n{number}"), inventory(1));
    }
    let is_taken = |wanted: ReservationRequest| {
        let request = (RandomId(u64::MAX), &user("root"));
        cluster
            .scheduler
            .check_reservation(request, &wanted, Some(BookerRole::Admin), cluster.now())
            .is_ok()
    };
    let shared = |count| ReservationRequest {
        users: (0..count).map(|number| format!("u{number}")).collect(),
        ..reservation_request(1, 2, None)
    };
    assert_eq!([1000, 1001].map(shared).map(is_taken), [true, false]);
    let repeated = |times, nodes| ReservationRequest {
        periods: (1..=times).map(|n| (hour(n), hour(n + 1))).collect(),
        extent: ReservationResources { nodes: Some(nodes), ..ReservationResources::default() },
        ..ReservationRequest::default()
    };
    assert_eq!([repeated(400, 1), repeated(401, 1)].map(is_taken), [true, false]);
    cluster.try_reserve("root", repeated(400, 500)).unwrap();
    let refusal = cluster.try_reserve("root", reservation_request(500, 501, None)).unwrap_err();
    assert!(refusal.contains("with 200000 nodes in all"), "{refusal}");
}

#[test]
fn the_search_for_free_slots_after_a_conflict_stops_at_2_000_000_steps() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let hours = Vec::from_iter(1..=1413);
    for hours in hours.chunks(400) {
        let periods = hours.iter().map(|&n| (hour(n), hour(n + 1))).collect();
        cluster
            .try_reserve("root", ReservationRequest { periods, ..ReservationRequest::default() })
            .unwrap();
    }
    // The search tries the end of each reservation in turn, and each try costs two steps more than
    // the number of reservations.
    assert_eq!(cluster.conflict(reservation_request(1, 2, None)).free_from, [hour(0), hour(1414)]);
    cluster.try_reserve("root", reservation_request(1414, 1415, None)).unwrap();
    assert_eq!(cluster.conflict(reservation_request(1, 2, None)).free_from, [hour(0)]);
}

#[test]
fn excluding_a_node_leaves_waiting_tasks_in_the_occurrence_that_they_moved_to() {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    let periods = vec![(hour(1), hour(2)), (hour(25), hour(26))];
    let twice = ReservationRequest { periods, ..reservation_request(0, 0, Some(1)) };
    let first = cluster.try_reserve("u1", twice).unwrap();
    let spec = JobSpec { array: Some("1-2".parse().unwrap()), ..spec(within(first, cpus(1))) };
    let mut submission = Submission::new(RandomId(u64::MAX), user("u1"), spec);
    submission.origin = Some(crate::Origin { is_untrusted: true, ..Default::default() });
    let array = cluster.apply(Event::Submit(submission.into())).unwrap().unwrap();
    cluster.update_reservation(first, ReservationUpdate::Release { onward: false }).unwrap();
    let next = cluster.record(array.task(1)).resources.reservation;
    assert!(next.is_some_and(|next| next != first), "{next:?}");

    let stamp = EventStamp { revision: Revision::default(), at: cluster.now() };
    cluster.scheduler.exclude_nodes(stamp, |_, _| [name("b")].into());
    let tasks = [1, 2].map(|index| cluster.record(array.task(index)).resources);
    assert_eq!(tasks[0].reservation, next);
    assert!(tasks[0].not_on.contains(&name("b")));
    assert!(Arc::ptr_eq(&tasks[0], &tasks[1]));
}

#[test]
fn a_reservation_of_memory_or_gpus_takes_one_cpu_unless_it_asks_for_all() {
    for (memory_bytes, gpus, all_cpus, cpus) in [
        (Some(GIB), None, false, 1),
        (Some(GIB), None, true, 4),
        (None, Some(1), true, 4),
        (None, Some(0), false, 4),
    ] {
        let mut cluster = TestCluster::with_nodes(&["a"]);
        let mut request = reservation_request(1, 2, None);
        request.extent = ReservationResources { memory_bytes, gpus, all_cpus, ..request.extent };
        request.extent.settle_cpus();
        let id = cluster.try_reserve("u1", request).unwrap();
        assert_eq!(cluster.scheduler.reservations()[&id].cpus(), cpus);
    }
}

#[test]
fn a_change_to_an_outdated_copy_of_a_reservation_is_refused() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    let reservation = cluster.try_reserve("u1", reservation_request(1, 2, None)).unwrap();
    let mut stretch = |request, seen| {
        let event = Event::UpdateReservation {
            request: RandomId(request),
            by: user("u1"),
            reservation,
            change: ReservationUpdate::Stretch(HOUR as i64),
            role: Some(BookerRole::User),
            if_sequence: Some(seen),
        };
        cluster.apply(event).is_ok()
    };
    // The second request is a retry of the first.
    let outcomes = [stretch(100, 0), stretch(100, 0), stretch(101, 0), stretch(102, 1)];
    assert_eq!(outcomes, [true, true, false, true]);
    assert_eq!(cluster.scheduler.reservations()[&reservation].until, hour(4));
}
