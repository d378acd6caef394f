//! The API routes for reservations, and the list of frameworks.

use std::collections::BTreeSet;

use anthill_protocol::api::view::FrameworkView;
use anthill_protocol::ids::hosts;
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
    /// If `from` has passed, begin at once. Otherwise a start over a minute ago is refused.
    #[serde(default)]
    may_start_late: bool,
    repeat: Option<Repeat>,
    #[serde(default)]
    name: String,
    /// How many nodes to book. The default is all of `on`, or else one.
    nodes: Option<u32>,
    /// The nodes to choose from, as names or host lists such as `node[01-04]`.
    #[serde(default)]
    on: Vec<String>,
    #[serde(default)]
    features: BTreeSet<String>,
    /// The CPUs on each node. `memory_bytes` and `gpus` are also per node. With none of the three,
    /// whole nodes are booked.
    cpus: Option<u32>,
    /// Take all of each node's CPUs. Otherwise memory or GPUs without `cpus` come with one.
    #[serde(default)]
    all_cpus: bool,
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

fn node_names(lists: &[String]) -> Result<BTreeSet<Name>, HttpError> {
    if lists.is_empty() {
        return Ok(BTreeSet::new());
    }
    // The lists are joined so that the limit on a list's hosts applies to all of them together.
    hosts::parse(&lists.join(",")).map_err(HttpError::bad_request)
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
        all_cpus,
        repeat,
        may_start_late,
        memory_bytes,
        gpus,
        users,
        group,
        ..
    } = body;
    let periods = repeat.as_ref().map_or(Ok(vec![(from, until)]), |it| it.periods((from, until)));
    let periods = periods.map_err(HttpError::bad_request)?;
    let is_maintenance = body.maintenance;
    let on = node_names(&on)?;
    let extent = ReservationResources { nodes, on, features, cpus, memory_bytes, gpus, all_cpus };
    Ok(Request::Reserve {
        id: body.request_id.map_or_else(RandomId::generate, RandomId),
        request: ReservationRequest { name, periods, extent, users, group, is_maintenance }.into(),
        repeat,
        may_start_late,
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
    /// The new nodes, as names or host lists such as `node[01-04]`.
    #[serde(default)]
    on: Vec<String>,
    /// Refuse the change unless the reservation still has this `sequence`.
    if_sequence: Option<u32>,
    /// An idempotency key: requests with the same number take effect only once.
    request_id: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReleaseBody {
    /// Also release the later occurrences.
    #[serde(default)]
    onward: bool,
    /// Refuse the change unless the reservation still has this `sequence`.
    if_sequence: Option<u32>,
    /// An idempotency key: requests with the same number take effect only once.
    request_id: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HandOverBody {
    to: String,
    /// Also hand over the later occurrences.
    #[serde(default)]
    onward: bool,
    /// Refuse the change unless the reservation still has this `sequence`.
    if_sequence: Option<u32>,
    /// An idempotency key: requests with the same number take effect only once.
    request_id: Option<u64>,
}

fn update(
    id: &str,
    change: ReservationUpdate,
    if_sequence: Option<u32>,
    request_id: Option<u64>,
) -> Result<Request, HttpError> {
    let reservation = JobId::parse_reservation(id)?;
    let id = request_id.map_or_else(RandomId::generate, RandomId);
    Ok(Request::Rebook { id, reservation, change, if_sequence })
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
        |id, MoveBody { from, until, on, if_sequence, request_id }| {
            let on = node_names(&on)?;
            update(id, ReservationUpdate::Move { from, until, on }, if_sequence, request_id)
        },
    );
    api.json_route::<_, ReservationView>(
        "POST /reservations/{id}/release",
        "Cancel a reservation, or end it now",
        |id, ReleaseBody { onward, if_sequence, request_id }| {
            update(id, ReservationUpdate::Release { onward }, if_sequence, request_id)
        },
    );
    api.json_route::<_, ReservationView>(
        "POST /reservations/{id}/hand-over",
        "Give a reservation to another user",
        |id, HandOverBody { to, onward, if_sequence, request_id }| {
            update(
                id,
                ReservationUpdate::HandOver { to: User::named(to), onward },
                if_sequence,
                request_id,
            )
        },
    );
    api.json_route::<_, Vec<FrameworkView>>(
        "GET /frameworks",
        "The frameworks, with their tasks",
        |_, NoInput {}| Ok(Request::Frameworks),
    );
}
