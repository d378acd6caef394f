//! This collector's place in the cluster: what it tells its agents of that, and when it has none.

use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::Standing;
use quinn::SendStream;
use tokio::time::{sleep, timeout};

use crate::{Bridge, BridgeError, folder};

const STANDING_EVERY: Duration = Duration::from_millis(250);

impl Bridge {
    pub(crate) async fn tell_standing(&self, mut stream: SendStream) -> Result<(), LinkError> {
        let mut changes = self.standing.subscribe();
        loop {
            let standing = changes.borrow_and_update().clone();
            link::send(&mut stream, &standing).await?;
            changes.changed().await.map_err(std::io::Error::other)?;
        }
    }

    pub(crate) async fn keep_standing(&self) -> Infallible {
        let mut leaders = self.decisions.leaders();
        loop {
            let settings = self.settings();
            let now = Standing {
                roster: settings.roster(),
                certificate_lifetime_seconds: settings.policy.certificate_lifetime_seconds,
                stores_samples: self.history.problem().is_none(),
                has_quorum: leaders.borrow_and_update().is_some() && self.decisions.is_current(),
                reactions: settings.reactions.only(true),
            };
            self.standing.send_if_modified(|told| std::mem::replace(told, now.clone()) != now);
            let _ = timeout(STANDING_EVERY, leaders.changed()).await;
        }
    }

    /// Completes when a peer refuses us: we have left, been replaced, or been left behind by a
    /// recovery. The decision that says so also shuts us out, so as a rule this is how we hear.
    pub(crate) async fn await_dismissal(&self) -> BridgeError {
        while !self.mesh().is_shut_out() {
            sleep(STANDING_EVERY).await;
        }
        BridgeError::Removed(self.us().clone())
    }

    /// Keeps the newest settings in a file, from which a collector finds its peers even if it has
    /// lost its log. Completes when they no longer include us.
    pub(crate) async fn follow_settings(&self) -> BridgeError {
        let mut changes = self.decisions.settings();
        loop {
            let (settings, dir) = (changes.borrow_and_update().clone(), self.config.dir.clone());
            let is_removed = !settings.admits(self.endpoint.identity());
            if let Err(error) = off_thread(move || folder::keep_settings(&dir, &settings)).await {
                tracing::warn!(%error, "cannot save the settings");
                changes.mark_changed();
                sleep(Duration::from_secs(5)).await;
            }
            if is_removed {
                return BridgeError::Removed(self.us().clone());
            }
            let _ = changes.changed().await;
        }
    }
}
