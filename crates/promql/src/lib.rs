//! The evaluation of PromQL. This crate does no I/O and reads no clock.
