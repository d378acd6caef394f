//! Writes a job's call stacks for other profilers' tools, and describes them in text for people to
//! read.

pub mod difference;
mod folded;
pub mod labels;
mod pprof;
mod speedscope;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::Hash;
use std::io::{self, Write};

use anthill_protocol::api::stacks::{CallNode, CallTree, StackReport, TreeSize};
use anthill_protocol::job::stacks::Frame;
use schemars::JsonSchema;
use serde::Deserialize;

/// The size limit for an export. An export repeats every frame of every stack, so it can be far
/// larger than the call tree.
const MAX_EXPORT_BYTES: usize = 128 << 20;
const FUNCTION_COLUMNS: &str =
    "name module file line self_fraction total_fraction self_seconds total_seconds";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StackFormat {
    #[default]
    Json,
    /// A table of the functions, without their stacks.
    Csv,
    Folded,
    Pprof,
    Speedscope,
}

impl StackFormat {
    /// How much of the call tree a report needs, to be written in this format.
    pub fn tree_size(self) -> TreeSize {
        match self {
            Self::Json | Self::Csv => TreeSize::None,
            Self::Folded | Self::Pprof | Self::Speedscope => TreeSize::Whole,
        }
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Csv => "csv",
            Self::Folded => "folded",
            Self::Pprof => "pb.gz",
            Self::Speedscope => "speedscope.json",
        }
    }
}

/// Writes a report. `title` names the profile in formats that have a name. An export that would be
/// too large fails with [`io::ErrorKind::FileTooLarge`].
pub fn write(report: &StackReport, title: &str, format: StackFormat) -> io::Result<Vec<u8>> {
    let mut out = BoundedBuffer(Vec::new());
    match format {
        StackFormat::Csv => return super::csv(FUNCTION_COLUMNS, &report.functions),
        StackFormat::Json => {
            serde_json::to_writer_pretty(&mut out, report)?;
            writeln!(out)?;
        }
        StackFormat::Folded => folded::write(&report.tree, &mut out)?,
        StackFormat::Pprof => pprof::write(report, &mut out)?,
        StackFormat::Speedscope => speedscope::write(&report.tree, title, &mut out)?,
    }
    Ok(out.0)
}

struct BoundedBuffer(Vec<u8>);

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_EXPORT_BYTES {
            let why = format!(
                "the export would be over {} MiB; use the format pprof, or select a rank or a period",
                MAX_EXPORT_BYTES >> 20
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Merges the frames that have equal keys, such as the lines of one function. The first of them
/// stands for the rest.
fn merge_frames<'a, Key: Hash + Eq>(
    tree: &'a CallTree,
    key: impl Fn(&'a Frame) -> Key,
) -> CallTree {
    let mut merged = CallTree::default();
    let mut frame_by_key = HashMap::new();
    let mut node_by_call = HashMap::new();
    let mut new_nodes: Vec<u32> = Vec::with_capacity(tree.nodes.len());
    for node in &tree.nodes {
        let old_frame = &tree.frames[node.frame as usize];
        let frame = *frame_by_key.entry(key(old_frame)).or_insert_with(|| {
            merged.frames.push(old_frame.clone());
            merged.frames.len() as u32 - 1
        });
        let parent = node.parent.and_then(|parent| new_nodes.get(parent as usize).copied());
        let index = *node_by_call.entry((parent, frame)).or_insert_with(|| {
            let empty = CallNode { parent, frame, self_seconds: 0.0, total_seconds: 0.0, ..*node };
            merged.nodes.push(empty);
            merged.nodes.len() - 1
        });
        merged.nodes[index].self_seconds += node.self_seconds;
        merged.nodes[index].total_seconds += node.total_seconds;
        new_nodes.push(index as u32);
    }
    merged
}
