//! A chunk of samples, decoded into a column per series.

use anthill_protocol::metric::SeriesKey;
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
        wanted: impl Fn(&SeriesKey) -> bool,
    ) -> Result<Self, FrameError> {
        let mut columns = Self::default();
        let mut decoder = Decoder::default();
        // Where in a row each wanted series is.
        let mut places = Vec::new();
        for frame in frames {
            let row = decoder.decode(frame)?;
            let first_new = row.values.len() - row.new_series.len();
            for (place, key) in (first_new..).zip(row.new_series).filter(|(_, key)| wanted(key)) {
                places.push(place);
                columns.series.push((key, vec![None; columns.seconds.len()]));
            }
            for (&place, (_, values)) in places.iter().zip(&mut columns.series) {
                values.push(row.values[place]);
            }
            columns.seconds.push(frame.second);
            columns.clocks_ms.push(row.clock_ms);
        }
        Ok(columns)
    }
}
