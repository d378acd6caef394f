//! Records, merges and queries a job's sampled call stacks. This crate is internal to Anthill.
