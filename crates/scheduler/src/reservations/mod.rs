pub(crate) mod calendar;
pub(crate) mod deadline;
mod lifecycle;
pub(crate) mod limits;
mod maintenance;
pub(crate) mod presence;
pub(crate) mod reservation;
pub(crate) mod reserved_load;
mod validation;
