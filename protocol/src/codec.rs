//! MessagePack, in the two layouts that we use.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use rmp_serde::decode::Error as DecodeError;

const INFALLIBLE: &str = "our types have no unserialisable values, and a Vec takes any write";

/// With field names, so that a later release can add fields.
pub fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect(INFALLIBLE)
}

/// Without field names, for what is sent every second.
pub fn encode_compact<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec(value).expect(INFALLIBLE)
}

/// Reads either layout.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    rmp_serde::from_slice(bytes)
}
