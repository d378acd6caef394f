//! Reads requests' bodies, within a size and a deadline.

use std::time::Duration;

use anthill_protocol::room::Room;
use anthill_protocol::units::format_size;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;

use crate::failure::Failure;

const DEADLINE: Duration = Duration::from_secs(120);

/// The body keeps its room until the second part is dropped.
pub(crate) async fn read(
    room: &'static Room,
    sender: &str,
    body: Body,
) -> Result<(Bytes, impl Send + use<>), Failure> {
    let limit = room.largest();
    let too_large = || {
        let why = format!("the body is over the limit of {}", format_size(limit as u64));
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, why)
    };
    let bytes = body.size_hint().upper().map_or(limit, |bytes| bytes as usize);
    if bytes > limit {
        return Err(too_large());
    }
    let read = async {
        let held = room.take(sender, bytes).await;
        Ok((axum::body::to_bytes(body, limit).await.map_err(|_| too_large())?, held))
    };
    let late =
        |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive within two minutes");
    tokio::time::timeout(DEADLINE, read).await.map_err(late)?
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_body_that_stalls_is_refused_after_two_minutes_and_gives_back_its_room() {
        static ROOM: Room = Room::for_requests_of(1 << 20);
        let stalled = Body::from_stream(futures_util::stream::pending::<std::io::Result<Bytes>>());
        let since = Instant::now();
        let refusal = read(&ROOM, "a", stalled).await.err().unwrap().into_response();
        assert_eq!(
            (refusal.status(), since.elapsed().as_secs()),
            (StatusCode::REQUEST_TIMEOUT, 120)
        );
        assert!(read(&ROOM, "a", vec![0; 1 << 20].into()).await.is_ok());
    }
}
