//! The collector, which stores history and replicates it to its peers. This crate is internal to
//! Anthill.
//!
//! From the lowest layer up:
//!
//! - `encoding`: compresses a chunk's columns into blocks.
//! - `storage`: the files on disk. Samples are logged and then sealed into segments, job records
//!   and alerts go to the journal, and a sled catalog indexes both and can be rebuilt from them.
//! - `replication`: calls between collectors, forwarding, repair and backups.
//! - `ingest`: receives agents' frames and acknowledges them.
//! - `query`: gathers samples from all collectors and turns them into series.
//! - `profile`: job summaries, analyses and findings.
//! - `usage`: usage statistics.
//! - `remote_write`: sends samples to Prometheus-compatible receivers.
//! - `maintenance`: sealing, rollups and retention.
//!
//! Start with [`History`].

mod encoding;
mod ingest;
mod maintenance;
mod profile;
mod query;
mod remote_write;
mod replication;
mod storage;
#[cfg(test)]
mod tests;
mod usage;

use std::sync::Arc;

use anthill_protocol::encoding::disk::FileError;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::live::LiveNodes;
use anthill_transport::mesh::{CallError, Mesh};
use parking_lot::Mutex;

use ingest::Ingest;
use profile::summary::SummaryCache;
use remote_write::RemoteWriters;
use replication::repair::RepairState;

pub use profile::ProfileInput;
pub use profile::summary::is_wide;
pub use replication::backup_stream::BackupPiece;
pub use replication::job_blobs::truncated_script;
pub use replication::owners::look_up_uid;
pub use storage::latest::KeyLayouts;
pub use storage::store::Store;
pub use usage::LiveUsage;

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the catalog failed: {0}")]
    Catalog(#[from] sled::Error),
    #[error("the catalog is damaged, and will be rebuilt if its directory is deleted: {0}")]
    CatalogValue(#[from] anthill_protocol::encoding::codec::DecodeError),
    #[error("{0}")]
    Full(String),
    #[error(transparent)]
    Peer(#[from] CallError),
}

impl From<HistoryError> for ApiError {
    fn from(error: HistoryError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

type Result<T, E = HistoryError> = std::result::Result<T, E>;

#[derive(Default)]
pub struct Config {
    /// The most disk space that history may use. The default is four fifths of its file system.
    pub disk_budget_bytes: Option<u64>,
    /// Whether all the nodes are on one machine, as in a local cluster.
    pub is_one_machine: bool,
}

/// A collector's history service: ingest, storage, replication and queries.
pub struct History {
    config: Config,
    store: Arc<Store>,
    mesh: Arc<Mesh>,
    ingest: Ingest,
    repair_state: RepairState,
    summary_cache: SummaryCache,
    pub remote_writers: RemoteWriters,
    findings: Mutex<Option<profile::CompiledFindings>>,
}

impl History {
    pub fn new(store: Store, mesh: Arc<Mesh>, config: Config) -> Arc<Self> {
        let (ingest, repair_state, summary_cache, remote_writers, findings) = Default::default();
        Arc::new(Self {
            config,
            store: store.into(),
            mesh,
            ingest,
            repair_state,
            summary_cache,
            remote_writers,
            findings,
        })
    }

    pub fn mesh(&self) -> &Arc<Mesh> {
        &self.mesh
    }

    pub fn live(&self) -> &LiveNodes {
        self.mesh.live()
    }

    /// Why samples cannot be stored at the moment, or `None` if they can.
    pub fn problem(&self) -> Option<String> {
        self.store.disk_guard.problem()
    }

    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store.clone();
        run_blocking(move || work(&store)).await
    }

    /// Runs ingest, forwarding, repair and maintenance. Returns only if the catalog fails, because
    /// sled recovers only by being reopened.
    pub async fn run(self: &Arc<Self>) -> HistoryError {
        let history = self.clone();
        let forward = move |peer| {
            let history = history.clone();
            async move { history.forward_to(&peer).await }
        };
        tokio::select! {
            never = self.mesh.run() => match never {},
            never = self.write_queued_frames() => match never {},
            never = self.mesh.for_each_peer(forward) => match never {},
            never = self.repair() => match never {},
            failure = self.run_maintenance() => failure,
        }
    }

    pub fn close(&self) -> Result<()> {
        self.store.close()
    }
}
