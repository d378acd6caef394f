//! Translates Slurm's settings into the queue's rules.
//!
//! Each submodule takes the settings that it can express, and `report` lists the rest. Where access
//! cannot be expressed it is closed, and any setting that might be a limit is reported as looser.

mod access;
mod accounts;
mod budgets;
mod classes;
mod nodes;
mod partitions;
mod policy;
mod report;

use std::collections::BTreeSet;

use anthill_protocol::Name;
use anthill_protocol::config::rules::Rules;

use super::SlurmConfig;
use super::setting::{ConfigError, Settings};
use super::slurm_conf::SlurmConf;
use access::Associations;
use report::Report;
pub use report::{Difference, Effect};

/// The cluster that the configuration is imported into.
pub struct Target<'a> {
    pub rules: &'a Rules,
    pub nodes: &'a BTreeSet<Name>,
    /// Whether the partition `default` has unfinished jobs, and so cannot be removed.
    pub has_jobs_in_default: bool,
    /// Returns the members of a Unix group, or `None` if the group is unknown.
    pub group_members: &'a dyn Fn(&str) -> Option<BTreeSet<String>>,
    /// Whether a name is that of a user. A dump keeps the names of people who have left.
    pub is_user: &'a dyn Fn(&str) -> bool,
}

pub struct Translation {
    /// The target's rules as they would be after the import.
    pub rules: Rules,
    /// The looser ones come first.
    pub differences: Vec<Difference>,
    /// The keys that only configure Slurm's own daemons, or describe hardware that agents find.
    pub ignored: BTreeSet<String>,
}

struct Translator<'a> {
    target: &'a Target<'a>,
    rules: Rules,
    report: Report,
    /// The cluster-wide settings of `slurm.conf` that have not been taken, or `None` without it.
    global: Option<Settings>,
    associations: Associations,
}

/// The lower of two limits, where `None` is no limit.
fn tighter<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}

impl SlurmConfig {
    pub fn translate(self, target: &Target) -> Result<Translation, ConfigError> {
        let Self { conf, database } = self;
        let mut translator = Translator {
            target,
            rules: target.rules.clone(),
            report: Report::default(),
            global: conf.as_ref().map(|conf| conf.settings.clone()),
            associations: Associations::default(),
        };
        let SlurmConf { nodes, node_sets, partitions, .. } = conf.unwrap_or_default();
        let terms = translator.budget_terms(&partitions.all)?;
        translator.accounts(database.accounts, database.users, &terms)?;
        translator.enforcement();
        let classes = translator.classes(database.qos)?;
        let nodes = translator.nodes(nodes.all, node_sets.all)?;
        translator.partitions(partitions.all, &nodes, &classes)?;
        translator.policy()?;
        let Translator { rules, report: Report { mut differences, ignored }, .. } = translator;
        differences.sort_by_key(|difference| difference.effect);
        Ok(Translation { rules, differences, ignored })
    }
}
