//! Alerts and their actions, which every collector keeps in its journal.

use std::time::Duration;

use anthill_protocol::alert::{Action, Alert, AlertFilter, DeedOutcome, JOB_ENDED};
use anthill_protocol::dossier::{Moment, MomentKind};
use anthill_protocol::listing::AlertCursor;
use anthill_protocol::{JobId, RandomId};
use futures_util::future::join_all;

use crate::calls::Call;
use crate::journal::Entry;
use crate::{History, Result};

/// Repair brings them to a peer that takes longer.
const PATIENCE: Duration = Duration::from_millis(500);

impl History {
    /// Offers them to every peer, so that whichever takes over does not repeat what has been done.
    pub async fn keep_alerts(&self, alerts: Vec<Alert>) -> Result<()> {
        let call =
            Call::Record(alerts.into_iter().map(|alert| Entry::Alert(alert.into())).collect());
        let peers = self.mesh.reachable();
        let theirs = join_all(
            peers.iter().map(|peer| tokio::time::timeout(PATIENCE, self.ask::<()>(peer, &call))),
        );
        tokio::join!(self.ask(self.mesh.us(), &call), theirs).0
    }

    pub async fn open_alerts(&self) -> Result<Vec<Alert>> {
        self.with_store(|store| store.catalog.open_alerts(None).collect()).await
    }

    /// Those that have been written since the last call, by us or by a peer.
    pub fn changed_alerts(&self) -> Vec<Alert> {
        std::mem::take(&mut *self.store.journal.changed_alerts.lock())
    }

    /// Newest first.
    pub async fn alerts(
        &self,
        filter: AlertFilter,
        may_see: impl Fn(&Alert) -> bool + Send + 'static,
    ) -> Result<Vec<Alert>> {
        self.with_store(move |store| {
            let at_end = filter.to.map(|since| AlertCursor { since, spell: RandomId(0) });
            let before = filter.before.or(at_end);
            let candidates: Box<dyn Iterator<Item = Result<Alert>>> = match filter.job {
                _ if !filter.all => Box::new(store.catalog.open_alerts(before)),
                Some(job) => Box::new(store.catalog.alerts_of(job.submission(), before)),
                None => Box::new(store.catalog.alerts_before(before)),
            };
            // These would bury the rest, so they are shown when they are asked for or went wrong.
            let is_routine = |alert: &Alert| {
                alert.plugin == JOB_ENDED
                    && filter.plugin.is_none()
                    && filter.job.is_none()
                    && alert.deeds.iter().all(|deed| deed.detail.is_none())
            };
            let is_wanted =
                |alert: &Alert| filter.selects(alert) && may_see(alert) && !is_routine(alert);
            let wanted = candidates.filter(|alert| alert.as_ref().map_or(true, is_wanted));
            wanted.take(filter.page_size()).collect()
        })
        .await
    }

    /// The jobs whose owners have asked to be told, each with the spell of an alert yet to be made.
    pub async fn awaiting_mail(&self) -> Result<Vec<(JobId, RandomId)>> {
        self.with_store(|store| store.catalog.awaiting_mail()).await
    }

    /// Those that have not been written yet.
    pub async fn unknown_alerts(&self, alerts: Vec<Alert>) -> Result<Vec<Alert>> {
        self.with_store(move |store| {
            let known =
                alerts.into_iter().map(|one| Ok((!store.catalog.has_alert(&one)?).then_some(one)));
            known.filter_map(Result::transpose).collect()
        })
        .await
    }

    pub(crate) async fn annotations(&self, job: JobId) -> Result<Vec<Moment>> {
        let alerts = self
            .alerts(AlertFilter { all: true, job: Some(job), ..AlertFilter::default() }, |_| true)
            .await?;
        let notes = alerts
            .iter()
            .flat_map(|alert| alert.deeds.iter().map(move |deed| (alert, deed)))
            .filter_map(|(alert, deed)| match &deed.action {
                Action::Annotate(text) if deed.outcome == DeedOutcome::Done => Some(Moment {
                    kind: MomentKind::Alert,
                    label: format!("{}: {text}", alert.plugin),
                    at: deed.at,
                    until: None,
                }),
                _ => None,
            });
        Ok(notes.collect())
    }
}
