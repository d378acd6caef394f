//! `up`, `down`, `status` and `nodes`.

use std::time::Duration;

use anthill_protocol::request::Request;
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::view::{NodeView, Status};
use anyhow::Result;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::demo;
use crate::cli::Up;
use crate::daemon::stop_signal;
use crate::local::LocalCluster;
use crate::output::{self, Format, list, note, or_dash};

pub(super) async fn up(cluster: &LocalCluster, options: &Up, format: Format) -> Result<()> {
    let turn = cluster.take_turn()?;
    // Restarting part of a cluster does not make it this terminal's to stop.
    let stays = !options.detach && (!cluster.is_running() || cluster.is_borrowed());
    let signals = if stays { Some((stop_signal()?, signal(SignalKind::hangup())?)) } else { None };
    cluster.start(options, false).await?;
    cluster.keep();
    drop(turn);

    let nodes: Vec<NodeView> = cluster.ask(Request::Nodes).await?;
    if let Some(node) = nodes.first() {
        note(format_args!(
            "Anthill is up in {}: {} offering {} and {}, with jobs contained by {}.",
            cluster.dir().display(),
            format_count(nodes.len() as u64, "node"),
            format_count(node.cpus, "CPU"),
            format_size(node.memory_bytes),
            node.containment,
        ));
        if options.demo {
            demo::submit(cluster, node).await?;
        }
    }
    note("Open this link, which signs you in once (`anthill open` makes another):");
    output::single(format, "url", cluster.ask::<String>(Request::SignIn(None)).await?)?;

    let Some((stop, mut hangup)) = signals else { return Ok(()) };
    note("Press Ctrl-C to stop the cluster.");
    let stopped_elsewhere = async {
        while cluster.has_processes() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! {
        () = stop => {}
        _ = hangup.recv() => {}
        () = stopped_elsewhere => return Ok(()),
    }
    down(cluster).await
}

pub(super) async fn down(cluster: &LocalCluster) -> Result<()> {
    let dir = cluster.dir().display();
    let _turn =
        (cluster.exists() || !cluster.is_ours()).then(|| cluster.take_turn()).transpose()?;
    let was_running = cluster.has_processes();
    if cluster.exists() {
        cluster.stop().await?;
        cluster.keep();
    }
    if was_running {
        note(format_args!("The cluster has stopped. Its data stays in {dir}."));
    } else {
        note(format_args!("No cluster is running in {dir}."));
    }
    Ok(())
}

pub(super) async fn status(cluster: &LocalCluster, format: Format) -> Result<()> {
    let mut status: Status = cluster.ask(Request::Status).await?;
    status.collectors.iter_mut().for_each(|one| one.pid = cluster.pid_of(one.name.as_str()));
    status.nodes.iter_mut().for_each(|one| one.pid = cluster.pid_of(one.name.as_str()));
    let Status { collectors, nodes, leader, .. } = &status;
    match format {
        Format::Json => output::json(&status),
        Format::Csv => output::csv(
            "name state pid url problem collector spool_bytes lost_samples",
            collectors.iter().map(|one| json!(one)).chain(nodes.iter().map(|one| json!(one))),
        ),
        Format::Table => {
            let collectors = collectors.iter().map(|one| {
                let role = if leader.as_ref() == Some(&one.name) { "leader" } else { "no quorum" };
                let problem =
                    one.problem.as_ref().map(|why| format!(", cannot store samples: {why}"));
                (
                    &one.name,
                    one.state,
                    one.pid,
                    format!("{role}, {}{}", one.url, problem.unwrap_or_default()),
                )
            });
            let nodes = nodes.iter().map(|one| {
                let detail = one.collector.as_ref().map(|collector| {
                    let lost = format_count(one.lost_samples.unwrap_or(0), "sample");
                    format!("sends to {collector}, {lost} lost")
                });
                (&one.name, one.state, one.pid, or_dash(detail))
            });
            let rows = collectors.chain(nodes);
            let row = |(name, state, pid, detail)| {
                vec![format!("{name}"), format!("{state}"), or_dash(pid), detail]
            };
            output::table("NAME STATE PID DETAIL", rows.map(row))
        }
    }
}

pub(super) async fn nodes(cluster: &LocalCluster, format: Format) -> Result<()> {
    let nodes: Vec<NodeView> = cluster.ask(Request::Nodes).await?;
    let cores = |cores: Option<f64>| or_dash(cores.map(|cores| format!("{cores:.2}")));
    match format {
        Format::Json => output::json(&nodes),
        Format::Csv => output::csv(
            "name state reason seen_at cpus cpus_allocated cpu_used_cores foreign_cpu_cores \
             memory_bytes memory_allocated_bytes memory_available_bytes jobs containment",
            nodes,
        ),
        Format::Table => output::table(
            "NAME STATE CPUS ALLOCATED BUSY FOREIGN MEMORY AVAILABLE JOBS",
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
                    list(&node.jobs),
                ]
            }),
        ),
    }
}
