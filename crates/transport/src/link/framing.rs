//! Frames messages on a byte stream: a big-endian length, then MessagePack.

use std::io::ErrorKind;

use anthill_protocol::encoding::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::error::LinkError;

pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> Result<(), LinkError> {
    send_encoded(stream, codec::encode(message)).await
}

/// Like [`send`], but encodes without field names.
pub(super) async fn send_compact(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> Result<(), LinkError> {
    send_encoded(stream, codec::encode_compact(message)).await
}

pub(crate) async fn send_encoded(
    stream: &mut (impl AsyncWrite + Unpin),
    mut body: Vec<u8>,
) -> Result<(), LinkError> {
    let too_large = LinkError::TooLarge { size: body.len(), limit: u32::MAX as usize };
    let length = u32::try_from(body.len()).map_err(|_| too_large)?;
    // Insert the length in place, because a copy would double the memory that a large message uses.
    body.reserve_exact(size_of::<u32>());
    body.splice(..0, length.to_be_bytes());
    stream.write_all(&body).await?;
    Ok(stream.flush().await?)
}

/// Reads one message of at most `limit` bytes. This is not cancel-safe: dropping the future
/// mid-message leaves the stream unusable.
pub async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> Result<T, LinkError> {
    let size = match stream.read_u32().await {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(LinkError::Closed),
        size => size? as usize,
    };
    if size > limit {
        return Err(LinkError::TooLarge { size, limit });
    }
    // Allocate as bytes arrive, rather than trusting the claimed length.
    let mut body = Vec::with_capacity(size.min(1 << 16));
    if stream.take(size as u64).read_to_end(&mut body).await? < size {
        return Err(LinkError::Closed);
    }
    Ok(codec::decode(&body)?)
}
