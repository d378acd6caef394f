//! MessagePack, in the two layouts that we use.

use std::io;

use serde::{Deserialize, Serialize};

pub use rmp_serde::decode::Error as DecodeError;

const INFALLIBLE: &str = "our types have no unserialisable values, and a Vec takes any write";

/// With field names, so that a later release can add fields.
pub fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect(INFALLIBLE)
}

/// Writes the bytes that [`encode`] would return, without holding them in memory.
pub fn encode_into<T: Serialize>(writer: &mut impl io::Write, value: &T) -> io::Result<()> {
    rmp_serde::encode::write_named(writer, value).map_err(|error| match error {
        rmp_serde::encode::Error::InvalidValueWrite(error) => error.into(),
        other => io::Error::other(other),
    })
}

/// Without field names, for what is sent every second.
pub fn encode_compact<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec(value).expect(INFALLIBLE)
}

/// Reads either layout.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    rmp_serde::from_slice(bytes)
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;
    use crate::rules::{Account, Allowance, Partition, QueuePolicy};
    use crate::settings::{Cap, Settings};

    #[derive(Serialize)]
    struct Later<T> {
        #[serde(flatten)]
        known: T,
        added: u8,
    }

    fn survives<T: Default + Serialize + DeserializeOwned>() -> bool {
        let later = encode(&Later { known: T::default(), added: 1 });
        decode::<T>(&later).is_ok_and(|read| encode(&read) == encode(&T::default()))
    }

    #[test]
    fn what_is_replicated_passes_over_a_later_releases_fields() {
        assert!(survives::<Settings>() && survives::<Cap>() && survives::<QueuePolicy>());
        assert!(survives::<Partition>() && survives::<Account>() && survives::<Allowance>());
        assert!(survives::<crate::rota::TimeSharing>());
    }
}
