//! `up --demo`: a few real programs, each with a habit that its profile shows.

use anthill_protocol::job::Program;
use anthill_protocol::view::NodeView;
use anyhow::Result;

use super::submit;
use crate::cli::job::{JobOptions, SubmitOptions};
use crate::local::LocalCluster;
use crate::output::note;

struct Demo {
    name: &'static str,
    habit: &'static str,
    script: &'static str,
    cpus: u32,
    memory_mib: u64,
}

const DEMOS: [Demo; 4] = [
    Demo {
        name: "sort-and-pack",
        habit: "makes data, sorts it in memory and compresses it",
        script: include_str!("demo/sort-and-pack.sh"),
        cpus: 2,
        memory_mib: 1024,
    },
    Demo {
        name: "checkpoints",
        habit: "sleeps, and writes in bursts",
        script: include_str!("demo/checkpoints.sh"),
        cpus: 1,
        memory_mib: 1024,
    },
    Demo {
        name: "leak",
        habit: "grows until it hits its memory limit",
        script: include_str!("demo/leak.sh"),
        cpus: 1,
        memory_mib: 128,
    },
    Demo {
        name: "serial-hash",
        habit: "holds several CPUs and uses one",
        script: include_str!("demo/serial-hash.sh"),
        cpus: 4,
        memory_mib: 64,
    },
];

/// Requests shrink to what `node` offers, so that the demo runs on any machine.
pub(super) async fn submit(cluster: &LocalCluster, node: &NodeView) -> Result<()> {
    let folder = cluster.subfolder("demo")?;
    for Demo { name, habit, script, cpus, memory_mib } in DEMOS {
        let job = JobOptions {
            name: Some(name.into()),
            cpus: Some((cpus.min(node.cpus), None)),
            mem: Some((memory_mib << 20).min(node.memory_bytes)),
            time: Some(300),
            ..JobOptions::default()
        };
        let program = Program {
            script: Some(script.into()),
            folder: folder.clone().into(),
            ..submit::as_from_this_shell(vec![format!("{name}.sh").into()])?
        };
        let options = SubmitOptions { job, ..SubmitOptions::default() };
        let job = submit::queue(&cluster.into(), options, program).await?;
        note(format_args!("  Job {}, {name}, {habit}.", job.id));
    }
    Ok(())
}
