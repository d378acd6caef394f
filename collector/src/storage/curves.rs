//! Usage curves, which describe when during its run an attempt used its resources.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A curve from a summary omits points as long as it stays within this fraction of the total. A
/// steady job then needs no points.
pub(crate) const TOLERANCE: f64 = 0.002;

/// A total that grows over a run, as points of (fraction of the time, fraction of the total)
/// between the implied (0, 0) and (1, 1). With no points, it grows evenly.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Curve(Box<[(f32, f32)]>);

type Point = (f64, f64);

fn interpolate(from: Point, to: Point, time: f64) -> f64 {
    if to.0 > from.0 { from.1 + (to.1 - from.1) * (time - from.0) / (to.0 - from.0) } else { to.1 }
}

impl Curve {
    /// Fits a curve to `readings`, which are cumulative amounts at Unix milliseconds, in order.
    pub(crate) fn through(
        readings: &[(i64, f64)],
        run_ms: &Range<i64>,
        total: f64,
        tolerance: f64,
    ) -> Self {
        if total.is_nan() || total <= 0.0 {
            return Self::default();
        }
        let mut points = vec![(0.0, 0.0)];
        for &(at_ms, amount) in
            readings.iter().filter(|(at, _)| run_ms.start < *at && *at < run_ms.end)
        {
            let time = (at_ms - run_ms.start) as f64 / (run_ms.end - run_ms.start) as f64;
            points.push((time, (amount / total).max(points[points.len() - 1].1).min(1.0)));
        }
        points.push((1.0, 1.0));
        let mut kept = Vec::new();
        let mut anchor = 0;
        for next in 2..points.len() {
            let error = |point: &Point| {
                (interpolate(points[anchor], points[next], point.0) - point.1).abs()
            };
            if points[anchor + 1..next].iter().any(|point| error(point) > tolerance) {
                anchor = next - 1;
                kept.push((points[anchor].0 as f32, points[anchor].1 as f32));
            }
        }
        Self(kept.into())
    }

    fn at(&self, time: f64) -> f64 {
        let point = |&(time, part): &(f32, f32)| (f64::from(time), f64::from(part));
        let (before, after) =
            self.0.split_at(self.0.partition_point(|one| f64::from(one.0) < time));
        interpolate(
            before.last().map_or((0.0, 0.0), point),
            after.first().map_or((1.0, 1.0), point),
            time,
        )
    }

    /// The fraction of the total that falls in this fraction of the time.
    pub(crate) fn fraction_in(&self, time: &Range<f64>) -> f64 {
        if self.0.is_empty() {
            time.end - time.start
        } else {
            self.at(time.end) - self.at(time.start)
        }
    }
}

/// The curves of one attempt.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct UsageCurves {
    /// The attempt's start, which distinguishes it from the job's other attempts.
    pub(crate) start_ms: i64,
    /// The time for which the attempt was not suspended.
    pub(crate) held: Curve,
    pub(crate) cpu: Curve,
    pub(crate) energy: Curve,
}

impl UsageCurves {
    /// Returns `None` if the curves are equivalent to an even split.
    pub(crate) fn unless_even(self) -> Option<Box<Self>> {
        let is_even = [&self.held, &self.cpu, &self.energy].iter().all(|curve| curve.0.is_empty());
        (!is_even).then(|| self.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_keeps_a_point_only_if_it_is_off_by_more_than_the_tolerance() {
        let with_bend =
            |bend: f64| Curve::through(&[(500, 0.5 + bend)], &(0..1000), 1.0, TOLERANCE);
        assert!(with_bend(0.9 * TOLERANCE).0.is_empty());
        let bent = with_bend(1.1 * TOLERANCE).fraction_in(&(0.0..0.5));
        assert!((bent - (0.5 + 1.1 * TOLERANCE)).abs() < 1e-6, "{bent}");
    }
}
