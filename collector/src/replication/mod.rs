//! Calls between collectors' stores, and what is built directly on them: repair, backups, and an
//! agreed time for retention.

pub(crate) mod backup_stream;
mod checkpoints;
pub(crate) mod peer_rpc;
pub(crate) mod repair;
mod retention_clock;

use std::sync::Arc;

use anthill_protocol::Name;
use anthill_transport::mesh::Mesh;

use crate::storage::store::Store;

/// The cluster's copies of history: this collector's store, and its peers' through the mesh.
pub struct Replicas {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
}

impl Replicas {
    /// Whether this collector is the first of the node's replicas that is alive, and so does the
    /// work that only one should do.
    pub(crate) fn is_responsible_for(&self, node: &Name) -> bool {
        let settings = self.mesh.settings();
        let first = settings.replicas(node).into_iter().find(|it| self.mesh.is_alive(it));
        first == Some(self.mesh.own_name())
    }

    pub(crate) fn reaches_all(&self) -> bool {
        self.mesh.reachable().len() + 1 >= self.mesh.settings().collectors.len()
    }
}
