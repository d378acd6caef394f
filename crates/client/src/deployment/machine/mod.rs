//! A machine that is enrolled in a cluster, or is about to be: its configuration, and the
//! directories of its collector and its agent.

pub mod config;
mod services;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anthill_protocol::Name;
use anthill_protocol::config::settings::Roster;
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::ids::hosts;
use anthill_transport::tls::credentials::Credentials;
use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::local::{LocalCluster, dir_from_env, ensure_own_dir, is_trusted};
use config::MachineConfig;

const CONFIG_FILE: &str = "anthill.toml";
/// The directory of the machine's own sensors and commands. It is beside `anthill.toml`, or in a
/// local cluster's directory.
pub const PLUGINS_DIR: &str = "plugins";
const SYSTEM_CONFIG_DIR: &str = "/etc/anthill";
const SYSTEM_DATA_DIR: &str = "/var/lib/anthill";
/// A file in the agent's directory that gives the node's name to users, who cannot read its
/// certificate.
const NODE_NAME_FILE: &str = "name";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Daemon {
    Collector,
    Agent,
}

impl Daemon {
    pub fn name(self) -> &'static str {
        match self {
            Self::Collector => "collector",
            Self::Agent => "agent",
        }
    }
}

pub struct Machine {
    pub config: MachineConfig,
    file: PathBuf,
    data_dir: PathBuf,
}

pub fn host() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().to_ascii_lowercase())
}

pub fn host_name() -> Result<Name> {
    hosts::machine_name(&host()?)
        .context("this host's name is not a valid machine name, so give one with --name")
}

impl Machine {
    /// Returns this machine, whether or not it is enrolled. If set, `ANTHILL_DIR` replaces the
    /// system directories.
    pub(crate) fn find() -> Result<Self> {
        let dir = dir_from_env()?.unwrap_or(SYSTEM_CONFIG_DIR.into());
        let file = dir.join(CONFIG_FILE);
        let config: MachineConfig =
            if file.exists() { config::read(&file)? } else { MachineConfig::default() };
        let data_dir = match &config.data_dir {
            Some(named) => dir.join(named),
            None if dir == Path::new(SYSTEM_CONFIG_DIR) => SYSTEM_DATA_DIR.into(),
            None => dir,
        };
        Ok(Self { config, file, data_dir })
    }

    /// Like [`Self::find`], but also checks privileges and file ownership, for a command that uses
    /// the machine's keys.
    pub fn find_privileged() -> Result<Self> {
        let machine = Self::find()?;
        ensure!(
            geteuid().is_root() || !machine.is_system_wide(),
            "this needs root; to try it as yourself, set ANTHILL_DIR to an empty directory"
        );
        ensure!(
            machine.is_system_wide() || !LocalCluster::find()?.exists(),
            "ANTHILL_DIR holds a local cluster; start it with `anthill up`"
        );
        if let Ok(file) = machine.file.metadata() {
            ensure!(
                is_trusted(file.uid())
                    && file.mode() & 0o002 == 0
                    && (file.mode() & 0o020 == 0 || !geteuid().is_root()),
                "{} must be owned by you or root, and writable by nobody else",
                machine.file.display()
            );
            if geteuid().is_root() {
                anthill_plugins::check_owners(&machine.file).map_err(anyhow::Error::msg)?;
            }
        }
        Ok(machine)
    }

    /// Returns whether the machine is enrolled. If so, commands never fall back on a local cluster.
    pub(crate) fn is_enrolled(&self) -> bool {
        self.file.exists()
    }

    /// Returns whether the machine uses the system directories, and therefore the system's
    /// services.
    pub(crate) fn is_system_wide(&self) -> bool {
        self.file.starts_with(SYSTEM_CONFIG_DIR)
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub fn plugins_dir(&self) -> PathBuf {
        self.file.with_file_name(PLUGINS_DIR)
    }

    pub fn dir(&self, daemon: Daemon) -> PathBuf {
        self.data_dir.join(daemon.name())
    }

    pub fn credentials(&self, daemon: Daemon) -> Result<Option<Credentials>> {
        Ok(Credentials::load(&self.dir(daemon))?)
    }

    /// Creates the daemon's directory, through which users may reach its socket.
    pub fn prepare(&self, daemon: Daemon) -> Result<PathBuf> {
        ensure_own_dir(&self.data_dir)?;
        ensure_own_dir(&self.dir(daemon)).map(|()| self.dir(daemon))
    }

    /// Writes the commented configuration template, unless there is a configuration already.
    pub fn write_config(&self) -> Result<()> {
        if !self.file.exists() {
            self.file.parent().map_or(Ok(()), ensure_own_dir)?;
            write_world_readable(&self.file, config::TEMPLATE)?;
        }
        Ok(())
    }

    pub fn enrol_agent(&self, credentials: &Credentials, roster: &Roster) -> Result<()> {
        let dir = self.prepare(Daemon::Agent)?;
        write_world_readable(&dir.join(NODE_NAME_FILE), credentials.identity.machine.as_str())?;
        Ok(anthill_agent::enrol(&dir, credentials, roster)?)
    }

    /// Returns this machine's node name, if it is a node.
    pub fn node(&self) -> Option<Name> {
        fs::read_to_string(self.dir(Daemon::Agent).join(NODE_NAME_FILE)).ok()?.parse().ok()
    }
}

/// Writes a file that everyone may read.
fn write_world_readable(path: &Path, text: &str) -> disk::Result<()> {
    disk::replace(path, text.as_bytes())?;
    fs::set_permissions(path, Permissions::from_mode(0o644)).at(path)
}
