//! The routes of reservations, and the list of frameworks.

use std::collections::BTreeSet;

use anthill_protocol::request::Request;
use anthill_protocol::reservation::{Extent, Rebooking, Repeat, ReservationView, Wish};
use anthill_protocol::view::FrameworkView;
use anthill_protocol::{JobId, Name, RandomId, Rfc3339, User};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Api, Nothing};
use crate::failure::Failure;
use crate::parameters::period;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Period {
    /// By default, now.
    from: Option<String>,
    to: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Booking {
    #[schemars(with = "Rfc3339")]
    from: Timestamp,
    #[schemars(with = "Rfc3339")]
    until: Timestamp,
    repeat: Option<Repeat>,
    #[serde(default)]
    name: String,
    /// By default all of `on`, or else one.
    nodes: Option<u32>,
    #[serde(default)]
    on: BTreeSet<Name>,
    #[serde(default)]
    features: BTreeSet<String>,
    /// These three are on each node. With none of them, it takes whole nodes.
    cpus: Option<u32>,
    memory_bytes: Option<u64>,
    gpus: Option<u32>,
    /// Who may use it besides: these, and the members of the account `group`.
    #[serde(default)]
    users: BTreeSet<String>,
    group: Option<String>,
    #[serde(default)]
    maintenance: bool,
    /// Repeats with the same number book once.
    request_id: Option<u64>,
}

fn reserve(_: &str, asked: Booking) -> Result<Request, Failure> {
    let Booking {
        from,
        until,
        name,
        nodes,
        on,
        features,
        cpus,
        memory_bytes,
        gpus,
        users,
        group,
        ..
    } = asked;
    let periods = asked.repeat.map_or(Ok(vec![(from, until)]), |it| it.periods((from, until)));
    let (periods, is_maintenance) = (periods.map_err(Failure::bad)?, asked.maintenance);
    let extent = Extent { nodes, on, features, cpus, memory_bytes, gpus };
    Ok(Request::Reserve {
        id: asked.request_id.map_or_else(RandomId::generate, RandomId),
        wish: Wish { name, periods, extent, users, group, is_maintenance }.into(),
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Move {
    /// Alone, it keeps the length.
    #[schemars(with = "Option<Rfc3339>")]
    from: Option<Timestamp>,
    #[schemars(with = "Option<Rfc3339>")]
    until: Option<Timestamp>,
    #[serde(default)]
    on: BTreeSet<Name>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Release {
    /// The later occurrences too.
    #[serde(default)]
    onward: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HandOver {
    to: String,
    /// The later occurrences too.
    #[serde(default)]
    onward: bool,
}

fn rebook(id: &str, change: Rebooking) -> Result<Request, Failure> {
    let reservation = JobId::parse_reservation(id)?;
    Ok(Request::Rebook { id: RandomId::generate(), reservation, change })
}

pub(super) fn routes(api: &mut Api) {
    type All = Vec<ReservationView>;
    api.asks::<_, All>(
        "GET /reservations",
        "Reservations, the earliest first",
        |_, Period { from, to }| {
            let [from, to] = period(&from, &to, None)?;
            Ok(Request::Reservations(
                from.unwrap_or_else(Timestamp::now)..to.unwrap_or(Timestamp::MAX),
            ))
        },
    );
    api.asks::<_, All>(
        "POST /reservations",
        "Book, and get each occurrence; a clash is a 409",
        reserve,
    );
    api.asks::<_, ReservationView>("GET /reservations/{id}", "A reservation", |id, Nothing {}| {
        Ok(Request::Reservation(JobId::parse_reservation(id)?))
    });
    api.asks::<_, ReservationView>(
        "POST /reservations/{id}/move",
        "Move, extend or shorten a reservation",
        |id, Move { from, until, on }| rebook(id, Rebooking::Move { from, until, on }),
    );
    api.asks::<_, ReservationView>(
        "POST /reservations/{id}/release",
        "Cancel a reservation, or end it now",
        |id, Release { onward }| rebook(id, Rebooking::Release { onward }),
    );
    api.asks::<_, ReservationView>(
        "POST /reservations/{id}/hand-over",
        "Give a reservation to another user",
        |id, HandOver { to, onward }| {
            rebook(id, Rebooking::HandOver { to: User::named(to), onward })
        },
    );
    api.asks::<_, Vec<FrameworkView>>(
        "GET /frameworks",
        "The frameworks, with their tasks",
        |_, Nothing {}| Ok(Request::Frameworks),
    );
}
