//! The cluster's health, as one collector sees it. Scripts rely on the JSON form of these types.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::view::MachineState;
use crate::config::settings::SchedulerMode;
use crate::ids::Name;
use crate::ids::address::Address;
use crate::units::format_duration;

/// The largest clock skew that is ignored. A skew this small may be only the time that a node's
/// digest took to arrive.
pub const TOLERATED_SKEW_SECONDS: i64 = 3;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub cluster: Name,
    /// The collector that produced this view.
    pub answered_by: Name,
    pub quorum: bool,
    pub leader: Option<Name>,
    /// Whether the queue and all history would stay available if any one collector were lost now.
    pub survives_failure: bool,
    /// The reasons why the cluster might not survive that loss.
    pub risks: Vec<String>,
    pub scheduler: SchedulerMode,
    /// If present, why Slurm's jobs cannot be mirrored.
    pub slurm_problem: Option<String>,
    /// Pairs of collectors that are both up but cannot reach each other directly.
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
    /// The process id, in local clusters only.
    pub pid: Option<u32>,
    pub voter: bool,
    pub leaving: bool,
    /// Whether this collector is the one that carries out reactions' actions.
    pub runs_reactions: bool,
    /// If present, why the collector cannot store history.
    pub problem: Option<String>,
    /// The collector's copy of history is complete up to this many seconds ago. Unknown until the
    /// collector has first caught up with its peers.
    pub replication_lag_seconds: Option<f64>,
    /// How many log entries the collector is behind the most advanced reachable collector.
    pub decisions_behind: Option<u64>,
    pub disk_bytes: Option<u64>,
    pub disk_budget_bytes: Option<u64>,
    /// If present, what an admin should attend to, in words that follow the collector's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// How far the collector's clock is ahead of the answering collector's.
    pub clock_skew_seconds: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeStatus {
    pub name: Name,
    pub state: MachineState,
    pub version: Option<String>,
    pub collector: Option<Name>,
    /// The process id, in local clusters only.
    pub pid: Option<u32>,
    pub spool_bytes: Option<u64>,
    /// The number of samples that may exist only on the node.
    pub spool_samples: Option<u64>,
    pub lost_samples: Option<u64>,
    /// How many problems the node's agent reports. Admins can read them in the list of nodes.
    #[serde(default)]
    pub problem_count: u32,
    pub clock_skew_seconds: Option<i64>,
}

impl Status {
    /// A sentence that says whether the cluster can survive another failure.
    pub fn verdict(&self) -> String {
        match (self.survives_failure, self.quorum) {
            (true, _) => "The cluster can survive the loss of any one collector.".into(),
            (_, true) => {
                format!("The cluster may not survive another failure: {}.", self.risks.join("; "))
            }
            _ => format!(
                "Running jobs continue, but nothing can be queued or changed, because {}.",
                self.risks.join("; ")
            ),
        }
    }

    /// One sentence for each other problem.
    pub fn warnings(&self) -> Vec<String> {
        let links =
            self.links_down.iter().map(|[a, b]| format!("The link between {a} and {b} is down."));
        let mut warnings: Vec<String> = links.collect();
        warnings.extend(self.slurm_problem.as_ref().map(|why| format!("Following Slurm: {why}.")));
        for CollectorStatus { name, problem, warning, .. } in &self.collectors {
            warnings
                .extend(problem.as_ref().map(|why| format!("{name} cannot store samples: {why}.")));
            warnings.extend(warning.as_ref().map(|what| format!("{name} {what}.")));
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
            let by = format_duration(skew.abs() as f64);
            let way = if skew > 0 { "ahead of" } else { "behind" };
            format!("{name}'s clock is {by} {way} {}'s.", self.answered_by)
        }));
        warnings.extend(
            Some(wrong.count())
                .filter(|&n| n > 0)
                .map(|n| format!("The clocks of {n} more machines are wrong too.")),
        );
        warnings
    }

    /// The collector's role in consensus, as one word.
    pub fn role_of(&self, collector: &CollectorStatus) -> &'static str {
        match collector {
            CollectorStatus { leaving: true, .. } => "leaving",
            _ if self.leader.as_ref() == Some(&collector.name) => "leader",
            CollectorStatus { voter: true, .. } => "voter",
            _ => "learner",
        }
    }
}
