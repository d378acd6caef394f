//! One collector's own data, which [`store::Store`] holds. Nothing here talks to a peer.
//!
//! - `samples` keeps recent chunks in `heads` and a `log`, and seals them into the `segment` files
//!   of a `segment_set`. A query reads the longest of their `copies` with a `read_request`.
//! - `overviews` are derived from the segments. PromQL reads both with a `column_request`, which
//!   returns each `decoded_block`. `rollup_columns` has the layout of a rollup.
//! - `journal` keeps each job record, job blob, `assessment`, alert and admin action as an `entry` in a log.
//! - `catalog` indexes both on disk, and `job_index` lists every job in memory, with its `curves`
//!   and its entry of the `assessment_index`. `run_spans` finds the jobs of a period in it.
//! - `availability` has the journal's entries about when nodes were down, which the job index also holds.
//! - `checkpoints` and `cache_files` keep the files of running jobs, which are often replaced.
//! - `latest`, `remote_write_queue` and `unmeasured` are in memory only.
//! - `disk_guard` and `watermarks` limit what is admitted and record what has expired.

pub(crate) mod assessment;
pub(crate) mod assessment_index;
pub(crate) mod availability;
pub(crate) mod cache_files;
pub(crate) mod catalog;
pub(crate) mod checkpoints;
pub(crate) mod column_request;
pub(crate) mod copies;
pub(crate) mod curves;
pub(crate) mod decoded_block;
mod disk_guard;
pub(crate) mod entry;
mod heads;
pub(crate) mod job_index;
pub(crate) mod journal;
pub(crate) mod latest;
pub(crate) mod log;
pub(crate) mod overviews;
pub(crate) mod read_request;
pub(crate) mod remote_write_queue;
pub(crate) mod rollup_columns;
pub(crate) mod run_spans;
pub(crate) mod samples;
pub(crate) mod segment;
mod segment_set;
pub(crate) mod store;
pub(crate) mod unmeasured;
pub(crate) mod watermarks;
