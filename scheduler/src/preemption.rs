//! Finds the jobs of lower tiers that would have to make room for one that waits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::rules::Preemption;
use anthill_protocol::{AttemptId, JobId};

use crate::need::Amount;
use crate::priority::Turn;
use crate::rooms::{Future, Rooms};
use crate::{Job, Scheduler};

struct Victim<'a> {
    job: &'a Job,
    room: usize,
    frees: Amount,
    /// Its CPUs there, if other jobs may have them too.
    shared_slots: Vec<u32>,
}

impl Scheduler {
    /// Those that are ending anyway come first, then the lowest tier, and in it the youngest.
    fn victims(&self, rooms: &Rooms, future: &Future, tier: i32) -> Vec<Victim<'_>> {
        let mut victims = Vec::new();
        for room in (0..rooms.all.len()).filter(|&room| future.free[room].is_some()) {
            rooms.spend(16 * rooms.all[room].node.holdings.len());
            let holdings = rooms.all[room].node.holdings.iter();
            for (id, holding) in
                holdings.filter(|(id, it)| it.within.is_none() && !id.is_reservation())
            {
                let job = &self.jobs[id];
                let Some(partition) = self.rules.partitions.get(&job.record.resources.partition)
                else {
                    continue;
                };
                let frees = match partition.preemption {
                    _ if job.is_stopping() => holding.in_use(),
                    _ if partition.tier >= tier || holding.is_suspended => continue,
                    Preemption::Off => continue,
                    Preemption::Requeue => holding.amount,
                    Preemption::Suspend => {
                        Amount { cpus: holding.amount.cpus, ..Amount::default() }
                    }
                };
                let order =
                    (!job.is_stopping(), partition.tier, Reverse((job.record.started_at, *id)));
                let takes_turns = holding.rota.is_some() && !holding.is_suspended;
                let shared_slots = holding.slots().take_while(|_| takes_turns).collect();
                victims.push((order, Victim { job, room, frees, shared_slots }));
            }
        }
        victims.sort_by_key(|(order, _)| *order);
        // A shared CPU is freed by the last of its jobs to go.
        let mut gone = BTreeSet::new();
        for (_, Victim { job, room, frees, shared_slots }) in
            victims.iter_mut().filter(|(_, one)| !one.shared_slots.is_empty())
        {
            gone.insert((*room, job.record.id));
            let holdings = rooms.all[*room].node.holdings.iter();
            let staying =
                holdings.filter(|(id, held)| !held.is_suspended && !gone.contains(&(*room, **id)));
            let kept: BTreeSet<u32> = staying.flat_map(|(_, held)| held.slots()).collect();
            frees.cpus = shared_slots.iter().filter(|slot| !kept.contains(slot)).count() as i64;
        }
        victims.into_iter().map(|(_, victim)| victim).collect()
    }

    /// Claims rooms for the job, and returns whom to preempt there. `None` if that would not do.
    pub(crate) fn preempt_for(
        &self,
        turn: &Turn,
        rooms: &mut Rooms,
        now_ms: i64,
    ) -> Option<Vec<AttemptId>> {
        let mut future = Future::new(rooms, turn, |room| {
            rooms.all[room].claim.is_none().then(|| rooms.all[room].free_for(&turn.need))
        });
        for one in rooms.hindrances(turn, now_ms).iter().take_while(|one| one.at_ms <= now_ms) {
            future.release(one.room, one.amount);
        }
        let mut victims = self.victims(rooms, &future, turn.tier);
        let enough = victims.iter().position(|victim| {
            future.release(victim.room, victim.frees);
            future.is_enough()
        })?;
        victims.truncate(enough + 1);
        let most = rooms.partition(turn).max_nodes.unwrap_or(u32::MAX) as usize;
        let chosen = future.arrange().filter(|chosen| chosen.len() <= most)?;

        // Spares those that the job can do without after all, the most deserving first.
        let tasks: BTreeMap<usize, u32> = chosen.iter().copied().collect();
        let (mut free, mut seen, mut preempted) =
            (future.free, BTreeSet::<JobId>::new(), Vec::new());
        let mut needed = BTreeSet::new();
        for Victim { job, room, frees, shared_slots } in
            victims.into_iter().rev().filter(|one| !one.job.is_stopping())
        {
            let (Some(&tasks), Some(left)) = (tasks.get(&room), &mut free[room]) else { continue };
            let is_in_the_way = shared_slots.iter().any(|slot| needed.contains(&(room, *slot)));
            if !is_in_the_way && turn.need.fit(*left - frees, rooms.all[room].offered_cpus) >= tasks
            {
                *left -= frees;
            } else {
                needed.extend(shared_slots.into_iter().map(|slot| (room, slot)));
                preempted.extend(seen.insert(job.record.id).then(|| job.record.attempt_id()));
            }
        }
        let free = chosen.iter().filter_map(|&(room, _)| free[room]).collect();
        rooms.claim(turn, &chosen, free, now_ms);
        Some(preempted)
    }
}
