//! Reads jobs: their records, their start estimates, and the views that users see.

mod admission;
pub(crate) mod estimates;
pub(crate) mod records;
pub(crate) mod views;
pub(crate) mod visibility;
