//! The built-in scheduler, as a pure state machine. Internal to Anthill.
//!
//! Nothing here does I/O or reads a clock. [`Scheduler::apply`] replays committed [`Event`]s, and
//! [`Scheduler::plan`] looks at live node state and proposes the next ones. Only the decisions
//! are committed, so a replay needs no metrics.

mod admission;
mod change;
mod plan;
mod recovery;
mod state;
#[cfg(test)]
mod tests;

pub use plan::{LiveNode, Plan, WaitReason};
pub use state::{Effect, Event, Job, Node, Reply, Scheduler, Stamp};
