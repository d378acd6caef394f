//! A chunk of samples, decoded into one column for each series.

use anthill_protocol::telemetry::chunk_buffer::ChunkBuffer;
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::packed_key::PackedKey;
use anthill_protocol::telemetry::sample::FrameError;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Columns {
    /// The second of each row, in ascending order.
    pub(crate) seconds: Vec<i64>,
    pub(crate) clocks_ms: Vec<i64>,
    pub(crate) series: Vec<(SeriesKey, Vec<Option<i64>>)>,
}

impl Columns {
    pub(crate) fn from_frames(
        frames: &ChunkBuffer,
        wanted: impl Fn(&PackedKey) -> bool,
    ) -> Result<Self, FrameError> {
        let mut columns = Self::default();
        let rows = frames.count() as usize;
        frames.decode_selected(wanted, |second, row| {
            for key in &row.new_series {
                columns.series.push((key.unpack()?, vec![None; rows]));
            }
            let number = columns.seconds.len();
            for ((_, values), value) in columns.series.iter_mut().zip(row.values) {
                values[number] = *value;
            }
            columns.seconds.push(second);
            columns.clocks_ms.push(row.clock_ms);
            Ok(())
        })?;
        Ok(columns)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::telemetry::metric::CORE_USED;
    use anthill_protocol::telemetry::sample::{Encoder, Sample};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_wanted_column_is_what_was_sampled(
            rows in prop::collection::vec(prop::array::uniform4(prop::option::of(0..3_i64)), 1..12),
            wanted in any::<[bool; 4]>(),
        ) {
            let mut encoder = Encoder::new(RandomId(1));
            let key = |n| CORE_USED.labelled("cpu", n);
            let frames = Vec::from_iter(rows.iter().map(|row| {
                let values = (0..4).filter_map(|n| Some((key(n), row[n]?))).collect();
                encoder.encode(Sample { second: 1, clock_ms: 0, values })
            }));
            let mut buffer = ChunkBuffer::new(frames[0].chunk);
            prop_assert!(frames.iter().all(|frame| buffer.push(frame)));
            let is_wanted = |one: &PackedKey| (0..4).any(|n| wanted[n] && one.unpack().unwrap() == key(n));
            let series = Columns::from_frames(&buffer, is_wanted).unwrap().series;
            for n in 0..4 {
                let sampled = Vec::from_iter(rows.iter().map(|row| row[n]));
                let found = series.iter().find(|(one, _)| *one == key(n)).map(|(_, all)| all);
                prop_assert_eq!(found, (wanted[n] && sampled.iter().any(Option::is_some)).then_some(&sampled));
            }
        }
    }
}
