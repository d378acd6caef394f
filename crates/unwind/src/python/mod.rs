//! Reads the Python frames of a CPython thread without pausing it, and merges them into its native
//! stack.
//!
//! - `exports` recognises an interpreter, and `layout` knows its structures.
//! - `threads` finds a thread's innermost frame, and `frames` walks from there.
//! - `code` and `line_table` give each frame a function and a line, and `functions` names them.
//! - `interleave` merges the two stacks.

mod code;
mod exports;
mod frames;
mod functions;
mod interleave;
mod layout;
mod line_table;
mod memory;
#[cfg(test)]
mod tests;
mod threads;

use std::collections::hash_map::Entry;
use std::fs::File;
use std::time::Instant;

use code::{CodeCache, Reader};
use exports::Exports;
use frames::Stack;
use functions::Functions;
use interleave::{Merged, Role, interleave};
use rustc_hash::FxHashMap;
use threads::{Runtime, Threads};

use crate::location::{Location, LocationKind, ModuleId, PythonLine, Symbol};
use crate::modules::{Modules, Process};
use crate::walk::NativeFrame;

/// The most times that the Python stack is read for one sample. Reading stops as soon as it agrees
/// with the native stack.
const MAX_READINGS: usize = 4;
/// How many times a frame is read before it is given up on. A short function has often returned by
/// the time that its frame is read, and moving on to its caller would hide such functions. Retrying
/// works because a loop soon calls the function again.
const TRIES_PER_FRAME: usize = 32;

/// What is known about the interpreters and the Python code of all of a job's processes.
#[derive(Default)]
pub(crate) struct PythonCode {
    /// Each module that has been examined, with its interpreter if it has one.
    builds: FxHashMap<ModuleId, Option<Build>>,
    functions: Functions,
    stack: Stack,
    roles: Vec<Role>,
    merged: Vec<Merged>,
}

/// A module that holds an interpreter.
struct Build {
    exports: Exports,
    /// Whether the module also holds a program that embeds the interpreter, whose frames must stay.
    is_embedded: bool,
    evaluation_frame_bytes: Option<u64>,
}

/// The interpreter of one process.
pub(crate) struct Interpreter {
    module: ModuleId,
    bias: u64,
    /// The address and layout of the interpreter's state. `None` for an unknown version of Python.
    runtime: Option<Runtime>,
    threads: Threads,
    codes: CodeCache,
}

/// The native side of a sample.
#[derive(Clone, Copy)]
pub(crate) struct NativeStack<'a> {
    pub(crate) tid: i32,
    /// The frames, from the innermost out.
    pub(crate) frames: &'a [NativeFrame],
    pub(crate) is_whole: bool,
}

/// Whether a file with this name is usually an interpreter and nothing else.
pub(crate) fn is_interpreter_name(name: &str) -> bool {
    name.starts_with("python") || name.starts_with("libpython")
}

impl PythonCode {
    /// Sets `interpreter` if this module of a process holds one. `bias` is where it was loaded.
    pub(crate) fn detect(
        &mut self,
        id: ModuleId,
        bias: u64,
        process: Process,
        modules: &mut Modules,
        interpreter: &mut Option<Interpreter>,
    ) -> Option<()> {
        let module = modules.get(id);
        let is_embedded = !is_interpreter_name(&module.name);
        if (is_embedded && !module.is_executable)
            || interpreter.as_ref().is_some_and(|known| (known.module, known.bias) == (id, bias))
        {
            return None;
        }
        if let Entry::Vacant(entry) = self.builds.entry(id) {
            let exports = Exports::find(modules.open(id, process.pid)?.elf.as_ref()?);
            entry.insert(exports.map(|exports| Build {
                exports,
                is_embedded,
                evaluation_frame_bytes: None,
            }));
        }
        let runtime = self.builds.get(&id)?.as_ref()?.exports.locate(process.memory?, bias);
        *interpreter = Some(Interpreter {
            module: id,
            bias,
            runtime,
            threads: Threads::default(),
            codes: CodeCache::default(),
        });
        Some(())
    }

    /// Appends the merged stack to `out`, from the outermost frame in, and returns whether it has
    /// every Python frame. Returns `None` if the thread has no Python frames that can be read.
    pub(crate) fn merge(
        &mut self,
        interpreter: &mut Interpreter,
        memory: &File,
        native: NativeStack,
        out: &mut Vec<Location>,
    ) -> Option<bool> {
        let runtime = interpreter.runtime?;
        self.builds.get_mut(&interpreter.module)?.as_mut()?.assign_roles(
            interpreter.module,
            native.frames,
            &mut self.roles,
        );
        let is_evaluating = self.roles.contains(&Role::Evaluation);
        if native.is_whole && !is_evaluating {
            // A thread with no frame of the interpreter, such as one of OpenBLAS's, returns here.
            // For any other thread, the outermost frame of the interpreter stands in for the
            // evaluation function, and gets any Python frames that are found.
            *self.roles.iter_mut().rfind(|role| **role != Role::Other)? = Role::Evaluation;
        }
        let mut reader = Reader {
            memory,
            layout: &runtime.layout,
            functions: &mut self.functions,
            now: Instant::now(),
        };
        let mut is_whole = None;
        let mut unreadable_frame = None;
        for _ in 0..MAX_READINGS {
            let Some(frame) = interpreter.threads.current_frame(
                memory,
                &runtime,
                native.tid,
                is_evaluating,
                reader.now,
            ) else {
                break;
            };
            // If the same frame was current and unreadable in the last round too, the stack is not
            // changing. Accept the frame then, even if it looks as if it had returned.
            let is_settled = unreadable_frame == Some(frame);
            let stack = &mut self.stack;
            let has_links = (0..TRIES_PER_FRAME)
                .any(|_| stack.read_links(&reader, frame, is_settled).is_some());
            unreadable_frame = (!has_links).then_some(frame);
            if has_links && stack.name_frames(&mut reader, &mut interpreter.codes).is_some() {
                is_whole = Some(stack.is_whole);
                if interleave(
                    &self.roles,
                    &stack.frames,
                    (native.is_whole, stack.is_whole),
                    &mut self.merged,
                ) {
                    break;
                }
            }
        }
        let is_whole = is_whole?;
        out.extend(self.merged.iter().rev().map(|frame| match *frame {
            Merged::Native(index) => native.frames[index].location,
            Merged::Python(line) => Location(LocationKind::Python(line)),
        }));
        Some(is_whole)
    }

    pub(crate) fn resolve(&self, line: PythonLine) -> Symbol {
        self.functions.resolve(line)
    }
}

impl Build {
    fn assign_roles(&mut self, id: ModuleId, frames: &[NativeFrame], roles: &mut Vec<Role>) {
        let frame_bytes = |index: usize| frames.get(index + 1)?.sp.checked_sub(frames[index].sp);
        roles.clear();
        roles.extend(frames.iter().enumerate().map(|(index, frame)| match frame.location.0 {
            LocationKind::Native { module, address } if module == id => {
                if self.exports.evaluation_function.contains(&address) {
                    // Learn the size of the evaluation function's frame. Prefer an outer frame,
                    // since the innermost one may still be in its prologue.
                    if index > 0 || self.evaluation_frame_bytes.is_none() {
                        self.evaluation_frame_bytes =
                            frame_bytes(index).or(self.evaluation_frame_bytes);
                    }
                    Role::Evaluation
                } else if self.is_embedded {
                    Role::Other
                } else if frame_bytes(index).is_some()
                    && frame_bytes(index) == self.evaluation_frame_bytes
                {
                    Role::PossibleEvaluation
                } else {
                    Role::Interpreter
                }
            }
            _ => Role::Other,
        }));
    }
}
