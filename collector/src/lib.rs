//! The collector, which stores history and replicates it to its peers. This crate is internal to
//! Anthill.
//!
//! Start with [`History`], which constructs the services and runs their tasks. From the lowest
//! layer up:
//!
//! - `encoding`: compresses a chunk's columns into blocks.
//! - `storage`: one collector's [`Store`]. Samples are logged and then sealed into segments, job
//!   records and alerts go to the journal, and a sled catalog indexes both and can be rebuilt.
//! - `replication`: [`Replicas`] calls other collectors' stores, for repair and backups too.
//! - `records`: [`Records`] stores and finds job records, job blobs, alerts and admin actions.
//! - `ingest`: [`Ingestor`] receives agents' frames, forwards them to peers and acknowledges them.
//! - `query`: [`QueryEngine`] gathers samples from all collectors and turns them into series.
//! - `promql`: [`PromqlEngine`] runs PromQL over the samples and the job records.
//! - `remote_write`: [`RemoteWriter`] sends samples to Prometheus-compatible receivers.
//! - `profile`: [`Profiles`] makes job summaries, analyses, findings and assessments, and merges call stacks.
//! - `usage`: [`UsageReporter`] computes usage statistics.
//! - `maintenance`: the periodic tasks, such as sealing, rollups, retention, the expiry of call
//!   stacks, and scrubbing.

mod encoding;
mod error;
mod history;
mod ingest;
mod maintenance;
mod parallel;
mod profile;
mod promql;
mod query;
mod records;
mod remote_write;
mod replication;
mod storage;
#[cfg(test)]
mod tests;
mod usage;

pub use error::HistoryError;
pub use history::{Config, History};
pub use ingest::{IngestError, Ingestor};
pub use profile::stacks::{JobStacks, NodeAnswers, Patience, StackError, StackProfiles};
pub use profile::summary::is_wide;
pub use profile::{ProfileInput, Profiles};
pub use promql::{ClusterFacts, NodeOffer, PromqlEngine};
pub use query::QueryEngine;
pub use query::latest::KeyLayouts;
pub use records::Records;
pub use records::job_blobs::truncated_script;
pub use records::owners::look_up_uid;
pub use records::stack_profiles::FinalStacks;
pub use remote_write::RemoteWriter;
pub use replication::Replicas;
pub use replication::backup_stream::BackupPiece;
pub use replication::repair::Repairer;
pub use storage::assessment::{AssessedFinding, Assessment, CodeUse};
pub use storage::availability::{Availability, Maintenance, NodeStatus, StatusChange};
pub use storage::store::Store;
pub use usage::{LiveUsage, UsageReporter};
