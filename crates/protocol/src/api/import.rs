//! Finished jobs imported from another system's archive.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::profile::Statistics;
use crate::ids::{JobId, Name};
use crate::job::record::Origin;
use crate::job::{JobState, Usage};

/// The most metric values in one import. More would not fit in a message.
pub const MAX_IMPORTED_VALUES: usize = 1_500_000;
pub const MAX_IMPORTED_NODES: usize = 20_000;
pub const MAX_BATCH: usize = 2000;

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
    /// Each node, with the job's CPU count there, or zero if the archive does not give it.
    pub nodes: Vec<(Name, u32)>,
    pub is_exclusive: bool,
    /// GPUs per node.
    pub gpus: u32,
    pub memory_bytes: Option<u64>,
    pub time_seconds: Option<u64>,
    pub usage: Usage,
    pub script: Option<String>,
    pub recording: ImportedMetrics,
}

/// An imported job's metrics, with their original names and units.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ImportedMetrics(pub BTreeMap<String, ImportedMetric>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImportedMetric {
    pub unit: String,
    pub statistics: Statistics,
    /// The time between values. The first value is at the job's start.
    pub interval_seconds: u64,
    pub series: Vec<ImportedSeries>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ImportedSeries {
    pub node: Name,
    pub gpu: Option<String>,
    pub values: Vec<Option<f64>>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct ImportOutcome {
    pub id: JobId,
    /// False if the job had already been imported, in which case nothing changed.
    pub is_new: bool,
}
