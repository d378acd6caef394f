//! How fast one user may ask.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use parking_lot::Mutex;

use crate::failure::Failure;

const PER_SECOND: u32 = 500;
/// So many seconds' worth may come at once.
const BURST: Duration = Duration::from_secs(10);

/// When each user will have paid for their requests so far.
#[derive(Default)]
pub(crate) struct Pace(Mutex<HashMap<String, Instant>>);

impl Pace {
    pub(crate) fn admit(&self, user: &str, now: Instant) -> Result<(), Failure> {
        let mut users = self.0.lock();
        let paid_at = users.entry(user.into()).or_insert(now);
        if *paid_at >= now + BURST {
            let why =
                format!("that is over the limit of {PER_SECOND} requests a second for one user");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, why));
        }
        *paid_at = now.max(*paid_at) + Duration::from_secs(1) / PER_SECOND;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_its_burst_and_then_its_rate_and_costs_nobody_else() {
        let (pace, start) = (Pace::default(), Instant::now());
        let taken = |user, second| {
            (0..9000)
                .filter(|_| pace.admit(user, start + Duration::from_secs(second)).is_ok())
                .count()
        };
        assert_eq!(
            [taken("u1", 0), taken("u1", 1), taken("u2", 1), taken("u1", 100)],
            [5000, 500, 5000, 5000]
        );
    }
}
