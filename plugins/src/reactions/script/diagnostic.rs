//! Describes what is wrong with a reaction, and on which line.

use rhai::{EvalAltResult, ParseError, Position};

use crate::reactions::queries::QueryError;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Diagnostic {
    #[error(transparent)]
    Syntax(#[from] ParseError),
    /// Rhai's message, which includes its own position.
    #[error("{0}")]
    Runtime(String),
    #[error("{0} ({1})")]
    Query(QueryError, Position),
    #[error("a reaction needs a condition, such as `fn fires(node) {{ … }}`")]
    NoCondition,
    #[error("{why} (line {line})")]
    AtLine { why: String, line: usize },
}

impl Diagnostic {
    /// Reports `why` at the line on which `name` is first used.
    pub(super) fn at(source: &str, name: &str, why: impl ToString) -> Self {
        let has_name = |line| words(line).any(|word| word.eq_ignore_ascii_case(name));
        let line = code_lines(source).position(has_name).unwrap_or(0) + 1;
        Self::AtLine { why: why.to_string(), line }
    }
}

/// The message of a run-time error, without the calls that led to it.
pub(super) fn explain(error: &EvalAltResult) -> String {
    error.unwrap_inner().to_string().replace("Runtime error: ", "")
}

/// The script's lines, each without its `//` comment.
pub(super) fn code_lines(source: &str) -> impl Iterator<Item = &str> {
    source.lines().filter_map(|line| line.split("//").next())
}

pub(super) fn words(source: &str) -> impl Iterator<Item = &str> {
    source.split(|c: char| !(c.is_alphanumeric() || c == '_')).filter(|word| !word.is_empty())
}
