//! Wires the crates into a collector, and runs it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_agent::connection::local_socket;
use anthill_client::deployment::local::{LocalCluster, is_trusted};
use anthill_client::deployment::machine::config::CollectorConfig;
use anthill_client::deployment::machine::{self, Daemon, Machine};
use anthill_consensus::state::StaticMembership;
use anthill_protocol::Address;
use anthill_protocol::encoding::disk::PathContext;
use anthill_scheduler_bridge::cluster::data_dir;
use anthill_scheduler_bridge::{Bridge, BridgeConfig, BridgeError, has_disk_space};
use anthill_transport::link::{self, Endpoint, SocketType};
use anthill_transport::tls::credentials::Credentials;
use anthill_web::{Https, OpenId, OpenIdConfig, Proxy};
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;
use tokio::net::{TcpListener, UnixListener};

use super::{init_daemon, local_plugins, logging, shutdown_requested};

/// The socket that streams a backup to root, or to the collector's own user, on connection.
pub(crate) const BACKUP_SOCKET: &str = "backup.sock";
const MIN_SECRET_BYTES: usize = 16;
/// How long a collector must have run before it restarts itself after a failure. A collector that
/// fails sooner would just fail again.
const MIN_UPTIME_FOR_RESTART: Duration = Duration::from_secs(10);

/// Returns the default listening address of a collector that others reach at `address`.
pub(crate) fn default_listen(address: &Address) -> SocketAddr {
    let loopback = address.host.parse().ok().filter(IpAddr::is_loopback);
    (loopback.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), address.port).into()
}

/// Runs the collector of an enrolled machine.
pub(crate) fn run_enrolled() -> Result<()> {
    let machine = Machine::find_privileged()?;
    logging::init(machine.config.log.as_deref())?;
    let credentials = data_dir::credentials(&machine.dir(Daemon::Collector))?;
    let credentials = credentials
        .context("this machine is not a collector; see `anthill init` and `anthill join`")?;
    run(
        &machine.dir(Daemon::Collector),
        credentials,
        (&machine.config.collector, vec![machine.plugins_dir()]),
        None,
    )
}

/// Runs a collector of a local cluster, in `dir`.
pub(crate) fn run_local(dir: &Path) -> Result<()> {
    logging::init(None)?;
    ensure!(has_disk_space(dir), "the disk that holds {} is full", dir.display());
    let membership = LocalCluster::containing(dir).settings()?.membership()?;
    let credentials = Credentials::load(dir)?.context("its credentials are missing")?;
    run(dir, credentials, (&CollectorConfig::default(), local_plugins(dir)), Some(membership))
}

fn wait_for_disk_space(dir: &Path) {
    if !has_disk_space(dir) {
        tracing::error!(dir = %dir.display(), "the disk is full, and the collector is waiting for room");
    }
    while !has_disk_space(dir) {
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// Whether a restart may help after the storage has failed. A failure right after the start, on a
/// disk that has room, would only repeat.
fn may_recover(uptime: Duration, has_space: bool) -> bool {
    uptime > MIN_UPTIME_FOR_RESTART || !has_space
}

fn run(
    dir: &Path,
    credentials: Credentials,
    config: (&CollectorConfig, Vec<PathBuf>),
    membership: Option<StaticMembership>,
) -> Result<()> {
    let lock = init_daemon(dir)?;
    wait_for_disk_space(dir);
    #[cfg(target_env = "gnu")]
    super::heap::tune_allocator();
    let runtime = tokio::runtime::Runtime::new()?;
    let since = Instant::now();
    let ended = runtime.block_on(async {
        serve(dir, credentials, config, membership, shutdown_requested(&lock)?).await
    });
    runtime.shutdown_background();
    match ended.as_ref().map_err(|error| error.downcast_ref()) {
        Err(Some(removed @ BridgeError::Removed(_))) => {
            tracing::warn!("{removed}");
            Ok(())
        }
        // Neither sled nor Raft can continue after a failed write, which a filling disk can cause
        // at any moment. Both recover when reopened, so restart the process.
        Err(Some(
            failure @ (BridgeError::Consensus(anthill_consensus::raft::ConsensusError::Stopped(_))
            | BridgeError::History(_)),
        )) if may_recover(since.elapsed(), has_disk_space(dir)) => {
            tracing::error!(%failure, "restarting");
            wait_for_disk_space(dir);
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

/// Returns the host names and addresses by which users may reach the web pages. Loopback is
/// included for SSH tunnels.
fn page_hosts(address: &Address, url: &str) -> Vec<String> {
    let mut hosts = BTreeSet::from(["localhost", "127.0.0.1", "::1"].map(String::from));
    hosts.insert(address.host.clone());
    hosts.extend(Address::from_url(url).map(|address| address.host));
    hosts.extend(machine::host().ok().filter(|host| host.parse::<Address>().is_ok()));
    hosts.into_iter().collect()
}

fn https(bridge: &Bridge, config: &CollectorConfig, hosts: Vec<String>) -> Result<Https> {
    match (config.certificate.clone(), config.key.clone()) {
        (Some(certificate), Some(key)) => Ok(Https::from_files([certificate, key])?),
        (None, None) => Ok(Https::from_authority(bridge.authority(), hosts)?),
        _ => bail!("HTTPS needs both `certificate` and `key` in anthill.toml"),
    }
}

/// Reads a secret from a file that others must not be able to read. `danger` says what it allows.
fn read_secret(path: &Path, danger: &str) -> Result<String> {
    let secret = std::fs::read_to_string(path).at(path)?;
    let mode = path.metadata().at(path)?.mode();
    ensure!(
        mode & 0o007 == 0,
        "{} {danger}, so others must not be able to read it",
        path.display()
    );
    Ok(secret.trim_start_matches('\u{feff}').trim().into())
}

fn openid(config: &CollectorConfig) -> Result<Option<OpenId>> {
    let Some(settings) = &config.openid else { return Ok(None) };
    let mut client_secret = None;
    if let Some(path) = &settings.client_secret_file {
        let secret = read_secret(path, "lets anyone pose as this cluster to the OpenID provider")?;
        ensure!(!secret.is_empty(), "{} is empty", path.display());
        client_secret = Some(secret);
    }
    Ok(Some(OpenId::new(&OpenIdConfig {
        issuer: settings.issuer.clone(),
        client_id: settings.client_id.clone(),
        client_secret,
        scopes: settings.scopes.clone(),
        user_claim: settings.user_claim.clone(),
        user_domain: settings.user_domain.clone(),
        min_uid: settings.min_uid,
        session_lifetime: settings.session_lifetime,
    })?))
}

fn proxy(config: &CollectorConfig) -> Result<Option<Proxy>> {
    let Some(path) = &config.proxy_secret_file else { return Ok(None) };
    let secret = read_secret(path, "lets anyone sign in as anyone")?;
    ensure!(
        secret.len() >= MIN_SECRET_BYTES,
        "{} must hold a secret of {MIN_SECRET_BYTES} bytes or more",
        path.display()
    );
    Ok(Some(Proxy::new(config.proxy_user_header.as_deref().unwrap_or("X-Remote-User"), &secret)))
}

async fn serve(
    dir: &Path,
    credentials: Credentials,
    (config, plugins): (&CollectorConfig, Vec<PathBuf>),
    membership: Option<StaticMembership>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let address = data_dir::address(dir, &credentials.identity.machine, membership.as_ref())?;
    let listen = config.listen.unwrap_or_else(|| default_listen(&address));
    let endpoint = Endpoint::bind(credentials, listen)?;
    let pages = config.pages.unwrap_or(listen);
    let pages = link::bound_socket(pages, SocketType::STREAM)
        .and_then(|socket| socket.listen(1024).and_then(|()| TcpListener::from_std(socket.into())))
        .with_context(|| format!("TCP port {} is not available", pages.port()))?;

    let owner_uid = geteuid().as_raw();
    let proxy = proxy(config)?;
    let openid = openid(config)?;
    let slurm = anthill_scheduler_bridge::SlurmConfig {
        commands: config.slurm_commands.clone(),
        interval: config.slurm_interval,
    };
    let bridge_config = BridgeConfig {
        slurm,
        dir: dir.into(),
        owner_uid,
        disk_budget_bytes: config.disk_budget,
        url: config.url.clone(),
        pages_port: pages.local_addr()?.port(),
        plugins,
        static_membership: membership,
    };
    let bridge = Bridge::start(bridge_config, endpoint).await?;
    let https = https(&bridge, config, page_hosts(&address, bridge.url()))?;
    let proxy_addresses = config.proxy_addresses.clone();
    let requests = local_socket::bind(dir)?;
    let backups = local_socket::bind_as(dir, BACKUP_SOCKET, 0o600)?;
    tracing::info!(%listen, "collector ready");

    let handler = bridge.clone();
    let handler = move |relayed| {
        let bridge = handler.clone();
        async move { bridge.handle_local(relayed).await }
    };
    let ended = tokio::select! {
        () = stop => Ok(()),
        () = local_socket::serve(requests, handler) => Ok(()),
        () = serve_backups(backups, &bridge) => Ok(()),
        failure = bridge.run() => Err(failure.into()),
        never = anthill_web::serve(pages, bridge.clone(), https, proxy_addresses, proxy, openid) => match never {},
    };
    let closed = bridge.close().await;
    ended.and(closed.or_else(|error| {
        if has_disk_space(dir) { Err(anyhow::anyhow!("{error}")) } else { Ok(()) }
    }))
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
            Ok(bridge.back_up(local_socket::look_up_user(uid).await?, &mut stream).await?)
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
