//! Reactions: scripts that watch live values, raise alerts and act on them.
//!
//! A `script` is read once, for its settings and the `terms` that it asks about. Each second the
//! `watcher` keeps the `lines` behind those terms, and a `round` has the `caller` run the script in its
//! `engine`, and opens and resolves alerts in the `book`. The `reactor` does that on a [`Post`], an agent's or a
//! collector's, and sees to the `delivery` of each action. A [`Rehearsal`] does it over stored
//! samples or a script's `examples`, and carries nothing out.

mod book;
mod caller;
mod calls;
mod delivery;
mod engine;
mod examples;
mod lines;
mod reactor;
mod rehearsal;
mod round;
mod script;
mod terms;
#[cfg(test)]
mod tests;
mod watcher;
mod world;

use anthill_protocol::alert::Reactions;
use anthill_protocol::profile::{Script, ScriptStatus, ScriptType};

pub use self::examples::{Verdict, test};
pub use self::reactor::{Post, react};
pub use self::rehearsal::Rehearsal;
pub use self::script::{Reaction, is_reaction};
pub use self::world::{Fact, JobFacts, JobNow, NodeNow, World, facts};

macro_rules! shipped {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../../reactions/", $name, ".rhai")))),*] };
}

const SHIPPED: &[(&str, &str)] = shipped![
    "hot-node" "full-disk" "silent-node" "ecc-errors" "hung-mount" "idle-gpu-job" "stray-process"
];

/// Those that have been added, and then the shipped ones that have not.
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
