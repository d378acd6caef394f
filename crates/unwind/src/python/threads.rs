//! Finds the interpreter's state for a thread of the operating system.

use std::fs::File;
use std::io::IoSliceMut;
use std::time::{Duration, Instant};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::Status;
use rustc_hash::FxHashMap;

use super::layout::Layout;
use super::memory::{Fields, read, read_word};

/// A search looks at no more than this many interpreters and thread states.
pub(super) const MAX_STATES: usize = 4096;
/// The least time between searches of the thread states for a thread that is not in the evaluation
/// function, and so is probably not running Python.
pub(super) const SEARCH_INTERVAL: Duration = Duration::from_secs(1);
/// Where the C library keeps a thread's id in the structure that its `pthread_t` points to, for
/// glibc and then for musl. Python itself has the id only from 3.11 on.
const PTHREAD_TID_OFFSETS: [usize; 2] =
    if cfg!(target_arch = "aarch64") { [208, 32] } else { [720, 48] };
const TRIES_PER_CFRAME: usize = 16;
const MAX_ENTRY_FRAME_DISTANCE: u64 = 512;
const STATE_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Threads {
    /// Each thread's id as its own process sees it, which differs in a PID namespace.
    inner_tids: FxHashMap<i32, i32>,
    /// The states that had a frame at the last search, by their threads' inner ids.
    states: FxHashMap<i32, State>,
    searched_at: Option<Instant>,
}

#[derive(Clone, Copy)]
struct State {
    address: u64,
    pthread: u64,
}

/// An interpreter in a process.
#[derive(Clone, Copy)]
pub(super) struct Runtime {
    /// The address of `_PyRuntime`.
    pub address: u64,
    pub layout: Layout,
}

impl Threads {
    /// Returns the address of the thread's innermost Python frame, if it has one.
    pub(super) fn current_frame(
        &mut self,
        memory: &File,
        runtime: &Runtime,
        tid: i32,
        is_evaluating: bool,
        now: Instant,
    ) -> Option<u64> {
        if let Some(frame) = self.known_frame(memory, &runtime.layout, tid) {
            return Some(frame);
        }
        if !is_evaluating && self.searched_at.is_some_and(|at| now - at < SEARCH_INTERVAL) {
            return None;
        }
        self.searched_at = Some(now);
        self.states.clear();
        self.search(memory, runtime);
        self.known_frame(memory, &runtime.layout, tid)
    }

    fn inner_tid(&mut self, tid: i32) -> i32 {
        if self.inner_tids.len() > MAX_STATES {
            self.inner_tids.clear();
        }
        *self.inner_tids.entry(tid).or_insert_with(|| {
            let status = Status::from_file(format!("/proc/{tid}/status"));
            status.ok().and_then(|status| status.nspid?.pop()).unwrap_or(tid)
        })
    }

    fn known_frame(&mut self, memory: &File, layout: &Layout, tid: i32) -> Option<u64> {
        let inner_tid = self.inner_tid(tid);
        let state = self.states.get(&inner_tid)?;
        let mut buffer = [0; STATE_BYTES];
        let fields = read(memory, state.address, &mut buffer);
        if fields.word(layout.thread_pthread)? != state.pthread {
            return None;
        }
        confirmed_frame(tid, layout, state.address, fields)
            .or_else(|| innermost_frame(memory, layout, fields))
    }

    /// Walks every interpreter's list of thread states, and stops at anything unreadable.
    fn search(&mut self, memory: &File, runtime: &Runtime) -> Option<()> {
        let layout = &runtime.layout;
        let mut interpreter = read_word(memory, runtime.address, layout.runtime_interpreters)?;
        let mut address = 0;
        for _ in 0..MAX_STATES {
            if address == 0 {
                address = read_word(memory, interpreter, layout.interpreter_threads)?;
                interpreter = read_word(memory, interpreter, layout.interpreter_next)?;
                continue;
            }
            let mut buffer = [0; STATE_BYTES];
            let fields = read(memory, address, &mut buffer);
            let pthread = fields.word(layout.thread_pthread)?;
            // Skip states with no frame, since a new thread's state has its creator's ids until it
            // gets one. If a thread has states in two interpreters, the first one found wins: the
            // list starts with the newest interpreter, which is the inner one.
            if innermost_frame(memory, layout, fields).is_some() {
                for tid in possible_tids(memory, layout, fields, pthread) {
                    self.states.entry(tid).or_insert(State { address, pthread });
                }
            }
            address = fields.word(layout.thread_next)?;
        }
        Some(())
    }
}

fn innermost_frame(memory: &File, layout: &Layout, state: &[u8]) -> Option<u64> {
    let mut frame = state.word(layout.thread_frame)?;
    if let Some(offset) = layout.cframe_frame {
        frame = read_word(memory, frame, offset)?;
    }
    (frame != 0).then_some(frame)
}

/// Reads a thread's innermost frame in 3.11 and 3.12, where the state points to a `_PyCFrame`,
/// which points to the frame.
///
/// Between two separate reads, the thread could enter or leave a call from C, whose time would then
/// go to the caller. So this reads both pointers in one system call, and retries until the thread
/// is back in the `_PyCFrame` that `fields` names.
fn confirmed_frame(tid: i32, layout: &Layout, state: u64, fields: &[u8]) -> Option<u64> {
    let offset = layout.cframe_frame?;
    let cframe = fields.word(layout.thread_frame)?;
    let pointers = [(state, layout.thread_frame), (cframe, offset)].map(|(address, offset)| {
        RemoteIoVec { base: (address as usize).wrapping_add(offset), len: 8 }
    });
    for _ in 0..TRIES_PER_CFRAME {
        let mut words = [0; 16];
        process_vm_readv(Pid::from_raw(tid), &mut [IoSliceMut::new(&mut words)], &pointers).ok()?;
        let frame = words.word(8)?;
        // In 3.12, a `_PyCFrame` that has been left points to the entry frame beside it on the stack.
        let has_returned = frame == 0 || frame.abs_diff(cframe) < MAX_ENTRY_FRAME_DISTANCE;
        if words.word(0)? == cframe && !has_returned {
            return Some(frame);
        }
    }
    None
}

/// Returns the values that may be a state's thread id. Wrong ones are harmless, since they match no
/// thread. A value is wrong if it was read at the other C library's offset, or if it is Python's
/// own and a fork has made it stale.
fn possible_tids(
    memory: &File,
    layout: &Layout,
    state: &[u8],
    pthread: u64,
) -> impl Iterator<Item = i32> {
    let mut buffer = [0; 1024];
    let descriptor = read(memory, pthread, &mut buffer);
    let in_descriptor = PTHREAD_TID_OFFSETS.map(|offset| descriptor.int(offset));
    in_descriptor.into_iter().chain(layout.thread_tid.map(|offset| state.int(offset))).flatten()
}
