//! Tells from a stack why a thread waits for other threads.

use anthill_protocol::job::stacks::{Frame, FrameKind};

/// Why a thread waits for other threads. A stack's kind is the greatest of its frames' kinds, in
/// the order listed here.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WaitKind {
    /// A lock or condition variable, on which both a contending thread and an idle pool wait.
    Lock,
    /// The thread waits until others have done the work.
    Join,
    /// The thread is one of a team that shares the work, and has finished its part.
    Barrier,
}

fn has_prefix(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

/// Whether a native function is part of an OpenMP runtime, which may be linked statically.
pub fn is_openmp_runtime(function: &str, module: &str) -> bool {
    has_prefix(module, &["libgomp", "libomp.", "libomp-", "libiomp", "libnvomp"])
        || has_prefix(function, &["gomp_", "GOMP_", "__kmp", "kmp_"])
}

impl WaitKind {
    pub(crate) fn of(frame: &Frame) -> Self {
        let name = frame.name.as_str();
        if frame.kind == FrameKind::Python {
            let is_threading =
                frame.file.as_ref().is_some_and(|file| file.ends_with("/threading.py"));
            let is_join = is_threading && ["join", "wait"].contains(&name);
            return if is_join { Self::Join } else { Self::Lock };
        }
        let module = frame.module.as_deref().unwrap_or_default();
        let name = name.trim_start_matches('_');
        if is_openmp_runtime(&frame.name, module) || name.starts_with("pthread_barrier_wait") {
            Self::Barrier
        } else if has_prefix(name, &["pthread_join", "pthread_clockjoin", "pthread_timedjoin"])
            || name.ends_with("::join")
        {
            Self::Join
        } else {
            Self::Lock
        }
    }
}
