//! The alerts that are open, and which of their actions are due.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use anthill_protocol::RandomId;
use anthill_protocol::alert::{Action, Alert, AlertState, Deed, DeedOutcome, Measure, Reactions};
use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const PATIENCE_SECONDS: f64 = 24.0 * 3600.0;
/// Alertmanager resolves an alert that it is not reminded of.
pub(super) const REMIND_EVERY: Duration = Duration::from_secs(60);
/// Alertmanager keeps alerts only in memory, so it expects an alert's end to be repeated too.
const REPEAT_END_FOR: SignedDuration = SignedDuration::from_mins(5);
/// To one receiver, so that one that hangs holds up no other.
const MAX_AT_ONCE: usize = 8;
const SILENCED: &str = "it is silenced";

/// An alert's spell, and a place among its deeds.
pub(super) type DeedId = (RandomId, usize);

/// What came of one try.
pub(super) type Tried = (DeedOutcome, Option<String>);

struct Effort {
    tries: u32,
    /// None while it is under way.
    next: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Book {
    open: BTreeMap<RandomId, Alert>,
    changed: BTreeSet<RandomId>,
    /// The alerts whose condition holds in this second.
    pub(super) confirmed: HashSet<RandomId>,
    efforts: HashMap<DeedId, Effort>,
}

fn deed(alert: &Alert, action: Action, at: Timestamp) -> Deed {
    let outcome = if alert.is_dry_run { DeedOutcome::DryRun } else { DeedOutcome::Waiting };
    Deed { action, on: alert.state(), outcome, detail: None, at }
}

/// For one alert id, the actions in one lane happen in the order in which they were asked for, so
/// that no receiver is left with an older state.
fn lane(action: &Action) -> (&str, &str) {
    match action {
        Action::Queue(_) => ("queue", ""),
        Action::Webhook(to) | Action::Alertmanager(to) | Action::Email(to) => (action.name(), to),
        _ => (action.name(), ""),
    }
}

/// Whether a deed that is done is to be done again each minute.
fn is_repeated(alert: &Alert, deed: &Deed, now: Timestamp) -> bool {
    matches!(deed.action, Action::Alertmanager(_))
        && deed.outcome == DeedOutcome::Done
        && deed.on == alert.state()
        && (deed.on == AlertState::Firing || now.duration_since(deed.at) <= REPEAT_END_FOR)
}

impl Book {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn get(&self, spell: RandomId) -> Option<&Alert> {
        self.open.get(&spell)
    }

    pub(super) fn firing(&self) -> impl Iterator<Item = &Alert> {
        self.open.values().filter(|alert| alert.resolved_at.is_none())
    }

    /// Takes what was stored, or what another collector has written.
    pub(super) fn learn(&mut self, alert: Alert) {
        if self.get(alert.spell).is_none_or(|known| known.rank() < alert.rank()) {
            self.open.insert(alert.spell, alert);
        }
    }

    /// Also forgets the alerts for which nothing is left to do.
    pub(super) fn take_changed(&mut self, now: Timestamp) -> Vec<Alert> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let changed = changed.filter_map(|spell| self.get(spell).cloned()).collect();
        self.open.retain(|_, alert| {
            alert.is_open() || alert.deeds.iter().any(|deed| is_repeated(alert, deed, now))
        });
        self.efforts.retain(|(spell, _), _| self.open.contains_key(spell));
        changed
    }

    fn change(&mut self, spell: RandomId, change: impl FnOnce(&mut Alert)) {
        if let Some(alert) = self.open.get_mut(&spell) {
            change(alert);
            alert.version += 1;
            self.changed.insert(spell);
        }
    }

    pub(super) fn raise(&mut self, mut alert: Alert, actions: Vec<Action>) {
        alert.deeds = actions.into_iter().map(|action| deed(&alert, action, alert.since)).collect();
        self.changed.insert(alert.spell);
        self.confirmed.insert(alert.spell);
        self.open.insert(alert.spell, alert);
    }

    pub(super) fn resolve(&mut self, spell: RandomId, mut actions: Vec<Action>, at: Timestamp) {
        self.change(spell, |alert| {
            alert.resolved_at = Some(at);
            for Deed { action, .. } in &alert.deeds {
                if matches!(action, Action::Alertmanager(_)) && !actions.contains(action) {
                    actions.push(action.clone());
                }
            }
            let more: Vec<Deed> =
                actions.into_iter().map(|action| deed(alert, action, at)).collect();
            alert.deeds.extend(more);
        });
    }

    /// Why a waiting deed must not be done now, with whether it will wait or is skipped.
    fn obstacle(
        &self,
        alert: &Alert,
        deed: &Deed,
        is_silenced: bool,
        firing: &HashSet<String>,
    ) -> Option<Tried> {
        let is_over = alert.resolved_at.is_some();
        let held_back = |why: &str| {
            Some((
                if is_over { DeedOutcome::Skipped } else { DeedOutcome::Waiting },
                Some(why.into()),
            ))
        };
        let was_sent = |one: &Deed| one.action == deed.action && one.outcome == DeedOutcome::Done;
        match (&deed.action, deed.on) {
            (Action::Queue(_), AlertState::Resolved) if firing.contains(&alert.id()) => {
                held_back("the alert has fired again")
            }
            // What was begun before a silence is still ended.
            (Action::Queue(Measure::Resume), AlertState::Resolved) => None,
            (Action::Alertmanager(_), AlertState::Resolved) if alert.deeds.iter().any(was_sent) => {
                None
            }
            _ if is_silenced => held_back(SILENCED),
            (Action::Queue(_) | Action::Run(_), AlertState::Firing) if is_over => {
                held_back("the condition no longer holds")
            }
            (Action::Queue(_), AlertState::Firing) if !self.confirmed.contains(&alert.spell) => {
                held_back("the condition does not hold at present")
            }
            _ => None,
        }
    }

    /// The deeds to try now, each of which must be [`Self::settle`]d.
    pub(super) fn due(&mut self, reactions: &Reactions, at: Timestamp) -> Vec<(Alert, usize)> {
        let (now, mut due, mut blocked) = (Instant::now(), Vec::new(), Vec::new());
        let mut under_way = HashMap::<_, usize>::new();
        for (&(spell, place), _) in self.efforts.iter().filter(|(_, effort)| effort.next.is_none())
        {
            let action =
                self.get(spell).and_then(|alert| alert.deeds.get(place)).map(|deed| &deed.action);
            action.into_iter().for_each(|action| {
                *under_way.entry((action.name(), action.target())).or_default() += 1
            });
        }
        let is_ending = self.open.values().any(|alert| alert.resolved_at.is_some());
        let firing = self.firing().filter(|_| is_ending).map(Alert::id).collect();
        let (mut oldest_first, mut lanes) = (Vec::from_iter(&self.open), HashSet::new());
        oldest_first.sort_by_key(|(_, alert)| alert.since);
        let newest_spells: HashMap<_, _> = oldest_first
            .iter()
            .map(|&(spell, alert)| ((&alert.plugin, &alert.subject), *spell))
            .collect();
        for (&spell, alert) in oldest_first {
            // Repeating an older spell's end would resolve the newer one.
            let is_newest = newest_spells[&(&alert.plugin, &alert.subject)] == spell;
            for (place, deed) in alert.deeds.iter().enumerate() {
                let effort = self.efforts.get(&(spell, place));
                let is_under_way = effort.is_some_and(|effort| effort.next.is_none());
                let is_reminder = is_repeated(alert, deed, at)
                    && (is_newest || alert.state() == AlertState::Firing);
                let is_next = (deed.outcome == DeedOutcome::Waiting || is_under_way)
                    && lanes.insert((&alert.plugin, &alert.subject, lane(&deed.action)));
                if !(is_next || is_reminder) || is_under_way {
                    continue;
                }
                let obstacle = self.obstacle(alert, deed, reactions.silences(alert, at), &firing);
                if let Some(obstacle) = obstacle.filter(|_| !is_reminder) {
                    blocked.push(((spell, place), obstacle));
                } else if effort.is_none_or(|effort| effort.next <= Some(now)) {
                    let count =
                        under_way.entry((deed.action.name(), deed.action.target())).or_default();
                    *count += 1;
                    due.extend((*count <= MAX_AT_ONCE).then(|| (alert.clone(), place)));
                }
            }
        }
        blocked.into_iter().for_each(|(id, obstacle)| self.record(id, obstacle, at));
        for (alert, place) in &due {
            self.efforts
                .entry((alert.spell, *place))
                .or_insert(Effort { tries: 0, next: None })
                .next = None;
        }
        due
    }

    /// Only what is new, so that retries do not fill the journal.
    fn record(&mut self, (spell, place): DeedId, (outcome, detail): Tried, at: Timestamp) {
        let deed = self.get(spell).and_then(|alert| alert.deeds.get(place));
        let detail = detail.map(|text| format!("{text:.300}"));
        if deed.is_some_and(|deed| {
            deed.outcome == DeedOutcome::Waiting
                && (outcome, &detail) != (deed.outcome, &deed.detail)
        }) {
            self.change(spell, |alert| {
                let deed = &mut alert.deeds[place];
                // One that waits keeps the time at which it was asked for.
                let at = if outcome == DeedOutcome::Waiting { deed.at } else { at };
                (deed.outcome, deed.detail, deed.at) = (outcome, detail, at);
            });
        }
    }

    pub(super) fn settle(&mut self, id: DeedId, (mut outcome, detail): Tried, at: Timestamp) {
        let deed = self.open.get(&id.0).and_then(|alert| alert.deeds.get(id.1));
        let (Some(deed), Some(effort)) = (deed, self.efforts.get_mut(&id)) else { return };
        let is_queues = matches!(deed.action, Action::Queue(_));
        let pause = match outcome {
            DeedOutcome::Waiting if is_queues => Duration::from_millis(500),
            DeedOutcome::Waiting => {
                LONGEST_PAUSE.min(Duration::from_millis(500 << effort.tries.min(10)))
            }
            _ => REMIND_EVERY,
        };
        (effort.tries, effort.next) = (effort.tries + 1, Some(Instant::now() + pause));
        let is_hopeless = !is_queues
            && effort.tries > 10
            && at.duration_since(deed.at).as_secs_f64() > PATIENCE_SECONDS;
        if outcome == DeedOutcome::Waiting && is_hopeless {
            outcome = DeedOutcome::Failed;
        }
        self.record(id, (outcome, detail), at);
    }
}
