//! A local cluster's saved settings, and the preparation of its daemons' directories from them.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};

use anthill_consensus::state::StaticMembership;
use anthill_executor::containment::allocatable::Allocatable;
use anthill_protocol::api::view::NodeView;
use anthill_protocol::config::settings::{self, CollectorEntry, Policy, Roster};
use anthill_protocol::encoding::disk;
use anthill_protocol::{Address, Name, RandomId, Revision, Role};
use anthill_scheduler_bridge::cluster::data_dir;
use anthill_transport::tls::authority::Authority;
use anthill_transport::tls::credentials::Credentials;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::options::Up;
use crate::deployment::local::{LocalCluster, ensure_own_dir};
use crate::deployment::machine::config;

const DEMO_NODES: u32 = 2;
const DEMO_COLLECTORS: u32 = 3;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LocalSettings {
    pub collectors: u32,
    pub(crate) nodes: u32,
    /// The CPUs that each node offers. If this or the memory is unset, a node offers what the
    /// machine has when it starts.
    cpus: Option<u32>,
    memory_bytes: Option<u64>,
    gpus: Option<u32>,
    max_job_processes: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub workstation: bool,
    /// The port that `up` was asked for, where 0 means any. Further collectors take the ports after
    /// it.
    wanted_port: u16,
    /// The ports that were last used. They are kept if possible, because links that have been
    /// printed name them.
    ports: Vec<u16>,
    /// How many times the cluster has been stopped on purpose. The collectors use it to cancel the
    /// jobs from before a stop.
    #[serde(rename = "downs")]
    pub stop_count: u64,
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn try_port(port: u16) -> io::Result<()> {
    TcpListener::bind(loopback(port))?;
    UdpSocket::bind(loopback(port)).map(drop)
}

/// Picks a free port below the kernel's ephemeral range, so that it is likely to be free after a
/// restart too.
fn free_port(taken: &[u16]) -> Result<u16> {
    let mut candidates = (0..100).map(|_| fastrand::u16(10_000..32_000));
    let free = candidates.find(|port| !taken.contains(port) && try_port(*port).is_ok());
    free.context("no port on the loopback interface is free")
}

fn names(prefix: &str, count: u32) -> Result<Vec<Name>> {
    (1..=count).map(|number| Ok(format!("{prefix}-{number}").parse()?)).collect()
}

impl Default for LocalSettings {
    fn default() -> Self {
        Self {
            collectors: 1,
            nodes: 1,
            cpus: None,
            memory_bytes: None,
            gpus: None,
            max_job_processes: None,
            workstation: false,
            wanted_port: anthill_protocol::DEFAULT_PORT,
            ports: Vec::new(),
            stop_count: 0,
        }
    }
}

impl LocalSettings {
    /// Returns the settings of a restored cluster, which takes its former ports if they are free.
    pub fn from_membership(
        StaticMembership { collectors, nodes, stop_count }: &StaticMembership,
    ) -> Self {
        let ports = collectors.values().map(|collector| collector.address.port).collect();
        let collectors = collectors.len() as u32;
        let nodes = nodes.len() as u32;
        Self {
            collectors,
            nodes,
            wanted_port: 0,
            ports,
            stop_count: *stop_count,
            ..Self::default()
        }
    }

    pub(super) fn node_names(&self) -> Result<Vec<Name>> {
        names("node", self.nodes)
    }

    pub fn collector_names(&self) -> Result<Vec<Name>> {
        names("collector", self.collectors)
    }

    /// Returns the resources that `node` offers to jobs.
    pub fn allocatable(&self, node: &Name) -> Result<Allocatable> {
        let offer = node_resources(self.cpus, self.memory_bytes)?;
        let index = self.node_names()?.iter().position(|name| name == node).unwrap_or(0) as u32;
        // Pin each node to its own CPUs only if the nodes together offer no more than the machine
        // has.
        let all = std::thread::available_parallelism()?.get() as u64;
        let fits_machine = u64::from(self.nodes) * u64::from(offer.cpus) <= all;
        let gpus = self.gpus.unwrap_or(0);
        let gpus = (index * gpus..(index + 1) * gpus).map(config::numbered_gpu).collect();
        Ok(Allocatable {
            pin_offset: fits_machine.then(|| index * offer.cpus),
            gpus,
            max_job_processes: self.max_job_processes,
            ..offer
        })
    }

    /// Returns whether `node` shows the resources in these settings, instead of those from before a
    /// restart.
    pub(super) fn is_offered_by(&self, node: &NodeView) -> bool {
        self.cpus.is_none_or(|cpus| cpus == node.cpus)
            && self.gpus.unwrap_or(0) == node.gpus
            && self.memory_bytes.is_none_or(|bytes| bytes == node.memory_bytes)
    }

    pub fn membership(&self) -> Result<StaticMembership> {
        let collector = |&port: &u16| {
            let address = Address::from(loopback(port));
            CollectorEntry {
                enrolment: Revision::default(),
                url: format!("http://{address}"),
                address,
                leaving: None,
            }
        };
        let collectors = self.collector_names()?.into_iter().zip(self.ports.iter().map(collector));
        Ok(StaticMembership {
            collectors: collectors.collect(),
            nodes: self.node_names()?.into_iter().collect(),
            stop_count: self.stop_count,
        })
    }

    fn with_options(&self, options: &Up) -> Self {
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

    /// Chooses the collectors' ports. A port in use is reported here, instead of only in a
    /// collector's log.
    fn choose_ports(&mut self, is_temporary: bool) -> Result<()> {
        let may_move = is_temporary || self.wanted_port == 0;
        let before = std::mem::take(&mut self.ports);
        for number in 0..self.collectors as u16 {
            let wanted = self
                .wanted_port
                .checked_add(number)
                .context("the cluster's port numbers would exceed 65535; choose a lower --port")?;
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
    pub fn settings(&self) -> Result<LocalSettings> {
        config::read(&self.settings_path())
    }

    pub fn save(&self, settings: &LocalSettings) -> Result<()> {
        let text = toml::to_string(settings)?;
        let text =
            format!("# Written by `anthill up`; change it with that command's options.\n{text}");
        Ok(disk::replace(&self.settings_path(), text.as_bytes())?)
    }

    /// Applies `options` to the saved settings, and prepares every daemon's directory. A temporary
    /// cluster takes any free port rather than fail.
    pub(super) fn configure(&self, options: &Up, is_temporary: bool) -> Result<LocalSettings> {
        let is_new = !self.exists();
        let saved = if is_new { LocalSettings::default() } else { self.settings()? };
        let mut settings = saved.with_options(options);
        if self.is_running() {
            let port_matches =
                options.port.is_none_or(|port| port == 0 || saved.ports.first() == Some(&port));
            ensure!(
                port_matches
                    && LocalSettings { wanted_port: saved.wanted_port, ..settings } == saved,
                "the cluster is running with other settings; stop it first with `anthill down`"
            );
            return self.prepare_dirs(&saved, false, false).map(|()| saved);
        }
        if options.demo {
            settings.collectors =
                options.collectors.unwrap_or(saved.collectors.max(DEMO_COLLECTORS));
            settings.nodes = options.nodes.unwrap_or(if is_new { DEMO_NODES } else { saved.nodes });
        }
        ensure!(
            settings.collectors >= saved.collectors,
            "the cluster in {} has {} collectors, and a local one cannot lose any; delete the \
             directory to start afresh",
            self.dir.display(),
            saved.collectors
        );
        settings.choose_ports(is_temporary)?;
        if is_new {
            Authority::generate(RandomId::generate().to_string().parse()?)?.save(&self.dir)?;
        }
        self.prepare_dirs(&settings, is_new, settings.ports != saved.ports)?;
        if is_new || settings != saved {
            self.save(&settings)?;
        }
        Ok(settings)
    }

    /// Issues credentials to each daemon that lacks valid ones, such as after a wipe or a long
    /// shutdown.
    fn prepare_dirs(&self, settings: &LocalSettings, is_new: bool, has_moved: bool) -> Result<()> {
        let authority = Authority::load(&self.dir)?;
        let StaticMembership { collectors, nodes, .. } = settings.membership()?;
        let lifetime = Policy::default().certificate_lifetime_seconds;
        let addresses = collectors.iter().map(|(name, one)| (name.clone(), one.address.clone()));
        let roster = Roster { follows_slurm: false, epoch: 0, collectors: addresses.collect() };
        for name in collectors.keys() {
            data_dir::check_format(&self.dir.join(name.as_str()))?;
        }
        for name in &nodes {
            disk::check_format(&self.dir.join(name.as_str()))?;
        }
        let machines = collectors.keys().map(|name| (Role::Collector, name));
        for (role, name) in machines.chain(nodes.iter().map(|name| (Role::Node, name))) {
            let dir = self.dir.join(name.as_str());
            ensure_own_dir(&dir)?;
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
                Some(_) if held.is_some() || !is_new && data_dir::has_run(&dir) => {
                    credentials.save(&dir)?
                }
                Some(first)
                    if is_new && name.as_str() == crate::deployment::local::FIRST_COLLECTOR =>
                {
                    data_dir::bootstrap(
                        &dir,
                        &authority,
                        name,
                        (first.address.clone(), first.url.clone()),
                    )?;
                }
                Some(_) => {
                    data_dir::enrol(&dir, &credentials, &authority, &settings::Settings::default())?
                }
            }
        }
        Ok(())
    }
}

/// Returns the CPUs and memory that a node offers, which default to all that the machine has.
pub fn node_resources(cpus: Option<u32>, memory_bytes: Option<u64>) -> Result<Allocatable> {
    Ok(Allocatable {
        cpus: cpus.unwrap_or(std::thread::available_parallelism()?.get() as u32),
        memory_bytes: memory_bytes.unwrap_or_else(|| anthill_agent::hardware().memory_bytes),
        pin_offset: Some(0),
        ..Allocatable::default()
    })
}
