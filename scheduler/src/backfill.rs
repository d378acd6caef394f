//! Claims nodes for a job that cannot start yet. Later jobs may still use them, if they will have
//! ended by then or take only what it will leave over.

use crate::need::{Amount, Arrangement};
use crate::priority::Turn;
use crate::rooms::{Claim, Future, Rooms};
use crate::state::NEVER;

impl Rooms<'_> {
    /// Claims the unclaimed rooms on which the job can start soonest, if those would ever do.
    pub(crate) fn claim_earliest(&mut self, turn: &Turn, now_ms: i64) {
        let mut future = Future::new(self, turn, |room| {
            self.all[room].claim.is_none().then(|| self.all[room].free_for(&turn.need))
        });
        if future.free.iter().all(Option::is_none) {
            return;
        }
        let mut from_ms = now_ms;
        let mut releases = self.releases(now_ms);
        if !self.booked.is_empty() {
            releases.extend(self.hindrances(turn, now_ms));
            releases.sort_by_key(|release| release.at_ms);
        }
        for release in releases {
            if future.is_enough() && release.at_ms > from_ms && self.is_within_limits(turn, &future)
            {
                break;
            }
            future.release(release.room, release.amount);
            from_ms = release.at_ms;
        }
        let Some(chosen) = future.arrange() else { return };
        // Jobs with no time limit all end "last", so each pass would find the same room to spare,
        // and fill it again.
        let free = |room: usize| {
            future.free[room]
                .filter(|_| from_ms != NEVER)
                .unwrap_or(self.all[room].free_for(&turn.need))
        };
        let free = chosen.iter().map(|&(room, _)| free(room)).collect();
        self.claim(turn, &chosen, free, from_ms);
    }

    fn is_within_limits(&self, turn: &Turn, future: &Future) -> bool {
        let most = self.partition(turn).max_nodes.filter(|_| turn.need.nodes.is_none());
        most.is_none_or(|most| {
            self.is_spent() || future.arrange().is_some_and(|chosen| chosen.len() <= most as usize)
        })
    }

    /// `free` is what each of the chosen rooms will have by then.
    pub(crate) fn claim(
        &mut self,
        turn: &Turn,
        chosen: &Arrangement,
        free: Vec<Amount>,
        from_ms: i64,
    ) {
        for (&(room, tasks), free) in chosen.iter().zip(free) {
            let room = &mut self.all[room];
            let spare = free - turn.need.amount(tasks, room.offered_cpus);
            room.claim = Some(Claim { job: turn.job.record.id, from_ms, spare });
        }
    }

    /// Without backfill, nothing may pass the job on any node that it could use.
    pub(crate) fn claim_all(&mut self, turn: &Turn) {
        let usable = self
            .in_reach(turn)
            .filter(|&room| self.all[room].claim.is_none() && self.may_run(room, turn));
        for room in usable.collect::<Vec<_>>() {
            let claim = Claim { job: turn.job.record.id, from_ms: NEVER, spare: Amount::default() };
            self.all[room].claim = Some(claim);
        }
    }
}
