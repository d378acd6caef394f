//! The call tree, for flame graphs and exports.

use std::collections::HashMap;

use anthill_protocol::api::stacks::{CallNode, CallTree};
use anthill_protocol::job::stacks::{Activity, Frame, WallTime};

use super::Query;
use super::functions::FunctionTimes;
use crate::tables::{EMPTY_STACK, OTHER_FRAME, StackNode, StackTable, preorder, sum_upwards};

/// The most nodes in a tree, apart from the `[other]` frames that stand for the rest.
const MAX_PRUNED_NODES: usize = 3_000;
const MAX_WHOLE_NODES: usize = 100_000;

pub(super) fn pruned(query: &Query, times: &FunctionTimes) -> CallTree {
    let hottest = |frame: u32| times.hottest_frames[query.functions[frame as usize] as usize];
    build(query, times, hottest, MAX_PRUNED_NODES)
}

pub(super) fn whole(query: &Query, times: &FunctionTimes) -> CallTree {
    build(query, times, |frame| frame, MAX_WHOLE_NODES)
}

fn build(
    query: &Query,
    times: &FunctionTimes,
    frame_of: impl Fn(u32) -> u32,
    max_nodes: usize,
) -> CallTree {
    let used = times.stack_seconds.iter().zip(0..).filter(|&(&seconds, _)| seconds > 0.0);
    let mut merged: StackTable = StackTable::new(usize::MAX);
    let merged_ids = merged.import(&query.profile.stacks, used.clone().map(|(_, id)| id), frame_of);
    let mut totals = vec![0.0; merged.nodes.len()];
    for (seconds, id) in used {
        totals[merged_ids[id as usize] as usize] += seconds;
    }
    sum_upwards(&merged.nodes, &mut totals);
    let (nodes, kept_ids) = prune(&merged.nodes, &totals, max_nodes);

    let mut own = vec![WallTime::default(); nodes.len()];
    for row in query.rows_on(query.selection.clock) {
        for (cell, seconds) in row.cells() {
            let node = kept_ids[merged_ids[cell.stack as usize] as usize];
            own[node as usize][row.activity()] += seconds;
        }
    }
    let is_pruned = merged.nodes.len() - 1 > max_nodes;
    CallTree { is_pruned, ..arrange(query, &nodes, &own) }
}

/// Keeps the widest nodes. Returns the new tree, and the node in it that took each old node's time.
fn prune(nodes: &[StackNode], totals: &[f64], max_nodes: usize) -> (Vec<StackNode>, Vec<u32>) {
    let mut widest: Vec<usize> = (0..nodes.len()).collect();
    if widest.len() > max_nodes + 1 {
        // A parent has at least as much time as its child, and a lower number. It therefore sorts
        // first, so no node is kept without its parent.
        widest.select_nth_unstable_by(max_nodes, |&a, &b| {
            totals[b].total_cmp(&totals[a]).then(a.cmp(&b))
        });
        widest.truncate(max_nodes + 1);
    }
    let mut is_kept = vec![false; nodes.len()];
    widest.into_iter().for_each(|id| is_kept[id] = true);
    let mut pruned: StackTable = StackTable::new(usize::MAX);
    let mut ids = vec![EMPTY_STACK; nodes.len()];
    for (id, node) in nodes.iter().enumerate().skip(1) {
        let parent = ids[node.parent as usize];
        ids[id] = match (is_kept[node.parent as usize], is_kept[id]) {
            (true, true) => pruned.child(parent, node.frame),
            (true, false) => pruned.child(parent, OTHER_FRAME),
            (false, _) => parent,
        };
    }
    (pruned.nodes, ids)
}

/// Puts a tree in the form of the API. `own` is each node's self time.
fn arrange(query: &Query, nodes: &[StackNode], own: &[WallTime]) -> CallTree {
    let mut totals = own.to_vec();
    sum_upwards(nodes, &mut totals);
    let widths: Vec<f64> = totals.iter().map(WallTime::total).collect();
    let mut by_width: Vec<u32> = (1..nodes.len() as u32).collect();
    by_width.sort_by(|&a, &b| widths[b as usize].total_cmp(&widths[a as usize]));

    let mut tree = CallTree::default();
    let mut frames = HashMap::new();
    let mut places = vec![None; nodes.len()];
    for id in preorder(nodes, &by_width).into_iter().map(|id| id as usize) {
        let frame = *frames.entry(nodes[id].frame).or_insert_with_key(|&frame| {
            tree.frames.push(Frame::clone(&query.profile.frames[frame as usize]));
            tree.frames.len() as u32 - 1
        });
        let longer = |a: Activity, b: Activity| if totals[id][b] > totals[id][a] { b } else { a };
        places[id] = Some(tree.nodes.len() as u32);
        tree.nodes.push(CallNode {
            parent: places[nodes[id].parent as usize],
            frame,
            self_seconds: own[id].total(),
            total_seconds: widths[id],
            activity: Activity::ALL.into_iter().fold(Activity::Computing, longer),
        });
    }
    tree
}
