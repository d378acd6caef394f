//! The evaluation of PromQL. This crate does no I/O and reads no clock.
//!
//! A caller parses a [`Query`], and evaluates it against its own [`Source`] of series. Start
//! reading at `query`, and then `eval`.
//!
//! | Module | What it holds |
//! |---|---|
//! | `labels`, `selector`, `source` | Series, and how the caller supplies them |
//! | `answer`, `error` | What a query returns |
//! | `column` | A series' values at all steps, which is what operators pass to each other |
//! | `counter` | Resets and rates, which Anthill's other queries and its reactions use too |
//! | `statistics` | Sums, means and quantiles, across series or across time |
//! | `plan` | A query's text as a typed tree; the table of functions |
//! | `eval` | Windows, rates, aggregations, joins and limits |

mod answer;
mod column;
mod counter;
mod error;
mod eval;
mod labels;
mod plan;
mod query;
mod selector;
mod source;
mod statistics;

pub use answer::{Answer, Series, Value, format_value};
pub use counter::CounterStep;
pub use error::Error;
pub use eval::budget::Limits;
pub use labels::{Labels, METRIC_NAME};
pub use plan::syntax::parse_duration_ms;
pub use query::Query;
pub use selector::Selector;
pub use source::{Rollups, STALE, Samples, Selection, Sink, Source, Statistic};
pub use statistics::{mean, median};
