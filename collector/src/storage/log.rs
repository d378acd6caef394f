//! An append-only, fsynced log in numbered files.
//!
//! Each process starts a new file, so nothing is ever appended after a torn tail.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, NumberedFiles, PathContext};
use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FILE_BYTES: u64 = 64 << 20;
/// How much of the log is read at a time. A page is small because it takes several times its size
/// once decoded, and each peer that is repairing reads a page of its own.
const PAGE_BYTES: u64 = 1 << 20;
/// The limit for a page that starts with a record larger than `PAGE_BYTES`. It exceeds the largest
/// possible record.
const LARGE_PAGE_BYTES: u64 = MAX_MESSAGE_BYTES as u64 + 4096;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogPosition {
    pub(crate) file: u64,
    pub(crate) offset: u64,
}

pub(crate) struct Log {
    files: NumberedFiles,
    end: LogPosition,
    /// The file at `end`, once it exists.
    open: Option<File>,
}

impl Log {
    pub(crate) fn open(dir: PathBuf) -> disk::Result<Self> {
        let files = NumberedFiles::open(dir)?;
        let file = files.list()?.last().map_or(0, |last| last + 1);
        Ok(Self { files, end: LogPosition { file, offset: 0 }, open: None })
    }

    pub(crate) fn starting_after(self, position: LogPosition) -> Self {
        let file = position.file + u64::from(position.offset > 0);
        Self { end: self.end.max(LogPosition { file, offset: 0 }), ..self }
    }

    pub(crate) fn end(&self) -> LogPosition {
        self.end
    }

    /// Calls `take` with each page after `from`. Returns whether all of them were intact.
    pub(crate) fn replay<T: DeserializeOwned, E: From<disk::FileError>>(
        &self,
        mut from: LogPosition,
        mut take: impl FnMut(Page<T>) -> Result<(), E>,
    ) -> Result<bool, E> {
        // A killed process may have left these files unsynced, and their contents are about to be
        // reported as durable.
        for file in self.files.list()?.into_iter().filter(|&file| file >= from.file) {
            let path = self.files.path(file);
            File::open(&path).and_then(|file| file.sync_data()).at(&path)?;
        }
        let mut intact = true;
        while let Some(page) = self.reader().page(from)? {
            for Gap { at, cause } in &page.gaps {
                let path = self.files.path(at.file);
                tracing::warn!(path = %path.display(), offset = at.offset, "skipping {cause}");
            }
            from = page.next;
            intact &= page.gaps.is_empty();
            take(page)?;
        }
        Ok(intact)
    }

    pub(crate) fn reader(&self) -> PageReader {
        PageReader { files: self.files.clone(), end: self.end }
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
            self.end = LogPosition { file: self.end.file + 1, offset: 0 };
        }
    }

    pub(crate) fn remove_before(&self, file: u64) -> disk::Result<()> {
        let older = self.files.list()?.into_iter().filter(|&number| number < file);
        older
            .map(|number| self.files.path(number))
            .try_for_each(|path| fs::remove_file(&path).at(&path))
    }
}

/// A part of a file that yields no entry.
pub(crate) struct Gap {
    pub(crate) at: LogPosition,
    pub(crate) cause: Unreadable,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("a record whose checksum does not match")]
    Checksum,
    #[error("a record that this release cannot decode: {0}")]
    Encoding(codec::DecodeError),
    /// The rest of the file cannot be read. Either a crash cut a write short or a record's length
    /// is corrupt, and the two look the same.
    #[error("the rest of a file, which holds no whole record")]
    Tail,
}

pub(crate) struct Page<T> {
    pub(crate) entries: Vec<(T, RecordLocation)>,
    pub(crate) next: LogPosition,
    /// The parts of the log that could not be read. Empty if the page is intact.
    pub(crate) gaps: Vec<Gap>,
}

/// Reads the log as it was when the reader was created, without blocking the writer.
pub(crate) struct PageReader {
    pub(crate) files: NumberedFiles,
    end: LogPosition,
}

impl PageReader {
    /// The next entries after `from`, or `None` at the end.
    pub(crate) fn page<T: DeserializeOwned>(
        &self,
        from: LogPosition,
    ) -> disk::Result<Option<Page<T>>> {
        if from >= self.end {
            return Ok(None);
        }
        let file = self.files.list()?.into_iter().find(|&file| file >= from.file);
        let Some(file) = file.filter(|&file| LogPosition { file, offset: 0 } < self.end) else {
            return Ok(Some(Page { entries: Vec::new(), next: self.end, gaps: Vec::new() }));
        };
        let path = self.files.path(file);
        let offset = if file == from.file { from.offset } else { 0 };
        let remaining = if file == self.end.file { self.end.offset - offset } else { u64::MAX };
        let mut bytes = Vec::new();
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(offset))?;
            (&file).take(remaining.min(PAGE_BYTES)).read_to_end(&mut bytes)?;
            if bytes.len() as u64 == PAGE_BYTES && disk::records(&bytes).next().is_none() {
                file.take(remaining.min(LARGE_PAGE_BYTES) - PAGE_BYTES).read_to_end(&mut bytes)?;
                return Ok(LARGE_PAGE_BYTES);
            }
            Ok(PAGE_BYTES)
        });
        let is_last = read.at(&path)? > bytes.len() as u64;
        let mut page =
            Page { entries: Vec::new(), next: LogPosition { file, offset }, gaps: vec![] };
        let mut length = 0;
        for record in disk::records(&bytes) {
            let at = page.next;
            let header = bytes[length..].first_chunk().copied().map_or(0, u32::from_le_bytes);
            length += disk::HEADER_BYTES + header as usize;
            page.next.offset = offset + length as u64;
            match record.map(codec::decode) {
                Some(Ok(entry)) => page.entries.push((entry, (file, at.offset..page.next.offset))),
                Some(Err(error)) => page.gaps.push(Gap { at, cause: Unreadable::Encoding(error) }),
                None => page.gaps.push(Gap { at, cause: Unreadable::Checksum }),
            }
        }
        if is_last || length == 0 {
            if length < bytes.len() {
                page.gaps.push(Gap { at: page.next, cause: Unreadable::Tail });
            }
            page.next = LogPosition { file: file + 1, offset: 0 }.min(self.end);
        }
        Ok(Some(page))
    }
}

/// A file's number, and a record's byte range in it.
pub(crate) type RecordLocation = (u64, Range<u64>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_holds_a_mebibyte_unless_its_first_record_is_larger() {
        let dir = tempfile::tempdir().unwrap();
        let mut log = Log::open(dir.path().join("log")).unwrap();
        let mut records = Vec::new();
        for kib in [400, 400, 400, 2000] {
            disk::put_record(&mut records, &codec::encode(&"x".repeat(kib << 10)));
        }
        log.append(&records).unwrap();
        let mut pages = Vec::new();
        let mut from = LogPosition::default();
        while let Some(page) = log.reader().page::<String>(from).unwrap() {
            assert!(page.gaps.is_empty());
            pages.push(page.entries.iter().map(|(text, _)| text.len() >> 10).collect::<Vec<_>>());
            from = page.next;
        }
        assert_eq!(pages, [vec![400, 400], vec![400], vec![2000]]);
    }
}
