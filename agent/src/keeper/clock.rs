//! How long a job has run, which its suspensions do not add to.

use std::time::{Duration, Instant};

pub(super) struct RunClock {
    /// Moves on by each suspension.
    since: Instant,
    stopped_at: Option<Instant>,
}

impl RunClock {
    pub(super) fn start() -> Self {
        Self { since: Instant::now(), stopped_at: None }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped_at.is_some()
    }

    pub(super) fn set_stopped(&mut self, is_stopped: bool) {
        if is_stopped {
            self.stopped_at.get_or_insert_with(Instant::now);
        } else if let Some(at) = self.stopped_at.take() {
            self.since += at.elapsed();
        }
    }

    /// When it will have run for so long, unless it is stopped.
    pub(super) fn reaches(&self, seconds: Option<u64>) -> Option<Instant> {
        self.since.checked_add(Duration::from_secs(seconds.filter(|_| !self.is_stopped())?))
    }
}
