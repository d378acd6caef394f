//! The live nodes' room, as one pass over the queue uses it up.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;

use anthill_protocol::placement::Kind;
use anthill_protocol::rules::{Partition, Preemption};
use anthill_protocol::{JobId, Name};

use crate::calendar::{Calendar, LEAD_MS, MARGIN_MS, Stay};
use crate::need::{Amount, Arrangement, Need, Tally};
use crate::priority::Turn;
use crate::state::NEVER;
use crate::{LiveNode, Node, Scheduler};

/// How many looks at a node one pass may take. The jobs that it does not reach wait for the next.
const EFFORT: usize = 1_000_000;
/// A job that asks for this much of a node's memory is asking for all of it.
const WHOLE_MEMORY_PERCENT: i64 = 80;

/// A waiting job's hold on a node, so that later ones cannot delay it.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) job: JobId,
    pub(crate) from_ms: i64,
    /// What will be left over once that job has started.
    pub(crate) spare: Amount,
}

pub(crate) struct Room<'a> {
    pub(crate) name: &'a Name,
    pub(crate) node: &'a Node,
    pub(crate) offered_cpus: u32,
    pub(crate) free: Amount,
    /// What is free by the books, but used by other programs.
    pub(crate) withheld: Amount,
    is_recalled: bool,
    pub(crate) claim: Option<Claim>,
    pub(crate) calendar: Calendar,
    /// What this pass has started in each reservation.
    lent: Vec<(JobId, Amount)>,
    /// How many jobs of each kind it has.
    pub(crate) kinds: [u32; 4],
    /// By this pass.
    pub(crate) has_changed: bool,
}

impl Room<'_> {
    /// From this much on, a job is given the node's memory without a comparison with what is
    /// available. The kernel and the daemons always use some, so such a job could otherwise never
    /// start. `None` if other programs use over half, or if the node's owner sets the terms.
    fn whole_memory_bytes(&self) -> Option<i64> {
        let offered = self.node.offered().memory_bytes;
        let is_mostly_ours = (1..=offered / 2).contains(&self.withheld.memory_bytes);
        (is_mostly_ours && !self.is_recalled && !self.node.inventory.has_owner)
            .then_some(offered / 100 * WHOLE_MEMORY_PERCENT)
    }

    /// What is free for a job with this need.
    pub(crate) fn free_for(&self, need: &Need) -> Amount {
        let memory_bytes = need.most_memory_on_a_node(self.offered_cpus);
        if memory_bytes > 0 && self.whole_memory_bytes().is_some_and(|all| memory_bytes >= all) {
            self.free + Amount { memory_bytes: self.withheld.memory_bytes, ..Amount::default() }
        } else {
            self.free
        }
    }

    /// The claim that a job would get in the way of, if it lasts until then.
    fn claim_against(&self, until_ms: i64) -> Option<&Claim> {
        self.claim.as_ref().filter(|claim| until_ms > claim.from_ms || claim.from_ms == NEVER)
    }

    /// What neither a waiting job nor a reservation would need, of `free`.
    pub(crate) fn unpromised(&self, free: Amount, stay: Stay) -> Amount {
        let free = self.claim_against(stay.until_ms).map_or(free, |claim| free.min(claim.spare));
        if self.calendar.is_empty() { free } else { free.min(self.calendar.spare(stay)) }
    }

    /// Other programs' load does not count, since it is as a rule the holder's own.
    fn left_in(&self, id: JobId) -> Amount {
        let lent = self.lent.iter().filter(|(of, _)| *of == id).map(|(_, amount)| *amount);
        (self.node.left_in(id) - lent.sum()).min(if self.is_recalled {
            self.free
        } else {
            self.free + self.withheld
        })
    }
}

/// Something that a room will get back.
#[derive(Clone, Copy)]
pub(crate) struct Release {
    pub(crate) at_ms: i64,
    pub(crate) room: usize,
    pub(crate) amount: Amount,
}

/// Rooms in groups, each with the CPUs that it had free when first looked at, in order of those.
type Pool = [Vec<(i64, usize)>; 4];

pub(crate) struct Rooms<'a> {
    /// By name.
    pub(crate) all: Vec<Room<'a>>,
    /// Each partition's rooms. The fullest go first, which keeps whole nodes free for wide jobs,
    /// and those that other programs are using go last.
    pools: Vec<(&'a Partition, OnceCell<Pool>)>,
    /// By the jobs that were running before it, the earliest first.
    old_releases: OnceCell<Vec<Release>>,
    pub(crate) free_cpus: i64,
    has_loaded: bool,
    /// The least request that is for all of some room's memory, and the most CPUs of any room.
    whole_memory_bytes: i64,
    most_cpus: u32,
    pub(crate) has_kind: [bool; 4],
    /// Those that have reservations, now or later.
    pub(crate) booked: Vec<usize>,
    /// By the jobs that this pass starts.
    pub(crate) new_releases: Vec<Release>,
    effort: Cell<usize>,
}

impl<'a> Rooms<'a> {
    pub(crate) fn new(
        scheduler: &'a Scheduler,
        live: &BTreeMap<Name, LiveNode>,
        now_ms: i64,
    ) -> Self {
        let all = scheduler.nodes.iter().filter_map(|(name, node)| {
            let live = live.get(name).filter(|_| node.closure.is_none())?;
            let free = node.usable(live);
            let (offered_cpus, withheld) = (node.inventory.offered_cpus, node.free() - free);
            let (calendar, lent) = (node.calendar(now_ms), Vec::new());
            let (claim, mut kinds, has_changed) = (None, [0; 4], false);
            node.holdings
                .values()
                .filter_map(|held| held.kind)
                .for_each(|it| kinds[it as usize] += 1);
            Some(Room {
                name,
                node,
                offered_cpus,
                free,
                withheld,
                is_recalled: live.is_recalled,
                claim,
                calendar,
                lent,
                kinds,
                has_changed,
            })
        });
        let all: Vec<Room> = all.collect();
        Self {
            free_cpus: all.iter().map(|room| room.free.cpus.max(0)).sum(),
            booked: (0..all.len()).filter(|&room| !all[room].calendar.is_empty()).collect(),
            has_loaded: all.iter().any(|room| room.withheld.cpus > 0),
            whole_memory_bytes: all
                .iter()
                .filter_map(Room::whole_memory_bytes)
                .min()
                .unwrap_or(i64::MAX),
            most_cpus: all.iter().map(|room| room.offered_cpus).max().unwrap_or(0),
            has_kind: std::array::from_fn(|kind| all.iter().any(|room| room.kinds[kind] > 0)),
            pools: scheduler.rules.partitions.values().map(|one| (one, OnceCell::new())).collect(),
            all,
            old_releases: OnceCell::new(),
            new_releases: Vec::new(),
            effort: Cell::new(0),
        }
    }

    pub(crate) fn partition(&self, turn: &Turn) -> &'a Partition {
        self.pools[turn.partition].0
    }

    pub(crate) fn spend(&self, looks: usize) {
        self.effort.set(self.effort.get() + looks);
    }

    /// Whether the job may fit where one that asks for less memory does not.
    pub(crate) fn may_want_whole_memory(&self, need: &Need) -> bool {
        need.most_memory_on_a_node(self.most_cpus) >= self.whole_memory_bytes
    }

    pub(crate) fn looks(&self) -> usize {
        self.effort.get()
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.effort.get() > EFFORT
    }

    pub(crate) fn refresh(&self) {
        self.effort.set(0);
    }

    pub(crate) fn find(&self, name: &Name) -> Option<usize> {
        self.all.binary_search_by_key(&name, |room| room.name).ok()
    }

    fn pool(&self, partition: &Partition, rooms: impl Iterator<Item = usize>) -> Pool {
        let mut pool = Pool::default();
        for n in rooms.filter(|&n| partition.has(self.all[n].name)) {
            let Room { withheld, free, .. } = &self.all[n];
            // A job that needs no GPU should not strand one.
            pool[2 * usize::from(withheld.cpus > 0) + usize::from(free.gpus > 0)]
                .push((free.cpus, n));
        }
        pool.iter_mut().for_each(|group| group.sort_unstable());
        pool
    }

    /// The rooms of the job's partition, or those of them that it names, in order of preference.
    pub(crate) fn in_reach(&self, turn: &Turn) -> impl Iterator<Item = usize> + Clone {
        self.in_reach_with(turn, i64::MIN)
    }

    /// The same, without some that have fewer CPUs free.
    fn in_reach_with(&self, turn: &Turn, cpus: i64) -> impl Iterator<Item = usize> + Clone {
        let ((partition, pool), on) = (&self.pools[turn.partition], &turn.job.record.resources.on);
        let named = self.pool(partition, on.iter().filter_map(|name| self.find(name)));
        self.spend(8 * on.len());
        let groups = match on.is_empty() {
            true => &pool.get_or_init(|| self.pool(partition, 0..self.all.len()))[..],
            false => &[],
        };
        let rooms = groups
            .iter()
            .flat_map(move |group| &group[group.partition_point(|(free, _)| *free < cpus)..]);
        rooms
            .copied()
            .chain(named.into_iter().flatten())
            .map(|(_, room)| room)
            .inspect(|_| self.spend(1))
    }

    pub(crate) fn may_run(&self, room: usize, turn: &Turn) -> bool {
        self.spend(4);
        self.all[room].node.may_run(self.all[room].name, &turn.job.record)
    }

    /// Where the job would go, if each room had what `has` says.
    pub(crate) fn arrange(
        &self,
        turn: &Turn,
        need: &Need,
        has: impl Fn(&Room) -> Amount,
    ) -> Option<Arrangement> {
        self.choose(turn, need, self.in_reach(turn), has)
    }

    /// Where it can go now.
    pub(crate) fn place(&self, turn: &Turn, need: &Need) -> Option<Arrangement> {
        if let Some(id) = turn.within {
            self.spend(self.booked.len());
            let rooms = self.booked.iter().map(|&n| (n, &self.all[n]));
            let own = rooms
                .filter(|(n, room)| room.node.bookings.contains_key(&id) && self.may_run(*n, turn));
            return need
                .arrange(own.map(|(n, room)| (n, need.fit(room.left_in(id), room.offered_cpus))));
        }
        let rooms = self.with_room_for(turn, need);
        self.choose(turn, need, rooms, |room| room.unpromised(room.free_for(need), turn.stay))
    }

    /// Those that may have enough CPUs free now.
    pub(crate) fn with_room_for(
        &self,
        turn: &Turn,
        need: &Need,
    ) -> impl Iterator<Item = usize> + Clone {
        let cpus = need.amount(need.fewest_tasks_on_a_node(), 0).cpus;
        self.in_reach_with(turn, if cpus > 0 { cpus } else { i64::MIN })
    }

    pub(crate) fn choose(
        &self,
        turn: &Turn,
        need: &Need,
        rooms: impl Iterator<Item = usize> + Clone,
        has: impl Fn(&Room) -> Amount,
    ) -> Option<Arrangement> {
        let fits = rooms.map(|n| (n, need.fit(has(&self.all[n]), self.all[n].offered_cpus)));
        let fits = fits.filter(|&(n, fit)| fit > 0 && self.may_run(n, turn));
        // Packing takes the emptiest nodes, which would otherwise include loaded ones.
        let unloaded = fits.clone().filter(|&(n, _)| self.all[n].withheld.cpus == 0);
        let is_allowed = |chosen: &Arrangement| {
            self.partition(turn).max_nodes.is_none_or(|most| chosen.len() <= most as usize)
        };
        let packed =
            (need.nodes.is_none() && self.has_loaded).then(|| need.arrange(unloaded)).flatten();
        packed.filter(is_allowed).or_else(|| need.arrange(fits).filter(is_allowed))
    }

    pub(crate) fn take(&mut self, place: usize, amount: Amount, stay: Stay, within: Option<JobId>) {
        let room = &mut self.all[place];
        if let Some(id) = within {
            room.lent.push((id, amount));
        } else {
            self.new_releases.push(Release { at_ms: stay.until_ms, room: place, amount });
            room.calendar.take(amount, stay);
            if room.claim_against(stay.until_ms).is_some() {
                room.claim.iter_mut().for_each(|claim| claim.spare -= amount);
            }
        }
        self.free_cpus -= amount.cpus.min(room.free.cpus.max(0));
        (room.free, room.has_changed) = (room.free - amount, true);
    }

    pub(crate) fn count_kind(&mut self, place: usize, kind: Kind) {
        self.all[place].kinds[kind as usize] += 1;
        self.has_kind[kind as usize] = true;
    }

    /// How reservations change what each room has for the job, by when it would start. A booking
    /// is in its way from as long before as the job lasts, and covers the jobs that are in it.
    pub(crate) fn hindrances(&self, turn: &Turn, now_ms: i64) -> Vec<Release> {
        let lasts_ms = match turn.stay.yields {
            Preemption::Off => (turn.stay.certain_until_ms - now_ms).saturating_add(MARGIN_MS),
            _ => LEAD_MS,
        };
        let mut all = Vec::new();
        for &room in &self.booked {
            let Room { node, lent, .. } = &self.all[room];
            let amount = node.lent(None) + lent.iter().map(|(_, amount)| *amount).sum();
            all.push(Release { at_ms: now_ms, room, amount });
            let mut changes = BTreeMap::<i64, Amount>::new();
            for one in node.bookings.values() {
                let from_ms = one.from_ms.saturating_sub(lasts_ms).max(now_ms);
                *changes.entry(from_ms).or_default() += one.amount;
                *changes.entry(one.until_ms.max(now_ms)).or_default() -= one.amount;
            }
            // Bookings that follow each other are both in the way, but do not add up.
            let booked = node.booked(now_ms, None).into_iter().map(|(_, amount)| amount);
            let (peak, mut sum) = (booked.fold(Amount::default(), Amount::max), Amount::default());
            for (at_ms, change) in changes {
                let before = sum.min(peak);
                sum += change;
                all.push(Release { at_ms, room, amount: before - sum.min(peak) });
            }
        }
        self.spend(4 * all.len());
        all.sort_by_key(|one| one.at_ms);
        all
    }

    /// Those of the running jobs and of the ones just started, the earliest first. A job that is
    /// past its limit, or is being stopped, is about to end.
    pub(crate) fn releases(&self, now_ms: i64) -> Vec<Release> {
        let old = self.old_releases.get_or_init(|| {
            let held = self.all.iter().enumerate().flat_map(|(room, Room { node, .. })| {
                let holdings = node.holdings.values().filter(|held| held.within.is_none());
                holdings.map(move |held| Release {
                    at_ms: held.until_ms.max(now_ms),
                    room,
                    amount: held.in_use(),
                })
            });
            let mut releases: Vec<Release> = held.collect();
            releases.sort_unstable_by_key(|release| release.at_ms);
            releases
        });
        let mut releases = [old, &self.new_releases[..]].concat();
        releases.sort_by_key(|release| release.at_ms);
        self.spend(releases.len() / 4);
        releases
    }
}

/// What some rooms will have for one job, as they get things back.
pub(crate) struct Future<'a> {
    rooms: &'a Rooms<'a>,
    turn: &'a Turn<'a>,
    /// `None` for a room that is not in question.
    pub(crate) free: Vec<Option<Amount>>,
    tally: Tally,
    is_enough: bool,
}

impl<'a> Future<'a> {
    /// Over the rooms that the job may use, and to which `has` gives something.
    pub(crate) fn new(
        rooms: &'a Rooms<'a>,
        turn: &'a Turn<'a>,
        has: impl Fn(usize) -> Option<Amount>,
    ) -> Self {
        let free = vec![None; rooms.all.len()];
        let mut future = Self { rooms, turn, free, tally: Tally::default(), is_enough: false };
        for room in rooms.in_reach(turn) {
            if let Some(amount) = has(room).filter(|_| rooms.may_run(room, turn)) {
                future.free[room] = Some(amount);
                future.is_enough = future.tally.change(&turn.need, 0, future.fit(room));
            }
        }
        future
    }

    pub(crate) fn fit(&self, room: usize) -> u32 {
        self.free[room]
            .map_or(0, |free| self.turn.need.fit(free, self.rooms.all[room].offered_cpus))
    }

    pub(crate) fn is_enough(&self) -> bool {
        self.is_enough
    }

    pub(crate) fn release(&mut self, room: usize, amount: Amount) {
        let before = self.fit(room);
        if let Some(free) = &mut self.free[room] {
            *free += amount;
            self.is_enough = self.tally.change(&self.turn.need, before, self.fit(room));
        }
    }

    /// Takes the rooms that are nearest to having room now, so that the choice stays the same from
    /// pass to pass.
    pub(crate) fn arrange(&self) -> Option<Arrangement> {
        let fits = self.rooms.in_reach(self.turn).map(|room| (room, self.fit(room)));
        let mut fits: Arrangement = fits.filter(|(_, fit)| *fit > 0).collect();
        fits.sort_by_key(|&(room, _)| (-self.rooms.all[room].free.cpus, room));
        self.turn.need.arrange(fits.into_iter())
    }
}
