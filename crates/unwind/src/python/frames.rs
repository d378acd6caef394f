//! Walks a thread's chain of Python frames while the thread runs on.

use super::code::{CodeCache, Instruction, Position, Reader};
use super::layout::Layout;
use super::memory::{Fields, Window};
use crate::location::PythonLine;

/// The most Python frames that are read from one thread. A deeper stack loses its outer frames.
pub(super) const MAX_FRAMES: usize = 512;
const FRAME_BYTES: usize = 120;
/// The offset of a frame's `stacktop` field. In 3.11 to 3.13, the field is -1 while the frame
/// itself runs. Later versions instead clear the code of a frame that returns.
const STACK_TOP_OFFSET: usize = 64;
const OWNED_BY_GENERATOR: u8 = 1;
/// The values of a frame's `owner` field that mark an entry frame. From 3.12 on, each call of the
/// evaluation function begins with such a frame.
const OWNED_BY_INTERPRETER: [u8; 2] = [3, 4];

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub line: PythonLine,
    /// Whether this is the outermost of the frames that one call of the evaluation function runs.
    pub is_entry: bool,
}

/// A thread's Python frames, from the innermost out.
#[derive(Default)]
pub(super) struct Stack {
    pub frames: Vec<Frame>,
    pub is_whole: bool,
    links: Vec<Link>,
    window: Window,
}

/// A frame as the interpreter keeps it.
struct Link {
    /// Where the frame is in its code. `None` for a frame that only marks a call of the evaluation
    /// function.
    position: Option<Position>,
    is_entry: bool,
    /// Whether the frame can really be the outermost. A frame that has returned or yielded also has
    /// no caller, and must not be mistaken for the outermost.
    may_be_outermost: bool,
    /// Whether the frame seems to be still running. From 3.11 on, a frame that has returned keeps
    /// its caller's address, but another function's frame may be at that address by now.
    may_be_innermost: bool,
    previous: u64,
}

impl Stack {
    /// Gives the links their functions and lines. This is a second step because links change within
    /// microseconds, and code objects do not.
    pub(super) fn name_frames(&mut self, reader: &mut Reader, codes: &mut CodeCache) -> Option<()> {
        self.frames.clear();
        for link in &self.links {
            if let Some(position) = link.position {
                let line = codes.line(reader, position, self.frames.is_empty());
                if !codes.is_internal(position.code) {
                    self.frames.push(Frame { line: line?, is_entry: false });
                }
            }
            if let Some(outermost) = self.frames.last_mut() {
                outermost.is_entry |= link.is_entry;
            }
        }
        (!self.frames.is_empty()).then_some(())
    }

    /// Reads the chain from the frame at `address`. Fails if that frame no longer seems to be the
    /// innermost, unless `is_settled` says that it is.
    pub(super) fn read_links(
        &mut self,
        reader: &Reader,
        mut address: u64,
        is_settled: bool,
    ) -> Option<()> {
        self.links.clear();
        self.window.clear();
        // Reused memory can close the chain into a loop. Detect that by remembering one frame, and
        // checking whether the walk comes back to it (Brent's algorithm).
        let mut landmark = 0;
        while address != 0 && self.links.len() < MAX_FRAMES {
            if address == landmark {
                return None;
            }
            if self.links.len().is_power_of_two() {
                landmark = address;
            }
            let link =
                Link::parse(reader.layout, self.window.get(reader.memory, address, FRAME_BYTES)?)?;
            if self.links.is_empty() && !link.may_be_innermost && !is_settled {
                return None;
            }
            address = link.previous;
            self.links.push(link);
        }
        self.is_whole = address == 0;
        // Before 3.12, a generator that C code runs, or a frame that is ending, can be outermost.
        let is_excused = is_settled && reader.layout.version < 12;
        (is_excused || !self.is_whole || self.links.last()?.may_be_outermost).then_some(())
    }
}

impl Link {
    fn parse(layout: &Layout, frame: &[u8]) -> Option<Self> {
        let state = *frame.get(layout.frame_state)?;
        let (is_entry, may_be_outermost) = match layout.version {
            9 => (true, state == 1),
            10 => (true, state == 0),
            11 => {
                let is_entry = *frame.get(layout.frame_state - 1)? == 1;
                (is_entry, is_entry && state != OWNED_BY_GENERATOR)
            }
            _ => (OWNED_BY_INTERPRETER.contains(&state), OWNED_BY_INTERPRETER.contains(&state)),
        };
        let instruction = match layout.version {
            9 => Instruction::Offset(frame.int(layout.frame_instruction)?.into()),
            10 => Instruction::Offset(2 * i64::from(frame.int(layout.frame_instruction)?)),
            _ => Instruction::Address {
                address: frame.word(layout.frame_instruction)?,
                copy: layout
                    .thread_local_instructions
                    .map_or(Some(0), |(index, _)| frame.int(index))? as u32,
            },
        };
        // From 3.14 on, the lowest bits of a reference are flags.
        let code = frame.word(layout.frame_code)? & !3;
        let has_code = layout.version < 12 || !is_entry;
        let may_be_innermost = match layout.version {
            _ if !has_code => true,
            11..=13 => frame.int(STACK_TOP_OFFSET)? == -1,
            _ => code != 0,
        };
        Some(Self {
            may_be_innermost,
            position: has_code.then_some(Position { code, instruction }),
            is_entry,
            may_be_outermost,
            previous: frame.word(layout.frame_previous)?,
        })
    }
}
