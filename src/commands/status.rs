//! The `status` and `nodes` commands.

use std::io::{self, Write};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, list, local_time, or_dash};
use anthill_protocol::api::status::{CollectorStatus, NodeStatus, Status};
use anthill_protocol::api::view::NodeView;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_duration, format_size};
use anyhow::Result;
use serde_json::json;

pub(super) async fn status(client: &Client, format: Format) -> Result<()> {
    let mut status: Status = client.request(Request::Status).await?;
    if let Some(cluster) = client.local() {
        for one in status.collectors.iter_mut() {
            one.pid = cluster.pid_of(one.name.as_str());
        }
        for one in status.nodes.iter_mut() {
            one.pid = cluster.pid_of(one.name.as_str());
        }
    }
    let Status { collectors, nodes, .. } = &status;
    match format {
        Format::Json => output::json(&status),
        Format::Csv => output::csv(
            "name state pid url problem collector spool_bytes lost_samples spool_samples address \
             voter replication_lag_seconds decisions_behind disk_bytes disk_budget_bytes version",
            collectors.iter().map(|one| json!(one)).chain(nodes.iter().map(|one| json!(one))),
        ),
        Format::Table => print_tables(&status, client.local().is_some()),
    }
}

fn print_tables(status: &Status, with_pids: bool) -> Result<()> {
    let row = |cells: Vec<String>, pid: Option<u32>| {
        cells.into_iter().chain(with_pids.then(|| or_dash(pid))).collect()
    };
    let header = |names: &str| format!("{names}{}", if with_pids { " PID" } else { "" });
    let collector = |one: &CollectorStatus| {
        let disk = one.disk_bytes.map(|used| match one.disk_budget_bytes {
            Some(budget) => format!("{} of {}", format_size(used), format_size(budget)),
            None => format_size(used),
        });
        let lag = or_dash(one.replication_lag_seconds.map(format_duration));
        let name = one.name.to_string();
        let state = one.state.to_string();
        let role = status.role_of(one).into();
        row(
            vec![
                name,
                state,
                role,
                lag,
                or_dash(one.decisions_behind),
                or_dash(disk),
                or_dash(one.version.as_ref()),
                one.url.clone(),
            ],
            one.pid,
        )
    };
    let node = |one: &NodeStatus| {
        let spool = one.spool_samples.zip(one.spool_bytes).map(|(samples, bytes)| match samples {
            0 => "0".into(),
            _ => format!("{samples} ({})", format_size(bytes)),
        });
        let name = one.name.to_string();
        let state = one.state.to_string();
        row(
            vec![
                name,
                state,
                or_dash(one.collector.as_ref()),
                or_dash(spool),
                or_dash(one.lost_samples),
                or_dash(one.version.as_ref()),
            ],
            one.pid,
        )
    };

    output::aligned(
        io::stdout(),
        [status.verdict()].into_iter().chain(status.warnings()).map(|line| vec![line]),
    )?;
    writeln!(io::stdout())?;
    output::table(
        &header("COLLECTOR STATE ROLE LAG BEHIND DISK VERSION PAGES"),
        status.collectors.iter().map(collector),
    )?;
    writeln!(io::stdout())?;
    output::table(
        &header("NODE STATE COLLECTOR SPOOLED LOST VERSION"),
        status.nodes.iter().map(node),
    )
}

/// Says why a node takes no jobs, and for a drain, who began it and when.
fn reason(node: &NodeView) -> String {
    let by = node.drained_by.as_ref().map_or(String::new(), |admin| format!("by {admin}, "));
    match (&node.reason, node.drained_at) {
        (Some(reason), Some(at)) => format!("{reason} ({by}since {})", local_time(at)),
        (Some(reason), None) => reason.clone(),
        (None, _) if node.reservations.is_empty() => String::new(),
        (None, _) => format!("booked as {}", list(&node.reservations)),
    }
}

pub(super) async fn nodes(client: &Client, format: Format) -> Result<()> {
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
    let cores = |cores: Option<f64>| or_dash(cores.map(|cores| format!("{cores:.2}")));
    match format {
        Format::Json => output::json(&nodes),
        Format::Csv => output::csv(
            "name state reason seen_at cpus cpus_allocated cpu_used_cores foreign_cpu_cores \
             memory_bytes memory_allocated_bytes memory_available_bytes jobs containment \
             avoided cpus_free gpus gpus_allocated features partitions reservations trusted \
             drained_by drained_at",
            nodes,
        ),
        Format::Table => output::table(
            "NAME STATE CPUS ALLOCATED BUSY FOREIGN MEMORY AVAILABLE GPUS FEATURES TRUSTED JOBS REASON",
            nodes.iter().map(|node| {
                vec![
                    node.name.to_string(),
                    node.state.to_string(),
                    node.cpus.to_string(),
                    node.cpus_allocated.to_string(),
                    cores(node.cpu_used_cores),
                    cores(node.foreign_cpu_cores),
                    format_size(node.memory_bytes),
                    or_dash(node.memory_available_bytes.map(format_size)),
                    or_dash(
                        (node.gpus > 0)
                            .then(|| format!("{} of {}", node.gpus_allocated, node.gpus)),
                    ),
                    list(&node.features),
                    if node.trusted { "yes" } else { "no" }.into(),
                    if node.jobs.len() > 4 {
                        format!("{} jobs", node.jobs.len())
                    } else {
                        list(&node.jobs)
                    },
                    reason(node),
                ]
            }),
        ),
    }
}
