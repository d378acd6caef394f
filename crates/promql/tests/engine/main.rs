//! Tests of the engine through its public interface.

#![allow(clippy::unwrap_used)]

mod fuzz;
mod language;
mod limits;
mod notation;
mod promqltest;
mod rollups;
mod script;
mod storage;
