//! The wire encoding of samples: frames of deltas, grouped into chunks that each start with names
//! and absolute values.
//!
//! A stream is one incarnation of one agent, and its samples are numbered from zero. Sample zero is
//! a baseline, taken at start-up rather than on a second boundary so that the first real sample has
//! rates. A frame can be decoded only after the earlier frames of its chunk. Every partial copy of
//! a chunk is therefore a prefix, and two copies merge by keeping the longer.

use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::changes;
use super::metric::SeriesKey;
use super::packed_key::PackedKey;
use super::series_group::SeriesGroup;
use crate::encoding::codec;
use crate::encoding::cursor::Cursor;
use crate::ids::RandomId;

pub(crate) const MAX_CHUNK_FRAMES: u32 = 300;
/// The largest gap between two samples of one chunk. A larger gap starts a new chunk, so a chunk
/// covers a short span of wall-clock time even if that clock jumps.
pub const MAX_STEP_SECONDS: i64 = 60;
pub const MAX_SAMPLE_SERIES: usize = 20_000;
const MAX_CHUNK_SERIES: usize = 3 * MAX_SAMPLE_SERIES;
pub const MAX_FRAME_BYTES: usize = 4 << 20;
/// The most bytes of new series' names in one frame. The limit leaves room for the values even if
/// all of them have changed. Series whose names do not fit wait for the next frame.
const MAX_NEW_NAME_BYTES: usize = MAX_FRAME_BYTES - (1 << 20);

/// A node's values at one instant. Counters are raw totals.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sample {
    pub second: i64,
    /// The reading of a monotonic clock. Rates are computed over this clock's intervals, so that a
    /// jump of the wall clock causes no spike.
    pub clock_ms: i64,
    pub values: Vec<(SeriesKey, i64)>,
}

impl Sample {
    /// Adds a value. Values beyond [`MAX_SAMPLE_SERIES`] are dropped.
    pub fn put(&mut self, key: SeriesKey, value: u64) {
        if self.values.len() < MAX_SAMPLE_SERIES {
            self.values.push((key, value as i64));
        }
    }

    /// Returns a warning for the admin if values may have been dropped.
    pub fn overflow_warning(&self) -> Option<String> {
        (self.values.len() >= MAX_SAMPLE_SERIES).then(|| {
            format!("it has reached the limit of {MAX_SAMPLE_SERIES} series, and drops any more")
        })
    }

    /// Adds a value for a key from [`SeriesKey::external`].
    pub fn put_float(&mut self, key: SeriesKey, value: f64) {
        self.put(key, value.to_bits());
    }

    pub fn put_if_known(&mut self, key: SeriesKey, value: Option<u64>) {
        if let Some(value) = value {
            self.put(key, value);
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChunkId {
    pub incarnation: RandomId,
    /// The number of the chunk's first sample in its stream.
    pub first: u64,
}

/// One encoded sample.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    pub chunk: ChunkId,
    pub index: u32,
    pub second: i64,
    pub body: Bytes,
    /// The checksum of all the fields above, which the agent computes.
    pub checksum: u32,
}

pub(crate) fn checksum((chunk, index, second): (ChunkId, u32, i64), body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    let fields = [chunk.incarnation.0, chunk.first, index.into(), second as u64];
    hasher.update(fields.map(u64::to_le_bytes).as_flattened());
    hasher.update(body);
    hasher.finalize()
}

impl Frame {
    fn checksum(&self) -> u32 {
        checksum((self.chunk, self.index, self.second), &self.body)
    }

    pub fn is_intact(&self) -> bool {
        self.checksum == self.checksum()
    }

    pub fn size(&self) -> usize {
        self.body.len()
    }
}

#[derive(Default, Serialize)]
struct FrameBody<'a> {
    clock_delta_ms: i64,
    new_series: Vec<PackedKey<'a>>,
    /// The columns that have switched between known and unknown. A new series starts as known.
    toggled: Vec<u32>,
    /// The deltas, each relative to its series' last known value.
    #[serde(with = "serde_bytes")]
    changes: &'a [u8],
}

impl<'a> FrameBody<'a> {
    fn read(cursor: &mut Cursor<'a>) -> Option<Self> {
        cursor.fields(4)?;
        Some(Self {
            clock_delta_ms: cursor.number()?,
            new_series: cursor.list(PackedKey::read)?,
            toggled: cursor.list(Cursor::number)?,
            changes: cursor.bytes()?,
        })
    }
}

/// The series that a frame introduces, and the size of their names.
#[derive(Default)]
struct NewSeries {
    keys: Vec<PackedKey<'static>>,
    bytes: usize,
}

/// Turns one incarnation's samples into frames.
pub struct Encoder {
    chunk: ChunkId,
    frames: u32,
    second: i64,
    clock_ms: i64,
    columns: FxHashMap<SeriesKey, usize>,
    /// The keys of the last frame's groups, and their columns.
    group_columns: Vec<(Arc<[SeriesKey]>, Vec<usize>)>,
    last: Vec<i64>,
    known: Vec<bool>,
}

impl Encoder {
    pub fn new(incarnation: RandomId) -> Self {
        Self::starting_at(ChunkId { incarnation, first: 0 })
    }

    fn starting_at(chunk: ChunkId) -> Self {
        Self {
            chunk,
            frames: 0,
            second: 0,
            clock_ms: 0,
            columns: FxHashMap::default(),
            group_columns: Vec::new(),
            last: Vec::new(),
            known: Vec::new(),
        }
    }

    /// Makes the next frame the first of a new chunk.
    pub fn close_chunk(&mut self) {
        let first = self.chunk.first + u64::from(self.frames);
        *self = Self::starting_at(ChunkId { first, ..self.chunk });
    }

    /// The series' column, which is added to `new` if the chunk lacks it. Returns `None` if the
    /// frame has no room for another name.
    fn column(&mut self, key: &SeriesKey, new: &mut NewSeries) -> Option<usize> {
        if let Some(&known) = self.columns.get(key) {
            return Some(known);
        }
        let packed = PackedKey::pack(key);
        new.bytes += codec::encode_compact(&packed).len();
        let column = Some(self.columns.len()).filter(|_| new.bytes <= MAX_NEW_NAME_BYTES)?;
        new.keys.push(packed);
        self.columns.insert(key.clone(), column);
        Some(column)
    }

    /// Arranges the values by column. If a series is given twice, its first value counts.
    fn arrange(
        &mut self,
        sample: &Sample,
        groups: &[SeriesGroup],
        new: &mut NewSeries,
    ) -> Vec<Option<i64>> {
        let mut values = vec![None; self.last.len()];
        let mut put = |column: usize, value| {
            if column == values.len() {
                values.push(None);
            }
            values[column].get_or_insert(value);
        };
        for (key, value) in &sample.values {
            if let Some(column) = self.column(key, new) {
                put(column, *value);
            }
        }
        let mut before = std::mem::take(&mut self.group_columns);
        for SeriesGroup { keys, values } in groups {
            let columns = match before.iter().position(|(old, _)| Arc::ptr_eq(old, keys)) {
                Some(place) => before.swap_remove(place).1,
                None => keys.iter().map_while(|key| self.column(key, new)).collect(),
            };
            for (&column, &value) in columns.iter().zip(values.iter()) {
                put(column, value);
            }
            if columns.len() == keys.len() {
                self.group_columns.push((keys.clone(), columns));
            }
        }
        values
    }

    pub fn encode(&mut self, sample: Sample) -> Frame {
        self.encode_with(&sample, &[])
    }

    /// Encodes the sample and the groups' series, which together must not exceed
    /// [`MAX_SAMPLE_SERIES`].
    pub fn encode_with(&mut self, sample: &Sample, groups: &[SeriesGroup]) -> Frame {
        let grouped: usize = groups.iter().map(|group| group.keys.len()).sum();
        let mostly_ended = self.last.len() > (2 * (sample.values.len() + grouped)).max(1000);
        let steady = (0..=MAX_STEP_SECONDS).contains(&(sample.second - self.second));
        if self.frames == MAX_CHUNK_FRAMES || mostly_ended || !steady {
            self.close_chunk();
        }
        let mut new = NewSeries::default();
        let values = self.arrange(sample, groups, &mut new);
        let mut body = FrameBody {
            clock_delta_ms: sample.clock_ms - self.clock_ms,
            new_series: new.keys,
            ..FrameBody::default()
        };
        self.last.resize(values.len(), 0);
        self.known.resize(values.len(), true);
        let mut changes = changes::Writer::default();
        for (column, value) in values.into_iter().enumerate() {
            if std::mem::replace(&mut self.known[column], value.is_some()) != value.is_some() {
                body.toggled.push(column as u32);
            }
            if let Some(value) = value.filter(|value| *value != self.last[column]) {
                changes.put(column, value.wrapping_sub(self.last[column]));
                self.last[column] = value;
            }
        }
        let body = codec::encode_compact(&FrameBody { changes: &changes.bytes, ..body }).into();
        let chunk = self.chunk;
        let index = self.frames;
        let second = sample.second;
        let frame = Frame { chunk, index, second, body, checksum: 0 };
        self.frames = index + 1;
        self.second = second;
        self.clock_ms = sample.clock_ms;
        Frame { checksum: frame.checksum(), ..frame }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame's checksum does not match")]
    Checksum,
    #[error("a frame does not follow the one before it")]
    OutOfOrder,
    #[error("a frame's body is malformed, or exceeds a limit")]
    Malformed,
    #[error("a chunk is over the limit of {MAX_CHUNK_SERIES} series")]
    TooManySeries,
    #[error("a frame is unreadable: {0}")]
    Unreadable(#[from] codec::DecodeError),
}

/// Verifies and decodes frames, which must be given in order.
#[derive(Default)]
pub struct Decoder {
    previous: Option<(ChunkId, u32, i64)>,
    clock_ms: i64,
    last: Vec<i64>,
    values: Vec<Option<i64>>,
}

/// One decoded frame. `values` has an entry for every series in the chunk so far.
pub struct Row<'a> {
    pub clock_ms: i64,
    pub new_series: Vec<PackedKey<'a>>,
    pub values: &'a [Option<i64>],
}

impl Decoder {
    pub fn decode<'a>(&'a mut self, frame: &'a Frame) -> Result<Row<'a>, FrameError> {
        if !frame.is_intact() {
            return Err(FrameError::Checksum);
        }
        self.decode_partial((frame.chunk, frame.index, frame.second), &frame.body, |_, _| {
            usize::MAX
        })
    }

    /// Decodes a frame, but updates only as many leading columns as the caller needs. `needed`
    /// receives the frame's new series and the index of the first of them, and returns that number.
    pub(crate) fn decode_partial<'a>(
        &'a mut self,
        (chunk, index, second): (ChunkId, u32, i64),
        body: &'a [u8],
        needed: impl FnOnce(&mut Vec<PackedKey<'a>>, usize) -> usize,
    ) -> Result<Row<'a>, FrameError> {
        let follows = |before: (ChunkId, u32, i64)| {
            (before.0, before.1 + 1) == (chunk, index)
                && (0..=MAX_STEP_SECONDS).contains(&second.saturating_sub(before.2))
        };
        if index == 0 {
            *self = Self::default();
        } else if !self.previous.is_some_and(follows) {
            return Err(FrameError::OutOfOrder);
        }
        let FrameBody { clock_delta_ms, mut new_series, toggled, changes } =
            FrameBody::read(&mut Cursor(body)).ok_or(FrameError::Malformed)?;
        let columns = self.last.len() + new_series.len();
        let plausible = jiff::Timestamp::from_second(second).is_ok()
            && chunk.first < u64::MAX / 2
            && index < MAX_CHUNK_FRAMES;
        if columns > MAX_CHUNK_SERIES {
            return Err(FrameError::TooManySeries);
        }
        if !plausible {
            return Err(FrameError::Malformed);
        }
        let needed = needed(&mut new_series, self.last.len());
        self.last.resize(columns, 0);
        self.values.resize(columns, Some(0));
        for column in toggled.into_iter().map(|column| column as usize) {
            let value = self.values.get_mut(column).ok_or(FrameError::Malformed)?;
            *value = value.xor(Some(self.last[column]));
        }
        let values = &mut self.values[..];
        let last = &mut self.last[..columns];
        let changed = changes::read(changes, needed, |column, delta| {
            let value = values.get_mut(column)?.as_mut()?;
            *value = value.wrapping_add(delta);
            last[column] = *value;
            Some(())
        });
        changed.ok_or(FrameError::Malformed)?;
        self.clock_ms = self.clock_ms.wrapping_add(clock_delta_ms);
        self.previous = Some((chunk, index, second));
        Ok(Row { clock_ms: self.clock_ms, new_series, values: &self.values })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;
    use crate::telemetry::metric::CORE_USED;

    fn sample(second: i64, values: &[Option<i64>]) -> Sample {
        let series = values.iter().enumerate();
        let values =
            series.filter_map(|(n, value)| Some((CORE_USED.labelled("cpu", n), (*value)?)));
        Sample { second, clock_ms: second * 1000, values: values.collect() }
    }

    proptest! {
        #[test]
        fn samples_round_trip_while_series_come_and_go(
            rounds in prop::collection::vec(
                (-2..70_i64, prop::collection::vec(prop::option::of(prop_oneof![0..2_i64, any::<i64>()]), 0..6)),
                1..40,
            )
        ) {
            let mut encoder = Encoder::new(RandomId(1));
            let mut decoder = Decoder::default();
            let mut second = 1_000_000;
            let mut keys = Vec::new();
            for (number, (step, values)) in rounds.into_iter().enumerate() {
                second += step;
                let sent = sample(second, &values);
                let frame = encoder.encode(sent.clone());
                prop_assert_eq!(frame.chunk.first + u64::from(frame.index), number as u64);
                let row = decoder.decode(&frame).unwrap();
                if frame.index == 0 {
                    keys.clear();
                }
                keys.extend(row.new_series.iter().map(|key| key.unpack().unwrap()));
                let pairs = keys.iter().cloned().zip(row.values.iter().copied());
                let got: HashMap<_, _> =
                    pairs.filter_map(|(key, value)| Some((key, value?))).collect();
                prop_assert_eq!(row.clock_ms, sent.clock_ms);
                prop_assert_eq!(got, sent.values.into_iter().collect());
            }
        }
    }

    #[test]
    fn a_fuzzed_frame_is_read_or_refused() {
        let mut encoder = Encoder::new(RandomId(1));
        let rounds = [[Some(1), Some(500), None], [None, Some(49), Some(3)]];
        let frames = rounds.map(|values| encoder.encode(sample(1, &values)));
        for (place, good) in frames.iter().enumerate() {
            anthill_fuzz::fuzz(&[codec::encode_compact(good)], |bytes| {
                let Ok(frame) = codec::decode::<Frame>(bytes) else { return false };
                let mut frames = frames.clone();
                frames[place] = Frame { checksum: frame.checksum(), ..frame };
                let mut decoder = Decoder::default();
                frames.iter().all(|frame| decoder.decode(frame).is_ok())
            });
        }
    }

    #[test]
    fn a_full_sample_warns_and_its_long_names_are_spread_over_frames() {
        let mut full = Sample::default();
        for n in 0..=MAX_SAMPLE_SERIES {
            assert_eq!(full.overflow_warning().is_some(), n == MAX_SAMPLE_SERIES);
            full.put(SeriesKey::external(format!("m{n:0250}"), Vec::new()), u64::MAX / 2);
        }
        let mut encoder = Encoder::new(RandomId(1));
        for _ in 0..2 {
            assert!(encoder.encode(full.clone()).size() <= MAX_FRAME_BYTES);
        }
        assert_eq!(encoder.columns.len(), MAX_SAMPLE_SERIES);
    }

    #[test]
    fn grouped_series_give_the_same_frames_as_separate_ones() {
        let mut encoders = [RandomId(1); 2].map(Encoder::new);
        let mut group = SeriesGroup::default();
        for second in 0..2 * i64::from(MAX_CHUNK_FRAMES) {
            let whole = sample(second, &vec![Some(second / 3); 2 + second as usize / 7 % 3]);
            let (keys, values): (Vec<_>, Vec<_>) = whole.values[1..].iter().cloned().unzip();
            if *group.keys != *keys {
                group.keys = keys.into();
            }
            group.values = values.into();
            let own = sample(second, &[Some(second / 3)]);
            let grouped = encoders[0].encode_with(&own, std::slice::from_ref(&group));
            assert_eq!(grouped, encoders[1].encode(whole));
        }
    }

    #[test]
    fn an_unchanged_series_takes_no_space() {
        let mut encoder = Encoder::new(RandomId(1));
        let [_, second] = [1, 2].map(|second| encoder.encode(sample(second, &[Some(7); 500])));
        assert!(second.size() < 10, "{}", second.size());
    }

    #[test]
    fn a_skipped_or_altered_frame_is_refused() {
        let mut encoder = Encoder::new(RandomId(1));
        let frames = [100, 101, 102].map(|second| encoder.encode(sample(second, &[Some(second)])));
        let mut decoder = Decoder::default();
        decoder.decode(&frames[0]).unwrap();
        assert!(matches!(decoder.decode(&frames[2]), Err(FrameError::OutOfOrder)));
        let altered = Frame { second: 102, ..frames[1].clone() };
        assert!(matches!(decoder.decode(&altered), Err(FrameError::Checksum)));
    }
}
