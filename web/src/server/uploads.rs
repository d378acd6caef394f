//! Reads request bodies, within a size limit and a timeout.

use std::time::Duration;

use anthill_protocol::units::format_size;
use anthill_transport::memory_budget::MemoryBudget;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;

use super::error::HttpError;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);

/// Reads a body. Its size is charged to `budget` until the returned guard is dropped.
pub(crate) async fn read(
    budget: &'static MemoryBudget,
    sender: &str,
    body: Body,
) -> Result<(Bytes, impl Send + use<>), HttpError> {
    let limit = budget.max_request_bytes();
    let too_large = || {
        let why = format!("the body is over the limit of {}", format_size(limit as u64));
        HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, why)
    };
    let bytes = body.size_hint().upper().map_or(limit, |bytes| bytes as usize);
    if bytes > limit {
        return Err(too_large());
    }
    let read = async {
        let held = budget.reserve(sender, bytes).await;
        Ok((axum::body::to_bytes(body, limit).await.map_err(|_| too_large())?, held))
    };
    let late = |_| {
        HttpError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive within two minutes")
    };
    tokio::time::timeout(UPLOAD_TIMEOUT, read).await.map_err(late)?
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stalled_body_times_out_after_two_minutes_and_releases_its_budget() {
        static BUDGET: MemoryBudget = MemoryBudget::new(1 << 20);
        let stalled = Body::from_stream(futures_util::stream::pending::<std::io::Result<Bytes>>());
        let since = Instant::now();
        let refusal = read(&BUDGET, "a", stalled).await.err().unwrap().into_response();
        assert_eq!(
            (refusal.status(), since.elapsed().as_secs()),
            (StatusCode::REQUEST_TIMEOUT, 120)
        );
        assert!(read(&BUDGET, "a", vec![0; 1 << 20].into()).await.is_ok());
    }
}
