//! A running collector for unit tests.

use std::sync::Arc;

use anthill_protocol::{Name, Revision};
use anthill_test_support::futures::alongside;
use anthill_transport::link::Endpoint;
use anthill_transport::tls::authority::Authority;
use anthill_transport::tls::credentials::Credentials;
use tempfile::TempDir;

use crate::cluster::data_dir;
use crate::slurm::SlurmConfig;
use crate::{Bridge, BridgeConfig};

/// A cluster's only collector, which is the leader and has no clients. It looks for Slurm's commands in `dir`.
pub(crate) struct LoneLeader {
    pub(crate) bridge: Arc<Bridge>,
    pub(crate) dir: TempDir,
}

impl LoneLeader {
    pub(crate) async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let name: Name = "c1".parse().unwrap();
        let authority = Authority::generate(name.clone()).unwrap();
        let reachable_at = ("127.0.0.1:1".parse().unwrap(), String::new());
        data_dir::bootstrap(dir.path(), &authority, &name, reachable_at).unwrap();
        let credentials = Credentials::load(dir.path()).unwrap().unwrap();
        let endpoint = Endpoint::bind(credentials, "127.0.0.1:0".parse().unwrap()).unwrap();
        let config = BridgeConfig {
            dir: dir.path().into(),
            owner_uid: 0,
            disk_budget_bytes: None,
            url: None,
            pages_port: 0,
            plugins: Vec::new(),
            slurm: SlurmConfig { commands: Some(dir.path().into()), interval: None },
            static_membership: None,
        };
        let lone = Self { bridge: Bridge::start(config, endpoint).await.unwrap(), dir };
        lone.leading(lone.bridge.consensus.catch_up()).await.unwrap();
        lone
    }

    /// Runs `work` while keeping the leader lease up to date.
    pub(crate) async fn leading<T>(&self, work: impl Future<Output = T>) -> T {
        alongside(self.bridge.consensus.run(), work).await
    }

    pub(crate) fn applied(&self) -> Revision {
        self.bridge.consensus.applied().unwrap()
    }
}
