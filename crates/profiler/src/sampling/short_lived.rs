//! Attributes the CPU time of processes and threads that end too soon to be watched.
//!
//! The kernel's total for the job is exact. What the watched threads do not explain is shared among
//! the commands that were seen running while young, in proportion to how often each was seen.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

const MAX_COMMANDS: usize = 256;
/// The least unexplained CPU time that is shared out. A smaller amount is left for a later
/// interval, since the kernel rounds each process's time to 10 ms.
const MIN_SHARED_SECONDS: f64 = 0.01;

/// The part of a job to which a process belongs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Membership {
    pub rank: Option<u32>,
    pub step: Option<String>,
}

#[derive(Default)]
pub(super) struct ShortLived {
    sightings: HashMap<(Membership, String), f64>,
    /// The CPU time of watched threads that have ended, and what has been shared out.
    explained_seconds: f64,
}

impl ShortLived {
    pub(super) fn add_sighting(&mut self, membership: &Membership, command: &str, weight: f64) {
        let key = (membership.clone(), command.to_owned());
        if self.sightings.len() < MAX_COMMANDS || self.sightings.contains_key(&key) {
            *self.sightings.entry(key).or_default() += weight;
        }
    }

    pub(super) fn add_explained(&mut self, cpu_seconds: f64) {
        self.explained_seconds += cpu_seconds;
    }

    /// Shares out the part of the job's CPU time that is not explained, given the CPU time of the
    /// watched threads that are still alive.
    pub(super) fn share(
        &mut self,
        job_seconds: f64,
        live_seconds: f64,
    ) -> Vec<(Membership, String, f64)> {
        let seconds = job_seconds - live_seconds - self.explained_seconds;
        if seconds < MIN_SHARED_SECONDS || self.sightings.is_empty() {
            return Vec::new();
        }
        self.explained_seconds += seconds;
        let all: f64 = self.sightings.values().sum();
        let shares = self.sightings.iter().map(|((membership, command), weight)| {
            (membership.clone(), command.clone(), seconds * weight / all)
        });
        let shares = shares.collect();
        // Reduce the weights of old sightings, but keep them, since the next interval may have none
        // of its own.
        self.sightings.retain(|_, weight| {
            *weight /= 10.0;
            *weight > all / 10_000.0
        });
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unexplained_time_goes_to_the_commands_that_were_seen_once_it_reaches_10_ms() {
        let mut short_lived = ShortLived::default();
        short_lived.add_explained(1.0);
        for command in ["cc1", "cc1", "cc1", "as"] {
            short_lived.add_sighting(&Membership::default(), command, 1.0);
        }
        let mut share = |job_seconds| {
            let shares = short_lived.share(job_seconds, 2.0).into_iter();
            let mut shares = Vec::from_iter(shares.map(|(_, name, it)| (name, (it * 1e3).round())));
            shares.sort_by(|a, b| a.0.cmp(&b.0));
            shares
        };
        assert_eq!(share(3.009), []);
        assert_eq!(share(3.012), [("as".into(), 3.0), ("cc1".into(), 9.0)]);
        assert_eq!(share(7.012), [("as".into(), 1000.0), ("cc1".into(), 3000.0)]);
    }
}
