//! How a rollup's figures are laid out in a block.

use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::tally::Reading;

use crate::encoding::columns::Columns;

/// The time that one row of a rollup or an overview stands for.
pub(crate) const BUCKET_SECONDS: i64 = 300;
/// Each series has this many consecutive columns under its key, holding `f32` bits: the minimum,
/// the mean, the maximum, and the seconds that they represent.
pub(crate) const COLUMNS: usize = 4;

pub(crate) fn each_series(columns: &Columns) -> impl Iterator<Item = (&SeriesKey, Vec<Reading>)> {
    columns.series.as_chunks::<COLUMNS>().0.iter().map(|series| {
        let readings = columns.seconds.iter().enumerate().filter_map(|(row, &second)| {
            let [min, value, max, weight] = series.each_ref().map(|(_, values)| {
                Some(f64::from(f32::from_bits(values.get(row).copied()?? as u32)))
            });
            Some(Reading {
                second,
                value: value?,
                weight: weight?,
                range: (min?, max?),
                total: None,
            })
        });
        (&series[0].0, readings.collect())
    })
}
