pub mod bits;
pub mod codec;
pub mod cursor;
pub mod disk;
