//! What a profile's frames say about functions.

use std::collections::HashMap;

use anthill_protocol::job::stacks::{CodeKind, Frame, FrameKind};

use super::StackProfile;

/// Whether a frame is a function of the user's program.
pub(crate) fn is_program(frame: &Frame) -> bool {
    frame.code == CodeKind::Program && !matches!(frame.kind, FrameKind::Command | FrameKind::Note)
}

impl StackProfile {
    /// For each frame, the first frame of the same function, which stands for the function.
    pub(crate) fn function_ids(&self) -> Vec<u32> {
        let mut first_frames = HashMap::new();
        let ids = self.frames.iter().zip(0..).map(|(frame, id)| {
            // Python's names are bare, so only the file tells one `forward` from another.
            let file = frame.file.as_ref().filter(|_| frame.kind == FrameKind::Python);
            let key = (&frame.name, &frame.module, file, frame.kind == FrameKind::Command);
            *first_frames.entry(key).or_insert(id)
        });
        ids.collect()
    }

    /// For each stack, returns its longest prefix that ends in a wanted frame, or the empty stack
    /// if no frame is wanted. A prefix is the outer part of a stack, and is itself a stack.
    pub(crate) fn innermost(&self, is_wanted: impl Fn(&Frame) -> bool) -> Vec<u32> {
        let is_wanted: Vec<bool> = self.frames.iter().map(|frame| is_wanted(frame)).collect();
        let mut found = vec![0; self.stacks.len()];
        for (id, node) in self.stacks.iter().enumerate().skip(1) {
            let is_here = is_wanted[node.frame as usize];
            found[id] = if is_here { id as u32 } else { found[node.parent as usize] };
        }
        found
    }
}
