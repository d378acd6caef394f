//! The loop that uploads checkpoints of each running attempt, whatever they hold.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::AttemptId;
use anthill_protocol::rpc::message::StreamHeader;
use tokio::time::{Instant, sleep, timeout};

use crate::connection::collector_client::CollectorClient;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// Uploads one kind of checkpoint for one attempt.
pub(super) trait Uploader: Sized {
    /// The directory that a checkpoint is read from.
    type Dir;
    /// How often to look for uploads that are due.
    const TICK: Duration;

    /// Returns an uploader for a newly found attempt, and the wait before its first upload.
    fn start() -> (Self, Duration);

    /// Uploads a checkpoint if anything has changed. Returns the wait before the next upload.
    async fn upload(&mut self, client: &CollectorClient, id: AttemptId, dir: Self::Dir)
    -> Duration;
}

/// Sends one checkpoint. Returns whether a collector has stored it.
pub(super) async fn send(
    client: &CollectorClient,
    attempt: AttemptId,
    header: StreamHeader,
) -> bool {
    let result = timeout(UPLOAD_TIMEOUT, client.request_once::<()>(header)).await;
    tracing::debug!(%attempt, ?result, "sent a checkpoint");
    matches!(result, Ok(Ok(())))
}

/// Keeps an uploader for each attempt that `list` returns, and runs it whenever it is due.
pub(super) async fn run<U: Uploader, Listed: Future<Output = Vec<(AttemptId, U::Dir)>>>(
    client: &CollectorClient,
    list: impl Fn() -> Listed,
) -> Infallible {
    let mut uploaders = BTreeMap::<AttemptId, (U, Instant)>::new();
    loop {
        sleep(U::TICK).await;
        let mut known = std::mem::take(&mut uploaders);
        for (attempt, dir) in list().await {
            let (mut uploader, mut due_at) = known.remove(&attempt).unwrap_or_else(|| {
                // The attempt may have started at any time since the last tick.
                let (uploader, wait) = U::start();
                (uploader, Instant::now() + wait.saturating_sub(U::TICK))
            });
            if due_at <= Instant::now() && client.is_connected() {
                let wait = uploader.upload(client, attempt, dir).await;
                due_at = Instant::now() + wait;
            }
            uploaders.insert(attempt, (uploader, due_at));
        }
    }
}
