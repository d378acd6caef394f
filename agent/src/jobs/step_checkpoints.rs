//! Uploads the steps of each running attempt that has this node as its first node, so that they
//! outlive this node and the attempt's supervisor. The final steps go with the attempt's outcome
//! instead.

use std::convert::Infallible;
use std::time::Duration;

use anthill_executor::attempt::job_dir::JobDir;
use anthill_protocol::AttemptId;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::message::StreamHeader;
use anthill_transport::blocking::run_blocking;

use super::attempts::Attempts;
use super::checkpoints::{self, Uploader};
use crate::connection::collector_client::CollectorClient;

/// The highest average rate at which one attempt uploads checkpoints. Each checkpoint holds all the
/// steps so far, and the collectors' journals are slow to free the one that it replaces.
const BYTES_PER_SECOND: u64 = 100;

/// The progress of an attempt's steps in the latest checkpoint that was stored.
struct Progress(u64);

fn pause_after(bytes: usize) -> Duration {
    Duration::from_secs(bytes as u64 / BYTES_PER_SECOND)
}

impl Uploader for Progress {
    type Dir = JobDir;
    const TICK: Duration = Duration::from_secs(10);

    fn start() -> (Self, Duration) {
        (Self(0), Duration::ZERO)
    }

    async fn upload(
        &mut self,
        client: &CollectorClient,
        attempt: AttemptId,
        dir: JobDir,
    ) -> Duration {
        let steps = run_blocking(move || dir.has_had_steps().then(|| dir.steps())?).await;
        let Some(steps) = steps.filter(|it| it.progress() > self.0) else { return Duration::ZERO };
        let progress = steps.progress();
        // A refused upload delays the next too, since collectors refuse every one until all of them
        // are upgraded.
        let pause = pause_after(codec::encode(&steps).len());
        let header = StreamHeader::StepCheckpoint { attempt, steps: steps.into() };
        if checkpoints::send(client, attempt, header).await {
            tracing::debug!(%attempt, progress, "the collectors have stored the steps");
            self.0 = progress;
        }
        pause
    }
}

pub(crate) async fn run(attempts: &Attempts, client: &CollectorClient) -> Infallible {
    let with_dir = |(attempt, _)| (attempt, attempts.job_dir_of(attempt));
    let list = || std::future::ready(attempts.running().into_iter().map(with_dir).collect());
    checkpoints::run::<Progress, _>(client, list).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_of_over_1000_bytes_delays_the_next() {
        assert!(pause_after(1000) <= Progress::TICK && pause_after(1100) > Progress::TICK);
        assert_eq!(pause_after(300_000), Duration::from_secs(3000));
    }
}
