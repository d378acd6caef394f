//! Sends the spool to a collector: live frames at once, and the backlog beside them at a capped
//! rate.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::link::{self, Dialer, LinkError, Protocol};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Upload};
use quinn::{Connection, ConnectionError, RecvStream};
use tokio::sync::broadcast;

use crate::redial;
use crate::spool::{Spool, Subscription};

const BACKLOG_BYTES_PER_SECOND: f64 = 2e6;

/// `on_collector_lost` is called when the collector has gone silent or has restarted.
pub(crate) async fn run(dialer: Dialer, spool: Arc<Spool>, on_collector_lost: impl Fn() + Sync) {
    let (spool, on_collector_lost) = (&spool, &on_collector_lost);
    redial::forever(&dialer, Protocol::History, |connection| async move {
        let Subscription { recent, live, backlog } = spool.subscribe();
        let failure = tokio::select! {
            biased;
            failure = send_live(&connection, spool, recent, live) => failure,
            failure = send_backlog(&connection, spool, backlog) => failure,
        };
        if let Some(ConnectionError::Reset | ConnectionError::TimedOut) = connection.close_reason()
        {
            on_collector_lost();
        }
        failure
    })
    .await;
}

async fn send_live(
    connection: &Connection,
    spool: &Spool,
    recent: Vec<Upload>,
    mut live: broadcast::Receiver<Arc<Upload>>,
) -> Result<Infallible, LinkError> {
    let (mut stream, acknowledgements) = connection.open_bi().await?;
    let _ = stream.set_priority(1);
    let sending = async {
        for upload in recent {
            link::send_compact(&mut stream, &upload).await?;
        }
        loop {
            let upload = live.recv().await.map_err(io::Error::other)?;
            link::send_compact(&mut stream, &upload).await?;
        }
    };
    tokio::select! {
        failure = sending => failure,
        failure = take_acknowledgements(acknowledgements, spool) => failure,
    }
}

async fn send_backlog(
    connection: &Connection,
    spool: &Arc<Spool>,
    backlog: Vec<u64>,
) -> Result<Infallible, LinkError> {
    let (mut stream, acknowledgements) = connection.open_bi().await?;
    let sending = async {
        for number in backlog {
            let spool = spool.clone();
            let frames = tokio::task::spawn_blocking(move || spool.read(number));
            let mut bytes = 0;
            for frame in frames.await.map_err(io::Error::other)? {
                bytes += frame.size();
                link::send_compact(&mut stream, &Upload { frame, digest: None }).await?;
            }
            let pause = Duration::from_secs_f64(bytes as f64 / BACKLOG_BYTES_PER_SECOND);
            tokio::time::sleep(pause).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        failure = sending => failure,
        failure = take_acknowledgements(acknowledgements, spool) => failure,
    }
}

async fn take_acknowledgements(
    mut stream: RecvStream,
    spool: &Spool,
) -> Result<Infallible, LinkError> {
    loop {
        spool.acknowledge(link::receive(&mut stream, MAX_MESSAGE_BYTES).await?);
    }
}
