//! The files that a job's output goes to. Only its user ever opens them.

use std::fs::File;
use std::io;
use std::path::Path;

/// Writes go to its end, so that several processes can share it.
pub fn open_log(path: &Path, appends: bool) -> io::Result<File> {
    if !appends {
        File::create(path)?;
    }
    File::options().create(true).append(true).open(path)
}
