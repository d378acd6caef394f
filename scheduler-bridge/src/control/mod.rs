//! The loops that plan job starts, write job records and nodes' outages to history, assess finished jobs, and correct the charges of lost
//! attempts.

pub(crate) mod assessments;
pub(crate) mod availability;
pub(crate) mod live_usage;
mod lost_jobs;
pub(crate) mod placement;
pub(crate) mod publish;
pub(crate) mod settlements;
pub(crate) mod summaries;
