//! The health of the cluster, as one collector sees it. This is JSON that scripts rely on.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::Scheduling;
use crate::units::format_duration;
use crate::view::MachineState;
use crate::{Address, Name};

/// A smaller difference between two clocks may only be the delay of a node's digest.
pub const TOLERATED_SKEW_SECONDS: i64 = 3;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub cluster: Name,
    /// The collector whose view this is.
    pub answered_by: Name,
    pub quorum: bool,
    pub leader: Option<Name>,
    /// Whether the queue and all history would stay available if any one collector were lost now.
    pub survives_failure: bool,
    /// Why not.
    pub risks: Vec<String>,
    pub scheduler: Scheduling,
    /// Why Slurm's jobs cannot be followed, if so.
    pub slurm_problem: Option<String>,
    /// Pairs of collectors that are both up, and cannot reach each other directly.
    pub links_down: Vec<[Name; 2]>,
    pub collectors: Vec<CollectorStatus>,
    pub nodes: Vec<NodeStatus>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CollectorStatus {
    pub name: Name,
    pub state: MachineState,
    pub version: Option<String>,
    pub address: Address,
    pub url: String,
    /// In local clusters only.
    pub pid: Option<u32>,
    pub voter: bool,
    pub leaving: bool,
    /// Whether it is the one that carries out reactions' actions.
    pub runs_reactions: bool,
    /// Why it cannot store history, if so.
    pub problem: Option<String>,
    /// It has all the history that its peers had for it this long ago. Unknown until it first has.
    pub replication_lag_seconds: Option<f64>,
    /// How many decisions it is behind the furthest collector in reach.
    pub decisions_behind: Option<u64>,
    pub disk_bytes: Option<u64>,
    pub disk_budget_bytes: Option<u64>,
    /// How far its clock is ahead of the answering collector's.
    pub clock_skew_seconds: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeStatus {
    pub name: Name,
    pub state: MachineState,
    pub version: Option<String>,
    pub collector: Option<Name>,
    /// In local clusters only.
    pub pid: Option<u32>,
    pub spool_bytes: Option<u64>,
    /// Samples that only the node is sure to have.
    pub spool_samples: Option<u64>,
    pub lost_samples: Option<u64>,
    /// How many problems its agent reports. Admins can read them in the list of nodes.
    #[serde(default)]
    pub problem_count: u32,
    pub clock_skew_seconds: Option<i64>,
}

impl Status {
    /// Whether one more failure can be survived, as a sentence.
    pub fn verdict(&self) -> String {
        match (self.survives_failure, self.quorum) {
            (true, _) => "The cluster can survive the loss of any one collector.".into(),
            (_, true) => {
                format!("The cluster may not survive another failure: {}.", self.risks.join("; "))
            }
            _ => format!(
                "Jobs go on, but nothing can be queued or changed, because {}.",
                self.risks.join("; ")
            ),
        }
    }

    /// What else is wrong, as sentences.
    pub fn warnings(&self) -> Vec<String> {
        let links =
            self.links_down.iter().map(|[a, b]| format!("The link between {a} and {b} is down."));
        let mut warnings: Vec<String> = links.collect();
        warnings.extend(self.slurm_problem.as_ref().map(|why| format!("Following Slurm: {why}.")));
        for CollectorStatus { name, problem, .. } in &self.collectors {
            warnings
                .extend(problem.as_ref().map(|why| format!("{name} cannot store samples: {why}.")));
        }
        let troubled = self.nodes.iter().filter(|node| node.problem_count > 0);
        let troubled: Vec<&Name> = troubled.map(|node| &node.name).collect();
        if let [first, others @ ..] = &troubled[..] {
            let who = match others.len() {
                0 => format!("{first} reports"),
                count => format!("{first} and {count} more report"),
            };
            warnings.push(format!("{who} a problem, which `anthill doctor` shows to admins."));
        }
        let versions = self
            .collectors
            .iter()
            .map(|one| &one.version)
            .chain(self.nodes.iter().map(|one| &one.version));
        let versions =
            Vec::from_iter(versions.flatten().map(String::as_str).collect::<BTreeSet<_>>());
        warnings.extend(
            (versions.len() > 1)
                .then(|| format!("Machines run different versions: {}.", versions.join(", "))),
        );
        let clocks = (self.collectors.iter().map(|one| (&one.name, one.clock_skew_seconds)))
            .chain(self.nodes.iter().map(|one| (&one.name, one.clock_skew_seconds)));
        let mut wrong = clocks.filter_map(|(name, skew)| {
            Some((name, skew.filter(|skew| skew.abs() > TOLERATED_SKEW_SECONDS)?))
        });
        warnings.extend(wrong.by_ref().take(5).map(|(name, skew)| {
            let (by, way) =
                (format_duration(skew.abs() as f64), if skew > 0 { "ahead of" } else { "behind" });
            format!("{name}'s clock is {by} {way} {}'s.", self.answered_by)
        }));
        warnings.extend(
            Some(wrong.count())
                .filter(|&n| n > 0)
                .map(|n| format!("So are those of {n} more machines.")),
        );
        warnings
    }

    /// Its part in the queue, in a word.
    pub fn role_of(&self, collector: &CollectorStatus) -> &'static str {
        match collector {
            CollectorStatus { leaving: true, .. } => "leaving",
            _ if self.leader.as_ref() == Some(&collector.name) => "leader",
            CollectorStatus { voter: true, .. } => "voter",
            _ => "learner",
        }
    }
}
