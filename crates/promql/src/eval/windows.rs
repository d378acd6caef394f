//! Reads the samples of a selector or a subquery, and finds each step's window in them.

use parking_lot::Mutex;

use super::range_functions::{Window, counter_resets};
use super::{Emit, Evaluator, duplicate_labels};
use crate::answer::Series;
use crate::column::{ABSENT, Column, Identity, Span, Steps, is_present};
use crate::error::Error;
use crate::labels::METRIC_NAME;
use crate::plan::{At, RangeFunction, RangeInput, RangeVector, Scalar};
use crate::source::{Rollups, Samples, Selection, Statistic};

/// Overlapping windows can make one series take minutes, so the time is checked whenever the
/// windows since the last check have held this many samples.
const SAMPLES_BETWEEN_CHECKS: usize = 1 << 20;
/// The memory that each step of a subquery needs for the series that is being worked on: the
/// column, and the times and values that are made from it.
const SUBQUERY_STEP_BYTES: usize = 24;

type TakeSamples<'a> = &'a (dyn Fn(Identity, Samples<'_>) -> Result<(), Error> + Sync);

impl Evaluator<'_> {
    /// Applies `function` to each step's window of each series.
    pub(super) fn windows(
        &self,
        function: RangeFunction,
        range: &RangeVector,
        argument: Option<&Scalar>,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let arguments = argument.map(|scalar| self.scalar(scalar, steps)).transpose()?;
        let arguments = arguments.as_ref().map_or(&[][..], |held| &held.value);
        if function == RangeFunction::Quantile {
            self.annotations.check_quantiles(arguments);
        }
        let ends = self.window_ends(range, steps);
        let windows = Windows { function, arguments, steps, ends, range_ms: range.range_ms };
        self.read(range, ends, function.statistic(), &|mut identity, samples| {
            let values = if function.sees_stale_markers() {
                windows.evaluate(self, samples)?
            } else {
                without_stale_markers(samples, |samples| windows.evaluate(self, samples))?
            };
            if !values.has_values() {
                return Ok(());
            }
            if function.is_counter_increase() {
                self.annotations.check_counter(identity.labels.get(METRIC_NAME));
            }
            identity.drops_name |= !function.keeps_name();
            emit(Column { identity, values })
        })
    }

    /// Answers an instant query that is only a range vector.
    pub(super) fn raw_samples(
        &self,
        range: &RangeVector,
        step: Steps,
    ) -> Result<Vec<Series>, Error> {
        let ends = self.window_ends(range, step);
        let window = ends.start_ms - range.range_ms + 1..=ends.start_ms;
        let memory = self.budget.empty_reservation();
        let matrix = Mutex::new(Vec::new());
        self.read(range, ends, Statistic::All, &|mut identity, samples| {
            let all = samples.times_ms.iter().copied().zip(samples.values.iter().copied());
            let points = Vec::from_iter(
                all.filter(|(time, value)| window.contains(time) && is_present(*value)),
            );
            if !points.is_empty() {
                identity.settle();
                memory.grow(identity.labels.bytes() + size_of_val(&points[..]))?;
                matrix.lock().push(Series { labels: identity.labels, points });
            }
            Ok(())
        })?;
        let mut matrix = matrix.into_inner();
        matrix.sort_by(|a, b| a.labels.cmp(&b.labels));
        if matrix.windows(2).any(|pair| pair[0].labels == pair[1].labels) {
            return Err(duplicate_labels());
        }
        Ok(matrix)
    }

    /// The time at which each step's window ends.
    fn window_ends(&self, range: &RangeVector, steps: Steps) -> Steps {
        let (start_ms, step_ms) = match range.at {
            None => (steps.start_ms, steps.step_ms),
            Some(At::Start) => (*self.times_ms.start(), 0),
            Some(At::End) => (*self.times_ms.end(), 0),
            Some(At::UnixMs(time_ms)) => (time_ms, 0),
        };
        Steps { start_ms: start_ms - range.offset_ms, step_ms, count: steps.count }
    }

    /// Calls `take` with each series' samples for the windows that end at `ends`.
    fn read(
        &self,
        range: &RangeVector,
        ends: Steps,
        statistic: Statistic,
        take: TakeSamples<'_>,
    ) -> Result<(), Error> {
        // A window includes its end, but not its start.
        let first_ms = ends.start_ms - range.range_ms + 1;
        let take = |identity, samples: Samples<'_>| {
            self.check_time()?;
            self.budget.count_samples(samples.values.len())?;
            take(identity, samples)
        };
        self.check_time()?;
        match &range.input {
            RangeInput::Selector(selector) => {
                let selection = Selection {
                    selector,
                    times_ms: first_ms..=ends.end_ms(),
                    step_ms: if ends.step_ms > 0 { ends.step_ms } else { range.range_ms },
                    window_ms: range.range_ms,
                    statistic,
                };
                self.source
                    .select(&selection, &|labels, samples| take(Identity::new(labels), samples))
            }
            &RangeInput::Subquery { ref input, step_ms } => {
                // A subquery's steps are multiples of its step, counted from the Unix epoch.
                let start_ms = first_ms + (-first_ms).rem_euclid(step_ms);
                if start_ms > ends.end_ms() {
                    return Ok(());
                }
                let count = ((ends.end_ms() - start_ms) / step_ms + 1) as usize;
                let _working = self.budget.reserve(count.saturating_mul(SUBQUERY_STEP_BYTES))?;
                let steps = Steps { start_ms, step_ms, count };
                let columns = self.collect(input, steps)?;
                columns.value.into_iter().try_for_each(|column| {
                    let points = column.values.present();
                    let (times_ms, values): (Vec<_>, Vec<_>) =
                        points.map(|(step, value)| (steps.time_ms(step), value)).unzip();
                    take(
                        column.identity,
                        Samples { times_ms: &times_ms, values: &values, rollups: None },
                    )
                })
            }
        }
    }
}

fn without_stale_markers<T>(samples: Samples<'_>, take: impl FnOnce(Samples<'_>) -> T) -> T {
    // Most series have no marker, or only one at their end, and so need not be copied. Unlike
    // `all`, a fold is vectorised.
    let length =
        samples.values.iter().rposition(|&value| is_present(value)).map_or(0, |last| last + 1);
    let values = &samples.values[..length];
    if values.iter().fold(true, |all, &value| all & is_present(value)) {
        return take(Samples { times_ms: &samples.times_ms[..length], values, ..samples });
    }
    fn kept<T: Copy>(column: &[T], values: &[f64]) -> Vec<T> {
        column
            .iter()
            .zip(values)
            .filter(|(_, value)| is_present(**value))
            .map(|(it, _)| *it)
            .collect()
    }
    let counts = kept(samples.rollups.map_or(&[][..], |rollups| rollups.counts), values);
    take(Samples {
        times_ms: &kept(samples.times_ms, values),
        values: &kept(values, values),
        rollups: samples.rollups.map(|rollups| Rollups { counts: &counts, ..rollups }),
    })
}

/// Counts the samples up to each of a series of ascending times.
#[derive(Default)]
struct Cursor {
    count: usize,
    stride: usize,
}

impl Cursor {
    #[inline]
    fn advance(&mut self, times_ms: &[i64], until_ms: i64) -> usize {
        // Samples and steps are both evenly spaced, so the last stride is nearly always right.
        let guess = self.count + self.stride;
        let is_right = guess > 0
            && matches!(times_ms.get(guess - 1..=guess), Some(&[last, next]) if last <= until_ms && until_ms < next);
        if !is_right {
            self.stride = times_ms[self.count..].partition_point(|&time_ms| time_ms <= until_ms);
        }
        self.count += self.stride;
        self.count
    }
}

/// A range function, and the windows that it is applied to.
struct Windows<'a> {
    function: RangeFunction,
    /// The function's scalar argument at each step, if it has one.
    arguments: &'a [f64],
    steps: Steps,
    ends: Steps,
    range_ms: i64,
}

impl Windows<'_> {
    fn evaluate(
        &self,
        evaluator: &Evaluator<'_>,
        samples: Samples<'_>,
    ) -> Result<Span<f64>, Error> {
        let Samples { times_ms, values, rollups } = samples;
        let (Some(&first_ms), Some(&last_ms)) = (times_ms.first(), times_ms.last()) else {
            return Ok(Span::default());
        };
        let needed = self.function.samples_needed();
        let widened_ms = self.range_ms.max(rollups.map_or(0, |it| it.interval_ms * needed as i64));
        let widen_until_ms = rollups.map_or(i64::MIN, |it| it.until_ms + it.interval_ms);
        let reach_ms = if last_ms < widen_until_ms { widened_ms } else { self.range_ms };
        let steps = self.ends.before(first_ms)..self.ends.before(last_ms.saturating_add(reach_ms));
        let resets =
            if self.function.is_counter_increase() { counter_resets(values) } else { Vec::new() };

        let mut span = Span { first: steps.start, items: Vec::with_capacity(steps.len()) };
        let [mut before_start, mut before_end] = <[Cursor; 2]>::default();
        let mut unchecked_samples = 0;
        for step in steps.clone() {
            let end_ms = self.ends.time_ms(step);
            let end = before_end.advance(times_ms, end_ms);
            let mut start = before_start.advance(times_ms, end_ms - self.range_ms);
            let mut length_ms = self.range_ms;
            if end - start < needed && end_ms < widen_until_ms {
                length_ms = widened_ms;
                start = times_ms.partition_point(|&time_ms| time_ms <= end_ms - length_ms);
            }
            if end - start < needed {
                span.items.push(ABSENT);
                continue;
            }
            let window = Window {
                series: &samples,
                resets: &resets,
                samples: start..end,
                end_ms,
                length_ms,
                range_ms: self.range_ms,
            };
            let argument = self.arguments.get(step).copied().unwrap_or_default();
            let value = self.function.apply(&window, argument, self.steps.time_ms(step));
            if self.ends.step_ms == 0 && self.arguments.is_empty() {
                // With an `@` modifier, every step has the same window.
                span.items.resize(steps.len(), value);
                break;
            }
            span.items.push(value);
            unchecked_samples += end - start;
            if unchecked_samples > SAMPLES_BETWEEN_CHECKS {
                unchecked_samples = 0;
                evaluator.check_time()?;
            }
        }
        Ok(span)
    }
}
