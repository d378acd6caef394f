//! The running totals that become the job's series and its ranks' figures.

use std::collections::BTreeMap;

use anthill_protocol::job::attempt_profile::{MpiFamily, TimeBreakdown};
use anthill_protocol::job::stacks::{Activity, CodeKind};
use serde::{Deserialize, Serialize};

use super::stack::Observation;

const MAX_COMMANDS: usize = 256;
const SHOWN_COMMANDS: usize = 24;

/// The totals of all of a job's processes on a node, or of one rank's.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupTotals {
    pub breakdown: TimeBreakdown,
    pub mpi: Option<MpiFamily>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub all: GroupTotals,
    pub ranks: BTreeMap<u32, GroupTotals>,
    /// CPU seconds by command name.
    pub(super) commands: BTreeMap<String, f64>,
    /// Why running threads could not be sampled.
    pub unsampled: Option<String>,
}

/// Adds a sample's CPU time to the part of `breakdown` for the code that was running.
pub(super) fn add_sampled(breakdown: &mut TimeBreakdown, sample: &Observation, seconds: f64) {
    let split = &mut breakdown.sampled;
    *match sample.code {
        _ if sample.activity == Activity::Mpi => &mut split.mpi_seconds,
        None => &mut split.kernel_seconds,
        Some(CodeKind::Program) => &mut split.program_seconds,
        Some(CodeKind::Maths) => &mut split.maths_seconds,
        Some(CodeKind::Mpi | CodeKind::Library | CodeKind::Runtime) => &mut split.libraries_seconds,
    } += seconds;
}

impl Totals {
    pub(super) fn add(&mut self, rank: Option<u32>, more: GroupTotals) {
        let of_rank = rank.map(|rank| self.ranks.entry(rank).or_default());
        for totals in of_rank.into_iter().chain([&mut self.all]) {
            totals.breakdown += more.breakdown;
            totals.mpi = totals.mpi.or(more.mpi);
        }
    }

    pub(super) fn add_command_time(&mut self, command: &str, seconds: f64) {
        if seconds > 0.0 {
            *self.commands.entry(command.into()).or_default() += seconds;
        }
        if self.commands.len() > MAX_COMMANDS {
            self.commands = self.busiest(MAX_COMMANDS / 2);
        }
    }

    /// Adds the totals of another user's processes.
    pub fn merge(&mut self, other: &Self) {
        self.add(None, other.all);
        for (&rank, theirs) in &other.ranks {
            let ours = self.ranks.entry(rank).or_default();
            ours.breakdown += theirs.breakdown;
            ours.mpi = ours.mpi.or(theirs.mpi);
        }
        for (command, &seconds) in &other.commands {
            self.add_command_time(command, seconds);
        }
        self.unsampled = self.unsampled.take().or(other.unsampled.clone());
    }

    /// The CPU seconds of the commands that an attempt profile shows.
    pub fn busiest_commands(&self) -> BTreeMap<String, f64> {
        self.busiest(SHOWN_COMMANDS)
    }

    fn busiest(&self, count: usize) -> BTreeMap<String, f64> {
        let mut all = Vec::from_iter(&self.commands);
        all.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        all.into_iter().take(count).map(|(name, &seconds)| (name.clone(), seconds)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_profile_has_the_24_busiest_commands() {
        for (count, least_seconds) in [(24, 1.0), (25, 2.0)] {
            let commands = (1..=count).map(|n| (format!("c{n}"), f64::from(n))).collect();
            let shown = Totals { commands, ..Totals::default() }.busiest_commands();
            assert_eq!(shown.len(), 24);
            assert_eq!(shown.into_values().reduce(f64::min), Some(least_seconds));
        }
    }

    #[test]
    fn the_busiest_commands_are_kept_when_over_the_limit() {
        let mut totals = Totals::default();
        for number in 1..=MAX_COMMANDS {
            totals.add_command_time(&number.to_string(), number as f64);
        }
        assert_eq!(totals.commands.len(), MAX_COMMANDS);
        totals.add_command_time("brief", 1.0);
        assert_eq!(totals.commands.len(), MAX_COMMANDS / 2);
        assert!(totals.busiest(1).contains_key(&MAX_COMMANDS.to_string()));
    }
}
