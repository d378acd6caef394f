//! The loops that plan job starts and write job records to history.

mod lost_jobs;
pub(crate) mod placement;
pub(crate) mod publish;
pub(crate) mod settlements;
pub(crate) mod summaries;
