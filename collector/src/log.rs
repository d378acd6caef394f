//! An append-only, fsynced log in numbered files.
//!
//! Each process starts a file of its own, so nothing is ever appended after a torn tail.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anthill_protocol::codec;
use anthill_protocol::disk::{self, At, NumberedFiles};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FILE_BYTES: u64 = 64 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) file: u64,
    pub(crate) offset: u64,
}

pub(crate) struct Log {
    files: NumberedFiles,
    end: Position,
    /// The file at `end`, once it exists.
    open: Option<File>,
}

impl Log {
    pub(crate) fn open(dir: PathBuf) -> disk::Result<Self> {
        let files = NumberedFiles::open(dir)?;
        let file = files.list()?.last().map_or(0, |last| last + 1);
        Ok(Self { files, end: Position { file, offset: 0 }, open: None })
    }

    pub(crate) fn end(&self) -> Position {
        self.end
    }

    /// Gives `take` the entries after `from`, a file at a time, with the position after them.
    pub(crate) fn replay<T: DeserializeOwned, E: From<disk::FileError>>(
        &self,
        from: Position,
        mut take: impl FnMut(Vec<T>, Position) -> Result<(), E>,
    ) -> Result<(), E> {
        for file in self.files.list()?.into_iter().filter(|&file| file >= from.file) {
            let path = self.files.path(file);
            let bytes = fs::read(&path).at(&path)?;
            // A killed process may have left these unsynced, and we are about to vouch for them.
            File::open(&path).and_then(|file| file.sync_data()).at(&path)?;
            let start = if file == from.file { from.offset as usize } else { 0 };
            let entries =
                disk::records(bytes.get(start..).unwrap_or_default()).filter_map(|record| {
                    let entry = record.and_then(|record| codec::decode(record).ok());
                    if entry.is_none() {
                        tracing::error!(path = %path.display(), "skipping a damaged record");
                    }
                    entry
                });
            take(entries.collect(), Position { file, offset: bytes.len() as u64 })?;
        }
        Ok(())
    }

    /// Appends records made by [`disk::put_record`], and returns once they are on disk.
    pub(crate) fn append(&mut self, records: &[u8]) -> disk::Result<()> {
        if self.end.offset >= FILE_BYTES {
            self.rotate();
        }
        let path = self.files.path(self.end.file);
        let file = match &mut self.open {
            Some(file) => file,
            open => open.insert(disk::create_new(&path)?),
        };
        let mut written = file.write_all(records).and_then(|()| file.sync_data()).at(&path);
        if self.end.offset == 0 {
            written = written.and_then(|()| disk::sync_parent(&path));
        }
        match written {
            Ok(()) => self.end.offset += records.len() as u64,
            Err(_) if file.set_len(self.end.offset).is_ok() => {}
            Err(_) => self.rotate(),
        }
        written
    }

    /// Makes the next append start a new file.
    pub(crate) fn rotate(&mut self) {
        if self.open.take().is_some() {
            self.end = Position { file: self.end.file + 1, offset: 0 };
        }
    }

    pub(crate) fn remove_before(&self, file: u64) -> disk::Result<()> {
        let older = self.files.list()?.into_iter().filter(|&number| number < file);
        older
            .map(|number| self.files.path(number))
            .try_for_each(|path| fs::remove_file(&path).at(&path))
    }
}
