//! Takes frames from agents, and acknowledges them once they are on disk.
//!
//! One thread writes whatever has queued up with a single fsync. A frame is filed under the name
//! in its sender's certificate, so an agent can write only its own streams.

use std::convert::Infallible;
use std::sync::Arc;

use anthill_protocol::Name;
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Safe, Upload};
use anthill_protocol::sample::{Decoder, Frame, FrameError};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::{mpsc, oneshot};

use crate::History;
use crate::samples::Samples;

const BATCH_FRAMES: usize = 8192;
/// Frames that one stream may have waiting for the disk.
const STREAM_WINDOW: usize = 512;

#[derive(Debug, thiserror::Error)]
enum IngestError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("the chunk has been sealed, and must be sent again from its start")]
    Sealed,
    #[error("the collector is stopping")]
    Stopping,
}

/// A frame, and where to say that it is safe.
struct Arrival(Name, Frame, oneshot::Sender<Safe>);

pub(crate) struct Ingest(mpsc::Sender<Arrival>);

impl Ingest {
    pub(crate) fn start(samples: Arc<Samples>) -> Self {
        let (queue, mut arrivals) = mpsc::channel(BATCH_FRAMES);
        std::thread::spawn(move || {
            let mut batch = Vec::new();
            while arrivals.blocking_recv_many(&mut batch, BATCH_FRAMES) > 0 {
                let held =
                    samples.append(batch.iter().map(|Arrival(node, frame, _)| (node, frame)));
                for (Arrival(_, frame, reply), held) in batch.drain(..).zip(held) {
                    if held > frame.index {
                        // If the agent has gone, it will send the frame again.
                        let _ = reply.send(Safe { chunk: frame.chunk, frames: frame.index + 1 });
                    }
                }
            }
        });
        Self(queue)
    }
}

impl History {
    /// Serves one agent's connection: a live stream and a backlog stream. Nonsense on either
    /// closes this connection, and no other.
    pub async fn receive(&self, node: &Name, connection: Connection) {
        let stream = async || {
            let (replies, uploads) = connection.accept_bi().await.map_err(LinkError::from)?;
            let (waiting, awaited) = mpsc::channel(STREAM_WINDOW);
            tokio::select! {
                failure = self.take_uploads(node, uploads, waiting) => failure,
                failure = acknowledge(replies, awaited) => failure,
            }
        };
        let Err(error) = tokio::try_join!(stream(), stream());
        if connection.close_reason().is_none() {
            tracing::warn!(%node, %error, "closing an agent's connection");
            connection.close(1_u32.into(), error.to_string().as_bytes());
        }
    }

    async fn take_uploads(
        &self,
        node: &Name,
        mut uploads: RecvStream,
        waiting: mpsc::Sender<oneshot::Receiver<Safe>>,
    ) -> Result<Infallible, IngestError> {
        let mut decoder = Decoder::default();
        loop {
            let Upload { frame, digest } = link::receive(&mut uploads, MAX_MESSAGE_BYTES).await?;
            decoder.decode(&frame)?;
            let (reply, safe) = oneshot::channel();
            waiting.send(safe).await.map_err(|_| IngestError::Stopping)?;
            let arrival = Arrival(node.clone(), frame, reply);
            self.ingest.0.send(arrival).await.map_err(|_| IngestError::Stopping)?;
            if let Some(digest) = digest {
                self.live.note(node, digest);
            }
        }
    }
}

async fn acknowledge(
    mut replies: SendStream,
    mut awaited: mpsc::Receiver<oneshot::Receiver<Safe>>,
) -> Result<Infallible, IngestError> {
    loop {
        let safe = awaited.recv().await.ok_or(IngestError::Stopping)?;
        link::send_compact(&mut replies, &safe.await.map_err(|_| IngestError::Sealed)?).await?;
    }
}
