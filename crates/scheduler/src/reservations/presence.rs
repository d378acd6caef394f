//! Processes the nodes' reports of which users are active during a reservation, and selects the
//! reports worth committing.

use anthill_protocol::Name;
use anthill_protocol::config::rules::Enforcement;
use anthill_protocol::reservation::ViolationRecord;
use anthill_protocol::reservation::active::{MAX_PRESENCES, OVERSTAY_SECONDS, Presence, Violation};
use anthill_protocol::units::format_duration;
use jiff::Timestamp;

use crate::state::Scheduler;
use crate::state::event::PresenceReport;
use crate::state::reservation::Reservation;
use crate::state::rule_change::is_valid_user_name;
use crate::state::transition::Transition;

/// The most violations recorded for one reservation. Later ones are dropped.
const MAX_VIOLATIONS: usize = 32;
const REFRESH_INTERVAL_SECONDS: i64 = 60;

impl Reservation {
    fn known(&self, node: &Name, seen: &Presence) -> Option<usize> {
        let is_same = |one: &ViolationRecord| {
            (&one.node, &one.user, Some(one.kind)) == (node, &seen.user, seen.violation)
        };
        self.intrusions.iter().position(is_same)
    }

    fn changes_state(&self, node: &Name, seen: &Presence, now: Timestamp) -> bool {
        match (seen.violation, self.known(node, seen).map(|index| &self.intrusions[index])) {
            (None, _) => self.is_active() && !self.is_used,
            (Some(kind), _) if (kind == Violation::Intrusion) != self.is_active() => false,
            (Some(_), None) => {
                self.intrusions.len() < MAX_VIOLATIONS && is_valid_user_name(&seen.user)
            }
            (Some(_), Some(known)) => {
                known.measure == Enforcement::Tell && seen.sanction != Enforcement::Tell
                    || now.duration_since(known.last_seen_at).as_secs() >= REFRESH_INTERVAL_SECONDS
            }
        }
    }
}

impl Scheduler {
    /// Returns the presence reports that would change the state. `presences` returns a node's
    /// reports, or `None` if it is silent. A node's report counts only for reservations on that
    /// node.
    pub fn presence_reports(
        &self,
        now: Timestamp,
        presences: impl Fn(&Name) -> Option<Vec<Presence>>,
    ) -> Vec<PresenceReport> {
        let mut reports = Vec::new();
        for one in self.reservations.values() {
            let is_recent = now.duration_since(one.until).as_secs() <= OVERSTAY_SECONDS;
            let Some(opened_at) = one.opened_at.filter(|_| is_recent) else { continue };
            let mut is_unused = one.is_active() && !one.is_used && !one.is_maintenance;
            for node in one.allocations.keys() {
                let reported = presences(node);
                is_unused &= reported.is_some();
                for seen in reported.into_iter().flatten().take(MAX_PRESENCES) {
                    if seen.reservation == one.id && one.changes_state(node, &seen, now) {
                        is_unused &= seen.violation.is_some();
                        reports.push(PresenceReport::Seen(node.clone(), seen));
                    }
                }
            }
            let has_passed = |grace| now.duration_since(opened_at).as_secs_f64() >= grace as f64;
            if is_unused && self.rules.policy.no_show_seconds.is_some_and(has_passed) {
                reports.push(PresenceReport::Unused(one.id));
            }
        }
        reports
    }
}

impl Transition<'_> {
    pub(crate) fn on_presence_report(&mut self, report: PresenceReport) {
        let at = self.stamp.at;
        let (node, seen) = match report {
            PresenceReport::Seen(node, seen) => (node, seen),
            PresenceReport::Unused(id) => {
                let is_unused = self.state.reservations.get(&id).is_some_and(|one| !one.is_used);
                let grace = self.state.rules.policy.no_show_seconds.filter(|_| is_unused);
                if let Some(grace) = grace.map(|seconds| format_duration(seconds as f64)) {
                    self.end_reservation(
                        id,
                        Some(format!("released because nobody had used it after {grace}")),
                    );
                }
                return;
            }
        };
        let one = self.state.reservations.get_mut(&seen.reservation);
        let Some(one) = one.filter(|one| one.changes_state(&node, &seen, at)) else { return };
        let Some(kind) = seen.violation else {
            one.is_used = true;
            return;
        };
        let cpu_cores =
            (f64::from(seen.cpu_cores).clamp(0.0, 1e6) * 100.0).round().max(0.0) / 100.0;
        let Presence { memory_bytes, sanction: measure, .. } = seen;
        if let Some(known) = one.known(&node, &seen).map(|index| &mut one.intrusions[index]) {
            known.last_seen_at = at;
            known.cpu_cores = known.cpu_cores.max(cpu_cores);
            known.memory_bytes = known.memory_bytes.max(memory_bytes);
            known.measure = if measure == Enforcement::Tell { known.measure } else { measure };
            return;
        }
        let user = seen.user;
        let since = at;
        let last_seen_at = at;
        let label = format!("{user} intruded on {node}");
        one.intrusions.push(ViolationRecord {
            kind,
            user,
            node,
            since,
            last_seen_at,
            cpu_cores,
            memory_bytes,
            measure,
        });
        if kind == Violation::Intrusion {
            self.add_timeline_event(seen.reservation, label);
        }
    }
}
