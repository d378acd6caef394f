pub mod bootstrap;
pub(crate) mod log;
pub(crate) mod state_machine;
