//! Runs the scripts and programs that admins add. This crate is internal to Anthill. Start reading
//! at [`reactions`].
//!
//! - `scripting` is the sandbox that all Rhai scripts run in.
//! - `findings` runs scripts over a job's [`Facts`] to explain why it was slow or wasteful. The
//!   shipped scripts are in the crate's `findings/` directory.
//! - [`reactions`] runs scripts that watch live values, raise alerts and act on them. The shipped
//!   ones are in the crate's `reactions/` directory.
//! - `sensors` reads the [`CustomSensors`] that admins add.
//! - `delivery` sends HTTP requests and e-mail, and runs programs.
//!
//! Anything that runs a program or holds a secret is configured only in the machine's own files,
//! which `local_config` loads as [`LocalPlugins`]: sensors, the commands that reactions may call,
//! and the mail server.

pub mod delivery;
mod findings;
mod local_config;
pub mod reactions;
mod scripting;
mod sensors;

pub use delivery::permissions::{PermissionError, check_owners, check_program};
pub use delivery::program::stop_programs;
pub use findings::Findings;
pub use findings::advice::Admission;
pub use findings::facts::{Facts, GpuFacts, NodeFacts, RankFacts, SeriesFacts, UsualRun};
pub use local_config::toml_file::{TomlFileError, deserialize_as_text, from_toml};
pub use local_config::{LocalPlugins, RemoteWrite};
pub use scripting::sandbox::ScriptError;
pub use sensors::CustomSensors;
