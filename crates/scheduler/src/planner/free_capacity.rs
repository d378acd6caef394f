//! The free capacity of the live nodes, which a scheduling pass uses up as it places jobs.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;

use anthill_protocol::config::rules::{Partition, Preemption};
use anthill_protocol::job::placement::WorkloadClass;
use anthill_protocol::{JobId, Name};

use super::queue_order::QueueEntry;
use crate::state::calendar::{Calendar, EXIT_MARGIN_MS, Occupancy, PREEMPTION_LEAD_MS};
use crate::state::demand::{Amount, Arrangement, Demand, FitCounter};
use crate::state::node::{LiveNode, Node};
use crate::state::{NEVER, Scheduler};

/// The most checks of whether a job fits on a node that one pass may make. Jobs that the pass does
/// not reach wait for the next one.
const MAX_NODE_CHECKS: usize = 1_000_000;
/// A job that requests at least this percentage of a node's memory is treated as requesting all of
/// it.
const WHOLE_MEMORY_PERCENT: i64 = 80;

/// A waiting job's backfill claim on a node, which keeps later jobs from delaying it.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) job: JobId,
    pub(crate) from_ms: i64,
    /// The capacity that will be left once the claiming job has started.
    pub(crate) spare: Amount,
}

/// One live node's capacity during a scheduling pass.
pub(crate) struct NodeCapacity<'a> {
    pub(crate) name: &'a Name,
    pub(crate) node: &'a Node,
    pub(crate) offered_cpus: u32,
    pub(crate) free: Amount,
    /// Resources that are unallocated but used by other programs.
    pub(crate) withheld: Amount,
    is_reclaimed_by_owner: bool,
    is_workstation: bool,
    /// The smallest request that counts as all of the node's memory. See [`whole_memory_bytes`].
    whole_memory_bytes: Option<i64>,
    pub(crate) claim: Option<Claim>,
    pub(crate) calendar: Calendar,
    /// The resources that this pass has allocated inside each reservation.
    started_in_reservations: Vec<(JobId, Amount)>,
    /// The number of jobs of each kind on the node.
    pub(crate) kinds: [u32; 4],
    /// Whether this pass has allocated anything on the node.
    pub(crate) has_changed: bool,
}

/// Returns the smallest memory request that counts as asking for all of the node's memory. Such a
/// job may start even if less than it asks for is available. The kernel and daemons always use some
/// memory, so the job could otherwise never start.
///
/// Returns `None` if other programs use over half of the memory, or if the node has an owner.
fn whole_memory_bytes(node: &Node, live: &LiveNode, withheld: Amount) -> Option<i64> {
    let offered = node.offered().memory_bytes;
    let is_mostly_ours = (1..=offered / 2).contains(&withheld.memory_bytes);
    (is_mostly_ours && !live.is_reclaimed_by_owner && !node.inventory.has_owner)
        .then_some(offered / 100 * WHOLE_MEMORY_PERCENT)
}

impl NodeCapacity<'_> {
    /// Returns the resources that are free for a job with this demand.
    pub(crate) fn free_for(&self, demand: &Demand) -> Amount {
        let memory_bytes = demand.max_memory_per_node(self.offered_cpus);
        if memory_bytes > 0 && self.whole_memory_bytes.is_some_and(|all| memory_bytes >= all) {
            self.free + Amount { memory_bytes: self.withheld.memory_bytes, ..Amount::default() }
        } else {
            self.free
        }
    }

    /// Returns the claim that a job running until `until_ms` would delay.
    fn conflicting_claim(&self, until_ms: i64) -> Option<&Claim> {
        self.claim.as_ref().filter(|claim| until_ms > claim.from_ms || claim.from_ms == NEVER)
    }

    /// Returns the part of `free` that neither a backfill claim nor a reservation needs during
    /// `occupancy`.
    pub(crate) fn unclaimed(&self, free: Amount, occupancy: Occupancy) -> Amount {
        let free =
            self.conflicting_claim(occupancy.until_ms).map_or(free, |claim| free.min(claim.spare));
        if self.calendar.is_empty() { free } else { free.min(self.calendar.spare(occupancy)) }
    }

    /// Returns the free part of a reservation. Load from other programs is ignored, because it is
    /// usually the holder's own.
    fn free_in_reservation(&self, id: JobId) -> Amount {
        let started_in_reservations = self
            .started_in_reservations
            .iter()
            .filter(|(of, _)| *of == id)
            .map(|(_, amount)| *amount);
        (self.node.free_in_reservation(id) - started_in_reservations.sum())
            .min(if self.is_reclaimed_by_owner { self.free } else { self.free + self.withheld })
    }
}

/// Resources that a node will get back at a given time.
#[derive(Clone, Copy)]
pub(crate) struct Release {
    pub(crate) at_ms: i64,
    pub(crate) node_index: usize,
    pub(crate) amount: Amount,
}

/// A partition's nodes in four groups, in order of preference: by whether other programs load them,
/// and then by whether they have free GPUs. Each entry is a node's number of free CPUs and its
/// index, and each group is sorted.
type NodePool = [Vec<(i64, usize)>; 4];

/// The capacity of all nodes that are reporting and in service, during a scheduling pass.
pub(crate) struct FreeCapacity<'a> {
    /// The nodes, sorted by name.
    pub(crate) nodes: Vec<NodeCapacity<'a>>,
    /// Each partition's nodes. The fullest come first, which keeps whole nodes free for wide jobs,
    /// and nodes loaded by other programs come last.
    pools: Vec<(&'a Partition, OnceCell<NodePool>)>,
    /// The resources that jobs from before this pass will free when they end, earliest first.
    old_releases: OnceCell<Vec<Release>>,
    pub(crate) free_cpus: i64,
    has_loaded_nodes: bool,
    /// The smallest request that counts as all of some node's memory.
    whole_memory_bytes: i64,
    max_node_cpus: u32,
    pub(crate) has_kind: [bool; 4],
    /// The indexes of the nodes that have current or future reservations.
    pub(crate) reserved_nodes: Vec<usize>,
    /// The resources that the jobs started by this pass will free when they end.
    pub(crate) new_releases: Vec<Release>,
    node_checks: Cell<usize>,
}

impl<'a> FreeCapacity<'a> {
    pub(crate) fn new(
        scheduler: &'a Scheduler,
        live: &BTreeMap<Name, LiveNode>,
        now_ms: i64,
    ) -> Self {
        // Both maps are sorted by name, so one walk through them pairs their entries.
        let mut live = live.iter().peekable();
        let usable = scheduler.nodes.iter().filter_map(|(name, node)| {
            while live.next_if(|(other, _)| *other != name && *other < name).is_some() {}
            let (_, live) = live.next_if(|(other, _)| *other == name)?;
            if node.drain_state.is_some() {
                return None;
            }
            let free = node.usable(live);
            let offered_cpus = node.inventory.offered_cpus;
            let withheld = node.free() - free;
            let calendar = node.calendar(now_ms);
            let started_in_reservations = Vec::new();
            let claim = None;
            let mut kinds = [0; 4];
            let has_changed = false;
            for it in node.holdings.values().filter_map(|held| held.kind) {
                kinds[it as usize] += 1;
            }
            Some(NodeCapacity {
                name,
                node,
                offered_cpus,
                free,
                withheld,
                is_reclaimed_by_owner: live.is_reclaimed_by_owner,
                is_workstation: node.is_workstation,
                whole_memory_bytes: whole_memory_bytes(node, live, withheld),
                claim,
                calendar,
                started_in_reservations,
                kinds,
                has_changed,
            })
        });
        let mut nodes = Vec::<NodeCapacity>::with_capacity(scheduler.nodes.len());
        nodes.extend(usable);
        Self {
            free_cpus: nodes.iter().map(|candidate| candidate.free.cpus.max(0)).sum(),
            reserved_nodes: (0..nodes.len())
                .filter(|&candidate| !nodes[candidate].calendar.is_empty())
                .collect(),
            has_loaded_nodes: nodes.iter().any(|candidate| candidate.withheld.cpus > 0),
            whole_memory_bytes: nodes
                .iter()
                .filter_map(|candidate| candidate.whole_memory_bytes)
                .min()
                .unwrap_or(i64::MAX),
            max_node_cpus: nodes.iter().map(|candidate| candidate.offered_cpus).max().unwrap_or(0),
            has_kind: std::array::from_fn(|kind| {
                nodes.iter().any(|candidate| candidate.kinds[kind] > 0)
            }),
            pools: scheduler.rules.partitions.values().map(|one| (one, OnceCell::new())).collect(),
            nodes,
            old_releases: OnceCell::new(),
            new_releases: Vec::new(),
            node_checks: Cell::new(0),
        }
    }

    pub(crate) fn partition(&self, entry: &QueueEntry) -> &'a Partition {
        self.pools[entry.partition].0
    }

    /// Returns the most nodes that the job's partition and its class of service allow it.
    pub(crate) fn max_nodes(&self, entry: &QueueEntry) -> Option<u32> {
        let of_class = entry.qos.and_then(|qos| qos.max_nodes);
        self.partition(entry).max_nodes.into_iter().chain(of_class).min()
    }

    pub(crate) fn count_checks(&self, checks: usize) {
        self.node_checks.set(self.node_checks.get() + checks);
    }

    /// Whether the job may count as asking for all of some node's memory. Such a job can start
    /// where a job that asks for less cannot. The fact that a smaller job did not fit therefore
    /// does not rule this job out.
    pub(crate) fn may_want_whole_memory(&self, demand: &Demand) -> bool {
        demand.max_memory_per_node(self.max_node_cpus) >= self.whole_memory_bytes
    }

    pub(crate) fn checks_made(&self) -> usize {
        self.node_checks.get()
    }

    pub(crate) fn is_over_budget(&self) -> bool {
        self.node_checks.get() > MAX_NODE_CHECKS
    }

    pub(crate) fn reset_budget(&self) {
        self.node_checks.set(0);
    }

    pub(crate) fn index_of(&self, name: &Name) -> Option<usize> {
        self.nodes.binary_search_by_key(&name, |candidate| candidate.name).ok()
    }

    fn pool(&self, partition: &Partition, candidates: impl Iterator<Item = usize>) -> NodePool {
        let mut pool = NodePool::default();
        for n in candidates.filter(|&n| partition.contains(self.nodes[n].name)) {
            let NodeCapacity { withheld, free, .. } = &self.nodes[n];
            // Nodes with free GPUs come later, so that a job that needs no GPU does not take the
            // CPUs that a GPU job would need there.
            pool[2 * usize::from(withheld.cpus > 0) + usize::from(free.gpus > 0)]
                .push((free.cpus, n));
        }
        for group in pool.iter_mut() {
            group.sort_unstable();
        }
        pool
    }

    /// Lists the nodes in the job's partition, or only those that the job names, in order of
    /// preference.
    pub(crate) fn eligible_nodes(&self, entry: &QueueEntry) -> impl Iterator<Item = usize> + Clone {
        self.eligible_nodes_with_cpus(entry, i64::MIN)
    }

    /// Like [`Self::eligible_nodes`], but skips some nodes that have fewer than `cpus` CPUs free.
    fn eligible_nodes_with_cpus(
        &self,
        entry: &QueueEntry,
        cpus: i64,
    ) -> impl Iterator<Item = usize> + Clone {
        let (partition, pool) = &self.pools[entry.partition];
        let on = &entry.job.record.resources.on;
        let named = self.pool(partition, on.iter().filter_map(|name| self.index_of(name)));
        self.count_checks(8 * on.len());
        let groups = match on.is_empty() {
            true => &pool.get_or_init(|| self.pool(partition, 0..self.nodes.len()))[..],
            false => &[],
        };
        let candidates = groups
            .iter()
            .flat_map(move |group| &group[group.partition_point(|(free, _)| *free < cpus)..]);
        candidates
            .copied()
            .chain(named.into_iter().flatten())
            .map(|(_, candidate)| candidate)
            .inspect(|_| self.count_checks(1))
    }

    pub(crate) fn may_run(&self, node_index: usize, entry: &QueueEntry) -> bool {
        self.count_checks(4);
        let candidate = &self.nodes[node_index];
        // This spares most jobs from reading the node's inventory, which is a cache miss.
        if entry.is_unconstrained {
            return !candidate.is_workstation;
        }
        candidate.node.may_run(candidate.name, &entry.job.record)
    }

    /// Returns where the job would be placed if each node had the resources that `available`
    /// returns.
    pub(crate) fn arrange(
        &self,
        entry: &QueueEntry,
        demand: &Demand,
        available: impl Fn(&NodeCapacity) -> Amount,
    ) -> Option<Arrangement> {
        self.choose(entry, demand, self.eligible_nodes(entry), available)
    }

    /// Returns where the job can be placed now.
    pub(crate) fn place(&self, entry: &QueueEntry, demand: &Demand) -> Option<Arrangement> {
        if let Some(id) = entry.reservation {
            self.count_checks(self.reserved_nodes.len());
            let candidates = self.reserved_nodes.iter().map(|&n| (n, &self.nodes[n]));
            let own = candidates.filter(|(n, candidate)| {
                candidate.node.bookings.contains_key(&id) && self.may_run(*n, entry)
            });
            return demand.arrange(own.map(|(n, candidate)| {
                (n, demand.fit(candidate.free_in_reservation(id), candidate.offered_cpus))
            }));
        }
        let candidates = self.nodes_with_cpus_for(entry, demand);
        self.choose(entry, demand, candidates, |candidate| {
            candidate.unclaimed(candidate.free_for(demand), entry.occupancy)
        })
    }

    /// Returns how many of the job's tasks each of its nodes currently has room for.
    pub(crate) fn fits_now(&self, entry: &QueueEntry) -> Vec<u32> {
        let demand = &entry.demand;
        let candidates = match entry.reservation {
            Some(_) => self.reserved_nodes.clone(),
            None => self.eligible_nodes(entry).collect(),
        };
        let fits = candidates.into_iter().map(|n| {
            let candidate = &self.nodes[n];
            let free = match entry.reservation {
                Some(id) => candidate.free_in_reservation(id),
                None => candidate.unclaimed(candidate.free_for(demand), entry.occupancy),
            };
            (n, demand.fit(free, candidate.offered_cpus))
        });
        fits.filter(|&(n, fit)| fit > 0 && self.may_run(n, entry)).map(|(_, fit)| fit).collect()
    }

    /// Lists the eligible nodes that may have enough CPUs free now.
    pub(crate) fn nodes_with_cpus_for(
        &self,
        entry: &QueueEntry,
        demand: &Demand,
    ) -> impl Iterator<Item = usize> + Clone {
        let cpus = demand.amount(demand.min_tasks_per_node(), 0).cpus;
        self.eligible_nodes_with_cpus(entry, if cpus > 0 { cpus } else { i64::MIN })
    }

    pub(crate) fn choose(
        &self,
        entry: &QueueEntry,
        demand: &Demand,
        candidates: impl Iterator<Item = usize> + Clone,
        available: impl Fn(&NodeCapacity) -> Amount,
    ) -> Option<Arrangement> {
        let fits = candidates
            .map(|n| (n, demand.fit(available(&self.nodes[n]), self.nodes[n].offered_cpus)));
        let fits = fits.filter(|&(n, fit)| fit > 0 && self.may_run(n, entry));
        // Try unloaded nodes first. Packing picks the emptiest nodes, which would otherwise include
        // those loaded by other programs.
        let unloaded = fits.clone().filter(|&(n, _)| self.nodes[n].withheld.cpus == 0);
        let is_allowed = |chosen: &Arrangement| {
            self.max_nodes(entry).is_none_or(|most| chosen.len() <= most as usize)
        };
        let packed = (demand.nodes.is_none() && self.has_loaded_nodes)
            .then(|| demand.arrange(unloaded))
            .flatten();
        packed.filter(is_allowed).or_else(|| demand.arrange(fits).filter(is_allowed))
    }

    pub(crate) fn take(
        &mut self,
        node_index: usize,
        amount: Amount,
        occupancy: Occupancy,
        reservation: Option<JobId>,
    ) {
        let candidate = &mut self.nodes[node_index];
        if let Some(id) = reservation {
            candidate.started_in_reservations.push((id, amount));
        } else {
            self.new_releases.push(Release { at_ms: occupancy.until_ms, node_index, amount });
            candidate.calendar.take(amount, occupancy);
            if candidate.conflicting_claim(occupancy.until_ms).is_some() {
                for claim in candidate.claim.iter_mut() {
                    claim.spare -= amount;
                }
            }
        }
        self.free_cpus -= amount.cpus.min(candidate.free.cpus.max(0));
        candidate.free -= amount;
        candidate.has_changed = true;
    }

    pub(crate) fn count_kind(&mut self, node_index: usize, kind: WorkloadClass) {
        self.nodes[node_index].kinds[kind as usize] += 1;
        self.has_kind[kind as usize] = true;
    }

    /// Returns how reservations change each node's capacity for the job, as a function of the job's
    /// start time.
    ///
    /// A job must end before a reservation begins, so the reservation starts to restrict the job
    /// one run time ahead of its own start. The reservation's amount includes the jobs that run
    /// inside it.
    pub(crate) fn reservation_changes(&self, entry: &QueueEntry, now_ms: i64) -> Vec<Release> {
        let lasts_ms = match entry.occupancy.preemption {
            Preemption::Off => {
                (entry.occupancy.certain_until_ms - now_ms).saturating_add(EXIT_MARGIN_MS)
            }
            _ => PREEMPTION_LEAD_MS,
        };
        let mut all = Vec::new();
        for &node_index in &self.reserved_nodes {
            let NodeCapacity { node, started_in_reservations, .. } = &self.nodes[node_index];
            let amount = node.used_in_reservations(None)
                + started_in_reservations.iter().map(|(_, amount)| *amount).sum();
            all.push(Release { at_ms: now_ms, node_index, amount });
            let mut changes = BTreeMap::<i64, Amount>::new();
            for one in node.bookings.values() {
                let from_ms = one.from_ms.saturating_sub(lasts_ms).max(now_ms);
                *changes.entry(from_ms).or_default() += one.amount;
                *changes.entry(one.until_ms.max(now_ms)).or_default() -= one.amount;
            }
            // Two consecutive reservations can both be in the job's way, but never hold resources
            // at the same time. So count no more than is ever reserved on the node at once.
            let booked =
                node.reserved_amounts(now_ms..=NEVER).into_iter().map(|(_, amount)| amount);
            let peak = booked.fold(Amount::default(), Amount::max);
            let mut sum = Amount::default();
            for (at_ms, change) in changes {
                let before = sum.min(peak);
                sum += change;
                all.push(Release { at_ms, node_index, amount: before - sum.min(peak) });
            }
        }
        self.count_checks(4 * all.len());
        all.sort_by_key(|one| one.at_ms);
        all
    }

    /// Returns the resources that running and just-started jobs will free, earliest first. A job
    /// that is past its limit or is being stopped counts as ending now.
    pub(crate) fn releases(&self, now_ms: i64) -> Vec<Release> {
        let old = self.old_releases.get_or_init(|| {
            let held = self.nodes.iter().enumerate().flat_map(
                |(node_index, NodeCapacity { node, .. })| {
                    let holdings = node.holdings.values().filter(|held| held.reservation.is_none());
                    holdings.map(move |held| Release {
                        at_ms: held.until_ms.max(now_ms),
                        node_index,
                        amount: held.in_use(),
                    })
                },
            );
            let mut releases: Vec<Release> = held.collect();
            releases.sort_unstable_by_key(|release| release.at_ms);
            releases
        });
        let mut releases = [old, &self.new_releases[..]].concat();
        releases.sort_by_key(|release| release.at_ms);
        self.count_checks(releases.len() / 4);
        releases
    }
}

/// The capacity that nodes will have for one job as resources are released over time.
pub(crate) struct CapacityProjection<'a> {
    capacity: &'a FreeCapacity<'a>,
    entry: &'a QueueEntry<'a>,
    /// Each node's projected free resources, or `None` for a node that is not being considered.
    pub(crate) free: Vec<Option<Amount>>,
    fit_counter: FitCounter,
    is_enough: bool,
}

impl<'a> CapacityProjection<'a> {
    /// Starts a projection over the nodes that the job may use and for which `available` returns a
    /// value.
    pub(crate) fn new(
        capacity: &'a FreeCapacity<'a>,
        entry: &'a QueueEntry<'a>,
        available: impl Fn(usize) -> Option<Amount>,
    ) -> Self {
        let free = vec![None; capacity.nodes.len()];
        let mut projection =
            Self { capacity, entry, free, fit_counter: FitCounter::default(), is_enough: false };
        for candidate in capacity.eligible_nodes(entry) {
            if let Some(amount) =
                available(candidate).filter(|_| capacity.may_run(candidate, entry))
            {
                projection.free[candidate] = Some(amount);
                projection.is_enough =
                    projection.fit_counter.update(&entry.demand, 0, projection.fit(candidate));
            }
        }
        projection
    }

    pub(crate) fn fit(&self, node_index: usize) -> u32 {
        self.free[node_index].map_or(0, |free| {
            self.entry.demand.fit(free, self.capacity.nodes[node_index].offered_cpus)
        })
    }

    pub(crate) fn is_enough(&self) -> bool {
        self.is_enough
    }

    pub(crate) fn release(&mut self, node_index: usize, amount: Amount) {
        let before = self.fit(node_index);
        if let Some(free) = &mut self.free[node_index] {
            *free += amount;
            self.is_enough =
                self.fit_counter.update(&self.entry.demand, before, self.fit(node_index));
        }
    }

    /// Chooses the nodes with the most CPUs free now, so that the choice is stable from pass to
    /// pass.
    pub(crate) fn arrange(&self) -> Option<Arrangement> {
        let fits = self
            .capacity
            .eligible_nodes(self.entry)
            .map(|candidate| (candidate, self.fit(candidate)));
        let mut fits: Arrangement = fits.filter(|(_, fit)| *fit > 0).collect();
        fits.sort_by_key(|&(candidate, _)| (-self.capacity.nodes[candidate].free.cpus, candidate));
        self.entry.demand.arrange(fits.into_iter())
    }
}
