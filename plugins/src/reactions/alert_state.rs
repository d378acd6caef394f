//! Tracks the open alerts, and decides which of their actions are due.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use anthill_protocol::RandomId;
use anthill_protocol::alert::{
    ActionOutcome, ActionRecord, Alert, AlertAction, AlertState, QueueAction, Reactions,
};
use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(60);
const RETRY_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(MAX_RETRY_BACKOFF)
    .without_max_times();
const GIVE_UP_AFTER_SECONDS: f64 = 24.0 * 3600.0;
/// How often an alert is resent to Alertmanager, which resolves any alert that is not repeated.
pub(super) const RESEND_INTERVAL: Duration = Duration::from_secs(60);
/// How long a resolution keeps being resent. Alertmanager keeps alerts only in memory, so it
/// expects resolutions to be repeated too.
const RESEND_RESOLVED_DURATION: SignedDuration = SignedDuration::from_mins(5);
/// The most actions in flight to one receiver, so that a receiver that hangs delays no other.
const MAX_CONCURRENT_PER_RECEIVER: usize = 8;
const SILENCED: &str = "it is silenced";

/// An alert instance's id, and the index of one of its actions.
pub(super) type ActionId = (RandomId, usize);

/// The outcome of one try at an action, with any detail.
pub(super) type ActionResult = (ActionOutcome, Option<String>);

struct RetryState {
    tries: usize,
    /// When to try next. `None` while a try is in flight.
    next: Option<Instant>,
}

/// The open alerts, and the retry state of their actions.
#[derive(Default)]
pub(super) struct AlertTracker {
    open: BTreeMap<RandomId, Alert>,
    changed: BTreeSet<RandomId>,
    /// The alerts whose condition holds in this second.
    pub(super) confirmed: HashSet<RandomId>,
    retries: HashMap<ActionId, RetryState>,
}

fn action_record(alert: &Alert, action: AlertAction, at: Timestamp) -> ActionRecord {
    let outcome = if alert.is_dry_run { ActionOutcome::DryRun } else { ActionOutcome::Waiting };
    ActionRecord { action, on: alert.state(), outcome, detail: None, at }
}

/// The queue that an action belongs to. For one alert id, actions in the same lane run in the order
/// requested, so that no receiver is left with an older state.
fn lane(action: &AlertAction) -> (&str, &str) {
    match action {
        AlertAction::Queue(_) => ("queue", ""),
        AlertAction::Webhook(to) | AlertAction::Alertmanager(to) | AlertAction::Email(to) => {
            (action.name(), to)
        }
        _ => (action.name(), ""),
    }
}

/// Whether a completed action must be resent each minute.
fn is_repeated(alert: &Alert, record: &ActionRecord, now: Timestamp) -> bool {
    matches!(record.action, AlertAction::Alertmanager(_))
        && record.outcome == ActionOutcome::Done
        && record.on == alert.state()
        && (record.on == AlertState::Firing
            || now.duration_since(record.at) <= RESEND_RESOLVED_DURATION)
}

impl AlertTracker {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn get(&self, instance: RandomId) -> Option<&Alert> {
        self.open.get(&instance)
    }

    pub(super) fn firing(&self) -> impl Iterator<Item = &Alert> {
        self.open.values().filter(|alert| alert.resolved_at.is_none())
    }

    /// Merges an alert that was stored earlier or written by another collector, unless a newer
    /// version is known.
    pub(super) fn merge(&mut self, alert: Alert) {
        if self.get(alert.occurrence).is_none_or(|known| known.rank() < alert.rank()) {
            self.open.insert(alert.occurrence, alert);
        }
    }

    /// Returns the alerts that have changed since the last call, and forgets those with nothing
    /// left to do.
    pub(super) fn take_changed(&mut self, now: Timestamp) -> Vec<Alert> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let changed = changed.filter_map(|instance| self.get(instance).cloned()).collect();
        self.open.retain(|_, alert| {
            alert.is_open() || alert.actions.iter().any(|record| is_repeated(alert, record, now))
        });
        self.retries.retain(|(instance, _), _| self.open.contains_key(instance));
        changed
    }

    fn change(&mut self, instance: RandomId, change: impl FnOnce(&mut Alert)) {
        if let Some(alert) = self.open.get_mut(&instance) {
            change(alert);
            alert.version += 1;
            self.changed.insert(instance);
        }
    }

    pub(super) fn raise(&mut self, mut alert: Alert, actions: Vec<AlertAction>) {
        alert.actions =
            actions.into_iter().map(|action| action_record(&alert, action, alert.since)).collect();
        self.changed.insert(alert.occurrence);
        self.confirmed.insert(alert.occurrence);
        self.open.insert(alert.occurrence, alert);
    }

    pub(super) fn resolve(
        &mut self,
        instance: RandomId,
        mut actions: Vec<AlertAction>,
        at: Timestamp,
    ) {
        self.change(instance, |alert| {
            alert.resolved_at = Some(at);
            for ActionRecord { action, .. } in &alert.actions {
                if matches!(action, AlertAction::Alertmanager(_)) && !actions.contains(action) {
                    actions.push(action.clone());
                }
            }
            let more: Vec<ActionRecord> =
                actions.into_iter().map(|action| action_record(alert, action, at)).collect();
            alert.actions.extend(more);
        });
    }

    /// Why a waiting action must not run now, and whether it keeps waiting or is skipped.
    fn blocked_reason(
        &self,
        alert: &Alert,
        record: &ActionRecord,
        is_silenced: bool,
        firing: &HashSet<String>,
    ) -> Option<ActionResult> {
        let is_over = alert.resolved_at.is_some();
        let held_back = |why: &str| {
            Some((
                if is_over { ActionOutcome::Skipped } else { ActionOutcome::Waiting },
                Some(why.into()),
            ))
        };
        let was_sent =
            |one: &ActionRecord| one.action == record.action && one.outcome == ActionOutcome::Done;
        match (&record.action, record.on) {
            (AlertAction::Queue(_), AlertState::Resolved) if firing.contains(&alert.id()) => {
                held_back("the alert has fired again")
            }
            // Actions that undo something done before a silence still run.
            (AlertAction::Queue(QueueAction::Resume), AlertState::Resolved) => None,
            // A receiver that was told of the firing must be told of the end, or it would show the
            // alert as firing forever.
            (
                AlertAction::Alertmanager(_)
                | AlertAction::Webhook(_)
                | AlertAction::Email(_)
                | AlertAction::Run(_),
                AlertState::Resolved,
            ) if alert.actions.iter().any(was_sent) => None,
            _ if is_silenced => held_back(SILENCED),
            (AlertAction::Queue(_) | AlertAction::Run(_), AlertState::Firing)
                if is_over && !alert.is_event() =>
            {
                held_back("the condition no longer holds")
            }
            (AlertAction::Queue(_), AlertState::Firing)
                if !self.confirmed.contains(&alert.occurrence) =>
            {
                held_back("the condition does not hold at present")
            }
            _ => None,
        }
    }

    /// The actions to try now. The caller must report each result to [`Self::finish_action`].
    pub(super) fn due_actions(
        &mut self,
        reactions: &Reactions,
        at: Timestamp,
    ) -> Vec<(Alert, usize)> {
        let now = Instant::now();
        let mut due_actions = Vec::new();
        let mut blocked = Vec::new();
        let mut under_way = HashMap::<_, usize>::new();
        for (&(instance, index), _) in self.retries.iter().filter(|(_, retry)| retry.next.is_none())
        {
            let action = self
                .get(instance)
                .and_then(|alert| alert.actions.get(index))
                .map(|record| &record.action);
            if let Some(action) = action {
                *under_way.entry((action.name(), action.target())).or_default() += 1
            }
        }
        let is_ending = self.open.values().any(|alert| alert.resolved_at.is_some());
        let firing = self.firing().filter(|_| is_ending).map(Alert::id).collect();
        let mut oldest_first = Vec::from_iter(&self.open);
        let mut lanes = HashSet::new();
        oldest_first.sort_by_key(|(_, alert)| alert.since);
        let newest_instances: HashMap<_, _> = oldest_first
            .iter()
            .map(|&(instance, alert)| ((&alert.plugin, &alert.subject), *instance))
            .collect();
        for (&instance, alert) in oldest_first {
            // Resend only for the newest instance of an alert. Resending an older instance's
            // resolution would resolve the newer one.
            let is_newest = newest_instances[&(&alert.plugin, &alert.subject)] == instance;
            for (index, record) in alert.actions.iter().enumerate() {
                let retry = self.retries.get(&(instance, index));
                let is_under_way = retry.is_some_and(|retry| retry.next.is_none());
                let is_reminder = is_repeated(alert, record, at)
                    && (is_newest || alert.state() == AlertState::Firing);
                let is_next = (record.outcome == ActionOutcome::Waiting || is_under_way)
                    && lanes.insert((&alert.plugin, &alert.subject, lane(&record.action)));
                if !(is_next || is_reminder) || is_under_way {
                    continue;
                }
                let reason =
                    self.blocked_reason(alert, record, reactions.silences(alert, at), &firing);
                if let Some(reason) = reason.filter(|_| !is_reminder) {
                    blocked.push(((instance, index), reason));
                } else if retry.is_none_or(|retry| retry.next <= Some(now)) {
                    let count = under_way
                        .entry((record.action.name(), record.action.target()))
                        .or_default();
                    *count += 1;
                    if *count <= MAX_CONCURRENT_PER_RECEIVER {
                        due_actions.push((alert.clone(), index));
                    }
                }
            }
        }
        for (id, reason) in blocked {
            self.record(id, reason, at);
        }
        for (alert, index) in &due_actions {
            self.retries
                .entry((alert.occurrence, *index))
                .or_insert(RetryState { tries: 0, next: None })
                .next = None;
        }
        due_actions
    }

    /// Records an outcome only if it is new, so that retries do not fill the journal.
    fn record(
        &mut self,
        (instance, index): ActionId,
        (outcome, detail): ActionResult,
        at: Timestamp,
    ) {
        let record = self.get(instance).and_then(|alert| alert.actions.get(index));
        let detail = detail.map(|text| format!("{text:.300}"));
        if record.is_some_and(|record| {
            record.outcome == ActionOutcome::Waiting
                && (outcome, &detail) != (record.outcome, &record.detail)
        }) {
            self.change(instance, |alert| {
                let record = &mut alert.actions[index];
                // A waiting action keeps the time at which it was requested.
                let at = if outcome == ActionOutcome::Waiting { record.at } else { at };
                record.outcome = outcome;
                record.detail = detail;
                record.at = at;
            });
        }
    }

    pub(super) fn finish_action(
        &mut self,
        id: ActionId,
        (mut outcome, detail): ActionResult,
        at: Timestamp,
    ) {
        let record = self.open.get(&id.0).and_then(|alert| alert.actions.get(id.1));
        let (Some(record), Some(retry)) = (record, self.retries.get_mut(&id)) else {
            return;
        };
        let is_queue_action = matches!(record.action, AlertAction::Queue(_));
        let pause = match outcome {
            ActionOutcome::Waiting if is_queue_action => Duration::from_millis(500),
            ActionOutcome::Waiting => {
                RETRY_BACKOFF.build().nth(retry.tries.min(10)).unwrap_or(MAX_RETRY_BACKOFF)
            }
            _ => RESEND_INTERVAL,
        };
        retry.tries += 1;
        retry.next = Some(Instant::now() + pause);
        let has_expired = !is_queue_action
            && retry.tries > 10
            && at.duration_since(record.at).as_secs_f64() > GIVE_UP_AFTER_SECONDS;
        if outcome == ActionOutcome::Waiting && has_expired {
            outcome = ActionOutcome::Failed;
        }
        self.record(id, (outcome, detail), at);
    }
}
