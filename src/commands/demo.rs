//! The jobs of `up --demo`: a few real programs, each with a behaviour that its profile shows.

use anthill_client::deployment::local::LocalCluster;
use anthill_client::job::options::{JobOptions, SubmitOptions};
use anthill_client::job::submit;
use anthill_client::terminal::output::note;
use anthill_protocol::api::view::NodeView;
use anthill_protocol::job::Program;
use anyhow::Result;

struct Demo {
    name: &'static str,
    description: &'static str,
    script: &'static str,
    cpus: u32,
    memory_mib: u64,
}

const DEMOS: [Demo; 4] = [
    Demo {
        name: "sort-and-pack",
        description: "makes data, sorts it in memory and compresses it",
        script: include_str!("demo/sort-and-pack.sh"),
        cpus: 2,
        memory_mib: 1024,
    },
    Demo {
        name: "checkpoints",
        description: "sleeps, and writes in bursts",
        script: include_str!("demo/checkpoints.sh"),
        cpus: 1,
        memory_mib: 1024,
    },
    Demo {
        name: "leak",
        description: "grows until it hits its memory limit",
        script: include_str!("demo/leak.sh"),
        cpus: 1,
        memory_mib: 128,
    },
    Demo {
        name: "serial-hash",
        description: "holds several CPUs and uses one",
        script: include_str!("demo/serial-hash.sh"),
        cpus: 4,
        memory_mib: 64,
    },
];

/// Submits the demo jobs. Their requests are capped at what `node` offers, so that the demo runs on
/// any machine.
pub(super) async fn submit(cluster: &LocalCluster, node: &NodeView) -> Result<()> {
    let dir = cluster.subdir("demo")?;
    for Demo { name, description, script, cpus, memory_mib } in DEMOS {
        let job = JobOptions {
            name: Some(name.into()),
            cpus: Some((cpus.min(node.cpus), None)),
            mem: Some((memory_mib << 20).min(node.memory_bytes)),
            time: Some(300),
            ..JobOptions::default()
        };
        let program = Program {
            script: Some(script.into()),
            dir: dir.clone().into(),
            ..submit::program_from_this_shell(vec![format!("{name}.sh").into()])?
        };
        let options = SubmitOptions { job, ..SubmitOptions::default() };
        let job = submit::submit_job(&cluster.into(), options, program).await?;
        note(format_args!("  Job {}, {name}, {description}.", job.id));
    }
    Ok(())
}
