//! Divides a span of time into the days or months of a time zone.

use std::ops::Range;

use anthill_protocol::api::usage::UsagePeriod;
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;
use jiff::tz::TimeZone;

const MAX_PERIODS: usize = 40_000;

pub(super) struct Calendar {
    /// The periods' boundaries, in Unix milliseconds. There is one more edge than there are
    /// periods.
    edges: Vec<i64>,
    pub(super) labels: Vec<Option<String>>,
}

impl Calendar {
    pub(super) fn new(
        from_ms: i64,
        to_ms: i64,
        every: Option<UsagePeriod>,
        zone: &TimeZone,
    ) -> Result<Self, ApiError> {
        let Some(every) = every.filter(|_| from_ms < to_ms) else {
            return Ok(Self { edges: vec![from_ms, to_ms.max(from_ms)], labels: vec![None] });
        };
        let invalid = |error: jiff::Error| ApiError::Invalid(error.to_string());
        let mut date =
            zone.to_datetime(Timestamp::from_millisecond(from_ms).map_err(invalid)?).date();
        let mut edges = vec![from_ms];
        let mut labels = Vec::new();
        while edges[labels.len()] < to_ms {
            if labels.len() == MAX_PERIODS {
                return Err(ApiError::Invalid(format!(
                    "the report would have over {MAX_PERIODS} periods; ask for a shorter range"
                )));
            }
            let (format, last) = match every {
                UsagePeriod::Day => ("%Y-%m-%d", date),
                UsagePeriod::Month => ("%Y-%m", date.last_of_month()),
            };
            labels.push(Some(date.strftime(format).to_string()));
            date = last.tomorrow().map_err(invalid)?;
            // Where a clock change skips midnight, this gives the day's first instant.
            edges
                .push(zone.to_timestamp(date.into()).map_err(invalid)?.as_millisecond().min(to_ms));
        }
        Ok(Self { edges, labels })
    }

    pub(super) fn period_of(&self, at_ms: i64) -> Option<usize> {
        let period = self.edges.partition_point(|&edge| edge <= at_ms).checked_sub(1)?;
        (period < self.labels.len()).then_some(period)
    }

    /// Whether anything from `start_ms` up to and including `end_ms` is in some period.
    pub(super) fn overlaps(&self, start_ms: i64, end_ms: i64) -> bool {
        start_ms < self.edges[self.labels.len()] && self.edges[0] <= end_ms
    }

    /// Each period that the span overlaps, with the overlap as a range of fractions of the span.
    pub(super) fn shares(
        &self,
        start_ms: i64,
        end_ms: i64,
    ) -> impl Iterator<Item = (usize, Range<f64>)> {
        // Give an empty span one millisecond, so that it still counts in some period.
        let end_ms = end_ms.max(start_ms + 1);
        let part = move |at_ms: i64| (at_ms - start_ms) as f64 / (end_ms - start_ms) as f64;
        let first = self.period_of(start_ms.max(self.edges[0])).unwrap_or(self.labels.len());
        (first..self.labels.len()).map_while(move |period| {
            let inside = start_ms.max(self.edges[period])..end_ms.min(self.edges[period + 1]);
            (!inside.is_empty()).then(|| (period, part(inside.start)..part(inside.end)))
        })
    }

    /// The edges that lie strictly inside the span.
    pub(super) fn edges_within(&self, start_ms: i64, end_ms: i64) -> &[i64] {
        let later = &self.edges[self.edges.partition_point(|&edge| edge <= start_ms)..];
        &later[..later.iter().take_while(|&&edge| edge < end_ms).count()]
    }

    /// The start of the first period, and the end of the last.
    pub(super) fn whole_ms(&self) -> (i64, i64) {
        (self.edges[0], self.edges[self.labels.len()])
    }

    /// The start and the end of a period.
    pub(super) fn bounds_ms(&self, period: usize) -> (i64, i64) {
        (self.edges[period], self.edges[period + 1])
    }
}
