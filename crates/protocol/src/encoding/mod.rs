//! MessagePack, bit-level helpers and crash-safe files.

pub mod bits;
pub mod codec;
pub mod cursor;
pub mod disk;
