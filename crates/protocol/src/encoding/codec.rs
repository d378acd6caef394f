//! MessagePack encoding, with or without field names.

use std::io;

use serde::{Deserialize, Serialize};

pub use rmp_serde::decode::Error as DecodeError;

const INFALLIBLE: &str = "our types have no unserialisable values, and a Vec takes any write";

/// Encodes with field names, so that a later release can add fields.
pub fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect(INFALLIBLE)
}

/// Writes the bytes that [`encode`] would return, without holding them in memory.
pub(crate) fn encode_into<T: Serialize>(writer: &mut impl io::Write, value: &T) -> io::Result<()> {
    rmp_serde::encode::write_named(writer, value).map_err(|error| match error {
        rmp_serde::encode::Error::InvalidValueWrite(error) => error.into(),
        other => io::Error::other(other),
    })
}

/// Encodes without field names, to save space in messages that are sent every second.
pub fn encode_compact<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec(value).expect(INFALLIBLE)
}

/// Decodes a value that was encoded with or without field names.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    rmp_serde::from_slice(bytes)
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;
    use crate::config::rules::{Account, Limits, Partition, QueuePolicy};
    use crate::config::settings::{ReactionCap, Settings};

    #[derive(Serialize)]
    struct WithExtraField<T> {
        #[serde(flatten)]
        known: T,
        added: u8,
    }

    fn ignores_extra_field<T: Default + Serialize + DeserializeOwned>() -> bool {
        let later = encode(&WithExtraField { known: T::default(), added: 1 });
        decode::<T>(&later).is_ok_and(|read| encode(&read) == encode(&T::default()))
    }

    #[test]
    fn replicated_types_ignore_unknown_fields() {
        assert!(
            ignores_extra_field::<Settings>()
                && ignores_extra_field::<ReactionCap>()
                && ignores_extra_field::<QueuePolicy>()
        );
        assert!(
            ignores_extra_field::<Partition>()
                && ignores_extra_field::<Account>()
                && ignores_extra_field::<Limits>()
        );
        assert!(ignores_extra_field::<crate::job::time_sharing::TimeSharing>());
    }
}
