//! What would happen to a job if it were submitted. Scripts rely on the JSON form of this type.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::{JobId, Name};

/// The answer for a job that the queue would accept. For an array, it describes the first task.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DryRunView {
    /// The id that the next job will get. A dry run does not use it up.
    pub next_id: JobId,
    pub partition: String,
    pub account: String,
    /// The time limit, with the partition's default filled in.
    pub time_seconds: Option<u64>,
    /// The CPUs that the job would hold or, without an estimate, the fewest that it would hold.
    pub cpus: u64,
    /// The estimated start, if the time limits of the jobs ahead of it allow one.
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub expected_start_at: Option<Timestamp>,
    /// The nodes on which the job starts in that estimate.
    pub nodes: Vec<Name>,
}
