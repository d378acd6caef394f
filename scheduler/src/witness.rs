//! What nodes say of who is at work in a reservation, and which of that is worth committing.

use anthill_protocol::reservation::Intrusion;
use anthill_protocol::rules::Enforcement;
use anthill_protocol::tenancy::{MAX_PRESENCES, OVERSTAY_SECONDS, Presence, Trespass};
use anthill_protocol::units::format_duration;
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::booking::is_a_name;
use crate::change::Change;
use crate::{Reservation, Scheduler};

/// For each reservation, the first so many.
const MAX_INTRUSIONS: usize = 32;
const RENEW_SECONDS: i64 = 60;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Word {
    Seen(Name, Presence),
    /// All of its nodes are reporting, and none has seen its people.
    Unused(JobId),
}

impl Reservation {
    fn known(&self, node: &Name, seen: &Presence) -> Option<usize> {
        let is_same = |one: &Intrusion| {
            (&one.node, &one.user, Some(one.kind)) == (node, &seen.user, seen.trespass)
        };
        self.intrusions.iter().position(is_same)
    }

    fn is_news(&self, node: &Name, seen: &Presence, now: Timestamp) -> bool {
        match (seen.trespass, self.known(node, seen).map(|place| &self.intrusions[place])) {
            (None, _) => self.is_active() && !self.is_used,
            (Some(kind), _) if (kind == Trespass::Intrusion) != self.is_active() => false,
            (Some(_), None) => self.intrusions.len() < MAX_INTRUSIONS && is_a_name(&seen.user),
            (Some(_), Some(known)) => {
                known.measure == Enforcement::Tell && seen.measure != Enforcement::Tell
                    || now.duration_since(known.last_seen_at).as_secs() >= RENEW_SECONDS
            }
        }
    }
}

impl Scheduler {
    /// `presences` gives those of a node that is reporting. Its word counts only on its own berths.
    pub fn hear(
        &self,
        now: Timestamp,
        presences: impl Fn(&Name) -> Option<Vec<Presence>>,
    ) -> Vec<Word> {
        let mut words = Vec::new();
        for one in self.reservations.values() {
            let is_recent = now.duration_since(one.until).as_secs() <= OVERSTAY_SECONDS;
            let Some(opened_at) = one.opened_at.filter(|_| is_recent) else { continue };
            let mut is_unused = one.is_active() && !one.is_used && !one.is_maintenance;
            for node in one.berths.keys() {
                let told = presences(node);
                is_unused &= told.is_some();
                for seen in told.into_iter().flatten().take(MAX_PRESENCES) {
                    if seen.reservation == one.id && one.is_news(node, &seen, now) {
                        is_unused &= seen.trespass.is_some();
                        words.push(Word::Seen(node.clone(), seen));
                    }
                }
            }
            let has_passed = |grace| now.duration_since(opened_at).as_secs_f64() >= grace as f64;
            if is_unused && self.rules.policy.no_show_seconds.is_some_and(has_passed) {
                words.push(Word::Unused(one.id));
            }
        }
        words
    }
}

impl Change<'_> {
    pub(crate) fn on_word(&mut self, word: Word) {
        let at = self.stamp.at;
        let (node, seen) = match word {
            Word::Seen(node, seen) => (node, seen),
            Word::Unused(id) => {
                let is_unused = self.state.reservations.get(&id).is_some_and(|one| !one.is_used);
                let grace = self.state.rules.policy.no_show_seconds.filter(|_| is_unused);
                if let Some(grace) = grace.map(|seconds| format_duration(seconds as f64)) {
                    self.close(
                        id,
                        Some(format!("released since nobody had used it after {grace}")),
                    );
                }
                return;
            }
        };
        let one = self.state.reservations.get_mut(&seen.reservation);
        let Some(one) = one.filter(|one| one.is_news(&node, &seen, at)) else { return };
        let Some(kind) = seen.trespass else {
            one.is_used = true;
            return;
        };
        let cpu_cores =
            (f64::from(seen.cpu_cores).clamp(0.0, 1e6) * 100.0).round().max(0.0) / 100.0;
        let Presence { memory_bytes, measure, .. } = seen;
        if let Some(known) = one.known(&node, &seen).map(|place| &mut one.intrusions[place]) {
            (known.last_seen_at, known.cpu_cores) = (at, known.cpu_cores.max(cpu_cores));
            known.memory_bytes = known.memory_bytes.max(memory_bytes);
            known.measure = if measure == Enforcement::Tell { known.measure } else { measure };
            return;
        }
        let (user, since, last_seen_at) = (seen.user, at, at);
        let label = format!("{user} intruded on {node}");
        one.intrusions.push(Intrusion {
            kind,
            user,
            node,
            since,
            last_seen_at,
            cpu_cores,
            memory_bytes,
            measure,
        });
        if kind == Trespass::Intrusion {
            self.note(seen.reservation, label);
        }
    }
}
