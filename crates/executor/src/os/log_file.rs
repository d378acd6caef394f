//! Opens the files that a job's output goes to. Only processes running as the job's user call this.

use std::fs::File;
use std::io;
use std::path::Path;

/// Opens a log, emptying it first unless `appends` is set. Writes always go to the end, so that
/// several processes can share the file.
pub(crate) fn open_log(path: &Path, appends: bool) -> io::Result<File> {
    if !appends {
        File::create(path)?;
    }
    File::options().create(true).append(true).open(path)
}

/// Opens a log as Slurm does, which first creates the directories that are missing.
pub(crate) fn open_slurm_log(path: &Path, appends: bool) -> io::Result<File> {
    if let Some(dir) = path.parent() {
        std::fs::create_dir_all(dir)?;
    }
    open_log(path, appends)
}
