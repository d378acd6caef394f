//! What history says of a job or a node.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::points::{Point, Points};
use crate::sketch::Sketch;
use crate::view::JobView;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Series {
    pub metric: String,
    pub node: Name,
    pub labels: BTreeMap<String, String>,
    /// Unix seconds, evenly spaced. A gap is `None`, never zero.
    #[schemars(with = "Vec<Point>")]
    pub points: Points,
    /// For an imported metric.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Why its gaps may hide samples that exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Statistics {
    pub min: f64,
    pub avg: f64,
    pub max: f64,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub kind: String,
    pub severity: Severity,
    pub message: String,
    pub advice: String,
    /// The figures that it rests on.
    pub evidence: BTreeMap<String, f64>,
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub from: Option<Timestamp>,
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub to: Option<Timestamp>,
    pub nodes: Vec<Name>,
}

/// All that a job's page shows.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Profile {
    pub job: JobView,
    pub sketch: Sketch,
    /// Whether a narrower range would have finer points.
    pub has_finer: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Script {
    /// Its name, which for a finding is the kind that it finds.
    pub kind: String,
    pub r#type: ScriptType,
    /// False for one that the site has added or changed.
    pub shipped: bool,
    pub status: ScriptStatus,
    /// Only admins see those of the reactions that the site has added, which may hold secrets.
    pub source: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScriptType {
    Finding,
    Reaction,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScriptStatus {
    On,
    DryRun,
    /// A shipped reaction, which does nothing until it is added.
    Example,
}

/// What to tell whoever reads these series, if they may lack samples.
pub fn caveat<'a>(series: impl IntoIterator<Item = &'a Series>) -> Option<&'a str> {
    series.into_iter().find_map(|one| one.incomplete.as_deref())
}
