//! Sends the spool to a collector: live frames at once, and the backlog beside them at a capped
//! rate.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::link::{self, LinkError, Receipts, Uploads};
use anthill_protocol::message::{Opening, Receipt, Upload};
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::broadcast;
use tokio::time::Instant;

use crate::spool::{Spool, Subscription};

const BACKLOG_BYTES_PER_SECOND: f64 = 2e6;
/// It is looked at when the next frame is sent, which needs no timer, so it is just under the two
/// seconds that it means.
const RECEIPT_DEADLINE: Duration = Duration::from_millis(1800);

/// Fails if the collector stops storing live frames while it `expects_receipts`.
pub(crate) async fn run(
    connection: &Connection,
    spool: &Arc<Spool>,
    expects_receipts: impl Fn() -> bool,
) -> Result<Infallible, LinkError> {
    let Subscription { recent, live, backlog } = spool.subscribe();
    tokio::select! {
        biased;
        failure = send_live(connection, spool, recent, live, expects_receipts) => failure,
        failure = send_backlog(connection, spool, backlog) => failure,
    }
}

async fn open(
    connection: &Connection,
    priority: i32,
) -> Result<(Uploads<SendStream>, Receipts<RecvStream>), LinkError> {
    let (mut uploads, receipts) = connection.open_bi().await?;
    let _ = uploads.set_priority(priority);
    link::send(&mut uploads, &Opening::Samples).await?;
    Ok((Uploads::on(uploads), Receipts::on(receipts)))
}

async fn send_live(
    connection: &Connection,
    spool: &Spool,
    recent: Vec<Upload>,
    mut live: broadcast::Receiver<Arc<Upload>>,
    expects_receipts: impl Fn() -> bool,
) -> Result<Infallible, LinkError> {
    let (mut stream, receipts) = open(connection, 1).await?;
    // How many frames have been sent, and since when we have waited for word of more.
    let owed = Mutex::new((0, None::<Instant>));
    let sending = async {
        let mut recent = recent.into_iter().map(Arc::new);
        loop {
            let upload = match recent.next() {
                Some(upload) => upload,
                None => live.recv().await.map_err(io::Error::other)?,
            };
            {
                let (sent, since) = &mut *owed.lock();
                *since = since.filter(|_| expects_receipts());
                if since.get_or_insert_with(Instant::now).elapsed() > RECEIPT_DEADLINE {
                    return Err(io::Error::other("the collector has stopped taking samples").into());
                }
                *sent += 1;
            }
            stream.send(Arc::unwrap_or_clone(upload)).await?;
        }
    };
    let on_received = |received| {
        let (sent, since) = &mut *owed.lock();
        *since = (received < *sent).then(Instant::now);
    };
    tokio::select! {
        // After a stall of our own, receipts that are waiting count first.
        biased;
        failure = take_receipts(receipts, spool, on_received) => failure,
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
    let (mut stream, receipts) = open(connection, 0).await?;
    let sending = async {
        for number in backlog {
            let (spool, mut bytes) = (spool.clone(), 0);
            for frame in off_thread(move || spool.read(number)).await {
                bytes += frame.size();
                stream.send(Upload { frame, digest: None }).await?;
            }
            let pause = Duration::from_secs_f64(bytes as f64 / BACKLOG_BYTES_PER_SECOND);
            tokio::time::sleep(pause).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        failure = sending => failure,
        failure = take_receipts(receipts, spool, |_| {}) => failure,
    }
}

async fn take_receipts(
    mut stream: Receipts<RecvStream>,
    spool: &Spool,
    on_received: impl Fn(u64),
) -> Result<Infallible, LinkError> {
    loop {
        let Receipt { received, safe } = stream.receive().await?;
        safe.into_iter().for_each(|safe| spool.acknowledge(safe));
        on_received(received);
    }
}
