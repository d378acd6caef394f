//! Query results about a job or node: series, findings and profiles.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::view::JobView;
use crate::ids::Name;
use crate::telemetry::downsampled::DownsampledSeries;
use crate::telemetry::points::{Point, Points};

pub use crate::telemetry::tally::Statistics;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Series {
    pub metric: String,
    pub node: Name,
    pub labels: BTreeMap<String, String>,
    /// Values at evenly spaced Unix seconds. A gap is null, never zero.
    #[schemars(with = "Vec<Point>")]
    pub points: Points,
    /// The unit, for an imported metric.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// If present, why the gaps may hide samples that exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<String>,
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
    /// The figures that the finding is based on.
    pub evidence: BTreeMap<String, f64>,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub from: Option<Timestamp>,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub to: Option<Timestamp>,
    pub nodes: Vec<Name>,
}

/// A finding as lists of jobs show it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FindingLabel {
    pub kind: String,
    pub severity: Severity,
}

/// Everything that a job's page shows.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Profile {
    pub job: JobView,
    pub sketch: DownsampledSeries,
    /// Whether a narrower range would have finer points.
    pub has_finer: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Script {
    /// The script's name. For a finding, this is the kind that it reports.
    pub kind: String,
    pub r#type: ScriptType,
    /// False for a script that the site has added or changed.
    pub shipped: bool,
    pub status: ScriptStatus,
    /// The source code. Only admins see the source of the site's own reactions, because it may hold
    /// secrets.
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

/// Returns a warning for the user if any of these series may be missing samples.
pub fn incomplete_warning<'a>(series: impl IntoIterator<Item = &'a Series>) -> Option<&'a str> {
    series.into_iter().find_map(|one| one.incomplete.as_deref())
}
