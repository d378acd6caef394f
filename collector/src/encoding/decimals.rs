//! Turns a column of floats into whole numbers, without loss.
//!
//! Most floats from added sensors were short decimals, such as 195.21. The deltas of their bit
//! patterns look random, whereas those of 19521 are small, and can be predicted from other columns.

use serde::Serialize;

use super::deltas;

const MAX_PLACES: u8 = 15;
/// How far a float's bit pattern may be from its decimal's. An exporter's arithmetic often leaves
/// such an error, as in 2.0020000000000002.
const MAX_CORRECTION: u64 = 2;

/// How to turn a column's whole numbers back into its floats.
#[derive(Clone, Serialize)]
pub(super) struct Decimals {
    pub(super) places: u8,
    /// What must be added to each known value's bit pattern. Empty if that is always zero.
    #[serde(with = "serde_bytes")]
    pub(super) corrections: Vec<u8>,
}

/// Ten to the power of `places`. The power is exact, so that every machine decodes the same bits.
fn scale(places: u8) -> f64 {
    10_u64.pow(places.into()) as f64
}

fn bits_of(number: i64, scale: f64) -> i64 {
    (number as f64 / scale).to_bits() as i64
}

/// The whole number and the correction that give a float's bit pattern, if they exist.
fn split(bits: i64, scale: f64) -> Option<(i64, i64)> {
    let number = (f64::from_bits(bits as u64) * scale).round() as i64;
    let correction = bits.wrapping_sub(bits_of(number, scale));
    (correction.unsigned_abs() <= MAX_CORRECTION).then_some((number, correction))
}

impl Decimals {
    /// Replaces bit patterns with whole numbers, unless they are all the same or one has no short
    /// decimal form.
    pub(super) fn convert(values: &mut [Option<i64>]) -> Option<Self> {
        let known = || values.iter().copied().flatten();
        let first = known().next()?;
        known().find(|&bits| bits != first)?;
        let (places, parts) = (0..=MAX_PLACES).find_map(|places| {
            let scale = scale(places);
            let parts: Option<Vec<_>> = known().map(|bits| split(bits, scale)).collect();
            Some((places, parts?))
        })?;
        for (value, (number, _)) in values.iter_mut().flatten().zip(&parts) {
            *value = *number;
        }
        let corrections = Vec::from_iter(parts.iter().map(|&(_, correction)| correction));
        let is_exact = corrections.iter().all(|&correction| correction == 0);
        let corrections = if is_exact { Vec::new() } else { deltas::encode(&corrections, &[]) };
        Some(Self { places, corrections })
    }

    /// Undoes [`Self::convert`]. Returns `None` if `self` is malformed.
    pub(super) fn restore(&self, values: &mut [Option<i64>]) -> Option<()> {
        let scale = (self.places <= MAX_PLACES).then(|| scale(self.places))?;
        let corrections = match &self.corrections[..] {
            [] => Vec::new(),
            bytes => deltas::decode(bytes, values.iter().flatten().count(), &[])?,
        };
        for (place, value) in values.iter_mut().flatten().enumerate() {
            *value = bits_of(*value, scale).wrapping_add(*corrections.get(place).unwrap_or(&0));
        }
        Some(())
    }
}
