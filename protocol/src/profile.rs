//! What history says of a job or a node.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::job::Usage;
use crate::view::JobView;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Series {
    pub metric: String,
    pub node: Name,
    pub labels: BTreeMap<String, String>,
    /// Unix seconds, evenly spaced. A gap is `None`, never zero.
    pub points: Vec<(i64, Option<f64>)>,
    /// Why its gaps may hide samples that exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Statistics {
    pub min: f64,
    pub avg: f64,
    pub max: f64,
}

/// A job's samples, boiled down.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub metrics: BTreeMap<String, Statistics>,
    /// As of the last sample. A finished job's record has the exact figures.
    pub usage: Usage,
    /// Of two summaries of one job, the one made from more samples counts.
    pub samples: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Critical,
    Warning,
    Hint,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
            Self::Hint => "hint",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: String,
    pub severity: Severity,
    pub message: String,
    pub advice: String,
}

/// All that a job's page shows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Profile {
    pub job: JobView,
    /// Each point is a mean over this long, or for levels such as memory, the maximum.
    pub interval_seconds: u64,
    pub series: Vec<Series>,
    /// The whole node's, including the work of others.
    pub node_series: Vec<Series>,
}

/// What to tell whoever reads these series, if they may lack samples.
pub fn caveat<'a>(series: impl IntoIterator<Item = &'a Series>) -> Option<&'a str> {
    series.into_iter().find_map(|one| one.incomplete.as_deref())
}
