//! Reservations: validation, limits, lifecycle, maintenance and job deadlines.

pub(crate) mod deadline;
mod free_starts;
mod lifecycle;
pub(crate) mod limits;
mod maintenance;
mod presence;
pub(crate) mod reserved_load;
mod validation;
