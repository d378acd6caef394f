//! A frame's place in the code, before and after it is named.

/// A place in the code, which is the same in all of a job's processes.
/// [`Unwinder::resolve`](crate::Unwinder::resolve) names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Location(pub(crate) LocationKind);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LocationKind {
    /// Native code, at an address in the module's file. For a caller's frame, the address lies
    /// within the call instruction.
    Native {
        module: ModuleId,
        address: u64,
    },
    /// Code that was compiled at run time, with its name if a perf map has one.
    Jit(Option<JitName>),
    Python(PythonLine),
    /// An address at which the process had no code by the time that it was looked up.
    Unknown,
    /// The return from a signal handler to the interrupted code.
    Signal,
    /// The middle of a very deep stack.
    Omitted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ModuleId(pub(crate) u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct JitName(pub(crate) u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PythonLine {
    pub(crate) function: u32,
    /// The line's number, or zero if it is unknown.
    pub(crate) number: u32,
}

/// A named frame. Its text comes from the job, and may hold any characters.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Symbol {
    pub name: String,
    /// The file name of the executable or library, or the top-level Python package.
    pub module: Option<String>,
    /// The source file.
    pub file: Option<String>,
    pub line: Option<u32>,
    pub kind: SymbolKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SymbolKind {
    Native {
        is_executable: bool,
    },
    Inlined {
        is_executable: bool,
    },
    /// A Python function. Its code counts as installed if it is in the standard library or in
    /// `site-packages`.
    Python {
        is_installed: bool,
    },
    Jit,
}

impl Symbol {
    /// A symbol that belongs to no module.
    pub(crate) fn bare(name: &str, kind: SymbolKind) -> Self {
        Self { name: name.to_owned(), module: None, file: None, line: None, kind }
    }
}
