//! Connections secured by mutual TLS under the cluster's own certificate authority: QUIC between
//! daemons, and TCP for a job's steps.
//!
//! The role in a client's certificate decides what it may send. A node sends the agent's messages,
//! a collector makes peer calls, and a guest sends one [`JoinRequest`].

mod acks;
mod endpoint;
mod framing;
mod joining;
mod steps;
mod uploads;

use quinn::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::LinkError;

pub use crate::error::{KEYS_REPLACED, REVOKED};
pub use crate::tls::authority::Authority;
pub use crate::tls::credentials::Credentials;
pub use acks::AckStream;
pub use endpoint::{Endpoint, INITIAL_MAX_STREAMS, MAX_STREAMS, bound_socket};
pub(crate) use framing::send_encoded;
pub use framing::{receive, send};
pub use joining::{JoinRequest, JoinResponse, JoinToken, JoinTokenError};
pub use socket2::Type as SocketType;
pub use steps::StepLink;
pub use uploads::UploadStream;

/// The priority of a stream whose data is sent only when no other stream has any.
pub const LOW_PRIORITY: i32 = -1;

/// Sends one message on a new stream, and reads a reply of at most `limit` bytes.
pub async fn exchange<T: DeserializeOwned>(
    connection: &Connection,
    message: &impl Serialize,
    limit: usize,
) -> Result<T, LinkError> {
    exchange_at(0, connection, message, limit).await
}

/// Like [`exchange`], on a stream with the given priority.
pub async fn exchange_at<T: DeserializeOwned>(
    priority: i32,
    connection: &Connection,
    message: &impl Serialize,
    limit: usize,
) -> Result<T, LinkError> {
    let talk = async {
        let (mut question, mut answer) = connection.open_bi().await?;
        let _ = question.set_priority(priority);
        send(&mut question, message).await?;
        drop(question);
        receive(&mut answer, limit).await
    };
    talk.await.map_err(|error| error.with_close_reason(connection))
}
