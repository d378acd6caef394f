//! Turns a thread's registers and memory into a named call stack. This crate is internal to Anthill.
