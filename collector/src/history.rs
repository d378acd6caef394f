//! Constructs a collector's services, and runs their background tasks.

use std::convert::Infallible;
use std::sync::Arc;

use anthill_plugins::LocalPlugins;
use anthill_transport::mesh::Mesh;
use tokio::task::JoinSet;

use crate::error::HistoryError;
use crate::ingest::Ingestor;
use crate::maintenance::{Maintenance, SCHEDULE};
use crate::profile::Profiles;
use crate::profile::stacks::StackProfiles;
use crate::promql::PromqlEngine;
use crate::query::QueryEngine;
use crate::records::Records;
use crate::remote_write::RemoteWriter;
use crate::replication::Replicas;
use crate::replication::repair::{RepairKind, Repairer};
use crate::storage::store::Store;
use crate::usage::UsageReporter;

#[derive(Default)]
pub struct Config {
    /// The most disk space that history may use. The default is four fifths of its file system.
    pub disk_budget_bytes: Option<u64>,
    /// Whether all the nodes are on one machine, as in a local cluster.
    pub is_one_machine: bool,
}

/// Handles to a collector's services. Code that needs a service clones its handle.
pub struct History {
    pub store: Arc<Store>,
    pub mesh: Arc<Mesh>,
    pub replicas: Arc<Replicas>,
    pub ingestor: Arc<Ingestor>,
    pub records: Arc<Records>,
    pub queries: Arc<QueryEngine>,
    pub promql: Arc<PromqlEngine>,
    pub profiles: Arc<Profiles>,
    pub usage: Arc<UsageReporter>,
    pub remote_writer: Arc<RemoteWriter>,
    pub repairer: Arc<Repairer>,
    maintenance: Arc<Maintenance>,
}

/// Gives a task that never ends the same type as one that can fail.
async fn forever(task: impl Future<Output = Infallible>) -> HistoryError {
    match task.await {}
}

impl History {
    pub fn new(store: Store, mesh: Arc<Mesh>, config: Config) -> Self {
        let store = Arc::new(store);
        let replicas = Arc::new(Replicas { store: store.clone(), mesh: mesh.clone() });
        let records = Arc::new(Records {
            store: store.clone(),
            mesh: mesh.clone(),
            replicas: replicas.clone(),
        });
        let queries = Arc::new(QueryEngine {
            mesh: mesh.clone(),
            replicas: replicas.clone(),
            records: records.clone(),
        });
        let promql = Arc::new(PromqlEngine::new(store.clone(), queries.clone()));
        let profiles = Arc::new(Profiles {
            store: store.clone(),
            mesh: mesh.clone(),
            replicas: replicas.clone(),
            records: records.clone(),
            queries: queries.clone(),
            stacks: Arc::new(StackProfiles::new(records.clone(), queries.clone())),
            is_one_machine: config.is_one_machine,
            summary_cache: Default::default(),
            findings: Default::default(),
        });
        let usage = Arc::new(UsageReporter {
            store: store.clone(),
            mesh: mesh.clone(),
            replicas: replicas.clone(),
            records: records.clone(),
            queries: queries.clone(),
            profiles: profiles.clone(),
            edge_cache: Default::default(),
            has_scanned: Default::default(),
        });
        let remote_writer = Arc::new(RemoteWriter {
            store: store.clone(),
            mesh: mesh.clone(),
            replicas: replicas.clone(),
            queries: queries.clone(),
        });
        let repairer = Arc::new(Repairer {
            store: store.clone(),
            mesh: mesh.clone(),
            replicas: replicas.clone(),
            rounds: Default::default(),
        });
        let maintenance = Arc::new(Maintenance {
            store: store.clone(),
            mesh: mesh.clone(),
            replicas: replicas.clone(),
            repairer: repairer.clone(),
            profiles: profiles.clone(),
            usage: usage.clone(),
            promql: promql.clone(),
            disk_budget_bytes: config.disk_budget_bytes,
        });

        let ingestor = Arc::new(Ingestor::new(store.clone(), mesh.clone(), replicas.clone()));
        Self {
            store,
            mesh,
            replicas,
            ingestor,
            records,
            queries,
            promql,
            profiles,
            usage,
            remote_writer,
            repairer,
            maintenance,
        }
    }

    /// Runs each background loop in its own task, until this future is dropped. Propagates a task's
    /// panic. Returns only if the catalog fails, because sled recovers only by being reopened.
    pub async fn run(&self, plugins: Arc<LocalPlugins>) -> HistoryError {
        let mut tasks = JoinSet::new();
        let mesh = self.mesh.clone();
        tasks.spawn(forever(async move { mesh.run().await }));
        tasks.spawn(forever(self.ingestor.clone().write_queued_frames()));
        tasks.spawn(forever(self.ingestor.clone().forward()));
        tasks.spawn(forever(self.repairer.clone().run(RepairKind::Samples)));
        tasks.spawn(forever(self.repairer.clone().run(RepairKind::Journal)));
        tasks.spawn(forever(self.repairer.clone().run_for_checkpoints()));
        tasks.spawn(forever(self.remote_writer.clone().run(plugins)));
        tasks.spawn(self.maintenance.clone().watch_disk());
        for entry in SCHEDULE {
            tasks.spawn(forever(self.maintenance.clone().repeat(entry)));
        }
        match tasks.join_next().await {
            Some(Ok(failure)) => failure,
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down and will drop this future.
            _ => std::future::pending().await,
        }
    }
}
