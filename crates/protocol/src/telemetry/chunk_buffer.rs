//! Holds a prefix of a chunk's frames contiguously, in half the memory that separate [`Frame`]s
//! would take.

use std::ops::Range;

use bytes::Bytes;

use super::packed_key::PackedKey;
use super::sample::{ChunkId, Decoder, Frame, FrameError, Row, checksum};

/// How many frames' worth of space the buffers grow by at a time. Doubling them would leave a third
/// of the space unused.
const GROWTH_FRAMES: usize = 50;
const MAX_GROWTH_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
struct FrameHeader {
    second: i64,
    /// The offset in `bodies` at which the frame's body ends.
    end: u32,
    checksum: u32,
}

#[derive(Clone)]
pub struct ChunkBuffer {
    pub chunk: ChunkId,
    headers: Vec<FrameHeader>,
    bodies: Vec<u8>,
}

impl ChunkBuffer {
    pub fn new(chunk: ChunkId) -> Self {
        Self { chunk, headers: Vec::new(), bodies: Vec::new() }
    }

    /// The number of frames.
    pub fn count(&self) -> u32 {
        self.headers.len() as u32
    }

    pub fn size(&self) -> usize {
        size_of_val(&self.headers[..]) + self.bodies.len()
    }

    pub fn seconds(&self) -> Option<Range<i64>> {
        Some(self.headers.first()?.second..self.headers.last()?.second + 1)
    }

    /// Appends `frame` if it is the next one in the chunk, and returns whether it was.
    pub fn push(&mut self, frame: &Frame) -> bool {
        let Frame { chunk, index, second, ref body, checksum } = *frame;
        let end = u32::try_from(self.bodies.len() + body.len()).ok();
        let Some(end) = end.filter(|_| (chunk, index) == (self.chunk, self.count())) else {
            return false;
        };
        if self.headers.len() == self.headers.capacity() {
            self.headers.reserve_exact(GROWTH_FRAMES);
        }
        if end as usize > self.bodies.capacity() {
            let step = (GROWTH_FRAMES * body.len()).min(MAX_GROWTH_BYTES);
            self.bodies.reserve_exact(body.len() + step.max(self.bodies.len() / 8));
        }
        self.bodies.extend_from_slice(body);
        self.headers.push(FrameHeader { second, end, checksum });
        true
    }

    /// Each frame's index, header and body.
    fn parts(&self) -> impl Iterator<Item = (u32, &FrameHeader, &[u8])> {
        let mut start = 0;
        (0..).zip(&self.headers).map(move |(index, place)| {
            let end = place.end as usize;
            (index, place, &self.bodies[std::mem::replace(&mut start, end)..end])
        })
    }

    pub fn is_intact(&self) -> bool {
        self.parts().all(|(index, place, body)| {
            place.checksum == checksum((self.chunk, index, place.second), body)
        })
    }

    /// Calls `take` with each frame's second and a row of only the wanted series. Checksums are not
    /// verified.
    pub fn decode_selected(
        &self,
        wanted: impl Fn(&PackedKey) -> bool,
        mut take: impl FnMut(i64, Row) -> Result<(), FrameError>,
    ) -> Result<(), FrameError> {
        let mut decoder = Decoder::default();
        let mut headers = Vec::new();
        let mut values = Vec::new();
        for (index, &FrameHeader { second, .. }, body) in self.parts() {
            let row =
                decoder.decode_partial((self.chunk, index, second), body, |new, mut next| {
                    new.retain(|key| {
                        next += 1;
                        wanted(key).then(|| headers.push(next - 1)).is_some()
                    });
                    headers.last().map_or(0, |last| last + 1)
                })?;
            values.clear();
            values.extend(headers.iter().map(|&place| row.values[place]));
            take(second, Row { values: &values, ..row })?;
        }
        Ok(())
    }

    /// Copies the frames from index `first` onwards.
    pub fn frames(&self, first: u32) -> Vec<Frame> {
        let (skipped, headers) = self.headers.split_at(self.headers.len().min(first as usize));
        let mut start = skipped.last().map_or(0, |place| place.end);
        let mut bodies = Bytes::copy_from_slice(&self.bodies[start as usize..]);
        let frames =
            (first..).zip(headers).map(|(index, &FrameHeader { second, end, checksum })| {
                let body = bodies.split_to((end - std::mem::replace(&mut start, end)) as usize);
                Frame { chunk: self.chunk, index, second, body, checksum }
            });
        frames.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::RandomId;
    use crate::telemetry::metric::LOAD_1;
    use crate::telemetry::sample::{Encoder, Sample};

    #[test]
    fn only_the_next_frame_is_accepted_and_frames_round_trip() {
        let mut encoder = Encoder::new(RandomId(1));
        let frames = Vec::from_iter((100..220).map(|second| {
            let values = vec![(LOAD_1.of_node(), second * second)];
            encoder.encode(Sample { second, clock_ms: 0, values })
        }));
        let mut buffer = ChunkBuffer::new(frames[0].chunk);
        assert!(!buffer.push(&frames[1]));
        assert!(frames.iter().all(|frame| buffer.push(frame) && !buffer.push(frame)));
        assert_eq!(buffer.seconds(), Some(100..220));
        for first in [0, 1, 119, 120] {
            assert_eq!(buffer.frames(first), frames[first as usize..]);
        }
        assert_eq!(buffer.frames(121), []);
        assert!(buffer.is_intact());
        *buffer.bodies.last_mut().unwrap() ^= 1;
        assert!(!buffer.is_intact());
    }
}
