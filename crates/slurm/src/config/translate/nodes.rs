//! Resolves the names of nodes and of sets of nodes. Agents describe their own nodes, so nothing
//! else on a node's line is imported.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::Name;
use anthill_protocol::ids::hosts;

use super::Translator;
use super::report::{Effect, NO_EQUIVALENT, UNTIL_DRAINED, is_off};
use crate::config::setting::{ConfigError, Setting};
use crate::config::slurm_conf::Entry;

const HARDWARE_KEYS: &str = "Boards CoresPerSocket CPUs Procs RealMemory Sockets SocketsPerBoard \
    ThreadsPerCore TmpDisk NodeAddr NodeHostname BcastAddr Port Reason";

#[derive(Default)]
pub(super) struct Nodes {
    /// The nodes that `slurm.conf` defines.
    pub(super) defined: BTreeSet<Name>,
    /// The hosts of each `NodeSet`, by its name in lower case.
    sets: BTreeMap<String, Vec<String>>,
}

impl Nodes {
    /// Expands a list of hosts and sets. Returns `None` for `ALL`.
    pub(super) fn expand(&self, list: &Setting) -> Result<Option<Vec<String>>, ConfigError> {
        let mut hosts = Vec::new();
        for name in list.hosts()? {
            match self.sets.get(&name.to_lowercase()) {
                Some(set) => hosts.extend_from_slice(set),
                None if name.eq_ignore_ascii_case("all") => return Ok(None),
                None => hosts.push(name),
            }
        }
        Ok(Some(hosts))
    }
}

/// How a setting of a node differs in Anthill, unless the agent finds the same by itself.
fn node_difference(setting: &Setting) -> Option<(Effect, &'static str)> {
    let is_gpu = |name: String| name.split(':').next() == Some("gpu");
    let is_found = setting.is_named(HARDWARE_KEYS)
        || is_off(setting)
        || setting.is_named("Gres") && setting.names().all(is_gpu)
        || setting.is_named("State") && setting.is("unknown idle up");
    if is_found {
        None
    } else if setting.is_named("Feature Features") {
        Some((Effect::Stricter, "Set `features` in the nodes' anthill.toml."))
    } else if setting.is_named("Gres") {
        Some((Effect::Stricter, "GPUs are the only generic resource."))
    } else if setting.is_named("CoreSpecCount CPUSpecList MemSpecLimit") {
        Some((Effect::Looser, "Set `cpus` and `memory` in the nodes' anthill.toml."))
    } else if setting.is_named("State") && !setting.is("cloud") {
        Some((Effect::Looser, UNTIL_DRAINED))
    } else {
        Some((Effect::Different, NO_EQUIVALENT))
    }
}

impl Translator<'_> {
    pub(super) fn nodes(
        &mut self,
        lines: Vec<Entry>,
        sets: Vec<Entry>,
    ) -> Result<Nodes, ConfigError> {
        let mut nodes = Nodes::default();
        let mut all = Vec::new();
        let mut by_feature = BTreeMap::<String, Vec<String>>::new();
        for Entry { name, settings } in lines {
            let subject = format!("nodes {:.70}", name.value);
            let listed = name.hosts()?;
            for feature in settings.get("Feature Features").into_iter().flat_map(Setting::items) {
                by_feature.entry(feature.into()).or_default().extend_from_slice(&listed);
            }
            for setting in &settings.0 {
                match node_difference(setting) {
                    Some((effect, why)) => self.report.add(effect, &subject, setting, why),
                    None => _ = self.report.ignored.insert(setting.key.clone()),
                }
            }
            let names =
                Vec::from_iter(listed.iter().filter_map(|host| hosts::machine_name(host).ok()));
            let missing = Vec::from_iter(
                names.iter().filter(|name| !self.target.nodes.contains(*name)).cloned(),
            );
            if !missing.is_empty() {
                let subject = format!("nodes {}", hosts::abbreviate(&missing));
                self.report.note(
                    Effect::Stricter,
                    &subject,
                    "No node of this name is enrolled yet.",
                );
            }
            nodes.defined.extend(names);
            all.extend(listed);
        }
        for Entry { name, settings } in sets {
            let mut hosts = match settings.get("Nodes") {
                Some(list) => nodes.expand(list)?.unwrap_or_else(|| all.clone()),
                None => Vec::new(),
            };
            let feature =
                settings.get("Feature").and_then(|feature| by_feature.get(&feature.value));
            hosts.extend(feature.into_iter().flatten().cloned());
            hosts.sort();
            hosts.dedup();
            nodes.sets.insert(name.value.to_lowercase(), hosts);
        }
        Ok(nodes)
    }
}
