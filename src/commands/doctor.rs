//! The `doctor` command, which checks what can be measured and limited on this machine, and whether
//! the cluster is healthy.

use std::process::ExitCode;

use anthill_agent::Capabilities;
use anthill_client::client::{Client, Deployment};
use anthill_client::deployment::local::LocalCluster;
use anthill_client::deployment::machine::Daemon;
use anthill_client::terminal::output::{self, Format};
use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::config::settings::SchedulerMode;
use anthill_protocol::job::ContainmentTier;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::telemetry::metric;
use anthill_protocol::units::{format_count, format_size};
use anyhow::{Context, Result};
use serde::Serialize;

const LOW_DISK_BYTES: u64 = 256 << 20;

#[derive(Serialize)]
struct Check {
    check: String,
    /// One of `ok`, `note` (something works less well here) and `problem`.
    status: &'static str,
    detail: String,
}

fn check(status: &'static str, name: impl ToString, detail: impl ToString) -> Check {
    Check { check: name.to_string(), status, detail: detail.to_string() }
}

pub(super) async fn doctor(client: &Client, format: Format) -> Result<ExitCode> {
    // Run the probe the way an agent is run, so that it finds the cgroup that an agent would get.
    let probe = anthill_client::lifecycle::processes::agent_command()?.arg("probe").output()?;
    let capabilities: Capabilities =
        serde_json::from_slice(&probe.stdout).context("the probe of this machine failed")?;
    let mut checks = check_containment(&capabilities);
    checks.push(sensors(&capabilities));
    checks.extend(capabilities.sensor_limitations.iter().map(|why| check("note", "sensors", why)));
    checks.push(check_disk_space(client));
    checks.extend(check_certificates(client));
    checks.extend(check_owner_priority(client).await);
    let plugins = anthill_plugins::LocalPlugins::new(vec![client.plugins_dir()]).problems();
    // Report plugin problems only to the owner, since other users may be unable to read the files.
    let is_owner = client.local().is_some() || nix::unistd::geteuid().is_root();
    checks.extend(
        plugins.into_iter().filter(|_| is_owner).map(|why| check("problem", "plugins", why)),
    );
    match check_cluster_health(client).await {
        Ok(more) => checks.extend(more),
        Err(error) => checks.push(check(
            if client.local().is_none_or(LocalCluster::has_processes) { "problem" } else { "note" },
            "cluster",
            error,
        )),
    }
    output::ignore_closed_stdout(match format {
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

fn check_containment(capabilities: &Capabilities) -> Vec<Check> {
    let tier = capabilities.containment;
    vec![
        match &capabilities.no_cgroups {
            None => check("ok", "containment", tier),
            Some(why) => check("note", "containment", format!("{tier}, because {why}")),
        },
        match capabilities.limits_cpus {
            true => check("ok", "cpu limits", "enforced by the kernel"),
            false => check(
                "note",
                "cpu limits",
                "the cpu controller is unavailable, so a job can leave the CPUs that it is \
                 pinned to",
            ),
        },
        match tier {
            ContainmentTier::ProcessTree => check(
                "note",
                "memory limits",
                "checked by each job's supervisor, so a job can overshoot for up to a second",
            ),
            _ => check("ok", "memory limits", "enforced by the kernel"),
        },
        if capabilities.limits_processes {
            check("ok", "process limits", "enforced by the kernel")
        } else {
            check("note", "process limits", "none, without the pids controller")
        },
    ]
}

/// Checks that jobs yield to the owner's work. Returns `None` unless this machine is a workstation.
async fn check_owner_priority(client: &Client) -> Option<Check> {
    let (_, dir) = super::sharing::agents(client).into_iter().next()?;
    Some(
        match anthill_agent::workstation::request_sharing(&dir, None)
            .await
            .ok()?
            .ok()?
            .priority_warning
        {
            None => check(
                "ok",
                "owner's priority",
                "jobs yield the CPU to all other work on this machine",
            ),
            Some(why) => check(
                "note",
                "owner's priority",
                format!("{why}; other work gets the CPU only when jobs are suspended"),
            ),
        },
    )
}

fn sensors(capabilities: &Capabilities) -> Check {
    let sensors = [
        ("CPU", metric::CPU_USED),
        ("load", metric::LOAD_1),
        ("memory", metric::MEMORY_USED),
        ("pressure", metric::PRESSURE_CPU),
        ("disks", metric::IO_READ),
        ("file systems", metric::FILESYSTEM_SIZE),
        ("network", metric::NETWORK_SENT),
    ];
    // Not every machine has this hardware, so its absence is not reported.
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
            |metric: metric::Metric| capabilities.metrics.iter().any(|name| name == metric.name);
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

fn check_disk_space(client: &Client) -> Check {
    let dir = match &client.deployment {
        Deployment::Local(cluster) => cluster.dir(),
        Deployment::Enrolled(machine) => machine.data_dir(),
    };
    let space = dir.ancestors().find_map(|path| nix::sys::statvfs::statvfs(path).ok());
    let free = space.map_or(0, |space| space.blocks_available() * space.fragment_size());
    let status = if free < LOW_DISK_BYTES { "problem" } else { "ok" };
    check(status, "folder", format!("{}, with {} free", dir.display(), format_size(free)))
}

/// Checks when the daemons' certificates expire. Those that the caller cannot read are skipped.
fn check_certificates(client: &Client) -> Vec<Check> {
    let Deployment::Enrolled(machine) = &client.deployment else { return Vec::new() };
    let checks = [Daemon::Collector, Daemon::Agent].into_iter().filter_map(|daemon| {
        let end = machine.credentials(daemon).ok()??.expires_at();
        let name = format!("{} certificate", daemon.name());
        Some(match end > jiff::Timestamp::now() {
            true => check(
                "ok",
                name,
                format!("valid until {}, and renewed automatically", output::local_time(end)),
            ),
            false => check("problem", name, "expired; join again with `anthill invite --replace`"),
        })
    });
    checks.collect()
}

fn check_slurm(client: &Client, status: &Status) -> Vec<Check> {
    if status.scheduler != SchedulerMode::Slurm {
        return Vec::new();
    }
    let followed = match &status.slurm_problem {
        Some(why) => check("problem", "slurm", why),
        None => check("ok", "slurm", "its jobs are being monitored"),
    };
    let node = match &client.deployment {
        Deployment::Enrolled(machine) => machine.node().map(|name| name.to_string()),
        Deployment::Local(_) => Some(String::new()),
    };
    let layout =
        node.map(|node| match anthill_executor::usage::slurm_cgroups::slurm_layout(&node) {
            Ok(Some(tier)) => check("ok", "slurm's cgroups", tier),
            Ok(None) => {
                check("note", "slurm's cgroups", "none found; run this again while a job runs here")
            }
            Err(why) => check("problem", "slurm's cgroups", why),
        });
    [followed].into_iter().chain(layout).collect()
}

async fn check_cluster_health(client: &Client) -> Result<Vec<Check>> {
    let status: Status = client.request(Request::Status).await?;
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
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
        .chain(check_slurm(client, &status))
        .chain(links)
        .chain(collectors)
        .chain(agents)
        .collect())
}
