//! Makes a new certificate authority, and spreads its key among the collectors.
//!
//! One collector saves the new authority in a file, and commits only its certificate. From that
//! entry on, every collector refuses an old certificate unless it is for a machine's recorded key.
//! The others then fetch the private key over connections that have passed that check, so the
//! holder of the old key never sees it, whether on the network or in a copy of the log.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_consensus::raft::Consensus;
use anthill_consensus::state::Command;
use anthill_consensus::state::keys::KeyCommand;
use anthill_consensus::state::settings_change::SettingsCommand;
use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::{CallError, Mesh, Service};
use anthill_transport::tls::authority::Authority;
use anthill_transport::tls::leaf::LeafCertificate;
use bytes::Bytes;
use tokio::sync::Mutex;

use super::data_dir;
use crate::auth::keyring::Keyring;
use crate::error::BridgeError;

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct KeyRotator {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) keyring: Arc<Keyring>,
    /// The collector's directory. The lock is held while its authority's files may change.
    pub(crate) dir: Mutex<PathBuf>,
}

impl KeyRotator {
    /// Begins a rotation. It replaces one that is in progress, which is also how to recover if the
    /// collector that had that rotation's key was lost.
    pub(crate) async fn begin(&self, action: AdminAction) -> Result<(), ApiError> {
        let failed = |error: BridgeError| ApiError::Invalid(error.to_string());
        let after = self.mesh.settings().keys.rotation_revision();
        // The new authority must be endorsed by the latest one, if any collector has that.
        if !self.adopt_new_authority().await.map_err(failed)? {
            let why = "this collector is still switching to the last new keys; try again";
            return Err(ApiError::Invalid(why.into()));
        }
        let dir = self.dir.lock().await;
        let path = dir.clone();
        let held = self.keyring.held();
        let next = run_blocking(move || data_dir::next_authority(&path, &held)).await;
        let authority = next.map_err(failed)?.certificate().clone();
        let command = SettingsCommand::Keys(KeyCommand::Begin { authority, after });
        self.consensus.propose(Command::Settings(command), Some(action)).await.map(drop)
    }

    /// Answers a peer that asks for the latest rotation's authority. The peer is checked here, with
    /// the same settings, because its connection may be from before the rotation and not closed yet.
    pub(crate) fn share(&self, peer: &LeafCertificate) -> Result<Vec<u8>, CallError> {
        let held = self.keyring.held();
        let settings = self.mesh.settings();
        let rotation = settings.keys.rotation.as_ref();
        let is_latest = rotation.is_some_and(|rotation| rotation.authority == held.certificate());
        if !is_latest || !peer.is_trusted(&settings) {
            return Err(CallError::Failed("there are no new keys to share".into()));
        }
        Ok(codec::encode(&*held))
    }

    async fn fetch(&self, certificate: &Bytes) -> Option<Authority> {
        for peer in self.mesh.reachable() {
            if let Ok(answer) = self.mesh.call(&peer, Service::Authority, Bytes::new()).await
                && let Ok(authority) = codec::decode::<Authority>(&answer)
                && authority.has_key_of(certificate)
            {
                return Some(authority);
            }
        }
        None
    }

    /// Switches to the authority that the settings name, if this collector or a peer has its key.
    /// Returns false if the key was found but cannot be saved yet.
    async fn adopt_new_authority(&self) -> Result<bool, BridgeError> {
        let dir = self.dir.lock().await;
        let rotation = self.mesh.settings().keys.rotation.clone();
        let Some(wanted) = rotation.map(|rotation| rotation.authority) else { return Ok(true) };
        if wanted == self.keyring.held().certificate() {
            return Ok(true);
        }
        let path = dir.clone();
        let own = run_blocking(move || data_dir::proposed_authority(&path)).await;
        let found = match own.filter(|own| own.has_key_of(&wanted)) {
            Some(own) => Some(own),
            None => self.fetch(&wanted).await,
        };
        let Some(authority) = found.map(Arc::new) else { return Ok(true) };
        let path = dir.clone();
        let to_save = authority.clone();
        let is_saved = run_blocking(move || data_dir::replace_authority(&path, &to_save)).await?;
        if is_saved {
            tracing::info!("switched to the cluster's new keys");
            self.keyring.replace(authority);
        }
        Ok(is_saved)
    }

    pub(crate) async fn follow_rotations(&self) -> Infallible {
        let mut settings = self.consensus.settings();
        loop {
            settings.mark_unchanged();
            if self.keyring.current().is_ok() {
                let _ = settings.changed().await;
            } else if let Err(error) = self.adopt_new_authority().await {
                tracing::warn!(%error, "cannot save the cluster's new keys");
                tokio::time::sleep(20 * RETRY_INTERVAL).await;
            } else {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }
}
