//! Numbers distinct frames, in bounded memory.

use std::collections::HashMap;
use std::sync::Arc;

use anthill_protocol::job::stacks::{CodeKind, Frame, FrameKind};

use super::{MAX_TEXT_BYTES, OTHER, shorten};

/// The first frame of every table.
pub(crate) const OTHER_FRAME: u32 = 0;

pub(crate) fn unlocated_frame(name: &str, kind: FrameKind) -> Frame {
    Frame { name: name.into(), module: None, file: None, line: None, kind, code: CodeKind::Library }
}

/// About how much memory a frame takes in a table.
pub(crate) fn frame_bytes(frame: &Frame) -> usize {
    let texts = frame.module.iter().chain(&frame.file).chain([&frame.name]);
    160 + texts.map(String::len).sum::<usize>()
}

pub(crate) struct FrameTable {
    pub frames: Vec<Arc<Frame>>,
    index: HashMap<Arc<Frame>, u32>,
    bytes: usize,
    max_bytes: usize,
}

impl FrameTable {
    pub(crate) fn new(max_bytes: usize) -> Self {
        let mut table = Self { frames: Vec::new(), index: HashMap::new(), bytes: 0, max_bytes };
        table.insert(Arc::new(unlocated_frame(OTHER, FrameKind::Note)));
        table
    }

    /// Numbers a frame whose texts may be too long.
    pub(crate) fn intern(&mut self, mut frame: Frame) -> u32 {
        for text in frame.module.iter_mut().chain(&mut frame.file).chain([&mut frame.name]) {
            shorten(text, MAX_TEXT_BYTES);
        }
        self.intern_shared(&Arc::new(frame))
    }

    /// Numbers a frame from another table. In a table that is three quarters full, a new frame loses
    /// its line, which leaves room for new functions. In a full table, it becomes `[other]`.
    pub(crate) fn intern_shared(&mut self, frame: &Arc<Frame>) -> u32 {
        if let Some(&id) = self.index.get(frame) {
            return id;
        }
        let bytes = self.bytes + frame_bytes(frame);
        if frame.line.is_some() && bytes > self.max_bytes / 4 * 3 {
            self.intern_shared(&Arc::new(Frame { line: None, ..Frame::clone(frame) }))
        } else if bytes > self.max_bytes {
            OTHER_FRAME
        } else {
            self.insert(frame.clone())
        }
    }

    fn insert(&mut self, frame: Arc<Frame>) -> u32 {
        let id = self.frames.len() as u32;
        self.bytes += frame_bytes(&frame);
        self.index.insert(frame.clone(), id);
        self.frames.push(frame);
        id
    }
}
