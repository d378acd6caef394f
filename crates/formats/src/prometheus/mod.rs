//! Prometheus's text format, which sensors and jobs write and which Prometheus scrapes.

pub mod parse;
pub mod write;
