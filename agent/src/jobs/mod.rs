//! Carries out the collector's orders, starts supervisors, and ends jobs whose supervisors hang.

pub(crate) mod attempts;
mod checkpoints;
mod clock_steps;
pub(crate) mod stack_checkpoints;
pub(crate) mod step_checkpoints;
pub mod watchdog;
