//! Reads the small files of the agent's folder. A damaged one is either replaced, or reported with
//! its remedy.

use std::path::Path;

use anthill_protocol::disk::{self, FileError};
use serde::de::DeserializeOwned;

/// For a file that the agent can do without. `consequence` says what happens if it is unreadable.
pub(crate) fn load_or_default<T: DeserializeOwned + Default>(path: &Path, consequence: &str) -> T {
    let loaded = disk::load(path);
    loaded
        .inspect_err(|error| tracing::warn!(%error, "{consequence}"))
        .ok()
        .flatten()
        .unwrap_or_default()
}

/// Adds `remedy` to an error that is damage, and leaves any other as it is.
pub(crate) fn with_remedy(error: FileError, remedy: &str) -> FileError {
    if !error.is_damage() {
        return error;
    }
    FileError::damaged(&error.path, format!("the file is damaged ({}); {remedy}", error.cause))
}
