//! Puts a workstation's owner before jobs.
//!
//! Each second, the [`OwnerPolicy`] compares the owner's load (`owner_load`) with their sharing
//! terms, which they change through `owner_socket`. The policy suspends jobs without asking the
//! cluster, which learns of it only through the node's digest.

mod owner_load;
mod owner_socket;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_executor::attempt::attempt_dir::{AttemptDir, EvictionNotice};
use anthill_executor::containment::delegated_cgroup::DelegatedCgroup;
use anthill_executor::containment::priority::IdlePriority;
use anthill_protocol::AttemptId;
use anthill_protocol::config::workstation::{
    EvictionReason, SharingStatus, SharingTerms, SpareCapacity,
};
use anthill_protocol::encoding::disk;
use anthill_protocol::node::Digest;
use jiff::ZonedDateTime;
use parking_lot::Mutex;

use crate::config::{Config, WorkstationConfig};
use crate::jobs::attempts::Attempts;
use owner_load::OwnerLoad;

pub use owner_socket::request_sharing;
pub(crate) use owner_socket::serve;

const TERMS_FILE: &str = "sharing";
/// The load, in cores, that an idle desktop can cause by itself.
const SLACK_CORES: f32 = 0.5;
/// The longest that a job stays suspended for lack of memory before it is evicted. A frozen job
/// keeps its memory, so waiting longer would not help.
const MEMORY_EVICTION_DELAY_SECONDS: u64 = 10;

/// Decides when jobs must yield to a workstation's owner, and suspends and resumes them.
pub(crate) struct OwnerPolicy {
    dir: PathBuf,
    owner: WorkstationConfig,
    offered_cpus: u32,
    cpus: u32,
    memory_bytes: u64,
    idle_priority: IdlePriority,
    load: Mutex<OwnerLoad>,
    state: Mutex<PolicyState>,
}

#[derive(Default)]
struct PolicyState {
    terms: SharingTerms,
    owner_cpu_cores: f32,
    available_bytes: Option<u64>,
    was_busy_at: Option<Instant>,
    has_no_collector: bool,
    guests: BTreeMap<AttemptId, GuestJob>,
}

struct GuestJob {
    cpu_slots: Vec<u32>,
    allocated_bytes: u64,
    has_other_nodes: bool,
    notice: Option<EvictionNotice>,
}

impl OwnerPolicy {
    pub(crate) fn open(
        config: &Config,
        delegated: &DelegatedCgroup,
    ) -> disk::Result<Option<Arc<Self>>> {
        let idle_priority = IdlePriority::of(delegated.cgroup.as_ref());
        let Some(owner) = config.workstation.clone() else {
            idle_priority.remove();
            return Ok(None);
        };
        let terms = match disk::load(&config.dir.join(TERMS_FILE)) {
            // Pause sharing, since the default terms could share more than the owner agreed to.
            Err(error) if error.is_corruption() => {
                tracing::warn!(%error, "sharing is paused until the owner sets the sharing terms again and runs \
                     `anthill sharing resume`");
                SharingTerms { is_paused: true, ..SharingTerms::default() }
            }
            loaded => loaded?.unwrap_or_default(),
        };
        let hardware = crate::inventory::hardware();
        let offered_cpus = config.allocatable.cpus;
        Ok(Some(Arc::new(Self {
            dir: config.dir.clone(),
            offered_cpus,
            cpus: hardware.cpus.max(offered_cpus),
            memory_bytes: hardware.memory_bytes,
            idle_priority,
            load: Mutex::new(OwnerLoad::new(config, delegated, owner.siblings.clone())),
            owner,
            state: Mutex::new(PolicyState { terms, ..PolicyState::default() }),
        })))
    }

    pub(crate) fn on_sample(
        &self,
        digest: &Digest,
        attempts: &Attempts,
        is_connected: bool,
    ) -> SpareCapacity {
        let cores = self.load.lock().update(digest);
        self.idle_priority.apply();
        let mut state = self.state.lock();
        state.owner_cpu_cores = cores;
        state.available_bytes = digest.memory_available_bytes;
        state.has_no_collector = !is_connected;
        self.decide(&mut state, attempts).spare
    }

    /// Saves and applies new terms, if any are given, and returns the current sharing status.
    fn update_terms(
        &self,
        terms: Option<SharingTerms>,
        attempts: &Attempts,
    ) -> disk::Result<SharingStatus> {
        let mut state = self.state.lock();
        if let Some(terms) = terms {
            disk::save(&self.dir.join(TERMS_FILE), &terms)?;
            state.terms = terms;
            state.was_busy_at = None;
        }
        Ok(self.decide(&mut state, attempts))
    }

    fn decide(&self, state: &mut PolicyState, attempts: &Attempts) -> SharingStatus {
        let running = attempts.running();
        let now = ZonedDateTime::now();
        state.sync_guests(&running);
        if state.terms.resumes_at.take_if(|at| *at <= now.timestamp()).is_some() {
            state.terms.is_paused = false;
        }
        let PolicyState { terms, owner_cpu_cores, available_bytes, was_busy_at, guests, .. } =
            state;
        let held: BTreeSet<&u32> = guests.values().flat_map(|guest| &guest.cpu_slots).collect();
        let unheld = self.cpus.saturating_sub(held.len() as u32) as f32;
        if *owner_cpu_cores >= terms.busy_cores.unwrap_or(unheld + SLACK_CORES) {
            *was_busy_at = Some(Instant::now());
        }
        let quiet = Duration::from_secs(terms.quiet_seconds);
        let reserve_bytes = terms.reserve_bytes.unwrap_or(self.memory_bytes / 5);
        let recalls = [
            (EvictionReason::Memory, available_bytes.is_some_and(|bytes| bytes < reserve_bytes)),
            (EvictionReason::Paused, terms.is_paused),
            (EvictionReason::OffHours, !terms.hours.contains(&now)),
            (EvictionReason::Busy, was_busy_at.is_some_and(|at| at.elapsed() < quiet)),
        ];
        let recall = recalls.into_iter().find_map(|(why, holds)| holds.then_some(why));
        let taken = attempts.metering.lock().totals().into_iter().filter_map(|(attempt, usage)| {
            Some(usage.memory_peak_bytes?.min(guests.get(&attempt)?.allocated_bytes))
        });
        let spare = SpareCapacity {
            taken_bytes: taken.sum(),
            recall,
            owner_cpu_cores: *owner_cpu_cores,
            cpus: self.cpus.saturating_sub(owner_cpu_cores.round() as u32).min(self.offered_cpus),
            memory_bytes: available_bytes.unwrap_or(0).saturating_sub(reserve_bytes),
        };
        let terms = terms.clone();
        let jobs = guests.len() as u32;
        state.update_eviction_notices(recall, &running);
        SharingStatus {
            terms,
            spare,
            reserve_bytes,
            jobs,
            priority_warning: self.idle_priority.limitation(),
        }
    }
}

impl PolicyState {
    fn sync_guests(&mut self, running: &[(AttemptId, AttemptDir)]) {
        self.guests.retain(|known, _| running.iter().any(|(attempt, _)| attempt == known));
        for (attempt, dir) in running {
            if !self.guests.contains_key(attempt)
                && let Ok(spec) = dir.spec()
            {
                let launch = spec.launch;
                let notice = dir.eviction_notice();
                // A restarted agent has not measured the owner's load yet. If the earlier agent
                // suspended this job for that load, assume that the owner is still busy.
                if notice.as_ref().is_some_and(|notice| notice.why == EvictionReason::Busy) {
                    self.was_busy_at = Some(Instant::now());
                }
                let guest = GuestJob {
                    allocated_bytes: launch.own_share().memory_bytes.unwrap_or(0),
                    has_other_nodes: launch.layout.shares.len() > 1,
                    cpu_slots: launch.cpu_slots.into_iter().flatten().collect(),
                    notice,
                };
                self.guests.insert(*attempt, guest);
            }
        }
    }

    fn update_eviction_notices(
        &mut self,
        recall: Option<EvictionReason>,
        running: &[(AttemptId, AttemptDir)],
    ) {
        let delay_seconds = match recall {
            Some(EvictionReason::Memory) => {
                self.terms.patience_seconds.min(MEMORY_EVICTION_DELAY_SECONDS)
            }
            _ => self.terms.patience_seconds,
        };
        let latest_ms = anthill_executor::os::clock::boot_time_ms()
            .saturating_add_unsigned(delay_seconds.saturating_mul(1000));
        for (attempt, dir) in running {
            let Some(GuestJob { notice: given, has_other_nodes, .. }) =
                self.guests.get_mut(attempt)
            else {
                continue;
            };
            // A job that the cluster has suspended for an owner must not stay suspended forever. So
            // if no collector is reachable, a job that runs only on this node resumes by itself.
            // The cluster sends its desired state again on the next connection.
            let mut state = dir.desired_state();
            if state.is_suspended_for_owner
                && recall.is_none()
                && self.has_no_collector
                && !*has_other_nodes
            {
                state.is_suspended = false;
                state.is_suspended_for_owner = false;
                let _ = dir.set_desired_state(&state);
            }
            let recall =
                recall.or(state.is_suspended_for_owner.then_some(EvictionReason::Elsewhere));
            let kept_notice = given
                .as_ref()
                .filter(|it| it.why != EvictionReason::Memory || recall == Some(it.why));
            let leaves_at_ms = kept_notice.map_or(latest_ms, |it| it.leaves_at_ms.min(latest_ms));
            let notice = recall.map(|why| EvictionNotice { why, leaves_at_ms });
            if notice != *given {
                match dir.set_eviction_notice(notice.as_ref()) {
                    Ok(()) => *given = notice,
                    Err(error) => {
                        tracing::warn!(%attempt, %error, "cannot suspend or resume a job")
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_are_evicted_within_10_s_when_the_owner_is_short_of_memory() {
        for (why, patience_seconds, seconds) in [
            (EvictionReason::Memory, 9, 9),
            (EvictionReason::Memory, 11, 10),
            (EvictionReason::Busy, 11, 11),
        ] {
            let scratch = tempfile::tempdir().unwrap();
            let attempt: AttemptId = "1.1".parse().unwrap();
            let running = [(attempt, AttemptDir(scratch.path().into()))];
            let guest = GuestJob {
                cpu_slots: Vec::new(),
                allocated_bytes: 0,
                has_other_nodes: false,
                notice: None,
            };
            let terms = SharingTerms { patience_seconds, ..SharingTerms::default() };
            let mut state =
                PolicyState { terms, guests: [(attempt, guest)].into(), ..PolicyState::default() };
            let before_ms = anthill_executor::os::clock::boot_time_ms();
            state.update_eviction_notices(Some(why), &running);
            let given_at_ms = running[0].1.eviction_notice().unwrap().leaves_at_ms - 1000 * seconds;
            assert!(
                (before_ms..=anthill_executor::os::clock::boot_time_ms()).contains(&given_at_ms),
                "{why:?} {patience_seconds}"
            );
        }
    }
}
