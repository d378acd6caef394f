//! A kernel file that is kept open because it is read in every round.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use procfs::ProcResult;

pub(super) struct KernelFile {
    path: PathBuf,
    file: Option<File>,
    buffer: Vec<u8>,
    failing: bool,
}

impl KernelFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, file: None, buffer: vec![0; 4096], failing: false }
    }

    /// Rereads and parses the file. Only the first of a run of failures is logged.
    pub(super) fn read<T>(&mut self, parse: impl FnOnce(&str) -> ProcResult<T>) -> Option<T> {
        let length = self.fill().map_err(Into::into);
        let parsed = length.and_then(|end| parse(&String::from_utf8_lossy(&self.buffer[..end])));
        if let (Err(error), false) = (&parsed, self.failing) {
            tracing::warn!(path = %self.path.display(), %error, "these metrics are unavailable");
        }
        self.failing = parsed.is_err();
        parsed.ok()
    }

    fn fill(&mut self) -> std::io::Result<usize> {
        let file = self.file.take().map_or_else(|| File::open(&self.path), Ok)?;
        let mut length = 0;
        while let read @ 1.. = file.read_at(&mut self.buffer[length..], length as u64)? {
            length += read;
            if length == self.buffer.len() {
                self.buffer.resize(2 * length, 0);
            }
        }
        self.file = Some(file);
        Ok(length)
    }
}
