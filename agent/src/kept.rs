//! The small files that the sampler reads for each job in each round. Opening one costs several
//! times what reading it does, so that thread keeps them open.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// Jobs can have any number of processes, and the agent needs descriptors for other things.
const MAX_FILES: usize = 2048;
/// The kernel gives this much of a file of one record in one read.
const SMALL_BYTES: usize = 4096;

thread_local! {
    /// Each with whether this round has read it. None on a thread that has no rounds.
    static FILES: RefCell<Option<HashMap<OsString, (File, bool)>>> = const { RefCell::new(None) };
}

/// Closes the files that this thread has not read since its last call.
pub(crate) fn begin_round() {
    FILES.with_borrow_mut(|files| {
        files.get_or_insert_default().retain(|_, (_, is_read)| std::mem::take(is_read))
    });
}

/// For a file that cannot be read once its path has come to mean another, as is so of a process's
/// and a cgroup's, or whose path never does.
pub(crate) fn read(path: impl Into<OsString>) -> Option<Vec<u8>> {
    let path = path.into();
    let whole = |file: &File| {
        let mut bytes = [0; SMALL_BYTES];
        file.read_at(&mut bytes, 0)
            .ok()
            .filter(|&length| length < SMALL_BYTES)
            .map(|length| bytes[..length].to_vec())
    };
    let kept = FILES.with_borrow_mut(|files| {
        let files = files.as_mut()?;
        if files.len() < MAX_FILES && !files.contains_key(&path) {
            files.insert(path.clone(), (File::open(&path).ok()?, false));
        }
        let (file, is_read) = files.get_mut(&path)?;
        whole(file).inspect(|_| *is_read = true)
    });
    // The kernel gives such a file no size, so reading it to its end takes many small reads.
    kept.or_else(|| whole(&File::open(&path).ok()?)).or_else(|| fs::read(&path).ok())
}

pub(crate) fn text(path: impl Into<OsString>) -> Option<String> {
    String::from_utf8(read(path)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_afresh_and_let_go_after_a_round_without_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("stat");
        for content in ["long".into(), "1".into(), "x".repeat(SMALL_BYTES + 1), "2".into()] {
            begin_round();
            fs::write(&path, &content).unwrap();
            assert_eq!(text(&path), Some(content));
        }
        let open = || FILES.with_borrow(|files| files.as_ref().unwrap().len());
        assert_eq!([(); 2].map(|()| (begin_round(), open()).1), [1, 0]);
    }

    #[test]
    fn files_past_the_most_that_stay_open_are_still_read() {
        use nix::sys::resource::{Resource, getrlimit, setrlimit};

        // The agent does the same when it starts.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let dir = tempfile::tempdir().unwrap();
        begin_round();
        for number in 0..=MAX_FILES {
            let path = dir.path().join(number.to_string());
            fs::write(&path, number.to_string()).unwrap();
            assert_eq!(text(path), Some(number.to_string()));
        }
        assert_eq!(FILES.take().unwrap().len(), MAX_FILES);
    }
}
