//! What a local cluster was started with, and the daemons' folders that follow from it.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use anthill_protocol::link::{Authority, Role};
use anthill_protocol::{Name, RandomId};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{COLLECTOR, LocalCluster, own_dir};
use crate::cli::Up;
use crate::config::{self, AgentConfig, CollectorConfig};

const DEFAULT_PORT: u16 = 7070;
const DEMO_NODES: u32 = 2;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    name: Name,
    nodes: u32,
    /// Without these, a node offers what the machine has when it starts.
    cpus: Option<u32>,
    memory_bytes: Option<u64>,
    /// What `up` was asked for, where 0 means any.
    wanted_port: u16,
    /// The one last used, which links that have been printed name.
    port: u16,
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn try_port(port: u16) -> io::Result<()> {
    TcpListener::bind(loopback(port))?;
    UdpSocket::bind(loopback(port)).map(drop)
}

/// From below the range that the kernel hands out, so that it is still free after a restart.
fn free_port() -> Result<u16> {
    let mut candidates = (0..100).map(|_| fastrand::u16(10_000..32_000));
    candidates
        .find(|&port| try_port(port).is_ok())
        .context("no port on the loopback interface is free")
}

impl Settings {
    pub(super) fn node_names(&self) -> Result<Vec<Name>> {
        (1..=self.nodes).map(|number| Ok(format!("node-{number}").parse()?)).collect()
    }

    fn changed_by(&self, options: &Up) -> Self {
        Self {
            name: self.name.clone(),
            nodes: options.nodes.unwrap_or(self.nodes),
            cpus: options.cpus.or(self.cpus),
            memory_bytes: options.mem.or(self.memory_bytes),
            wanted_port: options.port.unwrap_or(self.wanted_port),
            port: self.port,
        }
    }

    /// Finds out now what the collector would otherwise find out in its log.
    fn settle_port(&mut self, borrowed: bool) -> Result<()> {
        let may_move = borrowed || self.wanted_port == 0;
        if !may_move {
            self.port = self.wanted_port;
        }
        match try_port(self.port) {
            Ok(()) => {}
            Err(_) if may_move => self.port = free_port()?,
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                bail!(
                    "port {} is in use; choose another with --port, or any free one with --port 0",
                    self.port
                )
            }
            Err(error) => bail!("port {} is not available: {error}", self.port),
        }
        Ok(())
    }
}

impl LocalCluster {
    /// Lays `options` over the saved settings, and prepares every daemon's folder.
    /// A `borrowed` cluster takes any port rather than fail.
    pub(super) fn configure(&self, options: &Up, borrowed: bool) -> Result<Settings> {
        ensure!(
            options.collectors.is_none_or(|count| count == 1),
            "a cluster has one collector in this release, so leave out --collectors"
        );
        let saved = if self.exists() {
            config::read(&self.settings_path())?
        } else {
            Settings {
                name: RandomId::generate().to_string().parse()?,
                nodes: if options.demo { DEMO_NODES } else { 1 },
                cpus: None,
                memory_bytes: None,
                wanted_port: DEFAULT_PORT,
                port: free_port()?,
            }
        };
        let mut settings = saved.changed_by(options);
        if self.is_running() {
            let port_will_do = options.port.is_none_or(|port| [0, saved.port].contains(&port));
            let same =
                port_will_do && Settings { wanted_port: saved.wanted_port, ..settings } == saved;
            ensure!(
                same,
                "the cluster is running with other settings; stop it first with `anthill down`"
            );
            return Ok(saved);
        }
        settings.settle_port(borrowed)?;
        self.prepare_folders(&settings)?;
        config::write(&self.settings_path(), &settings)?;
        Ok(settings)
    }

    fn prepare_folders(&self, settings: &Settings) -> Result<()> {
        let (address, nodes) = (loopback(settings.port), settings.node_names()?);
        let collector = self.dir.join(COLLECTOR);
        own_dir(&collector)?;
        let authority = Authority::open(&collector.join(config::CREDENTIALS), &settings.name)?;
        authority.enrol(
            &collector.join(config::CREDENTIALS),
            Role::Collector,
            &COLLECTOR.parse()?,
        )?;
        let admin_uids = vec![nix::unistd::geteuid().as_raw()];
        let config =
            CollectorConfig { listen: address, admin_uids, nodes: nodes.iter().cloned().collect() };
        config::write(&collector.join(config::FILE), &config)?;

        let config = AgentConfig {
            collector: address,
            cpus: settings.cpus.unwrap_or(std::thread::available_parallelism()?.get() as u32),
            memory_bytes: settings
                .memory_bytes
                .unwrap_or_else(|| anthill_agent::hardware().memory_bytes),
        };
        for node in &nodes {
            let dir = self.dir.join(node.as_str());
            own_dir(&dir)?;
            authority.enrol(&dir.join(config::CREDENTIALS), Role::Node, node)?;
            config::write(&dir.join(config::FILE), &config)?;
        }
        Ok(())
    }
}
