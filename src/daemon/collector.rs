//! Wires the crates into a collector.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_agent::socket;
use anthill_protocol::Address;
use anthill_protocol::disk::At;
use anthill_protocol::link::{self, Authority, Credentials, Endpoint, SocketType};
use anthill_scheduler_bridge::{Bridge, BridgeError, Config, Declared, folder, has_room};
use anthill_web::{Https, Proxy};
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;
use tokio::net::{TcpListener, UnixListener};

use super::{dismissal, local_plugins, take_over};
use crate::local::{LocalCluster, is_trusted};
use crate::machine::config::CollectorConfig;
use crate::machine::{self, Daemon, Machine};

/// Whoever connects to it is sent a backup.
pub(crate) const BACKUP_SOCKET: &str = "backup.sock";
const MIN_SECRET_BYTES: usize = 16;
/// A collector that fails sooner than this would only fail again.
const STEADY_AFTER: Duration = Duration::from_secs(10);

/// Where a collector that others reach at `address` listens, unless it is told otherwise.
pub(crate) fn default_listen(address: &Address) -> SocketAddr {
    let loopback = address.host.parse().ok().filter(IpAddr::is_loopback);
    (loopback.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), address.port).into()
}

pub(crate) fn enrolled() -> Result<()> {
    let machine = Machine::find_own()?;
    let credentials = folder::credentials(&machine.dir(Daemon::Collector))?;
    let credentials = credentials
        .context("this machine is not a collector; see `anthill init` and `anthill join`")?;
    run(
        &machine.dir(Daemon::Collector),
        credentials,
        (&machine.config.collector, vec![machine.plugins_dir()]),
        None,
    )
}

pub(crate) fn local(dir: &Path) -> Result<()> {
    ensure!(has_room(dir), "the disk that holds {} is full", dir.display());
    let declared = LocalCluster::around(dir).settings()?.declared()?;
    let credentials = Credentials::load(dir)?.context("its credentials are missing")?;
    run(dir, credentials, (&CollectorConfig::default(), local_plugins(dir)), Some(declared))
}

fn wait_for_room(dir: &Path) {
    if !has_room(dir) {
        tracing::error!(dir = %dir.display(), "the disk is full, and the collector is waiting for room");
    }
    while !has_room(dir) {
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// Whether a restart may help after the storage has failed. A failure right after the start, on a
/// disk that has room, would only repeat.
fn may_recover(uptime: Duration, has_room: bool) -> bool {
    uptime > STEADY_AFTER || !has_room
}

fn run(
    dir: &Path,
    credentials: Credentials,
    config: (&CollectorConfig, Vec<PathBuf>),
    declared: Option<Declared>,
) -> Result<()> {
    let lock = take_over(dir)?;
    wait_for_room(dir);
    #[cfg(target_env = "gnu")]
    super::heap::keep_lean();
    let (runtime, since) = (tokio::runtime::Runtime::new()?, Instant::now());
    let ended = runtime
        .block_on(async { serve(dir, credentials, config, declared, dismissal(&lock)?).await });
    runtime.shutdown_background();
    match ended.as_ref().map_err(|error| error.downcast_ref()) {
        Err(Some(removed @ BridgeError::Removed(_))) => {
            tracing::warn!("{removed}");
            Ok(())
        }
        // Neither sled nor Raft gets over a failed write, which a disk that fills can cause at any
        // moment. Both recover when they are opened again.
        Err(Some(failure @ (BridgeError::Raft(_) | BridgeError::History(_))))
            if may_recover(since.elapsed(), has_room(dir)) =>
        {
            tracing::error!(%failure, "restarting");
            wait_for_room(dir);
            let mut arguments = std::env::args_os();
            Err(Command::new("/proc/self/exe")
                .arg0(arguments.next().unwrap_or_default())
                .args(arguments)
                .exec()
                .into())
        }
        _ => ended,
    }
}

/// The names and addresses by which people may reach the pages. Loopback is for SSH tunnels.
fn page_hosts(address: &Address, url: &str) -> Vec<String> {
    let mut hosts = BTreeSet::from(["localhost", "127.0.0.1", "::1"].map(String::from));
    hosts.insert(address.host.clone());
    hosts.extend(Address::of_url(url).map(|address| address.host));
    hosts.extend(machine::host().ok().filter(|host| host.parse::<Address>().is_ok()));
    hosts.into_iter().collect()
}

fn https(dir: &Path, config: &CollectorConfig, hosts: Vec<String>) -> Result<Https> {
    match (config.certificate.clone(), config.key.clone()) {
        (Some(certificate), Some(key)) => Ok(Https::from_files([certificate, key])?),
        (None, None) => Ok(Https::from_authority(Authority::load(dir)?, hosts)?),
        _ => bail!("HTTPS needs both `certificate` and `key` in anthill.toml"),
    }
}

fn proxy(config: &CollectorConfig) -> Result<Option<Proxy>> {
    let Some(path) = &config.proxy_secret_file else { return Ok(None) };
    let (secret, mode) =
        (std::fs::read_to_string(path).at(path)?, path.metadata().at(path)?.mode());
    let secret = secret.trim_start_matches('\u{feff}').trim();
    ensure!(
        mode & 0o007 == 0,
        "{} lets anyone sign in as anyone, so others must not be able to read it",
        path.display()
    );
    ensure!(
        secret.len() >= MIN_SECRET_BYTES,
        "{} must hold a secret of {MIN_SECRET_BYTES} bytes or more",
        path.display()
    );
    Ok(Some(Proxy::new(config.proxy_user_header.as_deref().unwrap_or("X-Remote-User"), secret)))
}

async fn serve(
    dir: &Path,
    credentials: Credentials,
    (config, plugins): (&CollectorConfig, Vec<PathBuf>),
    declared: Option<Declared>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let address = folder::address(dir, &credentials.identity.machine, declared.as_ref())?;
    let listen = config.listen.unwrap_or_else(|| default_listen(&address));
    let (endpoint, pages) = (Endpoint::bind(credentials, listen)?, config.pages.unwrap_or(listen));
    let pages = link::bound_socket(pages, SocketType::STREAM)
        .and_then(|socket| socket.listen(1024).and_then(|()| TcpListener::from_std(socket.into())))
        .with_context(|| format!("TCP port {} is not available", pages.port()))?;

    let owner_uid = geteuid().as_raw();
    let proxy = proxy(config)?;
    let slurm = anthill_scheduler_bridge::SlurmConfig {
        commands: config.slurm_commands.clone(),
        interval: config.slurm_interval,
    };
    let bridge_config = Config {
        slurm,
        dir: dir.into(),
        owner_uid,
        disk_budget_bytes: config.disk_budget,
        url: config.url.clone(),
        pages_port: pages.local_addr()?.port(),
        plugins,
        declared,
    };
    let bridge = Bridge::start(bridge_config, endpoint).await?;
    let https = https(dir, config, page_hosts(&address, bridge.url()))?;
    let proxy_addresses = config.proxy_addresses.clone();
    let (requests, backups) = (socket::bind(dir)?, socket::bind_as(dir, BACKUP_SOCKET, 0o600)?);
    tracing::info!(%listen, "collector ready");

    let door = bridge.clone();
    let door = move |relayed| {
        let bridge = door.clone();
        async move { bridge.handle_local(relayed).await }
    };
    let ended = tokio::select! {
        () = stop => Ok(()),
        () = socket::serve(requests, door) => Ok(()),
        () = serve_backups(backups, &bridge) => Ok(()),
        failure = bridge.run() => Err(failure.into()),
        never = anthill_web::serve(pages, bridge.clone(), https, proxy_addresses, proxy) => match never {},
    };
    let closed = bridge.close().await;
    ended.and(
        closed
            .or_else(|error| if has_room(dir) { Err(anyhow::anyhow!("{error}")) } else { Ok(()) }),
    )
}

async fn serve_backups(listener: UnixListener, bridge: &Arc<Bridge>) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let bridge = bridge.clone();
        let back_up = async move {
            let uid = stream.peer_cred()?.uid();
            ensure!(is_trusted(uid), "uid {uid} may not take a backup");
            Ok(bridge.back_up(socket::look_up(uid).await?, &mut stream).await?)
        };
        tokio::spawn(async {
            back_up.await.inspect_err(|error| tracing::warn!(%error, "a backup failed"))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collector_whose_storage_fails_restarts_only_after_10_s_or_on_a_full_disk() {
        assert_eq!(
            [10_000, 10_001].map(|ms| may_recover(Duration::from_millis(ms), true)),
            [false, true]
        );
        assert!(may_recover(Duration::ZERO, false));
    }
}
