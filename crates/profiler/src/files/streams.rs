//! Keeps a standard stream's bytes from being counted once for each process that has inherited it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::attribution::{Evidence, Share};
use super::open_file::OpenFile;
use super::target::Target;

/// The most streams that are remembered.
const MAX_STREAMS: usize = 1024;

/// The bytes charged so far, over all processes, to each file that is written as a standard stream.
/// A file's total cannot exceed its position.
#[derive(Default)]
pub(super) struct StandardStreams(FxHashMap<Arc<str>, u64>);

fn output_path(file: &OpenFile) -> Option<&Arc<str>> {
    match &file.target {
        Target::File(path) if file.is_standard && file.allows(super::counters::WRITE) => Some(path),
        _ => None,
    }
}

impl StandardStreams {
    /// Reduces each stream's advance to what no process has been charged with yet.
    pub(super) fn limit(&mut self, files: &[&OpenFile], evidence: &mut [Evidence]) {
        let mut seen = Vec::new();
        for (file, evidence) in files.iter().zip(evidence) {
            let Some(path) = output_path(file) else { continue };
            // The position of an open file was read just now. If it is below the bytes already
            // charged, the file has been replaced, so start counting again.
            if !file.is_closed && self.0.get(path).is_some_and(|&bytes| bytes > file.position()) {
                self.0.remove(path);
            }
            let charged = self.0.get(path).copied().unwrap_or(0);
            // Charge each path only once, since standard error is often a copy of standard output.
            let is_copy = seen.contains(&path);
            let uncharged = if is_copy { 0 } else { file.position().saturating_sub(charged) };
            evidence.advance = evidence.advance.min(uncharged);
            seen.push(path);
        }
    }

    pub(super) fn charge(&mut self, files: &[&OpenFile], shares: &[Share]) {
        if self.0.len() >= MAX_STREAMS {
            self.0.clear();
        }
        for (file, share) in files.iter().zip(shares) {
            if let Some(path) = output_path(file) {
                *self.0.entry(path.clone()).or_default() += share.bytes;
            }
        }
    }
}
