//! Sends large answers in pieces, within their user's budget and a deadline.

use std::io;
use std::time::Duration;

use anthill_protocol::answer_budget::{AnswerBudget, Charge, FREE_BYTES, OverBudget};
use axum::Extension;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::Visitor;
use crate::failure::Failure;

/// For a whole answer, however steadily it is read. `connections` closes one that stalls sooner.
const SEND_DEADLINE: Duration = Duration::from_secs(600);
const PIECE_BYTES: usize = 64 << 10;
/// The last path segments of the routes whose answers can have millions of values.
const BULK_ROUTES: [&str; 7] =
    ["query", "data", "profile", "report", "clustercockpit", "usage", "metrics"];

/// The memory that a streamed response holds while it is sent, as an extension of that response.
#[derive(Clone, Copy)]
pub(crate) struct HeldBytes(pub(crate) usize);

/// The middleware for the routes of signed-in users.
pub(crate) async fn limit(visitor: Extension<Visitor>, request: Request, next: Next) -> Response {
    // A refusal says that nothing was done, so the answer to a change is never refused.
    if !request.method().is_safe() {
        return next.run(request).await;
    }
    let route = request.uri().path().rsplit('/').next().unwrap_or_default();
    let is_bulk = BULK_ROUTES.contains(&route);
    within(&visitor.site.answers, visitor.caller.name(), is_bulk, next.run(request)).await
}

pub(crate) async fn within(
    budget: &AnswerBudget,
    user: &str,
    is_bulk: bool,
    respond: impl Future<Output = Response>,
) -> Response {
    let admission = budget.admit(user, is_bulk).await;
    let (mut head, body) = respond.await.into_parts();
    let length = body.size_hint().exact();
    let streamed = head.extensions.get().map(|&HeldBytes(bytes)| bytes);
    let held_bytes = streamed.or(length.map(|length| length as usize)).unwrap_or(0);
    if held_bytes <= FREE_BYTES {
        return Response::from_parts(head, body);
    }
    match admission.charge(held_bytes).await {
        Ok(charge) => {
            head.headers.extend(length.map(|length| (header::CONTENT_LENGTH, length.into())));
            Response::from_parts(head, in_pieces(body, charge))
        }
        Err(over @ OverBudget::User) => {
            Failure::new(StatusCode::TOO_MANY_REQUESTS, over).into_response()
        }
        Err(over @ OverBudget::Everyone) => {
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, over).into_response()
        }
    }
}

/// hyper would take a whole buffer at once and drop the body, and the charge with it. The pieces
/// are copies, because a slice that is waiting to be sent would keep the whole buffer alive.
fn in_pieces(body: Body, charge: Charge) -> Body {
    let deadline = Instant::now() + SEND_DEADLINE;
    let split = |bytes: Bytes| {
        stream::iter((0..bytes.len()).step_by(PIECE_BYTES)).map(move |start| {
            let end = (start + PIECE_BYTES).min(bytes.len());
            Ok(Bytes::copy_from_slice(&bytes[start..end]))
        })
    };
    let pieces = body.into_data_stream().map_err(io::Error::other).map_ok(split).try_flatten();
    Body::from_stream(pieces.map(move |piece: io::Result<Bytes>| {
        let _held_until_the_body_is_dropped = &charge;
        if Instant::now() > deadline { Err(io::ErrorKind::TimedOut.into()) } else { piece }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_answer_is_charged_until_it_is_dropped_and_fails_past_the_deadline() {
        let budget = AnswerBudget::default();
        let ask = || within(&budget, "a", false, async { vec![7; 50 << 20].into_response() });
        let first = ask().await;
        assert_eq!(first.headers()[header::CONTENT_LENGTH], (50 << 20).to_string());
        let mut pieces = first.into_body().into_data_stream();
        tokio::time::sleep(SEND_DEADLINE).await;
        assert_eq!(pieces.next().await.unwrap().unwrap(), [7; PIECE_BYTES][..]);
        assert_eq!(ask().await.status(), StatusCode::TOO_MANY_REQUESTS);

        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(pieces.next().await.unwrap().is_err());
        drop(pieces);
        assert_eq!(ask().await.status(), StatusCode::OK);
    }
}
