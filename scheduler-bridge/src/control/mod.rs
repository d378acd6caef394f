//! The loops that plan job starts, write job records to history, and correct the charges of lost
//! attempts.

mod lost_jobs;
pub(crate) mod placement;
pub(crate) mod publish;
pub(crate) mod settlements;
pub(crate) mod summaries;
