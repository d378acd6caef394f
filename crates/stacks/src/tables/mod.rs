//! Tables that give each distinct frame and stack a number, and the bounds on a profile's size.

mod frames;
mod stacks;

pub(crate) use frames::{FrameTable, OTHER_FRAME, frame_bytes, unlocated_frame};
pub(crate) use stacks::{EMPTY_STACK, MAX_DEPTH, StackNode, StackTable, preorder, sum_upwards};

/// The name given to anything that a profile has no room to record separately.
pub(crate) const OTHER: &str = "[other]";
/// The longest function name, path or note.
pub(crate) const MAX_TEXT_BYTES: usize = 512;

/// The most that a profile may hold. Writers keep within these bounds, and readers refuse more.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    pub nodes: usize,
    /// The memory of the frames, as [`frame_bytes`] counts it.
    pub frame_bytes: usize,
    /// The number of stacks at which the table is full. Each of them can still gain an `[other]`
    /// child, so the table may reach twice this size.
    pub stacks: usize,
    pub paths: usize,
    /// The nodes' contents, as `NodeProfile::memory_bytes` counts them.
    pub sample_bytes: usize,
}

impl Limits {
    pub(crate) const NODE: Self = Self {
        nodes: 1,
        frame_bytes: 6 << 20,
        stacks: 160_000,
        paths: 8_192,
        sample_bytes: 16 << 20,
    };
    pub(crate) const JOB: Self = Self {
        nodes: 65_536,
        frame_bytes: 32 << 20,
        stacks: 1 << 20,
        paths: 65_536,
        sample_bytes: 192 << 20,
    };
}

/// Cuts the middle out of a text that is too long. Both ends of a path or a C++ name matter.
pub(crate) fn shorten(text: &mut String, max_bytes: usize) {
    if text.len() > max_bytes {
        let half = (max_bytes - '…'.len_utf8()) / 2;
        let middle = text.floor_char_boundary(half)..text.ceil_char_boundary(text.len() - half);
        text.replace_range(middle, "…");
        text.shrink_to_fit();
    }
}
