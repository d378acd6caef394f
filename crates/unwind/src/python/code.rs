//! Reads code objects, which give a frame its function and line, and remembers them.

use std::fs::File;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::functions::{Function, Functions, OTHER_LINE};
use super::layout::Layout;
use super::line_table::find_line;
use super::memory::{Fields, read, read_word};
use crate::location::PythonLine;

/// A process's code objects are all forgotten when they take this much memory.
pub(super) const MAX_CACHE_BYTES: usize = 512 << 10;
const ENTRY_BYTES: usize = 256;
/// The largest line table that is read. A function with a larger one is reported without lines.
pub(super) const MAX_LINE_TABLE_BYTES: usize = 128 << 10;
/// Names and paths are cut to this many characters.
pub(super) const MAX_NAME_CHARACTERS: usize = 512;
/// How long a code object's names are cached before Python 3.12. In those versions, a new code
/// object may take the place of a freed one and have the same header. The innermost frame's names
/// are read again at every sample.
pub(super) const NAME_LIFETIME: Duration = Duration::from_secs(1);
const HEADER_BYTES: usize = 256;

/// Where a frame is in its code.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Position {
    pub code: u64,
    pub instruction: Instruction,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Instruction {
    /// An offset in bytes, which is negative before the first instruction.
    Offset(i64),
    /// An address in the code's own instructions, or in the thread-local copy with this index.
    Address { address: u64, copy: u32 },
}

struct Code {
    /// The part of the header that never changes. From 3.12 on, it has a unique version number.
    identity: Vec<u8>,
    function: Option<u32>,
    first_line: i32,
    line_table: Option<Vec<u8>>,
    /// When the header was last checked. `named_at` is when the names were last read.
    checked_at: Instant,
    named_at: Instant,
    /// The last instruction that was looked up, with its line. An outer frame stays at one
    /// instruction for many samples.
    last: Option<(Instruction, PythonLine)>,
}

#[derive(Default)]
pub(super) struct CodeCache {
    codes: FxHashMap<u64, Code>,
    bytes: usize,
    types: Types,
}

/// What is needed to read objects during one sample.
pub(super) struct Reader<'a> {
    pub memory: &'a File,
    pub layout: &'a Layout,
    pub functions: &'a mut Functions,
    pub now: Instant,
}

/// The addresses of Python's type objects, each cached once it has been recognised by its name. The
/// library's symbols cannot give them, since a program that embeds Python may have its own copies
/// of the types.
#[derive(Default)]
struct Types {
    code: Option<u64>,
    string: Option<u64>,
    bytes: Option<u64>,
}

impl CodeCache {
    /// Returns nothing if the position is not in a code object, as when its frame has been reused.
    pub(super) fn line(
        &mut self,
        reader: &mut Reader,
        position: Position,
        is_innermost: bool,
    ) -> Option<PythonLine> {
        if self.codes.get(&position.code).is_none_or(|code| code.checked_at != reader.now) {
            self.refresh(reader, position.code, is_innermost)?;
        }
        let code = self.codes.get_mut(&position.code)?;
        let Some(function) = code.function else {
            return Some(OTHER_LINE);
        };
        if let Some((_, line)) =
            code.last.filter(|(instruction, _)| *instruction == position.instruction)
        {
            return Some(line);
        }
        let number = match (&code.line_table, instruction_offset(reader, position)?) {
            (None, _) => 0,
            (Some(_), -2..0) => code.first_line.into(),
            (Some(table), offset) => {
                i64::from(code.first_line)
                    + find_line(reader.layout.version, table, offset.try_into().ok()?)?
            }
        };
        let line = PythonLine { function, number: number.try_into().unwrap_or(0) };
        code.last = Some((position.instruction, line));
        Some(line)
    }

    /// Whether this is code of the interpreter's own, which tracebacks omit too. It has no first
    /// line. From 3.13 on, one such frame lies under each call of `__init__`.
    pub(super) fn is_internal(&self, code: u64) -> bool {
        self.codes.get(&code).is_some_and(|code| code.first_line == 0)
    }

    fn refresh(&mut self, reader: &mut Reader, address: u64, is_innermost: bool) -> Option<()> {
        let layout = reader.layout;
        let mut buffer = [0; HEADER_BYTES];
        let header = read(reader.memory, address, buffer.get_mut(..layout.code_line_table + 8)?);
        check_type(reader, header, &mut self.types.code, b"code\0")?;
        let identity = header.get(layout.code_first_line..)?;
        let mut known = self.codes.get_mut(&address).filter(|code| code.identity == identity);
        if let Some(code) = &mut known
            && (layout.version >= 12
                || (!is_innermost && reader.now - code.named_at < NAME_LIFETIME))
        {
            code.checked_at = reader.now;
            return Some(());
        }
        let name = self.types.read_string(reader, header.word(layout.code_name)?)?;
        let file = self.types.read_string(reader, header.word(layout.code_file)?)?;
        let function = reader.functions.intern(Function { name, file });
        if let Some(code) = known.filter(|code| code.function == function) {
            code.checked_at = reader.now;
            code.named_at = reader.now;
            return Some(());
        }
        let code = Code {
            identity: identity.to_vec(),
            function,
            first_line: header.int(layout.code_first_line)?,
            line_table: self.types.read_line_table(reader, header.word(layout.code_line_table)?)?,
            checked_at: reader.now,
            named_at: reader.now,
            last: None,
        };
        if self.bytes >= MAX_CACHE_BYTES {
            self.codes.clear();
            self.bytes = 0;
        }
        self.bytes += ENTRY_BYTES + code.line_table.as_ref().map_or(0, Vec::len);
        self.codes.insert(address, code);
        Some(())
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.codes.len()
    }
}

impl Types {
    fn read_string(&mut self, reader: &Reader, address: u64) -> Option<String> {
        let mut short = [0; HEADER_BYTES];
        let mut long = Vec::new();
        let mut object = read(reader.memory, address, &mut short);
        check_type(reader, object, &mut self.string, b"str\0")?;
        let (start, width) = reader.layout.string_data(object)?;
        let length = object.word(reader.layout.object_length())?.min(MAX_NAME_CHARACTERS as u64);
        let end = start + length as usize * width;
        if end > object.len() {
            long.resize(end, 0);
            object = read(reader.memory, address, &mut long);
        }
        let characters = object.get(start..end)?.chunks(width).map(|bytes| {
            let code_point = bytes.iter().rev().fold(0, |high, byte| high << 8 | u32::from(*byte));
            char::from_u32(code_point).unwrap_or(char::REPLACEMENT_CHARACTER)
        });
        Some(characters.collect())
    }

    /// Reads a code object's line table. Returns `Some(None)` if the table is too long, and `None`
    /// if it cannot be read.
    fn read_line_table(&mut self, reader: &Reader, address: u64) -> Option<Option<Vec<u8>>> {
        let start = reader.layout.bytes_data();
        let mut buffer = [0; HEADER_BYTES];
        let object = read(reader.memory, address, &mut buffer);
        check_type(reader, object, &mut self.bytes, b"bytes\0")?;
        let length = object.word(reader.layout.object_length())? as usize;
        if length > MAX_LINE_TABLE_BYTES {
            return Some(None);
        }
        if let Some(table) = object.get(start..start + length) {
            return Some(Some(table.to_vec()));
        }
        let mut table = vec![0; length];
        let is_whole = read(reader.memory, address + start as u64, &mut table).len() == length;
        is_whole.then_some(Some(table))
    }
}

/// Succeeds if the object has the type with this name, whose address is kept in `known`.
fn check_type(reader: &Reader, object: &[u8], known: &mut Option<u64>, name: &[u8]) -> Option<()> {
    let address = object.word(reader.layout.object_type())?;
    if known.is_none() {
        let text = read_word(reader.memory, address, reader.layout.type_name())?;
        *known = read(reader.memory, text, &mut [0; 8]).starts_with(name).then_some(address);
    }
    (*known == Some(address)).then_some(())
}

fn instruction_offset(reader: &Reader, position: Position) -> Option<i64> {
    let (address, copy) = match position.instruction {
        Instruction::Offset(offset) => return Some(offset),
        Instruction::Address { address, copy } => (address, copy),
    };
    let start = match reader.layout.thread_local_instructions {
        Some((_, copies)) if copy != 0 => {
            // The array's length precedes its entries.
            let array = read_word(reader.memory, position.code, copies)?;
            read_word(reader.memory, array, 8 + 8 * copy as usize)?
        }
        _ => position.code.wrapping_add(reader.layout.code_instructions as u64),
    };
    Some(address.wrapping_sub(start) as i64)
}
