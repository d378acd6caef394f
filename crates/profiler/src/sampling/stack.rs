//! Turns unwound locations into the stack that is recorded, and works out from its frames what the
//! thread was doing.

use std::rc::Rc;
use std::sync::Arc;

use anthill_protocol::job::stacks::{Activity, CodeKind, Frame, FrameKind};
use anthill_stacks::{FrameId, Recorder};
use anthill_unwind::{Location, Symbol, SymbolKind, Unwinder};
use rustc_hash::FxHashMap;

use super::roles::{self, Role};

/// The cache of named locations is emptied when it holds this many.
const MAX_CACHED_LOCATIONS: usize = 100_000;

pub(super) type Frames = Rc<[FrameId]>;

/// One sighting of a thread: its stack and what it was doing.
#[derive(Clone)]
pub(super) struct Observation {
    /// The frames from the outermost in, starting with the command.
    pub(super) frames: Frames,
    pub(super) activity: Activity,
    pub(super) file: Option<Arc<str>>,
    /// Whose code was running, or `None` if it was the kernel's or is unknown.
    pub(super) code: Option<CodeKind>,
    /// Whether the thread was in a system call, or in the C library's function for one.
    pub(super) is_in_syscall: bool,
}

impl Observation {
    /// The same stack, ending in the frame `note`.
    pub(super) fn with_note(&self, note: FrameId) -> Self {
        let frames = self.frames.iter().copied().chain([note]).collect();
        Self { frames, code: None, ..self.clone() }
    }
}

#[derive(Clone, Copy)]
struct NamedFrame {
    id: FrameId,
    role: Role,
    code: CodeKind,
}

/// The ids of the frames that are not functions, such as `[kernel]` and `[truncated]`.
#[derive(Clone, Copy)]
pub(super) struct Notes {
    pub(super) truncated: FrameId,
    pub(super) not_sampled: FrameId,
    pub(super) page_faults: FrameId,
    pub(super) kernel: FrameId,
}

/// A stack whose frames have been named.
pub(super) struct NamedStack {
    pub(super) frames: Vec<FrameId>,
    /// The activity that the frames imply: MPI, or a wait for threads or a GPU.
    pub(super) implied: Option<Activity>,
    pub(super) code: CodeKind,
    /// The innermost frames that belong to the C library, from the innermost out.
    pub(super) c_functions: Vec<FrameId>,
    /// Whether the program called MPI, as opposed to one of MPI's own threads running.
    pub(super) is_called_by_program: bool,
}

pub(super) struct StackNamer {
    pub(super) unwinder: Unwinder,
    pub(super) notes: Notes,
    named: FxHashMap<Location, Box<[NamedFrame]>>,
}

fn label(recorder: &mut Recorder, name: &str, kind: FrameKind, code: CodeKind) -> FrameId {
    recorder.frame(Frame { name: name.into(), module: None, file: None, line: None, kind, code })
}

pub(super) fn command_frame(recorder: &mut Recorder, command: &str) -> FrameId {
    label(recorder, command, FrameKind::Command, CodeKind::Program)
}

fn name_frame(recorder: &mut Recorder, symbol: Symbol) -> NamedFrame {
    let Symbol { mut name, module, mut file, mut line, kind } = symbol;
    let module_name = module.as_deref().unwrap_or_default();
    let (kind, (role, code)) = match kind {
        SymbolKind::Native { is_executable } => {
            (FrameKind::Native, roles::classify(&name, module_name, is_executable))
        }
        SymbolKind::Inlined { is_executable } => {
            (FrameKind::Inlined, roles::classify(&name, module_name, is_executable))
        }
        SymbolKind::Python { is_installed } => {
            let code = if is_installed { CodeKind::Library } else { CodeKind::Program };
            (FrameKind::Python, (Role::Ordinary, code))
        }
        SymbolKind::Jit => (FrameKind::Jit, (Role::Ordinary, CodeKind::Program)),
    };
    if role == Role::MpiCall {
        // Drop the file and line, so that all the time in one MPI call from one place has the same
        // stack.
        name = roles::mpi_call(&name, module_name).unwrap_or(name);
        file = None;
        line = None;
    } else if role == Role::ThreadWait && name.starts_with(module_name) && name.contains("+0x") {
        // Distributions strip their OpenMP runtimes, and offsets in them would tell the user nothing.
        name = "[OpenMP runtime]".into();
    }
    NamedFrame { id: recorder.frame(Frame { name, module, file, line, kind, code }), role, code }
}

/// The activity that `frames` imply, whatever the thread's state.
fn implied_activity(frames: &[NamedFrame], has_mpi: bool) -> Option<Activity> {
    let is_mpi = |frame: &NamedFrame| {
        matches!(frame.role, Role::MpiCall | Role::MpiInternals)
            || has_mpi && frame.role == Role::MpiDependency
    };
    // Consider only the frames below the program's innermost one. A program may use one of MPI's
    // libraries, such as libevent, to call its own functions.
    let below_program = frames.iter().rev().take_while(|frame| frame.code != CodeKind::Program);
    let is_reading_clock = below_program.clone().any(|frame| frame.role == Role::Clock);
    if is_reading_clock {
        return None;
    }
    if below_program.clone().any(is_mpi) {
        return Some(Activity::Mpi);
    }
    if below_program.clone().any(|frame| frame.role == Role::GpuWait) {
        return Some(Activity::Gpu);
    }
    let caller = frames.iter().rev().find(|frame| frame.role != Role::CRuntime)?;
    (caller.role == Role::ThreadWait).then_some(Activity::Threads)
}

impl StackNamer {
    pub(super) fn new(recorder: &mut Recorder) -> Self {
        let [truncated, not_sampled, page_faults, kernel] =
            ["[truncated]", "[not sampled]", "[page faults]", "[kernel]"]
                .map(|name| label(recorder, name, FrameKind::Note, CodeKind::Runtime));
        let notes = Notes { truncated, not_sampled, page_faults, kernel };
        Self { unwinder: Unwinder::default(), notes, named: FxHashMap::default() }
    }

    /// Names `locations`, which go from the outermost in. Start-up frames are dropped, and so is
    /// everything inside an MPI call.
    pub(super) fn name(
        &mut self,
        recorder: &mut Recorder,
        command: FrameId,
        (locations, reached_root): (&[Location], bool),
        has_mpi: bool,
    ) -> NamedStack {
        if self.named.len() > MAX_CACHED_LOCATIONS {
            self.named.clear();
        }
        let mut all = Vec::with_capacity(locations.len() + 4);
        for &location in locations {
            let named = self.named.entry(location).or_insert_with(|| {
                let symbols = self.unwinder.resolve(location).into_iter();
                symbols.map(|symbol| name_frame(recorder, symbol)).collect()
            });
            all.extend_from_slice(named);
        }
        all.dedup_by(|inner, outer| inner.role == Role::ThreadWait && inner.id == outer.id);
        let c_functions = all.iter().rev().take_while(|frame| frame.code == CodeKind::Runtime);
        let c_functions = c_functions.take(4).map(|frame| frame.id).collect();
        let call = all.iter().position(|frame| frame.role == Role::MpiCall);
        all.truncate(call.map_or(all.len(), |call| call + 1));
        // Drop everything up to the last start-up frame among the first four. The very first frame
        // may not be recognised, since a stripped executable's `_start` has no name.
        let start_up = all.iter().take(4).rposition(|frame| frame.role == Role::StartUp);
        let start_up = start_up.map_or(0, |last| last + 1);
        let unnamed = all[start_up..].iter().take_while(|frame| frame.role == Role::CRuntime);
        let skipped = if reached_root { start_up + unnamed.count() } else { start_up };
        let kept = &all[skipped.min(all.len().saturating_sub(1))..];
        let truncated = (!reached_root && start_up == 0).then_some(self.notes.truncated);
        let ids = kept.iter().map(|frame| frame.id);
        NamedStack {
            frames: [command].into_iter().chain(truncated).chain(ids).collect(),
            implied: implied_activity(kept, has_mpi),
            code: kept.last().map_or(CodeKind::Program, |frame| frame.code),
            c_functions,
            is_called_by_program: call.is_some()
                || kept.iter().any(|frame| frame.code == CodeKind::Program),
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_stack_through_cuda_is_a_wait_for_a_gpu() {
        let mut recorder = Recorder::new("n1".parse().unwrap(), Timestamp::UNIX_EPOCH, 1);
        for (function, module, expected) in [
            ("cudaDeviceSynchronize", "libcudart.so.12", Some(Activity::Gpu)),
            ("cudaDeviceSynchronize", "a.out", Some(Activity::Gpu)),
            ("libcuda.so.1+0x1234", "libcuda.so.1", Some(Activity::Gpu)),
            ("solve", "a.out", None),
        ] {
            let calls = [("main", "a.out"), (function, module), ("ioctl", "libc.so.6")];
            let frames = calls.map(|(name, module)| {
                let symbol = Symbol {
                    name: name.into(),
                    module: Some(module.into()),
                    file: None,
                    line: None,
                    kind: SymbolKind::Native { is_executable: module == "a.out" },
                };
                name_frame(&mut recorder, symbol)
            });
            assert_eq!(implied_activity(&frames, false), expected, "{function} in {module}");
        }
    }
}
