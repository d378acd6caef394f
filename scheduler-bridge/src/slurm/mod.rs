//! Working beside Slurm, and taking in its past.
//!
//! The leader `follow`s it through its own `commands`. What `squeue` and `sacct` print is read as
//! `row`s, and so is a file of `accounting` that is to be imported.

mod accounting;
mod commands;
mod follow;
mod row;

pub use accounting::{Accounting, AccountingError, Passed, Strays};
pub use commands::{ASKS_SLURM, SlurmConfig};
