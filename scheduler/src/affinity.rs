//! Chooses among the rooms that would do: those that a job prefers, then those with the fewest jobs
//! that compete with it, then those with one that complements it.

use std::collections::BTreeSet;

use anthill_protocol::placement::{DEFAULT_PREFER_SECONDS, Grounds, Kind};
use jiff::Timestamp;

use crate::need::{Arrangement, Need};
use crate::priority::Turn;
use crate::rooms::{Room, Rooms};
use crate::state::after;
use crate::{Scheduler, WaitReason};

pub(crate) const KINDS: [Kind; 4] = [Kind::Cpu, Kind::Memory, Kind::Io, Kind::Communication];

/// Storage is often behind the network that messages use too.
fn rivalry(one: Kind, other: Kind) -> u32 {
    use Kind::{Communication, Io, Memory};
    match (one, other) {
        (Io, Io) => 4,
        (Memory, Memory) | (Io, Communication) | (Communication, Io) => 2,
        (Communication, Communication) => 1,
        _ => 0,
    }
}

fn complements(one: Kind, other: Kind) -> bool {
    matches!(
        (one, other),
        (Kind::Cpu, Kind::Io | Kind::Memory) | (Kind::Io | Kind::Memory, Kind::Cpu)
    )
}

impl Room<'_> {
    fn rivals(&self, kind: Option<Kind>) -> u32 {
        let each = KINDS.into_iter().zip(self.kinds);
        kind.map_or(0, |kind| each.map(|(other, count)| count * rivalry(kind, other)).sum())
    }

    fn complement(&self, kind: Option<Kind>) -> Option<Kind> {
        let kind = kind?;
        KINDS.into_iter().find(|&other| self.kinds[other as usize] > 0 && complements(kind, other))
    }
}

impl Rooms<'_> {
    /// Whether no job anywhere makes one room better than another for this kind.
    fn is_indifferent(&self, kind: Kind) -> bool {
        let matters = |other: Kind| rivalry(kind, other) > 0 || complements(kind, other);
        !KINDS.into_iter().any(|other| self.has_kind[other as usize] && matters(other))
    }

    /// Whether its tasks are all on those rooms, or if it needs more than those, on all of them.
    fn honours(chosen: &Arrangement, preferred: &BTreeSet<usize>) -> bool {
        let hits = chosen.iter().filter(|(room, _)| preferred.contains(room)).count();
        hits > 0 && hits == chosen.len().min(preferred.len())
    }

    fn best(
        &self,
        turn: &Turn,
        need: &Need,
        (kind, preferred): (Option<Kind>, &BTreeSet<usize>),
    ) -> Option<Arrangement> {
        let has = |room: &Room| room.unpromised(room.free_for(need), turn.stay);
        let mut rooms: Vec<usize> = self.with_room_for(turn, need).collect();
        rooms.sort_by_cached_key(|n| {
            let room = &self.all[*n];
            let (is_loaded, is_alone) = (room.withheld.cpus > 0, room.complement(kind).is_none());
            (!preferred.contains(n), is_loaded, room.rivals(kind), is_alone)
        });
        let own = rooms.iter().copied().take_while(|room| preferred.contains(room));
        self.choose(turn, need, own, has)
            .or_else(|| self.choose(turn, need, rooms.into_iter(), has))
    }
}

impl Scheduler {
    /// Of the nodes that the job prefers, those that are up and could ever hold it.
    pub(crate) fn preferred_rooms(
        &self,
        rooms: &Rooms,
        turn: &Turn,
        need: &Need,
    ) -> BTreeSet<usize> {
        let could_ever = |&n: &usize| {
            let Room { name, node, offered_cpus, .. } = rooms.all[n];
            rooms.partition(turn).has(name)
                && rooms.may_run(n, turn)
                && need.fit(node.offered(), offered_cpus) >= need.fewest_tasks_on_a_node()
        };
        let named = self.preferred(turn.job).into_iter().filter_map(|name| rooms.find(name));
        named.filter(could_ever).collect()
    }

    /// How many seconds the job had to wait for its `preferred` rooms, once those are over.
    pub(crate) fn outwait_preference(
        &self,
        turn: &Turn,
        preferred: &BTreeSet<usize>,
        now_ms: i64,
    ) -> Result<u64, WaitReason> {
        let wanted = &turn.job.record.resources;
        let is_to_come = |near| self.jobs.get(&near).is_some_and(|it| it.record.ended_at.is_none());
        let has_hope = !preferred.is_empty() || wanted.near.is_some_and(is_to_come);
        let patience =
            wanted.prefer_seconds.unwrap_or(DEFAULT_PREFER_SECONDS) * u64::from(has_hope);
        let until_ms = after(turn.since_ms, Some(patience));
        if now_ms < until_ms && has_hope {
            let until = Timestamp::from_millisecond(until_ms).unwrap_or(Timestamp::MAX);
            return Err(WaitReason::Preference(until));
        }
        Ok(patience)
    }

    /// Improves on where the job would go by room alone, and says on what grounds.
    pub(crate) fn refine(
        &self,
        rooms: &Rooms,
        (turn, need): (&Turn, &Need),
        plain: &Arrangement,
        now_ms: i64,
    ) -> Result<(Option<Arrangement>, Grounds), WaitReason> {
        let wanted = &turn.job.record.resources;
        if turn.within.is_some() {
            return Ok((None, Grounds::Reserved));
        }
        let by_room = if wanted.on.is_empty() { Grounds::Fullest } else { Grounds::Named };
        let kind = self.placement_of(&turn.job.record).kind;
        let kind = kind.filter(|&it| self.rules.policy.places_by_kind && !rooms.is_indifferent(it));
        let has_preference = wanted.near.is_some() || !wanted.prefer.is_empty();
        if kind.is_none() && !has_preference {
            return Ok((None, by_room));
        }
        let preferred = self.preferred_rooms(rooms, turn, need);
        let best = rooms.best(turn, need, (kind, &preferred));
        let chosen = best.as_ref().unwrap_or(plain);
        let rivals = |some: &Arrangement| -> u32 {
            some.iter().map(|&(room, _)| rooms.all[room].rivals(kind)).sum()
        };
        let complement = chosen.iter().find_map(|&(room, _)| rooms.all[room].complement(kind));
        let grounds = if Rooms::honours(chosen, &preferred) {
            let is_named = wanted.prefer.contains(rooms.all[chosen[0].0].name);
            wanted.near.filter(|_| !is_named).map_or(Grounds::Preferred, Grounds::Near)
        } else if has_preference {
            Grounds::NotPreferred(self.outwait_preference(turn, &preferred, now_ms)?)
        } else if rivals(chosen) > 0 {
            Grounds::Crowded
        } else if rivals(plain) > 0 {
            Grounds::Apart
        } else {
            complement.map_or(by_room, Grounds::Beside)
        };
        Ok((best, grounds))
    }
}
