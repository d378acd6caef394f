//! Reads and writes other programs' file formats. This crate does no I/O, and is internal to
//! Anthill. Its folders do not depend on each other.
//!
//! - `clustercockpit`: converts jobs to and from ClusterCockpit's job archive.
//! - `export`: writes CSV, Parquet, the Standard Workload Format, iCalendar, and call stacks for
//!   other profilers.
//! - `prometheus`: parses and writes Prometheus's text format.

pub mod clustercockpit;
pub mod export;
pub mod prometheus;
