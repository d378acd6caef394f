//! Working beside Slurm, and taking in its past.
//!
//! The leader `follow`s it through its own `commands`. What `squeue` and `sacct` print is read as
//! `row`s, with their `dates` and `gpus`. An import splits a `sacct_file` into rows, and
//! `accounting` folds those into jobs.

mod accounting;
mod commands;
mod dates;
mod follow;
mod gpus;
mod row;
mod sacct_file;

pub use accounting::{Accounting, Passed, Strays};
pub use commands::{ASKS_SLURM, SlurmConfig};
pub use sacct_file::AccountingError;
