//! Parses a workload trace, and runs it through the scheduler in virtual time.

pub(crate) mod simulation;
pub(crate) mod trace;
