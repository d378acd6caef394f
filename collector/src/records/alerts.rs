//! Stores and lists alerts with their actions. Every collector keeps them in its journal.

use std::time::Duration;

use anthill_protocol::alert::{
    ActionOutcome, Alert, AlertAction, AlertFilter, JOB_ENDED, WEEKLY_DIGEST,
};
use anthill_protocol::api::listing::AlertCursor;
use anthill_protocol::job::attempt_profile::{TimelineEvent, TimelineEventKind};
use anthill_protocol::{JobId, RandomId};
use futures_util::future::join_all;

use super::Records;
use crate::error::Result;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::entry::JournalEntry;

/// How long to wait for each peer. A slower peer gets the alerts through repair.
const PEER_TIMEOUT: Duration = Duration::from_millis(500);

impl Records {
    /// Stores alerts here and sends them to every peer, so that a collector that takes over does
    /// not repeat their actions.
    pub async fn store_alerts(&self, alerts: Vec<Alert>) -> Result<()> {
        let call = PeerCall::Record(
            alerts.into_iter().map(|alert| JournalEntry::Alert(alert.into())).collect(),
        );
        let peers = self.mesh.reachable();
        let theirs = join_all(peers.iter().map(|peer| {
            tokio::time::timeout(PEER_TIMEOUT, self.replicas.call_peer::<()>(peer, &call))
        }));
        tokio::join!(self.replicas.call_peer(self.mesh.own_name(), &call), theirs).0
    }

    pub async fn open_alerts(&self) -> Result<Vec<Alert>> {
        self.store.blocking(|store| store.catalog.open_alerts(None).collect()).await
    }

    /// Takes the alerts that this collector or a peer has written since the last call.
    pub fn take_changed_alerts(&self) -> Vec<Alert> {
        std::mem::take(&mut *self.store.journal.changed_alerts.lock())
    }

    /// Lists the alerts that match `filter` and `may_see`, newest first.
    pub async fn alerts(
        &self,
        filter: AlertFilter,
        may_see: impl Fn(&Alert) -> bool + Send + 'static,
    ) -> Result<Vec<Alert>> {
        self.store
            .blocking(move |store| {
                let at_end = filter.to.map(|since| AlertCursor { since, occurrence: RandomId(0) });
                let before = filter.before.or(at_end);
                let candidates: Box<dyn Iterator<Item = Result<Alert>>> = match filter.job {
                    _ if !filter.all => Box::new(store.catalog.open_alerts(before)),
                    Some(job) => Box::new(store.catalog.alerts_of(job.submission(), before)),
                    None => Box::new(store.catalog.alerts_before(before)),
                };
                // End-of-job e-mails and digests would bury the other alerts, so they are listed only if asked
                // for or if they failed.
                let is_routine = |alert: &Alert| {
                    [JOB_ENDED, WEEKLY_DIGEST].contains(&&*alert.plugin)
                        && filter.plugin.is_none()
                        && filter.job.is_none()
                        && alert.actions.iter().all(|record| record.detail.is_none())
                };
                let is_wanted =
                    |alert: &Alert| filter.matches(alert) && may_see(alert) && !is_routine(alert);
                let wanted = candidates.filter(|alert| alert.as_ref().map_or(true, is_wanted));
                wanted.take(filter.page_size()).collect()
            })
            .await
    }

    /// The jobs with an e-mail due, each with the occurrence id of the alert that has yet to be
    /// created for it.
    pub async fn awaiting_mail(&self) -> Result<Vec<(JobId, RandomId)>> {
        self.store.blocking(|store| store.catalog.awaiting_mail()).await
    }

    /// Returns those of `alerts` that are not stored yet.
    pub async fn unknown_alerts(&self, alerts: Vec<Alert>) -> Result<Vec<Alert>> {
        self.store
            .blocking(move |store| {
                let known = alerts
                    .into_iter()
                    .map(|one| Ok((!store.catalog.has_alert(&one)?).then_some(one)));
                known.filter_map(Result::transpose).collect()
            })
            .await
    }

    pub(crate) async fn annotations(&self, job: JobId) -> Result<Vec<TimelineEvent>> {
        let alerts = self
            .alerts(AlertFilter { all: true, job: Some(job), ..AlertFilter::default() }, |_| true)
            .await?;
        let notes = alerts
            .iter()
            .flat_map(|alert| alert.actions.iter().map(move |record| (alert, record)))
            .filter_map(|(alert, record)| match &record.action {
                AlertAction::Annotate(text) if record.outcome == ActionOutcome::Done => {
                    Some(TimelineEvent {
                        kind: TimelineEventKind::Alert,
                        label: format!("{}: {text}", alert.plugin),
                        at: record.at,
                        until: None,
                    })
                }
                _ => None,
            });
        Ok(notes.collect())
    }
}
