//! Rounds metric values for output.

use super::metric;

/// Rounds a value for output. Further digits would be noise, and would triple the size of an
/// answer.
#[inline]
pub fn rounded(value: f64) -> f64 {
    // Fast path: `round` calls the C library, and many values are already whole.
    if value as i64 as f64 == value {
        return value;
    }
    if value.abs() < 1e6 { (value * 1e4).round() / 1e4 } else { value.round() }
}

/// Like [`rounded`], but leaves custom metrics alone, because they can have any magnitude.
pub fn rounded_for(metric: &str, value: f64) -> f64 {
    if metric.starts_with(metric::CUSTOM_PREFIX) { value } else { rounded(value) }
}
