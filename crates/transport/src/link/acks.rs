//! The stream of acknowledgements from a collector to an agent. To save bytes, a chunk's id is
//! omitted when it repeats the previous one.

use anthill_protocol::rpc::message::{Ack, MAX_MESSAGE_BYTES, SafeFrames};
use anthill_protocol::telemetry::sample::ChunkId;
use tokio::io::{AsyncRead, AsyncWrite};

use super::framing;
use crate::error::LinkError;

/// The wire form of an [`Ack`]: the number of frames received, and the number that are safe in each
/// chunk.
type WireAck = (u64, Vec<(Option<ChunkId>, u32)>);

/// The sending or receiving end of a stream of acknowledgements.
pub struct AckStream<Stream> {
    stream: Stream,
    last_chunk: Option<ChunkId>,
}

impl<Stream> AckStream<Stream> {
    pub fn new(stream: Stream) -> Self {
        Self { stream, last_chunk: None }
    }
}

impl<Stream: AsyncWrite + Unpin> AckStream<Stream> {
    pub async fn send(&mut self, Ack { received, safe }: Ack) -> Result<(), LinkError> {
        let safe = safe.into_iter().map(|SafeFrames { chunk, frames }| {
            ((self.last_chunk.replace(chunk) != Some(chunk)).then_some(chunk), frames)
        });
        let wire_ack: WireAck = (received, safe.collect());
        framing::send_compact(&mut self.stream, &wire_ack).await
    }
}

impl<Stream: AsyncRead + Unpin> AckStream<Stream> {
    pub async fn receive(&mut self) -> Result<Ack, LinkError> {
        let (received, safe): WireAck =
            framing::receive(&mut self.stream, MAX_MESSAGE_BYTES).await?;
        let safe = safe.into_iter().map(|(chunk, frames)| {
            self.last_chunk = chunk.or(self.last_chunk);
            Some(SafeFrames { chunk: self.last_chunk?, frames })
        });
        let unnamed =
            || std::io::Error::other("the first acknowledgement on the stream names no chunk");
        Ok(Ack { received, safe: safe.collect::<Option<_>>().ok_or_else(unnamed)? })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use anthill_protocol::RandomId;

    fn ack(firsts: &[u64]) -> Ack {
        let chunk = |&first| ChunkId { incarnation: RandomId(u64::MAX), first };
        let safe = firsts.iter().map(chunk).map(|chunk| SafeFrames { chunk, frames: 9 });
        Ack { received: 9, safe: safe.collect() }
    }

    fn written(acks: &[Ack]) -> Vec<u8> {
        let mut wire = AckStream::new(Vec::new());
        for one in acks.iter() {
            wire.send(one.clone()).now_or_never().unwrap().unwrap();
        }
        wire.stream
    }

    fn read(bytes: &[u8]) -> Vec<Ack> {
        let mut wire = AckStream::new(bytes);
        std::iter::from_fn(|| wire.receive().now_or_never()?.ok()).collect()
    }

    #[test]
    fn acks_round_trip_and_fuzzed_ones_do_not_panic() {
        let sent = [&[0][..], &[0], &[], &[0, 300], &[300], &[0, 300]].map(ack);
        assert_eq!(read(&written(&sent)), sent);
        anthill_fuzz::fuzz(&[written(&sent)], |bytes| read(bytes).len() == sent.len());
    }

    #[test]
    fn a_second_ack_for_a_chunk_is_ten_bytes_and_is_invalid_alone() {
        let [one, two] = [1, 2].map(|count| written(&vec![ack(&[0]); count]));
        assert_eq!(two.len() - one.len(), 10);
        assert_eq!(read(&two[one.len()..]), []);
    }
}
