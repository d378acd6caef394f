//! The first so many frames of a chunk, in half the memory that they would take apart.

use std::ops::Range;

use bytes::Bytes;

use crate::packed_key::PackedKey;
use crate::sample::{ChunkId, Decoder, Frame, FrameError, Row, checksum};

/// The buffers grow by about this many frames. Doubling would leave a third of them unused.
const STEP_FRAMES: usize = 50;
const MAX_STEP_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
struct Place {
    second: i64,
    /// Of the frame's body, in `bodies`.
    end: u32,
    checksum: u32,
}

#[derive(Clone)]
pub struct Prefix {
    pub chunk: ChunkId,
    places: Vec<Place>,
    bodies: Vec<u8>,
}

impl Prefix {
    pub fn of(chunk: ChunkId) -> Self {
        Self { chunk, places: Vec::new(), bodies: Vec::new() }
    }

    /// How many frames it has.
    pub fn count(&self) -> u32 {
        self.places.len() as u32
    }

    pub fn size(&self) -> usize {
        size_of_val(&self.places[..]) + self.bodies.len()
    }

    pub fn seconds(&self) -> Option<Range<i64>> {
        Some(self.places.first()?.second..self.places.last()?.second + 1)
    }

    /// Takes the frame if it is the next, and says whether it was.
    pub fn push(&mut self, frame: &Frame) -> bool {
        let Frame { chunk, index, second, ref body, checksum } = *frame;
        let end = u32::try_from(self.bodies.len() + body.len()).ok();
        let Some(end) = end.filter(|_| (chunk, index) == (self.chunk, self.count())) else {
            return false;
        };
        if self.places.len() == self.places.capacity() {
            self.places.reserve_exact(STEP_FRAMES);
        }
        if end as usize > self.bodies.capacity() {
            let step = (STEP_FRAMES * body.len()).min(MAX_STEP_BYTES);
            self.bodies.reserve_exact(body.len() + step.max(self.bodies.len() / 8));
        }
        self.bodies.extend_from_slice(body);
        self.places.push(Place { second, end, checksum });
        true
    }

    /// Each frame's index, place and body.
    fn parts(&self) -> impl Iterator<Item = (u32, &Place, &[u8])> {
        let mut start = 0;
        (0..).zip(&self.places).map(move |(index, place)| {
            let end = place.end as usize;
            (index, place, &self.bodies[std::mem::replace(&mut start, end)..end])
        })
    }

    pub fn is_intact(&self) -> bool {
        self.parts().all(|(index, place, body)| {
            place.checksum == checksum((self.chunk, index, place.second), body)
        })
    }

    /// Gives `take` each frame's second, and a row of only the wanted series. Checksums are not
    /// looked at.
    pub fn skim(
        &self,
        wanted: impl Fn(&PackedKey) -> bool,
        mut take: impl FnMut(i64, Row) -> Result<(), FrameError>,
    ) -> Result<(), FrameError> {
        let mut decoder = Decoder::default();
        let (mut places, mut values) = (Vec::new(), Vec::new());
        for (index, &Place { second, .. }, body) in self.parts() {
            let row = decoder.skim((self.chunk, index, second), body, |new, mut next| {
                new.retain(|key| {
                    next += 1;
                    wanted(key).then(|| places.push(next - 1)).is_some()
                });
                places.last().map_or(0, |last| last + 1)
            })?;
            values.clear();
            values.extend(places.iter().map(|&place| row.values[place]));
            take(second, Row { values: &values, ..row })?;
        }
        Ok(())
    }

    /// A copy of the frames from `first` on.
    pub fn frames(&self, first: u32) -> Vec<Frame> {
        let (skipped, places) = self.places.split_at(self.places.len().min(first as usize));
        let mut start = skipped.last().map_or(0, |place| place.end);
        let mut bodies = Bytes::copy_from_slice(&self.bodies[start as usize..]);
        let frames = (first..).zip(places).map(|(index, &Place { second, end, checksum })| {
            let body = bodies.split_to((end - std::mem::replace(&mut start, end)) as usize);
            Frame { chunk: self.chunk, index, second, body, checksum }
        });
        frames.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RandomId;
    use crate::metric::LOAD_1;
    use crate::sample::{Encoder, Sample};

    #[test]
    fn only_the_next_frame_is_taken_and_all_come_back_as_they_were() {
        let mut encoder = Encoder::new(RandomId(1));
        let frames = Vec::from_iter((100..220).map(|second| {
            let values = vec![(LOAD_1.of_node(), second * second)];
            encoder.encode(Sample { second, clock_ms: 0, values })
        }));
        let mut prefix = Prefix::of(frames[0].chunk);
        assert!(!prefix.push(&frames[1]));
        assert!(frames.iter().all(|frame| prefix.push(frame) && !prefix.push(frame)));
        assert_eq!(prefix.seconds(), Some(100..220));
        for first in [0, 1, 119, 120] {
            assert_eq!(prefix.frames(first), frames[first as usize..]);
        }
        assert_eq!(prefix.frames(121), []);
        assert!(prefix.is_intact());
        *prefix.bodies.last_mut().unwrap() ^= 1;
        assert!(!prefix.is_intact());
    }
}
