//! Limits each user's rate of requests.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use parking_lot::Mutex;

use super::error::HttpError;

const REQUESTS_PER_SECOND: u32 = 500;
/// The burst size, expressed as this much time's worth of requests.
const BURST: Duration = Duration::from_secs(10);

/// Limits each user's requests. For each user, the map holds the time by which their requests so
/// far would have been made at the allowed rate.
#[derive(Default)]
pub(crate) struct RateLimiter(Mutex<HashMap<String, Instant>>);

impl RateLimiter {
    pub(crate) fn admit(&self, user: &str, now: Instant) -> Result<(), HttpError> {
        let mut users = self.0.lock();
        if !users.contains_key(user) {
            // Forget the users whose time has passed, which bounds the map. Such a user is treated
            // like a new one anyway.
            users.retain(|_, caught_up_at| *caught_up_at > now);
        }
        let caught_up_at = users.entry(user.into()).or_insert(now);
        if *caught_up_at >= now + BURST {
            let why = format!("one user may make at most {REQUESTS_PER_SECOND} requests a second");
            return Err(HttpError::new(StatusCode::TOO_MANY_REQUESTS, why));
        }
        *caught_up_at = now.max(*caught_up_at) + Duration::from_secs(1) / REQUESTS_PER_SECOND;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_its_burst_then_its_rate_without_affecting_other_users() {
        let limiter = RateLimiter::default();
        let start = Instant::now();
        let taken = |user, second| {
            (0..9000)
                .filter(|_| limiter.admit(user, start + Duration::from_secs(second)).is_ok())
                .count()
        };
        assert_eq!(
            [taken("u1", 0), taken("u1", 1), taken("u2", 1), taken("u1", 100)],
            [5000, 500, 5000, 5000]
        );
        assert_eq!((taken("u3", 200), limiter.0.lock().len()), (5000, 1));
    }
}
