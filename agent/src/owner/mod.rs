//! Puts a workstation's owner first.
//!
//! Each second, the [`Steward`] weighs the owner's `load` against their terms, which they change
//! through a `socket`. It suspends jobs by itself, and tells the cluster only through the digest.

mod load;
mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_protocol::node::Digest;
use anthill_protocol::owner::{Recall, Sharing, Spare, Terms};
use anthill_protocol::{AttemptId, disk};
use jiff::ZonedDateTime;
use parking_lot::Mutex;

use self::load::Load;
pub use self::socket::ask;
pub(crate) use self::socket::serve;
use crate::attempt_dir::{AttemptDir, Notice};
use crate::attempts::Attempts;
use crate::containment::priority::Deference;
use crate::containment::shelter::Shelter;
use crate::{Config, sampler};

const TERMS: &str = "sharing";
/// Of a CPU. Less is what a desktop does by itself.
const SLACK_CORES: f32 = 0.5;
/// A frozen job keeps its memory, so waiting would not help.
const MEMORY_PATIENCE_SECONDS: u64 = 10;

#[derive(Debug, Clone, Default)]
pub struct Owner {
    /// Who may change the terms. With none, anyone who works at the machine may.
    pub users: BTreeSet<String>,
    /// The folders of the other agents on this machine, whose jobs are not the owner's work.
    pub siblings: Vec<PathBuf>,
}

pub(crate) struct Steward {
    dir: PathBuf,
    owner: Owner,
    offered_cpus: u32,
    cpus: u32,
    memory_bytes: u64,
    deference: Deference,
    load: Mutex<Load>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    terms: Terms,
    owner_cpu_cores: f32,
    available_bytes: Option<u64>,
    was_busy_at: Option<Instant>,
    has_no_collector: bool,
    guests: BTreeMap<AttemptId, Guest>,
}

struct Guest {
    cpu_slots: Vec<u32>,
    promised_bytes: u64,
    has_other_nodes: bool,
    notice: Option<Notice>,
}

impl Steward {
    pub(crate) fn open(config: &Config, shelter: &Shelter) -> disk::Result<Option<Arc<Self>>> {
        let deference = Deference::of(shelter.cgroup.as_ref());
        let Some(owner) = config.owner.clone() else {
            deference.lift();
            return Ok(None);
        };
        let terms = match disk::load(&config.dir.join(TERMS)) {
            // The default terms could share more than the owner had agreed to.
            Err(error) if error.is_damage() => {
                tracing::warn!(%error, "sharing is paused until the owner sets their terms again and runs `anthill sharing resume`");
                Terms { is_paused: true, ..Terms::default() }
            }
            loaded => loaded?.unwrap_or_default(),
        };
        let (hardware, offered_cpus) = (crate::hardware(), config.offer.cpus);
        Ok(Some(Arc::new(Self {
            dir: config.dir.clone(),
            offered_cpus,
            cpus: hardware.cpus.max(offered_cpus),
            memory_bytes: hardware.memory_bytes,
            deference,
            load: Mutex::new(Load::new(config, shelter, owner.siblings.clone())),
            owner,
            state: Mutex::new(State { terms, ..State::default() }),
        })))
    }

    pub(crate) fn follow(&self, digest: &Digest, attempts: &Attempts, is_connected: bool) -> Spare {
        let cores = self.load.lock().follow(digest);
        self.deference.assert();
        let mut state = self.state.lock();
        (state.owner_cpu_cores, state.available_bytes) = (cores, digest.memory_available_bytes);
        state.has_no_collector = !is_connected;
        self.decide(&mut state, attempts).spare
    }

    /// Saves and applies new terms, if there are any.
    fn consult(&self, terms: Option<Terms>, attempts: &Attempts) -> disk::Result<Sharing> {
        let mut state = self.state.lock();
        if let Some(terms) = terms {
            disk::save(&self.dir.join(TERMS), &terms)?;
            (state.terms, state.was_busy_at) = (terms, None);
        }
        Ok(self.decide(&mut state, attempts))
    }

    fn decide(&self, state: &mut State, attempts: &Attempts) -> Sharing {
        let (running, now) = (attempts.running(), ZonedDateTime::now());
        state.take_stock(&running);
        if state.terms.resumes_at.take_if(|at| *at <= now.timestamp()).is_some() {
            state.terms.is_paused = false;
        }
        let State { terms, owner_cpu_cores, available_bytes, was_busy_at, guests, .. } = state;
        let held: BTreeSet<&u32> = guests.values().flat_map(|guest| &guest.cpu_slots).collect();
        let unheld = self.cpus.saturating_sub(held.len() as u32) as f32;
        if *owner_cpu_cores >= terms.busy_cores.unwrap_or(unheld + SLACK_CORES) {
            *was_busy_at = Some(Instant::now());
        }
        let quiet = Duration::from_secs(terms.quiet_seconds);
        let reserve_bytes = terms.reserve_bytes.unwrap_or(self.memory_bytes / 5);
        let recalls = [
            (Recall::Memory, available_bytes.is_some_and(|bytes| bytes < reserve_bytes)),
            (Recall::Paused, terms.is_paused),
            (Recall::OffHours, !terms.hours.contains(&now)),
            (Recall::Busy, was_busy_at.is_some_and(|at| at.elapsed() < quiet)),
        ];
        let recall = recalls.into_iter().find_map(|(why, holds)| holds.then_some(why));
        let taken = attempts.metering.lock().totals().into_iter().filter_map(|(attempt, usage)| {
            Some(usage.memory_peak_bytes?.min(guests.get(&attempt)?.promised_bytes))
        });
        let spare = Spare {
            taken_bytes: taken.sum(),
            recall,
            owner_cpu_cores: *owner_cpu_cores,
            cpus: self.cpus.saturating_sub(owner_cpu_cores.round() as u32).min(self.offered_cpus),
            memory_bytes: available_bytes.unwrap_or(0).saturating_sub(reserve_bytes),
        };
        let (terms, jobs) = (terms.clone(), guests.len() as u32);
        state.give_notice(recall, &running);
        Sharing { terms, spare, reserve_bytes, jobs, weakness: self.deference.weakness() }
    }
}

impl State {
    fn take_stock(&mut self, running: &[(AttemptId, AttemptDir)]) {
        self.guests.retain(|known, _| running.iter().any(|(attempt, _)| attempt == known));
        for (attempt, dir) in running {
            if !self.guests.contains_key(attempt)
                && let Ok(brief) = dir.brief()
            {
                let (launch, notice) = (brief.launch, dir.notice());
                // An agent that has restarted has yet to measure anything.
                if notice.as_ref().is_some_and(|notice| notice.why == Recall::Busy) {
                    self.was_busy_at = Some(Instant::now());
                }
                let guest = Guest {
                    promised_bytes: launch.own_share().memory_bytes.unwrap_or(0),
                    has_other_nodes: launch.layout.shares.len() > 1,
                    cpu_slots: launch.cpu_slots.into_iter().flatten().collect(),
                    notice,
                };
                self.guests.insert(*attempt, guest);
            }
        }
    }

    fn give_notice(&mut self, recall: Option<Recall>, running: &[(AttemptId, AttemptDir)]) {
        let patience = match recall {
            Some(Recall::Memory) => self.terms.patience_seconds.min(MEMORY_PATIENCE_SECONDS),
            _ => self.terms.patience_seconds,
        };
        let latest_ms = sampler::clock_ms().saturating_add_unsigned(patience.saturating_mul(1000));
        for (attempt, dir) in running {
            let Some(Guest { notice: given, has_other_nodes, .. }) = self.guests.get_mut(attempt)
            else {
                continue;
            };
            // What the cluster has suspended for an owner must not stay so for good either. A job that
            // is all ours goes on without its word, which comes again with the next connection.
            let mut steering = dir.steering();
            if steering.is_recalled
                && recall.is_none()
                && self.has_no_collector
                && !*has_other_nodes
            {
                (steering.is_suspended, steering.is_recalled) = (false, false);
                let _ = dir.steer(&steering);
            }
            let recall = recall.or(steering.is_recalled.then_some(Recall::Elsewhere));
            let stands =
                given.as_ref().filter(|it| it.why != Recall::Memory || recall == Some(it.why));
            let leaves_at_ms = stands.map_or(latest_ms, |it| it.leaves_at_ms.min(latest_ms));
            let notice = recall.map(|why| Notice { why, leaves_at_ms });
            if notice != *given {
                match dir.give_notice(notice.as_ref()) {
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
    fn an_owner_who_is_short_of_memory_waits_10_s_at_most() {
        for (why, patience_seconds, seconds) in
            [(Recall::Memory, 9, 9), (Recall::Memory, 11, 10), (Recall::Busy, 11, 11)]
        {
            let scratch = tempfile::tempdir().unwrap();
            let attempt: AttemptId = "1.1".parse().unwrap();
            let running = [(attempt, AttemptDir(scratch.path().into()))];
            let guest = Guest {
                cpu_slots: Vec::new(),
                promised_bytes: 0,
                has_other_nodes: false,
                notice: None,
            };
            let terms = Terms { patience_seconds, ..Terms::default() };
            let mut state = State { terms, guests: [(attempt, guest)].into(), ..State::default() };
            let before_ms = sampler::clock_ms();
            state.give_notice(Some(why), &running);
            let given_at_ms = running[0].1.notice().unwrap().leaves_at_ms - 1000 * seconds;
            assert!(
                (before_ms..=sampler::clock_ms()).contains(&given_at_ms),
                "{why:?} {patience_seconds}"
            );
        }
    }
}
