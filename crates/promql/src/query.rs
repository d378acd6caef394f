//! A parsed query, and its evaluation at one time or over a range.

use std::ops::RangeInclusive;

use crate::answer::Answer;
use crate::column::Steps;
use crate::error::Error;
use crate::eval::Evaluator;
use crate::eval::budget::Limits;
use crate::plan::syntax::{self, MAX_TIME_MS};
use crate::plan::{Plan, RangeFunction, RangeInput, RangeVector, Vector};
use crate::selector::Selector;
use crate::source::Source;

/// The most intervals between a range query's steps. Prometheus has the same limit.
const MAX_INTERVALS: i64 = 11_000;

#[derive(Clone, Debug)]
pub struct Query(Plan);

impl Query {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Plan::new(&syntax::parse(text)?).map(Self)
    }

    /// The query's selector, if the query is nothing else, as a `match[]` parameter must be.
    pub fn into_selector(self) -> Result<Selector, Error> {
        if let Plan::Vector(Vector::Windows(RangeFunction::Current, range, _)) = self.0
            && let RangeVector { input: RangeInput::Selector(it), offset_ms: 0, at: None, .. } =
                *range
        {
            return Ok(it);
        }
        Err(syntax::parse_error("expected a series selector, such as up{node=\"a\"}"))
    }

    pub fn instant(
        &self,
        source: &dyn Source,
        time_ms: i64,
        limits: Limits,
    ) -> Result<Answer, Error> {
        check_time(time_ms)?;
        Evaluator::new(source, time_ms..=time_ms, limits).instant(&self.0)
    }

    /// Evaluates the query at the start of `times_ms`, and at every `step_ms` after that.
    pub fn range(
        &self,
        source: &dyn Source,
        times_ms: RangeInclusive<i64>,
        step_ms: i64,
        limits: Limits,
    ) -> Result<Answer, Error> {
        let steps = steps(&times_ms, step_ms)?;
        let evaluator = Evaluator::new(source, times_ms, limits);
        let kind = match &self.0 {
            Plan::Vector(vector) => return evaluator.range(vector, steps),
            Plan::Scalar(scalar) => {
                return evaluator.range(&Vector::OfScalar(scalar.clone()), steps);
            }
            Plan::String(_) => "string",
            Plan::Range(_) => "range vector",
        };
        Err(Error::Invalid(format!(
            "invalid expression type {kind:?} for range query, must be Scalar or instant Vector"
        )))
    }
}

fn check_time(time_ms: i64) -> Result<i64, Error> {
    let valid = Some(time_ms).filter(|time_ms| (-MAX_TIME_MS..=MAX_TIME_MS).contains(time_ms));
    valid.ok_or_else(|| Error::Invalid("the query's time is out of range".into()))
}

fn steps(times_ms: &RangeInclusive<i64>, step_ms: i64) -> Result<Steps, Error> {
    let start_ms = check_time(*times_ms.start())?;
    let length_ms = check_time(*times_ms.end())? - start_ms;
    let fault = if length_ms < 0 {
        "end timestamp must not be before start time"
    } else if step_ms <= 0 {
        "zero or negative query resolution step widths are not accepted. Try a positive integer"
    } else if length_ms / step_ms > MAX_INTERVALS {
        "exceeded maximum resolution of 11,000 points per timeseries. Try decreasing the query \
         resolution (?step=XX)"
    } else {
        let count = (length_ms / step_ms + 1) as usize;
        return Ok(Steps { start_ms, step_ms: step_ms.min(length_ms), count });
    };
    Err(Error::Invalid(fault.into()))
}
