//! Where CPython keeps the fields that are read, in each version's 64-bit builds.
//!
//! The offsets of 3.9 to 3.12 are those of `offsetof` on each version's headers. From 3.13 on, the
//! runtime begins with a table of its own offsets, `_Py_DebugOffsets`, and only the positions in
//! that table are listed here.

use super::memory::Fields;

/// The number of bytes at the start of `_PyRuntime` that hold every offset that is needed.
pub(super) const DEBUG_OFFSETS_BYTES: usize = 60 * 8;

/// Offsets in bytes, each from the start of the structure that its name begins with.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The minor version, such as 12.
    pub version: u8,
    pub is_free_threaded: bool,
    pub runtime_interpreters: usize,
    pub interpreter_next: usize,
    pub interpreter_threads: usize,
    pub thread_next: usize,
    pub thread_pthread: usize,
    pub thread_tid: Option<usize>,
    /// The innermost frame, or the `_PyCFrame` that points to it at `cframe_frame`.
    pub thread_frame: usize,
    pub cframe_frame: Option<usize>,
    pub frame_previous: usize,
    pub frame_code: usize,
    pub frame_instruction: usize,
    /// `f_executing` in 3.9, `f_state` in 3.10, and `owner` from then on.
    pub frame_state: usize,
    pub code_first_line: usize,
    pub code_file: usize,
    pub code_name: usize,
    pub code_line_table: usize,
    /// The offset of a code object's instructions. This is not needed before 3.11, where a frame
    /// holds an offset into the instructions and not their address.
    pub code_instructions: usize,
    /// From 3.14 on, each thread of a free-threaded build runs its own copy of the instructions.
    /// These are the frame's index among the copies, and the code object's array of them.
    pub thread_local_instructions: Option<(usize, usize)>,
}

const PYTHON_3_9: Layout = Layout {
    version: 9,
    is_free_threaded: false,
    runtime_interpreters: 32,
    interpreter_next: 0,
    interpreter_threads: 8,
    thread_next: 8,
    thread_pthread: 176,
    thread_tid: None,
    thread_frame: 24,
    cframe_frame: None,
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 104,
    frame_state: 116,
    code_first_line: 40,
    code_file: 104,
    code_name: 112,
    code_line_table: 120,
    code_instructions: 0,
    thread_local_instructions: None,
};

const PYTHON_3_10: Layout =
    Layout { version: 10, frame_instruction: 96, frame_state: 108, ..PYTHON_3_9 };

const PYTHON_3_11: Layout = Layout {
    version: 11,
    runtime_interpreters: 40,
    interpreter_threads: 16,
    thread_pthread: 152,
    thread_tid: Some(160),
    thread_frame: 56,
    cframe_frame: Some(8),
    frame_previous: 48,
    frame_instruction: 56,
    frame_state: 69,
    code_first_line: 72,
    code_file: 112,
    code_name: 120,
    code_line_table: 136,
    code_instructions: 184,
    ..PYTHON_3_9
};

const PYTHON_3_12: Layout = Layout {
    version: 12,
    interpreter_threads: 72,
    thread_pthread: 136,
    thread_tid: Some(144),
    cframe_frame: Some(0),
    frame_previous: 8,
    frame_code: 0,
    frame_state: 70,
    code_first_line: 68,
    code_instructions: 192,
    ..PYTHON_3_11
};

impl Layout {
    /// `runtime` is the start of `_PyRuntime`. Returns nothing for a version that is not known.
    pub(super) fn of(version: u8, runtime: &[u8]) -> Option<Self> {
        match version {
            9 => Some(PYTHON_3_9),
            10 => Some(PYTHON_3_10),
            11 => Some(PYTHON_3_11),
            12 => Some(PYTHON_3_12),
            _ => Self::from_debug_offsets(version, runtime),
        }
    }

    fn from_debug_offsets(version: u8, table: &[u8]) -> Option<Self> {
        // These are the positions of `thread_state.next`, `thread_state.thread_id`,
        // `interpreter_frame.previous` and `code_object.filename`.
        let (thread, pthread, frame, code) = match version {
            13 => (21, 24, 29, 35),
            14 => (24, 27, 32, 40),
            15 => (24, 30, 40, 48),
            _ => return None,
        };
        // The table's own layout is fixed only from a version's first release candidate.
        let is_final = table.word(8)? & 0xf0 >= 0xc0;
        if !table.starts_with(b"xdebugpy") || !is_final {
            return None;
        }
        let at =
            |position: usize| Some(usize::from(u16::try_from(table.word(position * 8)?).ok()?));
        let is_free_threaded = at(2)? != 0;
        let has_copies = is_free_threaded && version >= 14;
        Some(Self {
            version,
            is_free_threaded,
            runtime_interpreters: at(5)?,
            interpreter_next: at(8)?,
            interpreter_threads: at(9)?,
            thread_next: at(thread)?,
            thread_frame: at(thread + 2)?,
            thread_pthread: at(pthread)?,
            thread_tid: Some(at(pthread + 1)?),
            cframe_frame: None,
            frame_previous: at(frame)?,
            frame_code: at(frame + 1)?,
            frame_instruction: at(frame + 2)?,
            frame_state: at(frame + 4)?,
            code_file: at(code)?,
            code_name: at(code + 1)?,
            code_line_table: at(code + 3)?,
            code_first_line: at(code + 4)?,
            code_instructions: at(code + 8)?,
            thread_local_instructions: if has_copies {
                Some((at(frame + 6)?, at(code + 9)?))
            } else {
                None
            },
        })
    }

    /// The offset of every object's type. The fields that follow it are the same in every build.
    pub(super) fn object_type(&self) -> usize {
        if self.is_free_threaded { 24 } else { 8 }
    }

    /// The offset of the length of a string or of bytes.
    pub(super) fn object_length(&self) -> usize {
        self.object_type() + 8
    }

    pub(super) fn type_name(&self) -> usize {
        self.object_type() + 16
    }

    pub(super) fn bytes_data(&self) -> usize {
        self.object_type() + 24
    }

    /// Reads a compact string's header. Returns the offset of its characters, and their width.
    pub(super) fn string_data(&self, header: &[u8]) -> Option<(usize, usize)> {
        let state_offset = self.object_type() + 24;
        let has_interned_byte = self.thread_local_instructions.is_some();
        let state = header.int(state_offset)? >> if has_interned_byte { 8 } else { 2 };
        let width = state as usize & 7;
        let is_compact = state & 8 != 0;
        let is_ascii = state & 16 != 0;
        let after_state = match (self.version >= 12, is_ascii) {
            (true, true) => 8,
            (true, false) => 24,
            (false, true) => 16,
            (false, false) => 40,
        };
        (is_compact && matches!(width, 1 | 2 | 4)).then_some((state_offset + after_state, width))
    }
}
