//! Lets the jobs of a partition share CPUs, in rows that take turns.
//!
//! The books count a shared CPU once, against whichever of its jobs may keep it longest. So what is
//! free, and when more will be, stays a plain sum for backfill and for reservations.

use std::collections::BTreeSet;

use anthill_protocol::Name;
use anthill_protocol::resources::Resources;
use anthill_protocol::rota::Rota;
use anthill_protocol::rules::Partition;

use crate::calendar::Stay;
use crate::need::{Amount, Arrangement, Need};
use crate::priority::Turn;
use crate::rooms::{Room, Rooms};
use crate::{Holding, Node};

pub(crate) const MAX_JOBS_PER_CPU: u32 = 8;

/// Its place in that row, if the job takes turns at all.
pub(crate) fn rota(wanted: &Resources, partition: &Partition, row: u32) -> Option<Rota> {
    let is_apart = wanted.exclusive || wanted.shares_cpus || wanted.reservation.is_some();
    let terms = partition.time_sharing;
    (terms.is_on() && row < terms.jobs_per_cpu && !is_apart).then(|| Rota {
        partition: wanted.partition.clone(),
        terms,
        row,
    })
}

impl Holding {
    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        self.cpu_slots.iter().cloned().flatten()
    }

    pub(crate) fn alternates_with(&self, rota: Option<&Rota>) -> bool {
        self.rota.as_deref().zip(rota).is_some_and(|(ours, theirs)| ours.alternates_with(theirs))
    }
}

impl Node {
    /// To be called whenever a holding with a rota comes, goes or changes.
    pub(crate) fn count_shared_cpus(&mut self) {
        let sharing = self.holdings.values_mut().filter(|held| held.rota.is_some());
        let mut sharing: Vec<&mut Holding> = sharing.collect();
        sharing.sort_by_key(|held| (held.is_suspended, std::cmp::Reverse(held.until_ms)));
        let mut counted = BTreeSet::new();
        for held in sharing {
            held.shared_cpus = held.slots().filter(|&slot| !counted.insert(slot)).count() as i64;
        }
    }

    /// The CPUs that are in use, and on which only other rows are.
    pub(crate) fn shareable(&self, rota: &Rota) -> BTreeSet<u32> {
        let (partners, others): (Vec<_>, Vec<_>) =
            self.holdings.values().partition(|held| held.alternates_with(Some(rota)));
        let running = partners.into_iter().filter(|held| !held.is_suspended);
        let mut slots: BTreeSet<u32> = running.flat_map(Holding::slots).collect();
        others.into_iter().flat_map(Holding::slots).for_each(|slot| _ = slots.remove(&slot));
        slots
    }

    /// What a job in that row could have besides what is free.
    pub(crate) fn second_helping(&self, rota: Option<&Rota>) -> Amount {
        Amount { cpus: rota.map_or(0, |it| self.shareable(it).len() as i64), ..Amount::default() }
    }
}

impl Rooms<'_> {
    /// The first row in which the job fits on other rows' CPUs, and where. The `preferred` nodes go first.
    pub(crate) fn place_in_turns(
        &self,
        turn: &Turn,
        need: &Need,
        preferred: &BTreeSet<&Name>,
    ) -> Option<(u32, Arrangement)> {
        let (wanted, partition) = (&turn.job.record.resources, self.partition(turn));
        let rows = partition.time_sharing.jobs_per_cpu;
        let among = |is_open: &dyn Fn(&Room) -> bool| {
            let mut rotas = (0..rows).map_while(|row| rota(wanted, partition, row));
            rotas.find_map(|rota| {
                let has = |room: &Room| {
                    if is_open(room) {
                        self.in_row(room, &rota, need, turn.stay)
                    } else {
                        Amount::default()
                    }
                };
                Some((rota.row, self.arrange(turn, need, has)?))
            })
        };
        let near = (!preferred.is_empty()).then(|| among(&|room| preferred.contains(room.name)));
        near.flatten().or_else(|| among(&|_| true))
    }

    /// The books do not show what this pass has started, so such a room waits for the next.
    fn in_row(&self, room: &Room, rota: &Rota, need: &Need, stay: Stay) -> Amount {
        self.spend(8 * room.node.holdings.len());
        let more = room.node.second_helping(Some(rota).filter(|_| !room.has_changed));
        room.unpromised(room.free_for(need) + more, stay)
    }
}
