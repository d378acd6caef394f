//! The `init` and `join` commands, which enrol this machine.

use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use anthill_client::deployment::machine::{self, Daemon, Machine};
use anthill_client::deployment::pid_lock;
use anthill_client::terminal::output::note;
use anthill_protocol::{Address, Name, RandomId, Role, https_url};
use anthill_scheduler_bridge::cluster::data_dir;
use anthill_transport::link::{self, JoinToken, SocketType};
use anthill_transport::tls::authority::Authority;
use anyhow::{Context, Result, bail, ensure};

use crate::cli::admin::MachineOptions;
use crate::daemon::collector;

const MAX_INVITATION_BYTES: u64 = 1 << 20;
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the address and the web URL at which others will reach this collector. `former` holds
/// its previous ones, when restoring.
pub(super) fn advertised_addresses(
    machine: &Machine,
    options: &MachineOptions,
    former: Option<(Address, String)>,
) -> Result<(Address, String)> {
    let config = &machine.config.collector;
    let (address, url) = match (&options.address, former) {
        (Some(address), _) => (address.clone(), None),
        (None, Some((address, url))) => (address, Some(url)),
        (None, None) => {
            let address: Address =
                machine::host()?.parse().context("give this machine's --address")?;
            (
                Address {
                    port: config.listen.map_or(address.port, |listen| listen.port()),
                    ..address
                },
                None,
            )
        }
    };
    let is_anywhere = address.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified());
    ensure!(
        !is_anywhere,
        "--address is where others reach this collector, so it cannot be {}",
        address.host
    );
    // Check that the ports are free now, before the cluster depends on this collector.
    let listen = config.listen.unwrap_or_else(|| collector::default_listen(&address));
    let pages = config.pages.unwrap_or(listen);
    for (kind, name, at) in [(SocketType::DGRAM, "UDP", listen), (SocketType::STREAM, "TCP", pages)]
    {
        let unavailable = || {
            format!(
                "{name} port {} is not available; choose another with --address HOST:PORT",
                at.port()
            )
        };
        if !machine.is_running(Daemon::Collector) {
            link::bound_socket(at, kind).with_context(unavailable)?;
        }
    }
    let port = config.pages.map_or(address.port, |pages| pages.port());
    let url = options
        .url
        .clone()
        .or(url)
        .unwrap_or_else(|| format!("http://{}", Address { port, ..address.clone() }));
    Ok((address, https_url(&url, port)))
}

/// Starts the daemon under systemd, or tells the user how to start it.
pub(super) async fn start(machine: &Machine, daemon: Daemon, wanted: bool) -> Result<()> {
    let name = daemon.name();
    machine.write_config()?;
    if !(wanted && machine.has_systemd()) {
        note(format_args!("Start it with `anthill {name}`."));
        return Ok(());
    }
    machine.start(daemon)?;
    let since = Instant::now();
    while anthill_agent::connection::local_socket::connect(&machine.dir(daemon)).await.is_err() {
        ensure!(
            since.elapsed() < START_TIMEOUT,
            "the {name} has not started; see `journalctl -u anthill-{name}`"
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    note(format_args!("anthill-{name}.service is running, and starts at each boot."));
    Ok(())
}

pub(super) fn check_unused(machine: &Machine) -> Result<()> {
    let dir = machine.dir(Daemon::Collector);
    ensure!(
        !dir.join("data").exists() && machine.credentials(Daemon::Collector)?.is_none(),
        "this machine has a collector already; to start again, stop it and move {} away",
        dir.display()
    );
    Ok(())
}

/// Fails if a daemon on this machine belongs to another cluster, since the collector and the agent
/// must share one.
pub(super) fn check_cluster(machine: &Machine, cluster: &Name) -> Result<()> {
    for daemon in [Daemon::Collector, Daemon::Agent] {
        if machine.credentials(daemon)?.is_some_and(|held| held.identity.cluster != *cluster) {
            let dir = machine.dir(daemon);
            bail!(
                "this machine belongs to another cluster; to leave that, stop its {} and move {} away",
                daemon.name(),
                dir.display()
            );
        }
    }
    Ok(())
}

pub(super) async fn init(options: MachineOptions) -> Result<()> {
    let machine = Machine::find_privileged()?;
    let cluster = RandomId::generate().to_string().parse()?;
    check_unused(&machine)?;
    machine.check_startable(!options.no_start)?;
    check_cluster(&machine, &cluster)?;
    let name = options.name.clone().map_or_else(machine::host_name, Ok)?;
    let (address, url) = advertised_addresses(&machine, &options, None)?;
    let dir = machine.prepare(Daemon::Collector)?;
    let lock = pid_lock::hold(&dir)?;
    data_dir::bootstrap(
        &dir,
        &Authority::generate(cluster)?,
        &name,
        (address.clone(), url.clone()),
    )?;
    drop(lock);
    note(format_args!("Created a cluster, with {name} as its collector at {address}."));
    if url.starts_with("https://") && machine.config.collector.certificate.is_none() {
        note(format_args!(
            "Its pages are at {url}. `anthill ca` prints the certificate for browsers and scripts to trust."
        ));
    }
    start(&machine, Daemon::Collector, !options.no_start).await?;
    note(
        "Then add machines with `anthill invite NAME`, and two more collectors with `--role collector`.",
    );
    Ok(())
}

fn read_join_token(words: &[String]) -> Result<JoinToken> {
    let path = match words {
        [word] if word == "-" || Path::new(word).exists() => Path::new(word),
        _ => return Ok(words.concat().parse()?),
    };
    let mut bytes = Vec::new();
    let read = anthill_client::terminal::input::open(path)
        .and_then(|file| file.take(MAX_INVITATION_BYTES).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).parse()?)
}

pub(super) async fn join(invitation: &[String], options: MachineOptions) -> Result<()> {
    let machine = Machine::find_privileged()?;
    let mut token = read_join_token(invitation)?;
    let role = token.role;
    let invitee = token.guest.identity.clone();
    let daemon = if role == Role::Collector { Daemon::Collector } else { Daemon::Agent };
    let name = match options.name.clone() {
        Some(name) => name,
        None if token.is_diskless => {
            machine.config.agent.name.clone().map_or_else(machine::host_name, Ok)?
        }
        None => invitee.machine,
    };
    check_cluster(&machine, &invitee.cluster)?;
    if let Some(held) = machine.credentials(daemon)?.filter(|held| held.identity.machine != name) {
        let former = held.identity.machine;
        let dir = machine.dir(daemon);
        bail!(
            "this machine has joined as {former}; to join as {name}, move {} away first",
            dir.display()
        );
    }
    ensure!(
        daemon == Daemon::Collector || (options.address.is_none() && options.url.is_none()),
        "this invitation is for a {role}, and only a collector has an --address or a --url"
    );
    // Make every check that could fail before the invitation is used up.
    machine.check_stoppable(daemon)?;
    machine.check_startable(!options.no_start)?;
    let at = (daemon == Daemon::Collector)
        .then(|| advertised_addresses(&machine, &options, None))
        .transpose()?;
    let dir = machine.prepare(daemon)?;
    token.collectors.extend(machine.config.agent.collectors.iter().cloned());
    let (credentials, response) = token.redeem(name.clone(), at).await?;

    machine.stop(daemon)?;
    let lock = pid_lock::hold(&dir)?;
    match response.secrets {
        Some((authority, settings)) => data_dir::enrol(&dir, &credentials, &authority, &settings)?,
        None => machine.enrol_agent(&credentials, &response.roster)?,
    }
    drop(lock);
    note(format_args!("This machine has joined as the {role} {name}."));
    start(&machine, daemon, !options.no_start).await
}
