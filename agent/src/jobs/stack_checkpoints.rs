//! Uploads the stack profile of each running attempt now and then, so that a job keeps most of its
//! profile if this node dies. The final profile goes with the attempt's outcome instead.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use anthill_executor::attempt::attempt_dir::AttemptDir;
use anthill_protocol::AttemptId;
use anthill_protocol::rpc::message::StreamHeader;
use anthill_transport::blocking::run_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::attempts::{Attempts, saved_stack_profile};
use crate::connection::collector_client::CollectorClient;

const TICK: Duration = Duration::from_secs(2);
/// The time before an attempt's first upload. Each later interval is twice as long, up to
/// [`LONGEST_INTERVAL`].
const FIRST_INTERVAL: Duration = Duration::from_secs(10);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);
pub(super) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// When to upload one attempt's profile.
struct Schedule {
    due_at: Instant,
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
    fn new(now: Instant) -> Self {
        Self {
            due_at: now + spread(FIRST_INTERVAL),
            interval: FIRST_INTERVAL,
            retry_interval: FIRST_INTERVAL,
            uploaded: None,
        }
    }

    fn on_success(&mut self, now: Instant) {
        self.interval = (2 * self.interval).min(LONGEST_INTERVAL);
        self.retry_interval = FIRST_INTERVAL;
        self.due_at = now + spread(self.interval);
    }

    fn on_failure(&mut self, now: Instant) {
        self.due_at = now + spread(self.retry_interval);
        self.retry_interval = (2 * self.retry_interval).min(self.interval);
    }

    /// Uploads the saved profile if it has changed. Returns whether the collectors now have it.
    async fn upload(
        &mut self,
        client: &CollectorClient,
        attempt: AttemptId,
        dir: AttemptDir,
    ) -> bool {
        let read = run_blocking(move || {
            let profile = saved_stack_profile(&dir)?;
            Some((BuildHasherDefault::<DefaultHasher>::new().hash_one(&profile), profile))
        });
        let Some((hash, profile)) = read.await else { return false };
        if self.uploaded != Some(hash) {
            let upload = client.request_once::<()>(StreamHeader::Checkpoint { attempt, profile });
            match timeout(UPLOAD_TIMEOUT, upload).await {
                Ok(Ok(())) => self.uploaded = Some(hash),
                error => tracing::debug!(%attempt, ?error, "cannot upload a stack profile"),
            }
        }
        self.uploaded == Some(hash)
    }
}

pub(crate) async fn run(attempts: &Arc<Attempts>, client: &CollectorClient) -> Infallible {
    let mut schedules = BTreeMap::<AttemptId, Schedule>::new();
    loop {
        sleep(TICK).await;
        let mut known = std::mem::take(&mut schedules);
        for (attempt, dir) in attempts.profiled().await {
            let mut schedule =
                known.remove(&attempt).unwrap_or_else(|| Schedule::new(Instant::now() - TICK));
            if schedule.due_at <= Instant::now() && client.is_connected() {
                if schedule.upload(client, attempt, dir).await {
                    schedule.on_success(Instant::now());
                } else {
                    schedule.on_failure(Instant::now());
                }
            }
            schedules.insert(attempt, schedule);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_waits(schedule: &Schedule, now: Instant, seconds: f64) {
        let wait = (schedule.due_at - now).as_secs_f64();
        assert!((0.75 * seconds..=seconds).contains(&wait), "{wait} s, not {seconds} s");
    }

    #[test]
    fn the_intervals_double_from_10_seconds_to_10_minutes_and_a_failure_is_retried_sooner() {
        let now = Instant::now();
        let mut schedule = Schedule::new(now);
        for seconds in [10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 600.0, 600.0] {
            assert_waits(&schedule, now, seconds);
            schedule.on_success(now);
        }
        for seconds in [10.0, 20.0, 40.0] {
            schedule.on_failure(now);
            assert_waits(&schedule, now, seconds);
        }
        schedule.on_success(now);
        assert_waits(&schedule, now, 600.0);
    }
}
