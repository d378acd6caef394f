//! A finished job from another system's archive.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::job::{JobState, Usage};
use crate::profile::Statistics;
use crate::{JobId, Name};

/// More would not fit in a message.
pub const MAX_IMPORTED_VALUES: usize = 1_500_000;
pub const MAX_IMPORTED_NODES: usize = 20_000;
pub const MAX_BATCH: usize = 2000;

/// What the job was called where it ran. With its start, that tells it from every other.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub cluster: String,
    pub sub_cluster: Option<String>,
    pub job: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImportedJob {
    pub origin: Origin,
    pub name: String,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub state: JobState,
    #[serde(default)]
    pub exit_code: Option<i32>,
    #[serde(default)]
    pub suspended_seconds: u64,
    pub submitted_at: Option<Timestamp>,
    pub started_at: Timestamp,
    pub ended_at: Timestamp,
    /// Each with the job's CPUs there, or zero if the archive does not say.
    pub nodes: Vec<(Name, u32)>,
    pub is_exclusive: bool,
    /// On each node.
    pub gpus: u32,
    pub memory_bytes: Option<u64>,
    pub time_seconds: Option<u64>,
    pub usage: Usage,
    pub script: Option<String>,
    pub recording: Recording,
}

/// Its metrics, under the names and in the units that they came with.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Recording(pub BTreeMap<String, Recorded>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Recorded {
    pub unit: String,
    pub statistics: Statistics,
    /// Between values. The first is at the job's start.
    pub interval_seconds: u64,
    pub series: Vec<RecordedSeries>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecordedSeries {
    pub node: Name,
    pub gpu: Option<String>,
    pub values: Vec<Option<f64>>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct Imported {
    pub id: JobId,
    /// False if it was there already, and nothing has changed.
    pub is_new: bool,
}
