//! The loop that evaluates reactions each second on an agent or a collector, and carries out their
//! actions.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::alert::{ActionOutcome, Alert, AlertAction, Reactions, Remediation};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Name, RandomId};
use anthill_transport::blocking::run_blocking;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::alert_state::{ActionId, ActionResult, AlertTracker};
use super::delivery::Delivery;
use super::evaluator::Evaluator;
use super::snapshot::ClusterSnapshot;
use crate::local_config::LocalPlugins;

/// How long after each wall-clock second its samples have usually arrived.
const LAG_MS: i64 = 300;

/// The environment in which reactions run: an agent or a collector.
pub trait Host: Send + Sync + 'static {
    /// The node's name if the host is an agent, or `None` on a collector.
    fn agent_node(&self) -> Option<Name>;

    fn local_plugins(&self) -> &LocalPlugins;

    /// The reactions that run on this host.
    fn reactions(&self) -> Reactions;

    /// Called when there are no scripts and no open alerts. Completes when there may be work again.
    fn wait_for_work(&self) -> impl Future<Output = ()> + Send;

    /// Whether this host should raise alerts and carry out actions. This is asked once a second,
    /// except while waiting for work.
    fn is_active(&self) -> bool;

    /// Returns the open alerts on the first call, and afterwards those that other hosts have
    /// changed.
    fn alert_updates(&self) -> impl Future<Output = Vec<Alert>> + Send;

    /// Collects the current values of `metrics`, with the nodes and jobs that they belong to.
    fn snapshot(
        &self,
        metrics: BTreeSet<String>,
        second: i64,
    ) -> impl Future<Output = ClusterSnapshot> + Send;

    /// Stores changed alerts, on a best-effort basis.
    fn store_alerts(&self, alerts: Vec<Alert>) -> impl Future<Output = ()> + Send;

    fn apply_queue_action(
        &self,
        order: Remediation,
    ) -> impl Future<Output = Result<(), ApiError>> + Send;

    /// Returns a link to include in a notification and, for the e-mail at a job's end, its body.
    fn notification_details(
        &self,
        alert: &Alert,
    ) -> impl Future<Output = (Option<String>, Option<String>)> + Send;
}

async fn try_action(host: Arc<impl Host>, alert: Alert, index: usize) -> (ActionId, ActionResult) {
    let id = (alert.occurrence, index);
    let result = match alert.actions[index].action.clone() {
        AlertAction::Queue(action) => {
            let Alert { plugin, subject, jobs, occurrence, .. } = alert;
            let request = RandomId(occurrence.0.wrapping_add(index as u64));
            match host
                .apply_queue_action(Remediation { request, plugin, subject, action, jobs })
                .await
            {
                Ok(()) => (ActionOutcome::Done, None),
                Err(ApiError::NotNow(_) | ApiError::Unavailable(_)) => {
                    (ActionOutcome::Waiting, Some("the queue's quorum cannot be reached".into()))
                }
                Err(ApiError::Forbidden(why)) => (ActionOutcome::Failed, Some(why)),
                Err(needless) => (ActionOutcome::Skipped, Some(needless.to_string())),
            }
        }
        _ => {
            let mut delivery = Delivery::of(&alert, index);
            (delivery.link, delivery.email_body) = host.notification_details(&alert).await;
            run_blocking(move || delivery.execute(host.local_plugins())).await
        }
    };
    (id, result)
}

fn next_round() -> Instant {
    let past = (Timestamp::now().as_millisecond() - LAG_MS).rem_euclid(1000) as u64;
    // A timer may fire slightly early, which must not cause a second round in the same second.
    Instant::now() + Duration::from_millis(if past > 900 { 2000 - past } else { 1000 - past })
}

pub async fn run_reactions(host: Arc<impl Host>) -> Infallible {
    let mut evaluator = Evaluator::default();
    let mut alerts = AlertTracker::default();
    evaluator.agent = host.agent_node();
    let mut in_flight = JoinSet::new();
    let mut acts = false;
    let mut next = next_round();
    // Count seconds from half a second before a round, so that a slightly late round still falls in
    // its own second.
    let origin = next - Duration::from_millis(500);
    loop {
        tokio::select! {
            () = sleep_until(next) => {
                let reactions = host.reactions();
                acts = host.is_active();
                for alert in host.alert_updates().await {
                    alerts.merge(alert);
                }
                evaluator.install(&reactions.scripts);
                if reactions.scripts.is_empty() && alerts.is_empty() {
                    host.wait_for_work().await;
                } else {
                    let second = origin.elapsed().as_secs() as i64;
                    let cluster = host.snapshot(evaluator.metrics(), second).await;
                    (evaluator, alerts) = run_blocking(move || {
                        evaluator.evaluate(&cluster, &mut alerts, acts);
                        (evaluator, alerts)
                    })
                    .await;
                }
                next = next_round();
            }
            Some(Ok(first)) = in_flight.join_next() => {
                let more = std::iter::from_fn(|| in_flight.try_join_next()?.ok());
                for (id, result) in [first].into_iter().chain(more) {
                    alerts.finish_action(id, result, Timestamp::now());
                }
            }
        }
        // Fetch the reactions again, since a silence may have been added while the round or an
        // action ran.
        let due =
            if acts { alerts.due_actions(&host.reactions(), Timestamp::now()) } else { Vec::new() };
        // Store the alerts before acting, so that a host that takes over can finish the actions.
        let changed = alerts.take_changed(Timestamp::now());
        if !changed.is_empty() {
            host.store_alerts(changed).await;
        }
        for (alert, index) in due {
            in_flight.spawn(try_action(host.clone(), alert, index));
        }
    }
}
