//! Reads the small state files in the agent's directory. A damaged file is either replaced by a
//! default or reported with a remedy.

use std::path::Path;

use anthill_protocol::encoding::disk::{self, FileError};
use serde::de::DeserializeOwned;

/// Loads a file that the agent can do without. If it is unreadable, logs `consequence` and returns
/// the default.
pub(crate) fn load_or_default<T: DeserializeOwned + Default>(path: &Path, consequence: &str) -> T {
    let loaded = disk::load(path);
    loaded
        .inspect_err(|error| tracing::warn!(%error, "{consequence}"))
        .ok()
        .flatten()
        .unwrap_or_default()
}

/// Adds `remedy` to an error that reports a damaged file. Other errors are unchanged.
pub(crate) fn with_remedy(error: FileError, remedy: &str) -> FileError {
    if !error.is_corruption() {
        return error;
    }
    FileError::damaged(&error.path, format!("the file is damaged ({}); {remedy}", error.cause))
}
