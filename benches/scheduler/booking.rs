//! Measures booking a reservation on a node that already has 19,200 others.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::Instant;

use anthill_protocol::node::Inventory;
use anthill_protocol::reservation::{ReservationRequest, ReservationResources};
use anthill_protocol::{RandomId, Revision, User};
use anthill_scheduler::{BookerRole, Event, EventStamp, Scheduler};
use jiff::Timestamp;

/// The calendar has this many daily series, each of one CPU, that begin half an hour apart.
const SERIES: i64 = 48;
const DAYS: i64 = 400;
const HOUR_SECONDS: i64 = 3600;
const DAY_SECONDS: i64 = 24 * HOUR_SECONDS;
const ROUNDS: usize = 5;
const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const ROLE: Option<BookerRole> = Some(BookerRole::Admin);

fn daily(cpus: u32, first_second: i64, seconds: i64, days: i64) -> ReservationRequest {
    let at = |second| Timestamp::from_second(second).unwrap();
    let starts = (0..days).map(|day| first_second + day * DAY_SECONDS);
    ReservationRequest {
        periods: starts.map(|start| (at(start), at(start + seconds))).collect(),
        extent: ReservationResources { cpus: Some(cpus), ..ReservationResources::default() },
        ..ReservationRequest::default()
    }
}

/// Does what a collector does with a request: checks it, and then either books it or looks for other
/// starts. Returns whether it was booked.
fn book(scheduler: &mut Scheduler, number: i64, asked: &ReservationRequest) -> bool {
    let request = RandomId(number as u64);
    let user = User { name: format!("u{number}"), uid: 1 + number as u32 };
    if scheduler.check_reservation((request, &user), asked, ROLE, NOW).is_err() {
        black_box(scheduler.free_starts(&user, asked, &|only| Some(vec![only]), ROLE, NOW));
        return false;
    }
    let reservation_request = asked.clone().into();
    let guest_uids = BTreeMap::new();
    let event = Event::Reserve { request, user, reservation_request, guest_uids, role: ROLE };
    scheduler.apply(EventStamp { revision: Revision::default(), at: NOW }, event).0.is_ok()
}

/// The times in milliseconds for each case.
pub(crate) fn measure() -> Vec<(String, Vec<f64>)> {
    let mut full = Scheduler::default();
    let inventory =
        Inventory { offered_cpus: 64, offered_memory_bytes: 256 << 30, ..Inventory::default() };
    let node = "node".parse().unwrap();
    let joined = Event::Joined { node, inventory: inventory.into(), is_workstation: false };
    full.apply(EventStamp { revision: Revision::default(), at: NOW }, joined).0.unwrap();
    for series in 0..SERIES {
        assert!(book(&mut full, series, &daily(1, series * HOUR_SECONDS / 2, HOUR_SECONDS, DAYS)));
    }
    let cases = [
        ("Booking an hour", daily(1, DAY_SECONDS, HOUR_SECONDS, 1), true),
        ("Booking a daily hour for 400 days", daily(1, 0, HOUR_SECONDS, DAYS), true),
        ("Booking 400 days at a stretch", daily(1, 0, DAYS * DAY_SECONDS, 1), true),
        ("Refusing an hour, with other starts", daily(64, DAY_SECONDS, HOUR_SECONDS, 1), false),
    ];
    let times = cases.map(|(case, asked, is_accepted)| {
        let rounds = (0..ROUNDS).map(|_| {
            let mut scheduler = full.clone();
            let since = Instant::now();
            assert_eq!(book(&mut scheduler, SERIES, &asked), is_accepted);
            since.elapsed().as_secs_f64() * 1000.0
        });
        (case.into(), rounds.collect())
    });
    times.into()
}
