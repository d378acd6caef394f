//! The `up` and `down` commands, which start and stop a local cluster.

use std::time::Duration;

use anthill_client::client::Client;
use anthill_client::deployment::local::LocalCluster;
use anthill_client::lifecycle::options::Up;
use anthill_client::terminal::output::{self, Format, note};
use anthill_protocol::api::view::NodeView;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_count, format_size};
use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::demo;
use crate::runtime::stop_signal;

pub(super) async fn up(cluster: &LocalCluster, options: &Up, format: Format) -> Result<()> {
    let lock = cluster.lock_lifecycle()?;
    // If this command only restarts part of a running cluster, it does not stay in the foreground
    // to stop the cluster later.
    let stays_in_foreground = !options.detach && (!cluster.is_running() || cluster.is_temporary());
    let signals = if stays_in_foreground {
        Some((stop_signal()?, signal(SignalKind::hangup())?))
    } else {
        None
    };
    cluster.start(options, false).await?;
    cluster.make_persistent();
    drop(lock);

    let client = Client::from(cluster);
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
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
    let link: String = client.request(Request::SignIn(None)).await?;
    output::single(format, "url", &link)?;
    super::web_access::explain_tunnel(&link);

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
    let _lock =
        (cluster.exists() || !cluster.is_ours()).then(|| cluster.lock_lifecycle()).transpose()?;
    let was_running = cluster.has_processes();
    if cluster.exists() {
        cluster.stop().await?;
        cluster.make_persistent();
    }
    if was_running {
        note(format_args!("The cluster has stopped. Its data stays in {dir}."));
    } else {
        note(format_args!("No cluster is running in {dir}."));
    }
    Ok(())
}
