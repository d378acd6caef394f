//! The limits on time and output that programs, HTTP requests and sensors share.

use std::time::Duration;

use anthill_protocol::units::{format_duration, format_size};

pub(crate) const MAX_OUTPUT_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LimitError {
    #[error("it timed out after {}", format_duration(.0.as_secs_f64()))]
    Timeout(Duration),
    #[error("its output is over {}", format_size(MAX_OUTPUT_BYTES as u64))]
    OutputTooLarge,
}
