//! Metrics, samples, and the compact forms in which they are sent and held. Start at `sample`.

pub mod changes;
pub mod chunk_buffer;
pub mod downsampled;
pub mod metric;
pub mod packed_key;
pub mod points;
pub mod readings;
pub mod rounding;
pub mod sample;
pub mod series_group;
pub mod tally;
