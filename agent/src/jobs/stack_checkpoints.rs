//! Uploads the stack profile of each running attempt now and then, so that a job keeps most of its
//! profile if this node dies. The final profile goes with the attempt's outcome instead.

use std::convert::Infallible;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use anthill_executor::attempt::attempt_dir::AttemptDir;
use anthill_protocol::AttemptId;
use anthill_protocol::rpc::message::StreamHeader;
use anthill_transport::blocking::run_blocking;

use super::attempts::{Attempts, saved_stack_profile};
use super::checkpoints::{self, Uploader};
use crate::connection::collector_client::CollectorClient;

/// The time before an attempt's first upload. Each later interval is twice as long, up to
/// [`LONGEST_INTERVAL`].
const FIRST_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

/// When to upload one attempt's profile.
struct Schedule {
    interval: Duration,
    /// The wait before the next try, if an upload fails.
    retry_interval: Duration,
    /// The hash of the profile that was uploaded last.
    uploaded: Option<u64>,
}

/// Shortens a wait by up to a quarter, so that the nodes of a wide job do not all upload at once.
fn spread(wait: Duration) -> Duration {
    wait.mul_f64(1.0 - fastrand::f64() / 4.0)
}

impl Schedule {
    /// Returns the wait before the next upload.
    fn wait_after(&mut self, is_stored: bool) -> Duration {
        if is_stored {
            self.interval = (2 * self.interval).min(LONGEST_INTERVAL);
            self.retry_interval = FIRST_INTERVAL;
            return spread(self.interval);
        }
        let next = (2 * self.retry_interval).min(self.interval);
        spread(std::mem::replace(&mut self.retry_interval, next))
    }
}

impl Uploader for Schedule {
    type Dir = AttemptDir;
    const TICK: Duration = Duration::from_secs(2);

    fn start() -> (Self, Duration) {
        let first =
            Self { interval: FIRST_INTERVAL, retry_interval: FIRST_INTERVAL, uploaded: None };
        (first, spread(FIRST_INTERVAL))
    }

    async fn upload(
        &mut self,
        client: &CollectorClient,
        attempt: AttemptId,
        dir: AttemptDir,
    ) -> Duration {
        let read = run_blocking(move || {
            let profile = saved_stack_profile(&dir)?;
            Some((BuildHasherDefault::<DefaultHasher>::new().hash_one(&profile), profile))
        });
        let Some((hash, profile)) = read.await else { return self.wait_after(false) };
        let header = StreamHeader::Checkpoint { attempt, profile };
        if self.uploaded != Some(hash) && checkpoints::send(client, attempt, header).await {
            self.uploaded = Some(hash);
        }
        self.wait_after(self.uploaded == Some(hash))
    }
}

pub(crate) async fn run(attempts: &Arc<Attempts>, client: &CollectorClient) -> Infallible {
    checkpoints::run::<Schedule, _>(client, || attempts.profiled()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_about(wait: Duration, seconds: f64) {
        assert!(
            (0.75 * seconds..=seconds).contains(&wait.as_secs_f64()),
            "{wait:?}, not {seconds} s"
        );
    }

    #[test]
    fn the_intervals_double_from_10_seconds_to_10_minutes_and_a_failure_is_retried_sooner() {
        let (mut schedule, first) = Schedule::start();
        assert_about(first, 10.0);
        for seconds in [20.0, 40.0, 80.0, 160.0, 320.0, 600.0, 600.0] {
            assert_about(schedule.wait_after(true), seconds);
        }
        for seconds in [10.0, 20.0, 40.0] {
            assert_about(schedule.wait_after(false), seconds);
        }
        assert_about(schedule.wait_after(true), 600.0);
    }
}
