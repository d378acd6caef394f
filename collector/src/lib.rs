//! The collector, which keeps history and shares it with its peers. Internal to Anthill.
//!
//! Frames arrive through `ingest`, and `forward` copies them to their homes over the [`Mesh`].
//! `repair` pulls whatever that missed. In the `store`, `samples` logs frames and seals them into
//! `segment` files of column `block`s on a `shelf`, and job records go to the `journal`; the sled
//! `catalog` indexes both, and can be rebuilt from them. `retention` turns old samples into
//! `rollup`s. `query` and `summary` read what `gather` finds on all the collectors, and `profile`
//! adds a job's `papers` to that. Searches and `usage` go through the `roll` of jobs.
//!
//! Reactions and the `exposition` for Prometheus read the `latest` samples, and `remote_write` passes
//! them on. `alerts` are in the journal too, and `replay` shows a reaction the past.
//!
//! Start with [`History`].

mod alerts;
mod analysis;
mod archive;
mod block;
mod calls;
mod catalog;
pub mod clustercockpit;
mod columns;
mod deltas;
mod exposition;
mod forward;
mod gamma;
mod gather;
mod heads;
mod imported;
mod ingest;
mod journal;
mod latest;
mod live;
mod log;
mod losses;
mod mesh;
mod misweighted;
#[cfg(test)]
#[path = "../../tests/fuzz/mutation.rs"]
mod mutation;
mod others_writes;
mod owners;
mod papers;
mod profile;
mod query;
mod rates;
mod records;
mod remote_write;
mod repair;
mod replay;
mod retention;
mod roll;
mod rollup;
mod samples;
mod segment;
mod shelf;
mod sketcher;
mod space;
mod spread;
mod store;
mod summary;
#[cfg(test)]
mod tests;
mod upkeep;
mod usage;

use std::sync::Arc;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::disk::FileError;
use anthill_protocol::request::Refusal;
use parking_lot::Mutex;

pub use archive::Piece;
pub use exposition::Exposition;
pub use latest::Layouts;
pub use live::{Live, Sighting};
pub use mesh::{CallError, Mesh, Report, Service, Vote};
pub use owners::look_up_uid;
pub use papers::shown_script;
pub use profile::Subject;
pub use space::has_room;
pub use store::Store;
pub use summary::is_wide;
pub use usage::Present;

use crate::ingest::Ingest;
use crate::remote_write::Outlets;
use crate::repair::Rounds;
use crate::summary::Settled;

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the catalog failed: {0}")]
    Catalog(#[from] sled::Error),
    #[error("the catalog is damaged, and will be rebuilt if its folder is deleted: {0}")]
    CatalogValue(#[from] anthill_protocol::codec::DecodeError),
    #[error("{0}")]
    Full(String),
    #[error(transparent)]
    Peer(#[from] CallError),
}

impl From<HistoryError> for Refusal {
    fn from(error: HistoryError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

type Result<T, E = HistoryError> = std::result::Result<T, E>;

#[derive(Default)]
pub struct Config {
    /// Without one, history may take four fifths of its file system.
    pub disk_budget_bytes: Option<u64>,
    /// Whether all the nodes are, as in a local cluster.
    pub is_one_machine: bool,
}

pub struct History {
    config: Config,
    store: Arc<Store>,
    mesh: Arc<Mesh>,
    ingest: Ingest,
    rounds: Rounds,
    settled: Settled,
    pub outlets: Outlets,
    findings: Mutex<Option<profile::Compiled>>,
}

impl History {
    pub fn new(store: Store, mesh: Arc<Mesh>, config: Config) -> Arc<Self> {
        let (ingest, rounds, settled, outlets, findings) = Default::default();
        Arc::new(Self {
            config,
            store: store.into(),
            mesh,
            ingest,
            rounds,
            settled,
            outlets,
            findings,
        })
    }

    pub fn mesh(&self) -> &Arc<Mesh> {
        &self.mesh
    }

    pub fn live(&self) -> &Live {
        self.mesh.live()
    }

    /// Why samples cannot be stored at the moment, if they cannot.
    pub fn problem(&self) -> Option<String> {
        self.store.space.problem()
    }

    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store.clone();
        off_thread(move || work(&store)).await
    }

    /// Takes in, copies, repairs and expires history. Returns only if the catalog has failed,
    /// which sled gets over only by being opened again.
    pub async fn run(self: &Arc<Self>) -> HistoryError {
        let history = self.clone();
        let forward = move |peer| {
            let history = history.clone();
            async move { history.forward_to(&peer).await }
        };
        tokio::select! {
            never = self.mesh.run() => match never {},
            never = self.write_arrivals() => match never {},
            never = self.mesh.for_each_peer(forward) => match never {},
            never = self.repair() => match never {},
            failure = self.keep_up() => failure,
        }
    }

    pub fn close(&self) -> Result<()> {
        self.store.close()
    }
}
