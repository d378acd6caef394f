//! `doctor`: what can be measured and limited on this machine, and whether the cluster is well.

use std::process::ExitCode;

use anthill_agent::Abilities;
use anthill_protocol::job::Tier;
use anthill_protocol::metric;
use anthill_protocol::request::Request;
use anthill_protocol::settings::Scheduling;
use anthill_protocol::status::Status;
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::view::{MachineState, NodeView};
use anyhow::{Context, Result};
use serde::Serialize;

use crate::client::{Client, Site};
use crate::local::{self, LocalCluster};
use crate::machine::Daemon;
use crate::output::{self, Format};

const LOW_DISK_BYTES: u64 = 256 << 20;

#[derive(Serialize)]
struct Check {
    check: String,
    /// `ok`; `note` for something that works less well here; or `problem`.
    status: &'static str,
    detail: String,
}

fn check(status: &'static str, name: impl ToString, detail: impl ToString) -> Check {
    Check { check: name.to_string(), status, detail: detail.to_string() }
}

pub(super) async fn doctor(client: &Client, format: Format) -> Result<ExitCode> {
    // The probe runs as an agent would, so that it finds the cgroup that an agent would get.
    let probe = local::as_agent()?.arg("probe").output()?;
    let abilities: Abilities =
        serde_json::from_slice(&probe.stdout).context("the probe of this machine failed")?;
    let mut checks = containment(&abilities);
    checks.push(sensors(&abilities));
    checks.extend(abilities.sensor_limitations.iter().map(|why| check("note", "sensors", why)));
    checks.push(folder(client));
    checks.extend(certificates(client));
    checks.extend(owners_priority(client).await);
    let plugins = anthill_plugins::Local::new(vec![client.plugins_dir()]).problems();
    // Others may not be able to read them.
    let is_owner = client.local().is_some() || nix::unistd::geteuid().is_root();
    checks.extend(
        plugins.into_iter().filter(|_| is_owner).map(|why| check("problem", "plugins", why)),
    );
    match health(client).await {
        Ok(more) => checks.extend(more),
        Err(error) => checks.push(check(
            if client.local().is_none_or(LocalCluster::has_processes) { "problem" } else { "note" },
            "cluster",
            error,
        )),
    }
    output::unless_closed(match format {
        Format::Json => output::json(&checks),
        Format::Csv => output::csv("check status detail", &checks),
        Format::Table => output::table(
            "CHECK STATUS DETAIL",
            checks.iter().map(|one| vec![one.check.clone(), one.status.into(), one.detail.clone()]),
        ),
    })?;
    Ok(if checks.iter().any(|one| one.status == "problem") {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn containment(abilities: &Abilities) -> Vec<Check> {
    let tier = abilities.containment;
    vec![
        match &abilities.no_cgroups {
            None => check("ok", "containment", tier),
            Some(why) => check("note", "containment", format!("{tier}, because {why}")),
        },
        match abilities.limits_cpus {
            true => check("ok", "cpu limits", "enforced by the kernel"),
            false => check(
                "note",
                "cpu limits",
                "a job can leave the CPUs that it is pinned to, without the cpu controller",
            ),
        },
        match tier {
            Tier::ProcessTree => check(
                "note",
                "memory limits",
                "checked by each job's keeper, so a job can overshoot for up to a second",
            ),
            _ => check("ok", "memory limits", "enforced by the kernel"),
        },
        if abilities.limits_processes {
            check("ok", "process limits", "enforced by the kernel")
        } else {
            check("note", "process limits", "none, without the pids controller")
        },
    ]
}

/// Only a workstation's agent answers.
async fn owners_priority(client: &Client) -> Option<Check> {
    let (_, dir) = super::sharing::agents(client).into_iter().next()?;
    Some(match anthill_agent::owner::ask(&dir, None).await.ok()?.ok()?.weakness {
        None => check("ok", "owner's priority", "jobs give way to all other work on this machine"),
        Some(why) => {
            check("note", "owner's priority", format!("{why}, and otherwise by suspension"))
        }
    })
}

fn sensors(abilities: &Abilities) -> Check {
    let sensors = [
        ("CPU", metric::CPU_USED),
        ("load", metric::LOAD_1),
        ("memory", metric::MEMORY_USED),
        ("pressure", metric::PRESSURE_CPU),
        ("disks", metric::IO_READ),
        ("file systems", metric::FILESYSTEM_SIZE),
        ("network", metric::NETWORK_SENT),
    ];
    // Not every machine has these, so their absence is no news.
    let hardware = [
        ("GPUs", metric::GPU_MEMORY_TOTAL),
        ("InfiniBand", metric::INFINIBAND_ACTIVE),
        ("NFS", metric::NFS_REQUESTS),
        ("Lustre", metric::LUSTRE_READ),
        ("energy", metric::POWER),
        ("temperatures", metric::TEMPERATURE),
        ("ECC", metric::ECC_CORRECTED),
        ("CPU counters", metric::CYCLES),
    ];
    let names = |wanted: bool| {
        let works =
            |metric: metric::Metric| abilities.metrics.iter().any(|name| name == metric.name);
        let names = sensors
            .iter()
            .chain(hardware.iter().filter(|_| wanted))
            .filter(|(_, metric)| works(*metric) == wanted)
            .map(|(name, _)| *name);
        names.collect::<Vec<_>>().join(", ")
    };
    match names(false) {
        missing if missing.is_empty() => check("ok", "sensors", names(true)),
        missing => {
            check("note", "sensors", format!("{}; unavailable here: {missing}", names(true)))
        }
    }
}

fn folder(client: &Client) -> Check {
    let dir = match &client.site {
        Site::Local(cluster) => cluster.dir(),
        Site::Enrolled(machine) => machine.data_dir(),
    };
    let space = dir.ancestors().find_map(|path| nix::sys::statvfs::statvfs(path).ok());
    let free = space.map_or(0, |space| space.blocks_available() * space.fragment_size());
    let status = if free < LOW_DISK_BYTES { "problem" } else { "ok" };
    check(status, "folder", format!("{}, with {} free", dir.display(), format_size(free)))
}

/// Only those who can read them are told.
fn certificates(client: &Client) -> Vec<Check> {
    let Site::Enrolled(machine) = &client.site else { return Vec::new() };
    let checks = [Daemon::Collector, Daemon::Agent].into_iter().filter_map(|daemon| {
        let end = machine.credentials(daemon).ok()??.expires_at();
        let name = format!("{} certificate", daemon.name());
        Some(match end > jiff::Timestamp::now() {
            true => check(
                "ok",
                name,
                format!("good until {}, and renewed by itself", output::local_time(end)),
            ),
            false => check("problem", name, "expired; join again with `anthill invite --replace`"),
        })
    });
    checks.collect()
}

fn beside_slurm(client: &Client, status: &Status) -> Vec<Check> {
    if status.scheduler != Scheduling::Slurm {
        return Vec::new();
    }
    let followed = match &status.slurm_problem {
        Some(why) => check("problem", "slurm", why),
        None => check("ok", "slurm", "its jobs are followed"),
    };
    let node = match &client.site {
        Site::Enrolled(machine) => machine.node().map(|name| name.to_string()),
        Site::Local(_) => Some(String::new()),
    };
    let layout = node.map(|node| match anthill_agent::slurm_layout(&node) {
        Ok(Some(tier)) => check("ok", "slurm's cgroups", tier),
        Ok(None) => {
            check("note", "slurm's cgroups", "none found; run this again while a job runs here")
        }
        Err(why) => check("problem", "slurm's cgroups", why),
    });
    [followed].into_iter().chain(layout).collect()
}

async fn health(client: &Client) -> Result<Vec<Check>> {
    let status: Status = client.ask(Request::Status).await?;
    let nodes: Vec<NodeView> = client.ask(Request::Nodes).await?;
    let collectors = status.collectors.iter().map(|collector| match &collector.problem {
        Some(why) => check("problem", &collector.name, format!("cannot store samples: {why}")),
        None if collector.state != MachineState::Up => {
            check("problem", &collector.name, "unreachable")
        }
        None => check("ok", &collector.name, &collector.url),
    });
    let agents = status.nodes.iter().map(|agent| {
        let node = nodes.iter().find(|node| node.name == agent.name && agent.collector.is_some());
        match (node, agent.lost_samples) {
            (None, _) if client.local().is_none() => check("problem", &agent.name, "not reporting"),
            (None, _) => check(
                "problem",
                &agent.name,
                "not reporting; if its agent is dead, `anthill up` restarts it",
            ),
            (Some(node), _) if !node.problems.is_empty() => {
                check("problem", &agent.name, node.problems.join("; "))
            }
            (_, Some(lost @ 1..)) => {
                check("note", &agent.name, format!("has lost {}", format_count(lost, "sample")))
            }
            (Some(node), _) => check(
                "ok",
                &agent.name,
                format!("{}, with jobs contained by {}", node.state, node.containment),
            ),
        }
    });
    let level = if status.survives_failure {
        "ok"
    } else if status.quorum {
        "note"
    } else {
        "problem"
    };
    let links = status
        .links_down
        .iter()
        .map(|[a, b]| check("problem", "link", format!("down between {a} and {b}")));
    Ok([check(level, "cluster", status.verdict())]
        .into_iter()
        .chain(beside_slurm(client, &status))
        .chain(links)
        .chain(collectors)
        .chain(agents)
        .collect())
}
