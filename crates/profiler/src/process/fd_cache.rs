//! A per-thread cache of open files, for the small files that the agent reads for each job in each
//! sampling round. Opening one costs several times as much as reading it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// The most files kept open. Jobs can have any number of processes, and the agent needs descriptors
/// for other things.
const MAX_FILES: usize = 2048;
/// The kernel returns up to this much of a single-record file in one read.
const SMALL_BYTES: usize = 4096;

thread_local! {
    /// The open files, each with whether it has been read in this round. `None` on a thread that
    /// never calls [`begin_round`].
    static FILES: RefCell<Option<HashMap<OsString, (File, bool)>>> = const { RefCell::new(None) };
}

/// Enables the cache on this thread, and closes the files that have not been read since the last
/// call.
pub fn begin_round() {
    FILES.with_borrow_mut(|files| {
        files.get_or_insert_default().retain(|_, (_, is_read)| std::mem::take(is_read))
    });
}

/// Reads a file through the cache. Use this only if the path never comes to name another file, or
/// if the old file then becomes unreadable, as those of processes and cgroups do.
pub fn read(path: impl Into<OsString>) -> Option<Vec<u8>> {
    let path = path.into();
    let whole = |file: &File| {
        let mut bytes = [0; SMALL_BYTES];
        file.read_at(&mut bytes, 0)
            .ok()
            .filter(|&length| length < SMALL_BYTES)
            .map(|length| bytes[..length].to_vec())
    };
    let cached = FILES.with_borrow_mut(|files| {
        let files = files.as_mut()?;
        if files.len() < MAX_FILES && !files.contains_key(&path) {
            files.insert(path.clone(), (File::open(&path).ok()?, false));
        }
        let (file, is_read) = files.get_mut(&path)?;
        whole(file).inspect(|_| *is_read = true)
    });
    // Try a single read first. Kernel files report no size, so `fs::read` would take many small
    // reads.
    cached.or_else(|| whole(&File::open(&path).ok()?)).or_else(|| fs::read(&path).ok())
}

pub fn read_text(path: impl Into<OsString>) -> Option<String> {
    String::from_utf8(read(path)?).ok()
}

/// Reads the first few lines of an open kernel file, with one system call.
pub(crate) fn read_start(file: &File) -> Option<String> {
    let mut bytes = [0; 256];
    let length = file.read_at(&mut bytes, 0).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_reread_each_round_and_closed_after_an_unused_round() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("stat");
        for content in ["long".into(), "1".into(), "x".repeat(SMALL_BYTES + 1), "2".into()] {
            begin_round();
            fs::write(&path, &content).unwrap();
            assert_eq!(read_text(&path), Some(content));
        }
        let open = || FILES.with_borrow(|files| files.as_ref().unwrap().len());
        assert_eq!([(); 2].map(|()| (begin_round(), open()).1), [1, 0]);
    }

    #[test]
    fn files_beyond_the_cache_limit_are_still_read() {
        use nix::sys::resource::{Resource, getrlimit, setrlimit};

        // The agent does the same when it starts.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let dir = tempfile::tempdir().unwrap();
        begin_round();
        for number in 0..=MAX_FILES {
            let path = dir.path().join(number.to_string());
            fs::write(&path, number.to_string()).unwrap();
            assert_eq!(read_text(path), Some(number.to_string()));
        }
        assert_eq!(FILES.take().unwrap().len(), MAX_FILES);
    }
}
