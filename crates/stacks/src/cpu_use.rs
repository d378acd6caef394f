//! Totals a profile's CPU time by function, library and Python package, under names that can be
//! added up over many jobs.

use std::collections::BTreeMap;

use anthill_protocol::api::stacks::{Clock, StackSelection};
use anthill_protocol::job::stacks::{CodeKind, Frame, FrameKind};
use jiff::Timestamp;

use crate::profile::StackProfile;
use crate::samples::{range_of, total_seconds};
use crate::tables::EMPTY_STACK;

/// Stands for all the code of a module that has no symbols. Offsets differ between builds, so they
/// cannot be compared between jobs.
const UNNAMED: &str = "[no symbols]";
/// The prefixes of native modules that belong to a Python package. An operator such as `a @ b`
/// enters them from the user's code, with no Python frame of the package between.
const NATIVE_PACKAGES: [(&str, &str); 4] = [
    ("_multiarray_umath", "numpy"),
    ("libtorch", "torch"),
    ("libtensorflow", "tensorflow"),
    ("xla_extension", "jax"),
];

/// A function's name and module.
pub type FunctionName = (String, Option<String>);

/// Where a profile's CPU time went. The lists hold CPU seconds, with the most first.
#[derive(Debug, Default)]
pub struct CpuUse {
    /// All the CPU time, including any after the cut-off.
    pub total_seconds: f64,
    /// The CPU time before the cut-off. The lists cover only this.
    pub seconds: f64,
    /// By innermost function.
    pub functions: Vec<(FunctionName, f64)>,
    /// By the innermost function's module, unless that is the program itself.
    pub libraries: Vec<(String, f64)>,
    /// By the outermost installed package on the stack, which is the one that the user called.
    pub python_packages: Vec<(String, f64)>,
    /// The command whose working threads had the most wall time.
    pub longest_command: Option<String>,
}

fn python_package(frame: &Frame) -> Option<&str> {
    let module = frame.module.as_deref()?;
    if frame.kind == FrameKind::Python {
        // The standard library says nothing about which application this is.
        return frame.file.as_ref()?.contains("-packages/").then_some(module);
    }
    NATIVE_PACKAGES.iter().find(|(prefix, _)| module.starts_with(prefix)).map(|(_, name)| *name)
}

fn function_name(frame: &Frame) -> FunctionName {
    let name = if frame.name.contains("+0x") { UNNAMED } else { &frame.name };
    (name.into(), frame.module.clone())
}

/// Adds up the seconds of equal keys, and lists the largest sum first.
fn ranked<K: Ord>(items: impl Iterator<Item = (K, f64)>) -> Vec<(K, f64)> {
    let mut sums = BTreeMap::<K, f64>::new();
    for (key, seconds) in items {
        *sums.entry(key).or_default() += seconds;
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by(|a, b| b.1.total_cmp(&a.1));
    sums
}

impl StackProfile {
    /// Totals the CPU time before `cut_off`, or else all of it.
    pub fn cpu_use(&self, cut_off: Option<Timestamp>) -> CpuUse {
        let rows_before = |to| {
            let selection = StackSelection { to, ..StackSelection::default() };
            self.select(&selection, range_of(&selection))
        };
        let rows = rows_before(cut_off);
        let mut stack_seconds = vec![0.0; self.stacks.len()];
        for row in rows.iter().filter(|row| row.is_on(Clock::Cpu)) {
            row.cells().for_each(|(cell, seconds)| stack_seconds[cell.stack as usize] += seconds);
        }
        let busy = stack_seconds.iter().copied().enumerate().filter(|(_, seconds)| *seconds > 0.0);

        let in_function =
            self.innermost(|frame| !matches!(frame.kind, FrameKind::Command | FrameKind::Note));
        let leaves = busy.clone().filter(|(stack, _)| in_function[*stack] != EMPTY_STACK);
        let leaves = leaves.map(|(stack, seconds)| (self.leaf(in_function[stack]), seconds));
        let in_library = leaves.clone().filter(|(frame, _)| frame.code != CodeKind::Program);

        let mut packages: Vec<Option<&str>> = vec![None];
        for node in self.stacks.iter().skip(1) {
            let own = || python_package(&self.frames[node.frame as usize]);
            packages.push(packages[node.parent as usize].or_else(own));
        }

        let working = rows.iter().filter(|row| row.is_on(Clock::Wall));
        let commands = ranked(working.map(|row| (&row.thread.command, row.seconds)));
        let seconds = total_seconds(&rows, Clock::Cpu);
        CpuUse {
            total_seconds: cut_off
                .map_or(seconds, |_| total_seconds(&rows_before(None), Clock::Cpu)),
            seconds,
            functions: ranked(leaves.map(|(frame, seconds)| (function_name(frame), seconds))),
            libraries: ranked(
                in_library.filter_map(|(frame, seconds)| Some((frame.module.clone()?, seconds))),
            ),
            python_packages: ranked(
                busy.filter_map(|(stack, seconds)| Some((packages[stack]?.to_owned(), seconds))),
            ),
            longest_command: commands.first().map(|(command, _)| (*command).clone()),
        }
    }
}
