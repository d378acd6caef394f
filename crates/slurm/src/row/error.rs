//! Why a row of `squeue` or `sacct` output cannot be read.

/// Each message continues a sentence that has named the row, so "it" is the row.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RowError {
    #[error("it has no {0}")]
    Missing(String),
    #[error("{column} cannot be {text:.80?}")]
    BadValue { column: String, text: String },
    #[error("{column} cannot be {text:.80?}; {why}")]
    BadTime { column: String, text: String, why: String },
    #[error("it ends before it starts")]
    EndsBeforeStart,
    #[error("it cannot have {0} CPUs")]
    TooManyCpus(u64),
    #[error("its {0} is truncated; use --parsable2")]
    Truncated(String),
    #[error("it has {found} columns, but the header has {wanted}")]
    ColumnCount { found: usize, wanted: usize },
    #[error("in its step on line {line}, {why}")]
    InStep { line: u64, why: Box<RowError> },
    #[error("this step belongs to job {0:.80}, which has no row")]
    StepWithoutJob(String),
    #[error("this step does not follow its job; import it from a file")]
    StepOutOfOrder,
}
