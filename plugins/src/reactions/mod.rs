//! Reactions: scripts that watch live values, raise alerts and act on them.
//!
//! A `script` is compiled once, which finds its settings and the queries that it makes. Each
//! second, the `evaluator` updates the `windows` behind those queries, and an `evaluation` runs the
//! script for each subject, and raises and resolves alerts in the `alert_state`.
//!
//! The `runner` does this on a [`Host`], which is an agent or a collector, and handles the
//! `delivery` of each action. A [`DryRun`] does it over stored samples or a script's `test_cases`,
//! and carries out no actions.
//!
//! A script about `finished_jobs` is instead run once for each job, when its findings are known.

mod alert_state;
mod delivery;
mod dry_run;
mod evaluation;
mod evaluator;
mod finished_jobs;
mod queries;
mod runner;
mod script;
mod snapshot;
mod test_cases;
#[cfg(test)]
mod tests;
mod windows;

use anthill_protocol::alert::Reactions;
use anthill_protocol::api::profile::{Script, ScriptStatus, ScriptType};

pub use dry_run::DryRun;
pub use finished_jobs::{FinishedJob, JobFinding};
pub use runner::{Host, run_reactions};
pub use script::{Reaction, is_reaction};
pub use snapshot::{ClusterSnapshot, Fact, JobFacts, JobSnapshot, NodeSnapshot, facts};
pub use test_cases::{CaseError, CaseResult, TestError, run_test_cases};

macro_rules! shipped {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../../reactions/", $name, ".rhai")))),*] };
}

const SHIPPED: &[(&str, &str)] = shipped![
    "hot-node" "full-disk" "silent-node" "ecc-errors" "hung-mount" "idle-gpu-job" "stray-process"
    "failed-check" "gpu-lost" "infiniband-down" "infiniband-slow" "wasteful-job"
];

/// Lists the reactions that have been added, followed by the shipped ones that have not.
pub fn scripts(added: &Reactions) -> Vec<Script> {
    let script = |name: &str, source: &str, status| Script {
        kind: name.into(),
        r#type: ScriptType::Reaction,
        shipped: SHIPPED.contains(&(name, source)),
        status,
        source: source.into(),
    };
    let own = added.scripts.iter().map(|(name, one)| {
        script(
            name,
            &one.source,
            if one.is_dry_run { ScriptStatus::DryRun } else { ScriptStatus::On },
        )
    });
    let unused = SHIPPED.iter().filter(|(name, _)| !added.scripts.contains_key(*name));
    own.chain(unused.map(|(name, source)| script(name, source, ScriptStatus::Example))).collect()
}
