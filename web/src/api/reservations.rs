//! The API routes for reservations, and the list of frameworks.

use std::collections::BTreeSet;

use anthill_protocol::api::view::FrameworkView;
use anthill_protocol::reservation::{
    Repeat, ReservationRequest, ReservationResources, ReservationUpdate, ReservationView,
};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::{JobId, Name, RandomId, Rfc3339, User};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{ApiBuilder, NoInput};
use crate::server::error::HttpError;
use crate::server::parameters::period;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PeriodParameters {
    /// The start of the period. The default is now.
    from: Option<String>,
    to: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReserveBody {
    #[schemars(with = "Rfc3339")]
    from: Timestamp,
    #[schemars(with = "Rfc3339")]
    until: Timestamp,
    repeat: Option<Repeat>,
    #[serde(default)]
    name: String,
    /// How many nodes to book. The default is all of `on`, or else one.
    nodes: Option<u32>,
    #[serde(default)]
    on: BTreeSet<Name>,
    #[serde(default)]
    features: BTreeSet<String>,
    /// The CPUs on each node. `memory_bytes` and `gpus` are also per node. With none of the three,
    /// whole nodes are booked.
    cpus: Option<u32>,
    memory_bytes: Option<u64>,
    gpus: Option<u32>,
    /// Other users who may use the reservation, besides the members of the account `group`.
    #[serde(default)]
    users: BTreeSet<String>,
    group: Option<String>,
    #[serde(default)]
    maintenance: bool,
    /// An idempotency key: requests with the same number book only once.
    request_id: Option<u64>,
}

fn reserve(_: &str, body: ReserveBody) -> Result<Request, HttpError> {
    let ReserveBody {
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
    } = body;
    let periods = body.repeat.map_or(Ok(vec![(from, until)]), |it| it.periods((from, until)));
    let periods = periods.map_err(HttpError::bad_request)?;
    let is_maintenance = body.maintenance;
    let extent = ReservationResources { nodes, on, features, cpus, memory_bytes, gpus };
    Ok(Request::Reserve {
        id: body.request_id.map_or_else(RandomId::generate, RandomId),
        request: ReservationRequest { name, periods, extent, users, group, is_maintenance }.into(),
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MoveBody {
    /// The new start. Without `until`, the reservation keeps its length.
    #[schemars(with = "Option<Rfc3339>")]
    from: Option<Timestamp>,
    #[schemars(with = "Option<Rfc3339>")]
    until: Option<Timestamp>,
    #[serde(default)]
    on: BTreeSet<Name>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReleaseBody {
    /// Also release the later occurrences.
    #[serde(default)]
    onward: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HandOverBody {
    to: String,
    /// Also hand over the later occurrences.
    #[serde(default)]
    onward: bool,
}

fn update(id: &str, change: ReservationUpdate) -> Result<Request, HttpError> {
    let reservation = JobId::parse_reservation(id)?;
    Ok(Request::Rebook { id: RandomId::generate(), reservation, change })
}

pub(super) fn routes(api: &mut ApiBuilder) {
    type All = Vec<ReservationView>;
    api.json_route::<_, All>(
        "GET /reservations",
        "Reservations, the earliest first",
        |_, PeriodParameters { from, to }| {
            let [from, to] = period(&from, &to, None)?;
            Ok(Request::Reservations(
                from.unwrap_or_else(Timestamp::now)..to.unwrap_or(Timestamp::MAX),
            ))
        },
    );
    api.json_route::<_, All>(
        "POST /reservations",
        "Book a reservation, and return each occurrence; a conflict gives 409",
        reserve,
    );
    api.json_route::<_, ReservationView>(
        "GET /reservations/{id}",
        "A reservation",
        |id, NoInput {}| Ok(Request::Reservation(JobId::parse_reservation(id)?)),
    );
    api.json_route::<_, ReservationView>(
        "POST /reservations/{id}/move",
        "Move, extend or shorten a reservation",
        |id, MoveBody { from, until, on }| update(id, ReservationUpdate::Move { from, until, on }),
    );
    api.json_route::<_, ReservationView>(
        "POST /reservations/{id}/release",
        "Cancel a reservation, or end it now",
        |id, ReleaseBody { onward }| update(id, ReservationUpdate::Release { onward }),
    );
    api.json_route::<_, ReservationView>(
        "POST /reservations/{id}/hand-over",
        "Give a reservation to another user",
        |id, HandOverBody { to, onward }| {
            update(id, ReservationUpdate::HandOver { to: User::named(to), onward })
        },
    );
    api.json_route::<_, Vec<FrameworkView>>(
        "GET /frameworks",
        "The frameworks, with their tasks",
        |_, NoInput {}| Ok(Request::Frameworks),
    );
}
