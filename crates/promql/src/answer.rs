//! What a query returns.

use crate::labels::Labels;

#[derive(Clone, Debug)]
pub struct Answer {
    pub value: Value,
    /// The `warnings` of Prometheus's HTTP API.
    pub warnings: Vec<String>,
    /// The `infos` of Prometheus's HTTP API.
    pub infos: Vec<String>,
}

/// An instant query's value holds at the query's time. A range query always gives a matrix.
#[derive(Clone, Debug)]
pub enum Value {
    Scalar(f64),
    String(String),
    Vector(Vec<(Labels, f64)>),
    /// The series are sorted by their labels, and each has at least one point.
    Matrix(Vec<Series>),
}

#[derive(Clone, Debug)]
pub struct Series {
    pub labels: Labels,
    /// Each point's Unix time in milliseconds, and its value.
    pub points: Vec<(i64, f64)>,
}

/// Writes a value as Prometheus does in labels and messages.
pub fn format_value(value: f64) -> String {
    match value {
        f64::INFINITY => "+Inf".into(),
        f64::NEG_INFINITY => "-Inf".into(),
        _ => value.to_string(),
    }
}
