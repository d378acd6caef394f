//! Suggests other start times for a reservation that conflicts with the calendar.
//!
//! The same request, made again with a suggested start, must be accepted with all of its
//! occurrences. Each suggestion therefore passes the checks that the request itself would.

use std::ops::RangeInclusive;

use anthill_protocol::reservation::{ReservationRequest, ReservationUpdate};
use anthill_protocol::{JobId, User};
use jiff::Timestamp;

use super::validation::{NodeSearch, Period};
use crate::state::calendar::EXIT_MARGIN_MS;
use crate::state::event::BookerRole;
use crate::state::ledger::DAY_MS;
use crate::state::node::Node;
use crate::state::{NEVER, Scheduler};

/// The number of calendar entries and jobs that the search in each direction may examine.
const SEARCH_BUDGET: usize = 2_000_000;
/// The search in one direction stops after a limit or a budget has refused this many free starts.
const MAX_REFUSALS: usize = 5;
/// Suggestions are whole minutes, because a form has no seconds and would have to round them.
const MINUTE_MS: i64 = 60_000;
/// Where a series cannot start, such as on a weekend, the search goes on in steps of this length,
/// for up to [`MAX_GAP_MS`].
const GAP_STEP_MS: i64 = 30 * MINUTE_MS;
const MAX_GAP_MS: i64 = 3 * DAY_MS;

type Occurrences = Vec<(Timestamp, Timestamp)>;

#[derive(Clone, Copy)]
enum Direction {
    Earlier,
    Later,
}

impl Direction {
    /// Moves a time by this distance, and then on to a whole minute.
    fn advance(self, at_ms: i64, distance_ms: i64) -> i64 {
        let minute = match self {
            Self::Earlier => at_ms - distance_ms,
            Self::Later => at_ms + distance_ms + MINUTE_MS - 1,
        };
        minute.div_euclid(MINUTE_MS) * MINUTE_MS
    }

    /// Returns how far a period must move to get clear of one more reservation or job on the node.
    /// No shorter move can end a conflict.
    fn distance_to_clear(self, node: &Node, (from_ms, until_ms): Period) -> Option<i64> {
        let bookings = node.bookings.values();
        match self {
            Self::Earlier => bookings.map(|one| until_ms - one.from_ms).filter(|&ms| ms > 0).min(),
            Self::Later => {
                let jobs = node.holdings.values().filter(|one| one.until_ms != NEVER);
                let job_ends = jobs.map(|one| one.until_ms.saturating_add(EXIT_MARGIN_MS));
                let ends = bookings.map(|one| one.until_ms).chain(job_ends);
                ends.filter(|&end_ms| end_ms > from_ms).min().map(|end_ms| end_ms - from_ms)
            }
        }
    }
}

/// The search for one reservation's free starts.
struct StartSearch<'a> {
    nodes: NodeSearch<'a>,
    /// The occurrences that were asked for.
    asked: &'a [(Timestamp, Timestamp)],
    /// Expands a first occurrence into all occurrences.
    expand: &'a dyn Fn((Timestamp, Timestamp)) -> Option<Occurrences>,
    /// Whether a request for these occurrences would be accepted.
    is_accepted: &'a dyn Fn(Occurrences) -> bool,
}

fn in_ms(occurrences: &[(Timestamp, Timestamp)]) -> Vec<Period> {
    let ms = |at: &Timestamp| at.as_second() * 1000;
    occurrences.iter().map(|(from, until)| (ms(from), ms(until))).collect()
}

impl StartSearch<'_> {
    /// Returns the nearest free start before the one that was asked for, and up to two after it.
    /// The second of those is within a day of the first.
    fn run(&self) -> Vec<Timestamp> {
        let Some(asked_ms) = in_ms(self.asked).first().map(|first| first.0) else {
            return Vec::new();
        };
        let now_ms = self.nodes.now_ms;
        let end_ms = Timestamp::MAX.as_millisecond();
        let before = self.nearest(self.asked, Direction::Earlier, now_ms..=asked_ms);
        let after = self.nearest(self.asked, Direction::Later, now_ms..=end_ms);
        let next = after.as_ref().and_then(|after| {
            let last_ms = after[0].0.as_millisecond() + DAY_MS;
            self.nearest(after, Direction::Later, now_ms..=last_ms)
        });
        [before, after, next].into_iter().flatten().map(|occurrences| occurrences[0].0).collect()
    }

    /// Returns the occurrences of the series that starts at this time, if it is as long as the one
    /// that was asked for.
    fn occurrences_at(&self, start_ms: i64) -> Option<Occurrences> {
        let (from, until) = self.asked[0];
        let start = Timestamp::from_millisecond(start_ms).ok()?;
        let all = (self.expand)((start, start.checked_add(until.duration_since(from)).ok()?))?;
        (all.len() == self.asked.len() && all[0].0 == start).then_some(all)
    }

    /// Returns whether enough nodes are free, and the next start that is worth trying.
    fn examine(&self, periods: &[Period], direction: Direction) -> (bool, Option<i64>) {
        let candidates = &self.nodes.candidates;
        let conflicts = candidates.iter().filter_map(|&(_, node, amount)| {
            Some((node, self.nodes.first_conflict(node, amount, periods)?.0))
        });
        let mut to_clear: Vec<(&Node, Period)> = conflicts.collect();
        let is_free = candidates.len() - to_clear.len() >= self.nodes.count;
        if is_free {
            to_clear = candidates.iter().map(|&(_, node, _)| (node, periods[0])).collect();
        }
        let distances = to_clear
            .into_iter()
            .filter_map(|(node, period)| direction.distance_to_clear(node, period));
        (is_free, distances.min().map(|distance_ms| direction.advance(periods[0].0, distance_ms)))
    }

    /// Moves the series from conflict to conflict, until it can be booked.
    fn nearest(
        &self,
        origin: &[(Timestamp, Timestamp)],
        direction: Direction,
        allowed_ms: RangeInclusive<i64>,
    ) -> Option<Occurrences> {
        let nodes = self.nodes.candidates.iter();
        let entries: usize =
            nodes.map(|(_, node, _)| 1 + node.bookings.len() + node.holdings.len()).sum();
        let tries = (SEARCH_BUDGET / (1 + entries * origin.len())).max(2);
        let mut refusals = 0;
        let mut start_ms = self.examine(&in_ms(origin), direction).1?;
        for _ in 0..tries {
            let steps = (0..=MAX_GAP_MS).step_by(GAP_STEP_MS as usize);
            let occurrences = steps
                .map(|distance_ms| direction.advance(start_ms, distance_ms))
                .take_while(|at_ms| allowed_ms.contains(at_ms))
                .find_map(|at_ms| self.occurrences_at(at_ms))?;
            let (is_free, next_ms) = self.examine(&in_ms(&occurrences), direction);
            if is_free && (self.is_accepted)(occurrences.clone()) {
                return Some(occurrences);
            }
            refusals += usize::from(is_free);
            start_ms = next_ms.filter(|_| refusals < MAX_REFUSALS)?;
        }
        None
    }
}

impl Scheduler {
    /// Suggests starts for the first occurrence of a new reservation. `expand` turns a first
    /// occurrence into the whole series. The caller supplies it, because a series keeps its local
    /// time, and reading a time zone is I/O.
    pub fn free_starts(
        &self,
        user: &User,
        request: &ReservationRequest,
        expand: &dyn Fn((Timestamp, Timestamp)) -> Option<Occurrences>,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Vec<Timestamp> {
        let Ok(draft) = self.draft_reservation(user, request.clone(), role, now) else {
            return Vec::new();
        };
        let is_accepted = |periods: Occurrences| {
            let moved = ReservationRequest { periods, ..request.clone() };
            self.build_reservations(user, moved, role, now).is_ok()
        };
        let Ok(mut nodes) = self.node_search(&draft, now) else { return Vec::new() };
        nodes.prefer_within_limits(&draft, &in_ms(&request.periods));
        StartSearch { nodes, asked: &request.periods, expand, is_accepted: &is_accepted }.run()
    }

    /// Suggests starts to which a reservation could move, with the length and the nodes that the
    /// change asks for. A reservation that has begun cannot move.
    pub fn free_starts_for_change(
        &self,
        id: JobId,
        change: &ReservationUpdate,
        role: Option<BookerRole>,
        now: Timestamp,
    ) -> Vec<Timestamp> {
        let old = self.reservations.get(&id).filter(|old| !old.has_begun(now));
        let Some((old, (from, until, on))) = old.zip(old.and_then(|old| old.slot_after(change)))
        else {
            return Vec::new();
        };
        let mut draft = old.clone();
        draft.ask_for_nodes(&on);
        let is_accepted = |periods: Occurrences| {
            let (from, until) = (Some(periods[0].0), Some(periods[0].1));
            let moved = ReservationUpdate::Move { from, until, on: on.clone() };
            self.updated_reservations(id, &moved, role, now).is_ok()
        };
        let asked = &[(from, until)];
        let Ok(mut nodes) = self.node_search(&draft, now) else { return Vec::new() };
        nodes.prefer_within_limits(&draft, &in_ms(asked));
        StartSearch { nodes, asked, expand: &|only| Some(vec![only]), is_accepted: &is_accepted }
            .run()
    }
}
