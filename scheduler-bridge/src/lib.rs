//! Joins the scheduler to monitoring, and authorises and routes requests. Internal to Anthill.
//!
//! [`Bridge`] is a running collector: a set of services, each of which holds only the handles that
//! it uses. Changes to the queue and the settings are committed through the consensus crate.
//!
//! From the lowest layer up:
//!
//! - `error` and `urls`: why a collector stops, and where its pages are.
//! - `auth`: the cluster's keys, callers, tokens and access rules.
//! - `agents`: orders to agents, queries to them, and the load on their nodes.
//! - `jobs`: finds job records, decides how much of each a user may see, and builds the views.
//! - `control`: the loops that plan job starts, write job records to history, and correct the
//!   charges of lost attempts.
//! - `slurm`: mirrors Slurm's queue, and forwards actions to Slurm.
//! - `alerting`: runs reactions, and handles alerts and e-mail notifications.
//! - `cluster`: enrolment, key rotation, backups, and the data directory of a collector that is not running.
//! - `mesos`: the Mesos scheduler API, through which frameworks receive offers.
//! - `api`: the router, and the handlers for jobs, their steps and updates, accounts, reservations,
//!   queries and administration.
//! - `server`: accepts connections from agents, peers and guests.
//! - `bridge`: builds the services and runs their loops.
//!
//! Start with `bridge`, then `api/router.rs`, which authorises every user's request.

mod agents;
mod alerting;
mod api;
mod auth;
mod bridge;
pub mod cluster;
mod control;
mod error;
mod jobs;
mod mesos;
mod server;
mod slurm;
#[cfg(test)]
mod tests;
mod urls;

pub use anthill_collector::look_up_uid;
pub use api::credentials::BrowserSession;
pub use auth::caller::Caller;
pub use auth::tokens::TokenPurpose;
pub use bridge::{Bridge, BridgeConfig};
pub use cluster::backup::Backup;
pub use cluster::data_dir::has_disk_space;
pub use error::{BridgeError, Remedy};
pub use jobs::visibility::JobRights;
pub use mesos::{MESOS_VERSION, MesosCall, MesosReply};
pub use slurm::SlurmConfig;
