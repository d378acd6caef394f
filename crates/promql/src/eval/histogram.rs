//! Quantiles and fractions of classic histograms, which have one series for each bucket.

use super::aggregate::Groups;
use super::{Emit, Evaluator};
use crate::column::{ABSENT, Column, Identity, Steps};
use crate::error::Error;
use crate::labels::METRIC_NAME;
use crate::plan::{HistogramFunction, Vector};
use crate::statistics::quantile_out_of_range;

const BOUND_LABEL: &str = "le";
/// Counts that differ by less than this fraction differ only by rounding.
const COUNT_TOLERANCE: f64 = 1e-12;

#[derive(Clone, Copy)]
struct Bucket {
    bound: f64,
    /// The number of observations up to `bound`, including those in lower buckets.
    count: f64,
}

impl Evaluator<'_> {
    pub(super) fn histogram(
        &self,
        input: &Vector,
        function: &HistogramFunction,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let histograms = Groups::<Vec<Bucket>>::new(self);
        self.vector(input, steps, &|Column { identity: Identity { mut labels, .. }, values }| {
            let text = labels.get(BOUND_LABEL);
            let Ok(bound) = text.parse() else {
                self.annotations.malformed_bucket(labels.get(METRIC_NAME), text);
                return Ok(());
            };
            labels.remove(BOUND_LABEL);
            let histogram = Identity { labels, drops_name: true };
            histograms.push(histogram, &values, |count| Bucket { bound, count })
        })?;
        match function {
            HistogramFunction::Quantile(fraction) => {
                let fractions = self.scalar(fraction, steps)?;
                self.annotations.check_quantiles(&fractions.value);
                histograms.emit(self, emit, |labels, step, buckets| {
                    if buckets.is_empty() {
                        return ABSENT;
                    }
                    sort_and_merge(buckets);
                    if make_monotonic(buckets) {
                        self.annotations.decreasing_buckets(labels.get(METRIC_NAME));
                    }
                    quantile(fractions.value[step], buckets)
                })
            }
            HistogramFunction::Fraction { lower, upper } => {
                let lower = self.scalar(lower, steps)?;
                let upper = self.scalar(upper, steps)?;
                histograms.emit(self, emit, |_, step, buckets| {
                    if buckets.is_empty() {
                        return ABSENT;
                    }
                    sort_and_merge(buckets);
                    fraction(lower.value[step], upper.value[step], buckets)
                })
            }
        }
    }
}

/// Buckets are merged if their labels spell the same bound differently.
fn sort_and_merge(buckets: &mut Vec<Bucket>) {
    buckets.sort_by(|a, b| a.bound.total_cmp(&b.bound));
    buckets.dedup_by(|next, kept| {
        let is_same = next.bound == kept.bound;
        if is_same {
            kept.count += next.count;
        }
        is_same
    });
}

/// Raises each count to the one before it. Returns whether any was lower by more than rounding.
fn make_monotonic(buckets: &mut [Bucket]) -> bool {
    let mut has_decreased = false;
    let mut highest = buckets[0].count;
    for Bucket { count, .. } in buckets {
        let is_rounding =
            (*count - highest).abs() < COUNT_TOLERANCE * (count.abs() + highest.abs());
        has_decreased |= *count < highest && !is_rounding;
        if is_rounding || *count < highest {
            *count = highest;
        }
        highest = *count;
    }
    has_decreased
}

/// The number of observations, unless there are none or the last bucket is missing.
fn total(buckets: &[Bucket]) -> Option<f64> {
    buckets
        .last()
        .filter(|last| last.bound == f64::INFINITY && last.count != 0.0)
        .map(|it| it.count)
}

/// Returns an empty bucket whose bound is where the first bucket begins. That is zero if the first
/// bucket's own bound is positive, and otherwise minus infinity.
fn floor(buckets: &[Bucket]) -> Bucket {
    Bucket { bound: if buckets[0].bound > 0.0 { 0.0 } else { f64::NEG_INFINITY }, count: 0.0 }
}

fn quantile(fraction: f64, buckets: &[Bucket]) -> f64 {
    if let Some(result) = quantile_out_of_range(fraction) {
        return result;
    }
    let Some(total) = total(buckets).filter(|_| buckets.len() > 1) else { return f64::NAN };
    let rank = fraction * total;
    let mut below = floor(buckets);
    for &bucket in &buckets[..buckets.len() - 1] {
        if bucket.count >= rank && below.bound.is_infinite() {
            return bucket.bound;
        }
        if bucket.count >= rank {
            let share = (rank - below.count) / (bucket.count - below.count);
            return below.bound + (bucket.bound - below.bound) * share;
        }
        below = bucket;
    }
    below.bound
}

fn fraction(lower: f64, upper: f64, buckets: &[Bucket]) -> f64 {
    match total(buckets) {
        Some(_) if lower >= upper => 0.0,
        Some(total) if lower < upper => {
            let [lower, upper] = [lower, upper].map(|value| count_up_to(value, buckets).min(total));
            (upper - lower) / total
        }
        _ => f64::NAN,
    }
}

/// Estimates how many observations are at most `value`. Those of a bucket that has an infinite end
/// are taken to lie at that end.
fn count_up_to(value: f64, buckets: &[Bucket]) -> f64 {
    let mut below = floor(buckets);
    for &bucket in buckets {
        if value <= below.bound {
            break;
        }
        if value < bucket.bound && below.bound.is_finite() {
            let share = (value - below.bound) / (bucket.bound - below.bound);
            return below.count + (bucket.count - below.count) * share;
        }
        below = bucket;
    }
    below.count
}
