//! A stream of [`Receipt`]s, which names a chunk only when it is not the last one named.

use tokio::io::{AsyncRead, AsyncWrite};

use super::{LinkError, framing};
use crate::message::{MAX_MESSAGE_BYTES, Receipt, Safe};
use crate::sample::ChunkId;

/// How many frames are received, and of each chunk, how many are safe.
type Abridged = (u64, Vec<(Option<ChunkId>, u32)>);

/// One end of the stream.
pub struct Receipts<Stream> {
    stream: Stream,
    named: Option<ChunkId>,
}

impl<Stream> Receipts<Stream> {
    pub fn on(stream: Stream) -> Self {
        Self { stream, named: None }
    }
}

impl<Stream: AsyncWrite + Unpin> Receipts<Stream> {
    pub async fn send(&mut self, Receipt { received, safe }: Receipt) -> Result<(), LinkError> {
        let safe = safe.into_iter().map(|Safe { chunk, frames }| {
            ((self.named.replace(chunk) != Some(chunk)).then_some(chunk), frames)
        });
        let abridged: Abridged = (received, safe.collect());
        framing::send_compact(&mut self.stream, &abridged).await
    }
}

impl<Stream: AsyncRead + Unpin> Receipts<Stream> {
    pub async fn receive(&mut self) -> Result<Receipt, LinkError> {
        let (received, safe): Abridged =
            framing::receive(&mut self.stream, MAX_MESSAGE_BYTES).await?;
        let safe = safe.into_iter().map(|(chunk, frames)| {
            self.named = chunk.or(self.named);
            Some(Safe { chunk: self.named?, frames })
        });
        let unnamed = || std::io::Error::other("a stream's first receipt names no chunk");
        Ok(Receipt { received, safe: safe.collect::<Option<_>>().ok_or_else(unnamed)? })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::RandomId;

    fn receipt(firsts: &[u64]) -> Receipt {
        let chunk = |&first| ChunkId { incarnation: RandomId(u64::MAX), first };
        let safe = firsts.iter().map(chunk).map(|chunk| Safe { chunk, frames: 9 });
        Receipt { received: 9, safe: safe.collect() }
    }

    fn written(receipts: &[Receipt]) -> Vec<u8> {
        let mut wire = Receipts::on(Vec::new());
        receipts.iter().for_each(|one| wire.send(one.clone()).now_or_never().unwrap().unwrap());
        wire.stream
    }

    fn read(bytes: &[u8]) -> Vec<Receipt> {
        let mut wire = Receipts::on(bytes);
        std::iter::from_fn(|| wire.receive().now_or_never()?.ok()).collect()
    }

    #[test]
    fn receipts_arrive_as_they_were_or_if_fuzzed_may_be_refused() {
        let sent = [&[0][..], &[0], &[], &[0, 300], &[300], &[0, 300]].map(receipt);
        assert_eq!(read(&written(&sent)), sent);
        crate::mutation::fuzz(&[written(&sent)], |bytes| read(bytes).len() == sent.len());
    }

    #[test]
    fn a_second_receipt_for_a_chunk_is_ten_bytes_and_means_nothing_alone() {
        let [one, two] = [1, 2].map(|count| written(&vec![receipt(&[0]); count]));
        assert_eq!(two.len() - one.len(), 10);
        assert_eq!(read(&two[one.len()..]), []);
    }
}
