//! The evaluation of PromQL. This crate does no I/O and reads no clock.

mod answer;
mod error;
mod labels;
mod query;
mod selector;
mod source;

pub use answer::{Answer, Series, Value};
pub use error::Error;
pub use labels::{Labels, METRIC_NAME};
pub use query::{Limits, Query, parse_duration_ms};
pub use selector::Selector;
pub use source::{Rollups, STALE, Samples, Selection, Sink, Source, Statistic};
