//! The errors of connections and of the credentials that secure them.

use std::net::SocketAddr;

use anthill_protocol::Address;
use anthill_protocol::encoding::codec::DecodeError;
use anthill_protocol::encoding::disk::FileError;
use quinn::{Connection, ConnectionError, VarInt};

/// The close code that a collector uses for a machine that has been revoked.
pub const REVOKED: VarInt = VarInt::from_u32(2);
/// The close code for a certificate from an authority that has been replaced.
pub const KEYS_REPLACED: VarInt = VarInt::from_u32(3);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error("UDP port {} is not available: {cause}", address.port())]
    Bind { address: SocketAddr, cause: std::io::Error },
    #[error("TLS cannot be set up: {0}")]
    Tls(String),
    #[error("cannot look up {host}: {why}")]
    Lookup { host: String, why: String },
    #[error("no answer from {0} over UDP")]
    NoAnswer(Address),
    #[error("the peer's certificate names no machine of this cluster")]
    UnknownPeer,
    #[error(
        "{0} runs a release that shares no protocol version with this one; upgrade the older \
         of the two"
    )]
    IncompatibleProtocol(Address),
    #[error("the peer closed the stream")]
    Closed,
    #[error("a message of {size} bytes is over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a message is unreadable: {0}")]
    Unreadable(#[from] DecodeError),
}

impl LinkError {
    pub(crate) fn is_revocation(&self) -> bool {
        matches!(self, Self::Connection(ConnectionError::ApplicationClosed(close)) if close.error_code == REVOKED)
    }

    /// Replaces this error with the connection's close reason, if there is one. A stream's own
    /// error says only that the connection is gone.
    pub fn with_close_reason(self, connection: &Connection) -> Self {
        connection.close_reason().map_or(self, Self::from)
    }
}

pub(crate) fn tls_error(error: impl ToString) -> LinkError {
    LinkError::Tls(error.to_string())
}
