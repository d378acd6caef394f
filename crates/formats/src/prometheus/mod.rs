//! Prometheus's text format, which sensors and jobs write and which Prometheus scrapes, and the
//! JSON of its HTTP API.

pub mod api;
pub mod figures;
pub mod parse;
pub mod write;
