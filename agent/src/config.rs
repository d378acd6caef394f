//! The settings that an agent is started with.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use anthill_executor::containment::allocatable::Allocatable;
use anthill_protocol::Address;

/// The settings of one agent.
#[derive(Clone)]
pub struct Config {
    pub dir: PathBuf,
    /// The local address for the agent's connections.
    pub bind: SocketAddr,
    /// Collectors to try in addition to those in the saved roster.
    pub seeds: Vec<Address>,
    /// The host name at which other nodes reach this one, if it differs from the address that
    /// collectors see.
    pub host: Option<String>,
    pub allocatable: Allocatable,
    pub hooks: anthill_executor::attempt::attempt_dir::Hooks,
    /// The parent of each job's temporary directory.
    pub temporary_dir: PathBuf,
    /// The directories that hold this machine's plugin files, which define sensors and commands.
    pub plugin_dirs: Vec<PathBuf>,
    pub spool_bytes: u64,
    /// Whether the agent also samples the series that node_exporter would give.
    pub has_exporter_series: bool,
    pub allows_root_jobs: bool,
    /// The file written by `publish_delegated_cgroup`. If unset, jobs' cgroups go beneath the
    /// agent's own.
    pub delegated_cgroup_file: Option<PathBuf>,
    /// The cgroup whose processes belong to this node. If unset, all of the machine's processes do.
    pub root_cgroup: Option<PathBuf>,
    /// Whether the agent may confine or stop users who intrude on a reservation.
    pub may_enforce: bool,
    /// Set if this node is a workstation, where the owner's work comes before jobs.
    pub workstation: Option<WorkstationConfig>,
}

#[derive(Debug, Clone, Default)]
pub struct WorkstationConfig {
    /// The users who may change the workstation's sharing terms. If empty, anyone who works at the
    /// machine may.
    pub users: BTreeSet<String>,
    /// The directories of other agents on this machine, whose jobs must not count as the owner's
    /// work.
    pub siblings: Vec<PathBuf>,
}
