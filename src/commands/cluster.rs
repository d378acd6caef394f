//! `up` and `down`.

use std::time::Duration;

use anthill_protocol::request::Request;
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::view::NodeView;
use anyhow::Result;

use tokio::signal::unix::{SignalKind, signal};

use super::demo;
use crate::cli::Up;
use crate::client::Client;
use crate::daemon::stop_signal;
use crate::local::LocalCluster;
use crate::output::{self, Format, note};

pub(super) async fn up(cluster: &LocalCluster, options: &Up, format: Format) -> Result<()> {
    let turn = cluster.take_turn()?;
    // Restarting part of a cluster does not make it this terminal's to stop.
    let stays = !options.detach && (!cluster.is_running() || cluster.is_borrowed());
    let signals = if stays { Some((stop_signal()?, signal(SignalKind::hangup())?)) } else { None };
    cluster.start(options, false).await?;
    cluster.keep();
    drop(turn);

    let client = Client::from(cluster);
    let nodes: Vec<NodeView> = client.ask(Request::Nodes).await?;
    if let Some(node) = nodes.first() {
        note(format_args!(
            "Anthill is up in {}: {}, and {} offering {} and {}, with jobs contained by {}.",
            cluster.dir().display(),
            format_count(cluster.settings()?.collectors, "collector"),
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
    let link: String = client.ask(Request::SignIn(None)).await?;
    output::single(format, "url", &link)?;
    super::links::explain_tunnel(&link);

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
