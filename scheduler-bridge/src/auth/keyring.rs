//! The certificate authority that this collector holds, which a rotation replaces while it runs.

use std::sync::Arc;

use anthill_protocol::config::settings::Settings;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::tls::authority::Authority;
use tokio::sync::watch;

pub(crate) struct Keyring {
    held: watch::Sender<Arc<Authority>>,
    settings: watch::Receiver<Arc<Settings>>,
}

impl Keyring {
    pub(crate) fn new(authority: Authority, settings: watch::Receiver<Arc<Settings>>) -> Self {
        Self { held: watch::Sender::new(authority.into()), settings }
    }

    /// Returns the authority even if it has been replaced, so do not trust what it has signed.
    pub(crate) fn held(&self) -> Arc<Authority> {
        self.held.borrow().clone()
    }

    /// Returns the cluster's authority, or an error if it has been replaced by one whose key has
    /// not reached this collector.
    pub(crate) fn current(&self) -> Result<Arc<Authority>, ApiError> {
        let held = self.held();
        match &self.settings.borrow().keys.rotation {
            Some(rotation) if rotation.authority != held.certificate() => Err(ApiError::NotNow(
                "this collector has not received the cluster's new keys yet; see `anthill keys`"
                    .into(),
            )),
            _ => Ok(held),
        }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Authority>> {
        self.held.subscribe()
    }

    pub(crate) fn replace(&self, authority: Arc<Authority>) {
        self.held.send_replace(authority);
    }
}
