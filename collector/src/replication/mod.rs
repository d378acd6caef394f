//! Calls between collectors' stores, and what is built directly on them: repair, backups, and an
//! agreed time for retention.

pub(crate) mod backup_stream;
pub(crate) mod peer_rpc;
pub(crate) mod repair;
mod retention_clock;

use std::sync::Arc;

use anthill_transport::mesh::Mesh;

use crate::storage::store::Store;

/// The cluster's copies of history: this collector's store, and its peers' through the mesh.
pub struct Replicas {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
}
