//! Writes a call tree in the compact form that `assets/flame.js` reads.

use anthill_formats::export::stacks::{difference, labels};
use anthill_protocol::api::stacks::{Clock, StackReport};
use anthill_protocol::job::stacks::{Activity, CodeKind, Frame, FrameKind};
use serde_json::json;

/// The keys by which a served page names its two call trees: the tree that is shown, and the
/// baseline that it is compared with.
pub(super) const SHOWN: &str = "shown";
pub(super) const BASELINE: &str = "baseline";

/// The kinds of code, in the order of the style sheet's `--code-N` colours.
const CODE_COLOURS: [&str; 5] =
    ["the program", "MPI", "maths libraries", "other libraries", "runtime and C library"];

/// Returns the index of a frame's colour, or -1 for a frame that is not a function.
fn code_colour(frame: &Frame) -> i8 {
    match frame.code {
        _ if matches!(frame.kind, FrameKind::Command | FrameKind::Note) => -1,
        CodeKind::Program => 0,
        CodeKind::Mpi => 1,
        CodeKind::Maths => 2,
        CodeKind::Library => 3,
        CodeKind::Runtime => 4,
    }
}

/// Returns a report's tree as JSON that is safe inside a `script` element.
pub(super) fn tree(report: &StackReport) -> String {
    let frames = report.tree.frames.iter().map(|frame| {
        let scope = difference::scope(frame.kind, &frame.file);
        (&frame.name, scope, labels::frame_source(frame), code_colour(frame))
    });
    let nodes = report.tree.nodes.iter().map(|node| {
        let self_seconds = (node.self_seconds * 1e5).round() / 1e5;
        (node.parent.map_or(-1, i64::from), node.frame, self_seconds, node.activity as u8)
    });
    let is_wall = report.clock == Clock::Wall;
    let activities = Activity::ALL.map(Activity::label);
    let tree = json!({
        "frames": frames.collect::<Vec<_>>(),
        "nodes": nodes.collect::<Vec<_>>(),
        "is_wall": is_wall,
        "colours": if is_wall { &activities[..] } else { &CODE_COLOURS[..] },
    });
    tree.to_string().replace('<', "\\u003c")
}

/// Returns a served page's trees, each with its key.
pub(super) fn trees(report: &StackReport, baseline: Option<&StackReport>) -> Vec<(String, String)> {
    let baseline = baseline.map(|baseline| (BASELINE.into(), tree(baseline)));
    [(SHOWN.into(), tree(report))].into_iter().chain(baseline).collect()
}
