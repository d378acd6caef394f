//! The clock that a node's processes share.

pub use anthill_profiler::clock::boot_time_ms;
