//! Samples a quantity that is known at every moment, such as the length of the queue.

use std::ops::Range;

use anthill_promql::{Error, Labels, STALE, Samples, Selection, Selector, Sink, Statistic};

/// The interval between samples when a query reads whole windows, as if Prometheus had scraped them.
const SAMPLE_INTERVAL_MS: i64 = 15_000;
/// A longer range has its samples further apart.
const MAX_SAMPLES: i64 = 20_000;

/// The times at which to sample, in ascending order.
pub(super) struct StepTimes {
    times_ms: Vec<i64>,
    /// The start of the period, if a series that begins and ends between two consecutive times must
    /// get a sample too.
    short_lived_from_ms: Option<i64>,
}

impl StepTimes {
    /// Chooses times at a regular interval. For a plain selector, and for windows so short that
    /// regular samples would miss them, the times are the query's own steps instead.
    pub(super) fn new(selection: &Selection, now_ms: i64) -> Self {
        let first_ms = *selection.times_ms.start();
        let last_ms = *selection.times_ms.end();
        let steps_ms = (last_ms - first_ms - selection.window_ms + 1).max(0);
        let step_ms = selection.step_ms.max(1);
        let regular_ms = SAMPLE_INTERVAL_MS.max((last_ms - first_ms) / MAX_SAMPLES);
        let is_plain = (selection.statistic == Statistic::Current
            || selection.window_ms < regular_ms)
            && steps_ms / step_ms <= MAX_SAMPLES;
        let (span_ms, interval_ms) = match is_plain {
            true => (steps_ms, step_ms),
            false => (last_ms - first_ms, regular_ms),
        };
        let all = (0..=span_ms / interval_ms).rev().map(|back| last_ms - back * interval_ms);
        // The future is not known, so the last sample is of the present.
        let mut times_ms = Vec::from_iter(all.map(|time_ms| time_ms.min(now_ms)));
        times_ms.dedup();
        Self { times_ms, short_lived_from_ms: (!is_plain).then_some(first_ms) }
    }

    /// One sample of each series that exists at any time in the period.
    pub(super) fn for_search(times_ms: &Range<i64>, now_ms: i64) -> Self {
        let last_ms = (times_ms.end - 1).min(now_ms);
        let short_lived_from_ms = Some(times_ms.start);
        Self {
            times_ms: Vec::from_iter((last_ms >= times_ms.start).then_some(last_ms)),
            short_lived_from_ms,
        }
    }

    fn within(&self, period: &Range<i64>) -> &[i64] {
        let [start, end] =
            [period.start, period.end].map(|edge| self.times_ms.partition_point(|&it| it < edge));
        self.times_ms.get(start..end).unwrap_or_default()
    }

    /// If a series begins and ends between two consecutive times, returns the time of its one
    /// sample.
    fn short_life(&self, period: &Range<i64>) -> Option<i64> {
        let first_ms = period.start.max(self.short_lived_from_ms?);
        (first_ms < period.end && first_ms <= *self.times_ms.last()?).then_some(first_ms)
    }

    /// Whether something that exists during `period` has any sample.
    pub(super) fn touch(&self, period: &Range<i64>) -> bool {
        let is_in_span = self.times_ms.last().is_some_and(|&last_ms| period.start <= last_ms)
            && period.end
                > self.short_lived_from_ms.or(self.times_ms.first().copied()).unwrap_or(0);
        is_in_span && (!self.within(period).is_empty() || self.short_life(period).is_some())
    }

    /// Supplies a series that `exists` for a period, if the selector matches it. Its value is the
    /// sum of the `changes` so far, each of which has a time.
    pub(super) fn emit(
        &self,
        selector: &Selector,
        labels: Labels,
        exists: Range<i64>,
        changes: Vec<(i64, f64)>,
        sink: &Sink,
    ) -> Result<(), Error> {
        self.emit_periods(selector, labels, &[exists], changes, sink)
    }

    /// Like [`Self::emit`], for a series that exists in several periods, given in order.
    pub(super) fn emit_periods(
        &self,
        selector: &Selector,
        labels: Labels,
        periods: &[Range<i64>],
        mut changes: Vec<(i64, f64)>,
        sink: &Sink,
    ) -> Result<(), Error> {
        if !selector.matches(&labels) {
            return Ok(());
        }
        changes.sort_unstable_by_key(|&(time_ms, _)| time_ms);
        let mut changes = changes.into_iter().peekable();
        let mut level = 0.0;
        let mut times_ms = Vec::new();
        let mut values = Vec::new();
        for period in periods {
            let regular = self.within(period);
            let single = self.short_life(period).filter(|_| regular.is_empty());
            for time_ms in regular.iter().copied().chain(single) {
                while let Some((_, change)) = changes.next_if(|&(at_ms, _)| at_ms <= time_ms) {
                    level += change;
                }
                // One period may begin just as the one before it ends.
                while times_ms.pop_if(|last_ms| *last_ms >= time_ms).is_some() {
                    values.pop();
                }
                times_ms.push(time_ms);
                values.push(level);
            }
            if period.end < i64::MAX && times_ms.last().is_some_and(|&last| last < period.end) {
                times_ms.push(period.end);
                values.push(STALE);
            }
        }
        if times_ms.is_empty() {
            return Ok(());
        }
        sink(labels, Samples { times_ms: &times_ms, values: &values, rollups: None })
    }
}
