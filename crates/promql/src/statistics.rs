//! Statistics of a set of values. An aggregation takes them across series, and a function such as
//! `max_over_time` takes them across time. A job's summary takes them across the job's nodes.

/// A statistic that is computed one value at a time.
pub(crate) trait Accumulator: Clone + Default + Send {
    fn add(&mut self, value: f64);
    fn result(&self) -> f64;

    fn of(values: &[f64]) -> f64 {
        let mut accumulator = Self::default();
        values.iter().for_each(|&value| accumulator.add(value));
        accumulator.result()
    }
}

/// A compensated sum, which keeps small terms beside large ones. It also makes the order in which
/// series arrive all but irrelevant to a result.
#[derive(Clone, Default)]
pub(crate) struct Sum {
    total: f64,
    compensation: f64,
}

impl Accumulator for Sum {
    #[inline]
    fn add(&mut self, value: f64) {
        // This is Knuth's two-sum, which finds the rounding error without a branch.
        let total = self.total + value;
        let added = total - self.total;
        self.compensation += (self.total - (total - added)) + (value - added);
        self.total = total;
    }

    fn result(&self) -> f64 {
        // An infinite term makes the compensation NaN.
        if self.compensation.is_finite() { self.total + self.compensation } else { self.total }
    }
}

#[derive(Clone)]
pub(crate) struct Mean {
    sum: Sum,
    count: f64,
    /// A power of two by which the terms are multiplied, so that their sum does not overflow.
    scale: f64,
}

impl Default for Mean {
    fn default() -> Self {
        Self { sum: Sum::default(), count: 0.0, scale: 1.0 }
    }
}

impl Accumulator for Mean {
    #[inline]
    fn add(&mut self, value: f64) {
        if (self.sum.total + value * self.scale).is_infinite()
            && value.is_finite()
            && self.sum.total.is_finite()
        {
            self.scale /= 2.0;
            self.sum.total /= 2.0;
            self.sum.compensation /= 2.0;
        }
        self.sum.add(value * self.scale);
        self.count += 1.0;
    }

    fn result(&self) -> f64 {
        self.sum.result() / self.count / self.scale
    }
}

#[derive(Clone, Default)]
pub(crate) struct Count(f64);

impl Accumulator for Count {
    #[inline]
    fn add(&mut self, _: f64) {
        self.0 += 1.0;
    }

    fn result(&self) -> f64 {
        self.0
    }
}

/// The largest or smallest value. It is NaN only if all values are.
#[derive(Clone)]
pub(crate) struct Extreme<const IS_MAXIMUM: bool>(f64);
pub(crate) type Maximum = Extreme<true>;
pub(crate) type Minimum = Extreme<false>;

impl<const IS_MAXIMUM: bool> Default for Extreme<IS_MAXIMUM> {
    fn default() -> Self {
        Self(f64::NAN)
    }
}

impl<const IS_MAXIMUM: bool> Accumulator for Extreme<IS_MAXIMUM> {
    #[inline]
    fn add(&mut self, value: f64) {
        self.0 = if IS_MAXIMUM { self.0.max(value) } else { self.0.min(value) };
    }

    fn result(&self) -> f64 {
        self.0
    }
}

/// The population variance, by Welford's method.
#[derive(Clone, Default)]
pub(crate) struct Variance {
    count: f64,
    mean: Sum,
    squares: Sum,
}

impl Accumulator for Variance {
    fn add(&mut self, value: f64) {
        self.count += 1.0;
        let deviation = value - self.mean.result();
        self.mean.add(deviation / self.count);
        self.squares.add(deviation * (value - self.mean.result()));
    }

    fn result(&self) -> f64 {
        self.squares.result() / self.count
    }
}

/// What any quantile function returns for a `fraction` that is not from 0 to 1.
pub(crate) fn quantile_out_of_range(fraction: f64) -> Option<f64> {
    (!(0.0..=1.0).contains(&fraction)).then_some(fraction.signum() * f64::INFINITY)
}

/// Interpolates between the two nearest values, with NaN as the smallest. `values` must not be
/// empty, and is reordered.
pub(crate) fn quantile(fraction: f64, values: &mut [f64]) -> f64 {
    quantile_out_of_range(fraction).unwrap_or_else(|| {
        let order = |a: &f64, b: &f64| b.is_nan().cmp(&a.is_nan()).then(a.total_cmp(b));
        let rank = fraction * (values.len() - 1) as f64;
        let (_, &mut lower, above) = values.select_nth_unstable_by(rank as usize, order);
        let upper = above.iter().copied().min_by(order).unwrap_or(lower);
        lower * (1.0 - rank.fract()) + upper * rank.fract()
    })
}

/// What `avg` gives for a group, or `None` if there are no values.
pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| Mean::of(values))
}

/// What `quantile(0.5, …)` gives for a group, or `None` if there are no values. This reorders them.
pub fn median(values: &mut [f64]) -> Option<f64> {
    (!values.is_empty()).then(|| quantile(0.5, values))
}

/// The least-squares line through the samples: its slope for each second, and its value at
/// `origin_ms`.
pub(crate) fn regression(times_ms: &[i64], values: &[f64], origin_ms: i64) -> (f64, f64) {
    if values[0].is_finite() && values.iter().all(|&value| value == values[0]) {
        return (0.0, values[0]);
    }
    let mut sums = <[Sum; 4]>::default();
    for (time_ms, &y) in times_ms.iter().zip(values) {
        let x = (time_ms - origin_ms) as f64 / 1000.0;
        sums.iter_mut().zip([x, y, x * y, x * x]).for_each(|(sum, term)| sum.add(term));
    }
    let [x, y, xy, xx] = sums.map(|sum| sum.result());
    let count = values.len() as f64;
    let slope = (xy - x * y / count) / (xx - x * x / count);
    (slope, (y - slope * x) / count)
}
