//! The data types that Anthill sends between processes and stores in files. This crate is internal
//! to Anthill.
//!
//! From the lowest layer up:
//!
//! - `units`: parses and formats durations, sizes and times.
//! - `ids`: job ids, machine names, addresses, certificate identities and tokens.
//! - `encoding`: MessagePack, bit-level helpers and checksummed files.
//! - `telemetry`: metrics, samples and their compressed forms.
//! - `job`: what a job asks for, how it is launched and changed, and its record and steps.
//! - `alert`, `config`, `reservation` and `node`: alerts, settings, queue rules (with budgets,
//!   classes of service and licenses), reservations and nodes.
//! - `api`: the queries and views behind the commands and the HTTP API.
//! - `rpc`: users' requests, and the messages between agents and collectors.
//!
//! Start with `telemetry::sample` for monitoring, and with `job` and `rpc::request` for scheduling.

pub mod alert;
pub mod api;
pub mod config;
pub mod encoding;
#[cfg(test)]
mod fuzz;
pub mod ids;
pub mod job;
pub mod node;
pub mod reservation;
pub mod rpc;
pub mod telemetry;
#[cfg(test)]
mod threshold_tests;
pub mod units;

pub use config::hours::Hours;
pub use ids::address::{Address, DEFAULT_PORT, https_url};
pub use ids::identity::{Identity, Role};
pub use ids::schema::Rfc3339;
pub use ids::{AttemptId, JobId, Name, ParseIdError, RandomId, Revision, User};

/// The version of this release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
