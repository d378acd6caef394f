//! Evaluates a reaction over snapshots that the caller supplies, without carrying out any action.

use std::collections::BTreeMap;

use anthill_protocol::RandomId;
use anthill_protocol::alert::{Alert, InstalledScript};

use super::alert_state::AlertTracker;
use super::evaluator::Evaluator;
use super::snapshot::ClusterSnapshot;

pub struct DryRun {
    evaluator: Evaluator,
    tracker: AlertTracker,
    alerts: BTreeMap<RandomId, Alert>,
}

impl DryRun {
    /// `source` must have passed [`super::script::Reaction::check`].
    pub fn new(name: &str, source: &str) -> Self {
        let (mut evaluator, tracker, alerts): (Evaluator, _, _) = Default::default();
        let script =
            InstalledScript { source: source.into(), is_dry_run: true, runs_on_agents: false };
        evaluator.install(&[(name.into(), script)].into());
        Self { evaluator, tracker, alerts }
    }

    /// Processes one second, and returns the number of alerts so far. If `counts` is false, the
    /// second only fills windows.
    pub fn step(&mut self, snapshot: &ClusterSnapshot, counts: bool) -> usize {
        match counts {
            true => self.evaluator.evaluate(snapshot, &mut self.tracker, true),
            false => self.evaluator.update_windows(snapshot),
        }
        self.alerts.extend(
            self.tracker
                .take_changed(snapshot.at)
                .into_iter()
                .map(|alert| (alert.occurrence, alert)),
        );
        self.alerts.len()
    }

    /// The alerts raised, oldest first.
    pub fn alerts(self) -> Vec<Alert> {
        let mut alerts: Vec<Alert> = self.alerts.into_values().collect();
        alerts.sort_by_cached_key(|alert| (alert.since, alert.id()));
        alerts
    }
}
