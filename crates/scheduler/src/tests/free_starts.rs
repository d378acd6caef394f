//! The start times that are suggested when a reservation conflicts.

use anthill_protocol::config::rules::{Limits, QueuePolicy};
use anthill_protocol::reservation::{Cadence, Repeat};
use jiff::SignedDuration;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// The clocks of this zone go forward on 11 January, within the days that these tests book.
const ZONE: &str = "CET-1CEST,J11,J300";
const DAY: u64 = 24 * HOUR;

fn repeat(every: Cadence, times: u32) -> Repeat {
    Repeat { every, times: Some(times), until: None, zone: Some(ZONE.into()) }
}

fn period(from_second: u64, seconds: u64) -> (Timestamp, Timestamp) {
    let at = |second| Timestamp::from_second(second as i64).unwrap();
    (at(from_second), at(from_second + seconds))
}

fn whole_node(periods: Vec<(Timestamp, Timestamp)>) -> ReservationRequest {
    ReservationRequest { periods, ..ReservationRequest::default() }
}

impl TestCluster {
    fn suggestions(&self, request: &ReservationRequest, repeat: &Repeat) -> Vec<Timestamp> {
        let expand = |first| repeat.periods(first).ok();
        self.scheduler.free_starts(&user("u2"), request, &expand, Some(role_of("u2")), self.now())
    }
}

#[test]
fn a_series_that_conflicts_in_its_third_week_is_offered_other_hours_of_its_first_day() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    // After the change of the clocks, the same local time is an hour earlier in UTC.
    cluster.try_reserve("u1", whole_node(vec![period(15 * DAY + 9 * HOUR, HOUR)])).unwrap();
    let weekly = repeat(Cadence::Weekly, 4);
    let request = whole_node(weekly.periods(period(DAY + 10 * HOUR, HOUR)).unwrap());
    assert!(cluster.try_reserve("u2", request.clone()).is_err());
    assert_eq!(cluster.suggestions(&request, &weekly)[..2], [hour(24 + 9), hour(24 + 11)]);
}

#[test]
fn offers_beside_a_reservation_with_odd_seconds_are_rounded_away_from_it() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    cluster.try_reserve("u1", whole_node(vec![period(10 * HOUR + 20, HOUR)])).unwrap();
    let offers =
        cluster.suggestions(&reservation_request(10, 11, None), &repeat(Cadence::Daily, 1));
    assert_eq!(offers, [hour(9), hour(11) + SignedDuration::from_mins(1)]);
}

#[test]
fn a_series_on_weekdays_is_offered_a_start_beyond_the_weekend() {
    let mut cluster = TestCluster::with_nodes(&["a"]);
    // The second day of 1970 was a Friday, and the zone's Monday began at hour 95.
    cluster.try_reserve("u1", reservation_request(0, 50, None)).unwrap();
    let weekdays = repeat(Cadence::Weekdays, 2);
    let request = whole_node(weekdays.periods((hour(34), hour(35))).unwrap());
    assert_eq!(cluster.suggestions(&request, &weekdays), [hour(95)]);
}

#[test]
fn the_search_gives_up_once_limits_have_refused_five_free_starts() {
    for (gaps, is_found) in [(4, true), (5, false)] {
        let mut cluster = TestCluster::with_nodes(&["a", "b"]);
        let limits = Limits { max_jobs: Some(1), ..Limits::default() };
        cluster.change_rules(RuleChange::User("u2".into(), Some(limits)));
        let on = |node: &str, mut request: ReservationRequest| {
            request.extent.on = [node.parse().unwrap()].into();
            request
        };
        // Node `a` is free for every other hour, but u2 may not use it while holding `b`.
        cluster.try_reserve("u2", on("b", reservation_request(0, 2 * gaps, None))).unwrap();
        let periods = (0..=gaps).map(|n| (hour(2 * n), hour(2 * n + 1))).collect();
        cluster.try_reserve("u1", on("a", whole_node(periods))).unwrap();
        let request = on("a", reservation_request(0, 1, None));
        let offers = cluster.suggestions(&request, &repeat(Cadence::Daily, 1));
        assert_eq!(offers, Vec::from_iter(is_found.then_some(hour(2 * gaps + 1))));
    }
}

/// A request of any size and length, at any second of the first fortnight, and how it repeats.
fn any_series() -> impl Strategy<Value = (ReservationRequest, Repeat)> {
    use Cadence::*;
    let cadence = prop::sample::select(vec![Daily, Weekdays, Weekly, Fortnightly]);
    let parts = (HOUR..14 * DAY, 60..20 * HOUR, cadence, 1..6_u32, weighted(0.5, 1..=4_u32));
    (parts, 1..=2_u32).prop_filter_map(
        "the clocks skip an occurrence",
        |((from, seconds, every, times, cpus), nodes)| {
            let repeat = repeat(every, times);
            let mut request = whole_node(repeat.periods(period(from, seconds)).ok()?);
            request.extent.cpus = cpus;
            request.extent.nodes = Some(nodes);
            Some((request, repeat))
        },
    )
}

/// Builds a cluster with a running job, a booking horizon, and whichever of these requests fit.
fn busy_cluster(
    booked: &[(ReservationRequest, Repeat)],
    job_hours: u64,
    horizon_days: u64,
) -> TestCluster {
    let mut cluster = TestCluster::with_nodes(&["a", "b"]);
    cluster.submit(timed(2, job_hours));
    cluster.schedule();
    let booking_horizon_seconds = Some(horizon_days * DAY);
    let policy = QueuePolicy { booking_horizon_seconds, ..QueuePolicy::default() };
    cluster.change_rules(RuleChange::Policy(policy));
    for (request, _) in booked {
        drop(cluster.try_reserve("u1", request.clone()));
    }
    cluster
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_time: 10_000, ..ProptestConfig::default() })]

    #[test]
    fn every_offer_is_bookable_for_the_whole_series(
        booked in prop::collection::vec(any_series(), 1..10),
        (request, repeat) in any_series(),
        job_hours in 1..100_u64,
        horizon_days in prop_oneof![10..60_u64, Just(3000)],
    ) {
        let mut cluster = busy_cluster(&booked, job_hours, horizon_days);
        let offers = cluster.suggestions(&request, &repeat);
        let (from, until) = request.periods[0];
        if cluster.try_reserve("u2", request.clone()).is_err() && horizon_days == 3000 {
            prop_assert!(offers.iter().any(|&offer| offer > from), "nothing later is offered");
        }
        for offer in offers {
            prop_assert_eq!(offer.as_millisecond() % 60_000, 0);
            let periods = repeat.periods((offer, offer + until.duration_since(from))).unwrap();
            prop_assert_eq!((periods.len(), periods[0].0), (request.periods.len(), offer));
            let mut cluster = busy_cluster(&booked, job_hours, horizon_days);
            let taken = cluster.try_reserve("u2", ReservationRequest { periods, ..request.clone() });
            prop_assert!(taken.is_ok(), "{offer}: {taken:?}");
        }
    }

    #[test]
    fn every_offer_for_a_move_can_be_taken(
        booked in prop::collection::vec(any_series(), 2..10),
        to_second in HOUR..14 * DAY,
        horizon_days in 10..60_u64,
    ) {
        let id = JobId::reservation(1);
        let move_to = |from| ReservationUpdate::Move { from: Some(from), until: None, on: BTreeSet::new() };
        let cluster = busy_cluster(&booked, 5, horizon_days);
        let change = move_to(period(to_second, 0).0);
        for offer in cluster.scheduler.free_starts_for_change(id, &change, Some(role_of("u1")), cluster.now()) {
            let taken = busy_cluster(&booked, 5, horizon_days).update_reservation(id, move_to(offer));
            prop_assert!(taken.is_ok(), "{offer}: {taken:?}");
        }
    }
}
