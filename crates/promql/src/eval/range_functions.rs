//! The functions of one window of one series, such as `rate` and `max_over_time`.

use std::ops::Range;

use super::seconds;
use crate::column::{ABSENT, is_present};
use crate::counter::{CounterStep, is_reset};
use crate::plan::RangeFunction;
use crate::source::{Samples, Statistic};
use crate::statistics::{self, Accumulator, Maximum, Mean, Minimum, Sum, Variance};

/// A series is taken to reach a window's edge if the gap is under this many times the mean spacing
/// of its samples.
const EXTRAPOLATION_THRESHOLD: f64 = 1.1;

pub(super) struct Window<'a> {
    pub(super) series: &'a Samples<'a>,
    /// The result of [`counter_resets`] for the series, if the function needs it.
    pub(super) resets: &'a [usize],
    /// The indexes of the window's samples in the series.
    pub(super) samples: Range<usize>,
    pub(super) end_ms: i64,
    /// The window's length, which is more than `range_ms` if it was widened to hold rollups.
    pub(super) length_ms: i64,
    /// The length that the query asked for.
    pub(super) range_ms: i64,
}

/// Returns the index of the last value before each reset, which is where a counter falls. Finding
/// these once for a series lets a rate take the same time for a window of any length.
pub(super) fn counter_resets(values: &[f64]) -> Vec<usize> {
    let falls = || values.iter().zip(values.iter().skip(1)).map(|(a, b)| is_reset(b - a));
    // Few counters have a reset. Unlike `any`, a fold is vectorised.
    if !falls().fold(false, |any, fell| any | fell) {
        return Vec::new();
    }
    falls().enumerate().filter_map(|(index, fell)| fell.then_some(index)).collect()
}

impl RangeFunction {
    pub(super) fn statistic(self) -> Statistic {
        match self {
            Self::Current | Self::CurrentTime => Statistic::Current,
            Self::Last | Self::Present => Statistic::Last,
            Self::Rate | Self::Increase | Self::InstantRate | Self::Resets => Statistic::Increase,
            Self::Minimum => Statistic::Minimum,
            Self::Maximum => Statistic::Maximum,
            Self::Count | Self::Sum | Self::Mean => Statistic::Mean,
            _ => Statistic::All,
        }
    }

    pub(super) fn samples_needed(self) -> usize {
        match self {
            Self::Rate | Self::Increase | Self::Delta => 2,
            Self::InstantRate | Self::InstantDelta | Self::Derivative | Self::PredictLinear => 2,
            _ => 1,
        }
    }

    pub(super) fn sees_stale_markers(self) -> bool {
        matches!(self, Self::Current | Self::CurrentTime)
    }

    pub(super) fn keeps_name(self) -> bool {
        matches!(self, Self::Current | Self::First | Self::Last)
    }

    pub(super) fn is_counter_increase(self) -> bool {
        matches!(self, Self::Rate | Self::Increase)
    }

    /// `window` must have at least [`Self::samples_needed`] samples.
    #[inline]
    pub(super) fn apply(self, window: &Window<'_>, argument: f64, step_time_ms: i64) -> f64 {
        let times_ms = &window.series.times_ms[window.samples.clone()];
        let values = &window.series.values[window.samples.clone()];
        let last = values.len() - 1;
        let pairs = || values.iter().zip(&values[1..]);
        match self {
            // A stale marker is the same NaN as `ABSENT`.
            Self::Current | Self::Last => values[last],
            Self::CurrentTime if is_present(values[last]) => seconds(times_ms[last]),
            Self::CurrentTime => ABSENT,
            Self::First => values[0],
            Self::Present => 1.0,
            Self::Rate => window.extrapolated_change(true) / seconds(window.length_ms),
            Self::Increase => window.extrapolated_change(true) * window.share(),
            Self::Delta => window.extrapolated_change(false) * window.share(),
            Self::InstantRate => {
                let change = values[last] - values[last - 1];
                let interval_ms = times_ms[last] - times_ms[last - 1];
                CounterStep { change, interval_ms }.rate_across_reset(values[last])
            }
            Self::InstantDelta => values[last] - values[last - 1],
            Self::Derivative => statistics::regression(times_ms, values, times_ms[0]).0,
            Self::PredictLinear => {
                let (slope, now) = statistics::regression(times_ms, values, step_time_ms);
                now + slope * argument
            }
            Self::Changes => {
                pairs().filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan())).count() as f64
            }
            Self::Resets => counter_resets(values).len() as f64,
            Self::Count => window.count() * window.share(),
            Self::Sum => window.sum() * window.share(),
            Self::Mean if window.rollup_counts().is_empty() => Mean::of(values),
            Self::Mean => window.sum() / window.count(),
            Self::Minimum => Minimum::of(values),
            Self::Maximum => Maximum::of(values),
            Self::Variance => Variance::of(values),
            Self::Deviation => Variance::of(values).sqrt(),
            Self::Quantile => statistics::quantile(argument, &mut values.to_vec()),
        }
    }
}

impl Window<'_> {
    /// The requested range as a fraction of the window. This is below 1 if the window was widened.
    fn share(&self) -> f64 {
        self.range_ms as f64 / self.length_ms as f64
    }

    /// How many raw samples each of the window's first samples stands for.
    fn rollup_counts(&self) -> &[f64] {
        let counts = self.series.rollups.map_or(&[][..], |rollups| rollups.counts);
        counts.get(self.samples.start..self.samples.end.min(counts.len())).unwrap_or_default()
    }

    fn count(&self) -> f64 {
        let counts = self.rollup_counts();
        counts.iter().sum::<f64>() + (self.samples.len() - counts.len()) as f64
    }

    fn sum(&self) -> f64 {
        let counts = self.rollup_counts();
        let (means, raw) = self.series.values[self.samples.clone()].split_at(counts.len());
        means.iter().zip(counts).map(|(mean, count)| mean * count).sum::<f64>() + Sum::of(raw)
    }

    /// The change from the first sample to the last, extended towards the window's edges by
    /// Prometheus's rules.
    #[inline]
    fn extrapolated_change(&self, is_counter: bool) -> f64 {
        let Samples { times_ms, values, rollups } = *self.series;
        let first = self.samples.start;
        let last = self.samples.end - 1;
        let resets = self.resets[self.resets.partition_point(|&index| index < first)..].iter();
        let lost = resets.take_while(|&&index| index < last).map(|&index| values[index]);
        let change = lost.fold(values[last] - values[first], |change, lost| change + lost);

        let sampled_ms = (times_ms[last] - times_ms[first]) as f64;
        let mean_spacing_ms = sampled_ms / (last - first) as f64;
        // Where a series begins or ends inside the window, it is extended by half a spacing.
        let extension_ms = |gap_ms: i64, spacing_ms: f64| {
            let gap_ms = gap_ms as f64;
            if gap_ms < spacing_ms * EXTRAPOLATION_THRESHOLD { gap_ms } else { spacing_ms / 2.0 }
        };
        // In a window that begins with rollups and ends with raw samples, the mean spacing is too
        // short to judge the first gap by.
        let first_spacing_ms = rollups
            .filter(|rollups| times_ms[first] <= rollups.until_ms)
            .map_or(mean_spacing_ms, |rollups| mean_spacing_ms.max(rollups.interval_ms as f64));
        let start_ms = self.end_ms - self.length_ms;
        let mut before_ms = extension_ms(times_ms[first] - start_ms, first_spacing_ms);
        if is_counter && change > 0.0 && values[first] >= 0.0 {
            // A counter is not extended back below zero.
            before_ms = before_ms.min(sampled_ms * (values[first] / change));
        }
        let after_ms = extension_ms(self.end_ms - times_ms[last], mean_spacing_ms);
        change * ((before_ms + sampled_ms + after_ms) / sampled_ms)
    }
}
