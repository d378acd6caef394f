//! Reads the small, single-value files of `/sys`.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::MAX_DEVICES;

/// The files whose errors have already been logged.
static REPORTED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn report(path: &Path, error: impl std::fmt::Display) {
    let mut reported = REPORTED.lock();
    if reported.len() < 100 && reported.insert(path.into()) {
        tracing::warn!(path = %path.display(), %error, "this metric is unavailable");
    }
}

/// Reads a file as trimmed text. A missing file is not logged, since drivers differ in what they
/// offer.
pub(super) fn text(path: impl AsRef<Path>) -> Option<String> {
    let path = path.as_ref();
    let read = std::fs::read(path).inspect_err(|error| {
        if error.kind() != ErrorKind::NotFound {
            report(path, error);
        }
    });
    Some(String::from_utf8_lossy(&read.ok()?).trim().to_owned())
}

pub(super) fn number(path: impl AsRef<Path>) -> Option<i64> {
    let text = text(&path)?;
    let number = text.parse().or_else(|_| text.parse::<u64>().map(|large| large as i64));
    number.inspect_err(|_| report(path.as_ref(), format_args!("it holds {text:.40?}"))).ok()
}

pub(super) fn count(path: impl AsRef<Path>) -> Option<u64> {
    number(path).map(|number| number as u64)
}

/// The names and paths of the entries that begin with `prefix`, in numeric order.
pub(super) fn entries(dir: impl AsRef<Path>, prefix: &str) -> Vec<(String, PathBuf)> {
    let all = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let named = all.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())));
    let mut wanted: Vec<_> = named.filter(|(name, _)| name.starts_with(prefix)).collect();
    wanted.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    wanted.truncate(16 * MAX_DEVICES);
    wanted
}
