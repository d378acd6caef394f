//! A chunk of samples, decoded into a column per series.

use anthill_protocol::metric::SeriesKey;
use anthill_protocol::packed_key::PackedKey;
use anthill_protocol::sample::{Decoder, Frame, FrameError};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Columns {
    pub(crate) seconds: Vec<i64>,
    pub(crate) clocks_ms: Vec<i64>,
    pub(crate) series: Vec<(SeriesKey, Vec<Option<i64>>)>,
}

impl Columns {
    pub(crate) fn from_frames(
        frames: &[Frame],
        wanted: impl Fn(&PackedKey) -> bool,
    ) -> Result<Self, FrameError> {
        let (mut columns, mut decoder) = (Self::default(), Decoder::default());
        // For each place in a row, which of our series it is. A column is filled in only as far as
        // its last change, since most have none.
        let mut places = Vec::<Option<usize>>::new();
        for (number, frame) in frames.iter().enumerate() {
            let row = decoder.follow(frame, |place, value| {
                if let Some(&Some(series)) = places.get(place) {
                    let values = &mut columns.series[series].1;
                    repeat_last(values, number);
                    values.push(value);
                }
            })?;
            for key in &row.new_series {
                let is_wanted = wanted(key);
                if is_wanted {
                    let mut values = Vec::with_capacity(frames.len());
                    values.resize(number, None);
                    values.push(row.values[places.len()]);
                    columns.series.push((key.unpack()?, values));
                }
                places.push(is_wanted.then(|| columns.series.len() - 1));
            }
            columns.seconds.push(frame.second);
            columns.clocks_ms.push(row.clock_ms);
        }
        columns.series.iter_mut().for_each(|(_, values)| repeat_last(values, frames.len()));
        Ok(columns)
    }
}

fn repeat_last(values: &mut Vec<Option<i64>>, length: usize) {
    values.resize(length, values.last().copied().flatten());
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::metric::CORE_USED;
    use anthill_protocol::sample::{Encoder, Sample};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_column_is_what_was_sampled(
            rows in prop::collection::vec(prop::array::uniform4(prop::option::of(0..3_i64)), 1..12)
        ) {
            let (mut encoder, key) = (Encoder::new(RandomId(1)), |n| CORE_USED.labelled("cpu", n));
            let frames = Vec::from_iter(rows.iter().map(|row| {
                let values = (0..4).filter_map(|n| Some((key(n), row[n]?))).collect();
                encoder.encode(Sample { second: 1, clock_ms: 0, values })
            }));
            let series = Columns::from_frames(&frames, |_| true).unwrap().series;
            for n in 0..4 {
                let sampled = Vec::from_iter(rows.iter().map(|row| row[n]));
                let found = series.iter().find(|(one, _)| *one == key(n)).map(|(_, all)| all);
                prop_assert_eq!(found, sampled.iter().any(Option::is_some).then_some(&sampled));
            }
        }
    }
}
