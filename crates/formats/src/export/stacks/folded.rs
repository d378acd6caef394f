//! Writes folded stacks, which `flamegraph.pl` and most flame graph tools read. Each line holds one
//! stack's frames, joined by semicolons, and then its time in microseconds.

use std::io::{self, Write};

use anthill_protocol::api::stacks::CallTree;

use super::merge_frames;
use crate::export::printable;

pub(super) fn write(tree: &CallTree, out: &mut impl Write) -> io::Result<()> {
    let tree = merge_frames(tree, |frame| &frame.name);
    // The format has no escapes, and other tools also write a colon for a semicolon.
    let names: Vec<String> =
        tree.frames.iter().map(|frame| printable(&frame.name).replace(';', ":")).collect();
    for (stack, node) in tree.stacks() {
        let stack: Vec<&str> = stack.iter().map(|&frame| &*names[frame as usize]).collect();
        writeln!(out, "{} {:.0}", stack.join(";"), node.self_seconds * 1e6)?;
    }
    Ok(())
}
