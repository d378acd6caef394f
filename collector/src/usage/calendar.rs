//! Cuts a span of time into the days or months of a time zone.

use std::ops::Range;

use anthill_protocol::request::Refusal;
use anthill_protocol::usage::Every;
use jiff::Timestamp;
use jiff::tz::TimeZone;

const MAX_PERIODS: usize = 40_000;

pub(super) struct Calendar {
    /// Unix milliseconds. There is one more than there are periods.
    edges: Vec<i64>,
    pub(super) labels: Vec<Option<String>>,
}

impl Calendar {
    pub(super) fn new(
        from_ms: i64,
        to_ms: i64,
        every: Option<Every>,
        zone: &TimeZone,
    ) -> Result<Self, Refusal> {
        let Some(every) = every.filter(|_| from_ms < to_ms) else {
            return Ok(Self { edges: vec![from_ms, to_ms.max(from_ms)], labels: vec![None] });
        };
        let invalid = |error: jiff::Error| Refusal::Invalid(error.to_string());
        let mut date =
            zone.to_datetime(Timestamp::from_millisecond(from_ms).map_err(invalid)?).date();
        let (mut edges, mut labels) = (vec![from_ms], Vec::new());
        while edges[labels.len()] < to_ms {
            if labels.len() == MAX_PERIODS {
                return Err(Refusal::Invalid(format!(
                    "that is over {MAX_PERIODS} periods, so ask for a shorter range"
                )));
            }
            let (format, last) = match every {
                Every::Day => ("%Y-%m-%d", date),
                Every::Month => ("%Y-%m", date.last_of_month()),
            };
            labels.push(Some(date.strftime(format).to_string()));
            date = last.tomorrow().map_err(invalid)?;
            // Where midnight is skipped, this is the day's first instant.
            edges
                .push(zone.to_timestamp(date.into()).map_err(invalid)?.as_millisecond().min(to_ms));
        }
        Ok(Self { edges, labels })
    }

    pub(super) fn period_of(&self, at_ms: i64) -> Option<usize> {
        let period = self.edges.partition_point(|&edge| edge <= at_ms).checked_sub(1)?;
        (period < self.labels.len()).then_some(period)
    }

    /// Each period that the span is in, with the part of the span that is, from 0 to 1.
    pub(super) fn shares(
        &self,
        start_ms: i64,
        end_ms: i64,
    ) -> impl Iterator<Item = (usize, Range<f64>)> {
        // What took no time still happened.
        let end_ms = end_ms.max(start_ms + 1);
        let part = move |at_ms: i64| (at_ms - start_ms) as f64 / (end_ms - start_ms) as f64;
        let first = self.period_of(start_ms.max(self.edges[0])).unwrap_or(self.labels.len());
        (first..self.labels.len()).map_while(move |period| {
            let inside = start_ms.max(self.edges[period])..end_ms.min(self.edges[period + 1]);
            (!inside.is_empty()).then(|| (period, part(inside.start)..part(inside.end)))
        })
    }

    /// The edges that cut the span in two.
    pub(super) fn edges_within(&self, start_ms: i64, end_ms: i64) -> &[i64] {
        let later = &self.edges[self.edges.partition_point(|&edge| edge <= start_ms)..];
        &later[..later.iter().take_while(|&&edge| edge < end_ms).count()]
    }

    /// How much of the period is within `bounds`.
    pub(super) fn seconds(&self, period: usize, (from_ms, to_ms): (i64, i64)) -> f64 {
        (self.edges[period + 1].min(to_ms) - self.edges[period].max(from_ms)).max(0) as f64 / 1000.0
    }
}
