//! Uploads the steps of each running attempt whose first node this is, so that they outlive this node
//! and the attempt's supervisor. The final steps go with the attempt's outcome instead.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anthill_executor::attempt::job_dir::JobDir;
use anthill_protocol::AttemptId;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::message::StreamHeader;
use anthill_transport::blocking::run_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::attempts::Attempts;
use super::stack_checkpoints::UPLOAD_TIMEOUT;
use crate::connection::collector_client::CollectorClient;

const TICK: Duration = Duration::from_secs(10);
/// The most that one attempt uploads, on average. Each checkpoint holds all the steps so far, and the
/// collectors' journals are slow to free the one that it replaces.
const BYTES_PER_SECOND: u64 = 100;

/// An attempt's latest upload.
struct Uploaded {
    /// The progress of the latest checkpoint that was stored.
    progress: u64,
    next_due_at: Instant,
}

fn pause_after(bytes: usize) -> Duration {
    Duration::from_secs(bytes as u64 / BYTES_PER_SECOND)
}

/// Uploads the attempt's steps, if one has started or ended since they made `progress`. A refused
/// upload delays the next too, since collectors refuse every one until all of them are upgraded.
async fn upload(
    client: &CollectorClient,
    attempt: AttemptId,
    dir: JobDir,
    progress: u64,
) -> Option<Uploaded> {
    let steps = run_blocking(move || dir.has_had_steps().then(|| dir.steps())?).await?;
    if steps.progress() <= progress {
        return None;
    }
    let next_due_at = Instant::now() + pause_after(codec::encode(&steps).len());
    let (stored, progress) = (progress, steps.progress());
    let header = StreamHeader::StepCheckpoint { attempt, steps: steps.into() };
    let result = timeout(UPLOAD_TIMEOUT, client.request_once::<()>(header)).await;
    tracing::debug!(%attempt, progress, ?result, "uploaded steps");
    let progress = if matches!(result, Ok(Ok(()))) { progress } else { stored };
    Some(Uploaded { progress, next_due_at })
}

pub(crate) async fn run(attempts: &Attempts, client: &CollectorClient) -> Infallible {
    let mut uploaded = BTreeMap::<AttemptId, Uploaded>::new();
    loop {
        sleep(TICK).await;
        let mut known = std::mem::take(&mut uploaded);
        for (attempt, _) in attempts.running() {
            let mut latest = known.remove(&attempt);
            let is_due = latest.as_ref().is_none_or(|it| it.next_due_at <= Instant::now());
            if is_due && client.is_connected() {
                let progress = latest.as_ref().map_or(0, |it| it.progress);
                let dir = attempts.job_dir_of(attempt);
                latest = upload(client, attempt, dir, progress).await.or(latest);
            }
            uploaded.extend(latest.map(|it| (attempt, it)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_of_over_1000_bytes_delays_the_next() {
        assert!(pause_after(1000) <= TICK && pause_after(1100) > TICK);
        assert_eq!(pause_after(300_000), Duration::from_secs(3000));
    }
}
