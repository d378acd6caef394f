//! The time in each line of the program's own code, with the libraries that the line called.

use std::collections::BTreeMap;

use anthill_protocol::api::stacks::ProgramLine;
use anthill_protocol::job::stacks::Frame;

use super::functions::FunctionTimes;
use super::{Query, share};

const MAX_PROGRAM_LINES: usize = 20;

pub(super) fn rows(query: &Query, times: &FunctionTimes) -> Vec<ProgramLine> {
    let profile = query.profile;
    let mut line_seconds = vec![0.0; profile.frames.len()];
    let mut callee_seconds = BTreeMap::<(u32, u32), f64>::new();
    // For each stack, the function that its innermost line of the program called.
    let mut callees = vec![None; profile.stacks.len()];
    for (id, node) in profile.stacks.iter().enumerate().skip(1) {
        let Some(line) = query.frame_of(query.program_stacks[id]) else { continue };
        if query.program_stacks[id] as usize != id {
            callees[id] =
                callees[node.parent as usize].or(Some(query.functions[node.frame as usize]));
        }
        let seconds = times.stack_seconds[id];
        line_seconds[line as usize] += seconds;
        if let Some(callee) = callees[id].filter(|_| seconds > 0.0) {
            *callee_seconds.entry((line, callee)).or_default() += seconds;
        }
    }
    let mut lines: Vec<(f64, u32)> =
        line_seconds.into_iter().zip(0..).filter(|&(seconds, _)| seconds > 0.0).collect();
    lines.sort_by(|a, b| b.0.total_cmp(&a.0));
    let rows = lines.into_iter().take(MAX_PROGRAM_LINES).map(|(seconds, line)| {
        let mut callees = callee_seconds.range((line, 0)..=(line, u32::MAX));
        let callee = callees.find(|&(_, &called)| called > seconds / 2.0);
        ProgramLine {
            frame: Frame::clone(&profile.frames[line as usize]),
            seconds,
            fraction: share(seconds, times.total_seconds),
            callee: callee.map(|(&(_, id), _)| profile.frames[id as usize].name.clone()),
        }
    });
    rows.collect()
}
