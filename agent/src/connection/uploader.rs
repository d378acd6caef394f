//! Uploads the spool to a collector: live frames immediately, and the backlog in parallel at a
//! capped rate.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::rpc::message::{Ack, StreamHeader, Upload};
use anthill_transport::blocking::run_blocking;
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, AckStream, UploadStream};
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::broadcast;
use tokio::time::Instant;

use super::spool::{Spool, Subscription};

const BACKLOG_BYTES_PER_SECOND: f64 = 2e6;
/// How long to wait for an acknowledgement. The intended limit is two seconds. To avoid a timer,
/// the wait is checked only when a frame is sent, once a second, so the value is a little less.
const ACK_TIMEOUT: Duration = Duration::from_millis(1800);

/// Uploads until the connection fails. Also fails if the collector stops acknowledging live frames
/// while `expects_acks` returns true.
pub(crate) async fn run(
    connection: &Connection,
    spool: &Arc<Spool>,
    expects_acks: impl Fn() -> bool,
) -> Result<Infallible, LinkError> {
    let Subscription { recent, live, backlog } = spool.subscribe();
    tracing::debug!(recent_frames = recent.len(), backlog_chunks = backlog.len(), "uploading");
    tokio::select! {
        biased;
        failure = send_live(connection, spool, recent, live, expects_acks) => failure,
        failure = send_backlog(connection, spool, backlog) => failure,
    }
}

async fn open(
    connection: &Connection,
    priority: i32,
) -> Result<(UploadStream<SendStream>, AckStream<RecvStream>), LinkError> {
    let (mut uploads, acks) = connection.open_bi().await?;
    let _ = uploads.set_priority(priority);
    link::send(&mut uploads, &StreamHeader::Samples).await?;
    Ok((UploadStream::new(uploads), AckStream::new(acks)))
}

async fn send_live(
    connection: &Connection,
    spool: &Spool,
    recent: Vec<Upload>,
    mut live: broadcast::Receiver<Arc<Upload>>,
    expects_acks: impl Fn() -> bool,
) -> Result<Infallible, LinkError> {
    let (mut stream, acks) = open(connection, 1).await?;
    // The number of frames sent, and since when an acknowledgement has been outstanding.
    let unacked = Mutex::new((0, None::<Instant>));
    let sending = async {
        let mut recent = recent.into_iter().map(Arc::new);
        loop {
            let upload = match recent.next() {
                Some(upload) => upload,
                None => live.recv().await.map_err(io::Error::other)?,
            };
            {
                let (sent, since) = &mut *unacked.lock();
                *since = since.filter(|_| expects_acks());
                if since.get_or_insert_with(Instant::now).elapsed() > ACK_TIMEOUT {
                    return Err(
                        io::Error::other("the collector has stopped accepting samples").into()
                    );
                }
                *sent += 1;
            }
            stream.send(Arc::unwrap_or_clone(upload)).await?;
        }
    };
    let on_received = |received| {
        let (sent, since) = &mut *unacked.lock();
        *since = (received < *sent).then(Instant::now);
    };
    tokio::select! {
        // If this process itself stalled, handle waiting acknowledgements before checking the
        // timeout.
        biased;
        failure = receive_acks(acks, spool, on_received) => failure,
        failure = sending => failure,
    }
}

async fn send_backlog(
    connection: &Connection,
    spool: &Arc<Spool>,
    backlog: Vec<u64>,
) -> Result<Infallible, LinkError> {
    if backlog.is_empty() {
        return std::future::pending().await;
    }
    let (mut stream, acks) = open(connection, 0).await?;
    let sending = async {
        for number in backlog {
            let spool = spool.clone();
            let mut bytes = 0;
            for frame in run_blocking(move || spool.read(number)).await {
                bytes += frame.size();
                stream.send(Upload { frame, digest: None }).await?;
            }
            tracing::debug!(number, bytes, "uploaded a spooled chunk");
            let pause = Duration::from_secs_f64(bytes as f64 / BACKLOG_BYTES_PER_SECOND);
            tokio::time::sleep(pause).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        failure = sending => failure,
        failure = receive_acks(acks, spool, |_| {}) => failure,
    }
}

async fn receive_acks(
    mut stream: AckStream<RecvStream>,
    spool: &Spool,
    on_received: impl Fn(u64),
) -> Result<Infallible, LinkError> {
    loop {
        let Ack { received, safe } = stream.receive().await?;
        for safe in safe {
            spool.acknowledge(safe);
        }
        on_received(received);
    }
}
