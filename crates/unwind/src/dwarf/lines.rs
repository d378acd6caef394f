//! Reads a compilation unit's table of source lines.

use std::path::{Component, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Dwarf, SourceLine, Unit};

const MAX_ROWS: usize = 1 << 20;
const MAX_FILES: usize = 4096;
const MAX_PATH_BYTES: usize = 1024;

/// Gives the paths of a unit's source files, by their numbers.
#[derive(Default)]
pub(super) struct SourceFiles(FxHashMap<u64, Option<Arc<str>>>);

impl SourceFiles {
    pub(super) fn path<'a>(
        &mut self,
        dwarf: &Dwarf<'a>,
        unit: &Unit<'a>,
        number: u64,
    ) -> Option<&Arc<str>> {
        if self.0.len() < MAX_FILES {
            self.0.entry(number).or_insert_with(|| read_path(dwarf, unit, number));
        }
        self.0.get(&number)?.as_ref()
    }
}

fn read_path<'a>(dwarf: &Dwarf<'a>, unit: &Unit<'a>, number: u64) -> Option<Arc<str>> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(number)?;
    let text = |value| dwarf.attr_string(unit, value).ok();
    // Directory zero is the one in which the compiler ran.
    let directory = file.directory(header).filter(|_| file.directory_index() != 0).and_then(text);
    let mut path = PathBuf::new();
    for part in [unit.comp_dir, directory, Some(text(file.path_name())?)].into_iter().flatten() {
        let part =
            PathBuf::from(&*Some(part).filter(|it| it.len() <= MAX_PATH_BYTES)?.to_string_lossy());
        for component in part.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir if path.file_name().is_some() => drop(path.pop()),
                _ => path.push(component),
            }
        }
    }
    Some(path.to_str()?.into())
}

/// The code from `address` up to the next row. Line zero means that the code has no line.
struct Row {
    address: u64,
    file: u32,
    line: u32,
}

#[derive(Default)]
pub(super) struct LineTable {
    /// Sorted by address.
    rows: Vec<Row>,
    files: SourceFiles,
}

impl LineTable {
    pub(super) fn parse<'a>(dwarf: &Dwarf<'a>, unit: &Unit<'a>) -> Option<Self> {
        const END: u32 = u32::MAX;
        let mut files = SourceFiles::default();
        let mut rows: Vec<Row> = Vec::new();
        let mut sequence_start = 0;
        let mut program = unit.line_program.clone()?.rows();
        while let Some((_, row)) = program.next_row().ok()? {
            let file = if row.end_sequence() { END } else { row.file_index() as u32 };
            let line = row.line().map_or(0, |line| line.get() as u32);
            // Of several rows for one address, the last applies.
            if rows[sequence_start..].last().is_some_and(|last| last.address == row.address()) {
                rows.pop();
            }
            let last = rows[sequence_start..].last();
            if last.is_none_or(|last| (last.file, last.line) != (file, line)) {
                files.path(dwarf, unit, file.into());
                rows.push(Row { address: row.address(), file, line });
            }
            if row.end_sequence() {
                // Drop a sequence at address zero, which is where the linker leaves the lines of
                // discarded functions.
                if rows.get(sequence_start).is_some_and(|first| first.address == 0) {
                    rows.truncate(sequence_start);
                }
                sequence_start = rows.len();
            }
            if rows.len() > MAX_ROWS {
                return None;
            }
        }
        rows.sort_by_key(|row| (row.address, row.file != END));
        rows.shrink_to_fit();
        Some(Self { rows, files })
    }

    pub(super) fn memory_bytes(&self) -> usize {
        let paths = self.files.0.values().flatten().map(|path| 48 + path.len());
        size_of_val(&self.rows[..]) + paths.sum::<usize>()
    }

    pub(super) fn line_at(&self, address: u64) -> SourceLine {
        let row = self.rows[..self.rows.partition_point(|row| row.address <= address)].last();
        let found = row.and_then(|row| {
            let file = self.files.0.get(&row.file.into())?.clone()?;
            Some(SourceLine { file: Some(file), line: Some(row.line).filter(|&line| line > 0) })
        });
        found.unwrap_or_default()
    }
}
