//! The crate's entry points: attach to a process, unwind a sample, and name its frames.

use std::fs::File;
use std::time::Instant;

use crate::arch::{self, Registers};
use crate::location::{Location, LocationKind, Symbol, SymbolKind};
use crate::modules::{Modules, Process};
use crate::process::{AddressSpace, Code, Confidence, JitNames, PerfMap};
use crate::python::{Interpreter, NativeStack, PythonCode, is_interpreter_name};
use crate::walk::{CallCache, NativeFrame, Stack, Walker};

/// A stack that is too deep keeps this many of its outermost frames, and [`INNER_FRAMES`] of its
/// innermost.
pub(crate) const OUTER_FRAMES: usize = 96;
pub(crate) const INNER_FRAMES: usize = 160;

/// Holds what is known about a job's code, which all of its processes share.
#[derive(Default)]
pub struct Unwinder {
    modules: Modules,
    jit_names: JitNames,
    calls: CallCache,
    python: PythonCode,
    /// The frames of the current sample, from the innermost out.
    frames: Vec<NativeFrame>,
    stack_buffer: Vec<u8>,
}

/// A process, until it calls `exec`.
pub struct Target {
    pid: i32,
    memory: Option<File>,
    space: AddressSpace,
    perf_map: PerfMap,
    interpreter: Option<Interpreter>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unwound {
    /// Whether the outermost frame is the first of its thread.
    pub reached_root: bool,
    /// Whether unwinding needed more of the stack than the sample had copied. The rest was read
    /// from the process, and may have changed since the sample.
    pub read_live_memory: bool,
    /// Whether `ip` follows a system call instruction.
    pub is_after_syscall: bool,
}

impl Target {
    /// The file names of the executable and its libraries, as they were last listed.
    pub fn module_names(&self) -> impl Iterator<Item = &str> {
        self.space.files().map(|(_, file)| file.name.as_str())
    }

    pub fn is_python(&self) -> bool {
        self.interpreter.is_some() || self.module_names().any(is_interpreter_name)
    }

    pub fn memory(&self) -> Option<&File> {
        self.memory.as_ref()
    }
}

impl Unwinder {
    /// `memory` is the process's `/proc/PID/mem`. Returns `None` if the process has gone or may not
    /// be inspected, and on processors other than x86-64 and aarch64.
    pub fn attach(&mut self, pid: i32, memory: Option<File>) -> Option<Target> {
        if !arch::IS_SUPPORTED {
            return None;
        }
        let now = Instant::now();
        let mut space = AddressSpace::read(pid, now)?;
        // Identify the executable now. If it was deleted or is in a container, it cannot be found
        // once the process has exited. Libraries are too many for that, so each is identified when
        // it is first needed.
        let executable = space.files().find(|(_, file)| file.path.is_executable);
        if let Some(address) = executable.map(|(addresses, _)| addresses.start) {
            let process = Process { pid, memory: memory.as_ref() };
            space.code_at(address, Confidence::Guess, process, &mut self.modules, now);
            self.modules.release();
        }
        Some(Target { pid, memory, space, perf_map: PerfMap::default(), interpreter: None })
    }

    /// Fills `out` with the thread's frames, from the outermost in. `copied` is the stack from `sp`
    /// on at the time of the sample, and is empty for a blocked thread.
    pub fn unwind(
        &mut self,
        target: &mut Target,
        tid: i32,
        registers: Registers,
        copied: &[u8],
        out: &mut Vec<Location>,
    ) -> Unwound {
        let memory = target.memory.as_ref();
        let mut walker = Walker {
            process: Process { pid: target.pid, memory },
            space: &mut target.space,
            perf_map: &mut target.perf_map,
            modules: &mut self.modules,
            jit_names: &mut self.jit_names,
            calls: &mut self.calls,
            stack: Stack::new(registers.sp, copied, memory, &mut self.stack_buffer),
            now: Instant::now(),
            effort: 0,
        };
        let walk = walker.walk(registers, &mut self.frames);
        let read_live_memory = walker.stack.has_read_live_memory();
        out.clear();
        let is_python_whole = self.merge_python(target, tid, walk.reached_root, out);
        if is_python_whole.is_none() {
            out.extend(self.frames.iter().rev().map(|frame| frame.location));
        }
        if out.len() > OUTER_FRAMES + INNER_FRAMES {
            out.splice(OUTER_FRAMES..out.len() - INNER_FRAMES, [Location(LocationKind::Omitted)]);
        }
        self.modules.release();
        Unwound {
            reached_root: walk.reached_root && is_python_whole != Some(false),
            read_live_memory,
            is_after_syscall: walk.is_after_syscall,
        }
    }

    /// Fills `out` if the thread has Python frames, and returns whether it has all of them.
    fn merge_python(
        &mut self,
        target: &mut Target,
        tid: i32,
        is_whole: bool,
        out: &mut Vec<Location>,
    ) -> Option<bool> {
        let memory = target.memory.as_ref()?;
        let process = Process { pid: target.pid, memory: Some(memory) };
        for frame in &self.frames {
            if let LocationKind::Native { module, address } = frame.location.0 {
                let bias = frame.address.wrapping_sub(address);
                self.python.detect(
                    module,
                    bias,
                    process,
                    &mut self.modules,
                    &mut target.interpreter,
                );
            }
        }
        // The walk may have failed before it reached any frame of the interpreter, so also look for
        // one among the mapped files.
        if !is_whole && target.interpreter.is_none() {
            let files = target.space.files().filter(|(_, file)| is_interpreter_name(&file.name));
            let starts: Vec<u64> = files.map(|(addresses, _)| addresses.start).collect();
            for start in starts {
                let code = target.space.code_at(
                    start,
                    Confidence::Guess,
                    process,
                    &mut self.modules,
                    Instant::now(),
                );
                if let Some(Code::Module { id, bias }) = code {
                    self.python.detect(
                        id,
                        bias,
                        process,
                        &mut self.modules,
                        &mut target.interpreter,
                    );
                }
            }
        }
        let native = NativeStack { tid, frames: &self.frames, is_whole };
        self.python.merge(target.interpreter.as_mut()?, memory, native, out)
    }

    /// Names a location that this unwinder gave: first its function, and then any that were inlined
    /// there. Call it soon after `unwind`, while the files are at hand, and keep the result.
    pub fn resolve(&mut self, location: Location) -> Vec<Symbol> {
        let note = |name| vec![Symbol::bare(name, SymbolKind::Native { is_executable: false })];
        match location.0 {
            LocationKind::Native { module, address } => {
                let symbols = self.modules.symbols(module, address);
                self.modules.release();
                symbols
            }
            LocationKind::Jit(name) => {
                let name = name.map_or("[generated code]", |name| self.jit_names.get(name));
                vec![Symbol::bare(name, SymbolKind::Jit)]
            }
            LocationKind::Python(line) => vec![self.python.resolve(line)],
            LocationKind::Unknown => note("[unknown]"),
            LocationKind::Signal => note("[signal]"),
            LocationKind::Omitted => note("[frames omitted]"),
        }
    }
}
