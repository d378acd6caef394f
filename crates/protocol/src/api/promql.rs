//! The requests of Prometheus's HTTP API, and their answers. Times are Unix milliseconds.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// Whether a scrape of `/metrics` has node_exporter's series, which only a small cluster can give.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScrapedSeries {
    /// Includes node_exporter's series. The scrape fails if the cluster is too large for that.
    All,
    /// Includes only Anthill's own series.
    Anthill,
    /// Includes node_exporter's series if the cluster is small enough.
    Automatic,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PromqlRequest {
    pub question: PromqlQuestion,
    /// A time limit, which applies only if it is shorter than the collector's own.
    pub timeout_ms: Option<u64>,
    /// The most series, names or values to return.
    pub limit: Option<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum PromqlQuestion {
    /// Evaluates a query at one time, which by default is the collector's present.
    Instant {
        query: String,
        time_ms: Option<i64>,
    },
    Range {
        query: String,
        times_ms: RangeInclusive<i64>,
        step_ms: i64,
    },
    Series(SeriesSearch),
    LabelNames(SeriesSearch),
    LabelValues(String, SeriesSearch),
    /// The type and description of one metric, or of all.
    Metadata(Option<String>),
}

impl From<PromqlQuestion> for PromqlRequest {
    fn from(question: PromqlQuestion) -> Self {
        Self { question, timeout_ms: None, limit: None }
    }
}

/// Selects the series that existed in a period and match any of the selectors. No selectors means
/// all series.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SeriesSearch {
    pub selectors: Vec<String>,
    pub start_ms: Option<i64>,
    pub end_ms: Option<i64>,
}

/// A series' labels, including `__name__`, sorted by name.
pub type LabelSet = Vec<(String, String)>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PromqlSeries {
    pub labels: LabelSet,
    pub points: Vec<(i64, f64)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MetricMetadata {
    /// `counter`, `gauge` or `unknown`.
    pub r#type: String,
    pub help: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum PromqlData {
    Scalar(i64, f64),
    String(i64, String),
    /// Series that each have one point.
    Vector(Vec<PromqlSeries>),
    Matrix(Vec<PromqlSeries>),
    LabelSets(Vec<LabelSet>),
    Names(Vec<String>),
    Metadata(BTreeMap<String, MetricMetadata>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PromqlAnswer {
    pub data: PromqlData,
    /// Why the answer may be incomplete or inexact.
    pub warnings: Vec<String>,
    /// Hints about the query itself.
    pub infos: Vec<String>,
}

/// The failures that Prometheus's clients tell apart.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum PromqlError {
    #[error("{0}")]
    BadData(String),
    #[error("{0}")]
    Execution(String),
    #[error("{0}")]
    Timeout(String),
    #[error("{0}")]
    Unavailable(String),
}

pub type PromqlOutcome = Result<PromqlAnswer, PromqlError>;
