//! A machine that is enrolled in a cluster, or is about to be: its configuration, and the folders
//! of its collector and its agent.

pub(crate) mod config;
pub(crate) mod services;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anthill_protocol::disk::{self, At};
use anthill_protocol::link::Credentials;
use anthill_protocol::settings::Roster;
use anthill_protocol::{Name, hosts};
use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use self::config::Config;
use crate::local::{LocalCluster, is_trusted, named_dir, own_dir};

const FILE: &str = "anthill.toml";
/// The folder beside it, or in a local cluster's, with the machine's own sensors and commands.
pub(crate) const PLUGINS: &str = "plugins";
const SYSTEM_CONFIG_DIR: &str = "/etc/anthill";
const SYSTEM_DATA_DIR: &str = "/var/lib/anthill";
/// In the agent's folder, for users, who cannot read its certificate.
const NODE_NAME: &str = "name";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Daemon {
    Collector,
    Agent,
}

impl Daemon {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Collector => "collector",
            Self::Agent => "agent",
        }
    }
}

pub(crate) struct Machine {
    pub(crate) config: Config,
    file: PathBuf,
    data_dir: PathBuf,
}

pub(crate) fn host() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().to_ascii_lowercase())
}

pub(crate) fn host_name() -> Result<Name> {
    hosts::name_of(&host()?).context("this host's name will not do, so give one with --name")
}

impl Machine {
    /// This machine, whether or not it is enrolled. `ANTHILL_DIR` stands in for the system's folders.
    pub(crate) fn find() -> Result<Self> {
        let dir = named_dir()?.unwrap_or(SYSTEM_CONFIG_DIR.into());
        let file = dir.join(FILE);
        let config: Config = if file.exists() { config::read(&file)? } else { Config::default() };
        let data_dir = match &config.data_dir {
            Some(named) => dir.join(named),
            None if dir == Path::new(SYSTEM_CONFIG_DIR) => SYSTEM_DATA_DIR.into(),
            None => dir,
        };
        Ok(Self { config, file, data_dir })
    }

    /// Like [`Self::find`], for a command that acts with the machine's keys.
    pub(crate) fn find_own() -> Result<Self> {
        let machine = Self::find()?;
        ensure!(
            geteuid().is_root() || !machine.is_systems(),
            "this needs root; to try it as yourself, set ANTHILL_DIR to an empty folder"
        );
        ensure!(
            machine.is_systems() || !LocalCluster::find()?.exists(),
            "ANTHILL_DIR holds a local cluster, which `anthill up` runs"
        );
        if let Ok(file) = machine.file.metadata() {
            ensure!(
                is_trusted(file.uid())
                    && file.mode() & 0o002 == 0
                    && (file.mode() & 0o020 == 0 || !geteuid().is_root()),
                "{} must be yours or root's, and writable by nobody else",
                machine.file.display()
            );
            if geteuid().is_root() {
                anthill_plugins::check_owners(&machine.file).map_err(anyhow::Error::msg)?;
            }
        }
        Ok(machine)
    }

    /// Once it is, commands never fall back on a local cluster.
    pub(crate) fn is_enrolled(&self) -> bool {
        self.file.exists()
    }

    /// Whether it uses the system's folders, and so its services.
    pub(crate) fn is_systems(&self) -> bool {
        self.file.starts_with(SYSTEM_CONFIG_DIR)
    }

    pub(crate) fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub(crate) fn plugins_dir(&self) -> PathBuf {
        self.file.with_file_name(PLUGINS)
    }

    pub(crate) fn dir(&self, daemon: Daemon) -> PathBuf {
        self.data_dir.join(daemon.name())
    }

    pub(crate) fn credentials(&self, daemon: Daemon) -> Result<Option<Credentials>> {
        Ok(Credentials::load(&self.dir(daemon))?)
    }

    /// Creates the daemon's folder, through which users may reach its socket.
    pub(crate) fn prepare(&self, daemon: Daemon) -> Result<PathBuf> {
        own_dir(&self.data_dir)?;
        own_dir(&self.dir(daemon)).map(|()| self.dir(daemon))
    }

    /// Writes the commented configuration, unless there is one.
    pub(crate) fn write_config(&self) -> Result<()> {
        if !self.file.exists() {
            self.file.parent().map_or(Ok(()), own_dir)?;
            publish(&self.file, config::TEMPLATE)?;
        }
        Ok(())
    }

    pub(crate) fn enrol_agent(&self, credentials: &Credentials, roster: &Roster) -> Result<()> {
        let dir = self.prepare(Daemon::Agent)?;
        publish(&dir.join(NODE_NAME), credentials.identity.machine.as_str())?;
        Ok(anthill_agent::enrol(&dir, credentials, roster)?)
    }

    /// The node that this machine is, if it is one.
    pub(crate) fn node(&self) -> Option<Name> {
        fs::read_to_string(self.dir(Daemon::Agent).join(NODE_NAME)).ok()?.parse().ok()
    }
}

/// Writes a file that everyone may read.
fn publish(path: &Path, text: &str) -> disk::Result<()> {
    disk::replace(path, text.as_bytes())?;
    fs::set_permissions(path, Permissions::from_mode(0o644)).at(path)
}
