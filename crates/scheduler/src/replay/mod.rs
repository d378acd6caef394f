pub(crate) mod simulation;
pub(crate) mod trace;
