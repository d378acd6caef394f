//! The self and total time of each function.

use anthill_protocol::api::stacks::FunctionRow;
use anthill_protocol::job::stacks::FrameKind;

use super::{Query, share};
use crate::tables::{EMPTY_STACK, preorder, sum_upwards};

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Times {
    self_seconds: f64,
    total_seconds: f64,
}

pub(super) struct FunctionTimes {
    /// For each stack, the time in which it was the whole stack.
    pub stack_seconds: Vec<f64>,
    /// For each function, its frame with the most time.
    pub hottest_frames: Vec<u32>,
    functions: Vec<Times>,
    pub total_seconds: f64,
}

impl FunctionTimes {
    pub(super) fn new(query: &Query) -> Self {
        let stacks = &query.profile.stacks;
        let mut stack_seconds = vec![0.0; stacks.len()];
        for row in query.rows_on(query.selection.clock) {
            row.cells().for_each(|(cell, seconds)| stack_seconds[cell.stack as usize] += seconds);
        }
        let mut totals = stack_seconds.clone();
        sum_upwards(stacks, &mut totals);

        let function_of =
            |stack: u32| query.functions[stacks[stack as usize].frame as usize] as usize;
        let mut frames = vec![Times::default(); query.functions.len()];
        let mut functions = frames.clone();
        let used: Vec<u32> =
            (1..stacks.len() as u32).filter(|&id| totals[id as usize] > 0.0).collect();
        let mut path: Vec<u32> = Vec::new();
        let mut calls_on_path = vec![0_u16; functions.len()];
        for id in preorder(stacks, &used) {
            let node = stacks[id as usize];
            while let Some(left) = path.pop_if(|last| *last != node.parent) {
                calls_on_path[function_of(left)] -= 1;
            }
            let function = function_of(id);
            let frame = &mut frames[node.frame as usize];
            frame.self_seconds += stack_seconds[id as usize];
            frame.total_seconds += totals[id as usize];
            functions[function].self_seconds += stack_seconds[id as usize];
            // A recursive call's time is already in that of the outermost call.
            if calls_on_path[function] == 0 {
                functions[function].total_seconds += totals[id as usize];
            }
            calls_on_path[function] += 1;
            path.push(id);
        }

        let mut hottest_frames = query.functions.clone();
        for (frame, &function) in query.functions.iter().enumerate() {
            let hottest = &mut hottest_frames[function as usize];
            if frames[frame] > frames[*hottest as usize] {
                *hottest = frame as u32;
            }
        }
        Self {
            stack_seconds,
            hottest_frames,
            functions,
            total_seconds: totals[EMPTY_STACK as usize],
        }
    }

    pub(super) fn rows(&self, query: &Query) -> impl ExactSizeIterator<Item = FunctionRow> {
        let frames = &query.profile.frames;
        let mut ids: Vec<usize> = (0..frames.len())
            .filter(|&id| self.functions[id].total_seconds > 0.0)
            .filter(|&id| frames[id].kind != FrameKind::Command)
            .collect();
        // The caller truncates this list. So first reserve a fifth of the places for the functions
        // with the most total time, which may have no self time. Fill the rest by self time.
        ids.sort_by(|&a, &b| {
            self.functions[b].total_seconds.total_cmp(&self.functions[a].total_seconds)
        });
        let callers = ids.len().min(super::MAX_FUNCTIONS / 5);
        let by_self_time = |&a: &usize, &b: &usize| {
            self.functions[b].self_seconds.total_cmp(&self.functions[a].self_seconds)
        };
        ids[callers..].sort_by(by_self_time);
        let kept = ids.len().min(super::MAX_FUNCTIONS);
        ids[..kept].sort_by(by_self_time);
        ids.into_iter().map(|id| {
            let frame = &frames[self.hottest_frames[id] as usize];
            let Times { self_seconds, total_seconds } = self.functions[id];
            FunctionRow {
                name: frame.name.clone(),
                module: frame.module.clone(),
                file: frame.file.clone(),
                line: frame.line,
                kind: frame.kind,
                code: frame.code,
                self_fraction: share(self_seconds, self.total_seconds),
                total_fraction: share(total_seconds, self.total_seconds),
                self_seconds,
                total_seconds,
            }
        })
    }
}
