//! What crosses a wire or rests in a file. Internal to Anthill.
//!
//! Start with [`sample`] for history, and [`job`] and [`request`] for decisions.
//! [`message`] lists what agents and collectors say to each other over a `link`.

mod address;
pub mod alert;
#[cfg(feature = "link")]
pub mod answer_budget;
pub mod bits;
#[cfg(feature = "link")]
pub mod blocking;
pub mod changes;
pub mod codec;
pub mod cursor;
pub mod disk;
pub mod dossier;
#[cfg(test)]
mod fuzz;
pub mod hosts;
mod hours;
mod identity;
mod ids;
pub mod import;
pub mod job;
pub mod launch;
#[cfg(feature = "link")]
pub mod link;
pub mod listing;
pub mod message;
pub mod metric;
#[cfg(test)]
#[path = "../../tests/fuzz/mutation.rs"]
mod mutation;
pub mod node;
pub mod owner;
pub mod packed_key;
pub mod pattern;
pub mod placement;
pub mod points;
pub mod prefix;
pub mod profile;
pub mod readings;
pub mod request;
pub mod reservation;
pub mod resources;
#[cfg(feature = "link")]
pub mod room;
pub mod rota;
pub mod rules;
pub mod sample;
mod schema;
pub mod search;
pub mod settings;
pub mod sketch;
pub mod slurm;
pub mod status;
pub mod tenancy;
#[cfg(test)]
mod threshold_tests;
pub mod units;
pub mod usage;
pub mod validation;
pub mod view;

pub use address::{Address, DEFAULT_PORT, https_url};
pub use hours::Hours;
pub use identity::{Identity, Role};
pub use ids::{AttemptId, BadId, JobId, Name, RandomId, Revision, User};
pub use schema::Rfc3339;

/// Of this release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
