//! Builds the records that `scontrol show reservation` prints.

use anthill_client::client::Client;
use anthill_protocol::config::settings::{SchedulerMode, SettingsView};
use anthill_protocol::ids::hosts;
use anthill_protocol::reservation::{ReservationState, ReservationView};
use anthill_protocol::rpc::request::Request;
use anthill_slurm::time::{format_instant, long_time};
use anyhow::{Result, ensure};
use jiff::Timestamp;

use crate::args::reservation_names;

fn record(reservation: &ReservationView) -> Vec<String> {
    let ReservationView { id, holder, users, group, from, until, allocation, .. } = reservation;
    let cpus: u64 = allocation.iter().map(|share| u64::from(share.cpus)).sum();
    let guests = users.iter().filter(|user| *user != holder);
    let users: Vec<&str> = [holder].into_iter().chain(guests).map(String::as_str).collect();
    vec![
        format!(
            "ReservationName={} StartTime={} EndTime={} Duration={}",
            reservation_names::name(reservation),
            format_instant(Some(*from), ""),
            format_instant(Some(*until), ""),
            long_time(until.duration_since(*from).as_secs().unsigned_abs())
        ),
        format!(
            "Nodes={} NodeCnt={} CoreCnt={cpus} Features=(null) PartitionName=(null) Flags={}",
            hosts::fold(allocation.iter().map(|share| &share.node)),
            allocation.len(),
            if reservation.maintenance { "MAINT" } else { "" }
        ),
        format!("TRES=cpu={cpus}"),
        format!(
            "Users={} Groups=(null) Accounts={} Licenses=(null) State={}",
            users.join(","),
            group.as_deref().unwrap_or("(null)"),
            if reservation.state == ReservationState::Active { "ACTIVE" } else { "INACTIVE" }
        ),
        format!("Id={id}"),
    ]
}

/// Lists the reservations that have not ended, or those of them with this id or name.
pub(super) async fn records(client: &Client, named: Option<&str>) -> Result<Vec<Vec<String>>> {
    let settings: SettingsView = client.request(Request::Settings).await?;
    ensure!(
        settings.policy.scheduler != SchedulerMode::Slurm,
        "Slurm runs this cluster's jobs, so ask Slurm's own scontrol for its reservations"
    );
    let all = reservation_names::list(client, Timestamp::now()).await?;
    let is_meant = |one: &&ReservationView| {
        !one.state.is_over() && named.is_none_or(|it| it == one.name || it == one.id.to_string())
    };
    let records: Vec<_> = all.iter().filter(is_meant).map(record).collect();
    ensure!(
        named.is_none() || !records.is_empty(),
        "Reservation {:.70} not found",
        named.unwrap_or_default()
    );
    Ok(records)
}
