//! Reads requests' bodies, of which only a few large ones are in memory at a time.

use std::time::Duration;

use anthill_protocol::units::format_size;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::failure::Failure;

/// One of these never waits for room.
const SMALL_BYTES: u64 = 64 << 10;
const DEADLINE: Duration = Duration::from_secs(120);

pub(crate) struct Uploads {
    limit: u32,
    room: Semaphore,
}

impl Uploads {
    pub(crate) const fn of_up_to(limit: u32) -> Self {
        Self { limit, room: Semaphore::const_new(4 * limit as usize) }
    }

    /// It takes up its room until the permit is dropped.
    pub(crate) async fn read(
        &self,
        body: Body,
    ) -> Result<(Bytes, Option<SemaphorePermit<'_>>), Failure> {
        let limit = u64::from(self.limit);
        let too_large = || {
            Failure::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {}", format_size(limit)),
            )
        };
        let bytes = Some(body.size_hint().upper().unwrap_or(limit))
            .filter(|&bytes| bytes <= limit)
            .ok_or_else(too_large)?;
        let read = async {
            let room = if bytes > SMALL_BYTES {
                self.room.acquire_many(bytes as u32).await.ok()
            } else {
                None
            };
            Ok((axum::body::to_bytes(body, limit as usize).await.map_err(|_| too_large())?, room))
        };
        let late = |_| {
            Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive within two minutes")
        };
        tokio::time::timeout(DEADLINE, read).await.map_err(late)?
    }
}
