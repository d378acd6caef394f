//! Mutual TLS under the cluster's own authority: QUIC between daemons, and TCP for a job's `steps`.
//!
//! The role in a caller's certificate says what it may speak: a node's [`crate::message`]s, a
//! collector's calls to its peers, or a guest's one [`Application`].

mod authority;
mod credentials;
mod endpoint;
mod framing;
mod joining;
mod receipts;
mod runtime;
mod steps;
mod uploads;

use std::net::SocketAddr;

use quinn::{Connection, ConnectionError, VarInt};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use authority::Authority;
pub use credentials::Credentials;
pub use endpoint::{Endpoint, FEW_STREAMS, MANY_STREAMS, bound_socket};
pub(crate) use framing::send_encoded;
pub use framing::{receive, send};
pub use joining::{Application, BadTicket, Ticket, Welcome};
pub use receipts::Receipts;
pub use socket2::Type as SocketType;
pub use steps::StepLink;
pub use uploads::Uploads;

use crate::Address;
use crate::codec::DecodeError;
use crate::disk::FileError;

/// The code with which a collector closes the connection of a machine that no longer belongs.
pub const REVOKED: VarInt = VarInt::from_u32(2);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Connection(#[from] quinn::ConnectionError),
    #[error("UDP port {} is not available: {cause}", address.port())]
    Bind { address: SocketAddr, cause: std::io::Error },
    #[error("TLS cannot be set up: {0}")]
    Tls(String),
    #[error("cannot look up {host}: {why}")]
    Lookup { host: String, why: String },
    #[error("no answer from {0} over UDP")]
    NoAnswer(Address),
    #[error("the peer's certificate names no machine of this cluster")]
    Stranger,
    #[error(
        "{0} runs a release with no version of the protocol in common with this one; upgrade the older"
    )]
    OtherProtocol(Address),
    #[error("the peer closed the stream")]
    Closed,
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a message is unreadable: {0}")]
    Unreadable(#[from] DecodeError),
}

impl LinkError {
    pub fn is_revocation(&self) -> bool {
        matches!(self, Self::Connection(ConnectionError::ApplicationClosed(close)) if close.error_code == REVOKED)
    }

    /// A stream's error says only that its connection is gone. The connection knows why.
    pub fn explained_by(self, connection: &Connection) -> Self {
        connection.close_reason().map_or(self, Self::from)
    }
}

fn tls_error(error: impl ToString) -> LinkError {
    LinkError::Tls(error.to_string())
}

/// One message and its answer of at most `limit` bytes, on a stream of their own.
pub async fn exchange<T: DeserializeOwned>(
    connection: &Connection,
    message: &impl Serialize,
    limit: usize,
) -> Result<T, LinkError> {
    let talk = async {
        let (mut question, mut answer) = connection.open_bi().await?;
        send(&mut question, message).await?;
        drop(question);
        receive(&mut answer, limit).await
    };
    talk.await.map_err(|error| error.explained_by(connection))
}
