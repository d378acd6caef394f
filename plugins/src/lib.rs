//! Runs admins' code. Internal to Anthill.
//!
//! [`Findings`] runs the Rhai scripts in `findings/`, and a site's own, over a job's [`Facts`]. The
//! [`reactions`] watch live values and act on them; the shipped ones are in `reactions/`. Both
//! run in the `sandbox`.
//!
//! What runs a `program` or holds a secret comes only from the machine's own [`Local`] files: the
//! [`Sensors`] that admins add, the commands that reactions may call, and the `mail` server.

mod facts;
mod findings;
pub mod http;
mod local;
mod mail;
#[cfg(test)]
#[path = "../../tests/fuzz/mutation.rs"]
mod mutation;
mod program;
pub mod reactions;
mod sandbox;
mod sensors;
#[cfg(test)]
mod tests;

pub use facts::{Facts, Gpu, NodeFacts, Ranks, SeriesFacts};
pub use findings::Findings;
pub use local::{Local, RemoteWrite, as_written, from_toml};
pub use program::{SYSTEM_PATH, check_owners, check_program, stop_programs};
pub use sandbox::ScriptError;
pub use sensors::{Sensors, prometheus};
