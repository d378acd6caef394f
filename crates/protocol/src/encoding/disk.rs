//! Crash-safe files: checksummed records, atomic replacement and format version markers.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;

/// The format of a directory that every release can read.
const FIRST_FORMAT: &str = "1";
/// The format of a collector's directory that holds data which release 0.1 cannot read.
const NEWEST_FORMAT: &str = "2";
pub const HEADER_BYTES: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    pub cause: io::Error,
}

pub type Result<T> = std::result::Result<T, FileError>;

impl FileError {
    pub fn damaged(path: &Path, why: impl ToString) -> Self {
        let cause = io::Error::new(io::ErrorKind::InvalidData, why.to_string());
        Self { path: path.to_owned(), cause }
    }

    /// Whether the data is corrupt or missing, rather than temporarily unavailable.
    pub fn is_corruption(&self) -> bool {
        use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
        const EIO: i32 = 5;
        matches!(self.cause.kind(), InvalidData | NotFound | UnexpectedEof)
            || self.cause.raw_os_error() == Some(EIO)
    }
}

/// Attaches the path to an I/O error.
pub trait PathContext<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| FileError { path: path.to_owned(), cause: cause.into() })
    }
}

pub fn create_dir(path: &Path, mode: u32) -> Result<()> {
    if !path.is_dir() {
        DirBuilder::new().recursive(true).mode(mode).create(path).at(path)?;
        sync_parent(path)?;
    }
    Ok(())
}

/// Creates a file that only its owner can read. Fails if the file exists.
pub fn create_new(path: &Path) -> Result<File> {
    OpenOptions::new().append(true).create_new(true).mode(0o600).open(path).at(path)
}

/// Makes the creation or renaming of `path` durable.
pub fn sync_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    File::open(parent).and_then(|dir| dir.sync_all()).at(parent)
}

/// Atomically and durably replaces a file that only its owner can read. A reader sees either the
/// old contents or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(path, |file| file.write_all(bytes))
}

fn replace_with(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let temporary = path.with_added_extension("draft");
    let _ = fs::remove_file(&temporary);
    let mut file = create_new(&temporary)?;
    let written = write(&mut file).and_then(|()| file.sync_all());
    written.inspect_err(|_| drop(fs::remove_file(&temporary))).at(&temporary)?;
    fs::rename(&temporary, path).at(path)?;
    sync_parent(path)
}

/// Stores one checksummed value durably.
pub fn save<T: Serialize>(path: &Path, value: &T) -> Result<()> {
    // A Raft snapshot can be too large to buffer, so encode the value twice: once to compute the
    // header, and once into the file.
    let mut header = HeaderBuilder::default();
    codec::encode_into(&mut header, value).at(path)?;
    replace_with(path, |file| {
        let mut writer = io::BufWriter::new(file);
        writer.write_all(&header.finish())?;
        codec::encode_into(&mut writer, value)?;
        writer.flush()
    })
}

/// Reads what [`save`] stored, or `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.at(path)?,
    };
    let record = records(&bytes).next().flatten();
    let record = record.ok_or_else(|| FileError::damaged(path, "the checksum does not match"))?;
    codec::decode(record).map(Some).map_err(|error| FileError::damaged(path, error))
}

/// Marks a new data directory with the first format. Fails if the directory has a format that this
/// release cannot read.
pub fn ensure_format(dir: &Path) -> Result<()> {
    if check_format(dir)? { Ok(()) } else { replace(&dir.join("format"), FIRST_FORMAT.as_bytes()) }
}

/// Marks a data directory with the newest format. An older release then refuses to open it, where
/// it would otherwise take the newer kinds of data for damage.
pub fn raise_format(dir: &Path) -> Result<()> {
    let path = dir.join("format");
    if fs::read(&path).is_ok_and(|found| found == NEWEST_FORMAT.as_bytes()) {
        return Ok(());
    }
    replace(&path, NEWEST_FORMAT.as_bytes())
}

/// Returns true if `dir` is marked with a format that this release reads, and false if it is
/// unmarked. Any other format is an error.
pub fn check_format(dir: &Path) -> Result<bool> {
    let path = dir.join("format");
    match fs::read(&path).map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned()) {
        Ok(found) if found == FIRST_FORMAT || found == NEWEST_FORMAT => Ok(true),
        Ok(found) if found.parse::<u32>().is_ok() => Err(FileError::damaged(
            &path,
            format!("the data has format {found:?}, and this release reads up to {NEWEST_FORMAT}"),
        )),
        Ok(_) => Err(FileError::damaged(
            &path,
            "it is damaged; unless a newer release has used this directory, delete the file",
        )),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error).at(&path),
    }
}

/// Appends a record: its length and its CRC-32, both little-endian, then its bytes.
pub fn put_record(file: &mut Vec<u8>, record: &[u8]) {
    file.extend(header_of(record));
    file.extend(record);
}

fn header_of(record: &[u8]) -> [u8; HEADER_BYTES] {
    header(record.len(), crc32fast::hash(record))
}

fn header(length: usize, checksum: u32) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..4].copy_from_slice(&(length as u32).to_le_bytes());
    header[4..].copy_from_slice(&checksum.to_le_bytes());
    header
}

/// A writer that computes a record's header from the bytes written to it.
#[derive(Default)]
struct HeaderBuilder {
    length: usize,
    checksum: crc32fast::Hasher,
}

impl HeaderBuilder {
    fn finish(self) -> [u8; HEADER_BYTES] {
        header(self.length, self.checksum.finalize())
    }
}

impl Write for HeaderBuilder {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.length += bytes.len();
        self.checksum.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Iterates over the records in `file`, yielding `None` for a corrupt one. Stops at a truncated or
/// zeroed tail.
pub fn records(mut file: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    std::iter::from_fn(move || {
        let (header, rest) = file.split_first_chunk::<HEADER_BYTES>()?;
        let header = u64::from_le_bytes(*header);
        let length = header as u32 as usize;
        let checksum = (header >> 32) as u32;
        let (record, rest) = rest.split_at_checked(length).filter(|_| length > 0)?;
        file = rest;
        Some((crc32fast::hash(record) == checksum).then_some(record))
    })
}

/// Reads one record from a stream.
pub fn read_record(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; HEADER_BYTES];
    stream.read_exact(&mut bytes)?;
    let length = bytes.first_chunk().copied().map_or(0, u32::from_le_bytes);
    stream.take(length.into()).read_to_end(&mut bytes)?;
    let record = records(&bytes).next().ok_or(io::ErrorKind::UnexpectedEof)?;
    let mismatch = || io::Error::new(io::ErrorKind::InvalidData, "a checksum does not match");
    record.map(<[u8]>::to_vec).ok_or_else(mismatch)
}

/// Reads the record that begins at `offset`.
pub fn read_record_at(mut file: &File, offset: u64) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(offset))?;
    read_record(&mut file)
}

/// A directory of files named by increasing numbers.
#[derive(Debug, Clone)]
pub struct NumberedFiles(PathBuf);

impl NumberedFiles {
    pub fn open(dir: PathBuf) -> Result<Self> {
        create_dir(&dir, 0o700)?;
        Ok(Self(dir))
    }

    pub fn path(&self, number: u64) -> PathBuf {
        self.0.join(format!("{number:012}"))
    }

    /// Renames a file to `*.damaged`, so that it is no longer listed but can still be inspected.
    pub fn quarantine(&self, number: u64) -> Result<()> {
        let path = self.path(number);
        match fs::rename(&path, path.with_extension("damaged")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            renamed => renamed.at(&path),
        }
    }

    pub fn list(&self) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.0).at(&self.0)? {
            let name = entry.at(&self.0)?.file_name();
            numbers.extend(name.to_str().and_then(|name| name.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }
}

/// Whether `bytes` can be written in `dir` and still leave [`MIN_FREE_BYTES`] free. A file system
/// whose size is zero or cannot be read is assumed to have space.
pub fn has_free_space(dir: &Path, bytes: u64) -> bool {
    !free_and_total_bytes(dir).is_ok_and(|(free, size)| size > 0 && free < MIN_FREE_BYTES + bytes)
}

/// With less free space than this, a collector stops writing even job records and Raft's log. It
/// stops storing samples sooner.
pub const MIN_FREE_BYTES: u64 = 2 << 20;

/// The free bytes and the size of the file system that holds `dir`.
pub fn free_and_total_bytes(dir: &Path) -> Result<(u64, u64)> {
    let found = nix::sys::statvfs::statvfs(dir).at(dir)?;
    Ok((found.blocks_available() * found.fragment_size(), found.blocks() * found.fragment_size()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_records() -> Vec<u8> {
        let mut file = Vec::new();
        for record in ["one", "two", "three"] {
            put_record(&mut file, record.as_bytes());
        }
        file
    }

    #[test]
    fn a_torn_or_zeroed_tail_ends_the_records() {
        let mut file = three_records();
        assert_eq!(records(&file[..file.len() - 1]).count(), 2);
        file.extend([0; 64]);
        assert_eq!(records(&file).count(), 3);
    }

    #[test]
    fn a_corrupt_record_does_not_affect_later_records() {
        let mut file = three_records();
        file[2 * HEADER_BYTES + 4] ^= 1;
        let found: Vec<_> = records(&file).collect();
        assert_eq!(found, [Some(&b"one"[..]), None, Some(&b"three"[..])]);
    }

    #[test]
    fn a_damaged_format_file_is_refused_with_a_remedy() {
        let dir = tempfile::tempdir().unwrap();
        for damaged in [&b""[..], b"\0", b"\xff"] {
            fs::write(dir.path().join("format"), damaged).unwrap();
            assert!(ensure_format(dir.path()).unwrap_err().to_string().contains("delete the file"));
        }
    }

    #[test]
    fn a_raised_format_is_read_and_never_lowered() {
        let dir = tempfile::tempdir().unwrap();
        let format = || fs::read_to_string(dir.path().join("format")).unwrap();
        ensure_format(dir.path()).unwrap();
        assert_eq!(format(), "1");
        raise_format(dir.path()).unwrap();
        ensure_format(dir.path()).unwrap();
        assert_eq!(format(), "2");
    }

    #[test]
    fn a_newer_format_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("format"), "3\n").unwrap();
        assert!(ensure_format(dir.path()).unwrap_err().to_string().contains("format \"3\""));
        assert_eq!(fs::read_to_string(dir.path().join("format")).unwrap(), "3\n");
    }
}
