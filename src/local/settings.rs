//! What a local cluster was started with, and the daemons' folders that follow from it.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use anthill_agent::Offer;
use anthill_protocol::link::{Authority, Credentials};
use anthill_protocol::settings::{self, Collector, Policy, Roster};
use anthill_protocol::view::NodeView;
use anthill_protocol::{Address, Name, RandomId, Revision, Role, disk};
use anthill_scheduler_bridge::{Declared, folder};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{LocalCluster, own_dir};
use crate::cli::Up;
use crate::machine::config;

const DEMO_NODES: u32 = 2;
const DEMO_COLLECTORS: u32 = 3;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    pub(crate) collectors: u32,
    pub(crate) nodes: u32,
    /// Without these, a node offers what the machine has when it starts.
    cpus: Option<u32>,
    memory_bytes: Option<u64>,
    gpus: Option<u32>,
    max_job_processes: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) workstation: bool,
    /// What `up` was asked for, where 0 means any. Further collectors take the ports after it.
    wanted_port: u16,
    /// The ones last used, which links that have been printed name.
    ports: Vec<u16>,
    pub(crate) downs: u64,
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn try_port(port: u16) -> io::Result<()> {
    TcpListener::bind(loopback(port))?;
    UdpSocket::bind(loopback(port)).map(drop)
}

/// From below the range that the kernel hands out, so that it is still free after a restart.
fn free_port(taken: &[u16]) -> Result<u16> {
    let mut candidates = (0..100).map(|_| fastrand::u16(10_000..32_000));
    let free = candidates.find(|port| !taken.contains(port) && try_port(*port).is_ok());
    free.context("no port on the loopback interface is free")
}

fn names(prefix: &str, count: u32) -> Result<Vec<Name>> {
    (1..=count).map(|number| Ok(format!("{prefix}-{number}").parse()?)).collect()
}

impl Default for Settings {
    fn default() -> Self {
        let (cpus, memory_bytes, ports) = (None, None, Vec::new());
        Self {
            collectors: 1,
            nodes: 1,
            cpus,
            memory_bytes,
            gpus: None,
            max_job_processes: None,
            workstation: false,
            wanted_port: anthill_protocol::DEFAULT_PORT,
            ports,
            downs: 0,
        }
    }
}

impl Settings {
    /// For a restored cluster, which takes its former ports if they are free.
    pub(crate) fn declaring(Declared { collectors, nodes, downs }: &Declared) -> Self {
        let ports = collectors.values().map(|collector| collector.address.port).collect();
        let (collectors, nodes) = (collectors.len() as u32, nodes.len() as u32);
        Self { collectors, nodes, wanted_port: 0, ports, downs: *downs, ..Self::default() }
    }

    pub(super) fn node_names(&self) -> Result<Vec<Name>> {
        names("node", self.nodes)
    }

    pub(crate) fn collector_names(&self) -> Result<Vec<Name>> {
        names("collector", self.collectors)
    }

    pub(crate) fn offer(&self, node: &Name) -> Result<Offer> {
        let offer = crate::daemon::agent::offer(self.cpus, self.memory_bytes)?;
        let place = self.node_names()?.iter().position(|name| name == node).unwrap_or(0) as u32;
        // Nodes that together offer more than the machine has cannot each have their own.
        let all = std::thread::available_parallelism()?.get() as u64;
        let is_real = u64::from(self.nodes) * u64::from(offer.cpus) <= all;
        let gpus = self.gpus.unwrap_or(0);
        let gpus = (place * gpus..(place + 1) * gpus).map(config::numbered_gpu).collect();
        Ok(Offer {
            pins_after: is_real.then(|| place * offer.cpus),
            gpus,
            max_job_processes: self.max_job_processes,
            ..offer
        })
    }

    /// Whether the cluster has heard what the node offers now, and not only what it did before.
    pub(super) fn is_offered_by(&self, node: &NodeView) -> bool {
        self.cpus.is_none_or(|cpus| cpus == node.cpus)
            && self.gpus.unwrap_or(0) == node.gpus
            && self.memory_bytes.is_none_or(|bytes| bytes == node.memory_bytes)
    }

    pub(crate) fn declared(&self) -> Result<Declared> {
        let collector = |&port: &u16| {
            let address = Address::from(loopback(port));
            Collector {
                enrolment: Revision::default(),
                url: format!("http://{address}"),
                address,
                leaving: None,
            }
        };
        let collectors = self.collector_names()?.into_iter().zip(self.ports.iter().map(collector));
        Ok(Declared {
            collectors: collectors.collect(),
            nodes: self.node_names()?.into_iter().collect(),
            downs: self.downs,
        })
    }

    fn changed_by(&self, options: &Up) -> Self {
        Self {
            collectors: options.collectors.unwrap_or(self.collectors),
            nodes: options.nodes.unwrap_or(self.nodes),
            cpus: options.cpus.or(self.cpus),
            memory_bytes: options.mem.or(self.memory_bytes),
            gpus: options.gpus.or(self.gpus),
            max_job_processes: options.max_job_processes.or(self.max_job_processes),
            workstation: options.workstation.unwrap_or(self.workstation),
            wanted_port: options.port.unwrap_or(self.wanted_port),
            ..self.clone()
        }
    }

    /// Finds out now what the collectors would otherwise find out in their logs.
    fn settle_ports(&mut self, borrowed: bool) -> Result<()> {
        let (may_move, before) =
            (borrowed || self.wanted_port == 0, std::mem::take(&mut self.ports));
        for number in 0..self.collectors as u16 {
            let wanted =
                self.wanted_port.checked_add(number).context("the ports would pass 65535")?;
            let port =
                if may_move { before.get(usize::from(number)).copied() } else { Some(wanted) };
            self.ports.push(match port.map(|port| (port, try_port(port))) {
                Some((port, Ok(()))) if !self.ports.contains(&port) => port,
                Some((port, Err(error))) if !may_move && error.kind() == ErrorKind::AddrInUse => {
                    bail!("port {port} is in use; choose another with --port, or any free one with --port 0")
                }
                Some((port, Err(error))) if !may_move => bail!("port {port} is not available: {error}"),
                _ => free_port(&self.ports)?,
            });
        }
        Ok(())
    }
}

impl LocalCluster {
    pub(crate) fn settings(&self) -> Result<Settings> {
        config::read(&self.settings_path())
    }

    pub(crate) fn save(&self, settings: &Settings) -> Result<()> {
        let text = toml::to_string(settings)?;
        let text =
            format!("# Written by `anthill up`; change it with that command's options.\n{text}");
        Ok(disk::replace(&self.settings_path(), text.as_bytes())?)
    }

    /// Lays `options` over the saved settings, and prepares every daemon's folder.
    /// A `borrowed` cluster takes any port rather than fail.
    pub(super) fn configure(&self, options: &Up, borrowed: bool) -> Result<Settings> {
        let is_new = !self.exists();
        let saved = if is_new { Settings::default() } else { self.settings()? };
        let mut settings = saved.changed_by(options);
        if self.is_running() {
            let port_will_do =
                options.port.is_none_or(|port| port == 0 || saved.ports.first() == Some(&port));
            ensure!(
                port_will_do && Settings { wanted_port: saved.wanted_port, ..settings } == saved,
                "the cluster is running with other settings; stop it first with `anthill down`"
            );
            return self.prepare_folders(&saved, false, false).map(|()| saved);
        }
        if options.demo {
            settings.collectors =
                options.collectors.unwrap_or(saved.collectors.max(DEMO_COLLECTORS));
            settings.nodes = options.nodes.unwrap_or(if is_new { DEMO_NODES } else { saved.nodes });
        }
        ensure!(
            settings.collectors >= saved.collectors,
            "the cluster in {} has {} collectors, and a local one cannot lose any; delete the folder to start afresh",
            self.dir.display(),
            saved.collectors
        );
        settings.settle_ports(borrowed)?;
        if is_new {
            Authority::generate(RandomId::generate().to_string().parse()?)?.save(&self.dir)?;
        }
        self.prepare_folders(&settings, is_new, settings.ports != saved.ports)?;
        if is_new || settings != saved {
            self.save(&settings)?;
        }
        Ok(settings)
    }

    /// Gives credentials to each daemon that lacks good ones, after a wipe or a long rest.
    fn prepare_folders(&self, settings: &Settings, is_new: bool, has_moved: bool) -> Result<()> {
        let (authority, Declared { collectors, nodes, .. }) =
            (Authority::load(&self.dir)?, settings.declared()?);
        let lifetime = Policy::default().certificate_lifetime_seconds;
        let addresses = collectors.iter().map(|(name, one)| (name.clone(), one.address.clone()));
        let roster = Roster { follows_slurm: false, epoch: 0, collectors: addresses.collect() };
        for name in collectors.keys() {
            folder::check_format(&self.dir.join(name.as_str()))?;
        }
        for name in &nodes {
            disk::check_format(&self.dir.join(name.as_str()))?;
        }
        let machines = collectors.keys().map(|name| (Role::Collector, name));
        for (role, name) in machines.chain(nodes.iter().map(|name| (Role::Node, name))) {
            let dir = self.dir.join(name.as_str());
            own_dir(&dir)?;
            let held = Credentials::load(&dir).ok().flatten().filter(|_| !is_new);
            if role == Role::Collector && Authority::load(&dir).is_err() {
                authority.save(&dir)?;
            }
            let is_good = held.as_ref().is_some_and(|held| !held.is_due_for_renewal(lifetime));
            let needs_roster =
                role == Role::Node && (has_moved || !anthill_agent::has_roster(&dir));
            if self.pid_of(name.as_str()).is_some() || (is_good && !needs_roster) {
                continue;
            }
            let credentials = authority.enrol((role, name, Revision::default()), lifetime)?;
            match collectors.get(name) {
                None => anthill_agent::enrol(&dir, &credentials, &roster)?,
                Some(_) if held.is_some() || !is_new && folder::has_run(&dir) => {
                    credentials.save(&dir)?
                }
                Some(first) if is_new && name.as_str() == super::FIRST_COLLECTOR => {
                    folder::found(
                        &dir,
                        &authority,
                        name,
                        (first.address.clone(), first.url.clone()),
                    )?;
                }
                Some(_) => {
                    folder::enrol(&dir, &credentials, &authority, &settings::Settings::default())?
                }
            }
        }
        Ok(())
    }
}
