//! The stream of [`Upload`]s from an agent to a collector. Each omits what can be inferred from the
//! previous one.

use anthill_protocol::node::Digest;
use anthill_protocol::rpc::message::Upload;
use anthill_protocol::telemetry::sample::{ChunkId, Frame, MAX_FRAME_BYTES};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::framing;
use crate::error::LinkError;

const ZSTD_LEVEL: i32 = 3;

/// A frame's chunk, index and second.
type FramePosition = (ChunkId, u32, i64);

#[derive(Serialize, Deserialize)]
struct WireUpload {
    /// The frame's position, or `None` if it is the next frame of the same chunk, one second later.
    place: Option<FramePosition>,
    /// The frame's body. A chunk's first frame holds all the series' names, and is compressed.
    body: Bytes,
    checksum: u32,
    /// The node's digest, with its times relative to the frame's second.
    digest: Option<Digest>,
}

fn shifted(mut digest: Digest, seconds: i64) -> Digest {
    digest.taken_at_ms = digest.taken_at_ms.wrapping_add(seconds.wrapping_mul(1000));
    digest.safe_before = digest.safe_before.wrapping_add(seconds);
    digest
}

/// The sending or receiving end of a stream of uploads.
pub struct UploadStream<Stream> {
    stream: Stream,
    expected: Option<FramePosition>,
}

impl<Stream> UploadStream<Stream> {
    pub fn new(stream: Stream) -> Self {
        Self { stream, expected: None }
    }

    fn advance(&mut self, (chunk, index, second): FramePosition) -> Option<FramePosition> {
        self.expected.replace((chunk, index.wrapping_add(1), second.wrapping_add(1)))
    }
}

impl<Stream: AsyncWrite + Unpin> UploadStream<Stream> {
    pub async fn send(&mut self, Upload { frame, digest }: Upload) -> Result<(), LinkError> {
        let Frame { chunk, index, second, mut body, checksum } = frame;
        let place = (chunk, index, second);
        let place = (self.advance(place) != Some(place)).then_some(place);
        if index == 0 {
            body = zstd::bulk::compress(&body, ZSTD_LEVEL)?.into();
        }
        let digest = digest.map(|digest| shifted(digest, second.wrapping_neg()));
        framing::send_compact(&mut self.stream, &WireUpload { place, body, checksum, digest }).await
    }
}

impl<Stream: AsyncRead + Unpin> UploadStream<Stream> {
    pub async fn receive(&mut self) -> Result<Upload, LinkError> {
        let WireUpload { place, mut body, checksum, digest } =
            framing::receive(&mut self.stream, MAX_FRAME_BYTES).await?;
        let unplaced = || std::io::Error::other("a stream's first frame names no chunk");
        let (chunk, index, second) = place.or(self.expected).ok_or_else(unplaced)?;
        self.advance((chunk, index, second));
        if index == 0 {
            let size = zstd::zstd_safe::get_frame_content_size(&body).ok().flatten().unwrap_or(0);
            if size > MAX_FRAME_BYTES as u64 {
                return Err(LinkError::TooLarge { size: size as usize, limit: MAX_FRAME_BYTES });
            }
            body = zstd::bulk::decompress(&body, size as usize)?.into();
        }
        let digest = digest.map(|digest| shifted(digest, second));
        Ok(Upload { frame: Frame { chunk, index, second, body, checksum }, digest })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use anthill_protocol::RandomId;
    use anthill_protocol::telemetry::metric::CORE_USED;
    use anthill_protocol::telemetry::sample::{Encoder, Sample};

    /// Returns uploads and their encoding. The uploads skip one second, and later start a new
    /// chunk.
    fn sent() -> (Vec<Upload>, Vec<u8>) {
        let mut encoder = Encoder::new(RandomId(7));
        let mut wire = UploadStream::new(Vec::new());
        let uploads = [1000, 1001, 1003, 1004, 5000, 5001].map(|second| {
            let values = (0..99).map(|cpu| (CORE_USED.labelled("cpu", cpu), cpu)).collect();
            let digest =
                Digest { taken_at_ms: 1000 * second + 3, safe_before: 999, ..Digest::default() };
            let frame = encoder.encode(Sample { second, clock_ms: 0, values });
            let upload = Upload { frame, digest: (second != 1001).then_some(digest) };
            wire.send(upload.clone()).now_or_never().unwrap().unwrap();
            upload
        });
        (uploads.into(), wire.stream)
    }

    fn read(bytes: &[u8]) -> Vec<Upload> {
        let mut wire = UploadStream::new(bytes);
        std::iter::from_fn(|| wire.receive().now_or_never()?.ok()).collect()
    }

    #[test]
    fn uploads_round_trip_in_fewer_bytes_than_one_uncompressed_first_frame() {
        let (uploads, bytes) = sent();
        assert_eq!(read(&bytes), uploads);
        assert!(bytes.len() < uploads[0].frame.size(), "{}", bytes.len());
    }

    #[test]
    fn a_fuzzed_stream_is_read_or_refused() {
        let (uploads, bytes) = sent();
        anthill_fuzz::fuzz(&[bytes], |bytes| read(bytes).len() == uploads.len());
    }

    #[test]
    fn a_frame_may_have_4_mib() {
        let is_read = |(index, bytes): (u32, usize)| {
            let chunk = ChunkId { incarnation: RandomId(1), first: 0 };
            let frame = Frame { chunk, index, second: 0, body: vec![0; bytes].into(), checksum: 0 };
            let mut wire = UploadStream::new(Vec::new());
            wire.send(Upload { frame, digest: None }).now_or_never().unwrap().unwrap();
            match UploadStream::new(&wire.stream[..]).receive().now_or_never().unwrap() {
                Ok(upload) => upload.frame.size() == bytes,
                Err(LinkError::TooLarge { .. }) => false,
                Err(error) => panic!("{error}"),
            }
        };
        assert_eq!([(0, 4 << 20), (0, (4 << 20) + 1)].map(is_read), [true, false]);
        // Only a chunk's first frame is compressed, so for a later one the few bytes of framing
        // count toward the limit too.
        assert_eq!([(1, (4 << 20) - 32), (1, 4 << 20)].map(is_read), [true, false]);
    }
}
