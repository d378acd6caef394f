//! One node's books: which job holds which of its CPUs and GPUs.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::job::JobRecord;
use anthill_protocol::node::Inventory;
use anthill_protocol::placement::{Grounds, Kind};
use anthill_protocol::request::Closure;
use anthill_protocol::resources::Resources;
use anthill_protocol::rota::Rota;
use anthill_protocol::rules::Preemption;
use anthill_protocol::{JobId, Name, User};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::calendar::{Booking, Stay};
use crate::need::{Amount, signed};

/// What monitoring knows of a node that is reporting now. Silent nodes have none.
#[derive(Debug, Clone, Copy, Default)]
pub struct LiveNode {
    /// So many of its CPUs are busy with work that is not ours.
    pub withheld_cpus: u32,
    /// `None` where the figure is unknown, or must not hold jobs back.
    pub memory_available_bytes: Option<u64>,
    /// Whether its owner has it to themselves.
    pub is_recalled: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    /// Which of the job's shares this is.
    pub(crate) share: usize,
    pub(crate) amount: Amount,
    pub(crate) cpu_slots: Vec<Range<u32>>,
    pub(crate) gpu_slots: Vec<u32>,
    /// A suspended job lends out its CPUs, and keeps its memory and GPUs.
    pub(crate) is_suspended: bool,
    /// The latest at which it will be given back.
    pub(crate) until_ms: i64,
    /// Since a recovery, it may have run without our knowing, so it must not be launched.
    pub(crate) in_doubt: bool,
    /// The reservation out of which it is held.
    #[serde(default)]
    pub(crate) within: Option<JobId>,
    /// How it makes way for a reservation.
    #[serde(default)]
    pub(crate) yields: Preemption,
    #[serde(default)]
    pub(crate) kind: Option<Kind>,
    #[serde(default)]
    pub(crate) rota: Option<Box<Rota>>,
    /// So many of its CPUs are counted against another job that shares them.
    #[serde(default)]
    pub(crate) shared_cpus: i64,
}

impl Holding {
    pub(crate) fn in_use(&self) -> Amount {
        let cpus = if self.is_suspended { 0 } else { self.amount.cpus - self.shared_cpus };
        Amount { cpus, ..self.amount }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub inventory: Inventory,
    pub is_workstation: bool,
    pub closure: Option<Closure>,
    /// The alerts that the closure belongs to, each with its reason.
    #[serde(default)]
    pub(crate) drained_by: BTreeMap<String, String>,
    pub holdings: BTreeMap<JobId, Holding>,
    /// Of the reservations that have yet to end.
    #[serde(default)]
    pub(crate) bookings: BTreeMap<JobId, Booking>,
}

fn length(slots: &[Range<u32>]) -> u32 {
    slots.iter().map(|range| range.end - range.start).sum()
}

/// The parts of `within` that none of `taken` covers. That is sorted by its starts.
fn gaps(within: Range<u32>, taken: &[Range<u32>]) -> Vec<Range<u32>> {
    let (mut gaps, mut next) = (Vec::new(), within.start);
    for range in taken.iter().chain([&(within.end..within.end)]) {
        gaps.extend(Some(next..range.start.min(within.end)).filter(|gap| !gap.is_empty()));
        next = next.max(range.end);
    }
    gaps
}

impl Node {
    /// Whoever owns a workstation may be root there, so a job must opt in, and not be root's.
    pub(crate) fn is_allowed(&self, name: &Name, user: &User, wanted: &Resources) -> bool {
        let is_open = match self.is_workstation {
            true if user.uid == 0 => false,
            true => wanted.on.contains(name) || wanted.workstations && wanted.on.is_empty(),
            false if user.uid == 0 && !self.inventory.allows_root_jobs => false,
            // A local cluster's nodes can have an owner, and still be trusted.
            false if wanted.workstations && !self.inventory.has_owner => false,
            false => wanted.on.is_empty() || wanted.on.contains(name),
        };
        is_open
            && !wanted.not_on.contains(name)
            && (wanted.features.is_empty() || wanted.features.is_subset(&self.inventory.features))
    }

    pub(crate) fn may_run(&self, name: &Name, job: &JobRecord) -> bool {
        self.is_allowed(name, &job.user, &job.resources)
    }

    pub(crate) fn offered(&self) -> Amount {
        let Inventory { offered_cpus, offered_memory_bytes, gpus, .. } = self.inventory;
        Amount {
            cpus: offered_cpus.into(),
            memory_bytes: signed(offered_memory_bytes),
            gpus: gpus.into(),
        }
    }

    pub fn allocated(&self) -> Amount {
        self.holdings.values().map(Holding::in_use).sum()
    }

    pub(crate) fn free(&self) -> Amount {
        self.offered() - self.allocated()
    }

    /// What is free by the books, and also in fact.
    pub(crate) fn usable(&self, live: &LiveNode) -> Amount {
        let free = self.free();
        if live.is_recalled {
            return Amount::default().min(free);
        }
        let available = live.memory_available_bytes.map_or(free.memory_bytes, signed);
        let cpus = free.cpus - i64::from(live.withheld_cpus);
        free.min(Amount { cpus, memory_bytes: available, ..free })
    }

    /// Of that, what no reservation holds.
    pub fn usable_at(&self, live: &LiveNode, now: Timestamp) -> Amount {
        let (now_ms, yields) = (now.as_millisecond(), Preemption::Off);
        self.usable(live).min(self.calendar(now_ms).spare(Stay::until(now_ms, yields)))
    }

    fn slots_of(&self, counts: impl Fn(&Holding) -> bool) -> Vec<Range<u32>> {
        let holdings = self.holdings.values().filter(|holding| counts(holding));
        let mut slots: Vec<_> = holdings.flat_map(|holding| holding.cpu_slots.clone()).collect();
        slots.sort_unstable_by_key(|range| range.start);
        slots
    }

    /// How many of a suspended job's CPUs no running job has, and how many it could have again,
    /// which counts those that it takes turns on.
    pub(crate) fn returned_cpus(&self, holding: &Holding) -> [i64; 2] {
        [None, holding.rota.as_deref()].map(|rota| {
            let taken = self.slots_of(|other| !other.is_suspended && !other.alternates_with(rota));
            let free = holding.cpu_slots.iter().map(|range| length(&gaps(range.clone(), &taken)));
            free.map(i64::from).sum()
        })
    }

    /// Free CPUs go before those that other rows have, unless the owner may be using them.
    pub(crate) fn pick_cpus_in(
        &self,
        rota: Option<&Rota>,
        count: u32,
        grounds: &Grounds,
    ) -> Vec<Range<u32>> {
        let shared = rota.map(|rota| self.shareable(rota)).unwrap_or_default();
        let shares_first = self.inventory.has_owner && *grounds == Grounds::TimeShared;
        let mut picked = self.pick_cpus(count.saturating_sub(if shares_first {
            shared.len() as u32
        } else {
            0
        }));
        picked.extend(
            shared.into_iter().take((count - length(&picked)) as usize).map(|slot| slot..slot + 1),
        );
        picked
    }

    /// Keeps to the fullest NUMA domain that will do, or else to as few as it can. The CPUs of
    /// suspended jobs go last.
    pub(crate) fn pick_cpus(&self, mut count: u32) -> Vec<Range<u32>> {
        let Inventory { numa_cpus, offered_cpus, .. } = &self.inventory;
        let sizes = if numa_cpus.is_empty() { &[*offered_cpus][..] } else { numa_cpus };
        let mut picked = Vec::new();
        for takes_lent in [false, true] {
            let mut taken = self.slots_of(|holding| !(takes_lent && holding.is_suspended));
            taken.extend(picked.iter().cloned());
            taken.sort_by_key(|range| range.start);
            let mut end = 0_u32;
            let domains = sizes.iter().map(|size| {
                let start = end;
                end = end.saturating_add(*size);
                gaps(start..end, &taken)
            });
            let mut domains: Vec<_> = domains.collect();
            while count > 0 && !domains.is_empty() {
                let misfit = |n: &usize| {
                    let size = length(&domains[*n]);
                    (size < count, size.abs_diff(count))
                };
                for gap in domains.remove((0..domains.len()).min_by_key(misfit).unwrap_or(0)) {
                    let size = count.min(gap.end - gap.start);
                    picked.extend((size > 0).then_some(gap.start..gap.start + size));
                    count -= size;
                }
            }
            if count == 0 {
                break;
            }
        }
        picked
    }

    pub(crate) fn pick_gpus(&self, count: u32) -> Vec<u32> {
        let is_free = |gpu: &u32| self.holdings.values().all(|held| !held.gpu_slots.contains(gpu));
        (0..self.inventory.gpus).filter(is_free).take(count as usize).collect()
    }
}
