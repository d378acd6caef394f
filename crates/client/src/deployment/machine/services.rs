//! Starts and stops a machine's daemons through systemd, if the machine has it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Daemon, Machine, write_world_readable};
use crate::deployment::pid_lock;

const UNIT_DIR: &str = "/etc/systemd/system";
/// The directories in which a package would have installed the units.
const PACKAGED_UNIT_DIRS: [&str; 3] =
    ["/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
const PACKAGED_BINARY: &str = "/usr/bin/anthill";

macro_rules! unit {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../../../packaging/systemd/", $name)))
    };
}

/// Returns the name and text of each unit that a daemon needs, with the daemon's own first.
fn units(daemon: Daemon) -> &'static [(&'static str, &'static str)] {
    match daemon {
        Daemon::Collector => &[unit!("anthill-collector.service")],
        Daemon::Agent => &[unit!("anthill-agent.service"), unit!("anthill-jobs.service")],
    }
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let done =
        Command::new("systemctl").args(arguments).output().context("cannot run systemctl")?;
    let stderr = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "`systemctl {}` failed: {}", arguments.join(" "), stderr.trim());
    Ok(())
}

impl Machine {
    pub fn has_systemd(&self) -> bool {
        self.is_system_wide() && Path::new("/run/systemd/system").exists()
    }

    pub fn is_running(&self, daemon: Daemon) -> bool {
        pid_lock::holder(&self.dir(daemon)).is_some()
    }

    /// Fails if [`Self::stop`] would, so that a caller can check before it changes anything.
    pub fn check_stoppable(&self, daemon: Daemon) -> Result<()> {
        let name = daemon.name();
        ensure!(
            self.has_systemd() || !self.is_running(daemon),
            "this machine's {name} is running; stop it first"
        );
        Ok(())
    }

    /// Fails if systemd would run this binary and a non-root user could replace it, since that user
    /// would be root at the next boot.
    pub fn check_startable(&self, is_wanted: bool) -> Result<()> {
        let binary = std::env::current_exe()?;
        let is_root_controlled = |path: &Path| {
            path.metadata().is_ok_and(|found| {
                // Allow write access for system groups, since Debian gives /usr/local to `staff`,
                // its group for admins.
                let shared = if found.gid() < 100 { 0o002 } else { 0o022 };
                found.uid() == 0 && (found.mode() & shared == 0 || found.mode() & 0o1000 != 0)
            })
        };
        ensure!(
            !(is_wanted && self.has_systemd()) || binary.ancestors().all(is_root_controlled),
            "systemd would run {0} as root, and other users can modify that file; run `install \
             {0} /usr/local/bin/`, and use that copy",
            binary.display()
        );
        Ok(())
    }

    pub fn stop(&self, daemon: Daemon) -> Result<()> {
        self.check_stoppable(daemon)?;
        let (name, _) = units(daemon)[0];
        // Stop the unit even if no process holds the lock, since it may be between restarts. Ignore
        // a failure unless the daemon still runs, since the unit may never have been installed.
        let stopped = if self.has_systemd() { systemctl(&["stop", name]) } else { Ok(()) };
        if self.is_running(daemon) { stopped } else { Ok(()) }
    }

    /// Installs whichever of the daemon's units are missing, and starts the daemon now and at each
    /// boot.
    pub fn start(&self, daemon: Daemon) -> Result<()> {
        let binary = std::env::current_exe()?.display().to_string();
        let binary =
            format!("\"{}\"", binary.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%"));
        for (name, text) in units(daemon) {
            let mut dirs = PACKAGED_UNIT_DIRS.into_iter().chain([UNIT_DIR]);
            if !dirs.any(|dir| Path::new(dir).join(name).exists()) {
                write_world_readable(
                    &Path::new(UNIT_DIR).join(name),
                    &text.replace(PACKAGED_BINARY, &binary),
                )?;
            }
        }
        systemctl(&["daemon-reload"])?;
        systemctl(&["enable", "--now", units(daemon)[0].0])
    }
}
