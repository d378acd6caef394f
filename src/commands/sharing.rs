//! The `sharing` command, which talks to this machine's own agent instead of the cluster.

use std::path::PathBuf;

use anthill_agent::workstation;
use anthill_client::client::{Client, Deployment};
use anthill_client::deployment::machine::Daemon;
use anthill_client::terminal::output::{self, Format, local_time};
use anthill_protocol::Name;
use anthill_protocol::config::workstation::{SharingStatus, SharingTerms};
use anthill_protocol::units::{format_count, format_duration, format_size};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::cli::sharing::{SharingCommand, SharingOptions};

const COLUMNS: &str = "node recalled owner_cpu_cores spare_cpus spare_memory_bytes jobs hours \
    reserve_bytes busy_cores quiet_seconds patience_seconds paused resumes_at";

/// Returns the node name and directory of each agent on this machine.
pub(super) fn agents(client: &Client) -> Vec<(String, PathBuf)> {
    let named = |dir: PathBuf| (dir.file_name().unwrap_or_default().display().to_string(), dir);
    match &client.deployment {
        Deployment::Local(cluster) => cluster.node_dirs().map(named).collect(),
        Deployment::Enrolled(machine) => Vec::from_iter(
            machine.node().map(|name| (name.to_string(), machine.dir(Daemon::Agent))),
        ),
    }
}

pub(super) async fn sharing(
    client: &Client,
    SharingOptions { change, node }: SharingOptions,
    format: Format,
) -> Result<()> {
    let not_running = match client.local() {
        Some(_) => "no workstation is running here; start one with `anthill up --workstation`",
        None => "this machine is not enrolled as a workstation, or its agent is not running",
    };
    let mut agents = agents(client);
    let mut all = Vec::new();
    ensure!(!agents.is_empty(), not_running);
    agents.retain(|(name, _)| node.as_ref().map(Name::as_str).is_none_or(|node| node == name));
    ensure!(!agents.is_empty(), "this machine has no such node");
    for (name, dir) in agents {
        let mut sharing =
            workstation::request_sharing(&dir, None).await.ok().context(not_running)??;
        if let Some(change) = change.clone() {
            sharing =
                workstation::request_sharing(&dir, Some(&apply_change(sharing.terms, change)?))
                    .await??;
        }
        all.push((name, sharing));
    }
    let data = || all.iter().map(|(name, one)| data(name, one)).collect::<Vec<_>>();
    match format {
        Format::Json => output::json(&data()),
        Format::Csv => output::csv(COLUMNS, data()),
        Format::Table => {
            let blocks: Vec<_> = all.iter().map(|(name, one)| table_rows(name, one)).collect();
            output::aligned(std::io::stdout(), blocks.join(&Vec::new()))
        }
    }
}

fn apply_change(mut terms: SharingTerms, change: SharingCommand) -> Result<SharingTerms> {
    match change {
        SharingCommand::Pause { seconds } => {
            let end =
                seconds.map(|n| Timestamp::now().checked_add(std::time::Duration::from_secs(n)));
            terms.is_paused = true;
            terms.resumes_at = end.transpose()?;
        }
        SharingCommand::Resume => {
            terms.is_paused = false;
            terms.resumes_at = None;
        }
        SharingCommand::Set(options) => options.apply_to(&mut terms),
    }
    Ok(terms)
}

fn data(
    name: &str,
    SharingStatus { terms, spare, reserve_bytes, jobs, .. }: &SharingStatus,
) -> Value {
    let hundredths = |cores: f32| (f64::from(cores) * 100.0).round() / 100.0;
    json!({
        "node": name,
        "recalled": spare.recall,
        "owner_cpu_cores": hundredths(spare.owner_cpu_cores),
        "spare_cpus": spare.recall.map_or(spare.cpus, |_| 0),
        "spare_memory_bytes": spare.recall.map_or(spare.memory_bytes, |_| 0),
        "jobs": jobs,
        "hours": terms.hours,
        "reserve_bytes": reserve_bytes,
        "busy_cores": terms.busy_cores.map(hundredths),
        "quiet_seconds": terms.quiet_seconds,
        "patience_seconds": terms.patience_seconds,
        "paused": terms.is_paused,
        "resumes_at": terms.resumes_at,
    })
}

fn table_rows(
    name: &str,
    SharingStatus { terms, spare, reserve_bytes, jobs, .. }: &SharingStatus,
) -> Vec<Vec<String>> {
    let until = terms.resumes_at.map(|at| format!(" until {}", local_time(at))).unwrap_or_default();
    let cpus = format_count(spare.cpus, "CPU");
    let memory = format_size(spare.memory_bytes);
    let busy = terms
        .busy_cores
        .map_or("more CPUs than the jobs leave free".into(), |cores| format!("{cores} CPUs"));
    let [quiet, patience] =
        [terms.quiet_seconds, terms.patience_seconds].map(|n| format_duration(n as f64));
    let rows = [
        (
            name,
            spare.recall.map_or(format!("shares {cpus} and {memory}"), |why| {
                format!("is not shared: {why}{until}")
            }),
        ),
        ("Your load", format!("{:.1} CPUs", spare.owner_cpu_cores)),
        (
            "Jobs",
            format!(
                "{jobs}{}",
                if spare.recall.is_some() && *jobs > 0 { ", suspended" } else { "" }
            ),
        ),
        ("Hours", terms.hours.to_string()),
        ("Reserve", format!("{} of memory", format_size(*reserve_bytes))),
        ("Busy", format!("jobs are suspended when you use {busy}")),
        ("Quiet", format!("jobs resume {quiet} after your use drops")),
        ("Patience", format!("jobs are evicted after being suspended for {patience}")),
    ];
    rows.map(|(name, value)| vec![name.into(), value]).into()
}
