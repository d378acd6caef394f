//! Converts between reservations' ids and the names that Slurm's commands know them by.

use std::collections::BTreeMap;

use anthill_client::client::Client;
use anthill_protocol::JobId;
use anthill_protocol::reservation::ReservationView;
use anthill_protocol::rpc::request::Request;
use anyhow::{Context, Result};
use jiff::Timestamp;

use super::getopt::ParsedOption;
use crate::cluster::current_user_name;

/// The names of reservations that were booked without one.
const DEFAULT_NAMES: [&str; 2] = ["reservation", "maintenance"];

/// Returns a reservation's name, or its id if the name is a default or would be read as an id.
pub(crate) fn name(reservation: &ReservationView) -> String {
    let ReservationView { id, name, .. } = reservation;
    let is_usable =
        !DEFAULT_NAMES.contains(&name.as_str()) && JobId::parse_reservation(name).is_err();
    if is_usable { name.clone() } else { id.to_string() }
}

/// Lists the reservations that end after `from`, earliest first.
pub(crate) async fn list(client: &Client, from: Timestamp) -> Result<Vec<ReservationView>> {
    Ok(client.request(Request::Reservations(from..Timestamp::MAX)).await?)
}

pub(crate) struct ReservationNames(BTreeMap<JobId, String>);

impl ReservationNames {
    /// Fetches the names of the reservations that end after `from`, or none if that is `None`.
    pub(crate) async fn fetch(client: &Client, from: Option<Timestamp>) -> Result<Self> {
        let all = match from {
            Some(from) => list(client, from).await?,
            None => Vec::new(),
        };
        Ok(Self(all.iter().map(|one| (one.id, name(one))).collect()))
    }

    /// Returns a reservation's name, or its id if the cluster no longer has the reservation.
    pub(crate) fn get(&self, id: JobId) -> String {
        self.0.get(&id).cloned().unwrap_or_else(|| id.to_string())
    }
}

/// Finds the reservation that an option gives by id or by name. Names need not be unique, so those
/// that the user may use come first. A repeating reservation stands for its earliest occurrence
/// that has not ended.
pub(crate) async fn resolve(client: &Client, option: &ParsedOption) -> Result<JobId> {
    let text = option.text().trim();
    if let Ok(id) = JobId::parse_reservation(text) {
        return Ok(id);
    }
    let mut named = list(client, Timestamp::now()).await?;
    named.retain(|one| one.name == text && !one.state.is_over());
    let user = current_user_name();
    let is_own = |one: &ReservationView| one.holder == user || one.users.contains(&user);
    if named.iter().any(is_own) {
        named.retain(is_own);
    }
    let first = named.first().with_context(|| option.message("no reservation has this name"))?;
    let series = |one: &ReservationView| one.series.unwrap_or(one.id);
    match named.iter().find(|one| series(one) != series(first)) {
        Some(other) => Err(option
            .error(format_args!("both {} and {} have this name, so give an id", first.id, other.id))
            .into()),
        None => Ok(first.id),
    }
}
