//! A node's allocation state: which job holds which of its CPUs and GPUs.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::config::rules::Preemption;
use anthill_protocol::job::JobRecord;
use anthill_protocol::job::placement::{PlacementReason, WorkloadClass};
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::time_sharing::TimeShareSlot;
use anthill_protocol::node::Inventory;
use anthill_protocol::rpc::request::DrainState;
use anthill_protocol::{JobId, Name, User};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::calendar::{CalendarEntry, Occupancy};
use super::demand::{Amount, signed_bytes};

/// What monitoring knows about a node that is currently reporting. A silent node has no `LiveNode`.
#[derive(Debug, Clone, Copy, Default)]
pub struct LiveNode {
    /// The number of CPUs that are busy with work outside Anthill's jobs.
    pub withheld_cpus: u32,
    /// Available memory, or `None` if it is unknown or must not hold jobs back.
    pub memory_available_bytes: Option<u64>,
    /// Whether the workstation's owner has stopped sharing it.
    pub is_reclaimed_by_owner: bool,
}

/// The resources that one job holds on one node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    /// The index of this node in the job's shares.
    pub(crate) share: usize,
    pub(crate) amount: Amount,
    pub(crate) cpu_slots: Vec<Range<u32>>,
    pub(crate) gpu_slots: Vec<u32>,
    /// A suspended job frees its CPUs for other jobs, but keeps its memory and GPUs.
    pub(crate) is_suspended: bool,
    /// The latest time at which the resources will be released.
    pub(crate) until_ms: i64,
    /// Whether a recovery has left it unknown if the attempt has already run. Such an attempt must
    /// not be launched.
    pub(crate) in_doubt: bool,
    /// The reservation that the resources are taken from, if any.
    #[serde(rename = "within")]
    pub(crate) reservation: Option<JobId>,
    /// How the job is preempted when a reservation needs its resources.
    #[serde(rename = "yields")]
    pub(crate) preemption: Preemption,
    pub(crate) kind: Option<WorkloadClass>,
    #[serde(rename = "rota")]
    pub(crate) time_share: Option<Box<TimeShareSlot>>,
    /// How many of this job's CPUs are already counted as held by another job, with which it
    /// time-shares them.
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
    #[serde(rename = "closure")]
    pub drain_state: Option<DrainState>,
    /// Who set `drain_state`, and when. This is only shown, and no decision may depend on it, since
    /// a snapshot of the first release lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain_stamp: Option<DrainStamp>,
    /// When the node first joined. Only reports use this, since a snapshot of the first release lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joined_at: Option<Timestamp>,
    /// The alerts that own the node's drain, each with its reason.
    pub(crate) drained_by: BTreeMap<String, String>,
    pub holdings: BTreeMap<JobId, Holding>,
    /// The calendar entries of the reservations that have not ended.
    pub(crate) bookings: BTreeMap<JobId, CalendarEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DrainStamp {
    /// The admin, or `None` for a reaction or a fault.
    pub by: Option<String>,
    pub at: Timestamp,
}

fn slot_count(slots: &[Range<u32>]) -> u32 {
    slots.iter().map(|range| range.end - range.start).sum()
}

/// Returns the parts of `within` that no range in `taken` covers. `taken` must be sorted by start.
fn gaps(within: Range<u32>, taken: &[Range<u32>]) -> Vec<Range<u32>> {
    let mut gaps = Vec::new();
    let mut next = within.start;
    for range in taken.iter().chain([&(within.end..within.end)]) {
        gaps.extend(Some(next..range.start.min(within.end)).filter(|gap| !gap.is_empty()));
        next = next.max(range.end);
    }
    gaps
}

impl Node {
    /// Changes the drain state, and stamps it with the time unless it stays the same.
    pub(crate) fn set_drain_state(&mut self, drain_state: Option<DrainState>, at: Timestamp) {
        if self.drain_state != drain_state {
            self.drain_stamp = drain_state.as_ref().map(|_| DrainStamp { by: None, at });
            self.drain_state = drain_state;
        }
    }

    /// Whether a job with this user and request may use the node. A workstation's owner may be root
    /// there, so a job must opt in to workstations, and root's jobs never run on them.
    pub(crate) fn is_allowed(&self, name: &Name, user: &User, requested: &Resources) -> bool {
        let is_open = match self.is_workstation {
            true if user.uid == 0 => false,
            true => {
                requested.on.contains(name) || requested.workstations && requested.on.is_empty()
            }
            false if user.uid == 0 && !self.inventory.allows_root_jobs => false,
            // A job that asks for workstations needs a node that has an owner. That can also be a
            // local cluster's node, which is not enrolled as a workstation.
            false if requested.workstations && !self.inventory.has_owner => false,
            false => requested.on.is_empty() || requested.on.contains(name),
        };
        is_open
            && !requested.not_on.contains(name)
            && requested.tmp_bytes <= self.inventory.tmp_bytes
            && (requested.features.is_empty()
                || requested.features.is_subset(&self.inventory.features))
    }

    pub(crate) fn may_run(&self, name: &Name, job: &JobRecord) -> bool {
        self.is_allowed(name, &job.user, &job.resources)
    }

    pub(crate) fn offered(&self) -> Amount {
        let Inventory { offered_cpus, offered_memory_bytes, gpus, .. } = self.inventory;
        Amount {
            cpus: offered_cpus.into(),
            memory_bytes: signed_bytes(offered_memory_bytes),
            gpus: gpus.into(),
        }
    }

    pub fn allocated(&self) -> Amount {
        self.holdings.values().map(Holding::in_use).sum()
    }

    pub(crate) fn free(&self) -> Amount {
        self.offered() - self.allocated()
    }

    /// Returns the resources that are unallocated and that other programs are not using.
    pub(crate) fn usable(&self, live: &LiveNode) -> Amount {
        let free = self.free();
        if live.is_reclaimed_by_owner {
            return Amount::default().min(free);
        }
        let available = live.memory_available_bytes.map_or(free.memory_bytes, signed_bytes);
        let cpus = free.cpus - i64::from(live.withheld_cpus);
        free.min(Amount { cpus, memory_bytes: available, ..free })
    }

    /// Returns the usable resources that no reservation holds at `now`.
    pub fn usable_at(&self, live: &LiveNode, now: Timestamp) -> Amount {
        let now_ms = now.as_millisecond();
        let preemption = Preemption::Off;
        self.usable(live).min(self.calendar(now_ms).spare(Occupancy::until(now_ms, preemption)))
    }

    fn slots_of(&self, counts: impl Fn(&Holding) -> bool) -> Vec<Range<u32>> {
        let holdings = self.holdings.values().filter(|holding| counts(holding));
        let mut slots: Vec<_> = holdings.flat_map(|holding| holding.cpu_slots.clone()).collect();
        slots.sort_unstable_by_key(|range| range.start);
        slots
    }

    /// For a suspended job, returns two counts of its CPUs: those that no running job has, and
    /// those that it could resume on, which includes CPUs that it would time-share.
    pub(crate) fn resumable_cpus(&self, holding: &Holding) -> [i64; 2] {
        [None, holding.time_share.as_deref()].map(|time_share| {
            let taken =
                self.slots_of(|other| !other.is_suspended && !other.alternates_with(time_share));
            let free =
                holding.cpu_slots.iter().map(|range| slot_count(&gaps(range.clone(), &taken)));
            free.map(i64::from).sum()
        })
    }

    /// Picks CPUs for a job that may time-share. It prefers free CPUs to those on which it would
    /// take turns with other jobs, unless the workstation's owner may be using the free ones.
    pub(crate) fn pick_time_shared_cpus(
        &self,
        time_share: Option<&TimeShareSlot>,
        count: u32,
        placement_reason: &PlacementReason,
    ) -> Vec<Range<u32>> {
        let shared =
            time_share.map(|time_share| self.shareable_slots(time_share)).unwrap_or_default();
        let shares_first =
            self.inventory.has_owner && *placement_reason == PlacementReason::TimeShared;
        let mut picked = self.pick_cpus(count.saturating_sub(if shares_first {
            shared.len() as u32
        } else {
            0
        }));
        picked.extend(
            shared
                .into_iter()
                .take((count - slot_count(&picked)) as usize)
                .map(|slot| slot..slot + 1),
        );
        picked
    }

    /// Picks CPUs from the fullest NUMA domain that has enough, or else from as few domains as
    /// possible. The CPUs of suspended jobs are used last.
    pub(crate) fn pick_cpus(&self, mut count: u32) -> Vec<Range<u32>> {
        let Inventory { numa_cpus, offered_cpus, .. } = &self.inventory;
        let sizes = if numa_cpus.is_empty() { &[*offered_cpus][..] } else { numa_cpus };
        let mut picked = Vec::new();
        for includes_suspended in [false, true] {
            let mut taken = self.slots_of(|holding| !(includes_suspended && holding.is_suspended));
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
                let fit_cost = |n: &usize| {
                    let size = slot_count(&domains[*n]);
                    (size < count, size.abs_diff(count))
                };
                for gap in domains.remove((0..domains.len()).min_by_key(fit_cost).unwrap_or(0)) {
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
