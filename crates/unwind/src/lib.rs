//! Turns a thread's registers and memory into a named call stack. This crate is internal to Anthill.
//! Start reading at [`Unwinder`].
//!
//! Everything that is read here is under the job's control, so it must run as the job's user.
//!
//! - `walk` finds each frame's caller.
//! - `python` reads Python frames, and merges them into the native stack.
//! - `process` knows which code is at each address of a process.
//! - `modules` holds the executables and libraries, which all of a job's processes share.
//! - `cfi`, `symbols` and `dwarf` read a module's unwinding rules, function names and source lines.
//! - `elf` reads a module's bytes, from its file or else from the process.
//! - `arch` knows the registers and instructions of x86-64 and aarch64.
//! - `ptrace` takes samples of running threads where `perf_event_open` is forbidden.

mod arch;
mod cfi;
mod dwarf;
mod elf;
mod files;
mod location;
mod modules;
mod process;
mod ptrace;
mod python;
mod symbols;
#[cfg(test)]
mod tests;
mod unwinder;
mod walk;

pub use arch::Registers;
pub use location::{Location, Symbol, SymbolKind};
pub use ptrace::{Interrupted, Interrupter};
pub use unwinder::{Target, Unwinder, Unwound};
