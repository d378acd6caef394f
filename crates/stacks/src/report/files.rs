//! The waits and the I/O of each file and folder.

use std::collections::BTreeMap;

use anthill_protocol::api::stacks::FileRow;
use anthill_protocol::job::stacks::{Activity, Frame};

use super::{Query, share};
use crate::file_io::FileIo;
use crate::profile::{NO_PATH, folder_of};
use crate::samples::{range_of, selects};

#[derive(Clone, Default)]
struct FileUse {
    file_count: u64,
    wait_seconds: f64,
    io: FileIo,
    /// The wait under each of the program's frames.
    callers: BTreeMap<u32, f64>,
}

impl FileUse {
    fn add(&mut self, other: &Self) {
        self.file_count = self.file_count.saturating_add(other.file_count);
        self.wait_seconds += other.wait_seconds;
        self.io += other.io;
        for (&frame, seconds) in &other.callers {
            *self.callers.entry(frame).or_default() += seconds;
        }
    }
}

/// The rows of the files, and those of the folders.
pub(super) fn rows(
    query: &Query,
) -> (impl ExactSizeIterator<Item = FileRow>, impl ExactSizeIterator<Item = FileRow>) {
    let mut files = Vec::new();
    let mut folders = BTreeMap::<&str, FileUse>::new();
    for (path, mut used) in uses(query) {
        let path = &query.profile.paths[path as usize];
        used.file_count = path.file_count;
        let folder = Some(folder_of(&path.name)).filter(|folder| !folder.is_empty());
        folders.entry(folder.unwrap_or("/")).or_default().add(&used);
        files.push((&*path.name, used));
    }
    (sorted_rows(query, files), sorted_rows(query, Vec::from_iter(folders)))
}

fn uses(query: &Query) -> BTreeMap<u32, FileUse> {
    let mut uses = BTreeMap::<u32, FileUse>::new();
    for row in query.rows.iter().filter(|row| row.activity() == Activity::Storage) {
        for (cell, seconds) in row.cells().filter(|(cell, _)| cell.path != NO_PATH) {
            let used = uses.entry(cell.path).or_default();
            used.wait_seconds += seconds;
            if let Some(frame) = query.frame_of(query.program_stacks[cell.stack as usize]) {
                *used.callers.entry(frame).or_default() += seconds;
            }
        }
    }
    let range = range_of(query.selection);
    for node in &query.profile.nodes {
        for entry in node.io.iter().filter(|entry| entry.path != NO_PATH) {
            let fraction = entry.span.fraction_in(range);
            if fraction > 0.0
                && selects(query.selection, node, &node.threads[entry.thread as usize])
            {
                uses.entry(entry.path).or_default().io += entry.io.part(fraction);
            }
        }
    }
    uses
}

fn sorted_rows(
    query: &Query,
    mut uses: Vec<(&str, FileUse)>,
) -> impl ExactSizeIterator<Item = FileRow> {
    uses.sort_by(|(_, a), (_, b)| {
        let by_bytes = b.io.known_bytes().total_cmp(&a.io.known_bytes());
        b.wait_seconds
            .total_cmp(&a.wait_seconds)
            .then(by_bytes)
            .then(b.io.opens.total_cmp(&a.io.opens))
    });
    uses.into_iter().map(|(path, FileUse { file_count, wait_seconds, io, callers })| {
        let mean = |bytes: Option<u64>, count: f64| {
            bytes.filter(|_| count > 0.0).map(|bytes| bytes as f64 / count)
        };
        let caller = callers.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        FileRow {
            path: path.into(),
            file_count,
            wait_seconds,
            wait_fraction: share(wait_seconds, query.wall_seconds),
            read_bytes: io.read_bytes,
            written_bytes: io.written_bytes,
            reads: io.reads,
            writes: io.writes,
            opens: io.opens,
            mean_read_bytes: mean(io.read_bytes, io.reads),
            mean_write_bytes: mean(io.written_bytes, io.writes),
            opens_per_second: io.opens / query.span.seconds(),
            is_estimate: io.is_estimate,
            function: caller.map(|(frame, _)| Frame::clone(&query.profile.frames[frame as usize])),
        }
    })
}
