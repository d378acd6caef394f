//! Helpers for unit tests of async code.

use std::fmt::Display;

use tokio::time::Instant;

/// Returns the result of `work`, and how long it took in tenths of a second.
pub async fn timed<T>(work: impl Future<Output = T>) -> (T, u128) {
    let since = Instant::now();
    (work.await, since.elapsed().as_millis() / 100)
}

/// Runs `work` together with a `service` that ends only if it fails.
pub async fn alongside<T>(
    service: impl Future<Output: Display>,
    work: impl Future<Output = T>,
) -> T {
    tokio::select! {
        done = work => done,
        failure = service => panic!("{failure}"),
    }
}
