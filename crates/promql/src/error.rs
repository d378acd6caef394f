//! Why a query has no answer.

/// The variants follow the `errorType` of Prometheus's HTTP API, and so do the messages.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The query or its range is not valid: `bad_data`.
    #[error("{0}")]
    Invalid(String),
    /// The query cannot be evaluated on this data, or is over a limit: `execution`.
    #[error("{0}")]
    Execution(String),
    /// The source said that the query's time was up: `timeout`.
    #[error("query timed out in expression evaluation")]
    Timeout,
    /// The source could not be read: `unavailable`.
    #[error("{0}")]
    Source(String),
}
