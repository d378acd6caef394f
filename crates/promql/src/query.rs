//! A parsed query, and its evaluation at one time or over a range.

use promql_parser::parser::Expr;

use crate::answer::Answer;
use crate::error::Error;
use crate::selector::Selector;
use crate::source::Source;

/// What one query may use. Its time is limited by [`Source::is_cancelled`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most samples that the source may supply, in all.
    pub samples: u64,
    /// The most memory that intermediate results and the answer may hold at once.
    pub memory_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Query(Expr);

impl Query {
    pub fn parse(text: &str) -> Result<Self, Error> {
        promql_parser::parser::parse(text).map(Self).map_err(Error::Invalid)
    }

    /// The query's selector, if the query is nothing else, as a `match[]` parameter must be.
    pub fn into_selector(self) -> Result<Selector, Error> {
        match &self.0 {
            Expr::VectorSelector(selector) => Selector::new(selector),
            _ => Err(Error::Invalid("expected a series selector".into())),
        }
    }

    pub fn instant(&self, _: &dyn Source, _time_ms: i64, _: Limits) -> Result<Answer, Error> {
        Err(Error::Execution("PromQL is not evaluated yet".into()))
    }

    pub fn range(
        &self,
        source: &dyn Source,
        times_ms: std::ops::RangeInclusive<i64>,
        _step_ms: i64,
        limits: Limits,
    ) -> Result<Answer, Error> {
        self.instant(source, *times_ms.start(), limits)
    }
}

/// Reads a duration such as `1h30m`, in milliseconds.
pub fn parse_duration_ms(text: &str) -> Option<i64> {
    promql_parser::util::parse_duration(text).ok()?.as_millis().try_into().ok()
}
