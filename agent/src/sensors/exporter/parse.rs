//! Reads the kernel's usual layouts of text.
//!
//! Errors are not logged, since many are normal here: the kernel refuses to give the speed of a
//! link that is down, or a machine's serial number to a user other than root.

use std::path::{Path, PathBuf};

use crate::sensors::{MAX_DEVICES, sysfs};

/// A file's trimmed text, which is empty if the file cannot be read.
pub(super) fn text_in(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).trim().to_owned()
}

/// A file's number, which is decimal or begins with `0x`.
pub(super) fn number_in(path: impl AsRef<Path>) -> Option<i64> {
    let text = text_in(path);
    text.strip_prefix("0x").map_or_else(|| text.parse().ok(), hexadecimal)
}

pub(super) fn hexadecimal(word: &str) -> Option<i64> {
    i64::from_str_radix(word, 16).ok()
}

/// The rest of the line whose first word is `key`. The rest is empty if there is no such line.
pub(super) fn line_after<'a>(text: &'a str, key: &str) -> &'a str {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')).unwrap_or_default()
}

/// Pairs each word of `names` with the word in the same place in `line`. The name `_` skips a word.
pub(super) fn columns<'a>(
    names: &'a str,
    line: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let pairs = names.split_ascii_whitespace().zip(line.split_ascii_whitespace());
    pairs.filter(|(name, _)| *name != "_")
}

/// The names and paths of the first [`MAX_DEVICES`] subdirectories that begin with `prefix`.
pub(super) fn devices(dir: PathBuf, prefix: &str) -> impl Iterator<Item = (String, PathBuf)> {
    sysfs::entries(dir, prefix).into_iter().filter(|(_, path)| path.is_dir()).take(MAX_DEVICES)
}

/// The numbers and paths of the entries whose names are `prefix` and a number.
pub(super) fn numbered(dir: PathBuf, prefix: &str) -> impl Iterator<Item = (String, PathBuf)> {
    sysfs::entries(dir, prefix).into_iter().filter_map(move |(name, path)| {
        Some((name[prefix.len()..].parse::<u32>().ok()?.to_string(), path))
    })
}
